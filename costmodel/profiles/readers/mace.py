"""The tables that MACE's benchmark logs."""

import re
from dataclasses import replace
from math import prod
from pathlib import Path

from costmodel.common.errors import FileError
from costmodel.ir.tensor import Shape
from costmodel.profiles.kernel_times import TimedKernel, kernel_table
from costmodel.profiles.profile import Profile
from costmodel.profiles.readers.events import MILLISECOND, duration, profile_name

Row = dict[str, str]
_HEADER = re.compile(r"\|\s*Op Type\s*\|.{0,200}Avg\(ms\)", re.IGNORECASE)


def recognises(text: str) -> bool:
    return bool(_HEADER.search(text))


def read(file: Path, text: str) -> Profile:
    if text.count("Stat by Op Type") > 1:
        raise FileError(f"{file} holds several benchmarks, which cannot be added up. Keep one to a file.")
    rows = _rows(text)
    # The tables by run order and by time list the same ops, and either may be cut short.
    listed = {row["name"]: _kernel(row) for row in reversed(rows) if "name" in row}
    kernels = sorted(listed.values(), key=lambda kernel: kernel.start_s or 0)
    by_type = {row["op type"]: row for row in rows if "op type" in row and "count" in row}
    named: dict[str, list[TimedKernel]] = {}
    for kernel in kernels:
        named.setdefault(kernel.op, []).append(kernel)
    rest = [unlisted for op, row in by_type.items() if (unlisted := _unlisted(row, named.get(op, [])))]
    if not kernels and not rest:
        raise ValueError("its tables have no rows")
    summary = next((row for row in reversed(rows) if "round" in row and "avg(ms)" in row), None)
    notes = []
    if rest:
        count = sum(kernel.repeats for kernel in rest)
        notes.append(f"{count} ops are not listed by name; their time comes from the table by op type.")
    if not by_type:
        notes.append("The table by op type is missing, so ops that are not listed cannot be counted.")
    return Profile(
        name=profile_name(file),
        source="mace",
        runtime="mace",
        kernels=kernel_table(kernels + rest),
        latency_s=_time_s(summary) if summary else None,
        notes=tuple(notes),
    )


def _rows(text: str) -> list[Row]:
    """The rows of all tables, keyed by their own headers. What precedes the first bar is the log's."""
    rows, header = [], None
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if {"op type", "round"} & {cell.lower() for cell in cells[:2]}:
            header = [cell.lower() for cell in cells]
        elif header and cells:
            if len(cells) != len(header):
                raise ValueError(f"the row {' '.join(cells)[:60]!r} does not fit its table's header")
            rows.append(dict(zip(header, cells, strict=True)))
    return rows


def _time_s(row: Row) -> float:
    return duration(row["avg(ms)"], row.get("name") or row.get("op type") or "the summary") * MILLISECOND


def _sizes(row: Row, column: str) -> Shape:
    """A cell such as [1,1]. Padding may be a word instead, and of several outputs the first is taken."""
    found = re.search(r"\[([\d, ]+)\]", row.get(column, ""))
    return tuple(map(int, found[1].split(","))) if found else ()


def _kernel(row: Row) -> TimedKernel:
    op, weights, output = row["op type"], _sizes(row, "filter shape"), _sizes(row, "output shape")
    summed = {"Conv2D": weights[1:], "FullyConnected": weights[1:], "DepthwiseConv2d": weights[2:]}.get(op)
    return TimedKernel(
        name=row["name"],
        op=op,
        start_s=duration(row["start"], row["name"]) * MILLISECOND,
        time_s=_time_s(row),
        macs=prod(output) * prod(summed) if summed else None,
        output_shapes=(output,) if output else (),
        kernel_shape=weights[2:],
        strides=_sizes(row, "stride"),
        pads=_sizes(row, "pad"),
        dilations=_sizes(row, "dilation"),
    )


def _unlisted(row: Row, named: list[TimedKernel]) -> TimedKernel | None:
    """One row for the ops of a type that no table names."""
    op = row["op type"]
    count = int(row["count"]) - len(named)
    if count <= 0:
        return None
    time_s = max(0.0, _time_s(row) - sum(kernel.time_s for kernel in named))
    rest = TimedKernel(f"{op} ({count} not listed)", time_s, op, repeats=count)
    if "macs" not in row:
        return rest
    return replace(rest, macs=int(row["macs"].replace(",", "")) - sum(kernel.macs or 0 for kernel in named))
