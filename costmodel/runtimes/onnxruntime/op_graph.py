"""The editable copy of a region that the passes rewrite. Every edit takes constant time an operand."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from costmodel.ir.program import Step, Value
from costmodel.ir.tensor import Shape, tensor
from costmodel.runtimes.onnxruntime.providers import Provider

MICROSOFT = "com.microsoft."
#: The type of an op that no pass may touch, because the user prices it or its shapes make no sense.
PINNED = ""
NO_ATTRS: Mapping[str, Any] = {}


@dataclass(slots=True, eq=False)
class Op:
    """A node of onnxruntime's graph."""

    #: Qualified by its domain.
    type: str
    name: str
    attrs: Mapping[str, Any]
    inputs: list[Value | None]
    outputs: tuple[Value, ...]
    #: The step that it mainly stands for, or serves.
    step: Step
    position: int
    #: No longer described by its step's Node.
    edited: bool = False
    inserted: bool = False
    alive: bool = True
    #: The ops that were fused into this one or dropped beside it.
    absorbed: list[Op] | None = None

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def opset(self) -> int:
        return self.step.node.opset

    def input(self, index: int) -> Value:
        """A required operand, which shape inference has seen already."""
        value = self.inputs[index]
        assert value is not None
        return value

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def other(self, value: Value) -> Value:
        """The operand of a binary op that is not `value`."""
        return self.input(1 if self.inputs[0] is value else 0)

    def ints(self, index: int, attr: str = "") -> tuple[int, ...] | None:
        """As `Node.ints`, but only for what onnxruntime knows before the run."""
        if attr in self.attrs:
            return tuple(self.attrs[attr])
        value = self.optional(index)
        array = value.tensor.value if value and value.tensor.constant else None
        return None if array is None else tuple(int(element) for element in array.flat)

    def set_attrs(self, changes: Mapping[str, Any]) -> None:
        self.attrs, self.edited = {**self.attrs, **changes}, True

    def absorb(self, other: Op) -> None:
        if self.absorbed is None:
            self.absorbed = []
        self.absorbed.append(other)

    def steps(self) -> tuple[Step, ...]:
        if self.absorbed is None:
            return (self.step,)
        ops = [self]
        for op in ops:
            ops += op.absorbed or ()
        return tuple(dict.fromkeys(op.step for op in ops))


def op_types(names: str, domain: str = "") -> frozenset[str]:
    """From names with spaces between them."""
    return frozenset(domain + name for name in names.split())


def derived(value: Value, suffix: str, shape: Shape | None = None, dtype: str | None = None) -> Value:
    """A value of the runtime's own: `value` in another shape or type."""
    old = value.tensor
    new = tensor(dtype or old.dtype, old.shape if shape is None else shape, old.constant)
    return Value(f"{value.name}/{suffix}", new)


def made_constant(name: str, dtype: str, shape: Shape) -> Value:
    """A weight that the optimiser computes, such as a folded bias."""
    return Value(name, tensor(dtype, shape, True))


def scalar(value: Value | None) -> float | None:
    """The number in a constant of one element."""
    if value is None or value.tensor.size != 1 or not value.tensor.constant or value.tensor.dtype == "string":
        return None
    array = value.tensor.value
    return None if array is None else float(array.flat[0].real)


def is_constant(value: Value | None) -> bool:
    """A left-out operand counts as constant."""
    return value is None or value.tensor.constant


class OpGraph:
    def __init__(self, ops: Iterable[Op], kept: set[Value], provider: Provider) -> None:
        self.kept = kept
        self.provider = provider
        #: Grows with every change, so that a caller can tell whether a pass did anything.
        self.edits = 0
        self._ops: list[Op] = []
        self._by_type: dict[str, list[Op]] = {}
        self._producers: dict[Value | None, Op] = {}
        #: The (op, operand index) pairs that read each value, constants aside, as an ordered set.
        self._uses: dict[Value, dict[tuple[Op, int], None]] = {}
        for op in ops:
            self._link(op)
        self._ordered_at = self.edits

    def has(self, *types: str) -> bool:
        return any(op.alive for kind in types for op in self._by_type.get(kind, ()))

    def reads(self, dtype: str) -> bool:
        """Whether any op reads, or once read, a tensor of this type other than a constant."""
        return any(value.tensor.dtype == dtype for value in self._uses)

    def of_type(self, *types: str) -> Iterator[Op]:
        """The present ops of these types, less those that go while the caller iterates."""
        found = [op for kind in types for op in self._by_type.get(kind, ())]
        return (op for op in found if op.alive)

    def producer(self, value: Value | None, *types: str) -> Op | None:
        op = self._producers.get(value)
        return op if op and (not types or op.type in types) else None

    def uses(self, value: Value) -> int:
        """How many operands read `value`; being needed outside counts as one more."""
        return len(self._uses.get(value, ())) + (value in self.kept)

    def slots(self, value: Value) -> list[tuple[Op, int]]:
        """Each reader of `value`, with the index of that operand."""
        return list(self._uses.get(value, ()))

    def readers(self, value: Value) -> list[Op]:
        return [op for op, _ in self._uses.get(value, ())]

    def sole_reader(self, value: Value, *types: str) -> Op | None:
        """The one op that needs `value`, if it is of one of these types."""
        uses = self._uses.get(value, ())
        if len(uses) != 1 or value in self.kept:
            return None
        ((op, _),) = uses
        return op if not types or op.type in types else None

    def private_producer(self, value: Value | None, *types: str) -> Op | None:
        """The producer of a value that has a single use."""
        op = self.producer(value, *types)
        return op if op and value and self.uses(value) == 1 else None

    def ordered(self) -> list[Op]:
        """The ops in topological order, as near to the model's own as it can be."""
        if self._ordered_at != self.edits:
            self._ops = self._sorted(sorted((op for op in self._ops if op.alive), key=attrgetter("position")))
            self._ordered_at = self.edits
        return list(self._ops)

    def add(
        self,
        beside: Op,
        kind: str,
        name: str,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value],
        attrs: Mapping[str, Any] = NO_ATTRS,
        inserted: bool = True,
    ) -> Op:
        """A new op that serves the step of `beside`."""
        op = Op(kind, name, attrs, list(inputs), tuple(outputs), beside.step, beside.position, True, inserted)
        self._link(op)
        return op

    def fuse(
        self,
        ops: Sequence[Op],
        kind: str,
        inputs: Sequence[Value | None],
        attrs: Mapping[str, Any] = NO_ATTRS,
        name: str = "",
        outputs: Sequence[Value] | None = None,
    ) -> Op:
        """One op in place of several. It stands mainly for the first, and outputs what the last did."""
        main, last = ops[0], ops[-1]
        for op in ops:
            self._unlink(op)
        inserted = all(op.inserted for op in ops)
        fused = self.add(main, kind, name or main.name, inputs, outputs or last.outputs, attrs, inserted)
        fused.position, fused.absorbed = last.position, list(ops)
        return fused

    def remove(self, op: Op, heir: Op) -> None:
        self._unlink(op)
        heir.absorb(op)

    def release(self, op: Op | None, heir: Op) -> None:
        """Remove `op` if nothing needs it any more."""
        if op and op.alive and not any(map(self.uses, op.outputs)):
            self.remove(op, heir)

    def bypass(self, op: Op, source: Value) -> bool:
        """Drop an op whose first output equals `source`, unless that would lose a needed value."""
        readers = self.readers(op.output)
        heir = self.producer(source) or (readers[0] if readers else None)
        if heir is None or op.output in self.kept or any(map(self.uses, op.outputs[1:])):
            return False
        self.redirect(op.output, source)
        self.remove(op, heir)
        return True

    def hand_back(self, op: Op, source: Value) -> bool:
        """Drop an op whose output equals `source`, by letting the producer of that write it."""
        producer = self.producer(source)
        if producer is None or source in self.kept:
            return False
        self.remove(op, producer)
        self.redirect(source, op.output)
        self.set_outputs(producer, [op.output if value is source else value for value in producer.outputs])
        return True

    def redirect(self, old: Value, new: Value) -> None:
        for op, index in self.slots(old):
            self.set_input(op, index, new)

    def set_input(self, op: Op, index: int, value: Value) -> None:
        old = op.input(index)
        if not old.tensor.constant:
            del self._uses[old][op, index]
        if not value.tensor.constant:
            self._uses.setdefault(value, {})[op, index] = None
        op.inputs[index] = value
        op.edited |= old.tensor is not value.tensor
        self.edits += 1

    def set_outputs(self, op: Op, outputs: Sequence[Value]) -> None:
        for value in op.outputs:
            del self._producers[value]
        op.outputs, op.edited = tuple(outputs), True
        self._producers.update(dict.fromkeys(outputs, op))
        self.edits += 1

    def _link(self, op: Op) -> None:
        self._ops.append(op)
        self._by_type.setdefault(op.type, []).append(op)
        for value in op.outputs:
            self._producers[value] = op
        for index, operand in enumerate(op.inputs):
            if operand is not None and not operand.tensor.constant:
                self._uses.setdefault(operand, {})[op, index] = None
        self.edits += 1

    def _unlink(self, op: Op) -> None:
        op.alive = False
        for value in op.outputs:
            del self._producers[value]
        for index, operand in enumerate(op.inputs):
            if operand is not None and not operand.tensor.constant:
                del self._uses[operand][op, index]
        self.edits += 1

    def _sorted(self, ops: list[Op]) -> list[Op]:
        done: dict[Op, None] = {}
        producers = self._producers
        pending = ops[::-1]
        while pending:
            op = pending.pop()
            if op in done:
                continue
            waiting = [p for value in op.inputs if (p := producers.get(value)) and p not in done]
            if waiting:
                pending += [op, *reversed(waiting)]
            else:
                done[op] = None
        return list(done)


Pass = Callable[[OpGraph], None]


@dataclass(frozen=True)
class Rewrite:
    """A pass that tries one local rewrite on each op of some types."""

    types: tuple[str, ...]
    attempt: Callable[[OpGraph, Op], None]
    #: The rarest op of its pattern: without one, there is nothing to try.
    needs: str

    def __call__(self, graph: OpGraph) -> None:
        if not self.needs or graph.has(self.needs):
            for op in graph.of_type(*self.types):
                self.attempt(graph, op)


def rewrite(*types: str, needs: str = "") -> Callable[[Callable[[OpGraph, Op], None]], Rewrite]:
    return lambda attempt: Rewrite(types, attempt, needs)
