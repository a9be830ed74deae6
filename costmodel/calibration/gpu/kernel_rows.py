"""From a row of kernel timings to the graph and options that say how it ran, and to its observation."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

from costmodel.calibration.gpu.kernel_graphs import GemmShape, graph_of
from costmodel.calibration.gpu.observation import Lowered, Measured, Observation, lowered, series_of
from costmodel.calibration.gpu.timing_tables import KernelTiming
from costmodel.common.errors import FileError, GraphError
from costmodel.estimator.engine import Estimator
from costmodel.estimator.options import Options
from costmodel.hardware.spec import Device

#: For the types that a graph alone does not settle, the type in which its operands are stored.
#: A `float32` row was timed with TF32 off, whatever its runtime's default is.
_STORED_AS = {"float32": "float32", "tf32": "float32", "float8": "bfloat16", "int8": "float16"}


def as_measured(row: KernelTiming) -> Measured:
    graph = graph_of(row.shape, _STORED_AS.get(row.dtype, row.dtype))
    dtype = row.dtype if row.dtype in _STORED_AS else None
    options: Options = {"runtime": row.runtime, "dtype": dtype, "layout": row.layout or None}
    if row.runtime == "tensorrt":
        # It stands for any library's bare kernel, whose host we know nothing of.
        options["cuda_graph"] = True
        if row.dtype == "float8" and isinstance(row.shape, GemmShape):
            # A library finds the scales as it runs, where an engine's are fixed.
            options["runtime"] = "pytorch"
    return Measured(graph, options, row.timing, row.latency_s)


def _lowered_row(estimator: Estimator, row: KernelTiming) -> Lowered:
    graph, options, *_ = as_measured(row)
    try:
        return lowered(estimator.estimate(graph, **options))
    except GraphError as error:
        raise FileError(f"{row.place}: these sizes do not fit together. {error}") from None


def observe_kernels(rows: Iterable[KernelTiming], devices: Mapping[str, Device]) -> list[Observation]:
    estimators = {name: Estimator(device) for name, device in devices.items()}
    known: dict[Hashable, Lowered] = {}
    observations = []
    for row in rows:
        tensor_cores = row.dtype != "float32" and devices[row.device].has_tensor_cores
        key = (row.shape, row.dtype, row.layout, row.runtime, tensor_cores)
        if key not in known:
            known[key] = _lowered_row(estimators[row.device], row)
        observations.append(
            Observation(row.device, known[key], row.timing, row.latency_s, series_of(row), source=row.source)
        )
    return observations
