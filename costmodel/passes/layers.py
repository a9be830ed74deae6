"""A model's layers: the blocks that recomputation runs again."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from math import isqrt

from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value


def layers_of(program: Program) -> list[list[Step]]:
    """The numbered modules, such as `layers.3`. Where there are none, the graph's own residual blocks."""
    steps = [step for step in program.steps if not step.folded]
    return _by_module(steps) or _by_structure(program, steps)


def _numbered(module: str) -> list[str]:
    """The numbered modules around `module`, from the outermost on."""
    parts = module.split(".")
    return [".".join(parts[: index + 1]) for index, part in enumerate(parts) if part.isdigit()]


def _joins_branches(step: Step) -> bool:
    return step.op == "Add" and all(v and v.tensor.shape == step.output.tensor.shape for v in step.inputs)


def _by_module(steps: Sequence[Step]) -> list[list[Step]]:
    """Where numbered modules nest, as stages do blocks, a layer is the one that holds the skip connection."""
    around = {module: _numbered(module) for module in {step.module for step in steps}}
    skipping = {around[step.module][-1] for step in steps if around[step.module] and _joins_branches(step)}
    layer_of = {
        module: next((outer for outer in reversed(numbered) if outer in skipping), numbered[0])
        for module, numbered in around.items()
        if numbered
    }
    named = [(place, layer_of[step.module]) for place, step in enumerate(steps) if step.module in layer_of]
    runs = [[place for place, _ in run] for _, run in groupby(named, key=lambda pair: pair[1])]
    return [list(steps[run[0] : run[-1] + 1]) for run in runs]


def _by_structure(program: Program, steps: Sequence[Step]) -> list[list[Step]]:
    """Cut where one tensor carries all that was learnt: after each skip connection, or at about √n places."""
    last_read = {value: place for place, step in enumerate(steps) for value in step.inputs}
    learnt: set[Value | None] = set(program.weights)
    live: set[Value] = set()
    cuts = []
    for place, step in enumerate(steps):
        if not learnt.isdisjoint(step.inputs):
            learnt.update(step.outputs)
            live.update(v for v in step.outputs if not v.tensor.constant and v in last_read)
        live = {value for value in live if last_read[value] > place}
        if len(live) <= 1 and not step.is_static:
            cuts.append(place + 1)
    residual = [cut for cut in cuts if _joins_branches(steps[cut - 1])]
    chosen = residual or cuts[isqrt(len(cuts)) :: isqrt(len(cuts)) + 1]
    return [list(steps[start:end]) for start, end in pairwise([0, *chosen])]
