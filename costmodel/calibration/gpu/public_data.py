"""A folder of public measurements of kernels and whole models, lowered to kernels and ready to fit."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import NamedTuple
from zlib import crc32

import numpy as np

from costmodel.calibration.gpu.derivatives import Floats
from costmodel.calibration.gpu.kernel_graphs import (
    AttentionShape,
    ConvShape,
    GemmShape,
    KernelShape,
    VectorShape,
)
from costmodel.calibration.gpu.kernel_rows import observe_kernels
from costmodel.calibration.gpu.observation import Observation, lowered, series_of
from costmodel.calibration.gpu.timing_tables import KernelTiming, read_timings
from costmodel.common.csv_tables import read_table
from costmodel.common.errors import FileError, GraphError
from costmodel.common.files import PathLike
from costmodel.estimator.engine import Estimator
from costmodel.estimator.options import Options
from costmodel.estimator.result import Estimate
from costmodel.estimator.sources import checked_graph_of
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.hardware import catalog
from costmodel.hardware.spec import Device

_RUNTIMES = {"eager": "pytorch", "compiled": "pytorch-compile"}
_DTYPES = {"amp_fp16": "amp-float16", "amp_bf16": "amp-bfloat16", "bf16": "bfloat16", "fp32": "float32"}
#: Names that differ, for networks that share their blocks.
_KIN = {
    "resnet": ("resnet", "resnext", "seresnet"),
    "mobilenet": ("mobilenet", "efficientnet", "ghostnet"),
    "vgg": ("vgg", "repvgg"),
    "bert": ("bert", "minilm"),
    "mixer": ("mixer", "resmlp"),
}
#: How far a graph's parameters, and its MACs at another image size, may be from the table's.
_PARAMETER_TOLERANCE, _MAC_TOLERANCE = 0.03, 0.05
KERNEL_TABLES = ("gemm", "gemm_llm", "vector", "conv", "attention")
#: One shape in this many is never fitted, on any card or in any type.
_TEST_SHAPE_EVERY = 5
#: More rows of one series slow the fit and change little.
_MOST_FITTED_A_SERIES = 250
#: A series of timm has many networks, and one of the small batches few, each at several sizes.
_IMAGE_SERIES_WORTH, _SMALL_BATCH_SERIES_WORTH = 100, 10
#: Convolutions this small take a GPU a few tens of microseconds.
_FEW_CHANNELS, _FEW_PRODUCTS = 128, 15_000_000


class ModelTiming(NamedTuple):
    model: str
    device: str
    batch: int
    options: Options
    latency_s: float
    #: The table's own cells.
    cells: Mapping[str, str]

    @property
    def source(self) -> str:
        return self.cells.get("source", "timm")

    @property
    def family(self) -> str:
        stem = re.split(r"v\d|[\d_]", self.model.removeprefix("tv_").removeprefix("hf_"))[0]
        return next((family for family, stems in _KIN.items() if stem in stems), stem)


class Graphs:
    """ONNX files by model name, each read once."""

    def __init__(self, folder: Path) -> None:
        self._paths = {path.stem: path for path in folder.rglob("*.onnx")}
        self.checked_graphs: dict[str, CheckedGraph] = {}

    def __contains__(self, model: str) -> bool:
        return model in self._paths or model in self.checked_graphs

    def is_as_timm_runs_it(self, model: str) -> bool:
        """The graphs for the small batches have their attention unfused, as those sources ran it."""
        return model in self and "small_batch" not in self._paths.get(model, Path()).parts[-2:]

    def __getitem__(self, model: str) -> CheckedGraph:
        if model not in self.checked_graphs:
            self.checked_graphs[model] = checked_graph_of(self._paths[model])
        return self.checked_graphs[model]

    def estimate(self, estimator: Estimator, row: ModelTiming) -> Estimate:
        return estimator.estimate(self[row.model], **row.options)


def _inference_rows(
    path: Path, columns: tuple[str, ...], wanted: Callable[[Mapping[str, str]], bool]
) -> Iterator[ModelTiming]:
    table = read_table(path, ("device", "exec", "mode", "dtype", "model", "batch", "latency_ms", *columns))
    batches, latencies_ms = table.numbers("batch"), table.numbers("latency_ms")
    for row, batch in enumerate(map(int, batches)):
        cells = {name: column[row] for name, column in table.columns.items()}
        if (
            cells["mode"] == "infer"
            and cells["exec"] in _RUNTIMES
            and cells["dtype"] in _DTYPES
            and wanted(cells)
        ):
            options: Options = {"runtime": _RUNTIMES[cells["exec"]], "dtype": _DTYPES[cells["dtype"]]}
            if cells.get("layout") == "nhwc":
                options["layout"] = "channels_last"
            options["batch"] = batch
            yield ModelTiming(cells["model"], cells["device"], batch, options, latencies_ms[row] / 1e3, cells)


def transformer_timings(path: Path, graphs: Graphs) -> list[ModelTiming]:
    return list(_inference_rows(path, ("parallel",), lambda c: c["model"] in graphs and not c["parallel"]))


def image_timings(path: Path, graphs: Graphs, estimator: Estimator) -> list[ModelTiming]:
    """The rows of each card's newest PyTorch by mode and layout, where the graph is the network timed."""
    columns = ("runtime", "layout", "img_size", "params_m", "gmacs")
    rows = list(_inference_rows(path, columns, lambda cells: graphs.is_as_timm_runs_it(cells["model"])))
    newest: dict[tuple[str, ...], list[int]] = {}
    for row in rows:
        newest[_setting(row)] = max(newest.get(_setting(row), []), _version(row))
    shapes_of = cache(partial(_shapes_of, graphs, estimator))
    timings = []
    for row in (row for row in rows if _version(row) == newest[_setting(row)]):
        shapes = shapes_of(row.model, *(float(row.cells[name]) for name in ("img_size", "params_m", "gmacs")))
        if shapes is not None:
            batched = {name: (row.batch, *shape[1:]) for name, shape in shapes.items()}
            timings.append(row._replace(options={**row.options, "shapes": batched}) if shapes else row)
    return timings


def _setting(row: ModelTiming) -> tuple[str, ...]:
    return row.device, row.cells["exec"], row.cells["layout"]


def _version(row: ModelTiming) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", row.cells["runtime"])]


def _shapes_of(
    graphs: Graphs, estimator: Estimator, model: str, size: float, parameters_m: float, gmacs: float
) -> dict[str, tuple[int, ...]] | None:
    """What to give the graph for images of `size`, if anything.

    None where the table's network is another, or the graph is tied to one image size.
    """
    as_stored = estimator.estimate(graphs[model], batch=1, runtime="plain")
    if abs(as_stored.parameters / 1e6 / parameters_m - 1) > _PARAMETER_TOLERANCE:
        return None
    image = as_stored._run.program.inputs[0]
    if image.tensor.shape[-1] == size:
        return {}
    shapes: dict[str, tuple[int, ...]] = {image.name: (1, 3, int(size), int(size))}
    try:
        resized = estimator.estimate(graphs[model], shapes=shapes, runtime="plain")
    except GraphError:
        return None
    is_other = resized.inaccurate_nodes or abs(resized.macs / 1e9 / gmacs - 1) > _MAC_TOLERANCE
    return None if is_other else shapes


def small_batch_timings(path: Path, graphs: Graphs) -> list[ModelTiming]:
    switches = ("cuda_graph", "include_transfers")
    table = read_table(
        path, ("source", "graph", "device", "runtime", "dtype", "batch", "latency_ms", *switches)
    )
    timings = []
    for row, (batch, latency_ms) in enumerate(
        zip(table.numbers("batch"), table.numbers("latency_ms"), strict=True)
    ):
        cells = {name: column[row] for name, column in table.columns.items()}
        options: Options = {
            "runtime": cells["runtime"],
            "dtype": cells["dtype"] or None,
            "batch": int(batch),
            "dims": {"seq": int(cells["seq"])} if cells.get("seq") else None,
            "layout": "channels_last" if "channels-last" in cells.get("note", "") else None,
            "cuda_graph": cells["cuda_graph"] == "True",
            "include_transfers": cells["include_transfers"] == "True",
        }
        if cells["graph"] in graphs:
            timings.append(
                ModelTiming(cells["graph"], cells["device"], int(batch), options, latency_ms / 1e3, cells)
            )
    return timings


def may_be_fitted(row: ModelTiming) -> bool:
    """Not where other kernels ran than today's runtime makes of the graph. Such rows only check the model."""
    runtime, version, note = row.cells["runtime"], row.cells["version"], row.cells["note"]
    is_old = (runtime == "tensorrt" and version.startswith(("7.", "8.0"))) or "nightly" in version
    return not (is_old or note in ("plugins", "fused offline"))


class PublicData(NamedTuple):
    devices: dict[str, Device]
    graphs: Graphs
    fitted_kernels: list[KernelTiming]
    #: By table.
    test_kernels: dict[str, list[KernelTiming]]
    images: list[ModelTiming]
    #: Never fitted, and neither are the shapes of their kernels.
    transformers: list[ModelTiming]
    #: From batch 1 up, under every runtime.
    small_batches: list[ModelTiming]
    #: By series: see `_harness_delays_s`.
    delays_s: dict[Hashable, float]
    #: Shared, so that each graph is bound and lowered as seldom as may be.
    estimator: Estimator

    @property
    def fitted_models(self) -> list[ModelTiming]:
        return [*self.images, *filter(may_be_fitted, self.small_batches)]

    @property
    def machines(self) -> list[tuple[str, str]]:
        tested = [row for rows in self.test_kernels.values() for row in rows]
        models = [*self.images, *self.transformers, *self.small_batches]
        kernels = {(row.device, row.source) for row in (*self.fitted_kernels, *tested)}
        return sorted(kernels | {(row.device, row.source) for row in models})

    def observations(self) -> list[Observation]:
        """The fitted kernels, then the fitted models."""
        return self.observe_kernels(self.fitted_kernels) + self.observe_models(self.fitted_models)

    def observe_kernels(self, rows: list[KernelTiming]) -> list[Observation]:
        observations = observe_kernels(map(_as_timed, rows), self.devices)
        return [
            each._replace(delay_s=self.delays_s.get(each.series, 0.0), on_zeros=_is_on_zeros(row))
            for each, row in zip(observations, rows, strict=True)
        ]

    def observe_models(self, rows: list[ModelTiming]) -> list[Observation]:
        return [
            Observation(
                row.device,
                lowered(self.graphs.estimate(self.estimator.on(self.devices[row.device]), row)),
                "wall",
                row.latency_s,
                (row.source, row.device, row.options["runtime"], row.options.get("layout")),
                is_model=True,
                source=row.source,
                family=row.family,
                worth=_IMAGE_SERIES_WORTH if row.source == "timm" else _SMALL_BATCH_SERIES_WORTH,
            )
            for row in rows
        ]

    def ratios(self, rows: Sequence[ModelTiming], device_for: Callable[[ModelTiming], Device]) -> Floats:
        """Predicted over measured, from `estimate` itself."""
        estimates = (self.graphs.estimate(self.estimator.on(device_for(row)), row) for row in rows)
        return np.array([each.latency_s / row.latency_s for each, row in zip(estimates, rows, strict=True)])


def read_public_data(folder: PathLike) -> PublicData:
    tables, graphs = Path(folder, "measurements"), Graphs(Path(folder, "graphs"))
    if not (tables.is_dir() and Path(folder, "graphs").is_dir()):
        raise FileError(f"{folder} is not the data folder: that has measurements/ and graphs/ in it.")
    kernels = {name: read_timings(tables / f"{name}.csv") for name in KERNEL_TABLES}
    estimator = Estimator("h100-sxm")
    images = image_timings(tables / "models_timm_gpu.csv", graphs, estimator)
    transformers = transformer_timings(tables / "models_transformer.csv", graphs)
    small = small_batch_timings(tables / "models_small_batch.csv", graphs)
    if not (images and transformers):
        raise FileError(
            f"{folder} lacks the graphs of the measured models. Put them in graphs/ as NAME.onnx."
        )

    reserved = {sizes for row in transformers for sizes in _kernel_sizes(graphs, estimator, row)}
    every = [row for rows in kernels.values() for row in rows]
    fitted = [row for row in every if not _is_test(row.shape) and _sizes(row.shape) not in reserved]
    tests = {name: [row for row in rows if _is_test(row.shape)] for name, rows in kernels.items()}
    names = sorted({row.device for row in every} | {row.device for row in (*images, *transformers, *small)})
    devices = {name: catalog.device(name).datasheet() for name in names}
    return PublicData(
        devices,
        graphs,
        _thinned(fitted),
        tests,
        images,
        transformers,
        small,
        _harness_delays_s(fitted),
        estimator,
    )


def _as_timed(row: KernelTiming) -> KernelTiming:
    """The causal rows of the attention table, prefill and decode, include writing a paged KV cache."""
    is_cached = isinstance(row.shape, AttentionShape) and row.shape.causal
    return row._replace(shape=row.shape._replace(op="cached_attention")) if is_cached else row


def _is_on_zeros(row: KernelTiming) -> bool:
    """DeepBench makes its 16-bit operands by truncating random fractions to integers."""
    return row.source == "deepbench" and row.dtype == "float16"


def _harness_delays_s(rows: Iterable[KernelTiming]) -> dict[Hashable, float]:
    """NeuSight's convolutions each carry a delay of 0 to several hundred microseconds that no size explains.

    It is no part of a convolution's cost, so it is kept out of the terms. Its typical length is how far the
    median of the smallest convolutions lies above the fastest of them.
    """
    smallest: dict[Hashable, list[float]] = defaultdict(list)
    for row in rows:
        conv = row.shape
        if isinstance(conv, ConvShape) and row.source == "neusight" and conv.c_in <= _FEW_CHANNELS:
            products = conv.batch * conv.h * conv.w * conv.c_in * conv.c_out
            smallest[series_of(row)] += [row.latency_s] if products <= _FEW_PRODUCTS else []
    return {series: median(times_s) - min(times_s) for series, times_s in smallest.items() if times_s}


def _sizes(shape: KernelShape) -> tuple[int, ...]:
    """What makes two rows one shape, whatever the operator."""
    if isinstance(shape, GemmShape):
        return (shape.batch, shape.m, shape.n, shape.k)
    return (shape.rows * shape.cols,) if isinstance(shape, VectorShape) else shape[1:]


def _kernel_sizes(graphs: Graphs, estimator: Estimator, row: ModelTiming) -> Iterator[tuple[int, ...]]:
    for work, _ in lowered(graphs.estimate(estimator, row)).kernels:
        yield from ((gemm.batch, gemm.m, gemm.n, gemm.k) for gemm in work.gemms)
        yield (work.elements,)


def _hash(shape: KernelShape) -> int:
    return crc32(repr(_sizes(shape)).encode())


def _is_test(shape: KernelShape) -> bool:
    return _hash(shape) % _TEST_SHAPE_EVERY == 0


def _thinned(rows: Iterable[KernelTiming]) -> list[KernelTiming]:
    by_series: dict[Hashable, list[KernelTiming]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: crc32(repr(row.shape).encode())):
        by_series[series_of(row)].append(row)
    return [row for series in by_series.values() for row in series[:_MOST_FITTED_A_SERIES]]
