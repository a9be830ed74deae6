"""What every time model is told, and what it answers."""

from typing import NamedTuple, Protocol

from costmodel.common.caveats import Caveat
from costmodel.ir.work import Work


class Conditions(NamedTuple):
    """What a kernel's time depends on besides its work and the device."""

    runtime: str
    #: None: the spec's.
    threads: int | None = None
    #: All the weights on this device, coarsely rounded: they decide what stays in cache between runs.
    resident_bytes: int = 0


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


class TimeModel(Protocol):
    """Built from a Device and Conditions. It never sees an operator's name."""

    #: Once a run, besides the kernels.
    @property
    def run_overhead_s(self) -> float: ...

    #: Factors on the latency that bound it, from validation errors; None where there is no validation.
    @property
    def interval(self) -> tuple[float, float] | None: ...

    #: What the summary should say, such as that the device is uncalibrated.
    @property
    def notes(self) -> tuple[str, ...]: ...

    def time(self, work: Work) -> Timing: ...
