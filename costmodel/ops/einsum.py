"""Einsum, as a chain of matrix products from left to right."""

from math import prod

from costmodel.ir.node import Node
from costmodel.ir.tensor import Shape
from costmodel.ir.work import Gemm, Kind, Work
from costmodel.ops.counting import Ops, work
from costmodel.ops.rules import rule

#: A label's size. The axes under an ellipsis are labelled by their distance from its end.
Axes = dict[str, int]


def _axes(term: str, shape: Shape) -> Axes:
    """Axes of size 1 are left out: they broadcast."""
    before, ellipsis, after = term.partition("...")
    hidden = len(shape) - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        raise ValueError(f"the term {term!r} does not fit an operand of shape {list(shape)}")
    labels = [*before, *(f".{back}" for back in range(hidden, 0, -1)), *after]
    return {label: size for label, size in zip(labels, shape, strict=True) if size != 1}


def _parse(node: Node) -> tuple[list[Axes], set[str]]:
    """Each operand's axes, and the labels that the output keeps."""
    left, arrow, right = "".join(node.attrs["equation"].split()).partition("->")
    terms = left.split(",")
    if len(terms) != len(node.inputs):
        raise ValueError(f"the equation has {len(terms)} terms for {len(node.inputs)} operands")
    operands = [_axes(term, node.input(index).shape) for index, term in enumerate(terms)]
    sizes: Axes = {}
    for axes in operands:
        for label, size in axes.items():
            if sizes.setdefault(label, size) != size:
                raise ValueError(f"index {label!r} has the sizes {sizes[label]} and {size}")
    if arrow:
        return operands, {label for label in sizes if label[0] in right}
    return operands, {label for label in sizes if label[0] == "." or left.count(label) == 1}


def _keep(axes: Axes, needed: set[str]) -> tuple[Axes, int]:
    """`axes` once the labels that nothing needs are summed away, and the additions that takes."""
    kept = {label: size for label, size in axes.items() if label in needed}
    return kept, prod(axes.values()) if len(kept) < len(axes) else 0


def _contract(left: Axes, right: Axes, needed: set[str]) -> Gemm:
    shared = left.keys() & right.keys()
    return Gemm(
        m=prod(size for label, size in left.items() if label not in shared),
        n=prod(size for label, size in right.items() if label not in shared),
        k=prod(left[label] for label in shared - needed),
        batch=prod(left[label] for label in shared & needed),
    )


@rule("Einsum")
def einsum(node: Node) -> Work:
    operands, output = _parse(node)
    if len(operands) == 1:
        additions = _keep(operands[0], output)[1]
        if not additions:
            return work(node, Kind.TRANSPOSE, row=1)
        row = additions // max(node.outputs[0].size, 1)
        return work(node, Kind.REDUCE, Ops(additions), elements=additions, row=row)
    running, gemms, additions = operands[0], [], 0
    for position, operand in enumerate(operands[1:], start=2):
        needed = output.union(*operands[position:])
        left, left_sums = _keep(running, needed | operand.keys())
        right, right_sums = _keep(operand, needed | running.keys())
        gemms.append(_contract(left, right, needed))
        running = _keep(left | right, needed)[0]
        additions += left_sums + right_sums
    if all(gemm.k == 1 and 1 in (gemm.m, gemm.n) for gemm in gemms):
        # Nothing is summed and no outer product is formed: it only multiplies elements.
        return work(node, Kind.ELEMENTWISE, Ops(additions + sum(gemm.macs for gemm in gemms)))
    return work(node, Kind.GEMM, Ops(additions), gemms=tuple(gemms))
