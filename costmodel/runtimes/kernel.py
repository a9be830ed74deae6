"""What a runtime is given, and the kernels that it answers with."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from costmodel.hardware.spec import Device
from costmodel.ir.node import Node
from costmodel.ir.program import Step, Value
from costmodel.ir.work import Work
from costmodel.timing.model import Evidence, Host


@dataclass(slots=True, eq=False)
class Kernel:
    name: str
    #: As the runtime's own profiler would call it.
    op: str
    work: Work
    #: The steps that it stands for, the main one first. An inserted kernel names the step it serves.
    steps: tuple[Step, ...]
    #: What it reads and writes. A runtime may make Values of its own, such as a reordered copy.
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]
    #: A VIEW that the runtime drops: it forwards its operand, takes no time and has no row.
    elided: bool = False
    #: Added by the runtime (a reorder, a cast, a copy), so it does none of its step's own work.
    inserted: bool = False


@dataclass(eq=False)
class Region:
    """Steps that may fuse with each other: one device, one loop body, in topological order, none folded.

    Constant operands need no kernel; `value.producer` leads to the folded steps behind them.
    """

    steps: list[Step]
    #: Values that are needed outside, so some kernel must output each as it is.
    kept: set[Value]

    @cached_property
    def consumers(self) -> dict[Value, list[Step]]:
        """The steps of this region that read each value, once for each operand slot."""
        readers: dict[Value, list[Step]] = {}
        for step in self.steps:
            for value in step.inputs:
                if value is not None:
                    readers.setdefault(value, []).append(step)
        return readers

    def sole_consumer(self, value: Value) -> Step | None:
        """The one step that needs `value`, which may therefore be fused away."""
        readers = self.consumers.get(value, ())
        return readers[0] if len(readers) == 1 and value not in self.kept else None


@dataclass(frozen=True, slots=True)
class Target:
    """Where and how a region runs."""

    device: Device
    #: The `dtype`, `weight_dtype` and `layout` options. The steps are already retyped.
    dtype: str | None
    weight_dtype: str | None
    layout: str | None
    #: One node's unfused work, memoised.
    work: Callable[[Node], Work]
    #: Lives as long as the Estimator's cache. Key it by Nodes and Tensors, never by Steps or Values.
    memo: dict[Hashable, Any] = field(default_factory=dict)


class Runtime(NamedTuple):
    #: Returns kernels in topological order. Every step must be among some kernel's `steps`.
    lower: Callable[[Region, Target], list[Kernel]]
    #: Device memory that the runtime takes for itself, given the weights' and peak activations' bytes.
    reserve_bytes: Callable[[Device, int, int], int]
    #: What the summary should say of this runtime on a device, such as that it is not validated.
    notes: Callable[[Device], tuple[str, ...]] = lambda device: ()
    host: Host | None = None
    names_cpu_kernels: bool = False
    #: By the kind of device.
    evidence: Mapping[str, Evidence] = {}
