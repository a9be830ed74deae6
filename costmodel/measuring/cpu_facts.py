"""What this machine's CPU says of its vectors and caches, under the keys of a spec."""

import contextlib
import platform
import subprocess
from pathlib import Path
from typing import Any

from costmodel.common.extras import require

_CPU_FOLDER = Path("/sys/devices/system/cpu/cpu0/cache")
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


def cpu_facts() -> dict[str, Any]:
    """A cache that the system does not tell of is left out."""
    isa, caches = _features(), _cache_bytes()
    vector_bits = next((bits for feature, bits in _VECTOR_BITS.items() if feature in isa), 128)
    units = {1: ("l1_kib", 2**10), 2: ("l2_mib", 2**20), 3: ("l3_mib", 2**20)}
    sizes = {key: caches[level] / unit for level, (key, unit) in units.items() if caches.get(level)}
    return {"vector_bits": vector_bits, "isa": isa, **sizes}


def _features() -> tuple[str, ...]:
    """numpy asks the processor itself, on every operating system."""
    found = require("numpy._core._multiarray_umath", "measure").__cpu_features__
    return tuple(ours for theirs, ours in _FEATURES.items() if found.get(theirs))


def sysctl(key: str) -> str:
    return subprocess.run(["sysctl", "-n", key], capture_output=True, text=True, check=False).stdout.strip()


def _cache_bytes() -> dict[int, int]:
    """Data caches by level. Where the system does not tell, the time model assumes usual sizes."""
    if platform.system() == "Darwin":
        return {level: int(sysctl(key) or 0) for level, key in _MACOS_CACHES.items()}
    sizes = {}
    for folder in _CPU_FOLDER.glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) * 2**10
    return sizes
