"""A small builder of weight-free graphs in the networkx form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import networkx as nx
import numpy as np

#: A node's first output by the node's name, or any output by its name and position.
Operand = str | tuple[str, int]

OPSET = 23


class Builder:
    """Names nodes and weights after the module that they are added in, as PyTorch does."""

    def __init__(self, name: str, dtype: str = "float32", **default_dims: int) -> None:
        self.dtype = dtype
        self.graph: nx.DiGraph[str] = nx.DiGraph(
            name=name, origin="zoo", opsets={"": OPSET}, default_dims=default_dims
        )
        self._path: list[str] = []
        self._taken: Counter[str] = Counter()

    @contextmanager
    def module(self, name: str | int) -> Iterator[None]:
        self._path.append(str(name))
        yield
        self._path.pop()

    @property
    def path(self) -> str:
        return ".".join(self._path)

    def _unique(self, name: str) -> str:
        full = ".".join([*self._path, name])
        self._taken[full] += 1
        return full if self._taken[full] == 1 else f"{full}_{self._taken[full] - 1}"

    def input(self, name: str, shape: Sequence[int | str], dtype: str = "") -> str:
        self.graph.add_node(name, op="Input", shape=tuple(shape), dtype=dtype or self.dtype)
        return name

    def weight(self, name: str, *shape: int, dtype: str = "") -> str:
        name = self._unique(name)
        self.graph.add_node(name, op="Weight", shape=shape, dtype=dtype or self.dtype)
        return name

    def constant(self, value: float | Sequence[int], dtype: str = "") -> str:
        """A shape, an axis or a factor. Equal ones are one node."""
        dtype = dtype or (self.dtype if isinstance(value, float) else "int64")
        name, array = f"{dtype} {value}", np.array(value, dtype=dtype)
        self.graph.add_node(name, op="Weight", shape=array.shape, dtype=dtype, value=array)
        return name

    def op(self, op: str, *inputs: Operand | None, outputs: Sequence[str] = (), **attrs: Any) -> str:
        """Add an operator, written `com.microsoft.Gelu` where it has a domain."""
        domain, _, op = op.rpartition(".")
        name = self._unique(op)
        self.graph.add_node(name, op=op, inputs=list(inputs), attrs=attrs, module=self.path)
        if domain:
            self.graph.nodes[name]["domain"] = domain
            self.graph.graph["opsets"][domain] = 1
        if outputs:
            self.graph.nodes[name]["outputs"] = list(outputs)
        for source in filter(None, inputs):
            self.graph.add_edge(source if isinstance(source, str) else source[0], name)
        return name

    def finish(self, *outputs: str) -> nx.DiGraph[str]:
        """The graph, with these tensors as its outputs."""
        self.graph.graph["outputs"] = list(outputs)
        return self.graph
