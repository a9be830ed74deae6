"""Putting a page together: the answer, the graph, the charts and the tables, with every script inline."""

from collections.abc import Iterable
from importlib.resources import files
from math import isfinite
from pkgutil import resolve_name
from typing import Any

import pandas as pd

from costmodel import __version__
from costmodel.common.extras import require
from costmodel.common.units import printable
from costmodel.estimator.result import Estimate
from costmodel.profiles.profile import Profile
from costmodel.reports import drawing
from costmodel.reports.cells import flat, grid
from costmodel.reports.drawing import Chart
from costmodel.reports.html.graph import graph_data
from costmodel.reports.overviews import Result, kind_named, kind_of, overview_of, shown_form
from costmodel.reports.overviews.estimate import NODES
from costmodel.reports.text.tables import header

_ASSETS = files("costmodel.reports.html") / "assets"
_SCRIPTS = ("graph.js", "page.js")


def page_libraries() -> tuple[Any, Any]:
    return require("jinja2", "report"), require("plotly.offline", "report")


def page(result: Result) -> str:
    jinja2, plotly = page_libraries()
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["printable"] = printable
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    result = shown_form(result)
    view, charts = overview_of(result), list(_charts(result))
    data = {
        "graph": graph_data(result) if isinstance(result, Estimate) else None,
        "charts": [{"data": chart.traces, "layout": chart.layout} for chart in charts],
        "tables": [_table(title, table, result) for title, table in (view.tables | view.details).items()],
    }
    text: str = environment.from_string(_asset("page.html")).render(
        view=view,
        problems={title: grid(table) for title, table in view.problems.items()},
        charts=charts,
        header=header(result) if isinstance(result, Estimate | Profile) else "",
        data=data,
        palette=drawing,
        version=__version__,
        style=_asset("page.css"),
        library=plotly.get_plotlyjs() if charts else "",
        script="\n".join(map(_asset, _SCRIPTS)),
    )
    return text


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _charts(result: Result) -> Iterable[Chart]:
    home = kind_named(kind_of(result)).charts
    return resolve_name(f"{__package__}.{home}")(result) if home else ()


def _table(title: str, table: pd.DataFrame, result: Result) -> dict[str, Any]:
    """Each cell's text, and for a column of numbers the values to sort by."""
    cells, frame = grid(table), flat(table)
    keys = [
        [value if isfinite(value) else None for value in frame[column].astype(float)] if numeric else None
        for column, numeric in zip(cells.columns, cells.numeric, strict=True)
    ]
    data = {"title": title, "headings": cells.headings, "rows": cells.rows, "keys": keys}
    if isinstance(result, Estimate) and title == NODES:
        return data | {"nodes": result.nodes.index.get_indexer(table.index).tolist()}
    return data
