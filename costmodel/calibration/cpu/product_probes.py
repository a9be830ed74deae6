"""Probes of matrix products, in floats and quantised, and of attention and recurrences."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from costmodel.calibration.cpu.probe import Input, Op, Operand, Probe, Sizes, Weight, contrib, op, scalar

COLD_MIB = 6
_MOST_MACS = 250e6
_BLOCK = 32


def _linear(sizes: Sizes) -> Op | None:
    m, n, k = sizes.between(2, 3000), sizes.between(24, 2500, 8), sizes.between(24, 2500, 8)
    if sizes.random() < 0.15:
        k = sizes.choice((1024, 2048, 3072))
    if not 3e6 < m * n * k < _MOST_MACS or n * k > 1e6:
        return None
    if sizes.random() < 0.5:
        return op("Gemm", Input((m, k)), Weight((k, n)), Weight((n,)))
    return op("MatMul", Input((m, k)), Weight((k, n)))


def _wide_linear(sizes: Sizes, rows: tuple[int, int]) -> Op:
    m, n, k = sizes.between(*rows), sizes.between(384, 1300, 64), sizes.between(384, 1300, 64)
    return op("MatMul", Input((m, k)), Weight((k, n)))


def _batched(sizes: Sizes) -> Op | None:
    m = sizes.choice((1, sizes.between(8, 600), sizes.between(8, 600)))
    batch, n, k = sizes.between(1, 64), sizes.between(12, 500), sizes.between(12, 500)
    if not 2e5 < batch * m * n * k < 1e8 or batch * (m * n + n * k + m * k) > 2e6:
        return None
    if sizes.random() < 0.35:
        return contrib("FusedMatMul", Input((batch, m, k)), Input((batch, n, k)), transB=1)
    return op("MatMul", Input((batch, m, k)), Input((batch, k, n)))


def _mlp(sizes: Sizes) -> Op | None:
    rows, width = sizes.between(30, 2000), sizes.between(48, 512, 16)
    if not 2e7 < rows * width * width * 6 < _MOST_MACS:
        return None
    source = Input((rows, width))
    normal = op("LayerNormalization", source, Weight((width,)), Weight((width,)))
    hidden = op("Gelu", op("Gemm", normal, Weight((width, 3 * width)), Weight((3 * width,))))
    return op("Add", op("Gemm", hidden, Weight((3 * width, width)), Weight((width,))), source)


def _integer(sizes: Sizes, rows: tuple[int, int], widths: tuple[int, int]) -> Op:
    m, n, k = sizes.between(*rows), sizes.between(*widths, 16), sizes.between(*widths, 16)
    dtype = sizes.choice(("int8", "int8", "uint8"))
    weight, zero, scale = Weight((k, n), dtype), scalar(128 * (dtype == "uint8"), dtype), scalar(0.001)
    if sizes.random() < 0.5:
        return contrib("DynamicQuantizeMatMul", Input((m, k)), weight, scale, zero, Weight((n,)))
    source = Input((m, k), "uint8", (0, 255))
    return contrib("MatMulIntegerToFloat", source, weight, scale, scale, scalar(128, "uint8"), zero)


def _narrow(sizes: Sizes, rows: tuple[int, int], widths: tuple[int, int], level: int, bits: int = 4) -> Op:
    m, n, k = sizes.between(*rows), sizes.between(*widths, 64), sizes.between(*widths, 64)
    block = sizes.choice((_BLOCK, _BLOCK, 2 * _BLOCK))
    packed, scales = Weight((n, k // block, block * bits // 8), "uint8"), Weight((n, k // block))
    attrs = {"K": k, "N": n, "bits": bits, "block_size": block, "accuracy_level": level}
    return contrib("MatMulNBits", Input((m, k)), packed, scales, outputs=1, **attrs)


def _heads(sizes: Sizes, form: str) -> Op | None:
    batch, heads, width = sizes.between(1, 12), sizes.between(2, 12), sizes.choice((32, 64, 64))
    queries = sizes.between(16, 500)
    keys = sizes.choice((queries, sizes.between(16, 300))) if form == "split" else queries
    hidden = heads * width
    projecting = 3 * batch * queries * hidden * hidden * (form == "projected")
    if not 2e6 < batch * queries * keys * hidden + projecting / 4 < 6e7:
        return None
    masked = sizes.random() < 0.4
    if form == "projected":
        mask = Input((batch, keys), "int32", (1, 1)) if masked else None
        weights = Weight((hidden, 3 * hidden)), Weight((3 * hidden,))
        return contrib("Attention", Input((batch, queries, hidden)), *weights, mask, num_heads=heads)
    if form == "merged":
        operands = (Input((batch, queries, hidden)) for _ in range(3))
        return contrib("MultiHeadAttention", *operands, num_heads=heads)
    query, key, value = (Input((batch, heads, length, width)) for length in (queries, keys, keys))
    return op("Attention", query, key, value, Input((queries, keys)) if masked else None)


def _grouped_query(sizes: Sizes, decoding: bool) -> Op:
    kv_heads, group, width = sizes.between(2, 6), sizes.between(1, 4), sizes.choice((64, 128))
    queries, past = (1, sizes.between(64, 900)) if decoding else (sizes.between(16, 160), 0)
    total = queries + past
    caches: list[Operand] = [Input((1, kv_heads, past, width)) for _ in range(2)]
    lengths = np.array([total - 1], np.int32), scalar(total, "int32")
    packed = Input((1, queries, (group + 2) * kv_heads * width))
    tables = (Input((total, width // 2)) for _ in range(2))
    operands = [packed, None, None, *caches, *lengths, *tables]
    heads = {"num_heads": group * kv_heads, "kv_num_heads": kv_heads}
    return contrib("GroupQueryAttention", *operands, outputs=3, do_rotary=1, **heads)


def _recurrence(sizes: Sizes, name: str, widths: tuple[int, int]) -> Op | None:
    gates = {"LSTM": 4, "GRU": 3, "RNN": 1}[name]
    steps, batch = sizes.between(1, 60), sizes.choice((1, 1, 1, 2, 4, 8, 32))
    width, hidden = sizes.between(32, 256, 16), sizes.between(*widths, 16)
    if not 1e5 < steps * batch * gates * hidden * (width + hidden) < 1e8 or steps < hidden / 50:
        return None
    weights = Weight((1, gates * hidden, width)), Weight((1, gates * hidden, hidden))
    bias = Weight((1, 2 * gates * hidden))
    # As PyTorch and Keras compute it.
    attrs = {"linear_before_reset": 1} if name == "GRU" else {}
    return op(name, Input((steps, batch, width)), *weights, bias, hidden_size=hidden, **attrs)


def _small_batched(sizes: Sizes) -> Op:
    m, n, k = sizes.between(4, 50), sizes.between(4, 50), sizes.between(8, 100)
    batch = min(2_000_000 // (m * n * k), 400)
    return op("MatMul", Input((batch, m, k)), Input((batch, k, n)))


def product_probes(sizes: Sizes) -> Iterator[Probe]:
    yield from sizes.probes("gemm", 44, _linear, threaded=12)
    yield from sizes.probes("gemm", 30, _batched, threaded=6)
    yield from sizes.probes("block", 10, _mlp, threaded=10)
    for rows, count in (((1, 1), 3), ((4, 60), 6), ((60, 200), 3)):
        draw = partial(_wide_linear, rows=rows)
        yield from sizes.probes("gemm", count, draw, threaded=2, cold_mib=COLD_MIB)
    for mib in (8, 14, 22, 34, 54):
        yield Probe("cache", op("MatMul", Input((1, 512)), Weight((512, 1024))), weights_mib=mib)

    yield from sizes.probes("int8", 22, partial(_integer, rows=(4, 400), widths=(64, 1200)), threaded=4)
    for rows in ((1, 1), (8, 64)):
        draw = partial(_integer, rows=rows, widths=(512, 1500))
        yield from sizes.probes("int8", 3, draw, threaded=1, cold_mib=COLD_MIB)
    for level in (0, 4):
        draw = partial(_narrow, rows=(4, 300), widths=(128, 1000), level=level)
        yield from sizes.probes("nbits", 8, draw, threaded=2)
        draw = partial(_narrow, rows=(1, 1), widths=(256, 2000), level=level)
        yield from sizes.probes("nbits", 5, draw, threaded=2, cold_mib=COLD_MIB)
    yield from sizes.probes("nbits", 2, partial(_narrow, rows=(1, 32), widths=(128, 512), level=0, bits=8))

    for form, count in (("split", 14), ("projected", 6), ("merged", 5)):
        yield from sizes.probes("attention", count, partial(_heads, form=form), threaded=2)
    yield from sizes.probes("attention", 6, partial(_grouped_query, decoding=True), threaded=2)
    yield from sizes.probes("attention", 4, partial(_grouped_query, decoding=False))
    for name in ("LSTM", "GRU"):
        yield from sizes.probes("recurrent", 7, partial(_recurrence, name=name, widths=(32, 200)), threaded=1)
        yield from sizes.probes(
            "recurrent", 5, partial(_recurrence, name=name, widths=(220, 700)), threaded=1
        )
    yield from sizes.probes("recurrent", 2, partial(_recurrence, name="RNN", widths=(32, 200)))
    yield from sizes.probes("gemm", 8, _small_batched)
