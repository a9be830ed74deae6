"""The backward pass: ordinary steps that read the saved values, so that liveness gives its memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from itertools import count
from typing import Any

from costmodel.common.caveats import Caveat, Reason
from costmodel.ir.node import Node
from costmodel.ir.operator import Operator, operator
from costmodel.ir.program import Program
from costmodel.ir.step import Phase, Step, Value
from costmodel.ir.tensor import FLOATS, Tensor, tensor
from costmodel.ir.work import Work
from costmodel.ops import gradients as _rules  # noqa: F401
from costmodel.ops.counting import Ops
from costmodel.ops.elementwise import mapping
from costmodel.ops.gradients.products import PRODUCT_BACKWARD
from costmodel.ops.inference import infer
from costmodel.ops.rules import GRADIENT_RULES, rule

#: The sum of two parts of a gradient, which autograd makes in place where nothing else holds one of them.
ACCUMULATE = "costmodel.Accumulate"
#: Backward steps stand this far apart, so that a later pass can put steps between them.
GAP = 2


@rule(ACCUMULATE)
def accumulate(node: Node) -> Work:
    return mapping(node, Ops(1))


def reached_by(program: Program, trained: Collection[Value]) -> set[Value]:
    """The values that need a gradient: the trained ones, and every float that is computed from one."""
    reached, calls = set(trained), program.calls
    for step in program.steps:
        if not reached.isdisjoint(step.inputs) and not (
            step.name in calls and calls[step.name].name == "detach"
        ):
            reached.update(
                [value for value in step.outputs if value.tensor.dtype in FLOATS and value.tensor.size]
            )
    return reached


class Backward:
    """Differentiates a program in place. It is also what the gradient rules emit their steps through."""

    def __init__(self, program: Program, work: Callable[[Node], Work], on_cpu: bool = False) -> None:
        self.on_cpu = on_cpu
        #: The steps that were made for each forward step.
        self.made_for: dict[Step, list[Step]] = {}
        self._program, self._work, self._forward = program, work, [s for s in program.steps if not s.folded]
        self._gradients: dict[Value, Value] = {}
        self._positions = count(max(step.position for step in self._forward) + GAP, GAP)
        self._numbers = count(1)
        self._step, self._once = self._forward[-1], dict[str, Value]()

    def run(self, losses: Sequence[Value], trained: Collection[Value]) -> dict[Value, Value]:
        """The gradient of each of `trained` that a loss depends on, in the order in which they are made."""
        reached, gradients = reached_by(self._program, trained), self._gradients
        for loss in losses:
            self._step = self._program.producer(loss) or self._step
            gradients[loss] = self("costmodel.Zeros", like=loss)
        for step in reversed(self._forward):
            of_results = [gradients.pop(value, None) for value in step.outputs]
            slots = [slot for slot, value in enumerate(step.inputs) if value in reached]
            if slots and any(of_results):
                self._step, self._once = step, {}
                found = self._differentiate(step, slots, of_results)
                for slot in slots:
                    if part := found.get(slot):
                        self._add_part(step.input(slot), part)
        return {value: found for value, found in gradients.items() if value in trained}

    def _differentiate(
        self, step: Step, slots: Sequence[int], of_results: Sequence[Value | None]
    ) -> Mapping[int, Value | None]:
        known = GRADIENT_RULES.get(step.op)
        # A user's rule says nothing of the backward pass.
        if known and not step.node.name and (found := known(self, step, slots, of_results)) is not None:
            return found
        return {slot: self.guessed(slot, next(filter(None, of_results))) for slot in slots}

    def _add_part(self, operand: Value, part: Value) -> None:
        """As autograd does, sum over the axes that the operand was broadcast along, and cast to its type."""
        shape, wanted = part.tensor.shape, operand.tensor
        if shape != wanted.shape:
            like = tensor(part.tensor.dtype, wanted.shape)
            aligned = (1,) * (len(shape) - len(wanted.shape)) + wanted.shape
            axes = tuple(axis for axis, size in enumerate(shape) if size != aligned[axis])
            summed = part.tensor.size != wanted.size
            part = (
                self("ReduceSum", part, like=like, axes=axes) if summed else self("Reshape", part, like=like)
            )
        if part.tensor.dtype != wanted.dtype:
            part = self("Cast", part, like=operand)
        if earlier := self._gradients.get(operand):
            part = self("Add" if self._is_a_view(earlier) else ACCUMULATE, earlier, part, like=operand)
        self._gradients[operand] = part

    def _is_a_view(self, part: Value) -> bool:
        """Its base holds its memory too. A linear layer's product is a matrix, viewed with more axes."""
        maker = self._program.producer(part, "Reshape", "Transpose", "Slice", "Expand", PRODUCT_BACKWARD)
        return maker is not None and (maker.op != PRODUCT_BACKWARD or len(part.tensor.shape) > 2)

    # What the rules use. `Emit` describes each.

    @property
    def forward_work(self) -> Work:
        return self._work(self._step.node)

    def __call__(
        self, op: str, *operands: Value | None, like: Value | Tensor | None = None, **attrs: Any
    ) -> Value:
        if like is None:
            domain, _, name = op.rpartition(".")
            given = tuple([value.tensor if value else None for value in operands])
            like = _result_of(operator(name, domain, None, attrs, 1), given)
        return self.several(op, operands, [like], **attrs)[0]

    def several(
        self, op: str, operands: Sequence[Value | None], likes: Sequence[Value | Tensor], **attrs: Any
    ) -> Sequence[Value]:
        served = self._step
        name = f"{served.name}:backward_{next(self._numbers)}"
        results = []
        for index, like in enumerate(likes):
            shaped = like.tensor if isinstance(like, Value) else like
            own_name = f"{name}:{index}" if index else name
            results.append(Value(own_name, tensor(shaped.dtype, shaped.shape), served.output.guesses))
        step = self._program.add(served, op, name, operands, results, attrs, inserted=False)
        step.position, step.phase, step.after = next(self._positions), Phase.BACKWARD, ()
        step.caveats = served.caveats
        self.made_for.setdefault(served, []).append(step)
        return results

    def once(self, op: str, *operands: Value | None, like: Value | Tensor) -> Value:
        return self._once.get(op) or self._once.setdefault(op, self(op, *operands, like=like))

    def saved(self, name: str, like: Tensor) -> Value:
        step = self._step
        for value in step.outputs[1:]:
            if (value.tensor.dtype, value.tensor.shape) == (like.dtype, like.shape):
                return value
        value = Value(f"{step.name}:{name}", tensor(like.dtype, like.shape))
        self._program.set_outputs(step, [*step.outputs, value])
        return value

    def is_weight(self, value: Value) -> bool:
        cast = self._program.producer(value, "Cast")
        return (cast.input(0) if cast else value).tensor.constant

    def guessed(self, slot: int, of_result: Value) -> Value:
        step = self._step
        operands = [of_result, *step.inputs]
        part = self("costmodel.Backward", *operands, like=step.input(slot), forward=self.forward_work)
        caveat = Caveat(
            Reason.NO_GRADIENT_RULE,
            f"the gradient of each operand of {step.op_name} is charged what its forward pass costs",
            "write it with other operators, or freeze what lies before it with Training(trainable=...)",
        )
        self.made_for[step][-1].caveats = (*step.caveats, caveat)
        return part


@lru_cache(maxsize=1 << 10)
def _result_of(shared: Operator, operands: tuple[Tensor | None, ...]) -> Tensor:
    return infer(shared, operands).node.outputs[0]
