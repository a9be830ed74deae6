"""A graph with every shape bound: a flat list of steps, with branches taken and functions inlined."""

from __future__ import annotations

from dataclasses import dataclass, field

from costmodel.common.caveats import Caveat
from costmodel.ir.node import Node
from costmodel.ir.tensor import Tensor


@dataclass(slots=True, eq=False)
class Value:
    """A named tensor flowing between steps."""

    name: str
    tensor: Tensor
    #: None for a graph input or a stored weight.
    producer: Step | None = field(default=None, repr=False)
    #: Why its shape may be wrong.
    guesses: tuple[Caveat, ...] = ()


@dataclass(slots=True, eq=False)
class Step:
    """One node as executed. Steps are shared between estimates, so nothing may change one."""

    #: The node's unique name; `parent/child` inside If, Loop, Scan or a function.
    name: str
    #: Qualified by its domain, as in `com.microsoft.Attention`.
    op: str
    node: Node
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]
    #: Worked out before the run, so no kernel is needed. Its outputs are constant.
    folded: bool = False
    repeats: int = 1
    caveats: tuple[Caveat, ...] = ()
    #: Control dependencies: waited for, but not read.
    after: tuple[Value, ...] = ()
    device: str | None = None
    priority: float = 0
    #: The exporter's dotted module path, where it left one.
    module: str = ""
    #: Added by a what-if (a cast, a quantisation) on behalf of the node called `name`.
    inserted: bool = False
    #: Its operands' guessed shapes do not fit it, so it is charged its bytes and no runtime is shown it.
    conflicted: bool = False


@dataclass(slots=True, eq=False)
class Program:
    name: str
    #: In topological order, folded ones included.
    steps: list[Step]
    inputs: list[Value]
    outputs: list[Value]
    #: What the model stores: initializers, and the outputs of Constant and ConstantOfShape.
    weights: list[Value]
    #: Every tensor by the model's own name.
    values: dict[str, Value]
    #: The size given to each symbolic dimension.
    dims: dict[str, int]
    #: Input and Weight nodes that the user wrote by hand, by node name.
    sources: dict[str, Value]
