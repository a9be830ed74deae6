"""A measured run: what `measure` and `read_profile` return."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from statistics import median
from typing import TYPE_CHECKING, Any

from costmodel.common.json_tables import from_records, json_ready, to_records, tupled
from costmodel.common.rendering import Reported, render
from costmodel.estimator.kernel_tables import KernelTables
from costmodel.ir.tensor import Shape
from costmodel.profiles.kernel_times import KERNEL_COLUMNS, typed

if TYPE_CHECKING:
    import pandas as pd

RANGE_COLUMNS = ("tensor", "node", "minimum", "maximum")
#: Fields that a saved report need not have.
_MAY_BE_ABSENT = ("precision", "parameters", "weight_bytes", "operators", "cpu")


class MeasurementWarning(UserWarning):
    """A measurement or a comparison may not be the one that was meant."""


@dataclass(eq=False, repr=False, kw_only=True)
class Profile(KernelTables, Reported):
    """Measured times. What the source does not tell is None or empty."""

    name: str
    #: "measure", or the format of the file that it was read from.
    source: str
    #: A row a kernel in run order; the columns are TimedKernel's fields, and `end_s`.
    kernels: pd.DataFrame
    #: End to end. From `measure`, the fastest unprofiled run.
    latency_s: float | None = None
    #: The end-to-end time of each run after the warm-up.
    run_times_s: tuple[float, ...] = ()
    #: End to end with the profiler on, which slows small kernels down.
    profiled_latency_s: float | None = None
    #: The one-time cost of loading and optimising the model.
    setup_s: float | None = None
    #: How much the process grew from before the set-up to after the runs.
    memory_growth_bytes: int | None = None
    runtime: str | None = None
    runtime_version: str | None = None
    device_name: str | None = None
    threads: int | None = None
    #: The vectors and caches of the CPU that `measure` ran on, under the keys of a spec.
    cpu: dict[str, Any] = field(default_factory=dict)
    #: The what-ifs that PyTorch ran a graph under.
    dtype: str | None = None
    layout: str | None = None
    #: The type that its convolutions and products mostly ran in.
    precision: str | None = None
    #: Of the graph that `measure` ran, for `compare` to tell it from another; `operators` counts its nodes.
    parameters: int | None = None
    weight_bytes: int | None = None
    operators: dict[str, int] = field(default_factory=dict)
    dims: dict[str, int] = field(default_factory=dict)
    #: The real shape of each tensor, as `estimate(shapes=...)` takes them.
    shapes: dict[str, Shape] = field(default_factory=dict)
    #: On request: `node`, `minimum` and `maximum`, indexed by float tensor.
    ranges: pd.DataFrame | None = None
    #: What the runtime counted itself, such as `pool_hits`.
    counters: dict[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def kernel_sum_s(self) -> float:
        return float(self.kernels["time_s"].sum())

    @property
    def median_s(self) -> float | None:
        return median(self.run_times_s) if self.run_times_s else None

    @property
    def spread_s(self) -> tuple[float, float] | None:
        """The fastest and the slowest run."""
        return (min(self.run_times_s), max(self.run_times_s)) if self.run_times_s else None

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready: the keys are the attributes' names, and a table is a list of rows."""
        names = [*(entry.name for entry in fields(self)), "kernel_sum_s", "median_s", "spread_s"]
        ranges = None if self.ranges is None else to_records(self.ranges.reset_index())
        tables = {"kernels": to_records(self.kernels), "ranges": ranges}
        return {name: tables[name] if name in tables else json_ready(getattr(self, name)) for name in names}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Profile:
        """The reverse of `to_dict`. Raises KeyError, TypeError or ValueError for other data."""
        names = [
            entry.name for entry in fields(cls) if entry.name in data or entry.name not in _MAY_BE_ABSENT
        ]
        given = {name: tupled(data[name]) for name in names}
        given["kernels"] = typed(from_records(given["kernels"], KERNEL_COLUMNS))
        if given["ranges"] is not None:
            given["ranges"] = from_records(given["ranges"], RANGE_COLUMNS).set_index("tensor")
        return cls(**given)

    def __str__(self) -> str:
        return render("text.profile.profile_summary", self)

    def __repr__(self) -> str:
        total = f"{self.kernel_sum_s:.4g} s in" if self.latency_s is None else f"{self.latency_s:.4g} s,"
        return f"<Profile of {self.name} from {self.source}: {total} {len(self.kernels)} kernel(s)>"
