"""Fused layers of language models that neither ONNX nor onnxruntime has a whole operator for.

Their sizes come from their operands' shapes, so a rank's share of one needs no other attributes.
"""

from collections.abc import Sequence
from math import prod

from costmodel.common.rounding import ceil_div
from costmodel.ir.node import Node
from costmodel.ir.tensor import Tensor, tensor
from costmodel.ir.work import Gemm, Kind, Trait, Work
from costmodel.ops.attention import attending
from costmodel.ops.attention_sizes import HeadSizes, per_head
from costmodel.ops.counting import ACTIVATIONS, Ops, product_types, rough, work
from costmodel.ops.matmul import gemm_of, product_shape
from costmodel.ops.rules import rule, shape_rule

#: (x, weights [in, out], scales [groups, out]), with the result's type in `to`.
SCALED_MATMUL = "costmodel.ScaledMatMul"
#: (queries, latents, rotary keys, expansion [rank, heads x (plain + value)],
#: cache [batch, places, rank + rotary], the expansion's scales)
LATENT_ATTENTION = "costmodel.LatentAttention"
#: (x, gates, filters [taps, channels], their bias, state [batch, heads, key, value], the convolution's state,
#: vectors of a number for each head...)
STATE_SPACE = "costmodel.StateSpace"

#: Tokens that the chunked kernels of Mamba-2 and of the delta rule take at a time.
_CHUNK = {"mamba": 128, "delta": 64}


@shape_rule(SCALED_MATMUL)
def scaled_product_shapes(node: Node) -> Sequence[Tensor]:
    return [tensor(node.attrs["to"], product_shape(node.input(0).shape, node.input(1).shape))]


@rule(SCALED_MATMUL)
def scaled_product(node: Node) -> Work:
    """In the weights' type if the activations were rounded to it. Otherwise the weights are widened."""
    left, right = node.input(0), node.input(1)
    gemms = (gemm_of(left.shape, right.shape),)
    return work(node, Kind.GEMM, gemms=gemms, traits=[Trait.TRANSPOSED_B], **product_types(left, right))


def _latent_heads(node: Node) -> int:
    return per_head(node.input(0).shape[-1], node.attrs["plain_size"] + node.input(2).shape[-1])


@shape_rule(LATENT_ATTENTION)
def latent_attention_shapes(node: Node) -> Sequence[Tensor]:
    query = node.input(0)
    return [tensor(query.dtype, (*query.shape[:-1], _latent_heads(node) * node.attrs["value_size"]))]


@rule(LATENT_ATTENTION)
def latent_attention(node: Node) -> Work:
    """A prompt expands the latents to keys and values. A decode step moves its queries into the latent space.

    That costs more for each score, but the cache is read once for all the heads.
    """
    (batch, queries, rank), rotary = node.input(1).shape, node.input(2).shape[-1]
    heads, plain, value = _latent_heads(node), node.attrs["plain_size"], node.attrs["value_size"]
    cache = node.optional(4)
    keys, traits = cache.shape[1] if cache else queries, [Trait.ROTARY, *[Trait.KV_CACHE] * bool(cache)]
    projections: tuple[Gemm, ...]
    if cache and queries == 1:
        sizes = HeadSizes(batch, heads, 1, 1, 1, keys, rank + rotary, rank)
        projections = (Gemm(batch, heads * rank, plain), Gemm(batch, heads * value, rank))
    else:
        sizes = HeadSizes(batch, heads, heads, queries, queries, keys, plain + rotary, value)
        projections = (Gemm(batch * keys, heads * (plain + value), rank),)
    return attending(node, sizes, True, traits, projections=projections)


@shape_rule(STATE_SPACE)
def state_space_shapes(node: Node) -> Sequence[Tensor]:
    source = node.input(0)
    return [tensor(source.dtype, (*source.shape[:-1], node.input(6).size * node.attrs["value_size"]))]


@rule(STATE_SPACE)
def state_space(node: Node) -> Work:
    """One token reads and writes the state. A prompt goes in chunks, as products within and between them."""
    source, result = node.input(0), node.outputs[0]
    (batch, length, _), heads = source.shape, node.input(6).size
    key, value, is_delta = node.attrs["key_size"], node.attrs["value_size"], node.attrs["rule"] == "delta"
    state = batch * heads * key * value
    convolving = ACTIVATIONS["Swish"].plus(Ops(2 * node.input(2).shape[0])).times(source.size)
    carried = sum(operand.bytes for operand in (node.optional(4), node.optional(5)) if operand)
    caveats = rough(node, "is priced from its arithmetic and traffic, and no measurement checks that")
    if length == 1:
        ops = convolving.plus(Ops((7 if is_delta else 5) * state))
        writes = (result.bytes + carried,)
        return work(node, Kind.ELEMENTWISE, ops, writes=writes, elements=state, caveats=caveats)
    chunk = min(_CHUNK[node.attrs["rule"]], length)
    chunks = batch * heads * ceil_div(length, chunk)
    # Scores and their values inside a chunk, its part of the state, and the state's part of the result.
    shapes = [(chunk, chunk, key), (chunk, value, chunk), (key, value, chunk), (chunk, value, key)]
    # The delta rule first solves for what each token adds to the state.
    shapes += [(chunk, chunk, key), (chunk, key + value, chunk), (chunk, value, key)] * is_delta
    # The convolution's result and each chunk's state pass through memory.
    between = source.bytes + chunks * key * value * source.bytes // max(source.size, 1)
    return work(
        node,
        Kind.GEMM,
        convolving.plus(Ops(2 * chunks * key * value, chunks * prod(shapes[0][:2]))),
        gemms=tuple(Gemm(*shape, chunks) for shape in shapes),
        writes=(result.bytes + carried + 2 * between,),
        workspace_bytes=between,
        caveats=caveats,
    )
