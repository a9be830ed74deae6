"""What a report says about a sweep's table."""

from collections.abc import Iterator, Sequence

import pandas as pd

from costmodel.common.units import plural
from costmodel.reports.cells import cell
from costmodel.reports.overviews.parts import Fact, Overview
from costmodel.reports.text import sweep as sweep_text

POINTS = "Points"
#: A fact's label, its column, whether the least is best, and its unit.
_BESTS = (
    ("Lowest latency", "latency_s", True, ""),
    ("Highest throughput", "throughput_per_s", False, " a second"),
    ("Lowest cost", "cost_per_million", True, " a million"),
)


def sweep_overview(table: pd.DataFrame) -> Overview:
    graphs, devices = (list(map(str, table[column].unique())) for column in ("graph", "device"))
    failed = table["latency_s"].isna()
    shown = [*sweep_text.varied(table), *({"error"} & set(table))]
    numbered, notes = sweep_text.with_numbered_notes(table)
    conditions = [plural(len(table), "point"), *map(str, sweep_text.settings(table))]
    return Overview(
        title=f"Sweep of {_named(graphs, 'graph')} on {_named(devices, 'device')}",
        conditions=", ".join(filter(None, conditions)),
        warnings=sweep_text.warnings(table),
        facts=list(_sweep_facts(table)),
        notes=[f"{number}. {note}" if number else note for number, note in notes],
        problems={"Points that failed": table.loc[failed, shown]} if failed.any() else {},
        tables={POINTS: numbered},
    )


def _named(names: Sequence[str], noun: str) -> str:
    return names[0] if len(names) == 1 else plural(len(names), noun)


def _sweep_facts(table: pd.DataFrame) -> Iterator[Fact]:
    contenders = table[sweep_text.is_contender(table)]
    for label, column, least, unit in _BESTS:
        usable = contenders[contenders[column].notna()] if column in table else table.head(0)
        if not usable.empty:
            best = usable.sort_values(column, ascending=least, kind="stable").head(1)
            point, unsure = best.to_dict("records")[0], bool(sweep_text.is_inaccurate(best).any())
            detail = sweep_text.point_name(point, sweep_text.varied(table))
            detail += "; has inaccurate nodes" * unsure
            yield Fact(label, cell(column, point[column]) + unit, detail, alarm=unsure)
    for label, marked, detail in (
        ("Cannot run", sweep_text.column_is(table, "can_run", False), "in that runtime on that device"),
        ("Too large", sweep_text.does_not_fit(table), "for the device's memory"),
        ("Near the limit", sweep_text.column_is(table, "near_memory_limit", True), "of the device's memory"),
        ("Inaccurate", sweep_text.is_inaccurate(table), "with inaccurate nodes"),
        ("Failed", table["latency_s"].isna(), "with an error"),
    ):
        if marked.any():
            yield Fact(label, plural(int(marked.sum()), "point"), detail, alarm=True)
