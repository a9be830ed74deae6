"""The loss over a model's outputs, where the model does not compute one itself."""

from collections.abc import Collection
from math import prod
from typing import Any

import numpy as np

from costmodel.common.errors import GraphError
from costmodel.ir.node import Node
from costmodel.ir.program import Program
from costmodel.ir.step import Role, Step, Value
from costmodel.ir.stored_tensors import known_tensor
from costmodel.ir.tensor import CODES, Shape, tensor
from costmodel.ir.work import Kind, Work
from costmodel.ops.counting import SOFTMAX, Ops, work
from costmodel.ops.elementwise import mapping
from costmodel.ops.rules import Emit, gradient, rule

_FUSED_LOSS, _IN_PLACE_LOSS = "costmodel.FusedCrossEntropy", "costmodel.InPlaceCrossEntropy"
#: The maximum and the sum read it. Subtracting, exponentials, dividing and the gradient's scale write it too.
_IN_PLACE_PASSES = 2 + 4 * 2
_TWO = Value("two", known_tensor("float32", np.array(2.0)), (), Role.CONSTANT)


@rule(_FUSED_LOSS)
def fused_cross_entropy(node: Node) -> Work:
    """One float32 copy of the logits is gone over in place, a kernel at a time."""
    logits = node.input(0)
    sizes: dict[str, Any] = {"elements": logits.size, "row": logits.shape[-1]}
    moved = {0: logits.bytes + _IN_PLACE_PASSES * 4 * logits.size}
    return work(node, Kind.ELEMENTWISE, SOFTMAX.times(logits.size), partial=moved, **sizes)


@rule(f"{_FUSED_LOSS}Backward")
def fused_cross_entropy_backward(node: Node) -> Work:
    return mapping(node, Ops(3))


@gradient(_FUSED_LOSS)
def fused_cross_entropy_gradient(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    logits = step.input(0)
    softmax = emit.saved("softmax", tensor("float32", logits.tensor.shape))
    return emit(f"{_FUSED_LOSS}Backward", softmax, of_result, like=logits)


@rule(_IN_PLACE_LOSS)
def in_place_cross_entropy(node: Node) -> Work:
    """As flash-attn's and Liger's: one pass over the logits, which later become their own gradient."""
    logits = node.input(0)
    return work(node, Kind.ELEMENTWISE, SOFTMAX.times(logits.size), elements=logits.size)


@gradient(_IN_PLACE_LOSS)
def in_place_cross_entropy_gradient(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    found = emit(f"{_FUSED_LOSS}Backward", step.input(0), of_result, like=step.input(0))
    found.alias = step.input(0)
    return found


def add_losses(program: Program, reached: Collection[Value], kind: str | None, fused: bool) -> list[Value]:
    """A scalar output is the model's own loss. Otherwise each output that nothing else reads gets one."""
    outputs = [value for value in dict.fromkeys(program.outputs) if value in reached]
    if own := [value for value in outputs if not value.tensor.shape]:
        return own
    ends = [value for value in outputs if not program.readers(value)] or outputs
    if not ends:
        raise GraphError(f"No float output of {program.name} depends on a parameter that is trained.")
    losses = [_Loss(program, output).add(kind, fused) for output in ends]
    program.outputs, program.kept = losses.copy(), set(losses)
    return losses


class _Loss:
    def __init__(self, program: Program, output: Value) -> None:
        self._program, self._output = program, output
        self._last = program.steps[-1]

    def add(self, kind: str | None, fused: bool) -> Value:
        output, shape = self._output, self._output.tensor.shape
        kind = kind or ("cross-entropy" if len(shape) in (2, 3) and shape[-1] > 1 else "mean-square")
        if kind == "sum":
            return self._run("ReduceSum", [output], output.tensor.dtype, ())
        if kind == "mean-square":
            square = self._run("Pow", [wide := self._widened(output), _TWO], wide.tensor.dtype, shape)
            return self._run("ReduceMean", [square], wide.tensor.dtype, ())
        # An image's classes are its channels.
        axis = 1 if len(shape) > 3 else len(shape) - 1
        labels = Value(f"{output.name}:labels", tensor("int64", (prod(shape) // max(shape[axis], 1),)))
        self._program.inputs.append(labels)
        if kind == "fused-cross-entropy":
            return self._run(_IN_PLACE_LOSS, [output, labels], "float32", ())
        if fused and axis == len(shape) - 1:
            return self._run(_FUSED_LOSS, [output, labels], "float32", ())
        wide = self._widened(output)
        logarithms = self._run("LogSoftmax", [wide], wide.tensor.dtype, shape, axis=axis, opset=13)
        return self._run("NegativeLogLikelihoodLoss", [logarithms, labels], wide.tensor.dtype, ())

    def _widened(self, value: Value) -> Value:
        """Autocast and Hugging Face's models both take the loss in float32."""
        if value.tensor.dtype in ("float32", "float64"):
            return value
        return self._run("Cast", [value], "float32", value.tensor.shape, to=CODES["float32"])

    def _run(self, op: str, operands: list[Value], dtype: str, shape: Shape, **attrs: int) -> Value:
        name = f"{self._output.name}:loss:{op.rpartition('.')[2]}"
        result = Value(name, tensor(dtype, shape), self._output.guesses)
        step = self._program.add(self._last, op, name, operands, [result], attrs, inserted=False)
        step.module, step.position, step.repeats, step.after = "loss", self._last.position + 1, 1, ()
        return result
