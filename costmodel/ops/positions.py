"""What tells attention where tokens are: rotary embeddings and relative position biases."""

from collections.abc import Sequence

from costmodel.ir.node import Node
from costmodel.ir.tensor import Tensor, tensor
from costmodel.ir.work import Gemm, Kind, Trait, Work
from costmodel.ops.counting import Ops, contrib, same_shape, share, work
from costmodel.ops.rules import NeedsValue, rule, shape_rule

#: Two multiplies and an add for each rotated element.
ROTATE = Ops(3)


def table_rows_read(node: Node, caches: Sequence[int], positions: int) -> dict[int, int]:
    """A table of sines or cosines is read only at the tokens' positions."""
    tables = {index: table for index in caches if (table := node.optional(index))}
    return {i: min(t.bytes, share(t, positions * t.shape[-1])) for i, t in tables.items()}


shape_rule(*contrib("RotaryEmbedding MRotaryEmbedding"))(same_shape)


@rule("RotaryEmbedding", "com.microsoft.RotaryEmbedding", "com.microsoft.MRotaryEmbedding")
def rotary_embedding(node: Node) -> Work:
    source = node.input(0)
    caches = (2, 3) if node.domain else (1, 2)
    reads = table_rows_read(node, caches, source.shape[0] * source.shape[-2])
    row = node.input(caches[0]).shape[-1]
    heads, part = node.attrs.get("num_heads"), node.attrs.get("rotary_embedding_dim")
    head_size = source.shape[-1] // heads if heads and len(source.shape) < 4 else source.shape[-1]
    ops = ROTATE.times(source.size // head_size * part if part else source.size)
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


@shape_rule("com.microsoft.GatedRelativePositionBias")
def gated_position_bias_shapes(node: Node) -> Sequence[Tensor]:
    batch, length = (node.optional(6) or node.input(0)).shape[:2]
    return [tensor(node.input(0).dtype, (batch, node.attrs["num_heads"], length, length))]


@rule("com.microsoft.GatedRelativePositionBias")
def gated_position_bias(node: Node) -> Work:
    """Each head of each query is projected to a gate, which scales its row of the bias."""
    (batch, heads, length, _), (size, width) = node.outputs[0].shape, node.input(3).shape
    gates = Gemm(batch * heads * length, width, size)
    ops = Ops(node.outputs[0].size + node.input(0).size).plus(Ops(2 * width + 8, 2).times(gates.m))
    return work(node, Kind.ELEMENTWISE, ops.plus(Ops(2 * gates.macs)), row=length, traits=[Trait.BROADCAST])


@shape_rule("com.microsoft.GemmaRotaryEmbedding")
def gemma_rotary_shapes(node: Node) -> Sequence[Tensor]:
    return [tensor(node.input(index).dtype, node.input(index).shape) for index in (1, 3)]


@rule("com.microsoft.GemmaRotaryEmbedding")
def gemma_rotary(node: Node) -> Work:
    """Takes angles, and rotates the queries and the keys."""
    angles, queries = node.input(0), node.input(1)
    ops = ROTATE.times(queries.size + node.input(3).size).plus(Ops(0, 2 * angles.size))
    traits = [Trait.BROADCAST, Trait.ROTARY]
    return work(node, Kind.ELEMENTWISE, ops, dtype=queries.dtype, row=angles.shape[-1], traits=traits)
