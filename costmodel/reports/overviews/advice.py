"""What a report says about Advice."""

from collections.abc import Iterator
from typing import Any

from costmodel.common.units import percent, plural, seconds, size
from costmodel.planning.advice.changes import ACCURACY, OTHER_JOB, RETRAIN
from costmodel.reports.overviews.parts import Fact, Finding, Overview
from costmodel.reports.record import Record
from costmodel.reports.text.advice import changed_options


def advice_overview(advice: Record) -> Overview:
    tensors = advice.to_dict()["peak_tensors"]
    return Overview(
        title=f"Advice for {advice.name} on {advice.device_name}",
        conditions=advice.conditions,
        warnings=advice.warnings,
        facts=list(_facts(advice)),
        findings=[_finding(advice, row) for row in advice.to_dict()["table"]],
        notes=advice.notes,
        tables={"At the memory peak": advice.peak_tensors.drop(columns=["device", "kind"], errors="ignore")}
        if tensors
        else {},
    )


def _finding(advice: Record, row: dict[str, Any]) -> Finding:
    fit = ", does not fit" * (row["fits"] is False) + ", fits" * bool(row["fits"] and not advice.fits)
    doubt = f", {percent(row['inaccurate_share'])} inaccurate" * bool(row["inaccurate_share"])
    code = changed_options(advice.options, row["options"], ", ")
    outcome = f"{seconds(row['latency_s'])}, {size(row['peak_memory_bytes'])}{fit}{doubt}{code and ', with'}"
    figure = f"{row['speedup']:.2f}x"
    return Finding(figure, row["speedup"] - 1, row["change"], row["caution"], outcome, code, row["why"])


def _facts(advice: Record) -> Iterator[Fact]:
    memory = size(advice.peak_memory_bytes) + ", which does not fit" * (advice.fits is False)
    detail = f"bound by {advice.bottleneck}; {memory}"
    yield Fact("As it is", seconds(advice.latency_s), detail, alarm=advice.fits is False)
    rows = [
        row for row in advice.to_dict()["table"] if OTHER_JOB not in row["caution"] and row["speedup"] > 1
    ]
    exact = [row for row in rows if ACCURACY not in row["caution"] and RETRAIN not in row["caution"]]
    if exact:
        yield Fact("With the same results", f"{exact[0]['speedup']:.2f}x", exact[0]["change"])
    if rows[:1] != exact[:1]:
        yield Fact("At a risk to accuracy", f"{rows[0]['speedup']:.2f}x", rows[0]["change"])
    yield Fact("Found", plural(len(advice.table), "change"), f"of {advice.tried} that were estimated")
