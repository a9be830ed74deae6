"""estimate() and Estimator: a graph through each stage in turn, to a scheduled run."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Unpack

from costmodel.binding.conflicts import bound_program
from costmodel.common.cache import ByIdentity, Cache, collector_paused
from costmodel.common.errors import InaccurateError, OptionError
from costmodel.estimator.layout import Layout, layout_of
from costmodel.estimator.lowering import Lowered, lower
from costmodel.estimator.options import Options, Settings, read_options
from costmodel.estimator.placement import device_choices, place
from costmodel.estimator.result import Estimate
from costmodel.estimator.run import Run
from costmodel.estimator.setup import DeviceSetup, Timer
from costmodel.estimator.sources import GraphLike, checked_graph_of
from costmodel.estimator.tasks import resident_bytes, timed
from costmodel.estimator.training import Batches, StepFacts, batch_names, split_batch, training_program
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.frontends.networkx_reader import LastRead
from costmodel.hardware import catalog
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.cluster import Cluster
from costmodel.ir.program import Pass, Program
from costmodel.ops.costing import Costing
from costmodel.passes.folding import fold_weights, has_weight_arithmetic
from costmodel.passes.precision import EIGHT_BITS, retype, usual_float_of
from costmodel.schedule.scheduler import schedule
from costmodel.timing.link import host_link


def estimate(graph: GraphLike, device: DeviceLike | Cluster, **options: Unpack[Options]) -> Estimate:
    """How long `graph` takes on `device`, why, and whether it fits. docs/api.md lists the options."""
    with collector_paused():
        estimator = Estimator(device, **options)
        return estimator.estimate(checked_graph_of(graph))


class Estimator:
    """A device and options, set up once. It keeps a bounded cache between graphs. Threads may share it."""

    def __init__(self, device: DeviceLike | Cluster, **options: Unpack[Options]) -> None:
        self._target = device if isinstance(device, Cluster) else catalog.device(device)
        self._options, self._own_settings = options, read_options(options)
        self._cache = Cache()

    def on(self, device: DeviceLike | Cluster) -> Estimator:
        """An Estimator for another device, which shares this one's options and cache."""
        other = Estimator(device, **self._options)
        other._cache = self._cache
        return other

    def estimate(self, graph: GraphLike | CheckedGraph, **options: Unpack[Options]) -> Estimate:
        """An option given here replaces the Estimator's own, for this call."""
        settings = self._settings(options)
        costing = Costing(settings.rules, self._cache)
        layout = layout_of(self._target, settings.parallel, settings.placement is not None)
        with collector_paused():
            checked = self._read(graph)
            if settings.training:
                run = self._train(checked, settings, costing, layout)
            elif layout:
                run = self._run_in_parallel(checked, settings, costing, layout)
            else:
                run = self._run_as_placed(checked, settings, costing)
            run.asked = checked, {**self._options, **options}
            result = _result(run, settings, _whole_dims(run, checked))
        if settings.strict and result.inaccurate_nodes:
            name, reasons = next(iter(result.inaccurate_nodes.items()))
            count = len(result.inaccurate_nodes)
            raise InaccurateError(f"strict: {count} node(s) are inaccurate, first {name!r}: {reasons[0]}")
        return result

    def _run_as_placed(self, checked: CheckedGraph, settings: Settings, costing: Costing) -> Run:
        target = self._target
        cluster, devices = (
            (target, target.devices) if isinstance(target, Cluster) else (None, {target.name: target})
        )
        setups = [DeviceSetup(*named, settings, costing, self._cache) for named in devices.items()]
        bound = self._bind(checked, settings, costing)
        choices = device_choices(checked, setups, settings.placement)
        runs = [self._run(checked, bound, cluster, setups, used) for used in choices]
        return runs[0] if len(runs) == 1 else min(runs, key=_merit)

    def _run_in_parallel(
        self, checked: CheckedGraph, settings: Settings, costing: Costing, layout: Layout
    ) -> Run:
        """One rank of one replica, with a lane for each stage."""
        device, names = layout.cluster.device, layout.stage_names
        setups = [DeviceSetup(name, device, settings, costing, self._cache, layout) for name in names]
        whole = self._bind(
            checked, replace(settings, bindings=layout.of_a_replica(settings.bindings)), costing
        )
        own = self._cache.stage(
            ("shard", whole, layout.parallel),
            lambda: layout.rank_program(whole),
            lambda program: len(program.steps),
        )
        return replace(self._run(checked, own, layout.stages(), setups, setups), stored=whole)

    def _train(
        self, checked: CheckedGraph, settings: Settings, costing: Costing, layout: Layout | None
    ) -> Run:
        device = layout.cluster.device if layout else self._target
        if isinstance(device, Cluster):
            raise OptionError("training= takes one device, or identical ones: Cluster.of(device, count).")
        assert settings.training
        setup = DeviceSetup(device.name, device, settings, costing, self._cache, layout)
        bindings = layout.of_a_replica(settings.bindings) if layout else settings.bindings
        batches = split_batch(checked, bindings, settings.training)
        bound = self._bind(checked, replace(settings, bindings=batches.bindings), costing)
        if layout and layout.cluster.count > 1:
            return self._train_in_parallel(checked, bound, setup, layout, batches)
        types = (settings.dtype, settings.weight_dtype, device.kind, settings.layout, setup.threads == 1)
        program, gradients = self._cache.stage(
            ("train", bound, setup.runtime, settings.training, batches.count, *types),
            lambda: training_program(bound, setup, batches.count),
            lambda made: len(made[0].steps),
        )
        run = self._scheduled(checked, bound, program, None, [setup], [setup])
        run.step = StepFacts(batches, sum(weight.tensor.size for weight in gradients))
        return run

    def _train_in_parallel(
        self, checked: CheckedGraph, bound: Program, setup: DeviceSetup, layout: Layout, batches: Batches
    ) -> Run:
        """One rank is priced on one of each kind of layer, and the step is put together from that."""
        from costmodel.estimator.distributed.sample import price_sample
        from costmodel.estimator.distributed.training_run import ParallelStep

        settings, summed = setup.settings, min(batches.count, 2)
        timing = (
            setup.host,
            ByIdentity(setup.training_fit),
            settings.threads,
            settings.include_transfers,
            ByIdentity(settings.op_estimator),
        )
        choices = (settings.dtype, settings.weight_dtype, settings.new_queue)
        run = partial(self._scheduled, checked, bound, cluster=None, setups=[setup], used=[setup])
        sample = self._cache.stage(
            ("sample", bound, setup.key, settings.training, summed, layout.rank_key, *choices, *timing),
            lambda: price_sample(bound, setup, summed, run),
            lambda made: len(made.run.order),
        )
        return ParallelStep(sample, setup, layout, batches)

    def _run(
        self,
        checked: CheckedGraph,
        bound: Program,
        cluster: Cluster | None,
        setups: Sequence[DeviceSetup],
        used: Sequence[DeviceSetup],
    ) -> Run:
        return self._scheduled(checked, bound, self._transform(bound, used), cluster, setups, used)

    def _scheduled(
        self,
        checked: CheckedGraph,
        bound: Program,
        program: Program,
        cluster: Cluster | None,
        setups: Sequence[DeviceSetup],
        used: Sequence[DeviceSetup],
    ) -> Run:
        lowered = self._lower(checked, program, cluster, setups, used)
        timers = list(map(Timer, setups, resident_bytes(lowered, setups)))
        tasks = timed(lowered, setups, timers)
        lead_s = {setup.name: timer.model.run_overhead_s for setup, timer in zip(setups, timers, strict=True)}
        order = schedule(tasks, setups[0].settings.new_queue(), lead_s)
        return Run(bound, lowered, setups, [timer.model for timer in timers], order, cluster, self._cache)

    def program(self, graph: GraphLike | CheckedGraph, **options: Unpack[Options]) -> Program:
        """The graph as stored, with its shapes bound and its weights folded. For this package's own use."""
        settings = self._settings(options)
        bound = self._bind(checked_graph_of(graph), settings, Costing(settings.rules, self._cache))
        return self._passed(bound, (fold_weights,), None, None, "float32")

    def _settings(self, options: Options) -> Settings:
        self._cache.trim()
        return read_options({**self._options, **options}) if options else self._own_settings

    def _read(self, graph: GraphLike | CheckedGraph) -> CheckedGraph:
        if isinstance(graph, CheckedGraph):
            return graph
        # Each reading works on a copy, and leaves it for the next.
        table = self._cache.table("last read")
        last_read = copy(table.get(LastRead) or LastRead())
        checked = checked_graph_of(graph, last_read)
        table[LastRead] = last_read
        return checked

    def _bind(self, checked: CheckedGraph, settings: Settings, costing: Costing) -> Program:
        if checked.at_sizes:
            checked = checked.at_sizes(
                settings.bindings.batch, settings.bindings.dims, settings.bindings.shapes
            )
        bound = self._cache.stage(
            ("bind", checked, settings.bindings.key, costing.key),
            lambda: bound_program(checked, settings.bindings, costing, self._cache.table("shapes")),
            lambda program: len(program.steps),
        )
        if (edits := settings.edits) is None:
            return bound
        return self._cache.stage(
            ("edit", bound, edits), lambda: edits.applied(bound, costing), lambda program: len(program.steps)
        )

    def _transform(self, bound: Program, used: Sequence[DeviceSetup]) -> Program:
        settings, loads = used[0].settings, tuple(dict.fromkeys(setup.runtime.load for setup in used))
        # An accelerator would hand a float that it lacks to the CPU, so its own goes first.
        choosing = [setup for setup in used if setup.device.kind == "accelerator"] or used
        floats = {usual_float_of(setup.device) for setup in choosing if settings.dtype in EIGHT_BITS}
        usual_float = floats.pop() if len(floats) == 1 else "float32"
        return self._passed(bound, loads, settings.dtype, settings.weight_dtype, usual_float)

    def _passed(
        self,
        bound: Program,
        loads: tuple[Pass, ...],
        dtype: str | None,
        weight_dtype: str | None,
        usual_float: str,
    ) -> Program:
        """The passes over the whole model, all on one fork."""

        def run_passes() -> Program:
            if not (dtype or weight_dtype or has_weight_arithmetic(bound)):
                return bound
            program = bound.fork()
            for load in loads:
                load(program)
            if dtype or weight_dtype:
                retype(program, dtype, weight_dtype, usual_float, self._cache.table("types"))
            return program.freeze()

        key = ("transform", bound, loads, dtype, weight_dtype, usual_float)
        return self._cache.stage(key, run_passes, lambda program: len(program.steps) * (program is not bound))

    def _lower(
        self,
        checked: CheckedGraph,
        program: Program,
        cluster: Cluster | None,
        setups: Sequence[DeviceSetup],
        used: Sequence[DeviceSetup],
    ) -> Lowered:
        settings = setups[0].settings
        copied = enumerate(setups if settings.include_transfers else ())
        host_links = {index: link for index, setup in copied if (link := host_link(setup.device))}
        placement = place(checked, program, cluster, setups, used)
        if cluster or host_links:
            return lower(program, setups, placement, cluster, host_links)
        return self._cache.stage(
            ("lower", program, setups[0].key),
            lambda: lower(program, setups, placement, None, {}),
            lambda lowered: len(lowered.kernels),
        )


def _merit(run: Run) -> tuple[bool, bool, float]:
    """Least for the fastest of the runs that fit. Of those that do not, for the first, which tried to.

    One that leaves an accelerator with work that it lacks comes after the others.
    """
    fits = all(row.fits is not False for row in run.memory_rows())
    return not fits, bool(run.stranded), run.latency_s if fits else 0.0


def _whole_dims(run: Run, checked: CheckedGraph) -> dict[str, int]:
    """With the batch of all micro-batches and replicas."""
    if run.step:
        return run.step.batches.whole(run.program.dims)
    layout = run.setups[0].layout
    replicas = dict.fromkeys(batch_names(checked), layout.parallel.dp) if layout else {}
    return {name: size * replicas.get(name, 1) for name, size in run.program.dims.items()}


def _result(run: Run, settings: Settings, dims: dict[str, int]) -> Estimate:
    setups, layout = run.setups, run.setups[0].layout
    launched = [setup.cuda_graph for setup in setups if setup.is_launched]
    host = settings.host_cpu if launched else None
    return Estimate(
        name=run.program.name,
        device_name=layout.title if layout else " + ".join(setup.device.name for setup in setups),
        latency_s=run.latency_s,
        runtime=" + ".join(dict.fromkeys(setup.runtime.name for setup in setups)),
        dtype=settings.dtype,
        weight_dtype=settings.weight_dtype,
        layout=settings.layout,
        edits=settings.edits and settings.edits.as_option(),
        threads=next((setup.threads for setup in setups if setup.threads), None),
        dims=dims,
        training=settings.training,
        micro_batches=run.step.batches.count if run.step else None,
        cuda_graph=any(launched) if launched else None,
        host_cpu=(host.name or host.slowness) if host else None,
        parallel=layout.parallel if layout else None,
        _scheduled=run,
    )
