"""One comparison as rows to fit: its measured times, and the engine's times for them on any spec."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from costmodel.common.cache import Cache
from costmodel.estimator.engine import Estimator
from costmodel.estimator.result import Estimate
from costmodel.estimator.setup import DeviceSetup, Timer
from costmodel.estimator.tasks import resident_bytes, timed
from costmodel.hardware.spec import Device
from costmodel.ir.tensor import Array
from costmodel.ir.work import Work
from costmodel.profiles.comparison import Comparison
from costmodel.profiles.kernel_names import SUBGRAPH_OPS
from costmodel.profiles.profile import MeasurementWarning, Profile
from costmodel.profiles.side_by_side import compare
from costmodel.schedule.scheduler import schedule
from costmodel.timing.cpu.model import CpuModel
from costmodel.timing.model import Timing

#: With more of the estimate in marked nodes, its latency says little about the device.
_MOST_MARKED = 0.05
_LEAST_PROFILER_S = 0.5e-6
Timings = Mapping[Work, Timing]
#: Kernels' work, and how often each runs.
Kernels = frozenset[tuple[Work, int]]


class Row(NamedTuple):
    """Kernels that were matched with a measured time. Equal layers make one row."""

    kernels: Kernels
    measured_s: float
    #: How many timed kernels that is.
    calls: int


class _KnowingTimer(Timer):
    def __init__(self, setup: DeviceSetup, weight_bytes: int, known: Timings, but: Iterable[Work]) -> None:
        super().__init__(setup, weight_bytes)
        self._timings.update(known.items())
        for work in but:
            del self._timings[work]


class Replay:
    def __init__(self, comparison: Comparison, estimate: Estimate, profile: Profile) -> None:
        self.profile, self._run = profile, estimate._run
        #: Equal for one model at any batch size. Exporters give many models the same name.
        self.model = estimate.name, estimate.parameters
        self.setup = copy(self._run.setups[0])
        if self.setup.device.kind == "cpu":
            # Which kernels run does not depend on the threads, so they are timed at the measured count.
            threads = profile.threads or estimate.threads
            self.setup.settings = replace(self.setup.settings, threads=threads)
        lowered = self._run.lowered
        (self._resident_bytes,) = resident_bytes(lowered, [self.setup])
        self._repeats: Counter[Work] = Counter()
        for kernel in lowered.kernels:
            if not lowered.costs[kernel.cost].link:
                self._repeats[kernel.work] += kernel.repeats * (not kernel.elided)
        self.works = list(self._repeats)
        self._is_sum = not (self.setup.is_launched or any(cost.link for cost in lowered.costs))
        # A profiler slows the host, so of a run that it recorded only the kernels count.
        rows = list(self._rows(comparison, estimate))
        profiled = profile.latency_s == profile.profiled_latency_s and bool(rows)
        trusted = not profiled and estimate.inaccurate_share <= _MOST_MARKED
        self.latency_s = (profile.latency_s or None) if trusted else None
        self.rows = rows
        place = {work: index for index, work in enumerate(self.works)}
        pairs = [(index, place[work], n) for index, row in enumerate(rows) for work, n in row.kernels]
        self._row_of, self._work_of, self._count = np.array(pairs, np.int64).reshape(-1, 3).T

    def on(self, device: Device) -> "Replay":
        """The same measurement beside the kernels that `device` runs."""
        assert self._run.asked
        graph, options = self._run.asked
        again = Estimator(device, **options).estimate(graph)
        with warnings.catch_warnings():
            # The user has had them from the first comparison.
            warnings.simplefilter("ignore", MeasurementWarning)
            return Replay(compare(again, self.profile), again, self.profile)

    def _rows(self, comparison: Comparison, estimate: Estimate) -> Iterator[Row]:
        """Without marked nodes, whose work is not known, and transfers, which no term prices."""
        lowered, marked = self._run.lowered, estimate.inaccurate_nodes
        sound = {
            kernel.name: kernel
            for kernel in lowered.kernels
            if not lowered.costs[kernel.cost].link and not any(step.name in marked for step in kernel.steps)
        }
        table = comparison.table
        table = table[
            (table["predicted_s"] > 0) & (table["measured_s"] > 0) & ~table["op"].isin(SUBGRAPH_OPS)
        ]
        times_s: defaultdict[Kernels, list[float]] = defaultdict(list)
        for names, measured_s in zip(table["kernels"], table["measured_s"], strict=True):
            if all(name in sound for name in names):
                counts: Counter[Work] = Counter()
                for name in names:
                    counts[sound[name].work] += sound[name].repeats
                times_s[frozenset(counts.items())].append(measured_s)
        for kernels, each_s in times_s.items():
            scaled = frozenset((work, count * len(each_s)) for work, count in kernels)
            yield Row(scaled, sum(each_s), sum(count for _, count in scaled))

    @property
    def profiler_s(self) -> float:
        """About what the profiler added to each kernel. Only a run without it can tell."""
        if not (self.latency_s and self.rows):
            return 0.0
        excess_s = (self.profile.kernel_sum_s - self.latency_s) / len(self.profile.kernels)
        return min(max(excess_s, _LEAST_PROFILER_S), *(row.measured_s / row.calls for row in self.rows))

    def hangs_on_caches(self) -> list[bool]:
        """For each row, whether its time on a CPU turns on what earlier kernels left in the caches."""
        timer = self.timer(self.setup.device)
        return [
            isinstance(timer.model, CpuModel)
            and all(not work.gemms and timer.time(work).bound != "compute" for work, _ in row.kernels)
            for row in self.rows
        ]

    def timer(self, device: Device, known: Timings | None = None, but: Iterable[Work] = ()) -> Timer:
        """On `device`. Timings that are `known` are kept, `but` for some."""
        setup = copy(self.setup)
        setup.device, setup.cache = device, Cache()
        return _KnowingTimer(setup, self._resident_bytes, known or {}, but)

    def timings(self, timer: Timer, works: Iterable[Work] | None = None) -> dict[Work, Timing]:
        return {work: timer.time(work) for work in (self.works if works is None else works)}

    def predicted_s(self, timer: Timer, timings: Timings) -> Array:
        """Each row's time, then the latency."""
        times_s = np.array([timing.time_s for timing in timings.values()])
        rows_s = np.bincount(self._row_of, self._count * times_s[self._work_of], len(self.rows))
        if self._is_sum or not self.latency_s:
            return np.append(rows_s, timer.model.run_overhead_s + times_s @ list(self._repeats.values()))
        tasks = timed(self._run.lowered, [self.setup], [timer])
        order = schedule(
            tasks, self.setup.settings.new_queue(), {self.setup.name: timer.model.run_overhead_s}
        )
        return np.append(rows_s, max(task.end_s for task in order))
