"""A graph with every shape bound, its branches taken and its functions inlined. Passes edit a fork of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from costmodel.ir.calls import Call
from costmodel.ir.step import PINNED, Step, Value

NO_ATTRS: Mapping[str, Any] = {}
#: The steps that read each value, each with the index of that operand, as an ordered set.
_Uses = dict[Value, dict[tuple[Step, int], None]]


@dataclass(eq=False, repr=False)
class Program:
    """Read-only, and safe to share, unless it came from `fork` or `region` and is not yet frozen.

    Every edit takes constant time an operand. The indexes are built when they are first asked for.
    """

    name: str
    _steps: list[Step]
    inputs: list[Value]
    outputs: list[Value]
    #: What the model stores: initializers, and the outputs of Constant and ConstantOfShape.
    weights: list[Value]
    #: Every tensor by the model's own name.
    values: dict[str, Value]
    #: The size given to each symbolic dimension.
    dims: dict[str, int]
    #: Input and Weight nodes that the user wrote by hand, by node name.
    sources: dict[str, Value]
    #: Values that are needed outside, so that some step must output each as it is.
    kept: set[Value]
    #: For a region, the program that it was cut from.
    whole: Program | None = None
    editable: bool = False
    #: In a graph that was traced from PyTorch, the call that each step is part of, by the step's name.
    calls: Mapping[str, Call] = field(default_factory=dict)
    #: The names of the weights that a traced module does not train: buffers, and frozen parameters.
    frozen: frozenset[str] = frozenset()
    #: What the graph's maker says that a reader of its estimates should know.
    notes: tuple[str, ...] = ()
    #: Grows with every change, so that a caller can tell whether a pass did anything.
    edits: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self._ordered_at = 0
        self._by_op: dict[str, list[Step]] | None = None
        self._producers: dict[Value | None, Step] | None = None
        #: Of activations, and of constants: few passes ask who reads a weight.
        self._uses: list[_Uses | None] = [None, None]

    def fork(self) -> Program:
        """An editable copy."""
        steps = [step.copy(position, None) for position, step in enumerate(self.steps)]
        ends = {"inputs": self.inputs.copy(), "outputs": self.outputs.copy(), "kept": self.kept.copy()}
        return replace(self, _steps=steps, weights=self.weights.copy(), editable=True, **ends)  # type: ignore[arg-type]

    def region(self, steps: Iterable[Step], kept: set[Value]) -> Program:
        """An editable copy of some steps, for a runtime to make into kernels. Each remembers its origin."""
        copies = [step.copy(position, step) for position, step in enumerate(steps)]
        return replace(self, _steps=copies, kept=kept, whole=self, editable=True)

    def freeze(self) -> Program:
        self._steps, self.editable = self.steps, False
        return self

    # Reading

    @property
    def steps(self) -> list[Step]:
        """In topological order, as near to the model's own as it can be. Edits do not change this list."""
        if self._ordered_at != self.edits:
            alive = sorted([step for step in self._steps if step.alive], key=attrgetter("position"))
            self._steps, self._ordered_at = self._producers_first(alive), self.edits
        return self._steps.copy() if self.editable else self._steps

    def has(self, *ops: str) -> bool:
        by_op = self._op_index()
        return any(step.alive and step.op for op in ops for step in by_op.get(op, ()))

    def steps_of(self, *ops: str) -> Iterator[Step]:
        """The present steps of these operators, less those that go while the caller iterates."""
        by_op = self._op_index()
        found = [step for op in ops for step in by_op.get(op, ())]
        return (step for step in found if step.alive and step.op)

    def producer(self, value: Value | None, *ops: str) -> Step | None:
        step = (self._producers or self._producer_index()).get(value)
        return step if step and (not ops or step.op in ops) else None

    def model_producer(self, value: Value | None, *ops: str) -> Step | None:
        """As `producer`, but in the whole model, which also has the folded steps behind constants."""
        return (self.whole or self).producer(value, *ops)

    def uses(self, value: Value) -> int:
        """How many operands read `value`; being needed outside counts as one more."""
        return len(self._uses_of(value)) + (value in self.kept)

    def slots(self, value: Value) -> list[tuple[Step, int]]:
        """Each reader of `value`, with the index of that operand."""
        return list(self._uses_of(value))

    def readers(self, value: Value) -> list[Step]:
        return [step for step, _ in self._uses_of(value)]

    def sole_reader(self, value: Value, *ops: str) -> Step | None:
        """The one step that needs `value`, if it is of one of these operators."""
        uses = self._uses_of(value)
        if len(uses) != 1 or value in self.kept:
            return None
        ((step, _),) = uses
        return step if not ops or step.op in ops else None

    def private_producer(self, value: Value | None, *ops: str) -> Step | None:
        """The producer of a value that has a single use."""
        step = self.producer(value, *ops)
        return step if step and value and self.uses(value) == 1 else None

    # Editing

    def add(
        self,
        beside: Step,
        op: str,
        name: str,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value],
        attrs: Mapping[str, Any] = NO_ATTRS,
        inserted: bool = True,
    ) -> Step:
        """A new step that runs where and as often as `beside` does, and serves the same node."""
        like = beside.last_node
        if like.name:  # the user's rule is for that node alone
            like = replace(like, name="")
        step = Step(
            name, op, attrs, list(inputs), tuple(outputs), like, beside.position,
            beside.repeats, beside.after, beside.device, beside.priority, beside.module, beside.phase,
            beside.origin, inserted, True, layer=beside.layer,
        )  # fmt: skip
        return self.adopt(step)

    def adopt(self, step: Step) -> Step:
        """Take in a step that belongs to no program yet."""
        self._edit()
        self._steps.append(step)
        if self._by_op is not None:
            self._by_op.setdefault(step.op, []).append(step)
        if (producers := self._producers) is not None:
            for value in step.outputs:
                producers[value] = step
        for index, operand in enumerate(step.inputs):
            if operand is not None and (uses := self._uses[operand.tensor.constant]) is not None:
                uses.setdefault(operand, {})[step, index] = None
        return step

    def fuse(
        self,
        steps: Sequence[Step],
        op: str,
        inputs: Sequence[Value | None],
        attrs: Mapping[str, Any] = NO_ATTRS,
        name: str = "",
        outputs: Sequence[Value] | None = None,
    ) -> Step:
        """One step in place of several. It stands mainly for the first, and outputs what the last did."""
        main, last, inserted = steps[0], steps[-1], True
        for step in steps:
            self._unlink(step)
            inserted = inserted and step.inserted
        fused = self.add(main, op, name or main.name, inputs, outputs or last.outputs, attrs, inserted)
        fused.position, fused.absorbed = last.position, list(steps)
        return fused

    def remove(self, step: Step, heir: Step) -> None:
        """`heir` stands for its nodes from now on."""
        self._unlink(step)
        if heir.absorbed is None:
            heir.absorbed = []
        heir.absorbed.append(step)

    def release(self, step: Step | None, heir: Step) -> None:
        """Remove `step` if nothing needs it any more."""
        if step and step.alive and not any(map(self.uses, step.outputs)):
            self.remove(step, heir)

    def bypass(self, step: Step, source: Value) -> bool:
        """Drop a step whose first output equals `source`, unless that would lose a needed value."""
        heir = self.producer(source) or next(iter(self.readers(step.output)), None)
        if heir is None or step.output in self.kept or any(map(self.uses, step.outputs[1:])):
            return False
        self.redirect(step.output, source)
        self.remove(step, heir)
        return True

    def hand_back(self, step: Step, source: Value) -> bool:
        """Drop a step whose output equals `source`, by letting the producer of that write it."""
        producer = self.producer(source)
        if producer is None or source in self.kept:
            return False
        self.remove(step, producer)
        self.redirect(source, step.output)
        self.set_outputs(producer, [step.output if value is source else value for value in producer.outputs])
        return True

    def redirect(self, old: Value, new: Value) -> None:
        for step, index in self.slots(old):
            self.set_input(step, index, new)

    def set_input(self, step: Step, index: int, value: Value) -> None:
        self._edit()
        old = step.input(index)
        if (uses := self._uses[old.tensor.constant]) is not None:
            del uses[old][step, index]
        if (uses := self._uses[value.tensor.constant]) is not None:
            uses.setdefault(value, {})[step, index] = None
        step.inputs[index] = value
        step.edited |= old.tensor is not value.tensor

    def set_outputs(self, step: Step, outputs: Sequence[Value]) -> None:
        self._edit()
        if self._producers is not None:
            for value in step.outputs:
                del self._producers[value]
            self._producers.update(dict.fromkeys(outputs, step))
        step.outputs, step.edited = tuple(outputs), True

    def set_attrs(self, step: Step, changes: Mapping[str, Any]) -> None:
        self._edit()
        step.attrs, step.edited = {**step.attrs, **changes}, True

    def pin(self, step: Step) -> None:
        """Hide a step's operator from every later pass."""
        self._edit()
        step.last_node, step.op = step.node, PINNED

    def substitute(self, renewed: Mapping[Value, Value]) -> None:
        """Put new values in place of old ones wherever they stand, in one walk over the whole program."""
        self._edit()
        new: Callable[[Any, Any], Any] = renewed.get
        for step in self._steps:
            inputs, outputs = [new(v, v) for v in step.inputs], tuple([new(v, v) for v in step.outputs])
            if inputs != step.inputs or outputs != step.outputs:
                step.inputs, step.outputs, step.edited = inputs, outputs, True
            if step.after:
                step.after = tuple([new(value, value) for value in step.after])
        self.inputs, self.outputs, self.weights = (
            [new(value, value) for value in values] for values in (self.inputs, self.outputs, self.weights)
        )
        self.values, self.sources = (
            {name: new(value, value) for name, value in named.items()}
            for named in (self.values, self.sources)
        )
        self.kept = {new(value, value) for value in self.kept}
        self._producers, self._uses = None, [None, None]

    def _edit(self) -> None:
        assert self.editable, "a shared program is never changed: fork it"
        self.edits += 1

    def _unlink(self, step: Step) -> None:
        self._edit()
        step.alive = False
        if (producers := self._producers) is not None:
            for value in step.outputs:
                del producers[value]
        for index, operand in enumerate(step.inputs):
            if operand is not None and (uses := self._uses[operand.tensor.constant]) is not None:
                del uses[operand][step, index]

    # Each index is finished before it is stored, as several threads may read a frozen program.

    def _op_index(self) -> dict[str, list[Step]]:
        if self._by_op is None:
            by_op: dict[str, list[Step]] = {}
            for step in self._steps:
                by_op.setdefault(step.op, []).append(step)
            self._by_op = by_op
        return self._by_op

    def _producer_index(self) -> dict[Value | None, Step]:
        if self._producers is None:
            self._producers = {value: step for step in self._steps if step.alive for value in step.outputs}
        return self._producers

    def _uses_of(self, value: Value) -> Mapping[tuple[Step, int], None]:
        constant = value.tensor.constant
        if (uses := self._uses[constant]) is None:
            uses = {}
            for step in self._steps:
                for index, operand in enumerate(step.inputs if step.alive else ()):
                    if operand is not None and operand.tensor.constant is constant:
                        uses.setdefault(operand, {})[step, index] = None
            self._uses[constant] = uses
        return uses.get(value) or {}

    def _producers_first(self, steps: list[Step]) -> list[Step]:
        done: dict[Step, None] = {}
        producer_of = self._producer_index().get
        pending = steps[::-1]
        while pending:
            step = pending[-1]
            for value in step.inputs:
                if (producer := producer_of(value)) and producer not in done:
                    pending += [p for v in reversed(step.inputs) if (p := producer_of(v)) and p not in done]
                    break
            else:
                done[pending.pop()] = None
        return list(done)


Pass = Callable[[Program], None]


@dataclass(frozen=True)
class Rewrite:
    """A pass that tries one local rewrite on each step of some operators."""

    ops: tuple[str, ...]
    #: Takes the program, the step, and the keywords that the pass was called with.
    attempt: Callable[..., None]
    #: The rarest operator of its pattern: without one, there is nothing to try.
    needs: str

    def __call__(self, program: Program, **context: Any) -> None:
        if not self.needs or program.has(self.needs):
            for step in program.steps_of(*self.ops):
                self.attempt(program, step, **context)


def rewrite(*ops: str, needs: str = "") -> Callable[[Callable[..., None]], Rewrite]:
    return lambda attempt: Rewrite(ops, attempt, needs)


def in_turn(*passes: Pass) -> Pass:
    def run(program: Program) -> None:
        for one in passes:
            one(program)

    return run
