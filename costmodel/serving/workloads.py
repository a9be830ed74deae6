"""Requests as columns, and how they reach the server: on a schedule, at random, or from clients."""

import heapq
import math
from array import array
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from costmodel.common.errors import OptionError
from costmodel.serving.checks import MAX_REQUESTS, check_request_count, number, seconds, whole_number

UNIQUE_KEY = -1
Floats = NDArray[np.float64]
Mix = int | Mapping[int, float]


@dataclass
class Traffic:
    """A request is an index into these columns, in order of sending. Time starts at `origin_s`."""

    send_s: "array[float]"
    size: "array[int]"
    priority: "array[int]"
    timeout_s: "array[float]"
    key: "array[int]"
    shape: "array[int]"
    origin_s: float = 0.0
    #: What each `shape` number stands for, in the user's words; -1 stands for none.
    shape_labels: tuple[str, ...] = ()
    #: Whether `size` was stated, so that a shape must agree with it.
    has_sizes: bool = True

    @classmethod
    def of(
        cls,
        send_s: ArrayLike,
        size: ArrayLike = 1,
        priority: ArrayLike = 0,
        timeout_s: ArrayLike = 0.0,
        key: ArrayLike = UNIQUE_KEY,
        shape: ArrayLike = 0,
    ) -> "Traffic":
        def column(code: str, values: ArrayLike) -> "array[Any]":
            return array(code, np.broadcast_to(values, np.shape(send_s)).astype(code).tobytes())

        return cls(
            column("d", send_s),
            column("q", size),
            column("q", priority),
            column("d", timeout_s),
            column("q", key),
            column("q", shape),
        )

    def __len__(self) -> int:
        return len(self.send_s)


class Arrivals(Protocol):
    traffic: Traffic
    next_s: float

    def pop(self) -> int:
        """The request that is sent at `next_s`."""

    def answered(self, at_s: float, requests: int, refused: bool = False) -> None:
        """Hear that the server will answer so many requests at `at_s`."""


class Schedule:
    """Open loop: the send times are fixed, whatever the server does."""

    def __init__(self, traffic: Traffic, span_s: float, rows: NDArray[np.intp] | None = None) -> None:
        self.traffic = traffic
        self.span_s = span_s
        self.rows = rows  # where each request stood in the user's table
        self._times = iter(traffic.send_s)
        self._sent = 0
        self.next_s = next(self._times, math.inf)

    def pop(self) -> int:
        self.next_s = next(self._times, math.inf)
        self._sent += 1
        return self._sent - 1

    def answered(self, at_s: float, requests: int, refused: bool = False) -> None:
        pass


class Clients:
    """Closed loop: each client sends again when it has its answer, until the time is up or all are sent."""

    def __init__(
        self,
        clients: int,
        duration_s: float,
        size: int,
        turnaround_s: float,
        retry_s: float,
        most: int | None,
    ) -> None:
        self.traffic = Traffic.of([])
        self.next_s = 0.0
        self._due = [0.0] * min(clients, most or clients)
        self._duration_s = math.inf if most else duration_s
        self._unsent = most - len(self._due) if most else math.inf
        self._size = size
        self._turnaround_s = turnaround_s
        self._retry_s = max(retry_s, turnaround_s)

    def pop(self) -> int:
        traffic, due = self.traffic, self._due
        request = len(traffic.send_s)
        check_request_count(request)
        traffic.send_s.append(heapq.heappop(due))
        traffic.size.append(self._size)
        traffic.priority.append(0)
        traffic.timeout_s.append(0.0)
        traffic.key.append(UNIQUE_KEY)
        traffic.shape.append(0)
        self.next_s = due[0] if due else math.inf
        return request

    def answered(self, at_s: float, requests: int, refused: bool = False) -> None:
        again_s = at_s + (self._retry_s if refused else self._turnaround_s)
        if again_s < self._duration_s and self._unsent:
            for _ in range(int(min(requests, self._unsent))):
                heapq.heappush(self._due, again_s)
                self._unsent -= 1
            self.next_s = self._due[0]


@dataclass(frozen=True)
class Poisson:
    """Independent arrivals at `rate` requests a second, for `duration_s`, or until `requests` have come.

    `batch_size` and `priority` are one value, or a mapping from value to its share of the requests. With
    `keys`, requests repeat so many distinct inputs, the n-th with weight 1 / n ** key_skew.
    """

    rate: float
    duration_s: float = 60.0
    seed: int = 0
    _: KW_ONLY
    batch_size: Mix = 1
    priority: Mix = 0
    keys: int | None = None
    key_skew: float = 1.0
    requests: int | None = None

    def __post_init__(self) -> None:
        rate, duration_s = (
            number("rate", self.rate),
            seconds("duration_s", self.duration_s, may_be_zero=False),
        )
        check_request_count(
            rate * duration_s if self.requests is None else whole_number("requests", self.requests)
        )
        seconds("requests / rate", (self.requests or 0) / rate)
        whole_number("seed", self.seed, least=0, most=math.inf)
        _shares("batch_size", self.batch_size, least=1)
        _shares("priority", self.priority, least=0)
        number("key_skew", self.key_skew, may_be_zero=True)
        if self.keys is not None:
            whole_number("keys", self.keys, most=MAX_REQUESTS)

    def schedule(self) -> Schedule:
        random = np.random.default_rng(self.seed)
        count = self.requests or random.poisson(self.rate * self.duration_s)
        span_s = self.requests / self.rate if self.requests else self.duration_s
        if count == 0:
            raise OptionError(
                f"No request arrives in {self.duration_s:g} s at rate {self.rate:g}. Run longer."
            )

        def draw(values: NDArray[np.int64], weights: Floats) -> NDArray[np.int64]:
            return random.choice(values, count, p=weights / weights.sum()) if len(values) > 1 else values

        send_s = np.sort(random.uniform(0, span_s, count))
        sizes = draw(*_shares("batch_size", self.batch_size, least=1))
        priorities = draw(*_shares("priority", self.priority, least=0))
        ranks = np.arange(1, (self.keys or 0) + 1)
        keys = draw(ranks, ranks.astype(np.float64) ** -self.key_skew) if self.keys else UNIQUE_KEY
        return Schedule(Traffic.of(send_s, sizes, priorities, key=keys), span_s)


@dataclass(frozen=True)
class Concurrency:
    """`clients` that each send a request, wait for the answer and send again, as perf_analyzer does.

    A client that meets a full queue tries again after `retry_s`. With `requests`, the run ends when so many
    have been sent and answered, and not after `duration_s`.
    """

    clients: int
    duration_s: float = 60.0
    _: KW_ONLY
    batch_size: int = 1
    retry_s: float = 0.001
    requests: int | None = None

    def __post_init__(self) -> None:
        check_request_count(whole_number("clients", self.clients))
        seconds("duration_s", self.duration_s, may_be_zero=False)
        whole_number("batch_size", self.batch_size)
        seconds("retry_s", self.retry_s, may_be_zero=False)
        if self.requests is not None:
            check_request_count(whole_number("requests", self.requests))

    def start(self, turnaround_s: float) -> Clients:
        return Clients(
            self.clients, self.duration_s, self.batch_size, turnaround_s, self.retry_s, self.requests
        )


def _shares(name: str, mix: Mix, least: int) -> tuple[NDArray[np.int64], Floats]:
    pairs = list(mix.items()) if isinstance(mix, Mapping) else [(mix, 1.0)]
    values = [whole_number(name, value, least) for value, _ in pairs]
    weights = [number(f"The share of {name} {value}", share, may_be_zero=True) for value, share in pairs]
    number(f"The sum of the shares of {name}", sum(weights))
    return np.array(values), np.array(weights)
