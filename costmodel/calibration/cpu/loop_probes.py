"""Probes of the kernels that make one pass over a tensor, and of the cost of a kernel as such."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from costmodel.calibration.cpu.probe import (
    Input,
    Op,
    Operand,
    Probe,
    Sizes,
    Weight,
    contrib,
    ints,
    op,
    scalar,
)
from costmodel.ir.tensor import CODES

#: Builds an operator on a tensor of shape [1, channels, rows, columns].
Loop = Callable[[Input], Op]

_SCALE, _ZERO = scalar(0.02), scalar(128, "uint8")


def _like(x: Input, dtype: str = "float32", bounds: tuple[float, float] = (0.5, 2.0)) -> Input:
    return Input(x.shape, dtype, bounds)


def _bytes(x: Input) -> Input:
    return _like(x, "uint8", (0, 255))


def _tokens(x: Input) -> Input:
    return Input((1, x.shape[1] * x.shape[2], x.shape[3]))


def _per_column(x: Input) -> Weight:
    return Weight(x.shape[-1:])


def _per_channel(x: Input) -> Input:
    return Input(x.shape[1:2], bounds=(0.5, 2.0))


def _unary(name: str, positive: bool = False) -> Loop:
    return lambda x: op(name, _like(x) if positive else x)


def _transposing(*order: int) -> Loop:
    return lambda x: op("Transpose", x, perm=order)


def _resizing(factor: float, **attrs: str) -> Loop:
    return lambda x: op("Resize", x, None, np.array([1, 1, factor, factor], np.float32), outputs=1, **attrs)


def _doubling_a_volume(_: Input, mode: str) -> Op:
    return op("Resize", Input((1, 4, 8, 10, 12)), None, np.array([1, 1, 2, 2, 2], np.float32), mode=mode)


def _embedding(sizes: Sizes) -> Op:
    """A few of a large table's rows, which together outgrow L2."""
    width = sizes.between(8, 400, 4)
    rows = sizes.between(1_500_000, 3_000_000) // width
    return op("Gather", Weight((rows, width)), Input((rows // 8,), "int64", (0, rows - 1)))


def _rotary(x: Input) -> Op:
    tables = (Input((1, x.shape[2], x.shape[3] // 2)) for _ in range(2))
    return op("RotaryEmbedding", x, *tables)


def _block_gather(x: Input) -> Op:
    table, scales = Weight((64, 128), "uint8"), Weight((64, 8))
    indices = Input((x.shape[1] * x.shape[2],), "int64", (0, 63))
    return contrib("GatherBlockQuantized", table, indices, scales, bits=4, block_size=32)


#: Bound by memory, so they are timed at every level of the hierarchy.
_STREAMING: list[Loop] = [
    _unary("Relu"),
    lambda x: op("Add", x, _like(x)),
    lambda x: op("Mul", x, scalar(0.5)),
    lambda x: op("Add", x, _per_column(x)),
    lambda x: op("Mul", x, Input((*x.shape[:-1], 1))),
    lambda x: op("Concat", x, _like(x), axis=1),
    lambda x: op("ReduceMean", x, ints(3)),
    _transposing(0, 1, 3, 2),
    _transposing(0, 2, 1, 3),
]
#: Common enough to be timed at several sizes.
_COMMON: list[Loop] = [
    *map(_unary, ("Sigmoid", "Erf", "Gelu", "HardSigmoid", "HardSwish", "Softmax", "GlobalAveragePool")),
    _unary("LeakyRelu"),
    lambda x: op("Pad", x, ints(0, 0, 1, 1, 0, 0, 1, 1)),
    lambda x: op("ReduceSum", Input(x.shape[1:]), ints(1)),
    lambda x: op("Div", x, scalar(3)),
    lambda x: contrib("QuickGelu", x, alpha=1.0),
    lambda x: contrib("BiasGelu", x, _per_column(x)),
    lambda x: contrib("FastGelu", x, _per_column(x)),
    lambda x: op("LayerNormalization", x, _per_column(x), _per_column(x)),
    lambda x: op("RMSNormalization", x, _per_column(x)),
    lambda x: contrib("SkipLayerNormalization", _tokens(x), _tokens(x), _per_column(x), _per_column(x)),
    lambda x: op("BatchNormalization", x, *(_per_channel(x) for _ in range(4))),
    lambda x: op("InstanceNormalization", x, _per_channel(x), _per_channel(x)),
    lambda x: op("Concat", x, _like(x), axis=3),
    lambda x: op("Split", x, axis=3, num_outputs=2, outputs=2),
    lambda x: op("Slice", x, ints(0), ints(x.shape[3] // 2), ints(3)),
    lambda x: op("Gather", x, Input(x.shape[2:3], "int64", (0, x.shape[2] - 1)), axis=2),
    lambda x: op("Expand", Input((*x.shape[:2], 1, x.shape[3])), ints(*x.shape)),
    lambda x: op("Where", _like(x, "bool"), x, scalar(0)),
    lambda x: op("DynamicQuantizeLinear", x, outputs=3),
    _transposing(0, 2, 3, 1),
    _transposing(0, 3, 1, 2),
    _transposing(2, 1, 0, 3),
    _rotary,
]
_RARE: list[Loop] = [
    *map(_unary, ("Tanh", "Exp", "Sin", "Elu", "Softplus", "Floor", "Sign")),
    *(_unary(name, positive=True) for name in ("Log", "Sqrt")),
    lambda x: op("Pow", x, scalar(2)),
    lambda x: op("Pow", _like(x), scalar(0.75)),
    lambda x: op("Cast", x, to=CODES["float16"]),
    lambda x: op("Cast", _like(x, "int32"), to=CODES["float32"]),
    lambda x: op("Cast", _like(x, "int64"), to=CODES["float32"]),
    lambda x: op("QuantizeLinear", x, _SCALE, _ZERO),
    lambda x: op("DequantizeLinear", _bytes(x), _SCALE, _ZERO),
    lambda x: contrib("QLinearAdd", _bytes(x), _SCALE, _ZERO, _bytes(x), _SCALE, _ZERO, _SCALE, _ZERO),
    lambda x: contrib("QLinearSigmoid", _bytes(x), _SCALE, _ZERO, _SCALE, _ZERO),
    lambda x: contrib("SkipSimplifiedLayerNormalization", _tokens(x), _tokens(x), _per_column(x)),
    lambda x: op("LRN", x, size=5),
    lambda x: op("Softmax", x, axis=1),
    lambda x: op("CumSum", x, scalar(3, "int64")),
    lambda x: op("ReduceMean", x, ints(2)),
    lambda x: op("ReduceMean", x, ints(1)),
    lambda x: op("ReduceL2", x, ints(3)),
    lambda x: op("Slice", x, ints(0), ints(x.shape[3]), ints(3), ints(2)),
    lambda x: op("DepthToSpace", x, blocksize=2),
    lambda _: op("SpaceToDepth", Input((1, 4, 100, 100)), blocksize=2),
    lambda _: op("ScatterElements", Input((50, 40)), Input((500, 40), "int64", (0, 49)), Input((500, 40))),
    lambda _: op("Expand", Input((20, 40, 1)), ints(20, 40, 48)),
    lambda _: op("ReduceMean", Input((1, 40, 32, 64)), ints(1)),
    lambda _: op("ReduceSum", Input((200, 20, 12)), ints(1)),
    lambda _: op("ReduceSum", Input((12, 1000, 4)), ints(1)),
    lambda _: op("Einsum", Input((4, 60, 4, 32)), Input((4, 60, 4, 32)), equation="bihd,bjhd->bhij"),
    lambda _: op("Einsum", Input((1, 30, 60, 20)), Input((20, 20)), equation="nctv,vw->nctw"),
    _transposing(0, 3, 2, 1),
    _resizing(2, mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric"),
    _resizing(1.5, mode="nearest"),
    _resizing(1.5, mode="linear"),
    lambda _: _resizing(2, mode="cubic")(Input((1, 2, 20, 24))),
    _block_gather,
    lambda x: op("GridSample", x, Input((1, *x.shape[2:], 2), bounds=(-1, 1))),
    lambda _: op("STFT", Input((1, 3000, 1)), scalar(160, "int64"), Weight((512,))),
    lambda _: op("STFT", Input((1, 1000, 1)), scalar(160, "int64"), Weight((400,))),
    *(partial(_doubling_a_volume, mode=mode) for mode in ("nearest", "linear")),
]


def _tensor(sizes: Sizes, elements: int, columns: tuple[int, int]) -> Input:
    """An odd number of channel blocks keeps the tensor out of the blocked layout."""
    width = sizes.between(*columns, 4)
    channels = sizes.choice((4, 12, 20))
    return Input((1, channels, max(elements // (width * channels), 4), width))


def _tiny_chain(sizes: Sizes, length: int, steps: tuple[str, ...]) -> Op:
    """Kernels with next to nothing to do."""
    result: Operand = Input((4, 16))
    for step in (sizes.choice(steps) for _ in range(length)):
        if step == "view":
            result = op("Flatten", op("Softmax", op("Unsqueeze", result, ints(0))), axis=2)
        elif step == "product":
            result = op("Softmax", op("MatMul", result, Weight((16, 16))))
        elif step == "slice":
            result = op("Slice", op("Concat", result, result, axis=0), ints(1), ints(5))
        else:
            result = op("Add", op("Sigmoid", result), Weight((4, 16)))
    return op("Tanh", result)


def _branching_probes() -> Iterator[Probe]:
    """Loops that branch on their data. Each is too long for the branch predictor to learn it by heart."""
    for rows, length, kept in ((20, 20_000, 10), (12, 8000, 200), (6000, 10, 2), (1000, 100, 4)):
        yield Probe("loop", op("TopK", Input((rows, length)), ints(kept), outputs=2), single=True)
    for channels in (20, 36):
        # A fifth of an image is negative at random, and a third of a signal. No real one is a coin's toss.
        for space, bounds in (((100, 100), (-1, 4)), ((10_000,), (-1, 2))):
            source = Input((1, channels, *space), bounds=bounds)
            yield Probe("loop", op("PRelu", source, Weight((1,))), threaded=channels > 20, single=True)


def loop_probes(sizes: Sizes) -> Iterator[Probe]:
    short, long = (8, 48), (96, 1000)
    for loop in _STREAMING:
        for index, elements in enumerate((12_000, 30_000, 70_000, 150_000, 400_000, 1_200_000)):
            tensor = _tensor(sizes, elements, long if index % 2 else short)
            yield Probe("streaming", loop(tensor), threaded=elements in (70_000, 400_000))
        for elements in (300_000, 700_000):
            yield Probe(
                "streaming", loop(_tensor(sizes, elements, long)), threaded=elements > 5e5, single=True
            )
    for elements in (1_500_000, 2_500_000, 4_000_000):
        source = _tensor(sizes, elements, long)
        yield Probe("cache", op("Add", op("Mul", op("Sub", source, scalar(1)), source), scalar(2)))
    for loop in _COMMON:
        for elements, columns in ((25_000, short), (50_000, long), (300_000, (48, 400))):
            yield Probe("loop", loop(_tensor(sizes, elements, columns)), threaded=elements == 300_000)
    for loop in _RARE:
        yield Probe("loop", loop(_tensor(sizes, 40_000, (32, 200))))
    yield from _branching_probes()
    for shape in ((64, 1024), (1024, 200), (100, 4096), (500, 700), (3000, 130), (700, 512), (2000, 128)):
        yield Probe("streaming", op("Transpose", Input(shape)))
    yield from sizes.probes("embedding", 6, _embedding, threaded=1, cold_mib=1)
    yield Probe("overhead", op("Relu", Input((4, 16))), single=True)
    for steps in (("add",), ("view",), ("product",), ("slice",), ("add", "view", "product", "slice")):
        for length in (6, 24):
            yield Probe("overhead", _tiny_chain(sizes, length, steps), cold=True, threaded=length == 6)
