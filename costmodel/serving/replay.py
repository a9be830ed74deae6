"""A workload of recorded requests, from a CSV file or a DataFrame."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from costmodel.common.csv_tables import check_spelling, column_name, no_column, read_table
from costmodel.common.errors import CostModelError, FileError, OptionError
from costmodel.common.files import PathLike
from costmodel.serving.checks import MAX_SECONDS, MAX_TOKENS, MAX_WHOLE_NUMBER, check_request_count
from costmodel.serving.workloads import Floats, Schedule, Traffic

if TYPE_CHECKING:
    import pandas as pd

_UNITS = {
    1.0: ("s", "sec", "secs", "seconds"),
    1e3: ("ms", "msec", "millis", "milliseconds"),
    1e6: ("us", "\N{GREEK SMALL LETTER MU}s", "usec", "micros", "microseconds"),
    1e9: ("ns", "nsec", "nanos", "nanoseconds"),
}
_PER_SECOND = {unit: per_second for per_second, units in _UNITS.items() for unit in units}
_SHORTEST_FIRST = [unit for spellings in zip_longest(*_UNITS.values()) for unit in spellings if unit]
_SEND = [f"{name}_{unit}" for name in ("send", "send_time") for unit in _SHORTEST_FIRST]
_TIMEOUT = [f"timeout_{unit}" for unit in _SHORTEST_FIRST]
_SHAPE = ["shape", "input_shape", "seq_len", "seq_length", "sequence_length"]
#: A language model's two lengths, by our names and by those of the OpenAI API's usage and of common logs.
_TOKENS = {
    "prompt": ["prompt", "prompt_tokens", "input_tokens", "prompt_len", "input_len"],
    "generate": ["generate", "completion_tokens", "output_tokens", "generated_tokens", "output_len"],
}
_OPTIONAL = ["batch_size", "priority", "key", *_SHAPE, *_TIMEOUT, *_TOKENS["prompt"], *_TOKENS["generate"]]
# These are too far from the right spelling to be caught as typos, and too near to be ignored.
_NEAR_MISSES = {
    **dict.fromkeys(("batch", "samples", "request_size"), "batch_size"),
    **dict.fromkeys(("seq", "length", "dims", "input_length"), "shape"),
    "priority_level": "priority",
    "cache_key": "key",
}


class Replay:
    """Requests at given times: `send_s` and, where present, `batch_size`, `priority`, `timeout_s`, `key`.

    Times may instead be in `_ms`, `_us` or `_ns` columns. Equal `key` and size is an equal request to the
    cache. `shape` gives the sizes of a request's inputs, as in 1x128. Rows may come in any order.
    `prompt` and `generate` are a language model's lengths, in tokens.
    """

    def __init__(self, requests: "pd.DataFrame | PathLike") -> None:
        columns = _from_file(requests) if isinstance(requests, str | os.PathLike) else _from_frame(requests)
        send_s = columns.seconds(_SEND, blank=None)
        self._rows = np.argsort(send_s, kind="stable")
        origin_s = float(send_s.min())
        shapes, shape_labels = columns.codes(_SHAPE)
        traffic = Traffic.of(
            (send_s - origin_s)[self._rows],
            columns.whole_numbers("batch_size", least=1)[self._rows],
            columns.whole_numbers("priority", least=0)[self._rows],
            columns.seconds(_TIMEOUT, blank=0.0)[self._rows],
            columns.codes(["key"])[0][self._rows],
            shapes[self._rows],
        )
        self._traffic = replace(
            traffic, origin_s=origin_s, shape_labels=shape_labels, has_sizes=columns.has("batch_size")
        )
        self._tokens = {kind: columns.tokens(names, self._rows) for kind, names in _TOKENS.items()}

    def _lengths(self, kind: str) -> NDArray[np.int64] | None:
        """Of "prompt" or "generate", in order of sending; None where the table has no such column."""
        if isinstance(found := self._tokens[kind], CostModelError):
            raise found
        return found

    def schedule(self) -> Schedule:
        count, last_s = len(self._traffic), self._traffic.send_s[-1]
        # n arrivals have n - 1 gaps between them.
        return Schedule(self._traffic, last_s * count / max(1, count - 1), self._rows)


class _Columns:
    """The checks that a file and a DataFrame share; they differ in how a cell is parsed and pointed at."""

    def __init__(
        self,
        source: str,
        cells: Mapping[str, Any],
        numbers: Callable[[str, float | None], Any],
        error: Callable[[int, str, str], CostModelError],
    ) -> None:
        self._source, self._cells, self._numbers, self._error = source, cells, numbers, error
        self._count = len(next(iter(cells.values())))
        if not self._count:
            raise FileError(f"{source} has no requests under its header.")
        check_request_count(self._count)
        for found, meant in _NEAR_MISSES.items():
            if found in cells and not any(map(self.has, _SHAPE if meant == "shape" else [meant])):
                raise FileError(f"{source}: unknown column {found!r}. Did you mean {meant!r}?")
        for found in cells:
            if re.fullmatch(r"timeout(_[a-z]{1,7})?", found) and not any(map(self.has, _TIMEOUT)):
                raise FileError(
                    f"{source}: the column {found!r} names no unit that is known. "
                    f"Name it after its unit: {', '.join(_TIMEOUT[:4])}."
                )

    def has(self, name: str) -> bool:
        return name in self._cells

    def seconds(self, names: list[str], blank: float | None) -> Floats:
        """Where a table gives a time in two units, they must agree to the coarser one."""
        present = [name for name in names if self.has(name)]
        if not present:
            return np.zeros(self._count)
        finest, *others = sorted(present, key=_per_second, reverse=True)
        values = self._seconds(finest, blank)
        for name in others:
            agree = np.abs(self._seconds(name, blank) - values) <= 1 / _per_second(name)
            self._require(agree, name, f"which is not what {finest} says; drop one of the two columns")
        return values

    def _seconds(self, name: str, blank: float | None) -> Floats:
        values: Floats = np.asarray(self._numbers(name, blank), float) / _per_second(name)
        self._require(np.isfinite(values), name, "which is not a number")
        self._require(values >= 0, name, "which is negative")
        self._require(
            values <= MAX_SECONDS, name, f"which is past {MAX_SECONDS:g} seconds; is the unit right"
        )
        return values

    def whole_numbers(
        self, name: str, least: int, most: int = MAX_WHOLE_NUMBER, blank: int | None = None
    ) -> Floats:
        if name not in self._cells:
            return np.full(self._count, float(least))
        values = np.asarray(self._numbers(name, least if blank is None else blank), float)
        is_valid = (values >= least) & (values <= most) & (values == np.floor(values))
        self._require(is_valid, name, f"but must be a whole number from {least} to {most}")
        return values

    def tokens(self, names: list[str], rows: NDArray[np.intp]) -> NDArray[np.int64] | CostModelError | None:
        """A fault is handed back, as a column of such a name means nothing to a model of another kind."""
        name, *others = [*filter(self.has, names)] or [""]
        try:
            if others:
                raise FileError(f"{self._source} has both {name!r} and {others[0]!r}. Keep one.")
            return self.whole_numbers(name, 1, MAX_TOKENS, blank=0)[rows].astype(np.int64) if name else None
        except CostModelError as error:
            return error

    def codes(self, names: list[str]) -> tuple[NDArray[np.intp], tuple[str, ...]]:
        """Of the first of `names`: equal numbers for equal cells, -1 for empty ones, and their texts."""
        import pandas as pd

        name = next(filter(self.has, names), None)
        if name is None:
            return np.full(self._count, -1), ()
        cells = pd.Series(self._cells[name], dtype=object)
        texts = cells.map(str).str.strip()
        codes, distinct = pd.factorize(texts.where(cells.notna() & (texts != "")))
        return codes, tuple(distinct)

    def _require(self, is_valid: NDArray[np.bool_], name: str, problem: str) -> None:
        if not is_valid.all():
            raise self._error(int(is_valid.argmin()), name, problem)


def _per_second(column: str) -> float:
    return _PER_SECOND[column.rpartition("_")[2]]


def _from_file(path: PathLike) -> _Columns:
    table = read_table(path, [_SEND], _OPTIONAL)
    return _Columns(table.source, table.columns, table.numbers, table.error)


def _from_frame(frame: "pd.DataFrame") -> _Columns:
    import pandas as pd

    if not isinstance(frame, pd.DataFrame):
        raise OptionError(f"Replay takes a DataFrame or the path of a CSV file, not {type(frame).__name__}.")
    source, names = "The replayed DataFrame", [column_name(str(name)) for name in frame.columns]
    cells = {name: frame.iloc[:, place] for place, name in enumerate(names)}
    if not any(name in cells for name in _SEND):
        raise OptionError(no_column(source, _SEND, names))
    if repeated := [name for name in _SEND + _OPTIONAL if names.count(name) > 1]:
        raise OptionError(f"{source} has two columns named {repeated[0]!r}. Rename one.")
    check_spelling(source, names, _SEND + _OPTIONAL, _OPTIONAL)

    def numbers(name: str, blank: float | None) -> Floats:
        if cells[name].dtype.kind in "mM":
            raise OptionError(f"{source} holds dates or durations in {name!r}. Use .dt.total_seconds().")
        values = pd.to_numeric(cells[name], errors="coerce").to_numpy(float, na_value=np.nan)
        return values if blank is None else np.where(cells[name].isna(), blank, values)

    def error(row: int, name: str, problem: str) -> OptionError:
        cell = str(cells[name].iloc[row])
        return OptionError(f"{source}, row {frame.index[row]}: {name} is {cell!r}, {problem}.")

    return _Columns(source, cells, numbers, error)
