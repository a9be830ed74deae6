"""Slices and gathers that between them cover a tensor become one Split, or one SpaceToDepth."""

from typing import NamedTuple

from costmodel.ir.program import Program, rewrite
from costmodel.ir.step import Step, Value, derived, made_constant, scalar

_IN_ORDER = [(0, 0), (0, 1), (1, 0), (1, 1)]


class _Part(NamedTuple):
    axis: int
    start: int
    length: int
    step: Step


def merge_into_splits(program: Program) -> None:
    parts: dict[Value, list[_Part]] = {}
    for step in program.steps_of("Slice", "Gather"):
        if program.uses(step.input(0)) > 1 and (
            part := _slice_part(step) if step.op == "Slice" else _gather_part(step)
        ):
            parts.setdefault(step.input(0), []).append(part)
    for source, found in parts.items():
        found.sort(key=lambda part: part.start)
        if len(found) > 1 and _cover(found, source):
            _split(program, source, found)


def _slice_part(step: Step) -> _Part | None:
    starts, axes = step.ints(1, "starts"), step.ints(3, "axes") or (0,)
    if not starts or len(starts) != 1 or step.ints(2, "ends") is None or (step.ints(4) or (1,)) != (1,):
        return None
    shape = step.input(0).tensor.shape
    axis = axes[0] % len(shape)
    start = max(starts[0] + shape[axis], 0) if starts[0] < 0 else starts[0]
    return _Part(axis, start, step.output.tensor.shape[axis], step)


def _gather_part(step: Step) -> _Part | None:
    index, shape = scalar(step.inputs[1]), step.input(0).tensor.shape
    if index is None or len(step.input(1).tensor.shape) > 1:
        return None
    axis = step.attrs.get("axis", 0) % len(shape)
    return _Part(axis, int(index) + (shape[axis] if index < 0 else 0), 1, step)


def _cover(parts: list[_Part], source: Value) -> bool:
    axis, end = parts[0].axis, 0
    for part in parts:
        if (part.axis, part.start) != (axis, end):
            return False
        end += part.length
    return end == source.tensor.shape[axis]


def _split(program: Program, source: Value, parts: list[_Part]) -> None:
    axis, shape = parts[0].axis, source.tensor.shape
    steps = [part.step for part in parts]
    # A scalar index drops the axis, which takes a Squeeze after the Split.
    pieces = [
        step.output
        if len(step.output.tensor.shape) == len(shape)
        else derived(step.output, "piece", (*shape[:axis], 1, *shape[axis + 1 :]))
        for step in steps
    ]
    attrs = {"axis": axis, "split": tuple(part.length for part in parts)}
    program.fuse(steps, "Split", [source], attrs, f"{steps[0].name}/GatherSliceToSplitFusion", pieces)
    for step, piece in zip(steps, pieces, strict=True):
        if piece is not step.output:
            program.add(step, "Squeeze", f"{step.name}/Squeeze", [piece], step.outputs, {"axes": (axis,)})


@rewrite("Concat", needs="Slice")
def fuse_space_to_depth(program: Program, concat: Step) -> None:
    """In any other order of the four corners, a Gather then sorts the channels."""
    result = concat.output
    if len(concat.inputs) != 4 or concat.attrs.get("axis") != 1 or len(result.tensor.shape) != 4:
        return
    sources, corners, chains = zip(*(_sampling(program, concat.input(i)) for i in range(4)), strict=True)
    source, slices = sources[0], [step for chain in chains for step in chain]
    if len(set(sources)) > 1 or set(corners) != set(_IN_ORDER) or source.tensor.size != result.tensor.size:
        return
    packed = result if list(corners) == _IN_ORDER else derived(result, "unsorted")
    fused = program.fuse([concat], "SpaceToDepth", [source], {"blocksize": 2}, outputs=[packed])
    for step in slices:
        program.release(step, fused)
    if packed is not result:
        order = made_constant(f"{concat.name}/order", "int64", result.tensor.shape[1:2])
        program.add(fused, "Gather", f"{concat.name}/Gather", [packed, order], [result], {"axis": 1})


def _sampling(program: Program, value: Value) -> tuple[Value, tuple[int | None, int | None], list[Step]]:
    """What `value` is sliced from in steps of two, its first row and column, and the Slices, last first."""
    firsts: dict[int, int] = {}
    slices: list[Step] = []
    while len(firsts) < 2 and (step := program.producer(value, "Slice")):
        starts, axes, steps = step.ints(1), step.ints(3), step.ints(4)
        if not (starts and axes and steps) or set(steps) != {2} or not firsts.keys().isdisjoint(axes):
            break
        firsts.update(zip(axes, starts, strict=True))
        slices.append(step)
        value = step.input(0)
    return value, (firsts.get(2), firsts.get(3)), slices
