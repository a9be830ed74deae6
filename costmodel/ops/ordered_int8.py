"""onnxruntime's QOrdered operators: int8 throughout, in cuBLASLt's layouts, which keep the logical shapes."""

from collections.abc import Sequence
from math import prod

from costmodel.ir.node import Node
from costmodel.ir.tensor import NAMES, Tensor, tensor
from costmodel.ir.work import Gemm, Kind, Trait, Work
from costmodel.ops.attention import attending
from costmodel.ops.attention_sizes import HeadSizes, per_head
from costmodel.ops.counting import (
    ACTIVATIONS,
    DEQUANTIZE,
    QUANTIZE,
    Ops,
    axis_of,
    contrib,
    same_shape,
    traits_where,
    work,
)
from costmodel.ops.elementwise import dequantize, mapping, quantize
from costmodel.ops.matmul import gemm_of, product_shape
from costmodel.ops.rules import rule, shape_rule

_REQUANTIZE = DEQUANTIZE.plus(QUANTIZE)
#: The value of `order_B` with which the second matrix is stored column by column.
_ORDER_COL = 0


@shape_rule("com.microsoft.QuantizeWithOrder", "com.microsoft.DequantizeWithOrder")
def converted_shapes(node: Node) -> Sequence[Tensor]:
    return [tensor(NAMES[node.attrs["to"]] if "to" in node.attrs else "int8", node.input(0).shape)]


rule("com.microsoft.QuantizeWithOrder")(quantize)
rule("com.microsoft.DequantizeWithOrder")(dequantize)
shape_rule(*contrib("QOrderedGelu QOrderedLayerNormalization"))(same_shape)


@rule("com.microsoft.QOrderedGelu")
def ordered_gelu(node: Node) -> Work:
    return mapping(node, ACTIVATIONS["Gelu"].plus(_REQUANTIZE), [node.input(0)], [Trait.QUANTIZED])


@rule("com.microsoft.QOrderedLayerNormalization")
def ordered_layer_norm(node: Node) -> Work:
    source, axis, bias = node.input(0), axis_of(node, -1), node.optional(3)
    ops = Ops(6 + bool(bias)).plus(_REQUANTIZE).times(source.size).plus(Ops(0, prod(source.shape[:axis])))
    traits = traits_where({Trait.QUANTIZED: True, Trait.BIAS: bias})
    return work(node, Kind.NORM, ops, row=prod(source.shape[axis:]), in_place=True, traits=traits)


@shape_rule("com.microsoft.QOrderedMatMul")
def ordered_product_shapes(node: Node) -> Sequence[Tensor]:
    return [tensor("int8", product_shape(node.input(0).shape, node.input(2).shape))]


@rule("com.microsoft.QOrderedMatMul")
def ordered_matmul(node: Node) -> Work:
    bias, added = node.optional(5), node.optional(6)
    ops = QUANTIZE.plus(Ops(bool(bias) + 2 * bool(added))).times(node.outputs[0].size)
    transposed = node.attrs.get("order_B") == _ORDER_COL
    traits = traits_where({Trait.QUANTIZED: True, Trait.BIAS: bias, Trait.TRANSPOSED_B: transposed})
    return work(
        node, Kind.GEMM, ops, gemms=(gemm_of(node.input(0).shape, node.input(2).shape),), traits=traits
    )


@shape_rule("com.microsoft.QOrderedAttention")
def ordered_attention_shapes(node: Node) -> Sequence[Tensor]:
    return [tensor("int8", product_shape(node.input(0).shape, node.input(7).shape))]


@rule("com.microsoft.QOrderedAttention")
def ordered_attention(node: Node) -> Work:
    """Operands 5 to 7 project the input to queries, keys and values."""
    (batch, length, width), heads, past = node.input(0).shape, node.attrs["num_heads"], node.optional(18)
    query, key, value = (node.input(index).shape[-1] for index in (5, 6, 7))
    keys = length + (past.shape[-2] if past else 0)
    sizes = HeadSizes(
        batch, heads, heads, length, length, keys, per_head(query, heads), per_head(value, heads)
    )
    projection = Gemm(batch * length, query + key + value, width)
    masked = node.optional(17) or node.optional(19)
    traits = traits_where({Trait.QUANTIZED: True, Trait.BIAS: True, Trait.MASK: masked, Trait.KV_CACHE: past})
    projected = projection.m * projection.n
    causal, rescaling = bool(node.attrs.get("unidirectional")), QUANTIZE.plus(Ops(1)).times(projected)
    return attending(node, sizes, causal, traits, rescaling, (projection,), workspace_bytes=projected)
