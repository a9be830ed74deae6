"""What a matrix product absorbs: a bias, transposes, a scale, an activation."""

from collections.abc import Sequence
from math import prod

from costmodel.ir.node import MICROSOFT
from costmodel.ir.program import Program, in_turn, rewrite
from costmodel.ir.step import Step, Value, derived, is_constant, scalar
from costmodel.ir.tensor import BITS, FLOATS
from costmodel.runtimes.onnxruntime.attention_fusions import projects_attention
from costmodel.runtimes.onnxruntime.conv_fusions import with_activation
from costmodel.runtimes.onnxruntime.eliminations import add_reshape
from costmodel.runtimes.onnxruntime.permutations import permutation_of

FUSED_MATMUL = f"{MICROSOFT}FusedMatMul"
MATMUL_NBITS = f"{MICROSOFT}MatMulNBits"
_MULTIPLY_IN_INT8 = 4
_GEMM_ACTIVATIONS = (
    *("Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh"),
    "ThresholdedRelu",
)


def _is_float_product(step: Step) -> bool:
    return step.input(0).tensor.dtype == step.input(1).tensor.dtype in FLOATS


@rewrite("MatMul", needs="Add")
def fuse_bias(program: Program, matmul: Step) -> None:
    """MatMul and Add become a Gemm, between two Reshapes where the left operand is no matrix."""
    add = program.sole_reader(matmul.output, "Add")
    left, right = matmul.input(0), matmul.input(1)
    if add is None or len(right.tensor.shape) != 2 or not _is_float_product(matmul):
        return
    bias, (k, n), m = add.other(matmul.output), right.tensor.shape, prod(left.tensor.shape[:-1])
    flat = len(left.tensor.shape) == 2
    if (
        left.tensor.dtype == "float64"
        or bias.tensor.shape not in ((n,), (1, n), (m, 1), (m, n))[: 4 if flat else 1]
    ):
        return
    name = f"{matmul.name}/MatMulAddFusion"
    if flat:
        program.fuse([matmul, add], "Gemm", [left, right, bias], name=name)
        return
    rows, product = derived(left, "rows", (m, k)), derived(add.output, "rows", (m, n))
    gemm = program.fuse([matmul, add], "Gemm", [rows, right, bias], name=name, outputs=[product])
    if not left.tensor.constant:
        add_reshape(program, gemm, f"{matmul.name}/gemm_input_reshape", left, rows)
    add_reshape(program, gemm, f"{matmul.name}/gemm_output_reshape", product, add.output)


@rewrite("MatMul", needs="Add")
def fuse_bias_outside_attention(program: Program, matmul: Step) -> None:
    """The first attempt leaves the four projections of a BERT layer to the attention fusion."""
    if len(matmul.input(0).tensor.shape) == 2 or not projects_attention(program, matmul):
        fuse_bias.attempt(program, matmul)


@rewrite("MatMul", needs="BatchNormalization")
def fold_batch_norm(program: Program, matmul: Step) -> None:
    norm = program.sole_reader(matmul.output, "BatchNormalization")
    if norm is None or len(norm.outputs) > 1 or len(matmul.output.tensor.shape) != 2:
        return
    if _is_float_product(matmul) and all(map(is_constant, [matmul.inputs[1], *norm.inputs[1:]])):
        program.fuse([matmul, norm], "Gemm", [*matmul.inputs, norm.inputs[2]])


@rewrite("Gemm", needs="Sum")
def fuse_gemm_sum(program: Program, gemm: Step) -> None:
    total = program.sole_reader(gemm.output, "Sum")
    if total is None or len(total.inputs) != 2 or gemm.optional(2):
        return
    addend = total.other(gemm.output)
    if addend.tensor.shape and total.output.tensor.shape == gemm.output.tensor.shape:
        program.fuse([gemm, total], "Gemm", [*gemm.inputs[:2], addend], gemm.attrs)


@rewrite("Transpose", needs="Gemm")
def fuse_gemm_transpose(program: Program, transpose: Step) -> None:
    if permutation_of(transpose) != (1, 0):
        return
    source, slots = transpose.input(0), program.slots(transpose.output)
    if slots and all(step.op == "Gemm" and index < 2 for step, index in slots):
        if program.bypass(transpose, source):
            for gemm, index in slots:
                flag = ("transA", "transB")[index]
                program.set_attrs(gemm, {flag: int(not gemm.attrs.get(flag))})
    elif (before := program.private_producer(source, "Gemm")) and before.optional(2) is None:
        flags = {"transA": int(not before.attrs.get("transB")), "transB": int(not before.attrs.get("transA"))}
        program.fuse([before, transpose], "Gemm", before.inputs[1::-1], flags)


@rewrite("Gemm")
def fuse_gemm_activation(program: Program, gemm: Step) -> None:
    activation = program.sole_reader(gemm.output, *_GEMM_ACTIVATIONS)
    if activation and gemm.output.tensor.dtype == "float32" and _is_float_product(gemm):
        attrs = with_activation(gemm.attrs, activation.op)
        program.fuse([gemm, activation], f"{MICROSOFT}FusedGemm", gemm.inputs, attrs, f"fused {gemm.name}")


@rewrite("MatMul", FUSED_MATMUL, needs="Transpose")
def fuse_matmul_transposes(program: Program, matmul: Step) -> None:
    operands, attrs, folded = list(matmul.inputs), dict(matmul.attrs), []
    same_rank = len(matmul.input(0).tensor.shape) == len(matmul.input(1).tensor.shape)
    for index, side in enumerate("AB"):
        transpose = program.producer(operands[index], "Transpose")
        if transpose is None or transpose.output in program.kept or attrs.get(f"transBatch{side}"):
            continue
        flags = _transpose_flags(permutation_of(transpose))
        if flags and (same_rank or not flags[1]):
            attrs[f"trans{side}"], attrs[f"transBatch{side}"] = (
                attrs.get(f"trans{side}", 0) ^ flags[0],
                flags[1],
            )
            operands[index] = transpose.inputs[0]
            folded.append(transpose)
    if folded and _is_float_product(matmul):
        fused = program.fuse([matmul], FUSED_MATMUL, operands, attrs, f"{matmul.name}/MatmulTransposeFusion/")
        for transpose in folded:
            program.release(transpose, fused)


def _transpose_flags(perm: tuple[int, ...]) -> tuple[int, int] | None:
    """Whether it swaps the matrix axes, and whether it moves the first axis behind the batch axes."""
    last = len(perm) - 1
    if last >= 1 and perm == (*range(last - 1), last, last - 1):
        return 1, 0
    if last < 2:
        return None
    batch = tuple(range(1, last))
    return {(*batch, 0, last): (0, 1), (*batch, last, 0): (1, 1)}.get(perm)


@rewrite("Mul", "Div")
def fuse_scale(program: Program, scale: Step) -> None:
    """A constant factor on an operand or on the result becomes the product's alpha."""
    index = next((i for i in ((1, 0) if scale.op == "Mul" else (1,)) if _is_factor(scale.inputs[i])), None)
    if index is None:
        return
    scaled = scale.input(1 - index)
    if before := program.private_producer(scaled, "MatMul", FUSED_MATMUL):
        matmul, steps, operands = before, [before, scale], before.inputs
    elif after := program.sole_reader(scale.output, "MatMul", FUSED_MATMUL):
        matmul, steps = after, [after, scale]
        operands = [scaled if value is scale.output else value for value in after.inputs]
    else:
        return
    if _is_float_product(matmul) and scaled.tensor.shape == scale.output.tensor.shape:
        outputs = scale.outputs if before else matmul.outputs
        name = f"{matmul.name.removesuffix('/MatMulScaleFusion/')}/MatMulScaleFusion/"
        program.fuse(steps, FUSED_MATMUL, operands, matmul.attrs, name, outputs)


def _is_factor(value: Value | None) -> bool:
    return value is not None and len(value.tensor.shape) <= 1 and scalar(value) is not None


def fuse_as_nbits(program: Program, steps: Sequence[Step], stored: Sequence[Value | None]) -> None:
    """The first op, a MatMul or Gemm, with its weights as `stored`: integers, scales and zero points."""
    product, weights = steps[0], stored[0]
    assert weights is not None
    sizes = {"K": product.input(0).tensor.shape[-1], "N": product.output.tensor.shape[-1]}
    attrs = {**sizes, "bits": BITS[weights.tensor.dtype], "accuracy_level": _MULTIPLY_IN_INT8}
    operands = [product.inputs[0], *stored, *[None] * (4 - len(stored)), product.optional(2)]
    program.fuse(steps, MATMUL_NBITS, operands, attrs, outputs=product.outputs)


@rewrite(MATMUL_NBITS)
def fuse_nbits_bias(program: Program, matmul: Step) -> None:
    add = program.sole_reader(matmul.output, "Add")
    if add and matmul.optional(5) is None:
        bias = add.other(matmul.output)
        if bias.tensor.shape == matmul.output.tensor.shape[-1:]:
            program.fuse([matmul, add], MATMUL_NBITS, [*map(matmul.optional, range(5)), bias], matmul.attrs)


BASIC = in_turn(fold_batch_norm, fuse_gemm_sum, fuse_bias_outside_attention, fuse_gemm_transpose)
EXTENDED = in_turn(fuse_scale, fuse_matmul_transposes)
ON_CPU = in_turn(fuse_gemm_activation, fuse_nbits_bias)
