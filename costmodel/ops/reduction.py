"""Reductions, running sums, sorting and selection."""

from collections.abc import Sequence
from math import prod

from costmodel.ir.node import Node
from costmodel.ir.stored_tensors import known_tensor
from costmodel.ir.tensor import Shape, Tensor, tensor
from costmodel.ir.work import Kind, Trait, Work
from costmodel.ops.counting import (
    QUANTIZE,
    SOFTMAX,
    Ops,
    axis_of,
    checked_axis,
    extent,
    first_only,
    log2_ceil,
    most_kept,
    rough,
    traits_where,
    unless_known,
    work,
)
from costmodel.ops.onnx_reference import evaluate, is_computable
from costmodel.ops.rules import NeedsValue, rule, shape_rule

#: The cost for each element read, and for each result.
_REDUCTIONS = {
    "ArgMax": (Ops(1), Ops()),
    "ArgMin": (Ops(1), Ops()),
    "ReduceMax": (Ops(1), Ops()),
    "ReduceMin": (Ops(1), Ops()),
    "ReduceSum": (Ops(1), Ops()),
    "ReduceProd": (Ops(1), Ops()),
    "ReduceMean": (Ops(1), Ops()),
    "QLinearReduceMean": (Ops(1), QUANTIZE),
    "ReduceL1": (Ops(2), Ops()),
    "ReduceSumSquare": (Ops(2), Ops()),
    "ReduceL2": (Ops(2), Ops(0, 1)),
    "ReduceLogSum": (Ops(1), Ops(0, 1)),
    "ReduceLogSumExp": (Ops(3, 1), Ops(1, 1)),
}


def _lie_apart(shape: Shape, axes: tuple[int, ...]) -> bool:
    """Whether an axis that is kept lies inside one that is reduced."""
    reduced = {checked_axis(axis, shape) for axis in axes}
    return any(size > 1 and axis not in reduced for axis, size in enumerate(shape) if axis > min(reduced))


@shape_rule("com.microsoft.QLinearReduceMean")
def quantized_mean_shapes(node: Node) -> Sequence[Tensor]:
    source = node.input(0)
    axes = range(len(source.shape))
    reduced = {axes[axis] for axis in node.attrs.get("axes") or axes}
    kept = axes if node.attrs.get("keepdims", 1) else [axis for axis in axes if axis not in reduced]
    return [tensor(source.dtype, tuple(1 if axis in reduced else source.shape[axis] for axis in kept))]


@rule(*(f"com.microsoft.{op}" if op.startswith("QLinear") else op for op in _REDUCTIONS))
def reduce(node: Node) -> Work:
    source, results = node.input(0), node.outputs[0].size
    each_read, each_result = _REDUCTIONS[node.op]
    axes = node.attrs.get("axes") if node.domain else node.ints(1, "axes")
    if not axes and node.attrs.get("noop_with_empty_axes") and (each_read, each_result) == (Ops(1), Ops()):
        return work(node, Kind.COPY, partial=first_only(node, source.bytes))
    if node.op.startswith("Arg"):
        axes = (node.attrs.get("axis", 0),)
    return work(
        node,
        Kind.REDUCE,
        each_read.times(source.size).plus(each_result.times(results)),
        partial=first_only(node, source.bytes),
        elements=source.size,
        row=source.size // results if results else 0,
        traits=traits_where(
            {
                Trait.MAX: node.op.endswith(("Max", "Min")),
                Trait.STRIDED: axes and _lie_apart(source.shape, axes),
            }
        ),
    )


@rule("CumSum", "CumProd", "LogCumSumExp")
def running_total(node: Node) -> Work:
    source = node.input(0)
    axes = node.ints(1, "axis") or (-1,)
    return work(
        node,
        Kind.REDUCE,
        (Ops(3, 2) if node.op == "LogCumSumExp" else Ops(1)).times(source.size),
        partial=first_only(node, source.bytes),
        row=extent(source.shape, checked_axis(axes[0], source.shape)),
        traits=traits_where({Trait.STRIDED: _lie_apart(source.shape, axes)}),
        caveats=unless_known(node, 1, "axis", "is counted along its last axis"),
    )


@rule("TopK")
def top_k(node: Node) -> Work:
    """A heap of k: every element is compared, at a depth of log2(k) at worst."""
    source, axis = node.input(0), axis_of(node, -1)
    compares = source.size * max(log2_ceil(extent(node.outputs[0].shape, axis)), 1)
    row = extent(source.shape, axis)
    return work(
        node,
        Kind.REDUCE,
        Ops(compares),
        partial=first_only(node, source.bytes),
        elements=source.size,
        row=row,
        traits=[Trait.MAX, Trait.SORT],
    )


def _computed_or_bounded(node: Node, bounds: list[Tensor]) -> list[Tensor]:
    values = evaluate(node, len(bounds)) if is_computable(node) else None
    if values is None:
        raise NeedsValue(bounds)
    return [known_tensor(bound.dtype, value, False) for bound, value in zip(bounds, values, strict=True)]


@shape_rule("Unique")
def unique_shapes(node: Node) -> list[Tensor]:
    shape, length = most_kept(node)
    return _computed_or_bounded(node, [tensor(node.input(0).dtype, shape), *[tensor("int64", (length,))] * 3])


@rule("Unique")
def unique(node: Node) -> Work:
    size = node.input(0).size
    return work(node, Kind.OTHER, Ops(size * log2_ceil(size)), elements=size, traits=[Trait.SORT])


@shape_rule("NonZero")
def non_zero_shapes(node: Node) -> list[Tensor]:
    x = node.input(0)
    return _computed_or_bounded(node, [tensor("int64", (max(len(x.shape), 1), x.size))])


@rule("NonZero")
def non_zero(node: Node) -> Work:
    size = node.input(0).size
    return work(node, Kind.REDUCE, Ops(size), elements=size)


@shape_rule("NonMaxSuppression")
def non_max_suppression_shapes(node: Node) -> list[Tensor]:
    batch, classes, boxes = node.input(1).shape
    (most,) = node.ints(2) or (boxes if node.optional(2) else 0,)
    raise NeedsValue([tensor("int64", (batch * classes * max(min(most, boxes), 0), 3))])


@rule("NonMaxSuppression")
def non_max_suppression(node: Node) -> Work:
    """Sorts each class's boxes, then tests each against the kept ones, at about 12 operations an overlap."""
    scores = node.input(1)
    boxes = scores.shape[-1]
    kept = node.outputs[0].shape[0] // max(prod(scores.shape[:-1]), 1)
    return work(
        node,
        Kind.OTHER,
        Ops(scores.size * (log2_ceil(boxes) + 12 * kept // 2)),
        elements=scores.size,
        traits=[Trait.SORT],
        caveats=rough(node, "is counted as if every box passed the score threshold"),
    )


@rule("Multinomial")
def multinomial(node: Node) -> Work:
    logits = node.input(0)
    draws = Ops(log2_ceil(logits.shape[-1]), 1).times(node.outputs[0].size)
    ops = SOFTMAX.times(logits.size).plus(draws)
    return work(node, Kind.SOFTMAX, ops, elements=logits.size, row=logits.shape[-1])


@shape_rule("com.microsoft.DynamicTimeWarping")
def time_warping_shapes(node: Node) -> list[Tensor]:
    """The path is no longer than one that never goes diagonally."""
    rows, columns = node.input(0).shape[-2:]
    raise NeedsValue([tensor("int32", (2, max(rows + columns - 1, 0)))])


@rule("com.microsoft.DynamicTimeWarping")
def time_warping(node: Node) -> Work:
    """Each cell adds its cost to the least of three neighbours, and keeps that sum and its choice."""
    cells = node.input(0).size
    return work(
        node, Kind.OTHER, Ops(3 * cells), elements=cells, workspace_bytes=5 * cells, traits=[Trait.SERIAL]
    )
