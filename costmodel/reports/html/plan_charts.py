"""Charts of a plan: its alternatives side by side."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from costmodel.common.units import amount, seconds
from costmodel.planning.layouts.choices import SPLIT
from costmodel.reports.cells import cell
from costmodel.reports.drawing import (
    CARD,
    INK,
    Chart,
    axis,
    colours_of,
    hover,
    layout,
    log_axis,
    name_axis,
    plain,
    round_values,
    stacked_bars,
    time_axis,
)
from costmodel.reports.html.memory_charts import memory_bars
from costmodel.reports.overviews.llm import setup
from costmodel.reports.overviews.training_plan import kinds_of, phases_of
from costmodel.reports.record import Record
from costmodel.reports.text.training_plan import best_of_each_split

Row = Mapping[str, Any]
_MOST_BARS = 14


def triton_charts(plan: Record) -> Iterator[Chart]:
    rows = [row for row in plan.to_dict()["alternatives"] if row["devices"]]
    yield from _costs(rows, [row["conditions"] for row in rows], "p99_s", "p99")


def llm_charts(plan: Record) -> Iterator[Chart]:
    rows, frontier = (plan.to_dict()[name] for name in ("table", "frontier"))
    colours = colours_of(row["device"] for row in (*rows, *frontier))
    yield from _costs(rows, list(map(setup, rows)), "time_per_token_s", "each token")
    if frontier:
        yield _frontier(frontier, colours)


def training_charts(plan: Record) -> Iterator[Chart]:
    rows = best_of_each_split(plan.to_dict())[:_MOST_BARS]
    if not rows:
        return
    names = list(map(_short_layout, rows))
    traces = stacked_bars(list(map(phases_of, rows)), colours_of(phases_of(rows[0])), seconds)
    figure = layout(time_axis(""), name_axis(names), 90 + 26 * len(rows), barmode="stack")
    caption = "Communication is the part that is not hidden, and mb is the size of a micro-batch."
    yield Chart("A step in each layout", caption, traces, figure, wide=True)
    yield memory_bars(
        "Memory in each layout", names, list(map(kinds_of, rows)), plan.digest["capacity_bytes"]
    )


def _short_layout(row: Row) -> str:
    """The table has the rest of its settings."""
    split = " ".join(f"{name}{row[name]}" for name in SPLIT if row[name] > 1)
    recompute = row["recompute"] * (row["recompute"] != "none")
    return " ".join(filter(None, [split, f"mb{row['micro_batch']}", recompute]))


def _costs(rows: Sequence[Row], setups: Sequence[str], time: str, time_label: str) -> Iterator[Chart]:
    """By cost where there is a price, and else by the number of devices."""
    priced = any(row["cost_per_hour"] is not None for row in rows)
    column, title = ("cost_per_hour", "Cost an hour") if priced else ("devices", "Devices needed")
    pairs = [(row, how) for row, how in zip(rows, setups, strict=True) if row[column] is not None][
        :_MOST_BARS
    ]
    if not pairs:
        return
    colours = colours_of(row["device"] for row in rows)
    meets = [row.get("meets", True) for row, _ in pairs]
    trace = {
        "type": "bar",
        "orientation": "h",
        "y": list(range(len(pairs))),
        "x": [row[column] for row, _ in pairs],
        "width": 0.75,
        "marker": {
            "color": [
                colours[row["device"]] + "66" if ok else CARD
                for (row, _), ok in zip(pairs, meets, strict=True)
            ],
            "line": {"color": [colours[row["device"]] for row, _ in pairs], "width": 1},
        },
        "text": [plain(f"{cell(column, row[column])}: {how}") for row, how in pairs],
        "textangle": 0,
        "textfont": {"color": INK},
        "insidetextanchor": "start",
        "hoverinfo": "text",
        "hovertext": [hover(how, row[time] and f"{time_label} {seconds(row[time])}") for row, how in pairs],
    }
    names = name_axis([f"{row['devices']} x {row['device']}" for row, _ in pairs])
    caption = "The best come first." + " A hollow bar misses the limit." * (not all(meets))
    figure = layout(axis(""), names, 50 + 30 * len(pairs), showlegend=False)
    yield Chart(title, caption, [trace], figure, wide=True)


def _frontier(rows: Sequence[Row], colours: Mapping[str, str]) -> Chart:
    priced = all(row["cost_per_million_tokens"] for row in rows)
    column = "cost_per_million_tokens" if priced else "tokens_per_s_a_device"
    traces = [
        {
            "type": "scatter",
            "mode": "markers",
            "name": plain(device),
            "x": [row["tokens_per_s_a_user"] for row in own],
            "y": [row[column] for row in own],
            "marker": {"color": colour, "size": 9},
            "hoverinfo": "text",
            "hovertext": [
                hover(device, setup(row), f"{row['running']} at once", amount(row[column])) for row in own
            ],
        }
        for device, colour in colours.items()
        if (own := [row for row in rows if row["device"] == device])
    ]
    title = "cost a million tokens" if priced else "tokens a second for a device"
    costs = log_axis(title, tickformat=",~g", tickvals=round_values(row[column] for row in rows))
    figure = layout(axis("tokens a second for a user", rangemode="tozero"), costs, 380)
    caption = "Whatever the limits, nothing else gives a user as many tokens a second for less."
    return Chart("Speed against cost", caption, traces, figure, wide=True)
