"""Operators that move, relabel or fill elements without arithmetic."""

from collections.abc import Sequence
from math import ceil, prod

import numpy as np

from costmodel.common.limits import MAX_RANK
from costmodel.ir.node import Node
from costmodel.ir.stored_tensors import describe, known_tensor, small_value, stored_tensor
from costmodel.ir.tensor import FLOATS, Shape, Tensor, tensor
from costmodel.ir.work import Kind, Trait, Work
from costmodel.ops.counting import (
    DEQUANTIZE,
    QUANTIZE,
    Ops,
    axis_of,
    checked_axis,
    contiguous_run,
    first_only,
    same_shape,
    traits_where,
    work,
)
from costmodel.ops.images import image_of, image_result
from costmodel.ops.rules import NeedsValue, rule, shape_correction, shape_rule

_NO_END = (2**31 - 1, 2**63 - 1)
_CONSTANT_TYPES = {"int": "int64", "float": "float32", "string": "string"}


@shape_rule("com.microsoft.ExpandDims")
def expand_dims_shapes(node: Node) -> Sequence[Tensor]:
    source, axes = node.input(0), node.ints(1)
    axis = axes[0] % (len(source.shape) + 1) if axes else 0
    outputs = [tensor(source.dtype, (*source.shape[:axis], 1, *source.shape[axis:]))]
    if not axes:
        raise NeedsValue(outputs)
    return outputs


@shape_correction("Squeeze")
def squeezed_shape(node: Node, inferred: Shape) -> Shape:
    """Runtimes take axes in any order, and an empty list as none."""
    shape = node.input(0).shape
    axes = {checked_axis(axis, shape) for axis in node.ints(1, "axes") or ()}
    return tuple(size for axis, size in enumerate(shape) if (axis not in axes if axes else size != 1))


@shape_rule("Identity")
def identity_shapes(node: Node) -> list[Tensor]:
    return [node.input(0)]


@rule("Identity", "Flatten", "Squeeze", "Unsqueeze", "BitCast", "com.microsoft.ExpandDims")
def view(node: Node) -> Work:
    """The output is the first operand's memory under another description."""
    return work(node, Kind.VIEW, partial=first_only(node, 0), writes=(0,) * len(node.outputs), in_place=True)


@shape_rule("Reshape")
def reshape_shapes(node: Node) -> list[Tensor]:
    """onnx's inference does not check that the elements add up."""
    x, target = node.input(0), node.ints(1)
    if target is None:
        rank = node.input(1).size
        if rank > MAX_RANK:
            raise ValueError(f"its output would have {rank} axes; the limit is {MAX_RANK}")
        same_rank = rank == len(x.shape)
        raise NeedsValue([tensor(x.dtype, x.shape if same_rank else (*(1,) * (rank - 1), x.size)[-rank:])])
    copies = not node.attrs.get("allowzero")
    sizes = [x.shape[axis] if size == 0 and copies else size for axis, size in enumerate(target)]
    if sizes.count(-1) == 1 and (rest := -prod(sizes)) > 0:
        sizes[sizes.index(-1)] = x.size // rest
    if prod(sizes) != x.size or min(sizes, default=0) < 0:
        raise ValueError(f"{x.size} elements cannot take the shape {list(target)}")
    return [tensor(x.dtype, tuple(sizes))]


@rule("Reshape")
def reshape(node: Node) -> Work:
    source, result = node.input(0), node.outputs[0]
    if source.size != result.size:
        raise ValueError(
            f"it reshapes {list(source.shape)} ({source.size} elements) to {list(result.shape)} "
            f"({result.size}); the model may have been exported for one fixed input size"
        )
    return view(node)


@shape_rule("Constant")
def constant_shapes(node: Node) -> list[Tensor]:
    if len(node.attrs) != 1:
        raise ValueError("a Constant needs exactly one value attribute")
    ((name, held),) = node.attrs.items()
    if name == "value":
        return [stored_tensor(*describe(held), small_value(held))]
    value = np.asarray(held)
    return [stored_tensor(_CONSTANT_TYPES[name.removeprefix("value_").rstrip("s")], value.shape, value)]


@shape_rule("Shape")
def shape_as_value(node: Node) -> list[Tensor]:
    sizes = node.input(0).shape[node.attrs.get("start", 0) : node.attrs.get("end")]
    return [known_tensor("int64", np.array(sizes, dtype=np.int64))]


@shape_rule("Size")
def size_as_value(node: Node) -> list[Tensor]:
    return [known_tensor("int64", np.array(node.input(0).size, dtype=np.int64))]


@rule("Shape", "Size", "Constant")
def description(node: Node) -> Work:
    """Known without touching any tensor's elements."""
    return work(node, Kind.OTHER, partial=first_only(node, 0), writes=(0,) * len(node.outputs), elements=0)


@shape_correction("Range")
def range_shape(node: Node, inferred: Shape) -> Shape:
    """onnxruntime divides floats in double precision."""
    if node.input(0).dtype not in FLOATS:
        return inferred
    start, limit, delta = (float(np.asarray(node.input(index).value).item()) for index in range(3))
    return (max(ceil((limit - start) / delta), 0),)


@rule("ConstantOfShape", "EyeLike", "Range")
def fill(node: Node) -> Work:
    result = node.outputs[0]
    ops = Ops(result.size if node.op == "Range" else 0)
    return work(node, Kind.COPY, ops, partial=first_only(node, 0), dtype=result.dtype, traits=[Trait.FILL])


@rule("OneHot")
def one_hot(node: Node) -> Work:
    return work(node, Kind.COPY, dtype=node.outputs[0].dtype, traits=[Trait.FILL])


def _unmoved_run(shape: Shape, order: Sequence[int]) -> int:
    """The trailing elements that a permutation leaves together. Axes of size 1 move for free."""
    moved = [axis for axis in order if shape[axis] != 1]
    run = 1
    for axis, original in zip(reversed(moved), sorted(moved, reverse=True), strict=True):
        if axis != original:
            break
        run *= shape[axis]
    return run


@rule("Transpose")
def transpose(node: Node) -> Work:
    shape = node.input(0).shape
    order = node.attrs.get("perm") or range(len(shape))[::-1]
    if sorted(order) != list(range(len(shape))):
        raise ValueError(f"perm {list(order)} is no order of the {len(shape)} axes of {list(shape)}")
    return work(node, Kind.TRANSPOSE, row=_unmoved_run(shape, order))


@rule("DepthToSpace", "SpaceToDepth")
def shuffle_pixels(node: Node) -> Work:
    return work(node, Kind.TRANSPOSE, row=1)


@shape_rule("com.microsoft.nchwc.ReorderInput")
def reorder_input_shapes(node: Node) -> Sequence[Tensor]:
    """Pads the channels to a block. The file does not say which: this is AVX2's, the smallest."""
    source = node.input(0)
    batch, channels, space = image_of(node, source)
    return [tensor(source.dtype, (batch, -(-channels // 8) * 8, *space))]


@shape_rule("com.microsoft.nchwc.ReorderOutput")
def reorder_output_shapes(node: Node) -> Sequence[Tensor]:
    return image_result(node, node.attrs["channels"], node.input(0).shape[2:])


@rule("com.microsoft.nchwc.ReorderInput", "com.microsoft.nchwc.ReorderOutput")
def reorder(node: Node) -> Work:
    return work(
        node,
        Kind.TRANSPOSE,
        row=1,
        traits=traits_where({Trait.REORDER: True, Trait.TO_BLOCKED: node.op == "ReorderInput"}),
    )


@rule("Concat")
def concat(node: Node) -> Work:
    return work(node, Kind.COPY, row=prod(node.outputs[0].shape[axis_of(node, 1) :]) // len(node.inputs))


@shape_rule("com.microsoft.QLinearConcat")
def quantized_concat_shapes(node: Node) -> Sequence[Tensor]:
    """After the output's scale and zero point come a tensor, a scale and a zero point for each part."""
    parts = [node.input(index).shape for index in range(2, len(node.inputs), 3)]
    shape, axis = list(parts[0]), node.attrs["axis"]
    shape[axis] = sum(part[axis] for part in parts)
    return [tensor(node.input(1).dtype, tuple(shape))]


@rule("com.microsoft.QLinearConcat")
def quantized_concat(node: Node) -> Work:
    result = node.outputs[0]
    ops = DEQUANTIZE.plus(QUANTIZE).times(result.size)
    row = prod(result.shape[checked_axis(node.attrs["axis"], result.shape) :]) // (len(node.inputs) // 3)
    return work(node, Kind.COPY, ops, dtype=result.dtype, row=row, traits=[Trait.QUANTIZED])


@rule("Split")
def split(node: Node) -> Work:
    source = node.input(0)
    row = prod(source.shape[axis_of(node, 0) :]) // len(node.outputs)
    return work(node, Kind.COPY, partial=first_only(node, source.bytes), elements=source.size, row=row)


@shape_rule("Crop")
def crop_shapes(node: Node) -> Sequence[Tensor]:
    _, channels, height, width = node.input(0).shape
    left, top, right, bottom = node.attrs["border"]
    return image_result(
        node, channels, node.attrs.get("scale") or (height - top - bottom, width - left - right)
    )


@shape_correction("Slice")
def sliced_shape(node: Node, inferred: Shape) -> Shape:
    """Before opset 10 onnx gives up on an empty slice. Going backwards, the largest integer means "all"."""
    sizes, starts = list(node.input(0).shape), node.ints(1, "starts") or ()
    axes, steps = node.ints(3, "axes") or range(len(starts)), node.ints(4) or (1,) * len(starts)
    for axis, start, end, step in zip(axes, starts, node.ints(2, "ends") or (), steps, strict=True):
        size = sizes[checked_axis(axis, node.input(0).shape)]
        sizes[axis] = len(range(size)[max(start, -size) : None if end in _NO_END else end : step])
    return tuple(sizes)


@rule("Slice", "CenterCropPad", "Crop")
def cut(node: Node) -> Work:
    """Reads only what it outputs."""
    source, result = node.input(0), node.outputs[0]
    run = contiguous_run(source.shape, result.shape)
    steps = node.ints(4) or ()
    for axis, step in zip(node.ints(3, "axes") or range(len(steps)), steps, strict=False):
        if step != 1:
            run = min(run, prod(result.shape[checked_axis(axis, source.shape) + 1 :]))
    return work(node, Kind.COPY, partial=first_only(node, min(source.bytes, result.bytes)), row=run)


@rule("Pad", "Tile")
def enlarge(node: Node) -> Work:
    source, result = node.input(0), node.outputs[0]
    read = first_only(node, min(source.bytes, result.bytes))
    return work(node, Kind.COPY, partial=read, row=contiguous_run(result.shape, source.shape))


@shape_rule("com.microsoft.UnfoldTensor")
def unfold_shapes(node: Node) -> Sequence[Tensor]:
    source, size, step = node.input(0), node.attrs["size"], node.attrs.get("step", 1)
    shape, axis = list(source.shape), checked_axis(node.attrs.get("dim", -1), source.shape)
    if not 0 < size <= shape[axis] or step < 1:
        raise ValueError(f"an axis of {shape[axis]} has no slices of size {size} at a step of {step}")
    shape[axis] = (shape[axis] - size) // step + 1
    return [tensor(source.dtype, (*shape, size))]


@rule("com.microsoft.UnfoldTensor")
def unfold(node: Node) -> Work:
    """Finds each element's place on its own."""
    return work(node, Kind.GATHER, partial={0: min(node.input(0).bytes, node.outputs[0].bytes)}, row=1)


@rule("Expand")
def expand(node: Node) -> Work:
    source, result = node.input(0), node.outputs[0]
    aligned = (1,) * (len(result.shape) - len(source.shape)) + source.shape
    return work(
        node,
        Kind.COPY,
        partial=first_only(node, source.bytes),
        row=contiguous_run(result.shape, aligned),
        traits=[Trait.BROADCAST] if source.size < result.size else [],
    )


@shape_rule("com.microsoft.RemovePadding")
def remove_padding_shapes(node: Node) -> Sequence[Tensor]:
    source, counts = node.input(0), node.ints(1)
    batch, length, width = source.shape
    tokens = tensor(source.dtype, (batch * length if counts is None else sum(counts), width))
    outputs = [tokens, *(tensor("int32", shape) for shape in ((batch, length), (batch + 1,), (1,)))]
    if counts is None:
        raise NeedsValue(outputs)
    return outputs


@shape_rule("com.microsoft.RestorePadding")
def restore_padding_shapes(node: Node) -> Sequence[Tensor]:
    tokens = node.input(0)
    return [tensor(tokens.dtype, (*node.input(1).shape, tokens.shape[-1]))]


shape_rule("com.microsoft.Trilu", "MemcpyFromHost", "MemcpyToHost")(same_shape)


@rule("Trilu", "com.microsoft.Trilu", "ReverseSequence")
@rule("com.microsoft.RemovePadding", "com.microsoft.RestorePadding")
def copy_by_rows(node: Node) -> Work:
    return work(node, Kind.COPY, row=prod(node.input(0).shape[-1:]))


@rule("MemcpyFromHost", "MemcpyToHost")
def copy(node: Node) -> Work:
    return work(node, Kind.COPY)
