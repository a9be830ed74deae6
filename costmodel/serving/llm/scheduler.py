"""An engine's loop: admit the requests that fit, run a step, and hand out its tokens.

Decode steps between two events differ only in their contexts, so a stretch of them is taken at once. The work
is then in proportion to the requests, however long their answers are.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, inf
from typing import NamedTuple

from costmodel.estimator.llm.memory import CacheLayout
from costmodel.runtimes.engines.settings import Scheduling
from costmodel.serving.llm.step_times import Chunk, StepTimes
from costmodel.serving.workloads import Arrivals

#: A stretch is priced at its middle, which holds while its contexts grow by little.
_LONGEST_STRETCH = 512
#: The server takes in one request after another: it parses, tokenises and queues each.
RECEIVING_S = 0.002
#: The share of the cache that no new request may take, so that the running ones can go on for a while.
_WATERMARK = 0.01


class Limits(NamedTuple):
    batched_tokens: int
    sequences: int
    cache_bytes: float


@dataclass(slots=True, eq=False)
class Request:
    send_s: float
    prompt: int
    generate: int
    #: Tokens of the prompt that the prefix cache holds.
    shared: int
    start_s: float = inf
    first_s: float = inf
    end_s: float = inf
    preemptions: int = 0
    #: Tokens that it has been given, and tokens that are in the cache, when it last changed its state.
    made: int = 0
    cached: int = 0
    #: The cache that it holds then, and what each decode step adds.
    held_bytes: float = 0.0
    growth_bytes: float = 0.0
    #: While it is decoding, the number of decode steps that the server had run when it began.
    since: int = -1


class Stretch(NamedTuple):
    """One step, or several like ones."""

    start_s: float
    duration_s: float
    steps: int
    decoding: int
    context: float
    chunks: tuple[Chunk, ...]
    waiting: int
    cache_bytes: float


class Server:
    def __init__(self, times: StepTimes, scheduling: Scheduling, limits: Limits, cache: CacheLayout) -> None:
        self._times, self._scheduling, self._limits, self._cache = times, scheduling, limits, cache
        self.requests: list[Request] = []
        self.stretches: list[Stretch] = []
        self._waiting: deque[Request] = deque()
        #: The one whose prompt is partly read.
        self._reading: Request | None = None
        #: In the order of their starts, as an ordered set; and by the decode step that ends each.
        self._decoding: dict[Request, None] = {}
        self._ends: list[tuple[int, int, Request]] = []
        self._starts = self._decode_steps = self._contexts = 0
        self._held_bytes = self._growth_bytes = self._now_s = 0.0
        self._received_s = -inf

    def run(self, arrivals: Arrivals, new_request: Callable[[int], Request]) -> None:
        """From an empty server until the last answer."""
        planned_s = 0.0
        while True:
            if not (self._waiting or self._decoding or self._reading):
                if arrivals.next_s == inf:
                    return
                planned_s = self._now_s = max(self._now_s, self._next_ready_s(arrivals))
            while (ready_s := self._next_ready_s(arrivals)) <= planned_s:
                self._received_s = ready_s
                self.requests.append(new_request(arrivals.pop()))
                self._waiting.append(self.requests[-1])
            step_s = self._advance(ready_s, arrivals)
            planned_s = self._now_s - step_s * self._scheduling.plans_ahead

    def _next_ready_s(self, arrivals: Arrivals) -> float:
        return max(arrivals.next_s, self._received_s + RECEIVING_S * self._scheduling.is_continuous)

    def _advance(self, ready_s: float, arrivals: Arrivals) -> float:
        """Run up to the next event, and return the time of a step."""
        while self._held_bytes + self._growth_bytes > self._limits.cache_bytes and len(self._decoding) > 1:
            self._preempt()
        reading = self._admit()
        decoding = len(self._decoding) if self._scheduling.mixes or not reading else 0
        context = self._contexts / decoding if decoding else 0.0
        chunks = tuple([(tokens, request.cached) for request, tokens in reading])
        steps = 1 if chunks else self._steps_until(ready_s, context)
        context += (steps - 1) / 2
        step_s = self._times.time_s(decoding, context, chunks)
        self._held_bytes += steps * self._growth_bytes * bool(decoding)
        self.stretches.append(
            Stretch(
                self._now_s,
                steps * step_s,
                steps,
                decoding,
                context,
                chunks,
                len(self._waiting),
                self._held_bytes,
            )
        )
        self._now_s += steps * step_s
        finished = self._decode(steps) if decoding else 0
        for request, tokens in reading:
            finished += self._read(request, tokens)
        if finished:
            arrivals.answered(self._now_s, finished)
        return step_s

    def _steps_until(self, ready_s: float, context: float) -> int:
        """Decode steps until a request ends, the cache is full, or the scheduler sees a new request."""
        while self._ends[0][2].since < 0 or self._ends[0][0] != self._last_step(self._ends[0][2]):
            heapq.heappop(self._ends)
        steps: float = min(self._ends[0][0] - self._decode_steps, _LONGEST_STRETCH)
        if self._growth_bytes > 1e-3:
            steps = min(steps, (self._limits.cache_bytes - self._held_bytes) / self._growth_bytes)
        if (
            ready_s < inf
            and not self._waiting
            and (step_s := self._times.time_s(len(self._decoding), context))
        ):
            steps = min(steps, ceil((ready_s - self._now_s) / step_s) + self._scheduling.plans_ahead)
        return max(int(steps), 1)

    def _admit(self) -> list[tuple[Request, int]]:
        """The prompts that this step reads, with how many tokens of each. First come, first served."""
        scheduling, limits, waiting = self._scheduling, self._limits, self._waiting
        if self._decoding and not scheduling.is_continuous:
            return []
        budget = limits.batched_tokens - len(self._decoding) * scheduling.mixes
        reading: list[tuple[Request, int]] = []
        while budget > 0 and (
            self._reading or (waiting and len(self._decoding) + len(reading) < limits.sequences)
        ):
            request = self._reading or waiting[0]
            tokens = request.prompt + request.made - (request.cached or request.shared)
            if tokens > budget and reading and not scheduling.splits_prompts:
                break
            if request is not self._reading and not self._start(
                request, is_alone=not (self._decoding or reading)
            ):
                break
            self._reading = request if tokens > budget and scheduling.splits_prompts else None
            reading.append((request, budget if self._reading else tokens))
            budget -= tokens
        return reading

    def _start(self, request: Request, is_alone: bool) -> bool:
        """Whether the cache has room for it. If so, it takes that room."""
        left, bytes_of = request.generate - request.made, self._cache.bytes_of
        shared_bytes = bytes_of(request.shared) - self._cache.state_bytes
        read_bytes = bytes_of(request.prompt + request.made) - shared_bytes
        answer_bytes = bytes_of(request.prompt + request.generate) - shared_bytes - read_bytes
        reserved = self._scheduling.reserved_share
        needed = read_bytes + reserved * answer_bytes
        if not is_alone and self._held_bytes + needed > self._limits.cache_bytes * (
            1 - _WATERMARK * (reserved < 1)
        ):
            return False
        self._waiting.popleft()
        request.cached, request.start_s = request.shared, min(request.start_s, self._now_s)
        request.held_bytes, request.growth_bytes = needed, (1 - reserved) * answer_bytes / left
        self._held_bytes += needed
        return True

    def _read(self, request: Request, tokens: int) -> bool:
        """Whether that ended it. The step that reads the last of a prompt also gives a token."""
        request.cached += tokens
        if request is self._reading:
            return False
        request.made, request.first_s = request.made + 1, min(request.first_s, self._now_s)
        if request.made == request.generate:
            request.end_s = self._now_s
            self._held_bytes -= request.held_bytes
            return True
        request.since, self._decoding[request] = self._decode_steps, None
        self._contexts += request.cached
        self._growth_bytes += request.growth_bytes
        self._starts += 1
        heapq.heappush(self._ends, (self._last_step(request), self._starts, request))
        return False

    def _decode(self, steps: int) -> int:
        """How many requests that ended."""
        self._decode_steps += steps
        self._contexts += steps * len(self._decoding)
        finished = 0
        while self._ends and self._ends[0][0] <= self._decode_steps:
            end, _, request = heapq.heappop(self._ends)
            # A preempted request leaves its entry behind.
            if request.since >= 0 and end == self._last_step(request):
                self._stop(request)
                request.end_s, finished = self._now_s, finished + 1
        return finished

    @staticmethod
    def _last_step(request: Request) -> int:
        return request.since + request.generate - request.made

    def _preempt(self) -> None:
        """The newest request gives up its cache, and later reads its prompt and its answer so far again."""
        request = next(reversed(self._decoding))
        self._stop(request)
        request.cached, request.preemptions = 0, request.preemptions + 1
        self._waiting.appendleft(request)

    def _stop(self, request: Request) -> None:
        steps = self._decode_steps - request.since
        del self._decoding[request]
        self._contexts -= request.cached + steps
        self._held_bytes -= request.held_bytes + steps * request.growth_bytes
        self._growth_bytes -= request.growth_bytes
        request.made, request.since = request.made + steps, -1
