"""`advise`: every candidate change estimated, alone and together, and those that gain ranked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

from costmodel.common.cache import Cache
from costmodel.common.caveats import Reason
from costmodel.common.errors import CostModelError
from costmodel.common.units import percent, size
from costmodel.estimator.engine import Estimator
from costmodel.estimator.options import Options
from costmodel.estimator.peak_tensors import peak_tensors
from costmodel.estimator.result import Estimate
from costmodel.estimator.sources import GraphLike, checked_graph_of
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.cluster import Cluster
from costmodel.hardware.spec import Device
from costmodel.ops.costing import Costing
from costmodel.planning.advice.changes import (
    ACCURACY,
    OTHER_JOB,
    RETRAIN,
    Change,
    Subject,
    Trial,
    overlaid,
)
from costmodel.planning.advice.result import Advice, AdviceRow
from costmodel.planning.advice.settings import larger_batches, setting_changes, trimmed_sizes
from costmodel.planning.advice.structure import structure_changes
from costmodel.planning.batch_axes import BatchAxes

#: A smaller gain is within the noise of a measurement.
_LEAST_SPEEDUP, _ANY_SPEEDUP = 1.02, 1.005
#: A doubling of the batch must gain this much to be worth its latency.
_LEAST_BATCH_SPEEDUP = 1.1
#: Where memory is short, a change that saves this much of it is listed whatever it does to the time.
_LEAST_MEMORY_SAVING = 0.1
_MOST_HALVINGS = 20
_REFUSALS = (Reason.CANNOT_RUN, Reason.UNSUPPORTED_DTYPE)
#: They need calibration or fine-tuning, so no combination takes them.
_QUANTISING = ("8 bits", "weights")


def advise(graph: GraphLike, device: DeviceLike | Cluster, **options: Unpack[Options]) -> Advice:
    """What to change to make `graph` faster on `device`. It takes the options of `estimate`."""
    search = _Search(checked_graph_of(graph), device, options)
    rows = sorted(search.rows(), key=lambda row: -row.speedup)
    base = search.base
    notes = (*search.futile, *_notes(base.estimate, rows))
    return Advice(base.estimate, dict(base.options), rows, search.tried, notes)


class _Outcome(NamedTuple):
    change: Change
    before: Trial
    after: Trial

    @property
    def speedup(self) -> float:
        return self.before.cost_s / self.after.cost_s if self.after.cost_s else 1.0

    @property
    def gains(self) -> bool:
        return self.speedup * (1 - self.change.least_saving) >= _LEAST_SPEEDUP

    @property
    def loses(self) -> bool:
        return self.speedup * _LEAST_SPEEDUP < 1


class _Search:
    def __init__(self, checked: CheckedGraph, device: DeviceLike | Cluster, options: Any) -> None:
        self._checked, self._estimator, self._axes = checked, Estimator(device), BatchAxes(checked)
        self._trials: dict[str, Trial | None] = {}
        self.base = self._trial({name: value for name, value in options.items() if value is not None})
        estimate, costing = self.base.estimate, Costing(options.get("rules") or {}, Cache())
        devices = [Device(**spec) for spec in estimate.specs.values()]
        self._subject = Subject(
            self.base,
            self._estimator.program(checked, **options),
            lambda step: costing.work(step.node),
            max(devices, key=lambda each: max(each.peak_tflops.values())),
        )
        #: Plain faults that are better left as they are.
        self.futile: list[str] = []
        self._short_of_memory = estimate.fits is False or estimate.near_memory_limit

    @property
    def tried(self) -> int:
        return len(self._trials)

    def rows(self) -> Iterator[AdviceRow]:
        if not self.base.estimate.latency_s:
            return
        settings, structure = list(setting_changes(self._subject)), list(structure_changes(self._subject))
        alone = [outcome for change in settings if (outcome := self._tried(change, self.base))]
        yield from (self._row(outcome) for outcome in alone if outcome.gains or self._relieves(outcome))
        settings = [change for change in settings if change.kind not in _QUANTISING]
        tuned = self._climb(settings, [])
        listed = []
        for alternatives in _by_topic([*structure, *trimmed_sizes(self._subject, self._batch())]):
            if row := self._best_of(alternatives, tuned):
                listed += alternatives
                yield row
        # Copies are priced at their upper bound, which a combination should not promise.
        certain = [c for c in listed if c.caution not in (RETRAIN, OTHER_JOB) and not _is_a_bound(c)]
        risky = [outcome.change.text for outcome in alone if outcome.change.caution]
        exact = self._climb([c for c in settings if not c.caution and c.text not in risky], [])
        combined = {
            _key(path[-1].after.options): path for path in (exact, tuned, self._climb(certain, tuned)) if path
        }
        yield from (self._combined(path) for path in combined.values() if len(path) > 1)
        yield from self._batches()
        yield from self._memory()

    # Estimating

    def _trial(self, options: Mapping[str, Any]) -> Trial:
        estimate = self._estimator.estimate(self._checked, **options)
        return Trial(options, estimate, self._axes.of_run(options, estimate.dims).inferences or 1)

    def _tried(self, change: Change, before: Trial) -> _Outcome | None:
        """None where the changed model cannot be built or run, or no longer fits."""
        options = overlaid(before.options, change.options)
        if "batch" in change.options:
            options = self._without_batch_dims(options)
        if (key := _key(options)) not in self._trials:
            self._trials[key] = None
            with suppress(CostModelError):
                self._trials[key] = self._trial(options)
        after, base = self._trials[key], self.base.estimate
        if after is None or not _refusals(after.estimate) <= _refusals(base):
            return None
        if not change.caution and _more_tf32(before.estimate, after.estimate):
            change = replace(change, caution=f"{ACCURACY}, as it multiplies in TF32")
        return None if after.estimate.fits is False and base.fits else _Outcome(change, before, after)

    def _without_batch_dims(self, options: dict[str, Any]) -> dict[str, Any]:
        """The caller may have given the batch as a dimension, or inside shapes."""
        batch, axes, declared = options["batch"], self._axes.known, self._axes.declared
        names = {declared[name][axis] for name, axis in axes.items()}
        if dims := options.get("dims"):
            options["dims"] = {name: batch if name in names else length for name, length in dims.items()}
        if shapes := options.get("shapes"):
            options["shapes"] = {
                name: tuple(batch if axis == axes.get(name) else n for axis, n in enumerate(shape))
                for name, shape in shapes.items()
            }
        return options

    def _batch(self) -> int | None:
        """None where nothing says that the graph has a batch which can vary."""
        axes, declared = self._axes.known, self._axes.declared
        is_free = bool(axes) and not any(isinstance(declared[name][axis], int) for name, axis in axes.items())
        return self.base.inferences if is_free or "batch" in self.base.options else None

    def _climb(self, changes: Sequence[Change], path: list[_Outcome]) -> list[_Outcome]:
        """The best next change, for as long as one gains. One gain often uncovers another."""
        while True:
            taken = {(outcome.change.kind, outcome.change.topic) for outcome in path}
            last = path[-1].after if path else self.base
            open_changes = [change for change in changes if (change.kind, change.topic) not in taken]
            gaining = [found for c in open_changes if (found := self._tried(c, last)) and found.gains]
            if not gaining:
                return path
            path = [*path, max(gaining, key=lambda outcome: outcome.speedup)]

    # Rows

    def _relieves(self, outcome: _Outcome) -> bool:
        before, after = (trial.estimate.peak_memory_bytes for trial in (outcome.before, outcome.after))
        return self._short_of_memory and after <= (1 - _LEAST_MEMORY_SAVING) * before

    def _row(self, outcome: _Outcome, text: str = "", why: str = "", caution: str = "") -> AdviceRow:
        change, after = outcome.change, outcome.after
        return AdviceRow(
            text or change.text,
            dict(after.options),
            after.estimate.latency_s,
            _Outcome(change, self.base, after).speedup,
            after.estimate.peak_memory_bytes,
            why or change.why(outcome.before, after),
            change.kind,
            caution or change.caution,
            after.estimate.fits,
            after.estimate.inaccurate_share,
            change.nodes,
        )

    def _best_of(self, alternatives: Sequence[Change], tuned: list[_Outcome]) -> AdviceRow | None:
        """What gains nothing now may gain once the settings are right: alignment does in 16 bits."""
        now = [outcome for change in alternatives if (outcome := self._tried(change, self.base))]
        if gaining := [outcome for outcome in now if outcome.gains or self._relieves(outcome)]:
            return self._row(max(gaining, key=lambda outcome: outcome.speedup))
        later = [o for change in alternatives if tuned and (o := self._tried(change, tuned[-1].after))]
        for outcome in sorted(later, key=lambda outcome: -outcome.speedup):
            alone = next((each for each in now if each.change is outcome.change), None)
            is_worth_it = outcome.gains or (outcome.change.always and outcome.speedup > _ANY_SPEEDUP)
            if alone and not alone.loses and is_worth_it and outcome.speedup > alone.speedup:
                why = f"It gains {outcome.speedup:.2f}x once you {_listed(tuned, ' and ')}. Then: "
                return self._row(alone, why=why + outcome.change.why(outcome.before, outcome.after))
        for outcome in now:
            if outcome.change.always:
                row = self._row(outcome)
                if not outcome.loses:
                    return row._replace(why=f"{row.why} It matters little on this device and runtime.")
                self.futile.append(f"{row.why} To change that would lose time on this device and runtime.")
        return None

    def _combined(self, path: list[_Outcome]) -> AdviceRow:
        gains = ", then ".join(f"{outcome.speedup:.2f}x ({outcome.change.kind})" for outcome in path)
        cautions = "; ".join(
            dict.fromkeys(o.change.caution.partition(",")[0] for o in path if o.change.caution)
        )
        row = self._row(path[-1], f"Together: {_listed(path)}", f"In turn these gain {gains}.", cautions)
        nodes = tuple(dict.fromkeys(node for outcome in path for node in outcome.change.nodes))
        return row._replace(kind="combination", nodes=nodes)

    def _batches(self) -> Iterator[AdviceRow]:
        """The batch at which doubling it stops paying."""
        best = None
        for change in larger_batches(batch) if (batch := self._batch()) else ():
            outcome = self._tried(change, self.base)
            if outcome is None or outcome.after.estimate.fits is False:
                break
            if outcome.speedup < _LEAST_BATCH_SPEEDUP * (best.speedup if best else 1.0):
                break
            best = outcome
        yield from [self._row(best)] if best else ()

    def _memory(self) -> Iterator[AdviceRow]:
        """Where activations are what does not fit, the batch that does. A step keeps its global batch."""
        batch, step = self._batch() or 1, self.base.estimate
        batch = max(batch // (step.micro_batches or 1) // (step.parallel.dp if step.parallel else 1), 1)
        for _ in range(min(batch.bit_length() - 1, _MOST_HALVINGS) if self._short_of_memory else 0):
            batch //= 2
            change = Change(
                "memory", f"Run batches of {batch:,}, to fit", {"batch": batch}, _at_the_peak, OTHER_JOB
            )
            if step.training:
                text = f"Sum the gradients of micro-batches of {batch:,}, to fit"
                change = Change("memory", text, {"training": {"micro_batch": batch}}, _at_the_peak)
            outcome = self._tried(change, self.base)
            if outcome and outcome.after.estimate.fits and not outcome.after.estimate.near_memory_limit:
                yield self._row(outcome)
                return


def _at_the_peak(before: Trial, after: Trial) -> str:
    tensors = [tensor for tensor in peak_tensors(before.estimate) if tensor.kind == "activations"]
    largest = ", ".join(f"{tensor.name} ({size(tensor.bytes)})" for tensor in tensors[:3])
    share = sum(tensor.bytes for tensor in tensors) / before.estimate.peak_memory_bytes
    return f"Activations are {percent(share)} of the peak. The largest then are {largest}."


def _by_topic(changes: Sequence[Change]) -> list[list[Change]]:
    topics: dict[tuple[str, str], list[Change]] = {}
    for change in changes:
        topics.setdefault((change.kind, change.topic), []).append(change)
    return list(topics.values())


def _more_tf32(before: Estimate, after: Estimate) -> bool:
    """Some runtimes use it unasked."""
    order = [None, "off", "convolutions", "all"]
    return order.index(after.tf32) > order.index(before.tf32)


def _is_a_bound(change: Change) -> bool:
    return "avoid_copies" in change.options.get("edits", ())


def _listed(path: Sequence[_Outcome], joint: str = "; ") -> str:
    return joint.join(outcome.change.text[0].lower() + outcome.change.text[1:] for outcome in path)


def _key(options: Mapping[str, Any]) -> str:
    return repr(sorted(options.items(), key=lambda item: item[0]))


def _refusals(estimate: Estimate) -> set[str]:
    return {cause.detail for cause in estimate.rows("caveats") if cause.reason in _REFUSALS}


def _notes(estimate: Estimate, rows: Sequence[AdviceRow]) -> Iterator[str]:
    if any(ACCURACY in row.caution for row in rows):
        yield "Lower precision may cost accuracy. An estimate cannot tell how much: check on your own data."
    if any("Run batches" in row.change for row in rows):
        yield "Where the batch differs, the speedup is for each inference, and the latency for the batch."
    if estimate.inaccurate_nodes:
        share = percent(estimate.inaccurate_share)
        yield f"Inaccurate nodes take {share} of the time, so the gains are rough."
    guess = estimate.guessed_size
    yield from (note for note in estimate.notes if not (guess and guess.detail in note))
