"""Tidying QuantizeLinear and DequantizeLinear, so that each quantised op has its own around it."""

from costmodel.ir.program import Program, in_turn, rewrite
from costmodel.ir.step import Step, Value, derived, is_constant, scalar
from costmodel.ir.tensor import tensor
from costmodel.passes.composites import DEQUANTIZE, QUANTIZE

_RANGES = {"uint8": (0, 255), "int8": (-128, 127), "uint16": (0, 65535), "int16": (-32768, 32767)}
_PROPAGATING = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def is_per_tensor(conversion: Step) -> bool:
    return conversion.input(1).tensor.size == 1 and all(map(is_constant, conversion.inputs[1:]))


def same_parameters(first: Step, second: Step) -> bool:
    numbers = [[scalar(step.optional(index)) for index in (1, 2)] for step in (first, second)]
    return is_per_tensor(first) and is_per_tensor(second) and numbers[0] == numbers[1]


@rewrite(DEQUANTIZE)
def copy_for_each_reader(program: Program, dequantize: Step) -> None:
    shared = dequantize.output
    for reader, index in program.slots(shared)[shared not in program.kept :]:
        own = derived(shared, "duplicated")
        program.add(
            dequantize,
            DEQUANTIZE,
            f"{dequantize.name}/duplicated",
            dequantize.inputs,
            [own],
            dequantize.attrs,
        )
        program.set_input(reader, index, own)


@rewrite(DEQUANTIZE)
def drop_unread(program: Program, dequantize: Step) -> None:
    """Quantising tools put one before a Shape, which has been folded since."""
    if producer := program.producer(dequantize.inputs[0]):
        program.release(dequantize, producer)


@rewrite(DEQUANTIZE, needs=QUANTIZE)
def drop_double_pair(program: Program, dequantize: Step) -> None:
    """Of Q, DQ, Q, DQ in a row, the inner two go."""
    first = program.private_producer(dequantize.inputs[0], QUANTIZE)
    second = program.sole_reader(dequantize.output, QUANTIZE)
    if not (first and second and first.output.tensor.dtype == second.output.tensor.dtype):
        return
    last = program.readers(second.output)
    doubled = all(step.op == DEQUANTIZE for step in last) and is_per_tensor(first) and is_per_tensor(second)
    if doubled and program.bypass(second, first.output):
        program.release(dequantize, first)


@rewrite(QUANTIZE, needs=DEQUANTIZE)
def drop_round_trip(program: Program, quantize: Step) -> None:
    dequantize = program.private_producer(quantize.inputs[0], DEQUANTIZE)
    if dequantize is None or dequantize.input(0).tensor.dtype != quantize.output.tensor.dtype:
        return
    if same_parameters(dequantize, quantize) and program.bypass(quantize, dequantize.input(0)):
        program.release(dequantize, quantize)


def _requantize(
    program: Program, beside: Step, source: Value, result: Value, model: Step, dtype: str
) -> tuple[Step, Step]:
    integers = derived(result, "quantized", dtype=dtype)
    return (
        program.add(
            beside, QUANTIZE, f"{result.name}/QDQPropagation_Q", [source, *model.inputs[1:]], [integers]
        ),
        program.add(
            beside, DEQUANTIZE, f"{result.name}/QDQPropagation_DQ", [integers, *model.inputs[1:]], [result]
        ),
    )


@rewrite(DEQUANTIZE)
def propagate_forwards(program: Program, dequantize: Step) -> None:
    """An op that only moves elements may as well move integers, so it gets a pair after it."""
    if not is_per_tensor(dequantize):
        return
    value, dtype = dequantize.output, dequantize.input(0).tensor.dtype
    while (
        (step := program.sole_reader(value, *_PROPAGATING))
        and step.inputs[0] is value
        and len(step.outputs) == 1
    ):
        value = step.output
        if any(reader.op == QUANTIZE for reader in program.readers(value)):
            return
        program.set_outputs(step, [derived(value, "pre_q")])
        _requantize(program, step, step.output, value, dequantize, dtype)


@rewrite(QUANTIZE)
def propagate_backwards(program: Program, quantize: Step) -> None:
    if quantize.inserted or not is_per_tensor(quantize):
        return
    value = quantize.input(0)
    while step := program.private_producer(value, *_PROPAGATING):
        value = step.input(0)
        if program.producer(value, DEQUANTIZE) or program.uses(value) > 1:
            return
        program.set_input(step, 0, derived(value, "post_dq"))
        _requantize(program, step, value, step.input(0), quantize, quantize.output.tensor.dtype)


@rewrite("Conv", "ConvTranspose", "Gemm", needs=QUANTIZE)
def quantize_weights(program: Program, step: Step) -> None:
    """Between a DequantizeLinear and a QuantizeLinear, float weights and biases become integers."""
    dequantize = program.producer(step.inputs[0], DEQUANTIZE)
    clamp = program.sole_reader(step.output, "Relu", "Clip")
    if not (
        dequantize and is_per_tensor(dequantize) and program.sole_reader((clamp or step).output, QUANTIZE)
    ):
        return
    for index, dtype in (1, "int8"), (2, "int32"):
        if (held := step.optional(index)) and held.tensor.constant and held.tensor.dtype == "float32":
            restored = Value(f"{held.name}/dequantized", tensor("float32", held.tensor.shape))
            operands = [derived(held, "quantized", dtype=dtype), dequantize.input(1)]
            program.add(step, DEQUANTIZE, restored.name, operands, [restored])
            program.set_input(step, index, restored)


@rewrite("Relu", "Clip", needs=QUANTIZE)
def drop_redundant_clamp(program: Program, clamp: Step) -> None:
    """Quantising saturates, which does the clamp's work if its range is no wider."""
    quantize = program.sole_reader(clamp.output, QUANTIZE)
    if quantize is None or quantize.output.tensor.dtype not in _RANGES or quantize.optional(2) is None:
        return
    scale, zero = scalar(quantize.inputs[1]), scalar(quantize.inputs[2])
    if scale is None or zero is None:
        return
    lowest, highest = (scale * (end - zero) for end in _RANGES[quantize.output.tensor.dtype])
    low, high = (0.0, None) if clamp.op == "Relu" else (_bound(clamp, 1, "min"), _bound(clamp, 2, "max"))
    slack = scale / 2
    if (low is None or low <= lowest + slack) and (high is None or high >= highest - slack):
        program.bypass(clamp, clamp.input(0))


def _bound(clip: Step, index: int, attr: str) -> float | None:
    return float(clip.attrs[attr]) if attr in clip.attrs else scalar(clip.optional(index))


@rewrite(QUANTIZE)
def make_pair_unsigned(program: Program, quantize: Step) -> None:
    """x86-64 multiplies unsigned by signed bytes. With several readers a tensor stays signed, so unfused."""
    dequantize = program.sole_reader(quantize.output, DEQUANTIZE)
    signed = quantize.output.tensor.dtype == "int8"
    if signed and dequantize and same_parameters(quantize, dequantize):
        program.set_outputs(quantize, [derived(quantize.output, "s8_2_u8", dtype="uint8")])
        program.set_input(dequantize, 0, quantize.output)


ON_LOADING = in_turn(drop_unread, copy_for_each_reader)
BASIC = in_turn(
    copy_for_each_reader,
    drop_double_pair,
    propagate_forwards,
    propagate_backwards,
    quantize_weights,
    copy_for_each_reader,
)
