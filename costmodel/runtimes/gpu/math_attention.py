"""PyTorch's fused attention kernels take four axes. Attention that lacks them runs in parts, in float32."""

from typing import Any

from costmodel.ir.program import Program
from costmodel.ir.step import Phase, Step, Value, made_constant
from costmodel.ir.tensor import BITS, CODES, Shape, tensor


def unfuse_odd_attention(program: Program) -> None:
    """A trace ends such a call with a Reshape to its own axes. A training step keeps its fused gradient."""
    if any(step.phase is Phase.BACKWARD for step in program.steps):
        return
    for step in program.steps_of("Attention"):
        call, after = program.calls.get(step.name), program.sole_reader(step.output, "Reshape")
        if call and after and (last := program.calls.get(after.name)) and last.id == call.id:
            _in_parts(program, step)


def _in_parts(program: Program, attention: Step) -> None:
    """The kernels of `_scaled_dot_product_attention_math`."""
    operands, result = [attention.input(slot) for slot in range(3)], attention.output.tensor
    wide = "float32" if BITS[result.dtype] < 32 else result.dtype
    batch, heads, keys, size = operands[1].tensor.shape
    of_scores, number = (*result.shape[:3], keys), made_constant("scale", wide, ())

    def run(op: str, part: str, inputs: list[Value], shape: Shape, dtype: str = wide, **attrs: Any) -> Value:
        made = Value(f"{attention.name}:{part}", tensor(dtype, shape), attention.output.guesses)
        program.add(attention, op, made.name, inputs, [made], attrs, inserted=False)
        return made

    query, key, value = (
        run("Cast", f"widened {slot}", [operand], operand.tensor.shape, to=CODES[wide])
        for slot, operand in enumerate(operands)
    )
    turned = run("Transpose", "turned keys", [key], (batch, heads, size, keys), perm=(0, 1, 3, 2))
    factors = [run("Mul", f"scaled {n}", [v, number], v.tensor.shape) for n, v in enumerate((query, turned))]
    scores = run("MatMul", "scores", factors, of_scores)
    if attention.optional(3) or attention.attrs.get("is_causal"):
        scores = run("Add", "masked", [scores, attention.optional(3) or number], of_scores)
    weights = run("Softmax", "weights", [scores], of_scores, axis=-1, opset=13)
    # A row that is wholly masked gives zeros.
    masked = run("IsInf", "masked places", [scores], of_scores, "bool")
    rows = run("ReduceMin", "masked rows", [masked], (*of_scores[:3], 1), "bool", axes=(-1,))
    weights = run("Where", "guarded", [rows, number, weights], of_scores)
    run("Cast", "returned weights", [weights], of_scores, result.dtype, to=CODES[result.dtype])
    mixed = run("MatMul", "mixed", [weights, value], result.shape)
    program.fuse([attention], "Cast", [mixed], {"to": CODES[result.dtype]})
