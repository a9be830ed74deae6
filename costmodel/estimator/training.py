"""A training step in the engine: its micro-batches, its program, and where its time and memory go."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from costmodel.binding.dimensions import Bindings, Dimensions, batch_axis
from costmodel.common.errors import OptionError
from costmodel.common.units import percent
from costmodel.estimator.module_paths import with_modules
from costmodel.estimator.setup import DeviceSetup
from costmodel.estimator.tasks import KernelTask
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.ir.node import Node
from costmodel.ir.program import Pass, Program
from costmodel.ir.step import Phase, Role, Step, Value
from costmodel.ir.tensor import FLOATS
from costmodel.ir.work import Trait, Work
from costmodel.ops.parameters import parameters_of
from costmodel.passes.precision import EIGHT_BITS, retype
from costmodel.passes.training.options import Training
from costmodel.passes.training.parameters import Choice
from costmodel.schedule.liveness import Buffer, Moment

PHASES = ("forward", "backward", "recompute", "optimizer", "communication", "bubble")
MEMORY_KINDS = ("weights", "gradients", "optimizer", "activations")
KIND_OF_ROLE = {Role.GRADIENT: "gradients", Role.STATE: "optimizer", Role.ACTIVATION: "activations"}


@dataclass(frozen=True)
class Batches:
    #: Of one micro-batch.
    bindings: Bindings
    count: int
    #: In all of them. None: no input has a leading axis.
    samples: int | None
    #: The named dimensions that are the batch.
    names: frozenset[str]

    def whole(self, dims: Mapping[str, int]) -> dict[str, int]:
        """A micro-batch's dimensions, with the batch as it was asked for."""
        return {name: self.samples or size if name in self.names else size for name, size in dims.items()}


class StepFacts(NamedTuple):
    """What a Run has to be told of the training step that it runs."""

    batches: Batches
    trained_parameters: int


def batch_names(checked: CheckedGraph) -> frozenset[str]:
    """The named dimensions that `batch=` binds."""
    shapes = [source.shape for source in checked.sources if source.op == "Input" and source.shape]
    sizes = [shape[axis] for shape in shapes if (axis := batch_axis(shape)) is not None]
    named = [(place, size) for place, size in enumerate(sizes) if isinstance(size, str)]
    return frozenset(size for place, size in named if not place or "batch" in size.lower())


def split_batch(checked: CheckedGraph, bindings: Bindings, training: Training) -> Batches:
    """`bindings` are those of one device's share of the batch."""
    inputs = [source for source in checked.sources if source.op == "Input" and source.shape]
    axes = {s.tensor: axis for s in inputs if (axis := batch_axis(s.shape or ())) is not None}
    names, samples, micro_batch = batch_names(checked), bindings.batch, training.micro_batch
    first = next((source for source in inputs if source.tensor in axes), inputs[0] if inputs else None)
    is_given = samples or not names.isdisjoint(bindings.dims) or not axes.keys().isdisjoint(bindings.shapes)
    if micro_batch and axes and not is_given:
        return Batches(replace(bindings, batch=micro_batch), 1, micro_batch, names)
    if samples is None and first:
        samples = Dimensions(checked, bindings).value_of(first).tensor.shape[axes.get(first.tensor, 0)]
    if micro_batch is None or (micro_batch == samples and not axes):
        return Batches(bindings, 1, samples, names)
    if samples is None or samples % micro_batch:
        raise OptionError(f"micro_batch={micro_batch} does not divide a device's batch of {samples}.")
    shapes = {
        name: (*shape[: axes[name]], micro_batch, *shape[axes[name] + 1 :]) if name in axes else shape
        for name, shape in bindings.shapes.items()
    }
    dims = {name: size for name, size in bindings.dims.items() if name not in names or size != samples}
    own = replace(bindings, batch=micro_batch, dims=dims, shapes=shapes)
    return Batches(own, samples // micro_batch, samples, names)


def training_program(
    bound: Program,
    setup: DeviceSetup,
    micro_batches: int,
    choice: Choice | None = None,
    between: Pass | None = None,
    after: Pass | None = None,
) -> tuple[Program, dict[Value, Value]]:
    """One step, and each trained parameter's gradient. `between` sees the forward pass, and `after` all."""
    from costmodel.passes.training.step import Setting, add_step, prepare

    settings, trainer = setup.settings, setup.runtime.trainer
    training, dtype = settings.training, settings.dtype
    assert training
    if trainer is None:
        raise OptionError(
            f"runtime={setup.runtime.name!r} does not train. Use 'pytorch', 'pytorch-compile' or 'megatron'."
        )
    if dtype in EIGHT_BITS:
        raise OptionError(f"Training in dtype={dtype!r} is not modelled. Use a 16-bit or a 32-bit type.")
    program = with_modules(bound)
    setup.runtime.load(program)
    choice = prepare(program, training, trainer, choice)
    if between:
        between(program)
    retyped = partial(retype, usual_float="float32", memo=setup.cache.table("types"))
    autocasts = bool(dtype and dtype.startswith("amp-"))
    stored = None if autocasts else dtype
    store = partial(retyped, dtype=stored, weight_dtype=settings.weight_dtype)
    setting = Setting(
        trainer,
        setup.target.work,
        micro_batches,
        on_cpu=setup.device.kind == "cpu",
        one_thread=setup.threads == 1,
        channels_last=settings.layout == "channels_last",
        store=store if stored or settings.weight_dtype else None,
        autocast=partial(retyped, dtype=dtype, weight_dtype=None) if autocasts else None,
    )
    gradients = add_step(program, choice, training, setting)
    if after:
        after(program)
    return program.freeze(), gradients


def training_notes(stored: Program, training: Training) -> Iterator[str]:
    if training.trainable is None and not training.lora_rank:
        counts = parameters_of(stored)
        if quantised := sum(count for weight, count in counts.items() if weight.tensor.dtype not in FLOATS):
            share = percent(quantised / sum(counts.values()))
            yield (
                f"{share} of the parameters are stored quantised, so they are not trained. "
                "Give the model in floats, or train adapters with lora_rank=."
            )


def time_by_phase(order: Sequence[KernelTask], latency_s: float) -> dict[str, float]:
    """Of one device. Waiting for the host goes to the kernel that waits, and for a link to communication."""
    times_s = dict.fromkeys(PHASES, 0.0)
    for task in order:
        if not task.is_transfer:
            phase = "communication" if task.kernel.work.collective else task.kernel.steps[0].phase.value
            times_s[phase] += task.wait_s + task.duration_s
    if any(task.is_transfer for task in order):
        times_s["communication"] += max(latency_s - sum(times_s.values()), 0.0)
    return times_s


def memory_by_kind(weight_bytes: int, buffers: Iterable[Buffer], moment: Moment) -> dict[str, int]:
    held = dict.fromkeys(MEMORY_KINDS, 0) | {"weights": weight_bytes}
    for buffer in buffers:
        if buffer.born <= moment <= buffer.dies:
            held[KIND_OF_ROLE[buffer.role]] += buffer.bytes
    return held


def model_macs(
    program: Program, work_of: Callable[[Node], Work], times: Callable[[Step], float] = lambda step: 1
) -> float:
    """The multiply-adds of the forward and backward passes, without any that are made a second time."""
    runs: dict[Node, float] = defaultdict(float)
    for step in program.steps:
        if not (step.folded or step.inserted or step.phase is Phase.RECOMPUTE):
            runs[step.node] += step.repeats * times(step)
    total = 0.0
    for node, count in runs.items():
        work = work_of(node)
        scored_again = work.gemms[0].macs if work.attention and Trait.BACKWARD in work.traits else 0
        total += (work.macs - scored_again) * count
    return total


def peak_flops_per_s(order: Sequence[KernelTask], setup: DeviceSetup) -> float:
    """The device's peak in the type that most of the products run in."""
    macs: Counter[str] = Counter()
    for task in order:
        macs[task.kernel.work.dtype] += task.kernel.work.macs * task.repeats
    return setup.device.peak(macs.most_common(1)[0][0], matrix=True).flops_per_s
