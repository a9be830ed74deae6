"""Calibrating a CPU: building the probes, timing them in turns, and the spec that their times amount to."""

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from math import hypot
from pathlib import Path
from statistics import fmean

import numpy as np

from costmodel.calibration.budget import Budget, CalibrationWarning
from costmodel.calibration.cpu.convolution_probes import convolution_probes
from costmodel.calibration.cpu.datasheet import free_memory_bytes, host_device
from costmodel.calibration.cpu.dispatcher import dispatch_us
from costmodel.calibration.cpu.fitting import DISTURBED, Observation, Solution, fit, observations_of
from costmodel.calibration.cpu.loop_probes import loop_probes
from costmodel.calibration.cpu.probe import Probe, Sizes
from costmodel.calibration.cpu.product_probes import product_probes
from costmodel.calibration.cpu.trials import Bench, Trial
from costmodel.calibration.cpu.window_probes import window_probes
from costmodel.common.errors import GraphError, OptionError
from costmodel.common.extras import require
from costmodel.hardware.cpu_fit import CpuFit
from costmodel.hardware.spec import Device
from costmodel.measuring.this_machine import usable_processors
from costmodel.runtimes.onnxruntime.providers import provider_of
from costmodel.timing.cpu.model import defaults

#: Stands for the noise of a probe that was timed only once.
_UNKNOWN_NOISE = 0.25
#: The fastest kernels reach about this share of a core's peak.
_BEST_EFFICIENCY = 0.9
#: The shares of the budget by which the probes must be built, and timed. The rest is for fitting.
_BUILT_BY, _TIMED_BY = 0.4, 0.9
#: The most of it that importing PyTorch and timing its dispatcher may take.
_DISPATCHER_SHARE = 0.2
_MOST_ROUNDS = 40
#: Building stops when this share of the memory that was free is left.
_SPARED_MEMORY = 0.4
#: Every session has a thread pool of its own.
_MOST_POOL_THREADS = 1000
_USUAL_SCALING_THREADS = 8
_TOO_NOISY = 0.05
_OFTEN_DISTURBED = 0.3
_FEW_PROBES = 0.5


def calibrate_cpu(threads: int, name: str, budget: Budget, path: Path | None) -> Device:
    require("onnxruntime", "measure")
    require("scipy.optimize", "measure")
    host = _host_for(threads, name)
    scaling_threads = threads if threads > 1 else min(host.cores or 1, _USUAL_SCALING_THREADS)
    jobs = _jobs(all_probes(blocked=provider_of(host).block > 0), scaling_threads)
    trials = _build(Bench(host), jobs, budget)
    dispatching_us = dispatch_us(_DISPATCHER_SHARE * budget.total_s)
    _time(trials, budget)
    budget.spent("Fitting")
    spec = calibrated(host, trials, threads, len(trials) / len(jobs), dispatching_us)
    if path:
        spec.save(path)
    assert isinstance(spec.fitted, CpuFit)
    for doubt in _doubts(spec.fitted):
        warnings.warn(doubt, CalibrationWarning, stacklevel=3)
    return spec


def all_probes(blocked: bool, seed: int = 0) -> list[Probe]:
    """The families take turns, so that the head of the list is a fair sample when time runs short.

    `blocked`: whether onnxruntime has its blocked layout on this CPU.
    """
    probes = [
        *product_probes(Sizes(seed)),
        *convolution_probes(Sizes(seed)),
        *window_probes(Sizes(seed), blocked),
        *loop_probes(Sizes(seed)),
    ]
    Sizes(seed).shuffle(probes)
    seen: Counter[str] = Counter()
    turns = []
    for probe in probes:
        turns.append(seen[probe.family])
        seen[probe.family] += 1
    order = sorted(range(len(probes)), key=lambda index: turns[index] / seen[probes[index].family])
    return [probes[index] for index in order]


def _host_for(threads: int, name: str) -> Device:
    """Threads past the physical cores share them, which the threading terms then measure."""
    most = usable_processors()
    if isinstance(threads, bool) or not isinstance(threads, int) or not 1 <= threads <= most:
        raise OptionError(
            f"threads must be a whole number from 1 to the {most} that can run here, not {threads!r}."
        )
    return host_device(name, least_cores=threads)


def _jobs(probes: Sequence[Probe], scaling_threads: int) -> list[tuple[Probe, int]]:
    threaded = [probe for probe in probes if probe.threaded and scaling_threads > 1]
    every = math.ceil(len(threaded) * scaling_threads / _MOST_POOL_THREADS) or 1
    chosen = {id(probe) for probe in threaded[::every]}
    return [(probe, count) for probe in probes for count in (1, scaling_threads)[: 1 + (id(probe) in chosen)]]


def _build(bench: Bench, jobs: Sequence[tuple[Probe, int]], budget: Budget) -> list[Trial]:
    """As many as there is time and memory for."""
    trials: list[Trial] = []
    spared_bytes = _SPARED_MEMORY * free_memory_bytes()
    for probe, threads in jobs:
        if (budget.spent("Building probes") > _BUILT_BY or free_memory_bytes() < spared_bytes) and trials:
            break
        # An operator that this onnxruntime lacks cannot occur in its models either.
        with contextlib.suppress(GraphError):
            trials.append(bench.open(probe, threads))
    if not trials:
        raise GraphError("The installed onnxruntime ran none of the probes. Upgrade it.")
    return trials


def _time(trials: Sequence[Trial], budget: Budget) -> None:
    """Round-robin, so that a slow spell of the machine costs each probe one round and not all of them."""
    for done in range(_MOST_ROUNDS):
        for trial in trials:
            if budget.spent(f"Timing, round {done + 1}") > _TIMED_BY and done:
                return
            trial.take_turn()


def calibrated(
    host: Device, trials: Sequence[Trial], threads: int, coverage: float, dispatching_us: float | None = None
) -> Device:
    """`coverage` is the share of the probes that there was time for."""
    observations = [seen for trial in trials for seen in observations_of(trial)]
    solution = fit(host, observations)
    noise = fmean(_noise(trial.warm_s) for trial in trials)
    rounds = [time > DISTURBED * min(trial.warm_s) for trial in trials for time in trial.warm_s]
    fitted = CpuFit(
        cpu=host.title or "unknown",
        runtime=f"onnxruntime {require('onnxruntime', 'measure').__version__}",
        threads=threads,
        scaling_threads=max(trial.threads for trial in trials),
        usable_l3_mib=round(solution.usable_l3_mib, 1),
        noise=round(noise, 4),
        disturbed_share=round(fmean(rounds), 3),
        coverage=round(coverage, 3),
        interval=_interval(noise, coverage),
        dispatch_us=dispatching_us,
        residuals=_residuals(observations, solution),
        cost_ns={term: _rounded(cost) for term, cost in sorted(solution.cost_ns.items())},
    )
    return host.replace(
        fitted=fitted,
        peak_tflops={"float32": _peak_tflops(host, observations)},
        memory_bandwidth_gb_s=_bandwidth_gb_s(host, observations),
        notes="The peak and the bandwidth are inferred from the fastest probes, not read from a datasheet.",
    )


def _rounded(number: float) -> float:
    return float(f"{number:.4g}")


def _noise(times: Sequence[float]) -> float:
    fastest, *others = sorted(times)
    return others[0] / fastest - 1 if others else _UNKNOWN_NOISE


def _interval(noise: float, coverage: float) -> tuple[float, float]:
    """The error on real models, widened where this calibration was noisy or cut short."""
    error = defaults().validation_error
    spread = 1 + hypot(error, 2 * noise, 2 * error * (1 - coverage))
    return round(1 / spread, 3), round(spread, 3)


def _residuals(observations: Sequence[Observation], solution: Solution) -> dict[str, float]:
    families = np.array([seen.family if seen.threads == 1 else "threaded" for seen in observations])
    errors = abs(solution.errors)
    return {str(name): round(float(errors[families == name].mean()), 4) for name in np.unique(families)}


def _peak_tflops(host: Device, observations: Sequence[Observation]) -> float:
    rates = [
        2e-3 * seen.copies * sum(work.macs for work in seen.works if work.dtype == "float32") / seen.time_ns
        for seen in observations
        if seen.threads == 1 and seen.family in ("gemm", "pointwise")
    ]
    if not rates:
        return host.peak_tflops["float32"]
    return _rounded(max(rates) / _BEST_EFFICIENCY * (host.cores or 1))


def _bandwidth_gb_s(host: Device, observations: Sequence[Observation]) -> float:
    """What the fastest stream of cold weights reached. It caps the estimates for more threads."""
    rates = [
        seen.copies * sum(work.weight_bytes for work in seen.works) / seen.time_ns
        for seen in observations
        if seen.resident_bytes == float("inf") and seen.threads > 1 - ((host.cores or 1) == 1)
    ]
    return _rounded(max(rates) / _BEST_EFFICIENCY) if len(rates) > 12 else host.memory_bandwidth_gb_s


def _doubts(fit: CpuFit) -> Iterator[str]:
    if fit.noise > _TOO_NOISY:
        yield (
            f"The machine was too noisy: a probe's time differs by {fit.noise:.0%} on average between the "
            "calibration's two halves. Stop other work and calibrate again, or allow a longer budget."
        )
    elif fit.disturbed_share > _OFTEN_DISTURBED:
        yield (
            f"The machine was noisy: something else slowed it {fit.disturbed_share:.0%} of the time. "
            "Estimates are for its undisturbed speed, so typical runs will be slower."
        )
    if fit.coverage < _FEW_PROBES:
        yield (
            f"There was time or memory for only {fit.coverage:.0%} of the probes, so many costs are "
            "defaults. Allow a longer budget."
        )
