"""Axis permutations, as Transpose takes them."""

from collections.abc import Collection, Sequence

from costmodel.ir.step import Step

Perm = tuple[int, ...]


def permutation_of(transpose: Step) -> Perm:
    rank = len(transpose.output.tensor.shape)
    return tuple(transpose.attrs.get("perm") or range(rank - 1, -1, -1))


def permuted(items: Sequence[int], perm: Perm) -> tuple[int, ...]:
    """Also composes: transposing by `first` and then by `second` is `permuted(first, second)`."""
    return tuple(items[axis] for axis in perm)


def inverse(perm: Perm) -> Perm:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def is_identity(perm: Perm) -> bool:
    return perm == tuple(range(len(perm)))


def channels_last(rank: int) -> Perm:
    return (0, *range(2, rank), 1)


def squeezed(perm: Perm, source_axes: Collection[int]) -> Perm:
    """What is left of `perm` once these axes of its operand are gone."""
    left = [axis for axis in perm if axis not in source_axes]
    return tuple(sorted(left).index(axis) for axis in left)


def unsqueezed(perm: Perm, new_axes: Collection[int]) -> Perm:
    """`perm` for a tensor with more axes, which stay where they are."""
    rank = len(perm) + len(new_axes)
    old_axes = [axis for axis in range(rank) if axis not in new_axes]
    moved = iter(permuted(old_axes, perm))
    return tuple(axis if axis in new_axes else next(moved) for axis in range(rank))
