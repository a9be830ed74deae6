"""Reading tables of kernel timings, from CSV files or from rows in memory."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from costmodel.calibration.gpu.kernel_graphs import SHAPES, KernelShape
from costmodel.common.csv_tables import Table, check_spelling, column_name, read_table
from costmodel.common.errors import FileError, OptionError, suggest
from costmodel.common.files import PathLike

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, str | int | float]
Tables: TypeAlias = "PathLike | pd.DataFrame | Iterable[PathLike] | Iterable[Mapping[str, Any]]"
#: The timings that include the host's whole call, and the others. docs/gpu.md says what each means.
CALL_TIMINGS = ("event", "wall")
_TIMINGS = {name: name for name in ("graph", "kernel", "loop", *CALL_TIMINGS)}
_SECONDS = {"latency_us": 1e-6, "latency_ms": 1e-3, "latency_s": 1.0}
_DTYPES = {name: name for name in ("float32", "tf32", "float16", "bfloat16", "float8", "int8")}
_LAYOUTS = {"": "", "nchw": "", "nhwc": "channels_last", "channels_last": "channels_last"}
_OPS = {name: name for name in SHAPES}
_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
#: A column that only one kind of kernel has, and the `op` that it stands for where there is none.
_IMPLIED_OPS = {"c_in": "conv", "q_len": "attention", "k": "matmul"}
_SIZES = tuple(dict.fromkeys(name for shape in SHAPES.values() for name in shape._fields[1:]))
_OPTIONAL = ("op", "device", "runtime", "layout", "flag", *_SIZES)
_REQUIRED = (tuple(_SECONDS), ("dtype",), ("timing",))
_MAY_BE_ZERO = ("pad_h", "pad_w", "causal")
_LARGEST_SIZE = 2**40
_SHORTEST_S, _LONGEST_S = 1e-7, 1e3

_SECONDS |= {name.replace("latency", "time"): factor for name, factor in _SECONDS.items()}
_DTYPES |= {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8"}


class KernelTiming(NamedTuple):
    #: The file and line, for messages.
    place: str
    source: str
    device: str
    #: The costmodel runtime that launches it as the measurement did.
    runtime: str
    timing: str
    dtype: str
    layout: str
    shape: KernelShape
    latency_s: float


def read_timings(tables: Tables) -> list[KernelTiming]:
    """Every row but those flagged `suspect`."""
    return [timing for table in _tables(tables) for timing in _timings(table)]


def _tables(tables: Any) -> list[Table]:
    if isinstance(tables, str | os.PathLike):
        return [read_table(tables, _REQUIRED, _OPTIONAL)]
    if hasattr(tables, "columns"):
        tables = tables.to_dict("records")
    items = list(tables) if isinstance(tables, Iterable) else [tables]
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        return [table for path in items for table in _tables(path)]
    if items and all(isinstance(item, Mapping) for item in items):
        return [_from_rows(items)]
    raise OptionError(f"Timings are CSV paths, a DataFrame or a list of dicts, not {tables!r:.60}.")


def _from_rows(rows: list[Mapping[Any, Any]]) -> Table:
    def text(value: object) -> str:
        return "" if str(value) in ("None", "nan", "<NA>") else str(value).strip()

    keys = dict.fromkeys(key for row in rows for key in row)
    columns = {column_name(str(key)): [text(row.get(key)) for row in rows] for key in keys}
    table = Table("The timings", columns, list(range(1, len(rows) + 1)))
    for names in _REQUIRED:
        if not table.first_of(names):
            raise OptionError(f"The timings have no column {names[0]!r}. {suggest(names[0], columns)}")
    check_spelling(table.source, list(columns), _OPTIONAL, _OPTIONAL)
    return table


def _timings(table: Table) -> Iterator[KernelTiming]:
    def words(column: str) -> list[str]:
        return [cell.casefold() for cell in table.columns.get(column, [""] * len(table))]

    def chosen(column: str, choices: Mapping[str, str]) -> list[str]:
        cells = words(column)
        for row, cell in enumerate(cells):
            if cell not in choices:
                advice = suggest(cell, filter(None, choices))
                raise FileError(f"{table.error(row, column, 'which is not known')} {advice}")
        return [choices[cell] for cell in cells]

    table.columns["causal"] = [_TRUTHS.get(cell, cell) for cell in words("causal")]
    table.columns["op"] = [op or _implied_op(table, row) for row, op in enumerate(words("op"))]
    sizes = {name: table.numbers(name, blank=0.0) for name in _SIZES if name in table.columns}
    ops, timings, dtypes = chosen("op", _OPS), chosen("timing", _TIMINGS), chosen("dtype", _DTYPES)
    layouts, latencies_s = chosen("layout", _LAYOUTS), _latencies_s(table)
    sources, devices, runtimes = words("source"), words("device"), words("runtime")
    for row, flag in enumerate(words("flag")):
        if flag != "suspect":
            yield KernelTiming(
                f"{table.source}, line {table.lines[row]}",
                sources[row],
                devices[row],
                _runtime(runtimes[row], timings[row]),
                timings[row],
                dtypes[row],
                layouts[row],
                _shape(table, row, ops[row], sizes),
                latencies_s[row],
            )


def _implied_op(table: Table, row: int) -> str:
    for column, op in _IMPLIED_OPS.items():
        if column in table.columns and table.columns[column][row]:
            return op
    return ""


def _latencies_s(table: Table) -> list[float]:
    column, *others = [name for name in _SECONDS if name in table.columns]
    if others:
        raise FileError(f"{table.source} has both {column!r} and {others[0]!r}. Remove or rename one.")
    latencies_s = [number * _SECONDS[column] for number in table.numbers(column)]
    for row, latency_s in enumerate(latencies_s):
        if not _SHORTEST_S <= latency_s <= _LONGEST_S:
            raise table.error(row, column, "which no kernel takes; check the unit, or remove the row")
    return latencies_s


def _shape(table: Table, row: int, op: str, sizes: Mapping[str, list[float]]) -> KernelShape:
    shape = SHAPES[op]
    given: dict[str, Any] = {}
    for name in shape._fields[1:]:
        if name in sizes and table.columns[name][row]:
            size, least = sizes[name][row], name not in _MAY_BE_ZERO
            if not (least <= size <= _LARGEST_SIZE and size.is_integer()):
                raise table.error(row, name, f"but it must be a whole number from {least:d} to 2**40")
            given[name] = int(size)
        elif name not in shape._field_defaults:
            raise FileError(f"{table.source}, line {table.lines[row]}: op {op!r} needs {name!r}. Fill it in.")
    return shape(op, **given)


def _runtime(named: str, timing: str) -> str:
    """A library's kernel on its own is what TensorRT's model of a one-operator graph prices."""
    if "inductor" in named or "compile" in named:
        return "pytorch-compile"
    return "pytorch" if "torch" in named or timing in CALL_TIMINGS else "tensorrt"
