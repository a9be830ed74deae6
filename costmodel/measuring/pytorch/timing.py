"""`measure` through PyTorch: a module or a graph, on a CUDA card or the CPU."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from statistics import median
from time import perf_counter
from typing import Any

from costmodel.common.errors import GraphError, OptionError
from costmodel.frontends.pytorch.borrowing import as_arguments
from costmodel.measuring.pytorch.bench import FAILURES, Bench, first_line
from costmodel.measuring.pytorch.subjects import Subject, graph_subject, module_subject
from costmodel.measuring.session import optional_part
from costmodel.profiles.kernel_times import TimedKernel, kernel_table, typical_run
from costmodel.profiles.profile import Profile
from costmodel.profiles.readers.events import spans
from costmodel.profiles.readers.pytorch import precision_in, runs_in

#: The trace reader takes a span of this name for a run, and any other for a kernel's label.
_RUN = "ProfilerStep#"
_PROFILED_RUNS = 3


def measure_torch(
    graph: Any,
    *,
    device: str,
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    threads: int | None = None,
    warmup: int = 5,
    runs: int = 20,
    seed: int = 0,
    **binding: Any,
) -> tuple[Profile, list[str]]:
    """Time a `torch.nn.Module` on its examples, or any graph that `estimate` takes, in eager mode.

    Returns the profile, and what to warn of.
    """
    bench = Bench(device, dtype, layout)
    start = perf_counter()
    with ExitStack() as stack:
        try:
            if isinstance(graph, bench.torch.nn.Module):
                for option in binding:
                    raise OptionError(f"A module runs on its example_args. Leave out {option}.")
                call = as_arguments(() if example_args is None else example_args, example_kwargs)
                subject = stack.enter_context(module_subject(graph, call, bench, seed))
            elif example_args is not None or example_kwargs is not None:
                raise OptionError("Examples are for a torch.nn.Module. Size a graph with dims= or shapes=.")
            else:
                subject = graph_subject(graph, bench, seed, binding)
            stack.enter_context(bench.settings(threads))
            bench.wall_s(subject.run_labelled)
            setup_s = perf_counter() - start
            times = [bench.wall_s(subject.run) for _ in range(warmup + runs)][warmup:]
        except FAILURES as error:
            remedy = "Check its inputs and the dtype, and that it fits in memory."
            raise GraphError(
                f"The model does not run on {bench.name} ({first_line(error)}). {remedy}"
            ) from error
        used_threads = None if bench.on_gpu else bench.torch.get_num_threads()
        kernels: list[TimedKernel] = []
        doubts, profiled_s, precision = list(subject.doubts), None, None
        with optional_part("its kernels", doubts):
            kernels, profiled_s, precision = _profile(subject, bench)
    if bench.on_gpu and kernels and not any(kernel.device == "gpu" for kernel in kernels):
        doubts.append("PyTorch's profiler saw no GPU kernels, so the table holds host times. Check CUPTI.")
    profile = Profile(
        name=subject.name,
        source="measure",
        kernels=kernel_table(kernels),
        latency_s=min(times),
        run_times_s=tuple(times),
        profiled_latency_s=profiled_s,
        setup_s=setup_s,
        runtime=subject.runtime,
        runtime_version=str(bench.torch.__version__),
        device_name=bench.name,
        threads=used_threads,
        dtype=bench.dtype,
        layout=bench.layout,
        precision=precision,
        dims=subject.dims,
        shapes=subject.shapes,
        notes=subject.notes,
    )
    if facts := subject.facts:
        profile.parameters, profile.weight_bytes, profile.operators = (
            facts.parameters,
            facts.weight_bytes,
            facts.operators,
        )
    return profile, doubts


def _profile(subject: Subject, bench: Bench) -> tuple[list[TimedKernel], float, str | None]:
    def marked_runs() -> None:
        for index in range(_PROFILED_RUNS):
            with bench.torch.profiler.record_function(f"{_RUN}{index}"):
                bench.wall_s(subject.run_labelled)

    events = spans(bench.trace(marked_runs))
    marks = [event for event in events if event.category == "user_annotation" and event.name.startswith(_RUN)]
    runs = runs_in(events, marks)
    kernels = typical_run([list(_attributed(run.kernels, subject)) for run in runs], median)
    return kernels, median(run.time_s or 0.0 for run in runs), precision_in(events)


def _attributed(kernels: list[TimedKernel], subject: Subject) -> Iterator[TimedKernel]:
    """Names that are unique in a run and the same in the next, and the nodes behind each kernel."""
    seen: Counter[str] = Counter()
    parts = subject.parts({kernel.module for kernel in kernels})
    for kernel in kernels:
        nodes, module = parts.get(kernel.module, ((), ""))
        name = f"{kernel.module}: {kernel.name}"
        seen[name] += 1
        unique = name if seen[name] == 1 else f"{name} #{seen[name]}"
        yield replace(kernel, name=unique, nodes=nodes, module=module)
