"""The predicted latency of many observations at once, and its derivatives by the model's terms.

Launches of one form become a single launch whose numbers are arrays, so that numpy prices them together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from copy import copy
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from costmodel.calibration.gpu.derivatives import Floats, Tape
from costmodel.calibration.gpu.observation import Observation
from costmodel.calibration.gpu.timing_tables import CALL_TIMINGS
from costmodel.hardware.gpu_fit import TERMS
from costmodel.hardware.spec import Device
from costmodel.ir.work import Work
from costmodel.timing.gpu.attention import AttentionKernel, attention_kernel
from costmodel.timing.gpu.card import (
    MICROSECOND,
    Card,
    Cores,
    Datasheet,
    Number,
    arithmetic_of,
    datasheet_for,
)
from costmodel.timing.gpu.host import HOST_TERMS, STAGING_TERMS, call_terms, issue_terms
from costmodel.timing.gpu.launch import Launch
from costmodel.timing.gpu.plan import plan

Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]
_PLACES = {name: place for place, name in enumerate(TERMS)}
_HOST_PLACES = [_PLACES[name] for name in HOST_TERMS]
_STAGING_PLACES = [_PLACES[name] for name in STAGING_TERMS]
_SLOWNESS = _PLACES["host_slowness"]
#: For launches without products, which are the same on any.
_ANY_CORES = Cores("float32", False)


def _split(record: Any, numbers: list[float]) -> Hashable:
    """The form of a nest of tuples: all of it but its numbers, which are appended to `numbers`."""
    if isinstance(record, tuple):
        return type(record), *[_split(field, numbers) for field in record]
    if type(record) in (float, int):
        numbers.append(record)
        return float
    form: Hashable = record
    return form


def _join(form: Any, columns: Iterator[Floats]) -> Any:
    if not isinstance(form, tuple):
        return next(columns) if form is float else form
    kind, *fields = form
    joined = [_join(field, columns) for field in fields]
    return tuple(joined) if kind is tuple else kind(*joined)


class _Cards(Card):
    """The card of each of many launches."""

    is_scalar = False
    least, most = staticmethod(np.minimum), staticmethod(np.maximum)  # type: ignore[assignment]


class _TermColumns(dict[str, Number]):
    """Each term's value for each launch, gathered when a formula first asks for it."""

    def __init__(self, values: Floats, machines: Indices, tape: Tape | None = None) -> None:
        self._values, self._machines, self._tape = values, machines, tape

    def __missing__(self, name: str) -> Number:
        column = self._values[:, _PLACES[name]][self._machines]
        self[name] = self._tape.input(column) if self._tape else column
        return self[name]


class _Stack(NamedTuple):
    """The launches of one form. Each array has a column a launch."""

    form: Hashable
    cores: Cores
    observations: Indices
    machines: Indices
    repeats: Floats
    #: The card's resident bytes, whether a host launches it, and the numbers of its datasheet and the launch.
    numbers: Floats

    def times_s(self, terms: _TermColumns) -> Number:
        first_own = 1 + len(Datasheet._fields)
        cards = _Cards(Datasheet(self.cores, *self.numbers[2:first_own]), terms, *self.numbers[:2])
        launch: Launch = _join(self.form, iter(self.numbers[first_own:]))
        return self.repeats * reduce(np.minimum, [duration[0] for duration in launch.durations(cards)])

    def only(self, kept: Mask, renumbered: Indices) -> _Stack:
        own = kept[self.observations]
        columns = renumbered[self.observations[own]], self.machines[own], self.repeats[own]
        return _Stack(self.form, self.cores, *columns, np.ascontiguousarray(self.numbers[:, own]))


def _stacks(
    observations: Sequence[Observation], devices: Mapping[str, Device], machines: Indices
) -> list[_Stack]:
    datasheet = cache(lambda name, arithmetic: datasheet_for(devices[name], arithmetic))
    tables: dict[tuple[Hashable, Cores], list[list[float]]] = defaultdict(list)

    @cache
    def planned(
        work: Work, cores: Cores, kernel: AttentionKernel | None
    ) -> list[tuple[list[list[float]], int, list[float]]]:
        """For each launch the table of its form, its repeats and its numbers."""
        found = []
        for launch, repeats in plan(work, cores, kernel):
            numbers: list[float] = []
            table = tables[_split(launch, numbers), cores if launch.multiplies else _ANY_CORES]
            found.append((table, repeats, numbers))
        return found

    for index, each in enumerate(observations):
        streamed = each.timing in (*CALL_TIMINGS, "loop") and each.lowered.host.issue_share > 0
        for work, count in each.lowered.kernels:
            cores, *facts = datasheet(each.device, arithmetic_of(work))
            for table, repeats, numbers in planned(work, cores, attention_kernel(work, devices[each.device])):
                table.append(
                    [index, count * repeats, each.lowered.resident_bytes, streamed, *facts, *numbers]
                )
    stacks = []
    for (form, cores), table in tables.items():
        columns = np.ascontiguousarray(np.array(table, float).T)
        indices = columns[0].astype(np.intp)
        stacks.append(_Stack(form, cores, indices, machines[indices], columns[1], columns[2:]))
    return stacks


class Predictor:
    """A latency is the copies and the lead before the first kernel, then the longer of GPU and host.

    For one kernel that is the scheduler's answer exactly; for a model, nearly so.
    """

    def __init__(
        self,
        observations: Sequence[Observation],
        devices: Mapping[str, Device],
        machines: Sequence[tuple[str, str]] | None = None,
    ) -> None:
        """`machines` is each card with a source that measured it. By default, those that were observed."""
        self.devices = devices
        self.machines = list(machines or dict.fromkeys(each.machine for each in observations))
        places = {machine: place for place, machine in enumerate(self.machines)}
        #: By observation, as is all that follows: its place in `machines`.
        self.places = np.array([places[each.machine] for each in observations], np.intp)
        self.measured_s = np.array([each.latency_s for each in observations])
        self.delay_s = np.array([each.delay_s for each in observations])
        self.is_model = np.array([each.is_model for each in observations], bool)
        self.on_zeros = np.array([each.on_zeros for each in observations], bool)
        self.worth = np.array([each.worth for each in observations])
        series: dict[Hashable, int] = {}
        self.series = np.array([series.setdefault(each.series, len(series)) for each in observations])
        self._lead, self._issuing = np.array([_host_counts(each) for each in observations]).swapaxes(0, 1)
        self._copied_gb = np.array([each.lowered.copied_bytes for each in observations]) * 1e-9
        self._link_s = np.array([each.lowered.link_s for each in observations])
        self._stacks = _stacks(observations, devices, self.places)

    def only(self, kept: Mask) -> Predictor:
        """For some of the observations, without planning their kernels again."""
        other, renumbered = copy(self), np.cumsum(kept) - 1
        for name, column in vars(self).items():
            if isinstance(column, np.ndarray):
                setattr(other, name, column[kept])
        other._stacks = [e.only(kept, renumbered) for e in self._stacks if kept[e.observations].any()]
        return other

    def latencies_s(self, values: Floats) -> Floats:
        """`values` has a row a machine and a column a term."""
        host_s = self._host_s(values)
        issuing_s = (self._issuing * host_s).sum(axis=1)
        copying_s = self._link_s + self._staging_s(values).sum(axis=1)
        lead_s = self.delay_s + copying_s + (self._lead * host_s).sum(axis=1)
        latencies_s: Floats = lead_s + np.maximum(self._gpu_s(values), issuing_s)
        return latencies_s

    def slopes_s(self, values: Floats) -> Floats:
        """A row an observation: the derivatives of its latency by the logarithms of its machine's terms."""
        count = len(self.places)
        by_term, gpu_s = np.zeros((len(TERMS), count)), np.zeros(count)
        for stack in self._stacks:
            tape = Tape()
            terms = _TermColumns(values, stack.machines, tape)
            times_s = stack.times_s(terms)
            tape.differentiate(times_s)
            np.add.at(gpu_s, stack.observations, times_s.value)
            for name, column in terms.items():
                if column.slope is not None:
                    np.add.at(by_term[_PLACES[name]], stack.observations, column.slope * column.value)
        slopes, host_s = by_term.T, self._host_s(values)
        host_bound = (self._issuing * host_s).sum(axis=1) > gpu_s
        slopes[host_bound] = 0.0
        slopes[:, _HOST_PLACES] = (self._lead + self._issuing * host_bound[:, None]) * host_s
        slopes[:, _SLOWNESS] = slopes[:, _HOST_PLACES].sum(axis=1)
        slopes[:, _STAGING_PLACES] = -self._staging_s(values)
        return slopes

    def _host_s(self, values: Floats) -> Floats:
        return (values[:, _HOST_PLACES] * values[:, [_SLOWNESS]] * MICROSECOND)[self.places]

    def _staging_s(self, values: Floats) -> Floats:
        staging_s: Floats = self._copied_gb / values[:, _STAGING_PLACES][self.places]
        return staging_s

    def _gpu_s(self, values: Floats) -> Floats:
        gpu_s = np.zeros(len(self.places))
        for stack in self._stacks:
            np.add.at(gpu_s, stack.observations, stack.times_s(_TermColumns(values, stack.machines)))
        return gpu_s


def _host_counts(observation: Observation) -> tuple[list[float], list[float]]:
    """How often each host term is paid before the first kernel starts, and after."""
    lead, issuing = dict.fromkeys(HOST_TERMS, 0.0), dict.fromkeys(HOST_TERMS, 0.0)
    host, kernels, *_ = observation.lowered
    if observation.timing in (*CALL_TIMINGS, "loop"):
        for work, count in kernels:
            for name, share in issue_terms(host, work).items():
                issuing[name] += count * share
    if observation.timing in CALL_TIMINGS:
        lead |= call_terms(host)
        for name, share in issue_terms(host, kernels[0][0]).items():
            lead[name] += share
            issuing[name] -= share
    if observation.timing == "event":
        # The second event is recorded when the call has returned, and the kernel runs meanwhile.
        issuing["call_overhead_us"] = lead["call_overhead_us"] = lead["call_overhead_us"] / 2
    if host.interprets and not observation.is_model:
        # A kernel that is timed alone has no model's Python around it.
        lead["python_us"] = issuing["python_us"] = 0.0
    return list(lead.values()), list(issuing.values())
