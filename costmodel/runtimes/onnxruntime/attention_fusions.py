"""BERT's self-attention, and the embeddings before its first layer."""

from costmodel.ir.node import MICROSOFT
from costmodel.ir.patterns import Either, Match, Pattern, match
from costmodel.ir.program import Program, in_turn, rewrite
from costmodel.ir.step import Step, Value, derived, made_constant
from costmodel.passes.composites import (
    attention_of,
)
from costmodel.runtimes.onnxruntime.permutations import permutation_of

_ATTENTION = f"{MICROSOFT}Attention"
#: The fusion knows the mask's Unsqueeze and Cast only in its versions up to here.
_LAST_OPSET = 12
_ORDERS = {"query": (0, 2, 1, 3), "key": (0, 2, 3, 1), "value": (0, 2, 1, 3), "joined": (0, 2, 1, 3)}


def _heads(role: str) -> Pattern:
    projected = Pattern(
        "Add", Pattern("MatMul", "x", f"{role}_weights", name=f"{role}_product"), f"{role}_bias"
    )
    return Pattern("Transpose", Pattern("Reshape", projected, name=f"{role}_split"), name=role)


_CONTEXT = attention_of(_heads("query"), _heads("key"), _heads("value"))
_SELF_ATTENTION = Pattern("Reshape", Pattern("Transpose", _CONTEXT, name="joined"))
#: The one way of scaling and masking the scores that it knows.
_SOFTMAX = Pattern("Softmax", Pattern("Add", Pattern("Div", Pattern("MatMul")), "mask"))
_SPREAD_MASK = Pattern("Unsqueeze", Pattern("Unsqueeze", "mask"))
_MASK = Pattern("Mul", Pattern("Sub", 1.0, Either(Pattern("Cast", _SPREAD_MASK), _SPREAD_MASK)), "penalty")
_WORDS = Pattern("Gather", "word_table", "words")
_SEGMENTS = Pattern("Gather", "segment_table", "segments")
_EMBEDDINGS = Pattern("LayerNormalization", Pattern("Add", Pattern("Add", _WORDS, "positions"), _SEGMENTS))


def projects_attention(program: Program, matmul: Step) -> bool:
    """Whether it may be one of the four projections of a BERT layer."""
    bias = program.sole_reader(matmul.output, "Add")
    residual = bias and program.sole_reader(bias.output, "Add")
    if bias and residual and _feeds_attention(program, residual.other(bias.output)):
        return True
    return _feeds_attention(program, matmul.input(0))


def _feeds_attention(program: Program, value: Value) -> bool:
    if program.uses(value) != 4 or not program.producer(value, "LayerNormalization"):
        return False
    return sorted(step.op for step in program.readers(value)) == ["Add", "MatMul", "MatMul", "MatMul"]


def fuse_attention(program: Program) -> None:
    int32_masks: dict[Value, Value] = {}
    for last in program.steps_of("Reshape") if program.has("Softmax") else ():
        found = match(program, last, _SELF_ATTENTION) if last.opset <= _LAST_OPSET else None
        if found is None or not _is_bert_layer(program, found):
            continue
        softmax = found.step("softmax")
        scores = match(program, softmax, _SOFTMAX) if program.sole_reader(softmax.output, "MatMul") else None
        penalties = scores and program.producer(scores.values["mask"])
        if not penalties or not (masking := match(program, penalties, _MASK)):
            continue
        source, main, mask = found.values["x"], found.step("query_product"), masking.values["mask"]
        if mask not in int32_masks:
            int32_masks[mask] = _as_int32(program, main, mask)
        dtype, width = source.tensor.dtype, source.tensor.shape[-1]
        weights = made_constant(f"{main.name}/qkv_weights", dtype, (width, 3 * width))
        bias = made_constant(f"{main.name}/qkv_bias", dtype, (3 * width,))
        steps = found.led_by("query_product")
        attrs = {"num_heads": found.values["query"].tensor.shape[1]}
        fused = program.fuse(steps, _ATTENTION, [source, weights, bias, int32_masks[mask]], attrs)
        for step in reversed(masking.steps):
            program.release(step, fused)


def _is_bert_layer(program: Program, found: Match) -> bool:
    """Its Reshapes must leave the batch as 0, which an export with folded sizes does not."""
    source = found.values["x"]
    if not _feeds_attention(program, source) or len(source.tensor.shape) != 3:
        return False
    roles, square = ("query", "key", "value"), source.tensor.shape[-1:] * 2
    reshapes = [found.steps[-1], *(found.step(f"{role}_split") for role in roles)]
    weights = [found.values[f"{role}_weights"].tensor for role in roles]
    return (
        all(permutation_of(found.step(role)) == order for role, order in _ORDERS.items())
        and all((reshape.ints(1) or ())[:2] in ((0, 0), (0, -1)) for reshape in reshapes)
        and all(matrix.constant and matrix.shape == square for matrix in weights)
    )


def _as_int32(program: Program, reader: Step, value: Value) -> Value:
    if value.tensor.dtype == "int32":
        return value
    result = derived(value, "int32", dtype="int32")
    return program.add(reader, "Cast", f"{value.name}/Cast", [value], [result]).output


@rewrite("LayerNormalization", needs=_ATTENTION)
def fuse_embeddings(program: Program, norm: Step) -> None:
    if not any(reader.op == _ATTENTION for reader in program.readers(norm.output)):
        return
    found = match(program, norm, _EMBEDDINGS)
    if found is None or not found.values["positions"].tensor.constant:
        return
    if found.values["positions"].tensor.shape != norm.output.tensor.shape:
        return  # Folded positions must already be repeated for the batch.
    ids = [_as_int32(program, norm, found.values[name]) for name in ("words", "segments")]
    tables = [found.values[name] for name in ("word_table", "positions", "segment_table")]
    tables[1] = derived(tables[1], "table", norm.output.tensor.shape[1:])
    operands = [*ids, *tables, *norm.inputs[1:]]
    program.fuse(
        [norm, *found.steps[:-1]], f"{MICROSOFT}EmbedLayerNormalization", operands, outputs=norm.outputs
    )


EXTENDED = in_turn(fuse_attention, fuse_embeddings)
