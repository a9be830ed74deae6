"""Writing a result in the format that a file's suffix names, Markdown and CSV among them."""

from __future__ import annotations

import csv
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from costmodel.common.errors import FileError, suggest
from costmodel.common.files import OwnFormat, PathLike, check_output, write_text
from costmodel.common.units import printable
from costmodel.reports.cells import Grid, flat, grid
from costmodel.reports.cost_graph import cost_graph_def, dot
from costmodel.reports.html.page import page, page_libraries
from costmodel.reports.overviews import Result, kind_named, kind_of, overview_of
from costmodel.reports.overviews.parts import Breakdown, Fact, Finding
from costmodel.reports.overviews.sweep import POINTS
from costmodel.reports.saved import report_json
from costmodel.reports.timeline import trace

_ROWS = 25
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
#: Markup, and what makes a bare address or a mention a link. An underscore inside a word is plain.
_SPECIAL = re.compile(r"[\\`*\[\]|~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_FORMULA_STARTS = ("=", "+", "-", "@")
_OTHER_SPELLINGS = {".htm": ".html", ".gv": ".dot", ".markdown": ".md"}


def write_report(result: Result, path: PathLike) -> Path:
    """Write a result, or a sweep's table. A failure leaves the old file whole."""
    write, _ = _FORMATS[_suffix(path, kind_of(result))]
    return write_text(path, write(result))


def check_report(path: PathLike, kind: str | None) -> None:
    """Raise now what writing a result of this kind, or of any, to `path` would raise after the work."""
    suffix = _suffix(path, kind)
    if suffix == ".html":
        page_libraries()
    check_output(path, {".json": OwnFormat.REPORT, ".pbtxt": OwnFormat.COST_GRAPH}.get(suffix))


def is_markdown(path: PathLike) -> bool:
    return _suffix(path, None) == ".md"


def _suffix(path: PathLike, kind: str | None) -> str:
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"A report is written to a path, not to {path!r:.60}.")
    given = Path(path).suffix.lower()
    name = Path(path).stem.lower() + _OTHER_SPELLINGS.get(given, given)
    offered = [suffix for suffix, (_, kinds) in _FORMATS.items() if not kinds or kind in (None, *kinds)]
    found = next((suffix for suffix in _FORMATS if name.endswith(suffix)), None)
    if found is None:
        hint = suggest(given, offered)
        others = "" if hint.startswith("Choose") else f" The formats are {', '.join(offered)}."
        raise FileError(f"Cannot tell a report's format from the suffix of {path}. {hint}{others}")
    if found not in offered:
        raise FileError(f"Cannot write {path}: a {kind} has no {found} form. Use {', '.join(offered)}.")
    return found


def markdown(result: Result) -> str:
    view = overview_of(result)
    blocks = [f"# {_escaped(view.title)}", view.conditions and f"Conditions: {_escaped(view.conditions)}"]
    blocks += [f"**{_escaped(warning)}**" for warning in view.warnings]
    blocks.append("\n".join(map(_markdown_fact, view.facts)))
    blocks.append(view.command and f"To start it:\n\n    {printable(view.command)}")
    blocks += [_markdown_breakdown(breakdown) for breakdown in view.breakdowns if breakdown.total]
    blocks += [_markdown_finding(place, finding) for place, finding in enumerate(view.findings, start=1)]
    blocks += [f"> Note: {_escaped(note)}" for note in view.notes]
    for title, table in (view.problems | view.tables).items():
        # A sweep's table is the result itself, not a digest of it.
        blocks += _markdown_section(title, table, len(table) if title == POINTS else _ROWS)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _markdown_fact(fact: Fact) -> str:
    detail = fact.detail and f" ({_escaped(fact.detail)})"
    return f"- **{_escaped(fact.label)}:** {_escaped(fact.value)}{detail}"


def _markdown_breakdown(breakdown: Breakdown) -> str:
    parts = ", ".join(f"{name} {breakdown.spell(breakdown.amounts[name])}" for name in breakdown.shares)
    return f"**{_escaped(breakdown.title)}** ({breakdown.sum_text}): {_escaped(parts)}"


def _markdown_finding(place: int, finding: Finding) -> str:
    caution = finding.caution and f" ({finding.caution})"
    rest = f"{caution}. {finding.outcome}{finding.code and f' {finding.code}'}. {finding.why}"
    return f"{place}. **{_escaped(f'{finding.figure}: {finding.title}')}**{_escaped(rest)}"


def _markdown_section(title: str, table: pd.DataFrame, rows: int) -> Iterator[str]:
    if not table.empty:
        yield f"## {_escaped(title)}"
        yield _markdown_table(grid(table.head(rows)))
    if len(table) > rows:
        yield f"The first {rows} of {len(table):,} rows."


def _markdown_table(table: Grid) -> str:
    rule = ["--:" if numeric else "---" for numeric in table.numeric]
    rows = [
        list(map(_escaped, table.headings)),
        rule,
        *(list(map(_escaped, row)) for row in table.rows),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _escaped(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", printable(text)).translate(_ENTITIES)


def spreadsheet(result: Result) -> str:
    table = flat(_main_table(result)).astype(object).map(_inert).rename(columns=_inert)
    # Quoted, text stays one cell in a spreadsheet that also splits at semicolons or tabs.
    return table.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def _main_table(result: Result) -> pd.DataFrame:
    if isinstance(result, pd.DataFrame):
        return result
    table: pd.DataFrame | None = getattr(result, kind_named(kind_of(result)).table, None)
    if table is None:
        data = result.to_dict()  # type: ignore[attr-defined]
        return pd.DataFrame([{name: v for name, v in data.items() if not isinstance(v, list | dict)}])
    return table


def _inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, tuple | list):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    text = value.replace("\0", "\\x00")
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r")) else text


#: Each suffix's writer, and the kinds of result that it takes, if not all. The first that matches wins.
_FORMATS: dict[str, tuple[Callable[[Any], str], tuple[str, ...]]] = {
    ".html": (page, ()),
    ".trace.json": (trace, ("estimate", "profile")),
    ".json": (report_json, ()),
    ".csv": (spreadsheet, ()),
    ".md": (markdown, ()),
    ".pbtxt": (cost_graph_def, ("estimate",)),
    ".dot": (dot, ("estimate",)),
}
