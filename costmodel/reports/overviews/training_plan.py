"""What a report says about a TrainingPlan."""

from costmodel.reports.overviews.parts import Fact, Overview
from costmodel.reports.record import Record
from costmodel.reports.text import training_plan as text

LAYOUTS = "The best of each split"


def training_plan_overview(record: Record) -> Overview:
    plan = record.to_dict()
    best, excluded = text.best_of_each_split(plan), text.splits_that_never_fit(plan)
    return Overview(
        title=text.title(plan),
        conditions=plan["conditions"],
        warnings=text.warnings(plan),
        facts=[Fact(*fact) for fact in text.facts(plan)],
        notes=plan["notes"],
        tables={LAYOUTS: text.layouts(best), "Splits that are rejected": text.rejections(excluded)},
        details={
            "Every layout that fits": text.layouts(plan["table"]),
            "Every layout that is rejected": text.rejections(plan["rejected"]),
        },
    )
