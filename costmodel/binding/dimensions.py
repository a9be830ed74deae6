"""Giving the graph's inputs their sizes: `dims`, `batch`, `shapes` and `values`."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from costmodel.common.caveats import Caveat, Reason
from costmodel.common.errors import OptionError, suggest
from costmodel.frontends.checked_graph import CheckedGraph, Dimension, Source
from costmodel.ir.step import Value
from costmodel.ir.stored_tensors import known_tensor, numpy_dtype
from costmodel.ir.tensor import Array, Shape, Tensor, tensor

#: As the cache of a sliding window grows: "min(past+seq, 4096)".
_BOUNDED = re.compile(r"min\(([^(),]+), *([0-9]{1,18})\)")


@dataclass(frozen=True)
class Bindings:
    dims: Mapping[str, int] = field(default_factory=dict)
    batch: int | None = None
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    values: Mapping[str, Array] = field(default_factory=dict)
    outputs: Sequence[str] | None = None
    #: What an unbound dimension counts as.
    unbound_size: int = 1

    @property
    def key(self) -> Hashable:
        """Equal for bindings that give the same program."""
        values = tuple((name, v.dtype, v.shape, v.tobytes()) for name, v in self.values.items())
        return self.batch, tuple(self.dims.items()), tuple(self.shapes.items()), values, self.outputs


def steered(name: str, base: Tensor, value: Array) -> Tensor:
    """`base` holding the value that the user gave for it."""
    if value.size not in (1, base.size):
        raise OptionError(f"values: {name!r} has shape {base.shape}, but the value given has {value.shape}.")
    with np.errstate(all="ignore"):
        typed = value.astype(numpy_dtype(base.dtype))
    if base.dtype.startswith(("int", "uint")) and not np.array_equal(typed, value):
        raise OptionError(f"values: {name!r} is {base.dtype}, which cannot hold {value.tolist()}.")
    if base.size > max(value.size, 1 << 16):
        return base
    return known_tensor(base.dtype, np.resize(typed, base.shape), base.constant)


def dimension_names(checked: CheckedGraph) -> set[str]:
    """All that `dims` can bind."""
    shapes = [source.shape for source in checked.sources if source.shape]
    named = {size for shape in shapes for size in shape if isinstance(size, str)}
    return named | {term for name in named for term in _terms(name) if not term.isdigit()}


class Dimensions:
    """The size of every symbolic dimension, from the most explicit argument that gives one."""

    def __init__(self, checked: CheckedGraph, bindings: Bindings) -> None:
        self._bindings = bindings
        self._inputs = [source for source in checked.sources if source.op == "Input"]
        known = dimension_names(checked)
        for name in bindings.dims:
            if name not in known:
                hint = suggest(name, sorted(known)) if known else "It has no named dimension; use shapes=."
                raise OptionError(f"dims: the graph has no dimension {name!r}. {hint}")
        self.sizes = dict(bindings.dims)
        self._batch_axes: dict[str, int] = {}
        if bindings.batch is not None:
            self._bind_batch(bindings.batch)
        self._bind_from_shapes()
        self.sizes = {**checked.settings.get("default_dims", {}), **self.sizes}

    def _bind_batch(self, batch: int) -> None:
        for source in self._inputs:
            axis = batch_axis(source.shape or ())
            if axis is None or source.shape is None:
                continue
            name = source.shape[axis]
            if not isinstance(name, str) or self.sizes.setdefault(name, batch) == batch:
                self._batch_axes[source.tensor] = axis
            elif "batch" in name.lower():
                raise OptionError(f"batch={batch} contradicts dims={{{name!r}: {self.sizes[name]}}}.")
        if not self._batch_axes and not any(
            source.shape and source.shape[0] == batch for source in self._inputs
        ):
            shapes = ", ".join(f"{source.tensor!r} is {source.shape}" for source in self._inputs[:3])
            raise OptionError(
                f"batch={batch}: no input has a free leading dimension ({shapes}). "
                "Export the model with a dynamic batch, or resize an input with shapes=."
            )

    def _bind_from_shapes(self) -> None:
        explicit = dict(self.sizes)
        for source in self._inputs:
            shape = self._given_shape(source)
            if shape is None or source.shape is None:
                continue
            if len(shape) != len(source.shape):
                raise OptionError(f"shapes: {source.tensor!r} has the form {source.shape}, not {shape}.")
            for axis, (name, size) in enumerate(zip(source.shape, shape, strict=True)):
                is_batch = self._batch_axes.get(source.tensor) == axis
                expected = self._bindings.batch if is_batch else explicit.get(str(name), size)
                if size != expected:
                    raise OptionError(
                        f"shapes: {source.tensor!r} is given {shape}, "
                        f"but its axis {axis} is bound to {expected}."
                    )
                if isinstance(name, str):
                    self.sizes.setdefault(name, size)

    def _given_shape(self, source: Source) -> Shape | None:
        shape = self._bindings.shapes.get(source.tensor)
        value = self._bindings.values.get(source.tensor)
        if (
            shape is None
            and value is not None
            and (source.shape is None or 0 < value.ndim == len(source.shape))
        ):
            fixed = zip(source.shape or (), value.shape, strict=False)
            return value.shape if all(not isinstance(d, int) or d == size for d, size in fixed) else None
        return shape

    def size_of(self, dimension: Dimension) -> int | None:
        if not isinstance(dimension, str):
            return dimension
        if dimension in self.sizes:
            return self.sizes[dimension]
        if bounded := _BOUNDED.fullmatch(dimension):
            size = self.size_of(bounded[1])
            return None if size is None else min(size, int(bounded[2]))
        # Exporters write "past_length + sequence_length".
        try:
            products = [_terms(summand) for summand in dimension.split("+")]
            return sum(prod(int(t) if t.isdigit() else self.sizes[t] for t in terms) for terms in products)
        except (KeyError, ValueError):
            return None

    def value_of(self, source: Source) -> Value:
        """An Input, or a Weight with named dimensions, at its bound size."""
        given = self._given_shape(source)
        shape, guesses = self._declared_shape(source) if given is None else (given, ())
        return Value(source.tensor, tensor(source.dtype, shape, source.op == "Weight"), guesses)

    def _declared_shape(self, source: Source) -> tuple[Shape, tuple[Caveat, ...]]:
        name, guess = source.tensor, self._bindings.unbound_size
        pin = f"shapes={{{name!r}: (...)}}"
        if source.shape is None:
            return (guess,), (Caveat(Reason.UNBOUND_DIMENSION, f"input {name!r} declares no shape", pin),)
        sizes, guesses = [], {}
        for axis, dimension in enumerate(source.shape):
            size = self._bindings.batch if self._batch_axes.get(name) == axis else self.size_of(dimension)
            sizes.append(guess if size is None else size)
            if size is None and dimension is None:
                guesses[pin] = f"input {name!r} has unnamed free dimensions, counted as 1"
            elif size is None:
                guesses[f"dims={{{dimension!r}: N}}"] = f"{dimension!r} is counted as 1"
        return tuple(sizes), tuple(Caveat(Reason.UNBOUND_DIMENSION, why, fix) for fix, why in guesses.items())


def _terms(expression: str) -> list[str]:
    bounded = _BOUNDED.fullmatch(expression)
    return [term.strip() for term in re.split(r"[+*]", "+".join(bounded.groups()) if bounded else expression)]


def batch_axis(shape: Sequence[Dimension]) -> int | None:
    """The leading axis if it is free, unless another is called the batch, as in (time, batch, features)."""
    for axis, size in enumerate(shape):
        if isinstance(size, str) and "batch" in size.lower() and len(_terms(size)) == 1:
            return axis
    is_free = bool(shape) and not isinstance(shape[0], int) and len(_terms(shape[0] or "")) == 1
    return 0 if is_free else None
