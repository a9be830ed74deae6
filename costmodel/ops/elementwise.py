"""Operators that map each element on its own: arithmetic, activations, casts and quantising."""

from collections.abc import Sequence
from typing import Any

from costmodel.common.caveats import Caveat
from costmodel.ir.node import Node
from costmodel.ir.tensor import Shape, Tensor, tensor
from costmodel.ir.work import Kind, Trait, Work
from costmodel.ops.counting import (
    ACTIVATIONS,
    DEQUANTIZE,
    QUANTIZE,
    TANH_GELU,
    Ops,
    broadcast,
    contrib,
    first_only,
    same_shape,
    traits_where,
    unless_known,
    work,
)
from costmodel.ops.movement import view
from costmodel.ops.onnx_reference import infer_with_onnx
from costmodel.ops.rules import rule, shape_rule

_SIMPLE = (
    "Abs Add And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Equal Floor Greater GreaterOrEqual "
    "IsInf IsNaN Less LessOrEqual Mul Neg Not Or Round Sign Sub Xor"
)
_SPECIAL = (
    "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Log Log1p Mod Reciprocal Sin Sinh Sqrt Tan"
)
_ADD = Ops(1)
_PER_ELEMENT = {
    **dict.fromkeys(_SIMPLE.split(), Ops(1)),
    **dict.fromkeys(_SPECIAL.split(), Ops(0, 1)),
    **{op: ops for op, ops in ACTIVATIONS.items() if op not in ("Gelu", "Clip")},
    "Div": Ops(1),
    "Scale": Ops(1),
    "Affine": Ops(2),
    "ImageScaler": Ops(2),
    "ScaledTanh": Ops(2, 1),
    "ParametricSoftplus": Ops(3, 2),
    "SwiGLU": ACTIVATIONS["Swish"].plus(_ADD),
    "com.microsoft.SwiGLU": ACTIVATIONS["Swish"].plus(_ADD),
    **dict.fromkeys(contrib("ComplexMul ComplexMulConj"), Ops(3)),
    "com.microsoft.Gelu": ACTIVATIONS["Gelu"],
    "com.microsoft.BiasGelu": ACTIVATIONS["Gelu"].plus(_ADD),
    "com.microsoft.QuickGelu": Ops(4, 1),
    "com.microsoft.BiasAdd": Ops(2),
    # Two biases, and a GELU of one half that gates the other.
    "com.microsoft.BiasSplitGelu": ACTIVATIONS["Gelu"].plus(Ops(3)),
}
#: Positions of the operands that hold data; the others are their scales and zero points.
_QUANTIZED_OPERANDS = {
    "com.microsoft.QLinearAdd": (0, 3),
    "com.microsoft.QLinearMul": (0, 3),
    "com.microsoft.QLinearLeakyRelu": (0,),
    "com.microsoft.QLinearSigmoid": (0,),
    "com.microsoft.QLinearWhere": (1, 4),
}


def _broadcast_run(shapes: Sequence[Shape], result: Shape) -> int:
    """The innermost elements over which each operand either advances or stands still."""
    run, pattern = 1, None
    for back, size in enumerate(reversed(result), start=1):
        if size == 1:
            continue
        advancing = [back <= len(shape) and shape[-back] != 1 for shape in shapes]
        if pattern not in (None, advancing):
            break
        run, pattern = run * size, advancing
    return run


def mapping(
    node: Node,
    each: Ops,
    operands: Sequence[Tensor | None] | None = None,
    traits: Sequence[Trait] = (),
    **fields: Any,
) -> Work:
    """`each` for every output element. `operands` are those that broadcast; by default, all."""
    result = node.outputs[0]
    present = [operand for operand in (node.inputs if operands is None else operands) if operand]
    stretched = any(1 < operand.size < result.size for operand in present)
    scalar = any(operand.size == 1 < result.size for operand in present)
    defaults: dict[str, Any] = {
        "row": _broadcast_run([operand.shape for operand in present], result.shape) if stretched else 0,
        "in_place": True,
    }
    return work(
        node,
        Kind.ELEMENTWISE,
        each.times(result.size),
        traits=[*traits, *traits_where({Trait.BROADCAST: stretched, Trait.SCALAR: scalar})],
        **(defaults | fields),
    )


@shape_rule("com.microsoft.BiasSplitGelu")
def halved_shapes(node: Node) -> Sequence[Tensor]:
    source = node.input(0)
    return [tensor(source.dtype, (*source.shape[:-1], source.shape[-1] // 2))]


@shape_rule("GreaterOrEqual", "LessOrEqual")
def comparison_shapes(node: Node) -> list[Tensor]:
    """Defined only as functions before opset 16."""
    as_less = Node("Less", "", 13, {}, node.inputs)
    ((_, shape),) = infer_with_onnx(as_less, 1)
    return [tensor("bool", tuple(size or 0 for size in shape or ()))]


# Experiments of opsets 7 to 9 are in the standard's domain, but not in the standard.
shape_rule("Affine", "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh")(same_shape)
shape_rule(*contrib("BiasAdd BiasGelu FastGelu Gelu QuickGelu QLinearLeakyRelu QLinearSigmoid"))(same_shape)


@rule(*_PER_ELEMENT)
def fixed_cost(node: Node) -> Work:
    return mapping(node, _PER_ELEMENT[node.qualified_op])


@rule("Clip")
def clip(node: Node) -> Work:
    """The bounds are settings, whether they come as attributes or as operands."""
    source = node.input(0)
    return mapping(node, ACTIVATIONS["Clip"], [source], partial=first_only(node, source.bytes))


@rule("Where")
def where(node: Node) -> Work:
    return mapping(node, Ops(1), dtype=node.outputs[0].dtype)


@rule("Sum", "Max", "Min", "Mean")
def variadic(node: Node) -> Work:
    return mapping(node, Ops(len(node.inputs) - (node.op != "Mean")))


@rule("Pow")
def power(node: Node) -> Work:
    """Runtimes multiply out a square or a cube."""
    exponent = node.input(1).value if node.input(1).size == 1 else None
    if exponent is not None and exponent.item() in (2, 3):
        return mapping(node, Ops(int(exponent.item()) - 1))
    return mapping(node, Ops(1, 2))


@rule("Gelu", "GeGLU")
def gelu(node: Node) -> Work:
    each = TANH_GELU if node.attrs.get("approximate") == "tanh" else ACTIVATIONS["Gelu"]
    return mapping(node, each.plus(Ops(node.op == "GeGLU")))


@rule("com.microsoft.FastGelu")
def fast_gelu(node: Node) -> Work:
    return mapping(node, TANH_GELU.plus(Ops(node.optional(1) is not None)))


@shape_rule("CastLike")
def cast_like_shapes(node: Node) -> list[Tensor]:
    return [tensor(node.input(1).dtype, node.input(0).shape)]


@rule("Cast", "CastLike")
def cast(node: Node) -> Work:
    source = node.input(0)
    if source.dtype == node.outputs[0].dtype:
        return view(node)
    return mapping(node, Ops(1), [source], [Trait.CAST], partial=first_only(node, source.bytes))


@shape_rule("Dropout")
def dropout_shapes(node: Node) -> list[Tensor]:
    """Before opset 10 the mask has the input's type, and onnx infers nothing for it."""
    x = node.input(0)
    return [tensor(x.dtype, x.shape), tensor("bool" if node.opset >= 10 else x.dtype, x.shape)]


@rule("Dropout")
def dropout(node: Node) -> Work:
    """Nothing at inference; in training mode a draw, a compare and a multiply."""
    if node.ints(2) == (1,):
        return mapping(node, Ops(2, 1), [node.input(0)])
    return view(node)._replace(caveats=_inference_assumed(node, 2))


def _inference_assumed(node: Node, mode: int) -> tuple[Caveat, ...]:
    return unless_known(node, mode, "training_mode", "is counted as at inference")


@shape_rule("com.microsoft.BiasDropout")
def bias_dropout_shapes(node: Node) -> Sequence[Tensor]:
    return [*same_shape(node), tensor("bool", node.input(0).shape)]


@rule("com.microsoft.BiasDropout")
def bias_dropout(node: Node) -> Work:
    each = Ops(1 + bool(node.optional(2))).plus(Ops(2, 1).times(node.ints(4) == (1,)))
    return mapping(node, each, node.inputs[:3], caveats=_inference_assumed(node, 4))


shape_rule("com.microsoft.GatedAdd")(same_shape)


@rule("com.microsoft.GatedAdd")
def gated_add(node: Node) -> Work:
    """x + y * gate, with one gate a row. Given a weight, that gate is the sigmoid of a dot product."""
    source, gate = node.input(0), node.input(2)
    if gate.shape[:-1] != source.shape[:-1]:
        raise ValueError(f"its gate {list(gate.shape)} does not fit its input {list(source.shape)}")
    gates = tensor(gate.dtype, (*gate.shape[:-1], 1))
    added = mapping(node, Ops(2), [source, node.input(1), gates])
    if node.optional(3) is None:
        return added
    ops = ACTIVATIONS["Sigmoid"].times(gates.size).plus(Ops(2 * gate.size + added.simple_ops))
    return added._replace(simple_ops=ops.simple, special_ops=ops.special)


@shape_rule("com.microsoft.LinearAttentionGate")
def linear_attention_gate_shapes(node: Node) -> Sequence[Tensor]:
    """The decay, and the update rate."""
    return [*same_shape(node)] * 2


@rule("com.microsoft.LinearAttentionGate")
def linear_attention_gate(node: Node) -> Work:
    rate = ACTIVATIONS["Sigmoid"].times(len(node.outputs) - 1)
    return mapping(node, ACTIVATIONS["Softplus"].plus(Ops(2)).plus(rate))


@shape_rule("com.microsoft.SwiGLU")
def swiglu_shapes(node: Node) -> Sequence[Tensor]:
    return same_shape(node) if node.optional(1) else halved_shapes(node)


@shape_rule(*contrib("ComplexMul ComplexMulConj"))
def complex_product_shapes(node: Node) -> Sequence[Tensor]:
    return [tensor(node.input(0).dtype, broadcast(node.input(0).shape, node.input(1).shape))]


@shape_rule("com.microsoft.QuantizeLinear")
def quantize_shapes(node: Node) -> Sequence[Tensor]:
    zero_point = node.optional(2)
    return [tensor(zero_point.dtype if zero_point else "uint8", node.input(0).shape)]


@rule("QuantizeLinear", "com.microsoft.QuantizeLinear", "Pack")
def quantize(node: Node) -> Work:
    size = node.input(0).size
    return work(node, Kind.ELEMENTWISE, QUANTIZE.times(size), elements=size, traits=[Trait.CAST])


@rule("DynamicQuantizeLinear")
def dynamic_quantize(node: Node) -> Work:
    """One pass finds the range and a second quantises."""
    ops = QUANTIZE.plus(Ops(2)).times(node.input(0).size)
    return work(node, Kind.ELEMENTWISE, ops, traits=[Trait.CAST, Trait.DYNAMIC_QUANTIZATION])


@shape_rule("com.microsoft.DequantizeLinear")
def dequantize_shapes(node: Node) -> Sequence[Tensor]:
    return [tensor(node.input(1).dtype, node.input(0).shape)]


@rule("DequantizeLinear", "com.microsoft.DequantizeLinear", "DequantizePacked", "Unpack")
def dequantize(node: Node) -> Work:
    result = node.outputs[0]
    return work(
        node, Kind.ELEMENTWISE, DEQUANTIZE.times(result.size), dtype=result.dtype, traits=[Trait.CAST]
    )


@shape_rule("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def quantized_pair_shapes(node: Node) -> Sequence[Tensor]:
    return [tensor(node.input(0).dtype, broadcast(node.input(0).shape, node.input(3).shape))]


@shape_rule("com.microsoft.QLinearWhere")
def quantized_where_shapes(node: Node) -> Sequence[Tensor]:
    return [tensor(node.input(1).dtype, broadcast(*(node.input(index).shape for index in (0, 1, 4))))]


@rule(*_QUANTIZED_OPERANDS)
def quantized_mapping(node: Node) -> Work:
    """A function of one byte is a table look-up; two operands are widened, combined and narrowed."""
    operands = [node.input(index) for index in _QUANTIZED_OPERANDS[node.qualified_op]]
    each = Ops(1) if len(operands) == 1 else DEQUANTIZE.times(2).plus(_ADD).plus(QUANTIZE)
    return mapping(node, each, operands, [Trait.QUANTIZED], dtype=node.outputs[0].dtype)


@rule("Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def draw(node: Node) -> Work:
    """A draw counts as one special operation; a normal one also needs a logarithm and a sine."""
    result = node.outputs[0]
    each = Ops(2, 3) if "Normal" in node.op else Ops(2, 1)
    unread = {} if node.op == "Bernoulli" else {0: 0}
    return work(node, Kind.ELEMENTWISE, each.times(result.size), partial=unread, dtype=result.dtype)
