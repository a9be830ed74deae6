"""A training step over several devices, read as one Run."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import inf

from costmodel.estimator import training
from costmodel.estimator.distributed.layout import Layout
from costmodel.estimator.distributed.sample import Sample
from costmodel.estimator.distributed.stages import Peak, Replicas, stages_of
from costmodel.estimator.distributed.timetable import Spent, Timetable
from costmodel.estimator.result_rows import BufferRow, LaneRow, MemoryRow, NodeRow, SpanRow
from costmodel.estimator.run import Run
from costmodel.estimator.setup import DeviceSetup
from costmodel.estimator.tasks import KernelTask
from costmodel.estimator.training import Batches, StepFacts
from costmodel.ir.step import Phase, Step
from costmodel.schedule.pipelines import Turn
from costmodel.timing.collectives import shipped_defaults


class ParallelStep(Run):
    """Its kernels and nodes are the sample's, each with the totals of one rank of every stage over a step."""

    def __init__(self, sample: Sample, setup: DeviceSetup, layout: Layout, batches: Batches) -> None:
        assert setup.runtime.trainer
        self._sample, self._layout, self._micro_batches = sample, layout, batches.count
        replicas = Replicas(layout, setup.runtime.trainer)
        self._stages = stages_of(sample, layout, replicas)
        self._timetable = Timetable(sample, layout, self._stages, replicas, batches.count)
        self._alike = Counter(sample.standing)
        run, samples = sample.run, batches.samples and batches.samples * layout.parallel.dp
        facts = StepFacts(replace(batches, samples=samples), sample.whole_trained)
        super().__init__(run.stored, run.lowered, [setup], run.models, self._totals(), None, run.cache, facts)

    def _times_run(self, step: Step) -> float:
        """In a step of the whole model, over the sample."""
        if step.phase is Phase.OPTIMIZER:
            return sum(stage.optimizer_scale for stage in self._stages)
        return self._alike[step.layer] * self._micro_batches / self._sample.micro_batches

    def _totals(self) -> list[KernelTask]:
        totals = []
        for task in self._sample.run.order:
            times = self._times_run(step := task.kernel.steps[0])
            repeats = len(self._stages) if step.phase is Phase.OPTIMIZER else round(task.repeats * times)
            amounts = {
                "duration_s": task.duration_s * times,
                "issue_s": task.issue_s * repeats / task.repeats,
            }
            totals.append(replace(task, repeats=repeats or 1, wait_s=0.0, **amounts))  # type: ignore[arg-type]
        return totals

    @cached_property
    def latency_s(self) -> float:
        return self._timetable.latency_s

    @property
    def period_s(self) -> float:
        return self.latency_s

    @cached_property
    def counts(self) -> tuple[int, int]:
        macs = flops = 0.0
        for step in self.program.steps:
            if not (step.folded or step.inserted):
                work, runs = self.work(step.node), step.repeats * self._times_in_the_job(step)
                macs, flops = macs + work.macs * runs, flops + work.flops * runs
        return round(macs), round(flops)

    def _times_in_the_job(self, step: Step) -> float:
        sample = self._sample
        if step.phase is Phase.OPTIMIZER:
            return sample.whole_trained / sample.trained
        return self._times_run(step) * sample.whole_over_own.get(step.layer, 1.0) * self._layout.parallel.dp

    @property
    def mfu(self) -> float:
        macs = training.model_macs(self.program, self.work, self._times_in_the_job)
        peak = training.peak_flops_per_s(self.order, self.setups[0]) * self._layout.cluster.count
        return 2 * macs / (peak * self.latency_s)

    # Time

    @cached_property
    def _spent(self) -> Spent:
        """Of the stage that is busy longest."""
        busy_s = self._timetable.busy_s()
        return self._timetable.spent(max(self._stages, key=lambda stage: busy_s[stage.name]))

    @property
    def host_wait_s(self) -> float:
        return self._spent.host_wait_s

    def time_by_phase(self) -> dict[str, float]:
        times_s = dict.fromkeys(training.PHASES, 0.0) | self._spent.phases_s
        idle_s = self.latency_s - sum(times_s.values())
        phase = "bubble" if len(self._stages) > 1 else "communication"
        return times_s | {phase: max(times_s[phase] + idle_s, 0.0)}

    def time_by_bound(self) -> dict[str, float]:
        """Of the busiest stage, whose kernels are taken to be bound as those of all are."""
        phases_s, wait_s = self.time_by_phase(), self.host_wait_s
        kernels_s = {bound: s for bound, s in super().time_by_bound().items() if bound != "transfer"}
        working_s = self.latency_s - phases_s["bubble"] - phases_s["communication"] - wait_s
        times_s = Counter({bound: s * working_s / sum(kernels_s.values()) for bound, s in kernels_s.items()})
        times_s.update({"launch": wait_s, "transfer": phases_s["communication"] + phases_s["bubble"]})
        return {bound: time_s for bound, time_s in times_s.most_common() if time_s > 0}

    def lane_rows(self) -> Iterator[LaneRow]:
        devices = {stage.name for stage in self._stages}
        for name, busy_s in sorted(self._timetable.busy_s().items(), key=lambda lane: lane[0] not in devices):
            yield LaneRow(
                name, "device" if name in devices else "link", busy_s, min(busy_s / self.latency_s, 1.0)
            )

    def span_rows(self) -> Iterator[SpanRow]:
        return self._timetable.spans()

    def node_rows(self) -> Iterator[NodeRow]:
        steps = {step.name: step for step in self.program.steps if not step.inserted}
        for row in super().node_rows():
            times = self._times_run(steps[row.name]) if row.name in steps else 1
            counts = {name: round(getattr(row, name) * times) or getattr(row, name) for name in _COUNTED}
            yield row._replace(**counts)

    # Memory

    @cached_property
    def _peaks(self) -> list[Peak]:
        return [stage.peak(turns) for stage, turns in zip(self._stages, self._timetable.turns, strict=True)]

    def memory_by_kind(self) -> dict[str, int]:
        return max(self._peaks, key=lambda peak: peak.bytes).by_kind

    @property
    def weight_bytes(self) -> int:
        return self.memory_by_kind()["weights"]

    @cached_property
    def _room_bytes(self) -> float:
        """For tensors, beside the runtime's context and NCCL's buffers."""
        device, parallel = self._layout.cluster.device, self._layout.parallel
        groups = sum(ranks > 1 for ranks in (parallel.dp, parallel.tp, parallel.pp, parallel.cp, parallel.ep))
        context = self.setups[0].runtime.context_bytes(device)
        buffers = round(groups * shipped_defaults().group_mib * 2**20) if context else 0
        return (device.usable_memory_bytes or inf) - context - buffers

    @cached_property
    def reserved_bytes(self) -> list[int]:
        """The allocator's slack comes from a layer's and the loss's temporaries, so it is the sample's."""
        footprint, highest = self._sample.run.footprint, max(peak.bytes for peak in self._peaks)
        live = footprint.peaks[0].bytes
        slack = footprint.held_bytes(0, live + self._room_bytes - highest) - live
        return [peak.bytes + slack for peak in self._peaks]

    def memory_rows(self) -> Iterator[MemoryRow]:
        capacity = self._layout.cluster.device.usable_memory_bytes
        for stage, peak, reserved in zip(self._stages, self._peaks, self.reserved_bytes, strict=True):
            weights, fits = (
                peak.by_kind["weights"],
                None if capacity is None else reserved <= self._room_bytes,
            )
            reserve = reserved - peak.bytes + (round(capacity - self._room_bytes) if capacity else 0)
            yield MemoryRow(
                stage.name,
                capacity,
                weights,
                peak.bytes - weights,
                peak.bytes,
                reserve,
                fits,
                self._peak_s(peak),
            )

    def _peak_s(self, peak: Peak) -> float:
        """A forward pass peaks near its end, and a backward one near its start."""
        return self._timetable.span_s(peak.turn)[not peak.turn.backward] if peak.turn else self.latency_s

    def buffer_rows(self) -> Iterator[BufferRow]:
        """What each stage holds throughout, and what each micro-batch leaves in it for the backward pass."""
        span_s = self._timetable.span_s
        for stage, turns, peak in zip(self._stages, self._timetable.turns, self._peaks, strict=True):
            for kind in ("gradients", "optimizer"):
                yield BufferRow(kind, stage.name, peak.by_kind[kind], 0.0, self.latency_s, None, True, kind)
            for micro_batch, chunk, _ in (turn for turn in turns if not turn.backward):
                start_s, end_s = (span_s(Turn(micro_batch, chunk, back))[back] for back in (False, True))
                name, size = f"saved by chunk {chunk + 1}", stage.saved_bytes(chunk)
                yield BufferRow(
                    name, stage.name, size, start_s, end_s, None, start_s <= self._peak_s(peak) <= end_s
                )


_COUNTED = ("macs", "flops", "bytes", "repeats")
