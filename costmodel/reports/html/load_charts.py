"""Charts of a server under load: its times over the run, how they spread, and its batches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from costmodel.common.units import seconds, size
from costmodel.reports.cells import heading
from costmodel.reports.drawing import SERIES, Chart, Json, axis, byte_unit, layout, time_axis
from costmodel.reports.record import Record

Rows = Sequence[Mapping[str, Any]]
_HEIGHT = 320


def load_charts(run: Record) -> Iterator[Chart]:
    for column, time in run.digest["times"].items():
        title = heading(column).capitalize()
        yield _course(title, time["course"])
        yield _spread(title, time["percentiles"])
    if sizes := run.digest.get("batch_sizes"):
        yield _batch_sizes(sizes)
    if load := run.digest.get("load"):
        yield from _engine(load)


def _line(name: str, rows: Rows, column: str, colour: str, spell: Any, scale: int = 1) -> Json:
    return {
        "type": "scatter",
        "mode": "lines" if len(rows) > 1 else "markers",
        "name": name,
        "x": [row["time_s"] for row in rows],
        "y": [row[column] / scale for row in rows],
        "line": {"color": colour, "width": 1.8},
        "hoverinfo": "text",
        "hovertext": [f"{name} {spell(row[column])} at {seconds(row['time_s'])}" for row in rows],
    }


def _course(title: str, rows: Rows) -> Chart:
    traces = [
        _line(name, rows, f"{name}_s", SERIES[place], seconds) for place, name in enumerate(("p50", "p99"))
    ]
    figure = layout(time_axis("when the request is sent"), time_axis("", rangemode="tozero"), _HEIGHT)
    return Chart(f"{title} over the run", "A line that keeps rising is a queue that grows.", traces, figure)


def _spread(title: str, percentiles: Sequence[Sequence[float]]) -> Chart:
    trace = {
        "type": "scatter",
        "mode": "lines",
        "x": [time_s for _, time_s in percentiles],
        "y": [percent for percent, _ in percentiles],
        "line": {"color": SERIES[0], "width": 1.8},
        "hoverinfo": "text",
        "hovertext": [f"{percent:g}% within {seconds(time_s)}" for percent, time_s in percentiles],
    }
    shares = axis("requests within it", ticksuffix="%", range=[0, 102])
    figure = layout(time_axis(title.lower(), rangemode="tozero"), shares, _HEIGHT, showlegend=False)
    return Chart(f"{title}: the spread", "Of the requests that are answered.", [trace], figure)


def _batch_sizes(rows: Rows) -> Chart:
    sizes, counts = ([row[column] for row in rows] for column in ("batch_size", "count"))
    trace = {"type": "bar", "x": sizes, "y": counts, "width": 0.8, "marker": {"color": SERIES[0]}}
    whole = axis("batch size", dtick=max(sizes) // 16 or 1, range=[0.4, max(sizes) + 0.6], showgrid=False)
    figure = layout(whole, axis("executions"), 240, showlegend=False)
    return Chart("Batch sizes", "Batches grow when requests have to wait for an instance.", [trace], figure)


def _engine(rows: Rows) -> Iterator[Chart]:
    caption = "Of one replica, at its highest in each slice of the run."
    traces = [
        _line(name, rows, name, SERIES[place], str) for place, name in enumerate(("decoding", "waiting"))
    ]
    figure = layout(time_axis("time"), axis("requests", rangemode="tozero"), _HEIGHT)
    yield Chart("Requests in the engine", caption, traces, figure)
    unit, scale = byte_unit(max(row["kv_cache_bytes"] for row in rows))
    trace = _line("cache", rows, "kv_cache_bytes", SERIES[3], size, scale) | {"fill": "tozeroy"}
    figure = layout(time_axis("time"), axis(unit, rangemode="tozero"), _HEIGHT, showlegend=False)
    yield Chart("KV cache in use", caption, [trace], figure)
