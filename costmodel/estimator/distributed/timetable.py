"""A training step on the scheduler's lanes: one a stage, one for its replicas' traffic, and one a link.

Overlap, the pipeline's bubble and waiting for the host all follow from the order and the needs of the jobs.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from costmodel.common.errors import OptionError
from costmodel.estimator.distributed.sample import COMMUNICATION, Sample, Segment
from costmodel.estimator.distributed.stages import Replicas, Stage
from costmodel.estimator.layout import Layout
from costmodel.estimator.result_rows import SpanRow
from costmodel.schedule.pipelines import Turn, turns_of
from costmodel.schedule.policies import Fifo
from costmodel.schedule.scheduler import Task, schedule
from costmodel.timing.collectives import link_between
from costmodel.timing.link import transfer_time

#: DistributedDataParallel reduces gradients in buckets of this size.
_BUCKET_BYTES = 25 * 2**20
#: One round of micro-batches fills the pipeline, one shows its steady pace, and one drains it.
_ROUNDS = 3
_PASSES = ("forward", "backward")
_SEND, _GATHER, _REDUCE = "send", "gather weights", "reduce gradients"


@dataclass(slots=True, eq=False)
class _Job(Task):
    """Its name is its kind."""

    turn: Turn | None = None
    #: None: all of the turn's chunk.
    layer: int | None = None
    #: What a stage's own job does.
    segment: Segment | None = None


class _Piece(NamedTuple):
    layer: int | None
    segment: Segment


class Spent(NamedTuple):
    """One stage's time in a whole step, but for its bubble."""

    phases_s: dict[str, float]
    #: The part of the phases in which it waits for its host.
    host_wait_s: float


class Timetable:
    """Only a few rounds of micro-batches are scheduled. Each other takes as long as the steady one."""

    def __init__(
        self, sample: Sample, layout: Layout, stages: Sequence[Stage], replicas: Replicas, micro_batches: int
    ) -> None:
        self._sample, self._layout, self._stages, self._replicas = sample, layout, stages, replicas
        count, virtual = len(stages), layout.parallel.virtual_stages
        if virtual > 1 and micro_batches % count:
            raise OptionError(
                f"virtual_stages={virtual} needs a multiple of pp={count} micro-batches, not {micro_batches}."
            )
        self._scheduled = min(micro_batches, _ROUNDS * count + micro_batches % count)
        self._left_out = micro_batches - self._scheduled
        self.turns = [turns_of(index, count, virtual, self._scheduled) for index in range(count)]
        self._lanes: dict[str, list[_Job]] = defaultdict(list)
        self._pieces: dict[tuple[int, bool, bool], list[_Piece]] = {}
        #: The first and the last job of each pass.
        self._ends: dict[Turn, tuple[_Job, _Job]] = {}
        self._link = link_between(layout.cluster, layout.stage_devices)
        for stage, turns in zip(stages, self.turns, strict=True):
            self._lay_passes(stage, turns)
        self._lay_transfers()
        self._lay_updates()
        jobs = [job for lane in self._lanes.values() for job in lane]
        schedule(jobs, Fifo(), {stages[0].name: sample.run.models[0].run_overhead_s} if count == 1 else {})
        self._cut_s = self._skipped_s = 0.0
        if self._left_out:
            first_s, self._cut_s = (self._ends[Turn(index, 0, True)][1].end_s for index in (0, count))
            self._skipped_s = (self._cut_s - first_s) * (self._left_out // count)
        self.latency_s = max(job.end_s for job in jobs) + self._skipped_s

    # Laying out the jobs

    def _add(self, job: _Job) -> _Job:
        """Each job needs the one before it on its lane."""
        lane = self._lanes[job.lane]
        job.needs = [*job.needs, *lane[-1:]]
        lane.append(job)
        return job

    def _exchange(self, stage: Stage, kind: str, time_s: float, needs: Sequence[Task], served: _Job) -> _Job:
        return self._add(_Job(kind, _stream(stage), time_s, needs, turn=served.turn, layer=served.layer))

    def _lay_passes(self, stage: Stage, turns: Sequence[Turn]) -> None:
        replicas, own = self._replicas, self._lanes[stage.name]
        for turn in turns:
            gathers, reduces = self._traffic(turn)
            first, unsent, waiting = len(own), [0, 0], list[tuple[float, _Job]]()
            for layer, segment in self._pieces_of(stage, turn, by_layer=gathers or reduces):
                job = _Job(
                    _PASSES[turn.backward], stage.name, segment.device_s, repeats=segment.launches,
                    issue_s=segment.issue_s, turn=turn, layer=layer, segment=segment,
                )  # fmt: skip
                if layer is not None and (gathers or reduces):
                    gather_s = self._lay_gather(stage, job) if gathers else 0.0
                    # A reduction is issued after the next layer's gather, which would otherwise wait for it.
                    reduce_s = self._lay_reductions(stage, waiting)
                    self._run_beside(stage, job, [time_s for time_s in (gather_s, reduce_s) if time_s])
                    unsent = [a + b.gradient_bytes for a, b in zip(unsent, stage.held[layer], strict=True)]
                    if reduces and (sum(unsent) >= _BUCKET_BYTES or layer == stage.chunks[turn.chunk][0]):
                        waiting, unsent = [(replicas.reduce_s(unsent), job)], [0, 0]
                self._add(job)
            self._lay_reductions(stage, waiting)
            self._ends[turn] = own[first], own[-1]
        if replicas.exist and replicas.zero < 2 and not replicas.overlap:
            time_s = replicas.reduce_s([part.gradient_bytes for part in stage.total])
            self._add(_Job(_REDUCE, _stream(stage), time_s, own[-1:]))

    def _traffic(self, turn: Turn) -> tuple[bool, bool]:
        """Whether a pass gathers weights, and whether it reduces gradients, layer by layer."""
        zero, overlap = self._replicas.zero, self._replicas.overlap
        if turn.backward:
            return zero == 3, zero > 1 or (overlap and turn.micro_batch == self._scheduled - 1)
        return zero == 3 or (zero > 0 and overlap and not turn.micro_batch), False

    def _lay_gather(self, stage: Stage, job: _Job) -> float:
        """ZeRO 3 has no room to fetch further ahead than the next layer."""
        assert job.layer is not None
        own, replicas = self._lanes[stage.name], self._replicas
        needs = (own[-2:-1] if replicas.overlap else own[-1:]) if replicas.zero == 3 else []
        if time_s := replicas.gather_s(stage.held[job.layer]):
            job.needs = [self._exchange(stage, _GATHER, time_s, needs, job)]
        return time_s

    def _lay_reductions(self, stage: Stage, waiting: list[tuple[float, _Job]]) -> float:
        if not waiting:
            return 0.0
        time_s, job = waiting.pop()
        self._exchange(stage, _REDUCE, time_s, [job], job)
        return time_s

    def _run_beside(self, stage: Stage, job: _Job, exchanges_s: Sequence[float]) -> None:
        """The host issues them too. On a stream of their own they slow the job; otherwise they hold it up."""
        job.issue_s += len(exchanges_s) * self._sample.collective_issue_s * bool(job.issue_s)
        if self._replicas.overlap:
            job.duration_s += self._sample.contention * min(sum(exchanges_s), job.duration_s)
        else:
            job.needs = self._lanes[_stream(stage)][-1:]

    def _pieces_of(self, stage: Stage, turn: Turn, by_layer: bool) -> list[_Piece]:
        """A host runs ahead throughout, unless it waits for each pass's input or reads its results."""
        key = (turn.chunk, turn.backward, by_layer)
        if key not in self._pieces:
            layers, fit = stage.chunks[turn.chunk][:: -1 if turn.backward else 1], self._sample.fit
            segments = [self._sample.segment(layer, turn.backward) for layer in layers]
            if len(self._stages) > 1 or self._sample.trainer.waits_between_passes:
                segments = _with_host_waits(segments, _PASSES[turn.backward], fit.exposed_issue)
            if len(self._stages) > 1:
                handover_s = fit.handover_us * 1e-6
                segments[0] = _joined([segments[0], Segment({COMMUNICATION: handover_s}, handover_s)])
            is_whole = len(self._stages) > 1 and not by_layer
            self._pieces[key] = (
                [_Piece(None, _joined(segments))] if is_whole else [*map(_Piece, layers, segments)]
            )
        return self._pieces[key]

    def _lay_transfers(self) -> None:
        """Each tensor rank sends its slice of what a chunk hands on, and gets the gradient of that back."""
        parallel, stages, sample = self._layout.parallel, self._stages, self._sample
        slices = 1 if parallel.sequence_parallel else parallel.tp
        times_s = {
            chunk: transfer_time(self._link, sample.sent_bytes[sample.standing[layers[-1]]] // slices).time_s
            for stage in stages
            for chunk, layers in stage.chunks.items()
        }
        for stage, turns in zip(stages, self.turns, strict=True):
            lanes = [f"{stage.name}->{other.name}" for other in stages]
            for turn in turns:
                onward = turn.chunk + (-1 if turn.backward else 1)
                if ends := self._ends.get((turn.micro_batch, onward, turn.backward)):  # type: ignore[call-overload]
                    lane, time_s = lanes[onward % len(stages)], times_s[min(turn.chunk, onward)]
                    sent = self._add(_Job(_SEND, lane, time_s, self._ends[turn][1:], turn=turn))
                    ends[0].needs = [*ends[0].needs, sent]

    def _lay_updates(self) -> None:
        """The gradients' norm is that of all stages, so no optimiser starts before all are there."""
        stages, replicas, whole = self._stages, self._replicas, self._sample.optimizer
        complete = [
            job for stage in stages for lane in (stage.name, _stream(stage)) for job in self._lanes[lane][-1:]
        ]
        # Stages that read one weight, as the first and the last do a tied embedding, swap its gradients.
        tied = [
            held
            for readers, held in self._sample.shared
            if sum(not readers.isdisjoint(s.held) for s in stages) > 1
        ]
        if size := sum(held.gradient_bytes for held in tied):
            time_s = transfer_time(self._link, size).time_s
            complete = [self._add(_Job("reduce tied gradients", _stream(stages[0]), time_s, complete))]
        for stage in stages:
            time_s, issue_s = whole.device_s * stage.optimizer_scale, whole.issue_s * (len(stages) == 1)
            update = _Job("optimizer", stage.name, time_s, complete, repeats=whole.launches, issue_s=issue_s)
            self._add(update).segment = Segment({"optimizer": time_s}, time_s)
            if 0 < replicas.zero < 3 and not replicas.overlap:
                self._exchange(stage, _GATHER, replicas.gather_s(stage.total), [update], update)

    # Reading the schedule

    def _weight(self, job: _Job) -> int:
        """How many jobs of the whole step it stands for."""
        return 1 + self._left_out * bool(job.turn and job.turn.micro_batch == len(self._stages))

    def busy_s(self) -> dict[str, float]:
        lanes = [(name, lane) for name, lane in self._lanes.items() if lane]
        return {name: sum(self._weight(job) * job.duration_s for job in lane) for name, lane in lanes}

    def spent(self, stage: Stage) -> Spent:
        """Communication is what the other work does not hide. Waiting for another stage is not counted."""
        phases_s: dict[str, float] = defaultdict(float)
        host_wait_s = 0.0
        passes_end_s = max(self._lanes[other.name][-2].end_s for other in self._stages)
        for job in self._lanes[stage.name]:
            assert job.segment
            weight = self._weight(job)
            for phase, time_s in job.segment.phases_s.items():
                phases_s[phase] += weight * time_s
            phases_s[job.name] += weight * job.wait_s
            host_wait_s += weight * (job.wait_s + job.segment.host_wait_s)
            passed_s = [need.end_s for need in job.needs if need.name in (*_PASSES, _SEND)]
            held_up_s = job.start_s - (max(passed_s, default=0.0) if job.turn else passes_end_s)
            phases_s[COMMUNICATION] += weight * (held_up_s + job.duration_s - job.segment.device_s)
        updated_s = max(self._lanes[other.name][-1].end_s for other in self._stages)
        phases_s[COMMUNICATION] += self.latency_s - self._skipped_s - updated_s
        return Spent(dict(phases_s), host_wait_s)

    def span_s(self, turn: Turn) -> tuple[float, float]:
        first, last = self._ends[turn]
        return first.start_s + self._shift_s(first), last.end_s + self._shift_s(last)

    def _shift_s(self, job: _Job) -> float:
        return self._skipped_s if job.start_s >= self._cut_s else 0.0

    def spans(self) -> Iterator[SpanRow]:
        """The micro-batches that were left out are one span on each lane that they use."""
        for name, lane in self._lanes.items():
            gap_s = 0.0 if any(self._weight(job) > 1 for job in lane) else None
            for job in lane:
                shift_s = self._shift_s(job)
                if gap_s is not None and shift_s:
                    yield SpanRow(
                        f"{self._left_out} more micro-batches", "steady", name, gap_s, gap_s + shift_s
                    )
                gap_s = None if shift_s or gap_s is None else job.end_s
                if job.duration_s:
                    start_s = job.start_s + job.wait_s + shift_s
                    yield SpanRow(self._title(job), job.name, name, start_s, job.end_s + shift_s)

    def _title(self, job: _Job) -> str:
        if job.turn is None:
            return job.name
        title = f"{job.name} {job.turn.micro_batch + 1 + self._left_out * bool(self._shift_s(job))}"
        if job.layer is not None:
            ends = {0: "before the layers", len(self._sample.standing) - 1: "after the layers"}
            return f"{title}, {ends.get(job.layer, f'layer {job.layer}')}"
        return title + f", chunk {job.turn.chunk + 1}" * (self._layout.parallel.virtual_stages > 1)


def _stream(stage: Stage) -> str:
    return f"{stage.name}:replicas"


def _with_host_waits(segments: Sequence[Segment], phase: str, exposed: float) -> list[Segment]:
    """Each as long as it takes in a pass whose host starts when the device does."""
    tasks = [Task("", "", part.device_s, repeats=part.launches, issue_s=part.issue_s) for part in segments]
    pairs = zip(segments, schedule(tasks, Fifo(), {}), strict=True)
    waits_s = [task.wait_s + exposed * min(part.issue_s, part.device_s) for part, task in pairs]
    return [
        _joined([part, Segment({phase: wait_s}, wait_s, host_wait_s=wait_s)])
        for part, wait_s in zip(segments, waits_s, strict=True)
    ]


def _joined(parts: Sequence[Segment]) -> Segment:
    device_s, host_wait_s = sum(part.device_s for part in parts), sum(part.host_wait_s for part in parts)
    return Segment(_summed([part.phases_s for part in parts]), device_s, host_wait_s=host_wait_s)


def _summed(parts: Sequence[Mapping[str, float]]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)
