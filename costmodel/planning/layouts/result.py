"""TrainingPlan: what `plan_training` returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from math import ceil, inf
from typing import TYPE_CHECKING, Any

from costmodel.common.errors import OptionError
from costmodel.common.json_tables import to_records
from costmodel.common.rendering import Reported, render
from costmodel.estimator.engine import Estimator
from costmodel.estimator.result import Estimate
from costmodel.estimator.training import MEMORY_KINDS, PHASES
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.hardware.cluster import UniformCluster
from costmodel.passes.training.options import Training
from costmodel.planning.executors import pack, unpack
from costmodel.planning.layouts.choices import SETTINGS, SPLIT, options_of
from costmodel.planning.layouts.search import Trial

if TYPE_CHECKING:
    import pandas as pd

_SEARCHED = (*SPLIT, "zero", "virtual_stages", "sequence_parallel", "micro_batch", "recompute")
_FIGURES = (
    *("latency_s", "samples_per_s", "tokens_per_s", "days", "device_hours", "cost", "mfu"),
    *("peak_memory_bytes", "reserved_memory_bytes", "near_memory_limit", "inaccurate_share"),
    *(f"{phase}_s" for phase in PHASES),
    *(f"{kind}_bytes" for kind in MEMORY_KINDS),
)
_SECONDS_AN_HOUR, _HOURS_A_DAY = 3600, 24


@dataclass(eq=False, repr=False, kw_only=True)
class TrainingPlan(Reported):
    """docs/training.md lists every attribute and column."""

    #: The graph's.
    name: str
    cluster: UniformCluster
    batch: int
    training: Training
    #: In the whole run. None: its length was not given.
    samples: float | None
    tokens_per_sample: int | None
    #: Of one device an hour.
    price: float | None
    #: Ctrl-C cut the search short.
    interrupted: bool
    _options: Mapping[str, Any]
    _trials: Sequence[Trial]
    _graph: CheckedGraph
    _notes: Sequence[str]

    @property
    def steps(self) -> int | None:
        """In the whole run."""
        return ceil(self.samples / self.batch) if self.samples else None

    @cached_property
    def _fitting(self) -> list[Trial]:
        """Of equally fast ones, the one with the most room comes first."""
        fitting = [trial for trial in self._trials if not trial.reason]
        return sorted(fitting, key=lambda trial: (trial.latency_s, trial.figures["peak_memory_bytes"]))

    @cached_property
    def _rejected(self) -> list[Trial]:
        rejected = [trial for trial in self._trials if trial.reason]
        return sorted(rejected, key=lambda trial: trial.excess_bytes or inf)

    @cached_property
    def table(self) -> pd.DataFrame:
        """The layouts that fit, the fastest first."""
        rows = [{**trial.choice, **trial.figures, **self._totals(trial.latency_s)} for trial in self._fitting]
        absent = {name for name, total in self._totals(1.0).items() if total is None}
        return self._frame(rows, [name for name in _FIGURES if name not in absent])

    @cached_property
    def rejected(self) -> pd.DataFrame:
        """The others that were tried, each with its reason. Those that come nearest to fitting are first."""
        rows = [
            {
                **trial.choice,
                **trial.figures,
                "excess_bytes": trial.excess_bytes or None,
                "reason": trial.reason,
            }
            for trial in self._rejected
        ]
        table = self._frame(rows, ["latency_s", "peak_memory_bytes", "excess_bytes", "reason"])
        # A refused split has no other settings.
        counts = ["zero", "virtual_stages", "micro_batch", "peak_memory_bytes", "excess_bytes"]
        return table.astype({name: "Int64" for name in counts if not table[name].gt(2**62).any()})

    def options(self, row: int = 0) -> dict[str, Any]:
        """With these, `estimate(graph, cluster, **options)` gives that row of the table."""
        if not self._fitting:
            raise OptionError("No layout fits. The plan's `rejected` has the reasons.")
        if not -len(self._fitting) <= row < len(self._fitting):
            raise OptionError(f"The plan's table has {len(self._fitting)} rows, so it has no row {row}.")
        return self._options_of(self._fitting[row])

    def estimate(self, row: int = 0) -> Estimate:
        """One row of the table in full, with its kernels and its timeline."""
        return self._estimator.estimate(self._graph, **self.options(row))

    @cached_property
    def _estimator(self) -> Estimator:
        return Estimator(self.cluster)

    @cached_property
    def _foremost(self) -> Estimate | None:
        """The fastest that fits, or else the nearest to fitting."""
        estimated = [trial for trial in (*self._fitting[:1], *self._rejected[:1]) if trial.figures]
        return self._estimator.estimate(self._graph, **self._options_of(estimated[0])) if estimated else None

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """The search's own, and those of the fastest layout."""
        return (*self._own_notes(), *(self._foremost.notes if self._foremost else ()))

    def _own_notes(self) -> Iterator[str]:
        yield from self._notes
        if self.price is not None and not self.steps:
            yield "A cost needs the length of the run, as tokens= or samples=."
        if self.steps:
            yield "The run is its steps alone, without evaluation, checkpoints, restarts or waits for data."

    def _options_of(self, trial: Trial) -> dict[str, Any]:
        return {**self._options, "batch": self.batch, **options_of(trial.choice, self.training)}

    def _totals(self, latency_s: float) -> dict[str, float | None]:
        hours = self.steps and self.steps * latency_s / _SECONDS_AN_HOUR
        device_hours = hours and hours * self.cluster.count
        return {
            "tokens_per_s": self.tokens_per_sample and self.tokens_per_sample * self.batch / latency_s,
            "days": hours and hours / _HOURS_A_DAY,
            "device_hours": device_hours,
            "cost": None if device_hours is None or self.price is None else device_hours * self.price,
        }

    def _frame(self, rows: list[dict[str, Any]], figures: Sequence[str]) -> pd.DataFrame:
        import pandas as pd

        given = [name for name in SETTINGS if any(name in trial.choice for trial in self._trials[:1])]
        return pd.DataFrame(rows, columns=[*dict.fromkeys([*_SEARCHED, *given]), *figures])

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready: a table is a list of rows."""
        pod, foremost = self.cluster, self._foremost
        names = ("name", "batch", "samples", "tokens_per_sample", "steps", "price", "interrupted")
        return {name: getattr(self, name) for name in names} | {
            "device_name": pod.device.name,
            "devices": pod.count,
            "per_node": pod.per_node,
            "network_gb_s": pod.network_gb_s if pod.count > pod.per_node else None,
            "training": self.training.to_dict(),
            "conditions": render("text.training_plan.conditions", self, foremost),
            "warnings": render("text.advice.warning_lines", foremost).splitlines() if foremost else [],
            "interval_s": list(band)
            if self._fitting and foremost and (band := foremost.interval_s)
            else None,
            "notes": list(self.notes),
            "table": to_records(self.table),
            "rejected": to_records(self.rejected),
        }

    def __getstate__(self) -> dict[str, Any]:
        """With the graph as a worker gets it, without its weights."""
        return {f.name: getattr(self, f.name) for f in fields(self)} | {"_graph": pack(self._graph).data}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _graph=unpack(state["_graph"]))

    def __str__(self) -> str:
        return render("text.training_plan.plan_text", self.to_dict())

    __repr__ = __str__
