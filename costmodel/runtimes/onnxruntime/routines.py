"""Which inner loop each of onnxruntime's CPU kernels runs, and whether it uses the thread pool.

Operators that share a routine cost the same for each element, so a time model prices routines.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from math import gcd, prod

from costmodel.ir.node import Node
from costmodel.ir.work import Kind, Routine, Trait, Work

_OPS_BY_ROUTINE = {
    Routine.ARITHMETIC: "Abs Add And Clip Mean Mul Neg Not Or Relu Sub Sum Xor",
    Routine.SELECT: "Equal Greater GreaterOrEqual HardSigmoid IsInf IsNaN Less LessOrEqual ThresholdedRelu",
    Routine.BLEND: "Ceil Floor LeakyRelu Max Min Round Softsign",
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
    Routine.SCALAR: "GatherElements NonZero OneHot Range Shrink Sign",
    Routine.SCATTER: "ScatterElements",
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
    Routine.FOURIER: "DFT STFT",
    Routine.GRID_SAMPLE: "GridSample",
    Routine.GRU: "GRU",
    Routine.RNN: "RNN",
    Routine.PAD: "Pad",
    Routine.TOP_K: "TopK",
    Routine.REDUCE_SCALAR: "ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd "
    "ReduceSumSquare",
    Routine.GATHER: "Gather GatherND",
    Routine.BLOCK_GATHER: "GatherBlockQuantized",
    Routine.EXPAND: "Expand",
    Routine.SLICE: "ScatterND Slice Tile Trilu",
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
    | {Routine.FOURIER, Routine.PAD, Routine.RESIZE_VOLUME}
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
#: From here on AveragePool has dilations, and a plain loop in place of the vector one.
_FIRST_DILATED_AVERAGE = 19
#: Addresses this far apart share one set of L1, and a few sets of L2.
_ALIASING_BYTES, _L1_WAYS = 4096, 8
#: Rows a smaller power of two apart share more sets, so it takes more of them to fill those.
_SHORTEST_ALIASING_STEP, _CONTESTED_BYTES = 256, 256 * 1024


def with_routine(work: Work, node: Node) -> Work:
    """`work` with the loop and the traits of its implementation."""
    if work.kind is Kind.VIEW:
        return work
    routine = _CHOICES[node.op](work, node) if node.op in _CHOICES else _ROUTINES.get(node.op)
    if routine in _SERIAL_ROUTINES or node.op == "Sum":
        work = work.with_traits(Trait.SERIAL)
    if work.gemms and work.dtype == "int8" and _has_unsigned_weights(node):
        work = work.with_traits(Trait.UNSIGNED_WEIGHTS)
    if _is_aliased(routine, node):
        work = work.with_traits(Trait.ALIASING)
    return _as_looped(work._replace(routine=routine), node)


def _as_looped(work: Work, node: Node) -> Work:
    """With the elements and rows of the real loop, where those are not the operator's."""
    if work.routine is Routine.REDUCE_COLUMNS:
        return work._replace(row=_runs_of_axes(node)[1][-1])
    if work.routine is Routine.COPY and work.kind is Kind.RESIZE:
        return work._replace(row=0)
    if work.routine is Routine.SHUFFLE_PIXELS:
        row = node.attrs["blocksize"] if node.op == "DepthToSpace" else node.outputs[0].shape[-1]
        return work._replace(row=row)
    return work._replace(elements=node.input(1).size, row=0) if work.routine is Routine.SCATTER else work


def _is_aliased(routine: Routine | None, node: Node) -> bool:
    """Whether the loop takes an element from each of many rows in turn, and those evict each other."""
    if routine is Routine.TRANSPOSE:
        shape, runs = node.input(0).shape, _runs_that_move(node)
        rows, columns = (prod(shape[axis] for axis in run) for run in (runs[-1], max(runs)))
        step = gcd(4 * columns, _ALIASING_BYTES)
        return runs[-1] != max(runs) and step >= _SHORTEST_ALIASING_STEP and rows * step >= _CONTESTED_BYTES
    if routine is Routine.REDUCE_SCALAR:
        pattern, sizes = _runs_of_axes(node)
        return pattern.endswith("RK") and sizes[-2] > _L1_WAYS and not 4 * sizes[-1] % _ALIASING_BYTES
    if routine is Routine.REORDER_OUTPUT and not node.attrs.get("channels_last"):
        return not 4 * prod(node.input(0).shape[2:]) % _ALIASING_BYTES
    return False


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
    """The axis is swapped with the last one and back, which is quick only if the two are neighbours."""
    rank = len(node.input(0).shape)
    far = Trait.STRIDED in work.traits and node.attrs.get("axis", -1) % rank < rank - 2
    return Routine.STRIDED_SOFTMAX if far else Routine.SOFTMAX


def _cumulate(work: Work, node: Node) -> Routine:
    """Along any axis but the last, whole rows are added."""
    return Routine.SLICE if Trait.STRIDED in work.traits else Routine.CUMULATE


def _pool(work: Work, node: Node) -> Routine | None:
    if work.traits & {Trait.NCHWC, Trait.CHANNELS_LAST}:
        return None
    if node.op == "LpPool":
        return Routine.POWER
    if node.op == "AveragePool":
        return Routine.SCALAR_POOL if node.opset >= _FIRST_DILATED_AVERAGE else None
    with_indices, dilated = len(node.outputs) > 1, max(node.attrs.get("dilations") or (1,)) > 1
    return Routine.SCALAR_POOL if with_indices or dilated else None


def _attention(work: Work, node: Node) -> Routine:
    return Routine.PROJECTED_ATTENTION if len(work.gemms) > 2 else Routine.ATTENTION


def _global_pool(work: Work, node: Node) -> Routine | None:
    return None if work.traits & {Trait.NCHWC, Trait.CHANNELS_LAST} else Routine.GLOBAL_POOL


def _resize(work: Work, node: Node) -> Routine:
    nearest = Trait.NEAREST in work.traits
    if Trait.NCHWC in work.traits:
        return Routine.BLOCKED_RESIZE if nearest else Routine.BLOCKED_RESIZE_LINEAR
    if node.input(0).shape == node.outputs[0].shape:
        return Routine.COPY
    rank = len(node.input(0).shape)
    if Trait.LINEAR in work.traits:
        return Routine.RESIZE_TRILINEAR if rank in (3, 5) else Routine.RESIZE_LINEAR
    if not nearest:
        return Routine.RESIZE_CUBIC
    if rank > 4:
        return Routine.RESIZE_VOLUME
    floors = node.attrs.get("nearest_mode", "floor" if node.opset < 11 else "") == "floor"
    asymmetric = node.opset < 11 or node.attrs.get("coordinate_transformation_mode") == "asymmetric"
    doubles = rank == 4 and node.outputs[0].size == 4 * node.input(0).size
    return Routine.RESIZE_REPEAT if floors and asymmetric and doubles else Routine.RESIZE_NEAREST


def _runs_of_axes(node: Node) -> tuple[str, list[int]]:
    """A letter for each run of kept (K) or reduced (R) axes, and its size."""
    shape = node.input(0).shape
    axes = (node.attrs.get("axis", 0),) if node.op.startswith("Arg") else node.ints(1, "axes")
    reduced = {axis % len(shape) for axis in axes or range(len(shape))} if shape else set()
    runs = [(key, list(axes)) for key, axes in groupby(range(len(shape)), reduced.__contains__)]
    pattern = "".join("R" if is_reduced else "K" for is_reduced, _ in runs)
    return pattern, [prod(shape[axis] for axis in axes) for _, axes in runs]


def _reduce(work: Work, node: Node) -> Routine:
    """Vector loops exist for few orders of kept and reduced axes, and need work to share out."""
    pattern, sizes = _runs_of_axes(node)
    if pattern in ("", "K", "R", "KR", "RKR"):
        return Routine.REDUCE
    if (pattern == "KRK" and sizes[0] > 1) or (pattern == "RK" and sizes[0] > 16 and max(sizes) > 256):
        return Routine.REDUCE_COLUMNS
    return Routine.REDUCE_SCALAR


def _moves_one_axis(order: Sequence[int]) -> bool:
    others = ([axis for axis in order if axis != moved] for moved in order)
    return any(rest == sorted(rest) for rest in others)


def _runs_that_move(node: Node) -> list[list[int]]:
    """In their new order, the runs of axes that stay side by side, and so move as one."""
    runs: list[list[int]] = []
    for axis in node.attrs.get("perm") or range(len(node.input(0).shape))[::-1]:
        if runs and runs[-1][-1] + 1 == axis:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def _transpose(work: Work, node: Node) -> Routine:
    """Moving one axis has loops of its own. Any other order walks a counter over all the axes."""
    order = [run[0] for run in _runs_that_move(node)]
    if work.row >= work.elements:
        return Routine.SLICE
    if _moves_one_axis(order):
        # A pair of floats moves as one 64-bit number.
        return Routine.TRANSPOSE if work.row <= 2 else Routine.TRANSPOSE_ROWS
    return Routine.TRANSPOSE_ELEMENTS if work.row <= 1 else Routine.TRANSPOSE_BLOCKS


def _prelu(work: Work, node: Node) -> Routine:
    """It branches on each sign. Neighbours in an image are alike far more often than features or frames."""
    return Routine.BRANCH if len(node.input(0).shape) > 3 else Routine.ERRATIC_BRANCH


def _concat(work: Work, node: Node) -> Routine:
    """Parts that are one element wide are interleaved by a plain loop, like that of a scalar cast."""
    return Routine.CONVERT_SCALAR if work.row == 1 else Routine.CONCAT


def _einsum(work: Work, node: Node) -> Routine | None:
    return Routine.EINSUM if work.gemms else None


def _slice(work: Work, node: Node) -> Routine:
    return Routine.STRIDED_SLICE if work.row == 1 else Routine.SLICE


_CHOICES: dict[str, Callable[[Work, Node], Routine | None]] = {
    "Attention": _attention,
    "QAttention": _attention,
    "Cast": _cast,
    "CumSum": _cumulate,
    "Einsum": _einsum,
    "Gelu": _gelu,
    "PRelu": _prelu,
    "Pow": _power,
    "Slice": _slice,
    "Transpose": _transpose,
    **dict.fromkeys(("Concat", "Split"), _concat),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _global_pool),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), _reduce),
}
