"""A sweep's table as text, and what every format says of its points.

A table that a user cut down, or an older version saved, may lack any column after `latency_s`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from costmodel.common.units import plural, printable
from costmodel.planning.points import MOST_MARKED_SHARE
from costmodel.reports.cells import cell, grid
from costmodel.reports.text.tables import aligned

_MOST_NOTES = 24
_MOST_CAUSES = 8
#: Printed only where some point has another value.
_USUAL = {"can_run": True, "tf32": "off", "cuda_graph": False}
#: The notes tell of these, or they are details for --json.
_NOT_PRINTED = ["inferences", "reserved_memory_bytes", "near_memory_limit", "guessed_size"]


def sweep_text(table: pd.DataFrame) -> str:
    numbered, notes = with_numbered_notes(table)
    shown = numbered.drop(columns=_NOT_PRINTED, errors="ignore")
    if "pareto" in shown:
        shown["pareto"] = column_is(table, "pareto", True).map({True: "*", False: None})
    if "inaccurate_share" in shown:
        shown["inaccurate_share"] = table["inaccurate_share"].where(is_inaccurate(table))
    if "error" in shown:
        shown["error"] = table["error"].map(lambda _: "failed", na_action="ignore")
    for column, usual in _USUAL.items():
        if column in shown and column not in settings(table) and shown[column].dropna().isin([usual]).all():
            del shown[column]
    if "fits" in shown:
        near = column_is(table, "near_memory_limit", True)
        shown["fits"] = [
            cell("fits", fits) + ", only just" * n for fits, n in zip(table["fits"], near, strict=True)
        ]
        shown["fits"] = shown["fits"].replace("no, only just", "no, narrowly")
    for column in {"dtype", "weight_dtype"} & set(shown):
        shown[column] = shown[column].fillna("stored")
    lines = [f"Note{f' {number}' * bool(number)}: {note}" for number, note in notes[:_MOST_NOTES]]
    if len(notes) > _MOST_NOTES:
        lines.append(f"{len(notes) - _MOST_NOTES} more notes are in `notes` (on the command line, --json).")
    sections = [list(map(printable, warnings(table))), aligned(grid(shown)), list(map(printable, lines))]
    return "\n\n".join("\n".join(section) for section in sections if section)


def failures(table: pd.DataFrame) -> Iterator[str]:
    counts = Counter(table["error"].dropna() if "error" in table else ())
    for cause, points in list(counts.items())[:_MOST_CAUSES]:
        yield f"{points} of {len(table)} points failed: {printable(str(cause))}"
    if len(counts) > _MOST_CAUSES:
        yield f"--json lists {len(counts) - _MOST_CAUSES} more causes."


def warnings(table: pd.DataFrame) -> list[str]:
    """What a reader must know before any figure."""
    guesses = Counter(table["guessed_size"].dropna() if "guessed_size" in table else ())
    cut_short = ["The sweep was interrupted: these are the points that had finished."]
    return cut_short * bool(table.attrs.get("interrupted")) + [
        f"{points:,} of {plural(len(table), 'point')} rest on a guessed size. Pin it first with {fix}"
        for fix, points in guesses.most_common(_MOST_CAUSES)
    ]


def with_numbered_notes(table: pd.DataFrame) -> tuple[pd.DataFrame, list[tuple[int, str]]]:
    """The table with numbers for its notes, and each note once. One that holds for every point has 0."""
    table = table.copy()
    for column in settings(table):
        if table[column].dtype == object:
            table[column] = table[column].map(_bracketed).astype(object)
    if "notes" not in table:
        return table, []
    by_point = [_notes(notes) for notes in table["notes"]]
    counts = Counter(note for notes in by_point for note in set(notes))
    ordered = list(dict.fromkeys(note for notes in by_point for note in notes))
    estimated = table["latency_s"].notna().sum()
    numbers = {note: n for n, note in enumerate((n for n in ordered if counts[n] < estimated), start=1)}
    cells = [", ".join(map(str, sorted(numbers[n] for n in notes if n in numbers))) for notes in by_point]
    return table.assign(notes=cells), sorted(((numbers.get(n, 0), n) for n in ordered), key=lambda n: n[0])


def _bracketed(setting: Any) -> Any:
    """A shape of (1, 512) must not read as the number 1,512."""
    return str(list(setting)) if isinstance(setting, tuple) else setting


def _notes(given: Any) -> list[str]:
    return (
        list(map(str, given)) if isinstance(given, tuple | list) else [] if pd.isna(given) else [str(given)]
    )


def settings(table: pd.DataFrame) -> list[str]:
    """The swept columns, which stand before the latency."""
    before = table.columns[: list(table.columns).index("latency_s")]
    return [column for column in before if column not in ("graph", "device")]


def varied(table: pd.DataFrame) -> list[str]:
    """The columns that tell the points apart."""
    keys = ["graph", "device", *settings(table)]
    return [key for key in keys if table[key].map(str).nunique(dropna=False) > 1] or ["device"]


def point_name(point: Mapping[Hashable, Any], columns: Sequence[str]) -> str:
    def part(column: str) -> str:
        value = point[column]
        if not (text := cell(column, _bracketed(value))):
            return f"default {column}"
        return text if isinstance(value, str) else f"{column} {text}"

    return ", ".join(map(part, columns))


def does_not_fit(table: pd.DataFrame) -> pd.Series[bool]:
    return column_is(table, "fits", False)


def is_inaccurate(table: pd.DataFrame) -> pd.Series[bool]:
    return _inaccurate_shares(table) > 0


def is_contender(table: pd.DataFrame) -> pd.Series[bool]:
    """The points that may be called the best."""
    mostly_marked = _inaccurate_shares(table) > MOST_MARKED_SHARE
    return ~(does_not_fit(table) | column_is(table, "can_run", False) | mostly_marked)


def column_is(table: pd.DataFrame, column: str, verdict: bool) -> pd.Series[bool]:
    return table.reindex(columns=[column])[column].isin([verdict]).astype(bool)


def _inaccurate_shares(table: pd.DataFrame) -> pd.Series[float]:
    return table.reindex(columns=["inaccurate_share"])["inaccurate_share"].astype(float)
