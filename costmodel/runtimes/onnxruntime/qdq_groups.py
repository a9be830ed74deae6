"""A float op between DequantizeLinear and QuantizeLinear becomes an integer kernel."""

from collections.abc import Sequence

from costmodel.ir.node import MICROSOFT
from costmodel.ir.program import Program, rewrite
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import BITS
from costmodel.passes.composites import (
    DEQUANTIZE,
    QUANTIZE,
)
from costmodel.runtimes.onnxruntime.dynamic_quantization import INTEGER_TO_FLOAT
from costmodel.runtimes.onnxruntime.matmul_fusions import fuse_as_nbits
from costmodel.runtimes.onnxruntime.qdq_pairs import (
    drop_redundant_clamp,
    is_per_tensor,
    make_pair_unsigned,
    same_parameters,
)

BYTES = ("int8", "uint8")
_MOVING = (
    *("DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "MaxPool", "ReduceMax", "ReduceMin"),
    *("Reshape", "Resize", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)


def _dequantizers(program: Program, operands: Sequence[Value | None]) -> list[Step]:
    """One for each operand that is present, or else none at all."""
    found = [program.private_producer(value, DEQUANTIZE) for value in operands if value]
    return [step for step in found if step] if all(found) else []


def _stored_type(dequantize: Step) -> str:
    return dequantize.input(0).tensor.dtype


def _with_parameters(*dequantizers: Step) -> list[Value | None]:
    return [step.optional(index) for step in dequantizers for index in range(3)]


def _parameters(quantize: Step) -> list[Value | None]:
    return [quantize.optional(1), quantize.optional(2)]


def _matching_quantizer(program: Program, step: Step, dequantizers: Sequence[Step]) -> Step | None:
    """The QuantizeLinear after `op`, if it gives the 8-bit type that these all take."""
    quantize = program.sole_reader(step.output, QUANTIZE)
    if quantize and dequantizers and quantize.output.tensor.dtype in BYTES:
        return quantize if {*map(_stored_type, dequantizers)} == {quantize.output.tensor.dtype} else None
    return None


def _has_integer_product(before: Sequence[Step], signed: bool) -> bool:
    """`signed`: there is a kernel for signed activations."""
    if not before or (len(before) > 2 and _stored_type(before[2]) != "int32"):
        return False
    left, right = _stored_type(before[0]), _stored_type(before[1])
    if left == "int8":
        return right == "int8" and signed
    return left == "uint8" and right in BYTES and not before[1].attrs.get("block_size")


@rewrite("Conv", needs=DEQUANTIZE)
def fuse_quantized_conv(program: Program, conv: Step, x86: bool) -> None:
    before = _dequantizers(program, conv.inputs)
    if _has_integer_product(before, not x86) and (quantize := _matching_quantizer(program, conv, before[:1])):
        bias = [step.inputs[0] for step in before[2:]]
        operands = [*_with_parameters(*before[:2]), *_parameters(quantize), *bias]
        program.fuse([conv, *before, quantize], "QLinearConv", operands, conv.attrs)


@rewrite("MatMul", needs=DEQUANTIZE)
def fuse_quantized_matmul(program: Program, matmul: Step, x86: bool) -> None:
    before = _dequantizers(program, matmul.inputs)
    if not _has_integer_product(before, not x86):
        _fuse_packed_weights(program, matmul)
    elif quantize := _matching_quantizer(program, matmul, before[:1]):
        program.fuse(
            [matmul, *before, quantize], "QLinearMatMul", [*_with_parameters(*before), *_parameters(quantize)]
        )
    elif not program.sole_reader(matmul.output, QUANTIZE):
        operands = [step.optional(index) for index in range(3) for step in before]
        program.fuse([matmul, *before], INTEGER_TO_FLOAT, operands, outputs=matmul.outputs)


@rewrite("Gemm", needs=DEQUANTIZE)
def fuse_quantized_gemm(program: Program, gemm: Step) -> None:
    before = _dequantizers(program, gemm.inputs)
    if not _has_integer_product(before, signed=True):
        _fuse_packed_weights(program, gemm)
        return
    operands = [*_with_parameters(*before[:2]), before[2].inputs[0] if before[2:] else None]
    if quantize := _matching_quantizer(program, gemm, before[:1]):
        program.fuse(
            [gemm, *before, quantize], f"{MICROSOFT}QGemm", operands + _parameters(quantize), gemm.attrs
        )
    elif not program.sole_reader(gemm.output, QUANTIZE):
        program.fuse([gemm, *before], f"{MICROSOFT}QGemm", operands, gemm.attrs, outputs=gemm.outputs)


def _fuse_packed_weights(program: Program, product: Step) -> None:
    """Where only the weights are quantised."""
    dequantize = program.private_producer(product.inputs[1], DEQUANTIZE)
    if dequantize is None or program.producer(product.inputs[0], DEQUANTIZE):
        return
    stored = dequantize.input(0).tensor
    plain = not any(product.attrs.get(flag) for flag in ("transA", "transB"))
    if (
        plain
        and stored.constant
        and len(stored.shape) == 2
        and "int" in stored.dtype
        and BITS[stored.dtype] <= 8
    ):
        fuse_as_nbits(program, [product, dequantize], _with_parameters(dequantize))


@rewrite(
    "Add", "Mul", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax", needs=DEQUANTIZE
)
def fuse_quantized_op(program: Program, step: Step) -> None:
    before = _dequantizers(program, step.inputs)
    if (quantize := _matching_quantizer(program, step, before)) and all(map(is_per_tensor, before)):
        operands = [*_with_parameters(*before), *_parameters(quantize)]
        program.fuse([step, *before, quantize], f"{MICROSOFT}QLinear{step.op}", operands, step.attrs)


@rewrite("Concat", needs=DEQUANTIZE)
def fuse_quantized_concat(program: Program, concat: Step) -> None:
    before = _dequantizers(program, concat.inputs)
    if quantize := _matching_quantizer(program, concat, before):
        operands = [*_parameters(quantize), *_with_parameters(*before)]
        program.fuse([concat, *before, quantize], f"{MICROSOFT}QLinearConcat", operands, concat.attrs)


@rewrite(*_MOVING, needs=DEQUANTIZE)
def move_integers(program: Program, step: Step) -> None:
    """An op that only selects elements needs neither conversion."""
    dequantize = program.private_producer(step.inputs[0], DEQUANTIZE)
    if dequantize is None or step.attrs.get("mode", "nearest") in ("linear", "cubic"):
        return
    after = [quantize for value in step.outputs if (quantize := program.sole_reader(value, QUANTIZE))]
    alike = (
        q.output.tensor.dtype == _stored_type(dequantize) and same_parameters(dequantize, q) for q in after
    )
    if len(after) == len(step.outputs) and all(alike):
        operands, results = [dequantize.inputs[0], *step.inputs[1:]], [quantize.output for quantize in after]
        program.fuse([step, dequantize, *after], step.op, operands, step.attrs, outputs=results)


def fuse_groups(program: Program, x86: bool) -> None:
    drop_redundant_clamp(program)
    if x86:
        make_pair_unsigned(program)
    move_integers(program)
    fuse_quantized_op(program)
    fuse_quantized_concat(program)
    fuse_quantized_conv(program, x86=x86)
    fuse_quantized_matmul(program, x86=x86)
    fuse_quantized_gemm(program)
