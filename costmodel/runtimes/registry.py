"""Runtimes by name."""

from functools import cache
from pkgutil import resolve_name
from typing import Any

from costmodel.hardware.spec import Device
from costmodel.runtimes.runtime import Runtime

#: Each is imported on first use, as a command needs only one of them.
_HOMES = {
    "plain": "runtime:PLAIN",
    "onnxruntime": "onnxruntime.pipeline:ONNXRUNTIME",
    "pytorch": "pytorch:EAGER",
    "pytorch-compile": "pytorch:COMPILED",
    "megatron": "megatron:MEGATRON",
    "tensorrt": "tensorrt:TENSORRT",
    "vllm": "engines.lowering:VLLM",
    "vllm-v0": "engines.lowering:VLLM_V0",
    "sglang": "engines.lowering:SGLANG",
    "tensorrt-llm": "engines.lowering:TENSORRT_LLM",
    "ncnn": "ncnn:NCNN",
    "aot": "accelerator.compiler:AHEAD_OF_TIME",
}
RUNTIME_NAMES = tuple(_HOMES)
_DEFAULTS = {"cpu": "onnxruntime", "gpu": "pytorch", "accelerator": "aot"}


def default_runtime(device: Device) -> str:
    return _DEFAULTS[device.kind]


@cache
def runtime_named(name: str) -> Runtime[Any]:
    runtime: Runtime[Any] = resolve_name(f"costmodel.runtimes.{_HOMES[name]}")
    return runtime
