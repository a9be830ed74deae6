"""Element types, and a tensor's type, shape and, where it is small and knowable, its value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from numpy.typing import NDArray
from onnx import TensorProto

from costmodel.common.errors import GraphError, suggest

_RENAMED = {"float": "float32", "double": "float64"}
_ALIASES = {
    **_RENAMED,
    "fp32": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "long": "int64",
    "float8": "float8e4m3fn",
}
CODES: dict[str, int] = {
    _RENAMED.get(name.lower(), name.lower()): code for name, code in TensorProto.DataType.items() if code
}
NAMES: dict[int, str] = {code: name for name, code in CODES.items()}
#: The types that a `dtype=` what-if replaces.
FLOATS = frozenset({"float64", "float32", "float16", "bfloat16"})
#: The types of shapes, indices and masks.
INDEX_TYPES = frozenset({"int64", "int32", "bool"})
Array = NDArray[Any]
Shape = tuple[int, ...]


def _bits(name: str) -> int:
    if name in ("bool", "string"):
        # A string's length is data; a pointer to it is the part that shapes decide.
        return 8 if name == "bool" else 64
    return int(name.lstrip("abcefilmnoptux").split("e")[0])


BITS: dict[str, int] = {name: _bits(name) for name in CODES}


def dtype_name(dtype: Any) -> str:
    """Our name for a dtype given as text, an ONNX code, or a numpy or torch type."""
    if type(dtype) is str and dtype in CODES:
        return dtype
    if isinstance(dtype, int) and dtype in NAMES:
        return NAMES[dtype]
    text = str(getattr(dtype, "__name__", dtype)).lower().removeprefix("torch.").replace("_", "")
    name = _ALIASES.get(text, text)
    if name not in CODES:
        raise GraphError(f"Unknown dtype {dtype!r}. {suggest(text, CODES)}")
    return name


class Recipe(NamedTuple):
    """How to compute a value once its operands' values are there."""

    operands: tuple[Tensor, ...]
    compute: Callable[[], Array | None]


@dataclass(slots=True, eq=False)
class Contents:
    """A value, computed only when a shape or a branch turns out to need it."""

    array: Array | None = None
    recipe: Recipe | None = None

    def resolve(self) -> Array | None:
        pending = [self]
        while pending:
            top = pending[-1]
            recipe = top.recipe  # read once, as another thread may resolve it meanwhile
            if recipe is None:
                pending.pop()
            elif waiting := [t.contents for t in recipe.operands if t.contents and t.contents.recipe]:
                pending += waiting
            else:
                top.array, top.recipe = recipe.compute(), None
        return self.array


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """Nameless and compared by identity, so that repeated layers share one cache entry.

    Make one with `tensor()`.
    """

    dtype: str
    shape: Shape
    size: int
    bytes: int
    #: The same in every run: a weight, or computed from weights and shapes alone.
    constant: bool = False
    contents: Contents | None = None
    #: The members, where this is an ONNX sequence; `shape` is then (total elements,).
    items: Sequence[Tensor] | None = None

    @property
    def value(self) -> Array | None:
        """The elements, if they are few and do not depend on the graph's inputs."""
        return self.contents.resolve() if self.contents else None

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@lru_cache(maxsize=1 << 14)
def tensor(dtype: str, shape: Shape, constant: bool = False) -> Tensor:
    """The shared Tensor of this type and shape. Sub-byte types are packed."""
    size = prod(shape)
    return Tensor(dtype, shape, size, (size * BITS[dtype] + 7) // 8, constant)


def with_contents(base: Tensor, contents: Contents | None, constant: bool) -> Tensor:
    if contents is None and base.items is None:
        return tensor(base.dtype, base.shape, constant)
    return Tensor(base.dtype, base.shape, base.size, base.bytes, constant, contents, base.items)


def sequence(dtype: str, items: tuple[Tensor, ...]) -> Tensor:
    size = sum(item.size for item in items)
    return Tensor(dtype, (size,), size, sum(item.bytes for item in items), items=items)
