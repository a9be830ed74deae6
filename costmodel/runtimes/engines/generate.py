"""A decoder's step as transformers' `generate` runs it: norms and rotations written out in eager calls."""

from costmodel.hardware.engine_fit import engine_terms
from costmodel.ir.program import Program
from costmodel.ir.step import Phase, Step
from costmodel.ir.tensor import BITS
from costmodel.ir.work import Kind, Trait, Work
from costmodel.runtimes.engines.step_parts import (
    CACHED_ATTENTION,
    MIXERS,
    last_step,
    run_after,
    run_before,
    sampling,
    step_size,
    streaming,
)
from costmodel.runtimes.gpu.dispatch import VIEW
from costmodel.runtimes.gpu.fusion import work_of
from costmodel.timing.model import Host, Timing
from costmodel.timing.serving_step import with_host_work

_LAYER_CALL = Work(Kind.OTHER, "int64", in_place=True, traits=frozenset({Trait.LAYER_CALL}))


def spell_as_transformers(program: Program) -> None:
    """For a program that is laid out. One that is no step of a generation stays as it is."""
    if (size := step_size(program)) is None or any(step.phase is Phase.BACKWARD for step in program.steps):
        return
    for step in program.steps_of("RMSNormalization"):
        _write_out_norm(program, step)
    for step in program.steps_of(*MIXERS):
        kernels = _before_attention(step) if step.op == CACHED_ATTENTION else []
        run_before(program, step, [("Modules", _LAYER_CALL), *kernels])
        if step.op == CACHED_ATTENTION:
            step.work = _with_repeated_heads(work_of(step))
    if last := last_step(program):
        host = Work(Kind.OTHER, "int64", elements=size.sequences).with_traits(Trait.SCHEDULING)
        run_after(program, last, [*sampling(last.output), ("Generate", host)])


def with_python(work: Work, timing: Timing, host: Host) -> Timing:
    return with_host_work(engine_terms("pytorch"), work, timing, host) if work.kind is Kind.OTHER else timing


def _write_out_norm(program: Program, step: Step) -> None:
    """In float32, with the weights applied after the result is narrowed again."""
    source, row = step.input(0).tensor, work_of(step).row or 1
    count, wide, rows = source.size, 4 * source.size, source.size // row
    small = streaming("float32", rows, 4 * rows, 4 * rows)
    scaling = streaming("float32", count, wide, wide, Trait.BROADCAST)._replace(workspace_bytes=2 * wide)
    kernels = [
        ("Cast", streaming("float32", count, source.bytes, wide, Trait.CAST)),
        ("Pow", streaming("float32", count, wide, wide)),
        ("ReduceMean", streaming("float32", count, wide, 4 * rows, row=row)),
        ("Add", small),
        ("Rsqrt", small),
        ("Mul", scaling),
        ("Cast", streaming(source.dtype, count, wide, source.bytes, Trait.CAST)),
    ]
    run_before(program, step, kernels[1:-1] if source.dtype == "float32" else kernels)
    step.work, step.label = streaming(source.dtype, count, source.bytes, source.bytes, Trait.BROADCAST), "Mul"


def _with_repeated_heads(work: Work) -> Work:
    assert work.attention
    shape = work.attention
    more = (
        shape.batch
        * (shape.heads - shape.kv_heads)
        * shape.kv_len
        * 2
        * shape.head_size
        * BITS[work.dtype]
        // 8
    )
    return work._replace(attention=shape._replace(kv_heads=shape.heads), reads=(*work.reads, more))


def _before_attention(step: Step) -> list[tuple[str, Work]]:
    """The cache grows by concatenation, so every step copies all of it, and again for each query head."""
    work, dtype, kernels = work_of(step), step.input(0).tensor.dtype, []
    assert work.attention
    shape = work.attention
    for heads in (shape.heads, shape.kv_heads) if Trait.ROTARY in work.traits else ():
        count = shape.batch * shape.q_len * heads * shape.head_size
        moved = count * BITS[dtype] // 8
        strided = streaming(dtype, count, moved, moved, Trait.STRIDED)
        half = streaming(dtype, count // 2, moved // 2, moved // 2, Trait.STRIDED)
        kernels += [("Mul", strided), ("Slice", VIEW), ("Slice", VIEW), ("Neg", half), ("Concat", strided)]
        kernels += [("Mul", strided), ("Add", streaming(dtype, count, 2 * moved, moved, Trait.STRIDED))]
    for cache in filter(None, step.inputs[3:5]):
        size = cache.tensor.bytes
        copy = Work(Kind.COPY, dtype, (size,), (size,), elements=cache.tensor.size, workspace_bytes=size)
        kernels.append(("Concat", copy.with_traits(Trait.STRIDED)))
        if (sharing := shape.heads // shape.kv_heads) > 1:
            # Its rows stay whole, so it runs at the rate of the plain loop that also casts.
            wide = streaming(dtype, sharing * cache.tensor.size, size, sharing * size, Trait.CAST)
            kernels.append(("Expand", wide._replace(workspace_bytes=sharing * size)))
    return kernels
