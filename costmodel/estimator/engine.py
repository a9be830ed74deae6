"""estimate() and Estimator: graph, to work, to kernels, to times, to a schedule."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Unpack

from costmodel.binding.conflicts import bound_program
from costmodel.common.errors import InaccurateError, OptionError
from costmodel.estimator.interval import certainty
from costmodel.estimator.jobs import JobList
from costmodel.estimator.lowering import lowered, regions
from costmodel.estimator.members import Caches, Member, Timer
from costmodel.estimator.options import Options, Settings, read_options
from costmodel.estimator.placing import Placement, place
from costmodel.estimator.result import Estimate
from costmodel.estimator.run import Run
from costmodel.estimator.sources import GraphLike, checked_graph_of
from costmodel.estimator.weights import weight_bytes_by_device
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.frontends.networkx_reader import LastRead
from costmodel.hardware import catalog
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.cluster import Cluster
from costmodel.ir.program import Program
from costmodel.runtimes.precision import retype
from costmodel.schedule.scheduler import schedule
from costmodel.timing.link import host_link


def estimate(graph: GraphLike, device: DeviceLike | Cluster, **options: Unpack[Options]) -> Estimate:
    """How long `graph` takes on `device`, why, and whether it fits. docs/api.md lists the options."""
    estimator = Estimator(device)
    estimator._last_read = None
    return estimator.estimate(graph, **options)


class Estimator:
    """A device and options, set up once. It keeps a bounded cache between graphs."""

    def __init__(self, device: DeviceLike | Cluster, **options: Unpack[Options]) -> None:
        if isinstance(device, Cluster):
            self._cluster: Cluster | None = device
            self._devices = device.devices
        else:
            only = catalog.device(device)
            self._cluster, self._devices = None, {only.name: only}
        read_options(options)
        self._options = options
        self._specs = {name: spec.to_dict() for name, spec in self._devices.items()}
        self._caches = Caches()
        self._last_read: LastRead | None = LastRead()

    def on(self, device: DeviceLike | Cluster) -> Estimator:
        """An Estimator for another device, which shares this one's options and cache."""
        other = Estimator(device, **self._options)
        other._caches = self._caches
        return other

    def estimate(self, graph: GraphLike | CheckedGraph, **options: Unpack[Options]) -> Estimate:
        """An option given here replaces the Estimator's own, for this call."""
        settings = self._settings(options)
        with _collector_paused():
            checked = checked_graph_of(graph, self._last_read)
            members = {
                name: Member(name, spec, settings, self._caches) for name, spec in self._devices.items()
            }
            run, timers = self._run(checked, members, settings)
            result = self._result(run, timers, settings)
        if settings.strict and result.inaccurate_nodes:
            name, reasons = next(iter(result.inaccurate_nodes.items()))
            count = len(result.inaccurate_nodes)
            raise InaccurateError(f"strict: {count} node(s) are inaccurate, first {name!r}: {reasons[0]}")
        return result

    def program(self, graph: GraphLike | CheckedGraph, **options: Unpack[Options]) -> Program:
        """The graph with its shapes bound, as stored. For this package's own use."""
        return self._bound(checked_graph_of(graph), self._settings(options))

    def _settings(self, options: Options) -> Settings:
        self._caches.drop_if_full()
        return read_options({**self._options, **options})

    def _bound(self, checked: CheckedGraph, settings: Settings) -> Program:
        costing, _ = self._caches.costing(settings.rules)
        return bound_program(checked, settings.bindings, costing, self._caches.shapes)

    def _run(
        self, checked: CheckedGraph, members: Mapping[str, Member], settings: Settings
    ) -> tuple[Run, dict[str, Timer]]:
        first = next(iter(members.values()))
        stored = self._bound(checked, settings)
        program = retype(stored, settings.dtype, settings.weight_dtype, first.device, first.target.memo)
        placement = Placement({}, {})
        if self._cluster is not None:
            placement = place(checked, program, self._cluster, members, settings.placement)
        elif isinstance(settings.placement, Mapping):
            raise OptionError(f"placement needs a Cluster, but the device is {first.name} alone.")
        weight_bytes = weight_bytes_by_device(program, list(members), *placement)
        timers = {name: member.timer(weight_bytes[name]) for name, member in members.items()}

        copied = members if settings.include_transfers else {}
        host_links = {name: link for name, member in copied.items() if (link := host_link(member.device))}
        jobs = JobList(program, self._cluster, placement.homes, host_links)
        for name, region in regions(program, placement.steps, first.name):
            jobs.add(lowered(region, members[name]), name, timers[name])
        lead_s = {name: timer.model.run_overhead_s for name, timer in timers.items()}
        order = schedule(jobs.finish(), settings.new_queue(), lead_s)
        return Run(stored, program, members, placement.homes, weight_bytes, order, first.target.work), timers

    def _result(self, run: Run, timers: Mapping[str, Timer], settings: Settings) -> Estimate:
        members = run.members.values()
        interval_s, doubts = certainty(run, [timer.model for timer in timers.values()])
        notes = [note for timer in timers.values() for note in timer.model.notes]
        notes += [note for member in members for note in member.runtime.notes(member.device)]
        notes += [
            f"The spec of {member.device.name} has no host_link_gb_s, so no copies are counted."
            for member in members
            if settings.include_transfers and member.device.kind != "cpu" and not host_link(member.device)
        ]
        return Estimate(
            name=run.program.name,
            device_name=" + ".join(member.device.name for member in members),
            latency_s=run.latency_s,
            interval_s=interval_s,
            runtime=" + ".join(dict.fromkeys(member.runtime_name for member in members)),
            dtype=settings.dtype,
            weight_dtype=settings.weight_dtype,
            layout=settings.layout,
            threads=next((member.threads for member in members if member.threads), None),
            dims=dict(run.program.dims),
            notes=tuple(dict.fromkeys([*notes, *doubts])),
            specs=self._specs,
            _scheduled=run,
        )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Nearly all that an estimate allocates stays alive, so looking for garbage among it only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
