"""One device of an estimate, with the runtime and the time model that the options give it."""

from math import log2
from typing import Any

from costmodel.common.cache import ByIdentity, Cache
from costmodel.common.caveats import Caveat
from costmodel.common.errors import LimitError
from costmodel.estimator.layout import Layout
from costmodel.estimator.options import Settings
from costmodel.hardware import backward_fit, training_fit
from costmodel.hardware.spec import Device
from costmodel.hardware.training_fit import TrainerFit
from costmodel.ir.node import Node, op_names
from costmodel.ir.work import Kind, Work
from costmodel.ops.costing import Costing
from costmodel.runtimes.registry import default_runtime, runtime_named
from costmodel.runtimes.runtime import EVERY_KIND, Target, cannot_run
from costmodel.timing import sustained, training_kernels
from costmodel.timing.collectives import collective_time
from costmodel.timing.model import Conditions, Evidence, Host, TimeModel, Timing
from costmodel.timing.registry import time_model
from costmodel.timing.roofline import UserModel, stated_timing

_SIZES_AN_OCTAVE = 4
_FIRST_WITH_TF32 = (8, 0)
#: The host reads a value from the device, to learn a size or what to run next.
_READ_BY_THE_HOST = op_names(
    "Compress If Loop NonMaxSuppression NonZero Unique aten.item aten.nonzero aten.unique torchvision.nms"
)


class DeviceSetup:
    def __init__(
        self,
        name: str,
        device: Device,
        settings: Settings,
        costing: Costing,
        cache: Cache,
        layout: Layout | None = None,
    ) -> None:
        #: That of its lane.
        self.name = name
        #: Of the job in which it stands for one rank.
        self.layout = layout
        self.device, self.settings, self.cache = device, settings, cache
        self.runtime = runtime_named(
            settings.runtime or ("pytorch" if settings.training else default_runtime(device))
        )
        #: Only a GPU with a host that launches its kernels has such graphs.
        replays = self.runtime.cuda_graph if settings.cuda_graph is None else settings.cuda_graph
        self.cuda_graph = bool(replays and device.kind == "gpu" and self.runtime.host)
        self.host = Host(replays=True) if self.cuda_graph else self.runtime.host
        #: A host issues this device's kernels, and runs ahead of them.
        self.is_launched = device.kind == "gpu" and self.host is not None
        if self.host and self.is_launched and settings.host_cpu:
            self.host = self.host._replace(slowness=settings.host_cpu.slowness)
        #: What published training runs add to the GPU model. None: it is not such a run.
        self.training_fit = training_fit.shipped_fit() if settings.training and self.is_launched else None
        if self.host and self.training_fit:
            self.host = self.host._replace(issue_share=self.host.issue_share * self.trainer_fit.issue_factor)
        choices = (self.runtime.capabilities(device), self._tf32_kinds(), settings.layout)
        #: Equal for the devices that run the same kernels.
        self.key = (self.runtime, costing.key, *choices)
        self.target: Target[Any] = Target(*choices, costing.work, cache.table("kernels", self.key))

    @property
    def threads(self) -> int | None:
        if self.device.kind != "cpu":
            return None
        return self.settings.threads or getattr(self.device.fitted, "threads", self.device.cores)

    @property
    def trainer_fit(self) -> TrainerFit:
        return (self.training_fit and self.training_fit.trainers.get(self.runtime.name)) or TrainerFit()

    @property
    def evidence(self) -> Evidence:
        return self.runtime.evidence.get(self.device.kind, Evidence.NONE)

    def is_read_by_the_host(self, node: Node) -> bool:
        return self.is_launched and node.qualified_op in _READ_BY_THE_HOST

    def missing_kernel(self, node: Node, work: Work) -> Caveat | None:
        if self.cuda_graph and self.is_read_by_the_host(node):
            return cannot_run(
                f"a CUDA graph cannot capture {node.op}, which the host waits for", "cuda_graph=False"
            )
        return None if node.name else self.runtime.missing_kernel(node, work, self.device)

    def _tf32_kinds(self) -> frozenset[Kind]:
        if self.settings.dtype == "tf32":
            return EVERY_KIND
        has_tf32 = (self.device.cuda_capability or (0, 0)) >= _FIRST_WITH_TF32
        return self.runtime.tf32 if has_tf32 and self.settings.dtype is None else frozenset()


class Timer:
    """A device's time model, which times equal work once."""

    def __init__(self, setup: DeviceSetup, weight_bytes: int) -> None:
        device, runtime, settings = setup.device, setup.runtime, setup.settings
        conditions = Conditions(
            setup.host, runtime.names_cpu_kernels, settings.threads, _coarse(weight_bytes)
        )
        if setup.training_fit:
            conditions = conditions._replace(term_factors=sustained.term_factors(device, setup.training_fit))
        key = ("timing", device, conditions, ByIdentity(settings.op_estimator))
        self._timings, self._setup = setup.cache.table(key), setup
        self.model: TimeModel = self._timings.get("model") or self._timings.setdefault(
            "model", time_model(device, conditions, settings.op_estimator)
        )
        self._retime = runtime.retime if setup.is_launched and not settings.op_estimator else None

    def time(self, work: Work, op: str | None = None, name: str | None = None) -> Timing:
        """Only the user's own time model is told the kernel's `op` and `name`."""
        if work.time_s is not None:
            return stated_timing(work.time_s)
        if name is not None and isinstance(self.model, UserModel) and not work.collective:
            return self.model.time(work, op, name)
        setup = self._setup
        timing, host = self._in_a_library(work), setup.host
        if host and setup.training_fit:
            timing = sustained.retimed(
                work, timing, setup.device, setup.training_fit, setup.trainer_fit, host
            )
            # A trainer with fused kernels has its own for its norms too.
            if (trainer := setup.runtime.trainer) and not trainer.fuse:
                timing = training_kernels.retimed(work, timing, setup.device, backward_fit.shipped_fit())
        return self._retime(work, timing, host) if self._retime and host else timing

    def _in_a_library(self, work: Work) -> Timing:
        timing: Timing | None = self._timings.get(work)
        if timing is None and work.collective:
            layout = self._setup.layout
            return collective_time(work, layout.cluster if layout else self._setup.device, self.model)
        if timing is None:
            timing = self._timings[work] = self.model.time(work)
        return timing


def check_size(work: Work) -> None:
    if max(work.flops, work.bytes) > 10**100:
        raise LimitError("A node has more than 1e100 FLOPs or bytes, the limit. Check its shapes.")


def _coarse(size_bytes: int) -> int:
    """Rounded, so that graphs of about one size share their timings."""
    steps = round(log2(min(size_bytes, 2**63)) * _SIZES_AN_OCTAVE) if size_bytes else None
    return 0 if steps is None else round(2 ** (steps / _SIZES_AN_OCTAVE))
