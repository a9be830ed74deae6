"""Numbering a model's layers, and dealing them out to the stages of a pipeline."""

from collections.abc import Sequence

from costmodel.common.errors import OptionError
from costmodel.hardware.parallel import Parallel
from costmodel.ir.program import Program
from costmodel.passes.layers import layers_of


def number_layers(program: Program) -> int:
    """Set each step's `layer`: 0 before the first, then from 1 on, and one more after the last."""
    layers = layers_of(program)
    numbers = {step: number for number, steps in enumerate(layers, start=1) for step in steps}
    steps, reached = program.steps, 0
    last = layers[-1][-1] if layers else None
    for step in steps:
        reached = step.layer = max(numbers.get(step, reached), reached)
        reached += step is last
    # What is worked out from weights alone may stand anywhere, and belongs where it is first needed.
    for step in reversed(steps):
        if step.is_static:
            readers = [reader.layer for value in step.outputs for reader in program.readers(value)]
            step.layer = min(readers, default=step.layer)
    return len(layers)


def even_chunks(layers: int, parallel: Parallel) -> list[range]:
    """The layers of each chunk, in the model's order. Chunk c runs on stage c % pp."""
    chunks = parallel.pp * parallel.virtual_stages
    if chunks > 1 and (layers % chunks or not layers):
        virtual = f" x virtual_stages={parallel.virtual_stages}" * (parallel.virtual_stages > 1)
        raise OptionError(f"pp={parallel.pp}{virtual} does not divide the model's {layers} layers.")
    return chunks_of([layers // chunks] * chunks)


def chunks_of(counts: Sequence[int]) -> list[range]:
    """The first also has what comes before the layers, and the last what comes after."""
    ends = [0]
    for count in counts:
        ends.append(ends[-1] + count)
    ends = [0, *(end + 1 for end in ends[1:-1]), ends[-1] + 2]
    return list(map(range, ends, ends[1:]))


def place_in_stages(program: Program, parallel: Parallel, names: Sequence[str]) -> None:
    chunks = even_chunks(number_layers(program), parallel)
    stages = [names[index % parallel.pp] for index, chunk in enumerate(chunks) for _ in chunk]
    for step in program.steps:
        step.device = stages[step.layer]
