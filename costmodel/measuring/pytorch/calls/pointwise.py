"""Elementwise operators and reductions."""

from functools import partial, reduce
from typing import Any

from costmodel.ir.node import Node
from costmodel.measuring.pytorch.calls.table import (
    Call,
    known_ints,
    known_number,
    optional_ints,
    torch_dtype,
    translates,
)

#: Functions of `torch`, or else of `torch.nn.functional`, that take the operands as they are.
_DIRECT = {
    op: op.lower()
    for op in str.split(
        """Abs Add Ceil Cos Erf Exp Floor Log MatMul Mul Neg Pow Reciprocal Relu Round Sigmoid Sign Sin Sqrt
        Sub Tanh Where HardSwish Mish Softplus Less Greater IsNaN Selu Softsign"""
    )
} | {
    "And": "logical_and",
    "Equal": "eq",
    "GreaterOrEqual": "ge",
    "LessOrEqual": "le",
    "Xor": "logical_xor",
    "Not": "logical_not",
    "Or": "logical_or",
    "Swish": "silu",
}
_REDUCTIONS = {"ReduceMean": "mean", "ReduceSum": "sum", "ReduceMax": "amax", "ReduceMin": "amin"}


@translates(*_DIRECT)
def direct(torch: Any, node: Node) -> Call:
    name = _DIRECT[node.op]
    call: Call = getattr(torch, name, None) or getattr(torch.nn.functional, name)
    return call


@translates("Div")
def divide(torch: Any, node: Node) -> Call:
    rounding = "trunc" if "int" in node.input(0).dtype else None
    return lambda x, y: torch.div(x, y, rounding_mode=rounding)


@translates("Gelu")
def gelu(torch: Any, node: Node) -> Call:
    approximate = node.attrs.get("approximate", "none")
    return lambda x: torch.nn.functional.gelu(x, approximate=approximate)


@translates("LeakyRelu", "Elu")
def sloped(torch: Any, node: Node) -> Call:
    name, default = ("elu", 1.0) if node.op == "Elu" else ("leaky_relu", 0.01)
    function, alpha = getattr(torch.nn.functional, name), node.attrs.get("alpha", default)
    return lambda x: function(x, alpha)


@translates("HardSigmoid")
def hard_sigmoid(torch: Any, node: Node) -> Call:
    """PyTorch's slope is fixed at 1/6; the kernel costs the same."""
    return lambda x: torch.nn.functional.hardsigmoid(x)


@translates("Clip")
def clip(torch: Any, node: Node) -> Call:
    low, high = known_number(node, 1, "min"), known_number(node, 2, "max")
    return lambda x, *_: torch.clamp(x, low, high)


@translates("Cast", "CastLike")
def cast(torch: Any, node: Node) -> Call:
    dtype = torch_dtype(torch, node.outputs[0].dtype)
    return lambda x, *_: x.to(dtype)


@translates("Sum", "Max", "Min")
def variadic(torch: Any, node: Node) -> Call:
    function = getattr(torch, {"Sum": "add", "Max": "maximum", "Min": "minimum"}[node.op])
    return lambda *operands: reduce(function, operands)


@translates("Mod")
def remainder(torch: Any, node: Node) -> Call:
    call: Call = torch.fmod if node.attrs.get("fmod") else torch.remainder
    return call


@translates("PRelu")
def prelu(torch: Any, node: Node) -> Call:
    return lambda x, slope: torch.prelu(x, slope.flatten())


@translates("Trilu")
def triangle(torch: Any, node: Node) -> Call:
    function, (diagonal,) = (
        torch.triu if node.attrs.get("upper", 1) else torch.tril,
        optional_ints(node, 1, "", (0,)),
    )
    return lambda x, *_: function(x, diagonal)


@translates(*_REDUCTIONS)
def reduction(torch: Any, node: Node) -> Call:
    function, keep = getattr(torch, _REDUCTIONS[node.op]), bool(node.attrs.get("keepdims", 1))
    axes = optional_ints(node, 1, "axes", tuple(range(len(node.input(0).shape))))
    return lambda x, *_: function(x, axes, keepdim=keep)


@translates("ReduceL2")
def length(torch: Any, node: Node) -> Call:
    axes, keep = optional_ints(node, 1, "axes", ()) or None, bool(node.attrs.get("keepdims", 1))
    return lambda x, *_: torch.linalg.vector_norm(x, dim=axes, keepdim=keep)


@translates("ArgMax", "ArgMin")
def position(torch: Any, node: Node) -> Call:
    keep = bool(node.attrs.get("keepdims", 1))
    return partial(getattr(torch, node.op.lower()), dim=node.attrs.get("axis", 0), keepdim=keep)


@translates("TopK")
def top(torch: Any, node: Node) -> Call:
    (count,), axis = known_ints(node, 1, "k"), node.attrs.get("axis", -1)
    return lambda x, *_: torch.topk(x, count, axis, bool(node.attrs.get("largest", 1)))


@translates("CumSum")
def running_sum(torch: Any, node: Node) -> Call:
    if node.attrs.get("exclusive") or node.attrs.get("reverse"):
        raise ValueError("PyTorch sums only forwards and inclusively")
    (axis,) = known_ints(node, 1)
    return lambda x, _: torch.cumsum(x, axis, dtype=x.dtype)
