"""Convolutions: dense, grouped, transposed, deformable, fused and quantised."""

from collections.abc import Sequence
from math import prod

from costmodel.ir.node import Node
from costmodel.ir.tensor import Shape, Tensor, tensor
from costmodel.ir.work import Conv, Gemm, Kind, Trait, Work
from costmodel.ops.counting import (
    ACTIVATIONS,
    NO_OPS,
    QUANTIZE,
    Ops,
    carried_state,
    fused_activation,
    product_types,
    share,
    traits_where,
    work,
)
from costmodel.ops.images import Image, image_of, image_result, layout_traits, planar, window_places
from costmodel.ops.rules import NeedsValue, rule, shape_correction, shape_rule


def implicit_gemm(conv: Conv) -> Gemm:
    """In a transposed convolution each input element meets one filter slice, so it follows the input."""
    taps, inner, outer = prod(conv.kernel), conv.in_channels // conv.groups, conv.out_channels // conv.groups
    if conv.transposed:
        return Gemm(conv.batch * prod(conv.input), outer * taps, inner, conv.groups)
    return Gemm(conv.batch * prod(conv.output), outer, inner * taps, conv.groups)


def _check_channels(node: Node, image: Image, expected: int, filters: Tensor) -> None:
    # A file does not say how wide its blocks are: a reorder is taken to pad to 8 channels, AVX-512 to 16.
    padded = -(-image.channels // 16) * 16 if node.domain.endswith("nchwc") else image.channels
    if expected in (image.channels, padded):
        return
    shape = list(node.input(0).shape)
    problem = f"its input {shape} has {image.channels} channels, "
    problem += f"but its filter {list(filters.shape)} needs {expected}"
    if shape[-1] == expected:
        first = [shape[0], shape[-1], *shape[1:-1]]
        problem += f"; the input looks channels-last, and ONNX wants channels first: {first}"
    raise ValueError(problem)


def _geometry(node: Node, filters: Tensor, transposed: bool = False) -> Conv:
    if not 3 <= len(filters.shape) == len(node.input(0).shape):
        raise ValueError(
            f"its input {list(node.input(0).shape)} and filter {list(filters.shape)} need the same rank, "
            "of 3 or more: batch, channels, then space"
        )
    image, result = image_of(node, node.input(0)), image_of(node, node.outputs[0])
    groups = node.attrs.get("group", 1)
    if groups < 1 or filters.shape[0] % groups:
        raise ValueError(f"its filter {list(filters.shape)} cannot be split into {groups} groups")
    # This one operator of onnxruntime keeps its filter channels-last too.
    depth, *kernel = (filters.shape[-1], *filters.shape[1:-1]) if node.op == "NhwcConv" else filters.shape[1:]
    channels = filters.shape[0] if transposed else depth * groups
    _check_channels(node, image, channels, filters)
    if tuple(node.attrs.get("kernel_shape", kernel)) != tuple(kernel):
        raise ValueError(f"kernel_shape {list(node.attrs['kernel_shape'])} is not its filter's {kernel}")
    ones = (1,) * len(kernel)
    return Conv(
        image.batch,
        channels,
        result.channels,
        groups,
        image.space,
        result.space,
        tuple(kernel),
        tuple(node.attrs.get("strides") or ones),
        tuple(node.attrs.get("dilations") or ones),
        transposed,
    )


def _convolving(
    node: Node,
    conv: Conv,
    bias: Tensor | None,
    extra: Ops = NO_OPS,
    traits: Sequence[Trait] = (),
) -> Work:
    """The products, one addition an output for the bias, and `extra` in all."""
    if bias and bias.size != conv.out_channels:
        raise ValueError(f"its bias has {bias.size} elements for {conv.out_channels} output channels")
    return work(
        node,
        Kind.CONV,
        extra.plus(Ops(node.outputs[0].size if bias else 0)),
        gemms=(implicit_gemm(conv),),
        conv=planar(conv),
        traits=[*traits, *traits_where({Trait.BIAS: bias}), *layout_traits(node)],
        **product_types(node.input(0), node.input(3 if node.op == "QLinearConv" else 1)),
    )


def _convolved(node: Node, filters: Tensor, dtype: str = "") -> Sequence[Tensor]:
    kernel = filters.shape[1:-1] if node.op == "NhwcConv" else filters.shape[2:]
    return image_result(
        node, filters.shape[0], window_places(node, image_of(node, node.input(0)).space, kernel), dtype
    )


@shape_rule("com.microsoft.FusedConv", "com.microsoft.nchwc.Conv")
@shape_rule("com.microsoft.NhwcConv", "com.microsoft.NhwcFusedConv")
def convolution_shapes(node: Node) -> Sequence[Tensor]:
    return _convolved(node, node.input(1))


@rule("Conv", "com.microsoft.FusedConv", "com.microsoft.nchwc.Conv")
@rule("com.microsoft.NhwcConv", "com.microsoft.NhwcFusedConv")
def convolution(node: Node) -> Work:
    """Padded positions count, as they do for the hardware."""
    activation, residual = fused_activation(node), node.optional(3)
    epilogue = activation.plus(Ops(residual is not None)).times(node.outputs[0].size)
    traits = traits_where({Trait.ACTIVATION: any(activation), Trait.RESIDUAL: residual})
    return _convolving(node, _geometry(node, node.input(1)), node.optional(2), epilogue, traits)


def _spread_shape(node: Node, pads: Sequence[int] | None) -> Shape:
    """The output of a transposed convolution."""
    (batch, _, *space), (_, depth, *kernel) = node.input(0).shape, node.input(1).shape
    rank, attrs = len(space), node.attrs
    strides, dilations = (attrs.get(name) or (1,) * rank for name in ("strides", "dilations"))
    extra, pads = attrs.get("output_padding") or (0,) * rank, pads or (0,) * 2 * rank
    sizes = []
    for axis, size in enumerate(space):
        whole = (size - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1 + extra[axis]
        same = attrs.get("auto_pad", "").startswith("SAME")
        sizes.append(min(whole, size * strides[axis]) if same else whole - pads[axis] - pads[axis + rank])
    return (batch, depth * attrs.get("group", 1), *attrs.get("output_shape", sizes)[-rank:])


@shape_correction("ConvTranspose")
def conv_transpose_shape(node: Node, inferred: Shape) -> Shape:
    """onnx adds `output_padding` to a SAME output, and loses the axes of a small `output_shape`."""
    return _spread_shape(node, node.attrs.get("pads"))


@shape_rule("com.microsoft.ConvTransposeWithDynamicPads")
def dynamic_pads_shapes(node: Node) -> Sequence[Tensor]:
    outputs = [tensor(node.input(0).dtype, _spread_shape(node, node.ints(2)))]
    if node.optional(2) and node.ints(2) is None:
        raise NeedsValue(outputs)
    return outputs


@rule("ConvTranspose", "com.microsoft.ConvTransposeWithDynamicPads")
def conv_transpose(node: Node) -> Work:
    bias = node.optional(3 if node.domain else 2)
    return _convolving(node, _geometry(node, node.input(1), transposed=True), bias)


@rule("ConvInteger")
def integer_convolution(node: Node) -> Work:
    return _convolving(node, _geometry(node, node.input(1)), None)


@shape_rule("com.microsoft.QLinearConv")
def quantized_convolution_shapes(node: Node) -> Sequence[Tensor]:
    return _convolved(node, node.input(3), node.input(7).dtype)


@rule("QLinearConv", "com.microsoft.QLinearConv")
def quantized_convolution(node: Node) -> Work:
    rescale = QUANTIZE.times(node.outputs[0].size)
    return _convolving(node, _geometry(node, node.input(3)), node.optional(8), rescale, [Trait.QUANTIZED])


@rule("DeformConv")
def deformable_convolution(node: Node) -> Work:
    """Every tap is first sampled bilinearly into a column buffer."""
    conv = _geometry(node, node.input(1))
    samples = conv.batch * prod(conv.output) * conv.in_channels * prod(conv.kernel)
    sampling = Ops(samples * (7 + (node.optional(4) is not None)))
    columns = share(node.input(0), samples)
    return _convolving(node, conv, node.optional(3), sampling)._replace(workspace_bytes=columns)


@shape_rule("com.microsoft.CausalConvWithState")
def causal_convolution_shapes(node: Node) -> Sequence[Tensor]:
    source, filters = node.input(0), node.input(1)
    reach = node.attrs.get("state_length") or (filters.shape[-1] - 1) * node.attrs.get("dilation", 1)
    shape, state = source.shape, (*source.shape[:-1], reach)
    if node.attrs.get("channels_last"):
        shape = (*shape[:-1], node.attrs.get("input_channels") or shape[-1])
        state = (shape[0], reach, *shape[2:])
    updates = (shape[0], node.attrs.get("state_update_capacity", 0), filters.shape[0])
    return [tensor(source.dtype, shape), carried_state(node, state), tensor(source.dtype, updates)]


@shape_rule("com.microsoft.VarlenCausalConvWithState")
def packed_causal_convolution_shapes(node: Node) -> Sequence[Tensor]:
    source, state = node.input(0), node.input(4)
    updates = (state.shape[0], node.attrs.get("state_update_capacity", 0), source.shape[-1])
    return [tensor(source.dtype, shape) for shape in (source.shape, state.shape, updates)]


@rule("CausalConvWithState", "com.microsoft.CausalConvWithState", "com.microsoft.VarlenCausalConvWithState")
def causal_convolution(node: Node) -> Work:
    """Depthwise, and taken as one-dimensional: each output has the filter's taps, however they lie."""
    result, filters = node.outputs[0], node.input(1)
    packed = node.op.startswith("Varlen")
    batch, channels, dilation = (
        1 if packed else result.shape[0],
        filters.shape[0],
        node.attrs.get("dilation", 1),
    )
    line, kernel = (result.size // max(batch * channels, 1),), (prod(filters.shape[2:]),)
    conv = Conv(batch, channels, channels, channels, line, line, kernel, (1,), (dilation,))
    activated = node.attrs.get("activation", "none") != "none"
    epilogue = ACTIVATIONS["Swish"].times(node.outputs[0].size * activated)
    return _convolving(
        node, conv, node.optional(3 if packed else 2), epilogue, traits_where({Trait.ACTIVATION: activated})
    )
