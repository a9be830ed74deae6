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
_MOST_OF_A_COUNT = 2**20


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
    """`device` with the least of `key` with which `graph` fits and meets the limits. See docs/size-a-chip.md.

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
    estimate_on, (rungs, value_at) = _estimating(graph, hardware, options), _ladder(field)

    @cache
    def result_at(rung: int) -> Result:
        return estimate_on(changed(hardware, {key: value_at(rung)}))

    def passes(rung: int) -> bool:
        result = result_at(rung)
        is_quick = result.latency_s <= (most_s or inf) and (result.runs_per_s or inf) >= (least_per_s or 0)
        return is_quick and result.fits is not False

    failing, passing = rungs[0], rungs[-1]
    if not passes(passing):
        raise DeviceError(_beyond_reach(key, value_at(passing), result_at(passing), most_s, least_per_s))
    if passes(failing):
        if field not in _COUNTS:
            raise DeviceError(
                f"{key} does not bound this model: the limit is met even with {value_at(failing):g}. "
                "Size another key, or tighten the limit."
            )
        passing = failing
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


def _ladder(field: str) -> tuple[range, Callable[[int], float]]:
    """The values to choose from, the cheapest first."""
    if field in _COUNTS:
        return range(1, _MOST_OF_A_COUNT + 1), lambda rung: rung
    sign = -1 if field in _COSTS else 1

    def value_at(rung: int) -> float:
        decade, digits = divmod(sign * rung, _A_DECADE)
        return float(f"{100 + digits}e{decade - 2}")

    return range(-_DECADES * _A_DECADE, _DECADES * _A_DECADE + 1), value_at


def _beyond_reach(
    key: str, value: float, best: Result, most_s: float | None, least_per_s: float | None
) -> str:
    start = f"No value of {key} suffices: even with {value:g}, {best.name}"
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


def _elsewhere(best: Result) -> str:
    parts = best.estimates.values() if isinstance(best, PipelineEstimate) else [best]
    operators = dict.fromkeys(row.op for part in parts for row in part.rows("fallbacks") if row.time_s)
    return f" These fall back to the CPU: {', '.join(operators)}." if operators else ""
