"""Recurrences: one product over all the inputs, then one a time step with the state."""

from collections.abc import Sequence
from math import prod

from costmodel.ir.node import Node
from costmodel.ir.tensor import Shape, Tensor, tensor
from costmodel.ir.work import Gemm, Kind, Trait, Work
from costmodel.ops.counting import Ops, carried_state, product_types, traits_where, unless_known, work
from costmodel.ops.rules import rule, shape_rule

#: A cell's gates, and its arithmetic for each hidden unit besides the products and biases.
CELLS = {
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
    """All inputs are projected at once; the steps end with the batch's longest sequence."""
    gates, each = CELLS[node.op]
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
    taken = min(max(node.ints(4) or (steps,)), steps)
    units, bias = taken * batch * directions * hidden, node.optional(3)
    peepholes, clipping = 6 * bool(node.optional(7)), 2 * gates * ("clip" in node.attrs)
    return work(
        node,
        Kind.RECURRENT,
        each.plus(Ops(gates * bool(bias) + peepholes + clipping)).times(units),
        gemms=(
            Gemm(steps * batch, stacked, width, directions),
            Gemm(batch, stacked, hidden, directions, taken),
        ),
        elements=units,
        row=hidden,
        caveats=unless_known(node, 4, "sequence_lens", "is counted as if a sequence had the full length"),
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
    return _updating_state(node, steps, node.attrs["q_num_heads"], (batch, state_heads, value, key))


def _delta_net_sizes(node: Node) -> tuple[Shape, int, Shape]:
    """The token axes, the query heads, and the state: [sequences, heads, value size, key size]."""
    query, values, starts, state = node.input(0), node.optional(2), node.optional(3), node.optional(6)
    if values is None:
        _, heads, value, key = node.input(6).shape
        return query.shape[:-1], (query.shape[-1] - heads * value) // (2 * key), node.input(6).shape
    tokens = query.shape[:-2]
    sequences = starts.size - 1 if starts else state.shape[0] if state else prod(tokens[:-1])
    return tokens, query.shape[-2], (sequences, *values.shape[-2:], query.shape[-1])


@shape_rule("com.microsoft.GatedDeltaNet")
def delta_net_shapes(node: Node) -> Sequence[Tensor]:
    tokens, heads, state = _delta_net_sizes(node)
    sequences, state_heads, value, key = state
    keys, decay = node.optional(1), node.optional(4)
    decays = decay.size // max(prod(tokens), 1) if decay else state_heads
    transition = decays + (keys.shape[-2] if keys else heads) * key + state_heads * value
    return [
        tensor(node.input(0).dtype, (*tokens, max(heads, state_heads), value)),
        tensor("float32", state),
        tensor("float32", (sequences, node.attrs.get("state_update_capacity", 0) * transition)),
    ]


@rule("com.microsoft.GatedDeltaNet")
def delta_net(node: Node) -> Work:
    """Linear attention over packed sequences, which are counted at their mean length."""
    tokens, heads, state = _delta_net_sizes(node)
    steps, left_over = divmod(prod(tokens), max(state[0], 1))
    counted = _updating_state(node, steps, heads, state)
    longer = _updating_state(node, 1, heads, (left_over, *state[1:])).gemms if left_over else ()
    return counted._replace(gemms=counted.gemms + longer)


def _updating_state(node: Node, steps: int, heads: int, state: Shape) -> Work:
    batch, state_heads, value, key = state
    update_rule = node.attrs.get("update_rule", "gated_delta")
    states, queries = batch * state_heads, batch * max(heads, state_heads)
    gemms = [Gemm(key, value, 1, states, steps), Gemm(1, value, key, queries, steps)]
    if "delta" in update_rule:
        gemms.append(Gemm(1, value, key, states, steps))
    decay = node.optional(4)
    ops = Ops(states * steps * key * value, decay.size) if decay else Ops()
    return work(node, Kind.RECURRENT, ops, gemms=tuple(gemms), row=value)
