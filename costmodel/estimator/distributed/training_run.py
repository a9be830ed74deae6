"""A training step over several devices, read as one Run."""

from collections import Counter
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from math import inf

from costmodel.estimator import training
from costmodel.estimator.distributed.sample import Sample
from costmodel.estimator.distributed.stages import Peak, Replicas, stages_of
from costmodel.estimator.distributed.timetable import Spent, Timetable
from costmodel.estimator.layout import Layout
from costmodel.estimator.result_rows import BufferRow, LaneRow, MemoryRow, NodeRow, SpanRow
from costmodel.estimator.run import Run
from costmodel.estimator.setup import DeviceSetup
from costmodel.estimator.tasks import KernelTask
from costmodel.estimator.training import Batches, StepFacts
from costmodel.ir.step import Phase, Step
from costmodel.ir.work import Kind
from costmodel.ops.experts import EXPERTS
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
            totals.append(total := copy(task))
            total.duration_s, total.issue_s = task.duration_s * times, task.issue_s * repeats / task.repeats
            total.repeats, total.wait_s = repeats or 1, 0.0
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

    @property
    def layers_by_stage(self) -> list[int]:
        """Without what comes before and after the layers."""
        layers = range(1, len(self._sample.standing) - 1)
        return [sum(layer in layers for layer in stage.held) for stage in self._stages]

    @property
    def is_a_dense_transformer(self) -> bool:
        """Its layers have attention, fused or not, and their other products are plain ones."""
        layers = range(1, len(self._sample.standing) - 1)
        kernels = [task.kernel for task in self.order if task.kernel.steps[0].layer in layers]
        attends = any(kernel.work.attention or kernel.work.kind is Kind.SOFTMAX for kernel in kernels)
        return attends and not self.program.has(EXPERTS) and not any(kernel.work.conv for kernel in kernels)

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
    def _slack_bytes(self) -> int:
        """The allocator's own. It comes from a layer's and the loss's temporaries, so it is the sample's."""
        footprint, highest = self._sample.run.footprint, max(peak.bytes for peak in self._peaks)
        live = footprint.peaks[0].bytes
        return footprint.held_bytes(0, live + self._room_bytes - highest) - live

    @cached_property
    def _needed_bytes(self) -> list[int]:
        share = self.setups[0].trainer_fit.stranded_share
        return [
            peak.bytes + self._slack_bytes + round(share * peak.by_kind["activations"])
            for peak in self._peaks
        ]

    @cached_property
    def _ample_bytes(self) -> list[int]:
        """What the allocator would come to hold, if nothing made it give up its cache."""
        share, held = self.setups[0].trainer_fit.cached_share, []
        for stage, peak in zip(self._stages, self._peaks, strict=True):
            freed = peak.by_kind["weights"] + peak.by_kind["activations"] + stage.gathered_bytes
            held.append(peak.bytes + self._slack_bytes + round(share * freed))
        return held

    @cached_property
    def reserved_bytes(self) -> list[int]:
        pairs = zip(self._needed_bytes, self._ample_bytes, strict=True)
        return [max(needed, int(min(ample, self._room_bytes))) for needed, ample in pairs]

    @property
    def needs_its_cache_freed(self) -> bool:
        return max(self._needed_bytes) <= self._room_bytes < max(self._ample_bytes)

    def memory_rows(self) -> Iterator[MemoryRow]:
        capacity = self._layout.cluster.device.usable_memory_bytes
        for stage, peak, needed in zip(self._stages, self._peaks, self._needed_bytes, strict=True):
            weights, fits = peak.by_kind["weights"], None if capacity is None else needed <= self._room_bytes
            reserve = needed - peak.bytes + (round(capacity - self._room_bytes) if capacity else 0)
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
        left_out_s = {row.lane: (row.start_s, row.end_s) for row in self.span_rows() if row.kind == "steady"}
        for stage, turns, peak in zip(self._stages, self._timetable.turns, self._peaks, strict=True):
            for kind in ("gradients", "optimizer"):
                yield BufferRow(kind, stage.name, peak.by_kind[kind], 0.0, self.latency_s, None, True, kind)
            saved = []
            for micro_batch, chunk, _ in (turn for turn in turns if not turn.backward):
                start_s, end_s = (span_s(Turn(micro_batch, chunk, back))[back] for back in (False, True))
                saved.append((f"saved by chunk {chunk + 1}", stage.saved_bytes(chunk), start_s, end_s))
            if steady := left_out_s.get(stage.name):
                # The micro-batches that were not scheduled keep the stage as full as it ever is.
                most = max(accumulate(stage.saved_bytes(t.chunk) * (-1) ** t.backward for t in turns))
                live = sum(size for _, size, start_s, end_s in saved if start_s < sum(steady) / 2 < end_s)
                saved += [("saved by the other micro-batches", most - live, *steady)] * (most > live)
            for name, size, start_s, end_s in saved:
                is_live = start_s <= self._peak_s(peak) <= end_s
                yield BufferRow(name, stage.name, size, start_s, end_s, None, is_live)


_COUNTED = ("macs", "flops", "bytes", "repeats")
