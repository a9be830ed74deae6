"""Which inner loop each of onnxruntime's CPU kernels runs, and whether it uses the thread pool.

Operators that share a routine cost the same for each element, so a time model prices routines.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from math import prod

from costmodel.ir.node import Node
from costmodel.ir.work import Kind, Work
from costmodel.runtimes.onnxruntime import traits

#: The kernel runs on the calling thread alone.
SERIAL = "serial"
#: An 8-bit product whose second matrix is unsigned.
UNSIGNED_WEIGHTS = "unsigned_weights"
_PREFIX = "routine:"

_OPS_BY_ROUTINE = {
    "arithmetic": "Abs Add And Clip Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Neg Not "
    "Or Relu Sub Sum Xor IsNaN IsInf",
    "select": "Ceil Floor HardSigmoid LeakyRelu PRelu Round Softsign ThresholdedRelu",
    "hard_swish": "HardSwish",
    "divide": "Div Reciprocal Sqrt",
    "exp": "Exp",
    "sigmoid": "Sigmoid Tanh",
    "erf": "Erf",
    "log": "Log",
    "trigonometric": "Acos Asin Atan Cos Sin Tan",
    "elu": "Celu Elu Selu",
    "softplus": "Softplus Mish",
    "gelu": "Gelu",
    "fast_gelu": "FastGelu",
    "bias_gelu": "BiasGelu",
    "quick_gelu": "QuickGelu",
    "where": "Where",
    "power": "Acosh Asinh Atanh Cosh Mod RandomNormal RandomNormalLike RandomUniform RandomUniformLike Sinh",
    "scalar": "GatherElements NonZero OneHot Range ScatterElements Shrink Sign Trilu",
    "quantize": "QuantizeLinear",
    "dynamic_quantize": "DynamicQuantizeLinear",
    "dequantize": "DequantizeLinear",
    "int8_arithmetic": "QLinearAdd QLinearMul",
    "int8_lookup": "QLinearConcat QLinearLeakyRelu QLinearSigmoid",
    "batch_norm": "BatchNormalization",
    "layer_norm": "LayerNormalization",
    "skip_layer_norm": "EmbedLayerNormalization SkipLayerNormalization",
    "rms_norm": "RMSNormalization SimplifiedLayerNormalization",
    "skip_rms_norm": "SkipSimplifiedLayerNormalization",
    "instance_norm": "InstanceNormalization",
    "lrn": "LRN",
    "rotary": "RotaryEmbedding",
    "cumulate": "CumSum",
    "top_k": "TopK",
    "reduce_scalar": "ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd "
    "ReduceSumSquare",
    "gather": "Gather GatherND",
    "block_gather": "GatherBlockQuantized",
    "concat": "Concat Split",
    "expand": "Expand",
    "slice": "Pad ScatterND Slice Tile",
    "shuffle_pixels": "DepthToSpace SpaceToDepth",
    "reorder_input": "ReorderInput",
    "reorder_output": "ReorderOutput",
    "multi_head_attention": "MultiHeadAttention",
    "group_query_attention": "GroupQueryAttention",
}
_ROUTINES = {op: routine for routine, ops in _OPS_BY_ROUTINE.items() for op in ops.split()}
_SERIAL_ROUTINES = frozenset(
    {"batch_norm", "convert_scalar", "cumulate", "dequantize", "expand", "instance_norm", "resize_cubic"}
    | {"resize_nearest", "resize_repeat", "scalar", "shuffle_pixels", "slice", "transpose_blocks"}
    | {"strided_slice", "transpose_elements", "trigonometric", "where"}
)
_VECTOR_CASTS = frozenset({"float32", "float16", "int32", "bool", "int8", "uint8"})


def with_routine(work: Work, op: str, node: Node) -> Work:
    """`work` with the traits of its implementation. `op` is the kernel's, without its domain."""
    found = set()
    if work.kind is Kind.VIEW:
        return work
    if routine := _CHOICES[op](work, node) if op in _CHOICES else _ROUTINES.get(op):
        found.add(_PREFIX + routine)
    if routine in _SERIAL_ROUTINES or op == "Sum":
        found.add(SERIAL)
    if work.gemms and work.dtype == "int8" and _has_unsigned_weights(node):
        found.add(UNSIGNED_WEIGHTS)
    return work._replace(traits=work.traits | found) if found else work


def routine_of(work: Work) -> str | None:
    return next((trait.removeprefix(_PREFIX) for trait in work.traits if trait.startswith(_PREFIX)), None)


def _has_unsigned_weights(node: Node) -> bool:
    matrices = [operand for operand in node.inputs[1:] if operand and len(operand.shape) > 1]
    return bool(matrices) and matrices[0].dtype == "uint8"


def _power(work: Work, node: Node) -> str:
    return "power" if work.special_ops else "square"


def _cast(work: Work, node: Node) -> str:
    types = {typed.dtype for typed in (*node.inputs[:1], *node.outputs) if typed}
    return "convert" if types <= _VECTOR_CASTS else "convert_scalar"


def _gelu(work: Work, node: Node) -> str:
    return "fast_gelu" if node.attrs.get("approximate") == "tanh" else "gelu"


def _softmax(work: Work, node: Node) -> str:
    return "strided_softmax" if "strided" in work.traits else "softmax"


def _attention(work: Work, node: Node) -> str:
    return "projected_attention" if len(work.gemms) > 2 else "attention"


def _global_pool(work: Work, node: Node) -> str | None:
    return None if work.traits & {traits.NCHWC, traits.CHANNELS_LAST} else "global_pool"


def _resize(work: Work, node: Node) -> str:
    mode = next((name for name in ("linear", "cubic") if name in work.traits), "nearest")
    if traits.NCHWC in work.traits:
        return "blocked_resize" if mode == "nearest" else "blocked_resize_linear"
    floors = node.attrs.get("nearest_mode", "floor" if node.opset < 11 else "") == "floor"
    asymmetric = node.opset < 11 or node.attrs.get("coordinate_transformation_mode") == "asymmetric"
    doubles = node.outputs[0].size == 4 * node.input(0).size
    return "resize_repeat" if mode == "nearest" and floors and asymmetric and doubles else f"resize_{mode}"


def _reduce(work: Work, node: Node) -> str:
    """Vector loops exist for few orders of kept (K) and reduced (R) axes, and need work to share out."""
    shape = node.input(0).shape
    reduced = {axis % len(shape) for axis in node.ints(1, "axes") or range(len(shape))} if shape else set()
    runs = [(key, list(axes)) for key, axes in groupby(range(len(shape)), reduced.__contains__)]
    pattern = "".join("R" if is_reduced else "K" for is_reduced, _ in runs)
    sizes = [prod(shape[axis] for axis in axes) for _, axes in runs]
    if pattern in ("", "K", "R", "KR", "RKR"):
        return "reduce"
    if (pattern == "KRK" and sizes[0] > 1) or (pattern == "RK" and sizes[0] > 16 and max(sizes) > 256):
        return "reduce_columns"
    return "reduce_scalar"


def _moves_one_axis(order: Sequence[int]) -> bool:
    others = ([axis for axis in order if axis != moved] for moved in order)
    return any(rest == sorted(rest) for rest in others)


def _transpose(work: Work, node: Node) -> str:
    """Moving one axis has loops of its own. Any other order walks a counter over all the axes."""
    order = node.attrs.get("perm") or range(len(node.input(0).shape))[::-1]
    if work.row >= work.elements:
        return "slice"
    if _moves_one_axis(order):
        return "transpose" if work.row <= 1 else "transpose_rows"
    return "transpose_elements" if work.row <= 1 else "transpose_blocks"


def _slice(work: Work, node: Node) -> str:
    return "strided_slice" if work.row == 1 else "slice"


_CHOICES: dict[str, Callable[[Work, Node], str | None]] = {
    "Attention": _attention,
    "QAttention": _attention,
    "Cast": _cast,
    "Gelu": _gelu,
    "Pow": _power,
    "Slice": _slice,
    "Transpose": _transpose,
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _global_pool),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), _reduce),
}
