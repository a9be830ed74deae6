"""A graph as read from networkx: checked, ordered, and with operands named by tensor."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from costmodel.common.errors import GraphError, OptionError, suggest
from costmodel.ir.calls import Call
from costmodel.ir.operator import Operator
from costmodel.ir.tensor import Array, Shape, Tensor

Dimension = int | str | None


@dataclass(slots=True, eq=False)
class Source:
    """An Input, a Weight, or a Capture of an enclosing graph's tensor."""

    name: str
    op: str
    tensor: str
    dtype: str = "float32"
    #: None where even the rank is unknown.
    shape: tuple[Dimension, ...] | None = None
    value: Array | None = None
    device: str | None = None
    #: A Weight's tensor, where no size is symbolic.
    stored: Tensor | None = None


@dataclass(slots=True, eq=False)
class Definition:
    """Any other node."""

    name: str
    operator: Operator
    #: Tensor names; "" stands for a left-out operand or output.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: Tensors that it waits for without reading: control dependencies, and what its subgraphs capture.
    after: tuple[str, ...] = ()
    #: Subgraphs by attribute name. They are not among the operator's attrs.
    bodies: Mapping[str, CheckedGraph] | None = None
    overload: str = ""
    module: str = ""
    device: str | None = None
    priority: float = 0
    #: The `shape` and `dtype` that the user wrote for its first output.
    stated: Mapping[str, Any] | None = None
    call: Call | None = None
    time_s: float | None = None


@dataclass(eq=False)
class CheckedGraph:
    name: str
    sources: list[Source]
    #: In topological order.
    definitions: list[Definition]
    #: Tensor names, in the graph's order.
    inputs: list[str]
    outputs: list[str]
    #: The graph's own attributes: opsets, functions, default_dims, declared, origin.
    settings: Mapping[str, Any]
    #: Some node may be no ancestor of the outputs.
    has_unused: bool = False
    #: As `Program.calls`.
    calls: Mapping[str, Call] = field(default_factory=dict)
    #: For a model that is traced anew at each size: its graph for a `batch`, `dims` and `shapes`.
    at_sizes: Callable[[int | None, Mapping[str, int], Mapping[str, Shape]], CheckedGraph] | None = None

    @property
    def captures(self) -> list[str]:
        return [source.tensor for source in self.sources if source.op == "Capture"]


def topological(definitions: list[Definition], given: set[str]) -> list[Definition]:
    """The given order, with any node that comes too late moved ahead of its first reader."""
    ready = {"", *given}
    ordered: list[Definition] = []
    producers: dict[str, Definition] = {}
    placed_early: set[Definition] = set()
    for definition in definitions:
        if definition in placed_early:
            continue
        if ready.issuperset(definition.inputs) and ready.issuperset(definition.after):
            ordered.append(definition)
            ready.update(definition.outputs)
            continue
        producers = producers or {name: d for d in definitions for name in d.outputs}
        for ancestor in _ancestors_first(definition, producers, ready):
            ordered.append(ancestor)
            placed_early.add(ancestor)
    return ordered


def _ancestors_first(last: Definition, producers: dict[str, Definition], ready: set[str]) -> list[Definition]:
    ordered = []
    path = {last: iter((*last.inputs, *last.after))}
    while path:
        current = next(reversed(path))
        missing = next((name for name in path[current] if name not in ready), None)
        if missing is None:
            path.popitem()
            ordered.append(current)
            ready.update(current.outputs)
        elif (before := producers[missing]) in path:
            cycle = list(path)[list(path).index(before) :]
            names = " <- ".join(repr(definition.name) for definition in [*cycle[:8], before])
            raise GraphError(f"The graph has a cycle: {names}. Remove an edge, or use a Loop.")
        else:
            path[before] = iter((*before.inputs, *before.after))
    return ordered


def wanted_tensors(checked: CheckedGraph, outputs: Sequence[str]) -> list[str]:
    """The tensors that `outputs=` names, directly or through their nodes."""
    tensors = {source.name: (source.tensor,) for source in checked.sources} | {
        definition.name: definition.outputs for definition in checked.definitions
    }
    tensors |= {name: (name,) for names in tensors.values() for name in names if name}
    for name in outputs:
        if name not in tensors:
            raise OptionError(
                f"outputs: {name!r} is no tensor or node of the graph. {suggest(name, tensors)}"
            )
    return list(dict.fromkeys(tensor for name in outputs for tensor in tensors[name] if tensor))


def ancestors(checked: CheckedGraph, outputs: Collection[str]) -> tuple[list[Definition], set[str]]:
    """The nodes that `outputs` need, in order, and the tensors that those read."""
    needed = set(outputs)
    kept = []
    for definition in reversed(checked.definitions):
        if not needed.isdisjoint(definition.outputs):
            kept.append(definition)
            needed.update(definition.inputs, definition.after)
            needed.discard("")
    return kept[::-1], needed
