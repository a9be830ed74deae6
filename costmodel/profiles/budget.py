"""`check_budget`: whether an estimate stays within limits on its latency, its memory and its slowdown."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from costmodel.common.errors import OptionError
from costmodel.common.json_tables import json_ready
from costmodel.common.rendering import Reported, render
from costmodel.common.units import seconds, size
from costmodel.estimator.result import Estimate
from costmodel.profiles.comparison import Comparison
from costmodel.profiles.profile import MeasurementWarning
from costmodel.profiles.side_by_side import compare

if TYPE_CHECKING:
    import pandas as pd

_USUAL_SLOWDOWN = 1.05
#: Sums of times differ in their last digits with the order of the terms.
_ROUNDING = 1 + 1e-9
_CONDITIONS = (
    *("device_name", "runtime", "dtype", "weight_dtype", "layout", "threads", "cuda_graph", "host_cpu"),
    *("training", "parallel"),
)


class Check(NamedTuple):
    #: "latency", "memory", "fit" or "slowdown".
    budget: str
    passed: bool
    #: In seconds, in bytes, or as a ratio of latencies.
    value: float
    limit: float
    message: str


@dataclass(eq=False, repr=False)
class Budget(Reported):
    """The verdict on each limit. It is true where all of them hold."""

    estimate: Estimate
    checks: list[Check]
    #: Against the baseline, where there is one.
    comparison: Comparison | None
    #: What makes the verdict doubtful.
    warnings: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def __bool__(self) -> bool:
        return self.passed

    @cached_property
    def table(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.checks)

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready. Of `estimate` it holds the headline figures."""
        figures = ("name", "device_name", "latency_s", "peak_memory_bytes", "inaccurate_share", "notes")
        data: dict[str, Any] = json_ready(
            {name: getattr(self.estimate, name) for name in figures}
            | {"conditions": render("text.estimate.conditions", self.estimate)}
            | {"passed": self.passed, "warnings": self.warnings, "table": [c._asdict() for c in self.checks]}
        )
        return data | {"comparison": self.comparison and self.comparison.to_dict()}

    def __str__(self) -> str:
        return render("text.changes.budget_text", self)

    __repr__ = __str__


def check_budget(
    estimate: Estimate,
    *,
    max_latency_s: float | None = None,
    max_memory_gib: float | None = None,
    require_fit: bool = False,
    baseline: Estimate | None = None,
    max_slowdown: float | None = None,
) -> Budget:
    """`max_slowdown` limits the latency over the baseline's, and is 1.05 unless given."""
    check_limits(max_latency_s, max_memory_gib, max_slowdown, has_baseline=baseline is not None)
    for given in (estimate, *[baseline] * (baseline is not None)):
        if not isinstance(given, Estimate):
            raise OptionError(f"A budget and its baseline are of estimates, not of {given!r:.60}.")
    checks, comparison = [], None
    if max_latency_s is not None:
        checks.append(_check("latency", "Latency is", estimate.latency_s, max_latency_s, seconds))
    if max_memory_gib is not None:
        checks.append(
            _check("memory", "Peak memory is", estimate.peak_memory_bytes, max_memory_gib * 2**30, size)
        )
    if require_fit:
        checks.append(_fit(estimate))
    if baseline is not None:
        checks.append(_slowdown(estimate.latency_s, baseline.latency_s, max_slowdown or _USUAL_SLOWDOWN))
        with warnings.catch_warnings():  # that the models differ is the point, and is in its notes
            warnings.simplefilter("ignore", MeasurementWarning)
            comparison = compare(estimate, baseline)
    if not checks:
        raise OptionError("Give a limit: max_latency_s, max_memory_gib, require_fit or a baseline.")
    doubts = render("text.advice.warning_lines", estimate).splitlines()
    return Budget(estimate, checks, comparison, (*doubts, *_unlike(estimate, baseline)))


def check_limits(latency_s: object, memory_gib: object, slowdown: object, has_baseline: bool) -> None:
    for name, limit in (
        ("max_latency_s", latency_s),
        ("max_memory_gib", memory_gib),
        ("max_slowdown", slowdown),
    ):
        is_number = isinstance(limit, Real) and not isinstance(limit, bool)
        if limit is not None and not (is_number and 0 < float(limit) < inf):  # type: ignore[arg-type]
            raise OptionError(f"{name}: it must be a finite number above 0, not {limit!r:.60}.")
    if slowdown is not None and not has_baseline:
        raise OptionError("max_slowdown: it needs a baseline to be slower than. Give one with baseline=.")


def _check(budget: str, subject: str, value: float, limit: float, spell: Any) -> Check:
    passed, gap = value <= limit * _ROUNDING, abs(value - limit)
    margin = f"{spell(gap)} ({gap / limit:.1%}) {'under' if passed else 'over'}"
    return Check(
        budget, passed, value, limit, f"{subject} {spell(value)}: {margin} the limit of {spell(limit)}."
    )


def _fit(estimate: Estimate) -> Check:
    rows = estimate.rows("memory")
    if unsized := [row.name for row in rows if row.capacity_bytes is None]:
        raise OptionError(
            f"require_fit: the spec of {unsized[0]} has no memory_gib, so nothing is known to fit."
        )
    row = max(rows, key=lambda row: (row.peak_bytes + row.reserve_bytes) / row.capacity_bytes)
    subject = f"With the runtime's reserve, {row.name} needs"
    return _check("fit", subject, row.peak_bytes + row.reserve_bytes, row.capacity_bytes, size)


def _slowdown(latency_s: float, baseline_s: float, limit: float) -> Check:
    ratio = latency_s / baseline_s if baseline_s else inf if latency_s else 1.0
    passed, gap_s = ratio <= limit * _ROUNDING, abs(latency_s - limit * baseline_s)
    message = (
        f"Latency is {seconds(latency_s)}, {ratio:.3f} times the baseline's {seconds(baseline_s)}: "
        f"{seconds(gap_s)} {'under' if passed else 'over'} the limit of {limit:g} times."
    )
    return Check("slowdown", passed, ratio, limit, message)


def _unlike(estimate: Estimate, baseline: Estimate | None) -> Iterator[str]:
    """Another batch or device would hide a slower model, or pass for one."""
    if baseline is None:
        return
    pairs = {
        name.removesuffix("_name"): (getattr(baseline, name), getattr(estimate, name)) for name in _CONDITIONS
    }
    pairs |= {name: (length, estimate.dims.get(name, length)) for name, length in baseline.dims.items()}
    if unlike := [f"{name} was {old} and is {new}" for name, (old, new) in pairs.items() if old != new]:
        yield f"The baseline was estimated in another way: {', '.join(unlike)}."
    if guess := baseline.guessed_size:
        yield f"The baseline rests on a guessed size: {guess.detail}."
