"""What drawings share: the colours of the page and the DOT file, and a chart as plain data for plotly.js."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from itertools import cycle
from math import ceil, floor, inf, log10
from typing import Any, NamedTuple

from costmodel.common.units import printable

CRITICAL = "#1d4ed8"
INACCURATE = "#9333ea"
MUTED = "#94a3b8"
#: These follow the page's theme: its script looks them up in the style sheet.
INK, CARD, EDGE, _GRID = "var(--ink)", "var(--card)", "var(--edge)", "var(--line)"
#: Okabe and Ito's set, which stays distinct under the common kinds of colour blindness.
SERIES = ("#1a80bf", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#9c8f1f")

_COLD, _HOT = (255, 250, 240), (249, 125, 50)
#: The same thing has the same colour in every chart and report.
_USUAL_COLOURS = {
    name: colour
    for names in (
        ("forward", "backward", "recompute", "optimizer", "communication"),
        ("weights", "gradients", "activations", "KV cache"),
        ("prefill", "decode", "queue"),
        ("compute", "memory", "launch", "transfer"),
    )
    for name, colour in zip(names, SERIES, strict=False)
} | dict.fromkeys(("other", "bubble", "slack", "runtime and slack"), MUTED)
#: Of bars in a lane, or points in a curve: more than a screen has pixels for.
MOST_MARKS = 1500
_LONGEST_LABEL = 34
DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")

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
    #: A trace's "picks" has the label and the nodes' names for each of its marks.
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
        "paper_bgcolor": CARD,
        "plot_bgcolor": CARD,
        "showlegend": True,
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": CARD, "align": "left", "font": {"color": INK}},
        **more,
    }


def axis(title: str, **more: Any) -> Json:
    plain_axis = {"automargin": True, "gridcolor": _GRID, "zeroline": False}
    return {"title": {"text": plain(title), "standoff": 8}, **plain_axis, **more}


def log_axis(title: str, suffix: str = "", **more: Any) -> Json:
    return axis(title, type="log", **{"tickformat": "~s", "dtick": 1, "ticksuffix": suffix, **more})


def time_axis(title: str, **more: Any) -> Json:
    return axis(title, tickformat="~s", ticksuffix="s", **more)


def name_axis(names: Sequence[str], **more: Any) -> Json:
    """For horizontal bars at 0, 1, ... from the top. A long name keeps its end, where it differs."""
    labels = [name if len(name) <= _LONGEST_LABEL else f"\u2026{name[-_LONGEST_LABEL:]}" for name in names]
    ticks = {
        "tickvals": list(range(len(names))),
        "ticktext": list(map(plain, labels)),
        "ticklabelstandoff": 6,
    }
    return axis("", **ticks, showgrid=False, fixedrange=True, range=[len(names) - 0.5, -0.5]) | more


def round_values(values: Iterable[float]) -> list[float]:
    """Ticks for a log axis. Plotly's own leave the unit off all but the powers of ten."""
    drawn = [value for value in values if 0 < value < inf] or [1]
    low, high = log10(min(drawn)), log10(max(drawn))
    if high - low < 0.7:
        return sorted({float(f"{10 ** (low + (high - low) * part / 4):.3g}") for part in range(5)})
    steps = (1,) if high - low > 2 else (1, 2, 5)
    return [step * 10.0**power for power in range(floor(low), ceil(high) + 1) for step in steps]


def stacked_bars(
    bars: Sequence[Mapping[str, float]], colours: Mapping[str, str], spell: Callable[[float], str]
) -> list[Json]:
    """A trace for each part that some bar has. The layout needs barmode="stack"."""
    return [
        {
            "type": "bar",
            "orientation": "h",
            "name": plain(part),
            "y": list(range(len(bars))),
            "x": amounts,
            "width": 0.7,
            "marker": {"color": colour},
            "hoverinfo": "text",
            "hovertext": [hover(f"{part} {spell(amount)}") for amount in amounts],
        }
        for part, colour in colours.items()
        if any(amounts := [bar.get(part, 0) for bar in bars])
    ]


def limit_line(x: float) -> Json:
    line = {"color": INK, "width": 1, "dash": "dash"}
    return {"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", "line": line}


def byte_unit(largest_bytes: float) -> tuple[str, int]:
    """The unit for an axis, and its size."""
    power = min(max(int(largest_bytes).bit_length() - 1, 0) // 10, 4)
    return ("B", "KiB", "MiB", "GiB", "TiB")[power], 1024**power


def colours_of(names: Iterable[str]) -> dict[str, str]:
    listed = list(dict.fromkeys(names))
    usual = {name: _USUAL_COLOURS[name] for name in listed if name in _USUAL_COLOURS}
    free = cycle([colour for colour in SERIES if colour not in usual.values()] or SERIES)
    return {name: usual.get(name) or next(free) for name in listed}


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
