"""What a notebook shows of a Device."""

import pandas as pd

from costmodel.common.units import count, plural, size
from costmodel.hardware.spec import Device
from costmodel.reports.overviews.parts import Fact, Overview


def device_overview(device: Device) -> Overview:
    conditions = [
        device.kind,
        device.architecture,
        device.compute_capability and f"compute capability {device.compute_capability}",
        device.sms and f"{device.sms} SMs",
        device.cores and plural(device.cores, "core"),
        device.clock_mhz and f"{device.clock_mhz:.0f} MHz",
        device.vector_bits and f"{device.vector_bits}-bit vectors",
        device.power_w and f"{device.power_w:g} W",
    ]
    facts = [
        Fact("Memory", size(device.memory_bytes) if device.memory_bytes else "not given"),
        Fact("Bandwidth", f"{count(device.bandwidth_bytes_s)}B/s"),
        Fact("Fitted values", "none of its own" if device.fitted is None else "its own"),
    ]
    if device.refined:
        facts.append(Fact("Refined", f"{len(device.refined.changes)} terms changed", device.refined.source))
    peaks = pd.DataFrame({"dtype": list(device.peak_tflops), "peak_flops_per_s": device.peak_tflops.values()})
    peaks["peak_flops_per_s"] *= 1e12
    # The intensity above which a kernel is bound by compute, not memory.
    peaks["FLOPs a byte at the ridge"] = peaks["peak_flops_per_s"] / device.bandwidth_bytes_s
    return Overview(
        title=f"{device.name}: {device.title}" if device.title else device.name,
        conditions=", ".join(map(str, filter(None, conditions))),
        facts=facts,
        notes=[*filter(None, [device.notes]), *(f"Checked against {s.title}." for s in device.sources)],
        problems={},
        tables={"Peaks": peaks},
    )
