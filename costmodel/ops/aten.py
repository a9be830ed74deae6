"""PyTorch's operators that ONNX has no form of. Most are priced by the rule of their nearest relative.

A node of this kind states its results: their types are an attribute, and their shapes its last operands.
"""

from collections.abc import Callable
from dataclasses import replace
from math import prod

from costmodel.ir.node import Node
from costmodel.ir.tensor import NAMES, Tensor, tensor
from costmodel.ir.work import Gemm, Kind, Trait, Work
from costmodel.ops import reduction
from costmodel.ops.counting import Ops, bytes_of, log2_ceil, product_types, rough, share, traits_where, work
from costmodel.ops.elementwise import mapping
from costmodel.ops.movement import view
from costmodel.ops.recurrent import CELLS
from costmodel.ops.rules import NeedsValue, Rule, rule

RESULT_TYPES = "result_types"


def stated_results(node: Node) -> list[Tensor]:
    codes = node.attrs[RESULT_TYPES]
    shapes = [node.ints(index) for index in range(len(node.inputs) - len(codes), len(node.inputs))]
    results = [tensor(NAMES[code], shape or ()) for code, shape in zip(codes, shapes, strict=True)]
    if None in shapes:
        raise NeedsValue(results)
    return results


def without_shapes(node: Node) -> Node:
    """With only the operands that PyTorch's operator has."""
    return replace(node, inputs=node.inputs[: -len(node.attrs[RESULT_TYPES])])


def _stated_rule(op: str) -> Callable[[Rule], Rule]:
    def register(count: Rule) -> Rule:
        def counted(node: Node) -> Work:
            found = count(without_shapes(node))
            return found._replace(reads=found.reads + (0,) * len(node.attrs[RESULT_TYPES]))

        rule(op)(counted)
        return count

    return register


_stated_rule("aten.as_strided")(view)
#: A tensor as it is after writes into its views, which are the other operands.
_stated_rule("aten.written")(view)
_stated_rule("aten.nonzero")(reduction.non_zero)
_stated_rule("aten.unique")(reduction.unique)
_stated_rule("aten.histogram")(reduction.non_zero)
_stated_rule("aten.scan")(reduction.running_total)


@_stated_rule("aten.pointwise")
def pointwise(node: Node) -> Work:
    """Any function of each element on its own. Its traffic is exact, and all but decides its time."""
    return mapping(node, Ops(1, 1))


@_stated_rule("aten.item")
def read_by_the_host(node: Node) -> Work:
    return work(node, Kind.COPY, elements=node.input(0).size)


def _run_of(node: Node, whole: Tensor) -> int:
    """The elements that one index stands for: those of the last axes, which are not indexed."""
    return prod(whole.shape[len(whole.shape) - node.attrs["whole_axes"] :])


@_stated_rule("aten.index")
def index(node: Node) -> Work:
    table, result = node.input(0), node.outputs[0]
    read = {0: min(share(table, result.size), table.bytes)}
    return work(node, Kind.GATHER, partial=read, dtype=result.dtype, row=_run_of(node, table))


@_stated_rule("aten.scatter")
def scatter(node: Node) -> Work:
    """Unless it works in place, it first copies the whole tensor."""
    target, updates, row = node.input(0), node.input(1), _run_of(node, node.input(0))
    count = max(updates.size, node.input(2).size * row) if node.input(2).dtype != "bool" else updates.size
    touched, adds = bytes_of(count, target.dtype), node.attrs["adds"]
    copied = 0 if node.attrs["in_place"] else target.bytes
    return work(
        node,
        Kind.GATHER,
        Ops(count * adds),
        partial={0: copied + touched * adds},
        writes=(copied + touched,),
        elements=max(count, target.size * bool(copied)),
        row=row,
        in_place=True,
        traits=[Trait.SCATTER],
    )


@_stated_rule("aten.embedding_bag")
def embedding_bag(node: Node) -> Work:
    """Reads a row for each index, and writes one for each bag."""
    table = node.input(0)
    gathered = node.input(1).size * table.shape[1]
    ops = Ops(1 + (node.optional(3) is not None)).times(gathered)
    return work(
        node, Kind.GATHER, ops, partial={0: share(table, gathered)}, elements=gathered, row=table.shape[1]
    )


@_stated_rule("aten.adaptive_pool")
def adaptive_pool(node: Node) -> Work:
    source, result, axes = node.input(0), node.outputs[0], node.attrs["axes"]
    pairs = zip(source.shape[-axes:], result.shape[-axes:], strict=True)
    window = prod(-(-before // after) for before, after in pairs)
    traits = traits_where({Trait.MAX: node.attrs["largest"]})
    return work(node, Kind.REDUCE, Ops(window * result.size), elements=source.size, row=window, traits=traits)


@_stated_rule("aten.grouped_mm")
def grouped_product(node: Node) -> Work:
    """Rows that are sorted by expert, each times its expert's matrix. They are taken to be dealt evenly."""
    left, right = node.input(0), node.input(1)
    (m, k), n = left.shape[-2:], right.shape[-1]
    types = product_types(left, right)
    if (len(left.shape), len(right.shape)) != (2, 3):
        return work(
            node, Kind.GEMM, gemms=(Gemm(m, n, k, (len(right.shape) == 3 and right.shape[0]) or 1),), **types
        )
    experts = right.shape[0]
    used = max(min(m, experts), 1)
    each, fuller = divmod(m, used)
    gemms = tuple(g for g in (Gemm(each + 1, n, k, fuller), Gemm(each, n, k, used - fuller)) if g.macs)
    caveats = rough(node, "is assumed to spread its tokens evenly over the experts")
    return work(
        node, Kind.GEMM, partial={1: right.bytes * used // experts}, gemms=gemms, caveats=caveats, **types
    )


@_stated_rule("aten.scaled_mm")
def scaled_product(node: Node) -> Work:
    (m, k), n = node.input(0).shape, node.input(1).shape[-1]
    return work(node, Kind.GEMM, Ops(m * n), gemms=(Gemm(m, n, k),), traits=[Trait.TRANSPOSED_B])


@_stated_rule("aten.recurrence")
def recurrence(node: Node) -> Work:
    """All layers of a recurrent module, over packed sequences or with a projection.

    Its weights come as PyTorch lists them: for each layer and direction, that of the input comes first.
    """
    source, lengths, result = node.input(0), node.optional(1), node.outputs[0]
    tokens = prod(source.shape[:-1])
    steps = max(lengths.size if lengths else source.shape[node.attrs["steps_axis"]], 1)
    weights = [node.input(2 + index) for index in range(node.attrs["weights"])]
    cells = node.outputs[1].shape[0]
    rows, longer = divmod(tokens, steps)
    gemms = []
    for place, weight in enumerate(weights):
        if len(weight.shape) == 2 and place % (len(weights) // cells) == 0:
            gemms.append(Gemm(tokens, *weight.shape))
        elif len(weight.shape) == 2:
            gemms += [Gemm(rows + 1, *weight.shape, 1, longer), Gemm(rows, *weight.shape, 1, steps - longer)]
    gates, each = CELLS[node.attrs["cell"]]
    units = tokens * cells * weights[0].shape[0] // gates
    products = tuple(gemm for gemm in gemms if gemm.macs)
    return work(node, Kind.RECURRENT, each.times(units), gemms=products, elements=units, row=result.shape[-1])


@_stated_rule("aten.fft")
def fourier(node: Node) -> Work:
    """5 N log2 N for a complex signal of N points, and half of that for a real one."""
    (points,), sides = node.ints(1) or (1,), (node.input(0), node.outputs[0])
    real = not all("complex" in side.dtype for side in sides)
    elements = max(side.size for side in sides)
    ops = Ops(5 * elements * log2_ceil(points) // (1 + real))
    return work(node, Kind.OTHER, ops, partial={1: 0}, dtype="float32", elements=elements)


@_stated_rule("torchvision.nms")
def suppression(node: Node) -> Work:
    """Sorts the boxes, then tests every pair, at about 12 operations an overlap."""
    boxes = node.input(1).size
    return work(
        node, Kind.OTHER, Ops(boxes * (log2_ceil(boxes) + 6 * boxes)), elements=boxes, traits=[Trait.SORT]
    )
