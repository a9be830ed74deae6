"""Node to Work. Importing this module registers every family of rules."""

from costmodel.common.caveats import Caveat, Reason
from costmodel.ir.node import Node
from costmodel.ir.work import Kind, Work
from costmodel.ops import (  # noqa: F401
    aten,
    attention,
    collectives,
    control,
    convolution,
    decoder_layers,
    einsum,
    elementwise,
    experts,
    indexing,
    matmul,
    movement,
    normalization,
    ordered_int8,
    pooling,
    positions,
    recurrent,
    reduction,
    sampling,
    sequences,
    signal,
    sparse_attention,
)
from costmodel.ops.counting import work
from costmodel.ops.rules import GRADIENT_RULES, RULES, SHAPE_RULES

__all__ = ["GRADIENT_RULES", "RULES", "SHAPE_RULES", "work_of"]


def work_of(node: Node) -> Work:
    """The node's work. An operator without a rule is charged its bytes, and marked."""
    op = node.qualified_op
    if op in RULES:
        return RULES[op](node)
    caveat = Caveat(
        Reason.NO_RULE,
        f"{op} is charged its bytes and no arithmetic",
        f"rules={{{node.op!r}: lambda node: OpCost(...)}}",
    )
    return work(node, Kind.OTHER, caveats=(caveat,))
