"""Estimate: what `estimate` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import networkx as nx

from costmodel.common.caveats import GUESSED_SIZES
from costmodel.common.rendering import Reported, render
from costmodel.estimator import confidence, result_rows
from costmodel.estimator.fallback import FallbackRow
from costmodel.estimator.kernel_tables import KernelTables
from costmodel.estimator.run import Run
from costmodel.frontends.node_attributes import ESTIMATED_TIME, stated_time_s
from costmodel.hardware.parallel import Parallel
from costmodel.passes.training.options import Training

if TYPE_CHECKING:
    import pandas as pd

#: Each table's row type, and where its rows come from.
_TABLES: dict[str, tuple[Any, Callable[[Run], Iterable[Any]]]] = {
    "caveats": (result_rows.CaveatRow, methodcaller("caveat_rows")),
    "lanes": (result_rows.LaneRow, methodcaller("lane_rows")),
    "memory": (result_rows.MemoryRow, methodcaller("memory_rows")),
    "pools": (result_rows.PoolRow, lambda run: run.pool_rows),
    "nodes": (result_rows.NodeRow, methodcaller("node_rows")),
    "kernels": (result_rows.KernelRow, methodcaller("kernel_rows")),
    "tensors": (result_rows.TensorRow, methodcaller("tensor_rows")),
    "buffers": (result_rows.BufferRow, methodcaller("buffer_rows")),
    "timeline": (result_rows.SpanRow, methodcaller("span_rows")),
    "fallbacks": (FallbackRow, methodcaller("fallback_rows")),
}
#: Those that only a training step has.
_OF_TRAINING = ("time_by_phase_s", "memory_by_kind_bytes", "mfu", "samples_per_s", "trained_parameters")
#: Figures that are worked out on first use, and saved.
_FIGURES = (
    *(
        "interval_s",
        "notes",
        "specs",
        "macs",
        "flops",
        "parameters",
        "weight_bytes",
        "peak_memory_bytes",
        "fits",
    ),
    *("bottleneck", "time_by_bound_s", "inaccurate_share", "inaccurate_nodes", "critical_path"),
    *_OF_TRAINING,
    *("critical_path_s", "edges", "reserved_memory_bytes", "tf32", "host_wait_s", "runs_per_s"),
)
#: What a report may lack, as the first ones did.
_OPTIONAL = dict.fromkeys(
    (
        "parallel",
        "edits",
        "cuda_graph",
        "reserved_memory_bytes",
        "tf32",
        "host_cpu",
        "host_wait_s",
        "runs_per_s",
    )
)
_OPTIONAL |= dict.fromkeys(("training", "micro_batches", *_OF_TRAINING))
#: A driver's version, or another program on the device, moves the limit by about this much.
_NEAR_THE_LIMIT = 0.05


@dataclass(eq=False, repr=False, kw_only=True)
class Estimate(KernelTables, Reported):
    """A graph's predicted cost on a device. docs/api.md lists every attribute and column."""

    #: The graph's.
    name: str
    device_name: str
    latency_s: float
    runtime: str
    dtype: str | None
    weight_dtype: str | None
    layout: str | None
    threads: int | None
    #: Whether the kernels are replayed as a CUDA graph. None: no GPU, or a report that does not say.
    cuda_graph: bool | None
    #: The CPU that launches the kernels, by its name or its number. None: the reference host, or no GPU.
    host_cpu: str | float | None = None
    dims: dict[str, int]
    #: The changes to the model's structure that were priced, as the option takes them.
    edits: dict[str, Any] | None = None
    #: None: the run was not laid out over identical devices.
    parallel: Parallel | None
    #: None, here and in every figure of a training step: it is inference.
    training: Training | None = None
    #: How many forward and backward passes a device makes in one step.
    micro_batches: int | None = None
    #: None in one read from a file, which comes with everything worked out.
    _scheduled: Run | None = None
    _rows: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def _run(self) -> Run:
        assert self._scheduled is not None
        return self._scheduled

    @cached_property
    def interval_s(self) -> tuple[float, float] | None:
        return confidence.interval_s(self._run)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """What else a reader should know, such as that the device is uncalibrated."""
        found = []
        if edits := self._run.setups[0].settings.edits:
            found.append(f"This is not the model as it is, but edited: {', '.join(edits.described())}.")
        if guess := self.guessed_size:
            found.append(f"This rests on a guessed size: {guess.detail}. To settle it: {guess.fix}.")
        if self.near_memory_limit:
            found.append(
                f"Memory is within {_NEAR_THE_LIMIT:.0%} of the limit, so whether it fits may go either way."
            )
        return tuple(dict.fromkeys([*found, *confidence.notes(self._run)]))

    @property
    def guessed_size(self) -> result_rows.CaveatRow | None:
        """Of the sizes that had to be guessed, the one that reaches the most nodes: the first to pin."""
        guesses = [row for row in self.rows("caveats") if row.reason in GUESSED_SIZES]
        return max(guesses, key=lambda row: len(row.nodes), default=None)

    @cached_property
    def tf32(self) -> str | None:
        """Which float32 products ran in TF32: "all", "convolutions" (and recurrences) or "off"."""
        return self._run.tf32

    @cached_property
    def reserved_memory_bytes(self) -> int | None:
        """The peak with the allocator's slack. None only in a report that was saved without it."""
        return max(self._run.reserved_bytes)

    @cached_property
    def host_wait_s(self) -> float | None:
        """How long the devices stand idle for their hosts. None in a report that was saved without it."""
        return self._run.host_wait_s

    @cached_property
    def runs_per_s(self) -> float | None:
        """When runs follow one another through the lanes. None without any time, or in an older report."""
        return 1 / period_s if (period_s := self._run.period_s) else None

    def _running_s(self, kernel: result_rows.KernelRow) -> float:
        """In a report without `host_wait_s`, a kernel's time includes its wait."""
        return kernel.time_s - kernel.wait_s if self.host_wait_s is None else kernel.time_s

    @property
    def near_memory_limit(self) -> bool:
        return any(
            abs(row.peak_bytes + row.reserve_bytes - row.capacity_bytes)
            <= _NEAR_THE_LIMIT * row.capacity_bytes
            for row in self.rows("memory")
            if row.capacity_bytes
        )

    @cached_property
    def specs(self) -> dict[str, dict[str, Any]]:
        """The spec of each device, by its lane's name."""
        return {setup.name: setup.device.to_dict() for setup in self._run.setups}

    @cached_property
    def macs(self) -> int:
        return self._run.counts[0]

    @cached_property
    def flops(self) -> int:
        return self._run.counts[1]

    @cached_property
    def parameters(self) -> int:
        return self._run.parameters

    @cached_property
    def weight_bytes(self) -> int:
        return self._run.weight_bytes

    @cached_property
    def peak_memory_bytes(self) -> int:
        return max(int(device.peak_bytes) for device in self.rows("memory"))

    @cached_property
    def fits(self) -> bool | None:
        verdicts = {device.fits for device in self.rows("memory")}
        return False if False in verdicts else None if None in verdicts else True

    @cached_property
    def time_by_bound_s(self) -> dict[str, float]:
        return self._run.time_by_bound()

    @cached_property
    def time_by_phase_s(self) -> dict[str, float] | None:
        """They add up to the latency."""
        return self._run.time_by_phase() if self.training else None

    @cached_property
    def memory_by_kind_bytes(self) -> dict[str, int] | None:
        """They add up to the peak."""
        return self._run.memory_by_kind() if self.training else None

    @cached_property
    def mfu(self) -> float | None:
        """The products of the forward and backward passes, over what the devices could do at their peak."""
        return self._run.mfu if self.training else None

    @cached_property
    def samples_per_s(self) -> float | None:
        step = self._run.step
        return step.batches.samples / self.latency_s if step and step.batches.samples else None

    @cached_property
    def trained_parameters(self) -> int | None:
        return self._run.step.trained_parameters if self._run.step else None

    @cached_property
    def bottleneck(self) -> str:
        """What bounds the most time: "compute", "memory", "launch" or "transfer"; "none" if nothing runs."""
        return next(iter(self.time_by_bound_s), "none")

    @cached_property
    def inaccurate_nodes(self) -> dict[str, list[str]]:
        return {name: list(map(str, caveats)) for name, caveats in self._run.caveats.items()}

    @cached_property
    def inaccurate_share(self) -> float:
        return self._run.share_of(self._run.caveats)

    @cached_property
    def critical_path(self) -> list[str]:
        return self._run.critical[0]

    @cached_property
    def critical_path_s(self) -> float:
        return self._run.critical[1]

    @cached_property
    def edges(self) -> list[tuple[str, str]]:
        """The dependencies between the rows of `nodes`."""
        return self._run.edges()

    @cached_property
    def nodes(self) -> pd.DataFrame:
        return self._frame("nodes")

    @cached_property
    def kernels(self) -> pd.DataFrame:
        return self._frame("kernels", indexed=False)

    @cached_property
    def tensors(self) -> pd.DataFrame:
        return self._frame("tensors")

    @cached_property
    def lanes(self) -> pd.DataFrame:
        return self._frame("lanes")

    @cached_property
    def memory(self) -> pd.DataFrame:
        return self._frame("memory")

    @cached_property
    def pools(self) -> pd.DataFrame:
        return self._frame("pools")

    @cached_property
    def buffers(self) -> pd.DataFrame:
        return self._frame("buffers", indexed=False)

    @cached_property
    def timeline(self) -> pd.DataFrame:
        """Empty but for a training step over several devices."""
        return self._frame("timeline", indexed=False)

    @cached_property
    def caveats(self) -> pd.DataFrame:
        return self._frame("caveats", indexed=False)

    @cached_property
    def fallbacks(self) -> pd.DataFrame:
        return self._frame("fallbacks")

    def rows(self, table: str) -> list[Any]:
        """One of the tables as named tuples, without pandas."""
        if table not in self._rows:
            self._rows[table] = list(_TABLES[table][1](self._run))
        return self._rows[table]

    def _frame(self, table: str, indexed: bool = True) -> pd.DataFrame:
        return result_rows.frame(self.rows(table), _TABLES[table][0], indexed)

    def cost_graph(self, into: nx.DiGraph[Any] | None = None) -> nx.DiGraph[Any]:
        """A graph whose nodes carry the columns of `nodes`. `into` is updated by name, and returned."""
        graph: nx.DiGraph[Any] = nx.DiGraph(name=self.name) if into is None else into
        keys = {str(key): key for key in graph}
        for row in self.rows("nodes"):
            columns = row._asdict()
            key = keys.setdefault(columns.pop("name"), row.name)
            if key in graph:
                stated_s = stated_time_s(graph.nodes[key])
                is_stated = stated_s is not None
                columns |= (
                    {"time_s": stated_s, ESTIMATED_TIME: None} if is_stated else {ESTIMATED_TIME: row.time_s}
                )
            graph.add_node(key, **columns)
        graph.add_edges_from((keys[source], keys[target]) for source, target in self.edges)
        return graph

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready: the keys are the attributes' names, and a table is a list of rows."""
        names = [entry.name for entry in fields(self) if not entry.name.startswith("_")]
        data = {name: _listed(getattr(self, name)) for name in (*names, *_FIGURES)}
        data["parallel"] = self.parallel and asdict(self.parallel)
        data["training"] = self.training and self.training.to_dict()
        return data | {table: [_listed(row._asdict()) for row in self.rows(table)] for table in _TABLES}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Estimate:
        """The reverse of `to_dict`. Raises KeyError or TypeError where `data` is something else."""
        names = [entry.name for entry in fields(cls) if not entry.name.startswith("_")]
        data = {**_OPTIONAL, "fallbacks": [], "timeline": [], **data}
        data["parallel"] = data["parallel"] and Parallel(**data["parallel"])
        data["training"] = data["training"] and Training(**data["training"])
        restored = cls(**{name: _tupled(data[name]) for name in names})
        vars(restored).update({name: data[name] for name in _FIGURES}, edges=list(_tupled(data["edges"])))
        vars(restored).update(interval_s=_tupled(data["interval_s"]), notes=_tupled(data["notes"]))
        for table, (row_type, _) in _TABLES.items():
            rows = [{**row_type._field_defaults, **row} for row in data[table]]
            restored._rows[table] = [row_type(*(_tupled(row[c]) for c in row_type._fields)) for row in rows]
        return restored

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled as its figures and tables, as the run behind it is a deep web of objects."""
        return Estimate.from_dict, (self.to_dict(),)

    def __str__(self) -> str:
        return render("text.estimate.summary", self)

    def __repr__(self) -> str:
        marked = f", {len(self.inaccurate_nodes)} inaccurate node(s)" if self.inaccurate_nodes else ""
        return f"<Estimate of {self.name} on {self.device_name}: {self.latency_s:.4g} s{marked}>"


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _listed(item) for key, item in value.items()}
    return [_listed(item) for item in value] if isinstance(value, tuple | list) else value


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value
