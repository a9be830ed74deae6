"""`costmodel size` and `costmodel pipeline`."""

from __future__ import annotations

import json
import os
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from costmodel.cli import common
from costmodel.cli.flag_groups import Given, with_option_flags
from costmodel.common.errors import OptionError

if TYPE_CHECKING:
    from costmodel.planning.pipelines import Part

Parts = Annotated[
    list[str],
    typer.Argument(
        help="Models in the order that they run: enc.onnx dec.onnx,past=1..99 unet.onnx,repeats=30."
    ),
]


@with_option_flags(without=("shapes", "values", "edits"))
def pipeline_command(
    parts: Parts,
    device: common.DeviceName,
    fallback: common.Fallback = None,
    place: common.Place = None,
    exact: Annotated[bool, typer.Option("--exact", help="Estimate every run of a part that grows.")] = False,
    as_json: common.AsJson = False,
    reports: common.Reports = None,
    *,
    options: Given,
) -> None:
    """Predict models that run one after another, some of them many times, and each one's share."""
    from costmodel.planning.pipelines import estimate_pipeline

    options |= common.with_fallback(device, fallback, place)
    result = estimate_pipeline(list(map(_part, parts)), **options, exact=exact)
    with common.then_written(result, reports):
        print(json.dumps(result.to_dict()) if as_json else result)


@with_option_flags(without=("edits",))
def size_command(
    parts: Parts,
    device: common.DeviceName,
    key: Annotated[
        str, typer.Option(help="The spec's key, such as memory_bandwidth_gb_s or peak_tflops.int8.")
    ],
    latency_s: Annotated[float | None, typer.Option(help="The limit on latency, in seconds.")] = None,
    runs_per_s: Annotated[float | None, typer.Option(help="The fewest runs a second.")] = None,
    fallback: common.Fallback = None,
    place: common.Place = None,
    output: Annotated[str | None, typer.Option("--output", "-o", help="Write the sized spec.")] = None,
    as_json: common.AsJson = False,
    *,
    options: Given,
) -> None:
    """Find the least of one key of a spec with which a model, or a pipeline of them, meets a limit."""
    from costmodel.hardware.spec_keys import spec_key
    from costmodel.planning.sizing import sized

    where = common.with_fallback(device, fallback, place)
    placed: Any = options | {"placement": where["placement"]}
    models = parts[0] if len(parts) == 1 and not _settings(parts[0])[1] else list(map(_part, parts))
    found = sized(models, where["device"], key, latency_s, runs_per_s, placed)
    spec = spec_key(found.hardware, key).device_in(found.hardware)
    with common.then_saved({output: spec.save}):
        if as_json:
            answer = {"key": key, "value": found.value, "spec": spec.to_dict()}
            print(json.dumps(answer | {"estimate": found.estimate.to_dict()}))
        else:
            print(f"{key} = {found.value:g} meets the limit:\n\n{found.estimate}")


def _settings(text: str) -> tuple[str, list[str]]:
    """A model, and the NAME=VALUE pairs after it. A file's own name may hold commas."""
    model, *pairs = [text] if os.path.exists(text) else re.split(r",(?=[^,=/\\]+=)", text)
    return model, pairs


def _part(text: str) -> Part:
    from costmodel.planning.pipelines import Part

    model, pairs = _settings(text)
    given = common.assignments("A part", pairs)
    repeats = common.whole_number("repeats", given.pop("repeats")) if "repeats" in given else None
    name, weights_of = given.pop("name", None), given.pop("weights_of", None)
    dims = {dimension: _sizes(dimension, sizes) for dimension, sizes in given.items()}
    return Part(model, repeats, name=name, dims=dims, weights_of=weights_of)


def _sizes(dimension: str, text: str) -> int | range:
    first, dots, last = text.partition("..")
    if not dots:
        return common.whole_number(dimension, text)
    sizes = range(common.whole_number(dimension, first), common.whole_number(dimension, last) + 1)
    if not sizes:
        raise OptionError(f"{dimension}={text} has no sizes. Write the smaller one first.")
    return sizes
