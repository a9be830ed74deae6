"""Matrix products in which each row goes to some of many experts."""

from collections import Counter
from collections.abc import Sequence

from costmodel.common.caveats import Caveat
from costmodel.ir.node import Node
from costmodel.ir.tensor import BITS
from costmodel.ir.work import Gemm, Kind, Trait, Work
from costmodel.ops.counting import (
    ACTIVATIONS,
    SOFTMAX,
    TANH_GELU,
    Ops,
    contrib,
    rough,
    same_shape,
    traits_where,
    work,
)
from costmodel.ops.matmul import int8_compute
from costmodel.ops.rules import rule, shape_rule

#: (x, the router's scores, up [experts, in, inner x (1 or 2)], down [experts, inner, in], their biases, their
#: scales). With fewer experts than scores it is one rank's share. `compute` is the type of the products.
EXPERTS = "costmodel.Experts"

_ACTIVATIONS = {
    "identity": Ops(),
    "relu": Ops(1),
    "relu2": Ops(2),
    "gelu": ACTIVATIONS["Gelu"],
    "geglu": TANH_GELU,
    "gelu_tanh": TANH_GELU,
}
#: QMoE's `quant_type`, where its weights are not integers.
_FLOAT_WEIGHTS = {"fp8": "float8e4m3fn", **dict.fromkeys(("fp4", "nvfp4", "wfp4afp8"), "float4e2m1")}


def experts_touched(tokens: int, chosen: int, experts: int) -> float:
    """How many experts get a token, on average, if each token picks its own at random."""
    return experts * (1 - (1 - min(chosen / max(experts, 1), 1.0)) ** tokens)


def _read(node: Node, used: float, experts: int, operands: Sequence[int]) -> dict[int, int]:
    """The bytes read of the `operands` that have a part for each expert."""
    tables = [(index, node.optional(index)) for index in operands]
    return {index: round(t.bytes * used / max(experts, 1)) for index, t in tables if t}


def _routed(
    node: Node, tokens: int, rows: int, experts: int, operands: Sequence[int]
) -> tuple[int, dict[int, int]]:
    used = max(round(experts_touched(tokens, rows // max(tokens, 1), experts)), 1)
    return used, _read(node, used, experts, operands)


def _expert_gemms(rows: int, used: int, n: int, k: int) -> tuple[Gemm, ...]:
    each, fuller = divmod(rows, used)
    return tuple(g for g in (Gemm(each + 1, n, k, fuller), Gemm(each, n, k, used - fuller)) if g.macs)


def _routing_caveats(node: Node, tokens: int) -> tuple[Caveat, ...]:
    return rough(node, "is assumed to send each token to experts picked at random") if tokens > 1 else ()


@rule("GroupedMatMul")
def grouped_matmul(node: Node) -> Work:
    """The MACs are exact; how many experts' weights are read depends on the routing."""
    tokens, k = node.input(0).shape
    rows, result = node.input(2).size, node.outputs[0]
    used, reads = _routed(node, tokens, rows, node.input(1).shape[0], (1, 3))
    gemms = _expert_gemms(rows, used, result.shape[-1], k)
    if chosen := node.ints(2):
        loads = Counter(chosen).values()
        reads = _read(node, len(loads), node.input(1).shape[0], (1, 3))
        gemms = tuple(Gemm(load, result.shape[-1], k, count) for load, count in Counter(loads).items())
    biased = node.optional(3) is not None
    return work(
        node,
        Kind.GEMM,
        Ops(result.size * biased),
        partial=reads,
        gemms=gemms,
        traits=traits_where({Trait.BIAS: biased, Trait.TRANSPOSED_B: node.attrs.get("transB")}),
        caveats=() if chosen else _routing_caveats(node, tokens),
    )


shape_rule(EXPERTS, *contrib("MoE QMoE"))(same_shape)


@rule("com.microsoft.MoE", "com.microsoft.QMoE")
def mixture_of_experts(node: Node) -> Work:
    """Each token goes through the MLPs of `k` experts."""
    quantized = node.op == "QMoE"
    layers = [node.optional(index) for index in ((2, 5, 8) if quantized else (2, 4, 6))]
    tokens, experts = node.input(1).shape
    hidden, rows = node.input(0).shape[-1], tokens * node.attrs.get("k", 1)
    scheme = node.attrs.get("quant_type", "int")
    usual = 8 if scheme == "fp8" else node.attrs.get("expert_weight_bits", 4)
    bits = [node.attrs.get(f"fc{n}_expert_weight_bits", usual) for n in (1, 2, 3)]
    up, down, gate = (
        (t.bytes * 8 // width if quantized else t.size) // (experts * hidden) if t else 0
        for t, width in zip(layers, bits, strict=True)
    )
    used, reads = _routed(node, tokens, rows, experts, range(2, 14 if quantized else 8))
    shapes = [(up, hidden), (gate, hidden), (hidden, down)]
    activation = _ACTIVATIONS.get(node.attrs.get("activation_type", "relu"), ACTIVATIONS["Swish"])
    ops = activation.times(rows * down).plus(SOFTMAX.times(tokens * experts))
    return work(
        node,
        Kind.GEMM,
        ops.plus(Ops(2 * rows * hidden)),
        partial=reads,
        gemms=tuple(gemm for n, k in shapes for gemm in _expert_gemms(rows, used, n, k)),
        # Three bits are widened as four are.
        weight_dtype=_FLOAT_WEIGHTS.get(scheme, f"int{bits[0] + bits[0] % 2}") if quantized else None,
        traits=int8_compute(node),
        caveats=_routing_caveats(node, tokens),
    )


@rule(EXPERTS)
def routed_experts(node: Node) -> Work:
    """As `MoE`, with weights of any type. Routing at random is the operator's meaning, so it has no mark."""
    source, scores, up, down = map(node.input, range(4))
    (held, hidden, widened), inner = up.shape, down.shape[1]
    experts, chosen = scores.shape[-1], node.attrs["k"]
    # Under expert parallelism, other ranks send their tokens too.
    tokens = scores.size // experts * node.attrs.get("peers", 1)
    rows = -(-tokens * chosen * held // experts)
    touched = min(max(experts_touched(tokens, chosen, experts) * held / experts, 1.0), rows)
    used, dtype = max(round(touched), 1), node.attrs.get("compute") or source.dtype
    activation = _ACTIVATIONS.get(node.attrs["activation"], ACTIVATIONS["Swish"])
    return work(
        node,
        Kind.GEMM,
        activation.times(rows * inner).plus(SOFTMAX.times(scores.size)).plus(Ops(2 * rows * hidden)),
        partial=_read(node, touched, held, range(2, 8)),
        gemms=(*_expert_gemms(rows, used, widened, hidden), *_expert_gemms(rows, used, hidden, inner)),
        dtype=dtype,
        weight_dtype=up.dtype if BITS[up.dtype] < BITS[dtype] else None,
        workspace_bytes=rows * (max(widened, hidden) + inner) * BITS[source.dtype] // 8,
    )
