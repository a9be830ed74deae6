"""Triton's two schedulers: one request an execution, and the dynamic batcher with its queue.

docs/serving.md lists the rules that they follow.
"""

import heapq
import math
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Iterator

from costmodel.serving.triton.config import Batching, ModelConfig, QueuePolicy
from costmodel.serving.triton.instances import InstancePool
from costmodel.serving.triton.records import Fate, Ledger
from costmodel.serving.workloads import Traffic

_POLL_S = 0.5
_STAGED_PER_INSTANCE = 2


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
        self._swept: set[int] = set()  # rejected, but still in a deque: removal from its middle is slow
        self.size = 0
        self.samples = 0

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
        if timeout_s := policy.timeout_s:
            if policy.allows_override and 0 < self._traffic.timeout_s[request] < timeout_s:
                timeout_s = self._traffic.timeout_s[request]
            self._deadlines[request] = now + timeout_s
            if policy.rejects:
                heapq.heappush(self._rejections, (now + timeout_s, request))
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

    def first_deadline(self, requests: list[int]) -> float:
        deadlines = self._deadlines
        return min(deadlines.get(request, math.inf) for request in requests) if deadlines else math.inf

    def next_rejection_s(self) -> float:
        heap = self._rejections
        while heap and heap[0][1] not in self._deadlines:
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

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
                del self._deadlines[request]
                level.demoted.append(request)
            del fresh[place]

    def _reject(self, request: int, level: _Level, now: float) -> None:
        self._forget(request, level)
        self._ledger.ended(request, Fate.TIMEOUT, now)

    def _forget(self, request: int, level: _Level) -> None:
        level.size -= 1
        self.size -= 1
        self.samples -= self._traffic.size[request]
        self._deadlines.pop(request, None)


class Unbatched:
    """One unbounded queue feeds all instances."""

    timer_s = math.inf

    def __init__(self, traffic: Traffic, pool: InstancePool) -> None:
        self._sizes = traffic.size
        self._pool = pool
        self._waiting: deque[int] = deque()

    def arrive(self, request: int, now: float) -> None:
        self._waiting.append(request)
        if self._pool.idle:
            self.wake(now)

    def wake(self, now: float) -> None:
        if self._waiting:
            request = self._waiting.popleft()
            self._pool.start([request], self._sizes[request], now)


class _Batch:
    __slots__ = ("may_merge", "oldest_s", "requests", "samples", "sealed")

    def __init__(self) -> None:
        self.requests: list[int] = []
        self.samples = 0
        self.oldest_s = math.inf
        self.sealed = False
        self.may_merge = True


class DynamicBatcher:
    """Requests pass from the queue to staged batches, and from there to instances.

    The batcher is a thread that sleeps: until `timer_s`, until an instance frees up, or until an arrival
    that passes the test in `arrive`. What it misses while asleep is much of its behaviour.
    """

    def __init__(
        self, config: ModelConfig, batching: Batching, traffic: Traffic, pool: InstancePool, ledger: Ledger
    ) -> None:
        self._traffic = traffic
        self._pool = pool
        self._queue = RequestQueue(batching, traffic, ledger)
        self._largest = config.largest_batch
        self._preferred = batching.preferred_sizes
        self._delay_s = batching.delay_s
        self._staging_room = _STAGED_PER_INSTANCE * len(pool.idle) if batching.stages else 0
        self._wakes_on_any_arrival = config.has_variable_inputs
        self._compares_shapes = config.compares_shapes
        self._staged: deque[_Batch] = deque()
        self._open = _Batch()
        self._wake_threshold = 0
        self._waits_for_room = False
        self._asleep_since_s = 0.0
        self.timer_s = math.inf

    def arrive(self, request: int, now: float) -> None:
        if not self._queue.push(request, now):
            return
        if self._waits_for_room:
            self._set_sweep_timer()
        elif self._has_room() and (self._wakes_on_any_arrival or self._queue.samples >= self._wake_threshold):
            self._work(now)
        elif self.timer_s == math.inf:
            # An idle batcher polls. Polls of an empty queue do nothing, so only this one is simulated.
            self.timer_s = self._poll_after(now)

    def wake(self, now: float) -> None:
        """An instance has finished, or the timer has run out. The instance acts before the batcher."""
        self._hand_over(now)
        if self._waits_for_room and not self._has_room():
            self._queue.sweep(now)
            self._set_sweep_timer()
        else:
            self._work(now)

    def _has_room(self) -> bool:
        return len(self._staged) < self._staging_room or bool(self._pool.idle)

    def _poll_after(self, time_s: float) -> float:
        polls = max(0.0, time_s - self._asleep_since_s) // _POLL_S + 1
        return max(time_s, self._asleep_since_s + polls * _POLL_S)

    def _set_sweep_timer(self) -> None:
        expiry_s = self._queue.next_rejection_s()
        self.timer_s = expiry_s if expiry_s == math.inf else self._poll_after(expiry_s)

    def _work(self, now: float) -> None:
        self._waits_for_room = False
        self._asleep_since_s = now
        self.timer_s = math.inf
        while self.timer_s == math.inf:
            if self._open.sealed:
                self._open, self._wake_threshold = _Batch(), 0
            if not self._queue.size:
                return
            if not self._has_room():
                self._waits_for_room = True
                self._set_sweep_timer()
                return
            if count := self._decide(now):
                self._stage(self._queue.remove(count))
                self._hand_over(now)

    def _walk(self, now: float) -> tuple[list[int], int, int, bool]:
        """The requests that fit the open batch, its total with them, the cut, and whether one did not fit."""
        batch, sizes, shapes, preferred = self._open, self._traffic.size, self._traffic.shape, self._preferred
        walked: list[int] = []
        total, cut = batch.samples, 0
        for request in self._queue.walk(now):
            with_it = total + sizes[request]
            if total:
                if with_it > preferred[-1] and not cut:
                    cut, batch.sealed = len(walked), True
                if with_it > self._largest:
                    return walked, total, cut, True
                if self._compares_shapes and shapes[request] != shapes[(batch.requests or walked)[0]]:
                    batch.may_merge = False
                    return walked, total, cut, True
            walked.append(request)
            total = with_it
            if total in preferred:
                cut = len(walked)
        return walked, total, cut, False

    def _decide(self, now: float) -> int:
        """How many requests move to the open batch. Sets the timer if it is better to wait."""
        batch, preferred, delay_s = self._open, self._preferred, self._delay_s
        walked, total, cut, was_stopped = self._walk(now)
        if not walked:
            batch.sealed |= was_stopped
            return 0
        # Requests are numbered in order of arrival, so the least is the oldest.
        due_s = self._traffic.send_s[min(walked)] + delay_s if delay_s else math.inf
        if cut and now < due_s:
            batch.sealed |= not delay_s
            return cut
        if was_stopped or total >= preferred[-1]:
            batch.sealed = True
            return len(walked)
        if now >= due_s or not delay_s:
            return len(walked)
        self._wake_threshold = preferred[bisect_right(preferred, total)] - batch.samples
        if batch.samples and batch.samples not in preferred:
            return len(walked)
        self.timer_s = min(due_s, self._queue.first_deadline(walked))
        return 0

    def _stage(self, requests: list[int]) -> None:
        batch = self._open
        if not batch.requests:
            self._staged.append(batch)
        batch.requests += requests
        batch.samples += sum(map(self._traffic.size.__getitem__, requests))
        batch.oldest_s = min(batch.oldest_s, self._traffic.send_s[min(requests)])

    def _hand_over(self, now: float) -> None:
        while self._staged and self._pool.idle:
            batch = self._staged.popleft()
            batch.sealed = True
            if self._delay_s and batch.may_merge:
                self._absorb_overdue(batch, now)
            self._pool.start(batch.requests, batch.samples, now)

    def _absorb_overdue(self, batch: _Batch, now: float) -> None:
        staged, shapes = self._staged, self._traffic.shape
        while staged and staged[0].may_merge and now >= staged[0].oldest_s + self._delay_s:
            follower = staged[0]
            follower.sealed = True  # Triton marks it as executing before it knows whether it fits
            differs = self._compares_shapes and shapes[follower.requests[0]] != shapes[batch.requests[0]]
            if differs or batch.samples + follower.samples > self._largest:
                return
            batch.requests += staged.popleft().requests
            batch.samples += follower.samples
