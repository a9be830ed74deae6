"""Charts of a sweep: latency, throughput, memory and cost, against the batch or another swept size."""

from collections.abc import Iterator
from itertools import product
from math import inf, nan

import pandas as pd

from costmodel.reports.cells import cell, heading, is_numeric
from costmodel.reports.drawing import (
    CARD,
    DASHES,
    SERIES,
    Chart,
    Json,
    axis,
    hover,
    layout,
    log_axis,
    plain,
    round_values,
    time_axis,
)
from costmodel.reports.text.sweep import column_is, does_not_fit, is_inaccurate, point_name, settings, varied

#: A column's title, and the suffix of its ticks.
_FIGURES = {
    "latency_s": ("Latency", "s"),
    "throughput_per_s": ("Throughput a second", ""),
    "peak_memory_bytes": ("Peak memory", "B"),
    "cost_per_million": ("Cost a million", ""),
}


def sweep_charts(table: pd.DataFrame) -> Iterator[Chart]:
    table = table.replace({"throughput_per_s": {inf: nan}})  # of a graph that takes no time
    keys = varied(table)
    sizes = [
        key for key in keys if key in settings(table) and is_numeric(table[key]) and table[key].gt(0).all()
    ]
    # Latency is drawn against each size, and the other figures against the batch or else the first.
    ranked = sorted(sizes, key=lambda key: "batch" not in str(key).lower()) or [""]
    for column, size in dict.fromkeys([*product(["latency_s"], ranked), *product(_FIGURES, ranked[:1])]):
        title, suffix = _FIGURES[column]
        points = table[table[column].notna()] if column in table else table.head(0)
        if points.empty:
            continue
        ticks = {"tickformat": "~g"} if column == "cost_per_million" else {}
        if not size:
            yield _bars(points, column, keys, title, time_axis("") | {"ticksuffix": suffix} | ticks)
            continue
        y_axis = log_axis(title.lower(), suffix, tickvals=round_values(points[column].astype(float)), **ticks)
        x_axis = log_axis(
            heading(size), tickformat="~g", tickvals=sorted(map(float, points[size].unique()))[:24]
        )
        traces = list(_lines(table, column, size, [key for key in keys if key != size]))
        figure = layout(x_axis, y_axis, height=420, showlegend=len(traces) > 1)
        yield Chart(f"{title} against {heading(size)}", _caption(points, "point"), traces, figure)


def _caption(points: pd.DataFrame, mark: str) -> str:
    causes = {
        "does not fit in memory": does_not_fit(points),
        "cannot run": column_is(points, "can_run", False),
    }
    found = " or ".join(cause for cause, marked in causes.items() if marked.any())
    hollow = f"A hollow {mark} {found}. " * bool(found)
    doubtful = "A diamond" if mark == "point" else "A hatched bar"
    return hollow + f"{doubtful} has inaccurate nodes." * bool(is_inaccurate(points).any())


def _is_hollow(points: pd.DataFrame) -> "pd.Series[bool]":
    return does_not_fit(points) | column_is(points, "can_run", False)


def symbols(points: pd.DataFrame) -> list[str]:
    marks = zip(is_inaccurate(points), _is_hollow(points), strict=True)
    return [("diamond" if unsure else "circle") + "-open" * large for unsure, large in marks]


def _hovers(points: pd.DataFrame, column: str, keys: list[str]) -> list[str]:
    return [
        hover(
            point_name(point, keys),
            cell(column, point[column]),
            "cannot run" * (point.get("can_run") is False),
        )
        for point in points.to_dict("records")
    ]


def _lines(table: pd.DataFrame, column: str, size: str, others: list[str]) -> Iterator[Json]:
    """The first of the `others` picks a line's colour, and the rest its dashes."""
    records = table.to_dict("records")
    hues = [point_name(point, others[:1]) for point in records]
    styles = [point_name(point, others[1:]) for point in records]
    hue_order, style_order = list(dict.fromkeys(hues)), list(dict.fromkeys(styles))
    for (hue, style), line in table.groupby([pd.Index(hues), pd.Index(styles)], sort=False):
        points = line[line[column].notna()].sort_values(size)
        yield {
            "type": "scatter",
            "mode": "lines+markers",
            "name": plain(", ".join(filter(None, [str(hue), str(style)]))),
            "x": points[size].astype(float).tolist(),
            "y": points[column].astype(float).tolist(),
            "line": {
                "color": SERIES[hue_order.index(str(hue)) % len(SERIES)],
                "dash": DASHES[style_order.index(str(style)) % len(DASHES)],
                "width": 1.8,
            },
            "marker": {
                "size": 8,
                "symbol": symbols(points),
            },
            "hoverinfo": "text",
            "hovertext": _hovers(points, column, [*others, size]),
        }


def _bars(points: pd.DataFrame, column: str, keys: list[str], title: str, x_axis: Json) -> Chart:
    rows = list(range(len(points)))
    trace = {
        "type": "bar",
        "orientation": "h",
        "y": rows,
        "x": points[column].astype(float).tolist(),
        "marker": {
            "color": [CARD if large else SERIES[0] for large in _is_hollow(points)],
            "line": {"color": SERIES[0], "width": 1},
            "pattern": {"shape": ["/" * unsure for unsure in is_inaccurate(points)]},
        },
        "hoverinfo": "text",
        "hovertext": _hovers(points, column, keys),
    }
    names = [plain(point_name(point, keys)) for point in points.to_dict("records")]
    y_axis = axis(
        "", tickvals=rows, ticktext=names, autorange="reversed", showgrid=False, ticklabelstandoff=6
    )
    figure = layout(x_axis, y_axis, height=70 + 24 * len(rows), showlegend=False)
    return Chart(title, _caption(points, "bar"), [trace], figure)
