"""Batch times from `estimate`, with the copies to and from the device."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, Unpack

from costmodel.common.errors import DeviceError, OptionError
from costmodel.common.files import PathLike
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
from costmodel.serving.triton.backends import Execution, execution_of
from costmodel.serving.triton.batch_times import BatchTime, BatchTimes, Doubts
from costmodel.serving.triton.config import ModelConfig, TensorConfig
from costmodel.serving.triton.repository import as_config, model_file, read_config
from costmodel.serving.triton.signature import DTYPES, Signature, leads_with_batch
from costmodel.timing.link import host_link, transfer_time

_GIB = 2**30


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
    return unbound if config is None else unbound.for_config(config)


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
    """The little that is kept of each batch size's Estimate."""

    time: BatchTime
    memory: MemoryRow
    threads: int | None
    conditions: str
    doubts: Doubts


class BatchLatency(BatchTimes):
    """What `batch_latency` returns. Each batch size is estimated once, when it is first asked for."""

    device: Device

    def __init__(
        self, checked: CheckedGraph, device: Device, options: Options, config: ModelConfig | None = None
    ) -> None:
        if options.get("batch") is not None:
            raise OptionError("batch is what the server varies, so it is no option here. Leave it out.")
        self.device = device
        self._unbound, self._given = checked, options
        self._estimator = Estimator(device, **options)
        self._by_config: dict[Hashable, BatchLatency] = {}
        self._priced: dict[int, _Priced] = {}
        self._checked, self._options = checked, options
        self._execution = Execution("", None, None, None)
        self._inputs: Mapping[str, TensorConfig] = {}
        self._outputs: Mapping[str, TensorConfig] = {}
        self.takes_batches = any(map(leads_with_batch, checked.sources))
        if config is not None:
            self._load(config)

    def _load(self, config: ModelConfig) -> None:
        signature = Signature(config, self._unbound)
        self._checked, dims = signature.bind(self._given.get("dims") or {}, self._given.get("shapes") or {})
        self._execution = execution_of(config, self.device.kind)
        self._options = {**self._execution.under(self._given), "dims": dims}
        self.takes_batches = any(map(leads_with_batch, self._checked.sources))
        if config.inputs and not config.max_batch_size:  # then the dims hold every axis
            self.takes_batches = False
        program = self.program(1)
        self._inputs, self._outputs = signature.inputs, signature.outputs(program)
        # A converted model, or an engine built from this one, has types of its own.
        if not self._options.get("dtype") and self._options.get("runtime") != "tensorrt":
            signature.check_types(program)

    def for_config(self, config: ModelConfig) -> BatchLatency:
        """Configs that differ only in scheduling share their estimates."""
        tensors = (config.inputs, config.outputs, tuple(config.label_counts.items()))
        key = (execution_of(config, self.device.kind), tensors, min(config.max_batch_size, 2))
        if key not in self._by_config:
            bound = self._by_config[key] = BatchLatency(self._unbound, self.device, self._given, config)
            bound._by_config = self._by_config
        return self._by_config[key]

    def estimate(self, batch_size: int) -> Estimate:
        """The inference alone, without the copies."""
        return self._estimator.estimate(self._checked, **self._options_at(batch_size))

    def program(self, batch_size: int) -> Program:
        return self._estimator.program(self._checked, **self._options_at(batch_size))

    def phases(self, batch_size: int) -> BatchTime:
        return self._price(batch_size).time

    def memory_bytes(self, batch_size: int, instances: int = 1) -> int:
        """Each instance has its own weights and activations; the runtime's reserve counts once."""
        memory = self._price(batch_size).memory
        return whole_number("instances", instances) * memory.peak_bytes + memory.reserve_bytes

    def check_fit(self, instances: int, batch_size: int) -> None:
        needed, capacity = self.memory_bytes(batch_size, instances), self.device.memory_bytes
        if capacity is not None and needed > capacity:
            raise DeviceError(
                f"The model does not fit in the memory of {self.device.name}: {instances} instance(s) at "
                f"batch {batch_size} need {needed / _GIB:.3g} GiB of its {capacity / _GIB:.3g} GiB. "
                "Lower max_batch_size or the instance count."
            )

    def lanes(self) -> int:
        """A CPU runs as many inferences as it has cores for their threads."""
        threads = self._price(1).threads
        return max(1, (self.device.cores or 1) // threads) if threads else 1

    def conditions(self) -> str:
        return self._price(1).conditions

    def doubts(self, batch_sizes: Iterable[int]) -> Doubts:
        return Doubts.of_all([self._price(size).doubts for size in list(batch_sizes) or [1]])

    def __repr__(self) -> str:
        marked = len(self.doubts(self._priced).inaccurate_nodes)
        doubt = f", {marked} inaccurate node(s)" if marked else ""
        return f"<BatchLatency of {self._checked.name} on {self.device.name}: {self(1):.4g} s at 1{doubt}>"

    def _options_at(self, batch_size: int) -> Options:
        size = whole_number("batch_size", batch_size)
        options: Options = {**self._options, "include_transfers": False}
        if not self.takes_batches:
            if size > 1:
                raise OptionError(
                    f"{self._checked.name} cannot run a batch of {size}: no input has a free first "
                    "dimension. Export it with a dynamic batch, or set max_batch_size to 0."
                )
            return options
        batched = {source.tensor for source in self._checked.sources if leads_with_batch(source)}
        shapes = {
            name: (size, *shape[1:]) if name in batched else shape
            for name, shape in (options.get("shapes") or {}).items()
        }
        return {**options, "batch": size, "shapes": shapes}

    def _price(self, batch_size: int) -> _Priced:
        if batch_size not in self._priced:
            result, program = self.estimate(batch_size), self.program(batch_size)
            time = BatchTime(
                self._copy_s(result, [value.name for value in program.inputs], self._inputs),
                result.latency_s,
                self._copy_s(result, self._outputs or [v.name for v in program.outputs], self._outputs),
            )
            band = result.interval_s if result.latency_s else None
            doubts = Doubts(
                (*self._execution.notes(result.runtime), *result.notes),
                result.inaccurate_nodes,
                result.inaccurate_share,
                band and (band[0] / result.latency_s, band[1] / result.latency_s),
            )
            weights = result.weight_dtype and f"{result.weight_dtype} weights"
            conditions = ", ".join(filter(None, [result.runtime, result.dtype, weights, result.layout]))
            memory = result.rows("memory")[0]
            self._priced[batch_size] = _Priced(time, memory, result.threads, conditions, doubts)
        return self._priced[batch_size]

    def _copy_s(self, result: Estimate, names: Iterable[str], listed: Mapping[str, TensorConfig]) -> float:
        """Tensors cross in the type that the config gives them, whatever the model computes in."""
        link, wanted = host_link(self.device), set(names)
        if link is None or self._given.get("include_transfers") is False:
            return 0.0
        total_s = 0.0
        for row in result.rows("tensors"):
            if row.name in wanted:
                dtype = DTYPES.get(listed[row.name].data_type, row.dtype) if row.name in listed else row.dtype
                total_s += transfer_time(link, tensor(dtype, row.shape).bytes).time_s
        return total_s
