"""PyTorch's elementwise operators and reductions, as ONNX's."""

from collections.abc import Sequence
from typing import Any

from costmodel.frontends.pytorch.drafting import Drafter, Ref, ints, number, translates
from costmodel.ir.tensor import BITS, CODES, FLOATS

_UNARY = {
    **{
        name.lower(): name
        for name in """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Mish Neg
        Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh Softplus Selu Celu Elu HardSwish""".split()  # noqa: SIM905
    },
    "leaky_relu": "LeakyRelu",
    "hardsigmoid": "HardSigmoid",
}
_BINARY = {
    "add": "Add",
    "sub": "Sub",
    "rsub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "floor_divide": "Div",
    "maximum": "Max",
    "minimum": "Min",
}
_COMPARISONS = {
    "eq": "Equal",
    "ne": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
_REDUCTIONS = {
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "prod": "ReduceProd",
    "logsumexp": "ReduceLogSumExp",
    **dict.fromkeys(("amax", "max", "any"), "ReduceMax"),
    **dict.fromkeys(("amin", "min", "all"), "ReduceMin"),
}


def _operands(draft: Drafter, *operands: Any) -> list[Ref]:
    return [draft.typed(operand, draft.result.dtype) for operand in operands]


@translates(" ".join(_UNARY))
def unary(draft: Drafter, a: Any) -> Ref:
    attrs = {"alpha": 1 / 6} if draft.name == "hardsigmoid" else {}
    if draft.name == "leaky_relu":
        attrs = {"alpha": a.negative_slope}
    return draft(_UNARY[draft.name], *_operands(draft, a.self), **attrs)


@translates("gelu")
def gelu(draft: Drafter, a: Any) -> Ref:
    return draft("Gelu", a.self, approximate=a.approximate)


@translates("silu")
def silu(draft: Drafter, a: Any) -> Ref:
    return draft("Mul", a.self, draft("Sigmoid", a.self))


@translates("glu")
def glu(draft: Drafter, a: Any) -> Ref:
    values, gates = draft.several(2, "Split", a.self, axis=a.dim, num_outputs=2)
    return draft("Mul", values, draft("Sigmoid", gates))


@translates("rsqrt")
def rsqrt(draft: Drafter, a: Any) -> Ref:
    return draft("Reciprocal", draft("Sqrt", *_operands(draft, a.self)))


@translates("prelu")
def prelu(draft: Drafter, a: Any) -> Ref:
    by_channel = (a.weight.tensor.size, *(1,) * (a.self.rank - 2))
    return draft("PRelu", a.self, draft.reshaped(a.weight, by_channel, helper=True))


@translates("hardtanh clamp clamp_min clamp_max")
def clamp(draft: Drafter, a: Any) -> Ref | None:
    bounds = [getattr(a, name, getattr(a, f"{name}_val", None)) for name in ("min", "max")]
    if any(isinstance(bound, Ref) for bound in bounds):
        return None
    dtype = draft.result.dtype
    return draft(
        "Clip", draft.typed(a.self, dtype), *(None if b is None else number(b, dtype) for b in bounds)
    )


@translates(" ".join(_BINARY))
def binary(draft: Drafter, a: Any) -> Ref:
    if draft.result.dtype == "bool":
        return draft("And" if draft.name in ("mul", "minimum") else "Or", *_operands(draft, a.self, a.other))
    left, right = _operands(draft, a.self, a.other)
    if getattr(a, "alpha", 1) != 1:
        right = draft("Mul", right, number(a.alpha, right.dtype))
    return draft(_BINARY[draft.name], *((right, left) if draft.name == "rsub" else (left, right)))


@translates("remainder fmod")
def remainder(draft: Drafter, a: Any) -> Ref:
    truncates = draft.name == "fmod" or draft.result.dtype in FLOATS
    return draft("Mod", *_operands(draft, a.self, a.other), fmod=int(truncates))


@translates("pow")
def power(draft: Drafter, a: Any) -> Ref:
    return draft("Pow", *_operands(draft, a.self, a.exponent))


@translates("addcmul addcdiv")
def add_product(draft: Drafter, a: Any) -> Ref:
    base, *factors = _operands(draft, a.self, a.tensor1, a.tensor2)
    return draft("Add", base, draft("Mul" if draft.name == "addcmul" else "Div", *factors))


@translates(" ".join(_COMPARISONS))
def compare(draft: Drafter, a: Any) -> Ref:
    types = [x.dtype for x in (a.self, a.other) if isinstance(x, Ref)]
    dtype = max(types, key=lambda name: (name in FLOATS, BITS[name], name != "bool"))
    if isinstance(a.other, float) and dtype not in FLOATS:
        dtype = "float32"
    elif dtype == "bool" and _COMPARISONS[draft.name] != "Equal":
        dtype = "uint8"
    result = draft(_COMPARISONS[draft.name], draft.typed(a.self, dtype), draft.typed(a.other, dtype))
    return draft.typed(draft("Not", result) if draft.name == "ne" else result, draft.result.dtype)


@translates(" ".join(f"{kind}_{op}" for kind in ("logical", "bitwise") for op in ("and", "or", "xor", "not")))
def logic(draft: Drafter, a: Any) -> Ref:
    op = draft.name.partition("_")[2].title()
    operands = _operands(draft, a.self, *([] if op == "Not" else [a.other]))
    return draft(op if draft.result.dtype == "bool" else f"Bitwise{op}", *operands)


@translates("isnan isinf")
def classify(draft: Drafter, a: Any) -> Ref:
    source = a.self if a.self.dtype in FLOATS else draft.typed(a.self, "float32")
    return draft("IsNaN" if draft.name == "isnan" else "IsInf", source)


@translates("where")
def where(draft: Drafter, a: Any) -> Ref:
    return draft("Where", draft.typed(a.condition, "bool"), *_operands(draft, a.self, a.other))


@translates("masked_fill")
def masked_fill(draft: Drafter, a: Any) -> Ref:
    return draft("Where", draft.typed(a.mask, "bool"), *_operands(draft, a.value, a.self))


@translates("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def dropout(draft: Drafter, a: Any) -> Ref:
    source = getattr(a, "input", None) or a.self
    if not a.p:
        return draft("Identity", source)
    return draft("Dropout", source, number(a.p, "float32"), number(True, "bool") if a.train else None)


def _axes(a: Any) -> list[int]:
    dim = getattr(a, "dim", None)
    listed = [dim] if isinstance(dim, int) else dim or range(a.self.rank)
    return [axis % a.self.rank for axis in listed] if a.self.rank else []


def _reduced(draft: Drafter, op: str, source: Ref, a: Any, keep: bool | None = None) -> Ref:
    keep = getattr(a, "keepdim", False) if keep is None else keep
    return draft(op, source, ints(_axes(a)), keepdims=int(keep))


@translates(" ".join(_REDUCTIONS))
def reduce(draft: Drafter, a: Any) -> Ref | Sequence[Ref]:
    op = _REDUCTIONS[draft.name]
    if hasattr(a, "other"):
        return draft(draft.name.title(), *_operands(draft, a.self, a.other))
    result = _reduced(draft, op, draft.typed(a.self, draft.result.dtype), a)
    if len(draft.results) == 1:
        return result
    return result, draft(f"Arg{draft.name.title()}", a.self, axis=a.dim, keepdims=int(a.keepdim))


@translates("_is_all_true _is_any_true")
def truth(draft: Drafter, a: Any) -> Ref:
    return draft("ReduceMin" if "all" in draft.name else "ReduceMax", a.self, keepdims=0)


@translates("argmax argmin")
def place_of_extreme(draft: Drafter, a: Any) -> Ref:
    op = "ArgMax" if draft.name == "argmax" else "ArgMin"
    source = draft.typed(a.self, "uint8") if a.self.dtype == "bool" else a.self
    if a.dim is None:
        return draft(op, draft.reshaped(source, (source.tensor.size,)), keepdims=0)
    return draft(op, source, axis=a.dim, keepdims=int(a.keepdim))


@translates("linalg_vector_norm norm")
def vector_norm(draft: Drafter, a: Any) -> Ref:
    order = getattr(a, "ord", getattr(a, "p", 2))
    return _reduced(
        draft, "ReduceL1" if order == 1 else "ReduceL2", draft.typed(a.self, draft.result.dtype), a
    )


@translates("var std var_mean std_mean")
def spread(draft: Drafter, a: Any) -> Sequence[Ref]:
    mean = _reduced(draft, "ReduceMean", a.self, a, keep=True)
    centred = draft("Sub", a.self, mean)
    result = _reduced(draft, "ReduceMean", draft("Mul", centred, centred), a)
    if draft.name.startswith("std"):
        result = draft("Sqrt", result)
    if len(draft.results) == 1:
        return [result]
    return result, mean if mean.shape == result.shape else draft("Squeeze", mean, ints(_axes(a)))


@translates("mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits")
def loss(draft: Drafter, a: Any) -> Ref:
    errors = draft("Sub", *_operands(draft, a.self, a.target))
    losses = draft("Mul", errors, errors) if "entropy" not in draft.name else draft("Softplus", errors)
    return draft("ReduceMean", losses, keepdims=0) if a.reduction else losses


@translates("cumsum")
def running_sum(draft: Drafter, a: Any) -> Ref:
    return draft("CumSum", *_operands(draft, a.self), number(a.dim))


@translates("cumprod logcumsumexp")
def running_total(draft: Drafter, a: Any) -> Sequence[Ref]:
    return draft.stated("scan", a.self, axis=a.dim)


@translates("topk sort")
def largest(draft: Drafter, a: Any) -> Sequence[Ref]:
    source = draft.typed(a.self, "uint8") if a.self.dtype == "bool" else a.self
    descending = a.largest if draft.name == "topk" else a.descending
    count = ints([draft.result.shape[a.dim]])
    values, places = draft.several(2, "TopK", source, count, axis=a.dim, largest=int(descending))
    return draft.typed(values, draft.result.dtype), places


@translates("softmax _softmax log_softmax _log_softmax _safe_softmax")
def softmax(draft: Drafter, a: Any) -> Ref:
    op, dtype = "LogSoftmax" if "log" in draft.name else "Softmax", draft.result.dtype
    if (a.self.dtype, dtype) == ("float16", "float32"):  # the only cast that the kernel does itself
        return draft("Cast", draft(op, a.self, axis=a.dim), to=CODES[dtype])
    source = a.self if a.self.dtype == dtype else draft.helper("Cast", a.self, to=CODES[dtype])
    return draft(op, source, axis=a.dim)
