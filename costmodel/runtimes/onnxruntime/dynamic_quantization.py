"""Integer products whose activations are quantised during the run, as a file or a what-if leaves them."""

from costmodel.ir.node import MICROSOFT
from costmodel.ir.patterns import Pattern, match
from costmodel.ir.program import Program, in_turn, rewrite
from costmodel.ir.step import Step, derived, made_constant
from costmodel.ir.tensor import FLOATS
from costmodel.passes.composites import (
    DEQUANTIZE,
    QUANTIZE,
)
from costmodel.runtimes.onnxruntime.matmul_fusions import fuse_as_nbits

INTEGER_TO_FLOAT = f"{MICROSOFT}MatMulIntegerToFloat"
DYNAMIC_MATMUL = f"{MICROSOFT}DynamicQuantizeMatMul"
_RESCALED = Pattern(
    "Mul",
    Pattern("Cast", Pattern("MatMulInteger", "left", "right", name="product")),
    Pattern("Mul", "left_scale", "right_scale"),
)


@rewrite("Mul", needs="MatMulInteger")
def fuse_rescaling(program: Program, last: Step) -> None:
    found = match(program, last, _RESCALED)
    if found is None:
        return
    product = found.step("product")
    operands = [found.values[name] for name in ("left", "right", "left_scale", "right_scale")]
    fused = program.fuse(
        found.led_by("product"), INTEGER_TO_FLOAT, [*operands, product.optional(2), product.optional(3)]
    )
    absorb_bias(program, fused)


def absorb_bias(program: Program, product: Step) -> Step:
    """The MatMulIntegerToFloat that is left, with or without the Add after it."""
    add = program.sole_reader(product.output, "Add")
    if add is None or product.optional(6):
        return product
    bias = add.other(product.output)
    if bias.tensor.constant and bias.tensor.shape[-1:] == (bias.tensor.size,) == add.output.tensor.shape[-1:]:
        return program.fuse(
            [product, add], product.op, [*map(product.optional, range(6)), bias], product.attrs
        )
    return product


@rewrite(INTEGER_TO_FLOAT)
def fuse_quantizer(program: Program, product: Step) -> None:
    """Unless other products share the quantised activations, as those of attention do."""
    quantizer = program.private_producer(product.inputs[0], "DynamicQuantizeLinear")
    if quantizer and all(program.uses(value) == product.inputs.count(value) for value in quantizer.outputs):
        operands = [quantizer.inputs[0], *map(product.optional, (1, 3, 5, 6))]
        program.fuse([product, quantizer], DYNAMIC_MATMUL, operands, product.attrs, outputs=product.outputs)


def _is_int8(step: Step) -> bool:
    return step.input(0).tensor.dtype == "int8" and step.output.tensor.dtype in FLOATS


@rewrite("Conv", needs=QUANTIZE)
def quantize_conv(program: Program, conv: Step) -> None:
    """QLinearConv writes integers, whose range does the work of a Relu or Clip."""
    if not _is_int8(conv):
        return
    steps = [conv, *filter(None, [program.sole_reader(conv.output, "Relu", "Clip")])]
    scale = made_constant(f"{conv.name}/scale", "float32", ())
    operands = [conv.inputs[0], scale, None, conv.inputs[1], scale, None, scale, None, conv.optional(2)]
    result = steps[-1].output
    quantizers = [step for step in program.readers(result) if step.op == QUANTIZE and step.inserted][:1]
    integers = quantizers[0].output if quantizers else derived(result, "quantized", dtype="int8")
    fused = program.fuse([*steps, *quantizers], "QLinearConv", operands, conv.attrs, outputs=[integers])
    if program.uses(result):
        program.add(fused, DEQUANTIZE, f"{result.name}/{DEQUANTIZE}", [integers, scale], [result])


@rewrite("MatMul", "Gemm", needs=QUANTIZE)
def quantize_product(program: Program, product: Step) -> None:
    if not _is_int8(product):
        return
    operands = [*product.inputs[:2], None, None, None, None, product.optional(2)]
    fused = absorb_bias(program, program.fuse([product], INTEGER_TO_FLOAT, operands, product.attrs))
    if quantize := program.private_producer(fused.inputs[0], QUANTIZE):
        operands = [quantize.inputs[0], fused.inputs[1], None, None, fused.inputs[6]]
        program.fuse([fused, quantize], DYNAMIC_MATMUL, operands, fused.attrs, outputs=fused.outputs)


@rewrite("MatMul", "Gemm")
def pack_weights(program: Program, product: Step) -> None:
    weights = product.input(1).tensor
    mixed = "int" in weights.dtype and product.input(0).tensor.dtype in FLOATS
    if mixed and len(weights.shape) == 2 and not product.attrs.get("transA"):
        fuse_as_nbits(program, [product], [product.inputs[1]])


WHAT_IFS = in_turn(quantize_conv, quantize_product)
EXTENDED = in_turn(fuse_rescaling, fuse_quantizer)
