"""Eager PyTorch on a GPU: a kernel for each call, and none for a view."""

from costmodel.hardware.spec import Device
from costmodel.runtimes.gpu_runtime import gpu_notes, reserve_bytes
from costmodel.runtimes.kernel import Kernel, Region, Runtime, Target
from costmodel.runtimes.pytorch.dispatch import Style
from costmodel.runtimes.pytorch.eager import lower_calls
from costmodel.runtimes.pytorch.idioms import is_decomposed_sdpa
from costmodel.timing.model import Evidence, Host

#: The caching allocator's blocks are rounded up, and kept when they are freed.
ALLOCATOR_SLACK = 0.2


def _lower(region: Region, target: Target) -> list[Kernel]:
    channels_last = target.layout == "channels_last"
    return lower_calls(region, target, Style(channels_last, channels_last), is_decomposed_sdpa)


def _reserve(device: Device, weight_bytes: int, activation_bytes: int) -> int:
    return reserve_bytes(device, activation_bytes, ALLOCATOR_SLACK)


RUNTIME = Runtime(
    _lower,
    _reserve,
    lambda device: gpu_notes("pytorch", device),
    Host(1.0, interprets=True),
    False,
    {"gpu": Evidence.MODELS},
)
