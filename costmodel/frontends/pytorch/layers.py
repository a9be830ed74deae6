"""PyTorch's products, norms, pools, attention and recurrences, as ONNX's operators."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from costmodel.frontends.pytorch.drafting import Drafter, Ref, ints, number, translates
from costmodel.frontends.pytorch.results import is_channels_last

#: It then gives such attention a batch of one, which its fused kernels take.
_FUSES_THREE_AXES = torch.__version__ >= "2.14"
_CELLS = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN", "rnn_relu": "RNN"}
_RESIZES = {
    f"{prefix}upsample_{name}{suffix}": mode
    for mode, names in {
        "nearest": "nearest1d nearest2d nearest3d nearest_exact1d nearest_exact2d nearest_exact3d",
        "linear": "linear1d bilinear2d trilinear3d",
        "cubic": "bicubic2d",
    }.items()
    for name in names.split()
    for prefix, suffix in (("", ""), ("_", ""), ("_", "_aa"))
}


def _by_axis(sizes: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(sizes) * (rank if len(sizes) == 1 else 1)


@translates("convolution _convolution")
def convolution(draft: Drafter, a: Any) -> Ref:
    rank = a.input.rank - 2
    attrs = {
        "kernel_shape": a.weight.shape[2:],
        "strides": _by_axis(a.stride, rank),
        "pads": _by_axis(a.padding, rank) * 2,
        "dilations": _by_axis(a.dilation, rank),
        "group": a.groups,
    }
    draft.keeps_strides = is_channels_last(a.slots["weight"].layout)
    if a.transposed:
        attrs["output_padding"] = _by_axis(a.output_padding, rank)
    return draft("ConvTranspose" if a.transposed else "Conv", a.input, a.weight, a.bias, **attrs)


@translates("linear")
def linear(draft: Drafter, a: Any) -> Ref:
    if a.input.rank == a.weight.rank == 2:
        return draft("Gemm", a.input, a.weight, a.bias, transB=1)
    weight = draft.helper("Transpose", a.weight, perm=(1, 0)) if a.weight.rank == 2 else a.weight
    product = draft("MatMul", a.input, weight)
    return draft("Add", product, a.bias) if a.bias else product


@translates("matmul mm bmm mv dot vdot")
def matmul(draft: Drafter, a: Any) -> Ref:
    return draft(
        "MatMul", a.self, next(getattr(a, n) for n in ("other", "mat2", "vec", "tensor") if hasattr(a, n))
    )


@translates("addmm")
def addmm(draft: Drafter, a: Any) -> Ref:
    return draft("Gemm", a.mat1, a.mat2, a.self, alpha=a.alpha, beta=a.beta)


@translates("baddbmm addmv")
def add_product(draft: Drafter, a: Any) -> Ref:
    product = draft("MatMul", *((a.mat, a.vec) if draft.name == "addmv" else (a.batch1, a.batch2)))
    return draft("Add", product, a.self) if a.beta else product


@translates("_int_mm")
def integer_matmul(draft: Drafter, a: Any) -> Ref:
    return draft("MatMulInteger", a.self, a.mat2)


@translates("_grouped_mm _scaled_mm")
def own_product(draft: Drafter, a: Any) -> Sequence[Ref]:
    return draft.stated(draft.name.lstrip("_"), a.self, a.mat2)


@translates("bilinear")
def bilinear(draft: Drafter, a: Any) -> Ref:
    product = draft("Einsum", a.input1, a.weight, a.input2, equation="...i,oij,...j->...o")
    return draft("Add", product, a.bias) if a.bias else product


@translates("scaled_dot_product_attention")
def attention(draft: Drafter, a: Any) -> Ref:
    leading = draft.result.shape[:-2]

    def in_four_axes(operand: Ref | None) -> Ref | None:
        """ONNX wants a batch and heads."""
        if operand is None or (len(leading) == 2 and operand.rank == 4):
            return operand
        outer, inner = operand.shape[:-3], (1, *operand.shape)[-3:]
        if 1 < prod(outer) < prod(leading[:-1]):
            operand = draft.helper("Expand", operand, ints((*leading[:-1], *inner)))
        return draft.reshaped(operand, (prod(operand.shape[:-3]), *inner), helper=True)

    operands = [in_four_axes(operand) for operand in (a.query, a.key, a.value, a.attn_mask)]
    scale = {} if a.scale is None else {"scale": a.scale}
    result = draft("Attention", *operands, is_causal=int(a.is_causal), **scale)
    if _FUSES_THREE_AXES and a.query.rank == a.key.rank == a.value.rank == 3:
        return draft("Squeeze", result, ints([0]))
    return result if len(leading) == 2 else draft.reshaped(result, draft.result.shape)


def _affine(draft: Drafter, a: Any, shape: Sequence[int]) -> list[Ref]:
    pairs = ((a.weight, 1), (a.bias, 0))
    return [stored or draft.filled(usual, a.input.dtype, shape) for stored, usual in pairs]


@translates("batch_norm instance_norm")
def channel_norm(draft: Drafter, a: Any) -> Ref:
    channels, dtype = a.input.shape[1:2], a.input.dtype
    operands = [a.input, *_affine(draft, a, channels)]
    if getattr(a, "use_input_stats", False):
        return draft("InstanceNormalization", *operands, epsilon=a.eps)
    mean, variance = a.running_mean or draft.filled(0, dtype, channels), a.running_var
    operands += [mean, variance or draft.filled(1, dtype, channels)]
    if getattr(a, "training", False):
        return draft.several(3, "BatchNormalization", *operands, epsilon=a.eps, training_mode=1)[0]
    return draft("BatchNormalization", *operands, epsilon=a.eps)


@translates("group_norm")
def group_norm(draft: Drafter, a: Any) -> Ref:
    affine = _affine(draft, a, a.input.shape[1:2])
    return draft("GroupNormalization", a.input, *affine, num_groups=a.num_groups, epsilon=a.eps)


@translates("layer_norm rms_norm")
def layer_norm(draft: Drafter, a: Any) -> Ref:
    dtype, axis = a.input.dtype, -len(a.normalized_shape)
    scale = draft.typed(a.weight, dtype) if a.weight else draft.filled(1, dtype, a.normalized_shape)
    if draft.name == "rms_norm":
        return draft("RMSNormalization", a.input, scale, axis=axis)
    bias = a.bias and draft.typed(a.bias, dtype)
    return draft("LayerNormalization", a.input, scale, bias, axis=axis, epsilon=a.eps)


@translates("_weight_norm")
def weight_norm(draft: Drafter, a: Any) -> Ref:
    axes = [axis for axis in range(a.v.rank) if axis != a.dim % a.v.rank]
    return draft("Mul", draft("Div", a.v, draft("ReduceL2", a.v, ints(axes), keepdims=1)), a.g)


def _batched(draft: Drafter, image: Ref, rank: int) -> Ref:
    """PyTorch's pools also take an image without a batch."""
    return image if image.rank == rank + 2 else draft.helper("Unsqueeze", image, ints([0]))


def _as_given(draft: Drafter, pooled: Ref) -> Ref:
    return pooled if pooled.rank == len(draft.result.shape) else draft("Squeeze", pooled, ints([0]))


def _pool_rank(name: str) -> int:
    return int(name.partition("pool")[2][0])


@translates(" ".join(f"{op}{n}d" for op in ("max_pool", "avg_pool") for n in (1, 2, 3)))
@translates("max_pool2d_with_indices max_pool3d_with_indices")
def pool(draft: Drafter, a: Any) -> Sequence[Ref]:
    rank, is_max = _pool_rank(draft.name), draft.name.startswith("max")
    image, kernel, pads = (
        _batched(draft, a.self, rank),
        _by_axis(a.kernel_size, rank),
        _by_axis(a.padding, rank),
    )
    if kernel == image.shape[2:] and not any(pads) and len(draft.results) == 1:
        return [_as_given(draft, draft("GlobalMaxPool" if is_max else "GlobalAveragePool", image))]
    attrs = {"kernel_shape": kernel, "strides": _by_axis(a.stride or kernel, rank), "pads": pads * 2}
    own = (
        {"dilations": _by_axis(a.dilation, rank)}
        if is_max
        else {"count_include_pad": int(a.count_include_pad)}
    )
    op = "MaxPool" if is_max else "AveragePool"
    pooled = draft.several(len(draft.results), op, image, ceil_mode=int(a.ceil_mode), **attrs, **own)
    return [_as_given(draft, each) for each in pooled]


@translates(" ".join(f"adaptive_{op}_pool{n}d" for op in ("avg", "max") for n in (1, 2, 3)))
def adaptive_pool(draft: Drafter, a: Any) -> Sequence[Ref]:
    rank, is_max = _pool_rank(draft.name), "max" in draft.name
    if prod(draft.result.shape[-rank:]) == 1 and not is_max:  # PyTorch too runs this as a mean
        return [draft("ReduceMean", a.self, ints(range(a.self.rank - rank, a.self.rank)), keepdims=1)]
    image = _batched(draft, a.self, rank)
    pairs = list(zip(image.shape[2:], draft.result.shape[-rank:], strict=True))
    if any(before % after for before, after in pairs) or is_max:
        return draft.stated("adaptive_pool", a.self, axes=rank, largest=int(is_max))
    window = tuple(before // after for before, after in pairs)
    return [_as_given(draft, draft("AveragePool", image, kernel_shape=window, strides=window))]


@translates(" ".join(_RESIZES))
def resize(draft: Drafter, a: Any) -> Ref:
    attrs = {"antialias": 1} if draft.name.endswith("_aa") else {}
    source = getattr(a, "self", None) or a.input
    return draft("Resize", source, None, None, ints(draft.result.shape), mode=_RESIZES[draft.name], **attrs)


@translates("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(draft: Drafter, a: Any) -> Ref:
    return draft("GridSample", a.input, a.grid, mode=("linear", "nearest", "cubic")[a.interpolation_mode])


@translates("affine_grid_generator")
def affine_grid(draft: Drafter, a: Any) -> Ref:
    return draft("AffineGrid", a.theta, ints(a.size))


@translates("torchvision.roi_align")
def roi_align(draft: Drafter, a: Any) -> Ref:
    corners = draft("Slice", a.rois, ints([1]), ints([5]), ints([1]))
    images = draft.typed(draft("Gather", a.rois, number(0), axis=1), "int64")
    size = {"output_height": a.pooled_height, "output_width": a.pooled_width}
    return draft("RoiAlign", a.input, corners, images, sampling_ratio=max(a.sampling_ratio, 0), **size)


@translates("torchvision.deform_conv2d")
def deformable_convolution(draft: Drafter, a: Any) -> Ref:
    return draft(
        "DeformConv",
        *(a.input, a.weight, a.offset, a.bias, a.mask if a.use_mask else None),
        strides=(a.stride_h, a.stride_w),
        pads=(a.pad_h, a.pad_w) * 2,
        dilations=(a.dilation_h, a.dilation_w),
        group=a.groups,
        offset_group=a.offset_groups,
    )


@translates("embedding_bag")
def embedding_bag(draft: Drafter, a: Any) -> Sequence[Ref]:
    return draft.stated("embedding_bag", a.weight, a.indices, a.offsets, a.per_sample_weights)


@translates("nll_loss_forward nll_loss2d_forward")
def negative_log_likelihood(draft: Drafter, a: Any) -> Sequence[Ref]:
    reduction = ("none", "mean", "sum")[a.reduction]
    total_weight = draft.filled(1, a.self.dtype, ())
    return draft("NegativeLogLikelihoodLoss", a.self, a.target, a.weight, reduction=reduction), total_weight


@translates(" ".join(_CELLS))
def recurrence(draft: Drafter, a: Any) -> Sequence[Ref]:
    """ONNX's cells take one layer, padded sequences and no projection."""
    states, directions = a.hx if isinstance(a.hx, list) else [a.hx], 1 + a.bidirectional
    each = len(a.params) // (a.num_layers * directions)
    if hasattr(a, "data") or each % 2:
        source, lengths = (a.data, a.batch_sizes) if hasattr(a, "data") else (a.input, None)
        steps_axis = int(getattr(a, "batch_first", False))
        attrs = {"cell": _CELLS[draft.name], "directions": directions, "steps_axis": steps_axis}
        return draft.stated("recurrence", source, lengths, *a.params, *states, weights=len(a.params), **attrs)
    sequence = draft.helper("Transpose", a.input, perm=(1, 0, 2)) if a.batch_first else a.input
    attrs = {
        "hidden_size": states[0].shape[-1],
        "direction": "bidirectional" if a.bidirectional else "forward",
    }
    finals = []
    for layer in range(a.num_layers):
        first = layer * directions
        stored = [a.params[at * each :][:each] for at in range(first, first + directions)]
        biases = [draft.helper("Concat", *own[2:], axis=0) for own in stored] if a.has_biases else []
        weights = [_stacked(draft, [own[at] for own in stored]) for at in (0, 1)]
        bounds = ints([first]), ints([first + directions])
        initial = [draft("Slice", state, *bounds) for state in states]
        operands = (sequence, *weights, _stacked(draft, biases) if biases else None, None, *initial)
        steps, *last = draft.several(1 + len(states), _CELLS[draft.name], *operands, **attrs)
        steps = draft("Transpose", steps, perm=(0, 2, 1, 3))
        sequence = draft.reshaped(steps, (*steps.shape[:2], prod(steps.shape[2:])))
        finals.append(last)
    result = draft("Transpose", sequence, perm=(1, 0, 2)) if a.batch_first else sequence
    return [result, *(draft("Concat", *parts, axis=0) for parts in zip(*finals, strict=True))]


def _stacked(draft: Drafter, parts: Sequence[Ref]) -> Ref:
    rows = [draft.helper("Unsqueeze", part, ints([0])) for part in parts]
    return draft.helper("Concat", *rows, axis=0) if len(rows) > 1 else rows[0]
