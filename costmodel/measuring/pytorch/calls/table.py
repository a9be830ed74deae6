"""The table of translations, and reading the operands that PyTorch wants as Python numbers."""

from collections.abc import Callable
from typing import Any

from costmodel.ir.node import Node

#: Takes the node's operands in order, and returns a tensor or a sequence of them.
Call = Callable[..., Any]
#: Takes the torch module and a node. Raises ValueError for a form that has no single PyTorch call.
Translation = Callable[[Any, Node], Call]
TRANSLATIONS: dict[str, Translation] = {}


def translates(*ops: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(ops, translation))
        return translation

    return register


def known_ints(node: Node, index: int, attr: str = "") -> tuple[int, ...]:
    sizes = node.ints(index, attr)
    if sizes is None:
        raise ValueError(f"its operand {index} depends on data")
    return sizes


def optional_ints(node: Node, index: int, attr: str, default: tuple[int, ...]) -> tuple[int, ...]:
    return known_ints(node, index, attr) if node.optional(index) or attr in node.attrs else default


def known_number(node: Node, index: int, attr: str) -> float | None:
    operand = node.optional(index)
    if operand is None:
        return node.attrs.get(attr)
    if operand.value is None:
        raise ValueError(f"its operand {index} depends on data")
    return float(operand.value.item())


def torch_dtype(torch: Any, name: str) -> Any:
    if "float8" in name or name.endswith(("int4", "int2")) or not hasattr(torch, name):
        raise ValueError(f"PyTorch has no plain arithmetic in {name}")
    return getattr(torch, name)


def last_axis_first(pads: tuple[int, ...]) -> list[int]:
    """ONNX lists all the starts, then all the ends; PyTorch wants pairs, from the last axis back."""
    rank = len(pads) // 2
    return [width for axis in reversed(range(rank)) for width in (pads[axis], pads[rank + axis])]
