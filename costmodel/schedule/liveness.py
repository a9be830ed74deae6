"""Buffers' lives over a schedule: the peak of what is live, and what a best-fit pool makes of them."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from costmodel.ir.step import Role

#: A place among the schedule's starts and ends, in the order of their times.
Moment = int

#: Smaller buffers are cheaper to allocate than to pool.
_SMALLEST_POOLED_BYTES = 128


@dataclass(slots=True, eq=False)
class Buffer:
    """Memory that one tensor takes, and that views and in-place results then share."""

    tensor: str
    bytes: int
    born: Moment
    dies: Moment
    #: It comes from the pool and may be overwritten, unlike a graph's input.
    temporary: bool = True
    unmet_reads: int = 0
    #: The pool's block, once `pool` has run.
    block: int | None = None
    #: GRADIENT or STATE once it holds such a value.
    role: Role = Role.ACTIVATION


class Peak(NamedTuple):
    bytes: int
    moment: Moment


class PoolUse(NamedTuple):
    #: Requests; the hits among them were served by a block that had been returned.
    allocations: int
    hits: int
    bytes: int


def events(buffers: Sequence[Buffer]) -> list[tuple[Moment, bool, int]]:
    """(moment, whether it is a death, the buffer's index): at one moment, births come first."""
    births = [(buffer.born, False, index) for index, buffer in enumerate(buffers)]
    deaths = [(buffer.dies, True, index) for index, buffer in enumerate(buffers)]
    return sorted(births + deaths)


def peak_of(buffers: Sequence[Buffer]) -> Peak:
    """A kernel's operands and results are live together."""
    live_bytes, peak_bytes, peak_moment = 0, 0, 0
    for moment, is_death, index in events(buffers):
        live_bytes += -buffers[index].bytes if is_death else buffers[index].bytes
        if live_bytes > peak_bytes:
            peak_bytes, peak_moment = live_bytes, moment
    return Peak(peak_bytes, peak_moment)


def pool(buffers: Sequence[Buffer]) -> PoolUse:
    """Give each temporary the smallest free block that holds it, or else a new one."""
    pooled = [buffer for buffer in buffers if buffer.temporary and buffer.bytes >= _SMALLEST_POOLED_BYTES]
    block_bytes: list[int] = []
    free_sizes: list[int] = []
    free_blocks: dict[int, list[int]] = {}
    for _, is_death, index in events(pooled):
        buffer = pooled[index]
        if is_death and buffer.block is not None:
            size = block_bytes[buffer.block]
            if not free_blocks.setdefault(size, []):
                insort(free_sizes, size)
            free_blocks[size].append(buffer.block)
        elif (best := bisect_left(free_sizes, buffer.bytes)) < len(free_sizes):
            blocks = free_blocks[free_sizes[best]]
            buffer.block = blocks.pop()
            if not blocks:
                del free_sizes[best]
        else:
            buffer.block = len(block_bytes)
            block_bytes.append(buffer.bytes)
    return PoolUse(len(pooled), len(pooled) - len(block_bytes), sum(block_bytes))
