"""The `shape` and `dtype` that a user wrote on an operator's node, which inference must bear out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from costmodel.binding.dimensions import Dimensions
from costmodel.binding.scope import Scope, declared_tensor
from costmodel.common.errors import GraphError
from costmodel.frontends.checked_graph import Definition
from costmodel.ir.node import Node


def with_stated(node: Node, stated: Mapping[str, Any], dimensions: Dimensions) -> Node:
    """`node`, whose outputs are guesses, with the first as stated."""
    guess, *others = node.outputs
    first = declared_tensor({**stated, "dtype": stated["dtype"] or guess.dtype}, guess, dimensions)
    return replace(node, outputs=(first, *others))


def check_stated(scope: Scope, definition: Definition, dimensions: Dimensions) -> None:
    stated, value = definition.stated, scope.visible.get(definition.outputs[0])
    if stated is None or value is None or value.guesses:
        return
    name, inferred = scope.prefix + definition.name, value.tensor
    if stated["dtype"] not in (None, inferred.dtype):
        raise GraphError(
            f"Node {name!r} has dtype={stated['dtype']!r}, but its operands make it {inferred.dtype}. "
            "Drop it, and set `dtype` on the Inputs and Weights, add a Cast, or pass dtype= to estimate."
        )
    if stated["shape"] is None:
        return
    sizes = [dimensions.size_of(dimension) for dimension in stated["shape"]]
    pairs = zip(sizes, inferred.shape, strict=False)
    if len(sizes) != len(inferred.shape) or any(size not in (None, actual) for size, actual in pairs):
        raise GraphError(
            f"Node {name!r} has shape={stated['shape']}, but its operands make it {inferred.shape}. "
            "Drop it, or change the operands: an operator's shape is inferred."
        )
