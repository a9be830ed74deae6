import json
import pickle

import pandas as pd
import pytest

import costmodel
from costmodel import Parallel
from costmodel.serving import Concurrency, Poisson, Replay, simulate_llm
from tests.zoo.decoders import ALL, SMALL

EIGHT = ALL["llama-3.1-8b"]


@pytest.mark.parametrize("runtime", ["vllm", "vllm-v0", "sglang", "tensorrt-llm", "pytorch"])
@pytest.mark.parametrize(
    ("name", "prompt", "generate"),
    [("llama-3.1-8b", 20_000, 3000), ("gpt-oss-20b", 100, 300), ("qwen3", 700, 9)],
)
def test_one_request_takes_what_estimate_llm_says(name, prompt, generate, runtime):
    given = {"runtime": runtime, "prompt": prompt, "generate": generate}
    run = simulate_llm(ALL[name], "h100-sxm", Concurrency(1, requests=1), **given)
    llm = costmodel.estimate_llm(ALL[name], "h100-sxm", **given)
    assert (run.time_to_first_token_s, run.time_per_token_s, run.latency_s) == pytest.approx(
        (llm.time_to_first_token_s, llm.time_per_token_s, llm.total_time_s), rel=0.01
    )


@pytest.fixture(scope="module")
def busy():
    return simulate_llm(
        EIGHT, "l40s", Concurrency(32, requests=320), prompt=[500, 1500], generate=100, price=3.6
    )


def test_the_figures_follow_from_the_requests(busy):
    table = busy.requests
    assert len(table) == 320 and set(table.prompt) == {500, 1500} and busy.prompt == 1000
    assert busy.time_to_first_token_s == pytest.approx(table.time_to_first_token_s.mean())
    assert busy.latency_s == pytest.approx(busy.time_to_first_token_s + 99 * busy.time_per_token_s)
    assert busy.output_tokens_per_s == pytest.approx(32_000 / (table.send_s + table.latency_s).max())
    assert busy.cost_per_million_tokens == pytest.approx(1000 / busy.output_tokens_per_s)
    assert busy.percentiles.p99_s["time_per_token"] == pytest.approx(table.time_per_token_s.quantile(0.99))
    # Little's law, less the run's start and end.
    assert busy.requests_per_s * busy.latency_s == pytest.approx(32, rel=0.05)
    assert busy.steps.prompt_tokens.sum() == 320_000 and not busy.past_capacity


def test_it_is_printed_saved_and_pickled(busy):
    data = json.loads(json.dumps(busy.to_dict(), allow_nan=False))
    assert data["interval_s"][0] < data["time_per_token_s"] < data["interval_s"][1]
    assert "(vllm" in str(busy) and pickle.loads(pickle.dumps(busy)).to_dict() == busy.to_dict()


def test_past_capacity_it_says_so():
    def at(rate):
        return simulate_llm(
            EIGHT, "l40s", Poisson(rate, requests=3000), prompt=200, generate=range(10, 91), max_sequences=32
        )

    flooded = at(1000)
    assert flooded.past_capacity and "past capacity" in str(flooded).splitlines()[0]
    assert flooded.requests_per_s == pytest.approx(flooded.capacity_per_s, rel=0.08)
    easy = at(0.7 * flooded.capacity_per_s)
    assert not easy.past_capacity and easy.percentile_s("queue_s", 99) < 1 < flooded.percentile_s(
        "queue_s", 50
    )


def test_a_small_cache_queues_and_preempts():
    given = {"prompt": 100, "generate": 3000, "memory_share": 0.85}
    run = simulate_llm(EIGHT, "l4", Concurrency(64, requests=64), **given)
    assert run.preemptions == run.requests.preemptions.sum() > 0
    assert 0.97 < run.peak_kv_cache_bytes / run.kv_cache_capacity_bytes <= 1
    assert any("because of the KV cache" in note for note in run.notes)
    halved = simulate_llm(EIGHT, "l4", Concurrency(64, requests=64), kv_dtype="float8", **given)
    assert halved.output_tokens_per_s > 1.3 * run.output_tokens_per_s


def test_a_cached_share_shortens_the_first_token():
    whole, quarter = (
        simulate_llm(EIGHT, "l40s", Concurrency(1, requests=1), prompt=8000, cached_share=share)
        for share in (0, 0.75)
    )
    assert 0.25 < quarter.time_to_first_token_s / whole.time_to_first_token_s < 0.35
    assert quarter.time_per_token_s == pytest.approx(whole.time_per_token_s)


def test_replicas_and_stages_each_run_their_part_of_the_clients():
    def run(clients, **ranks):
        load = Concurrency(clients, requests=3 * clients)
        return simulate_llm(EIGHT, "h100-sxm", load, prompt=64, generate=64, parallel=Parallel(**ranks))

    one = run(4).output_tokens_per_s
    assert run(8, dp=2).output_tokens_per_s == pytest.approx(2 * one)
    assert run(8, pp=2).output_tokens_per_s == pytest.approx(2 * one, rel=0.05)


def test_a_replay_gives_each_request_its_lengths(tmp_path):
    log = pd.DataFrame(
        {"send_s": [105, 100, 110], "prompt_tokens": [30, 2000, 7], "completion_tokens": [9, 1, 40]}
    )
    log.to_csv(tmp_path / "log.csv", index=False)
    table = simulate_llm(SMALL["llama"], "l4", Replay(tmp_path / "log.csv")).requests
    assert table[["send_s", "prompt", "generate"]].to_numpy().tolist() == log.to_numpy().tolist()
    assert table.time_per_token_s.isna().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"config": ALL["llama-3.1-70b"]}, "does not fit: 131.* GiB of weights"),
        ({"config": EIGHT, "prompt": 100_000}, "100,128 tokens need"),
        ({"workload": 32}, "Poisson, Concurrency or Replay"),
        (
            {"workload": Replay(pd.DataFrame({"send_s": [0], "prompt": [9], "n_out": [5]}))},
            "no column 'generate'",
        ),
        ({"workload": Poisson(1, batch_size=2)}, "max_sequences"),
        ({"workload": Concurrency(64, duration_s=1e8)}, "requests"),
        ({"workload": Replay(pd.DataFrame({"send_s": [0], "prompt": ["Hello"]}))}, "prompt"),
        ({"prompt": 10**6, "max_batched_tokens": 1}, "steps at most"),
        ({"prompt": []}, "empty"),
        ({"prompt": [10, -1]}, "prompt"),
        ({"generate": "many"}, "generate"),
        ({"cached_share": 50}, "cached_share"),
        ({"max_sequences": 0}, "max_sequences"),
    ],
)
def test_what_cannot_be_simulated_is_refused(options, cause):
    usual = {"config": SMALL["llama"], "device": "l4", "workload": Concurrency(1, requests=1)}
    with pytest.raises(costmodel.CostModelError, match=cause):
        simulate_llm(**usual | options)
