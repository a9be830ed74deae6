"""What a convolution absorbs: padding before it; scales, shifts, a residual and an activation after it."""

from collections.abc import Mapping
from typing import Any

from costmodel.ir.program import Value
from costmodel.ir.tensor import FLOATS
from costmodel.runtimes.onnxruntime.op_graph import (
    MICROSOFT,
    Op,
    OpGraph,
    derived,
    is_constant,
    made_constant,
    rewrite,
    scalar,
)

FUSED_CONV = f"{MICROSOFT}FusedConv"
_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "Clip", "HardSigmoid")


@rewrite("Conv")
def fold_into_weights(graph: OpGraph, conv: Op) -> None:
    """BatchNormalization, and Mul or Add by a constant for each channel."""
    weights, bias = conv.input(1), conv.optional(2)
    if not (weights.tensor.constant and is_constant(bias) and conv.output.tensor.dtype in FLOATS):
        return
    chain = [conv]
    while (reader := graph.sole_reader(chain[-1].output)) and _folds(reader, chain[-1].output):
        chain.append(reader)
    if len(chain) > 1:
        if bias is None and any(op.type != "Mul" for op in chain[1:]):
            bias = made_constant(f"{conv.name}/bias", conv.output.tensor.dtype, weights.tensor.shape[:1])
        graph.fuse(chain, "Conv", [conv.inputs[0], weights, *filter(None, [bias])], conv.attrs)


def _folds(op: Op, result: Value) -> bool:
    if op.type not in ("BatchNormalization", "Mul", "Add") or not all(map(is_constant, op.inputs[1:])):
        return False
    if op.type == "BatchNormalization":
        return len(op.outputs) == 1
    shape = op.input(1).tensor.shape
    return (op.type == "Mul" and not shape) or is_per_channel(shape, result)


def is_per_channel(shape: tuple[int, ...], image: Value) -> bool:
    _, channels, *extents = image.tensor.shape
    column = (channels, *[1] * len(extents))
    return shape in (column, (1, *column))


@rewrite("Conv", "AveragePool", needs="Pad")
def fold_padding(graph: OpGraph, op: Op) -> None:
    while (pad := graph.private_producer(op.inputs[0], "Pad")) and _takes_padding(op):
        spatial = _spatial_zeros(pad)
        if spatial is None:
            return
        own = op.attrs.get("pads", (0,) * len(spatial))
        op.set_attrs({"pads": tuple(map(sum, zip(spatial, own, strict=True)))})
        graph.set_input(op, 0, pad.input(0))
        graph.remove(pad, op)


def _spatial_zeros(pad: Op) -> tuple[int, ...] | None:
    """The Pad as a convolution's `pads`, if it only puts zeros around the image."""
    pads, rank = pad.ints(1, "pads"), len(pad.output.tensor.shape)
    fill = scalar(pad.inputs[2]) if pad.optional(2) else pad.attrs.get("value", 0)
    if pad.attrs.get("mode", "constant") != "constant" or fill != 0 or not pads or len(pads) != 2 * rank:
        return None
    return None if min(pads) < 0 or any(pads[:2] + pads[rank : rank + 2]) else pads[2:rank] + pads[rank + 2 :]


def _takes_padding(op: Op) -> bool:
    if op.attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return False
    return op.type != "AveragePool" or bool(
        op.attrs.get("count_include_pad") or not any(op.attrs.get("pads", ()))
    )


def is_float_image(value: Value) -> bool:
    return value.tensor.dtype == "float32" and len(value.tensor.shape) == 4


def with_activation(attrs: Mapping[str, Any], activation: str) -> Mapping[str, Any]:
    return {**attrs, "activation": activation}


def _activation_after(graph: OpGraph, op: Op) -> Op | None:
    reader = graph.sole_reader(op.output, *_ACTIVATIONS)
    return reader if reader and all(map(is_constant, reader.inputs[1:])) else None


@rewrite("Conv")
def fuse_conv_activation(graph: OpGraph, conv: Op) -> None:
    if conv.output.tensor.dtype == "float32" and (activation := _activation_after(graph, conv)):
        graph.fuse([conv, activation], FUSED_CONV, conv.inputs, with_activation(conv.attrs, activation.type))


@rewrite("Conv", needs="Add")
def fuse_conv_residual(graph: OpGraph, conv: Op) -> None:
    """For the 2-D convolutions that the blocked layout left, if they have a bias."""
    add = graph.sole_reader(conv.output, "Add")
    if add is None or conv.optional(2) is None or not is_float_image(conv.output):
        return
    residual = add.other(conv.output)
    if residual.tensor.shape != conv.output.tensor.shape:
        return
    ops, attrs = [conv, add], conv.attrs
    if activation := _activation_after(graph, add):
        ops, attrs = [*ops, activation], with_activation(attrs, activation.type)
    graph.fuse(ops, FUSED_CONV, [*conv.inputs, residual], attrs)


@rewrite("Conv", "ConvTranspose")
def add_bias_apart(graph: OpGraph, conv: Op) -> None:
    """Unless `fuse_conv_bias` is set, the bias is a second launch. That of a FusedConv never is."""
    bias, result = conv.optional(2), conv.output
    if bias is None or not bias.tensor.constant:
        return
    unbiased = derived(result, "unbiased")
    product = graph.fuse([conv], conv.type, conv.inputs[:2], conv.attrs, outputs=[unbiased])
    inner_axes = 0 if conv.attrs.get("channels_last") else len(result.tensor.shape) - 2
    column = derived(bias, "column", (bias.tensor.size, *[1] * inner_axes), result.tensor.dtype)
    graph.add(product, "Add", f"{conv.name}/bias", [unbiased, column], [result])
