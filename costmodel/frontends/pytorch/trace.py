"""The record of one forward pass: its calls in order, and the tensors between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from math import prod
from typing import Any, NamedTuple

from costmodel.common.caveats import Caveat

#: The name of the call that gives a tensor as it is after writes into its views.
WRITTEN = "written"


class Layout(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def extent(self) -> int:
        """The elements of memory that it spans, from the start of its storage."""
        spans = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.offset + sum(spans) + 1 if self.size else 0


class Origin(Enum):
    COMPUTED = auto()
    INPUT = auto()
    PARAMETER = auto()
    #: A buffer, or any other tensor that was there before the call or is made from Python's numbers.
    CONSTANT = auto()


@dataclass(eq=False, slots=True)
class Slot:
    """One tensor at one time: a write in place makes a new slot."""

    layout: Layout
    origin: Origin = Origin.COMPUTED
    #: A computed one is result `index` of `call`.
    call: Recorded | None = None
    index: int = 0
    #: Any other has a name, and gives its elements if it has any.
    name: str = ""
    data: Callable[[], Any] | None = None
    trainable: bool = False
    #: The sizes in its shape that rest on assumed values, with the assumption.
    assumed_sizes: dict[int, Caveat] | None = None


@dataclass(eq=False, slots=True)
class Recorded:
    """One call. `arguments` has all of the operator's, by name, with Slots for tensors."""

    #: The ATen overload. None for `WRITTEN`.
    function: Any
    #: Without a trailing underscore, and with its library unless that is ATen.
    name: str
    arguments: dict[str, Any]
    module: str
    id: int
    results: list[Slot] = field(default_factory=list)
    overwrites: Slot | None = None
    frees: list[Slot] = field(default_factory=list)
    assumption: Caveat | None = None
    outside_autocast: bool = False
    #: For a conversion, the tensor whose type the code asked for. None: it named the type itself.
    typed_like: Slot | None = None

    def operands(self) -> Iterator[Slot]:
        for given in self.arguments.values():
            if type(given) is Slot:
                yield given
            elif type(given) is list:
                yield from (item for item in given if type(item) is Slot)


class Trace(NamedTuple):
    inputs: list[Slot]
    calls: list[Recorded]
    outputs: list[Slot]
    #: All of the module's, which take memory whether or not this pass reads them.
    parameters: list[Slot]
