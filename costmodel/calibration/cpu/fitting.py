"""From the times of probes to unit costs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from costmodel.calibration.cpu.trials import Trial
from costmodel.common.extras import require
from costmodel.hardware.spec import Device
from costmodel.ir.tensor import Array
from costmodel.ir.work import Work
from costmodel.timing.cpu.counting import usage_of
from costmodel.timing.cpu.machine import MIB, Costs, Machine, Usage, cycled_bytes
from costmodel.timing.cpu.model import costs_ns

#: A round this much slower than a probe's fastest was disturbed by something else.
DISTURBED = 1.12
#: Doubling a cost from its default weighs as much as this relative error on one probe.
_PULL_TO_DEFAULTS = 0.04
#: Errors past this count linearly, so that a few odd probes do not bend the rest.
_OUTLIER = 0.05
_ITERATIONS = 6
_L3_CANDIDATES_MIB = (4, 6, 8, 11, 14, 18, 22, 27, 33, 40, 50, 64)


class Observation(NamedTuple):
    family: str
    works: Sequence[Work]
    copies: int
    threads: int
    #: Infinite for a cold run.
    resident_bytes: float
    time_ns: float


class Solution(NamedTuple):
    cost_ns: dict[str, float]
    usable_l3_mib: float
    #: Predicted over measured, less one, for each observation.
    errors: Array


def undisturbed_s(times: Sequence[float]) -> float:
    """The typical time among the fastest rounds. A long model cannot keep up a short probe's luckiest."""
    return median(time for time in times if time <= DISTURBED * min(times))


def observations_of(trial: Trial) -> Iterator[Observation]:
    shared = trial.probe.family, trial.works, trial.copies, trial.threads
    resident_bytes = cycled_bytes(trial.works * trial.copies, trial.weight_bytes)
    yield Observation(*shared, resident_bytes, 1e9 * undisturbed_s(trial.warm_s))
    if trial.probe.cold:
        yield Observation(*shared, float("inf"), 1e9 * undisturbed_s(trial.cold_s))


class _Problem:
    """The observations' terms, given how much of the last cache is usable."""

    def __init__(self, host: Device, observations: Sequence[Observation], l3_mib: float | None) -> None:
        self.observations = observations
        self._terms = {term: index for index, term in enumerate(costs_ns(host))}
        self._usages: list[list[Usage]] = []
        for seen in observations:
            machine = Machine.of(host, seen.threads, seen.resident_bytes)
            machine = machine._replace(l3_bytes=l3_mib * MIB) if l3_mib else machine
            self._usages.append([usage_of(work, machine, self._terms) for work in seen.works])

    def relative_amounts(self, costs: Costs) -> Array:
        """Times the costs, a row gives an observation's predicted over its measured time."""
        rows = np.zeros((len(self.observations), len(self._terms)))
        for row, seen, usages in zip(rows, self.observations, self._usages, strict=True):
            amounts: defaultdict[str, float] = defaultdict(float)
            for usage in usages:
                for term, amount in usage.exposed_amounts(costs):
                    amounts[term] += seen.copies * amount
            amounts["run.call"] = 1
            # Probes let their threads sleep between runs. Real sessions keep them spinning.
            amounts["threads.wake"] = any(usage.share < 1 for usage in usages)
            for term, amount in amounts.items():
                row[self._terms[term]] = amount / seen.time_ns
        return rows

    def errors(self, costs: Costs) -> Array:
        return np.asarray(self.relative_amounts(costs) @ list(costs.values()) - 1)

    def solve(self, defaults: Costs, start: Costs) -> dict[str, float]:
        """Non-negative least squares, repeated because what overlap hides depends on the costs."""
        nnls = require("scipy.optimize", "measure").nnls
        scale, costs = np.array(list(defaults.values())), dict(start)
        for _ in range(_ITERATIONS):
            rows, current = self.relative_amounts(costs), np.array(list(costs.values()))
            weights = np.sqrt(_OUTLIER / np.maximum(abs(rows @ current - 1), _OUTLIER))
            # The pull is on a cost's ratio to its default, so it fades as the probes ask for many times that.
            pull = np.diag(_PULL_TO_DEFAULTS / np.maximum(current / scale, 1))
            system = np.vstack([rows * scale * weights[:, None], pull])
            found, _ = nnls(system, np.concatenate([weights, pull.diagonal()]), maxiter=50 * len(scale))
            # Damped steps: a full one can swing a kernel between its memory and its arithmetic bound.
            costs = dict(zip(costs, map(float, 0.3 * current + 0.7 * found * scale), strict=True))
        return costs


def fit(host: Device, observations: Sequence[Observation]) -> Solution:
    """A term that no probe pins down stays at its default, scaled by the machine's overall speed."""
    problem, defaults = _Problem(host, observations, None), costs_ns(host)
    slowness = 1 / (1 + float(np.median(problem.errors(defaults))))
    defaults = {term: cost * slowness for term, cost in defaults.items()}
    costs = problem.solve(defaults, defaults)
    l3_mib = _usable_l3_mib(host, observations, costs)
    problem = _Problem(host, observations, l3_mib)
    costs = problem.solve(defaults, costs)
    return Solution(costs, l3_mib, problem.errors(costs))


def _usable_l3_mib(host: Device, observations: Sequence[Observation], costs: Costs) -> float:
    sweep = [seen for seen in observations if seen.family == "cache"]
    assumed = Machine.of(host, 1, 0).l3_bytes / MIB
    if len(sweep) < 3:
        return assumed
    candidates = (assumed, *(mib for mib in _L3_CANDIDATES_MIB if mib <= (host.l3_mib or mib)))
    return min(candidates, key=lambda mib: float(np.std(_Problem(host, sweep, mib).errors(costs))))
