"""Spreading a mixture's experts over ranks, and splitting each over the tensor ranks that are left."""

from costmodel.common.errors import OptionError
from costmodel.hardware.parallel import Parallel
from costmodel.ir.program import Program
from costmodel.ir.step import Sharding, Step, Value
from costmodel.ir.tensor import tensor
from costmodel.ops.collectives import ALL_REDUCE, ALL_TO_ALL
from costmodel.ops.experts import EXPERTS
from costmodel.passes.sharding.splitting import Group, exchange_result, exchanged, refusal
from costmodel.passes.sharding.tensors import mark_entry

#: The operands that have a part for each expert, with the axis of its inner width where they have one.
_INNER_AXES = {2: 2, 3: 1, 4: 1, 5: None, 6: 2, 7: 1}


def peers_of(parallel: Parallel) -> int:
    """The ranks with tokens of their own that share one set of experts. Tensor ranks have the same tokens."""
    return max(parallel.ep // parallel.tp, 1)


def split_experts(program: Program, parallel: Parallel, marks_entries: bool) -> None:
    """Tensor ranks each run their own experts, and add up. Between peers, tokens travel there and back."""
    steps, tp, ep, peers = list(program.steps_of(EXPERTS)), parallel.tp, parallel.ep, peers_of(parallel)
    if not steps:
        if ep > 1:
            raise OptionError(
                f"ep={ep} needs a mixture of experts as zoo.causal_lm and zoo.decoder build it."
            )
        return
    program.substitute({old: new for step in steps for old, new in _held(step, ep, max(tp // ep, 1)).items()})
    for step in steps:
        if tp > 1:
            exchange_result(program, step, ALL_REDUCE, Group(tp))
        if tp > 1 and marks_entries:
            mark_entry(program, step, Group(tp))
        if peers > 1:
            group, copies = Group(peers, tp), step.attrs["k"] / tp
            program.set_attrs(step, {"peers": peers})
            program.set_input(
                step, 0, exchanged(program, step, ALL_TO_ALL, step.input(0), group, copies=copies)
            )
            exchange_result(program, step, ALL_TO_ALL, group, copies=copies)


def _held(step: Step, spread: int, ways: int) -> dict[Value, Value]:
    experts, inner, _ = step.input(3).tensor.shape
    if experts % spread:
        raise refusal(f"ep={spread}", step, f"{spread} ranks do not divide its {experts} experts")
    if inner % ways:
        raise refusal(f"tp={ways * spread}", step, f"{ways} ranks do not divide an expert's {inner} features")
    held = {}
    for slot, axis in _INNER_AXES.items():
        if whole := step.optional(slot):
            shape = [experts // spread, *whole.tensor.shape[1:]]
            if axis:
                shape[axis] = -(-shape[axis] // ways)
            own = tensor(whole.tensor.dtype, tuple(shape), whole.tensor.constant)
            held[whole] = Value(whole.name, own, whole.guesses, whole.role, None, Sharding(spread * ways, 0))
    return held
