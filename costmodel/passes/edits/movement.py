"""Transposes that undo each other, and copies that a model could be written to avoid."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from costmodel.common.errors import OptionError, suggest
from costmodel.ir.node import Node, op_names
from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value, derived
from costmodel.ir.tensor import tensor
from costmodel.ir.work import Work
from costmodel.ops.movement import view
from costmodel.ops.rules import rule

COPYING_OPS = op_names("Transpose Concat Expand Tile Pad Slice")
#: They work element by element, so in any order of the axes.
_ORDERLESS = op_names(
    """Abs Add Cast Clip Div Dropout Elu Erf Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Log Mish Mul
    Neg Pow PRelu Reciprocal Relu Sigmoid Softplus Sqrt Sub Swish Tanh"""
)
_MOST_BETWEEN = 10
_IN_PLACE = "costmodel.InPlace"


def needless_transposes(program: Program) -> Iterator[list[Step]]:
    """Each Transpose that a later one undoes, the steps between them, and that later one."""
    taken: set[Step] = set()
    for first in program.steps_of("Transpose"):
        if first not in taken and not first.is_static and (steps := _round_trip(program, first)):
            taken.update(steps)
            yield steps


def _round_trip(program: Program, first: Step) -> list[Step]:
    steps, live, axes = [first], [first.output], _permutation(first)
    inside = {first.output}
    while len(steps) < _MOST_BETWEEN and program.kept.isdisjoint(live):
        readers = {reader for value in live for reader in program.readers(value)}.difference(steps)
        step = min(readers, key=lambda reader: reader.position, default=None)
        if step is None or not all(v is None or v in inside or v.tensor.constant for v in step.inputs):
            break
        if step.op == "Transpose":
            undoes = tuple(axes[axis] for axis in _permutation(step)) == tuple(range(len(axes)))
            return [*steps, step] if undoes and len(readers) == 1 else []
        if step.op not in _ORDERLESS or step.output.tensor.shape != first.output.tensor.shape:
            break
        steps.append(step)
        live.append(step.output)
        inside.add(step.output)
    return []


def _permutation(transpose: Step) -> tuple[int, ...]:
    return tuple(transpose.attrs.get("perm") or reversed(range(len(transpose.output.tensor.shape))))


def cancel_transposes(program: Program) -> None:
    found = list(needless_transposes(program))
    if not found:
        raise OptionError(f"edits: no Transpose of {program.name} is undone by a later one.")
    for first, *between, last in found:
        back, source = _permutation(last), first.input(0)
        renewed = {first.output: source}
        for step in between:
            for slot, value in enumerate(step.inputs):
                if value and (value in renewed or value.tensor.size > 1):
                    program.set_input(step, slot, renewed.get(value) or _permuted(value, back))
            old = step.output
            renewed[old] = replace(old, tensor=tensor(old.tensor.dtype, source.tensor.shape))
            program.set_outputs(step, [renewed[old], *step.outputs[1:]])
        program.remove(first, last)
        result = renewed[last.input(0)]
        program.set_input(last, 0, result)
        if not (program.bypass(last, result) or (between and program.hand_back(last, result))):
            program.fuse([last], "Identity", [result])


def _permuted(constant: Value, axes: tuple[int, ...]) -> Value:
    shape = (1,) * (len(axes) - len(constant.tensor.shape)) + constant.tensor.shape
    return derived(constant, "permuted", tuple(shape[axis] for axis in axes))


def avoid_copies(program: Program, names: Collection[str]) -> None:
    """Each becomes a view, as if what comes before it wrote its result in place."""
    copying = {step.name: step for step in program.steps if step.op in COPYING_OPS and not step.folded}
    for name in dict.fromkeys(names):
        if (step := copying.get(name)) is None:
            ops = ", ".join(sorted(COPYING_OPS))
            raise OptionError(f"edits: {name!r} is no running {ops} node. {suggest(name, copying)}")
        # The view stands for the largest part, and waits for the others.
        parts = sorted(filter(None, step.inputs), key=lambda v: (v.tensor.constant, -v.tensor.size))
        program.fuse([step], _IN_PLACE, parts)


@rule(_IN_PLACE)
def _in_place(node: Node) -> Work:
    return view(node)
