"""How many of one replica a rate of requests needs, and with which limits."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

import numpy as np

from costmodel.common.units import seconds
from costmodel.serving.checks import MAX_DEVICES
from costmodel.serving.llm.replica import Replica
from costmodel.serving.workloads import Poisson

#: The requests of a trial that count: enough for a 95th percentile, and several times those in flight.
_FEWEST_REQUESTS, _MOST_REQUESTS, _TURNOVERS = 600, 4000, 6
#: With so few requests in flight, more replicas would change nothing.
_IDLE = 0.02
_MOST_LOAD = 0.95


class Goal(NamedTuple):
    rate: float
    ttft_s: float
    time_per_token_s: float
    percentile: float


class Fleet(NamedTuple):
    replica: Replica
    replicas: int
    #: At the goal's percentile.
    time_to_first_token_s: float
    time_per_token_s: float

    def meets(self, goal: Goal) -> bool:
        return self.time_to_first_token_s <= goal.ttft_s and self.time_per_token_s <= goal.time_per_token_s

    @property
    def devices(self) -> int:
        return self.replicas * self.replica.deployment.parallel.devices


def too_slow_alone(replica: Replica, goal: Goal) -> str | None:
    """Why even a request that has the replica to itself misses a limit."""
    texts, deployment = replica.texts, replica.deployment
    prompt = int(np.percentile(texts.prompts, goal.percentile, method="lower"))
    shared = texts.shared(prompt)
    if (first_s := replica.times.time_s(0, 0.0, [(prompt - shared, shared)])) > goal.ttft_s:
        return f"a lone request's first token takes {seconds(first_s)}"
    token_s = deployment.step(1, 1, round(texts.context)).time_s
    if token_s > goal.time_per_token_s and texts.generate > 1:
        return f"a lone request's tokens take {seconds(token_s)} each"
    return None


def smallest_fleet(replica: Replica, goal: Goal, most_devices: float) -> Fleet | None:
    """None if it would take more than `most_devices`. Of equal fleets, that with the engine's own limits."""
    most = int(min(most_devices, MAX_DEVICES)) // replica.deployment.parallel.devices
    best = None
    limits = _with_limits(replica, goal)
    while most and (limited := next(limits, None)):
        if found := _fewest(limited, goal, most):
            best, most = found, found.replicas - 1
    return best


def _most_within_limit(replica: Replica, goal: Goal) -> int:
    """The running requests at which the mean time a token reaches its limit."""
    most, count = replica.most_running, 1

    def is_too_slow(running: int) -> bool:
        return replica.texts.generate > 1 and replica.steady_step_s(running) > goal.time_per_token_s

    while count < most and not is_too_slow(count):
        count *= 4
    return max(bisect_left(range(min(count, most) + 1), True, count // 4 + 1, key=is_too_slow) - 1, 1)


def _with_limits(replica: Replica, goal: Goal) -> Iterator[Replica]:
    """Smaller steps interrupt the running requests for less long, and make new ones wait instead."""
    yield replica
    tokens, sequences, _ = replica.limits
    scheduling = replica.deployment.scheduling
    least = 0 if scheduling.splits_prompts else replica.texts.longest + 1
    capped = min(_most_within_limit(replica, goal), sequences)
    for budget in dict.fromkeys(min(max(size, least, 2 * capped), tokens) for size in (2048, 512)):
        yield replica.with_limits(budget, capped)


def _fewest(replica: Replica, goal: Goal, most: int) -> Fleet | None:
    """The steady state gives a count that no fewer can beat. From there, trials double and then bisect."""
    rate_each = replica.requests_per_s(_most_within_limit(replica, goal))
    failed = ceil(goal.rate / min(rate_each, replica.capacity_per_s * _MOST_LOAD)) - 1
    lone_s, stride, found = replica.steady_step_s(1) * replica.texts.generate, 1 + failed // 8, None
    while found is None:
        if failed >= most or (failed and goal.rate / failed * lone_s < _IDLE):
            return None
        trial = _trial(replica, goal, min(failed + stride, most))
        found, failed, stride = (
            (trial, failed, stride) if trial.meets(goal) else (None, trial.replicas, 2 * stride)
        )
    # Beyond a hundred replicas, one more or less is lost in the noise of a trial.
    while found.replicas - failed > max(1, found.replicas // 100):
        trial = _trial(replica, goal, (found.replicas + failed) // 2)
        found, failed = (trial, failed) if trial.meets(goal) else (found, trial.replicas)
    return found


def _trial(replica: Replica, goal: Goal, replicas: int) -> Fleet:
    """One replica with its share of random arrivals. Those that meet it filling or draining do not count."""
    rate, texts = goal.rate / replicas, replica.texts
    step_s = min(goal.time_per_token_s, replica.steady_step_s(replica.most_running))
    edge = min(ceil(rate * texts.generate * step_s), _MOST_REQUESTS)
    counted = min(max(_TURNOVERS * edge, _FEWEST_REQUESTS), _MOST_REQUESTS)
    servers = replica.serve(Poisson(rate, requests=counted + 2 * edge), 1)
    requests = sorted([r for server in servers for r in server.requests], key=lambda r: r.send_s)[edge:-edge]
    first_s = [r.first_s - r.send_s for r in requests]
    token_s = [(r.end_s - r.first_s) / (r.generate - 1) for r in requests if r.generate > 1] or [0.0]
    return Fleet(
        replica, replicas, *(float(np.percentile(times, goal.percentile)) for times in (first_s, token_s))
    )
