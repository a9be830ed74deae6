"""The facts of the machine that this runs on, as a spec."""

import contextlib
import os
import platform
import subprocess
from pathlib import Path

from costmodel.common.extras import require
from costmodel.hardware.spec import Device

_CPU_FOLDER = Path("/sys/devices/system/cpu/cpu0/cache")
_CGROUP = Path("/sys/fs/cgroup")
#: The specs' names for features, by numpy's.
_FEATURES = {
    "AVX": "avx",
    "AVX2": "avx2",
    "FMA3": "fma",
    "AVX512F": "avx512f",
    "AVX512VNNI": "avx512_vnni",
    "NEON": "neon",
    "ASIMDHP": "fp16",
    "ASIMDDP": "dotprod",
}
_VECTOR_BITS = {"avx512f": 512, "avx": 256}
_MACOS_CACHES = {1: "hw.l1dcachesize", 2: "hw.l2cachesize", 3: "hw.l3cachesize"}
#: Until they are measured: a clock, and a bandwidth for each core.
_USUAL_CLOCK_MHZ = 2500.0
_USUAL_CORE_GB_S = 15.0


def usable_processors() -> int:
    """Logical processors, as far as this process may run on them and its container's quota pays for them."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        count = min(count, max(quota // period, 1))
    return count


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
    processors, isa, caches = usable_processors(), _features(), _cache_bytes()
    cores = max(min(psutil.cpu_count(logical=False) or processors, processors), least_cores)
    vector_bits = next((bits for feature, bits in _VECTOR_BITS.items() if feature in isa), 128)
    clock_mhz = _clock_mhz()
    return Device(
        name=name,
        title=_cpu_name(),
        kind="cpu",
        architecture=platform.machine() or None,
        cores=cores,
        clock_mhz=clock_mhz,
        vector_bits=vector_bits,
        isa=isa,
        l1_kib=caches.get(1, 0) / 2**10 or None,
        l2_mib=caches.get(2, 0) / 2**20 or None,
        l3_mib=caches.get(3, 0) / 2**20 or None,
        memory_gib=round(psutil.virtual_memory().total / 2**30, 1),
        memory_bandwidth_gb_s=_USUAL_CORE_GB_S * cores,
        peak_tflops={"float32": cores * (clock_mhz or _USUAL_CLOCK_MHZ) * 1e-6 * 4 * vector_bits / 32},
    )


def _features() -> tuple[str, ...]:
    """numpy asks the processor itself, on every operating system."""
    found = require("numpy._core._multiarray_umath", "measure").__cpu_features__
    return tuple(ours for theirs, ours in _FEATURES.items() if found.get(theirs))


def _clock_mhz() -> float | None:
    with contextlib.suppress(AttributeError, OSError, NotImplementedError, RuntimeError):
        frequency = require("psutil", "measure").cpu_freq()
        return float(round(frequency.max or frequency.current)) or None
    return None


def _sysctl(key: str) -> str:
    return subprocess.run(["sysctl", "-n", key], capture_output=True, text=True, check=False).stdout.strip()


def _cpu_name() -> str:
    if platform.system() == "Darwin":
        return _sysctl("machdep.cpu.brand_string")
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _cache_bytes() -> dict[int, int]:
    """Data caches by level. Where the system does not tell, the time model assumes usual sizes."""
    if platform.system() == "Darwin":
        return {level: int(_sysctl(key) or 0) for level, key in _MACOS_CACHES.items()}
    sizes = {}
    for folder in _CPU_FOLDER.glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) * 2**10
    return sizes
