"""An engine's loop, with steps of round times that can be followed by hand."""

from math import inf

import pytest

from costmodel.estimator.llm.memory import CacheLayout
from costmodel.runtimes.engines.settings import ENGINES, WHOLE_BATCHES
from costmodel.serving.llm.scheduler import Limits, Request, Server
from costmodel.serving.workloads import Schedule, Traffic


class OneSecond:
    def time_s(self, decoding, context, chunks=()):
        return 1.0


def serve(engine, requests, tokens=100, sequences=8, cache=inf, shared=0, **changes):
    """`requests` are (send_s, prompt, generate). A token takes a byte of the cache."""
    scheduling = ENGINES[engine].scheduling if engine else WHOLE_BATCHES
    scheduling = scheduling._replace(**{"plans_ahead": False} | changes)
    server = Server(OneSecond(), scheduling, Limits(tokens, sequences, cache), CacheLayout(0, {inf: 1}))
    server.run(Schedule(Traffic.of([r[0] for r in requests]), 1.0), lambda i: Request(*requests[i], shared))
    return server


def times(server):
    return [(round(r.first_s), round(r.end_s)) for r in server.requests]


def reads(server):
    """For each step with prompts: the requests that decode in it, and the tokens of each chunk."""
    return [(s.decoding, [tokens for tokens, _ in s.chunks]) for s in server.stretches if s.chunks]


LONG_BEHIND_SHORT = [(0, 10, 10), (1.5, 250, 2)]


def test_vllm_reads_a_prompt_in_chunks_beside_the_running_requests():
    server = serve("vllm", LONG_BEHIND_SHORT)
    assert reads(server) == [(0, [10]), (1, [99]), (1, [99]), (1, [52])]
    assert times(server) == [(1, 10), (5, 6)]


def test_sglang_reads_it_in_chunks_while_they_wait():
    server = serve("sglang", LONG_BEHIND_SHORT)
    assert reads(server) == [(0, [10]), (0, [100]), (0, [100]), (0, [50])]
    assert times(server) == [(1, 13), (5, 6)]


@pytest.mark.parametrize(("engine", "beside", "end_s"), [("vllm-v0", 0, 11), ("tensorrt-llm", 1, 10)])
def test_the_others_read_it_whole(engine, beside, end_s):
    server = serve(engine, LONG_BEHIND_SHORT, tokens=300)
    assert reads(server) == [(0, [10]), (beside, [250])] and times(server) == [(1, end_s), (3, 4)]


def test_without_an_engine_a_batch_runs_to_its_end():
    assert times(serve(None, LONG_BEHIND_SHORT, tokens=300)) == [(1, 10), (11, 12)]


def test_planning_ahead_makes_a_request_wait_one_more_step():
    assert times(serve("vllm", LONG_BEHIND_SHORT, plans_ahead=True))[1] == (6, 7)


def test_a_request_joins_as_soon_as_another_leaves():
    server = serve("vllm", [(0, 10, 3), (0.5, 10, 20), (0.6, 10, 2)], sequences=2)
    assert times(server) == [(1, 3), (2, 21), (4, 5)]


def test_the_cached_part_of_a_prompt_is_not_read():
    assert serve("vllm", [(0, 250, 1)], shared=200).stretches[0].chunks == ((50, 200),)


CROWDED = [(0, 20, 60), (0.5, 20, 60)]


def test_a_full_cache_drops_the_newest_request_which_is_read_again():
    server = serve("vllm", CROWDED, cache=100)
    assert [r.preemptions for r in server.requests] == [0, 1]
    (_, [again]) = reads(server)[-1]
    # Both have made about 30 tokens when the cache is full, and the second goes on after the first's end.
    assert again in (50, 51) and times(server) == [(1, 60), (2, 60 + 80 - again)]
    assert max(s.cache_bytes for s in server.stretches) <= 100


def test_tensorrt_llm_starts_no_request_without_room_to_its_end():
    server = serve("tensorrt-llm", CROWDED, cache=100)
    assert times(server) == [(1, 60), (61, 120)] and not any(r.preemptions for r in server.requests)


@pytest.mark.parametrize("engine", ENGINES)
def test_under_pressure_every_token_is_made_once_and_no_limit_is_passed(engine):
    requests = [(i * 0.7, 5 + i * 37 % 90, 1 + i * 53 % 200) for i in range(300)]
    server = serve(engine, requests, cache=700)
    first_tokens = sum(1 + r.preemptions for r in server.requests)
    assert sum(s.steps * s.decoding for s in server.stretches) + first_tokens == sum(r[2] for r in requests)
    assert all(r.send_s <= r.start_s < r.first_s <= r.end_s < inf for r in server.requests)
    assert all(s.cache_bytes <= 700 and s.decoding + len(s.chunks) <= 8 for s in server.stretches)
    assert [r.start_s for r in server.requests] == sorted(r.start_s for r in server.requests)


def test_the_work_does_not_grow_with_an_answers_length():
    assert len(serve("vllm", [(0, 10, 5000)]).stretches) < 15
