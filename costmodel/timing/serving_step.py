"""The time of a kernel inside a serving engine's step, and of the host's part of that step."""

from collections.abc import Mapping

from costmodel.ir.work import Trait, Work
from costmodel.timing.model import Host, Timing

_MICROSECOND = 1e-6
#: About where a product's arithmetic takes as long as its weights, and a message as its latency.
_EVEN_ROWS, _EVEN_MESSAGE_BYTES = 256, 2**21


def kernel_shares(work: Work, timing: Timing) -> dict[str, float]:
    """The share of a kernel's time that each term multiplies. The rest is as the card's own model says."""
    if work.collective:
        sending = work.collective.bytes / (work.collective.bytes + _EVEN_MESSAGE_BYTES)
        return {"collectives": sending, "collective_latency": 1 - sending}
    moving = min(timing.memory_s / timing.time_s, 1.0)
    if work.attention:
        return {"prompt_attention": 1.0} if work.attention.q_len > 1 else {"cache_attention": moving}
    if not work.gemms:
        return {}
    computing = work.gemms[0].m ** 2 / (work.gemms[0].m ** 2 + _EVEN_ROWS**2)
    if Trait.ROUTED in work.traits:
        return {"expert_products": computing, "expert_streaming": 1 - computing}
    return {"weight_streaming": (1 - computing) * moving}


def factor_of(terms: Mapping[str, float], shares: Mapping[str, float]) -> float:
    return 1 + sum((terms[name] - 1) * share for name, share in shares.items())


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
    factor = factor_of(terms, kernel_shares(work, timing))
    is_launched = Trait.UNCAPTURED in work.traits or not host.replays
    return timing._replace(
        time_s=timing.time_s * factor,
        compute_s=timing.compute_s * factor,
        memory_s=timing.memory_s * factor,
        issue_s=terms["launch_us"] * _MICROSECOND * (host.slowness or 1.0) * is_launched,
    )
