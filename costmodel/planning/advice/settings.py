"""Changes of how the model is run: precision, runtime, CUDA graphs, layout, threads, batch and training."""

from collections.abc import Iterator

from costmodel.common.units import percent, plural, seconds, size
from costmodel.hardware.spec import Device
from costmodel.passes.training.options import Training
from costmodel.planning.advice.changes import ACCURACY, OTHER_JOB, Change, Subject, Trial

_GPU_RUNTIMES = {
    "tensorrt": "Build a TensorRT engine",
    "pytorch-compile": "Compile it with torch.compile",
    "onnxruntime": "Run it in onnxruntime",
    "pytorch": "Run it in eager PyTorch",
}
_RECOMPUTATIONS = {
    "none": "Recompute nothing",
    "selective": "Recompute only attention in the backward pass",
    "full": "Recompute each layer in the backward pass",
}
_TRAINING_RUNTIMES = ("pytorch", "pytorch-compile")
_WIDE = (None, "float32", "tf32")
_LARGER_BATCHES = (2, 4, 8, 16, 32, 64)
#: A batch or a length that is just past a multiple of one of these may spill into one more wave of tiles.
_ROUND_SIZES = (8, 16, 32, 64, 128)
_MOST_TRIMMED = 0.15
#: A GPU widens quantised weights again, so they gain only where reading them takes time.
_LEAST_MEMORY_BOUND = 0.05


def setting_changes(subject: Subject) -> Iterator[Change]:
    yield from _precisions(subject)
    estimate, device = subject.trial.estimate, subject.device
    yield from _training(estimate.training) if estimate.training else ()
    if estimate.runtime == "plain":
        return
    if device.kind == "gpu":
        is_training = bool(subject.trial.options.get("training"))
        for runtime, text in _GPU_RUNTIMES.items():
            if runtime != estimate.runtime and (runtime in _TRAINING_RUNTIMES or not is_training):
                yield Change("runtime", text, {"runtime": runtime}, _fewer_kernels)
        if estimate.cuda_graph is False and device.cuda_capability:
            yield Change("cuda graph", "Replay it as a CUDA graph", {"cuda_graph": True}, _no_waiting)
        if subject.program.has("Conv", "ConvTranspose"):
            other = "channels_first" if estimate.layout == "channels_last" else "channels_last"
            yield Change("layout", f"Keep images {other.replace('_', ' ')}", {"layout": other}, _other_layout)
    elif device.kind == "cpu":
        if estimate.runtime != "onnxruntime" and not subject.trial.options.get("training"):
            yield Change("runtime", _GPU_RUNTIMES["onnxruntime"], {"runtime": "onnxruntime"}, _fewer_kernels)
        if device.cores and estimate.threads and estimate.threads != device.cores:
            yield Change("threads", f"Use {device.cores} threads", {"threads": device.cores}, _more_threads)


def _precisions(subject: Subject) -> Iterator[Change]:
    estimate, device = subject.trial.estimate, subject.device
    wide = estimate.dtype in _WIDE and any(k.dtype in _WIDE and k.macs for k in estimate.rows("kernels"))
    is_training = bool(subject.trial.options.get("training"))
    if wide and estimate.tf32 != "all" and _has(device, "tf32"):
        yield Change("precision", "Allow TF32 in every product", {"dtype": "tf32"}, _narrower, ACCURACY)
    halves = [name for name in ("float16", "bfloat16") if _has(device, name) and device.kind != "cpu"]
    if halves and estimate.dtype in _WIDE:
        dtype = f"amp-{halves[-1]}" if is_training else halves[0]
        yield Change("precision", f"Compute in {dtype}", {"dtype": dtype}, _narrower, ACCURACY)
    if is_training or estimate.dtype in ("int8", "float8"):
        return
    for dtype in ("int8", "float8"):
        if _has(device, dtype):
            yield Change("8 bits", f"Quantise to {dtype}", {"dtype": dtype}, _narrower, ACCURACY)
    is_short = estimate.fits is False or estimate.near_memory_limit
    reads_weights = subject.trial.bound_share("memory") >= _LEAST_MEMORY_BOUND or device.kind != "gpu"
    for dtype in ("int8", "int4") if is_short or reads_weights else ():
        if estimate.weight_dtype not in (dtype, "int4"):
            text = f"Quantise only the weights, to {dtype}"
            yield Change("weights", text, {"weight_dtype": dtype}, _lighter, ACCURACY)


def _training(training: Training) -> Iterator[Change]:
    for recompute, text in _RECOMPUTATIONS.items():
        if recompute != training.recompute:
            yield Change("recompute", text, {"training": {"recompute": recompute}}, _recomputed)
    if not training.fused_optimizer:
        yield Change(
            "optimizer", "Use a fused optimiser", {"training": {"fused_optimizer": True}}, _one_update
        )


def _has(device: Device, dtype: str) -> bool:
    return device.peak(dtype, matrix=True).caveat is None


def larger_batches(batch: int) -> Iterator[Change]:
    for larger in (batch * factor for factor in _LARGER_BATCHES):
        yield Change("batch", f"Run batches of {larger:,}", {"batch": larger}, _fuller, OTHER_JOB)


def trimmed_sizes(subject: Subject, batch: int | None) -> Iterator[Change]:
    """Only a saving beyond the work that is left out counts, and that comes of tiles and waves."""
    for smaller in _round_below(batch or 0):
        text = f"Run batches of {smaller:,}, not {batch:,}"
        yield Change("wave", text, {"batch": smaller}, _spills, OTHER_JOB, topic="batch")
    for name, length in (subject.trial.options.get("dims") or {}).items():
        for smaller in _round_below(length) if length != batch else ():
            text, options = f"Keep {name} to {smaller:,}, not {length:,}", {"dims": {name: smaller}}
            yield Change(
                "wave", text, options, _spills, OTHER_JOB, (), name, False, 1 - (smaller / length) ** 2
            )


def _round_below(length: int) -> list[int]:
    below = {length - length % step for step in _ROUND_SIZES}
    return sorted(n for n in below if length * (1 - _MOST_TRIMMED) <= n < length)


def largest_saving(before: Trial, after: Trial) -> str:
    old, new = before.op_times_s, after.op_times_s
    op = max(old, key=lambda name: old[name] - new.get(name, 0.0))
    return f"The {op} nodes gain most: {seconds(old[op])} becomes {seconds(new.get(op, 0.0))}."


def _narrower(before: Trial, after: Trial) -> str:
    compute, memory = percent(before.bound_share("compute")), percent(before.bound_share("memory"))
    return f"Arithmetic bounds {compute} of the time and memory {memory}. {largest_saving(before, after)}"


def _lighter(before: Trial, after: Trial) -> str:
    old, new = size(before.estimate.weight_bytes), size(after.estimate.weight_bytes)
    memory = percent(before.bound_share("memory"))
    saving = largest_saving(before, after)
    return f"Memory bounds {memory} of the time, and {old} of weights become {new}. {saving}"


def _phase_s(trial: Trial, phase: str) -> str:
    return seconds((trial.estimate.time_by_phase_s or {}).get(phase, 0.0))


def _recomputed(before: Trial, after: Trial) -> str:
    old, new = (size(trial.estimate.peak_memory_bytes) for trial in (before, after))
    times = f"{_phase_s(after, 'recompute')} in place of {_phase_s(before, 'recompute')}"
    return f"Recomputing takes {times}, and the memory peak of {old} becomes {new}."


def _one_update(before: Trial, after: Trial) -> str:
    times = f"{_phase_s(after, 'optimizer')} in place of {_phase_s(before, 'optimizer')}"
    return f"One kernel reads and writes each parameter once, so the update takes {times}."


def _launches(trial: Trial) -> int:
    return sum(kernel.repeats for kernel in trial.estimate.rows("kernels"))


def _fewer_kernels(before: Trial, after: Trial) -> str:
    kernels = f"It runs {plural(_launches(after), 'kernel')} in place of {_launches(before):,}."
    old, new = (trial.estimate.time_by_bound_s.get("launch", 0.0) for trial in (before, after))
    if old - new > (before.estimate.latency_s - after.estimate.latency_s) / 2:
        return f"{kernels} Launching takes {seconds(new)} in place of {seconds(old)}."
    return f"{kernels} {largest_saving(before, after)}"


def _no_waiting(before: Trial, after: Trial) -> str:
    waiting_s = before.estimate.host_wait_s or 0.0
    return f"The GPU waits {seconds(waiting_s)} for the host to launch {plural(_launches(before), 'kernel')}."


def _other_layout(before: Trial, after: Trial) -> str:
    cause = "Tensor cores read channels last, so each convolution now transposes its images. "
    is_narrow = any(k.dtype != "float32" and k.macs for k in before.estimate.rows("kernels"))
    return cause * (is_narrow and after.estimate.layout == "channels_last") + largest_saving(before, after)


def _more_threads(before: Trial, after: Trial) -> str:
    used, compute = plural(before.estimate.threads or 1, "thread"), percent(before.bound_share("compute"))
    return f"It runs on {used}, and arithmetic bounds {compute} of the time."


def _fuller(before: Trial, after: Trial) -> str:
    launch, memory = percent(before.bound_share("launch")), percent(before.bound_share("memory"))
    return (
        f"Launches bound {launch} of the time and memory {memory}; a batch shares launches and weights. "
        f"An inference takes {seconds(after.cost_s)} in place of {seconds(before.cost_s)}, but waits for the "
        "whole batch."
    )


def _spills(before: Trial, after: Trial) -> str:
    work = 1 - after.estimate.flops / (before.estimate.flops or 1)
    time = 1 - after.estimate.latency_s / before.estimate.latency_s
    return (
        f"The last {percent(work)} of the work takes {percent(time)} of the time, as it starts tiles or a "
        f"wave that it does not fill. {largest_saving(before, after)}"
    )
