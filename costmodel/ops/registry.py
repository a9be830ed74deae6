"""Node to Work. Importing this module registers every family of rules.

The traits that rules set, for time models to read:

    broadcast       an operand is stretched along some axes; `row` is the run between changes of pattern
    scalar          an operand is a single number
    per_channel     an affine map with a pair of numbers a channel (inference batch norm)
    cast            changes the element type (casts, quantising, dequantising)
    bias            adds a bias
    residual        adds a second tensor of the output's size
    activation      ends with a fused activation
    transposed_a    a matrix product's left operand is stored [k, m]
    transposed_b    its right operand is stored [n, k]
    quantized       reads integer tensors and rescales the result
    dynamic_quantization   quantises its float input first, to multiply in int8
    int8_compute    packed weights that the runtime may multiply in int8 (MatMulNBits, accuracy level 4)
    channels_last   images are NHWC
    nchwc           images are in onnxruntime's blocked layout
    reorder, to_blocked   a change from that layout, or with both, to it
    rms             a norm without the mean
    max             a pool or reduction that compares instead of adding
    whole_image     a pool whose window is the image: a reduction over space
    strided         a reduction, softmax or norm over axes that are not the innermost
    nearest, linear, cubic   how a resize samples
    mask, rotary, kv_cache   what a fused attention does besides its products
    scatter         writes through indices
    fill            writes without reading
    sort            sorts, or selects the largest
    opaque          the user gave FLOPs and bytes, and the arithmetic may run at the device's peak
"""

from costmodel.common.caveats import Caveat, Reason
from costmodel.ir.node import Node
from costmodel.ir.work import Kind, Work
from costmodel.ops import (  # noqa: F401
    attention,
    control,
    convolution,
    einsum,
    elementwise,
    indexing,
    matmul,
    movement,
    normalization,
    pooling,
    recurrent,
    reduction,
    sampling,
    sequences,
    signal,
)
from costmodel.ops.counting import work
from costmodel.ops.rules import RULES, SHAPE_RULES

__all__ = ["RULES", "SHAPE_RULES", "work_of"]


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
