"""CSV files as people save them: any common delimiter, title lines, blank rows, loose headers."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice

from costmodel.common.errors import FileError, LimitError
from costmodel.common.files import PathLike, read_text
from costmodel.common.limits import MAX_TABLE_BYTES

# Semicolon comes first, so that "0,5" in a file of one column is one number.
_DELIMITERS = ";\t,"
_MOST_TITLE_ROWS = 50
_MOST_NAMES_SHOWN = 20
_LONGEST_SHOWN = 100
#: Every row takes room in every column, however short it is.
_MOST_COLUMNS = 500
#: How a number looks under each decimal mark, where the other mark may group thousands.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?([1-9]\d{{0,2}}([{grouping}\s']\d{{3}})+|\d*)([{mark}]\d*)?(e[+-]?\d+)?", re.IGNORECASE
    )
    for mark, grouping in (".,", ",.")
}
_PLAIN = {
    ".": str.maketrans("", "", ", '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"),
    ",": str.maketrans(",", ".", ". '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"),
}
_UNIT = re.compile(r"_(?:[mun\N{GREEK SMALL LETTER MU}]?s|[a-z]*sec[a-z]*|min|h|[kmgt]i?b|bytes)$")
_OPEN_QUOTE = "a quote is left open, which takes the next rows into one cell. Close or remove it."
#: The line that it starts on, and its cells.
Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    """The cells of each column, stripped, under names spelt as `column_name` spells them."""

    source: str
    columns: dict[str, list[str]]
    lines: list[int]
    delimiter: str = ","

    def __len__(self) -> int:
        return len(self.lines)

    def first_of(self, names: Sequence[str]) -> str | None:
        """The first of several accepted names that the table has."""
        return next((name for name in names if name in self.columns), None)

    def error(self, row: int, column: str, problem: str) -> FileError:
        """An error that names the line and value of a cell; `problem` continues the sentence."""
        cell = self.columns[column][row][:_LONGEST_SHOWN]
        return FileError(f"{self.source}, line {self.lines[row]}: {column} is {cell!r}, {problem}.")

    def numbers(self, column: str, blank: float | None = None) -> list[float]:
        """A column of finite numbers. An empty cell becomes `blank`, or is an error without one."""
        cells = self.columns[column]
        if _may_be_grouped(cells):
            plain = _PLAIN[self._decimal_mark(column)]
            cells = [cell.translate(plain) if _decimal_marks(cell) else cell for cell in cells]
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

    def _decimal_mark(self, column: str) -> str:
        """The one that fits all the cells. Raises where none does, or where both give different numbers."""
        cells = self.columns[column]
        marked = [row for row, cell in enumerate(cells) if "," in cell or "." in cell]
        fitting = {".", ","}
        for row in marked:
            fitting.intersection_update(_decimal_marks(cells[row]) or fitting)
        if len(fitting) == 1:
            return fitting.pop()
        doubtful = [row for row in marked if _decimal_marks(cells[row])]
        commas = [row for row in doubtful if "," in cells[row]]
        if not doubtful or (fitting and not commas and not self._points_may_group(cells)):
            return "."
        raise self.error(
            (commas or doubtful)[0],
            column,
            f"where the {'comma' if commas else 'point'} could mark decimals or thousands; "
            "save the table with commas between cells, decimal points and no thousands separator",
        )

    def _points_may_group(self, cells: list[str]) -> bool:
        """For a column whose every point has three digits after it, as 1.250 has."""
        whole = [cell for cell in cells if cell.isdecimal() and cell != "0"]
        elsewhere = {_decimal_marks(cell) for column in self.columns.values() for cell in column}
        if any(len(cell) > 3 for cell in whole) or "." in elsewhere:
            return False
        # No format writes both 40 and 1.250 as decimals.
        uneven = bool(whole) and any("." in cell and cell.endswith("0") for cell in cells)
        return self.delimiter == ";" or (self.delimiter != "," and "," in elsewhere) or uneven


def _may_be_grouped(cells: list[str]) -> bool:
    """False for most columns, which `float` reads as they are."""
    if re.search(r"[,\s']", "".join(cells)):
        return True
    return all("," in _decimal_marks(cell) for cell in cells if "." in cell)


def _decimal_marks(cell: str) -> str:
    """Those under which `cell` is a number."""
    return "".join([mark for mark, number in _NUMBERS.items() if number.fullmatch(cell)])


def column_name(header: str) -> str:
    """Lower case, with underscores between words: "Time (ms)" becomes "time_ms"."""
    return re.sub(r"\W+", "_", header.casefold().replace("%", " percent")).strip("_")


def read_table(
    path: PathLike, required: Sequence[str | Sequence[str]], optional: Sequence[str] = ()
) -> Table:
    """Read the table whose header is the first row that has every `required` column.

    An entry of `required` is a name, or several names of which one must be there. Other columns are kept,
    but one that looks like a misspelling of an absent `optional` column is an error.
    """
    return parse_table(str(path), read_text(path, MAX_TABLE_BYTES), required, optional)


def parse_table(
    source: str, text: str, required: Sequence[str | Sequence[str]], optional: Sequence[str] = ()
) -> Table:
    """`read_table`, for text that has been read already."""
    wanted = [[need] if isinstance(need, str) else list(need) for need in required]
    delimiter, header_line, names = _find_header(source, text, wanted)
    if sum(map(bool, names)) > _MOST_COLUMNS:
        raise LimitError(f"{source} has more than {_MOST_COLUMNS} columns. Remove those that are not needed.")
    check_spelling(source, names, [*optional, *(name for need in wanted for name in need)], optional)
    places = _places(source, header_line, names)
    table = Table(source, {name: [] for name in places}, [], delimiter)
    for line, cells in _rows(source, text, delimiter):
        if line <= header_line:
            continue
        if any(_holds_rows(cell, delimiter, len(names)) for cell in cells if "\n" in cell):
            raise FileError(f"{source}, line {line}: {_OPEN_QUOTE}")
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
    absent: dict[str, list[str]] = {}
    for name in optional:
        if name not in names:
            absent.setdefault(_UNIT.sub("", name), []).append(name)
    for name in names:
        stem = _UNIT.sub("", name[:100])
        if name not in known and (near := get_close_matches(stem, absent, n=1, cutoff=0.85)):
            advice = _respelling(name.removeprefix(stem), near[0], absent[near[0]])
            raise FileError(f"{source}: unknown column {name!r}. {advice}")


def _respelling(unit: str, stem: str, choices: list[str]) -> str:
    """Never a name that would put the same numbers in another unit."""
    if same := next((name for name in (stem + unit, stem) if name in choices), None):
        return f"Did you mean {same!r}?"
    listed = " or ".join(map(repr, choices))
    if unit:
        return f"Convert its values to the unit of {listed}, and name it so."
    return f"Did you mean {listed}? The name must give the unit that its values are in."


def no_column(source: str, need: Sequence[str], names: Sequence[str]) -> str:
    """The message for a column that is missing. It suggests no name, as a near one may have another unit."""
    shown = [repr(name[:_LONGEST_SHOWN]) for name in names if name]
    has = ", ".join(shown[:_MOST_NAMES_SHOWN]) + ", ..." * (len(shown) > _MOST_NAMES_SHOWN)
    wanted = "such as " * (len(need) > 4) + " or ".join(map(repr, need[:4]))
    return f"{source} has no column {wanted}. It has {has or 'none'}."


def _rows(source: str, text: str, delimiter: str) -> Iterator[Row]:
    ended = False

    def lines() -> Iterator[str]:
        nonlocal ended
        yield from io.StringIO(text)
        ended = True

    reader, line = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            # Only an open quote makes the reader look past the last line before it hands a row over.
            if ended and ("\n" in cells[-1] or delimiter in cells[-1]):
                raise FileError(f"{source}, line {line}: {_OPEN_QUOTE}")
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise FileError(f"{source}, line {line}: {error}. Is a quote left open?") from error


def _holds_rows(cell: str, delimiter: str, width: int) -> bool:
    """Whether a cell of several lines is rows between two stray quotes, rather than a long comment."""
    later = (line.split(delimiter) for line in cell.split("\n")[1:])
    return any(
        len(parts) >= min(width, 2) and any(part.strip() and _decimal_marks(part.strip()) for part in parts)
        for parts in later
    )


def _find_header(source: str, text: str, wanted: list[list[str]]) -> tuple[str, int, list[str]]:
    def missing(names: list[str]) -> list[list[str]]:
        present = set(names)
        return [need for need in wanted if present.isdisjoint(need)]

    candidates, failures = [], []
    for delimiter in _DELIMITERS:
        try:
            for line, cells in islice(_rows(source, text, delimiter), _MOST_TITLE_ROWS):
                candidates.append((delimiter, line, [column_name(cell) for cell in cells]))
        except FileError as failure:  # It may be a failure under this delimiter only.
            failures.append(failure)
    best = min(candidates, key=lambda row: (len(missing(row[2])), -len(row[2]), row[1]), default=None)
    if best and not missing(best[2]):
        return best
    if failures:
        raise failures[-1]
    if best is None:
        raise FileError(f"{source} is empty. It needs a header row with {wanted[0][0]!r}.")
    raise FileError(no_column(f"{source}, line {best[1]},", missing(best[2])[0], best[2]))


def _places(source: str, line: int, names: list[str]) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, name in enumerate(names):
        if name and places.setdefault(name, place) != place:
            raise FileError(f"{source}, line {line}: two columns are named {name!r}. Rename one.")
    return places
