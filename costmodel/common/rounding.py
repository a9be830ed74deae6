"""Whole tiles, blocks and waves."""

from typing import TypeVar

_Size = TypeVar("_Size", int, float)


def ceil_div(size: _Size, step: _Size) -> _Size:
    return -(-size // step)


def round_up(size: _Size, multiple: int) -> _Size:
    return -(-size // multiple) * multiple
