"""Tensor parallelism: one rank's share of a program, with the collectives that join the ranks."""

from costmodel.common.errors import GraphError
from costmodel.ir.program import Program
from costmodel.ir.step import Role, Sharding, Step, Value, derived
from costmodel.ir.tensor import tensor
from costmodel.ir.work import Kind
from costmodel.ops.collectives import ALL_REDUCE, SHARE
from costmodel.ops.registry import work_of


def split_tensors(program: Program, ranks: int) -> None:
    """The first product of a block is split by columns, and the next by rows, which leaves partial sums."""
    splitter = _Splitter(ranks)
    for step in program.steps:
        splitter.propagate(step)
    program.substitute(splitter.parts)
    for step in splitter.by_columns:
        shared = derived(step.input(0), "shared")
        program.add(step, SHARE, step.name, [step.input(0)], [shared], {"ranks": ranks})
        program.set_input(step, 0, shared)
    for step in splitter.by_rows:
        total, partial = step.output, derived(step.output, "partial")
        partial.sharding = Sharding(ranks, None)
        program.set_outputs(step, [partial])
        program.add(step, ALL_REDUCE, step.name, [partial], [total], {"ranks": ranks})
    if left_split := next((value for value in program.outputs if value.sharding), None):
        raise GraphError(
            f"Tensor parallelism cannot join the ranks' parts of the output {left_split.name!r}."
        )


class _Splitter:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        #: One rank's part of each value that is split.
        self.parts: dict[Value, Value] = {}
        self.by_columns: list[Step] = []
        self.by_rows: list[Step] = []

    def propagate(self, step: Step) -> None:
        weight = step.input(1) if step.op == "MatMul" else None
        if weight and weight.role is Role.PARAMETER and len(weight.tensor.shape) == 2:
            if step.inputs[0] in self.parts:
                self._split(step, weight, 0)
                self.by_rows.append(step)
            else:
                self._split(step, weight, 1)
                self._split(step, step.output, -1)
                self.by_columns.append(step)
        elif not self.parts.keys().isdisjoint(step.inputs):
            self._follow(step)

    def _follow(self, step: Step) -> None:
        """A pointwise step works on its rank's columns of every operand that has them."""
        wide = [value for value in step.inputs if value and value.tensor.shape[-1:] not in ((), (1,))]
        if work_of(step.node).kind is not Kind.ELEMENTWISE or any(
            value not in self.parts and value.role is not Role.PARAMETER for value in wide
        ):
            raise GraphError(f"Node {step.name!r}: tensor parallelism cannot split this {step.op_name}.")
        for value in (*wide, *step.outputs):
            self._split(step, value, -1)

    def _split(self, step: Step, value: Value, axis: int) -> None:
        whole, sharding = value.tensor, Sharding(self._ranks, axis % len(value.tensor.shape))
        shape = list(whole.shape)
        shape[axis], rest = divmod(shape[axis], self._ranks)
        if rest:
            raise GraphError(
                f"Node {step.name!r}: {self._ranks} ranks do not divide {value.name!r}, {whole}."
            )
        part = Value(value.name, tensor(whole.dtype, tuple(shape), whole.constant), value.guesses, value.role)
        part.sharding = sharding
        if self.parts.setdefault(value, part).sharding != sharding:
            raise GraphError(f"Node {step.name!r}: {value.name!r} would be split along two axes.")
