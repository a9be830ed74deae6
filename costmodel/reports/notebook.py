"""Rich display in Jupyter: small, without scripts, and in the notebook's own colours."""

from html import escape

import pandas as pd

from costmodel.common.units import printable
from costmodel.hardware.spec import Device
from costmodel.reports.cells import grid
from costmodel.reports.overviews import Result, overview_of
from costmodel.reports.overviews.device import device_overview
from costmodel.reports.overviews.parts import Fact

_ROWS = 8
_ALARM = "color:#d9480f"


def to_html(result: Result | Device) -> str:
    view = device_overview(result) if isinstance(result, Device) else overview_of(result)
    tables = [*view.problems.items(), *list(view.tables.items())[:1]]
    parts = [
        f"<p><strong>{_text(view.title)}</strong>{view.conditions and f' ({_text(view.conditions)})'}</p>",
        *(f"<p><strong style={_ALARM}>{_text(warning)}</strong></p>" for warning in view.warnings),
        f"<table>{''.join(map(_fact, view.facts))}</table>",
        *(_table(title, table) for title, table in tables if not table.empty),
        *(f'<p style="opacity:.7">{_text(note)}</p>' for note in view.notes),
    ]
    # These classes keep MathJax away from dollar signs in names.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _fact(fact: Fact) -> str:
    value = f"<strong{f' style={_ALARM}' * fact.alarm}>{_text(fact.value)}</strong>"
    return _row("td", [_text(fact.label), value, _text(fact.detail)], [False] * 3)


def _table(title: str, table: pd.DataFrame) -> str:
    _, headings, numeric, rows = grid(table.head(_ROWS))
    part = f", the first {_ROWS} of {len(table):,}" * (len(table) > _ROWS)
    head = _row("th", list(map(_text, headings)), numeric)
    body = "".join(_row("td", list(map(_text, row)), numeric) for row in rows)
    return f"<p>{_text(title)}{part}</p><table><thead>{head}</thead><tbody>{body}</tbody></table>"


def _row(tag: str, cells: list[str], numeric: list[bool]) -> str:
    sides = ["right" if is_number else "left" for is_number in numeric]
    parts = (f'<{tag} style="text-align:{side}">{c}</{tag}>' for c, side in zip(cells, sides, strict=True))
    return f"<tr>{''.join(parts)}</tr>"


def _text(text: str) -> str:
    return escape(printable(text))
