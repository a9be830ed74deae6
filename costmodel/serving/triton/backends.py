"""What Triton's backends make of a config: what they fill in, and how they run the model.

A setting that is read here becomes an option of `estimate`. Any other that could change a time is named in a
note, and so is a field that a later schema adds.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from costmodel.common.errors import FileError
from costmodel.estimator.options import Options
from costmodel.serving.triton.config import Message, ModelConfig
from costmodel.serving.triton.cuda_graphs import CudaGraphs, cuda_graphs_of

#: The runtime that each backend uses unless told otherwise.
_RUNTIME_OF_BACKEND = {"onnxruntime": "onnxruntime", "pytorch": "pytorch", "tensorrt": "tensorrt"}
BACKEND_OF_RUNTIME = {runtime: backend for backend, runtime in _RUNTIME_OF_BACKEND.items()}
BACKEND_OF_RUNTIME["pytorch-compile"] = "pytorch"
#: The pytorch backend's `runtime` that passes the model through torch.compile.
PYTHON_RUNTIME = "model.py"
PRECISION_MODES = {"FP32": None, "FP16": "float16", "BF16": "bfloat16", "INT8": "int8"}
#: Triton has no field for what the model's file was built with. A plan keeps it in parameters that
#: backends pass over.
RECORDED_OPTIONS = {name: f"costmodel.{name}" for name in ("runtime", "dtype", "weight_dtype", "layout")}
RECORDED_THREADS = "costmodel.threads"
_DEFAULT_MAX_BATCH_SIZE = 4
_GPU_ACCELERATOR = "optimization.execution_accelerators.gpu_execution_accelerator"
_MOST_NAMED = 20

#: The schedulers and the graph's signature model these, or they act only on loading, warm-up and metrics.
_ACCOUNTED_FOR = {
    *("name", "platform", "backend", "version_policy", "max_batch_size", "dynamic_batching", "batch_input"),
    *("response_cache", "model_transaction_policy", "default_model_filename", "cc_model_filenames"),
    *("metric_tags", "model_metrics", "model_warmup", "model_repository_agents"),
    *(f"instance_group.{name}" for name in ("name", "kind", "count", "gpus", "passive", "rate_limiter")),
    *(f"input.{name}" for name in ("format", "optional", "allow_ragged_batch")),
    *(f"{role}.{name}" for role in ("input", "output") for name in ("name", "data_type", "dims", "reshape")),
    "output.label_filename",
    "optimization.cuda.graph_spec",  # it does nothing without `graphs`
}
_SWITCHES_ON_BY_DEFAULT = ("optimization.input_pinned_memory", "optimization.output_pinned_memory")
#: TensorRT's options for caches, logs and dumps.
_BUILD_ONLY = ("_cache", "_dump_", "_log", "_ep_context_", "sequential_engine_build", "calibration_table")


def completed(config: ModelConfig, graph_batches: bool | None) -> ModelConfig:
    """The config after auto-complete. `graph_batches` is None where the model's graph is not known."""
    backend, lists_tensors = config.backend, bool(config.inputs or config.outputs)
    # The onnxruntime backend leaves a config alone that lists both inputs and outputs.
    is_whole = backend == "onnxruntime" and config.inputs and config.outputs
    if backend not in ("onnxruntime", "tensorrt", "tensorflow") or is_whole:
        return config
    message, added, notes = copy.deepcopy(config.message), [], []
    if not config.max_batch_size and not lists_tensors and graph_batches is not False:
        if graph_batches and backend != "tensorrt":
            message.max_batch_size = _DEFAULT_MAX_BATCH_SIZE
            added.append(f"max_batch_size: {_DEFAULT_MAX_BATCH_SIZE}")
        else:
            notes.append(
                "Each request runs alone here, but Triton's auto-complete batches a model that can take "
                "batches, up to a size that only its file tells. Set max_batch_size."
            )
    if message.max_batch_size > 1 and config.batching is None:
        message.dynamic_batching.SetInParent()
        added.append("dynamic_batching {}")
    if added:
        notes.append(
            f"Triton's auto-complete adds {' and '.join(added)} to this config. For a server started with "
            "--disable-auto-complete-config, pass auto_complete=False (--no-auto-complete)."
        )
    filled = config.with_message(message)
    return replace(filled, notes=(*filled.notes, *notes))


@dataclass(frozen=True)
class Execution:
    """What a config says about how its model runs. None where it says nothing."""

    backend: str = ""
    runtime: str | None = None
    dtype: str | None = None
    weight_dtype: str | None = None
    layout: str | None = None
    threads: int | None = None
    #: onnxruntime's providers replay one graph, of the only shape that the model takes.
    replays_every_run: bool = False
    unmodelled: tuple[str, ...] = ()

    def under(self, given: Options) -> Options:
        """The caller's options, with these where they leave one open."""
        stated = {name: value for name, value in self._stated() if not given.get(name)}
        return cast(Options, {**given, **stated})

    def notes(self, used: Mapping[str, Any]) -> list[str]:
        """Where the options that an estimate used are not what the config says."""
        notes = [
            f"The config sets {name} to {value}, but {used[name]} was asked for."
            for name, value in self._stated()
            if name != "runtime" and used[name] not in (None, value)
        ]
        if self.backend and used["runtime"] != self.runtime:
            why = "was asked for" if self.runtime else "stands in for it, as it is not modelled"
            notes.append(f"The config's backend is {self.backend}, but the {used['runtime']} runtime {why}.")
        return notes

    def _stated(self) -> list[tuple[str, Any]]:
        return [(name, value) for name in (*RECORDED_OPTIONS, "threads") if (value := getattr(self, name))]


def execution_of(config: ModelConfig, device_kind: str, is_float32: bool) -> tuple[Execution, CudaGraphs]:
    """`is_float32` says that the graph holds no narrower weights, which turning TF32 off must not widen."""
    unread, backend = _settings(config.message), config.backend
    found: dict[str, Any] = {"runtime": _RUNTIME_OF_BACKEND.get(backend)}
    if backend == "pytorch" and (is_compiled(config) or config.message.platform == "torch_aoti"):
        found["runtime"] = "pytorch-compile"
        unread.pop("runtime", None)
    found |= {name: v for name, key in RECORDED_OPTIONS.items() if (v := unread.pop(f"parameters.{key}", ""))}
    if device_kind == "cpu":
        key = thread_parameter(config)
        found["threads"] = _thread_count(config, key, unread.pop(f"parameters.{key}", "0"))
    if backend == "onnxruntime":
        if unread.get("parameters.execution_mode", "0") == "0":  # in sequence, so no threads between nodes
            unread.pop("parameters.execution_mode", None)
            unread.pop("parameters.inter_op_thread_count", None)
        if device_kind == "gpu":
            found |= _gpu_providers(config, unread, is_float32)
    graphs = CudaGraphs()
    if backend in ("tensorrt", "") and device_kind == "gpu":
        graphs = cuda_graphs_of(config, bool(unread.pop("optimization.cuda.graphs", "")))
    return Execution(backend, **found, unmodelled=_named(unread)), graphs


def unmodelled_settings(config: ModelConfig) -> tuple[str, ...]:
    """Of a model whose batch times are given, so that no setting can act on them."""
    return _named(_settings(config.message))


def is_compiled(config: ModelConfig) -> bool:
    return bool(config.message.runtime == PYTHON_RUNTIME)


def thread_parameter(config: ModelConfig) -> str:
    if config.backend == "pytorch":
        return "NUM_THREADS" if is_compiled(config) else "INTRA_OP_THREAD_COUNT"
    return "intra_op_thread_count" if config.backend == "onnxruntime" else RECORDED_THREADS


def _thread_count(config: ModelConfig, key: str, text: str) -> int | None:
    try:
        return max(0, int(text)) or None
    except ValueError:
        raise FileError(f"{config.source}: {key} is {text[:40]!r}. Give a whole number.") from None


def _gpu_providers(config: ModelConfig, unread: dict[str, str], is_float32: bool) -> dict[str, Any]:
    found: dict[str, Any] = {}
    tensorrt, cuda = f"{_GPU_ACCELERATOR}.tensorrt", f"{_GPU_ACCELERATOR}.cuda"
    unread.pop(cuda, None)
    graph_switch = f"{cuda}.enable_cuda_graph"
    if unread.pop(tensorrt, None) is not None:
        mode = unread.pop(f"{tensorrt}.precision_mode", "FP32")
        if mode.upper() not in PRECISION_MODES:
            raise FileError(
                f"{config.source}: precision_mode is {mode[:40]!r}. Use one of {', '.join(PRECISION_MODES)}."
            )
        dtype, graph_switch = PRECISION_MODES[mode.upper()], f"{tensorrt}.trt_cuda_graph_enable"
        found |= {"runtime": "tensorrt"} | ({"dtype": dtype} if dtype else {})
        for path in [path for path in unread if path.startswith(tensorrt)]:
            if any(word in path for word in _BUILD_ONLY):
                del unread[path]
    elif is_float32 and _is_off(unread.pop(f"{cuda}.use_tf32", "1")):
        found["dtype"] = "float32"
    has_one_shape = config.max_batch_size <= 1 and not config.has_variable_inputs
    if has_one_shape or _is_off(unread.get(graph_switch, "0")):
        found["replays_every_run"] = not _is_off(unread.pop(graph_switch, "0"))
    return found


def _is_off(text: str) -> bool:
    return text.casefold() in ("0", "false", "off")


def _named(settings: Mapping[str, str]) -> tuple[str, ...]:
    named = sorted(f"{path} = {value[:40]}" if value else path for path, value in settings.items())
    more = len(named) - _MOST_NAMED
    return (*named[:_MOST_NAMED], *[f"and {more} more"] * (more > 0))


def _settings(message: Message) -> dict[str, str]:
    """Each setting that nothing else accounts for and that is not at its default, by its dotted path."""
    return dict(_leaves(message, ""))


def _leaves(message: Message, prefix: str) -> Iterator[tuple[str, str]]:
    for field, value in message.ListFields():
        path = prefix + field.name
        if path in _ACCOUNTED_FOR:
            continue
        if path in _SWITCHES_ON_BY_DEFAULT:
            yield from [] if value.enable else [(f"{path}.enable", "false")]
        elif path == "parameters":
            yield from ((f"{path}.{key}", entry.string_value) for key, entry in value.items())
        elif path.endswith("_execution_accelerator"):
            for accelerator in value:
                yield f"{path}.{accelerator.name}", ""
                yield from ((f"{path}.{accelerator.name}.{k}", v) for k, v in accelerator.parameters.items())
        elif path == "instance_group.secondary_devices" or path == "batch_output":
            yield path, ""
        elif field.message_type and not isinstance(value, Mapping):
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _leaves(inner, f"{path}.")
        else:
            known = field.enum_type and field.enum_type.values_by_number.get(value)
            yield path, known.name if known else str(value).lower() if value is True else str(value)
