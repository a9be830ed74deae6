"""Charts of a result that is made of several estimates: a pipeline, or a language model's steps."""

from collections import Counter
from collections.abc import Iterator

from costmodel.common.units import amount, seconds
from costmodel.reports.drawing import (
    SERIES,
    Chart,
    Colours,
    axis,
    hover,
    layout,
    name_axis,
    stacked_bars,
)
from costmodel.reports.record import Record


def operator_charts(result: Record) -> Iterator[Chart]:
    rows = [row for row in result.digest["operators"] if row["time_s"]]
    if not rows:
        return
    shares: Counter[str] = Counter()
    for row in rows:
        shares[row["op"]] += row["share"]
    colours = Colours(shares)
    times_s: dict[str, Counter[str]] = {row["part"]: Counter() for row in rows}
    for row in rows:
        times_s[row["part"]][colours.series(row["op"])] += row["time_s"]
    traces = stacked_bars(list(times_s.values()), colours.by_series, seconds)
    figure = layout(
        axis("", ticksuffix="%", range=[0, 100]),
        name_axis(list(times_s)),
        80 + 36 * len(times_s),
        barmode="stack",
        barnorm="percent",
    )
    yield Chart("Time by operator", "Each bar is one run's kernels.", traces, figure, wide=True)


def generation_charts(llm: Record) -> Iterator[Chart]:
    yield from operator_charts(llm)
    rows = [row for row in llm.digest["batches"] if row["time_per_token_s"]]
    if len(rows) < 2:
        return
    each = [1 / row["time_per_token_s"] for row in rows]
    together = [rate * row["batch"] for rate, row in zip(each, rows, strict=True)]
    trace = {
        "type": "scatter",
        "mode": "lines+markers+text",
        "x": each,
        "y": together,
        "text": [f"batch {row['batch']:,}" for row in rows],
        "textposition": "top right",
        "cliponaxis": False,
        "line": {"color": SERIES[0], "width": 1.8},
        "marker": {"size": [15 if row["batch"] == llm.batch else 7 for row in rows], "opacity": 1},
        "hoverinfo": "text",
        "hovertext": [
            hover(f"{amount(whole)} tokens a second", f"{amount(own)} for each sequence")
            for own, whole in zip(each, together, strict=True)
        ],
    }
    speeds = axis("tokens a second for each sequence", range=[0, 1.25 * max(each)])
    figure = layout(speeds, axis("tokens a second in all", rangemode="tozero"), 360, showlegend=False)
    caption = "A larger batch shares the weights, and slows each sequence. The large point is this run."
    yield Chart("Other batches that fit", caption, [trace], figure, wide=True)
