"""What every time model is told, and what it answers."""

from enum import IntEnum
from typing import NamedTuple, Protocol, runtime_checkable

from costmodel.common.caveats import Caveat
from costmodel.ir.work import Work


class Host(NamedTuple):
    """What a runtime's host does for each run and each kernel."""

    #: Its time to issue a GPU kernel, over eager PyTorch's. 0: the kernels are replayed without it.
    issue_share: float = 0.0
    #: It interprets every call, so that a view costs time too, and so does each kernel of a CPU.
    interprets: bool = False
    #: It has worked out every launch ahead, so that each takes it no longer than a pointwise kernel's.
    prepared: bool = False
    #: Each run first passes the guards of a compiled function.
    guards: bool = False
    #: It launches all the kernels as one CUDA graph, so it pays for the call alone.
    replays: bool = False
    #: Its CPU's times over the reference host's. None: as the card's spec says, or else the reference.
    slowness: float | None = None


class Evidence(IntEnum):
    """What the predictions for a runtime were checked against."""

    NONE = 0
    MODELS = 1


class Conditions(NamedTuple):
    """What a kernel's time depends on besides its work and the device."""

    #: None: no host and no real kernels, but a pure roofline.
    host: Host | None
    #: The work says which CPU kernel runs. Otherwise a tuned library's is assumed.
    names_cpu_kernels: bool = False
    #: None: the spec's.
    threads: int | None = None
    #: All the weights on this device, coarsely rounded: they decide what stays in cache between runs.
    resident_bytes: int = 0
    #: On the terms of a GPU's model, by name.
    term_factors: tuple[tuple[str, float], ...] = ()


class Timing(NamedTuple):
    """One execution of one kernel."""

    time_s: float
    compute_s: float
    memory_s: float
    #: "compute", "memory" or "launch"; "none" where it takes no time.
    bound: str
    #: Host time to issue it. The host runs ahead on a lane of its own.
    issue_s: float = 0.0
    caveats: tuple[Caveat, ...] = ()
    #: The host issues nothing more until it has ended.
    stalls_host: bool = False


class TimeModel(Protocol):
    """Built from a Device and Conditions. It never sees an operator's name."""

    #: Once a run, besides the kernels.
    @property
    def run_overhead_s(self) -> float: ...

    def interval(self, evidence: Evidence) -> tuple[float, float] | None:
        """Factors on the latency that bound it, from validation errors; None where there is no validation."""

    #: What the summary should say, such as that the device is uncalibrated.
    @property
    def notes(self) -> tuple[str, ...]: ...

    def time(self, work: Work) -> Timing: ...


@runtime_checkable
class StagesCopies(Protocol):
    """A time model whose host has a part in each copy to or from the device."""

    def staging_s(self, size_bytes: int, to_host: bool) -> float: ...


@runtime_checkable
class DependsOnHost(Protocol):
    """A time model whose host launches the kernels."""

    def host_spread(self, is_measured: bool) -> tuple[float, float]:
        """The factors by which the host may be faster and slower. `is_measured`: the user's `host_cpu` is."""
