"""The batcher's short cuts through a long queue change nothing, and keep its work linear."""

import math
import random

import pytest

from costmodel import serving
from costmodel.serving.triton import batcher
from costmodel.serving.triton.request_queue import RequestQueue
from tests.serving.triton.helpers import config, replay

DELAY = "max_queue_delay_microseconds: 1000000"
VARIABLE = 'input { name: "x" dims: -1 }'
LEVELS = "priority_levels: 3 default_priority_level: 2"


def timeouts(action, microseconds=500_000):
    return (
        f"default_queue_policy {{ default_timeout_microseconds: {microseconds} timeout_action: {action} "
        "allow_timeout_override: true }"
    )


@pytest.mark.parametrize("seed", range(150))
def test_short_cuts_give_what_whole_walks_give(seed, monkeypatch):
    rng, count = random.Random(seed), 250
    settings = [
        f"preferred_batch_size: {rng.sample(range(1, 65), rng.randint(1, 3))}",
        f"max_queue_delay_microseconds: {rng.choice([50_000, 400_000, 900_000])}",
        timeouts(rng.choice(["REJECT", "DELAY"]), rng.choice([30_000, 200_000, 700_000])),
        LEVELS,
    ]
    more = f"instance_group {{ count: {rng.randint(1, 2)} }} {rng.choice(['', VARIABLE])}"
    served = config(" ".join(s for s in settings if rng.random() < 0.7), 64, more)
    workload = replay(
        [round(rng.uniform(0, 3), rng.choice([1, 6])) for _ in range(count)],
        batch_size=rng.choices(rng.choice([[1], [2], [2, 3], [1, 4, 7]]), k=count),
        priority=rng.choices(range(4), k=count),
        timeout_s=rng.choices([0, 0, 0.01, 0.1], k=count),
        shape=rng.choices("ab", [1, rng.choice([0, 0.03])], k=count),
    )
    busy_s, runs = rng.choice([0.001, 0.05, 0.4]), []
    for short_queue in (0, math.inf):
        monkeypatch.setattr(batcher, "_SHORT_QUEUE", short_queue)
        runs.append(serving.simulate(served, lambda size: busy_s, workload).requests)
    assert runs[0].equals(runs[1])


@pytest.mark.parametrize(
    ("batching", "traffic"),
    [
        (DELAY, {}),
        (f"{DELAY} {timeouts('REJECT')}", {}),
        (f"{DELAY} {timeouts('DELAY')}", {}),
        (f"{DELAY} {LEVELS}", {"priority": {1: 1, 2: 1, 3: 1}}),
        (f"{DELAY} {timeouts('REJECT')} preferred_batch_size: [501, 4000]", {"batch_size": 2}),
        ("preferred_batch_size: 2", {}),
        (f"preferred_batch_size: 2 {timeouts('REJECT')}", {}),
        (f"preferred_batch_size: 2 {DELAY}", {}),
    ],
)
def test_a_request_is_walked_past_only_a_few_times(batching, traffic, monkeypatch):
    steps, walk = [], RequestQueue.walk

    def counted(queue, now):
        for request in walk(queue, now):
            steps.append(request)
            yield request

    monkeypatch.setattr(RequestQueue, "walk", counted)
    workload = serving.Poisson(1500, 2, **traffic)
    result = serving.simulate(config(batching, 4000, VARIABLE), lambda size: 0.004, workload)
    assert len(steps) < 5 * len(result.requests)
