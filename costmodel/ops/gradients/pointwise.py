"""Gradients of arithmetic and activations. The caller sums what was broadcast, and casts what was widened."""

from costmodel.ir.node import Node
from costmodel.ir.step import Step, Value, made_constant, scalar
from costmodel.ir.tensor import tensor
from costmodel.ir.work import Work
from costmodel.ops.counting import ACTIVATIONS, Ops, contrib
from costmodel.ops.elementwise import mapping
from costmodel.ops.rules import Emit, gradient, rule

RSQRT = "costmodel.Rsqrt"
#: The activations whose slope follows from their result, so that their operand need not be kept.
_FROM_RESULT = {"Relu": Ops(1), "Sigmoid": Ops(3), "Tanh": Ops(3)}
_FROM_OPERAND = {
    op: ops.plus(Ops(3)) if ops.special else ops for op, ops in ACTIVATIONS.items() if op not in _FROM_RESULT
}
_SLOPES = {**_FROM_RESULT, **_FROM_OPERAND, "Dropout": Ops(2)}
#: PyTorch has no backward kernel for these, but a formula: so many kernels on the operand, then a product.
_FORMULAS = {
    "Abs": ("Sign",),
    "Acos": ("Mul", "Neg", "Add", "Sqrt", "Neg"),
    "Acosh": ("Mul", "Sub", "Sqrt"),
    "Asin": ("Mul", "Neg", "Add", "Sqrt"),
    "Asinh": ("Mul", "Add", "Sqrt"),
    "Atan": ("Mul", "Add"),
    "Atanh": ("Mul", "Sub"),
    "Cos": ("Sin", "Neg"),
    "Cosh": ("Sinh",),
    "Erf": ("Mul", "Neg", "Exp", "Mul"),
    "Log": (),
    "Log1p": ("Add",),
    "Sin": ("Cos",),
    "Sinh": ("Cosh",),
}
#: And these on the result.
_FORMULAS_OF_RESULT = {
    "Exp": (),
    "Expm1": ("Add",),
    "Reciprocal": ("Mul", "Neg"),
    "Sqrt": ("Mul",),
    "Tan": ("Mul", "Add"),
    RSQRT: ("Mul", "Mul"),
}


@rule(*(f"costmodel.{op}Backward" for op in _SLOPES))
def slope(node: Node) -> Work:
    return mapping(node, _SLOPES[node.op.removesuffix("Backward")], dtype=node.outputs[0].dtype)


@rule(RSQRT)
def inverse_root(node: Node) -> Work:
    return mapping(node, Ops(0, 1))


def number_like(value: Value) -> Value:
    """A Python number among a kernel's operands."""
    return made_constant("number", value.tensor.dtype, ())


def _chain(emit: Emit, value: Value, ops: tuple[str, ...]) -> Value:
    for op in ops:
        operands = (value, number_like(value)) if op in ("Add", "Sub", "Mul") else (value,)
        value = emit(op, *operands, like=value)
    return value


@gradient(*_FROM_RESULT)
def from_result(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    return emit(f"costmodel.{step.op}Backward", step.output, of_result, like=of_result)


@gradient(*(op for op in _FROM_OPERAND if op != "PRelu"))
def from_operand(emit: Emit, step: Step, slot: int, of_result: Value) -> Value | None:
    """Clip's bounds are settings."""
    return None if slot else emit(f"costmodel.{step.op}Backward", of_result, step.input(0), like=of_result)


@gradient(*contrib("Gelu FastGelu BiasGelu QuickGelu"), "PRelu")
def with_learnt_operand(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    """One kernel serves both operands."""
    op = "costmodel.PReluBackward" if step.op == "PRelu" else "costmodel.GeluBackward"
    return emit.once(op, of_result, *filter(None, step.inputs), like=of_result)


@gradient(*_FORMULAS, *_FORMULAS_OF_RESULT)
def by_formula(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    saved = step.input(0) if step.op in _FORMULAS else step.output
    factor = _chain(emit, saved, {**_FORMULAS, **_FORMULAS_OF_RESULT}[step.op])
    return emit("Mul", of_result, factor, like=of_result)


@gradient("Ceil", "Floor", "Round", "Sign", "Bernoulli", "RandomNormalLike", "RandomUniformLike", "EyeLike")
def flat(emit: Emit, step: Step, slot: int, of_result: Value) -> None:
    return None


@gradient("Add", "Sum", "Cast", "CastLike", "Mod", "com.microsoft.BiasAdd")
def passed_on(emit: Emit, step: Step, slot: int, of_result: Value) -> Value | None:
    return None if slot and step.op in ("CastLike", "Mod") else of_result


@gradient("Sub", "Neg")
def negated(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    return of_result if step.op == "Sub" and not slot else emit("Neg", of_result, like=of_result)


@gradient("Mean", "Scale", "Affine")
def scaled(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    return _chain(emit, of_result, ("Mul",))


@gradient("Mul")
def product(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    return emit("Mul", of_result, step.input(1 - slot), like=of_result)


@gradient("Div")
def quotient(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    """The divisor's is -gradient * ((dividend / divisor) / divisor)."""
    dividend, divisor = step.input(0), step.input(1)
    if not slot:
        return emit("Div", of_result, divisor, like=of_result)
    ratio = emit("Div", emit("Div", dividend, divisor, like=of_result), divisor, like=of_result)
    return emit("Mul", emit("Neg", of_result, like=of_result), ratio, like=of_result)


@gradient("Pow")
def power(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    """gradient * (n * x ** (n - 1)); the exponent's is gradient * (result * log(x))."""
    base, exponent = step.input(0), step.input(1)
    if slot:
        factor = emit("Mul", step.output, emit("Log", base, like=base), like=of_result)
    else:
        multiplied_out = scalar(exponent) in (2, 3)
        operands = (base, number_like(base) if multiplied_out else exponent)
        factor = _chain(emit, emit("Mul" if multiplied_out else "Pow", *operands, like=of_result), ("Mul",))
    return emit("Mul", of_result, factor, like=of_result)


@gradient("Where")
def selected(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    return emit("Where", step.input(0), of_result, number_like(of_result), like=of_result)


@gradient("Max", "Min")
def extreme(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    other = step.input(slot - 1)
    chosen = emit("Greater", step.input(slot), other, like=tensor("bool", of_result.tensor.shape))
    return emit("Where", chosen, of_result, number_like(of_result), like=of_result)


@gradient("Dropout")
def dropped(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    """CUDA's kernel keeps a byte for each element. The CPU's multiplies by noise, and keeps that."""
    if step.ints(2) != (1,):
        return of_result
    result = step.output.tensor
    mask = emit.saved("mask", tensor(result.dtype if emit.on_cpu else "bool", result.shape))
    return emit("costmodel.DropoutBackward", of_result, mask, like=of_result)


@gradient("RotaryEmbedding", *contrib("RotaryEmbedding MRotaryEmbedding"))
def rotated_back(emit: Emit, step: Step, slot: int, of_result: Value) -> Value | None:
    return None if slot else emit(step.op, of_result, *step.inputs[1:], like=of_result, **step.attrs)
