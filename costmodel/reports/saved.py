"""The versioned JSON report, written and read: `to_dict()` with `format` and `report`."""

import json
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NoReturn, get_type_hints

import pandas as pd
from pydantic import ConfigDict, TypeAdapter, ValidationError

from costmodel import __version__
from costmodel.common.errors import CostModelError, FileError
from costmodel.common.files import PathLike, read_text
from costmodel.common.json_tables import to_records, tupled
from costmodel.common.limits import MAX_TABLE_BYTES
from costmodel.estimator.result import Estimate
from costmodel.hardware.spec import Device
from costmodel.profiles.comparison import Comparison
from costmodel.profiles.kernel_times import TimedKernel
from costmodel.profiles.profile import Profile
from costmodel.reports.cells import flat, grid
from costmodel.reports.notebook import to_html
from costmodel.reports.overviews import Result, charts_of, kind_of, overview_of, shown_form
from costmodel.reports.record import Record
from costmodel.reports.text.sweep import sweep_text

#: Raise it when an older reader would misread a new file. Every earlier format must still load.
FORMAT = 1
_ENVELOPE = ("format", "report", "costmodel_version", "text", "digest")
_STRICT = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
#: pandas would make a value of anything: True of "false", or 1 of 1.5.
_CELL_TYPES = {"bool": list[bool], "int64": list[int], "Int64": list[int | None]}
#: What using the wrong kind of value raises.
_MISUSE = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    CostModelError,
)


def report_json(result: Result) -> str:
    shown: Any = shown_form(result)
    data = _sweep_dict(shown) if isinstance(shown, pd.DataFrame) else shown.to_dict()
    if isinstance(shown, Record):
        data = data | {"text": str(shown), "digest": shown.digest}
    envelope = {"format": FORMAT, "report": kind_of(result), "costmodel_version": __version__}
    return json.dumps(envelope | data, allow_nan=False, default=str) + "\n"


def read_report(path: PathLike) -> Result:
    """What was saved as `.json`: an Estimate, a Profile, a Comparison, a sweep's table, or else a Record."""
    return read_versioned(path)[0]


def read_versioned(path: PathLike) -> tuple[Result, str]:
    """With the version of costmodel that saved it."""
    data = _parsed(path)
    if not isinstance(data, dict) or not {"format", "report"} <= data.keys():
        raise FileError(
            f"{path} is not a saved report: it lacks the keys 'format' and 'report'. Save one with "
            "report('x.json') or --report x.json; read_profile opens other tools' profiles."
        )
    found = data["format"]
    if type(found) is int and found > FORMAT:
        raise FileError(
            f"{path} has the newer format {found}; this version reads {FORMAT}. Upgrade costmodel."
        )
    try:
        if type(found) is not int or found < 1 or not (str(data["report"]) in _READERS or "text" in data):
            raise ValueError(f"no version writes format {found!r:.40} of {data['report']!r:.40}")
        result = _READERS.get(data["report"], _record)(data)
        _check_that_it_shows(result)
    except _MISUSE as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise FileError(f"{path} is a damaged report ({cause:.200}). Write it again.") from error
    return result, f"{data.get('costmodel_version')!s:.40}"


def _parsed(path: PathLike) -> object:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON number")

    try:
        return json.loads(read_text(path, MAX_TABLE_BYTES), parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise FileError(
            f"{path} is not valid JSON ({error}). read_report opens a .json report; if this is one, "
            "it is damaged or cut short, so write it again."
        ) from error


def _estimate(data: Mapping[str, Any]) -> Estimate:
    estimate = Estimate.from_dict(data)
    _check_attributes(estimate)
    for table in ("caveats", "lanes", "memory", "pools", "nodes", "kernels", "tensors", "buffers"):
        if rows := estimate.rows(table):
            _check(table, rows, list[type(rows[0])])  # type: ignore[misc]
    nodes, devices = ({row.name for row in estimate.rows(table)} for table in ("nodes", "memory"))
    named = {
        *estimate.critical_path,
        *estimate.inaccurate_nodes,
        *(n for edge in estimate.edges for n in edge),
    }
    if absent := (named - nodes) | ({buffer.device for buffer in estimate.rows("buffers")} - devices):
        raise ValueError(f"it names {min(absent)!r} but has no row for it")
    if len(nodes) < len(estimate.rows("nodes")):
        raise ValueError("two nodes have one name")
    for spec in estimate.specs.values():
        Device(**spec)
    return estimate


def _profile(data: Mapping[str, Any]) -> Profile:
    _check("kernels", data["kernels"], list[TimedKernel], ConfigDict())
    profile = Profile.from_dict(data)
    _check_attributes(profile)
    return profile


def _comparison(data: Mapping[str, Any]) -> Comparison:
    comparison = Comparison.from_dict(data)
    _check_attributes(comparison)
    return comparison


def _sweep_dict(table: pd.DataFrame) -> dict[str, Any]:
    interrupted, table = bool(table.attrs.get("interrupted")), flat(table)
    types = {column: str(dtype) for column, dtype in table.dtypes.items()}
    return {
        "columns": types,
        "column_order": list(types),
        "points": to_records(table),
        "interrupted": interrupted,
    }


def _sweep(data: Mapping[str, Any]) -> pd.DataFrame:
    types = data["columns"]
    # Tools that sort a JSON file's keys would move the swept columns, which are known by their place.
    order = data.get("column_order", list(types))
    if sorted(order) != sorted(types):
        raise ValueError("column_order and columns differ")
    table = pd.DataFrame({name: _column(name, types[name], data["points"]) for name in order})
    kind_of(table)
    table.attrs["interrupted"] = data.get("interrupted") is True
    return table


def _column(name: str, dtype: str, points: list[Mapping[str, Any]]) -> "pd.Series[Any]":
    cells = [tupled(point[name]) for point in points]
    if dtype in _CELL_TYPES:
        _check(name, cells, _CELL_TYPES[dtype])
    # Text is left to pandas, whose type for it depends on its version.
    return pd.Series(cells, dtype=None if dtype == "str" else dtype)


def _record(data: Mapping[str, Any]) -> Record:
    own = {name: value for name, value in data.items() if name not in _ENVELOPE}
    return Record(data["report"], own, data["text"], data.get("digest", {}))


_READERS: dict[str, Callable[[Mapping[str, Any]], Result]] = {
    "estimate": _estimate,
    "profile": _profile,
    "comparison": _comparison,
    "sweep": _sweep,
}


def _check_attributes(result: object) -> None:
    """Every value that came from the file must have the type that its field or property declares."""
    fields = get_type_hints(type(result), localns={"pd": pd, "Estimate": Estimate, "Profile": Profile})
    for name, value in vars(result).items():
        member = getattr(type(result), name, None)
        if isinstance(member, cached_property):
            _check(name, value, get_type_hints(member.func, localns={"pd": pd})["return"])
        elif not name.startswith("_") and not isinstance(value, pd.DataFrame):
            _check(name, value, fields[name])


def _check(name: str, value: object, annotation: Any, config: ConfigDict = _STRICT) -> None:
    try:
        TypeAdapter(tuple[annotation], config=config).validate_python((value,))
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{step!r}]" for step in first["loc"][1:])
        raise ValueError(f"{name}{place} is {first['input']!r:.40}: {first['msg'].lower()}") from None


def _check_that_it_shows(result: Result) -> None:
    """What would fail when the result is first shown fails here, with the file's name."""
    sweep_text(result) if isinstance(result, pd.DataFrame) else str(result)
    view = overview_of(result)
    for table in (view.problems | view.tables).values():
        grid(table)
    if isinstance(result, Record):
        to_html(result)
        charts_of(result)
