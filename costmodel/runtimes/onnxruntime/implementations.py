"""Which of onnxruntime's implementations runs each step of the optimised graph."""

from collections.abc import Iterator
from math import prod

from costmodel.ir.node import Node
from costmodel.ir.program import Program
from costmodel.ir.work import Conv, Kind, Routine, Trait, Work
from costmodel.ops.images import is_channels_last
from costmodel.runtimes.onnxruntime.providers import Provider
from costmodel.runtimes.onnxruntime.routines import with_routine
from costmodel.runtimes.runtime import Target

_SMALLEST_BLOCK = 8
_PRODUCTS = (Kind.GEMM, Kind.ATTENTION, Kind.RECURRENT)


def choose_implementations(program: Program, target: Target[Provider]) -> None:
    known, provider = target.memo, target.capabilities
    for step in program.steps:
        node = step.node
        step.work = known.get(node) or known.setdefault(node, _implemented(target.work(node), node, provider))
    for last in [] if provider.cuda else map(program.producer, program.outputs):
        # A result of the model gets memory of its own, so a view that makes one copies.
        if last and last.work and last.work.kind is Kind.VIEW:
            last.work = last.work._replace(routine=Routine.COPY)


def _implemented(work: Work, node: Node, provider: Provider) -> Work:
    if node.name:
        return work
    if provider.cuda:
        return work.with_traits(Trait.CHANNELS_LAST) if is_channels_last(node) else work
    found: set[Trait] = set()
    if work.kind is Kind.CONV and work.conv:
        found.update(_convolution_traits(work, work.conv, node, provider))
        work = work._replace(conv=_as_walked(work, work.conv, node))
    if work.kind in _PRODUCTS and _has_packed_weights(node):
        found.add(Trait.PREPACKED)
    if Trait.ACTIVATION in work.traits and node.attrs.get("activation") == "Relu":
        found.add(Trait.RELU)
    if Trait.REORDER in work.traits and node.attrs.get("channels_last"):
        found.add(Trait.CHANNELS_LAST)
    return with_routine(work.with_traits(*found), node)


def _as_walked(work: Work, conv: Conv, node: Node) -> Conv:
    """Kernels are fast along a row of outputs, so it matters whether a line of them is a row or a column.

    A blocked convolution turns a column into a row where each window is one stretch of the image.
    """
    image, result = node.input(0).shape, node.outputs[0].shape
    if len(image) != 4 or result[3] != 1 or conv.transposed or is_channels_last(node):
        return conv
    strides, dilations = (tuple(node.attrs.get(name) or (1, 1)) for name in ("strides", "dilations"))
    space, outputs = image[2:], result[2:]
    kernel = conv.kernel if conv.output == outputs else conv.kernel[::-1]
    whole_rows = (image[2] - kernel[0] + 1, image[3]) == (result[2], kernel[1])
    if whole_rows and strides == dilations == (1, 1) and (Trait.NCHWC in work.traits or image[1] == 1):
        space, outputs, kernel, strides = (1, prod(space)), (1, result[2]), (1, prod(kernel)), (1, image[3])
    return conv._replace(input=space, output=outputs, kernel=kernel, strides=strides, dilations=dilations)


def _convolution_traits(work: Work, conv: Conv, node: Node, provider: Provider) -> Iterator[Trait]:
    blocked = Trait.NCHWC in work.traits
    one_tap = prod(conv.kernel) == 1 and not any(node.attrs.get("pads", ()))
    if blocked and conv.groups == 1 and conv.in_channels < (provider.block or _SMALLEST_BLOCK):
        yield Trait.NCHW_INPUT
    elif conv.groups == conv.in_channels == conv.out_channels and (
        blocked or Trait.CHANNELS_LAST in work.traits
    ):
        yield Trait.DEPTHWISE
    elif blocked and one_tap:
        yield Trait.POINTWISE
    elif not (blocked or conv.transposed or (one_tap and prod(conv.strides) == 1)):
        yield Trait.IM2COL


def _has_packed_weights(node: Node) -> bool:
    """Only a constant matrix is packed, or the stack of them that a recurrence or 4-bit product has."""
    if node.op in ("Einsum", "GroupQueryAttention", "MultiHeadAttention") or node.qualified_op == "Attention":
        return False
    weights = next((operand for operand in node.inputs[1:] if operand and len(operand.shape) > 1), None)
    stacked = node.op in ("LSTM", "GRU", "DynamicQuantizeLSTM", "MatMulNBits")
    return weights is not None and weights.constant and (stacked or len(weights.shape) == 2)
