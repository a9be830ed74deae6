"""The tensor that a model's code sees in a trace."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from costmodel.common.errors import GraphError
from costmodel.frontends.pytorch.trace import Recorded, Slot
from costmodel.frontends.pytorch.values import Basis, Values


@dataclass(slots=True)
class Scope:
    """One call of a module."""

    path: str
    #: The latest tensor whose float type its code looked at.
    type_read: Slot | None = None


class Memory:
    """Shared by a tensor and its views, so that it dies when PyTorch would free their storage."""

    __slots__ = ("calls", "first", "writes")

    def __init__(self, first: Slot, calls: list[Recorded]) -> None:
        self.first, self.calls = first, calls
        self.writes: list[Slot] = []

    def __del__(self) -> None:
        if self.calls and self.first.call:
            self.calls[-1].frees.append(self.first)


class Watcher(Protocol):
    """What a traced tensor needs of the recorder."""

    scopes: list[Scope]
    values: Values

    def read(self, tensor: Traced) -> Any: ...


class Traced(torch.Tensor):  # type: ignore[misc]
    """A tensor that seems to be on the CPU, and has a layout but no elements."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    _slot: Slot
    _memory: Memory
    #: How many of its memory's writes `_slot` reflects.
    _seen: int
    _recorder: Watcher

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """One that outlived its trace, in some cache, acts as the tensor that it stood for."""
        args, kwargs = torch.utils._pytree.tree_map_only(cls, as_computed, (args, kwargs or {}))
        return function(*args, **kwargs)

    def contiguous(self, memory_format: Any = torch.contiguous_format) -> Any:
        """PyTorch skips the call where there is nothing to copy, but with another layout there may be."""
        return torch.ops.aten.contiguous.default(self, memory_format=memory_format)

    @property
    def dtype(self) -> Any:
        """Under autocast, a conversion to this type is one to whatever type this tensor has there."""
        dtype = self._slot.layout.dtype
        if dtype.is_floating_point:
            self._recorder.scopes[-1].type_read = self._slot
        return dtype

    def float(self, **options: Any) -> Any:
        scope = self._recorder.scopes[-1]
        before, scope.type_read = scope.type_read, None
        result = self.to(torch.float32, **options)
        scope.type_read = before
        return result

    def cuda(self, *_: Any, **__: Any) -> Any:
        return self

    def tolist(self) -> Any:
        return self._recorder.read(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._recorder.read(self).numpy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    def __format__(self, form: str) -> str:
        return format(repr(self) if self.dim() else self.item(), form)

    def __repr__(self, **_: Any) -> str:
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"


def as_computed(tensor: Traced) -> Any:
    known = tensor._recorder.values.of(tensor._slot)
    if known.basis is Basis.STAND_INS:
        raise GraphError("This tensor was kept from a costmodel trace and has no values. Clear its cache.")
    return known.tensor
