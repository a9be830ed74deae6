"""The fewest devices of one kind that meet a goal, and the settings that do it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from costmodel.common.errors import DeviceError, OptionError
from costmodel.serving.triton.batch_times import BatchTimes, SlowedTimes
from costmodel.serving.triton.config import ModelConfig
from costmodel.serving.triton.estimated_times import BatchLatency
from costmodel.serving.triton.planned_config import Choice, with_choice
from costmodel.serving.triton.server import Server, ServerSettings, capacity_per_s, like_requests
from costmodel.serving.triton.simulation import Simulation
from costmodel.serving.workloads import Poisson

_LARGEST_BATCH = 256
_DELAYS_IN_BATCH_TIMES = (0.0, 0.25, 1.0)
_MOST_CPU_INSTANCES = 64
# A first look at a choice: so many requests, or so many batches if that is more.
_SCREENING_REQUESTS, _SCREENING_BATCHES = 3000, 200
# One that passes runs again, so many times as long, on each of so many fresh seeds.
_CONFIRMING_LENGTH, _CONFIRMING_SEEDS = 4, 3
_MOST_CONFIRMED = 3
_MOST_REQUESTS = 500_000
# Where no number of devices can meet the limit, the search aims this near a lone request's latency.
_NEAR_THE_FLOOR = 1.01


@dataclass(frozen=True)
class Goal:
    """The checked arguments of `plan`. None stands for the search's own candidates."""

    rate: float
    p99_s: float
    request_size: int
    max_load: float
    max_devices: int
    gpus_per_server: int
    batch_sizes: tuple[int, ...] | None
    queue_delays_s: tuple[float, ...] | None
    instances: tuple[int, ...] | None
    seed: int
    settings: ServerSettings


class Fleet(NamedTuple):
    """Equal servers behind a balancer that picks one at random. A server's devices share its queue."""

    servers: int
    devices_per_server: int

    @property
    def devices(self) -> int:
        return self.servers * self.devices_per_server


class Trial(NamedTuple):
    """One server of a fleet, simulated. A request that fails counts as too late."""

    choice: Choice
    fleet: Fleet
    p50_s: float
    p99_s: float
    load: float
    mean_batch_size: float
    confirmed: bool
    #: Of the run that the figures come from.
    workload: Poisson


class Search:
    """`slowdown` multiplies the inference times."""

    def __init__(self, latency: BatchLatency, base: ModelConfig, goal: Goal, slowdown: float = 1.0) -> None:
        self.trials: list[Trial] = []
        self._latency, self._base, self._goal = latency.for_config(base), base, goal
        self._times: BatchTimes = self._latency if slowdown == 1 else SlowedTimes(self._latency, slowdown)
        self._on_cpu = latency.device.kind == "cpu"
        self._full_batch_s: dict[int, float] = {}
        self._capacities: dict[Choice, float] = {}
        self.may_batch = bool(base.max_batch_size) and self._latency.takes_batches
        if goal.request_size > 1 and not self.may_batch:
            raise OptionError(f"request_size is {goal.request_size}, but the model takes no batches.")
        self.floor_s = self._alone_s(goal.request_size)
        self._aim_s = goal.p99_s if self.floor_s <= goal.p99_s else self.floor_s * _NEAR_THE_FLOOR

    def meets(self, trial: Trial) -> bool:
        return trial.p99_s <= self._goal.p99_s and trial.load <= self._goal.max_load

    def best(self) -> Trial:
        """The trial on the fewest devices that meets the goal, or else the one that came nearest."""
        choices = self._loadable_choices()
        return self._fewest(choices) or self._nearest(choices)

    def least_devices(self) -> float:
        """No fewer can meet the goal: with fewer, even the roomiest setting is loaded too heavily."""
        if self.floor_s > self._goal.p99_s:
            return math.inf
        return math.ceil(
            min(self._load(choice, 1) for choice in self._loadable_choices()) / self._goal.max_load
        )

    def devices_needed(self, choice: Choice) -> int | None:
        trial = self._fewest([choice]) if self.floor_s <= self._goal.p99_s else None
        return trial.fleet.devices if trial else None

    def config(self, choice: Choice, fleet: Fleet) -> ModelConfig:
        return with_choice(self._base, choice, self._on_cpu, fleet.devices_per_server)

    def simulation_of(self, trial: Trial) -> Simulation:
        return Simulation(self._server(trial.choice, trial.fleet), trial.workload)

    def _workload(self, choice: Choice, fleet: Fleet, length: int, run: int) -> Poisson:
        goal = self._goal
        rate = goal.rate / fleet.servers
        # Under light load batches do not fill, and fewer requests make as many of them.
        gathered = rate / fleet.devices_per_server * self._alone_s(choice.max_batch_size)
        a_batch = min(choice.max_batch_size / goal.request_size, gathered)
        requests = min(_MOST_REQUESTS, length * max(_SCREENING_REQUESTS, _SCREENING_BATCHES * a_batch))
        return Poisson(rate, requests / rate, goal.seed + run, batch_size=goal.request_size)

    def _server(self, choice: Choice, fleet: Fleet) -> Server:
        return Server(self.config(choice, fleet), self._times, self._goal.settings)

    def _batch_s(self, batch_size: int) -> float:
        """A full batch under a config of that size, which decides whether it is a CUDA graph."""
        if batch_size not in self._full_batch_s:
            config = self.config(Choice(batch_size, 0.0, 1), Fleet(1, 1))
            self._full_batch_s[batch_size] = self._times.for_config(config)(batch_size)
        return self._full_batch_s[batch_size]

    def _alone_s(self, batch_size: int) -> float:
        settings = self._goal.settings
        return self._batch_s(batch_size) + settings.execution_overhead_s + settings.request_overhead_s

    def _batch_sizes(self) -> Iterator[int]:
        """Doubling, while a batch can fill and finish in time. One that adds no throughput is passed over."""
        goal, size, fastest = self._goal, self._goal.request_size, 0.0
        while True:
            busy_s = self._batch_s(size) + goal.settings.execution_overhead_s
            if size > fastest * busy_s * 1.01:
                fastest = size / busy_s if busy_s else math.inf
                yield size
            may_fill = size < goal.request_size * max(8, 2 * goal.rate * self._aim_s)
            size *= 2
            if size > _LARGEST_BATCH or not may_fill or self._alone_s(size) > self._aim_s:
                return

    def _choices(self) -> Iterator[Choice]:
        goal, lanes = self._goal, min(self._times.lanes(), _MOST_CPU_INSTANCES)
        for size in (goal.batch_sizes or self._batch_sizes()) if self.may_batch else [1]:
            slack_s = self._aim_s - self._alone_s(size)
            delays_s = [float(f"{share * self._batch_s(size):.1e}") for share in _DELAYS_IN_BATCH_TIMES]
            delays_s = [round(s, 6) for s in delays_s if not s or (s <= slack_s and size > goal.request_size)]
            for delay_s in dict.fromkeys((self.may_batch and goal.queue_delays_s) or delays_s):
                for instances in goal.instances or sorted({1, 2, lanes}):
                    yield Choice(size, delay_s, instances)

    def _loadable_choices(self) -> list[Choice]:
        choices, refusals = [], []
        for choice in self._choices():
            try:
                self._capacity(choice)
                choices.append(choice)
            except DeviceError as refusal:
                refusals.append(refusal)
        if not choices:
            raise refusals[0]
        return choices

    def _capacity(self, choice: Choice) -> float:
        """Requests a second on one device."""
        if choice not in self._capacities:
            server = self._server(choice, Fleet(1, 1))
            self._capacities[choice] = capacity_per_s(
                server, like_requests(server, self._goal.request_size), [0]
            )
        return self._capacities[choice]

    def _load(self, choice: Choice, devices: int) -> float:
        return self._goal.rate / devices / self._capacity(choice)

    def _fleets(self) -> list[Fleet]:
        """For each number of devices that equal servers can make up, the fleet of the fewest servers."""
        most, goal = 1 if self._on_cpu else self._goal.gpus_per_server, self._goal
        servers = {count: math.ceil(count / most) for count in range(1, goal.max_devices + 1)}
        return [Fleet(n, count // n) for count, n in servers.items() if count % n == 0]

    def _fewest(self, choices: list[Choice]) -> Trial | None:
        """Upwards in doubling steps from the least that can carry the load, then bisecting."""
        roomiest = max(choices, key=self._capacity)
        fleets = [f for f in self._fleets() if self._load(roomiest, f.devices) <= self._goal.max_load]
        failed, passed, step, found = -1, len(fleets), 1, None
        while passed - failed > 1:
            place = (failed + passed) // 2 if found else min(failed + step, passed - 1)
            if trial := self._passing(choices, fleets[place]):
                passed, found = place, trial
            else:
                failed, step = place, step * 2
        return found

    def _passing(self, choices: list[Choice], fleet: Fleet) -> Trial | None:
        """Fewer instances go first, as their sharing of a device is the least certain part."""
        carrying = [choice for choice in choices if self._load(choice, fleet.devices) <= self._goal.max_load]
        for instances in sorted({choice.instances for choice in carrying}):
            looks = [self._trial(c, fleet, 1, [0]) for c in carrying if c.instances == instances]
            looks.sort(key=lambda look: (look.p99_s, look.load))
            for look in looks[:_MOST_CONFIRMED]:
                if look.p99_s <= self._aim_s and (trial := self._confirm(look)).p99_s <= self._aim_s:
                    return trial
        return None

    def _nearest(self, choices: list[Choice]) -> Trial:
        if self.trials:
            return self._confirm(min(self.trials, key=lambda trial: (trial.p99_s, trial.fleet.devices)))
        runs = range(1, _CONFIRMING_SEEDS + 1)
        return self._trial(max(choices, key=self._capacity), self._fleets()[-1], 1, runs)

    def _confirm(self, look: Trial) -> Trial:
        """Fresh seeds, because the best of many short runs is partly luck."""
        return self._trial(look.choice, look.fleet, _CONFIRMING_LENGTH, range(1, _CONFIRMING_SEEDS + 1))

    def _trial(self, choice: Choice, fleet: Fleet, length: int, runs: Iterable[int]) -> Trial:
        """The worst of the runs."""
        server, workloads = (
            self._server(choice, fleet),
            [self._workload(choice, fleet, length, run) for run in runs],
        )
        results = {workload: Simulation(server, workload) for workload in workloads}
        workload = max(workloads, key=lambda tried: _p99_of_all(results[tried]))
        worst, p99_s = results[workload], _p99_of_all(results[workload])
        load = self._load(choice, fleet.devices)
        trial = Trial(
            choice, fleet, worst.p50_s, p99_s, load, worst.mean_batch_size, len(results) > 1, workload
        )
        self.trials.append(trial)
        return trial


def _p99_of_all(result: Simulation) -> float:
    answered = result.outcomes["ok"] / sum(result.outcomes.values())
    return result.percentile_s(99 / answered) if answered >= 0.99 else math.inf
