"""What one call runs, given its operands' strides: copies first, its kernel, and perhaps a bias after."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from costmodel.ir.node import Node
from costmodel.ir.tensor import Shape, Tensor
from costmodel.ir.work import Kind, Trait, Work
from costmodel.runtimes.gpu import strides as layouts
from costmodel.runtimes.gpu.strides import Strides

VIEW = Work(Kind.VIEW, "float32", in_place=True)
#: Steps for traced calls that copy their operand: always, or unless it is laid out as wanted.
CLONE, CONTIGUOUS = "Clone", "Contiguous"
#: The attribute of a step whose call chose its result's layout, as traced.
RESULT_STRIDES = "result_strides"


class Style(NamedTuple):
    #: Convolutions run channels last whatever their input; the images that come in already are.
    channels_last: bool
    inputs_channels_last: bool
    #: An engine that was built ahead adds each bias in its product, has scales fixed by calibration, and
    #: runs a 1-D convolution as a 2-D one. PyTorch's dispatcher does none of that.
    engine: bool = False

    def may_be_channels_last(self, shape: Shape) -> bool:
        return len(shape) in (4, 5) or (self.engine and len(shape) == 3)

    def is_channels_last(self, image: "Operand") -> bool:
        return self.may_be_channels_last(image.shape) and layouts.is_channels_last(image.shape, image.strides)


class Operand(NamedTuple):
    tensor: Tensor
    strides: Strides

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    def is_laid_out(self, strides: Strides) -> bool:
        return layouts.alike(self.shape, self.strides, strides)


class Dispatch(NamedTuple):
    work: Work
    #: Of each output; (): contiguous.
    strides: tuple[Strides, ...] = ()
    #: Operand slots that a kernel copies first.
    copies: tuple[tuple[int, Work], ...] = ()
    #: A kernel that adds the last operand to the result.
    bias: Work | None = None


Operands = Sequence[Operand | None]


def dispatch(node: Node, work: Work, operands: Operands, result: Tensor, style: Style) -> Dispatch:
    """`work` is that of the whole call."""
    first = operands[0] if operands else None
    # A named node has the user's own rule, which is taken at its word.
    if first is None or node.name or first.tensor.items is not None or result.items is not None:
        return Dispatch(work)
    if RESULT_STRIDES in node.attrs or node.op in (CLONE, CONTIGUOUS):
        return _as_traced(node, work, operands, first, result, style)
    if strides := layouts.viewed(node, first.strides):
        return Dispatch(VIEW, strides)
    match work.kind:
        case Kind.VIEW:
            return _reshape(work, first, result)
        case Kind.CONV:
            return _convolution(work, operands, first, result, style)
        case Kind.GEMM:
            return _product(node, work, operands, first, result, style)
        case Kind.ATTENTION if len(result.shape) == 4:
            # The fused kernels write [batch, position, head, size], so merging the heads is free.
            return Dispatch(work, (layouts.dense(result.shape, (0, 2, 1, 3)),))
        case Kind.ELEMENTWISE if (
            node.op == "QuantizeLinear" and "float8" in result.dtype and not style.engine
        ):
            return Dispatch(work.with_traits(Trait.ROW_SCALED)._replace(row=prod(result.shape[-1:])))
        case Kind.ELEMENTWISE if Trait.PER_CHANNEL not in work.traits:
            return _pointwise(work, [operand for operand in operands if operand], result)
        case Kind.REDUCE if Trait.CHANNEL_SUMS in work.traits and style.is_channels_last(first):
            return Dispatch(work.with_traits(Trait.CHANNELS_LAST))
        case Kind.NORM | Kind.SOFTMAX:
            return Dispatch(work, (), _copies(0, first, layouts.contiguous(first.shape)))
        case Kind.ELEMENTWISE | Kind.POOL | Kind.RESIZE | Kind.COPY:
            return _in_own_format(work, operands, first, result, style)
    return Dispatch(work)


def _as_traced(
    node: Node, work: Work, operands: Operands, first: Operand, result: Tensor, style: Style
) -> Dispatch:
    """A copy, a cast or a view whose layout the code chose, or a convolution by weights channels last."""
    shape, traced = result.shape, node.attrs.get(RESULT_STRIDES)
    if work.kind is Kind.CONV:
        return _convolution(work, operands, first, result, style._replace(channels_last=True))
    if node.op == "as_strided":
        return Dispatch(work, (traced or (),) * len(node.outputs))
    kept = first.strides if node.op == CLONE and first.shape == shape else layouts.contiguous(shape)
    strides = layouts.dense(shape, layouts.axis_order(shape, traced or kept))
    if node.op not in (CLONE, CONTIGUOUS):
        return Dispatch(work, (strides,))
    if node.op == CONTIGUOUS and first.is_laid_out(strides):
        return Dispatch(VIEW, (strides,))
    if first.shape == shape and not first.is_laid_out(strides):
        return Dispatch(_copy(first, strides), (strides,))
    copy = Work(Kind.COPY, result.dtype, (first.tensor.bytes,), (result.bytes,), elements=result.size)
    return Dispatch(copy, (strides,))


def _copy(source: Operand, strides: Strides) -> Work:
    shape, size = source.shape, source.tensor.size
    inner = layouts.innermost(shape, source.strides)
    run = shape[inner] if inner is not None and inner == layouts.innermost(shape, strides) else 1
    moved = (source.tensor.bytes,)
    return Work(Kind.TRANSPOSE, source.tensor.dtype, moved, moved, elements=size, row=run)


def _copies(slot: int, operand: Operand, strides: Strides) -> tuple[tuple[int, Work], ...]:
    return (
        () if operand.is_laid_out(strides) or operand.tensor.constant else ((slot, _copy(operand, strides)),)
    )


def _reshape(work: Work, source: Operand, result: Tensor) -> Dispatch:
    if source.tensor.size != result.size:
        return Dispatch(work)
    if (strides := layouts.reshaped(source.shape, source.strides, result.shape)) is not None:
        return Dispatch(work, (strides,))
    return Dispatch(_copy(source, layouts.contiguous(source.shape)))


def _pointwise(work: Work, operands: Sequence[Operand], result: Tensor) -> Dispatch:
    """The result is laid out like the first whole operand. Only like, dense operands are vectorised."""
    whole = [operand for operand in operands if operand.shape == result.shape]
    if not whole:
        return Dispatch(work)
    strides = layouts.dense(result.shape, layouts.axis_order(result.shape, whole[0].strides))
    inner = layouts.innermost(result.shape, strides)
    if any(layouts.innermost(result.shape, operand.strides) not in (inner, None) for operand in whole):
        work = work._replace(kind=Kind.TRANSPOSE, row=1)
    elif not all(operand.is_laid_out(strides) for operand in whole):
        work = work.with_traits(Trait.STRIDED)
    elif len({operand.tensor.dtype for operand in whole} - {"bool"}) > 1:
        work = work.with_traits(Trait.CAST)
    return Dispatch(work, (strides,))


def _in_own_format(work: Work, operands: Operands, first: Operand, result: Tensor, style: Style) -> Dispatch:
    """BatchNorm, pools, resizing, padding and concatenation keep channels last."""
    if len(result.shape) != len(first.shape):
        return Dispatch(work)
    last = style.is_channels_last(first)
    layout = layouts.channels_last if last else layouts.contiguous
    if last:
        work = work.with_traits(Trait.CHANNELS_LAST)
    if work.kind is not Kind.COPY:
        return Dispatch(work, (layout(result.shape),), _copies(0, first, layout(first.shape)))
    if not all(operand.is_laid_out(layout(operand.shape)) for operand in operands if operand):
        work = work.with_traits(Trait.STRIDED)
    return Dispatch(work, (layout(result.shape),))


def _without_bias(work: Work, result: Tensor) -> tuple[Work, Work]:
    """The product alone, and the kernel that then adds its last operand in place."""
    bias_bytes = work.reads[-1]
    product = work._replace(
        reads=work.reads[:-1],
        simple_ops=max(work.simple_ops - result.size, 0),
        weight_bytes=max(work.weight_bytes - bias_bytes, 0),
        traits=work.traits - {Trait.BIAS},
    )
    addition = Work(
        Kind.ELEMENTWISE,
        result.dtype,
        (result.bytes, bias_bytes),
        (result.bytes,),
        simple_ops=result.size,
        elements=result.size,
        in_place=True,
        traits=frozenset({Trait.BROADCAST}),
    )
    return product, addition


def _convolution(work: Work, operands: Operands, image: Operand, result: Tensor, style: Style) -> Dispatch:
    if Trait.CHANNELS_LAST in work.traits or work.conv is None:
        return Dispatch(work)
    last = (style.channels_last and style.may_be_channels_last(image.shape)) or style.is_channels_last(image)
    layout = layouts.channels_last if last else layouts.contiguous
    if last:
        work = work.with_traits(Trait.CHANNELS_LAST)
    bias = None
    assert work.conv
    own_depthwise_kernel = not last and 1 < work.conv.groups == work.conv.in_channels
    if not style.engine and Trait.BIAS in work.traits and len(operands) == 3 and not own_depthwise_kernel:
        work, bias = _without_bias(work, result)
    return Dispatch(work, (layout(result.shape),), _copies(0, image, layout(image.shape)), bias)


def _product(
    node: Node, work: Work, operands: Operands, left: Operand, result: Tensor, style: Style
) -> Dispatch:
    """`linear` has the bias added by its GEMM only where the input flattens to one matrix."""
    flattens = (
        layouts.reshaped(left.shape, left.strides, (prod(left.shape[:-1]), *left.shape[-1:])) is not None
    )
    copies = tuple(
        (slot, _copy(operand, layouts.contiguous(operand.shape)))
        for slot, operand in enumerate(operands[:2])
        if operand and not layouts.suits_gemm(operand.shape, operand.strides)
    )
    if not style.engine and node.op == "Linear" and len(operands) == 3 and not flattens:
        product, bias = _without_bias(work, result)
        return Dispatch(product, (), copies, bias)
    return Dispatch(work, (), copies)
