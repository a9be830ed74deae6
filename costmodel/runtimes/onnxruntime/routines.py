"""Which inner loop each of onnxruntime's CPU kernels runs, and whether it uses the thread pool.

Operators that share a routine cost the same for each element, so a time model prices routines.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from math import prod

from costmodel.ir.node import Node
from costmodel.ir.work import Kind, Routine, Trait, Work

_OPS_BY_ROUTINE = {
    Routine.ARITHMETIC: "Abs Add And Clip Equal Greater GreaterOrEqual Less LessOrEqual Max Mean "
    "Min Mul Neg Not Or Relu Sub Sum Xor IsNaN IsInf",
    Routine.SELECT: "Ceil Floor HardSigmoid LeakyRelu PRelu Round Softsign ThresholdedRelu",
    Routine.HARD_SWISH: "HardSwish",
    Routine.DIVIDE: "Div Reciprocal Sqrt",
    Routine.EXP: "Exp",
    Routine.SIGMOID: "Sigmoid Tanh",
    Routine.ERF: "Erf",
    Routine.LOG: "Log",
    Routine.TRIGONOMETRIC: "Acos Asin Atan Cos Sin Tan",
    Routine.ELU: "Celu Elu Selu",
    Routine.SOFTPLUS: "Softplus Mish",
    Routine.GELU: "Gelu",
    Routine.FAST_GELU: "FastGelu",
    Routine.BIAS_GELU: "BiasGelu",
    Routine.QUICK_GELU: "QuickGelu",
    Routine.WHERE: "Where",
    Routine.POWER: "Acosh Asinh Atanh Cosh Mod RandomNormal RandomNormalLike "
    "RandomUniform RandomUniformLike Sinh",
    Routine.SCALAR: "GatherElements NonZero OneHot Range ScatterElements Shrink Sign Trilu",
    Routine.QUANTIZE: "QuantizeLinear",
    Routine.DYNAMIC_QUANTIZE: "DynamicQuantizeLinear",
    Routine.DEQUANTIZE: "DequantizeLinear",
    Routine.INT8_ARITHMETIC: "QLinearAdd QLinearMul",
    Routine.INT8_LOOKUP: "QLinearConcat QLinearLeakyRelu QLinearSigmoid",
    Routine.BATCH_NORM: "BatchNormalization",
    Routine.LAYER_NORM: "LayerNormalization",
    Routine.SKIP_LAYER_NORM: "EmbedLayerNormalization SkipLayerNormalization",
    Routine.RMS_NORM: "RMSNormalization SimplifiedLayerNormalization",
    Routine.SKIP_RMS_NORM: "SkipSimplifiedLayerNormalization",
    Routine.INSTANCE_NORM: "InstanceNormalization",
    Routine.LRN: "LRN",
    Routine.ROTARY: "RotaryEmbedding",
    Routine.CUMULATE: "CumSum",
    Routine.TOP_K: "TopK",
    Routine.REDUCE_SCALAR: "ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd "
    "ReduceSumSquare",
    Routine.GATHER: "Gather GatherND",
    Routine.BLOCK_GATHER: "GatherBlockQuantized",
    Routine.CONCAT: "Concat Split",
    Routine.EXPAND: "Expand",
    Routine.SLICE: "Pad ScatterND Slice Tile",
    Routine.SHUFFLE_PIXELS: "DepthToSpace SpaceToDepth",
    Routine.REORDER_INPUT: "ReorderInput",
    Routine.REORDER_OUTPUT: "ReorderOutput",
    Routine.MULTI_HEAD_ATTENTION: "MultiHeadAttention",
    Routine.GROUP_QUERY_ATTENTION: "GroupQueryAttention",
}
_ROUTINES = {op: routine for routine, ops in _OPS_BY_ROUTINE.items() for op in ops.split()}
_SERIAL_ROUTINES = frozenset(
    {
        Routine.BATCH_NORM,
        Routine.CONVERT_SCALAR,
        Routine.CUMULATE,
        Routine.DEQUANTIZE,
        Routine.EXPAND,
        Routine.INSTANCE_NORM,
        Routine.RESIZE_CUBIC,
    }
    | {
        Routine.RESIZE_NEAREST,
        Routine.RESIZE_REPEAT,
        Routine.SCALAR,
        Routine.SHUFFLE_PIXELS,
        Routine.SLICE,
        Routine.TRANSPOSE_BLOCKS,
    }
    | {Routine.STRIDED_SLICE, Routine.TRANSPOSE_ELEMENTS, Routine.TRIGONOMETRIC, Routine.WHERE}
)
_VECTOR_CASTS = frozenset({"float32", "float16", "int32", "bool", "int8", "uint8"})


def with_routine(work: Work, node: Node) -> Work:
    """`work` with the loop and the traits of its implementation."""
    if work.kind is Kind.VIEW:
        return work
    routine = _CHOICES[node.op](work, node) if node.op in _CHOICES else _ROUTINES.get(node.op)
    if routine in _SERIAL_ROUTINES or node.op == "Sum":
        work = work.with_traits(Trait.SERIAL)
    if work.gemms and work.dtype == "int8" and _has_unsigned_weights(node):
        work = work.with_traits(Trait.UNSIGNED_WEIGHTS)
    return work._replace(routine=routine)


def _has_unsigned_weights(node: Node) -> bool:
    matrices = [operand for operand in node.inputs[1:] if operand and len(operand.shape) > 1]
    return bool(matrices) and matrices[0].dtype == "uint8"


def _power(work: Work, node: Node) -> Routine:
    return Routine.POWER if work.special_ops else Routine.SQUARE


def _cast(work: Work, node: Node) -> Routine:
    types = {typed.dtype for typed in (*node.inputs[:1], *node.outputs) if typed}
    return Routine.CONVERT if types <= _VECTOR_CASTS else Routine.CONVERT_SCALAR


def _gelu(work: Work, node: Node) -> Routine:
    return Routine.FAST_GELU if node.attrs.get("approximate") == "tanh" else Routine.GELU


def _softmax(work: Work, node: Node) -> Routine:
    return Routine.STRIDED_SOFTMAX if Trait.STRIDED in work.traits else Routine.SOFTMAX


def _attention(work: Work, node: Node) -> Routine:
    return Routine.PROJECTED_ATTENTION if len(work.gemms) > 2 else Routine.ATTENTION


def _global_pool(work: Work, node: Node) -> Routine | None:
    return None if work.traits & {Trait.NCHWC, Trait.CHANNELS_LAST} else Routine.GLOBAL_POOL


def _resize(work: Work, node: Node) -> Routine:
    nearest = Trait.NEAREST in work.traits
    if Trait.NCHWC in work.traits:
        return Routine.BLOCKED_RESIZE if nearest else Routine.BLOCKED_RESIZE_LINEAR
    if not nearest:
        return Routine.RESIZE_LINEAR if Trait.LINEAR in work.traits else Routine.RESIZE_CUBIC
    floors = node.attrs.get("nearest_mode", "floor" if node.opset < 11 else "") == "floor"
    asymmetric = node.opset < 11 or node.attrs.get("coordinate_transformation_mode") == "asymmetric"
    doubles = node.outputs[0].size == 4 * node.input(0).size
    return Routine.RESIZE_REPEAT if floors and asymmetric and doubles else Routine.RESIZE_NEAREST


def _reduce(work: Work, node: Node) -> Routine:
    """Vector loops exist for few orders of kept (K) and reduced (R) axes, and need work to share out."""
    shape = node.input(0).shape
    reduced = {axis % len(shape) for axis in node.ints(1, "axes") or range(len(shape))} if shape else set()
    runs = [(key, list(axes)) for key, axes in groupby(range(len(shape)), reduced.__contains__)]
    pattern = "".join("R" if is_reduced else "K" for is_reduced, _ in runs)
    sizes = [prod(shape[axis] for axis in axes) for _, axes in runs]
    if pattern in ("", "K", "R", "KR", "RKR"):
        return Routine.REDUCE
    if (pattern == "KRK" and sizes[0] > 1) or (pattern == "RK" and sizes[0] > 16 and max(sizes) > 256):
        return Routine.REDUCE_COLUMNS
    return Routine.REDUCE_SCALAR


def _moves_one_axis(order: Sequence[int]) -> bool:
    others = ([axis for axis in order if axis != moved] for moved in order)
    return any(rest == sorted(rest) for rest in others)


def _transpose(work: Work, node: Node) -> Routine:
    """Moving one axis has loops of its own. Any other order walks a counter over all the axes."""
    order = node.attrs.get("perm") or range(len(node.input(0).shape))[::-1]
    if work.row >= work.elements:
        return Routine.SLICE
    if _moves_one_axis(order):
        return Routine.TRANSPOSE if work.row <= 1 else Routine.TRANSPOSE_ROWS
    return Routine.TRANSPOSE_ELEMENTS if work.row <= 1 else Routine.TRANSPOSE_BLOCKS


def _slice(work: Work, node: Node) -> Routine:
    return Routine.STRIDED_SLICE if work.row == 1 else Routine.SLICE


_CHOICES: dict[str, Callable[[Work, Node], Routine | None]] = {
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
