"""One replica under a kind of traffic: its limits, its steady state, and runs of its scheduler."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from math import inf
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from costmodel.common.errors import OptionError
from costmodel.common.units import size
from costmodel.estimator.llm.deployment import Deployment
from costmodel.estimator.llm.memory import CacheLayout
from costmodel.serving.checks import MAX_TOKENS, check_request_count, number, whole_number
from costmodel.serving.llm.scheduler import RECEIVING_S, Limits, Request, Server
from costmodel.serving.llm.step_times import StepTimes
from costmodel.serving.replay import Replay
from costmodel.serving.workloads import Arrivals, Concurrency, Poisson, Schedule, Traffic

Lengths = int | Iterable[int]
Workload = Poisson | Concurrency | Replay
Counts = NDArray[np.int64]

#: A client sends again so long after its answer's last token.
_TURNAROUND_S = 0.001
_DRAWN = 8192
#: Each is a step of the simulation.
_MOST_CHUNKS = 2**14


@dataclass(frozen=True)
class Texts:
    """The lengths of the prompts and of their answers, side by side. Requests take them in turn."""

    prompts: Counts
    answers: Counts
    #: Of each prompt, the share that the prefix cache holds.
    cached_share: float = 0.0

    @classmethod
    def drawn(cls, prompt: Lengths, generate: Lengths, cached_share: float, seed: int = 0) -> Texts:
        """Each listed length comes once in each round, so that a short run has the list's mean."""
        if number("cached_share", cached_share, may_be_zero=True) > 1:
            raise OptionError(f"cached_share is a share from 0 to 1, not {cached_share!r}.")
        random, columns = (
            np.random.default_rng(seed),
            (_listed("prompt", prompt), _listed("generate", generate)),
        )
        count = max(_DRAWN, *map(len, columns))
        rounds = [np.tile(column, (-(-count // len(column)), 1)) for column in columns]
        prompts, answers = (random.permuted(table, axis=1).ravel()[:count] for table in rounds)
        return cls(prompts, answers, float(cached_share))

    @cached_property
    def longest(self) -> int:
        return int((self.prompts + self.answers).max())

    @cached_property
    def prompt(self) -> float:
        return float(self.prompts.mean())

    @cached_property
    def generate(self) -> float:
        return float(self.answers.mean())

    @cached_property
    def context(self) -> float:
        """That of a running request, on average: long answers run for longer."""
        return float(np.average(self.prompts + self.answers / 2, weights=self.answers))

    def shared(self, prompt: float) -> int:
        """At least the last token is read, as the answer follows from its logits."""
        return int(min(prompt * self.cached_share, prompt - 1))


def _listed(name: str, lengths: object) -> Counts:
    is_list = isinstance(lengths, Iterable) and not isinstance(lengths, str | bytes | Mapping)
    values = []
    for value in lengths if is_list else [lengths]:  # type: ignore[attr-defined]
        is_whole = isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer()
        values.append(whole_number(name, int(value) if is_whole else value, 1, MAX_TOKENS))
        check_request_count(len(values))
    if not values:
        raise OptionError(f"{name} is an empty list. Give a length, or some to draw from.")
    return np.array(values, np.int64)


class Replica:
    """An engine keeps a batch in each stage of a pipeline, so it runs as that many servers."""

    def __init__(self, deployment: Deployment, texts: Texts, max_sequences: int | None) -> None:
        self.deployment, self.texts = deployment, texts
        if (
            deployment.scheduling.splits_prompts
            and texts.prompts.max() > _MOST_CHUNKS * deployment.max_batched_tokens
        ):
            raise OptionError(f"A prompt may take {_MOST_CHUNKS:,} steps at most. Raise max_batched_tokens.")
        are_alike = not (np.ptp(texts.prompts) or np.ptp(texts.answers))
        self.times = StepTimes(
            deployment, np.unique(texts.prompts).tolist(), int(texts.context - 0.5) * are_alike
        )
        usual = deployment.scheduling.sequences(deployment.device)
        sequences = usual if max_sequences is None else whole_number("max_sequences", max_sequences)
        self.servers = min(deployment.parallel.pp, sequences) if deployment.engine else 1
        self.cache, room_bytes = self._cache_and_room(sequences)
        # Each stage's batch has its part of the sequences and of the cache.
        each = sequences // self.servers
        self.limits = Limits(deployment.max_batched_tokens, each, room_bytes / self.servers)

    @property
    def max_sequences(self) -> int:
        return self.limits.sequences * self.servers

    def _cache_and_room(self, sequences: int) -> tuple[CacheLayout, float]:
        """An engine runs its largest step once, and gives the cache what that leaves."""
        deployment, texts = self.deployment, self.texts
        longest = int(texts.prompts.max())
        tokens = min(deployment.max_batched_tokens, sequences * longest, max(longest, 2**15))
        tokens = tokens if deployment.scheduling.splits_prompts else max(tokens, longest)
        activation_bytes = deployment.step(1, tokens, 0).activation_bytes
        rooms = [
            (stage.cache, deployment.cache_room_bytes(stage, activation_bytes)) for stage in deployment.stages
        ]
        cache, room = min(rooms, key=lambda pair: (pair[1] or 0) / max(pair[0].bytes_of(texts.longest), 1))
        if room is None:
            return cache, inf
        return cache, room - (cache.bytes_of(texts.shared(longest)) - cache.state_bytes)

    @property
    def shortfall(self) -> str | None:
        """Why it cannot serve the longest request; None if it can."""
        deployment, longest = self.deployment, self.texts.longest
        needed = self._own_bytes(longest, int(self.texts.prompts.max()))
        if (room := self.limits.cache_bytes * self.servers) >= needed:
            return None
        weights = size(max(stage.weight_bytes for stage in deployment.stages))
        left = (
            f"{size(room)} for the cache, and {longest:,} tokens need {size(needed)}"
            if room > 0
            else "no cache"
        )
        return f"{weights} of weights on each {deployment.device.name} leave {left}"

    def notes(self) -> Iterator[str]:
        yield from self.deployment.notes(self.texts.longest)
        if self.servers > 1:
            yield "A pipeline's batches are taken never to wait for each other. No measurement checks that."

    def _own_bytes(self, tokens: float, prompt: float) -> int:
        shared = self.cache.bytes_of(self.texts.shared(prompt)) - self.cache.state_bytes
        return max(self.cache.bytes_of(round(tokens)) - shared, 1)

    def with_limits(self, batched_tokens: int, sequences: int) -> Replica:
        """For limits that are no larger, and so fit in the same memory."""
        other = object.__new__(Replica)
        vars(other).update(
            vars(self), limits=self.limits._replace(batched_tokens=batched_tokens, sequences=sequences)
        )
        return other

    # The steady state

    @property
    def most_running(self) -> int:
        """On one server."""
        texts, scheduling = self.texts, self.deployment.scheduling
        tokens = texts.context + scheduling.reserved_share * texts.generate / 2
        most = min(self.limits.sequences, self.limits.cache_bytes / self._own_bytes(tokens, texts.prompt))
        return max(int(min(most, self.limits.batched_tokens if scheduling.mixes else inf)), 1)

    def steady_step_s(self, running: int) -> float:
        """The time a token of `running` requests on one server, with the prompts of their successors."""
        texts, scheduling = self.texts, self.deployment.scheduling
        shared = texts.shared(texts.prompt)
        fresh = round(texts.prompt) - shared
        due = running * fresh / texts.generate
        budget = max(self.limits.batched_tokens - running * scheduling.mixes, 1)
        if fresh > budget and scheduling.splits_prompts:
            chunks = [(budget, shared + (fresh - budget) // 2)]
        else:
            together = due / fresh if scheduling.is_continuous else running
            chunks = [(fresh, shared)] * max(min(round(together), budget // fresh), 1)
        decode_s = self.times.time_s(running, texts.context)
        if scheduling.mixes:
            reading_s = self.times.time_s(running, texts.context, chunks) - decode_s
        else:
            reading_s = self.times.time_s(0, 0.0, chunks)
        steps = due / sum(tokens for tokens, _ in chunks)
        decode_steps = (texts.generate - 1) / texts.generate
        return decode_s * max(decode_steps, steps * scheduling.mixes) + steps * reading_s

    def requests_per_s(self, running: int) -> float:
        step_s = self.steady_step_s(running)
        rate = running / self.texts.generate / step_s if step_s else inf
        return self.servers * (min(rate, 1 / RECEIVING_S) if self.deployment.engine else rate)

    @property
    def capacity_per_s(self) -> float:
        most = self.most_running
        return max(self.requests_per_s(running) for running in {most, -(-most // 2), -(-most // 4)})

    # Runs

    def serve(self, workload: Workload, replicas: int) -> list[Server]:
        """The requests, or the clients, are dealt in turn to all the servers of so many replicas."""
        servers, texts, count = [], self.texts, replicas * self.servers
        for index, arrivals in enumerate(self._dealt(workload, count)):
            start = index % len(texts.prompts)
            lengths = cycle(
                zip(texts.prompts[start::count].tolist(), texts.answers[start::count].tolist(), strict=True)
            )
            server = Server(self.times, self.deployment.scheduling, self.limits, self.cache)
            server.run(arrivals, _Maker(arrivals.traffic, lengths, texts))
            servers.append(server)
        return servers

    def _dealt(self, workload: Workload, count: int) -> Iterator[Arrivals]:
        if not isinstance(workload, Concurrency):
            schedule = workload.schedule()
            send_s = np.asarray(schedule.traffic.send_s)
            yield from (
                Schedule(Traffic.of(send_s[at::count]), schedule.span_s)
                for at in range(min(count, len(send_s)))
            )
            return
        if workload.requests is None:
            check_request_count(
                workload.duration_s
                * self.requests_per_s(min(-(-workload.clients // count), self.most_running))
                * count
                / self.servers
            )
        used = min(count, workload.clients, workload.requests or count)
        for index in range(used):
            requests = workload.requests and len(range(index, workload.requests, used))
            clients = len(range(index, workload.clients, used))
            yield replace(workload, clients=clients, requests=requests).start(_TURNAROUND_S)


@dataclass
class _Maker:
    traffic: Traffic
    lengths: Iterator[tuple[int, int]]
    texts: Texts

    def __call__(self, index: int) -> Request:
        prompt, generate = next(self.lengths)
        return Request(self.traffic.send_s[index], prompt, generate, self.texts.shared(prompt))
