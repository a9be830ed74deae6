"""The kernels that only training runs, where PyTorch's and cuDNN's stay well below a GPU's bandwidth."""

from math import prod

from costmodel.common.rounding import ceil_div
from costmodel.hardware.backward_fit import BackwardFit
from costmodel.hardware.gpu_facts import gpu_facts
from costmodel.hardware.spec import Device
from costmodel.ir.work import Trait, Work
from costmodel.timing.gpu.launch import slower
from costmodel.timing.model import Timing

_WARP = 32


def slow_loop(work: Work, device: Device) -> tuple[str, float] | None:
    """A term of BackwardFit, and the seconds that each of its cycles adds up to on the busiest SM."""
    traits, sms = work.traits, device.sms
    if not sms or Trait.GENERATED in traits:
        return None
    cycle_s = 1e-6 / (device.clock_mhz or gpu_facts().cards.usual_clock_mhz)
    if (conv := work.conv) and 1 < conv.groups == conv.in_channels and Trait.IMAGE_GRADIENT in traits:
        taps = conv.batch * conv.out_channels * prod(conv.output) * prod(conv.kernel)
        return "depthwise_tap_cycles", cycle_s * taps / sms
    if not work.row or not work.elements or Trait.CHANNELS_LAST in traits:
        return None
    sums = work.elements // work.row
    if Trait.CHANNEL_SUMS in traits:
        return "channel_sum_cycles", cycle_s * work.elements / min(sums, sms)
    if Trait.COLUMN_SUMS in traits:
        return "column_sum_cycles", cycle_s * work.elements / min(ceil_div(sums, _WARP), sms)
    return None


def retimed(work: Work, timing: Timing, device: Device, fit: BackwardFit) -> Timing:
    """`timing` is that of a kernel which keeps every SM busy."""
    if (loop := slow_loop(work, device)) is None:
        return timing
    loop_s = getattr(fit, loop[0]) * loop[1]
    bound = "compute" if loop_s > timing.time_s else timing.bound
    times_s = slower(timing.time_s, loop_s), max(timing.compute_s, loop_s)
    return timing._replace(time_s=times_s[0], compute_s=times_s[1], bound=bound)
