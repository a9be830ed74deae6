"""The likeliest values of a spec's terms, given their old values and the replays' measured times."""

from collections.abc import Iterator, Sequence
from math import exp, inf, log
from typing import NamedTuple

import numpy as np

from costmodel.calibration.refining.replay import Replay, Timings
from costmodel.calibration.refining.terms import Terms, Values
from costmodel.hardware.spec import Device
from costmodel.ir.tensor import Array
from costmodel.ir.work import Work

# Scatters are standard deviations of a logarithm: how far a time is off even with the best values.
_KERNEL_SCATTER, _CACHE_SCATTER, _LATENCY_SCATTER = 0.12, 0.4, 0.02
#: A kernel with less of its model's time counts for less: it matters less, and is timed worse.
_FULL_SHARE = 0.03
#: Further off than so many scatters, a row counts less and less, so that one stalled kernel bends nothing.
_OUTLIER = 1.5
#: Of what a profiler adds to each kernel, and of a profiled run's speed against the timed ones'.
_PROFILER_SPREAD, _PROFILED_RUN_SPREAD = 1.0, 0.1
_NUDGE = 0.02
_TERMS_NUDGED_AT_ONCE = 12
_MOST_STEPS, _SMALL_GAIN = 12, 0.01
#: The longest step of a term's logarithm.
_LONGEST_STEP = 1.0
_FAR_DOWN = -3.0
_FOLDS, _FEWEST_TO_FOLD = 5, 10


class Errors(NamedTuple):
    """None where there is too little to tell."""

    kernels: float | None
    models: float | None


class Solution(NamedTuple):
    #: Of the terms that moved.
    values: dict[str, float]
    #: How much each term's move changed the predicted times, as a share of them.
    effects: dict[str, float]
    before: Errors
    left_out: Errors


class _Found(NamedTuple):
    loss: float
    unknowns: Array
    gaps: Array
    #: The gaps' slopes against the terms' logarithms, and against the unknowns.
    by_term: Array
    slopes: Array


class Fit:
    """Gauss-Newton on the logarithms of times and terms.

    The unknowns say how far the spec is off in each of `terms.ways`, in spreads. Two more for each replay
    stand for its profiler, and are thrown away.
    """

    def __init__(self, terms: Terms, replays: Sequence[Replay]) -> None:
        self._terms, self._replays, self._names = terms, replays, list(terms.values)
        self._ways = np.array([[way.get(name, 0.0) for way in terms.ways] for name in self._names])
        self._owner = np.repeat(range(len(replays)), [len(replay.rows) + 1 for replay in replays])
        self._is_latency = np.append(np.diff(self._owner) > 0, True)
        self._measured_s = np.concatenate(
            [[*(row.measured_s for row in replay.rows), replay.latency_s or np.nan] for replay in replays]
        )
        calls = np.concatenate([[*(row.calls for row in replay.rows), 0] for replay in replays])
        self._added_s = calls * np.array([replay.profiler_s for replay in replays])[self._owner]
        # Only beside a latency can a profiler's effect be told from the device's speed.
        self._has_latency = np.array([bool(replay.latency_s) for replay in replays])[self._owner]
        self._used = ~self._is_latency | self._has_latency
        self._measured_s[~self._used] = 1.0
        kernels_s = np.bincount(self._owner, self._measured_s * ~self._is_latency)[self._owner]
        self._shares = np.where(self._is_latency, 0.0, self._measured_s / np.maximum(kernels_s, 1e-300))
        unsteady = np.concatenate([[*replay.hangs_on_caches(), False] for replay in replays])
        self._scatter = np.where(unsteady, _CACHE_SCATTER, _KERNEL_SCATTER)
        trust = np.sqrt(self._shares / (self._shares + _FULL_SHARE)) / self._scatter
        self._weights = np.where(self._is_latency, self._used / _LATENCY_SCATTER, trust)

    def _descend(self, unknowns: Array) -> _Found:
        gaps = self._gaps(unknowns)
        for _ in range(_MOST_STEPS):
            by_term = self._slopes(unknowns)
            slopes = np.hstack([by_term @ self._ways, self._profiler_slopes(unknowns, gaps)])
            step = self._step(unknowns, gaps, slopes, self._used)
            step *= _LONGEST_STEP / max(abs(self._logs(step)).max(), _LONGEST_STEP)
            loss = self._loss(unknowns, gaps)
            for length in (1.0, 0.5, 0.25, 0.1):
                tried = self._gaps(unknowns + length * step)
                if self._loss(unknowns + length * step, tried) < loss:
                    unknowns, gaps = unknowns + length * step, tried
                    break
            if self._loss(unknowns, gaps) > (1 - _SMALL_GAIN) * loss:
                break
        return _Found(self._loss(unknowns, gaps), unknowns, gaps, by_term, slopes)

    def solve(self) -> Solution:
        axes = np.eye(self._ways.shape[1] + 2 * len(self._replays))
        starts = [0 * axes[0], *(_FAR_DOWN * axes[place] for place in self._terms.other_starts)]
        _, unknowns, gaps, by_term, slopes = min(map(self._descend, starts), key=lambda found: found.loss)
        values = self._values(unknowns)
        moves = np.log([values[name] / self._terms.values[name] for name in self._names])
        effects = abs((self._shares + self._is_latency * self._used) @ by_term * moves) / len(self._replays)
        # The old spec is judged as the new one is, with the profiler allowed for.
        old = np.where(np.arange(len(unknowns)) < self._ways.shape[1], 0.0, unknowns)
        before = self._gaps(old)
        return Solution(
            {name: value for name, value in values.items() if value != self._terms.values[name]},
            dict(zip(self._names, effects.tolist(), strict=True)),
            Errors(self._kernel_error(before), self._model_error(before)),
            self._left_out(unknowns, gaps, slopes),
        )

    def unrefined(self) -> Errors:
        """Of the spec as it is, with the usual allowance for the profilers."""
        gaps = self._gaps(np.zeros(self._ways.shape[1] + 2 * len(self._replays)))
        return Errors(self._kernel_error(gaps), self._model_error(gaps))

    def _logs(self, unknowns: Array) -> Array:
        return np.asarray(self._ways @ unknowns[: self._ways.shape[1]])

    def _values(self, unknowns: Array) -> dict[str, float]:
        old, most = self._terms.values, self._terms.most
        moves = zip(self._names, self._logs(unknowns), strict=True)
        return {name: min(old[name] * exp(move), most.get(name, inf)) for name, move in moves}

    def _profiling(self, unknowns: Array) -> tuple[Array, Array]:
        """For each row, the time that the profiler adds, and the logarithm of its run's slowness."""
        adding, slowing = unknowns[self._ways.shape[1] :].reshape(2, -1)[:, self._owner] * self._has_latency
        added_s = self._added_s * np.exp(_PROFILER_SPREAD * adding)
        return added_s, _PROFILED_RUN_SPREAD * slowing * ~self._is_latency

    def _gaps(self, unknowns: Array) -> Array:
        """The logarithm of each predicted time over the measured one."""
        spec = self._terms.spec_with(self._values(unknowns))
        timers = [(replay, replay.timer(spec)) for replay in self._replays]
        times_s = np.concatenate(
            [replay.predicted_s(timer, replay.timings(timer)) for replay, timer in timers]
        )
        added_s, slowness = self._profiling(unknowns)
        return np.asarray(np.log(np.maximum(times_s + added_s, 1e-15) / self._measured_s) + slowness)

    def _profiler_slopes(self, unknowns: Array, gaps: Array) -> Array:
        added_s, slowness = self._profiling(unknowns)
        own = (self._owner[:, None] == np.arange(len(self._replays))) * self._has_latency[:, None]
        adding = _PROFILER_SPREAD * added_s / (self._measured_s * np.exp(gaps - slowness))
        return np.hstack([own * adding[:, None], own * (_PROFILED_RUN_SPREAD * ~self._is_latency)[:, None]])

    def _slopes(self, unknowns: Array) -> Array:
        """Of each row's gap against each term's logarithm. Timing is a black box, so each term is nudged."""
        values = self._values(unknowns)
        spec, slopes = self._terms.spec_with(values), np.zeros((len(self._owner), len(self._names)))
        groups = [
            self._names[start : start + _TERMS_NUDGED_AT_ONCE]
            for start in range(0, len(self._names), _TERMS_NUDGED_AT_ONCE)
        ]
        nudged = {name: self._nudged(values, [name]) for name in self._names}
        nudged_groups = [self._nudged(values, group) for group in groups]
        added_s = self._profiling(unknowns)[0]
        for index, replay in enumerate(self._replays):
            timer, rows = replay.timer(spec), self._owner == index
            timings = replay.timings(timer)
            times_s = replay.predicted_s(timer, timings)
            for group, group_spec in zip(groups, nudged_groups, strict=True):
                # Few terms bear on any one kernel, so a whole group tells first which kernels need a look.
                reached = _moved(timings, replay.timings(replay.timer(group_spec)))
                for name in group:
                    other = replay.timer(nudged[name], timings, but=reached)
                    changed = replay.timings(other, reached)
                    if _moved(timings, changed) or other.model.run_overhead_s != timer.model.run_overhead_s:
                        rise_s = replay.predicted_s(other, {**timings, **changed}) - times_s
                        whole_s = np.maximum(times_s + added_s[rows], 1e-15)
                        slopes[rows, self._names.index(name)] = rise_s / whole_s / log(1 - _NUDGE)
        return slopes

    def _nudged(self, values: Values, names: Sequence[str]) -> Device:
        """Downwards, which passes no limit; and unequally, so that two terms do not cancel."""
        lower = {name: values[name] * (1 - _NUDGE) ** (1 + 0.13 * place) for place, name in enumerate(names)}
        return self._terms.spec_with({**values, **lower})

    def _loss(self, unknowns: Array, gaps: Array) -> float:
        """A gap counts as its square near zero, and as its root far from it."""
        bend = self._bend(gaps)
        return float(
            (self._weights**2 * gaps**2 * 4 / (1 + bend) / (1 + np.sqrt(bend))).sum() + unknowns @ unknowns
        )

    def _bend(self, gaps: Array) -> Array:
        scatter = np.where(self._is_latency, 2 * _LATENCY_SCATTER, self._scatter)
        return np.asarray(np.hypot(1.0, gaps / (_OUTLIER * scatter)))

    def _step(self, unknowns: Array, gaps: Array, slopes: Array, rows: Array) -> Array:
        weights = (self._weights / self._bend(gaps) ** 0.75)[rows]
        system = slopes[rows] * weights[:, None]
        pull = system.T @ (weights * gaps[rows]) + unknowns
        return np.asarray(-np.linalg.solve(system.T @ system + np.eye(len(unknowns)), pull))

    def _left_out(self, unknowns: Array, gaps: Array, slopes: Array) -> Errors:
        """Each fold is fitted again from the solution, which is near enough for the slopes to hold."""
        errors = []
        for folds in (list(self._kernel_folds()), list(self._model_folds())):
            unseen = gaps.copy()
            for hidden, scored in folds:
                moved, linear = unknowns, gaps
                for _ in range(3):
                    step = self._step(moved, linear, slopes, self._used & ~hidden)
                    moved, linear = moved + step, linear + slopes @ step
                # The profilers stay as they were found: they are no part of what is being tested.
                moved[self._ways.shape[1] :] = unknowns[self._ways.shape[1] :]
                unseen[scored] = self._gaps(moved)[scored]
            errors.append(unseen if folds else None)
        kernels, models = errors
        return Errors(
            None if kernels is None else self._kernel_error(kernels),
            None if models is None else self._model_error(models),
        )

    def _kernel_folds(self) -> Iterator[tuple[Array, Array]]:
        """Equal kernels of different models fall into the same fold."""
        places: dict[frozenset[Work], int] = {}
        numbers = [
            places.setdefault(frozenset(work for work, _ in row.kernels), len(places)) if row else -1
            for replay in self._replays
            for row in (*replay.rows, None)
        ]
        for fold in range(_FOLDS) if len(places) >= _FEWEST_TO_FOLD else ():
            rows = (np.array(numbers) % _FOLDS == fold) & ~self._is_latency
            yield rows, rows

    def _model_folds(self) -> Iterator[tuple[Array, Array]]:
        """A model is left out with all its batch sizes."""
        models = [replay.model for replay in self._replays]
        for model in dict.fromkeys(models) if len(set(models)) > 1 else ():
            rows = np.array([each == model for each in models])[self._owner]
            yield rows, rows

    def _kernel_error(self, gaps: Array) -> float | None:
        total = self._shares.sum()
        return float(self._shares @ abs(np.expm1(gaps)) / total) if total else None

    def _model_error(self, gaps: Array) -> float:
        """Of the latency, or else of the kernels' sum."""
        of_sums = np.bincount(self._owner, self._shares * np.expm1(gaps))
        last = self._is_latency
        return float(abs(np.where(self._has_latency[last], np.expm1(gaps[last]), of_sums)).mean())


def _moved(before: Timings, after: Timings) -> list[Work]:
    return [work for work, timing in after.items() if timing != before[work]]
