"""Norms and softmaxes: a statistic of each row, then a pass that applies it."""

from collections.abc import Sequence
from math import prod
from typing import Any

from costmodel.ir.node import Node
from costmodel.ir.tensor import Tensor, tensor
from costmodel.ir.work import Kind, Trait, Work
from costmodel.ops.counting import (
    ACTIVATIONS,
    DEQUANTIZE,
    NO_OPS,
    QUANTIZE,
    SOFTMAX,
    Ops,
    axis_of,
    broadcast,
    checked_axis,
    contrib,
    extent,
    same_shape,
    share,
    traits_where,
    work,
)
from costmodel.ops.images import image_of
from costmodel.ops.rules import rule, shape_rule

#: Sum, centre, square, sum, normalise, scale.
_STANDARDIZE = 6
#: Square, sum, normalise, scale.
_RMS = 4


def _normalizing(
    node: Node, row: int, each: int, traits: Sequence[Trait] = (), activation: Ops = NO_OPS, **fields: Any
) -> Work:
    """`each` operations and the activation for an element, and an inverse root a row."""
    size = node.outputs[0].size
    ops = Ops(each * size, size // row if row else 0).plus(activation.times(size))
    fields.setdefault("in_place", True)
    return work(node, Kind.NORM, ops, row=row, traits=traits, **fields)


def _check_scale(scale: Tensor, *sizes: int) -> None:
    if scale.size not in sizes:
        raise ValueError(f"its scale has {scale.size} elements, where its input needs {sizes[0]}")


@rule("BatchNormalization")
def batch_norm(node: Node) -> Work:
    """At inference the statistics are stored, which leaves a multiply and an add."""
    source = node.input(0)
    channels, plane = prod(source.shape[1:2]), prod(source.shape[2:])
    # Before opset 9, spatial=0 kept statistics for every position.
    _check_scale(node.input(1), channels, channels * plane)
    # Before opset 14, asking for the running statistics is what turns training on.
    if node.attrs.get("training_mode") or len(node.outputs) > 1:
        return _normalizing(node, source.shape[0] * plane, _STANDARDIZE + 1, [Trait.STRIDED])
    traits = [Trait.PER_CHANNEL, Trait.BROADCAST]
    row = plane if plane > 1 else channels
    return work(node, Kind.ELEMENTWISE, Ops(2 * source.size), row=row, in_place=True, traits=traits)


@shape_rule("SimplifiedLayerNormalization")
def rms_norm_shapes(node: Node) -> Sequence[Tensor]:
    shape = node.input(0).shape
    kept = shape[: node.attrs.get("axis", -1)]
    return [tensor(node.input(1).dtype, shape), tensor("float32", kept + (1,) * (len(shape) - len(kept)))]


@rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_norm(node: Node) -> Work:
    shape, scale = node.input(0).shape, node.input(1)
    if any(a not in (1, b) for a, b in zip(scale.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"its scale {list(scale.shape)} does not fit its input {list(shape)}")
    rms, bias = node.op != "LayerNormalization", node.optional(2)
    each = _RMS if rms else _STANDARDIZE + (bias is not None)
    return _normalizing(
        node, prod(shape[axis_of(node, -1) :]), each, traits_where({Trait.RMS: rms, Trait.BIAS: bias})
    )


@shape_rule("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_norm_shapes(node: Node) -> Sequence[Tensor]:
    source = node.input(0)
    result = tensor(source.dtype, broadcast(source.shape, node.input(1).shape))
    statistic = tensor("float32", (*source.shape[:-1], 1))
    return [result, statistic, statistic, result]


@rule("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_layer_norm(node: Node) -> Work:
    rms, row = "Simplified" in node.op, node.input(0).shape[-1]
    _check_scale(node.input(2), row)
    biases = sum(operand is not None for operand in node.inputs[3:])
    each = (_RMS if rms else _STANDARDIZE) + 1 + biases
    return _normalizing(
        node, row, each, traits_where({Trait.RMS: rms, Trait.RESIDUAL: True, Trait.BIAS: biases})
    )


@shape_rule("com.microsoft.EmbedLayerNormalization", "com.microsoft.QEmbedLayerNormalization")
def embed_norm_shapes(node: Node) -> Sequence[Tensor]:
    ids, words = node.input(0), node.input(2)
    dtype = node.input(8).dtype if node.op.startswith("Q") else words.dtype
    result = tensor(dtype, (*ids.shape, words.shape[-1]))
    return [result, tensor("int32", ids.shape[:1]), result]


@rule("com.microsoft.EmbedLayerNormalization", "com.microsoft.QEmbedLayerNormalization")
def embed_layer_norm(node: Node) -> Work:
    """Sums a row of each table (word, position, segment) and normalises it."""
    result = node.outputs[0]
    tables = {index: table for index in (2, 3, 4) if (table := node.optional(index))}
    rows_read = {index: min(t.bytes, share(t, result.size)) for index, t in tables.items()}
    each = _STANDARDIZE + len(tables)
    return _normalizing(node, result.shape[-1], each, partial=rows_read, dtype=result.dtype, in_place=False)


@rule("InstanceNormalization")
def instance_norm(node: Node) -> Work:
    image = image_of(node, node.input(0))
    _check_scale(node.input(1), image.channels)
    return _normalizing(node, prod(image.space), _STANDARDIZE + 1, [Trait.BIAS])


def _group_row(node: Node, groups: int) -> int:
    image = image_of(node, node.input(0))
    if groups < 1 or image.channels % groups:
        raise ValueError(f"{image.channels} channels cannot be split into {groups} groups")
    return image.channels // groups * prod(image.space)


shape_rule("GroupNormalization", "MeanVarianceNormalization", *contrib("GroupNorm GatedRMSNorm"))(same_shape)


@rule("GroupNormalization")
def group_norm(node: Node) -> Work:
    return _normalizing(node, _group_row(node, node.attrs["num_groups"]), _STANDARDIZE + 1, [Trait.BIAS])


@shape_rule("com.microsoft.SkipGroupNorm")
def skip_group_norm_shapes(node: Node) -> Sequence[Tensor]:
    """The result, and the sum before it."""
    return [*same_shape(node)] * 2


@rule("com.microsoft.GroupNorm", "com.microsoft.SkipGroupNorm")
def fused_group_norm(node: Node) -> Work:
    added = sum(operand is not None for operand in node.inputs[3:])
    activated = bool(node.attrs.get("activation"))
    traits = traits_where({Trait.BIAS: True, Trait.RESIDUAL: added, Trait.ACTIVATION: activated})
    row, swish = _group_row(node, node.attrs["groups"]), ACTIVATIONS["Swish"].times(activated)
    return _normalizing(node, row, _STANDARDIZE + 1 + added, traits, swish)


@rule("com.microsoft.GatedRMSNorm")
def gated_rms_norm(node: Node) -> Work:
    return _normalizing(
        node, node.input(1).size, _RMS + 1, [Trait.RMS, Trait.ACTIVATION], ACTIVATIONS["Swish"]
    )


@rule("MeanVarianceNormalization")
def mean_variance_norm(node: Node) -> Work:
    shape = node.input(0).shape
    row = prod(shape[checked_axis(axis, shape)] for axis in node.attrs.get("axes", (0, 2, 3)))
    return _normalizing(node, row, _STANDARDIZE - 1, [Trait.STRIDED])


def _along_axis(node: Node) -> tuple[int, list[Trait]]:
    """The extent of the `axis` attribute, and whether its elements lie apart."""
    shape, axis = node.input(0).shape, axis_of(node, -1)
    return extent(shape, axis), traits_where({Trait.STRIDED: prod(shape[axis + 1 :]) > 1})


@rule("LpNormalization")
def lp_norm(node: Node) -> Work:
    row, traits = _along_axis(node)
    return _normalizing(node, row, _RMS - 1, [Trait.RMS, *traits])


@rule("LRN")
def local_response_norm(node: Node) -> Work:
    """A sum of squares over neighbouring channels, and a power, for each element."""
    window = node.attrs["size"]
    ops = Ops(2 * window + 3, 2).times(node.input(0).size)
    return work(node, Kind.NORM, ops, row=window, traits=[Trait.STRIDED])


shape_rule(*contrib("BiasSoftmax QLinearSoftmax"))(same_shape)


@rule("Softmax", "LogSoftmax", "Hardmax", "com.microsoft.QLinearSoftmax")
def softmax(node: Node) -> Work:
    source = node.input(0)
    if node.attrs.get("opset", node.opset) < 13:
        # The older form flattens everything from the axis on.
        row, traits = prod(source.shape[axis_of(node, min(1, len(source.shape) - 1)) :]), list[Trait]()
    else:
        row, traits = _along_axis(node)
    each = Ops(2) if node.op == "Hardmax" else SOFTMAX
    if node.domain:
        each, traits = each.plus(DEQUANTIZE).plus(QUANTIZE), [*traits, Trait.QUANTIZED]
    return work(node, Kind.SOFTMAX, each.times(source.size), row=row, in_place=True, traits=traits)


@rule("com.microsoft.BiasSoftmax")
def bias_softmax(node: Node) -> Work:
    source = node.input(0)
    row = prod(source.shape[axis_of(node, 1) :])
    return work(node, Kind.SOFTMAX, SOFTMAX.plus(Ops(1)).times(source.size), row=row, traits=[Trait.BIAS])


@rule("SoftmaxCrossEntropyLoss")
def cross_entropy(node: Node) -> Work:
    scores = node.input(0)
    ops = SOFTMAX.times(scores.size).plus(Ops(2, 1).times(node.input(1).size))
    return work(node, Kind.SOFTMAX, ops, elements=scores.size, row=scores.shape[1])
