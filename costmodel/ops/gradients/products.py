"""Gradients of matrix products, convolutions, attention, and layers that are made of several products.

Each product's backward pass is two products of its own size. Either is left out where nothing needs it.
"""

from collections.abc import Mapping, Sequence
from math import prod

from costmodel.ir.node import Node
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import Tensor, tensor
from costmodel.ir.work import Gemm, Kind, Trait, Work
from costmodel.ops.counting import Ops, contrib, work
from costmodel.ops.decoder_layers import LATENT_ATTENTION, SCALED_MATMUL, STATE_SPACE
from costmodel.ops.experts import EXPERTS
from costmodel.ops.rules import Emit, gradient, joint_gradient, rule

#: With a third operand, the result is added to that in place.
PRODUCT_BACKWARD = "costmodel.MatMulBackward"
ATTENTION_BACKWARD = "costmodel.AttentionBackward"
_PRODUCTS = ("MatMul", "Gemm", "Einsum", *contrib("FusedMatMul TransposeMatMul"))
_PACKED = (*contrib("MatMulNBits MatMulBnb4"), SCALED_MATMUL)
_LAYERS = ("RNN", "GRU", "LSTM", "GroupedMatMul", "com.microsoft.MoE", EXPERTS, STATE_SPACE)
#: For each score: the exponential again, a subtraction, and the products with the result and the scale.
_SCORE_BACKWARD = Ops(5, 1)


def _of_left(product: Gemm) -> Gemm:
    return product._replace(n=product.k, k=product.n)


def _of_right(product: Gemm) -> Gemm:
    """A recurrence's weights get one product over all its steps."""
    return Gemm(product.k, product.n, product.m * product.steps, product.batch)


@rule(PRODUCT_BACKWARD, "costmodel.LayerBackward")
def product_backward(node: Node) -> Work:
    forward: Work = node.attrs["forward"]
    of_right, into = node.attrs["of_right"], node.optional(2) if node.op == "MatMulBackward" else None
    counted = work(
        node,
        forward.kind,
        Ops(forward.simple_ops, forward.special_ops).times(node.op == "LayerBackward" and not of_right),
        gemms=tuple(map(_of_right if of_right else _of_left, forward.gemms)),
        dtype=forward.dtype,
        weight_dtype=None if of_right else forward.weight_dtype,
        row=forward.row,
        traits=[Trait.TRANSPOSED_A if of_right else Trait.TRANSPOSED_B],
        caveats=forward.caveats,
    )
    return counted._replace(writes=(into.bytes,)) if into else counted


def _before_summing(operand: Tensor, result: Tensor, product: Gemm) -> Tensor:
    """An operand that a batch of products shares gets a gradient from each."""
    shared = product.batch > 1 and prod(operand.shape[:-2]) < product.batch and len(operand.shape) > 1
    return tensor(result.dtype, (*result.shape[:-2], *operand.shape[-2:]) if shared else operand.shape)


@gradient(*_PRODUCTS, *_PACKED)
def product(emit: Emit, step: Step, slot: int, of_result: Value) -> Value | None:
    forward, operand = emit.forward_work, step.input(slot)
    if step.op in _PACKED and slot:
        return None
    if step.op == "Gemm" and slot == 2:
        return of_result
    if step.op == "Einsum" and (len(step.inputs) != 2 or len(forward.gemms) != 1):
        return emit.guessed(slot, of_result)
    like = tensor(of_result.tensor.dtype, operand.tensor.shape)
    if step.op != "Einsum":
        like = _before_summing(operand.tensor, of_result.tensor, forward.gemms[0])
    operands = (step.input(0), of_result) if slot else (of_result, step.input(1))
    return emit(PRODUCT_BACKWARD, *operands, like=like, forward=forward, of_right=bool(slot))


@joint_gradient(*_LAYERS)
def layer(
    emit: Emit, step: Step, slots: Sequence[int], of_results: Sequence[Value | None]
) -> Mapping[int, Value]:
    """It keeps its products' results: a recurrence's gates, or what the experts made of each token."""
    forward, found = emit.forward_work, dict[int, Value]()
    elements = sum(g.m * g.n * g.batch * g.steps for g in forward.gemms)
    inner = tensor(step.output.tensor.dtype, (elements,))
    weights = [value for value in step.inputs[1:] if value and emit.is_weight(value)]
    learnt = [slot for slot in slots if step.inputs[slot] in weights]
    given = [slot for slot in slots if slot not in learnt]
    operands = [*filter(None, of_results), emit.saved("products", inner)]
    likes = [*(step.input(slot).tensor for slot in given), inner]
    *parts, of_inner = emit.several(
        "costmodel.LayerBackward", [*operands, *weights], likes, forward=forward, of_right=False
    )
    found.update(zip(given, parts, strict=True))
    if learnt:
        operands = [step.input(0), operands[-1], of_inner]
        likes = [step.input(slot).tensor for slot in learnt]
        sums = emit.several("costmodel.LayerBackward", operands, likes, forward=forward, of_right=True)
        found.update(zip(learnt, sums, strict=True))
    return found


@rule("costmodel.ConvDataBackward", "costmodel.ConvFilterBackward")
def convolution_backward(node: Node) -> Work:
    """The image's gradient is the transposed convolution, which at a stride of 1 is a plain one."""
    forward: Work = node.attrs["forward"]
    conv = forward.conv
    assert conv
    if node.op == "ConvFilterBackward":
        gemms, traits = tuple(map(_of_right, forward.gemms)), [Trait.BACKWARD]
        return work(node, Kind.CONV, gemms=gemms, conv=conv, dtype=forward.dtype, traits=traits)
    reverse = conv._replace(
        in_channels=conv.out_channels,
        out_channels=conv.in_channels,
        input=conv.output,
        output=conv.input,
        transposed=not conv.transposed and prod(conv.strides) > 1,
    )
    gemms = tuple(map(_of_left, forward.gemms))
    counted = work(node, Kind.CONV, partial={2: 0}, gemms=gemms, conv=reverse, dtype=forward.dtype)
    return counted.with_traits(Trait.IMAGE_GRADIENT)


@joint_gradient("Conv", "ConvTranspose")
def convolution(
    emit: Emit, step: Step, slots: Sequence[int], of_results: Sequence[Value | None]
) -> Mapping[int, Value]:
    """PyTorch keeps the image even where the filter is frozen, as one call gives all three gradients."""
    (image, filters), of_result, found = step.inputs[:2], of_results[0], {}
    assert image and filters and of_result
    forward = emit.forward_work
    if 0 in slots:
        found[0] = emit("costmodel.ConvDataBackward", of_result, filters, image, like=image, forward=forward)
    if 1 in slots:
        found[1] = emit("costmodel.ConvFilterBackward", image, of_result, like=filters, forward=forward)
    if 2 in slots:
        axes = (0, *range(2, len(of_result.tensor.shape)))
        found[2] = emit("ReduceSum", of_result, like=step.input(2), axes=axes)
    return found


@rule(ATTENTION_BACKWARD)
def attention_backward(node: Node) -> Work:
    """The scores are made again, and each of the two products has its two gradients."""
    forward: Work = node.attrs["forward"]
    scores, mixing = forward.gemms
    return work(
        node,
        Kind.ATTENTION,
        _SCORE_BACKWARD.times(scores.m * scores.n * scores.batch),
        gemms=(scores, _of_left(mixing), _of_right(mixing), _of_left(scores), _of_right(scores)),
        attention=forward.attention,
        dtype=forward.dtype,
        row=forward.row,
        traits=forward.traits | {Trait.BACKWARD},
        caveats=forward.caveats,
    )


@joint_gradient("Attention", *contrib("MultiHeadAttention GroupQueryAttention"))
def attention(
    emit: Emit, step: Step, slots: Sequence[int], of_results: Sequence[Value | None]
) -> Mapping[int, Value]:
    """It keeps its operands, its result and a number for each query, and no scores."""
    forward, dtype = emit.forward_work, step.output.tensor.dtype
    assert forward.attention
    batch, heads, _, queries, keys, *_ = forward.attention
    totals = emit.saved("log-sum-exp", tensor("float32", (batch, heads, queries)))
    made = [slot for slot, value in enumerate(step.inputs) if value and (slot < 3 or slot in slots)]
    likes = [step.input(slot).tensor for slot in made]
    if step.op == "Attention" and 3 in made:  # a learnt bias gets a gradient from every head of the batch
        likes[3] = tensor(dtype, (batch, heads, queries, keys))
    operands = [of_results[0], *step.inputs, step.output, totals]
    return dict(zip(made, emit.several(ATTENTION_BACKWARD, operands, likes, forward=forward), strict=True))


@joint_gradient(LATENT_ATTENTION)
def latent_attention(
    emit: Emit, step: Step, slots: Sequence[int], of_results: Sequence[Value | None]
) -> Mapping[int, Value]:
    """The latents are expanded to keys and values, which are kept, and attention follows."""
    forward, (queries, latents, rotary, expansion) = emit.forward_work, map(step.input, range(4))
    expanding = forward._replace(kind=Kind.GEMM, gemms=forward.gemms[:1], attention=None)
    rows, columns, *_ = forward.gemms[0]
    expanded = emit.saved("keys and values", tensor(step.output.tensor.dtype, (rows, columns)))
    of_queries, of_expanded, of_rotary = emit.several(
        ATTENTION_BACKWARD,
        [of_results[0], queries, expanded, rotary, step.output],
        [queries, expanded, rotary],
        forward=forward._replace(gemms=forward.gemms[1:]),
    )
    found = {0: of_queries, 2: of_rotary}
    for slot, operands in ((1, (of_expanded, expansion)), (3, (latents, of_expanded))):
        if slot in slots:
            found[slot] = emit(
                PRODUCT_BACKWARD, *operands, like=step.input(slot), forward=expanding, of_right=slot == 3
            )
    return found


@rule("costmodel.Backward")
def guessed_backward(node: Node) -> Work:
    """The forward step's arithmetic again."""
    forward: Work = node.attrs["forward"]
    counted = work(node, Kind.OTHER)
    return forward._replace(
        kind=Kind.OTHER if forward.kind is Kind.VIEW else forward.kind,
        reads=counted.reads,
        writes=counted.writes,
        weight_bytes=counted.weight_bytes,
    )
