"""Robust least squares for the model's terms, on levels: all GPUs, an era, an architecture, a card.

A card's value is the product of its levels. Each level is drawn toward the one above by the spread
that `TERMS` gives it, so a term that no measurement bears on keeps the value from above.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from costmodel.calibration.gpu.derivatives import Floats
from costmodel.calibration.gpu.predictor import Predictor
from costmodel.hardware.gpu_fit import TERMS, GpuDefaults, GpuFit
from costmodel.hardware.spec import Device
from costmodel.timing.gpu.terms import architecture_of, era_of, term_values

#: An error in the logarithm of a latency counts as its square up to about here, and in proportion beyond.
_ROBUST_SCALE = 0.05
_USUAL_ERROR = 0.05
#: A series of kernels counts as at most this many independent measurements, and one of models as this many.
_KERNEL_SERIES_WORTH, _MODEL_SERIES_WORTH = 25, 100
_MOST_ROUNDS = 25
_SMALL_GAIN = 1e-4
_LONGEST_STEP = 0.7
_DAMPINGS = (0.003, 0.03, 0.3, 3.0, 30.0)
#: Keeps a value within what a spec may hold, whatever the timings say.
_FURTHEST = np.log(30.0)
#: A value past its physical limit costs as if the limit were known to one percent.
_LIMITS, _LIMIT_STIFFNESS = np.array([term.most for term in TERMS.values()]), 1e4
#: A value this close to the one that it would inherit is not written.
_NEGLIGIBLE = 0.01


class Level(NamedTuple):
    #: By card: which of this level's groups it is in.
    groups: list[int]
    #: By term: the standard deviation of a group's logarithm. 0: the term is not fitted on this level.
    spreads: Floats


class _Unknowns:
    """The logarithms of every level's factors, as one vector with a trailing zero for what is not fitted."""

    def __init__(self, levels: list[Level], start: Floats) -> None:
        self._start = start
        self._by_group = []
        spreads: list[float] = []
        for level in levels:
            places = np.full((max(level.groups) + 1, len(level.spreads)), -1)
            free = np.broadcast_to(level.spreads > 0, places.shape)
            places[free] = len(spreads) + np.arange(free.sum())
            spreads += list(np.broadcast_to(level.spreads, places.shape)[free])
            self._by_group.append(places)
        #: By card, level and term.
        self.places = np.stack([p[level.groups] for p, level in zip(self._by_group, levels, strict=True)], 1)
        self.stiffness = np.array([*spreads, 1.0]) ** -2.0
        #: Those of each group of the last level.
        self.blocks = [slice(own[own >= 0][0], own.max() + 1) for own in self._by_group[-1]]

    def logs(self, factors: list[Floats]) -> Floats:
        logs = np.zeros(len(self.stiffness))
        for places, level in zip(self._by_group, factors, strict=False):
            logs[places] = np.log(level)
        return logs

    def values(self, logs: Floats) -> Floats:
        values: Floats = self._start * np.exp(logs[self.places].sum(axis=1))
        return values

    def excess(self, logs: Floats) -> Floats:
        """By card and term: the logarithm of how far the value is past its limit."""
        excess: Floats = np.log(np.maximum(self.values(logs) / _LIMITS, 1.0))
        return excess

    def factors(self, logs: Floats) -> list[Floats]:
        return [np.exp(logs[places]) for places in self._by_group]


def solve(
    predictor: Predictor, start: Floats, levels: list[Level], guess: list[Floats] | None = None
) -> list[Floats]:
    """The factors on `start` (by term) that fit best: for each level, a row a group and a column a term.

    The search is Levenberg and Marquardt's. It begins at `guess`, an earlier answer, or else at `start`.
    """
    unknowns, weights = _Unknowns(levels, start), _weights(predictor)

    def judged(logs: Floats) -> tuple[float, Floats]:
        errors = np.log(predictor.latencies_s(unknowns.values(logs)) / predictor.measured_s)
        losses = 2 * _ROBUST_SCALE * (np.hypot(errors, _ROBUST_SCALE) - _ROBUST_SCALE)
        penalty = unknowns.stiffness @ logs**2 + _LIMIT_STIFFNESS * (unknowns.excess(logs) ** 2).sum()
        return float(weights @ losses + penalty), errors

    logs = unknowns.logs(guess or [])
    cost, errors = judged(logs)
    least_damping = 0
    for _ in range(_MOST_ROUNDS):
        robust = weights * _ROBUST_SCALE / np.hypot(errors, _ROBUST_SCALE)
        curvature, gradient = _normal_equations(predictor, unknowns, logs, errors, robust)
        for tried in range(least_damping, len(_DAMPINGS)):
            step = _step(curvature, gradient, _DAMPINGS[tried], unknowns.blocks)
            trial = (logs + step.clip(-_LONGEST_STEP, _LONGEST_STEP)).clip(-_FURTHEST, _FURTHEST)
            trial_cost, trial_errors = judged(trial)
            if trial_cost < cost:
                break
        else:
            break
        gain, least_damping = 1 - trial_cost / cost, max(tried - 1, 0)
        logs, cost, errors = trial, trial_cost, trial_errors
        if gain < _SMALL_GAIN:
            break
    return unknowns.factors(logs)


def _step(curvature: Floats, gradient: Floats, damping: float, blocks: list[slice]) -> Floats:
    """The cards' own unknowns, in `blocks`, do not meet each other, so each is eliminated on its own."""
    added = damping * (100 + 0.01 * curvature.diagonal())
    shared = slice(blocks[0].start)
    reduced, pull = curvature[shared, shared] + np.diag(added[shared]), -gradient[shared]
    eliminated = []
    for block in blocks:
        coupling = curvature[block, shared]
        own = curvature[block, block] + np.diag(added[block])
        solved = np.linalg.solve(own, np.column_stack([coupling, -gradient[block]]))
        touched = np.flatnonzero(coupling.any(axis=0))
        reduced[np.ix_(touched, touched)] -= coupling[:, touched].T @ solved[:, touched]
        pull -= coupling.T @ solved[:, -1]
        eliminated.append(solved)
    step = np.linalg.solve(reduced, pull)
    return np.concatenate([step, *[solved[:, -1] - solved[:, :-1] @ step for solved in eliminated], [0.0]])


def _weights(predictor: Predictor) -> Floats:
    sizes = np.bincount(predictor.series)[predictor.series]
    worth = np.where(predictor.is_model, _MODEL_SERIES_WORTH, _KERNEL_SERIES_WORTH)
    weights: Floats = np.minimum(worth / sizes, 1.0) / _USUAL_ERROR**2
    return weights


def _normal_equations(
    predictor: Predictor, unknowns: _Unknowns, logs: Floats, errors: Floats, weights: Floats
) -> tuple[Floats, Floats]:
    """An observation depends on its card's values alone, so each card adds one small block."""
    predicted_s = predictor.measured_s * np.exp(errors)
    slopes = predictor.slopes_s(unknowns.values(logs)) / predicted_s[:, None]
    curvature, gradient = np.diag(unknowns.stiffness), unknowns.stiffness * logs
    for card, (by_level, excess) in enumerate(zip(unknowns.places, unknowns.excess(logs), strict=True)):
        rows = predictor.cards == card
        own = slopes[rows]
        weighted = own.T * weights[rows]
        block = weighted @ own + np.diag(_LIMIT_STIFFNESS * (excess > 0))
        free = by_level >= 0
        places, terms = by_level[free], free.nonzero()[1]
        curvature[np.ix_(places, places)] += block[np.ix_(terms, terms)]
        gradient[places] += (weighted @ errors[rows] + _LIMIT_STIFFNESS * excess)[terms]
    return curvature, gradient


class Fitted(NamedTuple):
    defaults: GpuDefaults
    #: The devices, with their own values where they had measurements.
    devices: dict[str, Device]
    #: As `solve` found them.
    factors: list[Floats]

    def values(self) -> Floats:
        """A row a device and a column a term."""
        return np.array([list(term_values(each, self.defaults).values()) for each in self.devices.values()])

    def standalone(self, name: str) -> Device:
        """A device that carries every term, so that estimates with it owe nothing to the shipped defaults."""
        device = self.devices[name]
        return device.replace(fitted=GpuFit(values=term_values(device, self.defaults)))


def fit_levels(predictor: Predictor, guess: Fitted | None = None) -> Fitted:
    """All GPUs, eras, architectures and cards at once, each drawn toward the priors."""
    devices, terms = predictor.devices, TERMS.values()
    priors = np.array([term.prior for term in terms])
    kinship = np.array([term.architecture_spread for term in terms])
    levels = [
        Level([0] * len(devices), np.array([term.prior_spread for term in terms])),
        Level(_numbered(map(era_of, devices)), kinship),
        Level(_numbered(map(architecture_of, devices)), kinship),
        Level(list(range(len(devices))), np.array([term.card_spread for term in terms])),
    ]
    factors = solve(predictor, priors, levels, guess.factors if guess else None)
    generic = priors * factors[0][0]
    eras, architectures, fitted = {}, {}, {}
    for card, device in enumerate(devices):
        models, fit = predictor.is_model[predictor.cards == card], None
        if len(models):
            _, era, architecture, own = (
                f[level.groups[card]] for f, level in zip(factors, levels, strict=True)
            )
            eras[era_of(device)] = own_values(generic, era)
            architectures[architecture_of(device)] = own_values(generic * era, architecture)
            values = own_values(generic * era * architecture, own)
            fit = GpuFit(rows=int((~models).sum()), model_rows=int(models.sum()), values=values)
        fitted[device.name] = device.replace(fitted=fit)
    everywhere = _rounded(dict(zip(TERMS, generic, strict=True)))
    return Fitted(GpuDefaults(generic=everywhere, eras=eras, architectures=architectures), fitted, factors)


def _numbered(names: Iterable[str]) -> list[int]:
    numbers: dict[str, int] = {}
    return [numbers.setdefault(name, len(numbers)) for name in names]


def own_values(inherited: Floats, factors: Floats) -> dict[str, float]:
    terms = zip(TERMS, inherited, factors, strict=True)
    return _rounded({name: value * factor for name, value, factor in terms if abs(factor - 1) > _NEGLIGIBLE})


def _rounded(values: Mapping[str, float]) -> dict[str, float]:
    return {name: float(f"{min(value, TERMS[name].most):.3g}") for name, value in values.items()}
