"""The example arguments of a trace: naming their tensors, and saying which of their sizes are free."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from costmodel.common.errors import GraphError, suggest
from costmodel.frontends.pytorch.borrowing import Arguments

BATCH = "batch"
#: The keys that lead to a tensor, starting with the name of its parameter.
Path = tuple[Any, ...]


class Free(NamedTuple):
    """An axis whose size is `scale` times a named dimension, plus `shift`."""

    dimension: str
    scale: int = 1
    shift: int = 0

    def __str__(self) -> str:
        scaled = self.dimension if self.scale == 1 else f"{self.scale}*{self.dimension}"
        return f"{scaled} + {self.shift}" if self.shift else scaled


class Examples:
    def __init__(self, module: Any, call: Arguments, names: list[str] | None = None) -> None:
        """`names` replace those of forward()'s positional parameters."""
        self._args, self._kwargs = call
        self._positional = names or _positional_names(module, len(self._args))
        self.tensors: dict[Path, Any] = {}
        self.with_tensors(self.tensors.setdefault)
        self.free: dict[Path, dict[int, Free]] = {}
        #: Each free dimension's size in the examples.
        self.sizes: dict[str, int] = {}

    def with_tensors(self, change: Callable[[Path, Any], Any]) -> Arguments:
        """Copies, down to each tensor, so that a forward pass that fills a cache leaves the user's alone."""
        seen: dict[int, Any] = {}
        pairs = zip(self._positional, self._args, strict=True)
        args = tuple(mapped(value, (name,), change, seen) for name, value in pairs)
        return args, {name: mapped(value, (name,), change, seen) for name, value in self._kwargs.items()}

    def free_batch(self) -> None:
        """The leading axis of each tensor that shares the first one's."""
        size = next((tensor.shape[0] for tensor in self.tensors.values() if tensor.dim()), None)
        if size is None:
            raise GraphError("dynamic_batch needs an example tensor that has a leading dimension.")
        for path, tensor in self.tensors.items():
            if tensor.shape[:1] == (size,):
                self._free(path, 0, BATCH)

    def free_shapes(self, shapes: Any) -> None:
        """`shapes` is as torch.export takes it: by argument, the name or Dim of each free axis."""
        names = [*self._positional, *self._kwargs]
        if not isinstance(shapes, Mapping | tuple | list):
            raise GraphError(
                f"dynamic_shapes is a dict or a tuple, by argument, not {type(shapes).__name__}."
            )
        if not isinstance(shapes, Mapping):
            if len(shapes) != len(names):
                raise GraphError(f"dynamic_shapes has {len(shapes)} entries, for {len(names)} arguments.")
            shapes = dict(zip(names, shapes, strict=True))
        for name in shapes.keys() - set(names):
            raise GraphError(f"dynamic_shapes: there is no argument {name!r}. {suggest(name, names)}")
        for path, tensor in self.tensors.items():
            axes = _entry(shapes, path) or {}
            if not isinstance(axes, Mapping | tuple | list):
                raise GraphError(f"dynamic_shapes: give {name_of(path)!r} a dict, such as {{0: 'batch'}}.")
            for axis, dimension in axes.items() if isinstance(axes, Mapping) else enumerate(axes):
                if not isinstance(axis, int) or not -tensor.dim() <= axis < tensor.dim():
                    raise GraphError(f"dynamic_shapes: {name_of(path)!r} has no axis {axis!r}.")
                self._free(path, axis % tensor.dim(), dimension)

    def _free(self, path: Path, axis: int, dimension: Any) -> None:
        size = self.tensors[path].shape[axis]
        if dimension is None or isinstance(dimension, int) or "STATIC" in str(getattr(dimension, "type", "")):
            return
        if hasattr(dimension, "root"):
            free = Free(dimension.root.__name__, dimension.fn(1) - dimension.fn(0), dimension.fn(0))
        elif isinstance(name := getattr(dimension, "__name__", dimension), str):
            free = Free(name)
        else:  # Dim.AUTO and Dim.DYNAMIC name nothing, so equal sizes of one axis are taken to go together
            alike = (axes[axis] for axes in self.free.values() if axis in axes)
            named = next(
                (f for f in alike if f == Free(f.dimension) and self.sizes[f.dimension] == size), None
            )
            free = named or Free(f"{name_of(path)}_{axis}")
        own = (size - free.shift) // free.scale
        if self.sizes.setdefault(free.dimension, own) != own:
            raise GraphError(
                f"dynamic_shapes: {free.dimension!r} is {self.sizes[free.dimension]} in one example "
                f"and {own} in {name_of(path)!r}."
            )
        self.free.setdefault(path, {})[axis] = free

    def shape_at(self, path: Path, sizes: Mapping[str, int]) -> tuple[int, ...]:
        shape = list(self.tensors[path].shape)
        for axis, free in self.free.get(path, {}).items():
            shape[axis] = free.scale * sizes[free.dimension] + free.shift
        return tuple(shape)

    def declared_shape(self, path: Path) -> tuple[int | str, ...]:
        free = self.free.get(path, {})
        return tuple(
            str(free[axis]) if axis in free else size for axis, size in enumerate(self.tensors[path].shape)
        )


def name_of(path: Path) -> str:
    return "_".join(map(str, path))


def resized(tensor: Any, shape: tuple[int, ...]) -> Any:
    """An example's values, repeated or cut to another shape."""
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return tensor


def mapped(value: Any, path: Path, change: Callable[[Path, Any], Any], seen: dict[int, Any]) -> Any:
    """`value` with each tensor in it changed. Containers, dataclasses and caches are copied on the way."""
    if isinstance(value, torch.Tensor):
        return change(path, value)
    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, tuple):
        items = [mapped(item, (*path, at), change, seen) for at, item in enumerate(value)]
        same = all(new is old for new, old in zip(items, value, strict=True))
        return (
            value
            if same
            else tuple.__new__(type(value), items)
            if hasattr(value, "_fields")
            else tuple(items)
        )
    if isinstance(value, list | dict):
        made = seen[id(value)] = copy.copy(value)
        for key, item in enumerate(value) if isinstance(value, list) else value.items():
            made[key] = mapped(item, (*path, key), change, seen)
        return made
    fields = _fields(value)
    if not fields:
        return value
    made = seen[id(value)] = copy.copy(value)
    for name, item in fields.items():
        if made is not value:
            object.__setattr__(made, name, mapped(item, (*path, name), change, seen))
    return made


def _fields(value: Any) -> dict[str, Any]:
    if callable(value) or inspect.ismodule(value):
        return {}
    if hasattr(value, "__dataclass_fields__"):
        return {name: getattr(value, name) for name in value.__dataclass_fields__ if hasattr(value, name)}
    return dict(getattr(value, "__dict__", {}))


def _positional_names(module: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except (TypeError, ValueError):  # TorchScript
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return [*names, *(f"{rest}_{index}" for index in range(count))][:count]


def _entry(shapes: Any, path: Path) -> Any:
    """What `shapes`, which is nested as the arguments are, has for one tensor."""
    for key in path:
        if isinstance(shapes, Mapping):
            shapes = shapes.get(key)
        elif isinstance(shapes, tuple | list) and isinstance(key, int) and key < len(shapes):
            shapes = shapes[key]
        else:
            return None
    return shapes
