"""A workload of recorded requests, from a CSV file or a DataFrame."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from costmodel.common.csv_tables import check_spelling, column_name, read_table
from costmodel.common.errors import CostModelError, FileError, OptionError, suggest
from costmodel.common.files import PathLike
from costmodel.serving.checks import MAX_SECONDS, MAX_WHOLE_NUMBER, check_request_count
from costmodel.serving.workloads import Floats, Schedule, Traffic

if TYPE_CHECKING:
    import pandas as pd

_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_SEND = [f"send_{unit}" for unit in _PER_SECOND]
_TIMEOUT = [f"timeout_{unit}" for unit in _PER_SECOND]
_OPTIONAL = ["batch_size", "priority", "key", "shape", *_TIMEOUT]
# These are too far from the right spelling to be caught as typos, and too near to be ignored.
_NEAR_MISSES = {"batch": "batch_size", "timeout": "timeout_s", "cache_key": "key"}


class Replay:
    """Requests at given times: `send_s` and, where present, `batch_size`, `priority`, `timeout_s`, `key`.

    Times may instead be in `_ms`, `_us` or `_ns` columns. Equal `key` and size is an equal request to the
    cache. Requests with different `shape` labels do not share a batch. Rows may come in any order.
    """

    def __init__(self, requests: "pd.DataFrame | PathLike") -> None:
        columns = _from_file(requests) if isinstance(requests, str | os.PathLike) else _from_frame(requests)
        send_s = columns.seconds(_SEND, blank=None)
        self._rows = np.argsort(send_s, kind="stable")
        origin_s = float(send_s.min())
        self._traffic = Traffic.of(
            (send_s - origin_s)[self._rows],
            columns.whole_numbers("batch_size", least=1)[self._rows],
            columns.whole_numbers("priority", least=0)[self._rows],
            columns.seconds(_TIMEOUT, blank=0.0)[self._rows],
            columns.codes("key")[self._rows],
            columns.codes("shape")[self._rows],
            origin_s,
        )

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
            if found in cells and meant not in cells:
                raise FileError(f"{source}: unknown column {found!r}. Did you mean {meant!r}?")

    def seconds(self, names: list[str], blank: float | None) -> Floats:
        name = next((name for name in names if name in self._cells), None)
        if name is None:
            return np.zeros(self._count)
        values: Floats = np.asarray(self._numbers(name, blank), float) / _PER_SECOND[name.rpartition("_")[2]]
        self._require(np.isfinite(values), name, "which is not a number")
        self._require(values >= 0, name, "which is negative")
        self._require(
            values <= MAX_SECONDS, name, f"which is past {MAX_SECONDS:g} seconds; is the unit right"
        )
        return values

    def whole_numbers(self, name: str, least: int) -> Floats:
        if name not in self._cells:
            return np.full(self._count, float(least))
        values = np.asarray(self._numbers(name, least), float)
        is_valid = (values >= least) & (values <= MAX_WHOLE_NUMBER) & (values == np.floor(values))
        self._require(is_valid, name, f"but must be a whole number from {least} to {MAX_WHOLE_NUMBER}")
        return values

    def codes(self, name: str) -> NDArray[np.intp]:
        """Equal cells get equal numbers, and empty ones -1."""
        import pandas as pd

        if name not in self._cells:
            return np.full(self._count, -1)
        cells = pd.Series(self._cells[name], dtype=object)
        return pd.factorize(cells.map(str).where(cells.notna() & (cells != "")))[0]

    def _require(self, is_valid: NDArray[np.bool_], name: str, problem: str) -> None:
        if not is_valid.all():
            raise self._error(int(is_valid.argmin()), name, problem)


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
        raise OptionError(f"{source} has no column 'send_s'. Of its columns: {suggest('send_s', names)}")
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
