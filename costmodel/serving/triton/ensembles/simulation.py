"""`simulate_ensemble`: a repository, each model's batch times and a workload in, the whole's figures out."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from costmodel.common.errors import OptionError, suggest
from costmodel.common.files import PathLike
from costmodel.common.json_tables import json_ready
from costmodel.common.rendering import render
from costmodel.common.rounding import ceil_div
from costmodel.estimator import result_rows
from costmodel.estimator.options import Options
from costmodel.hardware.catalog import DeviceLike
from costmodel.serving.checks import check_request_count
from costmodel.serving.triton.batch_times import Doubts, FunctionTimes
from costmodel.serving.triton.ensembles.member_times import Times, member_times
from costmodel.serving.triton.ensembles.scheduler import EnsembleServer, Member, by_device
from costmodel.serving.triton.ensembles.steps import Ensemble, read_ensemble
from costmodel.serving.triton.instances import OLD_MIN_COMPUTE_CAPABILITY
from costmodel.serving.triton.latencies import OUTCOME_OF_FATE, Latencies, mean_of
from costmodel.serving.triton.records import PHASES, Fate, Ledger, Records
from costmodel.serving.triton.request_shapes import checked_buckets
from costmodel.serving.triton.server import (
    Pricing,
    ResponseCache,
    Server,
    ServerSettings,
    capacity_per_s,
    computing_s,
    full_batch,
)
from costmodel.serving.triton.simulation import Workload, check_something_fits, check_workload
from costmodel.serving.triton.statistics import Statistics, count_statistics
from costmodel.serving.workloads import Arrivals, Concurrency, Schedule

if TYPE_CHECKING:
    import pandas as pd

_FIGURES = (
    *("name", "outcomes", "duration_s", "mean_s", "p50_s", "p95_s", "p99_s", "throughput_per_s"),
    *("capacity_per_s", "load", "past_capacity", "bottleneck"),
    *("inaccurate_nodes", "inaccurate_share", "notes"),
)
_UNVALIDATED = (
    "Ensembles are not validated against a real server. Here a step starts the moment that its inputs "
    "are ready."
)


def simulate_ensemble(
    ensemble: PathLike,
    latencies: Mapping[str, Times] | None,
    workload: Workload,
    *,
    device: DeviceLike | None = None,
    cpu: DeviceLike | None = None,
    model: str | None = None,
    pad_to: int | Iterable[int] | None = None,
    execution_overhead_s: float = 0.0,
    request_overhead_s: float = 0.0,
    cache_entries: int | None = None,
    gpus: int | None = None,
    min_compute_capability: float = OLD_MIN_COMPUTE_CAPABILITY,
    auto_complete: bool = True,
    **options: Unpack[Options],
) -> EnsembleSimulation:
    """Run `workload` through a Triton ensemble, each of whose models has its own queue and instances.

    `latencies` gives models their batch times, by name, in any form that `simulate` takes. Every other model
    is estimated from its ONNX file with `options`: on `cpu` if its instances are KIND_CPU, else on `device`.
    `model` names one ensemble of several in a repository. The rest is as for `simulate`.
    """
    check_workload(workload)
    settings = ServerSettings(
        execution_overhead_s,
        request_overhead_s,
        cache_entries=cache_entries,
        gpus=gpus,
        min_compute_capability=min_compute_capability,
        auto_complete=auto_complete,
    )
    read, of_models = read_ensemble(ensemble, model), replace(settings, pad_to=checked_buckets(pad_to))
    times = member_times(read, {} if latencies is None else latencies, device, cpu, options)
    servers = {name: Server(config, times[name], of_models) for name, config in read.models.items()}
    return EnsembleSimulation(read, servers, settings, workload)


class ModelRow(NamedTuple):
    name: str
    #: "" where its times were given without one.
    device: str
    instances: int
    requests: int
    mean_batch_size: float
    #: Means over its requests.
    queue_s: float
    compute_s: float
    utilisation: float
    #: In the ensemble's requests, if it had its device to itself.
    capacity_per_s: float


class EnsembleSimulation(Latencies):
    """The ensemble as its clients see it, and a row of `table` for each of its models."""

    def __init__(
        self, ensemble: Ensemble, servers: Mapping[str, Server], settings: ServerSettings, workload: Workload
    ) -> None:
        arrivals = _arrivals(ensemble, servers, settings, workload)
        front = Server(
            ensemble.front, FunctionTimes(float), replace(settings, auto_complete=False, gpus=None)
        )
        pricing = Pricing(front, arrivals.traffic)
        self._schedule = arrivals if isinstance(arrivals, Schedule) else None
        if self._schedule:
            check_something_fits(ensemble.front, min(pricing.traffic.size))
        cache = ResponseCache(settings.cache_entries, pricing.traffic, Ledger(arrivals, False))
        served = EnsembleServer(ensemble, servers, pricing, cache if front.caches else None)
        served.run(arrivals)
        traffic, members = pricing.traffic, served.members
        latency_s = np.asarray(served.answer_s) - np.asarray(traffic.send_s) + settings.request_overhead_s
        self._summarise(traffic, latency_s, np.asarray(served.fate))
        self.name, self.workload, self._traffic = ensemble.front.name, workload, traffic
        records = {name: member.records() for name, member in members.items()}
        self._stats = {name: count_statistics(servers[name].config, records[name]) for name in members}
        calls, started = Counter(step.model for step in ensemble.steps), _needing_work(self._fate)
        # The executed requests that each model gets for one of the ensemble's.
        needs = {
            name: calls[name] * _executed_share(records[name]) * len(started) / len(traffic)
            for name in members
        }
        self.rows = [self._row(name, ensemble, members[name], records[name], needs[name]) for name in members]
        limits = {row.name: row.capacity_per_s for row in self.rows} | _device_limits(members, records, needs)
        #: The model that sustains the least, or the models that together fill a device.
        self.bottleneck = min(limits, key=limits.__getitem__)
        self.capacity_per_s = limits[self.bottleneck]
        doubts = {name: member.pricing.doubts() for name, member in members.items()}
        self.inaccurate_nodes = {
            f"{name}/{node}": why
            for name, own in doubts.items()
            for node, why in own.inaccurate_nodes.items()
        }
        self.inaccurate_share = max(own.inaccurate_share for own in doubts.values())
        self.notes = [*self._load_notes(), *_notes(ensemble, members, doubts)]

    def _row(self, name: str, ensemble: Ensemble, member: Member, records: Records, needs: float) -> ModelRow:
        server, executions, ran = member.server, records.executions, records.batch_id >= 0
        instances = len(server.placement.devices)
        in_flight = sum(step.most_in_flight or math.inf for step in ensemble.steps if step.model == name)
        return ModelRow(
            name,
            server.times.device.name if server.times.device else "",
            instances,
            len(records.traffic),
            mean_of(executions["batch_size"]),
            mean_of(records.queue_s[ran]),
            mean_of(np.sum([executions[phase] for phase in PHASES], axis=0)[records.batch_id[ran]]),
            self._per_second((executions["end_s"] - executions["start_s"]).sum() / instances),
            _most_per_s(member, _needing_work(records.fate), in_flight) / needs if needs else math.inf,
        )

    @property
    def table(self) -> pd.DataFrame:
        return result_rows.frame(self.rows, ModelRow, indexed=True)

    @property
    def requests(self) -> pd.DataFrame:
        """A row a request, in the order of the replayed table or else of sending."""
        return self._request_frame(
            self._traffic, {"outcome": OUTCOME_OF_FATE[self._fate], "cache_hit": self._fate == Fate.CACHE_HIT}
        )

    def stats(self, model: str) -> Statistics:
        """What the server's /v2/models/NAME/stats would say of one of the ensemble's models."""
        if model not in self._stats:
            raise OptionError(f"{self.name} has no model {model!r}. {suggest(model, self._stats)}")
        return self._stats[model]

    def to_dict(self) -> dict[str, Any]:
        figures = {name: getattr(self, name) for name in _FIGURES}
        ready: dict[str, Any] = json_ready(figures | {"table": [row._asdict() for row in self.rows]})
        return ready

    def __str__(self) -> str:
        return render("text.serving.ensemble_text", self)

    __repr__ = __str__


def _arrivals(
    ensemble: Ensemble, servers: Mapping[str, Server], settings: ServerSettings, workload: Workload
) -> Arrivals:
    if not isinstance(workload, Concurrency):
        schedule = workload.schedule()
        check_request_count(len(schedule.traffic) * len(ensemble.steps))
        return schedule
    check_something_fits(ensemble.front, workload.batch_size)
    # No model answers faster than it runs one sample, nor more clients at once than its batches hold.
    rate = min(
        min(workload.clients, len(server.placement.devices) * full_batch(server))
        / (server.times(1) + settings.execution_overhead_s or math.ulp(1.0))
        for server in servers.values()
    )
    rate = min(rate, workload.clients / settings.request_overhead_s) if settings.request_overhead_s else rate
    check_request_count((workload.requests or workload.duration_s * rate) * len(ensemble.steps))
    return workload.start(settings.request_overhead_s)


def _needing_work(fate: NDArray[np.int8]) -> list[int]:
    return [int(request) for request in np.flatnonzero((fate != Fate.CACHE_HIT) & (fate != Fate.TOO_LARGE))]


def _most_per_s(member: Member, requests: list[int], in_flight: float) -> float:
    """A limit on the requests in flight may keep batches from filling, and instances idle."""
    server, pricing = member.server, member.pricing
    full_per_s = capacity_per_s(server, pricing, requests)
    size, instances = pricing.traffic.size[requests[0]], len(server.placement.devices)
    if in_flight >= instances * max(full_batch(server) // size, 1):
        return full_per_s
    batch = requests[:1] * ceil_div(int(in_flight), instances)
    batch_s = sum(pricing.phases(batch, size * len(batch))) + server.settings.execution_overhead_s
    return min(full_per_s, in_flight / batch_s) if batch_s else full_per_s


def _executed_share(records: Records) -> float:
    return len(_needing_work(records.fate)) / max(len(records.traffic), 1)


def _device_limits(
    members: Mapping[str, Member], records: Mapping[str, Records], needs: Mapping[str, float]
) -> dict[str, float]:
    """The rate at which the models of a shared device fill it with full batches."""
    limits = {}
    for names in by_device({name: member.server for name, member in members.items()}):
        busy_s: dict[int, float] = {}
        lanes = min(members[name].server.lanes or 1 for name in names)
        for name in (name for name in names if needs[name]):
            member = members[name]
            each_s = needs[name] * computing_s(
                member.server, member.pricing, _needing_work(records[name].fate)
            )
            for gpu in member.server.placement.devices:
                busy_s[gpu] = busy_s.get(gpu, 0.0) + each_s / len(member.server.placement.devices)
        if len(names) > 1 and any(busy_s.values()):
            limits[" + ".join(names)] = lanes / max(busy_s.values())
    return limits


def _notes(ensemble: Ensemble, members: Mapping[str, Member], doubts: Mapping[str, Doubts]) -> Iterator[str]:
    yield _UNVALIDATED
    servers = {name: member.server for name, member in members.items()}
    for names in (names for names in by_device(servers) if len(names) > 1):
        yield (
            f"{', '.join(names)} take turns on one device. Each copies its inputs from the host and its "
            "results back, which a real server can spare between them."
        )
    if any(step.most_in_flight for step in ensemble.steps):
        yield "max_inflight_requests only holds requests back here. A real server also blocks their threads."
    yield from ensemble.notes
    holders: dict[str, list[str]] = {}
    for name, member in members.items():
        for note in (*member.server.notes, *member.pricing.shapes.notes, *doubts[name].notes):
            holders.setdefault(note, []).append(name)
    yield from (f"{', '.join(names)}: {note}" for note, names in holders.items())
