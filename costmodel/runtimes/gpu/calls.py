"""Finding the calls that a model made behind the operators that an exporter wrote for them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from costmodel.ir.patterns import Match
from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value, is_constant
from costmodel.ir.work import Attention, Kind, Trait, Work
from costmodel.ops.fusion import fuse_steps, operands_of
from costmodel.passes import composites
from costmodel.passes.composites import ATTENTION, Composite
from costmodel.runtimes.gpu.traced import fuse_traced_calls
from costmodel.runtimes.runtime import Target

#: Longer patterns come first.
_CALLS = (
    composites.LAYER_NORM._replace(
        check=lambda found: all(is_constant(found.values.get(name)) for name in ("scale", "shift"))
    ),
    composites.GELU,
    composites.GROUP_NORM,
    composites.LINEAR,
    composites.SILU,
    composites.MISH,
    composites.HARD_SWISH,
    composites.CLIPPED_HARD_SWISH,
    composites.RSQRT,
    composites.ADDCMUL,
)


def find_calls(program: Program, fuses_attention: Callable[[Match], bool]) -> Iterator[tuple[str, Match]]:
    """Each call's name and steps. Going backwards meets the longest form of each first."""
    attention = ATTENTION._replace(check=lambda found: ATTENTION.check(found) and fuses_attention(found))
    by_end: dict[str, list[Composite]] = {}
    for composite in (*_CALLS, attention):
        for op in composite.ends if program.has(composite.needs) else ():
            by_end.setdefault(op, []).append(composite)
    taken: set[Step] = set()

    def is_free(found: Match) -> bool:
        return taken.isdisjoint(found.steps) and not any(step.after for step in found.steps)

    for last in reversed(program.steps if by_end else ()):
        for composite in by_end.get(last.op, ()):
            if last not in taken and (found := composite.at(program, last, is_free, past_conversions=True)):
                taken.update(found.steps)
                yield composite.op, found


def fuse_calls(program: Program, target: Target[Any], fuses_attention: Callable[[Match], bool]) -> None:
    if program.calls:
        fuse_traced_calls(program, target)
    for op, found in list(find_calls(program, fuses_attention)):
        steps, results = found.led_by("main"), found.steps[-1].outputs
        key = (op, *[step.node for step in steps], len(operands := operands_of(steps)))
        work = target.memo.get(key) or target.memo.setdefault(key, _call_work(op, steps, results, target))
        program.fuse(steps, op, operands, outputs=results).work = work


def _call_work(op: str, steps: Sequence[Step], results: Sequence[Value], target: Target[Any]) -> Work:
    work = fuse_steps(steps, results, target.work)
    match op:
        case "Linear":
            return work.with_traits(Trait.BIAS)
        case "LayerNormalization":
            mean = next(step for step in steps if step.op == "ReduceMean")
            return work._replace(kind=Kind.NORM, row=target.work(mean.node).row, traits=frozenset())
        case "Attention":
            scores, values = work.gemms
            shape = Attention(scores.batch, 1, 1, scores.m, scores.n, scores.k, values.n)
            return work._replace(kind=Kind.ATTENTION, attention=shape, row=scores.n)
    return work
