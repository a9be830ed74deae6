"""The backward pass: ordinary steps that read the saved values, so that liveness gives its memory."""

from itertools import count
from typing import Any

from costmodel.common.errors import GraphError
from costmodel.ir.operator import operator
from costmodel.ir.program import Program
from costmodel.ir.step import Phase, Role, Step, Value
from costmodel.ir.tensor import FLOATS, tensor
from costmodel.ops.inference import infer
from costmodel.ops.registry import GRADIENT_RULES


def add_backward(program: Program) -> dict[Value, Value]:
    """Make each parameter's gradient an output of the program, and return them by parameter."""
    forward = program.steps
    trained = {weight for weight in program.weights if weight.role is Role.PARAMETER}
    depends = set(trained)
    for step in forward:
        if not depends.isdisjoint(step.inputs):
            depends.update(value for value in step.outputs if value.tensor.dtype in FLOATS)
    backward = _Backward(program, forward)
    for output in filter(depends.__contains__, program.outputs):
        backward.seed(output)
    for step in reversed(forward):
        for slot, operand in enumerate(step.inputs):
            if operand in depends and step.output in backward.gradients:
                backward.differentiate(step, slot)
    found = {weight: backward.gradients[weight] for weight in program.weights if weight in backward.gradients}
    program.outputs += found.values()
    program.kept.update(found.values())
    return found


class _Backward:
    def __init__(self, program: Program, forward: list[Step]) -> None:
        self.gradients: dict[Value, Value] = {}
        self._program = program
        self._differentiated: Step | None = None
        self._positions = count(max((step.position for step in forward), default=0) + 1)

    def seed(self, output: Value) -> None:
        """The loss's gradient, which exists only once the forward pass has ended."""
        self._differentiated = self._program.producer(output)
        self.gradients[output] = self.emit("Neg", output)

    def differentiate(self, step: Step, slot: int) -> None:
        if step.op not in GRADIENT_RULES:
            raise GraphError(f"Node {step.name!r}: {step.op} has no gradient rule.")
        self._differentiated, operand = step, step.input(slot)
        part = GRADIENT_RULES[step.op](self.emit, step, slot, self.gradients[step.output])
        if earlier := self.gradients.get(operand):
            part = self.emit("Add", earlier, part)
        self.gradients[operand] = part

    def emit(self, op: str, *operands: Value, **attrs: Any) -> Value:
        served, position = self._differentiated, next(self._positions)
        assert served
        domain, _, name = op.rpartition(".")
        node = infer(operator(name, domain, None, attrs, 1), tuple(value.tensor for value in operands)).node
        name = f"{served.name}/backward/{name}_{position}"
        # It runs in every step, even where it only rearranges a weight.
        result = Value(
            name, tensor(node.outputs[0].dtype, node.outputs[0].shape), served.caveats, Role.GRADIENT
        )
        step = self._program.add(served, op, name, operands, [result], node.attrs, inserted=False)
        step.last_node, step.position, step.phase = node, position, Phase.BACKWARD
        if all(value.tensor.constant for value in operands):
            step.after = (self.gradients[served.output],)
        return result
