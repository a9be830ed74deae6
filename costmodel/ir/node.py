"""The read-only view of one operator that shape rules and work rules see."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from costmodel.ir.tensor import Shape, Tensor

MICROSOFT = "com.microsoft."


def op_names(names: str, domain: str = "") -> frozenset[str]:
    """From names with spaces between them. `domain` ends with its dot."""
    return frozenset(domain + name for name in names.split())


def qualify(domain: str, op: str) -> str:
    """`Conv` for the standard domain, `com.microsoft.Attention` for any other."""
    return f"{domain}.{op}" if domain else op


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """An operator with its attributes and operand types. Equal layers share one Node."""

    op: str
    domain: str
    opset: int
    #: Numbers, text and tuples of them, as written in the graph: defaults are not filled in.
    attrs: Mapping[str, Any]
    #: None stands for a left-out optional operand.
    inputs: tuple[Tensor | None, ...]
    #: Empty while shapes are still being inferred. Ends with the last output that the graph names.
    outputs: tuple[Tensor, ...] = ()
    #: Set only for a user's rule; built-in rules serve every node of one signature.
    name: str = ""

    @property
    def qualified_op(self) -> str:
        return qualify(self.domain, self.op)

    @property
    def input_shapes(self) -> tuple[Shape | None, ...]:
        return tuple(operand.shape if operand else None for operand in self.inputs)

    @property
    def output_shapes(self) -> tuple[Shape, ...]:
        return tuple(output.shape for output in self.outputs)

    def input(self, index: int) -> Tensor:
        """A required operand."""
        operand = self.optional(index)
        if operand is None:
            raise ValueError(f"operand {index} is missing")
        return operand

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def ints(self, index: int, attr: str = "") -> tuple[int, ...] | None:
        """Operand `index` as integers, or the attribute that held them in older opsets; None if unknown."""
        if attr in self.attrs:
            held = self.attrs[attr]
            return tuple(held) if isinstance(held, tuple) else (held,)
        operand = self.optional(index)
        value = operand.value if operand else None
        return None if value is None else tuple(int(element) for element in value.flat)


def node_like(
    old: Node,
    op: str,
    attrs: Mapping[str, Any],
    inputs: tuple[Tensor | None, ...],
    outputs: tuple[Tensor, ...],
) -> Node:
    """The shared Node of an edited step. `op` is qualified; without one, that of `old` stays."""
    op = op or old.qualified_op
    try:
        return _shared_node(op, old.opset, tuple(attrs.items()), inputs, outputs, old.name)
    except TypeError:  # an attribute holds a tensor, which has no hash
        return replace(old, attrs=attrs, inputs=inputs, outputs=outputs)


@lru_cache(maxsize=1 << 13)
def _shared_node(
    qualified_op: str,
    opset: int,
    attrs: tuple[tuple[str, Any], ...],
    inputs: tuple[Tensor | None, ...],
    outputs: tuple[Tensor, ...],
    name: str,
) -> Node:
    domain, _, op = qualified_op.rpartition(".")
    return Node(op, domain, opset, MappingProxyType(dict(attrs)), inputs, outputs, name)
