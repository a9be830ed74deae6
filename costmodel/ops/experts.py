"""Matrix products in which each row goes to some of many experts."""

from collections import Counter
from collections.abc import Sequence

from costmodel.common.caveats import Caveat
from costmodel.ir.node import Node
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

_ACTIVATIONS = {
    "identity": Ops(),
    "relu": Ops(1),
    "relu2": Ops(2),
    "gelu": ACTIVATIONS["Gelu"],
    "geglu": TANH_GELU,
}
#: QMoE's `quant_type`, where its weights are not integers.
_FLOAT_WEIGHTS = {"fp8": "float8e4m3fn", **dict.fromkeys(("fp4", "nvfp4", "wfp4afp8"), "float4e2m1")}


def _routed(node: Node, rows: int, experts: int, operands: Sequence[int]) -> tuple[int, dict[int, int]]:
    """How many experts get any of `rows` dealt evenly, and so the bytes read of the per-expert `operands`."""
    used = max(min(rows, experts), 1)
    tables = [(index, node.optional(index)) for index in operands]
    return used, {index: t.bytes * used // max(experts, 1) for index, t in tables if t}


def _expert_gemms(rows: int, used: int, n: int, k: int) -> tuple[Gemm, ...]:
    each, fuller = divmod(rows, used)
    return tuple(g for g in (Gemm(each + 1, n, k, fuller), Gemm(each, n, k, used - fuller)) if g.macs)


def _routing_caveats(node: Node, tokens: int) -> tuple[Caveat, ...]:
    return rough(node, "is assumed to spread its tokens evenly over the experts") if tokens > 1 else ()


@rule("GroupedMatMul")
def grouped_matmul(node: Node) -> Work:
    """The MACs are exact; how many experts' weights are read depends on the routing."""
    tokens, k = node.input(0).shape
    rows, result = node.input(2).size, node.outputs[0]
    used, reads = _routed(node, rows, node.input(1).shape[0], (1, 3))
    gemms = _expert_gemms(rows, used, result.shape[-1], k)
    if chosen := node.ints(2):
        loads = Counter(chosen).values()
        _, reads = _routed(node, len(loads), node.input(1).shape[0], (1, 3))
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


shape_rule(*contrib("MoE QMoE"))(same_shape)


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
    used, reads = _routed(node, rows, experts, range(2, 14 if quantized else 8))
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
