"""The tables of work, shape and gradient rules, and the decorators that fill them."""

from collections.abc import Callable, Mapping, Sequence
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
    """What a gradient rule builds the backward pass with."""

    #: PyTorch's CPU kernels keep other tensors than its CUDA kernels.
    on_cpu: bool

    @property
    def forward_work(self) -> Work:
        """Of the step that is being differentiated."""

    def __call__(
        self, op: str, *operands: Value | None, like: Value | Tensor | None = None, **attrs: Any
    ) -> Value:
        """Add a step, whose result has the type and shape of `like`, or else the inferred ones."""

    def several(
        self, op: str, operands: Sequence[Value | None], likes: Sequence[Value | Tensor], **attrs: Any
    ) -> Sequence[Value]:
        """Add a step with several results."""

    def once(self, op: str, *operands: Value | None, like: Value | Tensor) -> Value:
        """Add a step that all the operands' gradients share."""

    def saved(self, name: str, like: Tensor) -> Value:
        """A further result of the forward step, which it writes only for the backward pass."""

    def is_weight(self, value: Value) -> bool: ...

    def guessed(self, slot: int, of_result: Value) -> Value:
        """An operand's gradient where no rule gives it. It is marked."""


#: From a step, one of its operand slots and the gradient of its first result, to the gradient of that
#: operand; None where it has none. What the rule reads of the step stays alive until then.
GradientRule = Callable[[Emit, Step, int, Value], Value | None]
#: The same for all the slots that need a gradient, from the gradients of all the results that have one.
#: None: it cannot tell.
JointRule = Callable[[Emit, Step, Sequence[int], Sequence[Value | None]], Mapping[int, Value | None] | None]
GRADIENT_RULES: dict[str, JointRule] = {}


def joint_gradient(*qualified_ops: str) -> Callable[[JointRule], JointRule]:
    return _registering(GRADIENT_RULES, "gradient", qualified_ops)


def gradient(*qualified_ops: str) -> Callable[[GradientRule], GradientRule]:
    def register(of_one: GradientRule) -> GradientRule:
        @joint_gradient(*qualified_ops)
        def of_each(
            emit: Emit, step: Step, slots: Sequence[int], of_results: Sequence[Value | None]
        ) -> Mapping[int, Value | None] | None:
            first = of_results[0]
            return {slot: of_one(emit, step, slot, first) for slot in slots} if first else None

        return of_one

    return register


def _registering(table: dict[str, AnyRule], kind: str, ops: Sequence[str]) -> Callable[[AnyRule], AnyRule]:
    def register(function: AnyRule) -> AnyRule:
        for op in ops:
            if op in table:
                raise ValueError(f"{op} has two {kind} rules")
            table[op] = function
        return function

    return register
