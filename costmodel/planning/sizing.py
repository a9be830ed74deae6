"""size_device(): the least of one figure of a spec with which a model meets a limit."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from math import inf
from typing import NamedTuple, TypeAlias, Unpack, overload

from costmodel.common.errors import DeviceError, OptionError, suggest
from costmodel.estimator.engine import Estimator
from costmodel.estimator.options import Options
from costmodel.estimator.result import Estimate
from costmodel.estimator.sources import GraphLike, checked_graph_of
from costmodel.hardware import catalog
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.cluster import Cluster
from costmodel.hardware.spec import Device
from costmodel.hardware.spec_keys import changed, spec_key
from costmodel.planning.largest_batch import positive_limit
from costmodel.planning.pipeline_result import PipelineEstimate
from costmodel.planning.pipelines import Part, Pipeline

Models: TypeAlias = "GraphLike | Part | Sequence[Part | GraphLike]"
Result = Estimate | PipelineEstimate

_COUNTS = ("arrays", "cores", "sms")
_AMOUNTS = (
    *("memory_bandwidth_gb_s", "host_link_gb_s", "peak_tflops", "vector_tflops", "clock_mhz"),
    *("on_chip_mib", "memory_gib", "l2_mib", "l3_mib", "power_w"),
)
#: Less of these is better, so the answer is the most that the limit allows.
_COSTS = ("launch_us",)
#: Amounts are searched among the numbers of three digits, whose steps are at most 1%, this far from 1.
_A_DECADE, _DECADES = 900, 9
_MOST_OF_A_COUNT = 2**16
#: A result within this share of the best is as good.
_AS_GOOD = 0.001


class Sizing(NamedTuple):
    hardware: Device | Cluster
    value: float
    estimate: Result


@overload
def size_device(
    graph: Models,
    device: Cluster,
    key: str,
    *,
    latency_s: float | None = None,
    runs_per_s: float | None = None,
    **options: Unpack[Options],
) -> Cluster: ...
@overload
def size_device(
    graph: Models,
    device: DeviceLike,
    key: str,
    *,
    latency_s: float | None = None,
    runs_per_s: float | None = None,
    **options: Unpack[Options],
) -> Device: ...
def size_device(
    graph: Models,
    device: DeviceLike | Cluster,
    key: str,
    *,
    latency_s: float | None = None,
    runs_per_s: float | None = None,
    **options: Unpack[Options],
) -> Device | Cluster:
    """`device` with the least of `key` with which `graph` fits and meets the limits.

    `graph` may also be the parts of a pipeline. Where no value suffices, the error says what bounds it then.
    """
    found = sized(graph, device, key, latency_s, runs_per_s, options)
    if marks := found.estimate.inaccurate_nodes:
        name, reasons = next(iter(marks.items()))
        doubt = f"{len(marks)} inaccurate node(s), first {name!r}: {reasons[0]}"
        warnings.warn(f"This size rests on {doubt}", stacklevel=2)
    return found.hardware


def sized(
    graph: Models,
    device: DeviceLike | Cluster,
    key: str,
    latency_s: float | None,
    runs_per_s: float | None,
    options: Options,
) -> Sizing:
    hardware = device if isinstance(device, Cluster) else catalog.device(device)
    field = spec_key(hardware, key).field
    if field not in (sizable := (*_AMOUNTS, *_COUNTS, *_COSTS)):
        raise OptionError(f"{key} is no amount that can be sized; sweep it. {suggest(field, sizable)}")
    if latency_s is None and runs_per_s is None and field != "memory_gib":
        raise OptionError(f"Nothing limits {key}. Give latency_s or runs_per_s.")
    most_s, least_per_s = positive_limit("latency_s", latency_s), positive_limit("runs_per_s", runs_per_s)
    estimate_on, (strides, value_at) = _estimating(graph, hardware, options), _ladder(field)

    @cache
    def result_at(rung: int) -> Result:
        return estimate_on(changed(hardware, {key: value_at(rung)}))

    def passes(rung: int) -> bool:
        result = result_at(rung)
        is_quick = result.latency_s <= (most_s or inf) and (result.runs_per_s or inf) >= (least_per_s or 0)
        return is_quick and result.fits is not False

    # From the cheap end: past some number of cores, more of them cost more than they gain.
    passing = next(filter(passes, strides), None)
    if passing is None:
        fitting = [rung for rung in strides if result_at(rung).fits is not False] or strides[-1:]
        by_latency = min(result_at(rung).latency_s for rung in fitting) > (most_s or inf)
        costs = {
            r: result_at(r).latency_s if by_latency else 1 / (result_at(r).runs_per_s or inf) for r in fitting
        }
        best = max(rung for rung in fitting if costs[rung] <= min(costs.values()) * (1 + _AS_GOOD))
        missed = _missed(result_at(best), most_s, least_per_s)
        hint = _arrays_hint(spec_key(hardware, key).device_in(hardware)) if field == "peak_tflops" else ""
        raise DeviceError(f"No value of {key} suffices. {missed}{hint}")
    if passing == strides[0] and field not in _COUNTS:
        raise DeviceError(
            f"{key} does not bound this model: the limit is met even with {value_at(passing):g}. "
            "Size another key, or tighten the limit."
        )
    failing = strides[max(strides.index(passing) - 1, 0)]
    while passing - failing > 1:
        middle = (failing + passing) // 2
        failing, passing = (failing, middle) if passes(middle) else (middle, passing)
    return Sizing(changed(hardware, {key: value_at(passing)}), value_at(passing), result_at(passing))


def _estimating(
    graph: Models, hardware: Device | Cluster, options: Options
) -> Callable[[Device | Cluster], Result]:
    if isinstance(graph, Part):
        graph = [graph]
    if isinstance(graph, list | tuple):
        return Pipeline(graph, options).on
    estimator, checked = Estimator(hardware, **options), checked_graph_of(graph)  # type: ignore[arg-type]
    return lambda other: estimator.on(other).estimate(checked)


def _ladder(field: str) -> tuple[Sequence[int], Callable[[int], float]]:
    """Rungs that double or are a decade apart, the cheapest first, and the value at any rung."""
    if field in _COUNTS:
        return [2**power for power in range(_MOST_OF_A_COUNT.bit_length())], lambda rung: rung
    sign = -1 if field in _COSTS else 1

    def value_at(rung: int) -> float:
        decade, digits = divmod(sign * rung, _A_DECADE)
        return float(f"{100 + digits}e{decade - 2}")

    return range(-_DECADES * _A_DECADE, _DECADES * _A_DECADE + 1, _A_DECADE), value_at


def _missed(best: Result, most_s: float | None, least_per_s: float | None) -> str:
    start = f"At best, {best.name}"
    if best.fits is False:
        return f"{start} does not fit in memory, of which it needs {best.peak_memory_bytes / 2**30:.3g} GiB."
    if best.latency_s > (most_s or inf):
        missed = f"takes {best.latency_s:.4g} s, and the limit is {most_s:.4g} s"
    else:
        missed = f"makes {best.runs_per_s:.4g} runs a second, and {least_per_s:.4g} are wanted"
    total_s = sum(best.time_by_bound_s.values())
    shares = ", ".join(
        f"{bound} {time_s / total_s:.0%}"
        for bound, time_s in best.time_by_bound_s.items()
        if time_s > total_s / 200
    )
    return f"{start} {missed}. It is then bound by {best.bottleneck} ({shares}).{_elsewhere(best)}"


def _arrays_hint(device: Device) -> str:
    if not device.array_tflops:
        return ""
    return f" The arrays reach {device.array_tflops:.4g} TFLOPS, whatever the peak: size arrays or clock_mhz."


def _elsewhere(best: Result) -> str:
    parts = best.estimates.values() if isinstance(best, PipelineEstimate) else [best]
    operators = dict.fromkeys(
        row.op for part in parts for row in part.rows("fallbacks") if row.reason != "view"
    )
    return f" These fall back to the CPU: {', '.join(operators)}." if operators else ""
