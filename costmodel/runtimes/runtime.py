"""What a runtime is, and what its passes are told."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from costmodel.common.cache import Table
from costmodel.common.caveats import Caveat, Reason
from costmodel.hardware.spec import Device
from costmodel.ir.node import Node
from costmodel.ir.program import Pass, Program
from costmodel.ir.step import Step
from costmodel.ir.work import Kind, Work
from costmodel.passes.folding import fold_weights
from costmodel.passes.training.options import Trainer
from costmodel.timing.model import Evidence, Host, Timing

Capabilities = TypeVar("Capabilities", bound=Hashable)

EVERY_KIND = frozenset(Kind)
#: The driver's context, the libraries' code and their workspaces. A usual figure, not a measured one.
_CONTEXT_BYTES = 600 * 2**20


@dataclass(frozen=True)
class Target(Generic[Capabilities]):
    """All that a runtime's passes may depend on, so that like devices share their kernels."""

    capabilities: Capabilities
    #: The kinds of kernel that multiply float32 tensors in TF32.
    tf32: frozenset[Kind]
    #: The `layout` option.
    layout: str | None
    #: One node's unfused work, memoised.
    work: Callable[[Node], Work] = field(compare=False)
    #: Shared by all graphs on this target. Key it by Nodes and Tensors, never by Steps or Values.
    memo: Table = field(compare=False, default_factory=dict)

    def in_arithmetic_type(self, work: Work) -> Work:
        narrowed = work.kind in self.tf32 and work.dtype == "float32" and work.matrix_flops
        return work._replace(dtype="tf32") if narrowed else work

    def work_of(self, step: Step) -> Work:
        return step.work or self.work(step.node)


class Allocator(NamedTuple):
    """How a runtime holds activations. Its caller holds the inputs throughout."""

    #: The share of the live activations that it holds besides them. None: PyTorch's caching allocator.
    slack: float | None
    #: The operators that may overwrite an operand which nothing else needs. None: all whose work allows it.
    overwriting: frozenset[str] | None = None
    #: In a traced graph, it writes in place and frees where the model's Python code did.
    follows_python: bool = False


@dataclass(frozen=True, eq=False)
class Runtime(Generic[Capabilities]):
    name: str
    #: Rewrites a region, so that each step is one kernel. None: the steps run as they are written.
    lower: Callable[[Program, Target[Capabilities]], None] | None
    #: What its choice of kernels depends on in a device.
    capabilities: Callable[[Device], Capabilities]
    #: What it does to the whole model as it loads it.
    load: Pass = fold_weights
    #: The kinds of kernel that it runs in TF32 where a card has that, unless told not to.
    tf32: frozenset[Kind] = frozenset()
    #: None: no host and no real kernels, but a pure roofline.
    host: Host | None = None
    #: It replays CUDA graphs unless told not to.
    cuda_graph: bool = False
    #: Turns a kernel's time in a library into its time in this runtime, on a GPU.
    retime: Callable[[Work, Timing, Host], Timing] | None = None
    #: None: it takes no memory of its own.
    allocator: Allocator | None = None
    #: Its passes say which CPU kernel runs, and the CPU model is calibrated on those.
    names_cpu_kernels: bool = False
    #: What its predictions were checked against, by the kind of device.
    evidence: Mapping[str, Evidence] = field(default_factory=dict)
    #: Why it could not build a kernel that we can price.
    missing_kernel: Callable[[Node, Work, Device], Caveat | None] = lambda node, work, device: None
    #: It runs a traced graph's calls in the order in which they were made.
    keeps_order: bool = False
    #: None: it only runs inference.
    trainer: Trainer | None = None
    #: What the summary should say of it on a device, such as that it is not validated.
    notes: Callable[[Device], tuple[str, ...]] = lambda device: ()

    def context_bytes(self, device: Device) -> int:
        return _CONTEXT_BYTES if self.allocator and device.kind == "gpu" else 0


#: One kernel a node, and no memory of its own: the graph as written.
PLAIN = Runtime("plain", None, lambda device: None, trainer=Trainer())


def gpu_only_notes(name: str, device: Device) -> tuple[str, ...]:
    if device.kind == "gpu":
        return ()
    return (f"{name} is modelled on its GPU kernels, and is not validated on {device.name}.",)


def cannot_run(cause: str, fix: str = "another runtime= or device") -> Caveat:
    return Caveat(Reason.CANNOT_RUN, f"{cause}; it is priced as if it ran", fix)


def needs_cuda(name: str, device: Device, capability: tuple[int, int]) -> Caveat | None:
    """For a runtime of NVIDIA cards alone. An accelerator, or a GPU that names no target, may be one."""
    if device.kind == "cpu" or (device.compute_capability and not device.cuda_capability):
        return cannot_run(f"{name} does not run on {device.name}")
    if (device.cuda_capability or capability) < capability:
        least = ".".join(map(str, capability))
        return cannot_run(
            f"{name} needs compute capability {least}, and {device.name} has {device.compute_capability}"
        )
    return None
