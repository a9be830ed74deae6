"""What TensorRT's trtexec writes: --exportProfile, --exportTimes, and the table of --dumpProfile.

trt-engine-explorer saves `X.profile.metadata.json` (end-to-end time, GPU, input shapes) and `X.graph.json`
(layer types and shapes) beside `X.profile.json`. Both are used where they are there.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from costmodel.common.errors import FileError
from costmodel.common.files import read_text
from costmodel.common.limits import MAX_PROFILE_BYTES
from costmodel.estimator.kernel_tables import UNKNOWN_OP
from costmodel.ir.tensor import Shape
from costmodel.profiles.kernel_names import family, fused_names, op_in
from costmodel.profiles.kernel_times import Run, TimedKernel, kernel_table
from costmodel.profiles.profile import Profile
from costmodel.profiles.readers.events import (
    MILLISECOND,
    duration,
    main_precision,
    profile_name,
    profile_of_runs,
)

_FACTS: dict[str, Any] = {"source": "trtexec", "runtime": "tensorrt"}
_INSERTED = {"Reformatting CopyNode": "Reformat", "reshape_before_": "Shuffle", "reshape_after_": "Shuffle"}
_LAYER_OPS = {"Convolution": "Conv", "Deconvolution": "ConvTranspose", "SoftMax": "Softmax", "Padding": "Pad"}
_TYPES = {"fp32": "float", "bf16": "bfloat16", "fp16": "float16", "half": "float16", "int8": "int8"}
#: The summary lists minimum, maximum, mean, median and a percentile.
_MEDIAN = 3
_LOG_HEADER = re.compile(r"=== Profile \((\d+) iterations ?\) ===")
#: On one line from version 8 on; before, a figure a line.
_LOG_MEDIAN = re.compile(
    r"GPU Compute(?: Time: .{0,200}?|\s(?:.{0,100}\n){1,6}?.{0,40}?)median(?: =|:) ([\d.e+-]+) ms"
)
#: Warnings and verbose lines, which can fall between a table's rows.
_LOG_ASIDE = re.compile(r"(\[[^\]]*\] )?\[[WEV]\]")
_LOG_PREFIX = re.compile(r"^\[[^\]]*\] \[I\]")
_NUMBER = re.compile(r"\d+(\.\d+)?(e[-+]?\d+)?")


def read(file: Path, document: Any, warmup: int | None) -> Profile | None:
    """None if `document` is not one of trtexec's."""
    if isinstance(document, dict):
        if "Layers" in document:
            raise FileError(
                f"{file} describes a TensorRT engine's layers and holds no timings. "
                "Give the file that trtexec --exportProfile wrote, which usually ends in .profile.json."
            )
        if "performance_summary" not in document:
            return None
        layers = _beside(file, ".metadata.json", ".json")
        timed = file.with_name(file.name.replace(".metadata.json", ".json"))
        return _with_summary(_layer_profile(timed, layers or []), document)
    keys = {key for entry in document[:2] for key in entry}
    if "computeMs" in keys:
        runs = [Run(duration(entry["computeMs"], "a run") * MILLISECOND, []) for entry in document]
        return profile_of_runs(file, runs, warmup or 0, **_FACTS)
    if keys & {"averageMs", "timeMs"}:
        summary = _beside(file, ".json", ".metadata.json")
        profile = _layer_profile(file, document)
        return _with_summary(profile, summary) if summary else profile
    return None


def recognises_log(text: str) -> bool:
    return bool(_LOG_HEADER.search(text) or _LOG_MEDIAN.search(text))


def read_log(file: Path, text: str) -> Profile:
    medians_ms, (_, *tables) = _LOG_MEDIAN.findall(text), _LOG_HEADER.split(text)
    if len(medians_ms) > 1 or len(tables) > 2:
        raise FileError(f"{file} holds the logs of several runs of trtexec. Keep one to a file.")
    return Profile(
        name=profile_name(file),
        kernels=kernel_table(_logged_layers(int(tables[0]), tables[1]) if tables else []),
        latency_s=duration(medians_ms[0], "GPU Compute Time") * MILLISECOND if medians_ms else None,
        notes=() if tables else ("The log has no table of layers; trtexec --dumpProfile prints one.",),
        **_FACTS,
    )


def _logged_layers(iterations: int, table: str) -> Iterator[TimedKernel]:
    lines = (_LOG_PREFIX.sub("", line).strip() for line in table.splitlines() if not _LOG_ASIDE.match(line))
    header, *rows = filter(None, lines)
    name_first, numbers = header.startswith("Layer"), 4 if "Median" in header else 3
    for row in rows:
        cells = row.rsplit(None, numbers) if name_first else row.split(None, numbers)
        name = cells.pop(0 if name_first else -1)
        if name == "Total":
            return
        if len(cells) != numbers or not all(map(_NUMBER.fullmatch, cells)):
            raise ValueError(f"the row {row[:60]!r} does not fit the table's header")
        total, average = cells[:2]
        # Whichever has lost less to rounding: version 7 prints an average of 4 us as 0.00 ms.
        from_total = _last_digit(total) < _last_digit(average) * iterations
        yield _kernel(name, float(total) / iterations if from_total else average)
    raise ValueError("the layer table has no Total row")


def _last_digit(number: str) -> float:
    return 10.0 ** -len(number.partition(".")[2])


def _beside(file: Path, ending: str, other_ending: str) -> Any:
    other = file.with_name(file.name.removesuffix(ending) + other_ending)
    if not file.name.endswith(ending) or not other.is_file():
        return None
    try:
        return json.loads(read_text(other, MAX_PROFILE_BYTES))
    except ValueError as error:
        raise FileError(f"{other}, which belongs to {file.name}, is damaged ({error}). Remove it.") from error


def _layer_profile(file: Path, entries: list[dict[str, Any]]) -> Profile:
    count = next((entry["count"] for entry in entries if "count" in entry), None)
    engine = _beside(file, ".profile.json", ".graph.json") or {}
    layers = {layer["Name"]: layer for layer in engine.get("Layers", ()) if isinstance(layer, dict)}
    kernels = []
    for entry in entries:
        if set(entry) != {"count"}:
            if "averageMs" not in entry and not count:
                raise ValueError("timeMs is the sum over all runs, and their count is missing")
            time_ms = entry["averageMs"] if "averageMs" in entry else entry["timeMs"] / count
            kernel = _kernel(str(entry["name"]), time_ms)
            kernels.append(_with_layer(kernel, layers[kernel.name]) if kernel.name in layers else kernel)
    notes = ("trtexec times each layer apart, so their sum can exceed the end-to-end time.",)
    precision = main_precision(
        (each.op, _input_type(layers.get(each.name, {})), each.time_s) for each in kernels
    )
    return Profile(
        name=profile_name(file), kernels=kernel_table(kernels), precision=precision, notes=notes, **_FACTS
    )


def _input_type(layer: dict[str, Any]) -> str:
    """From a description such as "Channel major FP16 format where channel % 8 == 0"."""
    described = next((str(operand.get("Format/Datatype")) for operand in layer.get("Inputs", ())), "").lower()
    return next((name for word, name in _TYPES.items() if word in described), "")


def _kernel(name: str, time_ms: Any) -> TimedKernel:
    time_s = duration(time_ms, f"layer {name!r}") * MILLISECOND
    for start, op in _INSERTED.items():
        if name.startswith(start):
            return TimedKernel(name, time_s, op, inserted=True, device="gpu")
    return TimedKernel(name, time_s, op_in(name), fused_names(name), device="gpu")


def _with_layer(kernel: TimedKernel, layer: dict[str, Any]) -> TimedKernel:
    kind = str(layer.get("ParameterType", layer.get("LayerType", UNKNOWN_OP)))
    # Newer versions list the ONNX nodes, which the names of compiled layers do not show.
    listed = tuple(re.findall(r"\[ONNX Layer: (.{0,1000}?)\]", layer.get("Metadata", "")))
    return replace(
        kernel,
        # Exporters name the transposes round a convolution after it.
        op=_LAYER_OPS.get(kind, kind) if family(kernel.op) in (UNKNOWN_OP, "conv") else kernel.op,
        nodes=listed or kernel.nodes,
        input_shapes=tuple(_sizes(operand["Dimensions"]) for operand in layer.get("Inputs", ())),
        output_shapes=tuple(_sizes(operand["Dimensions"]) for operand in layer.get("Outputs", ())),
        outputs=tuple(str(operand["Name"]) for operand in layer.get("Outputs", ())),
        kernel_shape=_sizes(layer.get("Kernel", layer.get("WindowSize", ()))),
        strides=_sizes(layer.get("Stride", ())),
        pads=_sizes([*layer.get("PrePadding", ()), *layer.get("PostPadding", ())]),
        dilations=_sizes(layer.get("Dilation", ())),
    )


def _sizes(listed: Any) -> Shape:
    return tuple(map(int, listed))


def _with_summary(profile: Profile, summary: dict[str, Any]) -> Profile:
    time_ms = summary["performance_summary"]["GPU Compute Time"][_MEDIAN]
    profile.latency_s = duration(time_ms, "GPU Compute Time") * MILLISECOND
    profile.device_name = summary.get("device_information", {}).get("Selected Device")
    shapes = summary.get("inference_options", {}).get("Input inference shape", "")
    profile.shapes = {
        name: _sizes(sizes.split("x")) for name, sizes in re.findall(r"(?:^|,)([^,=]+)=([\dx]+)", shapes)
    }
    profile.notes += ("The end-to-end time is the median GPU compute time in the metadata file.",)
    return profile
