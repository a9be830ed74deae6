"""What a report says about a Profile, and about a Comparison."""

from collections.abc import Iterator

from costmodel.common.units import plural, seconds, signed, size
from costmodel.profiles.comparison import Comparison, Side
from costmodel.profiles.profile import Profile
from costmodel.profiles.side_by_side import side_of
from costmodel.reports.overviews.changes import diff_overview
from costmodel.reports.overviews.estimate import shared_tables
from costmodel.reports.overviews.parts import Fact, Overview
from costmodel.reports.text import estimate as estimate_text
from costmodel.reports.text.profile import described, matched_levels

#: Lists of names, too long for a cell.
_LEFT_OUT = ["nodes", "kernels", "reference_kernels"]


def profile_overview(profile: Profile) -> Overview:
    where = f" on {profile.device_name}" if profile.device_name else ""
    return Overview(
        title=f"{profile.name}{where}, measured",
        conditions=estimate_text.conditions(side_of(profile)),
        facts=list(_profile_facts(profile)),
        notes=profile.notes,
        problems={},
        tables=shared_tables(profile) | ({} if profile.ranges is None else {"Ranges": profile.ranges}),
    )


def _profile_facts(profile: Profile) -> Iterator[Fact]:
    if profile.latency_s is None:
        yield Fact("Latency", "unknown", "the source has no end-to-end time")
    elif len(profile.run_times_s) > 1 and (spread := profile.spread_s):
        runs = f"{len(profile.run_times_s)} runs, from {seconds(spread[0])} to {seconds(spread[1])}"
        yield Fact("Latency", seconds(profile.latency_s), runs)
    else:
        yield Fact("Latency", seconds(profile.latency_s), "end to end")
    yield Fact(
        "Kernel time", seconds(profile.kernel_sum_s), f"the sum of {plural(len(profile.kernels), 'kernel')}"
    )
    if profile.setup_s is not None:
        yield Fact("Set-up", seconds(profile.setup_s), "once, to load and optimise the model")
    if profile.memory_growth_bytes is not None:
        yield Fact("Memory", size(profile.memory_growth_bytes), "growth of the process")


def comparison_overview(comparison: Comparison) -> Overview:
    if comparison.kind == "estimates":
        return diff_overview(comparison)
    rows = comparison.table.drop(columns=_LEFT_OUT, errors="ignore").rename(columns={"level": "matched_by"})
    rows["matched_by"] = rows["matched_by"].replace("", "unmatched")
    guesses = [note for note in comparison.notes if "guessed size" in note]
    against = "predicted against measured" if comparison.kind == "prediction" else "against a baseline"
    return Overview(
        title=f"{comparison.subject.name}, {against}",
        conditions="" if comparison.basis == "latency" else "sums of kernels, for lack of an end-to-end time",
        warnings=guesses,
        facts=list(_comparison_facts(comparison)),
        notes=[note for note in comparison.notes if note not in guesses],
        problems={},
        tables={
            "Gaps by operator": comparison.by_op(),
            "Gaps by input shape": comparison.by_shape(),
            "All rows": rows.sort_values("gap_s", key=lambda gaps: -gaps.abs(), kind="stable"),
        },
    )


def side_labels(comparison: Comparison) -> tuple[str, str]:
    return ("Predicted", "Measured") if comparison.kind == "prediction" else ("This", "Baseline")


def _comparison_facts(comparison: Comparison) -> Iterator[Fact]:
    subject, reference = comparison.subject, comparison.reference
    labels = side_labels(comparison)
    yield Fact(labels[0], seconds(comparison.predicted_s), described(subject))
    yield Fact(labels[1], seconds(comparison.measured_s), described(reference))
    if comparison.kind == "prediction":
        yield _error(comparison, subject)
        parts = (
            f"{part.replace('_', ' ')} {signed(seconds(s))}" for part, s in comparison.gap_parts_s.items()
        )
        yield Fact("Gap", signed(seconds(comparison.gap_s)), ", ".join(parts))
    else:
        speedup = f"{comparison.speedup:.2f}x" if comparison.predicted_s else "unknown"
        yield Fact("Speedup", speedup, f"{signed(seconds(comparison.gap_s))} a run")
    detail = f"of {labels[1].lower()} kernel time: {matched_levels(comparison)}".removesuffix(": ")
    yield Fact("Matched", f"{comparison.matched_share:.1%}", detail, alarm=comparison.matched_share < 0.9)


def _error(comparison: Comparison, subject: Side) -> Fact:
    error = f"{comparison.error:+.1%}" if comparison.measured_s else "unknown"
    if comparison.within_interval is None or subject.interval_s is None:
        return Fact("Error", error, "of the measured time")
    where, band = "inside" if comparison.within_interval else "outside", map(seconds, subject.interval_s)
    detail = f"measured {where} the likely {' to '.join(band)}"
    return Fact("Error", error, detail, alarm=not comparison.within_interval)
