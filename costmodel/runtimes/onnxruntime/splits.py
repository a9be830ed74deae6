"""Slices and gathers that between them cover a tensor become one Split, or one SpaceToDepth."""

from typing import NamedTuple

from costmodel.ir.program import Value
from costmodel.runtimes.onnxruntime.op_graph import Op, OpGraph, derived, made_constant, rewrite, scalar

_IN_ORDER = [(0, 0), (0, 1), (1, 0), (1, 1)]


class _Part(NamedTuple):
    axis: int
    start: int
    length: int
    op: Op


def merge_into_splits(graph: OpGraph) -> None:
    parts: dict[Value, list[_Part]] = {}
    for op in graph.of_type("Slice", "Gather"):
        if graph.uses(op.input(0)) > 1 and (
            part := _slice_part(op) if op.type == "Slice" else _gather_part(op)
        ):
            parts.setdefault(op.input(0), []).append(part)
    for source, found in parts.items():
        found.sort(key=lambda part: part.start)
        if len(found) > 1 and _cover(found, source):
            _split(graph, source, found)


def _slice_part(op: Op) -> _Part | None:
    starts, axes = op.ints(1, "starts"), op.ints(3, "axes") or (0,)
    if not starts or len(starts) != 1 or op.ints(2, "ends") is None or (op.ints(4) or (1,)) != (1,):
        return None
    shape = op.input(0).tensor.shape
    axis = axes[0] % len(shape)
    start = max(starts[0] + shape[axis], 0) if starts[0] < 0 else starts[0]
    return _Part(axis, start, op.output.tensor.shape[axis], op)


def _gather_part(op: Op) -> _Part | None:
    index, shape = scalar(op.inputs[1]), op.input(0).tensor.shape
    if index is None or len(op.input(1).tensor.shape) > 1:
        return None
    axis = op.attrs.get("axis", 0) % len(shape)
    return _Part(axis, int(index) + (shape[axis] if index < 0 else 0), 1, op)


def _cover(parts: list[_Part], source: Value) -> bool:
    axis, end = parts[0].axis, 0
    for part in parts:
        if (part.axis, part.start) != (axis, end):
            return False
        end += part.length
    return end == source.tensor.shape[axis]


def _split(graph: OpGraph, source: Value, parts: list[_Part]) -> None:
    axis, shape = parts[0].axis, source.tensor.shape
    ops = [part.op for part in parts]
    # A scalar index drops the axis, which takes a Squeeze after the Split.
    pieces = [
        op.output
        if len(op.output.tensor.shape) == len(shape)
        else derived(op.output, "piece", (*shape[:axis], 1, *shape[axis + 1 :]))
        for op in ops
    ]
    attrs = {"axis": axis, "split": tuple(part.length for part in parts)}
    graph.fuse(ops, "Split", [source], attrs, f"{ops[0].name}/GatherSliceToSplitFusion", pieces)
    for op, piece in zip(ops, pieces, strict=True):
        if piece is not op.output:
            graph.add(op, "Squeeze", f"{op.name}/Squeeze", [piece], op.outputs, {"axes": (axis,)})


@rewrite("Concat", needs="Slice")
def fuse_space_to_depth(graph: OpGraph, concat: Op) -> None:
    """In any other order of the four corners, a Gather then sorts the channels."""
    result = concat.output
    if len(concat.inputs) != 4 or concat.attrs.get("axis") != 1 or len(result.tensor.shape) != 4:
        return
    sources, corners, chains = zip(*(_sampling(graph, concat.input(i)) for i in range(4)), strict=True)
    source, slices = sources[0], [op for chain in chains for op in chain]
    if len(set(sources)) > 1 or set(corners) != set(_IN_ORDER) or source.tensor.size != result.tensor.size:
        return
    packed = result if list(corners) == _IN_ORDER else derived(result, "unsorted")
    fused = graph.fuse([concat], "SpaceToDepth", [source], {"blocksize": 2}, outputs=[packed])
    for op in slices:
        graph.release(op, fused)
    if packed is not result:
        order = made_constant(f"{concat.name}/order", "int64", result.tensor.shape[1:2])
        graph.add(fused, "Gather", f"{concat.name}/Gather", [packed, order], [result], {"axis": 1})


def _sampling(graph: OpGraph, value: Value) -> tuple[Value, tuple[int | None, int | None], list[Op]]:
    """What `value` is sliced from in steps of two, its first row and column, and the Slices, last first."""
    firsts: dict[int, int] = {}
    slices: list[Op] = []
    while len(firsts) < 2 and (op := graph.producer(value, "Slice")):
        starts, axes, steps = op.ints(1), op.ints(3), op.ints(4)
        if not (starts and axes and steps) or set(steps) != {2} or not firsts.keys().isdisjoint(axes):
            break
        firsts.update(zip(axes, starts, strict=True))
        slices.append(op)
        value = op.input(0)
    return value, (firsts.get(2), firsts.get(3)), slices
