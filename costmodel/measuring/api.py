"""`measure`: run a graph for real."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from costmodel.common.errors import OptionError, UnknownOptionError, check_choice, suggest
from costmodel.common.limits import MAX_MEASURED_THREADS
from costmodel.estimator.options import Options, whole
from costmodel.measuring.cpu_facts import cpu_facts
from costmodel.measuring.onnxruntime.timing import measure_onnxruntime
from costmodel.measuring.this_machine import usable_processors
from costmodel.profiles.profile import MeasurementWarning, Profile


def measure(
    graph: Any,
    *,
    dims: Mapping[str, int] | None = None,
    batch: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    values: Mapping[str, Any] | None = None,
    outputs: Sequence[Hashable] | None = None,
    inputs: Mapping[str, Any] | None = None,
    threads: int | None = None,
    warmup: int | None = None,
    runs: int | None = None,
    seed: int = 0,
    ranges: bool = False,
    provider: str | None = None,
    runtime: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    **unknown: Any,
) -> Profile:
    """Run `graph` and time it, end to end and kernel by kernel. docs/measuring.md lists the options.

    It runs in onnxruntime, unless `runtime` is "pytorch", `graph` is a module, or `device` is a CUDA card.
    """
    for name in unknown:
        raise UnknownOptionError(f"measure has no option {name!r}. {_remedy(name)}")
    counts = {"threads": (threads, 1), "runs": (runs, 1), "warmup": (warmup, 0), "seed": (seed, 0)}
    shared: dict[str, Any] = {
        name: whole(name, *count) for name, count in counts.items() if count[0] is not None
    }
    if shared.get("threads", 1) > MAX_MEASURED_THREADS:
        raise OptionError(f"threads={threads} is past the limit of {MAX_MEASURED_THREADS} for measuring.")
    shared |= _given(dims=dims, batch=batch, shapes=shapes, values=values, outputs=outputs)
    for_onnxruntime = _given(inputs=inputs, ranges=ranges or None, provider=provider)
    for_pytorch = _given(dtype=dtype, layout=layout, example_args=example_args, example_kwargs=example_kwargs)

    place = "cpu" if device is None else str(device).strip().lower()
    if runtime is None:
        runtime = "pytorch" if hasattr(graph, "forward") or place.startswith("cuda") else "onnxruntime"
    if check_choice("runtime to measure in", runtime, ("onnxruntime", "pytorch")) == "pytorch":
        from costmodel.measuring.pytorch.timing import measure_torch

        _refuse(for_onnxruntime, "onnxruntime")
        profile, doubts = measure_torch(graph, device=place, **shared, **for_pytorch)
    elif place == "cpu":
        _refuse(for_pytorch, "pytorch")
        profile, doubts = measure_onnxruntime(graph, **shared, **for_onnxruntime)
    else:
        raise OptionError(
            f"measure runs on this machine, and onnxruntime takes provider= rather than device={device!r}."
        )
    if (profile.threads or 0) > (processors := usable_processors()):
        doubts.append(
            f"{profile.threads} threads shared this machine's {processors} processor(s), so the times are "
            f"not those of {profile.threads} cores. Measure with threads={processors} or fewer."
        )
    if place == "cpu" and (runtime == "pytorch" or profile.device_name == "cpu"):
        profile.cpu = cpu_facts()
    profile.notes = (*doubts, *profile.notes)
    for doubt in doubts:
        warnings.warn(doubt, MeasurementWarning, stacklevel=2)
    return profile


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _refuse(options: Mapping[str, Any], runtime: str) -> None:
    for name in options:
        raise OptionError(f"{name} applies only to measuring with runtime={runtime!r}. Leave it out.")


def _remedy(option: str) -> str:
    if option in Options.__annotations__:
        return "It is a what-if for `estimate`; a model is measured as it is."
    return suggest(option, measure.__kwdefaults__ or ())
