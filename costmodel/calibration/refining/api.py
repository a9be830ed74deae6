"""`refine`: from comparisons with measurements to a spec that is right on that machine."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from math import hypot
from statistics import median
from typing import Any

from costmodel.calibration.refining.replay import Replay
from costmodel.calibration.refining.solver import Fit, Solution
from costmodel.calibration.refining.terms import Terms, cpu_terms, gpu_terms, roofline_terms
from costmodel.common.errors import OptionError
from costmodel.hardware import catalog
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.cpu_fit import CpuFit
from costmodel.hardware.refinement import Refinement
from costmodel.hardware.spec import Device
from costmodel.profiles.comparison import Comparison
from costmodel.profiles.differences import OF_OTHER_DEVICE, OF_OTHER_WORK
from costmodel.profiles.profile import MeasurementWarning
from costmodel.runtimes.registry import RUNTIME_NAMES
from costmodel.timing.cpu.model import CpuModel, defaults
from costmodel.timing.gpu.model import GpuModel
from costmodel.timing.model import Evidence

#: Times that are typically so many times the predicted ones, or so small a part, are in another unit.
_IMPLAUSIBLE = 200.0
#: A term is listed as changed if it moved this much, and that moved the predictions by this share.
_NOTABLE_MOVE, _NOTABLE_EFFECT = 0.01, 0.0005
#: Left-out errors above this mean that the spec will not carry over to other models.
_POOR = 0.25
_FEWEST_MODELS_FOR_AN_INTERVAL = 3
_CPU_FACTS = ("vector_bits", "isa", "l1_kib", "l2_mib", "l3_mib")


def refine(
    device: DeviceLike, comparisons: Comparison | Iterable[Comparison], *, name: str | None = None
) -> Device:
    """`device` with its terms adjusted to comparisons with profiles, each drawn to its old value.

    The result's `refined` says what changed, and the errors on kernels and models that the fit left out.
    """
    spec = catalog.device(device)
    replays = [_replay(each, place, spec) for place, each in enumerate(_listed(comparisons), start=1)]
    as_given = None
    if corrections := _corrections(spec, replays):
        as_given = Fit(_terms(spec, replays), replays).unrefined()
        spec = spec.replace(**corrections)
        replays = [replay.on(spec) for replay in replays]
    terms = _terms(spec, replays)
    solution = Fit(terms, replays).solve()
    solution = solution._replace(before=as_given or solution.before)
    refined = terms.spec_with({term: float(f"{value:.4g}") for term, value in solution.values.items()})
    record = _record(refined.refined or Refinement(), terms, solution, replays)
    record = record.model_copy(update={"corrected": tuple(corrections)})
    fit = refined.fitted
    if isinstance(fit, CpuFit) and fit is not spec.fitted:
        threads = max(fit.scaling_threads, *(replay.setup.threads or 1 for replay in replays))
        fit = fit.model_copy(update={"scaling_threads": threads, "interval": _interval(fit, record, replays)})
    for doubt in _doubts(record):
        warnings.warn(doubt, MeasurementWarning, stacklevel=2)
    renamed = {} if name is None else {"name": name, "aliases": ()}
    return spec.replace(fitted=fit and fit.model_dump(), refined=record.model_dump(), **renamed)


def _listed(comparisons: Comparison | Iterable[Comparison]) -> list[Comparison]:
    many = isinstance(comparisons, Iterable) and not isinstance(comparisons, str)
    given: list[object] = list(comparisons) if many else [comparisons]  # type: ignore[arg-type]
    if not given:
        raise OptionError("refine needs at least one comparison: compare(estimate(...), measure(...)).")
    for each in given:
        if not isinstance(each, Comparison):
            raise OptionError(f"refine takes what compare(estimate, profile) returns, not {each!r:.60}.")
    return [each for each in given if isinstance(each, Comparison)]


def _replay(comparison: Comparison, place: int, spec: Device) -> Replay:
    which = f"Comparison {place} ({comparison.subject.name})"
    if comparison.kind != "prediction":
        raise OptionError(f"{which} is of two {comparison.kind}. Compare an estimate with a measurement.")
    estimate, profile = comparison._results or (None, None)
    if estimate is None or profile is None or estimate._scheduled is None:
        raise OptionError(
            f"{which} was saved or pickled, which drops the kernels' work. Estimate the model again, "
            "and compare that with the profile."
        )
    setups = estimate._run.setups
    if len(setups) > 1 or estimate._run.cluster or setups[0].layout:
        raise OptionError(f"{which} is of several devices. Refine each on a run of its own.")
    setup, runtime = setups[0], setups[0].runtime
    if setup.settings.op_estimator:
        raise OptionError(f"{which} was timed by an op_estimator, not by the spec. Estimate without it.")
    if spec.kind != setup.device.kind or runtime.capabilities(spec) != runtime.capabilities(setup.device):
        raise OptionError(
            f"{which} was estimated on {setup.device.name}, which runs other kernels than {spec.name}. "
            f"Estimate on {spec.name}."
        )
    replay = Replay(comparison, estimate, profile)
    for mismatch in _mismatches(comparison, replay, spec):
        raise OptionError(f"{which} would teach the spec wrong times. {mismatch}")
    if not (replay.rows or replay.latency_s):
        raise OptionError(f"{which} has no time to learn from: no kernel was matched that is not marked.")
    _check_scale(which, replay, spec)
    return replay


def _mismatches(comparison: Comparison, replay: Replay, spec: Device) -> Iterator[str]:
    yield from (note for note in comparison.notes if note.startswith(OF_OTHER_WORK))
    # A roofline can stand for any device and runtime, but a model of kernels only for its own.
    if isinstance(replay.timer(spec).model, CpuModel | GpuModel):
        yield from (note for note in comparison.notes if note.startswith(OF_OTHER_DEVICE))
        measured = replay.profile.runtime
        if measured in RUNTIME_NAMES and not replay.setup.runtime.name.startswith(str(measured)):
            yield f"It was measured in {measured}, so estimate with runtime={measured!r}."


def _corrections(spec: Device, replays: Sequence[Replay]) -> dict[str, Any]:
    """Vectors decide which kernels run, and caches where operands are. No cost could make up for those."""
    known = [replay.profile.cpu for replay in replays if replay.profile.cpu]
    if any(facts != known[0] for facts in known):
        raise OptionError(
            "The profiles were measured on CPUs with other vectors or caches. Refine each alone."
        )
    # Costs that were fitted before hold only for the facts that they were fitted with.
    if not known or spec.fitted or not isinstance(replays[0].timer(spec).model, CpuModel):
        return {}
    found = {key: fact for key, fact in known[0].items() if key in _CPU_FACTS and getattr(spec, key) != fact}
    if spec.vector_bits and "vector_bits" in found:
        widening = found["vector_bits"] / spec.vector_bits
        found["peak_tflops"] = {dtype: peak * widening for dtype, peak in spec.peak_tflops.items()}
    return found


def _runtime_of(replay: Replay) -> str:
    """One that we do not model, such as rten, is refined under the estimate's."""
    measured = replay.profile.runtime
    return measured if measured and measured not in RUNTIME_NAMES else replay.setup.runtime.name


def _check_scale(which: str, replay: Replay, spec: Device) -> None:
    timer = replay.timer(spec)
    *rows_s, latency_s = replay.predicted_s(timer, replay.timings(timer))
    longest = sorted(zip(replay.rows, rows_s, strict=True), key=lambda pair: -pair[1])[:9]
    ratios = [row.measured_s / time_s for row, time_s in longest if time_s]
    ratio = median(ratios or [(replay.latency_s or 0.0) / (latency_s or 1.0)])
    if not 1 / _IMPLAUSIBLE < ratio < _IMPLAUSIBLE:
        raise OptionError(
            f"{which} measured {ratio:.2g} times what {spec.name} should take. Check the profile's unit, "
            "that it is of one run, and the spec's peaks."
        )


def _terms(spec: Device, replays: Sequence[Replay]) -> Terms:
    """Those of the time model that the estimates use."""
    models = {type(replay.timer(spec).model) for replay in replays}
    if models == {GpuModel}:
        return gpu_terms(spec)
    if models == {CpuModel}:
        profile = replays[0].profile
        threads = Counter(replay.setup.threads or 1 for replay in replays).most_common(1)[0][0]
        runtime = " ".join(filter(None, [_runtime_of(replays[0]), profile.runtime_version]))
        return cpu_terms(spec, CpuFit(cpu=spec.title or spec.name, runtime=runtime, threads=threads))
    if models & {CpuModel, GpuModel}:
        raise OptionError(
            'Some of the estimates are rooflines (runtime="plain") and some are not, so they share no terms. '
            "Estimate each under the runtime that was measured."
        )
    return roofline_terms(spec)


def _record(earlier: Refinement, terms: Terms, solution: Solution, replays: Sequence[Replay]) -> Refinement:
    def rounded(error: float | None) -> float | None:
        return None if error is None else round(error, 4)

    factors = {term: value / terms.values[term] for term, value in solution.values.items()}
    changes = {
        term: float(f"{factors[term]:.3g}")
        for term in sorted(factors, key=solution.effects.__getitem__, reverse=True)
        if abs(factors[term] - 1) >= _NOTABLE_MOVE and solution.effects[term] >= _NOTABLE_EFFECT
    }
    update = {
        "models": tuple(name for name, _ in dict.fromkeys(replay.model for replay in replays)),
        "runtimes": tuple(dict.fromkeys(map(_runtime_of, replays))),
        "kernels": len({work for replay in replays for row in replay.rows for work, _ in row.kernels}),
        "kernel_error_before": rounded(solution.before.kernels),
        "left_out_kernel_error": rounded(solution.left_out.kernels),
        "model_error_before": rounded(solution.before.models),
        "left_out_model_error": rounded(solution.left_out.models),
        "changes": changes,
    }
    return earlier.model_copy(update=update)


def _interval(fit: CpuFit, record: Refinement, replays: Sequence[Replay]) -> tuple[float, float] | None:
    """A calibration's error on real models, widened by the error on the models that were left out."""
    validated = {replay.setup.runtime.name for replay in replays if replay.setup.evidence is Evidence.MODELS}
    if not validated.issuperset(record.runtimes):
        return None
    if len(record.models) < _FEWEST_MODELS_FOR_AN_INTERVAL or record.left_out_model_error is None:
        return fit.interval
    spread = 1 + hypot(defaults().validation_error, 2 * record.left_out_model_error)
    return round(1 / spread, 3), round(spread, 3)


def _doubts(record: Refinement) -> Iterator[str]:
    errors = {"kernels": record.left_out_kernel_error, "models": record.left_out_model_error}
    if errors == dict.fromkeys(errors):
        yield "There was too little to leave any out, so the refined spec is unchecked. Compare more models."
    for what, error in errors.items():
        if error and error > _POOR:
            yield (
                f"The refined spec errs by {error:.0%} on {what} that it did not see. Check that the "
                "machine was idle, and add models like those that you will estimate."
            )
