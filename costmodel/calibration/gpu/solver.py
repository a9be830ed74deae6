"""Robust least squares for the model's terms, on levels: all GPUs, an era, an architecture, a card,
and the machine that held it.

A machine's value is the product of its levels. Each level is drawn toward the one above by the spread
that `TERMS` gives it, so a term that no measurement bears on keeps the value from above.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from costmodel.calibration.gpu.derivatives import Floats
from costmodel.calibration.gpu.predictor import Indices, Predictor
from costmodel.hardware.gpu_fit import TERMS, GpuDefaults, GpuFit
from costmodel.hardware.spec import Device
from costmodel.timing.gpu.terms import architecture_of, era_of, term_values

#: An error in the logarithm of a latency counts as its square up to about here, and in proportion beyond.
_ROBUST_SCALE = 0.05
_USUAL_ERROR = 0.05
#: The place of that level among all of them.
_ARCHITECTURES = 2
_MOST_ROUNDS, _MOST_ROUNDS_FROM_A_GUESS = 25, 6
_SMALL_GAIN = 1e-4
_LONGEST_STEP = 0.7
_DAMPINGS = (0.003, 0.03, 0.3, 3.0, 30.0)
#: Keeps a value within what a spec may hold, whatever the timings say.
_FURTHEST = np.log(30.0)
#: A value past its physical limit costs as if the limit were known to one percent.
_LIMITS, _LIMIT_STIFFNESS = np.array([term.most for term in TERMS.values()]), 1e4
#: A loop round one kernel stays in its CPU's caches, and products of zeros draw less power than any others.
_LOOP_SPREAD, _ZEROS_SPREAD = 0.8, 0.5
#: A value this close to the one that it would inherit is not written.
_NEGLIGIBLE = 0.01


class Level(NamedTuple):
    #: By machine: which of this level's groups it is in.
    groups: list[int]
    #: By term, or by group and term: the standard deviation of the logarithm. 0: not fitted on this level.
    spreads: Floats


class _Unknowns:
    """The logarithms of every level's factors, as one vector with a trailing zero for what is not fitted."""

    def __init__(self, levels: list[Level], start: Floats) -> None:
        self._start = start
        self._by_group = []
        spreads: list[float] = []
        for level in levels:
            places = np.full((max(level.groups) + 1, len(TERMS)), -1)
            free = np.broadcast_to(level.spreads > 0, places.shape)
            places[free] = len(spreads) + np.arange(free.sum())
            spreads += list(np.broadcast_to(level.spreads, places.shape)[free])
            self._by_group.append(places)
        #: By machine, level and term.
        self.places = np.stack([p[level.groups] for p, level in zip(self._by_group, levels, strict=True)], 1)
        self.stiffness = np.array([*spreads, 1.0]) ** -2.0
        #: Those of each architecture, with its cards and machines. No observation depends on two blocks.
        self.blocks: list[Indices] = []
        for group in set(levels[_ARCHITECTURES].groups) if len(levels) > _ARCHITECTURES else ():
            own = self.places[np.equal(levels[_ARCHITECTURES].groups, group), _ARCHITECTURES:]
            self.blocks.append(np.unique(own[own >= 0]))

    def logs(self, factors: list[Floats]) -> Floats:
        logs = np.zeros(len(self.stiffness))
        for places, level in zip(self._by_group, factors, strict=False):
            logs[places] = np.log(level)
        return logs

    def values(self, logs: Floats) -> Floats:
        values: Floats = self._start * np.exp(logs[self.places].sum(axis=1))
        return values

    def excess(self, logs: Floats) -> Floats:
        """By machine and term: the logarithm of how far the value is past its limit."""
        excess: Floats = np.log(np.maximum(self.values(logs) / _LIMITS, 1.0))
        return excess

    def factors(self, logs: Floats) -> list[Floats]:
        return [np.exp(logs[places]) for places in self._by_group]


def solve(
    predictor: Predictor, start: Floats, levels: list[Level], guess: list[Floats] | None = None
) -> list[Floats]:
    """The factors on `start` (by term) that fit best: for each level, a row a group and a column a term.

    The search is Levenberg and Marquardt's. It begins at `guess`, an earlier answer, or else at `start`.
    scipy's `least_squares` cannot use the blocks: it takes three times as long, and stops at a worse fit.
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
    for _ in range(_MOST_ROUNDS if guess is None else _MOST_ROUNDS_FROM_A_GUESS):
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


def _step(curvature: Floats, gradient: Floats, damping: float, blocks: list[Indices]) -> Floats:
    """The unknowns of different `blocks` do not meet, so each block is eliminated on its own."""
    added = damping * (100 + 0.01 * curvature.diagonal())
    shared = np.arange(min([block[0] for block in blocks], default=len(gradient) - 1))
    reduced, pull = curvature[np.ix_(shared, shared)] + np.diag(added[shared]), -gradient[shared]
    eliminated = []
    for block in blocks:
        coupling = curvature[np.ix_(block, shared)]
        own = curvature[np.ix_(block, block)] + np.diag(added[block])
        solved = np.linalg.solve(own, np.column_stack([coupling, -gradient[block]]))
        reduced -= coupling.T @ solved[:, :-1]
        pull -= coupling.T @ solved[:, -1]
        eliminated.append(solved)
    step = np.zeros(len(gradient))
    step[shared] = np.linalg.solve(reduced, pull)
    for block, solved in zip(blocks, eliminated, strict=True):
        step[block] = solved[:, -1] - solved[:, :-1] @ step[shared]
    return step


def _weights(predictor: Predictor) -> Floats:
    sizes = np.bincount(predictor.series)[predictor.series]
    weights: Floats = np.minimum(predictor.worth / sizes, 1.0) / _USUAL_ERROR**2
    return weights


def _normal_equations(
    predictor: Predictor, unknowns: _Unknowns, logs: Floats, errors: Floats, weights: Floats
) -> tuple[Floats, Floats]:
    """An observation depends on its machine's values alone, so each machine adds one small block."""
    predicted_s = predictor.measured_s * np.exp(errors)
    slopes = predictor.slopes_s(unknowns.values(logs)) / predicted_s[:, None]
    curvature, gradient = np.diag(unknowns.stiffness), unknowns.stiffness * logs
    for machine, (by_level, excess) in enumerate(zip(unknowns.places, unknowns.excess(logs), strict=True)):
        rows = predictor.places == machine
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
    #: The devices, with their own values where they had measurements, and always with the reference host.
    devices: dict[str, Device]
    #: As `solve` found them.
    factors: list[Floats]
    #: A row a machine and a column a term: with the hosts that took the measurements.
    values: Floats

    @property
    def typical_values(self) -> Floats:
        """`values` as the specs have them: without what is particular to each machine."""
        typical: Floats = self.values / self.factors[-1]
        return typical

    def standalone(self, name: str) -> Device:
        """A device that carries every term, so that estimates with it owe nothing to the shipped defaults."""
        device = self.devices[name]
        own = device.fitted or GpuFit()
        return device.replace(fitted=own.model_copy(update={"values": term_values(device, self.defaults)}))


def fit_levels(predictor: Predictor, guess: Fitted | None = None) -> Fitted:
    """All GPUs, eras, architectures, cards and machines at once, each drawn toward the priors."""
    cards, terms = [predictor.devices[name] for name, _ in predictor.machines], TERMS.values()
    priors = np.array([term.prior for term in terms])
    kinship = np.array([term.architecture_spread for term in terms])
    levels = [
        Level([0] * len(cards), np.array([term.prior_spread for term in terms])),
        Level(_numbered(map(era_of, cards)), kinship),
        Level(_numbered(map(architecture_of, cards)), kinship),
        Level(_numbered(card.name for card in cards), np.array([term.card_spread for term in terms])),
        Level(list(range(len(cards))), _machine_spreads(predictor)),
    ]
    factors = solve(predictor, priors, levels, _begun_at(guess, levels, predictor) if guess else None)
    by_machine = np.stack([found[level.groups] for found, level in zip(factors, levels, strict=True)], 1)
    generic, observed = priors * factors[0][0], np.array([card.name for card in cards])[predictor.places]
    eras, architectures, fitted = {}, {}, dict(predictor.devices)
    for card, (_, era, architecture, own, _) in zip(cards, by_machine, strict=True):
        if len(models := predictor.is_model[observed == card.name]):
            eras[era_of(card)] = own_values(generic, era)
            architectures[architecture_of(card)] = own_values(generic * era, architecture)
            values = own_values(generic * era * architecture, own)
            fit = GpuFit(rows=int((~models).sum()), model_rows=int(models.sum()), values=values)
            fitted[card.name] = card.replace(fitted=fit)
    everywhere = _rounded(dict(zip(TERMS, generic, strict=True)))
    defaults = GpuDefaults(generic=everywhere, eras=eras, architectures=architectures)
    return Fitted(defaults, fitted, factors, priors * by_machine.prod(axis=1))


def _begun_at(guess: Fitted, levels: list[Level], predictor: Predictor) -> list[Floats]:
    """A group that has no observations forgets its factors."""
    observed = [np.array(level.groups)[predictor.places] for level in levels]
    return [
        np.where(np.isin(range(len(factors)), groups)[:, None], factors, 1.0)
        for factors, groups in zip(guess.factors, observed, strict=True)
    ]


def _machine_spreads(predictor: Predictor) -> Floats:
    """By machine and term. Whole models say what is typical, where a loop round one kernel may differ."""
    with_models, on_zeros = (
        set(predictor.places[predictor.is_model]),
        set(predictor.places[predictor.on_zeros]),
    )
    spreads = []
    for place in range(len(predictor.machines)):
        own = {name: term.machine_spread for name, term in TERMS.items()}
        own |= {} if place in with_models else {"host_slowness": _LOOP_SPREAD}
        own |= {"tensor_core_watts": _ZEROS_SPREAD} if place in on_zeros else {}
        spreads.append(list(own.values()))
    return np.array(spreads)


def _numbered(names: Iterable[str]) -> list[int]:
    numbers: dict[str, int] = {}
    return [numbers.setdefault(name, len(numbers)) for name in names]


def own_values(inherited: Floats, factors: Floats) -> dict[str, float]:
    terms = zip(TERMS, inherited, factors, strict=True)
    return _rounded({name: value * factor for name, value, factor in terms if abs(factor - 1) > _NEGLIGIBLE})


def _rounded(values: Mapping[str, float]) -> dict[str, float]:
    return {name: float(f"{min(value, TERMS[name].most):.3g}") for name, value in values.items()}
