"""Probes: graphs of a few ONNX operators, written as plain data, whose times reveal a device's costs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, repeat
from random import Random
from typing import Any, NamedTuple

import numpy as np

from costmodel.ir.tensor import Array, Shape


@dataclass(frozen=True, eq=False)
class Input:
    shape: Shape
    dtype: str = "float32"
    #: Elements are drawn evenly from this range.
    bounds: tuple[float, float] = (-1.5, 1.5)


@dataclass(frozen=True, eq=False)
class Weight:
    """Random, and different in every copy of the probe."""

    shape: Shape
    dtype: str = "float32"


@dataclass(frozen=True, eq=False)
class Op:
    #: Qualified by its domain, as in `com.microsoft.Attention`.
    op: str
    operands: tuple[Operand, ...]
    attrs: Mapping[str, Any]
    #: As an operand, it stands for the first of them.
    outputs: int = 1


#: An array is a small constant; None is a left-out operand.
Operand = Input | Weight | Op | Array | None


class Probe(NamedTuple):
    family: str
    result: Op
    #: Repeat the graph until its weights fill this many MiB.
    weights_mib: float = 0
    #: Also time it straight after other probes have pushed its weights out to DRAM.
    cold: bool = False
    #: Also time it on several threads.
    threaded: bool = False
    #: Time one copy, however short it is.
    single: bool = False


def op(name: str, *operands: Operand, outputs: int = 1, **attrs: Any) -> Op:
    return Op(name, operands, attrs, outputs)


def contrib(name: str, *operands: Operand, outputs: int = 1, **attrs: Any) -> Op:
    return Op(f"com.microsoft.{name}", operands, attrs, outputs)


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def scalar(value: float, dtype: str = "float32") -> Array:
    return np.array(value, dtype)


class Sizes(Random):
    def between(self, low: int, high: int, multiple: int = 1) -> int:
        """Even on a logarithmic scale."""
        drawn = math.exp(self.uniform(math.log(low), math.log(high)))
        return max(round(drawn / multiple), 1) * multiple

    def side(self, low: int, high: int) -> int:
        """Images are usually halved several times, so their sides tend to be multiples of a power of two."""
        side = self.between(low, high)
        step = self.choice((1, 4, 8)) if side > 16 else 1
        return side // step * step

    def probes(
        self,
        family: str,
        count: int,
        draw: Callable[[Sizes], Op | None],
        threaded: int = 0,
        cold_mib: float = 0,
        single: bool = False,
    ) -> Iterator[Probe]:
        """`count` probes, the first few `threaded`. A draw that is too small or too large returns None."""
        results = islice(filter(None, map(draw, repeat(self))), count)
        for index, result in enumerate(results):
            yield Probe(family, result, cold_mib, cold_mib > 0, index < threaded, single)
