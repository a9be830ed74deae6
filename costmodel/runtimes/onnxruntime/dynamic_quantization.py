"""Integer products whose activations are quantised during the run, as a file or a what-if leaves them."""

from costmodel.ir.tensor import FLOATS
from costmodel.runtimes.onnxruntime.matmul_fusions import fuse_as_nbits
from costmodel.runtimes.onnxruntime.op_graph import MICROSOFT, Op, OpGraph, derived, made_constant, rewrite
from costmodel.runtimes.onnxruntime.patterns import Pattern, match
from costmodel.runtimes.onnxruntime.qdq_pairs import DEQUANTIZE, QUANTIZE

INTEGER_TO_FLOAT = f"{MICROSOFT}MatMulIntegerToFloat"
DYNAMIC_MATMUL = f"{MICROSOFT}DynamicQuantizeMatMul"
_RESCALED = Pattern(
    "Mul",
    Pattern("Cast", Pattern("MatMulInteger", "left", "right", name="product")),
    Pattern("Mul", "left_scale", "right_scale"),
)


@rewrite("Mul", needs="MatMulInteger")
def fuse_rescaling(graph: OpGraph, last: Op) -> None:
    found = match(graph, last, _RESCALED)
    if found is None:
        return
    product = found.op("product")
    ops = [product, *(op for op in found.ops if op is not product)]
    operands = [found.values[name] for name in ("left", "right", "left_scale", "right_scale")]
    fused = graph.fuse(ops, INTEGER_TO_FLOAT, [*operands, product.optional(2), product.optional(3)])
    absorb_bias(graph, fused)


def absorb_bias(graph: OpGraph, product: Op) -> Op:
    """The MatMulIntegerToFloat that is left, with or without the Add after it."""
    add = graph.sole_reader(product.output, "Add")
    if add is None or product.optional(6):
        return product
    bias = add.other(product.output)
    if bias.tensor.constant and bias.tensor.shape[-1:] == (bias.tensor.size,) == add.output.tensor.shape[-1:]:
        return graph.fuse(
            [product, add], product.type, [*map(product.optional, range(6)), bias], product.attrs
        )
    return product


@rewrite(INTEGER_TO_FLOAT)
def fuse_quantizer(graph: OpGraph, product: Op) -> None:
    """Unless other products share the quantised activations, as those of attention do."""
    quantizer = graph.private_producer(product.inputs[0], "DynamicQuantizeLinear")
    if quantizer and all(graph.uses(value) == product.inputs.count(value) for value in quantizer.outputs):
        operands = [quantizer.inputs[0], *map(product.optional, (1, 3, 5, 6))]
        graph.fuse([product, quantizer], DYNAMIC_MATMUL, operands, product.attrs, outputs=product.outputs)


def _is_int8(op: Op) -> bool:
    return op.input(0).tensor.dtype == "int8" and op.output.tensor.dtype in FLOATS


@rewrite("Conv", needs=QUANTIZE)
def quantize_conv(graph: OpGraph, conv: Op) -> None:
    """QLinearConv writes integers, whose range does the work of a Relu or Clip."""
    if not _is_int8(conv):
        return
    ops = [conv, *filter(None, [graph.sole_reader(conv.output, "Relu", "Clip")])]
    scale = made_constant(f"{conv.name}/scale", "float32", ())
    operands = [conv.inputs[0], scale, None, conv.inputs[1], scale, None, scale, None, conv.optional(2)]
    result = ops[-1].output
    quantizers = [op for op in graph.readers(result) if op.type == QUANTIZE and op.inserted][:1]
    integers = quantizers[0].output if quantizers else derived(result, "quantized", dtype="int8")
    fused = graph.fuse([*ops, *quantizers], "QLinearConv", operands, conv.attrs, outputs=[integers])
    if graph.uses(result):
        graph.add(fused, DEQUANTIZE, f"{result.name}/{DEQUANTIZE}", [integers, scale], [result])


@rewrite("MatMul", "Gemm", needs=QUANTIZE)
def quantize_product(graph: OpGraph, product: Op) -> None:
    if not _is_int8(product):
        return
    operands = [*product.inputs[:2], None, None, None, None, product.optional(2)]
    fused = absorb_bias(graph, graph.fuse([product], INTEGER_TO_FLOAT, operands, product.attrs))
    if quantize := graph.private_producer(fused.inputs[0], QUANTIZE):
        operands = [quantize.inputs[0], fused.inputs[1], None, None, fused.inputs[6]]
        graph.fuse([fused, quantize], DYNAMIC_MATMUL, operands, fused.attrs, outputs=fused.outputs)


@rewrite("MatMul", "Gemm")
def pack_weights(graph: OpGraph, product: Op) -> None:
    weights = product.input(1).tensor
    mixed = "int" in weights.dtype and product.input(0).tensor.dtype in FLOATS
    if mixed and len(weights.shape) == 2 and not product.attrs.get("transA"):
        fuse_as_nbits(graph, [product], [product.inputs[1]])
