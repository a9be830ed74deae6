"""The config.pbtxt of a plan: the user's, or one made from the graph, set to run as the plan prices it."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from costmodel.common.errors import OptionError
from costmodel.estimator.options import read_options
from costmodel.ir.step import Value
from costmodel.serving.triton.backends import (
    BACKEND_OF_RUNTIME,
    PRECISION_MODES,
    PYTHON_RUNTIME,
    RECORDED_OPTIONS,
    RECORDED_THREADS,
    completed,
    is_compiled,
    thread_parameter,
)
from costmodel.serving.triton.config import Message, ModelConfig, config_of, schema
from costmodel.serving.triton.estimated_times import BatchLatency
from costmodel.serving.triton.signature import TRITON_TYPES

#: Launches bound only small batches, and each captured graph takes memory and loading time.
_LARGEST_CAPTURED = 16


class Choice(NamedTuple):
    max_batch_size: int
    queue_delay_s: float
    instances: int  # on each device


def starting_config(latency: BatchLatency, given: ModelConfig | None) -> ModelConfig:
    """The config that the search varies. It holds each option that changes how the model runs."""
    base = completed(given, latency.graph_batches()) if given else _from_graph(latency)
    asked, device = read_options(latency.options), latency.device
    configured = latency.execution_of(base)
    runtime = asked.runtime or configured.runtime or _usual_runtime(latency, base)
    message = copy.deepcopy(base.message)
    if runtime and runtime != configured.runtime:
        _set_runtime(message, base.backend, runtime)
    elif not (message.backend or message.platform):
        message.backend = base.backend
    if asked.dtype:
        _set_dtype(message, base.with_message(message).backend, asked.dtype, device.kind)
    for name in ("weight_dtype", "layout"):
        if value := getattr(asked, name):
            message.parameters[RECORDED_OPTIONS[name]].string_value = value
    config = base.with_message(message)
    # Left out, the count would be that of the server's cores, which need not be the one that is priced.
    if threads := latency.for_config(config).threads():
        message.parameters[thread_parameter(config)].string_value = str(threads)
    if device.kind == "gpu":
        _set_cuda_graphs(message, config, latency, is_new=given is None)
    return base.with_message(message)


def with_choice(base: ModelConfig, choice: Choice, on_cpu: bool, gpus: int) -> ModelConfig:
    """All else stays as in `base`, queue policies too. Its preferred sizes would undo the choice, and go."""
    message, largest = copy.deepcopy(base.message), choice.max_batch_size
    if base.max_batch_size:
        message.max_batch_size = largest
        message.dynamic_batching.SetInParent()
        message.dynamic_batching.ClearField("preferred_batch_size")
        message.dynamic_batching.max_queue_delay_microseconds = round(choice.queue_delay_s * 1e6)
        for sample in message.model_warmup:  # Triton would not load a larger one
            sample.batch_size = min(sample.batch_size, largest)
        if base.backend == "tensorrt" and message.optimization.cuda.graphs:
            _fit_graph_specs(message.optimization.cuda, largest)
    active = next((group for group in base.message.instance_group if not group.passive), None)
    message.ClearField("instance_group")
    group = message.instance_group.add()
    if active is not None:  # for its profile, host policy and the like
        group.CopyFrom(active)
    group.count, group.kind = choice.instances, "KIND_CPU" if on_cpu else "KIND_GPU"
    group.gpus[:] = [] if on_cpu else range(gpus)
    return base.with_message(message)


def requirements(config: ModelConfig, latency: BatchLatency) -> Iterator[str]:
    """What the figures assume of the model's file and of the requests, which no config can bring about."""
    execution = latency.execution_of(config)
    weights = execution.weight_dtype and f"{execution.weight_dtype} weights"
    form = ", ".join(filter(None, [execution.dtype, weights, execution.layout]))
    in_form = f" in {form}" if form else ""
    if config.backend == "tensorrt":
        sizes = f", for batches of 1 to {config.max_batch_size}" if config.max_batch_size else ""
        yield f"The tensorrt backend loads model.plan: build that engine{in_form}{sizes}, on this GPU."
    elif config.backend == "pytorch":
        file = PYTHON_RUNTIME if is_compiled(config) else "model.pt"
        yield f"The pytorch backend loads {file}, and no ONNX file: save the PyTorch model{in_form}."
    elif config.backend == "onnxruntime":
        is_converted = RECORDED_OPTIONS["dtype"] in config.message.parameters and execution.dtype != "float32"
        if latency.origin != "onnx" or is_converted or weights:
            yield f"The onnxruntime backend loads model.onnx: export the model{in_form}."
    elif not config.backend:
        yield f"No backend runs as the {execution.runtime} runtime does, so the config names none. Add one."
    if RECORDED_THREADS in config.message.parameters:
        yield f"The backend has no setting for threads: make the model use {execution.threads}."
    if config.has_variable_inputs:
        program = latency.for_config(config).program(1)
        shapes = ", ".join(f"{value.name} {list(value.tensor.shape)}" for value in program.inputs[:4])
        yield f"The figures are for requests that all have one shape: {shapes}."


def _usual_runtime(latency: BatchLatency, base: ModelConfig) -> str | None:
    """None for a backend that we do not model, which stays as it is."""
    if base.backend:
        return None
    loads_onnx = latency.origin == "onnx" and latency.device.kind in ("cpu", "gpu")
    return "onnxruntime" if loads_onnx else latency.estimate(1).runtime


def _set_runtime(message: Message, backend: str, runtime: str) -> None:
    accelerators = message.optimization.execution_accelerators
    if RECORDED_OPTIONS["runtime"] in message.parameters:
        del message.parameters[RECORDED_OPTIONS["runtime"]]
    if runtime not in BACKEND_OF_RUNTIME or backend not in ("", *BACKEND_OF_RUNTIME.values()):
        message.parameters[RECORDED_OPTIONS["runtime"]].string_value = runtime
        message.backend = message.backend or ("" if message.platform else backend)
    elif (backend, runtime) == ("onnxruntime", "tensorrt"):  # the same file goes on loading
        message.backend = backend
        accelerators.gpu_execution_accelerator.insert(0, accelerators.Accelerator(name="tensorrt"))
    else:
        if backend not in ("", BACKEND_OF_RUNTIME[runtime]):
            for name in ("default_model_filename", "cc_model_filenames"):
                message.ClearField(name)
        kept = [a for a in accelerators.gpu_execution_accelerator if a.name != "tensorrt"]
        if len(kept) < len(accelerators.gpu_execution_accelerator):
            _replace_all(accelerators.gpu_execution_accelerator, kept)
        message.backend, message.platform = BACKEND_OF_RUNTIME[runtime], ""
        message.runtime = PYTHON_RUNTIME if runtime == "pytorch-compile" else ""


def _set_dtype(message: Message, backend: str, dtype: str, device_kind: str) -> None:
    mode = next((mode for mode, meant in PRECISION_MODES.items() if meant == dtype), None)
    message.parameters[RECORDED_OPTIONS["dtype"]].string_value = dtype
    if backend != "onnxruntime" or device_kind != "gpu":
        return
    accelerators = message.optimization.execution_accelerators.gpu_execution_accelerator
    by_name = {accelerator.name: accelerator for accelerator in accelerators}
    if "tensorrt" in by_name:
        by_name["tensorrt"].parameters["precision_mode"] = mode or "FP32"
        if mode:
            del message.parameters[RECORDED_OPTIONS["dtype"]]
    elif dtype == "float32" or "cuda" in by_name:
        cuda = by_name["cuda"] if "cuda" in by_name else accelerators.add(name="cuda")
        cuda.parameters["use_tf32"] = str(int(dtype != "float32"))


def _set_cuda_graphs(message: Message, config: ModelConfig, latency: BatchLatency, is_new: bool) -> None:
    """A new config turns them on where they can be captured. A given one stays, unless the caller says."""
    asked = latency.cuda_graph
    if config.backend != "tensorrt":
        if asked is not None and asked != latency.execution_of(config).replays_every_run:
            raise OptionError(
                f"A plan cannot write cuda_graph={asked} for the {config.backend or 'chosen'} backend: only "
                "the tensorrt backend captures CUDA graphs for each batch size. Leave the option out."
            )
    elif asked is not None:
        message.optimization.cuda.graphs = asked
    elif (
        is_new
        and config.inputs
        and config.outputs
        and not latency.for_config(config).doubts([1]).inaccurate_nodes
    ):
        message.optimization.cuda.graphs = True


def _fit_graph_specs(cuda: Message, largest: int) -> None:
    """Unless sizes are listed, Triton captures only a lone request and a full batch."""
    if cuda.graph_spec:
        _replace_all(cuda.graph_spec, [spec for spec in cuda.graph_spec if spec.batch_size <= largest])
    else:
        for size in sorted({*range(1, min(largest, _LARGEST_CAPTURED) + 1), largest}):
            cuda.graph_spec.add(batch_size=size)


def _replace_all(repeated: Message, entries: list[Message]) -> None:
    copies = copy.deepcopy(entries)
    del repeated[:]
    repeated.extend(copies)


def _from_graph(latency: BatchLatency) -> ModelConfig:
    """Inputs and outputs are each listed at the sizes that are planned for, or left out if one cannot be."""
    batches = latency.takes_batches
    sample_batch = 3 if batches else 1
    program = latency.program(sample_batch)
    message = schema().ModelConfig(max_batch_size=sample_batch if batches else 0)
    for entries, values in ((message.input, program.inputs), (message.output, program.outputs)):
        if not all(_can_be_listed(value, sample_batch if batches else None) for value in values):
            break
        for value in dict.fromkeys(values):
            dims = value.tensor.shape[batches:]
            entry = entries.add(name=value.name, data_type=TRITON_TYPES[value.tensor.dtype])
            entry.dims.extend(dims or [1])
            if not dims:  # Triton has no scalars on the wire
                entry.reshape.SetInParent()
    # No name is written, so that the file loads from a folder of any name.
    return replace(config_of(message, "The planned config"), name=program.name)


def _can_be_listed(value: Value, batch: int | None) -> bool:
    shape = value.tensor.shape
    is_known = value.tensor.dtype in TRITON_TYPES and all(shape) and not value.guesses
    return is_known and (batch is None or shape[:1] == (batch,))
