"""Images in either channel order, and windows that slide over them."""

from collections.abc import Sequence
from typing import NamedTuple

from costmodel.ir.node import Node
from costmodel.ir.tensor import Shape, Tensor, tensor
from costmodel.ir.work import Conv, Trait
from costmodel.ops.counting import traits_where


class Image(NamedTuple):
    batch: int
    channels: int
    space: Shape


def is_channels_last(node: Node) -> bool:
    by_default = node.op.startswith("Nhwc") or node.op in ("GroupNorm", "SkipGroupNorm")
    return bool(node.attrs.get("channels_last", by_default))


def image_of(node: Node, operand: Tensor) -> Image:
    """`operand`'s axes, in the channel order that `node` works in."""
    shape = operand.shape
    if len(shape) < 2:
        raise ValueError(f"a tensor of shape {list(shape)} lacks the batch and channel axes")
    if is_channels_last(node):
        return Image(shape[0], shape[-1], shape[1:-1])
    return Image(shape[0], shape[1], shape[2:])


def image_result(node: Node, channels: int, space: Shape, dtype: str = "") -> Sequence[Tensor]:
    source = node.input(0)
    shape = (*space, channels) if is_channels_last(node) else (channels, *space)
    return [tensor(dtype or source.dtype, (source.shape[0], *shape))]


def window_places(node: Node, space: Shape, kernel: Shape) -> Shape:
    """How many places a window takes along each axis."""
    rank = len(space)
    if len(kernel) != rank:
        raise ValueError(f"a window of {list(kernel)} does not fit an image of {list(space)}")
    strides, dilations = (node.attrs.get(name) or (1,) * rank for name in ("strides", "dilations"))
    pads = node.attrs.get("pads") or (0,) * 2 * rank
    if node.attrs.get("auto_pad", "").startswith("SAME"):
        return tuple(-(-size // stride) for size, stride in zip(space, strides, strict=True))
    places = []
    for axis, (size, stride) in enumerate(zip(space, strides, strict=True)):
        slack = size + pads[axis] + pads[axis + rank] - (kernel[axis] - 1) * dilations[axis] - 1
        if node.attrs.get("ceil_mode"):
            # Rounding up adds a window only if it starts before the padding at the end.
            count = -(-slack // stride) + 1
            count -= (count - 1) * stride >= size + pads[axis]
        else:
            # Runtimes round towards zero, so a window a little larger than the image still takes one place.
            count = slack // stride + 1 if slack >= 0 else 1 - -slack // stride
        if count < 0:
            raise ValueError(f"a window of {list(kernel)} is larger than the padded image of {list(space)}")
        places.append(count)
    return tuple(places)


def planar(conv: Conv) -> Conv:
    """One geometry for all spellings: a line is one row, whether it is written as N, 1 x N or N x 1."""
    axes = [
        axis
        for axis in zip(conv.input, conv.output, conv.kernel, conv.strides, conv.dilations, strict=True)
        if axis[:3] != (1, 1, 1)
    ]
    before, after, kernel, strides, dilations = zip(*[(1,) * 5] * (2 - len(axes)), *axes, strict=True)
    return conv._replace(input=before, output=after, kernel=kernel, strides=strides, dilations=dilations)


def layout_traits(node: Node) -> list[Trait]:
    return traits_where(
        {Trait.CHANNELS_LAST: is_channels_last(node), Trait.NCHWC: node.domain.endswith("nchwc")}
    )
