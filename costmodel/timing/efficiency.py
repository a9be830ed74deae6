"""A refined roofline: each kind of work reaches a share of the peaks, and a kernel costs a launch."""

from costmodel.hardware.refinement import DEPTHWISE, Refinement
from costmodel.hardware.spec import Device
from costmodel.ir.work import Kind, Work
from costmodel.timing.model import Evidence, TimeModel, Timing
from costmodel.timing.roofline import bound_of


def kind_of_work(work: Work) -> str:
    conv = work.conv
    return DEPTHWISE if work.kind is Kind.CONV and conv and conv.groups == conv.in_channels > 1 else work.kind


class AtEfficiency:
    notes = ("This is a roofline with measured efficiencies. It knows nothing of caches or kernels' shapes.",)

    def __init__(self, at_peak: TimeModel, device: Device, refined: Refinement) -> None:
        self._at_peak, self._overlap, self._refined = at_peak, device.overlap, refined
        self._launch_s = 1e-6 * (refined.launch_us or device.launch_us or 0.0)

    @property
    def run_overhead_s(self) -> float:
        return self._at_peak.run_overhead_s

    def interval(self, evidence: Evidence) -> None:
        return None

    def time(self, work: Work) -> Timing:
        ideal, refined, kind = self._at_peak.time(work), self._refined, kind_of_work(work)
        if not ideal.time_s:
            return ideal
        compute_s = ideal.compute_s / refined.compute_efficiency.get(kind, 1.0)
        memory_s = ideal.memory_s / refined.memory_efficiency.get(kind, 1.0)
        launch_s = self._launch_s
        time_s = launch_s + max(compute_s, memory_s) + (1 - self._overlap) * min(compute_s, memory_s)
        bound = bound_of(compute_s, memory_s, launch_s)
        return ideal._replace(time_s=time_s, compute_s=compute_s, memory_s=memory_s, bound=bound)
