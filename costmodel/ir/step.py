"""What a program is made of: steps, and the values that flow between them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple

from costmodel.common.caveats import Caveat
from costmodel.ir.node import Node, node_like
from costmodel.ir.tensor import INDEX_TYPES, Shape, Tensor, tensor
from costmodel.ir.work import Work

#: The `op` of a step that no pass may recognise, because the user prices it or its shapes make no sense.
PINNED = ""


class Role(Enum):
    ACTIVATION = auto()
    #: A shape, an index or a setting: nothing trains it, and what follows from it is known before the run.
    CONSTANT = auto()
    PARAMETER = auto()
    #: A parameter's, once it is complete.
    GRADIENT = auto()
    #: An optimiser's.
    STATE = auto()


class Phase(StrEnum):
    FORWARD = auto()
    BACKWARD = auto()
    RECOMPUTE = auto()
    OPTIMIZER = auto()


class Sharding(NamedTuple):
    """How a value is spread over several ranks. Its tensor is one rank's part."""

    ranks: int
    #: None: each rank holds a whole tensor of partial sums.
    axis: int | None


@dataclass(slots=True, eq=False)
class Value:
    """A named tensor. Programs and their forks share values, so a pass makes a new one to change one."""

    name: str
    tensor: Tensor
    #: Why its shape may be wrong.
    guesses: tuple[Caveat, ...] = ()
    role: Role = Role.ACTIVATION
    #: The value whose memory the model has it written into.
    alias: Value | None = field(default=None, repr=False)
    #: None: every rank holds the same, whole tensor.
    sharding: Sharding | None = None


def role_of_stored(stored: Tensor) -> Role:
    return Role.PARAMETER if stored.size > 1 and stored.dtype not in INDEX_TYPES else Role.CONSTANT


def derived(value: Value, suffix: str, shape: Shape | None = None, dtype: str | None = None) -> Value:
    """A value of a pass's own: `value` in another shape or type."""
    old = value.tensor
    new = tensor(dtype or old.dtype, old.shape if shape is None else shape, old.constant)
    return Value(f"{value.name}/{suffix}", new)


def made_constant(name: str, dtype: str, shape: Shape) -> Value:
    """A weight that a pass computes, such as a folded bias."""
    return Value(name, tensor(dtype, shape, True), (), Role.CONSTANT)


def is_constant(value: Value | None) -> bool:
    """The same in every run. A left-out operand counts as such."""
    return value is None or value.tensor.constant


def scalar(value: Value | None) -> float | None:
    """The number in a constant of one element."""
    if value is None or value.tensor.size != 1 or not value.tensor.constant or value.tensor.dtype == "string":
        return None
    array = value.tensor.value
    return None if array is None else float(array.flat[0].real)


@dataclass(slots=True, eq=False)
class Step:
    """One operator as executed. Its operands and results change only through its Program."""

    #: The node's unique name; `parent/child` inside If, Loop, Scan or a function.
    name: str
    #: Qualified by its domain, as in `com.microsoft.Attention`.
    op: str
    attrs: Mapping[str, Any]
    inputs: list[Value | None]
    outputs: tuple[Value, ...]
    #: Its Node when that was last asked for, or that of the step that it was made from.
    last_node: Node = field(repr=False)
    position: int = 0
    repeats: int = 1
    #: Control dependencies: waited for, but not read.
    after: tuple[Value, ...] = ()
    device: str | None = None
    priority: float = 0
    #: The exporter's dotted module path, where it left one.
    module: str = ""
    phase: Phase = Phase.FORWARD
    #: In a runtime's fork, the model's step that it mainly stands for, or serves.
    origin: Step | None = field(default=None, repr=False)
    #: Added on behalf of a node (a cast, a reorder, a copy), so it does none of that node's own work.
    inserted: bool = False
    edited: bool = False
    #: Worked out before the run, so no kernel is needed.
    folded: bool = False
    caveats: tuple[Caveat, ...] = ()
    #: Its operands' guessed shapes do not fit it, so it is charged its bytes and no runtime is shown it.
    conflicted: bool = False
    #: The part of the model that it belongs to, where a parallel layout has numbered them.
    layer: int = 0
    #: The time that the user gave its node.
    time_s: float | None = None
    alive: bool = True
    #: The steps that were fused into this one or dropped beside it.
    absorbed: list[Step] | None = field(default=None, repr=False)
    #: Set by the pass that picks its implementation. None: what its operator's rule says.
    work: Work | None = field(default=None, repr=False)
    #: What a profiler would call it, where that is not its operator.
    label: str = ""
    #: A view that the runtime drops: it forwards its operand, takes no time and has no row.
    elided: bool = False

    def copy(self, position: int, origin: Step | None) -> Step:
        """For a fork. Written out, as `dataclasses.replace` is several times slower."""
        return Step(
            self.name, self.op, self.attrs, self.inputs.copy(), self.outputs, self.last_node, position,
            self.repeats, self.after, self.device, self.priority, self.module, self.phase, origin,
            self.inserted, self.edited, self.folded, self.caveats, self.conflicted, self.layer, self.time_s,
        )  # fmt: skip

    @property
    def node(self) -> Node:
        """Its operator, attributes and operand types, which equal layers share."""
        if self.edited:
            inputs = tuple([value.tensor if value else None for value in self.inputs])
            outputs = tuple([value.tensor for value in self.outputs])
            self.last_node = node_like(self.last_node, self.op, self.attrs, inputs, outputs)
            self.edited = False
        return self.last_node

    @property
    def op_name(self) -> str:
        """Without its domain."""
        return self.op.rpartition(".")[2] or self.last_node.op

    @property
    def opset(self) -> int:
        return self.last_node.opset

    @property
    def is_static(self) -> bool:
        """It gives the same in every run, so a runtime may fold it."""
        return self.folded or (bool(self.outputs) and self.outputs[0].tensor.constant)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def input(self, index: int) -> Value:
        """A required operand, which shape inference has seen already."""
        value = self.inputs[index]
        assert value is not None
        return value

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def other(self, value: Value) -> Value:
        """The operand of a binary operator that is not `value`."""
        return self.input(1 if self.inputs[0] is value else 0)

    def ints(self, index: int, attr: str = "") -> tuple[int, ...] | None:
        """As `Node.ints`, but only for what a runtime knows before the run."""
        if attr in self.attrs:
            return tuple(self.attrs[attr])
        value = self.optional(index)
        array = value.tensor.value if value and value.tensor.constant else None
        return None if array is None else tuple(int(element) for element in array.flat)

    def sources(self) -> tuple[Step, ...]:
        """The model's steps that it stands for, the main one first."""
        if self.absorbed is None:
            return (self.origin or self,)
        parts = [self]
        for part in parts:
            parts += part.absorbed or ()
        return tuple(dict.fromkeys([part.origin or part for part in parts]))
