"""The sizes of fused attention in each of its forms."""

from collections.abc import Sequence
from typing import NamedTuple

from costmodel.ir.node import Node
from costmodel.ir.tensor import Tensor


class HeadSizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    new_keys: int
    #: The cached keys and the new ones.
    keys: int
    head_size: int
    value_size: int


def per_head(width: int, heads: int) -> int:
    if heads < 1 or width % heads:
        raise ValueError(f"a width of {width} cannot be split into {heads} heads")
    return width // heads


def _as_heads(operand: Tensor, heads: int) -> tuple[int, int, int]:
    """Heads, length and head size of [batch, heads, length, size] or of [batch, length, heads x size]."""
    if len(operand.shape) == 4:
        return operand.shape[1], operand.shape[2], operand.shape[3]
    if len(operand.shape) != 3:
        raise ValueError(f"attention needs operands of rank 3 or 4, not {list(operand.shape)}")
    return heads, operand.shape[1], per_head(operand.shape[2], heads)


def _separate(node: Node, heads: int, kv_heads: int) -> HeadSizes:
    """The sizes where queries, keys and values are the first three operands, before any cache."""
    heads, queries, head_size = _as_heads(node.input(0), heads)
    kv_heads, keys, key_size = _as_heads(node.input(1), kv_heads)
    _, values, value_size = _as_heads(node.input(2), kv_heads)
    if key_size != head_size or keys != values or not kv_heads or heads % kv_heads:
        query, key, value = (list(node.input(index).shape) for index in range(3))
        raise ValueError(f"queries {query}, keys {key} and values {value} do not fit each other")
    return HeadSizes(node.input(0).shape[0], heads, kv_heads, queries, keys, keys, head_size, value_size)


def _stacked(node: Node, heads: int, kv_heads: int) -> HeadSizes:
    """The sizes where the first operand holds queries, keys and values side by side."""
    _, length, size = _as_heads(node.input(0), heads + 2 * kv_heads)
    return HeadSizes(node.input(0).shape[0], heads, kv_heads, length, length, length, size, size)


def _with_past(sizes: HeadSizes, past: Tensor | None, filled: Tensor | None = None) -> HeadSizes:
    """`filled` says how much of a preallocated cache is in use. Where that is data, all of it is."""
    if past is None:
        return sizes
    if len(past.shape) < 4 or past.shape[-4:-2] != (sizes.batch, sizes.kv_heads):
        raise ValueError(
            f"its cache {list(past.shape)} does not fit a batch of {sizes.batch} with {sizes.kv_heads} heads"
        )
    if filled is None:
        return sizes._replace(keys=sizes.new_keys + past.shape[-2])
    known = filled.value
    return sizes._replace(keys=past.shape[-2] if known is None else sizes.new_keys + int(known.max()))


def with_mean_keys(sizes: HeadSizes, lengths: Sequence[int] | None) -> HeadSizes:
    """Each sequence attends to so many keys, where that is known. Kernels skip the rest."""
    if not lengths:
        return sizes
    total = sum(min(max(length, 0), sizes.keys) for length in lengths)
    return sizes._replace(keys=-(-total // len(lengths)))


def ragged(sizes: HeadSizes, lengths: Sequence[tuple[int, int]]) -> HeadSizes:
    """Sequences of unlike (queries, keys), as like ones with about as many queries and scores."""
    active = [(queries, keys) for queries, keys in lengths if queries > 0] or [(0, 0)]
    queries = round(sum(queries for queries, _ in active) / len(active))
    keys = round(sum(queries * keys for queries, keys in active) / max(queries * len(active), 1))
    return sizes._replace(batch=len(active), queries=queries, new_keys=queries, keys=keys)


def standard_sizes(node: Node) -> HeadSizes:
    sizes = _separate(node, node.attrs.get("q_num_heads", 0), node.attrs.get("kv_num_heads", 0))
    return _with_past(sizes, node.optional(4))


def projected_sizes(node: Node) -> HeadSizes:
    *leading, width = node.input(0).shape
    batch, length = node.input(3).shape if node.op == "PackedAttention" else leading
    expected, stacked = node.input(1).shape
    if width != expected:
        raise ValueError(f"its input has {width} features, but its weights take {expected}")
    heads = node.attrs["num_heads"]
    query, _, value = node.attrs.get("qkv_hidden_sizes") or (stacked // 3,) * 3
    sizes = HeadSizes(
        batch, heads, heads, length, length, length, *(per_head(w, heads) for w in (query, value))
    )
    if node.op == "QAttention":
        return _with_past(sizes, node.optional(8))
    return sizes if node.op == "PackedAttention" else _with_past(sizes, node.optional(4), node.optional(6))


def multi_head_sizes(node: Node) -> HeadSizes:
    heads, query, key = node.attrs["num_heads"], node.input(0), node.optional(1)
    packed = key or query
    if len(packed.shape) == 5:
        batch, keys, _, _, size = packed.shape
        sizes = HeadSizes(batch, heads, heads, query.shape[1], keys, keys, size, size)
    else:
        sizes = _separate(node, heads, heads)
    return _with_past(sizes, node.optional(6), node.optional(8))


def decoder_masked_sizes(node: Node) -> HeadSizes:
    heads = node.attrs["num_heads"]
    sizes = _separate(node, heads, heads) if node.optional(1) else _stacked(node, heads, heads)
    return _with_past(sizes, node.optional(5), node.optional(7))


def packed_sizes(node: Node) -> HeadSizes:
    """Tokens without padding. The products are sized by the padded batch, which is their upper bound."""
    heads, query, (batch, length) = node.attrs["num_heads"], node.input(0), node.input(4).shape
    widths = [query.shape[-1], (node.optional(2) or query).shape[-1]]
    size, value_size = widths if len(query.shape) == 4 else (per_head(width, heads) for width in widths)
    return HeadSizes(batch, heads, heads, length, length, length, size, value_size)


def group_query_sizes(node: Node, total_operand: int = 6) -> HeadSizes:
    heads, kv_heads = node.attrs["num_heads"], node.attrs["kv_num_heads"]
    sizes = (_separate if node.optional(1) else _stacked)(node, heads, kv_heads)
    sizes, total = _with_past(sizes, node.optional(3)), node.ints(total_operand)
    return sizes._replace(keys=total[0]) if total else sizes
