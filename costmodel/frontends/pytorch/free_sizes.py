"""One graph for all sizes, from traces at a few.

The traces must have the same nodes. A whole number that differs between them, such as a size in a reshape, is
written as arithmetic on the sizes of earlier tensors that gives it in every trace.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement
from math import prod
from typing import NamedTuple

from costmodel.frontends.pytorch.drafting import Draft, Drafts, Ref

#: One number in each trace.
Series = tuple[int, ...]
#: Products are sought among the inputs' sizes and the latest few others.
_MOST_FACTORS, _RECENT = 3, 8
_LARGEST_DIVISOR = 64


class Axis(NamedTuple):
    tensor: str
    axis: int


class Arithmetic(NamedTuple):
    op: str
    left: Size
    right: Size


Size = int | Axis | Arithmetic


class Unfit(Exception):
    """The traces differ in a way that no one graph expresses. The message says where."""


def first_difference(first: Drafts, second: Drafts) -> str | None:
    for ours, theirs in zip(first.nodes, second.nodes, strict=False):
        if _form(ours) != _form(theirs):
            return f"its operators change with that size, first at {ours.name!r}"
    if len(first.nodes) != len(second.nodes):
        return "the number of its operators changes with that size"
    for (slot, stored), other in zip(first.sources.items(), second.sources.values(), strict=True):
        if stored.tensor.constant and stored.shape != other.shape:
            return f"it builds the tensor {slot.name!r} from Python's numbers"
    return None


def _form(node: Draft) -> object:
    operands = [ref and (ref.name or len(ref.numbers or ())) for ref in node.inputs]
    return node.op, node.attrs, operands, len(node.outputs)


def sizes_in(traces: Sequence[Drafts], *, only_multiples: bool) -> dict[tuple[int, int], list[Size]]:
    """By node and operand, the elements of each literal that differs. Raises Unfit.

    Two traces settle a multiple of a size, but any line runs through two points.
    """
    fitter, found = _Fitter(only_multiples), {}
    for sources in zip(*(trace.sources.values() for trace in traces), strict=True):
        fitter.meet(sources)
    fitter.given = list(fitter.axes)
    for place, nodes in enumerate(zip(*(trace.nodes for trace in traces), strict=True)):
        for slot, ref in enumerate(nodes[0].inputs):
            if ref and ref.numbers is not None and ref.dtype == "int64":
                lists = [other.numbers or () for node in nodes if (other := node.inputs[slot])]
                if any(numbers != lists[0] for numbers in lists):
                    found[place, slot] = fitter.elements(nodes, list(zip(*lists, strict=True)))
        for outputs in zip(*(node.outputs for node in nodes), strict=True):
            fitter.meet(outputs)
    return found


class _Fitter:
    def __init__(self, only_multiples: bool) -> None:
        self._only_multiples = only_multiples
        #: The first axis that was seen to have each series of sizes.
        self.axes: dict[Series, Axis] = {}
        self.given: list[Series] = []
        self._fitted: dict[Series, Size] = {}

    def meet(self, refs: Sequence[Ref]) -> None:
        if any(ref.shape != refs[0].shape for ref in refs):
            for axis, series in enumerate(zip(*(ref.shape for ref in refs), strict=False)):
                if len(set(series)) > 1:
                    self.axes.setdefault(series, Axis(refs[0].name, axis))

    def elements(self, nodes: Sequence[Draft], columns: list[Series]) -> list[Size]:
        node, varying = nodes[0], [at for at, series in enumerate(columns) if len(set(series)) > 1]
        sizes: list[Size] = [series[0] for series in columns]
        if node.op == "Reshape" and not node.attrs:
            # ONNX takes 0 for a size that stays, and -1 for one that follows from the others.
            before = list(zip(*(ref.shape for each in nodes if (ref := each.inputs[0])), strict=False))
            kept = [at for at in varying if before[at : at + 1] == [columns[at]]]
            varying = [at for at in varying if at not in kept]
            hardest = [max(varying, key=lambda at: columns[at] not in self.axes)] if varying else []
            sizes = [0 if at in kept else -1 if at in hardest else size for at, size in enumerate(sizes)]
            varying = [at for at in varying if at not in hardest]
        for at in varying:
            sizes[at] = self._size(nodes, columns[at])
        return sizes

    def _size(self, nodes: Sequence[Draft], series: Series) -> Size:
        if series in self.axes:
            return self.axes[series]
        if series not in self._fitted:
            found = next(self._formulas(series), None)
            if found is None:
                return self._approximate(nodes, series)
            self._fitted[series] = found
        return self._fitted[series]

    def _approximate(self, nodes: Sequence[Draft], series: Series) -> Size:
        """An assumed count is the same share of its operand at every size. A mere value need not be right."""
        node, source = nodes[0], nodes[0].inputs[0]
        if node.call and node.call.assumption and source and source.name and source.tensor.size:
            whole: Size = 1
            for axis in range(source.rank):
                whole = Arithmetic("Mul", whole, Axis(source.name, axis))
            return Arithmetic("Div", Arithmetic("Mul", whole, series[0]), source.tensor.size)
        if node.op in _ON_VALUES:
            return series[0]
        raise Unfit(f"a size at {node.name!r} follows it in no simple way")

    def _formulas(self, wanted: Series) -> Iterator[Size]:
        known = list(dict.fromkeys([*self.given, *list(self.axes)[: -_RECENT - 1 : -1]]))
        products = [(series, self.axes[series]) for series in dict.fromkeys([*known, *self.axes])]
        terms: list[tuple[Series, Size]] = list(products)
        for count in range(2, _MOST_FACTORS + 1):
            for factors in combinations_with_replacement(known, count):
                size: Size = self.axes[factors[0]]
                for factor in factors[1:]:
                    size = Arithmetic("Mul", size, self.axes[factor])
                terms.append((tuple(map(prod, zip(*factors, strict=True))), size))
        for series, size in terms:
            if series[0] and wanted == tuple(wanted[0] // series[0] * each for each in series):
                yield _line(size, wanted[0] // series[0], 0)
        if self._only_multiples:
            raise Unfit("another trace is needed")
        for series, size in terms:
            low, high = series.index(min(series)), series.index(max(series))
            slope = (wanted[high] - wanted[low]) // (series[high] - series[low] or 1)
            shift = wanted[0] - slope * series[0]
            if len(set(series)) > 2 and wanted == tuple(slope * each + shift for each in series):
                yield _line(size, slope, shift)
        for (first, left), (second, right) in ((a, b) for a in products for b in products):
            for op, sign in (("Add", 1), ("Sub", -1)):
                if wanted == tuple(a + sign * b for a, b in zip(first, second, strict=True)):
                    yield Arithmetic(op, left, right)
        for divisor in range(2, _LARGEST_DIVISOR + 1):
            for series, size in products:
                for added in (0, divisor - 1):
                    if wanted == tuple((each + added) // divisor for each in series):
                        yield Arithmetic("Div", _line(size, 1, added), divisor)


#: Their whole-number operands are data, and steer no shape.
_ON_VALUES = frozenset(
    "Add Sub Mul Div Mod Pow Min Max Clip Where Equal Less LessOrEqual Greater GreaterOrEqual Trilu".split()  # noqa: SIM905
)


def _line(size: Size, slope: int, shift: int) -> Size:
    scaled = size if slope == 1 else Arithmetic("Mul", size, slope)
    return Arithmetic("Add", scaled, shift) if shift else scaled
