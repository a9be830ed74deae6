"""Reading tables of kernel timings, from CSV files or from rows in memory."""

from __future__ import annotations

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from costmodel.calibration.gpu.kernel_graphs import SHAPES, KernelShape
from costmodel.common.csv_tables import Table, check_spelling, column_name, no_column, read_table
from costmodel.common.errors import FileError, OptionError, suggest
from costmodel.common.files import PathLike

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, str | int | float]
Tables: TypeAlias = "PathLike | pd.DataFrame | Iterable[PathLike] | Iterable[Mapping[str, Any]]"
#: The timings that include the host's whole call, and the others. docs/gpu.md says what each means.
CALL_TIMINGS = ("event", "wall")
_TIMINGS = {name: name for name in ("graph", "kernel", "loop", *CALL_TIMINGS)}
_SECONDS = {
    f"{word}_{unit}": seconds
    for word in ("latency", "time", "duration")
    for unit, seconds in {
        "us": 1e-6,
        "ms": 1e-3,
        "s": 1.0,
        "ns": 1e-9,
        "\N{GREEK SMALL LETTER MU}s": 1e-6,
    }.items()
}
_DTYPES = {name: name for name in ("float32", "tf32", "float16", "bfloat16", "float8", "int8")}
_LAYOUTS = {"": "", "nchw": "", "nhwc": "channels_last", "channels_last": "channels_last"}
_OPS = {name: name for name in SHAPES}
_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
#: A column that only one kind of kernel has, and the `op` that it stands for where there is none.
_IMPLIED_OPS = {"c_in": "conv", "q_len": "attention", "k": "matmul"}
_SIZES = tuple(dict.fromkeys(name for shape in SHAPES.values() for name in shape._fields[1:]))
_OPTIONAL = ("op", "device", "runtime", "layout", "flag", *_SIZES)
#: What other tools call our columns. A name that is listed twice gives both, as `stride` does.
_OTHER_NAMES = {
    "dtype": "precision data_type datatype",
    "op": "operator operation op_type",
    "device": "gpu",
    "layout": "memory_format data_format",
    "batch": "batch_size batchsize bs bsz b batches batch_count",
    "causal": "is_causal causal_mask",
    "heads": "num_heads n_heads nheads n_head num_q_heads q_heads num_attention_heads",
    "kv_heads": "num_kv_heads n_kv_heads nheads_kv nheads_k num_heads_kv num_key_value_heads",
    "head_dim": "head_size headdim d_head",
    "q_len": "seq_len seqlen seq_len_q seqlen_q query_len",
    "kv_len": "seq_len seqlen seq_len_kv seqlen_kv seqlen_k key_len",
    "c_in": "in_channels cin",
    "c_out": "out_channels cout",
    "h": "height",
    "w": "width",
    "kh": "kernel_size kernel_h",
    "kw": "kernel_size kernel_w",
    "stride_h": "stride strides",
    "stride_w": "stride strides",
    "pad_h": "pad pads padding padding_h",
    "pad_w": "pad pads padding padding_w",
    "groups": "group num_groups n_groups",
    "cols": "columns",
}
_FOR_TWO = {name for name, count in Counter(" ".join(_OTHER_NAMES.values()).split()).items() if count > 1}
#: In the name of a column that would make it another kernel, or of one that we cannot model.
_CHANGES_KERNEL = re.compile(r"batch|causal|mask|head|kv|stride|pad|group|dilat|window|layout|backward|bwd")
#: Columns that tell of a measurement without changing what was measured.
_REMARKS = re.compile(
    r"source|phase|kernel|algo|trans|split|tile|blocks|name|id|index|date|unnamed_\d+|notes?|comments?"
    r"|.*(flops|version|bandwidth|gb_?s|std|overhead).*"
)
_REQUIRED = (tuple(_SECONDS), ("dtype", *_OTHER_NAMES["dtype"].split()), ("timing",))
_MAY_BE_ZERO = ("pad_h", "pad_w", "causal")
_LARGEST_SIZE = 2**40
_SHORTEST_S, _LONGEST_S = 1e-7, 1e3

_DTYPES |= {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8", "half": "float16"}
_DTYPES |= {f"torch.{name}": _DTYPES[name] for name in ("float32", "float16", "bfloat16", "int8")}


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
    return [timing for table in _tables(tables) for timing in _timings(_in_our_names(table))]


def _tables(tables: Any) -> list[Table]:
    if isinstance(tables, str | os.PathLike):
        return [read_table(tables, _REQUIRED)]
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
    table = Table("The table of timings", columns, list(range(1, len(rows) + 1)))
    if len(columns) < len(keys):
        raise OptionError(f"{table.source} has two columns of one name, but for case or spaces. Rename one.")
    for names in _REQUIRED:
        if not table.first_of(names):
            raise OptionError(no_column(table.source, names, list(columns)))
    return table


def _in_our_names(table: Table) -> Table:
    """Every column is used, refused, or named in a warning."""
    given = dict(table.columns)
    used = {*_OPTIONAL, *_SECONDS, "dtype", "timing"}
    for ours, others in _OTHER_NAMES.items():
        for theirs in filter(given.__contains__, others.split()):
            used.add(theirs)
            cells = table.columns.get(ours, given[theirs])
            for row, (cell, other) in enumerate(zip(cells, given[theirs], strict=True)):
                # A name that gives two columns yields to each one's own.
                if cell and other and cell != other and theirs not in _FOR_TWO:
                    raise table.error(row, theirs, f"but {ours} is {cell!r}; remove one of the two columns")
            table.columns[ours] = [cell or other for cell, other in zip(cells, given[theirs], strict=True)]
    unknown = [name for name in given if name not in used and not _REMARKS.fullmatch(name[:100])]
    check_spelling(table.source, [*unknown, *(used & table.columns.keys())], list(used), _OPTIONAL)
    for name in filter(_CHANGES_KERNEL.search, unknown):
        neutral = ("", "1") if "dilat" in name else ("", "0", "false", "no", "none")
        for row, cell in enumerate(given[name]):
            if cell.casefold() not in neutral:
                remedy = f"name the column as one of {', '.join(_SIZES)}, or remove it or the row"
                raise table.error(row, name, f"which may make it another kernel; {remedy}")
    if unused := [name for name in unknown if not _CHANGES_KERNEL.search(name)]:
        warnings.warn(f"{table.source}: the fit does not use {', '.join(map(repr, unused))}.", stacklevel=2)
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
    for name, column in sizes.items():
        if name not in shape._fields and column[row] > 1:
            raise table.error(row, name, f"but op {op!r} takes only {', '.join(shape._fields[1:])}")
    return shape(op, **given)


def _runtime(named: str, timing: str) -> str:
    """A library's kernel on its own is what TensorRT's model of a one-operator graph prices."""
    if "inductor" in named or "compile" in named:
        return "pytorch-compile"
    return "pytorch" if "torch" in named or timing in CALL_TIMINGS else "tensorrt"
