"""Where PyTorch's kernels on a CPU hold other tensors than those on a GPU."""

from collections.abc import Collection
from typing import Any

from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value, made_constant
from costmodel.ir.tensor import Shape, tensor

#: Below it, and on one thread, PyTorch runs a 1x1 convolution as a product of its own.
_LEAST_BATCH_FOR_ONEDNN = 16


def add_blocked_copies(program: Program, one_thread: bool) -> None:
    """oneDNN copies a convolution's image into its own layout, and the result back, one after the other."""
    for step in program.steps_of("Conv"):
        is_product = {*step.input(1).tensor.shape[2:], *step.attrs.get("strides", ())} == {1}
        is_own = one_thread and is_product and step.output.tensor.shape[0] < _LEAST_BATCH_FOR_ONEDNN
        if not (step.is_static or is_own):
            larger = max(step.input(0).tensor, step.output.tensor, key=lambda image: image.size)
            copy = Value(f"{step.name}:blocked", tensor(larger.dtype, larger.shape))
            program.set_outputs(step, [*step.outputs, copy])


def unfuse_attention(program: Program, reached: Collection[Value], dropout_on: Value) -> None:
    """The fused kernel has no dropout, and no gradient for its mask. Attention then runs in parts.

    `reached` are the values that need a gradient, and `dropout_on` is Dropout's third operand.
    """
    for step in program.steps_of("Attention"):
        drops = step.name in program.calls and program.calls[step.name].drops
        is_plain = len(step.output.tensor.shape) == 4 and not any(step.inputs[4:]) and len(step.outputs) == 1
        if is_plain and (drops or step.optional(3) in reached):
            _in_parts(program, step, dropout_on if drops else None)


def _in_parts(program: Program, attention: Step, dropout_on: Value | None) -> None:
    """As `_scaled_dot_product_attention_math`, which keeps the scores' softmax for the backward pass."""
    (query, key, value), mask = map(attention.input, range(3)), attention.optional(3)
    (batch, heads, queries, size), keys = query.tensor.shape, key.tensor.shape[2]
    dtype, of_scores = query.tensor.dtype, (batch, heads, queries, keys)
    number = made_constant("scale", dtype, ())

    def run(op: str, part: str, operands: list[Value | None], shape: Shape, **attrs: Any) -> Value:
        result = Value(f"{attention.name}:{part}", tensor(dtype, shape), attention.output.guesses)
        program.add(attention, op, result.name, operands, [result], attrs, inserted=False)
        return result

    if key.tensor.shape[1] != heads:
        key, value = (
            run("Tile", f"shared {n}", [v], (batch, heads, *v.tensor.shape[2:]))
            for n, v in enumerate((key, value))
        )
    turned = run("Transpose", "turned keys", [key], (batch, heads, size, keys), perm=(0, 1, 3, 2))
    factors = [run("Mul", f"scaled {n}", [v, number], v.tensor.shape) for n, v in enumerate((query, turned))]
    scores = run("MatMul", "scores", [*factors], of_scores)
    if mask or attention.attrs.get("is_causal"):
        scores = run("Add", "masked", [scores, mask or number], of_scores)
    weights = run("Softmax", "weights", [scores], of_scores, axis=-1, opset=13)
    if dropout_on:
        weights = run("Dropout", "dropped", [weights, number, dropout_on], of_scores)
    program.fuse([attention], "MatMul", [weights, value])
