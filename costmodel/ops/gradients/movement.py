"""Gradients of views, copies and look-ups. None of them keeps a float tensor."""

from collections.abc import Mapping, Sequence

from costmodel.ir.node import Node
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import tensor
from costmodel.ir.work import Kind, Trait, Work
from costmodel.ops.counting import Ops, contiguous_run, work
from costmodel.ops.rules import Emit, gradient, joint_gradient, rule

ZEROS, COPY = "costmodel.Zeros", "costmodel.Copy"
#: Both write their second operand into their first, which holds zeros.
_COPY_INTO, _ADD_INTO = "costmodel.CopyInto", "costmodel.AddInto"


@rule(ZEROS)
def zeros(node: Node) -> Work:
    return work(node, Kind.COPY, dtype=node.outputs[0].dtype, traits=[Trait.FILL])


@rule(COPY)
def copy(node: Node) -> Work:
    return work(node, Kind.COPY)


@rule(_COPY_INTO)
def copy_into(node: Node) -> Work:
    whole, part = node.input(0), node.input(1)
    row = contiguous_run(whole.shape, part.shape) if len(whole.shape) == len(part.shape) else 0
    counted = work(node, Kind.COPY, partial={0: 0}, traits=[Trait.STRIDED], in_place=True)
    return counted._replace(writes=(part.bytes,), elements=part.size, row=row)


@rule(_ADD_INTO)
def add_into(node: Node) -> Work:
    part = node.input(1)
    written = {"writes": (part.bytes,), "elements": part.size, "row": node.attrs["row"]}
    touched = {0: min(part.bytes, node.input(0).bytes)}
    return work(
        node, Kind.GATHER, Ops(part.size), partial=touched, traits=[Trait.SCATTER], in_place=True, **written
    )


def _into_zeros(emit: Emit, op: str, like: Value, *operands: Value, **attrs: int) -> Value:
    blank = emit(ZEROS, like=like)
    filled = emit(op, blank, *operands, like=like, **attrs)
    filled.alias = blank
    return filled


def scattered(emit: Emit, like: Value, part: Value, indices: Value, row: int = 1) -> Value:
    """A tensor of zeros, with `part` added at `indices`."""
    return _into_zeros(emit, _ADD_INTO, like, part, indices, row=row)


@gradient("Identity", "Expand", "MemcpyFromHost", "MemcpyToHost")
def unchanged(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    return of_result


@gradient("Reshape", "Flatten", "Squeeze", "Unsqueeze", "com.microsoft.ExpandDims")
def reshaped_back(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    return emit("Reshape", of_result, like=step.input(0))


@gradient("Transpose")
def transposed_back(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    axes = range(len(of_result.tensor.shape))
    order = list(step.attrs.get("perm") or axes[::-1])
    return emit("Transpose", of_result, like=step.input(0), perm=tuple(map(order.index, axes)))


@gradient("DepthToSpace", "SpaceToDepth", "Trilu", "com.microsoft.Trilu", "ReverseSequence")
def moved_back(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    return emit(step.op, of_result, like=step.input(0))


@gradient("Concat")
def own_part(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    part = step.input(slot).tensor
    return emit("Slice", of_result, like=tensor(of_result.tensor.dtype, part.shape))


@joint_gradient("Split")
def joined(
    emit: Emit, step: Step, slots: Sequence[int], of_results: Sequence[Value | None]
) -> Mapping[int, Value]:
    parts = [found or emit(ZEROS, like=part) for part, found in zip(step.outputs, of_results, strict=True)]
    return {0: emit("Concat", *parts, like=step.input(0), axis=step.attrs.get("axis", 0))}


@gradient("Slice", "CenterCropPad", "Crop")
def uncut(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    source = step.input(0)
    if source.tensor.shape == of_result.tensor.shape:
        return of_result
    return _into_zeros(emit, _COPY_INTO, source, of_result)


@gradient("Pad")
def unpadded(emit: Emit, step: Step, slot: int, of_result: Value) -> Value | None:
    return None if slot else emit("Pad", of_result, like=step.input(0))


@gradient("Tile")
def summed_tiles(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    source = step.input(0)
    if source.tensor.size == of_result.tensor.size:
        return of_result
    return emit("ReduceSum", of_result, like=source, axes=(0,))


@gradient("Gather", "GatherElements", "GatherND", "Compress", "com.microsoft.TorchEmbedding")
def ungathered(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    """An embedding's gradient is dense: the whole table is zeroed first."""
    source, indices = step.input(0), step.input(1)
    if step.op == "Gather" and not indices.tensor.shape:
        return _into_zeros(emit, _COPY_INTO, source, of_result)
    return scattered(emit, source, of_result, indices, emit.forward_work.row)


@gradient("Scatter", "ScatterElements", "ScatterND")
def unscattered(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    indices, updates = step.input(1), step.input(2)
    if slot:
        op = "GatherND" if step.op == "ScatterND" else "GatherElements"
        return emit(op, of_result, indices, like=updates)
    if step.attrs.get("reduction") == "add":
        return of_result
    return emit(step.op, of_result, indices, emit(ZEROS, like=updates), like=of_result)


@gradient("TopK")
def unselected(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    indices = emit.saved("indices", tensor("int64", of_result.tensor.shape))
    return scattered(emit, step.input(0), of_result, indices)


@rule("costmodel.ResizeBackward")
def resize_backward(node: Node) -> Work:
    """Each element of the gradient is handed back to the taps that it was blended from."""
    forward: Work = node.attrs["forward"]
    counted = work(node, Kind.RESIZE, Ops(forward.simple_ops), row=forward.row, traits=forward.traits)
    return counted._replace(elements=max(forward.elements, counted.elements))


@gradient("Resize", "Upsample", "GridSample", "com.microsoft.GridSample", "RoiAlign")
def unresized(emit: Emit, step: Step, slot: int, of_result: Value) -> Value | None:
    """Only a grid says where to sample; the operands of the others just give sizes."""
    is_grid = step.op_name == "GridSample"
    if slot and not is_grid:
        return None
    saved = step.inputs[:2] if is_grid else ()
    return emit(
        "costmodel.ResizeBackward", of_result, *saved, like=step.input(slot), forward=emit.forward_work
    )
