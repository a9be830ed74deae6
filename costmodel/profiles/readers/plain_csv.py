"""A table of names and times, as people and profilers save one."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import gcd, isclose
from pathlib import Path
from typing import NamedTuple

from costmodel.common.csv_tables import Table, column_name, parse_table
from costmodel.common.errors import FileError, OptionError, check_choice
from costmodel.estimator.kernel_tables import UNKNOWN_OP
from costmodel.profiles.kernel_names import fused_names, op_in
from costmodel.profiles.kernel_times import Run, TimedKernel
from costmodel.profiles.profile import Profile
from costmodel.profiles.readers.events import profile_of_runs

_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_SPELLINGS = {
    **{unit: unit for unit in _SECONDS},
    **dict.fromkeys(["sec", "secs", "second", "seconds"], "s"),
    **dict.fromkeys(["msec", "msecond", "millis", "milliseconds"], "ms"),
    **dict.fromkeys(["\N{GREEK SMALL LETTER MU}s", "usec", "usecond", "micros", "microseconds"], "us"),
    **dict.fromkeys(["nsec", "nsecond", "nanos", "nanoseconds"], "ns"),
}
_OPS = ("op", "op_type", "operator", "type", "layer_type", "node_type", "operation")
_NAMES = ("name", "node", "node_name", "layer", "layer_name", "kernel", "kernel_name", "op_name", *_OPS)
_CALLS = (
    *("calls", "count", "instances", "num_calls", "n_calls", "ncalls", "of_calls", "number_of_calls"),
    *("call_count", "times_called", "invocations", "occurrences", "repeats"),
)
_RUNS = ("run", "run_id", "iteration", "iter", "trial", "repeat", "rep", "repetition", "step")
#: Columns that tell apart measurements which must not be added up.
_SETTINGS = ("model", "device", "gpu", "batch", "batch_size", "precision", "dtype", "threads", "config")
#: What a time column holds, by the words of its header; the first of each is preferred.
_WORDS = {
    "self": "self_time self_cuda self_cuda_time_total self_cpu self_cpu_time_total",
    "total": "total_time total total_duration total_latency time_total",
    "plain": "time duration dur latency runtime elapsed elapsed_time exec_time execution_time"
    " kernel_time gpu_time cuda_time cpu_time",
    "average": "avg average mean avg_time average_time mean_time avg_latency avg_duration time_avg"
    " median median_time med",
}


class _Header(NamedTuple):
    holds: str
    unit: str | None


_TIMES = {
    f"{word}{ending}": _Header(holds, unit)
    for holds, words in _WORDS.items()
    for word in words.split()
    for ending, unit in [
        *((joint + spelt, unit) for spelt, unit in _SPELLINGS.items() for joint in ("_", "_in_", "")),
        ("", None),
    ]
    if ending != "s"
} | {spelt: _Header("plain", unit) for spelt, unit in _SPELLINGS.items()}
_TOTAL = re.compile(
    r"(grand |sub[ -]?)?totals?([ :(].*|_time|_latency)?|end[ _-]to[ _-]end( .*)?|gesamt|summe"
)
_MAYBE_TOTAL = re.compile(r"(^|[\W_])((sub)?totals?|sum|all|overall|e2e)($|[\W_])")
_AVERAGE = ("average", "avg", "mean")
#: Two statistics of the same calls, such as the mean and the median, lie within this share of each other.
_SAME_QUANTITY = 0.35


class _Row(NamedTuple):
    line: int
    name: str
    op: str
    time_s: float
    calls: int


def recognises(text: str) -> bool:
    for line in text[:100_000].split("\n")[:50]:
        names = {column_name(cell) for cell in re.split("[,;\t]", line)}
        if not names.isdisjoint(_NAMES) and not names.isdisjoint(_TIMES):
            return True
    return False


def read(file: Path, text: str, unit: str | None, warmup: int | None, runs: int | None) -> Profile:
    given = check_choice("unit", unit, _SECONDS) if unit is not None else None
    table = parse_table(str(file), text, [_NAMES, ["time_ms", "time_us", "duration_ms", "avg_ms", *_TIMES]])
    table, parts = _without_repeated_headers(_with_units_row(table))
    if not len(table):
        raise FileError(f"{file} holds no timings: it has a header but no rows.")
    notes: list[str] = []
    rows = list(_rows(table, given, notes))
    marked = [_without_totals(file, run, notes) for run in _marked_runs(table, rows, parts, runs)]
    if not all(marked):
        raise FileError(f"{file} holds no timings of kernels, only a total.")
    if len(marked) > 1 and runs not in (None, len(marked)):
        raise OptionError(f"{file} marks {len(marked)} runs, not runs={runs}. Leave that out.")
    split = marked if len(marked) > 1 else _unmarked_runs(file, marked[0], runs)
    kernels = [Run(None, list(map(_kernel, run))) for run in split]
    return profile_of_runs(file, kernels, warmup, tuple(notes[:10]), source="csv")


def _kernel(row: _Row) -> TimedKernel:
    op = row.op or op_in(row.name)
    return TimedKernel(row.name, row.time_s, op, fused_names(row.name), repeats=row.calls)


def _with_units_row(table: Table) -> Table:
    """Units in a row of their own, under the names, become part of those."""
    firsts = {
        name: column_name(cells[0]) for name, cells in table.columns.items() if name in _TIMES and cells
    }
    units = {name: _SPELLINGS[cell] for name, cell in firsts.items() if cell in _SPELLINGS}
    if not units or any(_TIMES[name].unit not in (None, unit) for name, unit in units.items()):
        return table
    renamed = {name: f"{name}_{unit}" for name, unit in units.items() if _TIMES[name].unit is None}
    columns = {renamed.get(name, name): cells[1:] for name, cells in table.columns.items()}
    return replace(table, columns=columns, lines=table.lines[1:])


def _without_repeated_headers(table: Table) -> tuple[Table, list[int]]:
    """Files that were joined end to end. Also returns which of them each row came from."""
    times = table.first_of(list(_TIMES)) or ""
    kept: list[int] = []
    parts = []
    for row, cell in enumerate(table.columns[times]):
        if column_name(cell) != times:
            parts.append(row - len(kept))
            kept.append(row)
    columns = {name: [cells[row] for row in kept] for name, cells in table.columns.items()}
    return replace(table, columns=columns, lines=[table.lines[row] for row in kept]), parts


# Which column holds the time.


def _rows(table: Table, given: str | None, notes: list[str]) -> Iterator[_Row]:
    name_column, op_column = table.first_of(_NAMES) or "", table.first_of(_OPS)
    ops = table.columns[op_column] if op_column else [""] * len(table)
    present = [name for name in _TIMES if name in table.columns and any(table.columns[name])]
    present = present or [table.first_of(list(_TIMES)) or ""]
    calls = _calls(table, present, given)
    column = _time_column(table, present, given, calls)
    if others := [name for name in present if name != column]:
        notes.append(f"Times are from the column {column}, not from {' or '.join(others)}.")
    per_call = _TIMES[column].holds == "average"
    cells = zip(table.lines, table.columns[name_column], ops, _times_s(table, column, given), strict=True)
    for (line, name, op, time_s), count in zip(cells, calls or [1] * len(table), strict=True):
        # Where the op is the name, it says nothing of whether a row is a total.
        op = "" if op_column == name_column and _MAYBE_TOTAL.search(name.casefold()) else op
        yield _Row(line, name or op, op, time_s * count if per_call else time_s, count)


def _calls(table: Table, present: Sequence[str], given: str | None) -> list[int] | None:
    """From their own column, or else from a total and an average."""
    if column := table.first_of(_CALLS):
        counts = table.numbers(column, blank=1)
        for row, count in enumerate(counts):
            if not (0 <= count < 2**53 and float(count).is_integer()):
                raise table.error(row, column, "which is not a number of calls")
        return list(map(int, counts))
    total, average = (_first_holding(present, holds) for holds in ("total", "average"))
    if not (total and average):
        return None
    pairs = zip(_times_s(table, total, given), _times_s(table, average, given, blank=0), strict=True)
    return [max(round(min(whole / each, 2**53)), 1) if each else 1 for whole, each in pairs]


def _first_holding(columns: Sequence[str], holds: str) -> str | None:
    return next((name for name in columns if _TIMES[name].holds == holds), None)


def _time_column(table: Table, present: Sequence[str], given: str | None, calls: list[int] | None) -> str:
    """Times that leave out nested calls come first. Columns that could equally be meant must agree."""
    several_calls = calls is not None and max(calls) > 1
    kinds = ["self", "total", "average"] if several_calls else ["self"]
    holds = next((kind for kind in kinds if _first_holding(present, kind)), None)
    if several_calls and holds is None:
        raise FileError(
            f"{table.source} counts calls, and {present[0]!r} could be one call's time or that of all. "
            "Name the column avg_ms or total_ms, with its own unit."
        )
    rivals = [name for name in present if holds in (None, _TIMES[name].holds)]
    # An unused device's column is all zeros.
    sums = {name: sum(_times_s(table, name, given, blank=0)) for name in rivals}
    column, *others = [name for name in rivals if sums[name]] or rivals
    for other in others:
        both_averages = _TIMES[column].holds == _TIMES[other].holds == "average"
        if not both_averages and not isclose(sums[column], sums[other], rel_tol=_SAME_QUANTITY):
            raise FileError(
                f"{table.source} has different times in {column!r} and {other!r}, and either could be a "
                "kernel's time in one run. Remove or rename the column that is not."
            )
    return column


def _times_s(table: Table, column: str, given: str | None, blank: float | None = None) -> list[float]:
    """The unit comes from the cell itself, else from a column of units, the header or the caller."""
    stated = _TIMES[column].unit
    if stated and given and stated != given:
        raise OptionError(f"{table.source} gives {column} in {stated}, not in {given}. Leave out the unit.")
    split = [_number_and_unit(cell) for cell in table.columns[column]]
    bare = replace(table, columns=table.columns | {column: [number for number, _ in split]})
    units = table.columns.get(table.first_of(("unit", "units", "time_unit")) or "", [""] * len(table))
    times = []
    for row, number in enumerate(bare.numbers(column, blank)):
        unit = split[row][1] or stated or _SPELLINGS.get(units[row].casefold()) or given
        if unit is None and number:
            remedy = f"rename the column to {column}_ms (or _s, _us, _ns), or give unit= (--unit)"
            raise table.error(row, column, f"which has no unit; {remedy}")
        if number < 0:
            raise table.error(row, column, "which is negative; mend or remove the row")
        times.append(number * _SECONDS[unit or "s"])
    return times


def _number_and_unit(cell: str) -> tuple[str, str | None]:
    ending = re.search(r"(?<![^\W\d])[^\W\d]{1,12}$", cell[-13:])
    unit = _SPELLINGS.get(ending[0].casefold()) if ending else None
    return (cell.removesuffix(ending[0]).rstrip(), unit) if ending and unit else (cell, None)


# Which rows are totals of others.


def _without_totals(file: Path, rows: list[_Row], notes: list[str]) -> list[_Row]:
    """A total is told by its name where that leaves no doubt, and else by its name and its value."""
    doubtful = {row.line for row in rows if _may_be_total(row)}
    sure_s = [row.time_s for row in rows if row.line not in doubtful]
    whole_s, section_s, kept = sum(sure_s), 0.0, []
    for row in rows:
        name = row.name.casefold()
        sums = [whole_s / max(len(sure_s), 1)] if name in _AVERAGE else [whole_s, section_s]
        adds_up = row.line in doubtful and any(isclose(row.time_s, each, rel_tol=0.01) for each in sums)
        if row.line in doubtful and (_TOTAL.fullmatch(name) or (adds_up and len(sure_s) > 1)):
            notes.append(f"Line {row.line} sums up other rows, so it is not counted as a kernel.")
            section_s = 0.0
        elif not name:
            raise FileError(f"{file}, line {row.line}: a time without a name. Name the row, or remove it.")
        elif row.line in doubtful and row in (rows[0], rows[-1]) and row.time_s >= 0.99 * whole_s > 0:
            raise _kernel_or_total(file, row)
        else:
            kept.append(row)
            section_s += row.time_s
    for row in _sums_of_others(kept):
        raise _kernel_or_total(file, row)
    return kept


def _may_be_total(row: _Row) -> bool:
    name = row.name.casefold()
    if op_in(row.op) != UNKNOWN_OP:
        return False
    return not name or name in _AVERAGE or bool(_TOTAL.fullmatch(name) or _MAYBE_TOTAL.search(name))


def _sums_of_others(rows: list[_Row]) -> Iterator[_Row]:
    """Under any name: a first or last row that equals the rest, or a module that equals its parts."""
    parts: dict[str, list[float]] = {}
    for row in rows:
        parts.setdefault(row.name.replace("/", ".").rpartition(".")[0], []).append(row.time_s)
    sums_s = {module: sum(times_s) for module, times_s in parts.items() if len(times_s) > 1}
    whole_s = sum(row.time_s for row in rows)
    for place, row in enumerate(rows):
        at_an_end = len(rows) > 3 and place in (0, len(rows) - 1)
        is_rest = at_an_end and isclose(2 * row.time_s, whole_s, rel_tol=1e-3)
        is_parts = isclose(row.time_s, sums_s.get(row.name.replace("/", "."), -1), rel_tol=0.1)
        if row.time_s and (is_rest or is_parts) and op_in(row.op or row.name) == UNKNOWN_OP:
            yield row


def _kernel_or_total(file: Path, row: _Row) -> FileError:
    return FileError(
        f"{file}, line {row.line}: {row.name[:60]!r} could be a kernel or the total of other rows. "
        "Remove a total; give a kernel its operator in a column named op."
    )


# Which rows belong to one run.


def _marked_runs(table: Table, rows: list[_Row], parts: list[int], runs: int | None) -> list[list[_Row]]:
    """Split by a column of runs or by repeated headers, where the same names come back."""
    for column in _SETTINGS if runs is None else ():
        if column in table.columns and len(_grouped(rows, table.columns[column])) > 1:
            raise FileError(
                f"{table.source} times the same names under several values of {column!r}. "
                "Keep the rows of one, or give runs=1 (--runs) if all are parts of one run."
            )
    keys = [table.columns[column] for column in _RUNS if column in table.columns]
    splits = (_grouped(rows, key) for key in [*keys, list(map(str, parts))])
    return next((split for split in splits if len(split) > 1), [rows])


def _grouped(rows: list[_Row], keys: Sequence[str]) -> list[list[_Row]]:
    """One group unless most rows have a namesake under another key: `step` may just number the rows."""
    groups: dict[str, list[_Row]] = {}
    for row, key in zip(rows, keys, strict=True):
        if key or not _may_be_total(row):
            groups.setdefault(key, []).append(row)
    spread = Counter(name for group in groups.values() for name in {row.name for row in group})
    recurring = sum(spread[row.name] > 1 for row in rows)
    numbers_rows = len(groups) == len(rows) and len(spread) > 1
    return list(groups.values()) if 2 * recurring > len(rows) and not numbers_rows else [rows]


def _unmarked_runs(file: Path, rows: list[_Row], runs: int | None) -> list[list[_Row]]:
    """Where every kernel is called a multiple of N times, only the user knows if those are N runs."""
    calls: Counter[str] = Counter()
    for row in rows:
        calls[row.name] += row.calls
    common = gcd(*calls.values())
    if runs is None and common > 1:
        raise FileError(
            f"In {file}, every kernel is called a multiple of {common} times, so it may hold several runs. "
            f"Say how many: runs={common} (--runs), or runs=1 if all of it is one run."
        )
    if runs in (None, 1):
        return [rows]
    assert runs is not None
    for name, count in calls.items():
        if count % runs:
            raise OptionError(f"{file} calls {name[:60]!r} {count} time(s), which {runs} runs cannot share.")
    if any(row.calls != 1 for row in rows):
        return [[row._replace(time_s=row.time_s / runs, calls=max(row.calls // runs, 1)) for row in rows]]
    split: list[list[_Row]] = [[] for _ in range(runs)]
    seen: Counter[str] = Counter()
    for row in rows:
        split[seen[row.name] * runs // calls[row.name]].append(row)
        seen[row.name] += 1
    return split
