"""Probes of convolutions in short chains, where layout changes weigh little."""

from collections.abc import Iterator
from functools import partial
from math import prod

import numpy as np

from costmodel.calibration.cpu.probe import Input, Op, Operand, Probe, Sizes, Weight, op, scalar
from costmodel.calibration.cpu.product_probes import COLD_MIB

_MOST_MACS = 250e6
_MOST_ELEMENTS = 1.5e6


def _conv(
    source: Operand, inner: int, outer: int, kernel: tuple[int, ...], stride: int = 1, groups: int = 1
) -> Op:
    weight, pads = Weight((outer, inner // groups, *kernel)), [size // 2 for size in kernel] * 2
    strides = [stride] * len(kernel)
    return op("Conv", source, weight, Weight((outer,)), pads=pads, strides=strides, group=groups)


def _activated(sizes: Sizes, source: Op) -> Op:
    name = sizes.choice(("Relu", "Relu", "Clip"))
    return op(name, source, *([scalar(0), scalar(6)] if name == "Clip" else []))


def _pointwise(sizes: Sizes, sides: tuple[int, int] = (5, 120), least: int = 16) -> Op | None:
    side, outer, inner = sizes.side(*sides), sizes.between(least, 1200, 16), sizes.between(least, 1500, 16)
    macs, pixels = 2 * side * side * inner * outer, side * side
    if not min(3e6, 1e5 * pixels) < macs < _MOST_MACS or pixels * max(inner, outer) > _MOST_ELEMENTS:
        return None
    if inner * outer > 6e5:
        return None
    source = _conv(Input((1, 16, side, side)), 16, outer, (1, 1))
    stride = sizes.choice((1, 1, 1, 1, 1, 2))
    result = _conv(_activated(sizes, _conv(source, outer, inner, (1, 1), stride)), inner, outer, (1, 1))
    if stride == 1 and sizes.random() < 0.5:
        result = op("Relu", op("Add", result, source))
    return _conv(result, outer, 16, (1, 1))


def _direct(sizes: Sizes, sides: tuple[int, int] = (6, 170), least: int = 16) -> Op | None:
    side, outer, inner = sizes.side(*sides), sizes.between(least, 400, 16), sizes.between(least, 400, 16)
    kernel = sizes.choice(((3, 3),) * 6 + ((5, 5), (1, 7), (7, 1)))
    stride, groups = sizes.choice((1, 1, 1, 2)), sizes.choice((1, 1, 1, 1, 1, 4))
    weights = kernel[0] * kernel[1] * inner * outer * groups
    if not 1e7 < side * side * weights / stride**2 < _MOST_MACS or weights > 1.2e6:
        return None
    source = Input((1, inner * groups, side, side))
    return op("Relu", _conv(source, inner * groups, outer * groups, kernel, stride, groups))


def image(sizes: Sizes, least: float = 1e4, most: float = _MOST_ELEMENTS) -> tuple[Input, int]:
    while True:
        channels, side = sizes.between(16, 1200, 16), sizes.side(6, 120)
        if least < channels * side * side < most:
            return Input((1, channels, side, side)), channels


def _inverted_residual(sizes: Sizes) -> Op:
    source, channels = image(sizes, 5e3, 1.5e5)
    narrow = min(channels, 160)
    source = Input((1, narrow, *source.shape[2:]))
    wide = 4 * narrow
    expanded = _conv(source, narrow, wide, (1, 1))
    swished = op("Mul", expanded, op("Sigmoid", expanded))
    filtered = op("Relu", _conv(swished, wide, wide, (3, 3), groups=wide))
    gate = op("Sigmoid", _conv(op("GlobalAveragePool", filtered), wide, wide, (1, 1), groups=wide))
    return op("Add", _conv(op("Mul", filtered, gate), wide, narrow, (1, 1)), source)


def _unfolded(sizes: Sizes) -> Op | None:
    """Channel counts that the blocked layout does not take, and signals of one dimension."""
    groups = sizes.choice((1, sizes.between(2, 32), sizes.between(10, 200) | 1))
    each = 1 if groups > 32 else sizes.between(2, 60 if groups > 1 else 300) // 2 * 2 + 1
    kernel = sizes.choice(((1, 1), (3, 3), (3, 3), (5, 5), (3,), (7,)))
    space = (sizes.between(6, 60),) * 2 if len(kernel) == 2 else (sizes.between(4, 2000),)
    if groups == 1 and len(kernel) == 2:
        each = each + 16 | 1
    unfolded = groups * each * (kernel[0] * space[0]) ** len(kernel)
    if not 3e4 < unfolded * (1 + each / 16) < 6e6:
        return None
    source = Input((1, groups * each, *space))
    stride = sizes.choice((1, 1, 2))
    return op("Relu", _conv(source, groups * each, groups * each, kernel, stride, groups))


def _signal(sizes: Sizes) -> Op:
    """A few frames of a stream, as speech models take them."""
    inner, outer, kernel = sizes.between(16, 256), sizes.between(32, 256), sizes.choice((1, 3, 3, 5))
    source = Input((1, inner, sizes.between(1, 16)))
    return op("Relu", _conv(source, inner, outer, (kernel,), sizes.choice((1, 2))))


def _planar(sizes: Sizes, least: int = 8) -> Op | None:
    """The layers of speech and video models, which the blocked layout does not take."""
    inner, outer = sizes.between(least, 600, 8), sizes.between(least, 600, 8)
    kernel = sizes.choice(((1,), (1,), (3,), (3,), (7,), (3, 3, 3), (1, 3, 3), (3, 1, 1)))
    side, stride = sizes.between(4, 50), sizes.choice((1, 1, 1, 2))
    space = (sizes.between(30, 8000),) if len(kernel) == 1 else (sizes.between(2, 8), side, side)
    weights, pixels = inner * outer * prod(kernel), prod(space)
    if not 2e7 < weights * pixels / stride ** len(kernel) < _MOST_MACS or weights > 1e6:
        return None
    if pixels * max(inner, outer) > _MOST_ELEMENTS:
        return None
    return op("Relu", _conv(Input((1, inner, *space)), inner, outer, kernel, stride))


def _long_depthwise(sizes: Sizes) -> Op:
    channels, kernel = sizes.between(64, 512, 8), sizes.choice((3, sizes.between(5, 80) | 1))
    source = Input((1, channels, max(sizes.between(500_000, 2_000_000) // channels // kernel, kernel)))
    return _conv(source, channels, channels, (kernel,), groups=channels)


def _narrow(sizes: Sizes) -> Op:
    """A signal written as an image of few columns, or a last layer of few filters: both starve the tiles."""
    inner = sizes.between(16, 128, 16)
    if sizes.random() < 0.3:
        return _conv(Input((1, inner, 40, 40)), inner, sizes.choice((1, 3)), (sizes.choice((3, 5)),) * 2)
    source = Input((1, inner, sizes.between(60, 500), sizes.choice((1, 1, 2))))
    return _conv(source, inner, sizes.between(16, 128, 16), (sizes.choice((3, 5, 9)), 1))


def _deep_transposed(sizes: Sizes) -> Op | None:
    """The first layers of a generator: many channels on a small image."""
    inner, outer, side = sizes.between(100, 512, 8), sizes.between(32, 200, 8), sizes.between(4, 24)
    batch, weights = sizes.choice((1, 1, 3)), 16 * inner * outer
    if batch * weights * side**2 > _MOST_MACS / 2 or weights > 1e6:
        return None
    source, weight = Input((batch, inner, side, side)), Weight((inner, outer, 4, 4))
    return op("ConvTranspose", source, weight, strides=[2, 2], pads=[1] * 4)


def _upsampled_signal(sizes: Sizes) -> Op:
    """A vocoder's layer, whose long rows tell the cost of an element from that of a row."""
    outer, stride = sizes.between(8, 64, 8), sizes.choice((2, 4, 8))
    source = Input((1, 2 * outer, sizes.between(30_000, 600_000) // (2 * stride * outer)))
    return op("ConvTranspose", source, Weight((2 * outer, outer, 2 * stride)), strides=[stride])


def _transposed(sizes: Sizes) -> Op | None:
    inner, outer, side = sizes.between(8, 256, 8), sizes.between(2, 128), sizes.between(8, 120)
    kernel = sizes.choice((2, 2, 3, 4))
    if not 5e4 < outer * (side * kernel) ** 2 < 1.5e6:
        return None
    weight = Weight((inner, outer, kernel, kernel))
    return op("ConvTranspose", Input((1, inner, side, side)), weight, Weight((outer,)), strides=[2, 2])


def _reorders(sizes: Sizes) -> Op:
    """Into the blocked layout and out again. The last block of channels is often not full."""
    side = sizes.side(10, 130)
    channels = max(sizes.between(30_000, 600_000) // side**2 // 4, 1) * 4
    scaled = _conv(Input((1, channels, side, side)), channels, channels, (1, 1), groups=channels)
    return op("GlobalAveragePool", scaled) if sizes.random() < 0.4 else scaled


def _upsampled(sizes: Sizes, mode: str) -> Op:
    source, channels = image(sizes, most=2e5)
    scaled = _conv(source, channels, channels, (1, 1), groups=channels)
    attrs = {"mode": mode, "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    scales = np.array([1, 1, 2, 2], "float32")
    return op("GlobalAveragePool", op("Resize", scaled, None, scales, outputs=1, **attrs))


def _quantized(sizes: Sizes) -> Op | None:
    first, channels = image(sizes, most=5e5)
    kernel, groups = sizes.choice(((1, 1), (1, 1), (3, 1), (3, channels)))
    if first.shape[2] ** 2 * channels * channels // groups * kernel**2 > _MOST_MACS / 2:
        return None
    scale, zero = scalar(0.01), scalar(128, "uint8")
    result: Operand = Input(first.shape, "uint8", (0, 255))
    for _ in range(3):
        weight = Weight((channels, channels // groups, kernel, kernel), "int8")
        operands = result, scale, zero, weight, scale, scalar(0, "int8"), scale, zero
        result = op("QLinearConv", *operands, pads=[kernel // 2] * 4, group=groups)
    assert isinstance(result, Op)
    if sizes.random() < 0.3:
        return op("MaxPool", result, kernel_shape=[3, 3])
    return result


def _integer(sizes: Sizes) -> Op:
    channels, side, kernel = sizes.between(16, 128), sizes.between(10, 40), sizes.choice((1, 3))
    source = Input((1, channels, side, side), "uint8", (0, 255))
    weight = Weight((channels, channels, kernel, kernel), "uint8")
    return op("ConvInteger", source, weight, scalar(128, "uint8"), scalar(128, "uint8"))


def convolution_probes(sizes: Sizes) -> Iterator[Probe]:
    yield from sizes.probes("pointwise", 50, _pointwise, threaded=12)
    yield from sizes.probes("direct", 40, _direct, threaded=10)
    for sides, count in (((1, 1), 2), ((5, 14), 6)):
        draw = partial(_pointwise, sides=sides, least=300)
        yield from sizes.probes("pointwise", count, draw, threaded=1, cold_mib=COLD_MIB)
    draw = partial(_direct, sides=(6, 14), least=190)
    yield from sizes.probes("direct", 6, draw, threaded=2, cold_mib=COLD_MIB)
    yield from sizes.probes("block", 10, _inverted_residual, threaded=10)
    yield from sizes.probes("im2col", 32, _unfolded, threaded=6)
    yield from sizes.probes("im2col", 8, _signal, threaded=2)
    yield from sizes.probes("transposed", 12, _transposed, threaded=2)
    yield from sizes.probes("reorder", 20, _reorders, threaded=4)
    for mode in ("nearest", "linear"):
        yield from sizes.probes("resize", 2, partial(_upsampled, mode=mode))
    yield from sizes.probes("int8_conv", 18, _quantized, threaded=3)
    yield from sizes.probes("int8_conv", 4, _integer)
    yield from sizes.probes("im2col", 22, _planar, threaded=3)
    yield from sizes.probes("im2col", 4, partial(_planar, least=250), threaded=1, cold_mib=COLD_MIB)
    yield from sizes.probes("im2col", 10, _long_depthwise)
    yield from sizes.probes("direct", 10, _narrow)
    yield from sizes.probes("transposed", 6, _deep_transposed, threaded=1)
    yield from sizes.probes("transposed", 6, _upsampled_signal)
