"""The predicted latency of many observations at once, and its derivatives by the model's terms.

Launches of one form become a single launch whose numbers are arrays, so that numpy prices them together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from costmodel.calibration.gpu.observation import Observation
from costmodel.calibration.gpu.timing_tables import CALL_TIMINGS
from costmodel.hardware.gpu_fit import TERMS
from costmodel.hardware.spec import Device
from costmodel.timing.gpu.card import Card
from costmodel.timing.gpu.host import HOST_TERMS, call_terms, issue_terms
from costmodel.timing.gpu.launch import MICROSECOND, Launch
from costmodel.timing.gpu.plan import plan

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
_PLACES = {name: place for place, name in enumerate(TERMS)}
_HOST_PLACES = [_PLACES[name] for name in HOST_TERMS]
_SLOWNESS = _PLACES["host_slowness"]
_STEP = 1e-4


def split(record: Any, numbers: list[float]) -> Hashable:
    """The form of a nest of tuples: all of it but its numbers, which are appended to `numbers`."""
    if isinstance(record, tuple):
        return type(record), *[split(field, numbers) for field in record]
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


class _TermColumns(dict[str, Floats]):
    """Each term's value for each launch, gathered when a formula first asks for it."""

    def __init__(self, values: Mapping[str, Floats], cards: NDArray[np.intp]) -> None:
        self._values, self._cards = values, cards

    def __missing__(self, name: str) -> Floats:
        column = self[name] = self._values[name][self._cards]
        return column


class Stack:
    def __init__(self, form: Hashable, numbers: Floats, cards: NDArray[np.intp]) -> None:
        """`numbers` has a row a launch, and `cards` says on which card each runs."""
        self._launch: Launch = _join(form, iter(np.ascontiguousarray(numbers.T)))
        self._cards = cards

    def times_s(self, values: Mapping[str, Floats]) -> Floats:
        """`values` has each term's value by card."""
        times_s: Floats = self._launch.time_s(_TermColumns(values, self._cards))
        return times_s

    def slopes_s(self, values: Mapping[str, Floats], step: float) -> Iterator[tuple[str, Floats]]:
        """The times' derivatives by the logarithm of each term that they depend on."""
        terms = _TermColumns(values, self._cards)
        times_s = self._launch.time_s(terms)
        for name, column in list(terms.items()):
            yield name, (self._launch.time_s({**terms, name: column * (1 + step)}) - times_s) / step


class _Launches(NamedTuple):
    """Those of one form, a row each."""

    form: Hashable
    numbers: Floats
    observations: NDArray[np.intp]
    repeats: Floats


class Predictor:
    """A latency is the lead before the first kernel, then the longer of the GPU's work and the host's.

    For one kernel that is the scheduler's answer exactly; for a model, nearly so.
    """

    def __init__(self, observations: Sequence[Observation], devices: Mapping[str, Device]) -> None:
        self.devices = list(devices.values())
        cards = {name: Card(device) for name, device in devices.items()}
        places = {name: place for place, name in enumerate(devices)}
        self.cards = np.array([places[each.device] for each in observations], np.intp)
        self.measured_s = np.array([each.latency_s for each in observations])
        self.delay_s = np.array([each.delay_s for each in observations])
        self.is_model = np.array([each.is_model for each in observations], bool)
        series: dict[Hashable, int] = {}
        self.series = np.array([series.setdefault(each.series, len(series)) for each in observations])
        self._lead, self._issuing = np.array([_host_counts(each) for each in observations]).swapaxes(0, 1)

        rows: dict[Hashable, list[list[float]]] = defaultdict(list)
        for index, each in enumerate(observations):
            for work, count in each.lowered.kernels:
                for launch, repeats in plan(cards[each.device], work, each.lowered.resident_bytes):
                    row: list[float] = [index, count * repeats]
                    rows[split(launch, row)].append(row)
        tables = {form: np.array(table, float) for form, table in rows.items()}
        self._stack(
            [_Launches(form, t[:, 2:], t[:, 0].astype(np.intp), t[:, 1]) for form, t in tables.items()]
        )

    def _stack(self, launches: list[_Launches]) -> None:
        self._launches = [each for each in launches if len(each.repeats)]
        self._stacks = [Stack(e.form, e.numbers, self.cards[e.observations]) for e in self._launches]

    def only(self, kept: Mask) -> Predictor:
        """For some of the observations, without planning their kernels again."""
        other, renumbered = copy(self), np.cumsum(kept) - 1
        for name in ("cards", "measured_s", "delay_s", "is_model", "series", "_lead", "_issuing"):
            setattr(other, name, getattr(self, name)[kept])
        launches = []
        for form, numbers, observations, repeats in self._launches:
            rows = kept[observations]
            launches.append(_Launches(form, numbers[rows], renumbered[observations[rows]], repeats[rows]))
        other._stack(launches)
        return other

    def latencies_s(self, values: Floats) -> Floats:
        """`values` has a row a card and a column a term."""
        host_s = self._host_s(values)
        issuing_s = (self._issuing * host_s).sum(axis=1)
        lead_s = self.delay_s + (self._lead * host_s).sum(axis=1)
        latencies_s: Floats = lead_s + np.maximum(self._gpu_s(values), issuing_s)
        return latencies_s

    def slopes_s(self, values: Floats) -> Floats:
        """A row an observation: the derivatives of its latency by the logarithms of its card's terms."""
        by_term, by_name = np.zeros((len(TERMS), len(self.cards))), _by_name(values)
        for launches, stack in zip(self._launches, self._stacks, strict=True):
            for name, slopes_s in stack.slopes_s(by_name, _STEP):
                by_term[_PLACES[name]] += self._summed(launches, slopes_s)
        slopes, host_s = by_term.T, self._host_s(values)
        host_bound = (self._issuing * host_s).sum(axis=1) > self._gpu_s(values)
        slopes[host_bound] = 0.0
        slopes[:, _HOST_PLACES] = (self._lead + self._issuing * host_bound[:, None]) * host_s
        slopes[:, _SLOWNESS] = slopes[:, _HOST_PLACES].sum(axis=1)
        return slopes

    def _host_s(self, values: Floats) -> Floats:
        return (values[:, _HOST_PLACES] * values[:, [_SLOWNESS]] * MICROSECOND)[self.cards]

    def _gpu_s(self, values: Floats) -> Floats:
        gpu_s, by_name = np.zeros(len(self.cards)), _by_name(values)
        for launches, stack in zip(self._launches, self._stacks, strict=True):
            gpu_s += self._summed(launches, stack.times_s(by_name))
        return gpu_s

    def _summed(self, launches: _Launches, times_s: Floats) -> Floats:
        return np.bincount(launches.observations, times_s * launches.repeats, len(self.cards)).astype(float)


def _by_name(values: Floats) -> dict[str, Floats]:
    return dict(zip(TERMS, np.ascontiguousarray(values.T), strict=True))


def _host_counts(observation: Observation) -> tuple[list[float], list[float]]:
    """How often each host term is paid before the first kernel starts, and after."""
    lead, issuing = dict.fromkeys(HOST_TERMS, 0.0), dict.fromkeys(HOST_TERMS, 0.0)
    host, kernels, _ = observation.lowered
    if observation.timing in (*CALL_TIMINGS, "loop"):
        for work, count in kernels:
            for name, share in issue_terms(host, work).items():
                issuing[name] += count * share
    if observation.timing in CALL_TIMINGS:
        lead |= call_terms(host)
        for name, share in issue_terms(host, kernels[0][0]).items():
            lead[name] += share
            issuing[name] -= share
    return list(lead.values()), list(issuing.values())
