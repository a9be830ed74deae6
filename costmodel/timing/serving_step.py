"""The time of a kernel inside a serving engine's step, and of the host's part of that step."""

from collections.abc import Mapping

from costmodel.ir.tensor import BITS
from costmodel.ir.work import Kind, Trait, Work
from costmodel.timing.model import Host, Timing

_MICROSECOND = 1e-6
_BY_BITS = {8: "eight_bit_products", 4: "four_bit_products"}


def kernel_shares(work: Work, timing: Timing) -> dict[str, float]:
    """The share of a kernel's time that each term multiplies."""
    if work.kind is Kind.COLLECTIVE:
        return {"collectives": 1.0}
    if work.attention:
        return {"cache_attention" if work.attention.q_len == 1 else "prompt_attention": 1.0}
    if not work.gemms:
        return {"small_kernels": 1.0}
    if Trait.ROUTED in work.traits:
        return {"expert_products": 1.0}
    computing = timing.compute_s**2 / ((timing.compute_s**2 + timing.memory_s**2) or 1.0)
    streaming = "widening_products" if work.weight_dtype else "weight_streaming"
    return {_BY_BITS.get(BITS.get(work.dtype, 32), "products"): computing, streaming: 1 - computing}


def host_counts(work: Work) -> dict[str, float]:
    """How often each term is paid for the host's own part of a step, which is no kernel."""
    if Trait.LAYER_CALL in work.traits:
        return {"layer_us": 1.0}
    if Trait.SCHEDULING in work.traits:
        return {"step_us": 1.0, "sequence_us": work.elements, "workers_us": float(work.row > 1)}
    return {}


def with_host_work(terms: Mapping[str, float], work: Work, timing: Timing, host: Host) -> Timing:
    """The GPU waits while a step is scheduled. A layer's Python runs ahead of it, as launches do."""
    if not (counts := host_counts(work)):
        return timing
    host_s = (
        sum(terms[name] * count for name, count in counts.items()) * _MICROSECOND * (host.slowness or 1.0)
    )
    if Trait.SCHEDULING in work.traits:
        return Timing(host_s, 0.0, 0.0, "launch")
    return Timing(0.0, 0.0, 0.0, "none", 0.0 if host.replays else host_s)


def in_engine(terms: Mapping[str, float], work: Work, timing: Timing, host: Host) -> Timing:
    """A host that replays CUDA graphs still launches the kernels that the engine cannot capture."""
    if not timing.time_s:
        return with_host_work(terms, work, timing._replace(issue_s=0.0), host)
    factor = sum(terms[name] * share for name, share in kernel_shares(work, timing).items())
    is_launched = Trait.UNCAPTURED in work.traits or not host.replays
    return timing._replace(
        time_s=timing.time_s * factor,
        compute_s=timing.compute_s * factor,
        memory_s=timing.memory_s * factor,
        issue_s=terms["launch_us"] * _MICROSECOND * (host.slowness or 1.0) * is_launched,
    )
