"""plan_training(): the layouts of a training step that fit, the fastest first."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from math import inf
from numbers import Real
from typing import Any

from costmodel.common.errors import CostModelError, OptionError
from costmodel.estimator.engine import Estimator
from costmodel.estimator.options import read_options, whole
from costmodel.estimator.sources import GraphLike, checked_graph_of
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.cluster import Cluster, UniformCluster
from costmodel.passes.training.options import Training
from costmodel.planning.executors import run_jobs
from costmodel.planning.layouts.choices import SETTINGS, Model, model_of, read_given, starting_points
from costmodel.planning.layouts.result import TrainingPlan
from costmodel.planning.layouts.search import SplitSearch, Trial, worth_interleaving
from costmodel.planning.points import Failure

_WIDENED = "None of the usual layouts fits, so tp across nodes and cp on short sequences were tried too."


def plan_training(
    graph: GraphLike,
    cluster: DeviceLike | Cluster,
    *,
    batch: int,
    training: Training | bool | None = None,
    tokens: float | None = None,
    samples: float | None = None,
    price: float | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    **options: Any,
) -> TrainingPlan:
    """The ways to run a step over the global `batch` that fit, fastest first. docs/training.md has details.

    `tokens` or `samples` is the length of the run, and `price` one device's cost an hour. `options` are those
    of `estimate`. A field of Parallel, `micro_batch` or `recompute` among them is not searched: each value
    that it is given, one or a list, is tried.
    """
    settings = {name: value for name in SETTINGS if (value := options.pop(name, None)) is not None}
    pod, batch, training = _uniform(cluster), whole("batch", batch, 1), _training(training, options)
    given, price = read_given(settings, training), _amount("price", price, may_be_zero=True)
    tokens, samples = _amount("tokens", tokens), _amount("samples", samples)
    checked = checked_graph_of(graph)
    model = model_of(checked, Estimator(pod), options)
    samples = _samples(tokens, samples, model, checked.name)

    search, notes = _Rounds(checked, executor, progress), list[str]()
    for points in starting_points(pod, model, given):
        if points and search.fastest_s == inf and not search.interrupted:
            notes += [_WIDENED] * bool(search.trials)
            search.run([SplitSearch(*row, pod, model, batch, training, options) for row in enumerate(points)])
    if search.interrupted:
        warnings.warn("Interrupted: the plan has the layouts that had been estimated.", stacklevel=2)
    else:
        _raise_if_one_error_fails_all(search.trials)
    return TrainingPlan(
        name=checked.name,
        cluster=pod,
        batch=batch,
        training=training,
        samples=samples,
        tokens_per_sample=model.tokens_a_sample,
        price=price,
        interrupted=search.interrupted,
        _options=options,
        _trials=search.trials,
        _graph=checked,
        _notes=notes,
    )


class _Rounds:
    """Runs the splits' searches, and collects their trials in an order that no executor changes."""

    def __init__(self, checked: CheckedGraph, executor: Executor | None, progress: bool | None) -> None:
        self._checked, self._executor, self._progress = checked, executor, progress
        self.trials: list[Trial] = []
        self.interrupted = False

    @property
    def fastest_s(self) -> float:
        return min((trial.latency_s for trial in self.trials), default=inf)

    def run(self, jobs: Sequence[SplitSearch]) -> None:
        found = self._round("splits", jobs)
        if self.interrupted:
            return
        fastest_s = self.fastest_s
        if further := [job for row in found if (job := worth_interleaving(jobs[row], found[row], fastest_s))]:
            self._round("interleaving", further)

    def _round(self, title: str, jobs: Sequence[SplitSearch]) -> dict[int, list[Trial]]:
        outcomes: dict[int, list[Trial] | Failure] = {}
        self.interrupted = run_jobs(title, [(self._checked, jobs)], self._executor, outcomes, self._progress)
        found = {}
        for job in jobs:
            outcome = outcomes.get(job.row, [])
            if isinstance(outcome, Failure):
                outcome = [Trial(job.fixed, reason=outcome.message, failure=outcome)]
            found[job.row] = outcome
            self.trials += outcome
        return found


def _uniform(cluster: DeviceLike | Cluster) -> UniformCluster:
    if isinstance(cluster, UniformCluster):
        return cluster
    if isinstance(cluster, Cluster):
        raise OptionError(
            "A training plan needs identical devices: one device, or Cluster.of(device, count)."
        )
    return Cluster.of(cluster, 1)


def _training(training: Training | bool | None, options: Mapping[str, Any]) -> Training:
    for name in ("parallel", "placement"):
        if options.get(name) is not None:
            raise OptionError(f"A plan chooses the layout, so it takes no {name}. Fix a part of it, as tp=8.")
    checked = read_options({**options, "training": True if training is None else training}).training
    if checked is None:
        raise OptionError("A training plan takes a Training, or True, not training=False.")
    return checked


def _amount(name: str, given: object, may_be_zero: bool = False) -> float | None:
    if given is None:
        return None
    is_number = isinstance(given, Real) and not isinstance(given, bool) and 0 <= given < 1e30  # type: ignore[operator]
    if not is_number or not (given or may_be_zero):
        kind = "number, 0 or more" if may_be_zero else "positive number"
        raise OptionError(f"{name} must be a finite {kind}, not {given!r:.60}.")
    return float(given)  # type: ignore[arg-type]


def _samples(tokens: float | None, samples: float | None, model: Model, name: str) -> float | None:
    if tokens is None:
        return samples
    if samples is not None:
        raise OptionError("Give the length of the run as tokens= or as samples=, not both.")
    if not model.tokens_a_sample:
        raise OptionError(f"tokens: no input of {name} is a batch of token ids. Give samples= instead.")
    return tokens / model.tokens_a_sample


def _raise_if_one_error_fails_all(trials: Sequence[Trial]) -> None:
    """That is a fault of the call, not of a layout. One refusal among other reasons says nothing of that."""
    failures = [trial.failure for trial in trials if trial.failure or trial.figures]
    if len(set(failures)) == 1 and len(failures) >= min(len(trials), 2) and (failure := failures[0]):
        raise (failure.argument_error or CostModelError)(failure.message)
