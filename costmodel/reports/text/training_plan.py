"""A TrainingPlan as text, and what every format says of it. All but `conditions` take its `to_dict()`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from costmodel.common.units import count, paragraphs, percent, plural, seconds, size
from costmodel.estimator.training import MEMORY_KINDS, PHASES
from costmodel.hardware.parallel import Parallel
from costmodel.planning.layouts.choices import SETTINGS, SPLIT
from costmodel.reports.cells import grid, heading
from costmodel.reports.text.tables import aligned

if TYPE_CHECKING:
    from costmodel.estimator.result import Estimate
    from costmodel.planning.layouts.result import TrainingPlan

Data = Mapping[str, Any]
_MOST_LAYOUTS, _MOST_REJECTIONS = 10, 6
_USUAL = {field.name: field.default for field in fields(Parallel)} | {"recompute": "none"}
_SHOWN = ("latency_s", "days", "cost", "mfu", "peak_memory_bytes", "near_memory_limit", "inaccurate_share")


def plan_text(plan: Data) -> str:
    best, excluded = best_of_each_split(plan), splits_that_never_fit(plan)
    answer = [f"{title(plan)} ({plan['conditions']})"]
    answer += [f"  {label:<9}{value}{f': {more}' * bool(more)}" for label, value, more in facts(plan)]
    sections = [warnings(plan), answer]
    if best:
        lead = f"{layouts_title(best)}{_first(_MOST_LAYOUTS, best)}"
        sections.append([lead, *aligned(grid(layouts(best[:_MOST_LAYOUTS])))])
    if excluded:
        shown = _unlike(excluded)[:_MOST_REJECTIONS]
        lead = f"Splits that are rejected{f' ({len(shown)} of {len(excluded)})' * (shown != excluded)}"
        sections.append([lead, *(f"  {spelt(row)}: {row['reason']}" for row in shown)])
    sections.append([f"Note: {note}" for note in plan["notes"]])
    return paragraphs(*sections)


def title(plan: Data) -> str:
    several = f"{plan['devices']} x " * (plan["devices"] > 1)
    return f"Training {plan['name']} on {several}{plan['device_name']}"


def conditions(plan: TrainingPlan, step: Estimate | None) -> str:
    """What all the layouts have in common."""
    parts: list[str | None] = [str(replace(plan.training, recompute="none", micro_batch=None))]
    dims = {"batch": plan.batch}
    if step:
        parts = [step.runtime, *parts, step.dtype, step.weight_dtype and f"{step.weight_dtype} weights"]
        parts += [step.layout, "CUDA graph" if step.cuda_graph else None]
        dims |= {name: length for name, length in step.dims.items() if "batch" not in name.lower()}
    return ", ".join(filter(None, [*parts, *(f"{name}={length}" for name, length in dims.items())]))


def warnings(plan: Data) -> list[str]:
    cut_short = ["The search was interrupted: these are the layouts that had been estimated."]
    return [*cut_short * plan["interrupted"], *["No layout fits."] * (not plan["table"]), *plan["warnings"]]


def facts(plan: Data) -> Iterator[tuple[str, str, str]]:
    """A label, a value and its detail."""
    if plan["table"]:
        yield from _fastest(plan, plan["table"][0])
    elif plan["rejected"] and (nearest := plan["rejected"][0])["excess_bytes"]:
        yield "Nearest", f"{size(nearest['excess_bytes'])} too much", spelt(nearest)
    tried = len(plan["table"]) + len(plan["rejected"])
    yield "Tried", plural(tried, "layout"), f"{len(plan['table']):,} fit"


def _fastest(plan: Data, row: Data) -> Iterator[tuple[str, str, str]]:
    yield "Fastest", spelt(row), ""
    band = plan["interval_s"] and f" (likely {' to '.join(map(seconds, plan['interval_s']))})"
    phases = [f"{phase} {seconds(row[f'{phase}_s'])}" for phase in PHASES if row[f"{phase}_s"]]
    doubt = f", {percent(row['inaccurate_share'])} inaccurate" * bool(row["inaccurate_share"])
    yield "Step", f"{seconds(row['latency_s'])}{band or ''}{doubt}", ", ".join(phases)
    unit = "tokens" if "tokens_per_s" in row else "samples"
    yield "Rate", f"{count(row[f'{unit}_per_s'])} {unit} a second, MFU {percent(row['mfu'])}", ""
    kinds = [f"{size(row[f'{kind}_bytes'])} {kind}" for kind in MEMORY_KINDS if row[f"{kind}_bytes"]]
    only_just = ", which ONLY JUST fits" * row["near_memory_limit"]
    yield "Memory", size(row["peak_memory_bytes"]) + only_just, " + ".join(kinds)
    if plan["steps"]:
        length = f"{count(plan['samples'] * (plan['tokens_per_sample'] or 1)).replace('G', 'B')} {unit}"
        parts = [
            f"{length} in {plural(plan['steps'], 'step')}",
            f"{_amount(row['device_hours'])} device-hours",
        ]
        parts += [f"a cost of {_amount(row['cost'])}"] if "cost" in row else []
        yield "Run", _duration(row["days"]), ", ".join(parts)


def _duration(days: float) -> str:
    lengths = {"days": days, "hours": 24 * days, "minutes": 24 * 60 * days}
    unit = next((unit for unit, length in lengths.items() if length >= 1), "minutes")
    return f"{_amount(lengths[unit])} {unit}"


def _amount(number: float) -> str:
    return f"{number:,.0f}" if number >= 99.5 else f"{number:.3g}"


def spelt(row: Data) -> str:
    """The settings that are not at their defaults."""
    chosen = {name: row[name] for name in SETTINGS if row.get(name) not in (None, _USUAL.get(name))}
    words = [
        f"{'no ' * (value is False)}{heading(name)}{f' {value}' * (not isinstance(value, bool))}"
        for name, value in chosen.items()
    ]
    return ", ".join(words) or "one device"


def best_of_each_split(plan: Data) -> list[Data]:
    """Of a single split, every layout."""
    best = _first_of_each_split(plan["table"])
    return best if len(best) > 1 else list(plan["table"])


def layouts_title(best: Sequence[Data]) -> str:
    return "The best of each split" if len(set(map(_split, best))) > 1 else "Layouts that fit"


def splits_that_never_fit(plan: Data) -> list[Data]:
    """Each with the settings that come nearest."""
    fitting = set(map(_split, plan["table"]))
    return [row for row in _first_of_each_split(plan["rejected"]) if _split(row) not in fitting]


def _split(row: Data) -> tuple[int, ...]:
    return tuple(row[name] for name in SPLIT)


def _first_of_each_split(rows: Sequence[Data]) -> list[Data]:
    firsts: dict[tuple[int, ...], Data] = {}
    for row in rows:
        firsts.setdefault(_split(row), row)
    return list(firsts.values())


def _unlike(rows: Sequence[Data]) -> list[Data]:
    """The first with each reason, whatever its numbers."""
    reasons = [re.sub(r"[\d.]+", "", row["reason"]) for row in rows]
    return [rows[reasons.index(reason)] for reason in dict.fromkeys(reasons)]


def _first(most: int, rows: Sequence[Data]) -> str:
    return f" (the first {most} of {len(rows)})" * (len(rows) > most)


def layouts(rows: Sequence[Data]) -> pd.DataFrame:
    """Without the columns that say nothing."""
    usual = _USUAL | {"near_memory_limit": False, "inaccurate_share": 0}
    table = _telling(rows, [*SETTINGS, *_SHOWN], usual)
    if "cost" in table and table["cost"].min() >= 100:
        table["cost"] = table["cost"].map(round)
    return table.rename(columns={"latency_s": "step_s"})


def rejections(rows: Sequence[Data]) -> pd.DataFrame:
    return _telling(rows, [*SETTINGS, "reason"], _USUAL)


def _telling(rows: Sequence[Data], names: Sequence[str], usual: Data) -> pd.DataFrame:
    shown = [name for name in names if any(row.get(name) not in (None, usual.get(name)) for row in rows)]
    return pd.DataFrame([[row.get(name) for name in shown] for row in rows], columns=shown)
