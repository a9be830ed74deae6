"""Gradients of norms, softmaxes, reductions, pools and losses."""

from collections.abc import Mapping, Sequence
from math import prod

from costmodel.ir.node import Node
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import Tensor, tensor
from costmodel.ir.work import Kind, Trait, Work
from costmodel.ops.counting import Ops, contrib, traits_where, work
from costmodel.ops.elementwise import mapping
from costmodel.ops.gradients.movement import scattered
from costmodel.ops.gradients.pointwise import number_like
from costmodel.ops.rules import Emit, gradient, joint_gradient, rule

#: The mean and variance of each channel over the batch: the first of a training batch norm's two passes.
BATCH_STATISTICS = "costmodel.BatchStatistics"
_ROW_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_OTHER_NORMS = ("GroupNormalization", "InstanceNormalization", "LpNormalization", "MeanVarianceNormalization")
#: For an element: normalise it again, scale its gradient, two sums, and take both from it.
_NORM_BACKWARD = Ops(10)


def _in_type_of(result: Tensor, value: Value) -> Tensor:
    return tensor(value.tensor.dtype, result.shape)


@rule(BATCH_STATISTICS, "costmodel.ScaleAndShiftBackward")
def column_sums(node: Node) -> Work:
    """Two sums for each result, over all of the first operand's elements that share it."""
    size, results = node.input(0).size, max(node.outputs[0].size, 1)
    of_planes = node.attrs.get("of_channels") and len(node.input(0).shape) > 2
    traits = traits_where(
        {Trait.STRIDED: True, Trait.CHANNEL_SUMS: of_planes, Trait.COLUMN_SUMS: node.attrs.get("of_rows")}
    )
    return work(node, Kind.REDUCE, Ops(3 * size), elements=size, row=size // results, traits=traits)


@gradient(BATCH_STATISTICS)
def within_the_norm(emit: Emit, step: Step, slot: int, of_result: Value) -> None:
    return None


@rule("costmodel.BatchNormalizationBackward")
def batch_norm_backward(node: Node) -> Work:
    forward: Work = node.attrs["forward"]
    ops = Ops(5 * forward.elements)
    return work(node, Kind.ELEMENTWISE, ops, row=forward.row, in_place=True, traits=forward.traits)


@joint_gradient("BatchNormalization")
def batch_norm(
    emit: Emit, step: Step, slots: Sequence[int], of_results: Sequence[Value | None]
) -> Mapping[int, Value]:
    """The sums that the operand's gradient needs are the gradients of the scale and the shift."""
    source, scale, of_result = step.input(0), step.input(1), of_results[0]
    sums = emit.several(
        "costmodel.ScaleAndShiftBackward", [source, of_result], [scale, scale], of_channels=True
    )
    found = {1: sums[0], 2: sums[1]}
    if 0 in slots:
        operands = (source, of_result, *step.inputs[3:5], *sums)
        found[0] = emit(
            "costmodel.BatchNormalizationBackward", *operands, like=source, forward=emit.forward_work
        )
    return found


@rule(*(f"costmodel.{op}Backward" for op in (*_ROW_NORMS, *_OTHER_NORMS, "GroupNorm", "LRN")))
def norm_backward(node: Node) -> Work:
    forward: Work = node.attrs["forward"]
    ops = _NORM_BACKWARD.times(forward.elements)
    return work(node, Kind.NORM, ops, row=forward.row, traits=forward.traits - {Trait.BIAS})


@joint_gradient(*_ROW_NORMS, *_OTHER_NORMS, *contrib("GroupNorm"), "LRN")
def norm(
    emit: Emit, step: Step, slots: Sequence[int], of_results: Sequence[Value | None]
) -> Mapping[int, Value]:
    """One kernel runs along the rows for the operand, and one across them for the scale and the shift."""
    source, forward, found = step.input(0), emit.forward_work, {}
    rows = forward.elements // max(forward.row, 1)
    moments = emit.saved("moments", tensor("float32", (1 if Trait.RMS in forward.traits else 2, rows)))
    operands = [of_results[0], source, moments]
    if 0 in slots:
        op = f"costmodel.{step.op_name}Backward"
        found[0] = emit(op, *operands, step.optional(1), like=source, forward=forward)
    if learnt := [slot for slot in slots if slot]:
        likes, of_rows = [step.input(slot) for slot in learnt], step.op in _ROW_NORMS
        sums = emit.several("costmodel.ScaleAndShiftBackward", operands, likes, of_rows=of_rows)
        found.update(zip(learnt, sums, strict=True))
    return found


@joint_gradient(*contrib("SkipLayerNormalization SkipSimplifiedLayerNormalization"))
def norm_of_a_sum(
    emit: Emit, step: Step, slots: Sequence[int], of_results: Sequence[Value | None]
) -> Mapping[int, Value | None]:
    """The sum is kept, and all its terms get its gradient. It may also be handed on, as the last result."""
    result, of_sum = step.output.tensor, of_results[3] if len(of_results) > 3 else None
    found: dict[int, Value | None] = {}
    bias = 3 if "Simplified" in step.op else 4
    if of_results[0]:
        operands = [of_results[0], emit.saved("sum", result)]
        forward = emit.forward_work._replace(traits=emit.forward_work.traits - {Trait.RESIDUAL})
        through = emit("costmodel.LayerNormalizationBackward", *operands, like=result, forward=forward)
        of_sum = emit("Add", through, of_sum, like=result) if of_sum else through
        if learnt := [slot for slot in slots if 1 < slot < bias]:
            sums = emit.several("costmodel.ScaleAndShiftBackward", operands, [step.input(i) for i in learnt])
            found.update(zip(learnt, sums, strict=True))
    return dict.fromkeys((0, 1, bias), of_sum) | found


@rule("costmodel.SoftmaxBackward", "costmodel.LogSoftmaxBackward")
def softmax_backward(node: Node) -> Work:
    """One sum a row, and no exponential unless the result was a logarithm."""
    size = node.outputs[0].size
    ops = Ops(3, node.op == "LogSoftmaxBackward").times(size)
    traits = traits_where({Trait.STRIDED: node.attrs.get("strided")})
    return work(node, Kind.SOFTMAX, ops, row=node.attrs["row"], in_place=True, traits=traits)


@gradient("Softmax", "LogSoftmax")
def softmax(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    """On CUDA the product of the gradient and the result is a kernel of its own."""
    if step.op == "Softmax" and not emit.on_cpu:
        of_result = emit("Mul", of_result, step.output, like=of_result)
    forward = emit.forward_work
    sizes = {"row": forward.row, "strided": Trait.STRIDED in forward.traits}
    return emit(f"costmodel.{step.op}Backward", of_result, step.output, like=step.input(0), **sizes)


@gradient("NegativeLogLikelihoodLoss")
def likelihood(emit: Emit, step: Step, slot: int, of_result: Value) -> Value | None:
    if slot:
        return None
    labels = step.input(1)
    each = emit("Expand", of_result, like=_in_type_of(labels.tensor, of_result))
    return scattered(emit, step.input(0), each, labels)


@gradient("SoftmaxCrossEntropyLoss")
def cross_entropy(emit: Emit, step: Step, slot: int, of_result: Value) -> Value | None:
    scores = step.input(0)
    if (spread := likelihood(emit, step, slot, of_result)) is None:
        return None
    saved = emit.saved("log probabilities", scores.tensor)
    return emit("costmodel.LogSoftmaxBackward", spread, saved, like=scores, row=emit.forward_work.row)


def _with_reduced_axes(emit: Emit, step: Step, of_result: Value) -> Value:
    shape = step.input(0).tensor.shape
    if len(of_result.tensor.shape) == len(shape):
        return of_result
    reduced = {axis % len(shape) for axis in step.ints(1, "axes") or range(len(shape))}
    kept = tuple(1 if axis in reduced else size for axis, size in enumerate(shape))
    if prod(kept) != of_result.tensor.size:  # the axes are data
        kept = (1,) * (len(shape) - len(of_result.tensor.shape)) + of_result.tensor.shape
    return emit("Reshape", of_result, like=tensor(of_result.tensor.dtype, kept))


@gradient("ReduceSum")
def total(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    whole = _in_type_of(step.input(0).tensor, of_result)
    return emit("Expand", _with_reduced_axes(emit, step, of_result), like=whole)


@rule("costmodel.MeanBackward")
def mean_backward(node: Node) -> Work:
    return mapping(node, Ops(1))


@gradient("ReduceMean", "GlobalAveragePool")
def mean(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    whole = _in_type_of(step.input(0).tensor, of_result)
    return emit("costmodel.MeanBackward", _with_reduced_axes(emit, step, of_result), like=whole)


@gradient("ReduceMax", "ReduceMin", "GlobalMaxPool")
def extreme(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    """As `amax`, which shares the gradient among the elements that equal the result."""
    source = step.input(0)
    result, of_result = (_with_reduced_axes(emit, step, value) for value in (step.output, of_result))
    chosen = emit("Equal", source, result, like=tensor("bool", source.tensor.shape))
    shares = emit("Div", of_result, emit("ReduceSum", chosen, like=of_result), like=of_result)
    return emit("Mul", chosen, shares, like=source)


@gradient("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceProd", "ReduceLogSum", "ReduceLogSumExp")
@gradient("GlobalLpPool")
def other_reduction(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    """Each is the gradient times a function of the element and the result."""
    source = step.input(0)
    result, of_result = (_with_reduced_axes(emit, step, value) for value in (step.output, of_result))
    other = result if step.op not in ("ReduceL1", "ReduceSumSquare") else number_like(source)
    return emit("Mul", emit("Div", source, other, like=source), of_result, like=source)


@gradient("CumSum")
def running_total(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    return emit("CumSum", of_result, step.input(1), like=of_result)


@rule("costmodel.MaxPoolBackward", "costmodel.AveragePoolBackward", "costmodel.LpPoolBackward")
def pool_backward(node: Node) -> Work:
    """Each element looks at the windows that cover it. The first operand only gives its layout."""
    forward: Work = node.attrs["forward"]
    ops = Ops(max(forward.elements * forward.row, node.outputs[0].size))
    traits = forward.traits - {Trait.WHOLE_IMAGE}
    return work(node, Kind.POOL, ops, partial={0: 0}, conv=forward.conv, row=forward.row, traits=traits)


@gradient("MaxPool", "AveragePool", "LpPool")
def pool(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    """PyTorch keeps the operand although it reads none of it, and where each maximum was, in 64 bits."""
    places = emit.saved("indices", tensor("int64", of_result.tensor.shape)) if step.op == "MaxPool" else None
    source = step.input(0)
    return emit(
        f"costmodel.{step.op}Backward", source, of_result, places, like=source, forward=emit.forward_work
    )
