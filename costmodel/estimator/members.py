"""The devices of one estimate, each with its runtime and time model, and the caches that outlive it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from math import log2
from typing import Any

from costmodel.common.errors import LimitError
from costmodel.estimator.options import Settings
from costmodel.hardware.spec import Device
from costmodel.ir.work import Trait, UserRule, Work
from costmodel.ops.costing import Costing
from costmodel.runtimes.kernel import Runtime, Target
from costmodel.runtimes.registry import default_runtime, runtime_named
from costmodel.timing.model import Conditions, TimeModel, Timing
from costmodel.timing.registry import time_model

#: Entries in all of an Estimator's caches together; each takes well under a kilobyte.
_MAX_CACHED = 100_000
_SIZES_AN_OCTAVE = 4


@dataclass
class Timer:
    """A time model that times equal work once."""

    model: TimeModel
    tf32: bool
    timings: dict[Work, Timing] = field(default_factory=dict)

    def time(self, work: Work) -> Timing:
        timing = self.timings.get(work)
        if timing is None:
            narrowed = self.tf32 and work.dtype == "float32" and (work.gemms or Trait.OPAQUE in work.traits)
            if max(work.flops, work.bytes) > 10**100:
                raise LimitError("A node has more than 1e100 FLOPs or bytes, the limit. Check its shapes.")
            timing = self.timings[work] = self.model.time(work._replace(dtype="tf32") if narrowed else work)
        return timing


@dataclass
class Caches:
    """Everything is keyed by what it depends on, so dropping it all changes no result."""

    shapes: dict[Hashable, Any] = field(default_factory=dict)
    costings: dict[Hashable, tuple[Costing, dict[Hashable, Any]]] = field(default_factory=dict)
    timers: dict[Hashable, Timer] = field(default_factory=dict)

    def drop_if_full(self) -> None:
        entries = len(self.shapes) + sum(100 + len(timer.timings) for timer in self.timers.values())
        for costing, memo in self.costings.values():
            entries += 100 + len(costing.works) + len(memo)
        if entries > _MAX_CACHED:
            self.shapes, self.costings, self.timers = {}, {}, {}

    def costing(self, rules: Mapping[str, UserRule]) -> tuple[Costing, dict[Hashable, Any]]:
        """With the runtimes' memo, which holds Work and so depends on the rules."""
        key = tuple((op, id(rule)) for op, rule in rules.items())
        if key not in self.costings:
            self.costings[key] = Costing(rules), {}
        return self.costings[key]


class Member:
    """One device, under the name that its lane has."""

    def __init__(self, name: str, device: Device, settings: Settings, caches: Caches) -> None:
        self.name, self.device = name, device
        self.runtime_name = settings.runtime or default_runtime(device)
        self.runtime: Runtime = runtime_named(self.runtime_name)
        costing, memo = caches.costing(settings.rules)
        self.target = Target(
            device, settings.dtype, settings.weight_dtype, settings.layout, costing.work, memo
        )
        self._settings, self._timers = settings, caches.timers

    @property
    def threads(self) -> int | None:
        if self.device.kind != "cpu":
            return None
        return self._settings.threads or getattr(self.device.fitted, "threads", self.device.cores)

    def timer(self, weight_bytes: int) -> Timer:
        settings = self._settings
        conditions = Conditions(
            self.runtime.host, self.runtime.names_cpu_kernels, settings.threads, _coarse(weight_bytes)
        )
        tf32 = settings.dtype == "tf32"
        key = (self.device, conditions, tf32, id(settings.op_estimator))
        if key not in self._timers:
            self._timers[key] = Timer(time_model(self.device, conditions, settings.op_estimator), tf32)
        return self._timers[key]


def _coarse(size_bytes: int) -> int:
    """Rounded, so that graphs of about one size share their timings."""
    steps = round(log2(min(size_bytes, 2**63)) * _SIZES_AN_OCTAVE) if size_bytes else None
    return 0 if steps is None else round(2 ** (steps / _SIZES_AN_OCTAVE))
