"""One measured kernel, and the table that a Profile makes of many."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, NamedTuple

from costmodel.common.json_tables import from_records
from costmodel.ir.tensor import Shape

if TYPE_CHECKING:
    import pandas as pd

#: Picks the one time that stands for a kernel's times in several runs, such as `min`.
Statistic = Callable[[list[float]], float]
_FIRST_COLUMNS = ("name", "op", "nodes", "lane", "repeats", "start_s", "end_s", "time_s")


@dataclass(frozen=True, slots=True)
class TimedKernel:
    """A row of `Profile.kernels`. What the source does not tell keeps its default."""

    name: str
    #: All its repeats in one run, less the kernels nested in it.
    time_s: float
    op: str = ""
    #: The graph's nodes that it stands for, the main one first.
    nodes: tuple[str, ...] = ()
    #: Added by the runtime (a reorder, a copy) on behalf of `nodes`.
    inserted: bool = False
    device: str = ""
    lane: str = ""
    repeats: int = 1
    #: None: straight after the kernel before it.
    start_s: float | None = None
    macs: int | None = None
    flops: int | None = None
    bytes: int | None = None
    input_shapes: tuple[Shape, ...] = ()
    output_shapes: tuple[Shape, ...] = ()
    outputs: tuple[str, ...] = ()
    module: str = ""
    kernel_shape: Shape = ()
    strides: Shape = ()
    pads: Shape = ()
    dilations: Shape = ()


_FIELDS = tuple(field.name for field in fields(TimedKernel))
KERNEL_COLUMNS = tuple(dict.fromkeys((*_FIRST_COLUMNS, *_FIELDS)))


class Run(NamedTuple):
    #: End to end; None where the source does not mark its runs.
    time_s: float | None
    kernels: list[TimedKernel]
    notes: tuple[str, ...] = ()


def merge_repeats(kernels: Iterable[TimedKernel]) -> list[TimedKernel]:
    """One row for all the calls of a kernel in one run, as in a loop."""
    merged: dict[tuple[str, str], TimedKernel] = {}
    for kernel in kernels:
        key = (kernel.name, kernel.op)
        if first := merged.get(key):
            kernel = replace(
                first, time_s=first.time_s + kernel.time_s, repeats=first.repeats + kernel.repeats
            )
        merged[key] = kernel
    return list(merged.values())


def typical_run(runs: Sequence[list[TimedKernel]], statistic: Statistic) -> list[TimedKernel]:
    """The kernels of the run whose sum is typical, each with its own typical time over all runs."""
    times: dict[tuple[str, int], list[float]] = {}
    for run in runs:
        for key, kernel in _numbered(run):
            times.setdefault(key, []).append(kernel.time_s)
    sums = [sum(kernel.time_s for kernel in run) for run in runs]
    wanted = statistic(sums)
    chosen = runs[min(range(len(runs)), key=lambda index: abs(sums[index] - wanted))]
    return [replace(kernel, time_s=statistic(times[key])) for key, kernel in _numbered(chosen)]


def _numbered(run: list[TimedKernel]) -> Iterator[tuple[tuple[str, int], TimedKernel]]:
    seen: Counter[str] = Counter()
    for kernel in run:
        seen[kernel.name] += 1
        yield (kernel.name, seen[kernel.name]), kernel


def kernel_table(kernels: Iterable[TimedKernel]) -> pd.DataFrame:
    """`Profile.kernels`, in run order. A lane runs one kernel at a time."""
    lane_ends: dict[str, float] = {}
    rows = []
    for kernel in kernels:
        lane = kernel.lane or kernel.device or "run"
        start_s = max(kernel.start_s or 0.0, lane_ends.get(lane, 0.0))
        lane_ends[lane] = start_s + kernel.time_s
        row = {name: getattr(kernel, name) for name in _FIELDS}
        rows.append(row | {"lane": lane, "start_s": start_s, "end_s": lane_ends[lane]})
    return typed(from_records(rows, KERNEL_COLUMNS))


def typed(kernels: pd.DataFrame) -> pd.DataFrame:
    """Counts are floats, as a source may tell them for some kernels only."""
    floats = dict.fromkeys(["start_s", "end_s", "time_s", "macs", "flops", "bytes"], float)
    return kernels.astype(floats | {"repeats": int, "inserted": bool})
