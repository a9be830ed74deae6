"""The state of binding one graph or subgraph, and what to assume where a shape cannot be inferred."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from costmodel.binding.dimensions import Dimensions
from costmodel.common.caveats import Caveat, Reason
from costmodel.common.errors import GraphError
from costmodel.frontends.checked_graph import CheckedGraph, Definition
from costmodel.ir.node import Node
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import Tensor, tensor
from costmodel.ops.inference import Inferred
from costmodel.ops.onnx_reference import SHAPE_OPERANDS

# Every guess is listed at its origin. Carrying all of them downstream would be quadratic.
_MAX_CARRIED_GUESSES = 4


@dataclass(slots=True)
class Trace:
    """What binding has produced so far. Each branch of an undecided If gets its own."""

    steps: list[Step] = field(default_factory=list)
    weights: list[Value] = field(default_factory=list)
    values: dict[str, Value] = field(default_factory=dict)

    def absorb(self, inner: Trace, prefix: str) -> None:
        self.steps += inner.steps
        self.weights += inner.weights
        for name, value in inner.values.items():
            if self.values.setdefault(name, value) is not value:
                self.values[prefix + name] = value


@dataclass(slots=True)
class Scope:
    checked: CheckedGraph
    trace: Trace
    #: The tensors visible here, by their local names.
    visible: dict[str, Value]
    #: Put before the names of nodes, and (inside a function, whose names repeat) of tensors.
    prefix: str = ""
    tensor_prefix: str = ""
    #: The attributes of the enclosing function's call.
    call_attrs: Mapping[str, Any] | None = None
    #: Inherited by every step here from the If, Loop or call around it.
    guesses: tuple[Caveat, ...] = ()
    after: tuple[Value, ...] = ()
    device: str | None = None
    priority: float = 0
    module: str = ""


def merged_guesses(values: Iterable[Value | None], guesses: tuple[Caveat, ...] = ()) -> tuple[Caveat, ...]:
    for value in values:
        if value is not None and value.guesses and value.guesses != guesses:
            both = tuple(dict.fromkeys(guesses + value.guesses)) if guesses else value.guesses
            guesses = both[:_MAX_CARRIED_GUESSES]
    return guesses


class Conflict(NamedTuple):
    """A node whose operands contradict each other. If they rest on `guesses`, those may be to blame."""

    name: str
    node: Node
    cause: str
    guesses: tuple[Caveat, ...]

    def error(self) -> GraphError:
        operands = ", ".join(map(repr, self.node.inputs[:8])) or "no operands"
        return GraphError(
            f"Node {self.name!r} ({self.node.op}) cannot take {operands}: {self.cause.rstrip('. ')}. "
            "Check the model, and the sizes given to its inputs."
        )


def pin_argument(names: list[str]) -> str:
    return "shapes={" + ", ".join(f"{name!r}: (...)" for name in names[:4]) + "}"


def guess_caveat(
    scope: Scope, definition: Definition, inferred: Inferred, guesses: tuple[Caveat, ...]
) -> Caveat:
    node = inferred.node
    outputs = [scope.tensor_prefix + name for name in definition.outputs if name] or [definition.name]
    pin = pin_argument(outputs)
    if inferred.error is not None:
        detail = f"{node.op} cannot take the guessed shapes ({inferred.error.rstrip('. ')})"
        return Caveat(Reason.UNKNOWN_SHAPE, detail, guesses[-1].fix if guesses else pin)
    if inferred.doubt is Reason.UNKNOWN_SHAPE:
        detail = f"the shape of {outputs[0]!r}, made by {node.qualified_op}, is a guess"
        return Caveat(Reason.UNKNOWN_SHAPE, detail, f"{pin}, or output_shapes in rules=")
    for index in SHAPE_OPERANDS.get(node.qualified_op, ()):
        if (operand := node.optional(index)) and operand.constant and operand.contents is None:
            absent = scope.tensor_prefix + definition.inputs[index]
            detail = f"the shape of {outputs[0]!r} needs {absent!r}, whose data is absent"
            fix = f"put the external data file beside the model, or values={{{absent!r}: [...]}}"
            return Caveat(Reason.UNKNOWN_SHAPE, detail, fix)
    detail = f"{outputs[0]!r} ({node.op}) is taken as {list(node.outputs[0].shape)}"
    return Caveat(Reason.DATA_DEPENDENT_SIZE, detail, pin)


def declared_tensor(declared: Mapping[str, Any] | None, guess: Tensor, dimensions: Dimensions) -> Tensor:
    """What the file says of a tensor. It may be stale, so it improves a guess but does not settle it."""
    if declared is None:
        return guess
    if declared["shape"] is None:
        return tensor(declared["dtype"], guess.shape)
    sizes = [dimensions.size_of(dimension) for dimension in declared["shape"]]
    fallback = guess.shape if len(guess.shape) == len(sizes) else (1,) * len(sizes)
    pairs = zip(sizes, fallback, strict=True)
    return tensor(declared["dtype"], tuple(other if size is None else size for size, other in pairs))
