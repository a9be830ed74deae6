"""`plan`: a rate and a latency limit in, the devices and settings that meet them out."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, Unpack

from costmodel.common.errors import DeviceError, OptionError
from costmodel.common.files import PathLike
from costmodel.estimator.options import Options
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
from costmodel.serving.triton.plan_config import config_from_graph
from costmodel.serving.triton.plan_result import Candidate, Plan, PlanRow
from costmodel.serving.triton.server import Settings

_Value = TypeVar("_Value")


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
    **options: Unpack[Options],
) -> Plan:
    """For each device, the fewest that serve `rate` Poisson requests a second with a p99 within `p99_s`.

    `prices` maps a device's name to its cost an hour. `config` is a config to start from; a model's folder as
    `graph` brings its own. Each request holds `request_size` samples, and no server is loaded past `max_load`
    of its capacity. `batch_sizes`, `queue_delays_s` and `instances` replace the values that are searched.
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
        settings=Settings(
            execution_overhead_s, request_overhead_s, min_compute_capability=min_compute_capability
        ),
    )
    specs = _specs(devices)
    price_of = {} if prices is None else hourly_prices(prices, {spec.name: spec for spec in specs})
    checked_graphs: dict[int | PathLike, CheckedGraph] = {}
    candidates = []
    for spec in specs:
        # A model's folder may hold a file for each compute capability.
        source, base = graph_and_config(graph, config, spec)
        key = source if isinstance(source, os.PathLike) else 0
        if key not in checked_graphs:
            checked_graphs[key] = checked_graph_of(source)
        latency = BatchLatency(checked_graphs[key], spec, options)
        candidates.append(_candidate(latency, base, goal, price_of.get(spec.name, math.nan)))
    return Plan(goal.rate, goal.p99_s, candidates, by_cost=bool(price_of))


def _candidate(latency: BatchLatency, base: ModelConfig | None, goal: Goal, price: float) -> Candidate:
    name, base = latency.device.name, base or config_from_graph(latency)
    search = Search(latency, base, goal)
    try:
        best = search.best()
    except DeviceError as refusal:
        return Candidate(PlanRow(name, problem=str(refusal)))
    result, meets = search.simulate(best.choice, best.fleet), search.meets(best)
    band = result.batch_time_band
    if_slow = Search(latency, base, goal, band[1]).devices_needed(best.choice) if band and meets else None
    row = PlanRow(
        device=name,
        meets=meets,
        devices=best.fleet.devices,
        servers=best.fleet.servers,
        **best.choice._asdict(),
        p50_s=best.p50_s,
        p99_s=best.p99_s,
        load=best.load,
        mean_batch_size=best.mean_batch_size,
        cost_per_hour=price * best.fleet.devices,
        devices_if_slow=if_slow and max(if_slow, best.fleet.devices),
        inaccurate_share=result.inaccurate_share,
        conditions=result.conditions,
        problem="" if meets else _shortfall(search, best, goal),
    )
    notes = list(result.model_notes)
    if not search.may_batch:
        notes.append("Batching is not searched: that needs a free first dimension and a max_batch_size.")
    if not base.inputs:
        notes.append("The config lists no inputs or outputs. Add them, or let Triton complete it.")
    return Candidate(row, result, tuple(search.trials), tuple(notes))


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
