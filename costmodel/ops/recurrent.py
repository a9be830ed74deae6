"""Recurrences: one product over all the inputs, then one a time step with the state."""

from collections.abc import Sequence

from costmodel.ir.node import Node
from costmodel.ir.tensor import Tensor, tensor
from costmodel.ir.work import Gemm, Kind, Trait, Work
from costmodel.ops.counting import Ops, carried_state, product_types, traits_where, work
from costmodel.ops.rules import rule, shape_rule

#: A cell's gates, and its arithmetic for each hidden unit besides the products and biases.
_CELLS = {
    "RNN": (1, Ops(1, 1)),
    "GRU": (3, Ops(12, 3)),
    "LSTM": (4, Ops(14, 5)),
    "DynamicQuantizeLSTM": (4, Ops(22, 5)),
}


@shape_rule("com.microsoft.DynamicQuantizeLSTM")
def quantized_lstm_shapes(node: Node) -> Sequence[Tensor]:
    source = node.input(0)
    steps, batch, _ = source.shape
    state = (node.input(1).shape[0], batch, node.attrs["hidden_size"])
    return [tensor(source.dtype, shape) for shape in ((steps, *state), state, state)]


@rule("RNN", "GRU", "LSTM", "com.microsoft.DynamicQuantizeLSTM")
def recurrence(node: Node) -> Work:
    """Every sequence runs to the full length: `sequence_lens` is data, and a batch waits for its longest."""
    gates, each = _CELLS[node.op]
    quantized = bool(node.domain)
    steps, batch, width = node.input(0).shape
    if node.attrs.get("layout"):
        steps, batch = batch, steps
    directions, stacked, expected = node.input(1).shape
    if quantized:
        stacked, expected = expected, stacked
    hidden = node.attrs.get("hidden_size", stacked // gates)
    if (stacked, expected) != (gates * hidden, width):
        raise ValueError(
            f"its weights {list(node.input(1).shape)} do not fit {width} input features "
            f"and {gates} gates of {hidden} units"
        )
    units, bias = steps * batch * directions * hidden, node.optional(3)
    return work(
        node,
        Kind.RECURRENT,
        each.plus(Ops(gates if bias else 0)).times(units),
        gemms=(
            Gemm(steps * batch, stacked, width, directions),
            Gemm(batch, stacked, hidden, directions, steps),
        ),
        elements=units,
        row=hidden,
        traits=traits_where(
            {Trait.BIAS: bias, Trait.QUANTIZED: quantized, Trait.DYNAMIC_QUANTIZATION: quantized}
        ),
        **product_types(node.input(1 if quantized else 0), node.input(1)),
    )


@shape_rule("com.microsoft.LinearAttention")
def linear_attention_shapes(node: Node) -> Sequence[Tensor]:
    query, heads, kv_heads = node.input(0), node.attrs["q_num_heads"], node.attrs["kv_num_heads"]
    batch, steps, width = query.shape
    key, value = width // heads, node.input(2).shape[-1] // kv_heads
    result = tensor(query.dtype, (batch, steps, max(heads, kv_heads) * value))
    return [result, carried_state(node, (batch, kv_heads, key, value))]


@rule("LinearAttention", "com.microsoft.LinearAttention")
def linear_attention(node: Node) -> Work:
    """Token by token, each head's [key, value] state is updated by an outer product, then queried."""
    batch, steps, width = node.input(0).shape
    state_heads = node.attrs.get("v_num_heads") or node.attrs["kv_num_heads"]
    key, value = width // node.attrs["q_num_heads"], node.input(2).shape[-1] // state_heads
    update_rule = node.attrs.get("update_rule", "gated_delta")
    states = batch * state_heads
    queries = batch * max(node.attrs["q_num_heads"], state_heads)
    gemms = [Gemm(key, value, 1, states, steps), Gemm(1, value, key, queries, steps)]
    if "delta" in update_rule:
        gemms.append(Gemm(1, value, key, states, steps))
    decay = node.optional(4)
    ops = Ops(states * steps * key * value, decay.size) if decay else Ops()
    return work(node, Kind.RECURRENT, ops, gemms=tuple(gemms), row=value)
