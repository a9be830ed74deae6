"""The facts of the machine that this runs on, as a spec."""

import contextlib
import platform
from pathlib import Path

from costmodel.common.extras import require
from costmodel.hardware.spec import Device
from costmodel.measuring.cpu_facts import cpu_facts, sysctl
from costmodel.measuring.this_machine import usable_processors

_CGROUP = Path("/sys/fs/cgroup")
#: Until they are measured: a clock, and a bandwidth for each core.
_USUAL_CLOCK_MHZ = 2500.0
_USUAL_CORE_GB_S = 15.0


def free_memory_bytes() -> int:
    free = int(require("psutil", "measure").virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):
        # Of a container's usage, only anonymous memory cannot be given back.
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(usage.get("anon", 0)))
    return free


def host_device(name: str, least_cores: int = 1) -> Device:
    """The peak and bandwidth are first guesses: two multiply-add units a core."""
    psutil = require("psutil", "measure")
    processors, facts = usable_processors(), cpu_facts()
    cores = max(min(psutil.cpu_count(logical=False) or processors, processors), least_cores)
    clock_mhz = _clock_mhz()
    return Device(
        name=name,
        title=_cpu_name(),
        kind="cpu",
        architecture=platform.machine() or None,
        cores=cores,
        clock_mhz=clock_mhz,
        memory_gib=round(psutil.virtual_memory().total / 2**30, 1),
        memory_bandwidth_gb_s=_USUAL_CORE_GB_S * cores,
        peak_tflops={
            "float32": cores * (clock_mhz or _USUAL_CLOCK_MHZ) * 1e-6 * 4 * facts["vector_bits"] / 32
        },
        **facts,
    )


def _clock_mhz() -> float | None:
    with contextlib.suppress(AttributeError, OSError, NotImplementedError, RuntimeError):
        frequency = require("psutil", "measure").cpu_freq()
        return float(round(frequency.max or frequency.current)) or None
    return None


def _cpu_name() -> str:
    if platform.system() == "Darwin":
        return sysctl("machdep.cpu.brand_string")
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
