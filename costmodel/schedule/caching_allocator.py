"""The memory that PyTorch's caching allocator reserves to serve some buffers.

It takes segments from the driver, cuts blocks from them by best fit, and merges neighbours that are freed.
The sizes are those of c10/core/AllocatorConfig.h.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from costmodel.schedule.liveness import Buffer, events

_MIB = 2**20
_BLOCK_MULTIPLE = 512
_LARGEST_SMALL = _MIB
_SMALL_SEGMENT = _SEGMENT_MULTIPLE = 2 * _MIB
#: Larger requests get a segment of their own.
_LARGEST_PACKED, _PACKED_SEGMENT = 10 * _MIB, 20 * _MIB


@dataclass(slots=True, order=True)
class _Block:
    bytes: int
    #: The order in which blocks were made stands in for their addresses.
    age: int
    small: bool = field(compare=False)
    is_free: bool = field(default=False, compare=False)
    before: _Block | None = field(default=None, compare=False)
    after: _Block | None = field(default=None, compare=False)


def cached_bytes(buffers: Sequence[Buffer], room_bytes: float) -> int:
    """The most that is reserved at once. Rather than pass `room_bytes`, it first hands back idle segments."""
    allocator, blocks = _Allocator(room_bytes), {}
    for _, is_death, index in events(buffers):
        if not is_death and buffers[index].bytes:
            blocks[index] = allocator.allocate(buffers[index].bytes)
        elif index in blocks:
            allocator.free(blocks.pop(index))
    return allocator.most_bytes


class _Allocator:
    def __init__(self, room_bytes: float) -> None:
        self.most_bytes = self._reserved_bytes = 0
        self._room_bytes, self._ages = room_bytes, count()
        #: By size, for the large and for the small requests.
        self._free: tuple[list[_Block], list[_Block]] = ([], [])

    def allocate(self, wanted_bytes: int) -> _Block:
        size = -(-wanted_bytes // _BLOCK_MULTIPLE) * _BLOCK_MULTIPLE
        small = size <= _LARGEST_SMALL
        pool = self._free[small]
        best = bisect_left(pool, _Block(size, -1, small))
        block = pool.pop(best) if best < len(pool) else self._new_segment(size, small)
        block.is_free = False
        if block.bytes - size > (0 if small else _LARGEST_SMALL):
            rest = _Block(block.bytes - size, next(self._ages), small, True, block, block.after)
            if block.after:
                block.after.before = rest
            block.bytes, block.after = size, rest
            insort(pool, rest)
        return block

    def free(self, block: _Block) -> None:
        pool = self._free[block.small]
        for neighbour in (block.before, block.after):
            if neighbour and neighbour.is_free:
                del pool[bisect_left(pool, neighbour)]
                block, second = (neighbour, block) if neighbour is block.before else (block, neighbour)
                block.bytes, block.after = block.bytes + second.bytes, second.after
                if second.after:
                    second.after.before = block
        block.is_free = True
        insort(pool, block)

    def _new_segment(self, size: int, small: bool) -> _Block:
        own = -(-size // _SEGMENT_MULTIPLE) * _SEGMENT_MULTIPLE
        segment = _SMALL_SEGMENT if small else _PACKED_SEGMENT if size < _LARGEST_PACKED else own
        if self._reserved_bytes + segment > self._room_bytes:
            for pool in self._free:
                self._reserved_bytes -= sum(
                    block.bytes for block in pool if not (block.before or block.after)
                )
                pool[:] = [block for block in pool if block.before or block.after]
        self._reserved_bytes += segment
        self.most_bytes = max(self.most_bytes, self._reserved_bytes)
        return _Block(segment, next(self._ages), small)
