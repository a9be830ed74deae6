"""Counting a model's parameters: the stored tensors that are used as weights.

A file does not say which of its tensors were trained, so each is judged by the operand that it ends up as.
Attention masks, rotary tables and quantisation scales look like any other operand of an Add or a Mul.
"""

from collections.abc import Container, Iterator
from fractions import Fraction

from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import BITS, INDEX_TYPES

Use = tuple[Step, Value]
_RELABELLING = frozenset(
    {"Reshape", "Unsqueeze", "Squeeze", "Flatten", "Identity", "Cast", "Transpose", "Expand", "Slice"}
)
_SCORING = _RELABELLING | {"Add", "Sub", "Mul", "Div", "Where"}
#: Exporters put a handful of steps between a buffer and its use; the bound keeps the search linear.
_REACH = 12


def _uses_behind(program: Program, step: Step, through: frozenset[str]) -> Iterator[Use]:
    """The constants that reach `step` by way of the operators `through`, nearest first."""
    pending = [step]
    for reader in pending:
        for value in filter(None, reader.inputs):
            if value.tensor.constant:
                yield reader, value
            elif (before := program.producer(value, *through)) and len(pending) < _REACH:
                pending.append(before)


def _masks(program: Program, softmax: Step) -> Iterator[Use]:
    """A mask covers queries and keys and is the same for every head; a learnt position bias is not."""
    for step, value in _uses_behind(program, softmax, _SCORING):
        shape = value.tensor.shape
        if len(step.outputs[0].tensor.shape) > 3 and len(shape) > 1 and shape[-3:-2] in ((), (1,)):
            yield step, value


def _frequencies(program: Program, cosine: Step) -> Iterator[Use]:
    """Rotary angles are the outer product of positions and stored frequencies."""
    for step, value in _uses_behind(program, cosine, _RELABELLING | {"Concat", "MatMul"}):
        if step.op == "MatMul" and step.node.input(0).shape[-1] == 1:
            yield step, value


def _rotary_factor(program: Program, value: Value | None) -> Use | None:
    """The factor of a Mul that is the same for every head of a [batch, heads, tokens, size] tensor."""
    step = program.producer(value)
    if step is None or step.op != "Mul":
        return None
    heads, factor = sorted(filter(None, step.inputs), key=lambda operand: -operand.tensor.size)
    shape, table = heads.tensor.shape, factor.tensor.shape
    shared = len(shape) == 4 and len(table) > 1 and table != shape and table[-1] == shape[-1] > 1
    return (step, factor) if shared else None


def _rotary_tables(program: Program, total: Step) -> Iterator[Use]:
    """x * cos + rotated * sin, with both tables stored whole or gathered by position."""
    cosine = _rotary_factor(program, total.inputs[0])
    sine = cosine and _rotary_factor(program, total.inputs[1])
    if cosine and sine:
        for step, factor in (cosine, sine):
            yield step, factor
            if (before := program.producer(factor)) and not factor.tensor.constant:
                yield from _uses_behind(program, before, _RELABELLING | {"Gather"})


def _is_dequantizing(program: Program, value: Value) -> bool:
    """Whether whatever multiplies `value` is a scale: it is one itself, or widened integers."""
    maker = program.producer(value)
    if maker is None or maker.op not in ("DynamicQuantizeLinear", "Cast"):
        return False
    source = maker.node.input(0).dtype
    return maker.op != "Cast" or ("int" in source and BITS[source] <= 32)


def _scales(program: Program, product: Step) -> Iterator[Use]:
    left, right = product.inputs
    if left and right:
        yield from ((product, b) for a, b in ((left, right), (right, left)) if _is_dequantizing(program, a))


_FINDERS = {
    "Softmax": _masks,
    "Cos": _frequencies,
    "Add": _rotary_tables,
    "Sub": _rotary_tables,
    "Mul": _scales,
}


def _buffer_uses(program: Program) -> set[Use]:
    """The operands that are masks, rotary tables or quantisation scales."""
    return {use for step in program.steps_of(*_FINDERS) for use in _FINDERS[step.op](program, step)}


def _slots(ops: str, *positions: int) -> dict[str, Container[int]]:
    return dict.fromkeys(ops.split(), positions)


#: The operands that are weights however small, in either domain. The others are settings, scales or state.
_LAYERS = {
    **_slots("Conv ConvTranspose FusedConv NhwcConv NhwcFusedConv CausalConvWithState", 1, 2),
    **_slots("Gemm FusedGemm GemmFloat8 GemmFastGelu", 0, 1, 2),
    **_slots("MatMul FusedMatMul MatMulInteger ConvInteger MatMulBnb4", 0, 1),
    **_slots("LayerNormalization InstanceNormalization GroupNormalization GroupNorm QAttention", 1, 2),
    **_slots("BatchNormalization", 1, 2, 3, 4),
    **_slots("PRelu", 1),
    **_slots("DeformConv GroupedMatMul", 1, 3),
    **_slots("RNN GRU LSTM DynamicQuantizeLSTM", 1, 2, 3, 7),
    **_slots("QLinearConv", 3, 8),
    **_slots("QLinearMatMul", 0, 3),
    **_slots("QGemm", 0, 3, 6),
    **_slots("DynamicQuantizeMatMul", 1, 4),
    **_slots("MatMulIntegerToFloat", 0, 1, 6),
    **_slots("MatMulNBits", 1, 5),
    **_slots("QMoE", 2, 4, 5, 7, 8, 10),
    **_slots("ScaledMatMul", 1),
    **_slots("LatentAttention", 3),
    **_slots("Experts", 2, 3, 4, 5),
    **_slots("StateSpace", 2, 3, 6, 7, 8),
}
#: For other operators, the operands that can be weights. One that is not listed can take them anywhere.
_DATA = {
    **_slots(
        "QuantizeLinear DequantizeLinear GatherBlockQuantized Gather GatherND GatherElements Resize Upsample "
        "Pad Clip Pow GridSample RoiAlign RotaryEmbedding CastLike Dropout Unpack STFT DFT Expand Reshape "
        "QLinearSigmoid QLinearLeakyRelu QLinearSoftmax QLinearAveragePool QLinearGlobalAveragePool "
        "QLinearReduceMean MRotaryEmbedding",
        0,
    ),
    **_slots(
        "Shape Size Range Trilu OneHot EyeLike NonMaxSuppression Sin Cos Equal Less Greater LessOrEqual "
        "GreaterOrEqual RandomNormalLike RandomUniformLike TensorScatter Loop"
    ),
    **_slots("Where", 1, 2),
    **_slots("ScatterND ScatterElements", 2),
    **_slots("QLinearAdd QLinearMul", 0, 3),
    **_slots("Attention DecoderMaskedSelfAttention PackedAttention", 0, 1, 2),
    **_slots("MultiHeadAttention PackedMultiHeadAttention", 0, 1, 2, 3),
    **_slots("DecoderMaskedMultiHeadAttention", 0, 1, 2, 10),
    **_slots("GroupQueryAttention", 11, 14, 15),
    **_slots("QEmbedLayerNormalization", 2, 3, 4, 5, 6),
}


def _unpacking(step: Step, position: int, stored: Value) -> Fraction | int:
    """The logical elements in each stored one."""
    node, size = step.node, stored.tensor.size
    if node.op in ("MatMulNBits", "MatMulBnb4") and position == 1:
        return Fraction(node.attrs["K"] * node.attrs["N"], size)
    if node.op in ("DequantizePacked", "Unpack"):
        return Fraction(node.outputs[0].size, size)
    if node.op in ("GatherBlockQuantized", "QMoE") and stored.tensor.dtype == "uint8":
        return Fraction(BITS["uint8"], node.attrs.get("bits", node.attrs.get("expert_weight_bits", 4)))
    return 1


def _is_weight(step: Step, position: int, value: Value) -> bool:
    op, operand = step.node.op, value.tensor
    if op in _LAYERS:
        return position in _LAYERS[op] and operand.size > 0
    if op in _DATA and position not in _DATA[op]:
        return False
    # A quantised bias is int32. A lone number is a setting, unless it is on its way to being a layer's bias.
    numeric = operand.dtype not in INDEX_TYPES or op == "DequantizeLinear"
    return numeric and (
        operand.size > 1 or (step.is_static and operand.size == step.outputs[0].tensor.size == 1)
    )


def _is_sized_by_input(program: Program, value: Value) -> bool:
    """A ConstantOfShape stands for a weight only if its shape is stored too."""
    maker = program.producer(value)
    shape = maker.inputs[0] if maker and maker.op == "ConstantOfShape" else None
    return bool((source := program.producer(shape)) and source.op != "Constant")


def count_parameters(program: Program) -> int:
    """A trace also tells which tensors its module trains, whatever reads them."""
    listed = [value for value in program.weights if program.calls and value.name not in program.frozen]
    trained = {v: v.tensor.size for v in listed if v.tensor.shape and v.tensor.dtype not in INDEX_TYPES}
    return sum((trained | parameters_of(program)).values())


def parameters_of(program: Program) -> dict[Value, int]:
    """The logical weight elements of each stored tensor, followed through the steps that are folded."""
    buffers = _buffer_uses(program)
    used: dict[Value, Fraction | int] = {}
    for step in reversed(program.steps):
        unpacked = max((used.get(value, 0) for value in step.outputs), default=0) if step.is_static else 1
        if not unpacked:
            continue
        for position, value in enumerate(step.inputs):
            if not value or not value.tensor.constant or (step, value) in buffers:
                continue
            if _is_weight(step, position, value):
                used[value] = max(used.get(value, 0), unpacked * _unpacking(step, position, value))
    stored = [value for value in program.weights if value in used and not _is_sized_by_input(program, value)]
    return {value: int(value.tensor.size * used[value]) for value in stored}
