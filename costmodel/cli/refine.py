"""`costmodel refine`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from costmodel.cli import common, measure
from costmodel.cli.compare import given_pair, measured_now, refuse
from costmodel.common.errors import OptionError


def command(
    models: Annotated[
        list[str], typer.Argument(help="ONNX files or zoo names. Three or more check the result.")
    ],
    device: common.DeviceName,
    output: Annotated[Path, typer.Option("--output", "-o", help="Write the refined spec here.")],
    profiles: Annotated[
        list[str] | None,
        typer.Option(
            "--profile", help="A profile for each model, in their order. Default: measure them now."
        ),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The refined device's name. Default: the same.")] = None,
    batch: common.Batch = None,
    dims: common.Dims = None,
    shapes: common.Shapes = None,
    values: common.Values = None,
    dtype: common.Dtype = None,
    weight_dtype: common.WeightDtype = None,
    runtime: common.RuntimeName = None,
    threads: common.Threads = None,
    layout: common.Layout = None,
    cuda_graph: common.CudaGraph = None,
    runs: Annotated[
        int | None, typer.Option(help="Runs to time, or those in a file that does not mark them.")
    ] = None,
    provider: measure.Provider = None,
    warmup: measure.Warmup = None,
    span: measure.Span = None,
    unit: measure.Unit = None,
    as_json: common.AsJson = False,
) -> None:
    """Adjust a spec to measurements of some models, so that it is right for others too."""
    from costmodel.calibration.refining.api import refine
    from costmodel.profiles.side_by_side import compare

    binding = common.binding_options(batch, dims, shapes, values)
    options = {"dtype": dtype, "weight_dtype": weight_dtype, "runtime": runtime, "threads": threads}
    options |= {"layout": layout}
    reading, counts = {"span": span, "unit": unit}, {"runs": runs, "warmup": warmup}
    with measure.warnings_on_stderr():
        if not profiles:
            refuse(reading | {"cuda_graph": cuda_graph}, "a profile that is read from a file")
            running = {"inputs": None, "provider": provider, **counts}
            pairs = [measured_now(model, device, binding, options, dict(running)) for model in models]
        elif len(profiles) == len(models):
            refuse({"provider": provider}, "measuring now, without a profile")
            settings = binding | options | {"cuda_graph": cuda_graph}
            given = zip(models, profiles, strict=True)
            pairs = [given_pair(model, file, device, settings, reading | counts) for model, file in given]
        else:
            raise OptionError(
                f"There are {len(models)} model(s) and {len(profiles)} profile(s). Give --profile once for "
                "each model, in their order; name a model again for another profile of it."
            )
        spec = refine(device, [compare(*pair) for pair in pairs], name=name)
    with common.then_saved({str(output): spec.save}):
        print(json.dumps(spec.to_dict(), indent=2) if as_json else spec.refined)
