"""Einsum, as a chain of matrix products from left to right."""

from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

from costmodel.ir.node import Node
from costmodel.ir.tensor import Shape
from costmodel.ir.work import Gemm, Kind, Work
from costmodel.ops.counting import Ops, product_types, work
from costmodel.ops.rules import RULES, rule, shape_correction

#: A label's size. The axes under an ellipsis are labelled by their distance from its end.
Axes = dict[str, int]


def _labels(term: str, shape: Shape) -> list[str]:
    before, ellipsis, after = term.partition("...")
    hidden = len(shape) - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        raise ValueError(f"the term {term!r} does not fit an operand of shape {list(shape)}")
    return [*before, *(f".{back}" for back in range(hidden, 0, -1)), *after]


def _terms(node: Node, result: Shape) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand, and of the output."""
    left, arrow, right = "".join(node.attrs["equation"].split()).partition("->")
    terms = left.split(",")
    if len(terms) != len(node.inputs):
        raise ValueError(f"the equation has {len(terms)} terms for {len(node.inputs)} operands")
    if not arrow:
        right = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    operands = [_labels(term, node.input(index).shape) for index, term in enumerate(terms)]
    return operands, _labels(right, result)


def _sized(node: Node, terms: list[list[str]]) -> list[Axes]:
    """Each operand's axes. Those of size 1 are left out: they broadcast."""
    operands = [
        {label: size for label, size in zip(term, node.input(index).shape, strict=True) if size != 1}
        for index, term in enumerate(terms)
    ]
    sizes: Axes = {}
    for axes in operands:
        for label, size in axes.items():
            if sizes.setdefault(label, size) != size:
                raise ValueError(f"index {label!r} has the sizes {sizes[label]} and {size}")
    return operands


def _ends_with(labels: list[str], end: list[str]) -> bool:
    return not end or labels[-len(end) :] == end


def _is_matmul(left: list[str], right: list[str], output: list[str]) -> bool:
    rows, columns = left[-2:-1], right[-1:] if len(right) > 1 else []
    batch = output[: len(output) - len(rows) - len(columns)]
    return (
        bool(left and right)
        and left[-1] == right[-2:][0] not in output
        and output == batch + rows + columns
        and _ends_with(batch, left[:-2])
        and _ends_with(batch, right[:-2])
    )


def _flipped(labels: list[str], flip: int) -> list[str]:
    return labels[:-2] + labels[-2:][::-1] if flip else labels


def plain_spelling(node: Node) -> tuple[Node, bool] | None:
    """The Transpose, ReduceSum, Mul or MatMul that an Einsum is, and whether that swaps its operands."""
    terms, output = _terms(node, node.outputs[0].shape)

    def spelt(op: str, swapped: bool = False, **attrs: Any) -> tuple[Node, bool]:
        return replace(node, op=op, attrs=attrs, inputs=node.inputs[:: -1 if swapped else 1]), swapped

    if len(terms) > 2 or any(len(set(term)) < len(term) for term in terms):
        return None
    if len(terms) == 1:
        summed = tuple(axis for axis, label in enumerate(terms[0]) if label not in output)
        if summed:
            return spelt("ReduceSum", axes=summed)
        return spelt("Transpose", perm=tuple(map(terms[0].index, output)))
    if all(_ends_with(output, term) for term in terms):
        return spelt("Mul")
    for flip_a, flip_b, swapped in product((0, 1), (0, 1), (False, True)):
        left, right = terms[::-1] if swapped else terms
        if _is_matmul(_flipped(left, flip_a), _flipped(right, flip_b), output):
            # A summed axis of size 1 broadcasts in an Einsum, but not in a MatMul.
            inner = _flipped(left, flip_a)[-1]
            sizes = {node.input(index).shape[term.index(inner)] for index, term in enumerate(terms)}
            return spelt("MatMul", swapped, transA=flip_a, transB=flip_b) if len(sizes) == 1 else None
    return None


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


@shape_correction("Einsum")
def einsum_shape(node: Node, inferred: Shape) -> Shape:
    """onnx takes a label's size from the first operand that has it, even where that one broadcasts."""
    terms, output = _terms(node, inferred)
    sizes = {label: size for axes in _sized(node, terms) for label, size in axes.items()}
    return tuple(sizes.get(label, 1) for label in output)


@rule("Einsum")
def einsum(node: Node) -> Work:
    terms, labels = _terms(node, node.outputs[0].shape)
    operands, output = _sized(node, terms), set(labels)
    if spelling := plain_spelling(node):
        plain, swapped = spelling
        counted = RULES[plain.op](plain)
        return counted._replace(reads=counted.reads[::-1]) if swapped else counted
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
    return work(
        node, Kind.GEMM, Ops(additions), gemms=tuple(gemms), **product_types(node.input(0), node.input(1))
    )
