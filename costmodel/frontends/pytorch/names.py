"""`timm:NAME`, `torchvision:NAME` and `hf:NAME` as graphs."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from costmodel.common.errors import GraphError, LimitError, OptionError, suggest
from costmodel.common.extras import require
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.frontends.networkx_reader import check_graph
from costmodel.frontends.pytorch.named_models import Built, build
from costmodel.ir.tensor import Shape

if TYPE_CHECKING:
    import networkx as nx

LIBRARIES = ("timm", "torchvision", "hf")
#: For a model that loops over its batch in Python, so that each image is traced.
MAX_UNROLLED_BATCH = 64
_BATCH = "batch"
_Shapes = tuple[tuple[str, Shape], ...]


def is_model_name(source: object) -> bool:
    return isinstance(source, str) and source.startswith(tuple(f"{library}:" for library in LIBRARIES))


class NamedModel:
    """A model that is traced again for other sizes, since Python code may take other paths there."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._library, _, self._name = source.partition(":")
        self._built = lru_cache(maxsize=2)(self._build)
        self._checked = lru_cache(maxsize=8)(self._check)
        self._fixes_batch = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker builds the model again from its name."""
        return NamedModel, (self._source,)

    def graph(self, shapes: Mapping[str, Shape] | None = None) -> nx.DiGraph[str]:
        """With its batch and its lengths free, as far as its code lets them be."""
        built = self._built(tuple((shapes or {}).items()))
        own = {name: (shapes or {}).get(name, example.shape) for name, example in built.examples.items()}
        lengths = {example.length for example in built.examples.values()} - {""}
        choices = dict.fromkeys(map(frozenset, [{_BATCH, *lengths}, {_BATCH}, lengths]))
        graphs = (self._traced(built, own, free) for free in [*choices, frozenset[str]()])
        return next(graph for graph in graphs if graph is not None)

    def checked(
        self, batch: int | None, dims: Mapping[str, int], shapes: Mapping[str, Shape]
    ) -> CheckedGraph:
        """Good for these sizes, and for any batch unless the model's operators depend on it."""
        # Only an image's size changes what is built.
        image = [(name, (1, *shape[1:])) for name, shape in shapes.items() if name == "input"]
        examples = self._built(tuple(image)).examples
        batch = next((shapes[n][0] for n in examples if shapes.get(n)), batch or dims.get(_BATCH) or 1)
        sizes = {}
        for name, example in examples.items():
            usual = (1, dims[example.length], *example.shape[2:]) if example.length in dims else example.shape
            sizes[name] = (1, *shapes.get(name, usual)[1:])
            if len(sizes[name]) != len(usual):
                raise OptionError(f"shapes: {name!r} has the form {usual}, not {shapes[name]}.")
        key = tuple(image), tuple(sizes.items())
        found = None if self._fixes_batch else self._checked(*key, None)
        self._fixes_batch = found is None
        if found is None and batch > MAX_UNROLLED_BATCH and self._grows(key):
            raise LimitError(
                f"{self._source} is traced image by image, and the limit is a batch of {MAX_UNROLLED_BATCH}."
            )
        found = found or self._checked(*key, batch)
        assert found is not None
        return found

    def _grows(self, key: tuple[_Shapes, _Shapes]) -> bool:
        """Whether it has more nodes at a larger batch."""
        if self._built(key[0]).loops_over_batch:
            return True
        two, three = (self._checked(*key, batch) for batch in (2, 3))
        return bool(two and three and len(three.definitions) > len(two.definitions))

    def _build(self, shapes: _Shapes) -> Built:
        return build(self._library, self._name, dict(shapes))

    def _check(self, image: _Shapes, sizes: _Shapes, batch: int | None) -> CheckedGraph | None:
        built, shapes = self._built(image), {name: (batch or 1, *shape[1:]) for name, shape in sizes}
        graph = self._traced(built, shapes, frozenset(() if batch else [_BATCH]))
        if graph is None:
            return None
        for name, shape in shapes.items():
            length = built.examples[name].length
            graph.nodes[name]["shape"] = (_BATCH, length or shape[1], *shape[2:])
            graph.graph["default_dims"] |= {_BATCH: shape[0]} | ({length: shape[1]} if length else {})
        checked = check_graph(graph)
        checked.at_sizes = self.checked
        return checked

    def _traced(
        self, built: Built, shapes: Mapping[str, Shape], free: frozenset[str]
    ) -> nx.DiGraph[str] | None:
        """None where one of the `free` dimensions is not."""
        from costmodel.frontends.pytorch.examples import Examples
        from costmodel.frontends.pytorch.sampling import FixedSizeError, graph_of

        if built.loops_over_batch and _BATCH in free:
            return None
        torch = require("torch", "torch")
        # One number, stretched, takes no memory. Token 1 is padding in some vocabularies.
        tensors: dict[str, Any] = {
            name: torch.full((), 5, dtype=example.dtype).expand(shapes[name])
            for name, example in built.examples.items()
        }
        call = ((), tensors) if built.by_keyword else (tuple(tensors.values()), {})
        examples = Examples(built.module, call, names=None if built.by_keyword else list(tensors))
        axes = {name: enumerate((_BATCH, example.length)) for name, example in built.examples.items()}
        examples.free_shapes({name: {a: d for a, d in own if d in free} for name, own in axes.items()})
        try:
            graph = graph_of(built.module, examples)
        except FixedSizeError:
            return None
        except GraphError as error:
            cause = str(error).partition(". Check that")[0]
            raise GraphError(f"{self._source}: {cause}. Its inputs are {dict(shapes)}.") from error
        graph.graph.update(name=self._source, trace_notes=list(built.notes))
        return graph


def unknown_library(source: str) -> str:
    """What to say of a name such as `tim:resnet50`."""
    return f"There is no source {source.partition(':')[0]!r}. {suggest(source.partition(':')[0], LIBRARIES)}"
