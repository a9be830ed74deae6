"""The host's part: the time to enter a model, and to issue each kernel."""

from costmodel.ir.work import Kind, Trait, Work
from costmodel.timing.model import Host

#: The terms, in microseconds, that `host_slowness` multiplies.
HOST_TERMS = (
    "call_overhead_us",
    "entry_us",
    "driver_issue_us",
    "library_issue_us",
    "dispatch_us",
    "layer_dispatch_us",
    "python_us",
)
#: The rates of the host's part in a copy to the card, and in one from it.
STAGING_TERMS = ("staging_gb_s", "page_in_gb_s")


def call_terms(host: Host) -> dict[str, float]:
    """How often each term is paid once a run."""
    entry = {"entry_us": 1.0} if host.issue_share and not host.interprets else {}
    return {"call_overhead_us": 1.0, **entry} if host.issue_share or host.replays else {}


def issue_terms(host: Host, work: Work) -> dict[str, float]:
    """How often each term is paid to issue `work`: once for each layer of software that it passes."""
    is_launched = work.kind is not Kind.VIEW and bool(work.bytes or work.flops)
    in_a_library = is_launched and bool(work.gemms) and not host.prepared
    through_pytorch = host.interprets or (host.guards and in_a_library)
    is_layer = work.kind in (Kind.NORM, Kind.CONV, Kind.ATTENTION) or Trait.PER_CHANNEL in work.traits
    is_layer = is_launched and (is_layer or Trait.BIAS in work.traits)
    paid = {
        "driver_issue_us": is_launched,
        # cuDNN describes the operands and looks up a plan before it calls a product's kernel.
        "library_issue_us": in_a_library * (1 + (work.kind is Kind.CONV)),
        "dispatch_us": through_pytorch,
        "layer_dispatch_us": through_pytorch and is_layer,
        # Autocast makes its casts inside the dispatcher, and a view is part of some other line of code.
        "python_us": is_launched and (host.guards or (host.interprets and Trait.CAST not in work.traits)),
    }
    return {name: host.issue_share * times for name, times in paid.items() if times}
