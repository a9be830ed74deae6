"""Operators that read or write through indices. They touch the chosen elements, not the whole table."""

from collections.abc import Sequence
from math import prod

import numpy as np

from costmodel.ir.node import Node
from costmodel.ir.tensor import Tensor, tensor
from costmodel.ir.work import Kind, Trait, Work
from costmodel.ops.counting import DEQUANTIZE, Ops, axis_of, bytes_of, checked_axis, most_kept, share, work
from costmodel.ops.onnx_reference import infer_with_onnx
from costmodel.ops.rules import NeedsValue, rule, shape_rule


def _gathering(node: Node, row: int) -> Work:
    result = node.outputs[0]
    return work(
        node, Kind.GATHER, partial={0: share(node.input(0), result.size)}, dtype=result.dtype, row=row
    )


@rule("Gather", "com.microsoft.TorchEmbedding")
def gather(node: Node) -> Work:
    return _gathering(node, prod(node.input(0).shape[axis_of(node, 0) + 1 :]))


@shape_rule("com.microsoft.TorchEmbedding")
def embedding_shapes(node: Node) -> Sequence[Tensor]:
    table = node.input(0)
    return [tensor(table.dtype, node.input(1).shape + table.shape[1:])]


@rule("GatherElements")
def gather_elements(node: Node) -> Work:
    return _gathering(node, 1)


@shape_rule("com.microsoft.GatherND")
def gather_nd_shapes(node: Node) -> Sequence[Tensor]:
    table, (*picked, indexed) = node.input(0), node.input(1).shape
    return [tensor(table.dtype, (*picked, *table.shape[indexed:]))]


@rule("GatherND", "com.microsoft.GatherND")
def gather_nd(node: Node) -> Work:
    indexed = node.attrs.get("batch_dims", 0) + node.input(1).shape[-1]
    return _gathering(node, prod(node.input(0).shape[indexed:]))


@shape_rule("Compress")
def compress_shapes(node: Node) -> list[Tensor]:
    x, condition = node.input(0), node.input(1)
    if condition.value is not None:
        return [tensor(x.dtype, most_kept(node, int(np.count_nonzero(condition.value)))[0])]
    raise NeedsValue([tensor(x.dtype, most_kept(node, condition.size)[0])])


@rule("Compress")
def compress(node: Node) -> Work:
    return gather(node) if "axis" in node.attrs else gather_elements(node)


@shape_rule("com.microsoft.GatherBlockQuantized")
def gather_block_quantized_shapes(node: Node) -> Sequence[Tensor]:
    table = node.input(0)
    shape = list(table.shape)
    if table.dtype == "uint8":
        shape[node.attrs.get("quantize_axis", 1)] *= 8 // node.attrs.get("bits", 4)
    axis = node.attrs.get("gather_axis", 0) % len(shape)
    shape[axis : axis + 1] = node.input(1).shape
    return [tensor(node.input(2).dtype, tuple(shape))]


@rule("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(node: Node) -> Work:
    """Reads the chosen rows of the packed table and of its scales, and widens them."""
    table, indices, result = node.input(0), node.input(1), node.outputs[0]
    axis = checked_axis(node.attrs.get("gather_axis", 0), table.shape)
    rows = max(table.shape[axis], 1)
    chosen = {i: t.bytes * indices.size // rows for i, t in enumerate(node.inputs) if t and i != 1}
    return work(
        node,
        Kind.GATHER,
        DEQUANTIZE.times(result.size),
        partial=chosen,
        dtype=result.dtype,
        weight_dtype=f"int{node.attrs.get('bits', 4)}" if table.dtype == "uint8" else table.dtype,
        row=prod(result.shape[axis + len(indices.shape) :]),
    )


@rule("Scatter", "ScatterElements", "ScatterND")
def scatter(node: Node) -> Work:
    """Copies the data, then writes the updates into the copy."""
    updates = node.input(2)
    combining = node.attrs.get("reduction", "none") != "none"
    row = prod(node.input(0).shape[node.input(1).shape[-1] :]) if node.op == "ScatterND" else 1
    return work(
        node, Kind.GATHER, Ops(updates.size * combining), row=row, in_place=True, traits=[Trait.SCATTER]
    )


@shape_rule("com.microsoft.NGramRepeatBlock")
def blocked_scores_shapes(node: Node) -> Sequence[Tensor]:
    return [tensor(node.input(1).dtype, node.input(1).shape)]


@rule("com.microsoft.NGramRepeatBlock")
def block_repeats(node: Node) -> Work:
    """Compares each run of tokens with the last one, and strikes scores out of a copy."""
    compares = Ops(node.input(0).size * node.attrs["ngram_size"])
    return work(node, Kind.COPY, compares, dtype=node.input(1).dtype, in_place=True)


@rule("TensorScatter")
def update_cache(node: Node) -> Work:
    """Meant to run in place on a KV cache, so only the update is written."""
    update = node.input(1)
    return work(
        node,
        Kind.GATHER,
        partial={0: 0},
        writes=(bytes_of(update.size, node.outputs[0].dtype),),
        elements=update.size,
        row=prod(update.shape[axis_of(node, -2) :]),
        in_place=True,
        traits=[Trait.SCATTER],
    )


@shape_rule("MaxUnpool")
def max_unpool_shapes(node: Node) -> list[Tensor]:
    """onnx's inference ignores the value of `output_shape`."""
    x, stated = node.input(0), node.ints(2)
    if stated is not None:
        return [tensor(x.dtype, stated)]
    ((_, shape),) = infer_with_onnx(Node(node.op, "", node.opset, node.attrs, node.inputs[:2]), 1)
    default = [tensor(x.dtype, tuple(size or 1 for size in shape or x.shape))]
    if node.optional(2):
        raise NeedsValue(default)
    return default


@rule("MaxUnpool", "Col2Im")
def spread(node: Node) -> Work:
    additions = node.input(0).size if node.op == "Col2Im" else 0
    return work(node, Kind.GATHER, Ops(additions), row=1, traits=[Trait.SCATTER])


@rule("NegativeLogLikelihoodLoss")
def negative_log_likelihood(node: Node) -> Work:
    picked = node.input(1).size
    read = {0: share(node.input(0), picked)}
    return work(node, Kind.GATHER, Ops(2 * picked), partial=read, elements=picked, row=1)
