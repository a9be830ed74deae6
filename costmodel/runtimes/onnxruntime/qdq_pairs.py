"""Tidying QuantizeLinear and DequantizeLinear, so that each quantised op has its own around it."""

from costmodel.ir.program import Value
from costmodel.ir.tensor import tensor
from costmodel.runtimes.onnxruntime.op_graph import Op, OpGraph, derived, is_constant, rewrite, scalar

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_RANGES = {"uint8": (0, 255), "int8": (-128, 127), "uint16": (0, 65535), "int16": (-32768, 32767)}
_PROPAGATING = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def is_per_tensor(conversion: Op) -> bool:
    return conversion.input(1).tensor.size == 1 and all(map(is_constant, conversion.inputs[1:]))


def same_parameters(first: Op, second: Op) -> bool:
    numbers = [[scalar(op.optional(index)) for index in (1, 2)] for op in (first, second)]
    return is_per_tensor(first) and is_per_tensor(second) and numbers[0] == numbers[1]


@rewrite(DEQUANTIZE)
def copy_for_each_reader(graph: OpGraph, dequantize: Op) -> None:
    shared = dequantize.output
    for reader, index in graph.slots(shared)[shared not in graph.kept :]:
        own = derived(shared, "duplicated")
        graph.add(
            dequantize,
            DEQUANTIZE,
            f"{dequantize.name}/duplicated",
            dequantize.inputs,
            [own],
            dequantize.attrs,
        )
        graph.set_input(reader, index, own)


@rewrite(DEQUANTIZE)
def drop_unread(graph: OpGraph, dequantize: Op) -> None:
    """Quantising tools put one before a Shape, which has been folded since."""
    if producer := graph.producer(dequantize.inputs[0]):
        graph.release(dequantize, producer)


@rewrite(DEQUANTIZE, needs=QUANTIZE)
def drop_double_pair(graph: OpGraph, dequantize: Op) -> None:
    """Of Q, DQ, Q, DQ in a row, the inner two go."""
    first = graph.private_producer(dequantize.inputs[0], QUANTIZE)
    second = graph.sole_reader(dequantize.output, QUANTIZE)
    if not (first and second and first.output.tensor.dtype == second.output.tensor.dtype):
        return
    last = graph.readers(second.output)
    doubled = all(op.type == DEQUANTIZE for op in last) and is_per_tensor(first) and is_per_tensor(second)
    if doubled and graph.bypass(second, first.output):
        graph.release(dequantize, first)


@rewrite(QUANTIZE, needs=DEQUANTIZE)
def drop_round_trip(graph: OpGraph, quantize: Op) -> None:
    dequantize = graph.private_producer(quantize.inputs[0], DEQUANTIZE)
    if dequantize is None or dequantize.input(0).tensor.dtype != quantize.output.tensor.dtype:
        return
    if same_parameters(dequantize, quantize) and graph.bypass(quantize, dequantize.input(0)):
        graph.release(dequantize, quantize)


def _requantize(
    graph: OpGraph, beside: Op, source: Value, result: Value, model: Op, dtype: str
) -> tuple[Op, Op]:
    integers = derived(result, "quantized", dtype=dtype)
    return (
        graph.add(
            beside, QUANTIZE, f"{result.name}/QDQPropagation_Q", [source, *model.inputs[1:]], [integers]
        ),
        graph.add(
            beside, DEQUANTIZE, f"{result.name}/QDQPropagation_DQ", [integers, *model.inputs[1:]], [result]
        ),
    )


@rewrite(DEQUANTIZE)
def propagate_forwards(graph: OpGraph, dequantize: Op) -> None:
    """An op that only moves elements may as well move integers, so it gets a pair after it."""
    if not is_per_tensor(dequantize):
        return
    value, dtype = dequantize.output, dequantize.input(0).tensor.dtype
    while (op := graph.sole_reader(value, *_PROPAGATING)) and op.inputs[0] is value and len(op.outputs) == 1:
        value = op.output
        if any(reader.type == QUANTIZE for reader in graph.readers(value)):
            return
        graph.set_outputs(op, [derived(value, "pre_q")])
        _requantize(graph, op, op.output, value, dequantize, dtype)


@rewrite(QUANTIZE)
def propagate_backwards(graph: OpGraph, quantize: Op) -> None:
    if quantize.inserted or not is_per_tensor(quantize):
        return
    value = quantize.input(0)
    while op := graph.private_producer(value, *_PROPAGATING):
        value = op.input(0)
        if graph.producer(value, DEQUANTIZE) or graph.uses(value) > 1:
            return
        graph.set_input(op, 0, derived(value, "post_dq"))
        _requantize(graph, op, value, op.input(0), quantize, quantize.output.tensor.dtype)


@rewrite("Conv", "ConvTranspose", "Gemm", needs=QUANTIZE)
def quantize_weights(graph: OpGraph, op: Op) -> None:
    """Between a DequantizeLinear and a QuantizeLinear, float weights and biases become integers."""
    dequantize = graph.producer(op.inputs[0], DEQUANTIZE)
    clamp = graph.sole_reader(op.output, "Relu", "Clip")
    if not (dequantize and is_per_tensor(dequantize) and graph.sole_reader((clamp or op).output, QUANTIZE)):
        return
    for index, dtype in (1, "int8"), (2, "int32"):
        if (held := op.optional(index)) and held.tensor.constant and held.tensor.dtype == "float32":
            restored = Value(f"{held.name}/dequantized", tensor("float32", held.tensor.shape))
            operands = [derived(held, "quantized", dtype=dtype), dequantize.input(1)]
            graph.add(op, DEQUANTIZE, restored.name, operands, [restored])
            graph.set_input(op, index, restored)


@rewrite("Relu", "Clip", needs=QUANTIZE)
def drop_redundant_clamp(graph: OpGraph, clamp: Op) -> None:
    """Quantising saturates, which does the clamp's work if its range is no wider."""
    quantize = graph.sole_reader(clamp.output, QUANTIZE)
    if quantize is None or quantize.output.tensor.dtype not in _RANGES or quantize.optional(2) is None:
        return
    scale, zero = scalar(quantize.inputs[1]), scalar(quantize.inputs[2])
    if scale is None or zero is None:
        return
    lowest, highest = (scale * (end - zero) for end in _RANGES[quantize.output.tensor.dtype])
    low, high = (0.0, None) if clamp.type == "Relu" else (_bound(clamp, 1, "min"), _bound(clamp, 2, "max"))
    slack = scale / 2
    if (low is None or low <= lowest + slack) and (high is None or high >= highest - slack):
        graph.bypass(clamp, clamp.input(0))


def _bound(clip: Op, index: int, attr: str) -> float | None:
    return float(clip.attrs[attr]) if attr in clip.attrs else scalar(clip.optional(index))


@rewrite(QUANTIZE)
def make_pair_unsigned(graph: OpGraph, quantize: Op) -> None:
    """x86-64 multiplies unsigned by signed bytes. With several readers a tensor stays signed, so unfused."""
    dequantize = graph.sole_reader(quantize.output, DEQUANTIZE)
    signed = graph.provider.x86 and quantize.output.tensor.dtype == "int8"
    if signed and dequantize and same_parameters(quantize, dequantize):
        graph.set_outputs(quantize, [derived(quantize.output, "s8_2_u8", dtype="uint8")])
        graph.set_input(dequantize, 0, quantize.output)
