"""`simulate`: a config, batch times and a workload in, a Simulation out."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from costmodel.common.errors import OptionError
from costmodel.common.files import PathLike
from costmodel.common.rendering import render
from costmodel.serving.checks import check_request_count, number
from costmodel.serving.replay import Replay
from costmodel.serving.triton.batch_times import BatchTimes, FunctionTimes
from costmodel.serving.triton.config import ModelConfig
from costmodel.serving.triton.instances import OLD_MIN_COMPUTE_CAPABILITY
from costmodel.serving.triton.records import PHASES, Fate
from costmodel.serving.triton.repository import as_config
from costmodel.serving.triton.server import (
    Pricing,
    Server,
    ServerSettings,
    capacity_per_s,
    full_batch,
    like_requests,
)
from costmodel.serving.triton.statistics import (
    Statistics,
    count_statistics,
    prometheus_text,
    read_stats,
    side_by_side,
)
from costmodel.serving.workloads import Arrivals, Concurrency, Floats, Poisson, Schedule, Traffic

if TYPE_CHECKING:
    import pandas as pd


_OUTCOME_OF_FATE = np.array(["ok", "ok", "timeout", "queue_full", "too_large"], object)
_NEAR_CAPACITY = 0.9
_FEW_ANSWERS = 500
_FIGURES = (
    "device_name",
    "conditions",
    "instances",
    "outcomes",
    "duration_s",
    "mean_s",
    "p50_s",
    "p95_s",
    "p99_s",
    "throughput_per_s",
    "samples_per_s",
    "mean_batch_size",
    "utilisation",
    "capacity_per_s",
    "load",
    "past_capacity",
    "batch_time_band",
    "inaccurate_nodes",
    "inaccurate_share",
    "notes",
)
Workload = Poisson | Concurrency | Replay


def simulate(
    config: PathLike | ModelConfig,
    latency: Callable[[int], float] | Statistics,
    workload: Workload,
    *,
    execution_overhead_s: float = 0.0,
    request_overhead_s: float = 0.0,
    cache_lookup_s: float = 0.0,
    cache_insertion_s: float = 0.0,
    cache_entries: int | None = None,
    gpus: int | None = None,
    min_compute_capability: float = OLD_MIN_COMPUTE_CAPABILITY,
    auto_complete: bool = True,
) -> Simulation:
    """Run `workload` through Triton's scheduler, from an empty server until the last answer.

    `config` is a config.pbtxt, a model's folder, or what `read_config` returns. `latency` is what
    `batch_latency` or `read_stats` returns, or any function from batch size to seconds, asked once a size.
    The execution overhead keeps an instance busy; the request overhead is seen only by the client.
    `cache_entries` bounds the response cache (0: the server has none). `gpus` is how many the server has.
    `auto_complete` is False for a server started with --disable-auto-complete-config.
    """
    settings = ServerSettings(
        execution_overhead_s,
        request_overhead_s,
        cache_lookup_s,
        cache_insertion_s,
        cache_entries,
        gpus,
        min_compute_capability,
        auto_complete,
    )
    if not isinstance(workload, Workload):
        raise OptionError(
            f"workload must be a Poisson, Concurrency or Replay, not {type(workload).__name__}."
        )
    if isinstance(latency, Statistics):
        latency = latency.batch_latency()
    times = latency if isinstance(latency, BatchTimes) else FunctionTimes(latency)
    server = Server(as_config(config), times, settings)
    return Simulation(server, workload)


def _arrivals(server: Server, workload: Workload) -> Arrivals:
    if not isinstance(workload, Concurrency):
        return workload.schedule()
    _check_something_fits(server.config, workload.batch_size)
    settings = server.settings
    cache_s = settings.cache_lookup_s + settings.cache_insertion_s if server.caches else 0.0
    turnaround_s = settings.request_overhead_s + cache_s
    check_request_count(workload.duration_s * _closed_loop_rate(server, workload, turnaround_s))
    return workload.start(turnaround_s)


def _check_something_fits(config: ModelConfig, smallest: int) -> None:
    if smallest > config.largest_batch:
        raise OptionError(
            f"Every request has {smallest} samples or more, and {config.source} has max_batch_size "
            f"{config.max_batch_size}: Triton would refuse them all."
        )


def _closed_loop_rate(server: Server, workload: Concurrency, turnaround_s: float) -> float:
    """Roughly how fast the clients will send, so that a run past the limit is refused before it starts."""
    size, batching = workload.batch_size, server.config.batching
    a_batch = max(1, min(workload.clients, full_batch(server) // size))
    pricing, batch = like_requests(server, size), [0] * a_batch
    cycle_s = sum(pricing.phases(batch, a_batch * size)) + server.settings.execution_overhead_s + turnaround_s
    capacity = capacity_per_s(server, pricing, batch)
    served = min(capacity, workload.clients / cycle_s if cycle_s else math.inf)
    room = batching.policies.get(batching.default_level, batching.default_policy).max_size if batching else 0
    if not room:
        return served
    turned_away = workload.clients - room - min(room, a_batch) * len(server.placement.devices)
    return served + max(0, turned_away) / max(workload.retry_s, turnaround_s)


class Simulation:
    """Every request's record and the figures drawn from them. Latencies are of the requests that succeed."""

    def __init__(self, server: Server, workload: Workload) -> None:
        arrivals = _arrivals(server, workload)
        self._server, self._caches = server, server.caches
        self._schedule = arrivals if isinstance(arrivals, Schedule) else None
        self._pricing = pricing = Pricing(server, arrivals.traffic)
        if self._schedule:
            _check_something_fits(server.config, min(pricing.traffic.size))
        self._records = records = server.run(arrivals, pricing)
        self._send_s = np.asarray(records.traffic.send_s)
        self._sizes = np.asarray(records.traffic.size)
        self._latency_s = records.server_s + server.settings.request_overhead_s
        self._ok_latency_s = self._latency_s[records.is_ok]
        self._shape_notes = tuple(pricing.shapes.notes)
        doubts = pricing.doubts()
        self.workload = workload
        #: The notes that hold whatever the traffic.
        self.model_notes = (*server.notes, *doubts.notes)
        #: The true batch times are likely between these multiples of the estimated ones.
        self.batch_time_band = doubts.band

        self.config = server.config
        self.device_name = server.times.device.name if server.times.device else None
        self.conditions = server.times.conditions()
        self.instances = len(server.placement.devices)
        self.inaccurate_nodes = dict(doubts.inaccurate_nodes)
        self.inaccurate_share = doubts.inaccurate_share
        self.duration_s = float((self._send_s + self._latency_s).max() - self._send_s[0])
        self.mean_s = _mean(self._ok_latency_s)
        self.p50_s, self.p95_s, self.p99_s = (self.percentile_s(percent) for percent in (50, 95, 99))
        self.throughput_per_s = self._per_second(len(self._ok_latency_s))
        self.samples_per_s = self._per_second(self._sizes[records.is_ok].sum())
        self.mean_batch_size = _mean(records.executions["batch_size"])

    def percentile_s(self, percent: float) -> float:
        if number("percent", percent, may_be_zero=True) > 100:
            raise OptionError(f"percent must lie between 0 and 100, not {percent!r}.")
        return float(np.percentile(self._ok_latency_s, percent)) if len(self._ok_latency_s) else math.nan

    @cached_property
    def outcomes(self) -> dict[str, int]:
        counts = dict.fromkeys(_OUTCOME_OF_FATE, 0)
        for outcome, count in zip(_OUTCOME_OF_FATE, np.bincount(self._records.fate), strict=False):
            counts[outcome] += int(count)
        return counts

    @cached_property
    def utilisation(self) -> float:
        """The share of the run for which an instance is executing, on average."""
        executions = self._records.executions
        return self._per_second((executions["end_s"] - executions["start_s"]).sum() / self.instances)

    @cached_property
    def capacity_per_s(self) -> float:
        """The request rate that full batches sustain, with this run's mix of sizes and cache hits."""
        fate = self._records.fate
        needs_work = (fate != Fate.CACHE_HIT) & (fate != Fate.TOO_LARGE)
        executed = capacity_per_s(self._server, self._pricing, map(int, np.flatnonzero(needs_work)))
        return executed / float(needs_work.mean())

    @cached_property
    def load(self) -> float | None:
        """The offered rate over `capacity_per_s`; None for clients that wait, or for one instant's burst."""
        if self._schedule is None or not self._schedule.span_s:
            return None
        return len(self._send_s) / self._schedule.span_s / self.capacity_per_s

    @property
    def past_capacity(self) -> bool:
        return self.load is not None and self.load > 1

    @cached_property
    def notes(self) -> list[str]:
        """What to know before trusting the figures."""
        return [*self._run_notes(), *self.model_notes]

    @cached_property
    def requests(self) -> pd.DataFrame:
        """A row a request, in the order of the replayed table or else of sending."""
        import pandas as pd

        records = self._records
        columns = {
            "send_s": self._send_s + records.traffic.origin_s,
            "batch_size": self._sizes,
            "priority": np.asarray(records.traffic.priority),
            "latency_s": self._latency_s,
            "outcome": _OUTCOME_OF_FATE[records.fate],
            "queue_s": records.queue_s,
            "batch_id": records.batch_id,
            "cache_hit": records.fate == Fate.CACHE_HIT,
        }
        if self._schedule is not None and self._schedule.rows is not None:
            order = np.argsort(self._schedule.rows)
            columns = {name: column[order] for name, column in columns.items()}
        return pd.DataFrame(columns)

    @cached_property
    def batches(self) -> pd.DataFrame:
        """A row an execution, indexed by `batch_id`."""
        import pandas as pd

        executions, origin_s = self._records.executions, self._records.traffic.origin_s
        return pd.DataFrame(
            {name: executions[name].astype(int) for name in ("instance", "batch_size", "requests")}
            | {name: executions[name] + origin_s for name in ("start_s", "end_s")}
            | {f"{phase}_s": executions[phase] for phase in PHASES}
        ).rename_axis("batch_id")

    @cached_property
    def in_flight(self) -> pd.Series[int]:
        """Requests sent and not yet answered, from each time at which the number changes."""
        import pandas as pd

        times = (
            np.concatenate([self._send_s, self._send_s + self._latency_s]) + self._records.traffic.origin_s
        )
        changes = pd.Series(np.repeat([1, -1], len(self._send_s)), pd.Index(times, name="time_s"))
        return changes.groupby(level=0).sum().cumsum().rename("in_flight")

    def stats(self) -> Statistics:
        """What the server's /v2/models/NAME/stats would say after the run."""
        return count_statistics(self.config, self._records)

    def prometheus(self, summaries: bool = False) -> str:
        """What its /metrics would say; `summaries` adds the quantiles of summary_latencies=true."""
        return prometheus_text(self.config, self._caches, self._records, summaries)

    def compare(self, measured: Statistics | PathLike) -> pd.DataFrame:
        """`stats()` beside a real server's: columns predicted, measured and error (relative)."""
        return side_by_side(
            self.stats(), measured if isinstance(measured, Statistics) else read_stats(measured)
        )

    def to_dict(self) -> dict[str, Any]:
        figures = {name: getattr(self, name) for name in _FIGURES}
        return json_ready({"model": self.config.name, "version": self.config.version, **figures})

    def __getstate__(self) -> dict[str, Any]:
        """Pickled without the server, whose batch times may be a function that cannot be."""
        return {**vars(self), "capacity_per_s": self.capacity_per_s, "_server": None, "_pricing": None}

    def __str__(self) -> str:
        return render("text.serving.simulation_text", self)

    __repr__ = __str__

    def _per_second(self, amount: float) -> float:
        return float(amount) / self.duration_s if self.duration_s else math.nan

    def _run_notes(self) -> list[str]:
        notes, outcomes, load = [], self.outcomes, self.load or 0.0
        if self.past_capacity:
            effect = (
                "The excess is turned away, and the latencies are those of the rest."
                if outcomes["timeout"] or outcomes["queue_full"]
                else "The queue grows for as long as this lasts, so the latencies depend on the run's length."
            )
            notes.append(
                f"The load is past capacity: {load * self.capacity_per_s:.4g} requests/s arrive and at most "
                f"{self.capacity_per_s:.4g}/s can be served. {effect}"
            )
        elif load > _NEAR_CAPACITY:
            notes.append(f"At {load:.0%} load, latency varies widely between runs: try more seeds or time.")
        if outcomes["too_large"]:
            notes.append(f"{outcomes['too_large']:,} requests exceed max_batch_size and are refused.")
        if 0 < outcomes["ok"] < _FEW_ANSWERS:
            notes.append(f"The percentiles rest on only {outcomes['ok']} answers.")
        if self._caches and max(self._records.traffic.key) < 0:
            notes.append("The response cache never hits, because the workload gives no keys.")
        notes += [*_ignored_columns(self.config, self._records.traffic), *self._shape_notes]
        if band := self.batch_time_band:
            notes.append(
                f"True batch times are likely {band[0]:.2f} to {band[1]:.2f} times the estimated ones, "
                "and queueing magnifies the difference."
            )
        return notes


def _ignored_columns(config: ModelConfig, traffic: Traffic) -> list[str]:
    """What the requests ask for, and Triton passes over under this config."""
    batching, notes = config.batching, []
    levels = batching.priority_levels if batching else 0
    if np.asarray(traffic.priority).max() > levels:
        notes.append(
            f"Triton ignores the requests' priorities above the config's priority_levels ({levels})."
        )
    policies = [batching.default_policy, *batching.policies.values()] if batching else []
    if np.asarray(traffic.timeout_s).any() and not any(p.allows_override and p.timeout_s for p in policies):
        notes.append(
            "Triton ignores the requests' timeouts without allow_timeout_override and a default "
            "timeout to shorten."
        )
    return notes


def json_ready(figures: dict[str, Any]) -> dict[str, Any]:
    """JSON has no tuple, NaN or infinity."""

    def plain(value: Any) -> Any:
        if isinstance(value, float) and not math.isfinite(value):
            return None
        return list(value) if isinstance(value, tuple) else value

    return {name: plain(value) for name, value in figures.items()}


def _mean(values: Floats) -> float:
    return float(values.mean()) if len(values) else math.nan
