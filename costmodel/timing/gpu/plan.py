"""From a kernel's work to the launches that carry it out."""

from math import prod

from costmodel.ir.work import Conv, Kind, Trait, Work
from costmodel.timing.gpu.attention import attention_algorithms
from costmodel.timing.gpu.card import Card, Unit, element_bytes
from costmodel.timing.gpu.conv import dense_algorithms, depthwise, is_depthwise, layout_change
from costmodel.timing.gpu.gemm import ShapelessGemm, tiled_gemm
from costmodel.timing.gpu.launch import Launch, power, traffic
from costmodel.timing.gpu.streaming import streaming_algorithm

#: Each launch, and how many times it runs.
Plan = list[tuple[Launch, int]]


def plan(card: Card, work: Work, resident_bytes: int = 0) -> Plan:
    """`resident_bytes` is all the weights on the card, which compete with this kernel's for L2."""
    if work.kind is Kind.VIEW or not (work.bytes or work.flops):
        return []
    if Trait.OPAQUE in work.traits:
        unit = card.unit(work.dtype)
        moved = traffic(card, work.bytes, work.weight_bytes, resident_bytes)
        algorithm = ShapelessGemm(unit.tensor, work.flops / unit.flops_per_s)
        return [(Launch((algorithm,), moved, power(card, unit)), 1)]
    if not work.macs:
        moved = traffic(card, work.bytes, work.weight_bytes, resident_bytes)
        return [(Launch((streaming_algorithm(card, work),), moved), 1)]
    unit = _unit(card, work)
    if work.conv:
        return _convolution(card, unit, work, work.conv, resident_bytes)
    if work.attention:
        return _attention(card, unit, work, resident_bytes)
    return _products(card, unit, work, resident_bytes)


def _unit(card: Card, work: Work) -> Unit:
    unit = card.unit(work.dtype)
    if Trait.HALF_ACCUMULATE in work.traits and unit.tensor:
        # The int8 rate is never halved, so it tells what the float16 units can do.
        return unit._replace(flops_per_s=max(unit.flops_per_s, card.unit("int8").flops_per_s / 2))
    return unit


def _output_element_bytes(work: Work, elements: int) -> float:
    return min(max(sum(work.writes) / elements, 1.0), 8.0)


def _convolution(card: Card, unit: Unit, work: Work, conv: Conv, resident_bytes: int) -> Plan:
    channels_last = Trait.CHANNELS_LAST in work.traits
    moved = traffic(card, work.bytes, work.weight_bytes, resident_bytes, sum(work.writes))
    if is_depthwise(conv):
        return [(Launch((depthwise(card, conv, channels_last),), moved), 1)]
    output_bytes = _output_element_bytes(work, conv.batch * conv.out_channels * prod(conv.output))
    algorithms = dense_algorithms(card, unit, conv, output_bytes, channels_last)
    launches = [(Launch(algorithms, moved, power(card, unit)), 1)]
    if unit.tensor and not channels_last and (change := layout_change(card, conv, work.bytes)):
        launches.append((Launch((change,), traffic(card, 0, 0, 0)), 1))
    return launches


def _attention(card: Card, unit: Unit, work: Work, resident_bytes: int) -> Plan:
    """Some attention operators also hold their projections: the products of a batch of one."""
    assert work.attention
    shape = work.attention
    core_macs = shape.batch * shape.heads * shape.q_len * shape.kv_len * (shape.head_size + shape.value_size)
    projections = tuple(gemm for gemm in work.gemms if gemm.batch == 1) if work.macs > core_macs else ()
    weight_bytes = work.weight_bytes if projections else 0
    moved = traffic(card, work.bytes - weight_bytes, 0, 0)
    launches = (
        [(Launch(attention_algorithms(card, unit, shape), moved, power(card, unit)), 1)] if core_macs else []
    )
    if projections:
        launches += _products(card, unit, work._replace(gemms=projections), resident_bytes)
    return launches


def _products(card: Card, unit: Unit, work: Work, resident_bytes: int) -> Plan:
    """Several products share the traffic by their size. A recurrence reads its weights at every step."""
    gemms = [gemm for gemm in work.gemms if gemm.macs]
    weight_size = element_bytes(work.weight_dtype) if work.weight_dtype else None
    all_weights = sum([gemm.n * gemm.k * gemm.batch for gemm in gemms])
    all_outputs = sum([gemm.m * gemm.n * gemm.batch * gemm.steps for gemm in gemms])
    output_bytes = _output_element_bytes(work, all_outputs)
    activation_bytes = max(work.bytes - work.weight_bytes, 0)
    launches = []
    for gemm in gemms:
        weights = work.weight_bytes * gemm.n * gemm.k * gemm.batch / all_weights
        total = weights + activation_bytes * gemm.m * gemm.n * gemm.batch / all_outputs
        moved = traffic(
            card,
            total,
            weights,
            resident_bytes if gemm.steps == 1 else 0,
            output_bytes * gemm.m * gemm.n * gemm.batch,
        )
        algorithm = tiled_gemm(card, unit, gemm, output_bytes, weight_size)
        launches.append((Launch((algorithm,), moved, power(card, unit)), gemm.steps))
    return launches
