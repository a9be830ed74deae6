"""A sweep's points: the figures that each comes back as, and their table with cost and the Pareto front."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from math import inf, isnan, nan
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from costmodel.common.caveats import Reason
from costmodel.common.errors import CostModelError, DeviceError, FileError, OptionError
from costmodel.estimator.engine import Estimator
from costmodel.estimator.result import Estimate
from costmodel.estimator.training import batch_names
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.hardware.cluster import Cluster
from costmodel.hardware.spec import Device
from costmodel.planning.batch_axes import Batch, BatchAxes
from costmodel.planning.option_grid import Setting

#: A point with more of its time in inaccurate nodes is never called the best.
MOST_MARKED_SHARE = 0.5
_SECONDS_AN_HOUR = 3600
_CAUSES_NOTED = 3
_NO_BATCH = (
    "Nothing says which axis is a batch, so throughput and cost count a run as one inference. "
    "If the leading axis is one, give its size as batch=."
)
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
    "reserved_memory_bytes": "Int64",
    "near_memory_limit": object,
    "tf32": object,
    "cuda_graph": object,
    "guessed_size": object,
    "can_run": object,
    "notes": object,
}


class Point(NamedTuple):
    #: Its place in the table.
    row: int
    device: Device | Cluster
    options: Mapping[str, Any]

    def run(self, evaluator: "Evaluator") -> "Outcome":
        return evaluator.evaluate(self)


class Figures(NamedTuple):
    latency_s: float
    peak_memory_bytes: int
    fits: bool | None
    bottleneck: str
    inaccurate_share: float
    inferences: int
    reserved_memory_bytes: int | None
    near_memory_limit: bool
    tf32: str | None
    cuda_graph: bool | None
    #: The argument that pins it.
    guessed_size: str | None
    can_run: bool
    notes: tuple[str, ...]
    #: Equal for the points of a graph whose inferences are the same job, so that they can be compared.
    workload: Hashable
    #: How many of the point's device `parallel=` took. A Cluster counts as one.
    copies: int = 1

    @property
    def is_contender(self) -> bool:
        return self.fits is not False and self.can_run and self.inaccurate_share <= MOST_MARKED_SHARE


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
        self._batch_axes = BatchAxes(checked)
        self._estimators: dict[Device | Cluster, Estimator] = {}

    def evaluate(self, point: Point) -> Outcome:
        try:
            return self._figures(point)
        except Exception as error:  # a user's rule may raise anything, and the other points still count
            return Failure.of(error)

    def estimate(self, device: Device | Cluster, options: Mapping[str, Any]) -> Estimate:
        return self._estimator(device).estimate(self._checked, **options)

    def _figures(self, point: Point) -> Figures:
        result = self.estimate(point.device, point.options)
        batch = self._batch_axes.of_run(point.options, result.dims)
        steering = repr([point.options.get(option) for option in ("values", "outputs")])
        # Steps that train other parameters do another job.
        steering += repr(result.trained_parameters)
        return Figures(
            latency_s=result.latency_s,
            peak_memory_bytes=result.peak_memory_bytes,
            fits=result.fits,
            bottleneck=result.bottleneck,
            inaccurate_share=result.inaccurate_share,
            inferences=(1 if batch.inferences is None else batch.inferences)
            * self._unseen_replicas(point, result),
            reserved_memory_bytes=result.reserved_memory_bytes,
            near_memory_limit=result.near_memory_limit,
            tf32=result.tf32,
            cuda_graph=result.cuda_graph,
            guessed_size=guess.fix if (guess := result.guessed_size) else None,
            can_run=can_run(result),
            notes=tuple(_notes(result, batch)),
            workload=(batch.job, steering),
            copies=result.parallel.devices if result.parallel and isinstance(point.device, Device) else 1,
        )

    def _unseen_replicas(self, point: Point, result: Estimate) -> int:
        """Inputs whose shapes are fixed or pinned show one replica's batch."""
        if not result.parallel or point.options.get("batch") is not None:
            return 1
        is_pinned = not self._batch_axes.declared.keys().isdisjoint(point.options.get("shapes") or ())
        return result.parallel.dp if is_pinned or not batch_names(self._checked) else 1

    def _estimator(self, device: Device | Cluster) -> Estimator:
        if device not in self._estimators:
            first = next(iter(self._estimators.values()), None)
            self._estimators[device] = first.on(device) if first else Estimator(device)
        return self._estimators[device]


def can_run(result: Estimate) -> bool:
    return refusal_to_run(result) is None


def refusal_to_run(result: Estimate) -> str | None:
    return next((cause.detail for cause in result.rows("caveats") if cause.reason == Reason.CANNOT_RUN), None)


def _notes(result: Estimate, batch: Batch) -> Iterator[str]:
    yield from result.notes
    guess = result.guessed_size
    causes = sorted(
        result.rows("caveats"), key=lambda cause: (cause.reason != Reason.CANNOT_RUN, -cause.share)
    )
    for cause in [cause for cause in causes if cause != guess][:_CAUSES_NOTED]:
        yield f"{cause.reason.capitalize()}: {cause.detail}. Fix: {cause.fix}"
    if batch.inferences is None:
        yield _NO_BATCH


class Row(NamedTuple):
    graph: str
    device: str
    options: Mapping[str, Any]
    outcome: Outcome


def tabulate(
    rows: Sequence[Row], swept: Sequence[Setting], prices: Mapping[str, float] | None
) -> pd.DataFrame:
    results = [_results(row.outcome, (prices or {}).get(row.device, nan)) for row in rows]
    for row, result in zip(rows, results, strict=True):
        if prices is not None and row.device not in prices and isinstance(row.outcome, Figures):
            result["notes"] += (f"{row.device} has no price, so its cost is left out.",)
    for index in _pareto_rows(rows, results):
        results[index]["pareto"] = True
    columns: dict[str, Any] = {"graph": [row.graph for row in rows], "device": [row.device for row in rows]}
    for setting, heading in _headings(swept).items():
        cells = [_cell(setting.read(row.options)) for row in rows]
        columns[heading] = _column(cells, object) if None in cells else cells
    for name, dtype in _RESULTS.items():
        if name not in columns and (name != "cost_per_million" or prices is not None):
            columns[name] = _column([result.get(name) for result in results], dtype)
    return pd.DataFrame(columns, copy=False)


def _column(cells: list[Any], dtype: Any) -> Any:
    if dtype == "Int64" and max(filter(None, cells), default=0) < 2**63:
        return pd.array(cells, dtype="Int64")
    if cells and all(isinstance(cell, bool) for cell in cells):
        return np.array(cells)  # so that `~table.fits` means what it says
    return np.array(cells, dtype) if dtype in (float, bool) else pd.Series(cells, dtype=object)


def _results(outcome: Outcome, hourly_price: float) -> dict[str, Any]:
    if isinstance(outcome, Failure):
        return {"pareto": False, "error": outcome.message, "notes": ()}
    throughput = outcome.inferences / outcome.latency_s if outcome.latency_s else inf
    cost = hourly_price * outcome.copies / _SECONDS_AN_HOUR * 1e6 / throughput if throughput else nan
    return outcome._asdict() | {"throughput_per_s": throughput, "cost_per_million": cost, "pareto": False}


def _pareto_rows(rows: Sequence[Row], results: Sequence[Mapping[str, Any]]) -> list[int]:
    """Among the contenders that do the same job: latency against cost, or else against throughput."""
    priced = any(not isnan(result.get("cost_per_million", nan)) for result in results)
    rivals: dict[Hashable, list[tuple[float, float, int]]] = {}
    for index, (row, result) in enumerate(zip(rows, results, strict=True)):
        if isinstance(row.outcome, Figures) and row.outcome.is_contender:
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
    if isinstance(value, Device):
        return value.name
    if isinstance(value, np.ndarray):
        return _cell(value.tolist())
    if isinstance(value, list | tuple):
        return tuple(map(_cell, value))
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={_cell(item)}" for key, item in value.items())
    return str(getattr(value, "__name__", value))
