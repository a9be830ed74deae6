"""Common subexpressions: equal ops on equal operands run once."""

from collections.abc import Hashable, Mapping
from typing import Any

from costmodel.ir.program import Value
from costmodel.runtimes.onnxruntime.op_graph import PINNED, Op, OpGraph

#: onnxruntime compares constants by value up to this many elements, and larger ones by name.
_COMPARED_ELEMENTS = 8
#: How far back the recipe of a larger constant is compared, as of two transposes of one weight.
_COMPARED_DEPTH = 3
RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"}
)
#: Each quantised op keeps a DequantizeLinear of its own.
_NEVER_MERGED = RANDOM | {PINNED, "Opaque", "Dropout", "DequantizeLinear", "Loop", "Scan"}


def merge_duplicates(graph: OpGraph, only: str = "") -> None:
    merger = _Merger(graph)
    for op in graph.ordered():
        if op.alive and only in ("", op.type):
            merger.visit(op)


class _Merger:
    def __init__(self, graph: OpGraph) -> None:
        self.graph = graph
        #: Constants cost time to compare, so an op's are looked at only once it has a rival.
        self.unrivalled: dict[Hashable, Op | None] = {}
        self.survivors: dict[Hashable, Op] = {}

    def visit(self, op: Op) -> None:
        graph, survivor = self.graph, self._first_like(op)
        if survivor is op or not graph.kept.isdisjoint(op.outputs):
            return
        # These were passed over, as nothing else read their operand.
        lone_readers = [reader for value in survivor.outputs if (reader := graph.sole_reader(value))]
        for old, new in zip(op.outputs, survivor.outputs, strict=True):
            graph.redirect(old, new)
        graph.remove(op, survivor)
        for reader in lone_readers:
            self._first_like(reader)

    def _first_like(self, op: Op) -> Op:
        variables = [value for value in op.inputs if value and not value.tensor.constant]
        if not variables or self.graph.uses(variables[0]) < 2 or op.type in _NEVER_MERGED or "." in op.type:
            return op
        outline = (op.type, len(op.outputs), *variables)
        rival = self.unrivalled.setdefault(outline, op)
        if rival is op:
            return op
        if rival:
            self.survivors[outline, _details(rival)], self.unrivalled[outline] = rival, None
        return self.survivors.setdefault((outline, _details(op)), op)


def _details(op: Op) -> Hashable:
    return _attrs_key(op.attrs), *map(identity_of, op.inputs)


def _attrs_key(attrs: Mapping[str, Any]) -> str:
    return repr(sorted(attrs.items()))


def identity_of(value: Value | None, depth: int = _COMPARED_DEPTH) -> Hashable:
    """Equal for operands that onnxruntime takes to be the same."""
    if value is None or not value.tensor.constant:
        return value
    held, step = value.tensor, value.producer
    if held.size <= _COMPARED_ELEMENTS and (array := held.value) is not None:
        return held.dtype, held.shape, array.tobytes()
    if step is None or not step.inputs or not depth:
        return value
    operands = (identity_of(operand, depth - 1) for operand in step.inputs)
    return step.op, step.outputs.index(value), _attrs_key(step.node.attrs), *operands
