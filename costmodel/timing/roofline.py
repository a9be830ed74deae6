"""Time models with two terms, compute and memory: the pure roofline, and the user's own."""

from collections.abc import Callable
from math import inf

from costmodel.common.caveats import Caveat
from costmodel.common.errors import OptionError
from costmodel.hardware.spec import Device
from costmodel.ir.work import OpCost, Work
from costmodel.timing.model import Conditions, Evidence, Timing

#: From one kernel's cost to its (compute, memory) seconds.
OpEstimator = Callable[[OpCost, Device], tuple[float, float]]
#: It is no lower bound on the model, as a runtime that fuses more has less to move.
AT_PEAKS = "Each kernel is timed on a roofline at datasheet peaks, which real kernels do not reach."


def bound_of(compute_s: float, memory_s: float, launch_s: float) -> str:
    """Which of the three is longest."""
    if memory_s >= compute_s and memory_s >= launch_s:
        return "memory"
    return "launch" if launch_s >= compute_s else "compute"


def _combined(compute_s: float, memory_s: float, overlap: float, caveat: Caveat | None = None) -> Timing:
    time_s = max(compute_s, memory_s) + (1 - overlap) * min(compute_s, memory_s)
    bound = "none" if not time_s else "compute" if compute_s >= memory_s else "memory"
    return Timing(time_s, compute_s, memory_s, bound, 0.0, (caveat,) if caveat else ())


def stated_timing(time_s: float) -> Timing:
    return _combined(time_s, 0.0, overlap=1.0)


class Roofline:
    run_overhead_s = 0.0
    notes = (AT_PEAKS,)

    def __init__(self, device: Device, conditions: Conditions) -> None:
        self._device = device
        threads, cores = conditions.threads, device.cores
        self._share = min(threads / cores, 1.0) if threads and cores else 1.0

    def interval(self, evidence: Evidence) -> None:
        return None

    def time(self, work: Work) -> Timing:
        device = self._device
        on_matrix_units = work.matrix_flops
        matrix, vector = device.peak(work.dtype, matrix=True), device.peak(work.dtype, matrix=False)
        compute_s = on_matrix_units / matrix.flops_per_s + (work.flops - on_matrix_units) / vector.flops_per_s
        memory_s = work.bytes / device.bandwidth_bytes_s
        caveat = matrix.caveat if on_matrix_units else None
        return _combined(compute_s / self._share, memory_s, device.overlap, caveat)


class UserModel:
    run_overhead_s = 0.0
    notes = ("Kernel times come from the op_estimator that was given.",)

    def __init__(self, device: Device, op_estimator: OpEstimator) -> None:
        self._device = device
        self._op_estimator = op_estimator

    def interval(self, evidence: Evidence) -> None:
        return None

    def time(self, work: Work, op: str | None = None, name: str | None = None) -> Timing:
        cost = OpCost(work.macs, work.flops, work.bytes, None, work.dtype, op, name)
        answer = self._op_estimator(cost, self._device)
        try:
            compute_s, memory_s = map(float, answer)
        except (TypeError, ValueError):
            compute_s = memory_s = inf
        if not (0 <= compute_s < inf and 0 <= memory_s < inf):
            raise OptionError(
                f"op_estimator must return finite (compute_s, memory_s), 0 or more, not {answer!r:.60}."
            )
        return _combined(compute_s, memory_s, self._device.overlap)
