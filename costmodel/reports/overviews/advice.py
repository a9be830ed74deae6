"""What a report says about Advice."""

from collections.abc import Iterator

from costmodel.common.units import plural, seconds, size
from costmodel.planning.advice.changes import ACCURACY, OTHER_JOB, RETRAIN
from costmodel.reports.overviews.parts import Fact, Overview
from costmodel.reports.record import Record
from costmodel.reports.text.advice import changed_options

CHANGES = "Changes"
_COLUMNS = ["change", "speedup", "latency_s", "peak_memory_bytes", "caution", "why", "options"]


def advice_overview(advice: Record) -> Overview:
    table = advice.table.reindex(columns=[*_COLUMNS, "fits", "inaccurate_share"])
    table["options"] = [changed_options(advice.options, options) for options in table["options"]]
    telling = {"fits": table["fits"].eq(False).any() or advice.fits is False}
    telling["inaccurate_share"] = table["inaccurate_share"].gt(0).any()
    tensors = advice.to_dict()["peak_tensors"]
    return Overview(
        title=f"Advice for {advice.name} on {advice.device_name}",
        conditions=advice.conditions,
        warnings=advice.warnings,
        facts=list(_facts(advice)),
        notes=advice.notes,
        tables={CHANGES: table.drop(columns=[name for name, shown in telling.items() if not shown])}
        | ({"At the memory peak": advice.peak_tensors.drop(columns="device")} if tensors else {}),
    )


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
