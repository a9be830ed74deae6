"""The order in which a pipeline's stage takes its passes: one forward, one backward, as in Megatron-LM."""

from typing import NamedTuple


class Turn(NamedTuple):
    """One micro-batch's pass through one chunk of layers. Chunk c runs on stage c % stages."""

    micro_batch: int
    chunk: int
    backward: bool


def turns_of(stage: int, stages: int, virtual_stages: int, micro_batches: int) -> list[Turn]:
    """Forward passes until the pipeline behind is full, then one of each in turn, then the rest.

    With virtual stages, micro-batches go in groups of `stages`, which must divide them.
    """
    chunks, total = stages * virtual_stages, micro_batches * virtual_stages

    def turn(count: int, backward: bool) -> Turn:
        group, within = divmod(count, chunks)
        own = virtual_stages - 1 - within // stages if backward else within // stages
        return Turn(group * stages + count % stages, own * stages + stage, backward)

    behind = stages - stage - 1
    ahead = min(behind if virtual_stages == 1 else 2 * behind + chunks - stages, total)
    turns = [turn(count, False) for count in range(ahead)]
    for count in range(total):
        if ahead + count < total:
            turns.append(turn(ahead + count, False))
        turns.append(turn(count, True))
    return turns
