"""Rich display in Jupyter: small, without scripts, and in the notebook's own colours."""

import pandas as pd

from costmodel.hardware.spec import Device
from costmodel.reports.cells import grid
from costmodel.reports.overviews import Result, overview_of
from costmodel.reports.overviews.device import device_overview
from costmodel.reports.overviews.parts import Fact
from costmodel.reports.snippets import ALARM, FAINT, breakdown_html, findings_html, text

_ROWS = 8
_CARDS = "display:flex;flex-wrap:wrap;gap:8px;margin:8px 0"
_CARD = "flex:1 1 150px;padding:7px 11px;border:1px solid #8884;border-radius:6px;overflow-wrap:anywhere"


def to_html(result: Result | Device) -> str:
    view = device_overview(result) if isinstance(result, Device) else overview_of(result)
    tables = [
        *view.problems.items(),
        *[each for each in view.tables.items() if not each[1].empty][: not view.findings],
    ]
    parts = [
        f"<p><strong>{text(view.title)}</strong>{view.conditions and f' ({text(view.conditions)})'}</p>",
        *(f'<p><strong style="{ALARM}">{text(warning)}</strong></p>' for warning in view.warnings),
        f'<div style="{_CARDS}">{"".join(map(_fact, view.facts))}</div>',
        view.command and f'<pre style="white-space:pre-wrap;margin:12px 0">{text(view.command)}</pre>',
        *(
            f'<div style="margin:12px 0">{breakdown_html(each)}</div>'
            for each in view.breakdowns
            if each.total
        ),
        findings_html(view.findings) if view.findings else "",
        *(_table(title, table) for title, table in tables if not table.empty),
        *(f'<p style="{FAINT}">{text(note)}</p>' for note in view.notes),
    ]
    # These classes keep MathJax away from dollar signs in names.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="max-width:960px">{"".join(parts)}</div>'


def _fact(fact: Fact) -> str:
    small = f'<div style="font-size:88%;{FAINT}">'
    value = f'<strong style="font-size:130%;{ALARM * fact.alarm}">{text(fact.value)}</strong>'
    return (
        f'<div style="{_CARD}">{small}{text(fact.label)}</div>{value}{small}{text(fact.detail)}</div></div>'
    )


def _table(title: str, table: pd.DataFrame) -> str:
    _, headings, numeric, rows = grid(table.head(_ROWS))
    part = f", the first {_ROWS} of {len(table):,}" * (len(table) > _ROWS)
    head = _row("th", list(map(text, headings)), numeric)
    body = "".join(_row("td", list(map(text, row)), numeric) for row in rows)
    return (
        f'<p><strong>{text(title)}</strong>{part}</p><div style="overflow-x:auto">'
        f'<table style="margin-left:0"><thead>{head}</thead><tbody>{body}</tbody></table></div>'
    )


def _row(tag: str, cells: list[str], numeric: list[bool]) -> str:
    sides = ["right;white-space:nowrap" if is_number else "left" for is_number in numeric]
    parts = (f'<{tag} style="text-align:{side}">{c}</{tag}>' for c, side in zip(cells, sides, strict=True))
    return f"<tr>{''.join(parts)}</tr>"
