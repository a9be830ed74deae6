"""What changed between two versions of a model, and a Budget's verdict on it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from costmodel.common.units import paragraphs
from costmodel.profiles.comparison import Comparison, with_gaps
from costmodel.reports.cells import grid
from costmodel.reports.text.tables import aligned

if TYPE_CHECKING:
    import pandas as pd

    from costmodel.profiles.budget import Budget

_TOP_ROWS = 6
#: Of the whole time. Less is a cache or a neighbour's fusion, and no change of the module's own.
_LEAST_CHANGE = 0.001
#: Layers that change by these factors are set apart from their neighbours, which may change less with them.
_CLEAR = (1.15, 2.5)
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


def changed_modules(comparison: Comparison) -> pd.DataFrame:
    """Like modules of repeated layers are one row, as in `layers.*.mlp`, since one edit changes them all."""
    import pandas as pd

    modules = comparison.by_module()
    modules = modules[modules["gap_s"].abs() > 0]
    states = modules["baseline_s"].isna().map({True: "new", False: ""}).mask(modules["time_s"].isna(), "gone")
    trends = sum((modules["speedup"] > f).astype(int) - (modules["speedup"] < 1 / f) for f in _CLEAR)
    alike = modules.groupby([modules.index.str.replace(_LAYER_NUMBER, "*", regex=True), states, trends])
    times = list(comparison.time_columns)
    rows = [
        (pattern if len(group) > 1 else group.index[0], len(group), state, *group[times].sum(min_count=1))
        for (pattern, state, _), group in alike
    ]
    columns = ["module", "count", "status", *times]
    return notable(
        with_gaps(pd.DataFrame(rows, columns=columns).set_index("module"), "estimates"), comparison
    )


def notable(table: pd.DataFrame, comparison: Comparison) -> pd.DataFrame:
    kept = table[table["gap_s"].abs() > _LEAST_CHANGE * comparison.measured_s]
    return kept.sort_values("gap_s", key=lambda gaps: -gaps.abs(), kind="stable")


def module_lines(comparison: Comparison) -> list[str]:
    table = changed_modules(comparison).head(_TOP_ROWS)
    return (
        [] if table.empty else ["Largest changes by module", *(f"  {line}" for line in aligned(grid(table)))]
    )


def budget_text(budget: Budget) -> str:
    verdicts = [f"Budget {'kept' if c.passed else 'BROKEN'}. {c.message}" for c in budget.checks]
    sections = [budget.warnings, module_lines(budget.comparison) if budget.comparison else [], verdicts]
    return paragraphs(*sections)
