"""The kernels in which an engine attends over its paged cache."""

from costmodel.common.rounding import ceil_div
from costmodel.ir.program import Program
from costmodel.ir.step import Step
from costmodel.ir.tensor import BITS
from costmodel.ir.work import Attention, Gemm, Kind, Trait, Work
from costmodel.runtimes.engines.step_parts import CACHED_ATTENTION, run_before, streaming
from costmodel.runtimes.gpu.fusion import work_of

_QUERY_BLOCK = 128


def page_attention(program: Program, step: Step, has_float8: bool) -> None:
    """Rotation is a kernel of its own. With a float8 cache, the queries are rounded to match it."""
    work, queries = work_of(step), step.input(0).tensor
    cache, shape, kernels = step.optional(3 if step.op == CACHED_ATTENTION else 4), work.attention, []
    assert shape
    if Trait.ROTARY in work.traits:
        rotated = queries.size + queries.size * shape.kv_heads // shape.heads
        moved = rotated * BITS[queries.dtype] // 8
        kernels.append(("RotaryEmbedding", streaming(queries.dtype, rotated, moved, moved)))
    if step.op != CACHED_ATTENTION:
        kernels += [("MatMul", _projection(work, gemm)) for gemm in work.gemms[:-2]]
        reads = (max(sum(work.reads) - work.weight_bytes, 0),)
        work = _with_shape(work._replace(reads=reads, weight_bytes=0), _in_equal_heads(shape))
    elif (window := step.attrs.get("local_window_size", -1)) > 0 and shape.q_len > max(window, _QUERY_BLOCK):
        work = _with_shape(work, _in_windows(shape, window))
    if (
        cache
        and cache.tensor.dtype.startswith("float8")
        and has_float8
        and (step.op == CACHED_ATTENTION or shape.q_len == 1)
    ):
        work = work._replace(dtype=cache.tensor.dtype)
    run_before(program, step, kernels)
    step.work = work


def _projection(whole: Work, gemm: Gemm) -> Work:
    """Into or out of the latent space."""
    size = BITS[whole.dtype] // 8
    weights = gemm.n * gemm.k * size
    reads, writes = (gemm.m * gemm.k * size, weights), (gemm.m * gemm.n * size,)
    return Work(Kind.GEMM, whole.dtype, reads, writes, (gemm,), weight_bytes=weights)


def _in_equal_heads(shape: Attention) -> Attention:
    """Latent attention as the plain attention that does as much, since it has flash kernels of its own.

    In decoding, one latent is both key and value and is loaded once: two heads of half its size each.
    """
    if shape.kv_heads < shape.heads:
        return shape._replace(
            heads=2 * shape.heads, head_size=shape.head_size // 2, value_size=shape.head_size // 2
        )
    mean = (shape.head_size + shape.value_size) // 2
    return shape._replace(head_size=mean, value_size=mean)


def _in_windows(shape: Attention, window: int) -> Attention:
    """A kernel skips the keys outside a window, so each block of queries meets only that many more."""
    blocks = ceil_div(shape.q_len, _QUERY_BLOCK)
    # The first window's queries see half of one, on average, unless tokens are cached before them.
    unseen = max(window - (shape.kv_len - shape.q_len), 0) ** 2 // (2 * shape.q_len)
    return shape._replace(
        batch=shape.batch * blocks, q_len=_QUERY_BLOCK, kv_len=window + _QUERY_BLOCK - unseen
    )


def _with_shape(work: Work, shape: Attention) -> Work:
    count = shape.batch * shape.heads
    products = (
        Gemm(shape.q_len, shape.kv_len, shape.head_size, count),
        Gemm(shape.q_len, shape.value_size, shape.kv_len, count),
    )
    return work._replace(attention=shape, gemms=products, row=shape.kv_len)
