"""A serving engine as a runtime: merged projections, fused norms, paged attention and the host's step."""

from functools import partial
from typing import NamedTuple

from costmodel.common.caveats import Caveat
from costmodel.common.rounding import ceil_div
from costmodel.hardware.engine_fit import engine_terms
from costmodel.hardware.spec import Device
from costmodel.ir.node import Node
from costmodel.ir.program import Program
from costmodel.ir.step import Step
from costmodel.ir.tensor import BITS
from costmodel.ir.work import Gemm, Kind, Trait, Work
from costmodel.ops.decoder_layers import LATENT_ATTENTION, SCALED_MATMUL, STATE_SPACE
from costmodel.ops.experts import EXPERTS
from costmodel.passes.composites import QUANTIZE
from costmodel.passes.siblings import merge_siblings
from costmodel.runtimes.engines.paged_attention import page_attention
from costmodel.runtimes.engines.settings import ENGINES, Engine
from costmodel.runtimes.engines.step_parts import (
    CACHED_ATTENTION,
    MIXERS,
    StepSize,
    last_step,
    run_after,
    run_before,
    sampling,
    step_size,
    streaming,
)
from costmodel.runtimes.gpu.calls import fuse_calls
from costmodel.runtimes.gpu.dispatch import Style
from costmodel.runtimes.gpu.fusion import Group, fuse_kernels, joins_generated, work_of
from costmodel.runtimes.gpu.layout import lay_out
from costmodel.runtimes.runtime import Allocator, Runtime, Target, cannot_run
from costmodel.timing.model import Host, Timing
from costmodel.timing.serving_step import in_engine


class Arithmetic(NamedTuple):
    """Whether the card multiplies in each narrow type. Where it does not, the weights are widened."""

    float8: bool
    float4: bool
    int8: bool

    def has(self, dtype: str) -> bool:
        return next((has for name, has in self._asdict().items() if dtype.startswith(name)), True)


def arithmetic_of(device: Device) -> Arithmetic:
    return Arithmetic(*(device.peak(name, matrix=True).dtype == name for name in Arithmetic._fields))


def _lower(engine: Engine, program: Program, target: Target[Arithmetic]) -> None:
    def joins(group: Group, step: Step) -> bool:
        if STATE_SPACE in (step.op, group.main.op):
            return False
        return joins_generated(group, step) and (engine.fuses_quantising or step.op != QUANTIZE)

    size = step_size(program)
    _widen_weights(program, target)
    fuse_calls(program, target, lambda found: True)
    merge_siblings(program, target.work_of)
    lay_out(program, target, Style(False, False, engine=True))
    fuse_kernels(program, target, joins)
    for step in program.steps_of(CACHED_ATTENTION, LATENT_ATTENTION):
        page_attention(program, step, target.capabilities.float8)
    for step in program.steps_of(EXPERTS):
        _group_experts(program, step, target.capabilities)
    for step in program.steps:
        if work_of(step).kind is Kind.COLLECTIVE:
            step.work = work_of(step).with_traits(Trait.PEER_MEMORY)
    if size:
        _mark_uncaptured(engine, program, size)
        _add_host_step(program, size)


def _widen_weights(program: Program, target: Target[Arithmetic]) -> None:
    """A card without a checkpoint's arithmetic still reads its narrow weights, as the Marlin kernels do."""
    for product in program.steps_of(SCALED_MATMUL):
        rounding = program.producer(product.input(0), QUANTIZE)
        if rounding and not target.capabilities.has(rounding.output.tensor.dtype):
            program.set_input(product, 0, rounding.input(0))
            program.release(rounding, product)


def _group_experts(program: Program, step: Step, arithmetic: Arithmetic) -> None:
    """Tokens are routed and sorted by expert, pass two grouped products, and are summed again."""
    work, (source, scores, up, down) = work_of(step), (step.input(slot).tensor for slot in range(4))
    if not arithmetic.has(work.dtype):
        work = work._replace(dtype=source.dtype, weight_dtype=up.dtype)
    first = work.gemms[: len(work.gemms) // 2]
    rows, used = sum(gemm.m * gemm.batch for gemm in first), sum(gemm.batch for gemm in first)
    size = BITS[source.dtype] // 8

    def grouped(inner: int, outer: int, share: float) -> Work:
        weights, gemm = round(work.weight_bytes * share), Gemm(ceil_div(rows, used), outer, inner, used)
        reads, writes = (rows * inner * BITS[work.dtype] // 8, weights), (rows * outer * size,)
        traits = frozenset({Trait.ROUTED})
        return work._replace(reads=reads, writes=writes, gemms=(gemm,), weight_bytes=weights, traits=traits)

    def moving(elements: int, read: int, written: int) -> Work:
        return streaming(source.dtype, elements, read * size, written * size)

    (hidden, widened), inner, share = up.shape[1:], down.shape[1], up.size / (up.size + down.size)
    kernels = [
        ("TopK", streaming("float32", scores.size, scores.bytes, 8 * rows, row=scores.shape[-1])),
        ("Sort", moving(rows, 2 * rows, 2 * rows)),
        ("Gather", moving(rows * hidden, source.size, rows * hidden)),
        ("Experts", grouped(hidden, widened, share)),
        ("Activation", moving(rows * inner, rows * widened, rows * inner)),
    ]
    run_before(program, step, kernels)
    step.work = grouped(inner, hidden, 1 - share)
    run_after(program, step, [("Sum", moving(rows * hidden, rows * hidden, source.size))])


def _mark_uncaptured(engine: Engine, program: Program, size: StepSize) -> None:
    """A step with prompts is captured in pieces at best, between which attention is launched."""
    if size.tokens == 1 and size.sequences <= engine.captured_sequences:
        return
    in_pieces = size.sequences * size.tokens <= engine.captured_tokens
    for step in program.steps:
        if step.op in MIXERS or not in_pieces:
            step.work = work_of(step).with_traits(Trait.UNCAPTURED)


def _add_host_step(program: Program, size: StepSize) -> None:
    """It follows the sampling, as the next step cannot start before it."""
    if last := last_step(program):
        ranks = max([c.ranks for step in program.steps if (c := work_of(step).collective)], default=1)
        host = Work(Kind.OTHER, "int64", elements=size.sequences, row=ranks).with_traits(Trait.SCHEDULING)
        run_after(program, last, [*sampling(last.output), ("Schedule", host)])


def _retime(engine: Engine, work: Work, timing: Timing, host: Host) -> Timing:
    return in_engine(engine_terms(engine.name), work, timing, host)


def _missing_kernel(engine: Engine, node: Node, work: Work, device: Device) -> Caveat | None:
    if work.kind is Kind.CONV:
        return cannot_run(f"{engine.name} serves language models, and has no convolutions of its own")
    # A spec that names no target may be one of a card that it runs on.
    if engine.runs_on(device) or (device.kind == "gpu" and not device.compute_capability):
        return None
    return cannot_run(f"{engine.name} is modelled for the GPUs that it lists, and not for {device.name}")


def _runtime(engine: Engine) -> Runtime[Arithmetic]:
    return Runtime(
        engine.name,
        partial(_lower, engine),
        capabilities=arithmetic_of,
        host=Host(issue_share=1.0, prepared=True),
        cuda_graph=True,
        retime=partial(_retime, engine),
        allocator=Allocator(slack=0.1),
        missing_kernel=partial(_missing_kernel, engine),
    )


VLLM, VLLM_V0, SGLANG, TENSORRT_LLM = map(_runtime, ENGINES.values())
