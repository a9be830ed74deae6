"""Comparison: what `compare` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import nan
from typing import TYPE_CHECKING, Any, NamedTuple

from costmodel.common.errors import OptionError
from costmodel.common.json_tables import from_records, json_ready, to_records, tupled
from costmodel.common.rendering import Reported, render
from costmodel.estimator.kernel_tables import NO_MODULE
from costmodel.profiles.kernel_names import SUBGRAPH_OPS

if TYPE_CHECKING:
    import pandas as pd

    from costmodel.estimator.result import Estimate
    from costmodel.profiles.profile import Profile

#: Below a femtosecond, what is left of a difference is rounding.
_DIGITS = 15
#: How a row may be matched, from the finest to the coarsest.
LEVELS = {"node": "node", "module": "module", "shape": "op and shape", "op": "op type"}
_FIGURES = (
    *("kind", "basis", "predicted_s", "measured_s", "gap_s", "error", "speedup", "memory_change_bytes"),
    *("within_interval", "level", "matched_share", "share_by_level", "gap_parts_s"),
)


class Side(NamedTuple):
    """What a Comparison keeps of an Estimate or a Profile."""

    name: str
    #: "estimate", or a Profile's source.
    source: str
    device_name: str | None
    runtime: str | None
    dtype: str | None
    weight_dtype: str | None
    layout: str | None
    threads: int | None
    dims: dict[str, int]
    latency_s: float | None
    #: Less the time that kernels wait for the host.
    kernel_sum_s: float
    interval_s: tuple[float, float] | None
    peak_memory_bytes: int | None
    macs: int | None = None
    parameters: int | None = None
    #: All that an estimate says of how it runs. None for a profile, and in an older report.
    conditions: str | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class Comparison(Reported):
    """An estimate against a measurement, or either against a baseline of its own kind."""

    subject: Side
    #: The measurement, or the baseline.
    reference: Side
    #: A row for each group of kernels that do the same work; for two estimates, a row a node.
    #: `level` says how a row was matched, and is "" where only one side has it.
    table: pd.DataFrame
    notes: tuple[str, ...] = ()
    #: Of a prediction that was not read from a report, for `refine`.
    _results: tuple[Estimate, Profile] | None = None

    @property
    def kind(self) -> str:
        """One of "prediction" (an estimate against a profile), "estimates" and "profiles"."""
        return kind_of_sides(self.subject, self.reference)

    @property
    def time_columns(self) -> tuple[str, str]:
        """The table's columns for the subject's time and the reference's."""
        return TIME_COLUMNS[self.kind]

    @property
    def basis(self) -> str:
        """Like against like: "latency" where both sides have an end-to-end time, else "kernels"."""
        return "kernels" if None in (self.subject.latency_s, self.reference.latency_s) else "latency"

    @property
    def predicted_s(self) -> float:
        """The subject's time, on the `basis`."""
        return self._total_s(self.subject)

    @property
    def measured_s(self) -> float:
        """The reference's."""
        return self._total_s(self.reference)

    @property
    def gap_s(self) -> float:
        return self.predicted_s - self.measured_s

    @property
    def error(self) -> float:
        """Signed: 0.1 means that the subject takes 10% longer than the reference."""
        return self.gap_s / self.measured_s if self.measured_s else nan

    @property
    def speedup(self) -> float:
        """How many times as fast the subject is."""
        return self.measured_s / self.predicted_s if self.predicted_s else nan

    @property
    def memory_change_bytes(self) -> int | None:
        """Of the peak, for two estimates. Negative where the subject needs less."""
        after, before = self.subject.peak_memory_bytes, self.reference.peak_memory_bytes
        return None if after is None or before is None else after - before

    @property
    def within_interval(self) -> bool | None:
        """Whether the measured latency lies in the estimate's `interval_s`."""
        band = self.subject.interval_s
        if band is None or (self.kind, self.basis) != ("prediction", "latency"):
            return None
        return band[0] <= self.measured_s <= band[1]

    @property
    def share_by_level(self) -> dict[str, float]:
        """The share of the reference's kernel time that was matched at each of `LEVELS`."""
        times_s = self.table[self.time_columns[1]]
        # A profiler that counts whole microseconds can give every kernel a time of 0.
        weights = times_s.fillna(0.0) if times_s.sum() else times_s.notna()
        sums = weights.groupby(self.table["level"]).sum()
        return {level: float(sums[level] / sums.sum()) for level in LEVELS if sums.get(level)}

    @property
    def matched_share(self) -> float:
        return min(sum(self.share_by_level.values(), 0.0), 1.0)

    @property
    def level(self) -> str:
        """The level at which most time was matched, or "none"."""
        shares = self.share_by_level
        return max(shares, key=shares.__getitem__, default="none")

    @property
    def gap_parts_s(self) -> dict[str, float]:
        """`gap_s` as the sum of "kernel_error", "unmatched_kernels" and "between_kernels"."""
        kernels = self._kernel_rows()
        gaps_s, matched = kernels["gap_s"], kernels["level"] != ""
        return {
            "kernel_error": float(gaps_s[matched].sum()),
            "unmatched_kernels": float(gaps_s[~matched].sum()),
            "between_kernels": round(self.gap_s - float(gaps_s.sum()), _DIGITS) + 0.0,
        }

    def worst(self, count: int = 10) -> pd.DataFrame:
        """The rows with the largest gaps, of either sign."""
        return _largest_first(self._kernel_rows()).head(count)

    def by_op(self) -> pd.DataFrame:
        """A row an operator, the largest gap first."""
        return self._totals(["op"])

    def by_shape(self) -> pd.DataFrame:
        """A row for each operator and set of input shapes, the largest gap first."""
        return self._totals(["op", "input_shapes"]).reset_index()

    def by_module(self) -> pd.DataFrame:
        """For two estimates: a row a module, with the time of its own nodes, the largest gap first."""
        if self.kind != "estimates":
            raise OptionError("Only a comparison of two estimates has modules. Use by_op() or by_shape().")
        # A report that was saved without modules has none.
        modules = self.table.reindex(columns=["module"])["module"].fillna("").astype(str)
        return self._totals([modules.replace("", NO_MODULE)])

    def _kernel_rows(self) -> pd.DataFrame:
        """What an If or a Loop takes beyond its body's kernels is time between those."""
        return self.table[~self.table["op"].isin(SUBGRAPH_OPS)]

    def _totals(self, keys: list[Any]) -> pd.DataFrame:
        groups = self.table.groupby(keys)
        totals = groups[list(self.time_columns)].sum(min_count=1)
        totals.insert(0, "count", groups.size())
        return _largest_first(with_gaps(totals, self.kind))

    def _total_s(self, side: Side) -> float:
        return side.kernel_sum_s if side.latency_s is None or self.basis == "kernels" else side.latency_s

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready: the keys are the attributes' names, and a table is a list of rows."""
        table = self.table.reset_index(drop=self.kind != "estimates")
        sides = {"subject": self.subject._asdict(), "reference": self.reference._asdict()}
        figures = {name: getattr(self, name) for name in (*_FIGURES, "notes")}
        return {**json_ready(figures | sides), "columns": list(table.columns), "table": to_records(table)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Comparison:
        """The reverse of `to_dict`. Raises KeyError, TypeError or ValueError for anything else."""
        subject, reference = Side(**tupled(data["subject"])), Side(**tupled(data["reference"]))
        kind = kind_of_sides(subject, reference)
        table = with_gaps(from_records(tupled(data["table"]), data["columns"]), kind)
        table = table.set_index("name") if kind == "estimates" else table
        return cls(subject=subject, reference=reference, table=table, notes=tuple(data["notes"]))

    def __str__(self) -> str:
        return render("text.profile.comparison_summary", self)

    def __repr__(self) -> str:
        verdict = f"error {self.error:+.1%}" if self.kind == "prediction" else f"speedup {self.speedup:.2f}x"
        return f"<Comparison of {self.subject.name}: {verdict}, {self.matched_share:.0%} matched>"


TIME_COLUMNS = {
    "prediction": ("predicted_s", "measured_s"),
    "estimates": ("time_s", "baseline_s"),
    "profiles": ("time_s", "baseline_s"),
}


def kind_of_sides(subject: Side, reference: Side) -> str:
    if subject.source != "estimate":
        return "profiles"
    return "estimates" if reference.source == "estimate" else "prediction"


def with_gaps(table: pd.DataFrame, kind: str) -> pd.DataFrame:
    """Adds `gap_s`, and `error` or `speedup`, after the two times. A side that lacks a row has NaN."""
    first, second = TIME_COLUMNS[kind]
    table = table.drop(columns=["gap_s", "error", "speedup"], errors="ignore")
    table = table.astype({first: float, second: float})
    subject, reference = table[first], table[second]
    place = list(table.columns).index(second) + 1
    table.insert(place, "gap_s", subject.fillna(0.0) - reference.fillna(0.0))
    if kind == "prediction":
        table.insert(place + 1, "error", subject / reference.where(reference > 0) - 1)
    else:
        table.insert(place + 1, "speedup", reference / subject.where(subject > 0))
    return table


def _largest_first(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values("gap_s", key=lambda gaps: -gaps.abs(), kind="stable")
