"""Pushing Transposes down the graph until they cancel or merge."""

from collections.abc import Sequence
from math import prod

from costmodel.ir.program import Value
from costmodel.ir.tensor import Shape, tensor, with_contents
from costmodel.runtimes.onnxruntime.op_graph import Op, OpGraph, derived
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


def push_transposes(graph: OpGraph) -> None:
    if graph.has("Transpose"):
        _Pusher(graph).run()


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
    def __init__(self, graph: OpGraph) -> None:
        self.graph = graph
        self.ops = graph.ordered()
        #: Values from which a Transpose could be pushed on into another.
        self.promising: set[Value | None] = set()
        self.removable: dict[Op, bool] = {}
        self.existing: dict[tuple[Value, Perm], Op] = {}
        for op in reversed(self.ops):
            if op.type == "Transpose":
                self.promising.add(op.inputs[0])
                self.existing[op.input(0), permutation_of(op)] = op
            elif op.type in RULES and not self.promising.isdisjoint(op.outputs):
                self.promising.update(op.inputs[index] for index in RULES[op.type].operands(op))

    def run(self) -> None:
        for op in self.ops:
            if op.alive and op.type in _MERGING:
                self._merge(op)
            elif op.alive and op.type in RULES:
                self._pass_through(op)

    def _merge(self, op: Op) -> None:
        graph = self.graph
        first = graph.producer(op.inputs[0], "Transpose")
        if first is None:
            return
        shapes = first.output.tensor.shape, op.output.tensor.shape
        second = permutation_of(op) if op.type == "Transpose" else _as_permutation(*shapes)
        if second is None:
            self._split_first(first, op)
            return
        source, perm = first.input(0), permuted(permutation_of(first), second)
        twin = self._existing(source, perm)
        same = source if is_identity(perm) else twin.output if twin else None
        if same and graph.bypass(op, same):
            graph.release(first, op)
        elif same is source:
            identity = graph.fuse([op], "Identity", [source])
            graph.release(first, identity)
            graph.hand_back(identity, source)
        else:
            merged = self.existing[source, perm] = graph.fuse([op], "Transpose", [source], {"perm": perm})
            graph.release(first, merged)

    def _split_first(self, transpose: Op, reshape: Op) -> None:
        """A Reshape that only splits axes changes places with the Transpose before it."""
        graph, source, result = self.graph, transpose.input(0), reshape.output
        pieces = _pieces(transpose.output.tensor.shape, result.tensor.shape)
        if pieces is None or graph.uses(transpose.output) > 1:
            return
        undo = tuple(axis for old in inverse(permutation_of(transpose)) for axis in pieces[old])
        split = derived(source, "split", permuted(result.tensor.shape, undo))
        graph.set_input(reshape, 0, source)
        graph.set_outputs(reshape, [split])
        moved = graph.fuse([transpose], "Transpose", [split], {"perm": inverse(undo)}, outputs=[result])
        moved.position = reshape.position

    def _existing(self, source: Value, perm: Perm) -> Op | None:
        op = self.existing.get((source, perm))
        return op if op and op.alive and op.inputs[0] is source else None

    def _pass_through(self, op: Op) -> None:
        rule = RULES[op.type]
        operands = rule.operands(op)
        producers = (self.graph.producer(op.inputs[index], "Transpose") for index in operands)
        for perm, transpose in {permutation_of(p): p for p in producers if p}.items():
            passage = rule.passage(op, perm)
            # A pool is faster on channels-last images, whatever the Transposes cost.
            if passage and (passage.type or self._cost(op, operands, perm) < 0):
                self._push(op, operands, transpose, passage)
                return

    def _cost(self, op: Op, operands: Sequence[int], perm: Perm) -> int:
        cost = sum(self._operand_cost(op.input(index), perm) for index in operands)
        return cost + (max(map(_extent, op.outputs)) if self.promising.isdisjoint(op.outputs) else 0)

    def _operand_cost(self, value: Value, perm: Perm) -> int:
        if value.tensor.constant:
            return 0
        transpose = self.graph.producer(value, "Transpose")
        if transpose is None:
            return _extent(value)
        return -_extent(value) if permutation_of(transpose) == perm and self._can_go(transpose) else 0

    def _can_go(self, transpose: Op) -> bool:
        if transpose not in self.removable:
            readers = self.graph.readers(transpose.output)
            handled = all(op.type in RULES or op.type in _MERGING for op in readers)
            self.removable[transpose] = handled and transpose.output not in self.graph.kept
        return self.removable[transpose]

    def _push(self, op: Op, operands: Sequence[int], transpose: Op, passage: Passage) -> None:
        graph, undo = self.graph, inverse(permutation_of(transpose))
        for index in operands:
            old = graph.producer(op.inputs[index], "Transpose")
            graph.set_input(op, index, self._transposed(op, op.input(index), undo))
            graph.release(old, op)
        if passage.attrs:
            op.set_attrs(passage.attrs)
        if passage.type:
            op = graph.fuse([op], passage.type, op.inputs, op.attrs)
        if not is_identity(passage.perm):
            results, undo = op.outputs, inverse(passage.perm)
            graph.set_outputs(
                op, [derived(v, "untransposed", permuted(v.tensor.shape, undo)) for v in results]
            )
            for source, result in zip(op.outputs, results, strict=True):
                if graph.uses(result):
                    self._add(transpose, source, passage.perm, result)

    def _transposed(self, reader: Op, value: Value, perm: Perm) -> Value:
        """`value` with as many axes as `perm`, in that order."""
        missing = len(perm) - len(value.tensor.shape)
        shape = permuted((1,) * missing + value.tensor.shape, perm)
        if value.tensor.constant:
            return _reshaped_constant(value, shape)
        if before := self.graph.producer(value, "Transpose"):
            value, perm = before.input(0), permuted(unsqueezed(permutation_of(before), range(missing)), perm)
        if missing:
            flat, value = value, derived(value, "unsqueezed", (1,) * missing + value.tensor.shape)
            self.graph.add(reader, "Unsqueeze", value.name, [flat], [value], {"axes": tuple(range(missing))})
        if is_identity(perm):
            return value
        twin = self._existing(value, perm)
        return (twin or self._add(reader, value, perm, derived(value, "transposed", shape))).output

    def _add(self, beside: Op, source: Value, perm: Perm, result: Value) -> Op:
        op = self.graph.add(
            beside, "Transpose", f"{result.name}/Transpose", [source], [result], {"perm": perm}
        )
        self.existing[source, perm] = op
        return op
