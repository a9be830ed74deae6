"""Splitting the tokens: throughout in context parallelism, and between blocks in sequence parallelism."""

from math import gcd

from costmodel.common.errors import OptionError
from costmodel.ir.program import Program
from costmodel.ir.step import Phase, Step, Value
from costmodel.ir.tensor import Shape
from costmodel.ops.collectives import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER, SHARE
from costmodel.passes.sharding.axes import ATTENTIONS, Axis, Passage, by_heads
from costmodel.passes.sharding.splitting import Group, Part, Split, exchange_result, exchanged, refusal
from costmodel.passes.sharding.tensors import gather_output


def split_context(program: Program, group: Group) -> None:
    """Each rank has a part of every sequence. Around attention they trade it for a part of the heads."""
    setting, split = f"cp={group.ranks}", Split(program, group)
    tokens = next((value for value in program.inputs if len(value.tensor.shape) in (2, 3)), None)
    if tokens is None or not program.has(*ATTENTIONS):
        raise OptionError(f"{setting} needs an input of [batch, sequence], and attention as one fused node.")
    if (length := tokens.tensor.shape[1]) % group.ranks:
        raise OptionError(f"{setting} does not divide the {length} tokens of {tokens.name!r}.")
    split.parts[tokens] = Part(Axis(1), group.ranks)
    attentions = []
    for step in program.steps:
        if slots := split.split_slots(step):
            through = _by_tokens(step, slots) if step.op in ATTENTIONS else split.passage_through(step, slots)
            if through is None:
                raise refusal(setting, step, f"its {step.op_name} needs the whole sequence")
            split.follow(step, through, split.joined(step, slots))
            attentions += [step] * (step.op in ATTENTIONS)
    shardings = {value: value.sharding for value in split.parts if value}
    for old, new in split.cut().items():
        new.sharding = shardings[old]
    for step in attentions:
        _trade_tokens_for_heads(program, step, group)


def _by_tokens(step: Step, slots: list[int]) -> Passage | None:
    return (
        Passage(dict.fromkeys(slots, _tokens_axis(step)), {0: _tokens_axis(step)})
        if slots == [0, 1, 2]
        else None
    )


def _tokens_axis(attention: Step) -> int:
    return len(attention.input(0).tensor.shape) - 2


def _trade_tokens_for_heads(program: Program, step: Step, group: Group) -> None:
    heads = by_heads(step.node)
    if heads.pieces[0] % group.ranks:
        cause = f"{group.ranks} ranks do not divide its {heads.pieces[0]} heads on a rank"
        raise refusal(f"cp={group.ranks}", step, cause)
    ways = {slot: gcd(pieces, group.ranks) for slot, pieces in heads.pieces.items()}

    def traded(value: Value, slot: int) -> Shape:
        shape = list(value.tensor.shape)
        shape[_tokens_axis(step)] *= group.ranks
        shape[heads.operands[slot]] //= ways[slot]
        return tuple(shape)

    for slot in ways:
        value = step.input(slot)
        program.set_input(step, slot, exchanged(program, step, ALL_TO_ALL, value, group, traded(value, slot)))
    exchange_result(program, step, ALL_TO_ALL, group, traded(step.output, 0))
    counts = {
        name: step.attrs[name] // ways[slot] for name, slot in heads.counts.items() if name in step.attrs
    }
    program.set_attrs(step, counts)


def split_between_blocks(program: Program, group: Group, joins_outputs: bool) -> None:
    """Each all-reduce becomes a reduce-scatter over the tokens, which are gathered where a block begins."""
    split, gathering = Split(program, group), []
    for step in program.steps:
        slots = split.split_slots(step)
        if step.op == ALL_REDUCE:
            shape = step.output.tensor.shape
            if len(shape) < 2 or shape[-2] % group.ranks:
                cause = f"{group.ranks} ranks do not divide the tokens of {list(shape)}"
                raise refusal("sequence_parallel", step, cause)
            split.parts[step.output] = Part(Axis(len(shape) - 2), group.ranks)
        elif slots:
            in_block = any(value and value.sharding for value in (*step.inputs, *step.outputs))
            through = None if in_block or step.op == SHARE else split.passage_through(step, slots)
            if through and not through.sums:
                split.follow(step, through, split.joined(step, slots))
            else:
                gathering += [(step, slot, step.input(slot).tensor.shape) for slot in slots]
    outputs = [value for value in program.outputs if value in split.parts]
    renewed = split.cut()
    for step in program.steps_of(ALL_REDUCE):
        _become(program, step, REDUCE_SCATTER)
    for step, slot, shape in gathering:
        if step.op == SHARE:
            _become(program, step, ALL_GATHER)
        else:
            program.set_input(
                step, slot, exchanged(program, step, ALL_GATHER, step.input(slot), group, shape)
            )
    for whole in outputs if joins_outputs else ():
        gather_output(program, renewed[whole], whole, group)


def _become(program: Program, step: Step, op: str) -> None:
    attrs = {**step.attrs, "shape": step.output.tensor.shape}
    program.fuse([step], op, step.inputs, attrs).absorbed = None


def gather_again(program: Program) -> None:
    """The backward pass gathers a block's input anew, so that only a rank's own tokens are saved for it."""
    for gathering in program.steps_of(ALL_GATHER):
        readers = [step for step in program.slots(gathering.output) if step[0].phase is Phase.BACKWARD]
        if readers and gathering.phase is not Phase.BACKWARD:
            first = min((step for step, _ in readers), key=lambda step: step.position)
            again = Value(f"{gathering.output.name}:again", gathering.output.tensor)
            step = program.add(
                first, ALL_GATHER, again.name, gathering.inputs, [again], gathering.attrs, False
            )
            step.position -= 1
            for reader, slot in readers:
                program.set_input(reader, slot, again)
