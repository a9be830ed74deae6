"""Pools over a window or over the whole image."""

from collections.abc import Sequence
from math import prod

from costmodel.ir.node import Node
from costmodel.ir.tensor import Shape, Tensor
from costmodel.ir.work import Conv, Kind, Trait, Work
from costmodel.ops.counting import QUANTIZE, Ops, traits_where, work
from costmodel.ops.images import image_of, image_result, layout_traits, planar, window_places
from costmodel.ops.rules import rule, shape_correction, shape_rule


def _pooling(node: Node, kernel: Shape, elements: int) -> Work:
    """A maximum compares `window - 1` times; an average adds as often, and scales once."""
    window, ones = prod(kernel), (1,) * len(kernel)
    batch, channels, space = image_of(node, node.input(0))
    strides, dilations = (tuple(node.attrs.get(name) or ones) for name in ("strides", "dilations"))
    pooled = image_of(node, node.outputs[0]).space
    geometry = Conv(batch, channels, channels, channels, space, pooled, kernel, strides, dilations)
    if "Max" in node.op:
        each = Ops(max(window - 1, 0))
    else:
        each = Ops(2 * window, 1) if "Lp" in node.op else Ops(window)
    quantized = node.op.startswith("QLinear")
    ops = each.plus(QUANTIZE.times(quantized)).times(node.outputs[0].size)
    traits = traits_where(
        {Trait.MAX: "Max" in node.op, Trait.QUANTIZED: quantized, Trait.WHOLE_IMAGE: kernel == space}
    )
    traits += layout_traits(node)
    return work(node, Kind.POOL, ops, conv=planar(geometry), row=window, elements=elements, traits=traits)


@shape_correction("MaxPool", "AveragePool", "LpPool")
def pooled_shape(node: Node, inferred: Shape) -> Shape:
    """Before opset 22, onnx keeps a last window that starts in the padding. No runtime does."""
    return pool_shapes(node)[0].shape


@shape_rule("com.microsoft.NhwcMaxPool", "com.microsoft.QLinearAveragePool")
@shape_rule("com.microsoft.nchwc.MaxPool", "com.microsoft.nchwc.AveragePool")
def pool_shapes(node: Node) -> Sequence[Tensor]:
    image = image_of(node, node.input(0))
    return image_result(node, image.channels, window_places(node, image.space, node.attrs["kernel_shape"]))


@rule("MaxPool", "AveragePool", "LpPool", "com.microsoft.NhwcMaxPool", "com.microsoft.QLinearAveragePool")
@rule("com.microsoft.nchwc.MaxPool", "com.microsoft.nchwc.AveragePool")
def pool(node: Node) -> Work:
    return _pooling(node, tuple(node.attrs["kernel_shape"]), node.outputs[0].size)


@shape_rule("com.microsoft.QLinearGlobalAveragePool")
@shape_rule("com.microsoft.nchwc.GlobalMaxPool", "com.microsoft.nchwc.GlobalAveragePool")
def global_pool_shapes(node: Node) -> Sequence[Tensor]:
    image = image_of(node, node.input(0))
    return image_result(node, image.channels, (1,) * len(image.space))


@rule("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool", "com.microsoft.QLinearGlobalAveragePool")
@rule("com.microsoft.nchwc.GlobalMaxPool", "com.microsoft.nchwc.GlobalAveragePool")
def global_pool(node: Node) -> Work:
    source = node.input(0)
    return _pooling(node, image_of(node, source).space, source.size)
