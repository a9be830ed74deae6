"""Matrix products: plain, fused, quantised, with packed weights, and by experts."""

from collections.abc import Sequence
from math import prod
from typing import Any

from costmodel.ir.node import Node
from costmodel.ir.tensor import NAMES, Shape, Tensor, tensor
from costmodel.ir.work import Gemm, Kind, Trait, Work
from costmodel.ops.counting import (
    ACTIVATIONS,
    DEQUANTIZE,
    NO_OPS,
    QUANTIZE,
    TANH_GELU,
    Ops,
    broadcast,
    contrib,
    fused_activation,
    product_types,
    rough,
    same_shape,
    traits_where,
    work,
)
from costmodel.ops.rules import rule, shape_rule

_INT8: dict[str, Any] = {"dtype": "int8", "weight_dtype": None}


def product_shape(left: Shape, right: Shape) -> Shape:
    """The shape of numpy's `left @ right`."""
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ValueError(f"the inner sizes of {list(left)} and {list(right)} do not match")
    columns = right[-1:] if len(right) > 1 else ()
    return (*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns)


def oriented(node: Node, shape: Shape, side: str) -> Shape:
    """Operand "A" or "B" of a product, after the transposes that the node's attributes ask for."""
    if len(shape) < 2:
        return shape
    if node.attrs.get(f"transBatch{side}"):
        shape = (*shape[1:-1], shape[0], shape[-1])
    return (*shape[:-2], shape[-1], shape[-2]) if node.attrs.get(f"trans{side}") else shape


def gemm_of(left: Shape, right: Shape) -> Gemm:
    """The sizes of numpy's `left @ right`. A right operand that the batch shares makes one tall product."""
    result = product_shape(left, right)
    m = left[-2] if len(left) > 1 else 1
    n = right[-1] if len(right) > 1 else 1
    batch = prod(result[: len(result) - (len(left) > 1) - (len(right) > 1)])
    if prod(right[:-2]) == 1:
        return Gemm(batch * m, n, left[-1])
    return Gemm(m, n, left[-1], batch)


def _product(
    node: Node,
    right: Tensor,
    bias: Tensor | None = None,
    each: Ops = NO_OPS,
    traits: Sequence[Trait] = (),
    **fields: Any,
) -> Work:
    """Operand 0 times `right`, as the node's attributes orient them, then `each` on every result."""
    left, result = node.input(0), node.outputs[0]
    _check_bias(bias, result.shape)
    activation = fused_activation(node)
    each = each.plus(activation).plus(Ops((bias is not None) + (node.attrs.get("alpha", 1) != 1)))
    described = traits_where(
        {
            Trait.BIAS: bias,
            Trait.ACTIVATION: any(activation),
            Trait.TRANSPOSED_A: node.attrs.get("transA"),
            Trait.TRANSPOSED_B: node.attrs.get("transB"),
        }
    )
    if "gemms" not in fields:
        fields["gemms"] = (gemm_of(oriented(node, left.shape, "A"), oriented(node, right.shape, "B")),)
    fields = product_types(left, right) | fields
    return work(node, Kind.GEMM, each.times(result.size), traits=[*traits, *described], **fields)


def _check_bias(bias: Tensor | None, result: Shape) -> None:
    if bias and any(a not in (1, b) for a, b in zip(bias.shape[::-1], result[::-1], strict=False)):
        raise ValueError(f"a bias of shape {list(bias.shape)} does not fit a product of shape {list(result)}")


def _product_shapes(node: Node, right: Tensor, dtype: str) -> Sequence[Tensor]:
    shape = product_shape(oriented(node, node.input(0).shape, "A"), oriented(node, right.shape, "B"))
    return [tensor(dtype, shape)]


@shape_rule("com.microsoft.FusedGemm", "com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
@shape_rule("com.microsoft.FusedMatMulActivation", "com.microsoft.GemmFastGelu")
@shape_rule("com.microsoft.DynamicQuantizeMatMul")
def fused_product_shapes(node: Node) -> Sequence[Tensor]:
    return _product_shapes(node, node.input(1), node.input(0).dtype)


@shape_rule("com.microsoft.GemmFloat8")
def float8_product_shapes(node: Node) -> Sequence[Tensor]:
    return _product_shapes(node, node.input(1), NAMES[node.attrs.get("dtype", 1)])


@rule("MatMul", "Gemm", "com.microsoft.FusedGemm", "com.microsoft.FusedMatMul")
@rule("com.microsoft.TransposeMatMul", "com.microsoft.FusedMatMulActivation", "com.microsoft.GemmFloat8")
def matmul(node: Node) -> Work:
    if node.attrs.get("beta") == 0:
        return _product(node, node.input(1), partial={2: 0})
    scaled_bias = node.optional(2) is not None and node.attrs.get("beta", 1) != 1
    return _product(node, node.input(1), node.optional(2), Ops(int(scaled_bias)))


@rule("com.microsoft.GemmFastGelu")
def gemm_fast_gelu(node: Node) -> Work:
    return _product(node, node.input(1), node.optional(2), TANH_GELU, [Trait.ACTIVATION])


@shape_rule("com.microsoft.MatMulInteger16")
def integer_product_shapes(node: Node) -> Sequence[Tensor]:
    unsigned = node.input(0).dtype == node.input(1).dtype == "uint16"
    return _product_shapes(node, node.input(1), "uint32" if unsigned else "int32")


@rule("MatMulInteger", "com.microsoft.MatMulInteger16")
def integer_matmul(node: Node) -> Work:
    return _product(node, node.input(1))


@rule("QLinearMatMul")
def quantized_matmul(node: Node) -> Work:
    return _product(node, node.input(3), each=QUANTIZE, traits=[Trait.QUANTIZED])


@shape_rule("com.microsoft.QGemm")
def quantized_gemm_shapes(node: Node) -> Sequence[Tensor]:
    zero_point = node.optional(8)
    return _product_shapes(node, node.input(3), zero_point.dtype if zero_point else "float32")


@rule("com.microsoft.QGemm")
def quantized_gemm(node: Node) -> Work:
    rescale = QUANTIZE if node.optional(7) else DEQUANTIZE
    return _product(node, node.input(3), node.optional(6), rescale, [Trait.QUANTIZED])


@shape_rule("com.microsoft.MatMulIntegerToFloat")
def integer_product_to_float_shapes(node: Node) -> Sequence[Tensor]:
    return _product_shapes(node, node.input(1), node.input(2).dtype)


@rule("com.microsoft.MatMulIntegerToFloat")
def integer_matmul_to_float(node: Node) -> Work:
    return _product(node, node.input(1), node.optional(6), DEQUANTIZE, [Trait.QUANTIZED])


@rule("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(node: Node) -> Work:
    traits = [Trait.QUANTIZED, Trait.DYNAMIC_QUANTIZATION]
    product = _product(node, node.input(1), node.optional(4), DEQUANTIZE, traits, **_INT8)
    size = node.input(0).size
    quantising = QUANTIZE.plus(Ops(2)).times(size)
    return product._replace(simple_ops=product.simple_ops + quantising.simple, workspace_bytes=size)


def _unpacked(node: Node) -> Shape:
    """The [k, n] matrix that a packed weight stands for."""
    if node.op.startswith("MatMulBlockQuantized"):
        columns, stored = node.input(1).shape
        return (2 * stored if "Fp4" in node.op else stored), columns
    sizes = node.attrs["K"], node.attrs["N"]
    return sizes if node.attrs.get("transB", 1) else sizes[::-1]


@shape_rule(*contrib("MatMulNBits MatMulBnb4 MatMulBlockQuantizedFp4Weight MatMulBlockQuantizedFp8Weight"))
def packed_product_shapes(node: Node) -> Sequence[Tensor]:
    left = node.input(0)
    return [tensor(left.dtype, product_shape(left.shape, _unpacked(node)))]


@rule("com.microsoft.MatMulNBits", "com.microsoft.MatMulBnb4")
def packed_matmul(node: Node) -> Work:
    """Weights are widened on the fly, which time models price from `weight_dtype`."""
    reordered = "is counted as if it had no g_idx, with which onnxruntime widens the whole weight on each run"
    return _product(
        node,
        node.input(1),
        node.optional(5),
        traits=[*traits_where({Trait.TRANSPOSED_B: node.attrs.get("transB", 1)}), *int8_compute(node)],
        gemms=(gemm_of(node.input(0).shape, _unpacked(node)),),
        weight_dtype=f"int{node.attrs.get('bits', 4)}",
        caveats=rough(node, reordered) if node.optional(4) else (),
    )


def int8_compute(node: Node) -> list[Trait]:
    return traits_where({Trait.INT8_COMPUTE: node.attrs.get("accuracy_level") == 4})


@rule(*contrib("MatMulBlockQuantizedFp4Weight MatMulBlockQuantizedFp8Weight"))
def block_scaled_matmul(node: Node) -> Work:
    """The weights are widened to the activations' type, even where those are first rounded to float8."""
    source, narrow = node.input(0), "Fp4" in node.op
    product = _product(
        node,
        node.input(1),
        node.optional(5 if narrow else 4),
        traits=[Trait.TRANSPOSED_B],
        gemms=(gemm_of(source.shape, _unpacked(node)),),
        weight_dtype="float4e2m1" if narrow else "float8e4m3fn",
    )
    rounding = QUANTIZE.plus(DEQUANTIZE).times(source.size if not narrow and node.optional(3) else 0)
    return product._replace(simple_ops=product.simple_ops + rounding.simple)


def _projection_widths(node: Node) -> list[int]:
    return [node.attrs[name] for name in (("N", "N") if node.op.endswith("Mlp") else ("Nq", "Nkv", "Nkv"))]


@shape_rule(*contrib("MatMulNBitsMlp MatMulNBitsQkv"))
def packed_projections_shapes(node: Node) -> Sequence[Tensor]:
    """The last output is the input with its residual added."""
    source, widths = node.input(0), _projection_widths(node)[node.op.endswith("Mlp") :]
    shapes = [product_shape(source.shape, (node.attrs["K"], width)) for width in widths]
    return [tensor(source.dtype, shape) for shape in (*shapes, source.shape)]


@rule(*contrib("MatMulNBitsMlp MatMulNBitsQkv"))
def packed_projections(node: Node) -> Work:
    """A residual and an RMS norm, then projections that each have weights, scales and a bias."""
    source, widths = node.input(0), _projection_widths(node)
    stacked = gemm_of(source.shape, (node.attrs["K"], sum(widths)))
    biased = sum(width for index, width in enumerate(widths) if node.optional(5 + 3 * index))
    ops = Ops(source.size * (bool(node.optional(1)) + 4 * bool(node.optional(2))) + stacked.m * biased)
    if gated := node.op.endswith("Mlp"):
        ops = ops.plus(ACTIVATIONS["Swish"].plus(Ops(1)).times(node.outputs[0].size))
    traits = traits_where({Trait.TRANSPOSED_B: True, Trait.BIAS: biased, Trait.ACTIVATION: gated})
    packing = f"int{node.attrs.get('bits', 4)}"
    return work(
        node, Kind.GEMM, ops, gemms=(stacked,), weight_dtype=packing, traits=traits + int8_compute(node)
    )


shape_rule("com.microsoft.Inverse")(same_shape)


@rule("Det", "com.microsoft.Inverse")
def factorise(node: Node) -> Work:
    """LU takes 2n^3/3 operations, and an inverse three times that."""
    matrices = node.input(0)
    operations = 2 * matrices.size * matrices.shape[-1] // (3 if node.op == "Det" else 1)
    return work(node, Kind.OTHER, Ops(operations), elements=matrices.size)


@shape_rule("com.microsoft.CDist")
def distances_shapes(node: Node) -> Sequence[Tensor]:
    left = node.input(0)
    return [tensor(left.dtype, product_shape(left.shape, node.input(1).shape[::-1]))]


@rule("com.microsoft.CDist")
def distances(node: Node) -> Work:
    (m, k), n = node.input(0).shape, node.input(1).shape[0]
    return work(node, Kind.GEMM, Ops(3 * m * n + 2 * (m + n) * k, m * n), gemms=(Gemm(m, n, k),))
