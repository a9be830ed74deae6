"""Finding the best settings for one split of the cluster, in few estimates.

ZeRO and recomputation buy memory with time, so more of either is tried only where memory ran out.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

from costmodel.common.errors import CostModelError, OptionError
from costmodel.common.units import size
from costmodel.estimator.result import Estimate
from costmodel.hardware.cluster import UniformCluster
from costmodel.passes.training.options import RECOMPUTATIONS, Training
from costmodel.planning.layouts.choices import Choice, Model, divisors, options_of
from costmodel.planning.points import Evaluator, Failure, refusal_to_run

#: A setting is raised until the step is slower by this much than at the value before.
_SLOWER = 1.02
#: Each micro-batch that is tried is at least so many times the last.
_GROWTH = 1.3


class Trial(NamedTuple):
    choice: Choice
    #: Columns of the plan's table. Empty where it was refused.
    figures: Mapping[str, Any] = {}
    #: Why it is rejected.
    reason: str | None = None
    #: By how much it overflows the fullest device.
    excess_bytes: int = 0
    #: Set where the engine raised an error.
    failure: Failure | None = None

    @property
    def latency_s(self) -> float:
        return inf if self.reason else float(self.figures["latency_s"])

    def could_fit_without(self, kind: str) -> bool:
        return 0 < self.excess_bytes <= self.figures[f"{kind}_bytes"]


class SplitSearch(NamedTuple):
    """A job for `planning.executors`."""

    row: int
    #: The split, and the settings that the user has fixed.
    fixed: Choice
    cluster: UniformCluster
    model: Model
    batch: int
    training: Training
    options: Mapping[str, Any]
    #: The best that an earlier search found, which is now tried with interleaved stages.
    found: Trial | None = None

    def run(self, evaluator: Evaluator) -> list[Trial]:
        if self.found:
            return _Search(self, evaluator).interleave(self.found)
        if self.batch % self.fixed["dp"]:
            return [
                Trial(self.fixed, reason=f"dp={self.fixed['dp']} does not divide the batch of {self.batch}.")
            ]
        return _Search(self, evaluator).run()


def worth_interleaving(job: SplitSearch, trials: Sequence[Trial], fastest_s: float) -> SplitSearch | None:
    """That costs the longest estimates, and can only shorten the bubble."""
    best, stages = min(trials, key=lambda trial: trial.latency_s), job.fixed["pp"]
    if best.reason or "virtual_stages" in job.fixed or stages == 1 or job.batch // job.fixed["dp"] % stages:
        return None
    return job._replace(found=best) if best.latency_s - best.figures["bubble_s"] < fastest_s else None


class _Search:
    def __init__(self, job: SplitSearch, evaluator: Evaluator) -> None:
        self._job, self._fixed, self._evaluator = job, job.fixed, evaluator
        self._share = job.batch // job.fixed["dp"]
        self._trials: dict[frozenset[tuple[str, Any]], Trial] = {}
        self._recomputations = self._values("recompute", RECOMPUTATIONS)
        if "recompute" not in job.fixed:
            self._recomputations = RECOMPUTATIONS[RECOMPUTATIONS.index(job.training.recompute) :]

    def run(self) -> list[Trial]:
        for between_blocks in self._values("sequence_parallel", (True, False)[self._fixed["tp"] == 1 :]):
            self._trials.clear()
            self._raise_zero({"virtual_stages": 1, "sequence_parallel": between_blocks, **self._fixed})
            if any(trial.figures for trial in self._trials.values()):
                break
        else:
            return self._refusal()
        if not (best := self._best()).reason:
            if best.choice["sequence_parallel"] and "sequence_parallel" not in self._fixed:
                self._climb_to(best, sequence_parallel=False)
            if (best := self._best()).choice["zero"] and "zero" not in self._fixed:
                self._try({**best.choice, "zero": 0}, best.choice["micro_batch"], best.choice["recompute"])
        return list(self._trials.values())

    def interleave(self, best: Trial) -> list[Trial]:
        """From the most chunks on, which leave the least bubble and hold the least memory, but send most."""
        self._trials[frozenset(best.choice.items())], before_s = best, inf
        for chunks in divisors(self._job.model.layers // self._fixed["pp"])[:0:-1]:
            trials = self._climb_to(best, virtual_stages=chunks)
            found_s = min(trial.figures.get("latency_s", inf) for trial in trials)
            if found_s >= before_s:
                break
            before_s = found_s
        return list(self._trials.values())[1:]

    def _values(self, name: str, usual: Sequence[Any]) -> Sequence[Any]:
        return [self._fixed[name]] if name in self._fixed else usual

    def _best(self) -> Trial:
        return min(self._trials.values(), key=lambda trial: trial.latency_s)

    def _refusal(self) -> list[Trial]:
        """It is the split that is refused, whatever else was chosen."""
        return [next(iter(self._trials.values()))._replace(choice=self._fixed)]

    def _raise_zero(self, choice: Choice) -> None:
        has_replicas = choice["dp"] * choice["cp"] > 1
        for zero in self._values("zero", (1, 2, 3) if has_replicas else (0,)):
            trials = self._climb({**choice, "zero": zero}, self._micro_batches(choice))
            is_refused = not any(trial.figures for trial in trials)
            # In a pipeline, ZeRO 2 and 3 exchange a stage's gradients for every micro-batch.
            is_enough = choice["pp"] > 1 and not self._best().reason
            if is_refused or is_enough or not any(trial.excess_bytes for trial in trials):
                return

    def _micro_batches(self, choice: Choice) -> list[int]:
        fixed = self._job.model.fixed_batch
        sizes = list(self._values("micro_batch", [fixed] if fixed else divisors(self._share)))
        rounds = choice["pp"] if choice["virtual_stages"] > 1 else 1
        # If none suits, the engine says why.
        return [micro for micro in sizes if self._share % (micro * rounds) == 0] or sizes[:1]

    def _climb_to(self, best: Trial, **changed: Any) -> list[Trial]:
        """With another setting, over the micro-batches near the best one."""
        choice, reached = {**best.choice, **changed}, best.choice["micro_batch"]
        sizes = self._micro_batches(choice)
        near = [micro for micro in sizes if micro <= reached][-2:]
        return self._climb(choice, near + [micro for micro in sizes if reached < micro <= 2 * reached])

    def _climb(self, choice: Choice, micro_batches: Sequence[int]) -> list[Trial]:
        """Ever larger micro-batches, each with the least recomputation that makes it fit."""
        levels, trials, before = list(self._recomputations), list[Trial](), None
        for micro in _thinned(micro_batches):
            trials.append(trial := self._try(choice, micro, levels[0]))
            while len(levels) > 1 and trial.could_fit_without("activations") and self._could_win(trial):
                levels, before = levels[1:], None
                trials.append(trial := self._try(choice, micro, levels[0]))
            if trial.reason or (before and trial.latency_s > _SLOWER * before.latency_s):
                break
            before = trial
        # A single pass need not hold the gradients beside all the activations.
        if micro < self._share == micro_batches[-1] and trial.could_fit_without("gradients"):
            trials.append(self._try(choice, self._share, levels[0]))
        return trials

    def _could_win(self, trial: Trial) -> bool:
        """Recomputation only adds time."""
        return bool(trial.figures["latency_s"] < self._best().latency_s)

    def _try(self, choice: Choice, micro_batch: int, recompute: str) -> Trial:
        choice = {**choice, "micro_batch": micro_batch, "recompute": recompute}
        if (key := frozenset(choice.items())) not in self._trials:
            self._trials[key] = self._estimated(choice)
        return self._trials[key]

    def _estimated(self, choice: Choice) -> Trial:
        job = self._job
        try:
            options = {**job.options, "batch": job.batch, **options_of(choice, job.training)}
            step = self._evaluator.estimate(job.cluster, options)
        except CostModelError as error:
            failure = Failure(str(error), type(error) if isinstance(error, OptionError) else None)
            return Trial(choice, reason=str(error), failure=failure)
        if refusal := refusal_to_run(step):
            return Trial(choice, reason=f"It cannot run: {refusal}.")
        return Trial(choice, figures_of(step), *_overflow(step))


def _thinned(sizes: Sequence[int]) -> Iterator[int]:
    last = 0
    for micro in sizes:
        if micro >= _GROWTH * last or micro == sizes[-1]:
            yield (last := micro)


def figures_of(step: Estimate) -> dict[str, Any]:
    names = ("latency_s", "samples_per_s", "mfu", "peak_memory_bytes", "reserved_memory_bytes")
    figures = {name: getattr(step, name) for name in (*names, "near_memory_limit", "inaccurate_share")}
    phases_s, kinds = step.time_by_phase_s or {}, step.memory_by_kind_bytes or {}
    figures |= {f"{phase}_s": time_s for phase, time_s in phases_s.items()}
    return figures | {f"{kind}_bytes": held for kind, held in kinds.items()}


def _overflow(step: Estimate) -> tuple[str | None, int]:
    if step.fits is not False:
        return None, 0
    fullest = max(step.rows("memory"), key=lambda device: device.peak_bytes + device.reserve_bytes)
    needed, kinds = fullest.peak_bytes + fullest.reserve_bytes, step.memory_by_kind_bytes or {}
    kind = max(kinds, key=lambda name: kinds[name])
    reason = (
        f"It needs {size(needed)} of {size(fullest.capacity_bytes)}, with {size(kinds[kind])} for the {kind}."
    )
    return reason, max(needed - fullest.capacity_bytes, 1)
