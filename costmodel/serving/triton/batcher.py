"""Triton's two schedulers: one request an execution, and the dynamic batcher.

The batcher decides by walking its queue. A long queue is first asked, through running totals, whether the
walk could change anything, so that a request costs the same however many wait beside it.
"""

import math
from bisect import bisect_right
from collections import deque

from costmodel.serving.triton.config import Batching, ModelConfig
from costmodel.serving.triton.instances import InstancePool
from costmodel.serving.triton.records import Ledger
from costmodel.serving.triton.request_queue import RequestQueue
from costmodel.serving.workloads import Traffic

_POLL_S = 0.5
_STAGED_PER_INSTANCE = 2
# So few requests are walked faster than they are reasoned about.
_SHORT_QUEUE = 16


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
        self._is_preferred = frozenset(batching.preferred_sizes)
        self._delay_s = batching.delay_s
        self._staging_room = _STAGED_PER_INSTANCE * len(pool.idle) if batching.stages else 0
        self._wakes_on_any_arrival = config.has_variable_inputs
        self._compares_shapes = config.compares_shapes
        self._staged: deque[_Batch] = deque()
        self._open = _Batch()
        self._wake_threshold = 0
        self._waits_for_room = False
        self._asleep_since_s = 0.0
        self._last_wait: tuple[int, int, int] | None = None  # `_cut_state` when a walk last found no cut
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
                if with_it > preferred[-1]:
                    if not cut:
                        cut, batch.sealed = len(walked), True
                    if cut and self._queue.size > _SHORT_QUEUE and self._cut_stands(now):
                        return walked, total, cut, False
                if with_it > self._largest:
                    return walked, total, cut, True
                if self._compares_shapes and shapes[request] != shapes[(batch.requests or walked)[0]]:
                    batch.may_merge = False
                    return walked, total, cut, True
            walked.append(request)
            total = with_it
            if total in self._is_preferred:
                cut = len(walked)
        return walked, total, cut, False

    def _decide(self, now: float) -> int:
        """How many requests move to the open batch. Sets the timer if it is better to wait."""
        batch, preferred, delay_s = self._open, self._preferred, self._delay_s
        if delay_s and self._queue.size > _SHORT_QUEUE and self._keeps_waiting(now):
            return 0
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
        self._set_threshold(total)
        if batch.samples and batch.samples not in self._is_preferred:
            return len(walked)
        self.timer_s = min(due_s, self._queue.next_expiry_s())
        self._last_wait = self._cut_state()
        return 0

    def _set_threshold(self, total: int) -> None:
        self._wake_threshold = self._preferred[bisect_right(self._preferred, total)] - self._open.samples

    def _keeps_waiting(self, now: float) -> bool:
        """Whether a walk would reach every request and move none. If so, this has done what it would."""
        batch, queue = self._open, self._queue
        may_wait = not batch.samples or batch.samples in self._is_preferred
        if not may_wait or batch.samples + queue.samples >= self._preferred[-1] or not self._has_one_shape():
            return False
        queue.expire_all(now)
        if not queue.size or now >= self._due_s():
            return False
        total = batch.samples + queue.samples
        first, last = (bisect_right(self._preferred, size) for size in (batch.samples, total))
        if self._last_wait != self._cut_state() and any(
            (self._preferred[place] - batch.samples) % queue.size_step == 0 for place in range(first, last)
        ):
            return False
        self._set_threshold(total)
        self.timer_s = min(self._due_s(), queue.next_expiry_s())
        self._last_wait = self._cut_state()
        return True

    def _cut_state(self) -> tuple[int, int, int]:
        """While this stays the same, the queue's running total meets no new preferred size."""
        held = self._open.samples
        return self._queue.revision, held, bisect_right(self._preferred, held + self._queue.samples)

    def _cut_stands(self, now: float) -> bool:
        """Whether the rest of a walk would find nothing expired, overdue or of another shape."""
        if self._queue.next_expiry_s() <= now:
            return False
        return not self._delay_s or (now < self._due_s() and self._has_one_shape())

    def _due_s(self) -> float:
        return self._traffic.send_s[self._queue.oldest()] + self._delay_s

    def _has_one_shape(self) -> bool:
        shapes, held = self._queue.shapes, self._open.requests
        if not self._compares_shapes:
            return True
        return len(shapes) == 1 and (not held or self._traffic.shape[held[0]] in shapes)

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
