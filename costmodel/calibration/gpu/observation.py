"""A measurement, with the kernels that the estimator says ran in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from costmodel.calibration.gpu.kernel_graphs import AttentionShape, graph_of
from costmodel.calibration.gpu.timing_tables import KernelTiming
from costmodel.common.errors import FileError, GraphError
from costmodel.estimator.engine import Estimator
from costmodel.estimator.options import Options
from costmodel.estimator.result import Estimate
from costmodel.estimator.sources import GraphLike
from costmodel.hardware.spec import Device
from costmodel.ir.work import Work
from costmodel.runtimes.registry import runtime_named
from costmodel.timing.model import Host

#: The type in which a kernel's operands are stored, where it is not that of its arithmetic.
_STORED_AS = {"tf32": "float32", "float8": "bfloat16", "int8": "float16"}


class Measured(NamedTuple):
    """Any graph, the options that say how it ran, and how it was timed."""

    graph: GraphLike
    options: Options
    timing: str
    latency_s: float


class Lowered(NamedTuple):
    host: Host
    #: Each distinct kernel and how often it runs, in the order of their first runs.
    kernels: tuple[tuple[Work, int], ...]
    resident_bytes: int


class Observation(NamedTuple):
    device: str
    lowered: Lowered
    timing: str
    latency_s: float
    #: Measurements of one series share the model's errors, so a long series counts little more than a short.
    series: Hashable
    is_model: bool = False
    #: Time that the measuring program itself added.
    delay_s: float = 0.0


def lowered(estimate: Estimate) -> Lowered:
    counts: Counter[Work] = Counter()
    for task in estimate._run.order:
        counts[task.kernel.work] += task.repeats
    return Lowered(
        runtime_named(estimate.runtime).host or Host(), tuple(counts.items()), estimate.weight_bytes
    )


def as_measured(row: KernelTiming) -> Measured:
    graph = graph_of(row.shape, _STORED_AS.get(row.dtype, row.dtype))
    dtype = row.dtype if row.dtype in _STORED_AS else None
    options: Options = {"runtime": row.runtime, "dtype": dtype, "layout": row.layout or None}
    return Measured(graph, options, row.timing, row.latency_s)


def _lowered_row(estimator: Estimator, row: KernelTiming) -> Lowered:
    graph, options, *_ = as_measured(row)
    try:
        return lowered(estimator.estimate(graph, **options))
    except GraphError as error:
        raise FileError(f"{row.place}: these sizes do not fit together. {error}") from None


def observe_kernels(rows: Iterable[KernelTiming], devices: Mapping[str, Device]) -> list[Observation]:
    estimators = {name: Estimator(device) for name, device in devices.items()}
    known: dict[Hashable, Lowered] = {}
    observations = []
    for row in rows:
        tensor_cores = row.dtype != "float32" and devices[row.device].has_tensor_cores
        key = (row.shape, row.dtype, row.layout, row.runtime, tensor_cores)
        if key not in known:
            known[key] = _lowered_row(estimators[row.device], row)
        observations.append(Observation(row.device, known[key], row.timing, row.latency_s, series_of(row)))
    return observations


def series_of(row: KernelTiming) -> Hashable:
    """Rows that one program measured, and that one family of kernels ran."""
    shape = row.shape
    family: Hashable = type(shape).__name__
    if isinstance(shape, AttentionShape):
        family = (shape.causal, shape.q_len == 1)
    elif "norm" in shape.op or shape.op in ("softmax", "bmm"):
        family = shape.op
    return row.source, row.device, row.timing, row.dtype, family
