"""Pushing Transposes down the graph until they cancel or merge."""

from collections.abc import Sequence
from math import prod

from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value, derived
from costmodel.ir.tensor import Shape, tensor, with_contents
from costmodel.runtimes.onnxruntime.permutations import (
    Perm,
    inverse,
    is_identity,
    permutation_of,
    permuted,
    unsqueezed,
)
from costmodel.runtimes.onnxruntime.transpose_rules import RULES, Passage

#: These take a Transpose in, where the others pass it on.
_MERGING = ("Transpose", "Reshape")


def push_transposes(program: Program) -> None:
    if program.has("Transpose"):
        _Pusher(program).run()


def _extent(value: Value) -> int:
    """onnxruntime's measure of what a value costs to transpose: its axes that are longer than 1."""
    return sum(size != 1 for size in value.tensor.shape)


def _reshaped_constant(value: Value, shape: Shape) -> Value:
    held = value.tensor
    contents = held.contents if held.size == 1 else None
    return Value(value.name, with_contents(tensor(held.dtype, shape), contents, True))


def _as_permutation(source: Shape, result: Shape) -> Perm | None:
    """The Transpose that equals a Reshape which moves only axes of size 1."""
    if len(source) != len(result) or [s for s in source if s != 1] != [s for s in result if s != 1]:
        return None
    ones = iter([axis for axis, size in enumerate(source) if size == 1])
    others = iter([axis for axis, size in enumerate(source) if size != 1])
    return tuple(next(ones if size == 1 else others) for size in result)


def _pieces(source: Shape, result: Shape) -> list[range] | None:
    """The axes of `result` that each axis of `source` is split into, if that is all that happens."""
    pieces, end = [], 0
    for size in source:
        start, end = end, end + 1
        while end < len(result) and prod(result[start:end]) < size:
            end += 1
        if prod(result[start:end]) != size:
            return None
        pieces.append(range(start, end))
    return pieces if end == len(result) > len(source) else None


class _Pusher:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.steps = program.steps
        #: Values from which a Transpose could be pushed on into another.
        self.promising: set[Value | None] = set()
        self.removable: dict[Step, bool] = {}
        self.existing: dict[tuple[Value, Perm], Step] = {}
        for step in reversed(self.steps):
            if step.op == "Transpose":
                self.promising.add(step.inputs[0])
                self.existing[step.input(0), permutation_of(step)] = step
            elif step.op in RULES and not self.promising.isdisjoint(step.outputs):
                self.promising.update(step.inputs[index] for index in RULES[step.op].operands(step))

    def run(self) -> None:
        for step in self.steps:
            if step.alive and step.op in _MERGING:
                self._merge(step)
            elif step.alive and step.op in RULES:
                self._pass_through(step)

    def _merge(self, step: Step) -> None:
        program = self.program
        first = program.producer(step.inputs[0], "Transpose")
        if first is None:
            return
        shapes = first.output.tensor.shape, step.output.tensor.shape
        second = permutation_of(step) if step.op == "Transpose" else _as_permutation(*shapes)
        if second is None:
            self._split_first(first, step)
            return
        source, perm = first.input(0), permuted(permutation_of(first), second)
        twin = self._existing(source, perm)
        same = source if is_identity(perm) else twin.output if twin else None
        if same and program.bypass(step, same):
            program.release(first, step)
        elif same is source:
            identity = program.fuse([step], "Identity", [source])
            program.release(first, identity)
            program.hand_back(identity, source)
        else:
            merged = self.existing[source, perm] = program.fuse([step], "Transpose", [source], {"perm": perm})
            program.release(first, merged)

    def _split_first(self, transpose: Step, reshape: Step) -> None:
        """A Reshape that only splits axes changes places with the Transpose before it."""
        program, source, result = self.program, transpose.input(0), reshape.output
        pieces = _pieces(transpose.output.tensor.shape, result.tensor.shape)
        if pieces is None or program.uses(transpose.output) > 1:
            return
        undo = tuple(axis for old in inverse(permutation_of(transpose)) for axis in pieces[old])
        split = derived(source, "split", permuted(result.tensor.shape, undo))
        program.set_input(reshape, 0, source)
        program.set_outputs(reshape, [split])
        moved = program.fuse([transpose], "Transpose", [split], {"perm": inverse(undo)}, outputs=[result])
        moved.position = reshape.position

    def _existing(self, source: Value, perm: Perm) -> Step | None:
        step = self.existing.get((source, perm))
        return step if step and step.alive and step.inputs[0] is source else None

    def _pass_through(self, step: Step) -> None:
        rule = RULES[step.op]
        operands = rule.operands(step)
        producers = (self.program.producer(step.inputs[index], "Transpose") for index in operands)
        for perm, transpose in {permutation_of(p): p for p in producers if p}.items():
            passage = rule.passage(step, perm)
            # A pool is faster on channels-last images, whatever the Transposes cost.
            if passage and (passage.op or self._cost(step, operands, perm) < 0):
                self._push(step, operands, transpose, passage)
                return

    def _cost(self, step: Step, operands: Sequence[int], perm: Perm) -> int:
        cost = sum(self._operand_cost(step.input(index), perm) for index in operands)
        return cost + (max(map(_extent, step.outputs)) if self.promising.isdisjoint(step.outputs) else 0)

    def _operand_cost(self, value: Value, perm: Perm) -> int:
        if value.tensor.constant:
            return 0
        transpose = self.program.producer(value, "Transpose")
        if transpose is None:
            return _extent(value)
        return -_extent(value) if permutation_of(transpose) == perm and self._can_go(transpose) else 0

    def _can_go(self, transpose: Step) -> bool:
        if transpose not in self.removable:
            readers = self.program.readers(transpose.output)
            handled = all(step.op in RULES or step.op in _MERGING for step in readers)
            self.removable[transpose] = handled and transpose.output not in self.program.kept
        return self.removable[transpose]

    def _push(self, step: Step, operands: Sequence[int], transpose: Step, passage: Passage) -> None:
        program, undo = self.program, inverse(permutation_of(transpose))
        for index in operands:
            old = program.producer(step.inputs[index], "Transpose")
            program.set_input(step, index, self._transposed(step, step.input(index), undo))
            program.release(old, step)
        if passage.attrs:
            program.set_attrs(step, passage.attrs)
        if passage.op:
            step = program.fuse([step], passage.op, step.inputs, step.attrs)
        if not is_identity(passage.perm):
            results, undo = step.outputs, inverse(passage.perm)
            program.set_outputs(
                step, [derived(v, "untransposed", permuted(v.tensor.shape, undo)) for v in results]
            )
            for source, result in zip(step.outputs, results, strict=True):
                if program.uses(result):
                    self._add(transpose, source, passage.perm, result)

    def _transposed(self, reader: Step, value: Value, perm: Perm) -> Value:
        """`value` with as many axes as `perm`, in that order."""
        missing = len(perm) - len(value.tensor.shape)
        shape = permuted((1,) * missing + value.tensor.shape, perm)
        if value.tensor.constant:
            return _reshaped_constant(value, shape)
        if before := self.program.producer(value, "Transpose"):
            value, perm = before.input(0), permuted(unsqueezed(permutation_of(before), range(missing)), perm)
        if missing:
            flat, value = value, derived(value, "unsqueezed", (1,) * missing + value.tensor.shape)
            self.program.add(
                reader, "Unsqueeze", value.name, [flat], [value], {"axes": tuple(range(missing))}
            )
        if is_identity(perm):
            return value
        twin = self._existing(value, perm)
        return (twin or self._add(reader, value, perm, derived(value, "transposed", shape))).output

    def _add(self, beside: Step, source: Value, perm: Perm, result: Value) -> Step:
        step = self.program.add(
            beside, "Transpose", f"{result.name}/Transpose", [source], [result], {"perm": perm}
        )
        self.existing[source, perm] = step
        return step
