import json
import math
import random

import numpy as np
import pytest

from costmodel import serving
from costmodel.common.errors import DeviceError, LimitError, OptionError
from tests.serving.triton.helpers import config, memberships, one_second, replay


@pytest.mark.parametrize("load", [0.3, 0.6, 0.8])
def test_unbatched_waiting_follows_md1(load):
    result = serving.simulate(config(), lambda n: 0.01, serving.Poisson(load * 100, 1000, seed=1))
    assert result.requests.queue_s.mean() == pytest.approx(load * 0.01 / (2 * (1 - load)), rel=0.06)
    assert result.utilisation == pytest.approx(load, rel=0.02)
    assert result.load == pytest.approx(load, rel=0.02)


def random_server(rng):
    def policy():
        return (
            f"{{ max_queue_size: {rng.choice([0, 0, 3])} timeout_action: {rng.choice(['REJECT', 'DELAY'])} "
            f"default_timeout_microseconds: {rng.choice([0, 0, 20_000, 700_000])} "
            f"allow_timeout_override: {rng.choice(['true', 'false', 'false'])} }}"
        )

    settings = [
        f"preferred_batch_size: {rng.sample(range(1, 9), 2)}",
        f"max_queue_delay_microseconds: {rng.choice([5_000, 80_000, 900_000])}",
        f"default_queue_policy {policy()}",
        f"priority_levels: 3 default_priority_level: 2 priority_queue_policy {{ key: 1 value {policy()} }}",
        "preserve_ordering: true",
    ]
    more = f"instance_group {{ count: {rng.randint(1, 3)} }} response_cache {{ enable: {rng.randint(0, 1)} }}"
    more += f' input {{ name: "x" dims: {rng.choice([4, -1])} }}'
    return config(
        " ".join(s for s in settings if rng.random() < 0.5) if rng.random() < 0.9 else None, 8, more
    )


@pytest.mark.parametrize("seed", range(120))
def test_no_request_is_lost_or_counted_twice(seed):
    rng, count = random.Random(seed), 150
    step_s = rng.choice([0.003, 0.03, 0.8])
    workload = replay(
        [round(rng.uniform(0, 3), rng.choice([1, 6])) for _ in range(count)],
        **{
            name: rng.choices(values, k=count)
            for name, values in {
                "batch_size": [1, 1, 1, 2, 5, 9],
                "priority": range(5),
                "timeout_s": [0, 0, 0.01],
                "key": range(30),
                "shape": "aab",
            }.items()
        },
    )
    if seed % 6 == 0:
        workload = serving.Concurrency(rng.randint(1, 20), 2, retry_s=0.05)
    result = serving.simulate(random_server(rng), lambda n: step_s * (1 + n / 4), workload)
    requests, batches, stats = result.requests, result.batches, result.stats().summary()

    ran = requests[requests.batch_id >= 0]
    assert seed % 6 == 0 or len(requests) == count
    assert np.isfinite(requests.latency_s).all() and (requests.latency_s >= 0).all()
    assert list(ran.index) == list(requests.index[(requests.outcome == "ok") & ~requests.cache_hit])
    assert list(ran.groupby("batch_id").batch_size.sum()) == list(batches.batch_size)
    assert (batches.batch_size <= 8).all() and (ran.queue_s >= 0).all()
    assert sum(result.outcomes.values()) == len(requests)
    assert stats["success_count"] == len(ran) + stats["cache_hit_count"] == result.outcomes["ok"]
    assert stats["fail_count"] == result.outcomes["timeout"]
    assert result.in_flight.min() == result.in_flight.iloc[-1] == 0
    for _, runs in batches.groupby("instance"):
        assert (runs.start_s.to_numpy()[1:] >= runs.end_s.to_numpy()[:-1]).all()


def test_a_seed_fixes_the_run():
    def run(seed):
        workload = serving.Poisson(80, 5, seed, batch_size={1: 3, 4: 1}, priority={1: 1, 2: 1}, keys=50)
        return serving.simulate(config(""), lambda n: 0.01 * n, workload).requests

    assert run(3).equals(run(3))
    assert not run(3).equals(run(4))
    assert (run(3).batch_size == 4).mean() == pytest.approx(0.25, abs=0.06)


def test_closed_loop_splits_in_two_unless_a_delay_gathers_it():
    def run(batching):
        return serving.simulate(config(batching), lambda n: 0.1 + 0.02 * n, serving.Concurrency(8, 30))

    plain, delayed = run(""), run("max_queue_delay_microseconds: 25000")
    assert (plain.mean_batch_size, delayed.mean_batch_size) == pytest.approx((4, 8), abs=0.05)
    assert delayed.throughput_per_s == pytest.approx(8 / 0.26)
    assert plain.in_flight.max() == 8
    assert plain.load is None


def test_an_overdue_staged_batch_closes_even_if_it_is_too_large_to_absorb():
    workload = replay([0.0, 0.3, 0.6, 1.2, 1.25], batch_size=[8, 8, 1, 4, 4])
    more = 'input { name: "x" dims: -1 }'
    result = serving.simulate(config("max_queue_delay_microseconds: 100000", more=more), one_second, workload)
    # Left open at 1.0, the third batch would have taken the next request.
    assert memberships(result.requests) == [[0], [1], [2], [3, 4]]


def test_past_capacity_is_said_plainly():
    def run(rate, batching=""):
        return serving.simulate(config(batching), lambda n: 0.1 + 0.02 * n, serving.Poisson(rate, 60))

    assert run(20).capacity_per_s == pytest.approx(8 / 0.26)
    assert run(20, "preferred_batch_size: 4").capacity_per_s == pytest.approx(4 / 0.18)
    assert not run(20).past_capacity and "past capacity" not in str(run(20))
    assert run(40).past_capacity and "past capacity" in str(run(40))
    assert "turned away" in str(run(40, "default_queue_policy { max_queue_size: 8 }"))


def test_capacity_knows_that_large_requests_leave_a_batch_part_empty():
    assert serving.simulate(config(""), one_second, serving.Poisson(2, 30, batch_size=5)).capacity_per_s == 1


def test_capacity_knows_that_a_short_queue_limits_the_batch():
    short = config("default_queue_policy { max_queue_size: 3 }")
    result = serving.simulate(short, one_second, serving.Poisson(50, 200))
    assert result.capacity_per_s == 3 == pytest.approx(result.throughput_per_s, rel=0.01)


def test_overheads_fall_on_the_instance_and_on_the_client():
    result = serving.simulate(
        config(), one_second, replay([0, 0]), execution_overhead_s=0.5, request_overhead_s=0.25
    )
    assert list(result.requests.latency_s) == [1.75, 3.25]
    assert result.stats()["inference_stats"]["success"] == {"count": 2, "ns": 4_500_000_000}
    assert result.in_flight.to_dict() == {0: 2, 1.75: 1, 3.25: 0}


@pytest.mark.parametrize(
    ("groups", "options", "instances"),
    [
        ("instance_group { count: 2 kind: KIND_GPU gpus: [0, 1] }", {}, 4),
        ("instance_group { count: 2 kind: KIND_GPU }", {"gpus": 3}, 6),
        ("instance_group [{ kind: KIND_CPU count: 3 }, { passive: true }]", {}, 3),
        ('backend: "onnxruntime" instance_group { kind: KIND_CPU }', {}, 2),
        ("", {}, 1),
    ],
)
def test_instances_of_a_plain_function_run_side_by_side(groups, options, instances):
    result = serving.simulate(config(more=groups), one_second, replay([0] * 7), **options)
    assert (result.requests.latency_s == 1).sum() == result.instances == instances


def test_a_listed_gpu_must_exist():
    with pytest.raises(DeviceError, match="lists GPU 3"):
        serving.simulate(config(more="instance_group { gpus: 3 }"), one_second, replay([0]), gpus=2)


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        ("dims: -1", [[0], [1, 2], [3], [4]]),
        ("dims: 4 optional: true", [[0], [1, 2], [3], [4]]),
        ("dims: -1 allow_ragged_batch: true", [[0], [1, 2, 3, 4]]),
    ],
)
def test_other_shapes_stop_a_batch_unless_ragged(tensor, expected):
    workload = replay([0, 0.1, 0.2, 0.3, 0.4], shape=list("aaaba"))
    result = serving.simulate(config("", more=f'input {{ name: "x" {tensor} }}'), one_second, workload)
    assert memberships(result.requests) == expected


def test_preserve_ordering_holds_back_the_faster_answer():
    two = config("preserve_ordering: true", more="instance_group { count: 2 }")
    result = serving.simulate(two, float, replay([0, 1], batch_size=[8, 1]))
    assert list(result.requests.latency_s) == [8, 7]


def test_a_request_over_max_batch_size_is_refused():
    result = serving.simulate(config(""), one_second, replay([0, 5], batch_size=[9, 1]))
    assert list(result.requests.outcome) == ["too_large", "ok"]
    assert "exceed max_batch_size" in str(result)
    with pytest.raises(OptionError, match="refuse them all"):
        serving.simulate(config(""), one_second, serving.Concurrency(2, 1, batch_size=9))


def test_cache_times_and_eviction():
    def run(**options):
        cached = config(more="response_cache { enable: true }")
        return serving.simulate(cached, one_second, replay([0, 2, 4, 6], key=list("aaba")), **options)

    timed = run(cache_lookup_s=0.25, cache_insertion_s=0.5)
    assert list(timed.requests.latency_s) == [1.75, 0.25, 1.75, 0.25]
    assert timed.stats().model["inference_stats"]["cache_miss"] == {"count": 2, "ns": 1_500_000_000}
    assert list(run(cache_entries=1).requests.cache_hit) == [False, True, False, False]
    assert not run(cache_entries=0).requests.cache_hit.any()


def test_long_gaps_and_long_executions_cost_nothing():
    timeouts = config("default_queue_policy { default_timeout_microseconds: 100000000000000 }")
    result = serving.simulate(timeouts, lambda n: 1e9, replay([0, 1, 5e9]))
    assert list(result.requests.outcome) == ["ok", "timeout", "ok"]


def test_a_run_without_a_success_still_reports():
    lone = config(
        "max_queue_delay_microseconds: 900 default_queue_policy { default_timeout_microseconds: 5 }"
    )
    result = serving.simulate(lone, one_second, replay([0, 1]))
    assert math.isnan(result.p99_s) and result.throughput_per_s == 0
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["p99_s"] is None
    assert "2 timeout" in str(result)
    assert "nv_inference_request_summary_us_count" in result.prometheus(summaries=True)


@pytest.mark.parametrize(
    "run",
    [
        lambda: serving.Poisson(1e9, 60),
        lambda: serving.Concurrency(10**8, 1),
        lambda: serving.simulate(config(""), lambda n: 1e-9, serving.Concurrency(4, 60)),
        lambda: serving.simulate(config(""), lambda n: 0, serving.Concurrency(4, 60)),
        lambda: serving.simulate(
            config("default_queue_policy { max_queue_size: 1 }"), one_second, serving.Concurrency(999, 600)
        ),
        lambda: serving.simulate(
            config(more="instance_group { count: 2000000000 }"), one_second, replay([0])
        ),
    ],
)
def test_limits_refuse_at_once(run):
    with pytest.raises(LimitError, match="limit"):
        run()


@pytest.mark.parametrize("bad", [0, -1, math.nan, math.inf, "fast", None, True, 10**400])
def test_bad_rates_and_durations_are_refused(bad):
    for make in (
        lambda: serving.Poisson(bad, 1),
        lambda: serving.Poisson(1, bad),
        lambda: serving.Concurrency(bad),
    ):
        with pytest.raises(OptionError):
            make()


@pytest.mark.parametrize("latency", [lambda n: -1, lambda n: math.nan, lambda n: None, 0.01])
def test_bad_batch_times_are_refused(latency):
    with pytest.raises(OptionError, match="latency"):
        serving.simulate(config(), latency, replay([0]))
