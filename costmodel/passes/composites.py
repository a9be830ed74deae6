"""Operators that exporters spell out as several, each written once as a pattern and a check.

A runtime that knows only some of the spellings adds a check of its own.
"""

from collections.abc import Callable
from math import pi, sqrt
from typing import NamedTuple

from costmodel.ir.node import op_names
from costmodel.ir.patterns import Constant, Either, Match, Operand, Pattern, Through, match
from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_NUMBER = Constant(single=True)


class Composite(NamedTuple):
    op: str
    #: The operators that it can end with, and its rarest one.
    ends: tuple[str, ...]
    needs: str
    #: It names its main step "main", and the tensor that it works on "x".
    pattern: Operand
    check: Callable[[Match], bool] = lambda found: True

    def at(
        self, program: Program, last: Step, known: Callable[[Match], bool] = lambda found: True, **how: bool
    ) -> Match | None:
        """The match that ends at `last`, in a spelling that is `known`. `how` is as for `match`."""
        return match(program, last, self.pattern, lambda found: self.check(found) and known(found), **how)


def _halved_gate(curve: Pattern) -> Either:
    """0.5 * x * (1 + curve), however it is bracketed."""
    gate = Pattern("Add", curve, 1.0)
    return Either(
        Pattern("Mul", Pattern("Mul", "x", 0.5, name="halved_input"), gate),
        Pattern("Mul", Pattern("Mul", "x", gate), 0.5),
        Pattern("Mul", "x", Pattern("Mul", gate, 0.5, name="halved_gate")),
    )


def _tanh_argument() -> Either:
    cubic, slope = 0.044715, sqrt(2 / pi)
    bracket = Pattern("Add", Pattern("Mul", Pattern("Mul", "x", cubic), "x"), 1.0)
    return Either(
        Pattern("Mul", Pattern("Add", "x", Pattern("Mul", Pattern("Pow", "x", 3.0), cubic)), slope),
        Pattern("Mul", Pattern("Mul", "x", slope), bracket),
    )


_OVER_ROOT_TWO = Either(Pattern("Div", "x", sqrt(2), name="divided"), Pattern("Mul", "x", sqrt(0.5)))
GELU = Composite("Gelu", ("Mul",), "Erf", _halved_gate(Pattern("Erf", _OVER_ROOT_TWO, name="main")))
TANH_GELU = Composite("Gelu", ("Mul",), "Tanh", _halved_gate(Pattern("Tanh", _tanh_argument(), name="main")))

#: x * sigmoid(alpha * x), which is SiLU without the factor.
_SIGMOID = Pattern("Sigmoid", Either("x", Pattern("Mul", "x", Constant("alpha", single=True))), name="main")
SWISH = Composite("Silu", ("Mul",), "Sigmoid", Pattern("Mul", "x", _SIGMOID))
SILU = SWISH._replace(check=lambda found: "alpha" not in found.values)
MISH = Composite(
    "Mish", ("Mul",), "Softplus", Pattern("Mul", "x", Pattern("Tanh", Pattern("Softplus", "x", name="main")))
)
HARD_SWISH = Composite(
    "HardSwish", ("Mul",), "HardSigmoid", Pattern("Mul", "x", Pattern("HardSigmoid", "x", name="main"))
)
_RELU6 = Pattern("Clip", Pattern("Add", "x", _NUMBER), name="main")
CLIPPED_HARD_SWISH = Composite(
    "HardSwish",
    ("Div", "Mul"),
    "Clip",
    Either(
        Pattern("Div", Pattern("Mul", "x", _RELU6), _NUMBER),
        Pattern("Mul", "x", Pattern("Div", _RELU6, _NUMBER)),
    ),
)
_ROOT = Pattern("Sqrt", "x", name="main")
RSQRT = Composite(
    "Rsqrt",
    ("Reciprocal", "Div"),
    "Sqrt",
    Either(Pattern("Reciprocal", _ROOT), Pattern("Div", _NUMBER, _ROOT)),
)


def _over_rms(source: Operand) -> tuple[Pattern, Pattern]:
    """source / sqrt(mean(source ** 2) + epsilon), and that times a scale."""
    square = Either(Pattern("Pow", source, "exponent"), Pattern("Mul", source, source))
    mean_square = Pattern("ReduceMean", square, name="mean_square")
    ratio = Pattern("Div", source, Pattern("Sqrt", Pattern("Add", mean_square, "epsilon")), name="main")
    # Half-precision exports compute the ratio in float32.
    return ratio, Pattern("Mul", Either(ratio, Pattern("Cast", ratio, name="cast")), "scale", name="scaled")


_STANDARD, _SCALED = _over_rms(Pattern("Sub", "x", Pattern("ReduceMean", "x", name="mean")))
LAYER_NORM = Composite(
    "LayerNormalization",
    ("Add", "Mul", "Div"),
    "ReduceMean",
    Either(Pattern("Add", _SCALED, "shift"), _SCALED, _STANDARD),
)
RMS_NORM = Composite("RMSNormalization", ("Mul",), "ReduceMean", _over_rms("x")[1])
_BY_GROUP = Pattern("Reshape", Pattern("InstanceNormalization", Pattern("Reshape", "x"), name="main"))
GROUP_NORM = Composite(
    "GroupNormalization",
    ("Add",),
    "InstanceNormalization",
    Pattern("Add", Pattern("Mul", _BY_GROUP, Constant()), Constant()),
)


def _adds_bias(found: Match) -> bool:
    weight, bias = (found.values[name].tensor.shape for name in ("weight", "bias"))
    return len(weight) == 2 and bias == weight[1:]


LINEAR = Composite(
    "Linear",
    ("Add",),
    "MatMul",
    Pattern("Add", Pattern("MatMul", "x", Constant("weight"), name="main"), Constant("bias")),
    _adds_bias,
)
#: Only the operands' order tells addcmul from a multiplication and an addition.
ADDCMUL = Composite(
    "Addcmul",
    ("Add",),
    "Mul",
    Pattern("Add", Constant(), Pattern("Mul", Constant(), "x", name="main"), in_order=True),
)

#: What may lie between attention's products and its softmax: scaling, masking, casts and views.
_ON_SCORES = op_names("Mul Div Add Sub Where Cast Reshape Identity Dropout")


def attention_of(query: Operand, key: Operand, value: Operand) -> Pattern:
    """Two products around a softmax."""
    scores = Through(_ON_SCORES, Pattern("MatMul", query, key, name="main"))
    weights = Through(_ON_SCORES, Pattern("Softmax", scores, name="softmax"), name="weights")
    # Exporters guard rows that are wholly masked with Where(IsNaN(p), 0, p).
    guarded = Through(_ON_SCORES, Pattern("Where", Pattern("IsNaN", "weights"), Constant(), weights))
    return Pattern("MatMul", Either(weights, guarded), value)


def _perhaps_scaled(name: str) -> Either:
    return Either(Pattern("Mul", name, _NUMBER, name=f"scaled_{name}"), name)


def _attends(found: Match) -> bool:
    softmax, shape = found.step("softmax"), found.values["main"].tensor.shape
    along_keys = softmax.attrs.get("axis", -1) in (-1, len(softmax.output.tensor.shape) - 1)
    learnt = any(found.values[name].tensor.constant for name in ("key", "value"))
    return along_keys and not learnt and len(shape) >= 3 and 0 not in shape


ATTENTION = Composite(
    "Attention",
    ("MatMul",),
    "Softmax",
    attention_of(_perhaps_scaled("query"), _perhaps_scaled("key"), "value"),
    _attends,
)


def is_decomposed_sdpa(attention: Match) -> bool:
    """PyTorch's exporters scale both queries and keys by a root, which attention written by hand does not."""
    return "scaled_query" in attention.values and "scaled_key" in attention.values


_DEQUANTIZED = Through(("Transpose", "Reshape"), Pattern(DEQUANTIZE, "integers"))


def integers_behind(program: Program, operand: Value | None) -> Value | None:
    """The narrow tensor that an operand was dequantised from, in a graph with explicit quantisation."""
    model = program.whole or program
    last = model.producer(operand)
    found = match(model, last, _DEQUANTIZED, closed=False) if last and model.has(DEQUANTIZE) else None
    return found.values["integers"] if found else None
