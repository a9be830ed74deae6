"""Batch times from `estimate`, with the copies to and from the device."""

from __future__ import annotations

import copyreg
import io
import os
import pickle
from collections.abc import Hashable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Unpack

from costmodel.common.errors import DeviceError, OptionError
from costmodel.common.files import PathLike
from costmodel.common.units import plural
from costmodel.estimator.engine import Estimator
from costmodel.estimator.options import Options
from costmodel.estimator.result import Estimate
from costmodel.estimator.result_rows import MemoryRow
from costmodel.estimator.sources import GraphLike, checked_graph_of
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.hardware import catalog
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.spec import Device
from costmodel.ir.program import Program
from costmodel.ir.tensor import tensor
from costmodel.serving.checks import whole_number
from costmodel.serving.triton.backends import Execution, completed, execution_of
from costmodel.serving.triton.batch_times import BatchTime, BatchTimes, Doubts, Shapes
from costmodel.serving.triton.config import ModelConfig, TensorConfig
from costmodel.serving.triton.cuda_graphs import CudaGraphs
from costmodel.serving.triton.repository import as_config, model_file, read_config
from costmodel.serving.triton.signature import DTYPES, Signature, leads_with_batch
from costmodel.timing.link import host_link, transfer_time

_GIB = 2**30
_NOT_NARROW = ("float32", "int64", "int32", "bool")


def batch_latency(
    graph: GraphLike | ModelConfig,
    device: DeviceLike,
    *,
    config: PathLike | ModelConfig | None = None,
    **options: Unpack[Options],
) -> BatchLatency:
    """Batch size to seconds for `graph` on `device`. It takes the options of `estimate`, but for `batch`.

    `graph` may also be a Triton model's folder, or what `read_config` makes of one. `simulate` applies its
    own config to the result; pass `config` here only to call the result yourself under one.
    """
    spec = catalog.device(device)
    graph, config = graph_and_config(graph, config, spec)
    unbound = BatchLatency(checked_graph_of(graph), spec, options)
    return unbound if config is None else unbound.for_config(completed(config, unbound.graph_batches()))


def graph_and_config(
    graph: GraphLike | ModelConfig, config: PathLike | ModelConfig | None, device: Device
) -> tuple[GraphLike, ModelConfig | None]:
    """A model's folder holds both."""
    if isinstance(graph, str | os.PathLike) and (os.path.isdir(graph) or str(graph).endswith(".pbtxt")):
        graph = read_config(graph)
    if isinstance(graph, ModelConfig):
        return model_file(graph, device.compute_capability), as_config(config or graph)
    return graph, None if config is None else as_config(config)


class _Priced(NamedTuple):
    """The little that is kept of each Estimate."""

    time: BatchTime
    memory: MemoryRow
    threads: int | None
    conditions: str
    doubts: Doubts


class BatchLatency(BatchTimes):
    """What `batch_latency` returns. Each batch size and shape is estimated once, when first asked for."""

    device: Device

    def __init__(
        self, checked: CheckedGraph, device: Device, options: Options, config: ModelConfig | None = None
    ) -> None:
        if options.get("batch") is not None:
            raise OptionError("batch is what the server varies, so it is no option here. Leave it out.")
        if options.get("training"):
            raise OptionError("A server runs inference, so training is no option here. Leave it out.")
        if options.get("parallel") and getattr(options["parallel"], "devices", 1) > 1:
            raise OptionError(
                "An instance runs on one device, so parallel is no option here. simulate_llm has it."
            )
        self.device = device
        #: As the caller gave them.
        self.options = options
        self.cuda_graph = options.get("cuda_graph")
        self.origin = checked.settings.get("origin")
        self.takes_batches = any(map(leads_with_batch, checked.sources))
        self._unbound, self._config = checked, config
        self._is_float32 = all(source.dtype in _NOT_NARROW for source in checked.sources)
        self._estimator = Estimator(device, **options)
        self._by_config: dict[Hashable, BatchLatency] = {}
        self._priced: dict[tuple[int, Shapes, bool | None], _Priced] = {}
        self._checked, self._options = checked, options
        self._execution, self._graphs = Execution(), CudaGraphs()
        self._signature: Signature | None = None
        self._inputs: Mapping[str, TensorConfig] = {}
        self._outputs: Mapping[str, TensorConfig] = {}
        if config is not None:
            self._load(config)

    def _load(self, config: ModelConfig) -> None:
        signature = self._signature = Signature(config, self._unbound)
        self._checked, dims = signature.bind(self.options.get("dims") or {}, self.options.get("shapes") or {})
        self._execution, self._graphs = execution_of(config, self.device.kind, self._is_float32)
        self._options = {**self._execution.under(self.options), "dims": dims}
        self.takes_batches = any(map(leads_with_batch, self._checked.sources))
        if config.inputs and not config.max_batch_size:  # then the dims hold every axis
            self.takes_batches = False
        program = self.program(1)
        self._inputs, self._outputs = signature.inputs, signature.outputs(program)
        # A converted model, or an engine built from this one, has types of its own.
        if not self._options.get("dtype") and self._options.get("runtime") != "tensorrt":
            signature.check_types(program)

    def for_config(self, config: ModelConfig) -> BatchLatency:
        """Configs that differ only in scheduling, and so in the graphs that they capture, share estimates."""
        execution, graphs = execution_of(config, self.device.kind, self._is_float32)
        made = tuple(entry.SerializeToString() for entry in config.message.batch_input)
        key = (execution, config.inputs, config.outputs, made, min(config.max_batch_size, 2))
        if key not in self._by_config:
            self._by_config[key] = BatchLatency(self._unbound, self.device, self.options, config)
        bound = object.__new__(BatchLatency)
        vars(bound).update(
            vars(self._by_config[key]), _by_config=self._by_config, _config=config, _graphs=graphs
        )
        return bound

    def execution_of(self, config: ModelConfig) -> Execution:
        """What `config` alone says about how this model runs on this device."""
        return execution_of(config, self.device.kind, self._is_float32)[0]

    def estimate(self, batch_size: int, shapes: Shapes = ()) -> Estimate:
        """The inference alone, without the copies."""
        return self._estimate(*self._run_for(batch_size, shapes))

    def program(self, batch_size: int, shapes: Shapes = ()) -> Program:
        return self._estimator.program(self._checked, **self._options_at(batch_size, shapes))

    def phases(self, batch_size: int, shapes: Shapes = ()) -> BatchTime:
        *run, as_graph = self._run_for(batch_size, shapes)
        own = self._price_of(batch_size, shapes, as_graph).time
        if run == [batch_size, shapes]:
            return own
        return own._replace(infer_s=self._price(batch_size, shapes).time.infer_s)

    def input_shapes(self) -> Mapping[str, tuple[int, ...]]:
        inputs = [source for source in self._unbound.sources if source.op == "Input"]
        return {s.tensor: tuple(d if isinstance(d, int) else -1 for d in s.shape or ()) for s in inputs}

    def graph_batches(self) -> bool:
        inputs = [source for source in self._unbound.sources if source.op == "Input"]
        return bool(inputs) and all(map(leads_with_batch, inputs))

    def joined_inputs(self) -> frozenset[str]:
        return self._signature.joined if self._signature else frozenset()

    def memory_bytes(self, batch_size: int, instances: int = 1, shapes: Shapes = ()) -> int:
        """Each instance has its own weights and activations; the runtime's reserve counts once."""
        memory = self._price(batch_size, shapes).memory
        return whole_number("instances", instances) * memory.peak_bytes + memory.reserve_bytes

    def memory_at(self, batch_size: int) -> MemoryRow:
        return self._price(batch_size).memory

    def check_fit(self, instances: int, batch_size: int, shapes: Shapes = ()) -> None:
        needed = self.memory_bytes(batch_size, instances, shapes)
        capacity = self._price(batch_size, shapes).memory.capacity_bytes
        if capacity is not None and needed > capacity:
            of_shape = f" of {shapes[0][0]!r} {list(shapes[0][1])}" if shapes else ""
            raise DeviceError(
                f"The model does not fit in the memory of {self.device.name}: {instances} instance(s) at "
                f"batch {batch_size}{of_shape} need {needed / _GIB:.3g} GiB of its "
                f"{capacity / _GIB:.3g} GiB. Lower max_batch_size or the instance count."
            )

    def threads(self) -> int | None:
        """Of one inference on a CPU."""
        return self._price(1).threads

    def lanes(self) -> int:
        """A CPU runs as many inferences as it has cores for their threads."""
        threads = self.threads()
        return max(1, (self.device.cores or 1) // threads) if threads else 1

    def conditions(self) -> str:
        return self._price(1).conditions

    def doubts(self, batch_sizes: Iterable[int], shapes: Shapes = ()) -> Doubts:
        sizes = list(batch_sizes) or [1]
        doubts = Doubts.of_all([self._price(size, shapes).doubts for size in sizes])
        return doubts._replace(notes=(*self._graph_notes(sizes, shapes), *doubts.notes))

    def __repr__(self) -> str:
        marked = len(
            Doubts.of_all([p.doubts for p in (self._price(1), *self._priced.values())]).inaccurate_nodes
        )
        doubt = f", {marked} inaccurate node(s)" if marked else ""
        return f"<BatchLatency of {self._checked.name} on {self.device.name}: {self(1):.4g} s at 1{doubt}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled as what it was made from, without the estimates."""
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer)
        pickler.dispatch_table = {
            **copyreg.dispatch_table,
            MappingProxyType: lambda p: (_read_only, (dict(p),)),
        }
        pickler.dump((self._unbound, self.device, self.options, self._config))
        return _unpickled, (buffer.getvalue(),)

    def _captures_graphs(self) -> bool:
        """Whether the tensorrt backend's rules say which executions are replayed."""
        is_backend = (
            self._execution.backend in ("tensorrt", "") and self._options.get("runtime") == "tensorrt"
        )
        is_on = self._graphs.is_on if self.cuda_graph is None else self.cuda_graph
        return self._config is not None and is_backend and is_on

    def _run_for(self, batch_size: int, shapes: Shapes) -> tuple[int, Shapes, bool | None]:
        """The size and shapes at which the model runs for such a batch, and whether as a CUDA graph."""
        if not self._captures_graphs():
            asked = self.cuda_graph
            return batch_size, shapes, (self._execution.replays_every_run or None) if asked is None else asked
        dims = {}
        if any(graph.shapes for graph in self._graphs.captured):
            inputs = self.program(batch_size, shapes).inputs
            dims = {value.name: value.tensor.shape[self._has_batch_axis(value.name) :] for value in inputs}
        graph = self._graphs.serving(batch_size, dims, shapes_vary=bool(shapes))
        if graph is None:
            return batch_size, shapes, False
        is_exact = all(dims[name] == sizes for name, sizes in graph.shapes)
        return graph.batch_size, shapes if is_exact else graph.shapes, True

    def _graph_notes(self, sizes: list[int], shapes: Shapes) -> list[str]:
        asked, notes = self.cuda_graph, []
        if self._config is None or self.device.kind != "gpu":
            return []
        is_on = self._graphs.is_on or self._execution.replays_every_run
        if asked is not None and asked != is_on:
            notes.append(
                f"The config has CUDA graphs {'on' if is_on else 'off'}, but cuda_graph={asked} was given."
            )
        if self._captures_graphs() and not all(self._run_for(size, shapes)[2] for size in sizes):
            notes.append(
                "Some batches have a size or shape for which the config captures no CUDA graph, so the host "
                "launches each of their kernels. List them in graph_spec."
            )
        elif asked is None and self._graphs.is_on and not self._captures_graphs():
            notes.append("optimization.cuda.graphs is left out: only the tensorrt backend acts on it.")
        return notes

    def _has_batch_axis(self, name: str) -> bool:
        config, signature = self._config, self._signature
        return bool(config and config.max_batch_size and signature and name not in signature.unbatched)

    def _options_at(self, batch_size: int, shapes: Shapes) -> Options:
        size = whole_number("batch_size", batch_size)
        if size > 1 and not self.takes_batches:
            raise OptionError(
                f"{self._checked.name} cannot run a batch of {size}: no input has a free batch as its "
                "first dimension. Export it with a dynamic batch there, or set max_batch_size to 0."
            )
        sources = {source.tensor: source for source in self._checked.sources if source.op == "Input"}
        batched = {
            name for name, source in sources.items() if self.takes_batches and leads_with_batch(source)
        }
        pinned = {
            name: (size, *shape[1:]) if name in batched else shape
            for name, shape in (self._options.get("shapes") or {}).items()
        }
        dims = dict(self._options.get("dims") or {})
        in_graph = {tensor.name: name for name, tensor in self._inputs.items()}
        for listed, sizes in shapes:  # a request's own sizes replace those of the options
            if (name := in_graph.get(listed, listed)) in sources:
                pinned[name] = (size, *sizes) if self._has_batch_axis(listed) else sizes
                for dimension in sources[name].shape or ():
                    dims.pop(str(dimension), None)
        options: Options = {**self._options, "include_transfers": False, "dims": dims, "shapes": pinned}
        if all(self._has_batch_axis(listed) for listed, _ in shapes):
            return {**options, "batch": size} if batched else options
        for name in batched - pinned.keys():  # `batch` would size the flat inputs too
            first, *rest = sources[name].shape or ()
            if isinstance(first, str):
                dims.setdefault(first, size)
            elif all(isinstance(dimension, int) for dimension in rest):
                pinned[name] = (size, *(int(dimension or 0) for dimension in rest))
        return options

    def _estimate(self, batch_size: int, shapes: Shapes, as_graph: bool | None) -> Estimate:
        options: Options = {**self._options_at(batch_size, shapes), "cuda_graph": as_graph}
        return self._estimator.estimate(self._checked, **options)

    def _price(self, batch_size: int, shapes: Shapes = ()) -> _Priced:
        return self._price_of(*self._run_for(batch_size, shapes))

    def _price_of(self, batch_size: int, shapes: Shapes, as_graph: bool | None) -> _Priced:
        key = (batch_size, shapes, as_graph)
        if key not in self._priced:
            result, program = self._estimate(*key), self.program(batch_size, shapes)
            time = BatchTime(
                self._copy_s(result, [value.name for value in program.inputs], self._inputs),
                result.latency_s,
                self._copy_s(result, self._outputs or [v.name for v in program.outputs], self._outputs),
            )
            weights = result.weight_dtype and f"{result.weight_dtype} weights"
            threads = plural(result.threads, "thread") if result.threads else None
            conditions = ", ".join(
                filter(None, [result.runtime, result.dtype, weights, result.layout, threads])
            )
            memory = result.rows("memory")[0]
            self._priced[key] = _Priced(time, memory, result.threads, conditions, self._doubts_of(result))
        return self._priced[key]

    def _doubts_of(self, result: Estimate) -> Doubts:
        execution = self._execution
        used = {
            name: getattr(result, name) for name in ("runtime", "dtype", "weight_dtype", "layout", "threads")
        }
        notes = execution.notes(used)
        if execution.unmodelled:
            notes.append(f"Not modelled, though it may change the times: {'; '.join(execution.unmodelled)}.")
        if (
            execution.runtime
            and not self._options.get("threads")
            and result.threads not in (None, self.device.cores)
        ):
            notes.append(
                f"The times are for the {result.threads} thread(s) that {self.device.name} was calibrated "
                "with, but the backend takes every core unless the config sets its thread count."
            )
        # Nothing validates the interval under a setting that is left out.
        band = result.interval_s if result.latency_s and not execution.unmodelled else None
        return Doubts(
            (*notes, *result.notes),
            result.inaccurate_nodes,
            result.inaccurate_share,
            band and (band[0] / result.latency_s, band[1] / result.latency_s),
        )

    def _copy_s(self, result: Estimate, names: Iterable[str], listed: Mapping[str, TensorConfig]) -> float:
        """Tensors cross in the type that the config gives them, whatever the model computes in."""
        link, wanted = host_link(self.device), set(names)
        if link is None or self.options.get("include_transfers") is False:
            return 0.0
        total_s = 0.0
        for row in result.rows("tensors"):
            if row.name in wanted:
                dtype = DTYPES.get(listed[row.name].data_type, row.dtype) if row.name in listed else row.dtype
                total_s += transfer_time(link, tensor(dtype, row.shape).bytes).time_s
        return total_s


def _unpickled(data: bytes) -> BatchLatency:
    return BatchLatency(*pickle.loads(data))


def _read_only(entries: dict[str, Any]) -> Mapping[str, Any]:
    return MappingProxyType(entries)
