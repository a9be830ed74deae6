"""From a kernel's work to the launches that carry it out, on any card with the same cores."""

from functools import partial
from math import prod

from costmodel.ir.work import Attention, Conv, Kind, Trait, Work
from costmodel.timing.gpu.attention import AttentionKernel, attention_algorithms, unfused_steps
from costmodel.timing.gpu.backward import backward_launches
from costmodel.timing.gpu.card import Cores, element_bytes
from costmodel.timing.gpu.conv import dense_algorithms, depthwise, is_depthwise, layout_changes
from costmodel.timing.gpu.gemm import ShapelessGemm, tiled_gemm
from costmodel.timing.gpu.launch import Launch
from costmodel.timing.gpu.streaming import streaming_algorithms

#: Each launch, and how many times it runs.
Plan = list[tuple[Launch, int]]


def plan(work: Work, cores: Cores, kernel: AttentionKernel | None = None) -> Plan:
    """`kernel` is the one that runs the work's attention."""
    total_bytes = work.bytes
    if work.kind is Kind.VIEW or not (total_bytes or work.flops):
        return []
    if Trait.BACKWARD in work.traits:
        return backward_launches(work, partial(plan, cores=cores, kernel=kernel))
    traffic = float(max(total_bytes - work.weight_bytes, 0)), float(work.weight_bytes)
    if Trait.OPAQUE in work.traits:
        return [(Launch((ShapelessGemm(work.flops),), *traffic, multiplies=True), 1)]
    if not (work.gemms and work.macs):
        return [(Launch(streaming_algorithms(work), *traffic), 1)]
    if work.conv:
        return _convolution(work, work.conv, cores, traffic)
    if work.attention and kernel:
        return _attention(work, work.attention, kernel, cores)
    return _products(work, cores)


def _output_element_bytes(work: Work, elements: int) -> float:
    return min(max(sum(work.writes) / elements, 1.0), 8.0)


def _convolution(work: Work, conv: Conv, cores: Cores, traffic: tuple[float, float]) -> Plan:
    channels_last = Trait.CHANNELS_LAST in work.traits
    if is_depthwise(conv):
        return [(Launch((depthwise(conv, work.traits, element_bytes(work.dtype)),), *traffic), 1)]
    output_bytes = _output_element_bytes(work, conv.batch * conv.out_channels * prod(conv.output))
    algorithms = dense_algorithms(cores, conv, output_bytes, work.traits)
    launches = [(Launch(algorithms, *traffic, multiplies=True), 1)]
    if cores.tensor and not channels_last:
        launches += [(change, 1) for change in layout_changes(conv, work)]
    return launches


def _attention(work: Work, shape: Attention, kernel: AttentionKernel, cores: Cores) -> Plan:
    """Some attention operators also hold their projections: the products of a batch of one."""
    core_macs = shape.batch * shape.heads * shape.q_len * shape.kv_len * (shape.head_size + shape.value_size)
    projections = tuple(gemm for gemm in work.gemms if gemm.batch == 1) if work.macs > core_macs else ()
    activation_bytes = work.bytes - (work.weight_bytes if projections else 0)
    launches: Plan = []
    if core_macs and kernel is AttentionKernel.UNFUSED:
        launches = [each for step in unfused_steps(work, activation_bytes) for each in plan(step, cores)]
    elif core_macs:
        launches = [(Launch(attention_algorithms(work, kernel, cores), activation_bytes, multiplies=True), 1)]
    return launches + _products(work._replace(gemms=projections), cores) if projections else launches


def _products(work: Work, cores: Cores) -> Plan:
    """Several products share the traffic by their size. A recurrence reads its weights at every step."""
    gemms = [gemm for gemm in work.gemms if gemm.macs]
    weight_size = element_bytes(work.weight_dtype) if work.weight_dtype else None
    all_weights = sum([gemm.n * gemm.k * gemm.batch for gemm in gemms])
    all_outputs = sum([gemm.m * gemm.n * gemm.batch * gemm.steps for gemm in gemms])
    output_bytes = _output_element_bytes(work, all_outputs)
    activation_bytes = max(work.bytes - work.weight_bytes, 0)
    launches = []
    for gemm in gemms:
        outputs = gemm.m * gemm.n * gemm.batch
        launch = Launch(
            (tiled_gemm(cores, gemm, output_bytes, weight_size, Trait.BIAS in work.traits),),
            activation_bytes * outputs / all_outputs,
            work.weight_bytes * gemm.n * gemm.k * gemm.batch / all_weights,
            multiplies=True,
            shares_l2=float(gemm.steps == 1),
        )
        launches.append((launch, gemm.steps))
    return launches
