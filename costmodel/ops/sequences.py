"""Sequences and optionals. A present optional is just its element."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from costmodel.common.errors import LimitError
from costmodel.common.limits import MAX_OUTPUTS
from costmodel.ir.node import Node
from costmodel.ir.stored_tensors import known_tensor
from costmodel.ir.tensor import Tensor, dtype_name, sequence, tensor
from costmodel.ir.work import Work
from costmodel.ops.movement import copy, description, view
from costmodel.ops.rules import NeedsValue, rule, shape_rule


def check_member_count(count: int) -> None:
    if count > MAX_OUTPUTS:
        raise LimitError(f"A sequence would have {count:,} members; the limit is {MAX_OUTPUTS:,}.")


@dataclass(frozen=True, eq=False)
class _Prefix(Sequence[Tensor]):
    """The first members of a list that longer sequences share, so that a chain of appends stays linear."""

    shared: list[Tensor]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return (
            self.shared[: self.length][index]
            if isinstance(index, slice)
            else self.shared[range(self.length)[index]]
        )


def _with_last(held: Tensor, new: Tensor) -> Tensor:
    members = held.items
    length = len(members or ())
    shared = members.shared if isinstance(members, _Prefix) else list(members or ())
    if len(shared) == length:
        shared.append(new)
    if shared[length] is not new:  # another sequence went on from here first
        shared = [*shared[:length], new]
    size = held.size + new.size
    return Tensor(new.dtype, (size,), size, held.bytes + new.bytes, items=_Prefix(shared, length + 1))


def _members(node: Node) -> Sequence[Tensor]:
    """An input declared as a sequence stands for one member."""
    held = node.input(0)
    return [held] if held.items is None else held.items


@shape_rule("SequenceEmpty")
def sequence_empty(node: Node) -> list[Tensor]:
    return [sequence(dtype_name(node.attrs.get("dtype", "float32")), ())]


@shape_rule("SequenceConstruct")
def sequence_construct(node: Node) -> list[Tensor]:
    check_member_count(len(node.inputs))
    return [sequence(node.input(0).dtype, tuple(filter(None, node.inputs)))]


@shape_rule("SequenceLength")
def sequence_length(node: Node) -> list[Tensor]:
    return [known_tensor("int64", np.array(len(_members(node))))]


def _position(node: Node, operand: int, members: Sequence[Tensor]) -> tuple[int | None, bool]:
    """The position asked for, and whether not knowing it leaves a shape in doubt."""
    position = node.ints(operand)
    unknown = position is None and node.optional(operand) is not None
    return (position[0] if position else None), unknown and len({m.shape for m in members}) > 1


def _settled(output: Tensor, in_doubt: bool) -> list[Tensor]:
    if in_doubt:
        raise NeedsValue([output])
    return [output]


@shape_rule("SequenceAt")
def sequence_at(node: Node) -> list[Tensor]:
    members = _members(node)
    position, in_doubt = _position(node, 1, members)
    if position is not None:
        return [members[position]]
    largest = max(members, key=lambda member: member.size)
    return _settled(tensor(largest.dtype, largest.shape), in_doubt)


@shape_rule("SequenceInsert")
def sequence_insert(node: Node) -> list[Tensor]:
    members, new = _members(node), node.input(1)
    check_member_count(len(members) + 1)
    if node.input(0).items is not None and (not node.optional(2) or node.ints(2) == (len(members),)):
        return [_with_last(node.input(0), new)]
    position, in_doubt = _position(node, 2, [*members, new])
    at = len(members) if position is None else position
    return _settled(sequence(new.dtype, (*members[:at], new, *members[at:])), in_doubt)


@shape_rule("SequenceErase")
def sequence_erase(node: Node) -> list[Tensor]:
    members = list(_members(node))
    position, in_doubt = _position(node, 1, members)
    erased = members.pop(-1 if position is None else position)
    return _settled(sequence(erased.dtype, tuple(members)), in_doubt)


@shape_rule("SplitToSequence")
def split_to_sequence(node: Node) -> list[Tensor]:
    x, split, sizes = node.input(0), node.optional(1), node.ints(1)
    axis = range(len(x.shape))[node.attrs.get("axis", 0)]
    length = x.shape[axis]
    check_member_count(split.size if split else 0)
    if split is not None and sizes is None:
        raise NeedsValue([sequence(x.dtype, (tensor(x.dtype, x.shape),))])
    if sizes is None or (split is not None and not split.shape):
        (chunk,) = sizes or (1,)
        check_member_count(-(-length // chunk))
        sizes = tuple(min(chunk, length - start) for start in range(0, length, chunk))
    keeps_axis = split is not None or node.attrs.get("keepdims", 1)
    shapes = [(*x.shape[:axis], *([size] if keeps_axis else []), *x.shape[axis + 1 :]) for size in sizes]
    return [sequence(x.dtype, tuple(tensor(x.dtype, shape) for shape in shapes))]


@shape_rule("ConcatFromSequence")
def concat_from_sequence(node: Node) -> list[Tensor]:
    members, axis = _members(node), node.attrs["axis"]
    sizes = list(members[0].shape)
    if node.attrs.get("new_axis"):
        sizes.insert(range(len(sizes) + 1)[axis], len(members))
    else:
        sizes[axis] = sum(member.shape[axis] for member in members)
    return [tensor(members[0].dtype, tuple(sizes))]


@shape_rule("Optional", "OptionalGetElement")
def optional(node: Node) -> list[Tensor]:
    return [node.optional(0) or sequence("float32", ())]


@shape_rule("OptionalHasElement")
def optional_has_element(node: Node) -> list[Tensor]:
    """Whether an optional graph input is fed is known only at run time."""
    held = node.optional(0)
    if held is None or held.constant:
        return [known_tensor("bool", np.array(held is not None and held.items != ()))]
    return [tensor("bool", ())]


@rule("Optional")
def wrap(node: Node) -> Work:
    return view(node) if node.optional(0) else description(node)


rule("OptionalGetElement", "SequenceAt", "SequenceErase")(view)
rule("SequenceLength", "SequenceEmpty", "OptionalHasElement")(description)
rule("SequenceConstruct", "SequenceInsert", "SplitToSequence", "ConcatFromSequence")(copy)
