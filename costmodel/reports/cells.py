"""A table's cells and headings as people read them. A column's name tells its unit."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd

from costmodel.common.units import amount, count, money, printable, seconds, size

_HEADINGS = {
    "macs": "MACs",
    "flops": "FLOPs",
    "mfu": "MFU",
    "macs_per_s": "MAC/s",
    "flops_per_s": "FLOP/s",
    "peak_flops_per_s": "peak FLOP/s",
    "bytes_per_s": "bandwidth",
    "cumulative_share": "cumulative",
    "ns_per_element": "ns/element",
    "buffer_id": "buffer",
    "throughput_per_s": "per second",
}
#: By the end of a column's name; the first match wins.
_FORMATS: dict[str, Callable[[Any], str]] = {
    "bytes_per_s": lambda rate: f"{count(rate)}{' ' * (rate < 999.5)}B/s",
    "_per_s": count,
    "_gb_s": "{:g}".format,
    "_s": seconds,
    "bytes": size,
    "share": "{:.1%}".format,
    "utilisation": "{:.1%}".format,
    "load": "{:.0%}".format,
    "cost_per_hour": money,
    "error": "{:+.1%}".format,
    "speedup": "{:.2f}x".format,
    "macs": count,
    "flops": count,
    "mfu": "{:.0%}".format,
}


class Grid(NamedTuple):
    """A table as plain text."""

    columns: list[str]
    headings: list[str]
    #: Which columns hold numbers, and so are set flush right.
    numeric: list[bool]
    rows: list[list[str]]


def grid(table: pd.DataFrame) -> Grid:
    """A named index becomes the first column. Columns with nothing in them are left out."""
    table = flat(table)
    columns = {name: [cell(name, value) for value in table[name].tolist()] for name in table.columns}
    columns = {name: cells for name, cells in columns.items() if any(cells) or table.empty}
    return Grid(
        list(columns),
        [heading(name) for name in columns],
        [is_numeric(table[name]) for name in columns],
        [list(row) for row in zip(*columns.values(), strict=True)],
    )


def flat(table: pd.DataFrame) -> pd.DataFrame:
    return table.reset_index(drop=not any(table.index.names)).rename(columns=str)


def is_numeric(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column) in ("integer", "floating", "mixed-integer-float")


def heading(column: str) -> str:
    short = (
        re.sub("_per_s$", "/s", column).replace("_gb_s", " GB/s").removesuffix("_s").removesuffix("_bytes")
    )
    return _HEADINGS.get(column) or printable(short.replace("_", " "))


def cell(column: str, value: Any) -> str:
    if isinstance(value, tuple | list):
        return _sequence(column, value)
    if pd.isna(value):
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        return printable(str(value))
    for ending, spell in _FORMATS.items():
        if column.endswith(ending):
            return spell(value)
    return str(value) if isinstance(value, int) or value.is_integer() else amount(value)


def _sequence(column: str, items: tuple[Any, ...] | list[Any]) -> str:
    if column.endswith("shapes"):
        return ", ".join("x".join(map(str, shape)) or "scalar" for shape in items)
    separator = (
        "x"
        if column in ("kernel_shape", "shape")
        else ", "
        if any(isinstance(i, str) for i in items)
        else ","
    )
    return printable(separator.join(map(str, items)))
