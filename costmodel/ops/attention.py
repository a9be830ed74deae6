"""Fused attention in its dense forms."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

from costmodel.common.caveats import Caveat
from costmodel.ir.node import Node
from costmodel.ir.tensor import Tensor, tensor
from costmodel.ir.work import Attention, Gemm, Kind, Trait, Work
from costmodel.ops.attention_sizes import (
    HeadSizes,
    decoder_masked_sizes,
    group_query_sizes,
    multi_head_sizes,
    packed_sizes,
    projected_sizes,
    ragged,
    standard_sizes,
    with_mean_keys,
)
from costmodel.ops.counting import (
    DEQUANTIZE,
    NO_OPS,
    SOFTMAX,
    Ops,
    bytes_of,
    rough,
    traits_where,
    unless_known,
    work,
)
from costmodel.ops.positions import ROTATE, table_rows_read
from costmodel.ops.rules import NeedsValue, rule, shape_rule


def attending(
    node: Node,
    sizes: HeadSizes,
    causal: bool,
    traits: Sequence[Trait],
    extra: Ops = NO_OPS,
    projections: tuple[Gemm, ...] = (),
    **fields: Any,
) -> Work:
    """Both products are dense: what a causal kernel skips is for its time model to say."""
    batch, heads, kv_heads, queries, _, keys, head_size, value_size = sizes
    products = (Gemm(queries, keys, head_size, batch * heads), Gemm(queries, value_size, keys, batch * heads))
    each_score = SOFTMAX.plus(Ops(1 + (Trait.MASK in traits)))
    if node.attrs.get("softcap"):
        each_score = each_score.plus(Ops(2, 1))
    if Trait.ROTARY in traits:
        extra = extra.plus(ROTATE.times(batch * queries * (heads + kv_heads) * head_size))
    return work(
        node,
        Kind.ATTENTION,
        each_score.times(batch * heads * queries * keys).plus(extra),
        gemms=projections + products,
        attention=Attention(batch, heads, kv_heads, queries, keys, head_size, value_size, causal),
        row=keys,
        traits=traits,
        **fields,
    )


def windowed(sizes: HeadSizes, window: int) -> HeadSizes:
    """Without the keys that lie before every query's sliding window."""
    if window <= 0:
        return sizes
    return sizes._replace(keys=min(sizes.keys, window + sizes.queries - 1))


def window_caveats(node: Node, sizes: HeadSizes, window: int) -> tuple[Caveat, ...]:
    """Past twice the window, a kernel skips far more than the causal half that time models allow for."""
    if not 0 < 2 * window < sizes.queries:
        return ()
    return rough(node, f"is counted as if each query saw all earlier keys, not only its window of {window}")


def fill_caveats(node: Node, operand: int, name: str = "past_sequence_length") -> tuple[Caveat, ...]:
    return unless_known(node, operand, name, "is counted with its preallocated cache full")


def _unpadded(node: Node, sizes: HeadSizes, operand: int) -> tuple[HeadSizes, tuple[Caveat, ...]]:
    """The sizes of packed sequences, whose running total of lengths is `operand`."""
    if node.input(0).shape[0] >= sizes.batch * sizes.queries:
        return sizes, ()
    if starts := node.ints(operand):
        return ragged(sizes, [(end - start,) * 2 for start, end in pairwise(starts)]), ()
    assumption = "is counted as if every sequence had the full length"
    return sizes, unless_known(node, operand, "cumulative_sequence_length", assumption)


def head_norms(node: Node, sizes: HeadSizes, operand: int) -> Ops:
    """RMS norms of the queries and new keys, if their weights are there."""
    rows = sizes.batch * (sizes.heads * sizes.queries + sizes.kv_heads * sizes.new_keys)
    return Ops(4 * sizes.head_size, 1).times(rows if node.optional(operand) else 0)


def _outputs(sizes: HeadSizes, dtype: str, cached: int, cache_dtype: str) -> list[Tensor]:
    """The result, the key and value caches with `cached` places, and the scores."""
    cache = (sizes.batch, sizes.kv_heads, cached)
    return [
        tensor(dtype, (sizes.batch, sizes.queries, sizes.heads * sizes.value_size)),
        tensor(cache_dtype, (*cache, sizes.head_size)),
        tensor(cache_dtype, (*cache, sizes.value_size)),
        tensor(dtype, (sizes.batch, sizes.heads, sizes.queries, sizes.keys)),
    ]


@shape_rule("Attention")
def standard_attention_shapes(node: Node) -> Sequence[Tensor]:
    """onnx's inference leaves the scores' shape open."""
    sizes, query = standard_sizes(node), node.input(0)
    result, keys, values, scores = _outputs(sizes, query.dtype, sizes.keys, query.dtype)
    if len(query.shape) == 4:
        result = tensor(query.dtype, (*query.shape[:3], sizes.value_size))
    return [result, keys, tensor(node.input(2).dtype, values.shape), scores]


@rule("Attention")
def attention(node: Node) -> Work:
    """With `nonpad_kv_seqlen`, the keys and values are a preallocated cache, and so many are in use."""
    whole, causal = standard_sizes(node), bool(node.attrs.get("is_causal"))
    sizes, caveats = _banded(node, with_mean_keys(whole, node.ints(6)), causal)
    # Without a past there is nothing to copy, so keys that no query sees are not read.
    in_use = (1, 2, 3) if sizes.keys < whole.keys and not node.optional(4) else ()
    tables = {index: table for index in in_use if (table := node.optional(index))}
    reads = {index: min(t.bytes * sizes.keys // whole.keys, t.bytes) for index, t in tables.items()}
    traits = traits_where(
        {Trait.MASK: node.optional(3), Trait.KV_CACHE: node.optional(4) or node.optional(6)}
    )
    caveats += fill_caveats(node, 6, "nonpad_kv_seqlen")
    return attending(node, sizes, causal, traits, partial=reads, caveats=caveats)


def _banded(node: Node, sizes: HeadSizes, causal: bool) -> tuple[HeadSizes, tuple[Caveat, ...]]:
    """Without the keys that are outside every query's window, on either side."""
    left, right = (node.attrs.get(f"{side}_window_size", -1) for side in ("left", "right"))
    if left < 0 and right < 0:
        return sizes, ()
    # The first query's place among the keys.
    offset = sizes.keys - (sizes.queries if node.optional(6) else sizes.new_keys)
    right = 0 if causal else right
    first = max(offset - left, 0) if left >= 0 else 0
    end = min(offset + sizes.queries + right, sizes.keys) if right >= 0 else sizes.keys
    sizes = sizes._replace(keys=max(end - first, 0))
    if causal:
        return sizes, window_caveats(node, sizes, left + 1)
    narrow = any(0 <= 2 * side < sizes.queries for side in (left, right))
    return sizes, rough(
        node, "is counted as if each query saw all keys, not only its window"
    ) if narrow else ()


@shape_rule("com.microsoft.Attention", "com.microsoft.QAttention", "com.microsoft.DecoderMaskedSelfAttention")
def projected_attention_shapes(node: Node) -> Sequence[Tensor]:
    """Keys and values share one cache tensor."""
    sizes, quantized = projected_sizes(node), node.op == "QAttention"
    dtype, past = node.input(3 if quantized else 0).dtype, node.optional(8 if quantized else 4)
    cached = past.shape[-2] if past and node.attrs.get("past_present_share_buffer") else sizes.keys
    result, keys, *_ = _outputs(sizes, dtype, cached, dtype)
    return [result, tensor(dtype, (2, *keys.shape))]


@rule("com.microsoft.Attention", "com.microsoft.QAttention")
@rule("com.microsoft.DecoderMaskedSelfAttention", "com.microsoft.PackedAttention")
def projected_attention(node: Node) -> Work:
    """Projects its input to queries, keys and values first."""
    sizes, weights, quantized = projected_sizes(node), node.input(1), node.op == "QAttention"
    packed = node.op == "PackedAttention"
    projection = Gemm(prod(node.input(0).shape[:-1]), weights.shape[1], weights.shape[0])
    projected = projection.m * projection.n
    traits = traits_where(
        {
            Trait.BIAS: node.optional(2),
            Trait.MASK: node.optional(5) or (not (quantized or packed) and node.optional(3)),
            Trait.KV_CACHE: not packed and node.optional(8 if quantized else 4),
            Trait.ROTARY: node.attrs.get("do_rotary"),
            Trait.QUANTIZED: quantized,
        }
    )
    dtype, traffic = node.outputs[0].dtype, {}
    sizes, caveats = (
        _unpadded(node, sizes, 4) if packed else (sizes, () if quantized else fill_caveats(node, 6))
    )
    if not (quantized or packed) and node.optional(6):
        traffic = shared_cache(node, sizes, 4, count=1)
    return attending(
        node,
        sizes,
        bool(node.attrs.get("unidirectional")),
        traits,
        DEQUANTIZE.times(quantized).plus(Ops(Trait.BIAS in traits)).times(projected),
        (projection,),
        dtype=dtype,
        weight_dtype="int8" if quantized else None,
        workspace_bytes=bytes_of(projected, dtype),
        caveats=caveats,
        **traffic,
    )


@shape_rule("com.microsoft.MultiHeadAttention")
def multi_head_attention_shapes(node: Node) -> Sequence[Tensor]:
    sizes, dtype, past = multi_head_sizes(node), node.input(0).dtype, node.optional(6)
    return _outputs(sizes, dtype, past.shape[-2] if past and node.optional(8) else sizes.keys, dtype)


@rule("com.microsoft.MultiHeadAttention")
def multi_head_attention(node: Node) -> Work:
    bias = node.optional(3)
    traits = traits_where(
        {Trait.BIAS: bias, Trait.MASK: node.optional(4) or node.optional(5), Trait.KV_CACHE: node.optional(6)}
    )
    causal = bool(node.attrs.get("unidirectional"))
    sizes, caveats = multi_head_sizes(node), fill_caveats(node, 8)
    cache = shared_cache(node, sizes, 6) if node.optional(8) else {}
    return attending(node, sizes, causal, traits, _biasing(node, 3), caveats=caveats, **cache)


@shape_rule("com.microsoft.DecoderMaskedMultiHeadAttention")
def decoder_masked_attention_shapes(node: Node) -> Sequence[Tensor]:
    sizes, dtype, past = decoder_masked_sizes(node), node.input(0).dtype, node.optional(5)
    return _outputs(sizes, dtype, past.shape[-2] if past and node.optional(7) else sizes.keys, dtype)


@rule("com.microsoft.DecoderMaskedMultiHeadAttention")
def decoder_masked_attention(node: Node) -> Work:
    mask = node.optional(3) or node.optional(4)
    traits = traits_where({Trait.BIAS: node.optional(10), Trait.MASK: mask, Trait.KV_CACHE: node.optional(5)})
    sizes, caveats = decoder_masked_sizes(node), fill_caveats(node, 7)
    cache = shared_cache(node, sizes, 5) if node.optional(7) else {}
    return attending(node, sizes, False, traits, _biasing(node, 10), caveats=caveats, **cache)


@shape_rule("com.microsoft.PackedAttention", "com.microsoft.PackedMultiHeadAttention")
def packed_attention_shapes(node: Node) -> Sequence[Tensor]:
    sizes = projected_sizes(node) if node.op == "PackedAttention" else packed_sizes(node)
    tokens = node.input(0)
    return [tensor(tokens.dtype, (tokens.shape[0], sizes.heads * sizes.value_size))]


@rule("com.microsoft.PackedMultiHeadAttention")
def packed_attention(node: Node) -> Work:
    sizes, caveats = _unpadded(node, packed_sizes(node), 5)
    traits = traits_where({Trait.BIAS: node.optional(3), Trait.MASK: node.optional(6)})
    return attending(node, sizes, False, traits, _biasing(node, 3), caveats=caveats)


def _biasing(node: Node, bias: int) -> Ops:
    """One addition for each element of the queries, keys and values."""
    return Ops(sum(operand.size for operand in node.inputs[:3] if operand) if node.optional(bias) else 0)


def shared_cache(node: Node, sizes: HeadSizes, keys: int, count: int = 2) -> dict[str, Any]:
    """The traffic where the present is the past's own buffer, `count` operands from `keys` on.

    Only the places in use are read, and only the new tokens are written.
    """
    past = node.optional(keys)
    token = past.bytes // max(past.shape[-2], 1) if past else 0
    writes = [output.bytes for output in node.outputs]
    writes[1 : 1 + count] = [token * sizes.new_keys for _ in writes[1 : 1 + count]]
    reads = dict.fromkeys(range(keys, keys + count), token * max(sizes.keys - sizes.new_keys, 0))
    return {"partial": reads, "writes": tuple(writes)} if past else {}


@shape_rule("com.microsoft.GroupQueryAttention")
def group_query_attention_shapes(node: Node) -> Sequence[Tensor]:
    """The present is the past's own buffer if that has room for `total_sequence_length`."""
    sizes, query, past = group_query_sizes(node), node.input(0), node.optional(3)
    cached = max(sizes.keys, past.shape[-2] if past else 0)
    if past and node.attrs.get("sliding_window_cache"):
        cached = past.shape[-2]
    outputs = _outputs(sizes, query.dtype, cached, (past or query).dtype)
    if past:  # a quantised cache may pack two elements to a byte
        outputs[1:3] = [tensor(past.dtype, (*cache.shape[:3], past.shape[-1])) for cache in outputs[1:3]]
    if past and not node.ints(6):
        raise NeedsValue(outputs)
    return outputs


@rule("com.microsoft.GroupQueryAttention")
def group_query_attention(node: Node) -> Work:
    """A past as long as the present is the same buffer. `seqlens_k` is each sequence's length, less one."""
    whole, window = group_query_sizes(node), node.attrs.get("local_window_size", -1)
    in_use = with_mean_keys(whole, [last + 1 for last in node.ints(5) or ()])
    sizes, past = windowed(in_use, window), node.optional(3)
    in_place = past and (past.shape[2] >= whole.keys or node.attrs.get("sliding_window_cache"))
    traffic = shared_cache(node, sizes, 3) if in_place else {}
    traffic["partial"] = traffic.get("partial", {}) | table_rows_read(node, (7, 8), sizes.queries)
    traits = traits_where(
        {Trait.KV_CACHE: past, Trait.ROTARY: node.attrs.get("do_rotary"), Trait.MASK: node.optional(10)}
    )
    causal = bool(node.attrs.get("causal", 1))
    caveats = window_caveats(node, sizes, window)
    if node.optional(16):  # with `query_seqlens`, the total length is only a bound
        caveats += fill_caveats(node, 5, "seqlens_k")
    return attending(node, sizes, causal, traits, head_norms(node, sizes, 14), caveats=caveats, **traffic)
