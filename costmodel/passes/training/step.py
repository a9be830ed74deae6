"""From a forward program, bound at one micro-batch, to one optimiser step."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from costmodel.common.errors import GraphError, OptionError
from costmodel.ir.node import Node
from costmodel.ir.program import Pass, Program
from costmodel.ir.step import Role, Step, Value, scalar
from costmodel.ir.stored_tensors import known_tensor
from costmodel.ir.tensor import FLOATS, tensor
from costmodel.ir.work import Work
from costmodel.ops.gradients.movement import COPY
from costmodel.ops.gradients.statistics import BATCH_STATISTICS
from costmodel.passes.training.backward import Backward, reached_by
from costmodel.passes.training.cpu_kernels import add_blocked_copies, unfuse_attention
from costmodel.passes.training.loss import add_losses
from costmodel.passes.training.options import Trainer, Training
from costmodel.passes.training.parameters import Choice, add_adapters, choose_parameters
from costmodel.passes.training.recompute import recompute, segments_of
from costmodel.passes.training.update import Update, accumulate, add_optimizer

_ON = Value("training_mode", known_tensor("bool", np.array(True)), (), Role.CONSTANT)
_HALF_TYPES = frozenset({"float16", "bfloat16"})
#: In place, these have a second gradient formula, which reads their result.
_SLOPE_FROM_RESULT_IN_PLACE = frozenset({"LeakyRelu", "Elu", "Selu", "Celu"})


class Setting(NamedTuple):
    """All that a step depends on besides the program and the user's Training."""

    trainer: Trainer
    work: Callable[[Node], Work]
    micro_batches: int = 1
    on_cpu: bool = False
    one_thread: bool = False
    channels_last: bool = False
    #: Gives the stored tensors their types; and then, with the adapters in place, inserts autocast's casts.
    store: Pass | None = None
    autocast: Pass | None = None


def prepare(program: Program, training: Training, trainer: Trainer, choice: Choice | None = None) -> Choice:
    """Choose what is trained, and make the program what it is in `train()` mode. It may then be sharded."""
    if conflicted := next((step for step in program.steps if step.conflicted), None):
        cause = conflicted.caveats[0]
        raise GraphError(f"Node {conflicted.name!r} cannot be trained: {cause.detail}; fix: {cause.fix}.")
    choice = choice or choose_parameters(program, training)
    _unfold_what_is_trained(program, choice)
    if trainer.recognise:
        trainer.recognise(program)
    for step in program.steps_of("Dropout", "Identity"):
        if _drops(program, step):
            program.fuse([step], "Dropout", [step.input(0), step.optional(1), _ON], step.attrs)
    return choice


def add_step(program: Program, choice: Choice, training: Training, setting: Setting) -> dict[Value, Value]:
    """Returns each trained parameter, with the value that holds its gradient."""
    trainer = setting.trainer
    if setting.store:
        setting.store(program)
    names = set(choice.trained)
    if training.lora_rank:
        names.update(value.name for value in add_adapters(program, choice.adapted, training.lora_rank))
    if trainer.fuse:
        trainer.fuse(program, names)
    if setting.on_cpu and program.has("Attention"):
        unfuse_attention(program, reached_by(program, _trained(program, names)), _ON)
    if setting.autocast:
        setting.autocast(program)
    for step in program.steps_of("BatchNormalization"):
        _use_batch_statistics(program, step)
    if setting.on_cpu and not setting.channels_last:
        add_blocked_copies(program, setting.one_thread)
    trained = _trained(program, names)
    segments = segments_of(program, training.recompute)
    losses = add_losses(program, reached_by(program, trained), training.loss, trainer.fused_loss)
    backward = Backward(program, setting.work, setting.on_cpu)
    gradients = backward.run(losses, trained)
    _save_what_is_overwritten(program, backward.made_for, segments)
    recompute(program, segments, backward.made_for)
    update = _update(training, setting)
    held, spared = accumulate(program, gradients, update)
    for step in program.steps:
        step.repeats *= setting.micro_batches
    for step in spared:
        step.repeats -= step.repeats // setting.micro_batches
    add_optimizer(program, held, update)
    return held


def _unfold_what_is_trained(program: Program, choice: Choice) -> None:
    """Arithmetic on trained weights runs in every step, just before its result is first read."""
    reached = reached_by(program, {weight for weight in program.weights if weight.name in choice.trained})
    first_read: dict[Value | None, int] = {}
    for step in reversed(program.steps):
        if step.folded and not reached.isdisjoint(step.inputs) and not reached.isdisjoint(step.outputs):
            read_at = [first_read[value] for value in step.outputs if value in first_read]
            step.folded, step.position = False, min(read_at, default=step.position)
        for value in step.inputs:
            first_read[value] = min(step.position, first_read.get(value, step.position))
    program.edits += 1  # so that the steps are put in order again


def _drops(program: Program, step: Step) -> bool:
    """A ratio that is not known is taken to be above 0."""
    if step.folded or step.op == "Identity":
        return step.name in program.calls and program.calls[step.name].drops
    return (scalar(step.inputs[1]) if step.optional(1) else step.attrs.get("ratio")) != 0


def _use_batch_statistics(program: Program, norm: Step) -> None:
    """One pass over the batch finds each channel's mean and variance, and a second applies them."""
    if norm.folded:
        return
    source, like = norm.input(0), tensor("float32", norm.input(1).tensor.shape)
    moments = [Value(f"{norm.name}:{name}", like) for name in ("mean", "variance")]
    program.add(
        norm,
        BATCH_STATISTICS,
        f"{norm.name}:statistics",
        [source],
        moments,
        {"of_channels": True},
        inserted=False,
    )
    attrs = {name: value for name, value in norm.attrs.items() if name != "training_mode"}
    running = norm.outputs[1:]
    program.fuse([norm], norm.op, [*norm.inputs[:3], *moments], attrs, outputs=norm.outputs[:1])
    program.outputs = [value for value in program.outputs if value not in running]


def _save_what_is_overwritten(
    program: Program, made_for: Mapping[Step, list[Step]], segments: Sequence[list[Step]]
) -> None:
    """A call that works in place first copies its operand, if its gradient needs that, as SiLU's does."""
    segment_of = {step: segment for segment in segments for step in segment}
    for step, made in made_for.items() if program.calls else ():
        call = program.calls.get(step.name)
        source = program.values.get(call.overwrites) if call else None
        if slots := [
            (s, slot) for s in made for slot, value in enumerate(s.inputs) if value and value is source
        ]:
            assert source
            saved = step.output
            if step.op not in _SLOPE_FROM_RESULT_IN_PLACE:
                saved = Value(f"{step.name}:saved", source.tensor, source.guesses)
                copy = program.add(step, COPY, step.name, [source], [saved])
                copy.position -= 1
                if segment := segment_of.get(step):
                    segment.insert(segment.index(step), copy)
            for reader, slot in slots:
                program.set_input(reader, slot, saved)


def _trained(program: Program, names: set[str]) -> set[Value]:
    trained = {weight for weight in program.weights if weight.name in names}
    if narrow := sorted(weight.name for weight in trained if weight.tensor.dtype not in FLOATS):
        raise OptionError(
            f"weight_dtype: {narrow[0]!r} is trained, and only frozen weights can be quantised. "
            "Train adapters beside it, with Training(lora_rank=...)."
        )
    return trained


def _update(training: Training, setting: Setting) -> Update:
    trainer = setting.trainer
    widened = {None: trainer.widened_gradients, "float32": _HALF_TYPES, "weights": frozenset[str]()}
    return Update(
        training.optimizer,
        training.master_weights,
        fused=trainer.fused_optimizer or None
        if training.fused_optimizer is None
        else training.fused_optimizer,
        clips=trainer.clips_gradients if training.clip_gradients is None else training.clip_gradients,
        buffered=trainer.holds_gradients or setting.micro_batches > 1,
        adds_in_products=trainer.holds_gradients,
        widened=widened[training.gradient_dtype],
        tensor_by_tensor=setting.on_cpu,
    )
