"""Matching a tree of ops upwards from its last one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import isclose
from typing import NamedTuple

from costmodel.ir.program import Value
from costmodel.runtimes.onnxruntime.op_graph import Op, OpGraph, scalar

_COMMUTATIVE = ("Add", "Mul")
#: How far a constant may lie from a pattern's number, by its type.
_TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3}
_FULL_PRECISION_TOLERANCE = 1e-5


class Pattern:
    """An op whose leading operands match, each a Pattern, a constant's number, or a name for any value.

    A name that occurs twice means the same value. `name` names the op's own output in the same way.
    """

    def __init__(self, kind: str, *operands: Pattern | float | str, name: str = "") -> None:
        self.type, self.name = kind, name
        self.orders = (operands, operands[::-1]) if kind in _COMMUTATIVE else (operands,)


class Match(NamedTuple):
    values: dict[str, Value]
    #: Producers before their readers.
    ops: tuple[Op, ...]

    def op(self, name: str) -> Op:
        return next(op for op in self.ops if op.output is self.values[name])


def match(graph: OpGraph, last: Op, *patterns: Pattern) -> Match | None:
    """The first match whose inner values nothing else needs."""
    for pattern in patterns:
        for found in _match_op(graph, last, pattern, Match({}, ())):
            ops = tuple(dict.fromkeys(found.ops))
            if _is_closed(graph, ops):
                return Match(found.values, ops)
    return None


def _is_closed(graph: OpGraph, ops: Sequence[Op]) -> bool:
    read = [value for op in ops for value in op.inputs]
    return all(graph.uses(value) == read.count(value) for op in ops[:-1] for value in op.outputs)


def _match_op(graph: OpGraph, op: Op | None, pattern: Pattern, found: Match) -> Iterator[Match]:
    if op is None or op.type != pattern.type:
        return
    for operands in pattern.orders:
        for inner in _match_operands(graph, op, operands, 0, found):
            whole = Match(inner.values, (*inner.ops, op))
            yield from _bind(pattern.name, op.output, whole) if pattern.name else (whole,)


def _match_operands(
    graph: OpGraph, op: Op, operands: Sequence[Pattern | float | str], index: int, found: Match
) -> Iterator[Match]:
    if index == len(operands):
        yield found
    elif value := op.optional(index):
        for partial in _match_value(graph, value, operands[index], found):
            yield from _match_operands(graph, op, operands, index + 1, partial)


def _match_value(
    graph: OpGraph, value: Value, wanted: Pattern | float | str, found: Match
) -> Iterator[Match]:
    if isinstance(wanted, Pattern):
        yield from _match_op(graph, graph.producer(value), wanted, found)
    elif isinstance(wanted, str):
        yield from _bind(wanted, value, found)
    elif is_number(value, wanted):
        yield found


def is_number(value: Value, wanted: float) -> bool:
    tolerance = _TOLERANCES.get(value.tensor.dtype, _FULL_PRECISION_TOLERANCE)
    return (number := scalar(value)) is not None and isclose(number, wanted, rel_tol=tolerance)


def _bind(name: str, value: Value, found: Match) -> Iterator[Match]:
    if found.values.get(name, value) is value:
        yield Match({**found.values, name: value}, found.ops)
