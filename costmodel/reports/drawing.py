"""What drawings share: the colours of the page and the DOT file, and a chart as plain data for plotly.js."""

from collections.abc import Mapping
from html import escape
from typing import Any, NamedTuple

from costmodel.common.units import printable

CRITICAL = "#1d4ed8"
INACCURATE = "#9333ea"
MUTED = "#94a3b8"
INK = "#1e293b"
#: Okabe and Ito's set, which stays distinct under the common kinds of colour blindness.
SERIES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7c6f00")

_COLD, _HOT = (255, 250, 240), (249, 125, 50)
_GRID = "#e8edf3"

Json = dict[str, Any]

#: The series of the operators that have no colour of their own.
OTHER = "other"


def heat(share: float) -> str:
    """From near white at 0 to orange at 1, light enough throughout for dark text."""
    channels = (round(cold + (hot - cold) * share) for cold, hot in zip(_COLD, _HOT, strict=True))
    return "#" + bytes(channels).hex()


class Chart(NamedTuple):
    title: str
    caption: str
    traces: list[Json]
    layout: Json
    wide: bool = False


def layout(x: Json, y: Json, height: int = 360, **more: Any) -> Json:
    return {
        "xaxis": x,
        "yaxis": y,
        "height": height,
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
        "showlegend": True,
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "align": "left", "font": {"color": INK}},
        **more,
    }


def axis(title: str, **more: Any) -> Json:
    plain_axis = {"automargin": True, "gridcolor": _GRID, "zeroline": False}
    return {"title": {"text": plain(title), "standoff": 8}, **plain_axis, **more}


def log_axis(title: str, suffix: str = "", **more: Any) -> Json:
    return axis(title, type="log", **{"tickformat": "~s", "dtick": 1, "ticksuffix": suffix, **more})


def time_axis(title: str, **more: Any) -> Json:
    return axis(title, tickformat="~s", ticksuffix="s", **more)


def plain(text: object) -> str:
    """plotly.js reads some HTML, links too, in every label."""
    return escape(printable(str(text)), quote=False)


def hover(*lines: object) -> str:
    return "<br>".join(plain(line) for line in lines if line)


class Colours:
    """The costliest operators have a colour each, the same in every chart. The rest share one."""

    def __init__(self, times_s: Mapping[Any, float]) -> None:
        ranked = sorted((op for op in times_s if op != OTHER), key=lambda op: -times_s[op])
        self.by_series: dict[str, str] = dict(zip(ranked, SERIES, strict=False)) | {OTHER: MUTED}

    def series(self, op: str) -> str:
        return op if op in self.by_series else OTHER
