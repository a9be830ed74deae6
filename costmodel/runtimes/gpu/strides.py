"""Where a tensor's elements lie in memory, which decides whether an operator is a view or a copy."""

from collections.abc import Sequence
from math import prod

from costmodel.ir.node import Node
from costmodel.ir.tensor import Shape

#: In elements, by axis. The stride of an axis of size 1 means nothing.
Strides = tuple[int, ...]


def dense(shape: Shape, order: Sequence[int]) -> Strides:
    """Without gaps, with the axes of `order` from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def contiguous(shape: Shape) -> Strides:
    return dense(shape, range(len(shape)))


def channels_last(shape: Shape) -> Strides:
    return dense(shape, (0, *range(2, len(shape)), 1)) if len(shape) > 2 else contiguous(shape)


def alike(shape: Shape, first: Strides, second: Strides) -> bool:
    return all(size <= 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


def axis_order(shape: Shape, strides: Strides) -> list[int]:
    """From outermost to innermost. A broadcast axis counts as outside the others."""
    return sorted(range(len(shape)), key=lambda axis: -(strides[axis] or prod(shape) + 1))


def innermost(shape: Shape, strides: Strides) -> int | None:
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    return min(moving, key=strides.__getitem__, default=None)


def is_channels_last(shape: Shape, strides: Strides) -> bool:
    return innermost(shape, strides) == 1 and prod(shape[2:]) > 1


def reshaped(shape: Shape, strides: Strides, new_shape: Shape) -> Strides | None:
    """None where the new axes would span a gap, so that the elements have to be copied."""
    if prod(shape) <= 1:
        return contiguous(new_shape)
    runs: list[list[int]] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= size
        elif size > 1:
            runs.append([size, stride])
    result, remaining = [], iter(runs)
    left, stride = 1, 1
    for size in reversed(new_shape):
        if left == 1 and size > 1:
            left, stride = next(remaining)
        if left % size:
            return None
        result.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(result))


def suits_gemm(shape: Shape, strides: Strides) -> bool:
    """A GEMM takes either matrix axis as the dense one, and one stride from matrix to matrix."""
    if len(shape) < 2:
        return True
    rows_or_columns = any(strides[axis] == 1 or shape[axis] == 1 for axis in (-1, -2))
    return rows_or_columns and reshaped(shape[:-2], strides[:-2], (prod(shape[:-2]),)) is not None


def viewed(node: Node, strides: Strides) -> tuple[Strides, ...] | None:
    """The outputs' strides, if PyTorch runs this data-moving operator as a view of operand 0."""
    shape, result = node.input(0).shape, node.outputs[0].shape
    match node.qualified_op:
        case "Transpose":
            return (tuple(strides[axis] for axis in node.attrs.get("perm") or range(len(shape))[::-1]),)
        case "Split":
            return (strides,) * len(node.outputs)
        case "Slice":
            steps = node.ints(4) or ()
            by_axis = dict(
                zip([axis % len(shape) for axis in node.ints(3) or range(len(steps))], steps, strict=False)
            )
            if all(step > 0 for step in steps):
                return (tuple(stride * by_axis.get(axis, 1) for axis, stride in enumerate(strides)),)
        case "Expand":
            kept = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
            return ((0,) * (len(result) - len(shape)) + kept,)
        case "Gather" if node.input(1).constant and not node.input(1).shape:
            axis = node.attrs.get("axis", 0) % len(shape)
            return (strides[:axis] + strides[axis + 1 :],)
    return None
