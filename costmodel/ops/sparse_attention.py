"""Fused attention that visits only some keys: those of its pages, of a block mask, or of a band."""

from collections.abc import Sequence
from itertools import pairwise

from costmodel.common.caveats import Caveat, Reason
from costmodel.common.limits import MAX_VALUE_ELEMENTS
from costmodel.ir.node import Node
from costmodel.ir.tensor import Tensor, tensor
from costmodel.ir.work import Gemm, Trait, Work
from costmodel.ops.attention import attending, fill_caveats, head_norms, shared_cache, window_caveats
from costmodel.ops.attention_sizes import HeadSizes, group_query_sizes, per_head, ragged, with_mean_keys
from costmodel.ops.counting import Ops, contrib, rough, same_shape, traits_where, unless_known
from costmodel.ops.positions import table_rows_read
from costmodel.ops.rules import rule, shape_rule


def _paged_heads(node: Node) -> HeadSizes:
    """Without the lengths, which are values."""
    heads, kv_heads = node.attrs["num_heads"], node.attrs["kv_num_heads"]
    size = per_head(node.input(0).shape[-1], heads if node.optional(1) else heads + 2 * kv_heads)
    return HeadSizes(
        node.input(6).size, heads, kv_heads, 0, 0, 0, size, node.attrs.get("v_head_size") or size
    )


@shape_rule("com.microsoft.PagedAttention")
def paged_attention_shapes(node: Node) -> Sequence[Tensor]:
    """The caches are updated in place."""
    sizes, query = _paged_heads(node), node.input(0)
    caches = [tensor(cache.dtype, cache.shape) for cache in node.inputs[3:5] if cache]
    return [tensor(query.dtype, (query.shape[0], sizes.heads * sizes.value_size)), *caches]


def _paged_lengths(node: Node) -> tuple[list[tuple[int, int]], tuple[Caveat, ...]]:
    """Each sequence's queries and keys. What is not known is taken from the shapes, and marked."""
    tokens, (batch, pages) = node.input(0).shape[0], node.input(7).shape
    starts, pasts = node.ints(5), node.ints(6)
    if batch > MAX_VALUE_ELEMENTS:
        raise ValueError(f"it has {batch:,} sequences; the limit is {MAX_VALUE_ELEMENTS:,}")
    caveats = fill_caveats(node, 6, "past_seqlens")
    if starts is None and 1 < batch < tokens:
        detail = f"{node.op} is counted as if its sequences had equally many new tokens"
        caveats += (
            Caveat(Reason.APPROXIMATE_WORK, detail, "give its cumulative_sequence_length in values="),
        )
    starts = starts or tuple(tokens * index // max(batch, 1) for index in range(batch + 1))
    queries = [end - start for start, end in pairwise(starts)]
    if pasts is None:
        room = pages * node.input(3).shape[1]
        return [(count, max(room, count)) for count in queries], caveats
    return [(count, past + count) for count, past in zip(queries, pasts, strict=True)], caveats


@rule("com.microsoft.PagedAttention")
def paged_attention(node: Node) -> Work:
    """Reads the places that its sequences use, and writes those of the new tokens, not the pool of pages."""
    lengths, caveats = _paged_lengths(node)
    if (window := node.attrs.get("local_window_size", -1)) > 0:
        lengths = [(queries, min(keys, window + queries - 1)) for queries, keys in lengths]
    sizes, tokens = ragged(_paged_heads(node), lengths), node.input(0).shape[0]
    cached = sum(keys - queries for queries, keys in lengths if queries)
    place_bytes = {i: t.bytes // max(t.shape[0] * t.shape[1], 1) for i in (3, 4) if (t := node.optional(i))}
    reads = {index: cached * each for index, each in place_bytes.items()} | table_rows_read(
        node, (8, 9), tokens
    )
    writes = [node.outputs[0].bytes, *(tokens * each for each in place_bytes.values())]
    count = len(node.outputs)
    return attending(
        node,
        sizes,
        bool(node.attrs.get("is_causal", 1)),
        traits_where({Trait.KV_CACHE: True, Trait.ROTARY: node.attrs.get("do_rotary")}),
        head_norms(node, sizes, 12),
        partial=reads,
        # The caches are written even where the graph does not name them as outputs.
        writes=(*writes[: count - 1], sum(writes[count - 1 :])),
        caveats=caveats + window_caveats(node, sizes, window),
    )


@shape_rule("com.microsoft.SparseAttention")
def block_sparse_attention_shapes(node: Node) -> Sequence[Tensor]:
    sizes = group_query_sizes(node, total_operand=7)
    result = tensor(node.input(0).dtype, (sizes.batch, sizes.queries, sizes.heads * sizes.value_size))
    return [result, *(tensor(node.input(index).dtype, node.input(index).shape) for index in (3, 4))]


def _kept_share(node: Node, sizes: HeadSizes) -> float | None:
    """The part of the causal blocks that the mask keeps, in the rows of these queries."""
    starts, block = node.input(5).value, node.attrs["sparse_block_size"]
    if starts is None:
        return None
    first, end = max(sizes.keys - sizes.queries, 0) // block, -(-sizes.keys // block)
    if end >= starts.shape[1]:
        raise ValueError(f"its mask covers {(starts.shape[1] - 1) * block} keys, not {sizes.keys}")
    kept = float((starts[:, end] - starts[:, first]).mean())
    return min(kept / max((end - first) * (first + end + 1) // 2, 1), 1)


@rule("com.microsoft.SparseAttention")
def block_sparse_attention(node: Node) -> Work:
    """Causal attention over as many keys as the block mask keeps."""
    whole = group_query_sizes(node, total_operand=7)
    if node.ints(7) is None:
        whole = whole._replace(keys=node.input(3).shape[2])
    sizes = with_mean_keys(whole, node.ints(8))
    caveats = () if node.ints(8) else fill_caveats(node, 7, "total_sequence_length")
    kept = _kept_share(node, sizes)
    if kept is None:
        caveats += rough(node, "is counted as dense, as its block mask is not known")
    else:
        sizes = sizes._replace(keys=round(sizes.keys * kept))
    traffic = shared_cache(node, sizes, 3)
    traffic["partial"] |= table_rows_read(node, (9, 10), sizes.queries)
    traits = traits_where({Trait.KV_CACHE: True, Trait.ROTARY: node.attrs.get("do_rotary")})
    return attending(node, sizes, True, traits, caveats=caveats, **traffic)


shape_rule(*contrib("LongformerAttention"))(same_shape)


@rule("com.microsoft.LongformerAttention")
def longformer_attention(node: Node) -> Work:
    """Each token sees its window and the global tokens, which have projections of their own and see all."""
    (batch, length, width), heads, flags = node.input(0).shape, node.attrs["num_heads"], node.ints(6)
    chosen = 1 if flags is None else -(-sum(map(bool, flags)) // max(batch, 1))
    keys, size = min(2 * node.attrs["window"] + 1, length) + 2 * chosen, per_head(width, heads)
    projections = [Gemm(batch * length, 3 * width, width)]
    if chosen:
        projections += [Gemm(batch * length, 2 * width, width), Gemm(batch * chosen, width, width)]
    return attending(
        node,
        HeadSizes(batch, heads, heads, length, length, keys, size, size),
        False,
        [Trait.BIAS, Trait.MASK],
        Ops(sum(gemm.m * gemm.n for gemm in projections)),
        tuple(projections),
        caveats=unless_known(node, 6, "global", "is counted with one global token"),
    )
