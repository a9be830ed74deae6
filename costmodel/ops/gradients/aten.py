"""Gradients of the operators of PyTorch that ONNX has no form of."""

from collections.abc import Mapping, Sequence

from costmodel.ir.step import Step, Value
from costmodel.ops.gradients.movement import scattered
from costmodel.ops.gradients.products import PRODUCT_BACKWARD, layer
from costmodel.ops.rules import Emit, gradient, joint_gradient

joint_gradient("aten.recurrence")(layer)


@gradient("aten.index", "aten.embedding_bag")
def unindexed(emit: Emit, step: Step, slot: int, of_result: Value) -> Value | None:
    if slot:  # a bag's weights
        return emit.guessed(slot, of_result)
    return scattered(emit, step.input(0), of_result, step.optional(1) or of_result, emit.forward_work.row)


@gradient("aten.scatter")
def unscattered(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    if slot:
        return emit("GatherElements", of_result, step.input(2), like=step.input(slot))
    return of_result if step.attrs["adds"] else emit("Tile", of_result, like=of_result)


@joint_gradient("aten.written")
def unwritten(
    emit: Emit, step: Step, slots: Sequence[int], of_results: Sequence[Value | None]
) -> Mapping[int, Value | None]:
    """Each view that was written gets a copy of its part."""
    (whole,) = of_results
    return {slot: emit("Slice", whole, like=step.input(slot)) if slot else whole for slot in slots}


@gradient("aten.as_strided")
def unviewed(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    source = step.input(0)
    if source.tensor.bytes == of_result.tensor.bytes:
        return emit("Identity", of_result, like=source)
    return scattered(emit, source, of_result, of_result)


@gradient("aten.pointwise")
def chained(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    """One kernel reads the gradient and the operand."""
    return emit("Mul", of_result, step.input(slot), like=of_result)


@gradient("aten.adaptive_pool")
def unpooled(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    return scattered(emit, step.input(0), of_result, step.outputs[-1])


@gradient("aten.grouped_mm", "aten.scaled_mm")
def product(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    operands = (step.input(0), of_result) if slot else (of_result, step.input(1))
    forward = emit.forward_work
    return emit(PRODUCT_BACKWARD, *operands, like=step.input(slot), forward=forward, of_right=bool(slot))
