"""A Profile and a Comparison as the text that `print` and the command line show."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from costmodel.common.units import paragraphs, percent, seconds, signed, size
from costmodel.profiles.comparison import LEVELS
from costmodel.profiles.side_by_side import side_of
from costmodel.reports.cells import grid
from costmodel.reports.text.changes import module_lines
from costmodel.reports.text.estimate import conditions
from costmodel.reports.text.tables import aligned

if TYPE_CHECKING:
    import pandas as pd

    from costmodel.profiles.comparison import Comparison, Side
    from costmodel.profiles.profile import Profile

_TOP_ROWS = 6
_LONGEST_NAME = 48


def profile_summary(profile: Profile) -> str:
    operators = profile.by_op().head(_TOP_ROWS)[["count", "time_s", "share"]]
    return paragraphs(_measured(profile), _table("Top operators", operators), _notes(profile.notes))


def ranges_text(ranges: pd.DataFrame) -> str:
    return paragraphs(_table("Ranges", ranges)) or "No node has a float output."


def comparison_summary(comparison: Comparison) -> str:
    ratio = "error" if comparison.kind == "prediction" else "speedup"
    figures = [*comparison.time_columns, "gap_s", ratio]
    worst = comparison.worst(_TOP_ROWS).reset_index(drop=comparison.kind != "estimates")
    worst["name"] = worst["name"].map(_shortened)
    worst["matched"] = worst["level"].map(lambda level: f"by {LEVELS[level]}" if level else "no")
    return paragraphs(
        _verdict(comparison),
        _gap(comparison),
        module_lines(comparison) if comparison.kind == "estimates" else [],
        _table("Largest gaps by operator", comparison.by_op().head(_TOP_ROWS)[["count", *figures]]),
        _table("Largest gaps", worst.loc[worst["gap_s"] != 0, ["name", "op", *figures, "matched"]]),
        _notes(comparison.notes),
    )


def described(side: Side) -> str:
    """Such as "resnet50 on l4 (tensorrt, float16, batch=8)"."""
    where, how = f" on {side.device_name}" if side.device_name else "", side.conditions or conditions(side)
    return f"{side.name}{where}{f' ({how})' if how else ''}"


def matched_levels(comparison: Comparison) -> str:
    return ", ".join(
        f"{percent(share)} by {LEVELS[name]}" for name, share in comparison.share_by_level.items()
    )


def _line(label: str, text: str) -> str:
    return f"  {label:<13}{text}"


def _measured(profile: Profile) -> Iterator[str]:
    origin = "measured" if profile.source == "measure" else f"read as {profile.source}"
    yield f"{described(side_of(profile))}, {origin}"
    latency = "not in this source" if profile.latency_s is None else seconds(profile.latency_s)
    if profile.spread_s and profile.median_s and len(profile.run_times_s) > 1:
        fastest, slowest = map(seconds, profile.spread_s)
        latency += (
            f" ({len(profile.run_times_s)} runs: {fastest} to {slowest}, median {seconds(profile.median_s)})"
        )
    yield _line("Latency", latency)
    if not profile.kernels.empty:
        calls = profile.counters.get("ops_evaluated", profile.kernels["repeats"].sum())
        yield _line("Kernels", f"{seconds(profile.kernel_sum_s)} in {calls:,} call{'s' * bool(calls != 1)}")
    if profile.setup_s is not None:
        yield _line("Set-up", f"{seconds(profile.setup_s)}, once")
    if profile.memory_growth_bytes is not None:
        yield _line("Memory", f"the process grew by {size(profile.memory_growth_bytes)}")


def _verdict(comparison: Comparison) -> Iterator[str]:
    subject, reference = comparison.subject, comparison.reference
    labels = ("Predicted", "Measured") if comparison.kind == "prediction" else ("This", "Baseline")
    summed = " in kernels" * (comparison.basis == "kernels")
    yield f"{subject.name}: {labels[0].lower()} against {labels[1].lower()}"
    yield _line(labels[0], f"{seconds(comparison.predicted_s)}{summed}, {described(subject)}")
    yield _line(labels[1], f"{seconds(comparison.measured_s)}{summed}, {described(reference)}")
    if comparison.kind != "prediction":
        yield _line("Speedup", f"{comparison.speedup:.2f}x")
    elif comparison.within_interval is None or subject.interval_s is None:
        yield _line("Error", f"{comparison.error:+.1%}")
    else:
        where, band = "inside" if comparison.within_interval else "outside", map(seconds, subject.interval_s)
        yield _line("Error", f"{comparison.error:+.1%}; measured {where} the likely {' to '.join(band)}")
    if subject.peak_memory_bytes is not None and reference.peak_memory_bytes is not None:
        change = signed(size(subject.peak_memory_bytes - reference.peak_memory_bytes))
        yield _line(
            "Peak memory",
            f"{size(subject.peak_memory_bytes)} against {size(reference.peak_memory_bytes)} ({change})",
        )
    levels = matched_levels(comparison)
    matched = f"{comparison.matched_share:.1%} of {labels[1].lower()} kernel time"
    yield _line("Matched", f"{matched} ({levels})" if levels else matched)


def _gap(comparison: Comparison) -> Iterator[str]:
    if comparison.kind == "prediction":
        yield f"The gap of {signed(seconds(comparison.gap_s))}"
        for part, time_s in comparison.gap_parts_s.items():
            yield f"  {part.replace('_', ' '):<19}{signed(seconds(time_s)):>10}"


def _table(title: str, table: pd.DataFrame) -> list[str]:
    return [] if table.empty else [title, *(f"  {line}" for line in aligned(grid(table)))]


def _shortened(name: str) -> str:
    """A scoped name's end tells the most."""
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"


def _notes(notes: Iterable[str]) -> Iterator[str]:
    return (f"Note: {note}" for note in notes)
