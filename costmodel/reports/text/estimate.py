"""An Estimate as the text that `print` and the command line show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from costmodel.common.caveats import Reason
from costmodel.common.units import count, paragraphs, percent, plural, seconds, size
from costmodel.estimator.result import Estimate

if TYPE_CHECKING:
    from costmodel.estimator.result_rows import MemoryRow
    from costmodel.planning.pipeline_result import PipelineEstimate
    from costmodel.profiles.comparison import Side

_TOP_OPERATORS = 6
_TOP_CAUSES = 8
_NOTABLE_WAIT = 0.05


def summary(estimate: Estimate) -> str:
    sections = [
        warnings(estimate),
        _answer(estimate),
        _operators(estimate),
        _doubts(estimate),
        _notes(estimate),
    ]
    return paragraphs(*sections)


def heading_lines(estimate: Estimate) -> list[str]:
    """The answer and all that qualifies it, for a format that has room for a few lines only."""
    answer = f"{title(estimate)} ({conditions(estimate)}): {seconds(estimate.latency_s)}"
    too_large = ["It does not fit in memory."] * (estimate.fits is False)
    return [*warnings(estimate), answer, *too_large, *further_notes(estimate)]


def warnings(estimate: Estimate) -> list[str]:
    """What a reader must know before any figure."""
    guess = estimate.guessed_size
    found = (
        [f"This rests on a guessed size. Pin it first with {guess.fix} ({guess.detail})."] if guess else []
    )
    refusals = [cause.detail for cause in estimate.rows("caveats") if cause.reason == Reason.CANNOT_RUN]
    if refusals:
        others = f", and {len(refusals) - 1} more" * (len(refusals) > 1)
        found.append(f"This cannot run as it is: {refusals[0]}{others}.")
    return found


def further_notes(estimate: Estimate) -> list[str]:
    """Without the one that `warnings` has given."""
    guess = estimate.guessed_size
    return [note for note in estimate.notes if not (guess and guess.detail in note)]


def conditions(estimate: Estimate | Side) -> str:
    """The runtime, precision and sizes that were estimated."""
    parts = [
        estimate.runtime,
        _layout(estimate) if isinstance(estimate, Estimate) else None,
        _launching(estimate) if isinstance(estimate, Estimate) else None,
        _host(estimate) if isinstance(estimate, Estimate) else None,
        f"training with {estimate.training}"
        if isinstance(estimate, Estimate) and estimate.training
        else None,
        estimate.dtype,
        _tf32(estimate) if isinstance(estimate, Estimate) else None,
        estimate.weight_dtype and f"{estimate.weight_dtype} weights",
        estimate.layout,
        "edited" if isinstance(estimate, Estimate) and estimate.edits else None,
        plural(estimate.threads, "thread") if estimate.threads else None,
        *(f"{name}={dimension}" for name, dimension in estimate.dims.items()),
    ]
    return ", ".join(filter(None, parts))


def phases(estimate: Estimate) -> str:
    """Empty for inference."""
    times_s = estimate.time_by_phase_s or {}
    return ", ".join(f"{phase} {seconds(time_s)}" for phase, time_s in times_s.items() if time_s)


def training_rate(estimate: Estimate) -> str:
    rate = f"{estimate.samples_per_s:,.1f} samples a second, " if estimate.samples_per_s else ""
    return f"{rate}MFU {percent(estimate.mfu or 0.0)}"


def _layout(estimate: Estimate) -> str | None:
    chosen = estimate.parallel.chosen() if estimate.parallel else {}
    return ", ".join(f"{name}={value}" for name, value in chosen.items())


def _launching(estimate: Estimate) -> str | None:
    return {True: "CUDA graph", False: "no CUDA graph", None: None}[estimate.cuda_graph]


def _host(estimate: Estimate) -> str | None:
    host = estimate.host_cpu
    if host is None:
        return None
    return (
        f"launched by {host}" if isinstance(host, str) else f"host {host:.3g} times as slow as the reference"
    )


def _tf32(estimate: Estimate) -> str | None:
    """Nothing where `dtype` says it already, or no device has TF32."""
    if estimate.tf32 == "off":
        offered = any("tf32" in spec["peak_tflops"] for spec in estimate.specs.values())
        return "TF32 off" if offered and estimate.dtype in (None, "float32") else None
    if estimate.tf32 == "all":
        return None if estimate.dtype == "tf32" else "TF32"
    return estimate.tf32 and f"TF32 {estimate.tf32}"


def title(estimate: Estimate) -> str:
    return f"{estimate.name} on {estimate.device_name}"


def likely(estimate: Estimate) -> str:
    """Empty where no validation gives an interval. Old saved reports have one even for a guessed size."""
    band = None if estimate.guessed_size else estimate.interval_s
    return f"likely {seconds(band[0])} to {seconds(band[1])}" if band else ""


def bounds(estimate: Estimate | PipelineEstimate) -> str:
    total_s = sum(estimate.time_by_bound_s.values())
    shares = [f"{bound} {percent(time_s / total_s)}" for bound, time_s in estimate.time_by_bound_s.items()]
    return ", ".join(shares) or "none: nothing takes time"


def host_wait(estimate: Estimate) -> str:
    """Empty where it is too little to matter."""
    waiting_s = estimate.host_wait_s or 0.0
    if estimate.cuda_graph is None or waiting_s <= _NOTABLE_WAIT * estimate.latency_s:
        return ""
    return f"the GPU waits {seconds(waiting_s)} for kernels to be launched; no operator's time includes that"


def memory_parts(device: MemoryRow, estimate: Estimate | None = None) -> str:
    """A training step's `estimate` tells the kinds apart on its fullest device."""
    if estimate and estimate.memory_by_kind_bytes:
        if device.peak_bytes != estimate.peak_memory_bytes:
            return f"{size(device.weight_bytes)} weights + {size(device.activation_bytes)} others"
        return " + ".join(
            f"{size(held)} {kind}" for kind, held in estimate.memory_by_kind_bytes.items() if held
        )
    return f"{size(device.weight_bytes)} weights + {size(device.activation_bytes)} activations"


def memory_verdict(estimate: Estimate, device: MemoryRow) -> str:
    if device.capacity_bytes is None:
        return "the spec gives no memory size"
    verdict = "fits" if device.fits else "DOES NOT FIT"
    if estimate.near_memory_limit and len(estimate.specs) == 1:
        verdict = "ONLY JUST fits" if device.fits else "DOES NOT FIT, narrowly,"
    offered, advertised_gib = (
        size(device.capacity_bytes),
        estimate.specs.get(device.name, {}).get("memory_gib"),
    )
    if advertised_gib and offered != size(advertised_gib * 2**30):
        offered += f" usable of {advertised_gib:g} GiB"
    reserve = f", with {size(device.reserve_bytes)} for the runtime" if device.reserve_bytes else ""
    return f"{verdict} in {offered}{reserve}"


def reserved_memory(estimate: Estimate) -> str:
    """Empty where it reads the same as the peak, or a saved report lacks it."""
    reserved = size(estimate.reserved_memory_bytes or estimate.peak_memory_bytes)
    return "" if reserved == size(estimate.peak_memory_bytes) else reserved


def _latency(estimate: Estimate) -> str:
    return seconds(estimate.latency_s) + (f" ({band})" if (band := likely(estimate)) else "")


def _answer(estimate: Estimate) -> Iterator[str]:
    yield f"{title(estimate)} ({conditions(estimate)})"
    doubt = ", with inaccurate nodes" if estimate.inaccurate_nodes else ""
    yield f"  Latency      {_latency(estimate)}{doubt}"
    if estimate.training:
        yield f"  Phases       {phases(estimate)}"
        yield f"  Rate         {training_rate(estimate)}"
    yield f"  Bottleneck   {bounds(estimate)}"
    if waiting := host_wait(estimate):
        yield f"  Host         {waiting}"
    devices = estimate.rows("memory")
    fullest = [max(devices, key=lambda device: device.peak_bytes)] if estimate.parallel else devices
    for index, device in enumerate(fullest):
        label, name = "" if index else "Peak memory", f"{device.name}: " * (len(devices) > 1)
        peak = f"{size(device.peak_bytes)} ({memory_parts(device, estimate)})"
        yield f"  {label:<13}{name}{peak}; {memory_verdict(estimate, device)}"
    if reserved := reserved_memory(estimate):
        yield f"  Reserved     {reserved}, with the allocator's slack"
    trained = f", {count(estimate.trained_parameters)} trained" if estimate.trained_parameters else ""
    yield (
        f"  Work         {count(estimate.macs)} MACs, {count(estimate.flops)} FLOPs, "
        f"{count(estimate.parameters)} parameters{trained}"
    )
    lanes = estimate.rows("lanes")
    if estimate.parallel and estimate.parallel.pp > 1:
        shares = [
            percent(pick(lane.utilisation for lane in lanes if lane.kind == "device")) for pick in (min, max)
        ]
        yield f"  Busy         each stage {' to '.join(dict.fromkeys(shares))}"
    elif len(lanes) > 1:
        yield f"  Busy         {', '.join(f'{lane.name} {percent(lane.utilisation)}' for lane in lanes)}"


def _operators(estimate: Estimate) -> Iterator[str]:
    times_s: dict[str, float] = {}
    calls: Counter[str] = Counter()
    for kernel in estimate.rows("kernels"):
        times_s[kernel.op] = times_s.get(kernel.op, 0.0) + kernel.time_s
        calls[kernel.op] += kernel.repeats
    ranked = sorted(((op, s) for op, s in times_s.items() if s), key=lambda item: (-item[1], item[0]))
    if not ranked:
        return
    total_s, width = sum(times_s.values()), max(len(op) for op, _ in [("Top operators", 0), *ranked])
    yield f"{'Top operators':<{width + 2}}  {'kernels':>8}  {'time':>9}  {'share':>5}"
    for op, time_s in ranked[:_TOP_OPERATORS]:
        yield f"  {op:<{width}}  {calls[op]:>8}  {seconds(time_s):>9}  {percent(time_s / total_s):>5}"


def _doubts(estimate: Estimate) -> Iterator[str]:
    headline = f"{len(estimate.inaccurate_nodes)} of {len(estimate.rows('nodes'))} nodes are inaccurate"
    if not estimate.inaccurate_nodes:
        yield f"{headline}."
        return
    yield f"{headline} ({percent(estimate.inaccurate_share)} of the time):"
    causes = estimate.rows("caveats")
    # The graph's own order puts the first guess, which the later ones often follow from, on top.
    weightiest = set(sorted(causes, key=lambda cause: -cause.share)[:_TOP_CAUSES])
    for cause in filter(weightiest.__contains__, causes):
        others = f" and {len(cause.nodes) - 1} more" if len(cause.nodes) > 1 else ""
        yield f"  {cause.reason}: {cause.detail}"
        yield f"    {percent(cause.share)} of the time, in {cause.nodes[0]}{others}. Fix: {cause.fix}"
    if len(causes) > _TOP_CAUSES:
        yield f"  {len(causes) - _TOP_CAUSES} more causes are in `caveats` (on the command line, --json)."


def _notes(estimate: Estimate) -> Iterator[str]:
    return (f"Note: {note}" for note in further_notes(estimate))
