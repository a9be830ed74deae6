"""`costmodel compare`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from costmodel.cli import common, measure
from costmodel.common.errors import OptionError

if TYPE_CHECKING:
    from costmodel.estimator.result import Estimate
    from costmodel.profiles.profile import Profile

_MEASURABLE = ("onnxruntime", "pytorch")


def command(
    model: Annotated[str, typer.Argument(help="An ONNX file, a zoo name, or a saved .json report.")],
    against: Annotated[
        Path | None,
        typer.Argument(help="Another tool's profile, or a saved .json report. Default: measure MODEL now."),
    ] = None,
    device: Annotated[
        str | None, typer.Option("--device", "-d", help="A catalog name or a spec file. Default: host.")
    ] = None,
    profile: Annotated[Path | None, typer.Option(help="The same as AGAINST.")] = None,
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
    runs: measure.Runs = None,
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
    running = {"inputs": inputs, "runs": runs, "provider": provider}
    reading: dict[str, Any] = {"span": span, "unit": unit}
    with measure.warnings_on_stderr():
        if (file := against or profile) is None:
            _refuse(reading, "a profile that is read from a file")
            pair = _measured_now(model, device or "host", binding, options, running | {"warmup": warmup})
        else:
            _refuse(running, "measuring now, without a profile")
            reference = _read(file, warmup=warmup, **reading)
            if Path(model).suffix.lower() == ".json":
                _refuse({"device": device} | binding | options, "a model, not to a saved report")
                pair = _read(Path(model)), reference
            else:
                pair = _estimated_like(reference, model, device or "host", binding | options), reference
        comparison = compare(*pair)
    with common.then_written(comparison, reports):
        print(json.dumps(comparison.to_dict()) if as_json else comparison)


def _refuse(options: dict[str, Any], applies_to: str) -> None:
    for name, value in options.items():
        if value not in (None, {}):
            flag = name.removesuffix("s") if isinstance(value, dict) else name.replace("_", "-")
            raise OptionError(f"--{flag} applies only to {applies_to}. Leave it out.")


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
    if isinstance(reference, Profile):
        known = {
            "runtime": reference.runtime if reference.runtime in RUNTIME_NAMES else None,
            "threads": reference.threads if spec.kind == "cpu" else None,
            "dtype": reference.dtype,
            "layout": reference.layout,
        }
        options = options | {name: value for name, value in known.items() if options[name] is None}
        input_shapes = {name: shape for name, shape in reference.shapes.items() if name in checked.inputs}
        if input_shapes and not (options["batch"] or options["dims"] or options["shapes"]):
            options["shapes"] = reference.shapes if reference.source == "measure" else input_shapes
    return Estimator(spec).estimate(checked, **options)


def _measured_now(
    model: str, device: str, binding: dict[str, Any], options: dict[str, Any], running: dict[str, Any]
) -> tuple[Estimate | Profile, Estimate | Profile]:
    """The estimate comes first, so that a wrong flag costs no run, and again with the real shapes."""
    from costmodel.estimator.engine import Estimator
    from costmodel.measuring.api import measure as run

    estimator = Estimator(device, **binding, **options)
    first = estimator.estimate(model)
    in_pytorch = first.runtime == "pytorch"
    on_gpu = all(spec["kind"] == "gpu" for spec in first.specs.values())
    if on_gpu and first.runtime not in _MEASURABLE:
        raise OptionError(
            f"{first.runtime} cannot be measured here. Give its profile as the second argument."
        )
    if in_pytorch:
        running |= {"device": "cuda" if on_gpu else "cpu", "dtype": first.dtype, "layout": first.layout}
    elif on_gpu:
        running["provider"] = running["provider"] or "cuda"
    running |= {
        "inputs": measure.read_inputs(running["inputs"]),
        "runtime": "pytorch" if in_pytorch else None,
    }
    profile = run(model, **binding, **running, threads=first.threads)
    return estimator.estimate(model, shapes=profile.shapes), profile
