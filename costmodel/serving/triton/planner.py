"""`plan`: a rate and a latency limit in, a Plan of the devices and settings that meet them out."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from costmodel.common.caveats import Reason
from costmodel.common.errors import DeviceError, OptionError, suggest
from costmodel.common.files import PathLike, write_text
from costmodel.common.json_tables import json_ready
from costmodel.common.rendering import Reported, render
from costmodel.estimator.result import Estimate
from costmodel.estimator.sources import GraphLike, checked_graph_of
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.hardware import catalog
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.prices import hourly_prices
from costmodel.hardware.spec import Device
from costmodel.serving.checks import MAX_DEVICES, MAX_INSTANCES, number, seconds, whole_number
from costmodel.serving.triton.config import ModelConfig
from costmodel.serving.triton.estimated_times import BatchLatency, graph_and_config
from costmodel.serving.triton.fleet_search import Goal, Search, Trial
from costmodel.serving.triton.instances import OLD_MIN_COMPUTE_CAPABILITY
from costmodel.serving.triton.planned_config import requirements, starting_config
from costmodel.serving.triton.server import ServerSettings
from costmodel.serving.triton.simulation import Simulation
from costmodel.serving.triton.variants import SEARCHED, variants

if TYPE_CHECKING:
    import pandas as pd


_Value = TypeVar("_Value")
_COUNTS = ("devices", "servers", "max_batch_size", "instances", "devices_if_slow", "threads")


def plan(
    graph: GraphLike | ModelConfig,
    devices: DeviceLike | Iterable[DeviceLike],
    rate: float,
    p99_s: float,
    prices: Mapping[str, float] | None = None,
    *,
    config: PathLike | ModelConfig | None = None,
    request_size: int = 1,
    max_load: float = 0.9,
    max_devices: int = 1024,
    gpus_per_server: int = 8,
    batch_sizes: Iterable[int] | None = None,
    queue_delays_s: Iterable[float] | None = None,
    instances: Iterable[int] | None = None,
    seed: int = 0,
    execution_overhead_s: float = 0.0,
    request_overhead_s: float = 0.0,
    min_compute_capability: float = OLD_MIN_COMPUTE_CAPABILITY,
    **options: Any,
) -> Plan:
    """For each device, the fewest that serve `rate` Poisson requests a second with a p99 within `p99_s`.

    `prices` maps a device's name to its cost an hour. `config` is a config to start from; a model's folder as
    `graph` brings its own. Each request holds `request_size` samples, and no server is loaded past `max_load`
    of its capacity. `batch_sizes`, `queue_delays_s` and `instances` replace the values that are searched.
    The options are those of `estimate`, and `runtime`, `dtype` and `threads` may be lists to search.
    """
    if number("max_load", max_load) > 1:
        raise OptionError(f"max_load is a share of capacity, so at most 1, not {max_load!r}.")
    goal = Goal(
        rate=number("rate", rate),
        p99_s=seconds("p99_s", p99_s, may_be_zero=False),
        request_size=whole_number("request_size", request_size),
        max_load=float(max_load),
        max_devices=whole_number("max_devices", max_devices, most=MAX_DEVICES),
        gpus_per_server=whole_number("gpus_per_server", gpus_per_server, most=64),
        batch_sizes=_values("batch_sizes", batch_sizes, lambda n, v: whole_number(n, v, request_size)),
        queue_delays_s=_values("queue_delays_s", queue_delays_s, seconds),
        instances=_values("instances", instances, lambda n, v: whole_number(n, v, most=MAX_INSTANCES)),
        seed=whole_number("seed", seed, least=0, most=math.inf),
        settings=ServerSettings(
            execution_overhead_s, request_overhead_s, min_compute_capability=min_compute_capability
        ),
    )
    specs = _specs(devices)
    price_of = {} if prices is None else hourly_prices(prices, {spec.name: spec for spec in specs})
    checked_graphs: dict[int | PathLike, CheckedGraph] = {}
    candidates: list[Candidate] = []
    for spec in specs:
        # A model's folder may hold a file for each compute capability.
        source, base = graph_and_config(graph, config, spec)
        key = source if isinstance(source, os.PathLike) else 0
        if key not in checked_graphs:
            checked_graphs[key] = checked_graph_of(source)
        ways = [BatchLatency(checked_graphs[key], spec, way) for way in variants(spec, base, options)]
        candidates += _candidates(ways, base, goal, price_of.get(spec.name, math.nan))
    return Plan(goal.rate, goal.p99_s, candidates, by_cost=bool(price_of))


class PlanRow(NamedTuple):
    """One kind of device. Where it misses the goal, the figures are those of its nearest try."""

    device: str
    meets: bool = False
    devices: int | None = None
    servers: int | None = None
    max_batch_size: int | None = None
    queue_delay_s: float = math.nan
    instances: int | None = None
    p50_s: float = math.nan
    p99_s: float = math.nan
    load: float = math.nan
    mean_batch_size: float = math.nan
    cost_per_hour: float = math.nan
    #: With these settings, if batches take as long as the top of the estimate's interval.
    devices_if_slow: int | None = None
    inaccurate_share: float = math.nan
    #: The runtime and precision.
    conditions: str = ""
    problem: str = ""
    runtime: str | None = None
    #: None: as the model is stored.
    dtype: str | None = None
    #: Of each instance, on a CPU.
    threads: int | None = None
    cost_per_million: float = math.nan


class Candidate(NamedTuple):
    row: PlanRow
    #: None where the device cannot load the model.
    simulation: Simulation | None = None
    trials: tuple[Trial, ...] = ()
    notes: tuple[str, ...] = ()
    #: What the figures assume, and the config cannot bring about.
    requirements: tuple[str, ...] = ()


class Plan(Reported):
    """Each device's best candidate: those that meet the goal by cost or by count, then the rest by p99."""

    def __init__(self, rate: float, p99_s: float, candidates: Iterable[Candidate], by_cost: bool) -> None:
        self.rate = rate
        self.p99_s = p99_s
        self.by_cost = by_cost
        self._all = list(candidates)
        chosen: dict[str, Candidate] = {}
        for candidate in self._all:
            if _beats(candidate.row, chosen.setdefault(candidate.row.device, candidate).row):
                chosen[candidate.row.device] = candidate
        self._candidates = sorted(chosen.values(), key=lambda candidate: _rank(candidate.row))
        self.rows = [candidate.row for candidate in self._candidates]
        #: None where nothing meets the goal.
        self.best = self.rows[0] if self.rows[0].meets else None
        self.inaccurate_nodes = {
            name: reasons
            for candidate in reversed(self._candidates)
            if candidate.simulation
            for name, reasons in candidate.simulation.inaccurate_nodes.items()
        }
        notes = [*self._precision_notes(), *self._candidates[0].requirements]
        notes += self._candidates_notes()
        if unpriced := [row.device for row in self.rows if row.meets and math.isnan(row.cost_per_hour)]:
            notes += [f"No price is given for {', '.join(unpriced)}: ranked last."] * by_cost
        self.notes = list(dict.fromkeys(notes))

    def _candidates_notes(self) -> Iterator[str]:
        """One that holds for only some devices says which."""
        simulated = [candidate for candidate in self._candidates if candidate.simulation]
        for note in (note for candidate in simulated for note in candidate.notes):
            holders = [candidate.row.device for candidate in simulated if note in candidate.notes]
            is_clear = len(holders) == len(simulated) or holders[0] in note
            yield note if is_clear else f"{', '.join(holders)}: {note}"

    def _precision_notes(self) -> list[str]:
        """Where the search chose a precision, what it takes to do without."""
        stored = [c.row for c in self._all if c.row.dtype is None]
        if not (self.best and self.best.dtype and stored):
            return []
        row = min(stored, key=_rank)
        without = (
            f"it takes {row.devices} x {row.device} ({row.conditions})" if row.meets else "nothing meets it"
        )
        return [f"{self.best.dtype} may cost accuracy, which no estimate can tell. As stored, {without}."]

    @cached_property
    def table(self) -> pd.DataFrame:
        return _frame(self.rows)

    @cached_property
    def alternatives(self) -> pd.DataFrame:
        """As `table`, with a row for each runtime, precision and thread count that was simulated."""
        return _frame(self._alternatives())

    def _alternatives(self) -> list[PlanRow]:
        return sorted((candidate.row for candidate in self._all), key=_rank)

    @cached_property
    def trials(self) -> pd.DataFrame:
        """Every setting that was simulated. One that is not `confirmed` had a single short run."""
        import pandas as pd

        return pd.DataFrame(
            {"device": candidate.row.device, "devices": fleet.devices, **choice._asdict()}
            | {name: getattr(candidate.row, name) for name in SEARCHED}
            | dict(zip(Trial._fields[2:-1], figures, strict=True))
            for candidate in self._all
            for choice, fleet, *figures, _ in candidate.trials
        )

    def simulation(self, device: str | None = None) -> Simulation:
        """The run behind a row: one server under its share of the traffic. Without `device`, the winner's."""
        if device is None and self.best is None:
            raise OptionError(
                f"No device meets a p99 of {self.p99_s:g} s at {self.rate:g} requests/s. "
                f"To take the nearest all the same, name its device: {self.rows[0].device!r}."
            )
        by_name = {candidate.row.device: candidate for candidate in self._candidates}
        candidate = by_name.get(self.rows[0].device if device is None else device)
        if candidate is None:
            raise OptionError(f"The plan has no device {device!r}. {suggest(device, by_name)}")
        if candidate.simulation is None:
            raise OptionError(candidate.row.problem)
        return candidate.simulation

    def config(self, device: str | None = None) -> ModelConfig:
        """The config of each of a row's servers. Without `device`, the winner's."""
        return self.simulation(device).config

    def write_config(self, path: PathLike, device: str | None = None) -> Path:
        """Write `config(device)` to a file, or as config.pbtxt into a folder."""
        config = self.config(device)
        chosen = next(c for c in self._candidates if device in (None, c.row.device))
        text = render("text.serving.config_header", self, chosen.row, chosen.requirements) + config.to_pbtxt()
        return write_text(Path(path, "config.pbtxt") if os.path.isdir(path) else path, text)

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": next((c.simulation.config.name for c in self._candidates if c.simulation), ""),
            "by_cost": self.by_cost,
            "rate": self.rate,
            "p99_s": self.p99_s,
            "best": self.best and json_ready(self.best._asdict()),
            "table": [json_ready(row._asdict()) for row in self.rows],
            "alternatives": [json_ready(row._asdict()) for row in self._alternatives()],
            "inaccurate_nodes": self.inaccurate_nodes,
            "notes": self.notes,
        }

    def __str__(self) -> str:
        return render("text.serving.plan_text", self)

    __repr__ = __str__


def _frame(rows: list[PlanRow]) -> pd.DataFrame:
    import pandas as pd

    table = pd.DataFrame(rows)
    return table.astype({name: "Int64" for name in _COUNTS if table[name].isna().any()})


def _beats(row: PlanRow, earlier: PlanRow) -> bool:
    """Another runtime or precision is work and a risk, so it must save a device."""
    if earlier.meets:
        return row.meets and (row.devices or 0) < (earlier.devices or 0)
    return _rank(row) < _rank(earlier)


def _rank(row: PlanRow) -> tuple[float, ...]:
    if row.devices is None:
        return (2,)
    if not row.meets:
        return 1, row.p99_s, row.devices
    return 0, math.inf if math.isnan(row.cost_per_hour) else row.cost_per_hour, row.devices, row.p99_s


def _candidates(
    ways: list[BatchLatency], given: ModelConfig | None, goal: Goal, price: float
) -> Iterator[Candidate]:
    """A way is passed over where even full batches would take as many devices as an earlier one."""
    fewest, seen, refusals = math.inf, set(), []
    for latency in ways:
        try:
            base = starting_config(latency, given)
            run = latency.for_config(base).estimate(1)
            if (way := (run.runtime, run.dtype, run.threads)) in seen or (
                latency is not ways[0] and _refused(run)
            ):
                continue
            search = Search(latency, base, goal)
            seen.add(way)
            if search.least_devices() < fewest or fewest == math.inf:
                candidate = _candidate(latency, search, base, given, goal, price)
                fewest = min(fewest, candidate.row.devices or 0) if candidate.row.meets else fewest
                yield candidate._replace(
                    row=candidate.row._replace(runtime=way[0], dtype=way[1], threads=way[2])
                )
        except DeviceError as refusal:
            yield Candidate(
                PlanRow(latency.device.name, problem=str(refusal), dtype=latency.options.get("dtype"))
            )
            seen.add(("", None, None))
        except OptionError as refusal:  # such as CUDA graphs, which only one backend has
            refusals.append(refusal)
        if fewest == 1:
            return
    if refusals and not seen:
        raise refusals[0]


def _refused(run: Estimate) -> bool:
    return any(cause.reason in (Reason.CANNOT_RUN, Reason.UNSUPPORTED_DTYPE) for cause in run.rows("caveats"))


def _candidate(
    latency: BatchLatency,
    search: Search,
    base: ModelConfig,
    given: ModelConfig | None,
    goal: Goal,
    price: float,
) -> Candidate:
    best = search.best()
    result, meets = search.simulation_of(best), search.meets(best)
    band = result.batch_time_band
    if_slow = Search(latency, base, goal, band[1]).devices_needed(best.choice) if band and meets else None
    row = PlanRow(
        device=latency.device.name,
        meets=meets,
        devices=best.fleet.devices,
        servers=best.fleet.servers,
        **best.choice._asdict(),
        p50_s=best.p50_s,
        p99_s=best.p99_s,
        load=best.load,
        mean_batch_size=best.mean_batch_size,
        cost_per_hour=price * best.fleet.devices,
        cost_per_million=price * best.fleet.devices / 3600 / goal.rate * 1e6,
        devices_if_slow=if_slow and max(if_slow, best.fleet.devices),
        inaccurate_share=result.inaccurate_share,
        conditions=result.conditions,
        problem="" if meets else _shortfall(search, best, goal),
    )
    notes = list(result.model_notes)
    if not search.may_batch:
        notes.append("Batching is not searched: that needs a free first dimension and a max_batch_size.")
    if not base.inputs or not base.outputs:
        notes.append("The config does not list all inputs and outputs. Add them, or let Triton complete it.")
    if given and (replaced := _replaced(given, result.config)):
        notes.append(f"The planned config replaces the given one's {', '.join(replaced)}.")
    return Candidate(
        row, result, tuple(search.trials), tuple(notes), tuple(requirements(result.config, latency))
    )


def _replaced(given: ModelConfig, planned: ModelConfig) -> list[str]:
    before, after = given.message, planned.message
    return [field.name for field, value in before.ListFields() if getattr(after, field.name) != value]


def _shortfall(search: Search, nearest: Trial, goal: Goal) -> str:
    if search.floor_s > goal.p99_s:
        return f"One request alone takes {search.floor_s * 1e3:.3g} ms, so more devices do not help."
    if nearest.load > goal.max_load:
        return f"{nearest.fleet.devices} device(s) would be at {nearest.load:.0%} load. Raise max_devices."
    return f"No setting meets the limit within max_devices ({goal.max_devices})."


def _values(name: str, given: Any, check: Callable[[str, Any], _Value]) -> tuple[_Value, ...] | None:
    if given is None:
        return None
    values = tuple(dict.fromkeys(check(name, v) for v in (given if isinstance(given, Iterable) else [given])))
    if not values:
        raise OptionError(f"{name} is empty. Give at least one value, or leave it out.")
    return values


def _specs(devices: Any) -> tuple[Device, ...]:
    one_or_many = [devices] if isinstance(devices, str | Device | None) else devices
    specs = _values("devices", one_or_many, lambda _, device: catalog.device(device)) or ()
    names = [spec.name for spec in specs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise OptionError(
            f"Two different devices are named {repeated[0]!r}. Rename one with replace(name=...)."
        )
    return specs
