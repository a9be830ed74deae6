"""`measure` through onnxruntime."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import onnx
from onnx import GraphProto, NodeProto

from costmodel.common.errors import CostModelError, LimitError
from costmodel.common.extras import require
from costmodel.estimator.result import Estimate
from costmodel.estimator.sources import GraphLike
from costmodel.ir.tensor import Shape
from costmodel.measuring.onnxruntime.kernel_origins import trace_origins
from costmodel.measuring.onnxruntime.tensor_facts import real_shapes, value_ranges
from costmodel.measuring.other_processes import without_interruptions
from costmodel.measuring.runnable_model import Prepared, prepare
from costmodel.measuring.session import Recording, Session, optional_part, provider_name
from costmodel.measuring.this_machine import executed_nodes, release_free_memory, resident_bytes
from costmodel.profiles.differences import model_facts
from costmodel.profiles.kernel_times import Run, TimedKernel, kernel_table, typical_run
from costmodel.profiles.profile import Profile
from costmodel.profiles.readers.onnxruntime import precision_in, runs_in

#: Without `runs`: at least the fewest, then until the time is up or the most is reached.
_FEWEST_RUNS, _MOST_RUNS, _RUNS_S = 5, 300, 1.0
_MOST_PROFILED_RUNS = 10
#: Reading an event takes longer than running most nodes.
_USUAL_EVENTS = 30_000
#: A median this far above the fastest run means that other work got in the way.
_NOISY = 1.25
#: Shorter runs vary that much on a quiet machine too.
_STEADY_S = 1e-3
#: Even the fastest run took this much longer than its thread ran.
_INTERRUPTED = 1.1
_HAD_THE_CORE = (
    "Other processes had the core during every run. The latency leaves those spells out, and the times of "
    "long kernels are only approximate. Measure again on an idle machine."
)
#: The providers that compile nothing, as TensorRT, OpenVINO and QNN do.
_RUN_NODE_BY_NODE = ("cpu", "cuda", "rocm")
_COMPILED = "The provider may compile several nodes into one kernel, which then names none of them."
_WINDOW_ATTRIBUTES = ("kernel_shape", "strides", "pads", "dilations")
_SHAPES_DIFFER = "The model draws random numbers that change its sizes, so each run has other shapes."


def measure_onnxruntime(
    graph: GraphLike,
    *,
    threads: int = 1,
    provider: str = "cpu",
    warmup: int = 2,
    runs: int | None = None,
    ranges: bool = False,
    **preparation: Any,
) -> tuple[Profile, list[str]]:
    """The profile, and what to warn of. One session after another, so that only one is ever in memory."""
    provider = provider_name(provider).removesuffix("ExecutionProvider").lower()
    prepared = prepare(graph, **preparation)
    facts = model_facts(prepared.analysis.ideal())
    setup_s, times_s, own_s, growth_bytes = _end_to_end(prepared, threads, provider, warmup, runs)
    # A thread also sleeps while a GPU works.
    interrupted = provider == "cpu" and min(times_s) > _INTERRUPTED * own_s
    profile = Profile(
        name=prepared.runnable.name,
        source="measure",
        kernels=kernel_table([]),
        latency_s=own_s if interrupted else min(times_s),
        run_times_s=tuple(times_s),
        setup_s=setup_s,
        memory_growth_bytes=growth_bytes,
        runtime="onnxruntime",
        runtime_version=require("onnxruntime", "measure").__version__,
        device_name=provider,
        threads=threads,
        parameters=facts.parameters,
        weight_bytes=facts.weight_bytes,
        operators=facts.operators,
        dims=dict(prepared.analysis.program().dims),
        shapes={name: feed.shape for name, feed in prepared.runnable.feeds.items() if hasattr(feed, "shape")},
        notes=(*_notes(prepared, times_s), *(_HAD_THE_CORE,) * interrupted),
    )
    doubts = list(prepared.doubts)
    with optional_part("its tensors' shapes", doubts):
        # A provider that compiles the graph shows no node's shapes.
        profile.shapes = real_shapes(prepared, threads, provider if provider in _RUN_NODE_BY_NODE else "cpu")
    with optional_part("its kernels", doubts):
        run, profile.precision = _profiled(prepared, threads, provider, len(times_s), interrupted)
        profile.kernels = kernel_table(_with_work(run.kernels, _settled(prepared, profile.shapes)))
        profile.profiled_latency_s = run.time_s
        profile.notes += run.notes
    if ranges:
        with optional_part("its ranges", doubts):
            profile.ranges = value_ranges(prepared, threads, provider)
        if prepared.made_up_weights:
            doubts.append("The ranges come from made-up weights, so they say nothing of the real model.")
    return profile, doubts


def _end_to_end(
    prepared: Prepared, threads: int, provider: str, warmup: int, runs: int | None
) -> tuple[float, list[float], float, int]:
    """Unprofiled: the set-up, each run's time, the least that its thread ran, the growth of memory."""
    release_free_memory()
    before = resident_bytes()
    session = prepared.runnable.open(threads, provider)
    _times_s(session, warmup, threads)
    timed = _times_s(session, runs or _FEWEST_RUNS, threads)
    while runs is None and len(timed) < _MOST_RUNS and sum(own_s for _, own_s in timed) < _RUNS_S:
        timed += _times_s(session, 1, threads)
    times_s, own_s = zip(*timed, strict=True)
    return session.setup_s, list(times_s), min(own_s), max(resident_bytes() - before, 0)


def _times_s(session: Session, runs: int, threads: int) -> list[tuple[float, float]]:
    """Each run's time, and the part of it in which its thread ran."""
    return [session.wall_and_running_s(threads) for _ in range(runs)]


def _profiled(
    prepared: Prepared, threads: int, provider: str, timed_runs: int, interrupted: bool
) -> tuple[Run, str | None]:
    """The fastest profiled run's time and order with each kernel's own fastest time, and the precision."""
    recording, optimised = _recording(prepared, threads, provider)
    nodes = max(executed_nodes(prepared.analysis.ideal()), 1)
    count = 1 + max(min(timed_runs, _MOST_PROFILED_RUNS, _USUAL_EVENTS // nodes), 1)
    own_s = min(running for _, running in _times_s(recording.session, count, threads))
    events = recording.events()
    runs = runs_in(events)[1:]
    if not runs:
        raise LimitError(
            f"{prepared.runnable.name} runs more kernels than onnxruntime's profiler can record "
            "(a million in all). Lower the trip counts of its loops."
        )
    kernels = typical_run([run.kernels for run in runs], min)
    if optimised is not None:
        kernels = _with_origins(kernels, prepared.weightless.graph, optimised)
    differ = len({tuple(kernel.output_shapes for kernel in run.kernels) for run in runs}) > 1
    notes = runs[0].notes + (_SHAPES_DIFFER,) * differ + (_COMPILED,) * (optimised is None)
    if interrupted:
        return Run(own_s, without_interruptions(kernels, own_s), notes), precision_in(events)
    return Run(min(run.time_s or 0.0 for run in runs), kernels, notes), precision_in(events)


def _recording(prepared: Prepared, threads: int, provider: str) -> tuple[Recording, GraphProto | None]:
    """With the graph that it runs, which onnxruntime cannot save once a provider has compiled nodes."""
    if provider not in _RUN_NODE_BY_NODE:
        return Recording(prepared.runnable, threads, provider), None
    with TemporaryDirectory(prefix="costmodel-") as folder:
        saved = Path(folder, "optimised.onnx")
        # With the weights in a file of their own, the graph stays small and quick to read.
        config = {"session.optimized_model_external_initializers_file_name": "weights"}
        recording = Recording(
            prepared.runnable, threads, provider, config=config, optimized_model_filepath=str(saved)
        )
        return recording, onnx.load(saved, load_external_data=False).graph


def _settled(prepared: Prepared, shapes: dict[str, Shape]) -> Estimate:
    ideal = prepared.analysis.ideal()
    try:
        return prepared.analysis.ideal(shapes=shapes) if ideal.inaccurate_nodes else ideal
    except CostModelError:  # The times are worth having without their work counts.
        return ideal


def _with_work(kernels: list[TimedKernel], ideal: Estimate) -> Iterator[TimedKernel]:
    """Each kernel with the module and the work of its nodes, where those are sure."""
    by_name = {node.name: node for node in ideal.rows("nodes")}
    for kernel in kernels:
        nodes = [by_name[name] for name in kernel.nodes if name in by_name]
        if not nodes:
            yield kernel
        elif kernel.inserted or any(node.inaccurate for node in nodes):
            count = 0 if kernel.inserted else None
            yield replace(kernel, module=nodes[0].module, macs=count, flops=count)
        else:
            macs, flops = sum(node.macs for node in nodes), sum(node.flops for node in nodes)
            yield replace(kernel, module=nodes[0].module, macs=macs, flops=flops)


def _notes(prepared: Prepared, times_s: list[float]) -> Iterator[str]:
    if prepared.made_up_weights:
        yield f"{prepared.made_up_weights} absent weight(s) were filled with random values."
    if min(times_s) > _STEADY_S and (slower := median(times_s) / min(times_s)) > _NOISY:
        yield f"The machine was noisy: the median run took {slower:.1f} times as long as the fastest."


def _with_origins(kernels: list[TimedKernel], source: GraphProto, optimised: GraphProto) -> list[TimedKernel]:
    traced = trace_origins(source, optimised)
    origins = {id(node): origin for node, origin in traced}
    return [
        replace(_described(kernel, node), **origins[id(node)]._asdict()) if node else kernel
        for kernel, node in zip(kernels, _nodes_of(kernels, [node for node, _ in traced]), strict=True)
    ]


def _nodes_of(kernels: list[TimedKernel], nodes: list[NodeProto]) -> list[NodeProto | None]:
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
