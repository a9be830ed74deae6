"""What a convolution absorbs: padding before it; scales, shifts, a residual and an activation after it."""

from collections.abc import Mapping
from typing import Any

from costmodel.ir.node import MICROSOFT
from costmodel.ir.program import Program, in_turn, rewrite
from costmodel.ir.step import Step, Value, derived, is_constant, made_constant
from costmodel.ir.tensor import FLOATS
from costmodel.passes.padding import fold_padding

FUSED_CONV = f"{MICROSOFT}FusedConv"
_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "Clip", "HardSigmoid")


@rewrite("Conv")
def fold_into_weights(program: Program, conv: Step) -> None:
    """BatchNormalization, and Mul or Add by a constant for each channel."""
    weights, bias = conv.input(1), conv.optional(2)
    if not (weights.tensor.constant and is_constant(bias) and conv.output.tensor.dtype in FLOATS):
        return
    chain = [conv]
    while (reader := program.sole_reader(chain[-1].output)) and _folds(reader, chain[-1].output):
        chain.append(reader)
    if len(chain) > 1:
        if bias is None and any(step.op != "Mul" for step in chain[1:]):
            bias = made_constant(f"{conv.name}/bias", conv.output.tensor.dtype, weights.tensor.shape[:1])
        program.fuse(chain, "Conv", [conv.inputs[0], weights, *filter(None, [bias])], conv.attrs)


def _folds(step: Step, result: Value) -> bool:
    if step.op not in ("BatchNormalization", "Mul", "Add") or not all(map(is_constant, step.inputs[1:])):
        return False
    if step.op == "BatchNormalization":
        return len(step.outputs) == 1
    shape = step.input(1).tensor.shape
    return (step.op == "Mul" and not shape) or is_per_channel(shape, result)


def is_per_channel(shape: tuple[int, ...], image: Value) -> bool:
    _, channels, *extents = image.tensor.shape
    column = (channels, *[1] * len(extents))
    return shape in (column, (1, *column))


def is_float_image(value: Value) -> bool:
    return value.tensor.dtype == "float32" and len(value.tensor.shape) == 4


def with_activation(attrs: Mapping[str, Any], activation: str) -> Mapping[str, Any]:
    return {**attrs, "activation": activation}


def _activation_after(program: Program, step: Step) -> Step | None:
    reader = program.sole_reader(step.output, *_ACTIVATIONS)
    return reader if reader and all(map(is_constant, reader.inputs[1:])) else None


@rewrite("Conv")
def fuse_conv_activation(program: Program, conv: Step) -> None:
    if conv.output.tensor.dtype == "float32" and (activation := _activation_after(program, conv)):
        program.fuse([conv, activation], FUSED_CONV, conv.inputs, with_activation(conv.attrs, activation.op))


@rewrite("Conv", needs="Add")
def fuse_conv_residual(program: Program, conv: Step) -> None:
    """For the 2-D convolutions that the blocked layout left, if they have a bias."""
    add = program.sole_reader(conv.output, "Add")
    if add is None or conv.optional(2) is None or not is_float_image(conv.output):
        return
    residual = add.other(conv.output)
    if residual.tensor.shape != conv.output.tensor.shape:
        return
    steps, attrs = [conv, add], conv.attrs
    if activation := _activation_after(program, add):
        steps, attrs = [*steps, activation], with_activation(attrs, activation.op)
    program.fuse(steps, FUSED_CONV, [*conv.inputs, residual], attrs)


@rewrite("Conv", "ConvTranspose")
def add_bias_apart(program: Program, conv: Step) -> None:
    """Unless `fuse_conv_bias` is set, the bias is a second launch. That of a FusedConv never is."""
    bias, result = conv.optional(2), conv.output
    if bias is None or not bias.tensor.constant:
        return
    unbiased = derived(result, "unbiased")
    product = program.fuse([conv], conv.op, conv.inputs[:2], conv.attrs, outputs=[unbiased])
    inner_axes = 0 if conv.attrs.get("channels_last") else len(result.tensor.shape) - 2
    column = derived(bias, "column", (bias.tensor.size, *[1] * inner_axes), result.tensor.dtype)
    program.add(product, "Add", f"{conv.name}/bias", [unbiased, column], [result])


BASIC = in_turn(fold_padding, fold_into_weights)
