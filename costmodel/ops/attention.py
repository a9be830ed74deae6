"""Fused attention in its forms, and rotary embeddings."""

from collections.abc import Sequence
from math import prod
from typing import Any

from costmodel.common.caveats import Caveat, Reason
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
    standard_sizes,
)
from costmodel.ops.counting import (
    DEQUANTIZE,
    NO_OPS,
    SOFTMAX,
    Ops,
    bytes_of,
    contrib,
    rough,
    same_shape,
    share,
    traits_where,
    work,
)
from costmodel.ops.rules import NeedsValue, rule, shape_rule

#: Two multiplies and an add for each rotated element.
_ROTATE = Ops(3)


def _attending(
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
        extra = extra.plus(_ROTATE.times(batch * queries * (heads + kv_heads) * head_size))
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


def _windowed(sizes: HeadSizes, window: int) -> HeadSizes:
    """Without the keys that lie before every query's sliding window."""
    if window <= 0:
        return sizes
    return sizes._replace(keys=min(sizes.keys, window + sizes.queries - 1))


def _window_caveats(node: Node, sizes: HeadSizes, window: int) -> tuple[Caveat, ...]:
    """Past twice the window, a kernel skips far more than the causal half that time models allow for."""
    if not 0 < 2 * window < sizes.queries:
        return ()
    return rough(node, f"is counted as if each query saw all earlier keys, not only its window of {window}")


def _fill_caveats(node: Node, operand: int) -> tuple[Caveat, ...]:
    filled = node.optional(operand)
    if filled is None or filled.value is not None:
        return ()
    detail = f"{node.op} is counted with its preallocated cache full"
    return (Caveat(Reason.APPROXIMATE_WORK, detail, "give its past_sequence_length tensor in values="),)


def _padding_caveats(node: Node, sizes: HeadSizes) -> tuple[Caveat, ...]:
    is_padded = node.op.startswith("Packed") and node.input(0).shape[0] < sizes.batch * sizes.queries
    return rough(node, "is counted as if every sequence had the full length") if is_padded else ()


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
    window = node.attrs.get("left_window_size", -1) + 1
    sizes = _windowed(standard_sizes(node), window)
    traits = traits_where({Trait.MASK: node.optional(3), Trait.KV_CACHE: node.optional(4)})
    return _attending(
        node, sizes, bool(node.attrs.get("is_causal")), traits, caveats=_window_caveats(node, sizes, window)
    )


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
    dtype = node.outputs[0].dtype
    return _attending(
        node,
        sizes,
        bool(node.attrs.get("unidirectional")),
        traits,
        DEQUANTIZE.times(quantized).plus(Ops(Trait.BIAS in traits)).times(projected),
        (projection,),
        dtype=dtype,
        weight_dtype="int8" if quantized else None,
        workspace_bytes=bytes_of(projected, dtype),
        caveats=() if quantized else _fill_caveats(node, 6) + _padding_caveats(node, sizes),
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
    sizes, caveats = multi_head_sizes(node), _fill_caveats(node, 8)
    cache = _shared_cache(node, sizes, 6) if node.optional(8) else {}
    return _attending(node, sizes, causal, traits, _biasing(node, 3), caveats=caveats, **cache)


@shape_rule("com.microsoft.DecoderMaskedMultiHeadAttention")
def decoder_masked_attention_shapes(node: Node) -> Sequence[Tensor]:
    sizes, dtype, past = decoder_masked_sizes(node), node.input(0).dtype, node.optional(5)
    return _outputs(sizes, dtype, past.shape[-2] if past and node.optional(7) else sizes.keys, dtype)


@rule("com.microsoft.DecoderMaskedMultiHeadAttention")
def decoder_masked_attention(node: Node) -> Work:
    mask = node.optional(3) or node.optional(4)
    traits = traits_where({Trait.BIAS: node.optional(10), Trait.MASK: mask, Trait.KV_CACHE: node.optional(5)})
    sizes, caveats = decoder_masked_sizes(node), _fill_caveats(node, 7)
    cache = _shared_cache(node, sizes, 5) if node.optional(7) else {}
    return _attending(node, sizes, False, traits, _biasing(node, 10), caveats=caveats, **cache)


@shape_rule("com.microsoft.PackedAttention", "com.microsoft.PackedMultiHeadAttention")
def packed_attention_shapes(node: Node) -> Sequence[Tensor]:
    sizes = projected_sizes(node) if node.op == "PackedAttention" else packed_sizes(node)
    tokens = node.input(0)
    return [tensor(tokens.dtype, (tokens.shape[0], sizes.heads * sizes.value_size))]


@rule("com.microsoft.PackedMultiHeadAttention")
def packed_attention(node: Node) -> Work:
    sizes, traits = (
        packed_sizes(node),
        traits_where({Trait.BIAS: node.optional(3), Trait.MASK: node.optional(6)}),
    )
    return _attending(node, sizes, False, traits, _biasing(node, 3), caveats=_padding_caveats(node, sizes))


def _biasing(node: Node, bias: int) -> Ops:
    """One addition for each element of the queries, keys and values."""
    return Ops(sum(operand.size for operand in node.inputs[:3] if operand) if node.optional(bias) else 0)


def _shared_cache(node: Node, sizes: HeadSizes, keys: int) -> dict[str, Any]:
    """The traffic where the present is the past's own buffer, operands `keys` and the next.

    Only the places in use are read, and only the new tokens are written.
    """
    past = node.optional(keys)
    token = past.bytes // max(past.shape[2], 1) if past else 0
    writes = [output.bytes for output in node.outputs]
    writes[1:3] = [token * sizes.new_keys for _ in writes[1:3]]
    reads = dict.fromkeys((keys, keys + 1), token * max(sizes.keys - sizes.new_keys, 0))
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
    """A past as long as the present is the same buffer."""
    whole, window = group_query_sizes(node), node.attrs.get("local_window_size", -1)
    sizes, past = _windowed(whole, window), node.optional(3)
    traffic = _shared_cache(node, sizes, 3) if past and past.shape[2] >= whole.keys else {}
    traffic["partial"] = traffic.get("partial", {}) | _cache_rows_read(node, (7, 8), sizes.queries)
    traits = traits_where(
        {Trait.KV_CACHE: past, Trait.ROTARY: node.attrs.get("do_rotary"), Trait.MASK: node.optional(10)}
    )
    causal = bool(node.attrs.get("causal", 1))
    return _attending(node, sizes, causal, traits, caveats=_window_caveats(node, sizes, window), **traffic)


def _cache_rows_read(node: Node, caches: Sequence[int], positions: int) -> dict[int, int]:
    """A table of sines or cosines is read only at the tokens' positions."""
    tables = {index: table for index in caches if (table := node.optional(index))}
    return {i: min(t.bytes, share(t, positions * t.shape[-1])) for i, t in tables.items()}


shape_rule(*contrib("RotaryEmbedding MRotaryEmbedding"))(same_shape)


@rule("RotaryEmbedding", "com.microsoft.RotaryEmbedding", "com.microsoft.MRotaryEmbedding")
def rotary_embedding(node: Node) -> Work:
    source = node.input(0)
    caches = (2, 3) if node.domain else (1, 2)
    reads = _cache_rows_read(node, caches, source.shape[0] * source.shape[-2])
    row = node.input(caches[0]).shape[-1]
    ops = _ROTATE.times(source.size)
    return work(node, Kind.ELEMENTWISE, ops, partial=reads, row=row, traits=[Trait.BROADCAST, Trait.ROTARY])


@shape_rule("com.microsoft.RelativePositionBias")
def relative_position_bias_shapes(node: Node) -> Sequence[Tensor]:
    table, queries, keys = node.input(0), node.ints(1), node.ints(2)
    outputs = [tensor(table.dtype, (1, table.shape[1], *(queries or (1,)), *(keys or (1,))))]
    if not (queries and keys):
        raise NeedsValue(outputs)
    return outputs


@rule("com.microsoft.RelativePositionBias")
def relative_position_bias(node: Node) -> Work:
    """A distance, its logarithmic bucket, and a look-up."""
    return work(node, Kind.GATHER, Ops(4, 1).times(node.outputs[0].size), row=1)
