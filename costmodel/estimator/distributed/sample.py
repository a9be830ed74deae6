"""What one rank's run of a micro-batch says about each layer: its time, its activations and its weights."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import log2
from typing import Any, NamedTuple

from costmodel.estimator.module_paths import with_modules
from costmodel.estimator.run import Run
from costmodel.estimator.setup import DeviceSetup
from costmodel.estimator.tasks import KernelTask
from costmodel.estimator.training import training_program
from costmodel.hardware.parallel import Parallel
from costmodel.ir.program import Program
from costmodel.ir.step import Phase, Role, Value
from costmodel.ir.work import Exchange
from costmodel.ops.experts import EXPERTS
from costmodel.passes.sharding.rank import shard
from costmodel.passes.sharding.sampling import Sampled, one_of_each_layer
from costmodel.passes.sharding.sequences import gather_again
from costmodel.passes.sharding.stages import number_layers
from costmodel.passes.training.options import Training
from costmodel.passes.training.parameters import Choice, choose_parameters
from costmodel.schedule.policies import Fifo
from costmodel.schedule.scheduler import Task, schedule
from costmodel.timing.collectives import collective_issue_s

#: A layer and whether it is its backward pass, which includes recomputation.
Key = tuple[int, bool]
_OPTIMIZER: Key = (-1, True)
COMMUNICATION = "communication"


class Segment(NamedTuple):
    """One pass of one micro-batch through one layer."""

    #: What the device needs if the host keeps ahead, by phase.
    phases_s: Mapping[str, float] = {}
    device_s: float = 0.0
    issue_s: float = 0.0
    launches: int = 1
    #: What it adds to the live activations and gradients by its end, and at its peak.
    kept: tuple[int, int] = (0, 0)
    peak: tuple[int, int] = (0, 0)
    #: What it gathers from the other tensor ranks.
    gathered_bytes: int = 0
    #: Where the host's time has been worked into `device_s`, how much that added.
    host_wait_s: float = 0.0


class Holding(NamedTuple):
    """Some weights, on one tensor rank."""

    weight_bytes: int = 0
    trained: int = 0
    trained_bytes: int = 0
    gradient_bytes: int = 0

    @staticmethod
    def sum(parts: Iterable["Holding"]) -> "Holding":
        return Holding(*map(sum, zip(*parts, strict=True)))


@dataclass(eq=False)
class Sample:
    run: Run
    sampled: Sampled
    #: Each trained parameter, with its gradient.
    gradients: Mapping[Value, Value]
    #: Its program is that of so many micro-batches: 1, or 2 for any number whose gradients are summed.
    micro_batches: int
    #: By layer, the whole model's arithmetic over one rank's.
    whole_over_own: Mapping[int, float]
    whole_trained: int

    def __post_init__(self) -> None:
        self.standing = self.sampled.standing
        setup = self.run.setups[0]
        assert setup.runtime.trainer and setup.layout
        self.trainer, self._overlaps_tp = setup.runtime.trainer, setup.layout.parallel.overlap_tp
        self.fit = setup.trainer_fit
        self._in_step = setup.layout.parallel.tp * setup.layout.parallel.cp
        self.contention = setup.training_fit.contention if setup.training_fit else 0.0
        groups: dict[Key, list[KernelTask]] = defaultdict(list)
        for task in self.run.order:
            groups[key_of(task)].append(task)
        self._segments = {}
        for key, memory in self._memory_by_segment().items():
            timed = self._timed(groups[key], 1 if key == _OPTIMIZER else self.micro_batches)
            self._segments[key] = timed._replace(kept=memory["kept"], peak=memory["peak"])
        self.optimizer = self._segments.get(_OPTIMIZER, Segment())
        self.trained = sum(weight.tensor.size for weight in self.gradients)
        self.collective_issue_s = collective_issue_s(self.run.models[0]) / setup.trainer_fit.issue_factor
        self._hold_weights()
        self.sent_bytes = self._sent_bytes()

    def segment(self, layer: int, backward: bool) -> Segment:
        return self._segments.get((self.standing[layer], backward)) or Segment()

    def holdings(self, layers: Sequence[int]) -> dict[int, tuple[Holding, Holding]]:
        """Of a device with these layers: by layer, its dense weights and its experts."""
        held = {layer: self._own[self.standing[layer]] for layer in layers}
        for readers, holding in self.shared:
            if (first := min(readers.intersection(layers), default=None)) is not None:
                held[first] = Holding.sum([held[first][0], holding]), held[first][1]
        return held

    def _timed(self, tasks: Sequence[KernelTask], repeats: int) -> Segment:
        phases_s: dict[str, float] = defaultdict(float)
        for task in tasks:
            phase = COMMUNICATION if task.kernel.work.collective else task.kernel.steps[0].phase.value
            phases_s[phase] += task.duration_s / repeats
        if COMMUNICATION in phases_s:
            phases_s[COMMUNICATION] -= _hidden_s(tasks, self._overlaps_tp) * (1 - self.contention) / repeats
        issue_s = (
            sum(task.issue_s for task in tasks) / repeats * (1 + self.fit.straggling * log2(self._in_step))
        )
        launches = sum(bool(task.duration_s) for task in tasks) or 1
        collectives = filter(None, (task.kernel.work.collective for task in tasks))
        sizes = [own.bytes for own in collectives if own.exchange is Exchange.ALL_GATHER]
        return Segment(dict(phases_s), sum(phases_s.values()), issue_s, launches, gathered_bytes=sum(sizes))

    def _memory_by_segment(self) -> dict[Key, dict[str, tuple[int, int]]]:
        """Kernel i runs from moment 2i + 1 to 2i + 2. What is live from the beginning is in no segment."""
        order = self.run.order
        born, freed = ([[0, 0] for _ in range(len(order) + 1)] for _ in range(2))
        self.resident_bytes = dict.fromkeys(Role, 0)
        for buffer in self.run.footprint.buffers[0]:
            if buffer.born:
                born[(buffer.born - 1) // 2][buffer.role is Role.GRADIENT] += buffer.bytes
                freed[(buffer.dies - 1) // 2][buffer.role is Role.GRADIENT] += buffer.bytes
            else:
                self.resident_bytes[buffer.role] += buffer.bytes
        found: dict[Key, dict[str, tuple[int, int]]] = defaultdict(lambda: {"kept": (0, 0), "peak": (0, 0)})
        for task, made, dropped in zip(order, born, freed, strict=False):
            own = found[key_of(task)]
            live = (own["kept"][0] + made[0], own["kept"][1] + made[1])
            own.update(
                kept=(live[0] - dropped[0], live[1] - dropped[1]), peak=max(own["peak"], live, key=sum)
            )
        return found

    def _hold_weights(self) -> None:
        program = self.run.program
        homes: dict[Value | None, tuple[int, bool]] = {}
        for step in reversed(program.steps):
            if step.phase is Phase.FORWARD:
                homes.update(dict.fromkeys(step.inputs, (step.layer, step.op == EXPERTS)))
        parts: dict[tuple[int, bool], list[Holding]] = defaultdict(list)
        #: The weights that several layers read, such as a tied embedding.
        self.shared: list[tuple[set[int], Holding]] = []
        for weight in dict.fromkeys(program.weights):
            stored, gradient = weight.tensor, self.gradients.get(weight)
            trained = (stored.size, stored.bytes, gradient.tensor.bytes) if gradient else ()
            if weight.name in self.sampled.shared and weight.role is Role.PARAMETER:
                self.shared.append((self.sampled.shared[weight.name], Holding(stored.bytes, *trained)))
            else:
                parts[homes.get(weight, (0, False))].append(Holding(stored.bytes, *trained))
        self._own = {
            layer: (Holding.sum(parts[layer, False]), Holding.sum(parts[layer, True]))
            for layer in set(self.standing)
        }

    def _sent_bytes(self) -> dict[int, int]:
        """By layer, what it hands on. What any stage can work out from the inputs alone is not sent."""
        program = self.run.program
        learnt: dict[Value | None, int] = {}
        weights = {weight for weight in program.weights if weight.role is Role.PARAMETER}
        sent: dict[int, set[Value]] = defaultdict(set)
        for step in program.steps:
            if step.phase is Phase.FORWARD and not step.is_static:
                for value in filter(None, step.inputs):
                    for layer in range(learnt.get(value, step.layer), step.layer):
                        sent[layer].add(value)
                if any(value in learnt or value in weights for value in step.inputs):
                    learnt.update(dict.fromkeys(step.outputs, step.layer))
        return {layer: sum(value.tensor.bytes for value in sent[layer]) for layer in set(self.standing)}


def price_sample(
    bound: Program, setup: DeviceSetup, micro_batches: int, run: Callable[[Program], Run]
) -> Sample:
    """`bound` is the whole model at one micro-batch, and `run` takes a program through the engine."""
    settings, layout = setup.settings, setup.layout
    assert settings.training and layout
    parallel, training = layout.parallel, settings.training
    choosing: tuple[Any, ...] = (training.trainable, training.lora_rank, training.lora_targets)
    sampled, choice, whole_trained = setup.cache.stage(
        ("layers", bound, *choosing),
        lambda: _sampled(bound, training),
        lambda made: len(made[0].program.steps),
    )
    types = (settings.dtype, settings.weight_dtype, setup.device.kind)
    program, gradients, ratios = setup.cache.stage(
        ("rank", sampled.program, setup.key, training, micro_batches, layout.splits, *types),
        lambda: _rank_program(sampled.program, setup, choice, parallel, micro_batches),
        lambda made: len(made[0].steps),
    )
    return Sample(run(program), sampled, gradients, micro_batches, ratios, whole_trained)


def _rank_program(
    forward: Program, setup: DeviceSetup, choice: Choice, parallel: Parallel, micro_batches: int
) -> tuple[Program, dict[Value, Value], dict[int, float]]:
    """With its gradients, and by layer the whole model's arithmetic over its own."""
    flops: list[Counter[int]] = []

    def split(program: Program) -> None:
        flops.append(_flops_by_layer(program, setup))
        shard(program, parallel, training=True)
        flops.append(_flops_by_layer(program, setup))

    after = gather_again if parallel.sequence_parallel else None
    program, gradients = training_program(forward, setup, micro_batches, choice, split, after)
    whole, own = flops
    return program, gradients, {layer: whole[layer] / own[layer] for layer in +own}


def _sampled(bound: Program, training: Training) -> tuple[Sampled, Choice, int]:
    """With how many parameters of the whole model are trained."""
    program = with_modules(bound)
    choice = choose_parameters(program, training)
    sizes = {weight.name: weight.tensor for weight in program.weights}
    trained = sum(sizes[name].size for name in choice.trained)
    trained += sum(sum(sizes[name].shape) for name in choice.adapted) * (training.lora_rank or 0)
    return one_of_each_layer(program, number_layers(program), *choice), choice, trained


def _flops_by_layer(program: Program, setup: DeviceSetup) -> Counter[int]:
    """Those of its products, where a layer has any."""
    products, others = Counter[int](), Counter[int]()
    for step in program.steps:
        if not step.is_static:
            work = setup.target.work(step.node)
            products[step.layer] += 2 * work.macs
            others[step.layer] += work.flops
    return Counter({layer: products[layer] or others[layer] for layer in others})


def key_of(task: KernelTask) -> Key:
    step = task.kernel.steps[0]
    return _OPTIMIZER if step.phase is Phase.OPTIMIZER else (step.layer, step.phase is not Phase.FORWARD)


def _hidden_s(tasks: Sequence[KernelTask], piecewise: bool) -> float:
    """What a stream for collectives gains. One may start beside the kernel before it, unless it reads that.

    `piecewise`: a product works on a gather's pieces as they come, and sends its own as they are done.
    """
    ends: dict[Value | None, list[Task]] = {}
    lanes: dict[str, list[Task]] = {"device": [], "links": []}
    device, links = lanes.values()
    arriving: list[Task] = []

    def lay(lane: str, duration_s: float, needs: list[Task]) -> Task:
        lanes[lane].append(Task("", lane, duration_s, [*needs, *lanes[lane][-1:]]))
        return lanes[lane][-1]

    for task in tasks:
        needs = [end for value in task.kernel.inputs for end in ends.get(value, ())]
        collective, duration_s = task.kernel.work.collective, task.duration_s
        if not duration_s:
            made = needs
        elif not collective:
            made, arriving = [lay("device", duration_s, needs), *arriving], []
        elif piecewise and collective.exchange is Exchange.ALL_GATHER:
            piece_s = duration_s / collective.ranks
            made = [lay("links", piece_s, [*needs, *device[-2:-1]])]
            arriving = [lay("links", duration_s - piece_s, [])]
        elif piecewise and collective.exchange is Exchange.REDUCE_SCATTER:
            piece_s = duration_s / collective.ranks
            lay("links", duration_s - piece_s, device[-2:-1])
            made = [lay("links", piece_s, needs)]
        else:
            made = [lay("links", duration_s, [*needs, *device[-2:-1]])]
        ends.update(dict.fromkeys(task.kernel.outputs, made))
    together_s = max((task.end_s for task in schedule([*device, *links], Fifo(), {})), default=0.0)
    return sum(task.duration_s for task in tasks) - together_s
