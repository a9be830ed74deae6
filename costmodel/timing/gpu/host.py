"""The host's part: the time to enter a model, and to issue each kernel."""

from costmodel.ir.work import Kind, Trait, Work
from costmodel.timing.model import Host

#: The terms, in microseconds, that `host_slowness` multiplies.
HOST_TERMS = (
    "call_overhead_us",
    "compiled_call_us",
    "view_issue_us",
    "issue_us",
    "norm_issue_us",
    "matmul_issue_us",
    "linear_issue_us",
    "conv_issue_us",
)


def call_terms(host: Host) -> dict[str, float]:
    """How often each term is paid once a run."""
    compiled = {"compiled_call_us": 1.0} if host.guards else {}
    return {"call_overhead_us": 1.0, **compiled} if host.issue_share or host.replays else {}


def issue_terms(host: Host, work: Work) -> dict[str, float]:
    """How often each term is paid to issue `work`."""
    if work.kind is Kind.VIEW:
        return {"view_issue_us": 1.0} if host.interprets else {}
    return {"issue_us" if host.prepared else _eager_term(work): host.issue_share}


def _eager_term(work: Work) -> str:
    if work.kind is Kind.CONV:
        return "conv_issue_us"
    if work.gemms:
        return "linear_issue_us" if Trait.BIAS in work.traits or work.attention else "matmul_issue_us"
    is_norm = work.kind is Kind.NORM or Trait.PER_CHANNEL in work.traits
    return "norm_issue_us" if is_norm and Trait.GENERATED not in work.traits else "issue_us"
