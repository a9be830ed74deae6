"""For each op that a Transpose can pass through: which operands it affects, and how the op changes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from costmodel.ir.node import MICROSOFT, op_names
from costmodel.ir.program import NO_ATTRS
from costmodel.ir.step import Step
from costmodel.runtimes.onnxruntime.permutations import (
    Perm,
    channels_last,
    inverse,
    permuted,
    squeezed,
    unsqueezed,
)


class Passage(NamedTuple):
    """What the op is like once it reads the operand of a Transpose in place of its result."""

    #: The Transpose that its outputs then need.
    perm: Perm
    attrs: Mapping[str, Any] = NO_ATTRS
    #: Its new type, if it changes.
    op: str = ""


class Rule(NamedTuple):
    operands: Callable[[Step], Sequence[int]]
    passage: Callable[[Step, Perm], Passage | None]


def _first(step: Step) -> Sequence[int]:
    return (0,)


def _all(step: Step) -> Sequence[int]:
    """Scalars need no transposing."""
    return [index for index, value in enumerate(step.inputs) if value and value.tensor.shape]


def _unchanged(step: Step, perm: Perm) -> Passage:
    return Passage(perm)


def _broadcast(step: Step, perm: Perm) -> Passage | None:
    return Passage(perm) if len(step.output.tensor.shape) == len(perm) else None


def _along(default: int) -> Callable[[Step, Perm], Passage]:
    return lambda step, perm: Passage(perm, {"axis": perm[step.attrs.get("axis", default)]})


def _softmax(step: Step, perm: Perm) -> Passage | None:
    if step.opset >= 13:
        return _along(-1)(step, perm)
    # The older form flattens on both sides of its axis, so no axis may cross it.
    axis = step.attrs.get("axis", 1) % len(perm)
    return Passage(perm) if max(perm[:axis], default=-1) < axis else None


def _quantize(step: Step, perm: Perm) -> Passage:
    return _along(1)(step, perm) if step.input(1).tensor.size > 1 else Passage(perm)


def _reduce(step: Step, perm: Perm) -> Passage | None:
    axes = step.ints(1, "axes")
    if axes is None and step.optional(1):
        return None
    moved = permuted(perm, axes) if axes else perm
    left = perm if len(step.output.tensor.shape) == len(perm) else squeezed(perm, moved)
    return Passage(left, {"axes": tuple(sorted(moved))} if axes else NO_ATTRS)


def _arg_reduce(step: Step, perm: Perm) -> Passage:
    axis = perm[step.attrs.get("axis", 0)]
    return Passage(perm if step.attrs.get("keepdims", 1) else squeezed(perm, (axis,)), {"axis": axis})


def _gather(step: Step, perm: Perm) -> Passage | None:
    index = step.input(1).tensor
    axis = perm[step.attrs.get("axis", 0)]
    return Passage(squeezed(perm, (axis,)), {"axis": axis}) if index.constant and not index.shape else None


def _squeeze(step: Step, perm: Perm) -> Passage | None:
    return _reduce(step, perm) if step.ints(1, "axes") else None


def _unsqueeze(step: Step, perm: Perm) -> Passage | None:
    axes, rank = step.ints(1, "axes"), len(step.output.tensor.shape)
    return Passage(unsqueezed(perm, {axis % rank for axis in axes})) if axes else None


def _slice(step: Step, perm: Perm) -> Passage | None:
    axes = step.ints(3, "axes")
    if axes is None and not step.optional(3):
        axes = tuple(
            range(len(step.attrs["starts"]) if "starts" in step.attrs else step.input(1).tensor.size)
        )
    return Passage(perm, {"axes": permuted(perm, axes)}) if axes else None


def _pad(step: Step, perm: Perm) -> Passage | None:
    pads, rank = step.ints(1, "pads"), len(perm)
    if pads is None or len(pads) != 2 * rank:
        return None
    return Passage(
        perm, {"pads": permuted(pads[:rank], inverse(perm)) + permuted(pads[rank:], inverse(perm))}
    )


def _from_channels_last(step: Step, perm: Perm) -> bool:
    return step.input(0).tensor.dtype in ("int8", "uint8") and inverse(perm) == channels_last(len(perm))


def _max_pool(step: Step, perm: Perm) -> Passage | None:
    takes = _from_channels_last(step, perm) and len(step.outputs) == 1
    return Passage(perm, op=f"{MICROSOFT}NhwcMaxPool") if takes else None


def _quantized_pool(step: Step, perm: Perm) -> Passage | None:
    takes = _from_channels_last(step, perm) and not step.attrs.get("channels_last")
    return Passage(perm, {"channels_last": 1}) if takes else None


def _resize(step: Step, perm: Perm) -> Passage | None:
    return Passage(perm) if channels_last(4) in (perm, inverse(perm)) else None


def _each(names: str, rule: Rule, domain: str = "") -> dict[str, Rule]:
    return dict.fromkeys(op_names(names, domain), rule)


RULES = {
    **_each(
        "Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu "
        "HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Neg Not Reciprocal Relu Round Selu "
        "Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh ThresholdedRelu Tile",
        Rule(_first, _unchanged),
    ),
    **_each(
        "Add And BitShift Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow "
        "PRelu Sub Sum Where Xor",
        Rule(_all, _broadcast),
    ),
    **_each(
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
        "ReduceSumSquare",
        Rule(_first, _reduce),
    ),
    **_each("ArgMax ArgMin", Rule(_first, _arg_reduce)),
    **_each("Softmax LogSoftmax Hardmax", Rule(_first, _softmax)),
    **_each("QuantizeLinear DequantizeLinear", Rule(_first, _quantize)),
    "Concat": Rule(_all, _along(0)),
    "Split": Rule(_first, _along(0)),
    "Gather": Rule(_first, _gather),
    "Squeeze": Rule(_first, _squeeze),
    "Unsqueeze": Rule(_first, _unsqueeze),
    "Slice": Rule(_first, _slice),
    "Pad": Rule(_first, _pad),
    "MaxPool": Rule(_first, _max_pool),
    "Resize": Rule(_first, _resize),
    **_each("QLinearLeakyRelu QLinearSigmoid", Rule(_first, _unchanged), MICROSOFT),
    **_each("QLinearAdd QLinearMul", Rule(lambda step: (0, 3), _broadcast), MICROSOFT),
    **_each("QLinearAveragePool QLinearGlobalAveragePool", Rule(_first, _quantized_pool), MICROSOFT),
    f"{MICROSOFT}QLinearSoftmax": Rule(_first, _softmax),
    f"{MICROSOFT}QLinearConcat": Rule(lambda step: range(2, len(step.inputs), 3), _along(0)),
}
