"""CSV files as people save them: any common delimiter, title lines, blank rows, loose headers."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice

from costmodel.common.errors import FileError, suggest
from costmodel.common.files import PathLike, read_text
from costmodel.common.limits import MAX_TABLE_BYTES

# Semicolon comes first, so that "0,5" in a file of one column is one number.
_DELIMITERS = ";\t,"
_MOST_TITLE_ROWS = 50
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")
Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    """The cells of each column, stripped, under names spelt as `column_name` spells them."""

    source: str
    columns: dict[str, list[str]]
    lines: list[int]

    def __len__(self) -> int:
        return len(self.lines)

    def first_of(self, names: Sequence[str]) -> str | None:
        """The first of several accepted names that the table has."""
        return next((name for name in names if name in self.columns), None)

    def error(self, row: int, column: str, problem: str) -> FileError:
        """An error that names the line and value of a cell; `problem` continues the sentence."""
        cell = self.columns[column][row]
        return FileError(f"{self.source}, line {self.lines[row]}: {column} is {cell!r}, {problem}.")

    def numbers(self, column: str, blank: float | None = None) -> list[float]:
        """A column of finite numbers. An empty cell becomes `blank`, or is an error without one."""
        cells = self._with_decimal_points(column)
        return [
            blank if blank is not None and not cell else self._number(row, column, cell)
            for row, cell in enumerate(cells)
        ]

    def _number(self, row: int, column: str, cell: str) -> float:
        try:
            number = float(cell)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise self.error(row, column, "which is not a number; mend or remove the row")
        return number

    def _with_decimal_points(self, column: str) -> list[str]:
        cells = self.columns[column]
        with_comma = [row for row, cell in enumerate(cells) if "," in cell]
        if not with_comma:
            return cells
        if any("." in cell for cell in cells) or all(
            _MAYBE_THOUSANDS.fullmatch(cells[row]) for row in with_comma
        ):
            raise self.error(
                with_comma[0],
                column,
                "where the comma could mark decimals or thousands; "
                "save the column with a decimal point and no thousands separator",
            )
        return [cell.replace(",", ".") for cell in cells]


def column_name(header: str) -> str:
    """Lower case, with underscores between words: "Time (ms)" becomes "time_ms"."""
    return re.sub(r"\W+", "_", header.casefold()).strip("_")


def read_table(
    path: PathLike, required: Sequence[str | Sequence[str]], optional: Sequence[str] = ()
) -> Table:
    """Read the table whose header is the first row that has every `required` column.

    An entry of `required` is a name, or several names of which one must be there. Other columns are kept,
    but one that looks like a misspelling of an absent `optional` column is an error.
    """
    source, text = str(path), read_text(path, MAX_TABLE_BYTES)
    wanted = [[need] if isinstance(need, str) else list(need) for need in required]
    delimiter, header_line, names = _find_header(source, text, wanted)
    check_spelling(source, names, [*optional, *(name for need in wanted for name in need)], optional)
    places = _places(source, header_line, names)
    table = Table(source, {name: [] for name in places}, [])
    for line, cells in _rows(source, text, delimiter):
        if line <= header_line:
            continue
        if any(cells[len(names) :]):
            raise FileError(
                f"{source}, line {line}: {len(cells)} cells under a header of {len(names)}. "
                f"Put quotes around cells that hold {delimiter!r}."
            )
        table.lines.append(line)
        for name, place in places.items():
            table.columns[name].append(cells[place] if place < len(cells) else "")
    return table


def check_spelling(source: str, names: Sequence[str], known: Sequence[str], optional: Sequence[str]) -> None:
    """Refuse an unknown column that is nearly an absent optional one: ignoring it would change the result."""
    absent = [name for name in optional if name not in names]
    for name in names:
        if name not in known and (near := get_close_matches(name, absent, n=1, cutoff=0.85)):
            raise FileError(f"{source}: unknown column {name!r}. Did you mean {near[0]!r}?")


def _rows(source: str, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise FileError(f"{source}, line {reader.line_num}: {error}. Is a quote left open?") from error


def _find_header(source: str, text: str, wanted: list[list[str]]) -> tuple[str, int, list[str]]:
    def missing(names: list[str]) -> list[list[str]]:
        return [need for need in wanted if not any(name in names for name in need)]

    candidates = [
        (delimiter, line, [column_name(cell) for cell in cells])
        for delimiter in _DELIMITERS
        for line, cells in islice(_rows(source, text, delimiter), _MOST_TITLE_ROWS)
    ]
    if not candidates:
        raise FileError(f"{source} is empty. It needs a header row with {wanted[0][0]!r}.")
    best = min(candidates, key=lambda row: (len(missing(row[2])), -len(row[2]), row[1]))
    if lacking := missing(best[2]):
        raise FileError(
            f"{source} has no column {' or '.join(map(repr, lacking[0]))}. "
            f"Of the columns on line {best[1]}: {suggest(lacking[0][0], filter(None, best[2]))}"
        )
    return best


def _places(source: str, line: int, names: list[str]) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, name in enumerate(names):
        if name and places.setdefault(name, place) != place:
            raise FileError(f"{source}, line {line}: two columns are named {name!r}. Rename one.")
    return places
