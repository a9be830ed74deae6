"""A measurement, with the kernels that the estimator says ran in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from costmodel.calibration.gpu.kernel_graphs import AttentionShape
from costmodel.calibration.gpu.timing_tables import KernelTiming
from costmodel.estimator.options import Options
from costmodel.estimator.result import Estimate
from costmodel.estimator.sources import GraphLike
from costmodel.ir.work import Work
from costmodel.timing.model import Host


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
    return Lowered(estimate._run.setups[0].host or Host(), tuple(counts.items()), estimate.weight_bytes)


def series_of(row: KernelTiming) -> Hashable:
    """Rows that one program measured, and that one family of kernels ran."""
    shape = row.shape
    family: Hashable = type(shape).__name__
    if isinstance(shape, AttentionShape):
        family = (shape.causal, shape.q_len == 1)
    elif "norm" in shape.op or shape.op in ("softmax", "bmm"):
        family = shape.op
    return row.source, row.device, row.timing, row.dtype, family
