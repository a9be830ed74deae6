"""`simulate`: a config, batch times and a workload in, a Simulation out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from costmodel.common.errors import OptionError
from costmodel.common.files import PathLike
from costmodel.common.json_tables import json_ready
from costmodel.common.rendering import render
from costmodel.common.rounding import ceil_div
from costmodel.serving.checks import check_request_count
from costmodel.serving.replay import Replay
from costmodel.serving.triton.batch_times import BatchTimes, FunctionTimes
from costmodel.serving.triton.config import ModelConfig
from costmodel.serving.triton.instances import OLD_MIN_COMPUTE_CAPABILITY
from costmodel.serving.triton.latencies import OUTCOME_OF_FATE, Latencies, mean_of
from costmodel.serving.triton.records import PHASES, Fate
from costmodel.serving.triton.repository import as_config
from costmodel.serving.triton.request_shapes import checked_buckets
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
from costmodel.serving.workloads import Arrivals, Concurrency, Poisson, Schedule, Traffic

if TYPE_CHECKING:
    import pandas as pd


#: The cost of padding is taken from so many batches, as each takes an estimate of its own.
_SAMPLED_BATCHES = 64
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
    "padding_share",
    "padding_time_share",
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
    pad_to: int | Iterable[int] | None = None,
) -> Simulation:
    """Run `workload` through Triton's scheduler, from an empty server until the last answer.

    `config` is a config.pbtxt, a model's folder, or what `read_config` returns. `latency` is what
    `batch_latency` or `read_stats` returns, or any function from batch size to seconds, asked once a size.
    The execution overhead keeps an instance busy; the request overhead is seen only by the client.
    `cache_entries` bounds the response cache (0: the server has none). `gpus` is how many the server has.
    `auto_complete` is False for a server started with --disable-auto-complete-config.
    `pad_to` lists the lengths to which clients pad their requests, each to the next one up.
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
        checked_buckets(pad_to),
    )
    check_workload(workload)
    return Simulation(Server(as_config(config), as_times(latency), settings), workload)


def check_workload(workload: object) -> None:
    if not isinstance(workload, Workload):
        raise OptionError(
            f"workload must be a Poisson, Concurrency or Replay, not {type(workload).__name__}."
        )


def as_times(latency: Callable[[int], float] | Statistics) -> BatchTimes:
    if isinstance(latency, Statistics):
        latency = latency.batch_latency()
    return latency if isinstance(latency, BatchTimes) else FunctionTimes(latency)


def _arrivals(server: Server, workload: Workload) -> Arrivals:
    if not isinstance(workload, Concurrency):
        return workload.schedule()
    check_something_fits(server.config, workload.batch_size)
    settings = server.settings
    cache_s = settings.cache_lookup_s + settings.cache_insertion_s if server.caches else 0.0
    turnaround_s = settings.request_overhead_s + cache_s
    check_request_count(
        workload.requests or workload.duration_s * _closed_loop_rate(server, workload, turnaround_s)
    )
    return workload.start(turnaround_s)


def check_something_fits(config: ModelConfig, smallest: int) -> None:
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


class Simulation(Latencies):
    """Every request's record and the figures drawn from them. Latencies are of the requests that succeed."""

    def __init__(self, server: Server, workload: Workload) -> None:
        arrivals = _arrivals(server, workload)
        self._server, self._caches = server, server.caches
        self._schedule = arrivals if isinstance(arrivals, Schedule) else None
        self._pricing = pricing = Pricing(server, arrivals.traffic)
        if self._schedule:
            check_something_fits(server.config, min(pricing.traffic.size))
        self._records = records = server.run(arrivals, pricing)
        self._summarise(records.traffic, records.server_s + server.settings.request_overhead_s, records.fate)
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
        self.samples_per_s = self._per_second(np.asarray(records.traffic.size)[records.is_ok].sum())
        self.mean_batch_size = mean_of(records.executions["batch_size"])

    @cached_property
    def utilisation(self) -> float:
        """The share of the run for which an instance is executing, on average."""
        executions = self._records.executions
        return self._per_second((executions["end_s"] - executions["start_s"]).sum() / self.instances)

    @cached_property
    def padding_share(self) -> float:
        """Of the elements that the model ran on, the share that is padding."""
        batches = self._batches if self._pricing.shapes.pads else []
        run, sent = (
            sum(self._pricing.shapes.elements(b, padded) for b in batches) for padded in (True, False)
        )
        return 1 - sent / run if run else 0.0

    @cached_property
    def padding_time_share(self) -> float:
        """Of the inference time, the share that the same batches would spare at their requests' own sizes."""
        if not self.padding_share:
            return 0.0
        batches, sizes = self._batches, self._records.traffic.size
        sampled = [
            (b, sum(sizes[r] for r in b)) for b in batches[:: ceil_div(len(batches), _SAMPLED_BATCHES)]
        ]
        run_s = sum(self._pricing.phases(*batch).infer_s for batch in sampled)
        return (
            max(1 - sum(self._pricing.unpadded_s(*batch) for batch in sampled) / run_s, 0.0) if run_s else 0.0
        )

    @property
    def _batches(self) -> list[list[int]]:
        batches: list[list[int]] = [[] for _ in self._records.executions["requests"]]
        for request, batch in enumerate(self._records.batch_id.tolist()):
            if batch >= 0:
                batches[batch].append(request)
        return batches

    @cached_property
    def capacity_per_s(self) -> float:  # type: ignore[override]
        """The request rate that full batches sustain, with this run's mix of sizes and cache hits."""
        fate = self._records.fate
        needs_work = (fate != Fate.CACHE_HIT) & (fate != Fate.TOO_LARGE)
        executed = capacity_per_s(self._server, self._pricing, map(int, np.flatnonzero(needs_work)))
        return executed / float(needs_work.mean())

    @cached_property
    def notes(self) -> list[str]:
        """What to know before trusting the figures."""
        return [*self._run_notes(), *self.model_notes]

    @cached_property
    def requests(self) -> pd.DataFrame:
        """A row a request, in the order of the replayed table or else of sending."""
        records = self._records
        columns = {
            "outcome": OUTCOME_OF_FATE[records.fate],
            "queue_s": records.queue_s,
            "batch_id": records.batch_id,
            "cache_hit": records.fate == Fate.CACHE_HIT,
        }
        return self._request_frame(records.traffic, columns)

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
        return {"model": self.config.name, "version": self.config.version, **json_ready(figures)}

    def __getstate__(self) -> dict[str, Any]:
        """Pickled without the server, whose batch times may be a function that cannot be."""
        lazy = {
            name: getattr(self, name) for name in ("capacity_per_s", "padding_share", "padding_time_share")
        }
        return {**vars(self), **lazy, "_server": None, "_pricing": None}

    def __str__(self) -> str:
        return render("text.serving.simulation_text", self)

    __repr__ = __str__

    def _run_notes(self) -> list[str]:
        notes = self._load_notes()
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
