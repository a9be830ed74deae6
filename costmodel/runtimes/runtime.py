"""What a runtime is, and what its passes are told."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from costmodel.common.cache import Table
from costmodel.common.caveats import Caveat
from costmodel.hardware.spec import Device
from costmodel.ir.node import Node
from costmodel.ir.program import Pass, Program
from costmodel.ir.step import Step
from costmodel.ir.work import Work
from costmodel.passes.folding import fold_weights
from costmodel.timing.model import Evidence, Host

Capabilities = TypeVar("Capabilities", bound=Hashable)

#: The driver's context, the libraries' code and their workspaces. A usual figure, not a measured one.
_CONTEXT_BYTES = 600 * 2**20


@dataclass(frozen=True)
class Target(Generic[Capabilities]):
    """All that a runtime's passes may depend on, so that like devices share their kernels."""

    capabilities: Capabilities
    #: The `dtype` and `layout` options. The steps are already retyped.
    dtype: str | None
    layout: str | None
    #: One node's unfused work, memoised.
    work: Callable[[Node], Work] = field(compare=False)
    #: Shared by all graphs on this target. Key it by Nodes and Tensors, never by Steps or Values.
    memo: Table = field(compare=False, default_factory=dict)

    def in_arithmetic_type(self, work: Work) -> Work:
        narrowed = self.dtype == "tf32" and work.dtype == "float32" and work.matrix_flops
        return work._replace(dtype="tf32") if narrowed else work

    def work_of(self, step: Step) -> Work:
        return step.work or self.work(step.node)


class Allocator(NamedTuple):
    """How a runtime holds activations."""

    #: The share of the live activations that it holds besides them.
    slack: float

    def reserve_bytes(self, device: Device, activation_bytes: int) -> int:
        return (_CONTEXT_BYTES if device.kind == "gpu" else 0) + round(activation_bytes * self.slack)


@dataclass(frozen=True, eq=False)
class Runtime(Generic[Capabilities]):
    name: str
    #: Rewrites a region, so that each step is one kernel. None: the steps run as they are written.
    lower: Callable[[Program, Target[Capabilities]], None] | None
    #: What its choice of kernels depends on in a device.
    capabilities: Callable[[Device], Capabilities]
    #: What it does to the whole model as it loads it.
    load: Pass = fold_weights
    #: None: no host and no real kernels, but a pure roofline.
    host: Host | None = None
    #: None: it takes no memory of its own.
    allocator: Allocator | None = None
    #: Its passes say which CPU kernel runs, and the CPU model is calibrated on those.
    names_cpu_kernels: bool = False
    #: What its predictions were checked against, by the kind of device.
    evidence: Mapping[str, Evidence] = field(default_factory=dict)
    #: Why it could not build a kernel that we can price.
    missing_kernel: Callable[[Node, Work, Device], Caveat | None] = lambda node, work, device: None
    #: What the summary should say of it on a device, such as that it is not validated.
    notes: Callable[[Device], tuple[str, ...]] = lambda device: ()

    def reserve_bytes(self, device: Device, activation_bytes: int) -> int:
        return self.allocator.reserve_bytes(device, activation_bytes) if self.allocator else 0


#: One kernel a node, and no memory of its own: the graph as written.
PLAIN = Runtime("plain", None, lambda device: None)


def gpu_only_notes(name: str, device: Device) -> tuple[str, ...]:
    if device.kind == "gpu":
        return ()
    return (f"{name} is modelled on its GPU kernels, and is not validated on {device.name}.",)
