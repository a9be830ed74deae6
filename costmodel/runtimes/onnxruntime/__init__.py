"""Which kernels onnxruntime runs for a graph, predicted without importing it."""

from costmodel.hardware.spec import Device
from costmodel.runtimes.gpu_runtime import reserve_bytes
from costmodel.runtimes.kernel import Runtime
from costmodel.runtimes.onnxruntime.pipeline import lower
from costmodel.runtimes.onnxruntime.providers import provider_of
from costmodel.timing.model import Evidence, Host


def _reserve_bytes(device: Device, weight_bytes: int, activation_bytes: int) -> int:
    """The arena doubles each time it grows, so it may hold as much again as the activations need."""
    return reserve_bytes(device, activation_bytes, slack=1.0)


def _notes(device: Device) -> tuple[str, ...]:
    provider = provider_of(device)
    if provider.cuda:
        return ("onnxruntime's CUDA provider is modelled from its optimiser's rules, and is not validated.",)
    return () if provider.x86 else ("onnxruntime's choice of kernels is validated on x86-64, not on Arm.",)


RUNTIME = Runtime(lower, _reserve_bytes, _notes, Host(0.5), True, {"cpu": Evidence.MODELS})
