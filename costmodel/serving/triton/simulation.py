"""`simulate`: a config, batch times and a workload in, a Simulation out."""

import math
from collections.abc import Callable
from itertools import repeat

from costmodel.common.errors import OptionError
from costmodel.common.files import PathLike
from costmodel.serving.checks import check_request_count
from costmodel.serving.replay import Replay
from costmodel.serving.triton.batch_times import BatchTimes, FunctionTimes
from costmodel.serving.triton.config import ModelConfig
from costmodel.serving.triton.instances import OLD_MIN_COMPUTE_CAPABILITY
from costmodel.serving.triton.repository import as_config
from costmodel.serving.triton.server import Server, Settings, capacity_per_s, full_batch
from costmodel.serving.triton.simulation_result import Simulation
from costmodel.serving.triton.statistics import Statistics
from costmodel.serving.workloads import Arrivals, Concurrency, Poisson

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
) -> Simulation:
    """Run `workload` through Triton's scheduler, from an empty server until the last answer.

    `config` is a config.pbtxt, a model's folder, or what `read_config` returns. `latency` is what
    `batch_latency` or `read_stats` returns, or any function from batch size to seconds, asked once a size.
    The execution overhead keeps an instance busy; the request overhead is seen only by the client.
    `cache_entries` bounds the response cache (0: the server has none). `gpus` is how many the server has.
    """
    settings = Settings(
        execution_overhead_s,
        request_overhead_s,
        cache_lookup_s,
        cache_insertion_s,
        cache_entries,
        gpus,
        min_compute_capability,
    )
    if not isinstance(workload, Workload):
        raise OptionError(
            f"workload must be a Poisson, Concurrency or Replay, not {type(workload).__name__}."
        )
    if isinstance(latency, Statistics):
        latency = latency.batch_latency()
    times = latency if isinstance(latency, BatchTimes) else FunctionTimes(latency)
    server = Server(as_config(config), times, settings)
    return Simulation(server, _arrivals(server, workload))


def _arrivals(server: Server, workload: Workload) -> Arrivals:
    if not isinstance(workload, Concurrency):
        schedule = workload.schedule()
        _check_something_fits(server.config, min(schedule.traffic.size))
        return schedule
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
    cycle_s = sum(server.phases(a_batch * size)) + server.settings.execution_overhead_s + turnaround_s
    capacity = capacity_per_s(server, repeat(size, a_batch), repeat(0))
    served = min(capacity, workload.clients / cycle_s if cycle_s else math.inf)
    room = batching.policies.get(batching.default_level, batching.default_policy).max_size if batching else 0
    if not room:
        return served
    turned_away = workload.clients - room - min(room, a_batch) * len(server.placement.devices)
    return served + max(0, turned_away) / max(workload.retry_s, turnaround_s)
