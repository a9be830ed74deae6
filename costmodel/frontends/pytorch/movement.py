"""PyTorch's views, copies, fills and indexing, as ONNX's operators."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from costmodel.frontends.pytorch.drafting import Drafter, Ref, ints, number, translates
from costmodel.frontends.pytorch.trace import WRITTEN
from costmodel.ir.calls import Effect
from costmodel.ir.tensor import CODES

_NO_END = 2**63 - 1
_PADS = {
    f"{name}_pad{rank}d": mode
    for name, mode in (("reflection", "reflect"), ("replication", "edge"))
    for rank in (1, 2, 3)
}


@translates("detach alias resolve_conj resolve_neg")
def same(draft: Drafter, a: Any) -> Ref:
    return draft("Identity", a.self)


@translates("view _unsafe_view reshape _reshape_alias flatten unflatten view_as reshape_as")
def reshape(draft: Drafter, a: Any) -> Ref | None:
    if hasattr(a, "dtype"):
        return None
    if draft.name == "flatten" and a.start_dim == 1 and len(draft.result.shape) == 2:
        return draft("Flatten", a.self, axis=1)
    return draft.reshaped(a.self, draft.result.shape)


@translates("unsqueeze")
def unsqueeze(draft: Drafter, a: Any) -> Ref:
    return draft("Unsqueeze", a.self, ints([a.dim]))


@translates("squeeze")
def squeeze(draft: Drafter, a: Any) -> Ref:
    dim = getattr(a, "dim", range(a.self.rank))
    axes = [
        axis for axis in ([dim] if isinstance(dim, int) else dim) if a.self.rank and a.self.shape[axis] == 1
    ]
    return draft("Squeeze", a.self, ints(axes)) if axes else draft("Identity", a.self)


@translates("permute transpose t")
def transpose(draft: Drafter, a: Any) -> Ref:
    order = list(range(a.self.rank))
    if len(order) < 2:
        return draft("Identity", a.self)
    if draft.name == "permute":
        order = [order[axis] for axis in a.dims]
    else:
        first, second = getattr(a, "dim0", 0), getattr(a, "dim1", 1)
        order[first], order[second] = order[second], order[first]
    return draft("Transpose", a.self, perm=tuple(order))


def _sliced(draft: Drafter, source: Ref, axis: int, start: int | None, end: int | None, step: int = 1) -> Ref:
    start, end = start or 0, _NO_END if end is None else min(end, _NO_END)
    return draft("Slice", source, ints([start]), ints([end]), ints([axis]), ints([step]))


@translates("slice")
def cut(draft: Drafter, a: Any) -> Ref:
    return _sliced(draft, a.self, a.dim, a.start, a.end, a.step)


@translates("select")
def select(draft: Drafter, a: Any) -> Ref:
    return draft("Gather", a.self, number(a.index), axis=a.dim)


@translates("unbind")
def unbind(draft: Drafter, a: Any) -> Sequence[Ref]:
    return [draft("Gather", a.self, number(index), axis=a.dim) for index in range(len(draft.results))]


@translates("split split_with_sizes unsafe_split unsafe_split_with_sizes chunk unsafe_chunk")
def split(draft: Drafter, a: Any) -> Sequence[Ref]:
    sizes = [result.shape[a.dim] for result in draft.results]
    return draft.several(len(sizes), "Split", a.self, ints(sizes), axis=a.dim)


@translates("expand")
def expand(draft: Drafter, a: Any) -> Ref:
    shape = draft.result.shape
    aligned = (1,) * (len(shape) - a.self.rank) + a.self.shape
    stretched = [size if own == 1 else 1 for size, own in zip(shape, aligned, strict=True)]
    return draft("Expand", a.self, ints(stretched))


@translates("contiguous clone")
def copy_of(draft: Drafter, a: Any) -> Ref:
    draft.effect = Effect.COPY if draft.name == "clone" else Effect.CONTIGUOUS
    draft.keeps_strides = a.memory_format not in (None, torch.preserve_format)
    return draft("Identity", a.self)


@translates("to _to_copy type_as")
def convert(draft: Drafter, a: Any) -> Ref:
    draft.keeps_strides = getattr(a, "memory_format", None) not in (None, torch.preserve_format)
    dtype = draft.result.dtype
    if dtype == a.self.dtype:
        if getattr(a, "copy", draft.name == "_to_copy"):
            draft.effect = Effect.COPY
        elif draft.keeps_strides:
            draft.effect = Effect.CONTIGUOUS
        # A conversion from float32 to float32 may be a real one under autocast.
        names_float32 = dtype == "float32" and (hasattr(a, "other") or getattr(a, "dtype", None))
        if draft.effect is not Effect.AS_WRITTEN or not names_float32:
            return draft("Identity", a.self)
    return draft("Cast", a.self, to=CODES[dtype])


@translates("copy")
def copy_into(draft: Drafter, a: Any) -> Ref:
    draft.effect = Effect.COPY
    source = draft.typed(a.src, draft.result.dtype)
    return draft("Expand", source, ints(draft.result.shape))


@translates(WRITTEN)
def written(draft: Drafter, a: Any) -> Sequence[Ref]:
    return draft.stated(WRITTEN, a.self, *a.views)


@translates("item")
def read_by_the_host(draft: Drafter, a: Any) -> Sequence[Ref]:
    return draft.stated("item", *(value for value in vars(a).values() if isinstance(value, Ref)))


@translates("zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full scalar_tensor")
@translates("fill zero eye linspace logspace hann_window hamming_window tril_indices triu_indices")
@translates("empty empty_like empty_strided new_empty new_empty_strided")
def fill(draft: Drafter, a: Any) -> Ref:
    draft.effect = Effect.ALLOCATE if "empty" in draft.name else Effect.FILL
    value = next(
        (vars(a)[name] for name in ("fill_value", "value", "s") if name in vars(a)), "one" in draft.name
    )
    return draft("Expand", draft.typed(value, draft.result.dtype), ints(draft.result.shape))


@translates("arange")
def arange(draft: Drafter, a: Any) -> Ref:
    bounds = getattr(a, "start", 0), a.end, getattr(a, "step", 1)
    if not all(isinstance(bound, int) for bound in bounds):
        bounds = 0, draft.result.size, 1
    return draft.typed(draft("Range", *map(number, bounds)), draft.result.dtype)


@translates(
    "rand rand_like randn randn_like randint randint_like randperm uniform normal bernoulli exponential"
)
def draw(draft: Drafter, a: Any) -> Ref:
    like = draft.filled(0, "float32", draft.result.shape)
    op = "RandomNormalLike" if draft.name.startswith(("randn", "normal")) else "RandomUniformLike"
    return draft.typed(draft(op, like), draft.result.dtype)


@translates("cat stack")
def concatenate(draft: Drafter, a: Any) -> Ref:
    parts = a.tensors
    if draft.name == "stack":
        parts = [draft.helper("Unsqueeze", part, ints([a.dim])) for part in parts]
    # An empty vector may stand beside tensors of any shape, as in a cache that is not yet filled.
    parts = [part for part in parts if part.rank == len(draft.result.shape)]
    return draft("Concat", *(draft.typed(part, draft.result.dtype) for part in parts), axis=a.dim)


@translates("repeat")
def repeat(draft: Drafter, a: Any) -> Ref:
    added = range(len(a.repeats) - a.self.rank)
    return draft("Tile", draft.helper("Unsqueeze", a.self, ints(added)) if added else a.self, ints(a.repeats))


@translates("constant_pad_nd " + " ".join(_PADS))
def pad(draft: Drafter, a: Any) -> Ref:
    given = getattr(a, "pad", None) or a.padding
    by_axis = [*given, *[0] * (2 * a.self.rank - len(given))]
    pads = ints([*by_axis[-2::-2], *by_axis[::-2]])
    if draft.name in _PADS:
        return draft("Pad", a.self, pads, mode=_PADS[draft.name])
    return draft("Pad", a.self, pads, number(a.value, a.self.dtype))


@translates("roll")
def roll(draft: Drafter, a: Any) -> Ref:
    """There is a kernel for each axis."""
    rolled: Ref = a.self
    if not a.dims:
        return draft.stated("index", a.self, whole_axes=0)[0]
    for shift, axis in zip(a.shifts, a.dims, strict=True):
        parts = [(ints([-shift]), ints([_NO_END])), (ints([0]), ints([-shift]))]
        halves = [draft.helper("Slice", rolled, *bounds, ints([axis])) for bounds in parts]
        rolled = (draft if axis == a.dims[-1] else draft.helper)("Concat", *halves, axis=axis)
    return rolled


@translates("flip")
def flip(draft: Drafter, a: Any) -> Ref:
    count = len(a.dims)
    return draft(
        "Slice", a.self, ints([-1] * count), ints([-_NO_END] * count), ints(a.dims), ints([-1] * count)
    )


@translates("tril triu")
def triangle(draft: Drafter, a: Any) -> Ref:
    return draft("Trilu", a.self, number(a.diagonal), upper=int(draft.name == "triu"))


@translates("pixel_shuffle pixel_unshuffle")
def shuffle_pixels(draft: Drafter, a: Any) -> Ref:
    if draft.name == "pixel_shuffle":
        return draft("DepthToSpace", a.self, blocksize=a.upscale_factor, mode="CRD")
    return draft("SpaceToDepth", a.self, blocksize=a.downscale_factor)


@translates("embedding")
def embedding(draft: Drafter, a: Any) -> Ref:
    return draft("Gather", a.weight, a.indices, axis=0)


@translates("index_select")
def index_select(draft: Drafter, a: Any) -> Ref:
    indices = a.index if a.index.rank else draft.helper("Unsqueeze", a.index, ints([0]))
    return draft("Gather", a.self, indices, axis=a.dim)


@translates("gather")
def gather(draft: Drafter, a: Any) -> Ref:
    return draft("GatherElements", a.self, a.index, axis=a.dim)


@translates("index _unsafe_index")
def index(draft: Drafter, a: Any) -> Ref | Sequence[Ref]:
    given = {axis: indices for axis, indices in enumerate(a.indices) if indices is not None}
    if len(given) == 1:
        ((axis, indices),) = given.items()
        return draft("Gather", a.self, indices, axis=axis)
    return draft.stated("index", a.self, *given.values(), whole_axes=a.self.rank - len(a.indices))


@translates("im2col channel_shuffle _pack_padded_sequence _pad_packed_sequence repeat_interleave take")
def rearrange(draft: Drafter, a: Any) -> Sequence[Ref]:
    operands = [value for value in vars(a).values() if isinstance(value, Ref)]
    return draft.stated("index", *operands, whole_axes=int("pad" in draft.name))


@translates("col2im")
def fold(draft: Drafter, a: Any) -> Ref:
    attrs = {"strides": tuple(a.stride), "pads": tuple(a.padding) * 2, "dilations": tuple(a.dilation)}
    return draft("Col2Im", a.self, ints(a.output_size), ints(a.kernel_size), **attrs)


@translates("scatter scatter_add scatter_reduce index_add index_copy index_fill index_reduce masked_scatter")
@translates("index_put _index_put_impl")
def scatter(draft: Drafter, a: Any) -> Ref | Sequence[Ref]:
    given = vars(a)
    indices = [index for index in given.get("indices") or [given.get("index") or a.mask] if index]
    updates = next(given[name] for name in ("values", "src", "source", "value") if name in given)
    updates = updates if isinstance(updates, Ref) else number(updates, a.self.dtype)
    if indices[0].dtype == "bool" and updates.tensor.size == 1 and len(given.get("indices", ())) == 1:
        added = range(indices[0].rank, a.self.rank)  # PyTorch too makes this a masked fill
        mask = draft.helper("Unsqueeze", indices[0], ints(added)) if added else indices[0]
        return draft("Where", mask, draft.typed(updates, a.self.dtype), a.self)
    whole_axes = 0 if "scatter" in draft.name else a.self.rank - (len(given.get("indices", ())) or 1)
    if "dim" in given and whole_axes:
        whole_axes -= a.dim % a.self.rank
    adds = "add" in draft.name or "reduce" in draft.name or bool(given.get("accumulate"))
    attrs = {"whole_axes": whole_axes, "adds": int(adds), "in_place": int(a.in_place)}
    return draft.stated("scatter", a.self, updates, *indices, **attrs)


@translates("one_hot")
def one_hot(draft: Drafter, a: Any) -> Ref:
    return draft("OneHot", a.self, ints(draft.result.shape[-1:]), ints([0, 1]))


@translates("nonzero")
def nonzero(draft: Drafter, a: Any) -> Sequence[Ref]:
    return draft.stated("nonzero", a.self)


@translates("_unique _unique2 unique_dim unique_consecutive")
def unique(draft: Drafter, a: Any) -> Sequence[Ref]:
    return draft.stated("unique", a.self)


@translates("histc bincount")
def histogram(draft: Drafter, a: Any) -> Sequence[Ref]:
    return draft.stated("histogram", a.self)


@translates("bucketize searchsorted isin")
def look_up(draft: Drafter, a: Any) -> Sequence[Ref]:
    return draft.stated("pointwise", *(value for value in vars(a).values() if isinstance(value, Ref)))


@translates("_fft_r2c _fft_c2c _fft_c2r")
def fourier(draft: Drafter, a: Any) -> Sequence[Ref]:
    signal = draft.result.shape if draft.name == "_fft_c2r" else a.self.shape
    return draft.stated("fft", a.self, ints([prod(signal[axis] for axis in a.dim)]))
