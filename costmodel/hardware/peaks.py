"""Which arithmetic a device has, and at what rate a type really runs on it."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from costmodel.common.caveats import Caveat, Reason

if TYPE_CHECKING:
    from costmodel.hardware.spec import Device

#: The keys of `[peak_tflops]`, widest first. `float32_matrix` is for matrix units with true float32 (CDNA).
PEAK_NAMES = (
    "float64",
    "float32",
    "float32_matrix",
    "tf32",
    "bfloat16",
    "float16",
    "float8",
    "int8",
    "float4",
    "int4",
)
SPELLINGS = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8",
    "fp4": "float4",
}

_PRICED_AS = {"int2": "int4", "float6": "float8", "complex128": "float64"}

#: The first CUDA compute capability with matrix arithmetic in each type.
_FIRST_CAPABILITY = {
    "float16": (5, 3),
    "int8": (6, 1),
    "int4": (7, 5),
    "tf32": (8, 0),
    "bfloat16": (8, 0),
    "float8": (8, 9),
    "float4": (10, 0),
}
#: GP102 to GP108 run float16 at 1/64 of float32, so libraries convert instead.
_TOKEN_FLOAT16 = (6, 1)
_FIRST_TENSOR_CORES = (7, 0)
#: A tensor core's rate in each type over its float16 rate, for specs that leave a type out.
_OVER_FLOAT16 = {"tf32": 0.5, "bfloat16": 1.0, "float8": 2.0, "int8": 2.0, "float4": 4.0}
#: What a library computes in when the hardware lacks a type.
_NEXT_WIDER = {
    "float4": "float8",
    "int4": "int8",
    "float8": "float16",
    "int8": "float16",
    "float16": "float32",
    "bfloat16": "float32",
    "tf32": "float32",
    "float64": "float32",
}
#: Instructions that do four 8-bit multiply-adds in each 32-bit lane.
_DOT_PRODUCT_FEATURES = frozenset({"avx512_vnni", "avx_vnni", "dotprod"})


class Peak(NamedTuple):
    flops_per_s: float
    #: The type that the arithmetic really runs in, as `[peak_tflops]` names it.
    dtype: str
    #: None where that is the type asked for.
    caveat: Caveat | None = None


@lru_cache
def peak_name(dtype: str) -> str:
    """The `[peak_tflops]` key that prices a tensor dtype. Indices and masks share float32's units."""
    name = re.sub(r"^u|e\dm\d.*", "", dtype)
    return name if name in PEAK_NAMES else _PRICED_AS.get(name, "float32")


def has_tensor_cores(device: Device) -> bool:
    if capability := device.cuda_capability:
        return capability >= _FIRST_TENSOR_CORES
    peaks = device.peak_tflops
    return device.sms is not None and peaks.get("float16", 0) > 2.5 * peaks.get("float32", 0)


def peak(device: Device, dtype: str, matrix: bool) -> Peak:
    wanted = peak_name(dtype)
    if not matrix:
        wanted = _vector_type(device, wanted)
    used = wanted
    while (tflops := _native_tflops(device, used)) is None:
        used = _NEXT_WIDER.get(used) or next(name for name in PEAK_NAMES if _native_tflops(device, name))
    if matrix and used == "float32":
        tflops = device.peak_tflops.get("float32_matrix", tflops)
    caveat = _fallback_caveat(device, wanted, used) if matrix and used != wanted else None
    return Peak(tflops * 1e12, used, caveat)


def _vector_type(device: Device, name: str) -> str:
    """Narrow peaks belong to matrix units and dot products: other kernels widen to float32."""
    if name == "tf32":
        return "float32"
    if name == "float64" or (device.sms is None and device.cores is None and not device.compute_capability):
        return name
    return name if name == "float16" and not has_tensor_cores(device) else "float32"


def _ruled_out(device: Device, name: str) -> bool:
    capability = device.cuda_capability
    if capability is None:
        return False
    return capability < _FIRST_CAPABILITY.get(name, (0, 0)) or (name, capability) == (
        "float16",
        _TOKEN_FLOAT16,
    )


def _native_tflops(device: Device, name: str) -> float | None:
    """The listed rate, or else the one that follows from the architecture."""
    peaks = device.peak_tflops
    if _ruled_out(device, name):
        return None
    if name in peaks:
        return peaks[name]
    capability = device.cuda_capability
    if capability and capability >= _FIRST_TENSOR_CORES and name in _OVER_FLOAT16 and "float16" in peaks:
        return peaks["float16"] * _OVER_FLOAT16[name]
    ratio = _over_float32(device, name)
    return peaks["float32"] * ratio if ratio and "float32" in peaks else None


def _over_float32(device: Device, name: str) -> float | None:
    capability = device.cuda_capability
    if name == "float64" and capability:
        data_centre_die = capability[1] == 0 and 6 <= capability[0] <= 10
        return 1 / 2 if data_centre_die else 1 / 32 if capability < (8, 0) else 1 / 64
    if device.cores is None:
        return None
    int8 = 4.0 if _DOT_PRODUCT_FEATURES.intersection(device.isa) else 2.0
    return {"float64": 0.5, "int8": int8, "float16": 2.0 if "fp16" in device.isa else None}.get(name)


def _fallback_caveat(device: Device, wanted: str, used: str) -> Caveat:
    if _ruled_out(device, wanted):
        cause = f"{device.name} (compute capability {device.compute_capability}) has no {wanted} arithmetic"
        fix = f'dtype="{used}", or a newer device'
    else:
        cause = f"the spec of {device.name} has no {wanted} peak"
        fix = f'dtype="{used}", or add {wanted} to its [peak_tflops]'
    return Caveat(Reason.UNSUPPORTED_DTYPE, f"{cause}, so it is priced as {used}", fix)
