"""Probes of single convolution and pool kernels, without the layout changes that would outweigh them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from costmodel.calibration.cpu.convolution_probes import image
from costmodel.calibration.cpu.probe import Input, Op, Probe, Sizes, Weight, op

_BLOCKED = "com.microsoft.nchwc."
_MOST_MACS = 120e6
#: Elements of a tensor whose trip from DRAM outweighs that of the runtime's own code.
_LARGE = 2.5e5, 8e5
_ACTIVATION_PARAMETERS = {
    "Relu": None,
    "Clip": [0.0, 6.0],
    "HardSigmoid": [0.2, 0.5],
    "LeakyRelu": [0.1],
    "Sigmoid": None,
}


def _conv(
    blocked: bool, source: Input, filters: int, kernel: int, stride: int, groups: int = 1, then: str = "Relu"
) -> Op:
    weight = Weight((filters, source.shape[1] // groups, kernel, kernel))
    attrs: dict[str, Any] = {
        "pads": [kernel // 2 * (kernel != stride)] * 4,
        "strides": [stride] * 2,
        "group": groups,
        "activation": then,
        "activation_params": _ACTIVATION_PARAMETERS[then],
    }
    name = f"{_BLOCKED}Conv" if blocked else "com.microsoft.FusedConv"
    return op(name, source, weight, Weight((filters,)), **attrs)


def _stem(sizes: Sizes, blocked: bool, sides: tuple[int, int] = (60, 260)) -> Op | None:
    """Too few input channels to be worth a block."""
    kernel, stride = sizes.choice(((1, 1), (3, 1), (3, 2), (3, 2), (5, 2), (7, 2), (4, 4), (11, 4), (16, 16)))
    channels = sizes.choice((3, 3, 3, 1, 4, 6))
    side, filters = sizes.between(*sides, stride), sizes.between(16, 32 * kernel, 16)
    outputs = filters * (side / stride) ** 2
    if channels * outputs * kernel**2 > _MOST_MACS or outputs > _LARGE[1]:
        return None
    return _conv(blocked, Input((1, channels, side, side)), filters, kernel, stride)


def _depthwise(sizes: Sizes, blocked: bool, elements: tuple[float, float] = (1e4, 1.2e6)) -> Op:
    source, channels = image(sizes, *elements)
    kernel, stride = sizes.choice((3, 3, 3, 5, 5, 7)), sizes.choice((1, 1, 2))
    return _conv(blocked, source, channels, kernel, stride, channels)


def _activated(sizes: Sizes, blocked: bool, activation: str) -> Op:
    source, channels = image(sizes, 3e4, 3e5)
    return _conv(blocked, source, channels, 3, 1, channels, activation)


def _dense(sizes: Sizes, blocked: bool, kernel: int) -> Op | None:
    """Few channels on a large image, so that the traffic shows beside the arithmetic."""
    inner, outer, side = sizes.between(16, 200, 16), sizes.between(16, 200, 16), sizes.side(28, 160)
    if not _LARGE[0] < max(inner, outer) * side**2 < _LARGE[1]:
        return None
    if inner * outer * (side * kernel) ** 2 > _MOST_MACS:
        return None
    return _conv(blocked, Input((1, inner, side, side)), outer, kernel, 1)


def _pool(sizes: Sizes, blocked: bool, name: str, elements: tuple[float, float]) -> Op:
    source, channels = image(sizes, *elements)
    kernel, stride = sizes.choice(((2, 2), (3, 1), (3, 2), (3, 2), (5, 1)))
    window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [(kernel - 1) // 2] * 4}
    if blocked:
        return op(_BLOCKED + name, source, outputs=1, **window)
    # An odd number of channels keeps it out of the blocked layout.
    return op(name, Input((1, channels + 1, *source.shape[2:])), outputs=1, **window)


def _reorder(sizes: Sizes, inward: bool) -> Op:
    source, channels = image(sizes, *_LARGE)
    if inward:
        return op(f"{_BLOCKED}ReorderInput", source)
    return op(f"{_BLOCKED}ReorderOutput", source, channels=channels)


def window_probes(sizes: Sizes, blocked: bool) -> Iterator[Probe]:
    yield from sizes.probes("stem", 16, partial(_stem, blocked=blocked), threaded=2)
    yield from sizes.probes("stem", 6, partial(_stem, blocked=blocked, sides=(200, 400)), single=True)
    yield from sizes.probes("depthwise", 36, partial(_depthwise, blocked=blocked), threaded=6)
    draw = partial(_depthwise, blocked=blocked, elements=_LARGE)
    yield from sizes.probes("depthwise", 10, draw, threaded=2, single=True)
    for activation in list(_ACTIVATION_PARAMETERS)[1:]:
        yield from sizes.probes("depthwise", 3, partial(_activated, blocked=blocked, activation=activation))
    yield from sizes.probes("pointwise", 10, partial(_dense, blocked=blocked, kernel=1), 2, single=True)
    yield from sizes.probes("direct", 4, partial(_dense, blocked=blocked, kernel=3), single=True)
    for name in ("MaxPool", "AveragePool"):
        yield from sizes.probes("pool", 6, partial(_pool, blocked=False, name=name, elements=(1e4, 1e5)), 1)
        if blocked:
            draw = partial(_pool, blocked=True, name=name, elements=(1e4, 1e6))
            yield from sizes.probes("pool", 6, draw, threaded=1)
    for inward in (True, False) if blocked else ():
        yield from sizes.probes("reorder", 4, partial(_reorder, inward=inward), threaded=1, single=True)
    for side in (32, 64, 128) if blocked else ():
        # Planes whose size is a power of two compete for the same sets of the cache.
        yield Probe("reorder", op(f"{_BLOCKED}ReorderOutput", Input((1, 32, side, side)), channels=32))
    for kernel in (3, 8):
        yield Probe("pool", op("MaxPool", Input((1, 100, 600)), kernel_shape=[kernel], strides=[kernel]))
