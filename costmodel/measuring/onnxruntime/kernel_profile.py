"""Each kernel's time and origin, from runs with onnxruntime's profiler on."""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
from onnx import GraphProto, NodeProto

from costmodel.common.errors import GraphError, LimitError
from costmodel.measuring.onnxruntime.kernel_origins import trace_origins
from costmodel.measuring.runnable_model import Prepared
from costmodel.measuring.session import Runnable, Session
from costmodel.profiles.chrome_trace import Event, spans
from costmodel.profiles.kernel_times import Run, TimedKernel, typical_run
from costmodel.profiles.onnxruntime_events import runs_in

_WINDOW_ATTRIBUTES = ("kernel_shape", "strides", "pads", "dilations")
_SHAPES_DIFFER = "The model draws random numbers that change its sizes, so each run has other shapes."


class Recording:
    """A session with the profiler on. Call `session.time_s()` for each run, then read it once."""

    def __init__(self, runnable: Runnable, threads: int = 1, provider: str = "cpu", **settings: Any) -> None:
        self._folder = TemporaryDirectory(prefix="costmodel-")
        prefix = str(Path(self._folder.name, "profile"))
        self.session: Session = runnable.open(
            threads, provider, enable_profiling=True, profile_file_prefix=prefix, **settings
        )

    def events(self) -> list[Event]:
        with self._folder:
            text = Path(self.session.native.end_profiling()).read_text("utf-8", errors="replace")
        try:
            return spans(json.loads(text))
        except ValueError as error:
            raise GraphError(
                f"onnxruntime wrote an unreadable profile of {self.session.model.name} ({error}). Older "
                "versions do so for a quote or a backslash in a node's name: upgrade it, or rename the node."
            ) from error

    def finish(self, warmup: int = 0) -> list[Run]:
        runs = runs_in(self.events())[warmup:]
        if not runs:
            raise LimitError(
                f"{self.session.model.name} runs more kernels than onnxruntime's profiler can record "
                "(a million in all). Lower the trip counts of its loops."
            )
        return runs


class KernelRecording:
    """A Recording whose kernels know the nodes that they stand for."""

    def __init__(self, prepared: Prepared, threads: int = 1, provider: str = "cpu") -> None:
        self._source = prepared.outline.graph
        with TemporaryDirectory(prefix="costmodel-") as folder:
            saved = Path(folder, "optimised.onnx")
            # With the weights in a file of their own, the graph stays small and quick to read.
            config = {"session.optimized_model_external_initializers_file_name": "weights"}
            self._recording = Recording(
                prepared.runnable, threads, provider, config=config, optimized_model_filepath=str(saved)
            )
            self.optimised: GraphProto = onnx.load(saved, load_external_data=False).graph
        self.session = self._recording.session

    def finish(self, warmup: int = 0) -> Run:
        """The fastest run's time and order, with each kernel's own fastest time."""
        runs = self._recording.finish(warmup)
        kernels = typical_run([run.kernels for run in runs], min)
        traced = trace_origins(self._source, self.optimised)
        origins = {id(node): origin for node, origin in traced}
        described = [
            replace(_described(kernel, node), **origins[id(node)]._asdict()) if node else kernel
            for kernel, node in zip(kernels, nodes_of(kernels, [node for node, _ in traced]), strict=True)
        ]
        differ = len({tuple(kernel.output_shapes for kernel in run.kernels) for run in runs}) > 1
        notes = runs[0].notes + (_SHAPES_DIFFER,) * differ
        return Run(min(run.time_s or 0.0 for run in runs), described, notes)


def nodes_of(kernels: list[TimedKernel], nodes: list[NodeProto]) -> list[NodeProto | None]:
    """Each kernel's node. The profiler makes names up for unnamed nodes, so those go by op and order."""
    named = {(node.name, node.op_type): node for node in nodes}
    unnamed: dict[str, list[NodeProto]] = {}
    for node in reversed(nodes):
        if not node.name:
            unnamed.setdefault(node.op_type, []).append(node)
    return [
        named.get((kernel.name, kernel.op)) or (unnamed[kernel.op].pop() if unnamed.get(kernel.op) else None)
        for kernel in kernels
    ]


def _described(kernel: TimedKernel, node: NodeProto) -> TimedKernel:
    window: dict[str, Any] = {
        held.name: tuple(held.ints) for held in node.attribute if held.name in _WINDOW_ATTRIBUTES
    }
    return replace(kernel, outputs=tuple(filter(None, node.output)), **window)
