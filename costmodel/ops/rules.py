"""The tables of work, shape and gradient rules, and the decorators that fill them."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from costmodel.ir.node import Node
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import Shape, Tensor
from costmodel.ir.work import Work

AnyRule = TypeVar("AnyRule")
#: Raises ValueError where the operands contradict each other.
Rule = Callable[[Node], Work]
RULES: dict[str, Rule] = {}
#: Returns every output that the operator can have, in order; the caller keeps those that the node names.
#: Raises ValueError where the operands contradict each other, and NeedsValue where a size is data.
ShapeRule = Callable[[Node], Sequence[Tensor]]
SHAPE_RULES: dict[str, ShapeRule] = {}
#: The outputs' shape, where onnx's inference can differ from what runtimes compute. It is given onnx's
#: answer, and only nodes that onnx accepted and whose shape operands are known.
ShapeCorrection = Callable[[Node, Shape], Shape]
SHAPE_CORRECTIONS: dict[str, ShapeCorrection] = {}


def rule(*qualified_ops: str) -> Callable[[Rule], Rule]:
    return _registering(RULES, "work", qualified_ops)


class NeedsValue(Exception):
    """An output size depends on data. `outputs` holds upper bounds, or 1 where there is none."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.outputs = outputs


def shape_rule(*qualified_ops: str) -> Callable[[ShapeRule], ShapeRule]:
    return _registering(SHAPE_RULES, "shape", qualified_ops)


def shape_correction(*ops: str) -> Callable[[ShapeCorrection], ShapeCorrection]:
    def register(correction: ShapeCorrection) -> ShapeCorrection:
        SHAPE_CORRECTIONS.update(dict.fromkeys(ops, correction))
        return correction

    return register


class Emit(Protocol):
    """Adds a step to the backward pass, and returns its result."""

    def __call__(self, op: str, *operands: Value, **attrs: Any) -> Value: ...


#: From a step, one of its operand slots and the gradient of its result, to the gradient of that operand.
#: What it reads of the step stays alive until then.
GradientRule = Callable[[Emit, Step, int, Value], Value]
GRADIENT_RULES: dict[str, GradientRule] = {}


def gradient(*qualified_ops: str) -> Callable[[GradientRule], GradientRule]:
    return _registering(GRADIENT_RULES, "gradient", qualified_ops)


def _registering(table: dict[str, AnyRule], kind: str, ops: Sequence[str]) -> Callable[[AnyRule], AnyRule]:
    def register(function: AnyRule) -> AnyRule:
        for op in ops:
            if op in table:
                raise ValueError(f"{op} has two {kind} rules")
            table[op] = function
        return function

    return register
