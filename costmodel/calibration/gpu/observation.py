"""A measurement, with the kernels that the estimator says ran in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from costmodel.calibration.gpu.kernel_graphs import AttentionShape
from costmodel.calibration.gpu.timing_tables import KernelTiming
from costmodel.estimator.lowering import HOST_MEMORY
from costmodel.estimator.options import Options
from costmodel.estimator.result import Estimate
from costmodel.estimator.sources import GraphLike
from costmodel.ir.work import Kind, Work
from costmodel.timing.link import transfer_time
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
    #: The bytes copied to the card and back, and their time on the link.
    copied_bytes: tuple[int, int] = (0, 0)
    link_s: float = 0.0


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
    #: Who measured it. Each source's card sits in a machine of its own, whose host is fitted with it.
    source: str = ""
    #: The most independent measurements that its series counts as.
    worth: float = 25.0
    #: It multiplied zeros on tensor cores.
    on_zeros: bool = False
    #: Of a model: networks that share their blocks are left out of a fit together.
    family: str = ""

    @property
    def machine(self) -> tuple[str, str]:
        return self.device, self.source


def lowered(estimate: Estimate) -> Lowered:
    counts: Counter[Work] = Counter()
    run, copied, link_s = estimate._run, [0, 0], 0.0
    for task in run.order:
        if link := run.lowered.costs[task.kernel.cost].link:
            copied[task.kernel.device == HOST_MEMORY] += task.kernel.work.bytes
            link_s += transfer_time(link, task.kernel.work.bytes).time_s
        else:
            work = task.kernel.work
            counts[work._replace(kind=Kind.VIEW) if task.kernel.elided else work] += task.repeats
    host = run.setups[0].host or Host()
    return Lowered(host, tuple(counts.items()), estimate.weight_bytes, (copied[0], copied[1]), link_s)


def series_of(row: KernelTiming) -> Hashable:
    """Rows that one program measured, and that one family of kernels ran."""
    shape = row.shape
    family: Hashable = type(shape).__name__
    if isinstance(shape, AttentionShape):
        family = (shape.causal, shape.q_len == 1)
    elif "norm" in shape.op or shape.op in ("softmax", "bmm"):
        family = shape.op
    return row.source, row.device, row.timing, row.dtype, family
