"""What an accelerator lacks runs on the cluster's CPU. Where there is none, it stays and is marked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from costmodel.common.caveats import Caveat, Reason
from costmodel.common.units import percent, plural, seconds
from costmodel.estimator.setup import DeviceSetup
from costmodel.ir.program import Program
from costmodel.ir.step import Step
from costmodel.ir.work import Kind
from costmodel.passes.precision import EIGHT_BITS

_OPERATORS_NAMED = 8


class Fallback(NamedTuple):
    #: The accelerator that it was meant for, and the CPU that runs it.
    device: str
    to: str
    reason: str


class FallbackRow(NamedTuple):
    name: str
    op: str
    device: str
    to: str
    reason: str
    #: On the CPU.
    time_s: float
    #: Of its operands to the CPU, and of its results back.
    transfer_s: float
    #: Of both, in the time of all the kernels and transfers.
    share: float


def refused_by(setup: DeviceSetup, program: Program) -> Mapping[Step, Caveat]:
    """The steps that a device cannot run. Only an accelerator refuses any."""
    if setup.device.kind != "accelerator":
        return {}
    from costmodel.runtimes.accelerator.support import refusals

    device = setup.device
    key = ("refusals", program, setup.key, device.name, device.operators, tuple(device.peak_tflops))
    return setup.cache.stage(key, lambda: refusals(program, device, setup.runtime, setup.target), len)


def fall_back(
    program: Program, placed: dict[Step, str], members: Mapping[str, DeviceSetup]
) -> dict[str, Fallback]:
    """Moves steps in `placed` to the CPU that is first by name, and returns them by node name."""
    cpu = min((name for name, setup in members.items() if setup.device.kind == "cpu"), default=None)
    refused = {name: refused_by(members[name], program) for name in set(placed.values()) if cpu}
    moved: dict[str, Fallback] = {}
    if cpu is None or not any(refused.values()):
        return moved
    for step, device in placed.items():
        source = program.producer(step.inputs[0]) if step.inputs else None
        follows = source and source.name in moved and moved[source.name].device == device
        if caveat := refused[device].get(step):
            lacks_type = caveat.reason is Reason.UNSUPPORTED_DTYPE
            moved[step.name] = Fallback(device, cpu, "type" if lacks_type else "operator")
        elif follows and members[device].target.work(step.node).kind is Kind.VIEW:
            # Or a result would cross to the accelerator only to be given another shape and sent back.
            moved[step.name] = Fallback(device, cpu, "view")
    # The conversions that a what-if made for a node go by its name, and go with it.
    placed.update({step: cpu for step in placed if step.name in moved})
    return moved


def use_own_floats(region: Program, setup: DeviceSetup) -> None:
    """The floats around 8-bit products are an accelerator's float16, and float32 to a CPU beside it."""
    if setup.device.kind == "cpu" and setup.settings.dtype in EIGHT_BITS:
        from costmodel.runtimes.onnxruntime.float16 import widen_all

        widen_all(region)


def fallback_notes(rows: Sequence[FallbackRow]) -> Iterator[str]:
    for device, cpu in dict.fromkeys((row.device, row.to) for row in rows):
        own = [row for row in rows if row.device == device]
        counts = Counter(row.op for row in own if row.reason != "view")
        times_s = {op: sum(row.time_s + row.transfer_s for row in own if row.op == op) for op in counts}
        ranked = sorted(times_s, key=lambda op: -times_s[op])
        named = [f"{counts[op]} {op} ({seconds(times_s[op])})" for op in ranked[:_OPERATORS_NAMED]]
        named += ["others"] * (len(ranked) > _OPERATORS_NAMED)
        lacks = " or ".join(sorted({row.reason for row in own} - {"view"}))
        yield (
            f"{device} lacks the {lacks} of {plural(counts.total(), 'node')}, which fall back to {cpu} and "
            f"take {percent(sum(row.share for row in own))} of the time, with "
            f"{seconds(sum(row.transfer_s for row in own))} of transfers: {', '.join(named)}."
        )


def accelerator_notes(setup: DeviceSetup) -> Iterator[str]:
    if setup.device.kind == "accelerator":
        from costmodel.runtimes.accelerator.support import spec_notes

        yield from spec_notes(setup.device, setup.runtime)
