"""The work of common kernels, from their type and sizes."""

from costmodel.ir.tensor import BITS
from costmodel.ir.work import Attention, Conv, Gemm, Kind, Trait, Work


def product(dtype, batch, m, n, k):
    size = BITS[dtype] // 8
    reads, writes = (batch * m * k * size, batch * k * n * size), (batch * m * n * size,)
    weights = reads[1] if batch == 1 else 0
    return Work(Kind.GEMM, dtype, reads, writes, (Gemm(m, n, k, batch),), weight_bytes=weights)


def convolution(window, depthwise=False, traits=(Trait.CHANNELS_LAST,)):
    def work(dtype, batch, side, inputs, outputs=None):
        outputs, groups, size = outputs or inputs, inputs if depthwise else 1, BITS[dtype] // 8
        pixels, depth = batch * side * side, inputs // groups * window**2
        conv = Conv(batch, inputs, outputs, groups, (side, side), (side, side), (window,) * 2, (1, 1), (1, 1))
        reads, gemm = (
            (pixels * inputs * size, outputs * depth * size),
            Gemm(pixels, outputs // groups, depth, groups),
        )
        fields = {"weight_bytes": reads[1], "conv": conv, "traits": frozenset(traits)}
        return Work(Kind.CONV, dtype, reads, (pixels * outputs * size,), (gemm,), **fields)

    return work


def attention(causal=False, traits=()):
    def work(dtype, heads, queries, keys, width):
        keys = queries + keys if causal else keys
        row, scores = heads * width * BITS[dtype] // 8, heads * queries * keys
        gemms = Gemm(queries, keys, width, heads), Gemm(queries, width, keys, heads)
        shape = Attention(1, heads, heads, queries, keys, width, width, causal)
        reads, fields = (
            (queries * row, keys * row, keys * row),
            {"attention": shape, "traits": frozenset(traits)},
        )
        return Work(
            Kind.ATTENTION, dtype, reads, (queries * row,), gemms, 5 * scores, scores, scores, keys, **fields
        )

    return work


def loop(kind, simple, special=0, traits=()):
    def work(dtype, rows, row):
        elements, size = rows * row, BITS[dtype] // 8
        written = (rows if kind is Kind.REDUCE else elements) * size
        ops = simple * elements, special * elements
        return Work(
            kind, dtype, (elements * size,), (written,), (), *ops, elements, row, traits=frozenset(traits)
        )

    return work
