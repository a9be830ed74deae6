"""What a report says about a TrainingPlan."""

from collections.abc import Iterator

from costmodel.common.units import count, percent, seconds, size
from costmodel.estimator.training import MEMORY_KINDS, PHASES
from costmodel.planning.layouts.choices import SPLIT
from costmodel.reports.overviews.parts import Breakdown, Fact, Overview, inaccuracy, likely
from costmodel.reports.record import Record
from costmodel.reports.text import training_plan as text


def training_plan_overview(record: Record) -> Overview:
    plan = record.to_dict()
    best, excluded = text.best_of_each_split(plan), text.splits_that_never_fit(plan)
    return Overview(
        title=text.title(plan),
        conditions=plan["conditions"],
        warnings=text.warnings(plan),
        facts=list(_facts(plan)),
        breakdowns=[
            breakdown
            for row in best[:1]
            for breakdown in (
                Breakdown("The fastest step", phases_of(row), seconds),
                Breakdown("Its fullest device", kinds_of(row), size, record.digest["capacity_bytes"]),
            )
        ],
        notes=plan["notes"],
        tables={
            text.layouts_title(best): text.layouts(best),
            "Splits that are rejected": text.rejections(excluded),
        },
        details={
            "Every layout that fits": text.layouts(plan["table"]),
            "Every layout that is rejected": text.rejections(plan["rejected"]),
        },
    )


def phases_of(row: text.Data) -> dict[str, float]:
    return {phase: row[f"{phase}_s"] for phase in PHASES}


def kinds_of(row: text.Data) -> dict[str, int]:
    slack = {"slack": row["reserved_memory_bytes"] - row["peak_memory_bytes"]}
    return {kind: row[f"{kind}_bytes"] for kind in MEMORY_KINDS} | slack


def _facts(plan: text.Data) -> Iterator[Fact]:
    for row in plan["table"][:1]:
        split = ", ".join(f"{name} {row[name]}" for name in SPLIT if row[name] > 1)
        unit = "tokens" if "tokens_per_s" in row else "samples"
        yield Fact("Fastest", split or "one device", text.spelt({**row, **dict.fromkeys(SPLIT)}))
        yield Fact("One step", seconds(row["latency_s"]), likely(plan["interval_s"]))
        yield Fact("MFU", percent(row["mfu"]), f"{count(row[f'{unit}_per_s'])} {unit} a second")
        near = row["near_memory_limit"]
        yield Fact("Peak memory", size(row["peak_memory_bytes"]), "ONLY JUST fits" if near else "fits", near)
        yield from inaccuracy(row["inaccurate_share"], "of the time")
    yield from (Fact(*fact) for fact in text.facts(plan) if fact[0] in ("Nearest", "Run", "Tried"))
