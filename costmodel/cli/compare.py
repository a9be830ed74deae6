"""`costmodel compare`."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from costmodel.cli import common, measure
from costmodel.common.errors import CostModelError, OptionError

if TYPE_CHECKING:
    from costmodel.estimator.result import Estimate
    from costmodel.profiles.profile import Profile

_MEASURABLE = ("onnxruntime", "pytorch")
_MODEL_SUFFIXES = (".onnx", ".graphml")
_RESULT_SUFFIXES = (".json", ".csv", ".tsv", ".gz", ".txt", ".log")


def command(
    model: Annotated[
        str, typer.Argument(help="An ONNX file, a zoo name, a saved .json report or a profile.")
    ],
    against: Annotated[
        str | None,
        typer.Argument(
            help="The baseline: a profile, a saved report or a model. Default: measure MODEL now."
        ),
    ] = None,
    device: Annotated[
        str | None, typer.Option("--device", "-d", help="A catalog name or a spec file. Default: host.")
    ] = None,
    profile: Annotated[str | None, typer.Option(help="The same as AGAINST.")] = None,
    batch: common.Batch = None,
    dims: common.Dims = None,
    shapes: common.Shapes = None,
    values: common.Values = None,
    dtype: common.Dtype = None,
    weight_dtype: common.WeightDtype = None,
    runtime: common.RuntimeName = None,
    threads: common.Threads = None,
    layout: common.Layout = None,
    inputs: measure.Inputs = None,
    runs: Annotated[
        int | None, typer.Option(help="Runs to time, or those in a file that does not mark them.")
    ] = None,
    provider: measure.Provider = None,
    warmup: measure.Warmup = None,
    span: measure.Span = None,
    unit: measure.Unit = None,
    as_json: common.AsJson = False,
    reports: common.Reports = None,
) -> None:
    """Set an estimate beside a measurement, or beside another estimate."""
    from costmodel.profiles.side_by_side import compare

    if against and profile:
        raise OptionError("Give the profile once: as the second argument, or with --profile.")
    binding = common.binding_options(batch, dims, shapes, values)
    options = {
        "dtype": dtype,
        "weight_dtype": weight_dtype,
        "runtime": runtime,
        "threads": threads,
        "layout": layout,
    }
    running = {"inputs": inputs, "provider": provider}
    reading, counts = {"span": span, "unit": unit}, {"runs": runs, "warmup": warmup}
    with measure.warnings_on_stderr():
        if (baseline := against or profile) is None:
            refuse(reading, "a profile that is read from a file")
            pair = measured_now(model, device or "host", binding, options, running | counts)
        else:
            refuse(running, "measuring now, without a profile")
            pair = given_pair(model, baseline, device, binding | options, reading | counts)
        comparison = compare(*pair)
    with common.then_written(comparison, reports):
        print(json.dumps(comparison.to_dict()) if as_json else comparison)


def refuse(options: dict[str, Any], applies_to: str) -> None:
    for name, value in options.items():
        if value not in (None, {}):
            flag = name.removesuffix("s") if isinstance(value, dict) else name.replace("_", "-")
            raise OptionError(f"--{flag} applies only to {applies_to}. Leave it out.")


def given_pair(
    first: str, second: str, device: str | None, options: dict[str, Any], reading: dict[str, Any]
) -> tuple[Estimate | Profile, Estimate | Profile]:
    """Each is a model, which is estimated, or a result, which is read."""
    from costmodel.estimator.engine import Estimator

    first_is_model = Path(first).suffix.lower() not in _RESULT_SUFFIXES
    suffix = Path(second).suffix.lower()
    second_is_model = suffix in _MODEL_SUFFIXES or not (suffix in _RESULT_SUFFIXES or Path(second).exists())
    if first_is_model and second_is_model:
        refuse(reading, "timings, not to two estimates")
        estimator = Estimator(device or "host", **options)
        return estimator.estimate(first), estimator.estimate(second)
    if first_is_model or second_is_model:
        model, file = (first, second) if first_is_model else (second, first)
        result = _read(Path(file), **reading)
        estimate = _estimated_like(result, model, device or "host", options)
        return (estimate, result) if first_is_model else (result, estimate)
    refuse({"device": device} | options, "a model, not to a saved report or a profile")
    return _read(Path(first), **reading), _read(Path(second), **reading)


def _read(file: Path, **options: Any) -> Estimate | Profile:
    from costmodel.estimator.result import Estimate
    from costmodel.profiles.profile import Profile
    from costmodel.profiles.readers import SavedReportError, read_profile
    from costmodel.reports.saved import read_report

    try:
        return read_profile(file, **options)
    except SavedReportError:
        saved = read_report(file)
    if not isinstance(saved, Estimate | Profile):
        raise OptionError(
            f"{file} is not the report of an estimate or a measurement, so it cannot be compared."
        )
    return saved


def _estimated_like(
    reference: Estimate | Profile, model: str, device: str, options: dict[str, Any]
) -> Estimate:
    """What no flag says is taken from a measurement: its runtime, threads and shapes."""
    from costmodel.estimator.engine import Estimator
    from costmodel.estimator.sources import checked_graph_of
    from costmodel.hardware.catalog import device as device_named
    from costmodel.profiles.profile import Profile
    from costmodel.runtimes.registry import RUNTIME_NAMES

    spec, checked = device_named(device), checked_graph_of(model)
    sized = options["batch"] or options["dims"] or options["shapes"]
    if isinstance(reference, Profile):
        known = {
            "runtime": reference.runtime if reference.runtime in RUNTIME_NAMES else None,
            "threads": reference.threads if spec.kind == "cpu" else None,
            "dtype": reference.dtype,
            "layout": reference.layout,
        }
        options = options | {name: value for name, value in known.items() if options[name] is None}
        input_shapes = {name: shape for name, shape in reference.shapes.items() if name in checked.inputs}
        if input_shapes and not sized:
            options["shapes"] = input_shapes
    estimator = Estimator(spec, **options)
    estimate = estimator.estimate(checked)
    if isinstance(reference, Profile) and reference.source == "measure" and not sized:
        return _with_real_shapes(estimate, reference, partial(estimator.estimate, checked))
    return estimate


def _with_real_shapes(estimate: Estimate, profile: Profile, again: Callable[..., Estimate]) -> Estimate:
    """Sizes that depend on data, as the run found them. Where those do not fit, `compare` says so."""
    from costmodel.profiles.differences import model_facts

    if estimate.inaccurate_nodes and profile.operators in ({}, model_facts(estimate).operators):
        with suppress(CostModelError):
            return again(shapes=profile.shapes)
    return estimate


def measured_now(
    model: str, device: str, binding: dict[str, Any], options: dict[str, Any], running: dict[str, Any]
) -> tuple[Estimate | Profile, Estimate | Profile]:
    """The estimate comes first, so that a wrong flag costs no run, and again with the real shapes."""
    from costmodel.estimator.engine import Estimator
    from costmodel.measuring.api import measure as run
    from costmodel.measuring.this_machine import usable_processors

    estimator = Estimator(device, **binding, **options)
    first = estimator.estimate(model)
    if options["threads"] is None and (first.threads or 0) > (processors := usable_processors()):
        warnings.warn(
            f"{first.device_name} has {first.threads} threads and this machine {processors}, so both the "
            f"estimate and the run use {processors}. The error tells of the estimate only on that device.",
            stacklevel=1,
        )
        options = options | {"threads": processors}
        estimator = Estimator(device, **binding, **options)
        first = estimator.estimate(model)
    in_pytorch = first.runtime == "pytorch"
    on_gpu = all(spec["kind"] == "gpu" for spec in first.specs.values())
    if on_gpu and first.runtime not in _MEASURABLE:
        raise OptionError(
            f"{first.runtime} cannot be measured here. Give its profile as the second argument."
        )
    if in_pytorch:
        running |= {"device": "cuda" if on_gpu else "cpu", "dtype": options["dtype"], "layout": first.layout}
    elif on_gpu:
        running["provider"] = running["provider"] or "cuda"
    running |= {
        "inputs": measure.read_inputs(running["inputs"]),
        "runtime": "pytorch" if in_pytorch else None,
    }
    profile = run(model, **binding, **running, threads=first.threads)
    return _with_real_shapes(first, profile, partial(estimator.estimate, model)), profile
