"""An ensemble at work: each step is a request to its model's own scheduler, once its inputs are there."""

import heapq
import math
from array import array
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import count

from costmodel.common.errors import DeviceError
from costmodel.serving.triton.ensembles.steps import MOST_STEPS, Ensemble
from costmodel.serving.triton.instances import SharedDevice
from costmodel.serving.triton.records import Fate, Ledger, Records, records_of
from costmodel.serving.triton.server import Pricing, ResponseCache, Server
from costmodel.serving.workloads import Arrivals, Schedule, Traffic

#: When, in what order, from which model, to which of its requests, and how it ended.
_Answer = tuple[float, int, str, int, Fate]


class _AnsweringLedger(Ledger):
    """Also tells the ensemble of each answer."""

    def __init__(self, name: str, server: Server, answers: list[_Answer], order: "count[int]") -> None:
        super().__init__(Schedule(Traffic.of([]), 0.0), server.preserves_order)
        self._name, self._answers, self._order = name, answers, order

    def executed(
        self, requests: list[int], samples: int, instance: int, times: tuple[float, float, float, float]
    ) -> None:
        super().executed(requests, samples, instance, times)
        for request in requests:
            self._answer(self.executions[-1], request, Fate.EXECUTED)

    def ended(self, request: int, fate: Fate, now: float) -> None:
        super().ended(request, fate, now)
        self._answer(self.others[-1], request, fate)

    def _answer(self, at_s: float, request: int, fate: Fate) -> None:
        heapq.heappush(self._answers, (at_s, next(self._order), self._name, request, fate))


class Member:
    """One of the ensemble's models, with the requests that steps have sent it."""

    def __init__(
        self, server: Server, labels: tuple[str, ...], ledger: Ledger, devices: dict[int, SharedDevice]
    ) -> None:
        varies = any(-1 in tensor.sent_dims for tensor in server.loaded.inputs)
        self._sent = replace(Traffic.of([]), shape_labels=labels if varies else ())
        self.server, self.pricing, self._ledger = server, Pricing(server, self._sent), ledger
        self.pool, self.scheduler, self._responses = server.start(self.pricing, ledger, devices)
        #: For each of its requests, the ensemble's request and the step.
        self.senders: list[tuple[int, int]] = []

    def send(self, traffic: Traffic, label: int, request: int, step: int, now: float) -> None:
        """A step inherits the request's priority and timeout. A model without batches takes it whole."""
        sent, own = self._sent, len(self.senders)
        self.senders.append((request, step))
        sent.send_s.append(now)
        sent.size.append(traffic.size[request] if self.server.config.max_batch_size else 1)
        sent.priority.append(traffic.priority[request])
        sent.timeout_s.append(traffic.timeout_s[request])
        # Two steps of one request give a model different inputs.
        sent.key.append(key if (key := traffic.key[request]) < 0 else key * MOST_STEPS + step)
        sent.shape.append(label if sent.shape_labels else 0)
        self.pricing.shapes.catch_up()
        if self.pricing.traffic.size[own] > self.server.config.largest_batch:
            self._ledger.ended(own, Fate.TOO_LARGE, now)
        elif self._responses and self._responses.has(own):
            self._ledger.ended(own, Fate.CACHE_HIT, now)
        else:
            self.scheduler.arrive(own, now)

    @property
    def next_s(self) -> float:
        return min(self.pool.next_end_s, self.scheduler.timer_s)

    def advance(self, now: float) -> None:
        if now == self.pool.next_end_s:
            finished = self.pool.finish()
            if self._responses:
                self._responses.insert(finished)
        self.scheduler.wake(now)

    def records(self) -> Records:
        return records_of(self.pricing.traffic, self._ledger, 0.0, 0.0)


@dataclass(slots=True)
class _Progress:
    """Of a request that is under way."""

    answered: set[int] = field(default_factory=set)
    #: The steps that are ready and have not answered.
    outstanding: int = 0
    fate: Fate = Fate.EXECUTED


class EnsembleServer:
    """Models on one device share its engines and its memory."""

    def __init__(
        self, ensemble: Ensemble, servers: Mapping[str, Server], front: Pricing, cache: ResponseCache | None
    ) -> None:
        self._ensemble, self._front, self._cache = ensemble, front, cache
        self._answers: list[_Answer] = []
        order, labels = count(), front.shapes.labels_of_variable_sizes()
        self.members: dict[str, Member] = {}
        for sharing in by_device(servers):
            _check_fit([servers[name] for name in sharing])
            devices: dict[int, SharedDevice] = {}
            # The first to ask for a device gives it its lanes, so that is the one with the fewest.
            for name in sorted(sharing, key=lambda name: servers[name].lanes or 0):
                ledger = _AnsweringLedger(name, servers[name], self._answers, order)
                self.members[name] = Member(servers[name], labels, ledger, devices)
        self.members = {name: self.members[name] for name in servers}
        self._followers = [
            [later for later, step in enumerate(ensemble.steps) if place in step.needs]
            for place in range(len(ensemble.steps))
        ]
        #: For each request.
        self.answer_s, self.fate = array("d"), array("b")
        self._progress: dict[int, _Progress] = {}
        #: For each step, how many requests its model has, and those that max_inflight_requests holds back.
        self._in_flight = [0] * len(ensemble.steps)
        self._held: list[deque[int]] = [deque() for _ in ensemble.steps]

    def run(self, arrivals: Arrivals) -> None:
        """At one instant, the models finish before their answers are passed on, and arrivals come last."""
        members, answers = list(self.members.values()), self._answers
        while True:
            first = min(members, key=lambda member: member.next_s)
            now = min(first.next_s, answers[0][0] if answers else math.inf, arrivals.next_s)
            if now == math.inf:
                return
            if now == first.next_s:
                first.advance(now)
            elif answers and now == answers[0][0]:
                self._pass_on(heapq.heappop(answers), arrivals)
            else:
                self._begin(arrivals.pop(), now, arrivals)

    def _begin(self, request: int, now: float, arrivals: Arrivals) -> None:
        self._front.shapes.catch_up()
        self.answer_s.append(math.nan)
        self.fate.append(Fate.EXECUTED)
        if self._front.traffic.size[request] > self._ensemble.front.largest_batch:
            self._end(request, Fate.TOO_LARGE, now, arrivals)
        elif self._cache and self._cache.has(request):
            self._end(request, Fate.CACHE_HIT, now, arrivals)
        else:
            self._progress[request] = _Progress()
            self._send_ready(request, range(len(self._ensemble.steps)), now, arrivals)

    def _pass_on(self, answer: _Answer, arrivals: Arrivals) -> None:
        """After a step fails no other starts, and the error waits for those that are under way."""
        now, _, name, own, fate = answer
        request, place = self.members[name].senders[own]
        self._in_flight[place] -= 1
        self._release(place, now, arrivals)
        progress = self._progress[request]
        progress.answered.add(place)
        progress.outstanding -= 1
        if fate > Fate.CACHE_HIT:
            progress.fate = fate
        if progress.fate == Fate.EXECUTED:
            self._send_ready(request, self._followers[place], now, arrivals)
        if not progress.outstanding:
            self._end(request, self._progress.pop(request).fate, now, arrivals)

    def _send_ready(self, request: int, places: range | list[int], now: float, arrivals: Arrivals) -> None:
        progress = self._progress[request]
        for place in places:
            if self._ensemble.steps[place].needs <= progress.answered:
                progress.outstanding += 1
                self._held[place].append(request)
                self._release(place, now, arrivals)

    def _release(self, place: int, now: float, arrivals: Arrivals) -> None:
        step, held = self._ensemble.steps[place], self._held[place]
        if held and self._in_flight[place] < (step.most_in_flight or math.inf):
            self._in_flight[place] += 1
            request = held.popleft()
            label = arrivals.traffic.shape[request]
            self.members[step.model].send(self._front.traffic, label, request, place, now)

    def _end(self, request: int, fate: Fate, now: float, arrivals: Arrivals) -> None:
        self.answer_s[request], self.fate[request] = now, fate
        if self._cache and fate == Fate.EXECUTED:
            self._cache.insert([request])
        arrivals.answered(now, 1, refused=fate > Fate.CACHE_HIT)


def by_device(servers: Mapping[str, Server]) -> list[list[str]]:
    """The models that share a device. One whose times come with no device has one to itself."""
    groups: dict[object, list[str]] = {}
    for name, server in servers.items():
        groups.setdefault(server.times.device or name, []).append(name)
    return list(groups.values())


def _check_fit(servers: list[Server]) -> None:
    """Each instance has its own weights and activations; the runtime's reserve counts once."""
    rows = [(s, row) for s in servers if (row := s.times.memory_at(s.config.largest_batch))]
    held: Counter[int] = Counter()
    for server, row in rows:
        held.update({gpu: instances * row.peak_bytes for gpu, instances in server.placement.loaded.items()})
    if rows and (capacity := rows[0][1].capacity_bytes):
        needed = max(held.values()) + max(row.reserve_bytes for _, row in rows)
        if needed > capacity:
            names = ", ".join(server.config.name for server, _ in rows)
            raise DeviceError(
                f"The models {names} need {needed / 2**30:.3g} GiB together, and {rows[0][1].name} has "
                f"{capacity / 2**30:.3g} GiB. Lower their max_batch_size or their instance counts."
            )
