"""Common subexpressions: equal ops on equal operands run once."""

from collections.abc import Hashable, Mapping
from typing import Any

from costmodel.ir.program import Program
from costmodel.ir.step import PINNED, Step, Value

#: onnxruntime compares constants by value up to this many elements, and larger ones by name.
_COMPARED_ELEMENTS = 8
#: How far back the recipe of a larger constant is compared, as of two transposes of one weight.
_COMPARED_DEPTH = 3
RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"}
)
#: Each quantised op keeps a DequantizeLinear of its own.
_NEVER_MERGED = RANDOM | {PINNED, "Opaque", "Dropout", "DequantizeLinear", "Loop", "Scan"}


def merge_duplicates(program: Program, only: str = "") -> None:
    merger = _Merger(program)
    for step in program.steps:
        if step.alive and only in ("", step.op):
            merger.visit(step)


class _Merger:
    def __init__(self, program: Program) -> None:
        self.program = program
        #: Constants cost time to compare, so an op's are looked at only once it has a rival.
        self.unrivalled: dict[Hashable, Step | None] = {}
        self.survivors: dict[Hashable, Step] = {}

    def visit(self, step: Step) -> None:
        program, survivor = self.program, self._first_like(step)
        if survivor is step or not program.kept.isdisjoint(step.outputs):
            return
        # These were passed over, as nothing else read their operand.
        lone_readers = [reader for value in survivor.outputs if (reader := program.sole_reader(value))]
        for old, new in zip(step.outputs, survivor.outputs, strict=True):
            program.redirect(old, new)
        program.remove(step, survivor)
        for reader in lone_readers:
            self._first_like(reader)

    def _first_like(self, step: Step) -> Step:
        variables = [value for value in step.inputs if value and not value.tensor.constant]
        if not variables or self.program.uses(variables[0]) < 2 or step.op in _NEVER_MERGED or "." in step.op:
            return step
        outline = (step.op, len(step.outputs), *variables)
        rival = self.unrivalled.setdefault(outline, step)
        if rival is step:
            return step
        if rival:
            self.survivors[outline, _details(self.program, rival)], self.unrivalled[outline] = rival, None
        return self.survivors.setdefault((outline, _details(self.program, step)), step)


def _details(program: Program, step: Step) -> Hashable:
    return _attrs_key(step.attrs), *(identity_of(program, value) for value in step.inputs)


def _attrs_key(attrs: Mapping[str, Any]) -> str:
    return repr(sorted(attrs.items()))


def identity_of(program: Program, value: Value | None, depth: int = _COMPARED_DEPTH) -> Hashable:
    """Equal for operands that onnxruntime takes to be the same."""
    if value is None or not value.tensor.constant:
        return value
    held, step = value.tensor, program.model_producer(value)
    if held.size <= _COMPARED_ELEMENTS and (array := held.value) is not None:
        return held.dtype, held.shape, array.tobytes()
    if step is None or not step.inputs or not depth:
        return value
    operands = (identity_of(program, operand, depth - 1) for operand in step.inputs)
    return step.op, step.outputs.index(value), _attrs_key(step.attrs), *operands
