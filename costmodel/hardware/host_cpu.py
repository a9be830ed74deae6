"""The CPU that launches a GPU's kernels, as its time for that over the reference host's."""

from numbers import Real
from os import PathLike
from typing import NamedTuple

from costmodel.common.errors import OptionError
from costmodel.hardware import catalog
from costmodel.hardware.cpu_fit import CpuFit
from costmodel.hardware.gpu_facts import gpu_facts
from costmodel.hardware.spec import Device

_LEAST, _MOST = 0.01, 100.0


class HostCpu(NamedTuple):
    slowness: float
    #: None: the user gave the number.
    name: str | None = None
    #: False: it follows from the clock alone.
    is_measured: bool = True


def read_host_cpu(given: object) -> HostCpu | None:
    """From the `host_cpu` option: a CPU device, or the number itself."""
    if given is None:
        return None
    if isinstance(given, Device | str | PathLike):
        return _of_device(catalog.device(given))
    if isinstance(given, bool) or not isinstance(given, Real) or not _LEAST <= float(given) <= _MOST:
        raise OptionError(
            f"host_cpu must be a CPU device, or its launch time over the reference host's (from {_LEAST:g} "
            f"to {_MOST:g}), not {given!r:.60}."
        )
    return HostCpu(float(given))


def _of_device(cpu: Device) -> HostCpu:
    reference = gpu_facts().reference_host
    if cpu.kind != "cpu":
        raise OptionError(f"host_cpu must be a CPU, and {cpu.name} is of kind {cpu.kind!r}.")
    if isinstance(cpu.fitted, CpuFit) and cpu.fitted.dispatch_us:
        return HostCpu(cpu.fitted.dispatch_us / reference.dispatch_us, cpu.name)
    if cpu.clock_mhz is None:
        raise OptionError(f"host_cpu: the spec of {cpu.name} has no clock_mhz. Add it, or give a number.")
    return HostCpu(reference.clock_mhz / cpu.clock_mhz, cpu.name, is_measured=False)
