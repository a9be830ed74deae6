"""A table of names and times, as people save one."""

import re
from dataclasses import replace
from pathlib import Path

from costmodel.common.csv_tables import Table, read_table
from costmodel.common.errors import FileError, check_choice
from costmodel.profiles.kernel_names import fused_names, op_in
from costmodel.profiles.kernel_times import TimedKernel, kernel_table
from costmodel.profiles.profile import Profile
from costmodel.profiles.readers.events import profile_name

_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_SPELLINGS = {
    **{unit: unit for unit in _SECONDS},
    **{"sec": "s", "seconds": "s", "msec": "ms", "milliseconds": "ms", "nanoseconds": "ns"},
    **{"\N{GREEK SMALL LETTER MU}s": "us", "usec": "us", "microseconds": "us"},
}
_OPS = ("op", "op_type", "operator", "type")
_NAMES = ("name", "node", "node_name", "layer", "layer_name", "kernel", "kernel_name", "op_name", *_OPS)
_WORDS = (
    *("self_time", "time", "duration", "dur", "latency", "runtime", "elapsed", "elapsed_time", "exec_time"),
    *("execution_time", "avg", "average", "mean", "median", "avg_time", "average_time", "mean_time"),
    *("median_time", "avg_latency", "total_time", "total"),
)
#: Each accepted header, in order of preference, with the unit that it names.
_TIMES: dict[str, str | None] = {
    **{
        f"{word}{joint}{spelling}": unit
        for word in _WORDS
        for spelling, unit in _SPELLINGS.items()
        for joint in ("_", "_in_", "")
        if joint or spelling != "s"
    },
    **_SPELLINGS,
    **dict.fromkeys(_WORDS),
}
_TOTALS = ("total", "sum", "grand total", "subtotal")


def recognises(text: str) -> bool:
    header = rf"^(?=.*[,;\t])(?=.*\b({'|'.join(_NAMES)})\b).*\b({'|'.join(_WORDS)}|ms|us)(\b|_)"
    return any(re.search(header, line[:1000], re.IGNORECASE) for line in text.split("\n", 50)[:50])


def read(file: Path, unit: str | None) -> Profile:
    given = check_choice("unit", unit, _SECONDS) if unit is not None else None
    table = _read_table(file)
    names = table.columns[table.first_of(_NAMES) or ""]
    ops = table.columns.get(table.first_of(_OPS) or "", [""] * len(table))
    column, *others = (name for name in _TIMES if name in table.columns)
    times = _times_s(table, column, given)
    kernels = []
    notes = [f"Times are from the column {column}, not from {' or '.join(others)}."] if others else []
    for name, op, time_s, line in zip(names, ops, times, table.lines, strict=True):
        if name.casefold().rstrip(":") in _TOTALS:
            notes.append(f"Line {line} is a total, so it is not counted as a kernel.")
        elif not name:
            raise FileError(f"{file}, line {line}: a time without a name. Name the row, or remove it.")
        else:
            kernels.append(TimedKernel(name, time_s, op or op_in(name), fused_names(name)))
    if not kernels:
        raise FileError(f"{file} holds no timings: it has a header but no rows.")
    if repeated := len(kernels) - len({kernel.name for kernel in kernels}):
        notes.append(f"{repeated} row(s) repeat a name. Each row counts, so keep one run to a file.")
    return Profile(name=profile_name(file), source="csv", kernels=kernel_table(kernels), notes=tuple(notes))


def _read_table(file: Path) -> Table:
    try:
        return read_table(file, required=[_NAMES, list(_TIMES)])
    except FileError as error:
        # CheckedGraph every accepted header would bury the message.
        message = re.sub(r"'time_s'( or '\w+')+", "such as 'time_ms' or 'Time (us)'", str(error))
        raise FileError(re.sub(r"( or '\w+'){3,}", "", message)) from error


def _times_s(table: Table, column: str, given: str | None) -> list[float]:
    """The unit comes from the cell itself, else from the header, else from the caller."""
    cells = [
        re.fullmatch(r"(.*?)\s*([^\W\d]*)", cell.casefold(), re.DOTALL) for cell in table.columns[column]
    ]
    split = [(cell[1], _SPELLINGS[cell[2]]) if cell and cell[2] in _SPELLINGS else None for cell in cells]
    bare = [pair[0] if pair else cell for pair, cell in zip(split, table.columns[column], strict=True)]
    times = []
    for row, number in enumerate(replace(table, columns={column: bare}).numbers(column)):
        pair = split[row]
        unit = pair[1] if pair else _TIMES[column] or given
        if unit is None:
            remedy = f"rename the column to {column}_ms (or _s, _us, _ns), or give unit= (--unit)"
            raise table.error(row, column, f"which has no unit; {remedy}")
        if number < 0:
            raise table.error(row, column, "which is negative; mend or remove the row")
        times.append(number * _SECONDS[unit])
    return times
