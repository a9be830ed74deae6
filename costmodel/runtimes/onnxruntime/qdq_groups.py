"""A float op between DequantizeLinear and QuantizeLinear becomes an integer kernel."""

from collections.abc import Sequence

from costmodel.ir.program import Value
from costmodel.ir.tensor import BITS
from costmodel.runtimes.onnxruntime.dynamic_quantization import INTEGER_TO_FLOAT
from costmodel.runtimes.onnxruntime.matmul_fusions import fuse_as_nbits
from costmodel.runtimes.onnxruntime.op_graph import MICROSOFT, Op, OpGraph, rewrite
from costmodel.runtimes.onnxruntime.qdq_pairs import DEQUANTIZE, QUANTIZE, is_per_tensor, same_parameters

BYTES = ("int8", "uint8")
_MOVING = (
    *("DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "MaxPool", "ReduceMax", "ReduceMin"),
    *("Reshape", "Resize", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)


def _dequantizers(graph: OpGraph, operands: Sequence[Value | None]) -> list[Op]:
    """One for each operand that is present, or else none at all."""
    found = [graph.private_producer(value, DEQUANTIZE) for value in operands if value]
    return [op for op in found if op] if all(found) else []


def _stored_type(dequantize: Op) -> str:
    return dequantize.input(0).tensor.dtype


def _with_parameters(*dequantizers: Op) -> list[Value | None]:
    return [op.optional(index) for op in dequantizers for index in range(3)]


def _parameters(quantize: Op) -> list[Value | None]:
    return [quantize.optional(1), quantize.optional(2)]


def _matching_quantizer(graph: OpGraph, op: Op, dequantizers: Sequence[Op]) -> Op | None:
    """The QuantizeLinear after `op`, if it gives the 8-bit type that these all take."""
    quantize = graph.sole_reader(op.output, QUANTIZE)
    if quantize and dequantizers and quantize.output.tensor.dtype in BYTES:
        return quantize if {*map(_stored_type, dequantizers)} == {quantize.output.tensor.dtype} else None
    return None


def _has_integer_product(graph: OpGraph, before: Sequence[Op], signed_on_x86: bool = False) -> bool:
    if not before or (len(before) > 2 and _stored_type(before[2]) != "int32"):
        return False
    left, right = _stored_type(before[0]), _stored_type(before[1])
    if left == "int8":
        return right == "int8" and (signed_on_x86 or not graph.provider.x86)
    return left == "uint8" and right in BYTES and not before[1].attrs.get("block_size")


@rewrite("Conv", needs=DEQUANTIZE)
def fuse_quantized_conv(graph: OpGraph, conv: Op) -> None:
    before = _dequantizers(graph, conv.inputs)
    if _has_integer_product(graph, before) and (quantize := _matching_quantizer(graph, conv, before[:1])):
        bias = [op.inputs[0] for op in before[2:]]
        operands = [*_with_parameters(*before[:2]), *_parameters(quantize), *bias]
        graph.fuse([conv, *before, quantize], "QLinearConv", operands, conv.attrs)


@rewrite("MatMul", needs=DEQUANTIZE)
def fuse_quantized_matmul(graph: OpGraph, matmul: Op) -> None:
    before = _dequantizers(graph, matmul.inputs)
    if not _has_integer_product(graph, before):
        _fuse_packed_weights(graph, matmul)
    elif quantize := _matching_quantizer(graph, matmul, before[:1]):
        graph.fuse(
            [matmul, *before, quantize], "QLinearMatMul", [*_with_parameters(*before), *_parameters(quantize)]
        )
    elif not graph.sole_reader(matmul.output, QUANTIZE):
        operands = [op.optional(index) for index in range(3) for op in before]
        graph.fuse([matmul, *before], INTEGER_TO_FLOAT, operands, outputs=matmul.outputs)


@rewrite("Gemm", needs=DEQUANTIZE)
def fuse_quantized_gemm(graph: OpGraph, gemm: Op) -> None:
    before = _dequantizers(graph, gemm.inputs)
    if not _has_integer_product(graph, before, signed_on_x86=True):
        _fuse_packed_weights(graph, gemm)
        return
    operands = [*_with_parameters(*before[:2]), before[2].inputs[0] if before[2:] else None]
    if quantize := _matching_quantizer(graph, gemm, before[:1]):
        graph.fuse(
            [gemm, *before, quantize], f"{MICROSOFT}QGemm", operands + _parameters(quantize), gemm.attrs
        )
    elif not graph.sole_reader(gemm.output, QUANTIZE):
        graph.fuse([gemm, *before], f"{MICROSOFT}QGemm", operands, gemm.attrs, outputs=gemm.outputs)


def _fuse_packed_weights(graph: OpGraph, product: Op) -> None:
    """Where only the weights are quantised."""
    dequantize = graph.private_producer(product.inputs[1], DEQUANTIZE)
    if dequantize is None or graph.producer(product.inputs[0], DEQUANTIZE):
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
        fuse_as_nbits(graph, [product, dequantize], _with_parameters(dequantize))


@rewrite(
    "Add", "Mul", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax", needs=DEQUANTIZE
)
def fuse_quantized_op(graph: OpGraph, op: Op) -> None:
    before = _dequantizers(graph, op.inputs)
    if (quantize := _matching_quantizer(graph, op, before)) and all(map(is_per_tensor, before)):
        operands = [*_with_parameters(*before), *_parameters(quantize)]
        graph.fuse([op, *before, quantize], f"{MICROSOFT}QLinear{op.type}", operands, op.attrs)


@rewrite("Concat", needs=DEQUANTIZE)
def fuse_quantized_concat(graph: OpGraph, concat: Op) -> None:
    before = _dequantizers(graph, concat.inputs)
    if quantize := _matching_quantizer(graph, concat, before):
        operands = [*_parameters(quantize), *_with_parameters(*before)]
        graph.fuse([concat, *before, quantize], f"{MICROSOFT}QLinearConcat", operands, concat.attrs)


@rewrite(*_MOVING, needs=DEQUANTIZE)
def move_integers(graph: OpGraph, op: Op) -> None:
    """An op that only selects elements needs neither conversion."""
    dequantize = graph.private_producer(op.inputs[0], DEQUANTIZE)
    if dequantize is None or op.attrs.get("mode", "nearest") in ("linear", "cubic"):
        return
    after = [quantize for value in op.outputs if (quantize := graph.sole_reader(value, QUANTIZE))]
    alike = (
        q.output.tensor.dtype == _stored_type(dequantize) and same_parameters(dequantize, q) for q in after
    )
    if len(after) == len(op.outputs) and all(alike):
        operands, results = [dequantize.inputs[0], *op.inputs[1:]], [quantize.output for quantize in after]
        graph.fuse([op, dequantize, *after], op.type, operands, op.attrs, outputs=results)
