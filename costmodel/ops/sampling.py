"""Operators that sample an image at new positions."""

from collections.abc import Sequence

import numpy as np

from costmodel.ir.node import Node
from costmodel.ir.tensor import Shape, Tensor, tensor
from costmodel.ir.work import Kind, Trait, Work
from costmodel.ops.counting import Ops, first_only, rough, share, work
from costmodel.ops.images import image_result, layout_traits
from costmodel.ops.rules import NeedsValue, rule, shape_correction, shape_rule

#: The neighbours that a mode blends along one axis.
_TAPS = {Trait.NEAREST: 1, Trait.LINEAR: 2, Trait.CUBIC: 4}


def _mode(node: Node, default: str) -> Trait:
    mode = str(node.attrs.get("mode", default)).removeprefix("bi").removeprefix("tri")
    if mode not in _TAPS:
        raise ValueError(f"mode {node.attrs['mode']!r} is none of {', '.join(_TAPS)}")
    return Trait(mode)


def _blend(taps: int) -> Ops:
    """A weighted sum; one tap is a plain copy."""
    return Ops(2 * taps - 1 if taps > 1 else 0)


def _touched(node: Node, taps: int) -> int:
    """The bytes of the image that are read: all of it, unless the samples are too few to cover it."""
    source = node.input(0)
    return min(source.bytes, share(source, node.outputs[0].size * taps))


@shape_rule("com.microsoft.nchwc.Upsample")
def upsample_shapes(node: Node) -> Sequence[Tensor]:
    source = node.input(0)
    sizes = zip(source.shape, node.attrs["scales"], strict=True)
    return [tensor(source.dtype, tuple(size * scale for size, scale in sizes))]


@shape_correction("Resize", "Upsample")
def scaled_shape(node: Node, inferred: Shape) -> Shape:
    """Runtimes multiply in float32, where 50 x 0.7 is 35. onnx widens the factor first, and gets 34."""
    given = node.optional(1 if node.op == "Upsample" or node.opset < 11 else 2)
    scales = node.attrs.get("scales", given.value if given else None)
    if scales is None or not len(scales):
        return inferred
    sizes = list(node.input(0).shape)
    for axis, scale in zip(node.attrs.get("axes") or range(len(sizes)), scales, strict=True):
        if scale != 1:
            sizes[axis] = int(np.float32(sizes[axis]) * np.float32(scale))
    return tuple(sizes)


@rule("Resize", "Upsample", "com.microsoft.nchwc.Upsample")
def resize(node: Node) -> Work:
    source, result, mode = node.input(0), node.outputs[0], _mode(node, "nearest")
    taps = 1
    for before, after in zip(source.shape, result.shape, strict=True):
        if before != after:
            # An antialiasing filter widens with the factor by which it shrinks.
            widening = -(-before // max(after, 1)) if node.attrs.get("antialias") else 1
            taps *= _TAPS[mode] * max(widening, 1)
    return work(
        node,
        Kind.RESIZE,
        _blend(taps).times(result.size),
        partial=first_only(node, _touched(node, taps)),
        row=taps,
        traits=[mode, *layout_traits(node)],
    )


@shape_rule("com.microsoft.GridSample")
def grid_sample_shapes(node: Node) -> Sequence[Tensor]:
    return image_result(node, node.input(0).shape[1], node.input(1).shape[1:-1])


@rule("GridSample", "com.microsoft.GridSample")
def grid_sample(node: Node) -> Work:
    grid, mode = node.input(1), _mode(node, "linear")
    taps = _TAPS[mode] ** grid.shape[-1]
    ops = _blend(taps).times(node.outputs[0].size).plus(Ops(4 * grid.size))
    return work(node, Kind.RESIZE, ops, partial={0: _touched(node, taps)}, row=taps, traits=[mode])


@rule("AffineGrid")
def affine_grid(node: Node) -> Work:
    grid = node.outputs[0]
    return work(node, Kind.ELEMENTWISE, Ops(2 * grid.shape[-1] * grid.size))


@rule("RoiAlign", "MaxRoiPool")
def region_pool(node: Node) -> Work:
    """Without a sampling ratio, the samples in a bin follow each region's size."""
    ratio = node.attrs.get("sampling_ratio", 0)
    taps = (ratio or 2) ** 2 * (4 if node.op == "RoiAlign" else 1)
    return work(
        node,
        Kind.RESIZE,
        _blend(taps).times(node.outputs[0].size),
        partial={0: _touched(node, taps)},
        row=taps,
        traits=[Trait.LINEAR],
        caveats=() if ratio else rough(node, "is counted at 2 x 2 samples a bin, as region sizes are data"),
    )


@shape_rule("com.microsoft.CropAndResize")
def crop_and_resize_shapes(node: Node) -> Sequence[Tensor]:
    image, crop = node.input(0), node.ints(3)
    outputs = [tensor(image.dtype, (node.input(1).shape[0], image.shape[1], *(crop or image.shape[2:])))]
    if crop is None:
        raise NeedsValue(outputs)
    return outputs


@rule("com.microsoft.CropAndResize")
def crop_and_resize(node: Node) -> Work:
    mode = _mode(node, "linear")
    taps = _TAPS[mode] ** 2
    ops = _blend(taps).times(node.outputs[0].size)
    return work(node, Kind.RESIZE, ops, partial={0: _touched(node, taps)}, row=taps, traits=[mode])
