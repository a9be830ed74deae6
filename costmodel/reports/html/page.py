"""Putting a page together: the answer, the graph, the charts and the tables, with every script inline."""

from importlib.resources import files
from math import isfinite
from typing import Any

import pandas as pd

from costmodel import __version__
from costmodel.common.extras import require
from costmodel.common.units import printable
from costmodel.estimator.result import Estimate
from costmodel.profiles.profile import Profile
from costmodel.reports import drawing, snippets
from costmodel.reports.cells import flat, grid
from costmodel.reports.drawing import Chart, Json
from costmodel.reports.html.graph import graph_data
from costmodel.reports.html.picks import numbered, row_picks
from costmodel.reports.html.sweep_chooser import chooser_data
from costmodel.reports.overviews import Result, charts_of, overview_of, shown_form
from costmodel.reports.overviews.estimate import NODES
from costmodel.reports.text.tables import header

_ASSETS = files("costmodel.reports.html") / "assets"
_SCRIPTS = ("dom.js", "selection.js", "graph.js", "tables.js", "charts.js", "chooser.js", "page.js")
#: A column with longer sentences wraps. Names are cut short instead.
_LONGEST_LINE = 48


def page_libraries() -> tuple[Any, Any]:
    return require("jinja2", "report"), require("plotly.offline", "report")


def page(result: Result) -> str:
    jinja2, plotly = page_libraries()
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["printable"] = printable
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    result = shown_form(result)
    view, charts = overview_of(result), sorted(charts_of(result), key=lambda chart: not chart.wide)
    index = (
        {node.name: i for i, node in enumerate(result.rows("nodes"))} if isinstance(result, Estimate) else {}
    )

    def picks(title: str, table: pd.DataFrame) -> list[tuple[str, list[int]]]:
        return numbered(row_picks(result, title, table), index) if isinstance(result, Estimate) else []

    tables = {title: table for title, table in (view.tables | view.details).items() if not table.empty}
    data = {
        "graph": graph_data(result) if isinstance(result, Estimate) else None,
        "chooser": chooser_data(result) if isinstance(result, pd.DataFrame) else None,
        "charts": [_figure(chart, index) for chart in charts],
        "problems": [pick for title, table in view.problems.items() for pick in picks(title, table)],
        "tables": [_table(title, table) | {"picks": picks(title, table)} for title, table in tables.items()],
    }
    text: str = environment.from_string(_asset("page.html")).render(
        view=view,
        problems={title: grid(table) for title, table in view.problems.items()},
        charts=charts,
        header=header(result) if isinstance(result, Estimate | Profile) else "",
        data=data,
        palette=drawing,
        snippets=snippets,
        version=__version__,
        style=_asset("page.css"),
        library=plotly.get_plotlyjs() if charts or data["chooser"] else "",
        script="\n".join(map(_asset, _SCRIPTS)),
    )
    return text


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _figure(chart: Chart, index: dict[str, int]) -> Json:
    """Only an estimate's page has nodes to pick."""
    traces = [
        trace | {"picks": numbered(trace["picks"], index) if index else None} if "picks" in trace else trace
        for trace in chart.traces
    ]
    return {"data": traces, "layout": chart.layout}


def _table(title: str, table: pd.DataFrame) -> Json:
    """Each cell's text, and for a column of numbers the values to sort by."""
    cells, frame = grid(table), flat(table)
    keys = [
        [value if isfinite(value) else None for value in frame[column].astype(float)] if numeric else None
        for column, numeric in zip(cells.columns, cells.numeric, strict=True)
    ]
    columns = zip(*cells.rows, strict=True)
    prose = [any(len(text) > _LONGEST_LINE and text.count(" ") > 4 for text in column) for column in columns]
    shown = {"headings": cells.headings, "rows": cells.rows, "keys": keys, "prose": prose}
    return {"title": printable(title), "ofNodes": title == NODES, **shown}
