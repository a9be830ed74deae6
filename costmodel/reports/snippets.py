"""Pieces of HTML that a notebook and a page share. They need no script or style sheet, and suit any theme."""

from collections.abc import Sequence
from html import escape

from costmodel.common.units import percent, printable
from costmodel.reports.drawing import SERIES, colours_of
from costmodel.reports.overviews.parts import Breakdown, Finding

ALARM = "color:#e8590c"
FAINT = "opacity:.72"
_KEY = "display:inline-block;margin-right:12px"
_TRACK = "display:flex;height:12px;border-radius:3px;overflow:hidden;background:#8882"


def text(plain: str) -> str:
    return escape(printable(plain))


def breakdown_html(breakdown: Breakdown) -> str:
    """One bar, divided into the parts. Where there is a limit, the empty end of the bar is what is left."""
    colours, shares = colours_of(breakdown.amounts), breakdown.shares
    length = max(breakdown.total, breakdown.limit or 0)
    bars = "".join(
        f'<div style="width:{breakdown.amounts[name] / length:.3%};background:{colours[name]}"></div>'
        for name in shares
    )
    keys = " ".join(
        f'<span style="{_KEY}"><span style="color:{colours[name]}">&#9632;</span> '
        f'{text(name)} <span style="{FAINT}">{breakdown.spell(breakdown.amounts[name])}'
        f"{f', {text(percent(share))}' * (len(shares) > 1)}</span></span>"
        for name, share in shares.items()
    )
    style = ALARM if breakdown.limit and length > breakdown.limit else FAINT
    return (
        f"<div><strong>{text(breakdown.title)}</strong> "
        f'<span style="{style}">{text(breakdown.sum_text)}</span>'
        f'<div style="{_TRACK};margin:5px 0">{bars}</div><div style="font-size:90%">{keys}</div></div>'
    )


def findings_html(findings: Sequence[Finding]) -> str:
    longest = max(finding.amount for finding in findings)
    return "".join(
        _finding(finding, finding.amount / longest if longest > 0 else 0.0) for finding in findings
    )


def _finding(finding: Finding, share: float) -> str:
    bar = f'<div style="width:{max(share, 0):.1%};background:{SERIES[1 if finding.caution else 0]}"></div>'
    caution = finding.caution and f' <span style="{ALARM}">{text(finding.caution)}</span>'
    code = finding.code and f" <code>{text(finding.code)}</code>"
    return (
        '<div style="display:flex;gap:14px;padding:9px 0;border-top:1px solid #8883">'
        f'<div style="flex:none;width:72px"><strong style="font-size:125%">{text(finding.figure)}</strong>'
        f'<div style="{_TRACK};height:5px">{bar}</div></div>'
        f'<div style="min-width:0;overflow-wrap:anywhere"><strong>{text(finding.title)}</strong>{caution}'
        f'<div>{text(finding.outcome)}{code}</div><div style="{FAINT}">{text(finding.why)}</div></div></div>'
    )
