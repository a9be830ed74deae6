"""Charts of a Comparison: each row's two times, and each operator's."""

from collections.abc import Iterator

from costmodel.common.units import seconds
from costmodel.profiles.comparison import Comparison
from costmodel.reports.cells import cell, flat
from costmodel.reports.drawing import (
    INK,
    MUTED,
    SERIES,
    Chart,
    Colours,
    Json,
    axis,
    hover,
    layout,
    log_axis,
    plain,
    time_axis,
)
from costmodel.reports.overviews.profile import side_labels

_MOST_POINTS = 3000
_MOST_OPERATORS = 12
_HEIGHT = 440


def comparison_charts(comparison: Comparison) -> Iterator[Chart]:
    if not comparison.table.empty:
        yield from _rows(comparison)
        yield _operators(comparison)


def _rows(comparison: Comparison) -> Iterator[Chart]:
    subject, reference = comparison.time_columns
    labels = [label.lower() for label in side_labels(comparison)]
    table = flat(comparison.table)
    both = table[(table[subject] > 0) & (table[reference] > 0)]
    if both.empty:
        return
    colours = Colours(both.groupby("op")[reference].sum().to_dict())
    points = both.nlargest(_MOST_POINTS, reference).to_dict("records")
    traces: list[Json] = [
        {
            "type": "scatter",
            "mode": "markers",
            "name": plain(series),
            "x": [point[reference] for point in own],
            "y": [point[subject] for point in own],
            "marker": {"color": colour, "size": 8, "opacity": 0.7},
            "hoverinfo": "text",
            "hovertext": [
                hover(
                    p["name"],
                    p["op"],
                    f"{labels[0]} {seconds(p[subject])}, {labels[1]} {seconds(p[reference])}",
                )
                for p in own
            ],
        }
        for series, colour in colours.by_series.items()
        if (own := [point for point in points if colours.series(point["op"]) == series])
    ]
    times_s = [point[side] for point in points for side in (subject, reference)]
    ends = [min(times_s) / 1.5, max(times_s) * 1.5]
    for factor, line in ((1, {"color": INK}), *((f, {"color": MUTED, "dash": "dot"}) for f in (0.5, 2))):
        guide = {"type": "scatter", "mode": "lines", "showlegend": False, "hoverinfo": "skip"}
        traces.append(guide | {"x": ends, "y": [factor * end for end in ends], "line": line | {"width": 1}})
    caption = "The times agree on the solid line, and differ by a factor of two on the dotted ones."
    if len(points) < len(table):
        caption += (
            f" {len(points):,} of {len(table):,} rows are drawn: the longest with a time on both sides."
        )
    figure = layout(log_axis(labels[1], "s"), log_axis(labels[0], "s"), height=_HEIGHT)
    yield Chart(f"{labels[0].capitalize()} against {labels[1]}", caption, traces, figure)


def _operators(comparison: Comparison) -> Chart:
    totals = comparison.by_op()[list(comparison.time_columns)].fillna(0.0)
    longest = totals.max(axis=1)
    totals = totals.loc[longest[longest > 0].nlargest(_MOST_OPERATORS).index]
    rows = list(range(len(totals)))
    traces: list[Json] = [
        {
            "type": "bar",
            "orientation": "h",
            "name": label.lower(),
            "y": rows,
            "x": totals[column].tolist(),
            "marker": {"color": colour},
            "hoverinfo": "text",
            "hovertext": [
                hover(str(op), f"{label.lower()} {cell(str(column), s)}") for op, s in totals[column].items()
            ],
        }
        for column, label, colour in zip(totals, side_labels(comparison), (SERIES[0], MUTED), strict=True)
    ]
    names = axis(
        "", tickvals=rows, ticktext=list(map(plain, totals.index)), showgrid=False, ticklabelstandoff=6
    )
    figure = layout(time_axis("time"), names | {"autorange": "reversed"}, height=_HEIGHT)
    return Chart("By operator", "The costliest operators, with their unmatched time.", traces, figure)
