"""Changing a key of a spec by its name, in a device or in a cluster's member."""

from collections.abc import Mapping
from copy import copy
from math import prod
from typing import Any, NamedTuple, TypeVar

from costmodel.common.errors import DeviceError, suggest
from costmodel.hardware import peaks
from costmodel.hardware.cluster import Cluster, UniformCluster
from costmodel.hardware.spec import Device

Hardware = TypeVar("Hardware", bound=Device | Cluster)

_PEAKS = "peak_tflops"
_DESCRIPTIONS = ("format", "name", "title", "aliases", "notes", "sources", "fitted", "fitted_links", _PEAKS)


class SpecKey(NamedTuple):
    #: A cluster's device. None on a single device, and on several of one kind.
    member: str | None
    field: str
    #: Which of the peaks.
    dtype: str | None = None

    def device_in(self, hardware: Device | Cluster) -> Device:
        if isinstance(hardware, UniformCluster):
            return hardware.device
        return hardware.devices[self.member or ""] if isinstance(hardware, Cluster) else hardware


def spec_key(hardware: Device | Cluster, text: object) -> SpecKey:
    """From `on_chip_mib` or `peak_tflops.int8`. In a cluster, `npu.on_chip_mib` names a member's."""
    name, member = str(text).strip(), None
    if isinstance(hardware, Cluster) and not isinstance(hardware, UniformCluster):
        member = max((m for m in hardware.devices if name.startswith(f"{m}.")), key=len, default=None)
        name, member = (name[len(member) + 1 :], member) if member else (name, _sole_member(hardware, name))
    field, dot, dtype = name.lower().partition(".")
    if field == _PEAKS and (dtype := peaks.SPELLINGS.get(dtype, dtype)) in peaks.PEAK_NAMES:
        return SpecKey(member, field, dtype)
    fields = [field for field in Device.model_fields if field not in _DESCRIPTIONS]
    if dot or field not in fields:
        known = [*fields, *(f"{_PEAKS}.{dtype}" for dtype in peaks.PEAK_NAMES)]
        raise DeviceError(f"A spec has no key {name!r} to vary. {suggest(name, known)}")
    return SpecKey(member, field)


def _sole_member(cluster: Cluster, name: str) -> str:
    members = [member for member, device in cluster.devices.items() if device.kind == "accelerator"]
    if len(members := members or list(cluster.devices)) > 1:
        raise DeviceError(f"Say which of the cluster's devices is meant, as in '{members[0]}.{name}'.")
    return members[0]


def changed(hardware: Hardware, values: Mapping[str, Any]) -> Hardware:
    """A copy with these keys set. Peaks are set last, so that those given are not scaled with the units."""
    by_member: dict[str | None, dict[SpecKey, Any]] = {}
    for text, value in values.items():
        key = spec_key(hardware, text)
        by_member.setdefault(key.member, {})[key] = value
    result: Any = copy(hardware)
    for member, own in by_member.items():
        device = next(iter(own)).device_in(hardware)
        device = _rebuilt(device, {key.field: value for key, value in own.items() if not key.dtype})
        rates = {key.dtype: value for key, value in own.items() if key.dtype}
        device = device.replace(peak_tflops={**device.peak_tflops, **rates}) if rates else device
        if isinstance(hardware, UniformCluster):
            network_gb_s = None if hardware.network_is_assumed else hardware.network_gb_s
            result = Cluster.of(device, hardware.count, hardware.per_node, network_gb_s)
        elif member is None:
            result = device
        else:
            result.devices = {**result.devices, member: device}
    return result  # type: ignore[no-any-return]


def _rebuilt(device: Device, changes: Mapping[str, Any]) -> Device:
    """A spec's peaks are those of the whole chip, so they follow its cores and its clock as its arrays."""
    other = device.replace(**changes)
    pairs = [(getattr(other, key), getattr(device, key)) for key in ("sms", "cores", "clock_mhz")]
    scale = prod(new / old for new, old in pairs if new and old)
    if scale == 1 or (device.array and other.array):
        return other
    return other.replace(peak_tflops={dtype: rate * scale for dtype, rate in other.peak_tflops.items()})
