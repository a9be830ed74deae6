"""The time model of a GPU under one runtime."""

from functools import lru_cache
from math import sqrt

from costmodel.common.caveats import Caveat
from costmodel.hardware.gpu_fit import GpuFit, Spreads
from costmodel.hardware.gpu_migration import WITHOUT_SUCCESSOR
from costmodel.hardware.spec import Device
from costmodel.ir.work import Work
from costmodel.timing.gpu.attention import AttentionKernel, attention_caveats, attention_kernel
from costmodel.timing.gpu.card import MICROSECOND, Arithmetic, Card, Cores, arithmetic_of, datasheet_for
from costmodel.timing.gpu.host import STAGING_TERMS, call_terms, issue_terms
from costmodel.timing.gpu.plan import Plan, plan
from costmodel.timing.gpu.terms import architecture_of, shipped_defaults, term_values
from costmodel.timing.model import Conditions, Evidence, Host, Timing
from costmodel.timing.roofline import bound_of


@lru_cache(maxsize=4096)
def _prepared(
    work: Work, cores: Cores, kernel: AttentionKernel | None, host: Host
) -> tuple[Plan, dict[str, float], bool]:
    """What like cards share: the launches, the host's terms, and whether matrix units are used."""
    return plan(work, cores, kernel), issue_terms(host, work), work.matrix_flops > 0


def kernel_spread(spreads: Spreads, fit: GpuFit | None, host: Host) -> float:
    """The factor by which the GPU's own time may be off."""
    spread = spreads.datasheet_card
    if fit:
        # Single kernels settle only part of what differs between cards.
        spread = spreads.measured_card if fit.model_rows else sqrt(spreads.measured_card * spread)
    return spread if host.interprets or host.guards else max(spread, spreads.engine)


class GpuModel:
    def __init__(self, device: Device, conditions: Conditions) -> None:
        defaults = shipped_defaults()
        self._device = device
        self._cards: dict[Arithmetic, tuple[Card, tuple[Caveat, ...]]] = {}
        self._host, self._resident_bytes = conditions.host or Host(), conditions.resident_bytes
        self._terms = term_values(device, defaults)
        for name, factor in conditions.term_factors:
            self._terms[name] *= factor
        self._fit = device.fitted if isinstance(device.fitted, GpuFit) else None
        self._known_architecture = architecture_of(device) in defaults.architectures
        self._spreads = defaults.spreads

    @property
    def run_overhead_s(self) -> float:
        return self._host_s(call_terms(self._host))

    def interval(self, evidence: Evidence) -> tuple[float, float] | None:
        if evidence is Evidence.NONE or self._spreads is None:
            return None
        spread = kernel_spread(self._spreads, self._fit, self._host)
        return 1 / spread, spread

    def host_spread(self, is_measured: bool) -> tuple[float, float]:
        if self._spreads is None:
            return 1.0, 1.0
        is_known = is_measured if self._host.slowness else self._fit and "host_slowness" in self._fit.values
        return self._spreads.known_host if is_known else self._spreads.unknown_host

    @property
    def notes(self) -> tuple[str, ...]:
        device = self._device
        notes = []
        if self._fit is None:
            source = f"{architecture_of(device)} cards" if self._known_architecture else "similar GPUs"
            notes.append(f"{device.name} has no measurements of its own: it has the defaults of {source}.")
        if absent := [fact for fact in ("clock_mhz", "l2_mib", "power_w") if getattr(device, fact) is None]:
            notes.append(
                f"The spec of {device.name} lacks {', '.join(absent)}, which the GPU model had to assume."
            )
        if unused := sorted(WITHOUT_SUCCESSOR.intersection(self._fit.values if self._fit else ())):
            notes.append(
                f"The spec of {device.name} has values of {', '.join(unused)}, which the GPU model no longer "
                "uses. Fit or calibrate it again for the best accuracy."
            )
        return tuple(notes)

    def time(self, work: Work) -> Timing:
        arithmetic = arithmetic_of(work)
        card, caveats = self._cards.get(arithmetic) or self._add_card(arithmetic)
        if kernel := attention_kernel(work, self._device):
            caveats += attention_caveats(work, kernel, card.cores)
        launches, issuing, multiplies = _prepared(work, card.cores, kernel, self._host)
        issue_s = self._host_s(issuing)
        if not launches:
            return Timing(0.0, 0.0, 0.0, "none", issue_s)
        time_s = compute_s = memory_s = latency_s = 0.0
        for launch, repeats in launches:
            whole_s, computing_s, moving_s, waiting_s = min(launch.durations(card))
            time_s += repeats * whole_s
            compute_s += repeats * computing_s
            memory_s += repeats * moving_s
            latency_s += repeats * waiting_s
        bound = bound_of(compute_s, memory_s, latency_s)
        return Timing(time_s, compute_s, memory_s, bound, issue_s, caveats if multiplies else ())

    def staging_s(self, size_bytes: int, to_host: bool) -> float:
        """The driver copies pageable memory through a pinned buffer. Results land on untouched pages."""
        return size_bytes * 1e-9 / self._terms[STAGING_TERMS[to_host]]

    def _add_card(self, arithmetic: Arithmetic) -> tuple[Card, tuple[Caveat, ...]]:
        sheet, streamed = datasheet_for(self._device, arithmetic), self._host.issue_share > 0
        card = Card(sheet, self._terms, float(self._resident_bytes), float(streamed))
        caveat = self._device.peak(arithmetic[0], matrix=True).caveat
        found = self._cards[arithmetic] = card, (caveat,) if caveat else ()
        return found

    def _host_s(self, counts: dict[str, float]) -> float:
        host_us = 0.0
        for name, count in counts.items():
            host_us += self._terms[name] * count
        return host_us * (self._host.slowness or self._terms["host_slowness"]) * MICROSECOND
