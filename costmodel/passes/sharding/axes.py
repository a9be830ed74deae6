"""How one axis runs through each operator: which operands and results are split along with it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

from costmodel.ir.node import Node
from costmodel.ir.tensor import Shape
from costmodel.ir.work import Kind
from costmodel.ops.collectives import ALL_TO_ALL
from costmodel.ops.registry import work_of


@dataclass(frozen=True, slots=True)
class Axis:
    """From the front. Where a reshape merged several axes, `outer` is the size of those before ours."""

    index: int
    outer: int = 1


class Passage(NamedTuple):
    """One axis, wherever it stands among a node's operands and results."""

    operands: Mapping[int, int]
    results: Mapping[int, int]
    #: By operand: into how many pieces it can be cut at most, such as its heads. Otherwise its size.
    pieces: Mapping[int, int] = {}
    #: The node sums over the axis, so each rank's result is a partial sum.
    sums: bool = False
    #: The results' `Axis.outer`, where a reshape changes it.
    outer: int | None = None
    #: The attributes that count along the axis, each with the operand that it describes.
    counts: Mapping[str, int] = {}


#: From a node, and the slot and the axis of an operand that is split. None: the node needs that axis whole.
AxisRule = Callable[[Node, int, Axis], Passage | None]
_RULES: dict[str, AxisRule] = {}


def axis_rule(*qualified_ops: str) -> Callable[[AxisRule], AxisRule]:
    def register(function: AxisRule) -> AxisRule:
        _RULES.update(dict.fromkeys(qualified_ops, function))
        return function

    return register


@lru_cache(maxsize=1 << 12)
def passage(node: Node, slot: int, axis: Axis) -> Passage | None:
    if node.name:  # the user's rule would not know of the split
        return None
    if rule := _RULES.get(node.qualified_op):
        return rule(node, slot, axis)
    return _broadcasting(node, slot, axis) if work_of(node).kind is Kind.ELEMENTWISE else None


def _rank(node: Node, slot: int) -> int:
    return len(node.input(slot).shape)


def _present(node: Node, axes: Mapping[int, int]) -> dict[int, int]:
    """Those of the operands that are there and are not stretched along their axis, which may be negative."""
    shapes = {slot: operand.shape for slot in axes if (operand := node.optional(slot))}
    return {
        slot: axes[slot] % len(shape)
        for slot, shape in shapes.items()
        if -len(shape) <= axes[slot] < len(shape) and shape[axes[slot]] > 1
    }


def _in_every_result(node: Node, index: int) -> dict[int, int]:
    return {place: index % len(result.shape) for place, result in enumerate(node.outputs) if result.shape}


@axis_rule("Dropout", "Identity", "Cast", "CastLike", "Where", "Trilu", ALL_TO_ALL)
def _broadcasting(node: Node, slot: int, axis: Axis) -> Passage | None:
    from_end = axis.index - _rank(node, slot)
    if len(node.outputs[0].shape) < -from_end:
        return None
    operands = _present(node, dict.fromkeys(range(len(node.inputs)), from_end))
    return Passage(operands, _in_every_result(node, from_end))


@axis_rule("QuantizeLinear", "DequantizeLinear")
def _scaling(node: Node, slot: int, axis: Axis) -> Passage | None:
    """Scales are one number, a vector along `axis`, or blocks of the operand's rank."""
    rank, operands = _rank(node, 0), {0: axis.index}
    if _rank(node, 1) == rank:
        operands |= {1: axis.index, 2: axis.index}
    elif node.attrs.get("axis", 1) % rank == axis.index:
        operands |= {1: 0, 2: 0}
    return None if slot else Passage(_present(node, operands), {0: axis.index})


@axis_rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshaping(node: Node, slot: int, axis: Axis) -> Passage | None:
    """An axis that is cut up, as features are into heads, is split along its first piece.

    Queries, keys and values that are cut up together, as [3, heads, size], are split along the heads.
    """
    source, shape = node.input(0).shape, node.outputs[0].shape
    before, reached = prod(source[: axis.index]) * axis.outer, 1
    if axis.index == len(source) - 1 and shape[-3:-2] == (3,) and prod(shape[-3:]) == source[-1]:
        before *= 3
    for index, size in enumerate(shape):
        if reached * size > before:
            if slot or before % reached or size % (before // reached):
                return None
            outer = before // reached
            return Passage({0: axis.index}, {0: index}, {0: size // outer}, outer=outer)
        reached *= size
    return None


@axis_rule("Transpose")
def _transposing(node: Node, slot: int, axis: Axis) -> Passage:
    order = node.attrs.get("perm") or tuple(reversed(range(_rank(node, 0))))
    return Passage({0: axis.index}, {0: order.index(axis.index)})


@axis_rule("Expand", "Tile", "Slice", "Split", "Pad")
def _resizing(node: Node, slot: int, axis: Axis) -> Passage | None:
    """Fused queries, keys and values are stored rank by rank, so each rank cuts its own part of them."""
    return None if slot else Passage({0: axis.index}, _in_every_result(node, axis.index - _rank(node, 0)))


@axis_rule("Concat")
def _joining(node: Node, slot: int, axis: Axis) -> Passage:
    return Passage(_present(node, dict.fromkeys(range(len(node.inputs)), axis.index)), {0: axis.index})


@axis_rule("Softmax", "LogSoftmax", "TopK")
def _along_one_axis(node: Node, slot: int, axis: Axis) -> Passage | None:
    if slot or node.attrs.get("axis", -1) % _rank(node, 0) == axis.index:
        return None
    return Passage({0: axis.index}, _in_every_result(node, axis.index))


@axis_rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _normalising(node: Node, slot: int, axis: Axis) -> Passage | None:
    if slot or axis.index >= node.attrs.get("axis", -1) % _rank(node, 0):
        return None
    return Passage({0: axis.index}, _in_every_result(node, axis.index))


@axis_rule("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2")
def _reducing(node: Node, slot: int, axis: Axis) -> Passage | None:
    reduced = {index % _rank(node, 0) for index in node.ints(1, "axes") or range(_rank(node, 0))}
    if slot or axis.index in reduced:
        return None
    dropped = 0 if node.attrs.get("keepdims", 1) else sum(index < axis.index for index in reduced)
    return Passage({0: axis.index}, {0: axis.index - dropped})


@axis_rule("Gather", "com.microsoft.GatherBlockQuantized")
def _gathering(node: Node, slot: int, axis: Axis) -> Passage | None:
    """Each rank looks up the rows that it holds of a table, and gives zeros for the others."""
    along = node.attrs.get("axis", 0) % _rank(node, 0)
    if slot:
        return Passage({1: axis.index}, {0: along + axis.index}) if slot == 1 else None
    if axis.index == along:
        return (
            Passage(_present(node, {0: along, 2: along}), {}, sums=True) if node.input(0).constant else None
        )
    return Passage({0: axis.index}, {0: axis.index + (_rank(node, 1) - 1) * (axis.index > along)})


def _product(
    node: Node, slot: int, axis: Axis, inner: Mapping[int, int], columns: Mapping[int, int]
) -> Passage | None:
    """`inner` and `columns` say where those two axes are among the operands, counted from the end."""
    from_end = axis.index - _rank(node, slot)
    if inner.get(slot) == from_end:
        operands = _present(node, inner)
        return Passage(operands, {}, sums=True, counts={"K": 0}) if node.input(1).constant else None
    if columns.get(slot) == from_end:
        return Passage(_present(node, columns), _in_every_result(node, -1), counts={"N": 1})
    if from_end < -2 and node.op == "MatMul":
        return Passage(_present(node, {0: from_end, 1: from_end}), _in_every_result(node, from_end))
    return None if slot else Passage({0: axis.index}, _in_every_result(node, min(from_end, -2)))


@axis_rule("MatMul")
def _matmul(node: Node, slot: int, axis: Axis) -> Passage | None:
    return _product(node, slot, axis, {0: -1, 1: -2}, {1: -1}) if _rank(node, 1) > 1 else None


@axis_rule("Gemm")
def _gemm(node: Node, slot: int, axis: Axis) -> Passage | None:
    left, right = (bool(node.attrs.get(name)) for name in ("transA", "transB"))
    return _product(node, slot, axis, {0: -1 - left, 1: -2 + right}, {1: -1 - right, 2: -1})


@axis_rule("costmodel.ScaledMatMul")
def _scaled_matmul(node: Node, slot: int, axis: Axis) -> Passage | None:
    return _product(node, slot, axis, {0: -1, 1: -2, 2: -2}, {1: -1, 2: -1})


@axis_rule("com.microsoft.MatMulNBits")
def _packed_matmul(node: Node, slot: int, axis: Axis) -> Passage | None:
    """The weights are [N, blocks, bytes]. Their scales and zero points are [N, blocks], or that flattened."""
    tables = {index: len(table.shape) for index in (2, 3) if (table := node.optional(index))}
    inner = {0: -1, 1: -2} | dict.fromkeys(tables, -1)
    return _product(
        node, slot, axis, inner, {1: -3, 5: -1} | {index: -rank for index, rank in tables.items()}
    )


def column_axis(node: Node) -> Axis | None:
    """Where the columns are in the second operand of a product with a weight matrix."""
    weight = node.optional(1)
    if not weight or not weight.constant or node.input(0).constant:
        return None
    if node.qualified_op == "com.microsoft.MatMulNBits" or (node.op == "Gemm" and node.attrs.get("transB")):
        return Axis(0)
    return Axis(1) if node.op in ("MatMul", "Gemm", "ScaledMatMul") and len(weight.shape) == 2 else None


def _heads_axis(shape: Shape) -> int:
    """Of [batch, heads, length, size], or of [batch, length, heads x size]."""
    return 1 if len(shape) == 4 else 2


@axis_rule("RotaryEmbedding", "com.microsoft.RotaryEmbedding")
def _rotating(node: Node, slot: int, axis: Axis) -> Passage | None:
    shape = node.input(0).shape
    if slot or axis.index == 3:
        return None
    if axis.index != _heads_axis(shape):
        return Passage({0: axis.index}, {0: axis.index})
    heads = node.attrs.get("num_heads") or shape[axis.index]
    return Passage({0: axis.index}, {0: axis.index}, {0: heads}, counts={"num_heads": 0})


class _AttentionForm(NamedTuple):
    heads: str
    kv_heads: str
    #: The other operands that have an axis of heads, with that axis.
    per_head: Mapping[int, int]


ATTENTIONS = {
    "Attention": _AttentionForm("q_num_heads", "kv_num_heads", {3: -3, 4: 1, 5: 1}),
    "com.microsoft.MultiHeadAttention": _AttentionForm("num_heads", "num_heads", {3: 0, 5: 1, 6: 1, 7: 1}),
    "com.microsoft.GroupQueryAttention": _AttentionForm(
        "num_heads", "kv_num_heads", {3: 1, 4: 1, 10: 1, 11: 0}
    ),
}


def by_heads(node: Node) -> Passage:
    """A fused attention, split by its heads."""
    form = ATTENTIONS[node.qualified_op]
    names = {0: form.heads, 1: form.kv_heads, 2: form.kv_heads}
    shapes = {slot: operand.shape for slot in names if (operand := node.optional(slot))}
    pieces = {
        slot: shape[1] if len(shape) == 4 else node.attrs[names[slot]] for slot, shape in shapes.items()
    }
    if len(shapes) == 1:  # queries, keys and values side by side
        pieces[0] = node.attrs[form.kv_heads]
    operands = {slot: _heads_axis(shape) for slot, shape in shapes.items()} | _present(node, form.per_head)
    results = {place: _heads_axis(result.shape) for place, result in enumerate(node.outputs)}
    return Passage(operands, results, pieces, counts={form.kv_heads: len(shapes) // 2, form.heads: 0})


@axis_rule(*ATTENTIONS)
def _attending(node: Node, slot: int, axis: Axis) -> Passage | None:
    found = by_heads(node)
    return found if found.operands.get(slot) == axis.index else None


@axis_rule("costmodel.Experts")
def _routing(node: Node, slot: int, axis: Axis) -> Passage | None:
    """Each token is routed by its own scores."""
    if slot > 1 or _rank(node, 0) != _rank(node, 1) or axis.index == _rank(node, 0) - 1:
        return None
    return Passage({0: axis.index, 1: axis.index}, {0: axis.index})


@axis_rule("costmodel.LatentAttention")
def _attending_to_latents(node: Node, slot: int, axis: Axis) -> Passage | None:
    """The latents and their cache serve all heads, so every rank holds them whole."""
    if slot or axis.index != 2:
        return None
    heads = node.outputs[0].shape[2] // node.attrs["value_size"]
    return Passage(_present(node, {0: 2, 3: -1, 5: -1}), {0: 2}, {0: heads})


@axis_rule("costmodel.StateSpace")
def _scanning(node: Node, slot: int, axis: Axis) -> Passage | None:
    if slot > 1 or axis.index != 2:
        return None
    operands = _present(node, dict.fromkeys(range(len(node.inputs)), -1) | {4: 1})
    return Passage(operands, {0: 2}, dict.fromkeys((0, 1), node.input(6).size))
