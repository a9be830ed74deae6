"""Triton's backends, and the runtimes that stand for them."""

from typing import NamedTuple

from costmodel.estimator.options import Options
from costmodel.serving.triton.config import ModelConfig

#: The first runtime of each is the one that the backend picks.
_RUNTIMES = {
    "onnxruntime": ("onnxruntime",),
    "pytorch": ("pytorch", "pytorch-compile"),
    "tensorrt": ("tensorrt",),
}
_PRECISION_MODES = {"FP16": "float16", "INT8": "int8"}


class Execution(NamedTuple):
    """What a config says about how its model runs. None where it says nothing that we model."""

    backend: str
    runtime: str | None
    dtype: str | None
    threads: int | None

    def under(self, given: Options) -> Options:
        """The caller's options, with these where they leave one open."""
        return {
            **given,
            "runtime": given.get("runtime") or self.runtime,
            "dtype": given.get("dtype") or self.dtype,
            "threads": given.get("threads") or self.threads,
        }

    def notes(self, runtime_used: str) -> list[str]:
        if not self.backend or runtime_used in _RUNTIMES.get(self.runtime or "", ()):
            return []
        why = "was asked for" if self.runtime else "stands in for it, as it is not modelled"
        return [f"The config's backend is {self.backend}, but the {runtime_used} runtime {why}."]


def execution_of(config: ModelConfig, device_kind: str) -> Execution:
    backend, message = config.backend, config.message
    if backend != "onnxruntime":
        return Execution(backend, _RUNTIMES.get(backend, [None])[0], None, None)
    if device_kind == "cpu":
        setting = message.parameters.get("intra_op_thread_count")
        count = setting.string_value.strip() if setting else ""
        return Execution(backend, backend, None, (int(count[:9]) or None) if count.isdecimal() else None)
    for accelerator in message.optimization.execution_accelerators.gpu_execution_accelerator:
        if accelerator.name == "tensorrt":
            mode = accelerator.parameters.get("precision_mode", "")
            return Execution(backend, "tensorrt", _PRECISION_MODES.get(mode.upper()), None)
    return Execution(backend, backend, None, None)


def backend_of(runtime: str) -> str:
    """Empty for a runtime that no backend runs."""
    return next((backend for backend, runtimes in _RUNTIMES.items() if runtime in runtimes), "")
