"""Following a split through a program, and then cutting the program to one rank's share.

Operands that only describe shapes keep the whole model's numbers: nothing infers a shape after binding.
"""

from functools import lru_cache
from math import gcd
from typing import Any, NamedTuple

from costmodel.common.errors import OptionError
from costmodel.ir.program import Program
from costmodel.ir.step import Sharding, Step, Value
from costmodel.ir.tensor import Shape, Tensor, tensor
from costmodel.ops.collectives import TAKE_PART
from costmodel.passes.sharding.axes import Axis, Passage, passage

_READS_NO_ELEMENTS = ("Shape", "Size")


class Part(NamedTuple):
    """How a value is split."""

    axis: Axis
    #: Fewer than the ranks where several of them hold the same part, as with few key and value heads.
    ways: int
    #: The steps at which the split began.
    origins: frozenset[Step] = frozenset()


class Group(NamedTuple):
    """The ranks that share a split: how many, and how many devices apart."""

    ranks: int
    stride: int = 1


class Split:
    """The parts of one split, gathered step by step in the program's order."""

    def __init__(self, program: Program, group: Group) -> None:
        self.program, self.group = program, group
        self.parts: dict[Value | None, Part] = {}
        self.passages: dict[Step, Passage] = {}
        #: The operands of which a step takes its own part, as they are whole or less finely split.
        self._taken: list[tuple[Step, int, Part]] = []
        self._stored = {*program.weights, *program.inputs}

    def split_slots(self, step: Step) -> list[int]:
        slots = [slot for slot, value in enumerate(step.inputs) if value in self.parts]
        return [] if slots and step.op in _READS_NO_ELEMENTS else slots

    def passage_through(self, step: Step, slots: list[int]) -> Passage | None:
        """None where the step cannot work on these split operands."""
        axes = [self.parts[step.inputs[slot]].axis for slot in slots]
        found = None if step.conflicted else passage(step.node, slots[0], axes[0])
        if found and all(found.operands.get(s) == axis.index for s, axis in zip(slots, axes, strict=True)):
            return found
        return None

    def joined(self, step: Step, slots: list[int]) -> Part:
        """The finest of the operands' splits, with the origins of all."""
        parts = [self.parts[step.inputs[slot]] for slot in slots]
        if len(parts) == 1:
            return parts[0]
        return Part(parts[0].axis, max(p.ways for p in parts), frozenset().union(*(p.origins for p in parts)))

    def follow(self, step: Step, through: Passage, part: Part, padded: bool = False) -> None:
        """The step works on `part`. `padded` lets operands be split that the ranks do not divide."""
        self.passages[step] = through
        for slot, index in through.operands.items():
            value = step.input(slot)
            pieces = through.pieces.get(slot, value.tensor.shape[index])
            is_table = value.tensor.constant and pieces >= part.ways
            ways = part.ways if padded or is_table else gcd(part.ways, pieces)
            has = self.parts.get(value)
            if ways > (has.ways if has else 1):
                wanted = Part(Axis(index), ways)
                if has or not self._store_split(value, wanted):
                    self._taken.append((step, slot, wanted))
        outer = part.axis.outer if through.outer is None else through.outer
        for place, index in through.results.items():
            result = step.outputs[place]
            # A cache that the step hands on has as few heads as the one that it was given.
            ways = gcd(part.ways, result.tensor.shape[index]) if place else part.ways
            if ways > 1:
                self.parts[result] = Part(Axis(index, outer), ways, part.origins)

    def _store_split(self, value: Value, part: Part) -> bool:
        """Let each rank hold only its part of a weight or an input, if all that reads it can do with that."""
        if value in self._stored:
            shared = self.program.uses(value) > 1 and any(
                not passage(reader.node, slot, part.axis) for reader, slot in self.program.slots(value)
            )
            if not shared:
                self.parts[value] = part
            return not shared
        maker = self.program.producer(value)
        if maker is None or not value.tensor.constant or self.program.uses(value) > 1 or not maker.inputs:
            return False
        for index in range(len(maker.input(0).tensor.shape)):
            through = passage(maker.node, 0, Axis(index))
            if through and through.results.get(0) == part.axis.index:
                self.follow(maker, through, part)
                return True
        return False

    def cut(self) -> dict[Value, Value]:
        """Give every split value its part's shape. Returns the new values by the old."""
        program, renewed = self.program, dict[Value, Value]()
        ways = {(step, slot): part.ways for step, slot, part in self._taken}
        for step, through in self.passages.items():
            counts = {}
            for name, slot in through.counts.items():
                if name in step.attrs and (has := self.parts.get(step.optional(slot))):
                    counts[name] = -(-step.attrs[name] // ways.get((step, slot), has.ways))
            if counts:
                program.set_attrs(step, counts)
        shapes = [
            _part_of(step.input(slot).tensor, p.axis.index, p.ways).shape for step, slot, p in self._taken
        ]
        for value, part in self.parts.items():
            assert value
            own = _part_of(value.tensor, part.axis.index, part.ways)
            alias = renewed.get(value.alias, value.alias) if value.alias else None
            sharding = Sharding(part.ways, part.axis.index)
            renewed[value] = Value(value.name, own, value.guesses, value.role, alias, sharding)
        program.substitute(renewed)
        taken: dict[tuple[Value, Shape], Value] = {}
        for (step, slot, _), shape in zip(self._taken, shapes, strict=True):
            key = (step.input(slot), shape)
            taken[key] = taken.get(key) or exchanged(program, step, TAKE_PART, key[0], self.group, shape)
            program.set_input(step, slot, taken[key])
        return renewed


@lru_cache(maxsize=1 << 10)
def _part_of(whole: Tensor, axis: int, ways: int) -> Tensor:
    """Rounded up, as a vocabulary is padded."""
    shape = list(whole.shape)
    shape[axis] = -(-shape[axis] // ways)
    return tensor(whole.dtype, tuple(shape), whole.constant)


def exchanged(
    program: Program,
    beside: Step,
    op: str,
    value: Value,
    group: Group,
    shape: Shape | None = None,
    **more: Any,
) -> Value:
    """The result of a new collective on `value`, which runs before `beside`."""
    old = value.tensor
    result = tensor(old.dtype, old.shape if shape is None else shape, old.constant)
    made = Value(f"{value.name}/{op.rpartition('.')[2]}", result, value.guesses)
    program.add(beside, op, beside.name, [value], [made], _attrs(group, result.shape) | more)
    return made


def exchange_result(
    program: Program, step: Step, op: str, group: Group, own_shape: Shape | None = None, **more: Any
) -> Step:
    """Put a collective between a step and the readers of its result, which `own_shape` it now has."""
    total = step.output
    own = Value(
        f"{total.name}/part", tensor(total.tensor.dtype, own_shape or total.tensor.shape), total.guesses
    )
    program.set_outputs(step, [own, *step.outputs[1:]])
    return program.add(step, op, step.name, [own], [total], _attrs(group, total.tensor.shape) | more)


def _attrs(group: Group, shape: Shape) -> dict[str, Any]:
    return {"ranks": group.ranks, "stride": group.stride, "shape": shape}


def refusal(setting: str, step: Step, cause: str) -> OptionError:
    return OptionError(f"{setting} cannot split the node {step.name!r}: {cause}.")
