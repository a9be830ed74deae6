"""PipelineEstimate: the sum of a pipeline's runs, from those of them that were estimated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from costmodel.common.json_tables import json_ready
from costmodel.common.rendering import Reported, render
from costmodel.estimator import result_rows
from costmodel.estimator.result import Estimate
from costmodel.estimator.result_rows import MemoryRow

if TYPE_CHECKING:
    import pandas as pd


class Sample(NamedTuple):
    """The little that is kept of one run's Estimate."""

    run: int
    latency_s: float
    interval_s: tuple[float, float] | None
    macs: int
    inaccurate_s: float
    time_by_bound_s: dict[str, float]
    memory: list[MemoryRow]

    @classmethod
    def of(cls, run: int, one: Estimate) -> Sample:
        inaccurate_s, memory = one.inaccurate_share * one.latency_s, one.rows("memory")
        return cls(run, one.latency_s, one.interval_s, one.macs, inaccurate_s, one.time_by_bound_s, memory)


class SampledPart(NamedTuple):
    name: str
    #: The first part that has these weights.
    weights_of: str
    samples: list[Sample]
    last: Estimate


class PartRow(NamedTuple):
    name: str
    device: str
    runs: int
    #: Of all its runs.
    time_s: float
    share: float
    first_run_s: float
    last_run_s: float
    bottleneck: str
    macs: int
    weight_bytes: int
    #: Of the part alone, in its fullest run.
    peak_memory_bytes: int
    inaccurate_share: float


@dataclass(eq=False, repr=False, kw_only=True)
class PipelineEstimate(Reported):
    """What `estimate_pipeline` returns. docs/pipelines.md lists the attributes."""

    name: str
    device_name: str
    runtime: str
    latency_s: float
    interval_s: tuple[float, float] | None
    time_by_bound_s: dict[str, float]
    bottleneck: str
    macs: int
    weight_bytes: int
    peak_memory_bytes: int
    fits: bool | None
    inaccurate_share: float
    #: By "part/node".
    inaccurate_nodes: dict[str, list[str]]
    notes: tuple[str, ...]
    #: Each part's last run.
    estimates: dict[str, Estimate]
    _rows: list[PartRow] = field(default_factory=list)

    @property
    def runs_per_s(self) -> float | None:
        """Of whole pipelines, one after another."""
        return 1 / self.latency_s if self.latency_s else None

    @cached_property
    def table(self) -> pd.DataFrame:
        return result_rows.frame(self._rows, PartRow, indexed=True)

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready, without `estimates`, each of which has a `to_dict` of its own."""
        names = [entry.name for entry in fields(self) if entry.name not in ("estimates", "_rows")]
        data = {name: getattr(self, name) for name in (*names, "runs_per_s")}
        ready: dict[str, Any] = json_ready(data | {"table": [row._asdict() for row in self._rows]})
        return ready

    def __str__(self) -> str:
        return render("text.pipeline.pipeline_text", self)

    def __repr__(self) -> str:
        marked = f", {len(self.inaccurate_nodes)} inaccurate node(s)" if self.inaccurate_nodes else ""
        return f"<PipelineEstimate of {self.name} on {self.device_name}: {self.latency_s:.4g} s{marked}>"


def summed(parts: Sequence[SampledPart]) -> PipelineEstimate:
    weighted = [pair for part in parts for pair in _weighted(part.samples)]
    latency_s = sum(runs * sample.latency_s for runs, sample in weighted)
    rows, bounds_s = [_row(part, latency_s) for part in parts], _by_bound_s(weighted)
    bands = [(runs, sample.interval_s) for runs, sample in weighted if sample.interval_s]
    low_s, high_s = (sum(runs * band[side] for runs, band in bands) for side in (0, 1))
    memories = _memories(parts)
    verdicts = {memory.fits for memory in memories}
    return PipelineEstimate(
        name=" > ".join(part.name for part in parts),
        device_name=", ".join(dict.fromkeys(row.device for row in rows)),
        runtime=", ".join(dict.fromkeys(part.last.runtime for part in parts)),
        latency_s=latency_s,
        interval_s=(low_s, high_s) if len(bands) == len(weighted) else None,
        time_by_bound_s=bounds_s,
        bottleneck=next(iter(bounds_s), "none"),
        macs=sum(row.macs for row in rows),
        weight_bytes=sum(_weights_by_owner(parts).values()),
        peak_memory_bytes=max(memory.peak_bytes for memory in memories),
        fits=False if False in verdicts else None if None in verdicts else True,
        inaccurate_share=min(sum(row.share * row.inaccurate_share for row in rows), 1.0),
        inaccurate_nodes={
            f"{part.name}/{node}": reasons
            for part in parts
            for node, reasons in part.last.inaccurate_nodes.items()
        },
        notes=tuple(_notes(parts)),
        estimates={part.name: part.last for part in parts},
        _rows=rows,
    )


def _weighted(samples: Sequence[Sample]) -> list[tuple[float, Sample]]:
    """The runs that each stands for: itself, and half of those between it and its neighbours."""
    gaps = [0, *(later.run - earlier.run - 1 for earlier, later in pairwise(samples)), 0]
    return [(1 + sum(around) / 2, sample) for around, sample in zip(pairwise(gaps), samples, strict=True)]


def _by_bound_s(weighted: Sequence[tuple[float, Sample]]) -> dict[str, float]:
    times_s: dict[str, float] = {}
    for runs, sample in weighted:
        for bound, time_s in sample.time_by_bound_s.items():
            times_s[bound] = times_s.get(bound, 0.0) + runs * time_s
    return dict(sorted(times_s.items(), key=lambda item: -item[1]))


def _row(part: SampledPart, latency_s: float) -> PartRow:
    weighted = _weighted(part.samples)
    time_s = sum(runs * sample.latency_s for runs, sample in weighted)
    inaccurate_s = sum(runs * sample.inaccurate_s for runs, sample in weighted)
    return PartRow(
        part.name,
        part.last.device_name,
        part.samples[-1].run + 1,
        time_s,
        time_s / latency_s if latency_s else 0.0,
        part.samples[0].latency_s,
        part.last.latency_s,
        next(iter(_by_bound_s(weighted)), "none"),
        sum(round(2 * runs) * sample.macs for runs, sample in weighted) // 2,
        part.last.weight_bytes,
        max(memory.peak_bytes for sample in part.samples for memory in sample.memory),
        min(inaccurate_s / time_s, 1.0) if time_s else 0.0,
    )


def _weights_by_owner(parts: Sequence[SampledPart]) -> Counter[str]:
    held: Counter[str] = Counter()
    for part in parts:
        held |= Counter({part.weights_of: part.last.weight_bytes})
    return held


def _memories(parts: Sequence[SampledPart]) -> list[MemoryRow]:
    """On each device, every part's weights stay loaded beside the activations of the one that runs."""
    weights: dict[str, Counter[str]] = {}
    rows: dict[str, list[MemoryRow]] = {}
    for part in parts:
        for row in (row for sample in part.samples for row in sample.memory):
            rows.setdefault(row.name, []).append(row)
            held = weights.setdefault(row.name, Counter())
            held[part.weights_of] = max(held[part.weights_of], row.weight_bytes)
    memories = []
    for name, own in rows.items():
        needed = weights[name].total() + max(row.activation_bytes + row.reserve_bytes for row in own)
        fullest = max(own, key=lambda row: row.activation_bytes)
        fits = None if fullest.capacity_bytes is None else needed <= fullest.capacity_bytes
        memories.append(
            fullest._replace(peak_bytes=weights[name].total() + fullest.activation_bytes, fits=fits)
        )
    return memories


def _notes(parts: Sequence[SampledPart]) -> list[str]:
    """One that holds for only some parts says which."""
    holders: dict[str, list[str]] = {}
    for part in parts:
        for note in part.last.notes:
            holders.setdefault(note, []).append(part.name)
    return [
        note if len(names) == len(parts) else f"{', '.join(names)}: {note}" for note, names in holders.items()
    ]
