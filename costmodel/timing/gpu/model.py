"""The time model of a GPU under one runtime."""

from math import sqrt

from costmodel.hardware.gpu_fit import GpuFit
from costmodel.hardware.spec import Device
from costmodel.ir.work import Work
from costmodel.timing.gpu.card import Card, architecture_of, shipped_defaults, term_values
from costmodel.timing.gpu.host import call_terms, issue_terms
from costmodel.timing.gpu.launch import MICROSECOND
from costmodel.timing.gpu.plan import plan
from costmodel.timing.model import Conditions, Evidence, Host, Timing


class GpuModel:
    def __init__(self, device: Device, conditions: Conditions) -> None:
        defaults = shipped_defaults()
        self._card = Card(device)
        self._host, self._resident_bytes = conditions.host or Host(), conditions.resident_bytes
        self._terms = term_values(device, defaults)
        self._fit = device.fitted if isinstance(device.fitted, GpuFit) else None
        self._known_architecture = architecture_of(device) in defaults.architectures
        self._spreads = defaults.spreads

    @property
    def run_overhead_s(self) -> float:
        return self._host_s(call_terms(self._host))

    def interval(self, evidence: Evidence) -> tuple[float, float] | None:
        if evidence is Evidence.NONE or self._spreads is None:
            return None
        measured, spread = self._spreads.measured_card, self._spreads.datasheet_card
        if self._fit and self._fit.model_rows and evidence is Evidence.MODELS:
            spread = measured
        elif self._fit:
            # Single kernels settle only part of what differs between cards.
            spread = sqrt(measured * spread)
        return 1 / spread, spread

    @property
    def notes(self) -> tuple[str, ...]:
        device = self._card.device
        notes = []
        if self._fit is None:
            source = f"{architecture_of(device)} cards" if self._known_architecture else "similar GPUs"
            notes.append(f"{device.name} has no measurements of its own: it has the defaults of {source}.")
        if absent := [fact for fact in ("clock_mhz", "l2_mib", "power_w") if getattr(device, fact) is None]:
            notes.append(
                f"The spec of {device.name} lacks {', '.join(absent)}, which the GPU model had to assume."
            )
        return tuple(notes)

    def time(self, work: Work) -> Timing:
        launches = plan(self._card, work, self._resident_bytes)
        issue_s = self._host_s(issue_terms(self._host, work))
        if not launches:
            return Timing(0.0, 0.0, 0.0, "none", issue_s)
        time_s = compute_s = memory_s = latency_s = 0.0
        for launch, repeats in launches:
            fastest = min(launch.durations(self._terms))
            time_s += repeats * fastest.time_s
            compute_s += repeats * fastest.compute_s
            memory_s += repeats * fastest.memory_s
            latency_s += repeats * fastest.latency_s
        _, bound = max((compute_s, "compute"), (memory_s, "memory"), (latency_s, "launch"))
        caveat = self._card.unit(work.dtype).caveat if work.matrix_flops else None
        return Timing(time_s, compute_s, memory_s, bound, issue_s, (caveat,) if caveat else ())

    def _host_s(self, counts: dict[str, float]) -> float:
        host_us = sum([self._terms[name] * count for name, count in counts.items()])
        return host_us * self._terms["host_slowness"] * MICROSECOND
