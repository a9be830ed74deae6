"""Matching a tree of steps upwards from its last one."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from math import isclose
from typing import NamedTuple, TypeAlias

from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value, scalar

#: A float is a constant of that number. A str names any value, and the same one wherever it recurs.
Operand: TypeAlias = "Pattern | Either | Through | Constant | float | str"

_COMMUTATIVE = ("Add", "Mul")
#: How far a constant may lie from a pattern's number, by its type.
_TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3}
_FULL_PRECISION_TOLERANCE = 1e-5
#: Exporters put a handful of steps between the parts of a composite; the bound keeps matching linear.
_MOST_STEPS_THROUGH = 7


class Pattern:
    """A step whose leading operands match, in either order if they commute. `name` names its output."""

    def __init__(self, op: str, *operands: Operand, name: str = "", in_order: bool = False) -> None:
        self.op, self.name = op, name
        self.orders = (operands, operands[::-1]) if op in _COMMUTATIVE and not in_order else (operands,)


class Either:
    """The first of several spellings that leads to a match."""

    def __init__(self, *spellings: Operand) -> None:
        self.spellings = spellings


class Through(NamedTuple):
    """`inner`, behind any steps of `ops` that each carry on an operand of their result's size."""

    ops: Container[str]
    inner: Operand
    name: str = ""


class Constant(NamedTuple):
    name: str = ""
    #: It has one element.
    single: bool = False


class Match(NamedTuple):
    values: dict[str, Value]
    #: Producers before their readers.
    steps: tuple[Step, ...]

    def step(self, name: str) -> Step:
        return next(step for step in self.steps if step.outputs[0] is self.values[name])

    def led_by(self, name: str) -> list[Step]:
        """Its steps, with the named one first."""
        main = self.step(name)
        return [main, *(step for step in self.steps if step is not main)]


def match(
    program: Program,
    last: Step,
    pattern: Operand,
    check: Callable[[Match], bool] = lambda found: True,
    *,
    closed: bool = True,
    past_conversions: bool = False,
) -> Match | None:
    """The first match that passes `check`. In a `closed` one, nothing else needs its inner values.

    `past_conversions` looks through the casts and quantisations that a what-if inserted.
    """
    matcher = _Matcher(program, past_conversions)
    for found in matcher.value(last.output, pattern, Match({}, ())):
        whole = Match(found.values, tuple(dict.fromkeys(found.steps)))
        if (not closed or _is_closed(program, whole.steps)) and check(whole):
            return whole
    return None


def is_number(value: Value, wanted: float) -> bool:
    if (number := scalar(value)) is None or (array := value.tensor.value) is None:
        return False
    # It was rounded to the type that it is stored in, whatever a what-if has made of that.
    return isclose(number, wanted, rel_tol=_TOLERANCES.get(array.dtype.name, _FULL_PRECISION_TOLERANCE))


def is_conversion(step: Step) -> bool:
    """Whether a what-if inserted it, to give an operand another type."""
    return step.inserted and step.op in ("Cast", "QuantizeLinear")


def _is_closed(program: Program, steps: Sequence[Step]) -> bool:
    read = [value for step in steps for value in step.inputs]
    return all(program.uses(value) == read.count(value) for step in steps[:-1] for value in step.outputs)


class _Matcher(NamedTuple):
    program: Program
    past_conversions: bool

    def value(self, value: Value, wanted: Operand, found: Match) -> Iterator[Match]:
        step = self.program.producer(value)
        conversion = step if self.past_conversions and step and is_conversion(step) else None
        source = conversion.input(0) if conversion else value
        if isinstance(wanted, Pattern):
            step = step if source is value else self.program.producer(source)
            if step and step.op == wanted.op:
                for inner in self._step(step, wanted, found):
                    yield inner if source is value else _with_step(inner, conversion)
        elif isinstance(wanted, str):
            yield from _bind(wanted, source, found)
        elif isinstance(wanted, Either):
            for spelling in wanted.spellings:
                yield from self.value(value, spelling, found)
        elif isinstance(wanted, Through):
            for inner in self._through(value, wanted, found, _MOST_STEPS_THROUGH):
                yield from _bind(wanted.name, source, inner)
        elif isinstance(wanted, Constant):
            if source.tensor.constant and (source.tensor.size == 1 or not wanted.single):
                yield from _bind(wanted.name, source, found)
        elif is_number(source, wanted):
            yield found

    def _step(self, step: Step, pattern: Pattern, found: Match) -> Iterator[Match]:
        for operands in pattern.orders:
            for inner in self._operands(step, operands, 0, found):
                yield from _bind(pattern.name, step.output, _with_step(inner, step))

    def _operands(self, step: Step, operands: Sequence[Operand], index: int, found: Match) -> Iterator[Match]:
        if index == len(operands):
            yield found
        elif value := step.optional(index):
            for partial in self.value(value, operands[index], found):
                yield from self._operands(step, operands, index + 1, partial)

    def _through(self, value: Value, wanted: Through, found: Match, reach: int) -> Iterator[Match]:
        yield from self.value(value, wanted.inner, found)
        step = self.program.producer(value)
        if step and reach and step.op in wanted.ops:
            for operand in dict.fromkeys(step.inputs):
                if operand and operand.tensor.size == value.tensor.size:
                    for inner in self._through(operand, wanted, found, reach - 1):
                        yield _with_step(inner, step)


def _with_step(found: Match, step: Step | None) -> Match:
    return Match(found.values, (*found.steps, step)) if step else found


def _bind(name: str, value: Value, found: Match) -> Iterator[Match]:
    if not name:
        yield found
    elif found.values.get(name, value) is value:
        yield Match({**found.values, name: value}, found.steps)
