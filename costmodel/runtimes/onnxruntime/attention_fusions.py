"""BERT's self-attention, and the embeddings before its first layer."""

from costmodel.ir.program import Value
from costmodel.runtimes.onnxruntime.op_graph import MICROSOFT, Op, OpGraph, derived, made_constant, rewrite
from costmodel.runtimes.onnxruntime.patterns import Match, Pattern, match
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


_SCORES = Pattern("Add", Pattern("Div", Pattern("MatMul", _heads("query"), _heads("key"))), "mask")
_CONTEXT = Pattern("MatMul", Pattern("Softmax", _SCORES), _heads("value"))
_SELF_ATTENTION = Pattern("Reshape", Pattern("Transpose", _CONTEXT, name="joined"))
_SPREAD_MASK = Pattern("Unsqueeze", Pattern("Unsqueeze", "mask"))
_MASKS = tuple(
    Pattern("Mul", Pattern("Sub", 1.0, spread), "penalty")
    for spread in (Pattern("Cast", _SPREAD_MASK), _SPREAD_MASK)
)
_WORDS = Pattern("Gather", "word_table", "words")
_SEGMENTS = Pattern("Gather", "segment_table", "segments")
_EMBEDDINGS = Pattern("LayerNormalization", Pattern("Add", Pattern("Add", _WORDS, "positions"), _SEGMENTS))


def projects_attention(graph: OpGraph, matmul: Op) -> bool:
    """Whether it may be one of the four projections of a BERT layer."""
    bias = graph.sole_reader(matmul.output, "Add")
    residual = bias and graph.sole_reader(bias.output, "Add")
    if bias and residual and _feeds_attention(graph, residual.other(bias.output)):
        return True
    return _feeds_attention(graph, matmul.input(0))


def _feeds_attention(graph: OpGraph, value: Value) -> bool:
    if graph.uses(value) != 4 or not graph.producer(value, "LayerNormalization"):
        return False
    return sorted(op.type for op in graph.readers(value)) == ["Add", "MatMul", "MatMul", "MatMul"]


def fuse_attention(graph: OpGraph) -> None:
    int32_masks: dict[Value, Value] = {}
    for last in graph.of_type("Reshape") if graph.has("Softmax") else ():
        found = match(graph, last, _SELF_ATTENTION) if last.opset <= _LAST_OPSET else None
        if found is None or not _is_bert_layer(graph, found):
            continue
        penalties = graph.producer(found.values["mask"])
        if penalties is None or not (masking := match(graph, penalties, *_MASKS)):
            continue
        source, main, mask = found.values["x"], found.op("query_product"), masking.values["mask"]
        if mask not in int32_masks:
            int32_masks[mask] = _as_int32(graph, main, mask)
        dtype, width = source.tensor.dtype, source.tensor.shape[-1]
        weights = made_constant(f"{main.name}/qkv_weights", dtype, (width, 3 * width))
        bias = made_constant(f"{main.name}/qkv_bias", dtype, (3 * width,))
        ops = [main, *(op for op in found.ops if op is not main)]
        attrs = {"num_heads": found.values["query"].tensor.shape[1]}
        fused = graph.fuse(ops, _ATTENTION, [source, weights, bias, int32_masks[mask]], attrs)
        for op in reversed(masking.ops):
            graph.release(op, fused)


def _is_bert_layer(graph: OpGraph, found: Match) -> bool:
    """Its Reshapes must leave the batch as 0, which an export with folded sizes does not."""
    source = found.values["x"]
    if not _feeds_attention(graph, source) or len(source.tensor.shape) != 3:
        return False
    roles, square = ("query", "key", "value"), source.tensor.shape[-1:] * 2
    reshapes = [found.ops[-1], *(found.op(f"{role}_split") for role in roles)]
    weights = [found.values[f"{role}_weights"].tensor for role in roles]
    return (
        all(permutation_of(found.op(role)) == order for role, order in _ORDERS.items())
        and all((reshape.ints(1) or ())[:2] in ((0, 0), (0, -1)) for reshape in reshapes)
        and all(matrix.constant and matrix.shape == square for matrix in weights)
    )


def _as_int32(graph: OpGraph, reader: Op, value: Value) -> Value:
    if value.tensor.dtype == "int32":
        return value
    result = derived(value, "int32", dtype="int32")
    return graph.add(reader, "Cast", f"{value.name}/Cast", [value], [result]).output


@rewrite("LayerNormalization", needs=_ATTENTION)
def fuse_embeddings(graph: OpGraph, norm: Op) -> None:
    if not any(reader.type == _ATTENTION for reader in graph.readers(norm.output)):
        return
    found = match(graph, norm, _EMBEDDINGS)
    if found is None or not found.values["positions"].tensor.constant:
        return
    if found.values["positions"].tensor.shape != norm.output.tensor.shape:
        return  # Folded positions must already be repeated for the batch.
    ids = [_as_int32(graph, norm, found.values[name]) for name in ("words", "segments")]
    tables = [found.values[name] for name in ("word_table", "positions", "segment_table")]
    tables[1] = derived(tables[1], "table", norm.output.tensor.shape[1:])
    operands = [*ids, *tables, *norm.inputs[1:]]
    graph.fuse([norm, *found.ops[:-1]], f"{MICROSOFT}EmbedLayerNormalization", operands, outputs=norm.outputs)
