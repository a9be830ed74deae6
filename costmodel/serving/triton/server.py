"""The simulated server: its settings, its response cache, its event loop and the most that it sustains."""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from costmodel.serving.checks import MAX_INSTANCES, MAX_REQUESTS, number, seconds, whole_number
from costmodel.serving.triton.backends import completed, unmodelled_settings
from costmodel.serving.triton.batch_times import BatchTime, BatchTimes, Doubts, Shapes
from costmodel.serving.triton.batcher import DynamicBatcher, Unbatched
from costmodel.serving.triton.config import ModelConfig
from costmodel.serving.triton.instances import (
    OLD_MIN_COMPUTE_CAPABILITY,
    InstancePool,
    SharedDevice,
    place_instances,
)
from costmodel.serving.triton.records import Fate, Ledger, Records, records_of
from costmodel.serving.triton.request_shapes import RequestShapes, with_inputs_of
from costmodel.serving.workloads import UNIQUE_KEY, Arrivals, Traffic

_SAMPLED_BATCHES = 2000


@dataclass(frozen=True)
class ServerSettings:
    """What belongs to the server and its host, and so is not in a config.pbtxt."""

    execution_overhead_s: float = 0.0
    request_overhead_s: float = 0.0
    cache_lookup_s: float = 0.0
    cache_insertion_s: float = 0.0
    cache_entries: int | None = None
    gpus: int | None = None
    min_compute_capability: float = OLD_MIN_COMPUTE_CAPABILITY
    auto_complete: bool = True
    #: The lengths to which clients pad, ascending.
    pad_to: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in ("execution_overhead_s", "request_overhead_s", "cache_lookup_s", "cache_insertion_s"):
            seconds(name, getattr(self, name))
        number("min_compute_capability", self.min_compute_capability, may_be_zero=True)
        if self.cache_entries is not None:
            whole_number("cache_entries", self.cache_entries, least=0)
        if self.gpus is not None:
            whole_number("gpus", self.gpus, most=MAX_INSTANCES)


class ResponseCache:
    """Whole requests, least recently used out first. An answer goes in only once it is computed."""

    def __init__(self, entries: int | None, traffic: Traffic, ledger: Ledger) -> None:
        self._room = entries or math.inf
        self._traffic = traffic
        self._ledger = ledger
        self._entries: OrderedDict[tuple[int, int, int], None] = OrderedDict()

    def has(self, request: int) -> bool:
        key = self._key(request)
        if found := key in self._entries:
            self._entries.move_to_end(key)
        return found

    def insert(self, requests: list[int]) -> None:
        for request in requests:
            key = self._key(request)
            if key in self._entries:
                continue  # it ran beside its twin, and Triton counts it as neither hit nor miss
            self._ledger.cache_misses.append(request)
            if key[0] > UNIQUE_KEY or self._room < math.inf:
                self._entries[key] = None
                if len(self._entries) > self._room:
                    self._entries.popitem(last=False)

    def _key(self, request: int) -> tuple[int, int, int]:
        traffic = self._traffic
        key = traffic.key[request]
        return (
            (UNIQUE_KEY - request if key == UNIQUE_KEY else key),
            traffic.size[request],
            traffic.shape[request],
        )


class Server:
    """A model loaded as its config says. Raises where Triton would fail to load it."""

    def __init__(self, config: ModelConfig, times: BatchTimes, settings: ServerSettings) -> None:
        self.config = config = completed(config, times.graph_batches()) if settings.auto_complete else config
        self.settings = settings
        self.placement = place_instances(config, times.device, settings.gpus, settings.min_compute_capability)
        self.times = times.for_config(config)
        self.times.check_fit(self.placement.most_on_a_device, config.largest_batch)
        #: As the scheduler sees it.
        self.loaded = with_inputs_of(config, self.times)
        self.lanes = None if times.device is None else self.times.lanes()
        self.caches = config.caches and settings.cache_entries != 0
        self.notes = [*config.notes, *self.placement.notes]
        if times.device is None and (unmodelled := unmodelled_settings(config)):
            self.notes.append(
                f"Not modelled beyond what the given batch times hold: {'; '.join(unmodelled)}."
            )

    @property
    def preserves_order(self) -> bool:
        return self.config.batching is not None and self.config.batching.preserves_order

    def start(
        self, pricing: "Pricing", ledger: Ledger, shared: dict[int, SharedDevice]
    ) -> tuple[InstancePool, DynamicBatcher | Unbatched, ResponseCache | None]:
        """Idle instances, an empty queue and an empty cache."""
        traffic, batching, overhead_s = (
            pricing.traffic,
            self.config.batching,
            self.settings.execution_overhead_s,
        )
        pool = InstancePool(self.placement.devices, self.lanes, pricing.phases, overhead_s, ledger, shared)
        scheduler = (
            DynamicBatcher(self.loaded, batching, traffic, pool, ledger)
            if batching
            else Unbatched(traffic, pool)
        )
        responses = ResponseCache(self.settings.cache_entries, traffic, ledger) if self.caches else None
        return pool, scheduler, responses

    def run(self, arrivals: Arrivals, pricing: "Pricing") -> Records:
        """Serve until every request has its answer. At one instant, finishing comes before arriving."""
        traffic, ledger = pricing.traffic, Ledger(arrivals, self.preserves_order)
        pool, scheduler, responses = self.start(pricing, ledger, {})
        sizes, largest = traffic.size, self.config.largest_batch

        def with_its_shape() -> int:
            request = arrivals.pop()
            pricing.shapes.catch_up()
            return request

        next_request = with_its_shape if len(traffic) == 0 and traffic.shape_labels else arrivals.pop
        while (now := min(pool.next_end_s, scheduler.timer_s, arrivals.next_s)) < math.inf:
            if now == pool.next_end_s:
                finished = pool.finish()
                if responses:
                    responses.insert(finished)
                scheduler.wake(now)
            elif now == scheduler.timer_s:
                scheduler.wake(now)
            elif sizes[request := next_request()] > largest:
                ledger.ended(request, Fate.TOO_LARGE, now)
            elif responses and responses.has(request):
                ledger.ended(request, Fate.CACHE_HIT, now)
            else:
                scheduler.arrive(request, now)
        lookup_s = self.settings.cache_lookup_s if self.caches else 0.0
        return records_of(traffic, ledger, lookup_s, self.settings.cache_insertion_s)


class Pricing:
    """The time of each execution that some traffic makes on a server, asked for once a size and shape."""

    def __init__(self, server: Server, traffic: Traffic) -> None:
        self.shapes = RequestShapes(server.loaded, server.times, traffic, server.settings.pad_to)
        self.traffic = self.shapes.traffic
        self._server = server
        self._times: dict[tuple[int, Shapes], BatchTime] = {}

    def phases(self, requests: Sequence[int], samples: int) -> BatchTime:
        key = samples, self.shapes.of_batch(requests) if self.shapes.matter else ()
        if key not in self._times:
            self._times[key] = self._server.times.phases(*key)
        return self._times[key]

    def unpadded_s(self, requests: Sequence[int], samples: int) -> float:
        """The inference of a batch, had it run on its requests' own elements alone."""
        return self._server.times.phases(samples, self.shapes.of_batch(requests, padded=False)).infer_s

    def doubts(self) -> Doubts:
        """Of the executions so far. Raises if the shapes of one do not fit in memory."""
        times, sizes_by_shapes = self._server.times, dict[Shapes, list[int]]()
        for samples, shapes in self._times:
            sizes_by_shapes.setdefault(shapes, []).append(samples)
        for shapes, sizes in sizes_by_shapes.items():
            times.check_fit(self._server.placement.most_on_a_device, max(sizes), shapes)
        parts = [times.doubts(sorted(sizes), shapes) for shapes, sizes in sizes_by_shapes.items()]
        return Doubts.of_all(parts or [times.doubts([])])


def like_requests(server: Server, size: int, count: int = 1) -> Pricing:
    """So many requests of one size, and of the shape that the model was given."""
    return Pricing(server, Traffic.of([0.0] * count, size))


def capacity_per_s(server: Server, pricing: Pricing, requests: Iterable[int]) -> float:
    """Executed requests a second, for traffic like these requests in this order."""
    batches = _pack(server, pricing.traffic, requests)
    input_s, infer_s, output_s = _total(pricing, batches)
    alone_s = input_s + infer_s + output_s + len(batches) * server.settings.execution_overhead_s
    if not alone_s:
        return math.inf
    busiest_engine_s = max(input_s, infer_s / server.lanes, output_s) if server.lanes else 0.0
    return sum(
        sum(map(len, batches)) / max(alone_s / instances, busiest_engine_s)
        for instances in Counter(server.placement.devices).values()
    )


def computing_s(server: Server, pricing: Pricing, requests: Iterable[int]) -> float:
    """The device's time for each of these requests, in full batches."""
    batches = _pack(server, pricing.traffic, requests)
    return _total(pricing, batches).infer_s / sum(map(len, batches))


def _total(pricing: Pricing, batches: list[list[int]]) -> BatchTime:
    sizes = pricing.traffic.size
    times = [pricing.phases(batch, sum(sizes[request] for request in batch)) for batch in batches]
    return BatchTime(*(sum(time[phase] for time in times) for phase in range(3)))


def full_batch(server: Server) -> int:
    """Under a backlog every request is overdue; only without a delay do preferred sizes limit a batch."""
    batching = server.config.batching
    if batching is None:
        return 1
    return server.config.largest_batch if batching.delay_s else batching.preferred_sizes[-1]


def _pack(server: Server, traffic: Traffic, requests: Iterable[int]) -> list[list[int]]:
    """The full batches that the requests make."""
    limit, compares_shapes = full_batch(server), server.loaded.compares_shapes
    # Without staging a batch is taken from the queue at once, so it holds no more than the queue does.
    most = batching.most_queued if (batching := server.config.batching) else 1
    batches: list[list[int]] = []
    batch: list[int] = []
    total = 0
    for request in requests:
        differs = compares_shapes and batch and traffic.shape[request] != traffic.shape[batch[0]]
        if batch and (total + traffic.size[request] > limit or len(batch) == most or differs):
            batches.append(batch)
            batch, total = [], 0
            if len(batches) == _SAMPLED_BATCHES:
                break
        batch.append(request)
        total += traffic.size[request]
    if not batches and batch:  # too few to fill one batch: repeat them
        return [batch * max(1, int(min(limit // total, most / len(batch), MAX_REQUESTS // len(batch))))]
    return batches
