"""A sweep's points: the figures that each comes back as, and their table with cost and the Pareto front."""

from collections.abc import Hashable, Mapping, Sequence
from math import inf, isnan, nan
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from costmodel.binding.dimensions import batch_axis
from costmodel.common.errors import CostModelError, DeviceError, FileError, OptionError
from costmodel.estimator.engine import Estimator
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.hardware.cluster import Cluster
from costmodel.hardware.spec import Device
from costmodel.ir.program import Program
from costmodel.planning.option_grid import Setting

_SECONDS_AN_HOUR = 3600
#: Each column after the settings, with its type. `object` keeps None, which is false where NaN is true.
_RESULTS: dict[str, Any] = {
    "latency_s": float,
    "throughput_per_s": float,
    "cost_per_million": float,
    "peak_memory_bytes": "Int64",
    "fits": object,
    "bottleneck": object,
    "inaccurate_share": float,
    "inferences": "Int64",
    "pareto": bool,
    "error": object,
}


class Point(NamedTuple):
    #: Its place in the table.
    row: int
    device: Device | Cluster
    options: Mapping[str, Any]


class Figures(NamedTuple):
    latency_s: float
    peak_memory_bytes: int
    fits: bool | None
    bottleneck: str
    inaccurate_share: float
    inferences: int
    #: Equal for the points of a graph whose inferences are the same job, so that they can be compared.
    workload: Hashable


class Failure(NamedTuple):
    """An exception as text, as not every one survives the way back from a worker."""

    message: str
    #: Set where an argument is at fault.
    argument_error: type[CostModelError] | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, OptionError | DeviceError | FileError):
            return cls(str(error), type(error))
        return cls(str(error) if isinstance(error, CostModelError) else f"{type(error).__name__}: {error}")


Outcome = Figures | Failure


class Evaluator:
    """Estimates the points of one graph, which share its shapes, work and timings."""

    def __init__(self, checked: CheckedGraph) -> None:
        self._checked = checked
        self._estimators: dict[Device | Cluster, Estimator] = {}

    def evaluate(self, point: Point) -> Outcome:
        try:
            estimator = self._estimator(point.device)
            result = estimator.estimate(self._checked, **point.options)
            program = estimator.program(self._checked, **point.options)
            inferences, sizes = _one_inference(self._checked, program)
            steering = repr([point.options.get(option) for option in ("values", "outputs")])
            memory = result.peak_memory_bytes, result.fits
            doubt = result.inaccurate_share
            return Figures(result.latency_s, *memory, result.bottleneck, doubt, inferences, (sizes, steering))
        except Exception as error:  # a user's rule may raise anything, and the other points still count
            return Failure.of(error)

    def _estimator(self, device: Device | Cluster) -> Estimator:
        if device not in self._estimators:
            first = next(iter(self._estimators.values()), None)
            self._estimators[device] = first.on(device) if first else Estimator(device)
        return self._estimators[device]


def _one_inference(checked: CheckedGraph, program: Program) -> tuple[int, Hashable]:
    """How many inferences a run makes, and every other size: of the inputs, and of the dimensions."""
    bound = {value.name: value.tensor.shape for value in program.inputs}
    declared = {source.tensor: source.shape or () for source in checked.sources if source.tensor in bound}
    axes = {name: axis for name, shape in declared.items() if (axis := batch_axis(shape)) is not None}
    if not axes:
        # Exported at a fixed batch, which then leads every input.
        axes = {name: 0 for name, shape in bound.items() if len(shape) > 1}
        axes = axes if len({bound[name][0] for name in axes}) == 1 else {}
    called_batch = [name for name in axes if "batch" in str(declared[name][axes[name] :][:1]).lower()]
    leader = next(iter(called_batch or axes), None)
    if leader is None:
        return 1, (tuple(bound.items()), frozenset(program.dims.items()))
    batch, dimension = bound[leader][axes[leader]], declared[leader][axes[leader] :][:1]
    shapes = tuple(
        (name, tuple(size for axis, size in enumerate(shape) if (axis, size) != (axes.get(name), batch)))
        for name, shape in bound.items()
    )
    return batch, (shapes, frozenset(item for item in program.dims.items() if item[0] not in dimension))


class Row(NamedTuple):
    graph: str
    device: str
    options: Mapping[str, Any]
    outcome: Outcome


def tabulate(
    rows: Sequence[Row], swept: Sequence[Setting], prices: Mapping[str, float] | None
) -> pd.DataFrame:
    results = [_results(row.outcome, (prices or {}).get(row.device, nan)) for row in rows]
    for index in _pareto_rows(rows, results):
        results[index]["pareto"] = True
    columns = {"graph": pd.Series([row.graph for row in rows]), "device": pd.Series([r.device for r in rows])}
    for setting, heading in _headings(swept).items():
        cells = [_cell(setting.read(row.options)) for row in rows]
        columns[heading] = pd.Series(cells, dtype=object if None in cells else None)
    for name, dtype in _RESULTS.items():
        if name != "cost_per_million" or prices is not None:
            columns[name] = _column([result.get(name) for result in results], dtype)
    return pd.DataFrame(columns)


def _column(cells: list[Any], dtype: Any) -> "pd.Series[Any]":
    if dtype == "Int64" and max(filter(None, cells), default=0) >= 2**63:
        dtype = object
    elif cells and all(isinstance(cell, bool) for cell in cells):
        dtype = bool  # so that `~table.fits` means what it says
    return pd.Series(cells, dtype=dtype)


def _results(outcome: Outcome, hourly_price: float) -> dict[str, Any]:
    if isinstance(outcome, Failure):
        return {"pareto": False, "error": outcome.message}
    throughput = outcome.inferences / outcome.latency_s if outcome.latency_s else inf
    cost = hourly_price / _SECONDS_AN_HOUR * 1e6 / throughput if throughput else nan
    return outcome._asdict() | {"throughput_per_s": throughput, "cost_per_million": cost, "pareto": False}


def _pareto_rows(rows: Sequence[Row], results: Sequence[Mapping[str, Any]]) -> list[int]:
    """Among the points that fit and do the same job: latency against cost, or else against throughput."""
    priced = any(not isnan(result.get("cost_per_million", nan)) for result in results)
    rivals: dict[Hashable, list[tuple[float, float, int]]] = {}
    for index, (row, result) in enumerate(zip(rows, results, strict=True)):
        if isinstance(row.outcome, Figures) and row.outcome.fits is not False:
            expense = result["cost_per_million"] if priced else -result["throughput_per_s"]
            entry = (row.outcome.latency_s, inf if isnan(expense) else expense, index)
            rivals.setdefault((row.graph, row.outcome.workload), []).append(entry)
    front = []
    for entries in rivals.values():
        best = None
        for latency_s, expense, index in sorted(entries):
            if best is None or expense < best[1] or (latency_s, expense) == best:
                best = (latency_s, expense)
                front.append(index)
    return front


def _headings(swept: Sequence[Setting]) -> dict[Setting, str]:
    """A dimension or tensor goes by its own name, unless another column has that."""
    short = [str(setting.name or setting.option) for setting in swept]
    taken = ["graph", "device", *_RESULTS, *short]
    return {s: name if taken.count(name) == 1 else str(s) for s, name in zip(swept, short, strict=True)}


def _cell(value: Any) -> Any:
    """Hashable, so that the table can be grouped by it."""
    if value is None or isinstance(value, str | Number):
        return value
    if isinstance(value, np.ndarray):
        return _cell(value.tolist())
    if isinstance(value, list | tuple):
        return tuple(map(_cell, value))
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={_cell(item)}" for key, item in value.items())
    return str(getattr(value, "__name__", value))
