"""The fused kernels of Megatron and Transformer Engine. Each has one kernel for its gradient too."""

from collections.abc import Mapping, Sequence

from costmodel.ir.node import Node
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import tensor
from costmodel.ir.work import Kind, Work
from costmodel.ops.counting import ACTIVATIONS, SOFTMAX, Ops, work
from costmodel.ops.elementwise import mapping
from costmodel.ops.rules import Emit, gradient, joint_gradient, rule

#: Scales, masks and normalises attention's scores.
MASKED_SOFTMAX = "costmodel.ScaledMaskedSoftmax"
#: (branch, stream): the stream, plus the branch after dropout.
DROPOUT_ADD = "costmodel.DropoutAdd"
#: An activation of one operand times another, or of one half of its operand times the other half.
GATED = "costmodel.GatedActivation"
SQUARED_RELU = "costmodel.SquaredRelu"

_GATING = ACTIVATIONS["Swish"].plus(Ops(1))
_PER_ELEMENT = {
    DROPOUT_ADD: Ops(3, 1),
    GATED: _GATING,
    f"{GATED}Backward": _GATING.plus(Ops(5)),
    SQUARED_RELU: Ops(2),
    f"{SQUARED_RELU}Backward": Ops(3),
}


@rule(*_PER_ELEMENT)
def fused_mapping(node: Node) -> Work:
    """The first operand, or the result where that is smaller, has an element for each thread."""
    counted = mapping(node, _PER_ELEMENT[node.qualified_op], [])
    return counted._replace(elements=min(counted.elements, node.input(0).size))


@rule(MASKED_SOFTMAX)
def masked_softmax(node: Node) -> Work:
    scores = node.input(0)
    return work(node, Kind.SOFTMAX, SOFTMAX.plus(Ops(2)).times(scores.size), row=scores.shape[-1])


@gradient(MASKED_SOFTMAX)
def masked_softmax_gradient(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    row = of_result.tensor.shape[-1]
    found = emit("costmodel.SoftmaxBackward", of_result, step.output, like=step.input(0), row=row)
    found.alias = of_result
    return found


@gradient(DROPOUT_ADD)
def dropout_add_gradient(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    if slot:
        return of_result
    mask = emit.saved("mask", tensor("bool", of_result.tensor.shape))
    return emit("costmodel.DropoutBackward", of_result, mask, like=of_result)


@joint_gradient(GATED, SQUARED_RELU)
def activation_gradient(
    emit: Emit, step: Step, slots: Sequence[int], of_results: Sequence[Value | None]
) -> Mapping[int, Value]:
    operands = list(filter(None, step.inputs))
    return dict(enumerate(emit.several(f"{step.op}Backward", [of_results[0], *operands], operands)))
