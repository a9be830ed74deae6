"""The dynamic batcher's queue: priority levels, each with a size limit and a timeout."""

import heapq
import math
from bisect import insort
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator

from costmodel.serving.triton.config import Batching, QueuePolicy
from costmodel.serving.triton.records import Fate, Ledger
from costmodel.serving.workloads import Traffic


class _Level:
    __slots__ = ("demoted", "fresh", "policy", "size")

    def __init__(self, policy: QueuePolicy) -> None:
        self.policy = policy
        self.fresh: deque[int] = deque()
        self.demoted: deque[int] = deque()
        self.size = 0


class RequestQueue:
    def __init__(self, batching: Batching, traffic: Traffic, ledger: Ledger) -> None:
        self._batching = batching
        self._traffic = traffic
        self._ledger = ledger
        self._levels: dict[int, _Level] = {}
        self._occupied: list[int] = []  # the numbers of the levels in `_levels`, ascending
        self._deadlines: dict[int, float] = {}  # of the requests that can still expire
        self._rejections: list[tuple[float, int]] = []  # a heap; entries outlive their requests
        self._demotions: list[tuple[float, int]] = []  # likewise
        self._swept: set[int] = set()  # expired, but still in `fresh`: removal from its middle is slow
        self._by_age: OrderedDict[int, None] = OrderedDict()  # kept only under a queue delay
        self.shapes: Counter[int] = Counter()  # likewise
        self.size = 0
        self.samples = 0
        self.size_step = 0  # every request so far holds a multiple of so many samples
        self.revision = 0  # changes with the serving order, but not when a request joins at its end

    def push(self, request: int, now: float) -> bool:
        """Queue a request, or refuse it if its level is full."""
        level = self._level_of(request)
        policy = level.policy
        if policy.max_size and level.size >= policy.max_size:
            self._ledger.ended(request, Fate.QUEUE_FULL, now)
            return False
        level.fresh.append(request)
        level.size += 1
        self.size += 1
        self.samples += self._traffic.size[request]
        if self._batching.delay_s:
            self._by_age[request] = None
            self.shapes[self._traffic.shape[request]] += 1
            self.size_step = math.gcd(self.size_step, self._traffic.size[request])
            self.revision += bool(level.demoted) or level is not self._levels[self._occupied[-1]]
        if timeout_s := policy.timeout_s:
            if policy.allows_override and 0 < self._traffic.timeout_s[request] < timeout_s:
                timeout_s = self._traffic.timeout_s[request]
            self._deadlines[request] = now + timeout_s
            heap = self._rejections if policy.rejects else self._demotions
            heapq.heappush(heap, (now + timeout_s, request))
        return True

    def walk(self, now: float) -> Iterator[int]:
        """The requests in serving order. An expired one is rejected or demoted when the walk reaches it."""
        for number in self._occupied:
            level = self._levels[number]
            if level.policy.timeout_s:
                yield from self._unexpired(level, now)
                yield from level.demoted
            else:
                yield from level.fresh

    def remove(self, count: int) -> list[int]:
        """Take the first `count` requests of the last walk."""
        taken: list[int] = []
        while len(taken) < count:
            level = self._levels[self._occupied[0]]
            for line in (level.fresh, level.demoted):
                for _ in range(min(len(line), count - len(taken))):
                    taken.append(line.popleft())
                    self._forget(taken[-1], level)
            if not level.size and self._batching.priority_levels:
                self._swept.difference_update(level.fresh)
                del self._levels[self._occupied.pop(0)]
        return taken

    def oldest(self) -> int:
        return next(iter(self._by_age))

    def next_rejection_s(self) -> float:
        return self._earliest(self._rejections)

    def next_expiry_s(self) -> float:
        return min(self._earliest(self._rejections), self._earliest(self._demotions))

    def expire_all(self, now: float) -> None:
        """Reject and demote as a walk to the end of the queue would."""
        self.sweep(now)
        expired = []
        while self._earliest(self._demotions) <= now:
            expired.append(heapq.heappop(self._demotions)[1])
        for request in sorted(expired):
            self._swept.add(request)
            self._demote(request, self._level_of(request))

    def sweep(self, now: float) -> None:
        """Reject every expired request whose policy is REJECT."""
        while self.next_rejection_s() <= now:
            request = self._rejections[0][1]
            self._swept.add(request)
            self._reject(request, self._level_of(request), now)

    def _level_of(self, request: int) -> _Level:
        batching, number = self._batching, self._traffic.priority[request]
        if not 1 <= number <= batching.priority_levels:
            number = batching.default_level
        if number not in self._levels:
            self._levels[number] = _Level(batching.policies.get(number, batching.default_policy))
            insort(self._occupied, number)
        return self._levels[number]

    def _unexpired(self, level: _Level, now: float) -> Iterator[int]:
        fresh, place = level.fresh, 0
        while place < len(fresh):
            request = fresh[place]
            if request in self._swept:
                self._swept.remove(request)
            elif now < self._deadlines[request]:
                yield request
                place += 1
                continue
            elif level.policy.rejects:
                self._reject(request, level, now)
            else:
                self._demote(request, level)
            del fresh[place]

    def _demote(self, request: int, level: _Level) -> None:
        del self._deadlines[request]
        level.demoted.append(request)
        self.revision += 1

    def _reject(self, request: int, level: _Level, now: float) -> None:
        self._forget(request, level)
        self._ledger.ended(request, Fate.TIMEOUT, now)

    def _forget(self, request: int, level: _Level) -> None:
        level.size -= 1
        self.size -= 1
        self.samples -= self._traffic.size[request]
        self._deadlines.pop(request, None)
        if self._batching.delay_s:
            self.revision += 1
            del self._by_age[request]
            shape = self._traffic.shape[request]
            self.shapes[shape] -= 1
            if not self.shapes[shape]:
                del self.shapes[shape]

    def _earliest(self, heap: list[tuple[float, int]]) -> float:
        while heap and heap[0][1] not in self._deadlines:
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf
