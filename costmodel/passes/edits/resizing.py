"""Giving every axis of one size another size, as a change of one hyperparameter would."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

import numpy as np

from costmodel.common.errors import OptionError
from costmodel.ir.program import Program
from costmodel.ir.step import Step
from costmodel.ir.tensor import Contents, Shape, Tensor, tensor, with_contents
from costmodel.ops.costing import Costing

#: A layer's weights hold its width up to so many times side by side: queries, keys and values, or an MLP.
_MOST_SIDE_BY_SIDE = 4
_SIZE_ATTRIBUTES = ("group", "split", "hidden_size")
_MOST_AXES = 8


def resize(program: Program, asked: Mapping[int, int], costing: Costing) -> None:
    values = {value for step in program.steps for value in (*step.inputs, *step.outputs) if value}
    present = {size for value in values for size in value.tensor.shape}
    if absent := asked.keys() - present:
        raise OptionError(f"edits: no tensor of {program.name} has an axis of {min(absent)} to resize.")
    sizes = sizes_that_follow(program, asked)
    sound = [step for step in program.steps if not (step.folded or costing.refusal(step.node))]
    tensors = {old: _resized(old, sizes) for old in {value.tensor for value in values}}
    renewed = {v: replace(v, tensor=tensors[v.tensor]) for v in values if tensors[v.tensor] is not v.tensor}
    for value in renewed.values():
        value.alias = value.alias and renewed.get(value.alias, value.alias)
    program.substitute(renewed)
    program.dims = {name: sizes.get(size, size) for name, size in program.dims.items()}
    for step in sound:
        _resize_attributes(program, step, sizes)
        if cause := costing.refusal(step.node):
            raise OptionError(f"edits: after the resize, {step.name!r} makes no sense: {cause}.")


def sizes_that_follow(program: Program, asked: Mapping[int, int]) -> dict[int, int]:
    """With the weights' multiples of each size, and what reshapes split it into or merge it with."""
    stored = {size for weight in program.weights for size in weight.tensor.shape}
    multiples = [(n * old, n * new) for old, new in asked.items() for n in range(2, _MOST_SIDE_BY_SIDE + 1)]
    sizes = {old: new for old, new in multiples if old in stored} | dict(asked)
    reshapes = [step for step in program.steps if step.op in ("Reshape", "Flatten") and not step.folded]
    groups = {group: step for step in reshapes for group in _groups(step.input(0).tensor, step.output.tensor)}
    known = 0
    while known < len(sizes):
        known = len(sizes)
        for sides, step in groups.items():
            if not _balance(*sides, sizes):
                shapes = " to ".join(str(list(side)) for side in sides)
                raise OptionError(
                    f"edits: {step.name!r} reshapes {shapes}, which the new size does not allow."
                )
    return sizes


def _groups(source: Tensor, result: Tensor) -> Iterator[tuple[Shape, Shape]]:
    """The runs of axes that a reshape splits or merges."""
    if source.size != result.size or not source.size:
        return
    first, second = ([size for size in side.shape if size > 1] for side in (source, result))
    while first:
        left, right = [first.pop(0)], [second.pop(0)]
        while prod(left) != prod(right):
            left.append(first.pop(0)) if prod(left) < prod(right) else right.append(second.pop(0))
        yield tuple(left), tuple(right)


def _balance(first: Shape, second: Shape, sizes: dict[int, int]) -> bool:
    """Where only one side has changed, the other's last axis takes up the difference."""
    totals = [prod(sizes.get(size, size) for size in side) for side in (first, second)]
    if totals[0] == totals[1]:
        return True
    for side, wanted in zip((first, second), reversed(totals), strict=True):
        if sizes.keys().isdisjoint(side) and side.count(side[-1]) == 1 and wanted % prod(side[:-1]) == 0:
            sizes[side[-1]] = wanted // prod(side[:-1])
            return True
    return False


def _resized(old: Tensor, sizes: Mapping[int, int]) -> Tensor:
    shape = tuple([sizes.get(size, size) for size in old.shape])
    if shape != old.shape and old.items is None:
        return tensor(old.dtype, shape, old.constant)
    # Small integer operands are shapes, and the ends of slices.
    if old.dtype == "int64" and old.size <= _MOST_AXES and (array := old.value) is not None:
        numbers = [sizes.get(number, number) for number in array.ravel().tolist()]
        if numbers != array.ravel().tolist():
            return with_contents(old, Contents(np.array(numbers).reshape(array.shape)), old.constant)
    return old


def _resize_attributes(program: Program, step: Step, sizes: Mapping[int, int]) -> None:
    for name in step.attrs.keys() & _SIZE_ATTRIBUTES:
        old = step.attrs[name]
        new = tuple(sizes.get(size, size) for size in old) if type(old) is tuple else sizes.get(old, old)
        if new != old:
            program.set_attrs(step, {name: new})
