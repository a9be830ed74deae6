"""Running a forward pass on tensors without elements, and noting each operator that PyTorch dispatches."""

from __future__ import annotations

import threading
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from costmodel.common.caveats import Caveat, Reason
from costmodel.common.errors import LimitError
from costmodel.frontends.pytorch.results import (
    Result,
    Signature,
    called_with,
    decomposed,
    dense,
    layout_of,
    results_on_meta,
    signature_of,
)
from costmodel.frontends.pytorch.trace import WRITTEN, Origin, Recorded, Slot
from costmodel.frontends.pytorch.traced_tensor import Memory, Scope, Traced, as_computed
from costmodel.frontends.pytorch.values import Basis, Known, Values

MAX_CALLS = 1_000_000
_MOST_REMEMBERED = 1 << 15
_aten, _CPU = torch.ops.aten, torch.device("cpu")
_MASKS = (torch.bool, torch.uint8)
_READS_VALUES = frozenset({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})
#: Their kernels read memory themselves, or their meta forms want a bound on a size.
_RUN_FOR_REAL = frozenset(
    {"item", "is_nonzero", "_pack_padded_sequence", "_pad_packed_sequence", "torchvision.nms"}
)
#: Overloads that share a name with an operator that is recorded whole, but do something else.
_IN_PARTS = frozenset(
    {_aten.where.default, _aten.repeat_interleave.self_int, _aten.repeat_interleave.self_Tensor}
)
_BASES = {
    Basis.EXAMPLES: ("the examples' values", "trace with examples like the real inputs"),
    Basis.STAND_INS: (
        "random numbers in place of values that a trace does not compute, with top-k choices dealt evenly",
        "measure the module on real inputs",
    ),
}
#: By operator and arguments. Layers repeat, and the meta device takes a hundred times as long as a look-up.
_remembered: dict[Any, Any] = {}


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, whole: Container[str]) -> None:
        """`whole` names the operators to record as they come, though PyTorch would run them in parts."""
        super().__init__()
        self.calls: list[Recorded] = []
        self.values = Values()
        self._whole, self.scopes, self._usual_nesting = whole, [Scope("")], _autocast_nesting()
        #: By id: tensors that the model's code reaches some other way than through its modules.
        self._adopted: dict[int, tuple[Any, Traced]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled during a trace, and importing the compiler takes seconds."""
        return False

    def stand_in(self, slot: Slot) -> Traced:
        return self._tensor(slot, Memory(slot, self.calls))

    def stored(self, tensor: Any, name: str) -> Traced:
        """A stand-in for a parameter or a constant."""
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        slot = Slot(layout_of(tensor), Origin.PARAMETER if is_parameter else Origin.CONSTANT, name=name)
        slot.trainable = is_parameter and tensor.requires_grad
        slot.data = None if tensor.is_meta else lambda: tensor
        made = self.stand_in(slot)
        made._is_param = is_parameter
        return made

    @contextmanager
    def recording(self, paths: Mapping[int, str]) -> Iterator[None]:
        """`paths` are the modules', by id. Below autograd, an operator arrives before it is taken apart."""
        thread, hooks = threading.get_ident(), torch.nn.modules.module

        def enter(module: Any, *_: Any) -> None:
            if threading.get_ident() == thread:
                self.scopes.append(Scope(paths.get(id(module), self.scopes[-1].path)))

        def leave(*_: Any) -> None:
            if threading.get_ident() == thread and len(self.scopes) > 1:
                self.scopes.pop()

        with ExitStack() as undo:
            undo.enter_context(hooks.register_module_forward_pre_hook(enter))
            undo.enter_context(hooks.register_module_forward_hook(leave, always_call=True))
            with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView(), self:
                yield

    def finish(self) -> list[Recorded]:
        """Whatever is freed from now on outlived the call."""
        calls = self.calls.copy()
        self.calls.clear()
        self._adopted.clear()
        return calls

    def slot_of(self, tensor: Any) -> Slot:
        """As it is now, after any writes through its views."""
        tensor = self._own(tensor)
        if unseen := tensor._memory.writes[tensor._seen :]:
            call = self._add(None, WRITTEN, {"self": tensor._slot, "views": unseen})
            call.results.append(Slot(tensor._slot.layout, call=call))
            tensor._slot, tensor._seen = call.results[0], len(tensor._memory.writes)
        slot: Slot = tensor._slot
        return slot

    def read(self, tensor: Traced) -> Any:
        """Its elements, which the host waits for."""
        with torch.utils._python_dispatch._disable_current_modes():
            if not self.calls and tensor._slot.call:
                return as_computed(tensor)
            call = self._add(None, "item", {"self": self.slot_of(tensor)})
            known = self.values.of(tensor._slot)
            call.assumption = _assumption(call, Reason.DATA_DEPENDENT_SIZE, "reads values", known.basis)
            return known.tensor.clone()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(function, torch._ops.OpOverload):
            return self._higher_order(function, args)
        signature, kwargs = signature_of(function), kwargs or {}
        if signature.name == "lift_fresh":
            return self.stored(args[0], "constant")
        if signature.name.startswith("profiler."):
            return function(*args, **kwargs)
        if signature.is_composite and (signature.name not in self._whole or function in _IN_PARTS):
            with self:
                return decomposed(function, args, kwargs)
        given = {**signature.defaults, **dict(zip(signature.parameters, args, strict=False)), **kwargs}
        if signature.name in ("index", "masked_select") and (unmasked := self._without_masks(given)):
            return self.__torch_dispatch__(_aten.index.Tensor, types, unmasked)
        tensors: list[Traced] = []
        arguments = {name: self._noted(given.get(name), tensors) for name in signature.parameters}
        if signature.name not in _RUN_FOR_REAL and not _follows_values(function, signature, arguments):
            try:
                results = _results(function, signature, arguments)
            except NotImplementedError:  # it has no meta form
                pass
            else:
                return self._record(function, signature, arguments, results, given, tensors)
        return self._run_for_real(function, signature, arguments, given)

    def _higher_order(self, function: Any, args: Any) -> Any:
        if function.name() != "cond":
            raise NotImplementedError(f"{function.name()} runs only under torch.compile, and is not traced")
        condition, if_true, if_false, operands = args
        with self:
            return (if_true if condition else if_false)(*operands)

    def _tensor(self, slot: Slot, memory: Memory) -> Traced:
        dtype, shape, strides, offset = slot.layout
        tensor: Traced = torch.Tensor._make_wrapper_subclass(Traced, shape, strides, offset, dtype=dtype)
        tensor._slot, tensor._memory, tensor._seen, tensor._recorder = slot, memory, len(memory.writes), self
        return tensor

    def _own(self, tensor: Any) -> Traced:
        if getattr(tensor, "_recorder", None) is self:
            own: Traced = tensor
            return own
        if id(tensor) not in self._adopted:
            self._adopted[id(tensor)] = tensor, self.stored(tensor, "constant")
        return self._adopted[id(tensor)][1]

    def _noted(self, value: Any, tensors: list[Traced]) -> Any:
        if isinstance(value, torch.Tensor):
            tensors.append(self._own(value))
            return self.slot_of(value)
        return [self._noted(item, tensors) for item in value] if isinstance(value, list | tuple) else value

    def _without_masks(self, given: Mapping[str, Any]) -> tuple[Any, list[Any]] | None:
        """Indexing first turns a mask into the places that it selects."""
        source, indices = given["self"], given.get("indices")
        if indices is not None and not any(i is not None and i.dtype in _MASKS for i in indices):
            return None
        with self:
            if indices is None:
                source, *indices = torch.broadcast_tensors(source, given["mask"])
            places = [i.nonzero().unbind(1) if i is not None and i.dtype in _MASKS else [i] for i in indices]
        return source, [index for some in places for index in some]

    def _add(self, function: Any, name: str, arguments: dict[str, Any]) -> Recorded:
        if len(self.calls) >= MAX_CALLS:
            raise LimitError(f"The forward pass makes more than {MAX_CALLS:,} calls, which is the limit.")
        call = Recorded(function, name, arguments, self.scopes[-1].path, len(self.calls))
        call.outside_autocast = _autocast_nesting() > self._usual_nesting and not torch.is_autocast_enabled(
            "cpu"
        )
        if name in ("to", "type_as"):
            call.typed_like = self._typed_like(arguments)
        self.calls.append(call)
        return call

    def _typed_like(self, arguments: Mapping[str, Any]) -> Slot | None:
        """Code does not convert a tensor to the type that it has just read from it, so that one is named."""
        like: Slot | None = arguments.get("other") or self.scopes[-1].type_read
        if like is None or like is arguments["self"] or like.layout.dtype != torch.float32:
            return None
        return like if arguments.get("dtype", torch.float32) == torch.float32 else None

    def _record(
        self,
        function: Any,
        signature: Signature,
        arguments: dict[str, Any],
        results: Any,
        given: Mapping[str, Any],
        tensors: list[Traced],
    ) -> Any:
        listed = results if type(results) is list else [results]
        targets = [given[name] for name in signature.written if isinstance(given.get(name), torch.Tensor)]
        if not any(type(result) is Result for result in listed):
            if not targets:  # a question about a tensor, such as its type
                return results
            self._add(function, signature.name, arguments)
            return results
        call = self._add(function, signature.name, arguments)
        assumed = {
            size: why for t in tensors if (sizes := t._slot.assumed_sizes) for size, why in sizes.items()
        }
        returned = []
        for index, result in enumerate(listed):
            if type(result) is not Result:
                returned.append(result)
                continue
            layout, viewed = result.layout, None if result.viewed is None else tensors[result.viewed]
            if viewed is not None and (offset := viewed._slot.layout.offset):
                layout = layout._replace(offset=layout.offset + offset)
            slot = Slot(layout, call=call, index=index)
            call.results.append(slot)
            if assumed:
                slot.assumed_sizes = {size: assumed[size] for size in layout.shape if size in assumed}
            if index < len(targets) and viewed is self._own(targets[index]):
                self._overwrite(viewed, slot, call)
                returned.append(targets[index])
            else:
                returned.append(self.stand_in(slot) if viewed is None else self._tensor(slot, viewed._memory))
        call.assumption = next(iter(assumed.values()), None)
        if type(results) is not list:
            return returned[0]
        return returned if signature.returns_list else tuple(returned)

    def _overwrite(self, tensor: Traced, slot: Slot, call: Recorded) -> None:
        if slot.layout != tensor._slot.layout:  # such as `unsqueeze_`, or an `out=` that grows
            with torch.utils._mode_utils.no_dispatch():
                tensor.data = self._tensor(slot, tensor._memory)
        if torch.Tag.inplace_view not in call.function.tags:
            call.overwrites = call.overwrites or (tensor._slot if tensor._slot.layout.size else None)
            tensor._memory.writes.append(slot)
        tensor._slot, tensor._seen = slot, len(tensor._memory.writes)

    def _run_for_real(
        self, function: Any, signature: Signature, arguments: dict[str, Any], given: Mapping[str, Any]
    ) -> Any:
        """For an operator whose result only its operands' values decide."""
        bases = [Basis.CERTAIN]

        def value_of(slot: Slot) -> Any:
            known = self.values.of(slot)
            if signature.name not in ("_pack_padded_sequence", "_pad_packed_sequence") or len(bases) > 1:
                bases.append(known.basis)
            else:  # only the lengths, which come second, decide its sizes
                bases.append(Basis.CERTAIN)
            return known.tensor.clone() if signature.written else known.tensor

        returned = called_with(function, arguments, value_of, _CPU)
        listed = list(returned) if isinstance(returned, tuple | list) else [returned]
        if not any(isinstance(item, torch.Tensor) for item in listed):
            call = self._add(None, "item", arguments)
            reason = Reason.UNKNOWN_BRANCH if type(returned) is bool else Reason.DATA_DEPENDENT_SIZE
            call.assumption = _assumption(call, reason, "reads a value", max(bases))
            return returned
        results = [dense(t.dtype, tuple(t.shape)) if isinstance(t, torch.Tensor) else t for t in listed]
        made = self._record(function, signature, arguments, results, given, [])
        call = self.calls[-1]
        sizes = list(call.results[0].layout.shape)
        call.assumption = _assumption(call, Reason.DATA_DEPENDENT_SIZE, f"gives {sizes}", max(bases))
        for slot in call.results:
            basis = max(self.values.of(operand).basis for operand in call.operands()) if bases[1:] else 0
            self.values.pin(slot, Known(listed[slot.index].contiguous(), Basis(basis)))
            if call.assumption and slot.layout.shape and slot.layout.shape[0] != 1:
                slot.assumed_sizes = {slot.layout.shape[0]: call.assumption}
        return made if isinstance(returned, tuple | list) else made[0]


def _autocast_nesting() -> int:
    """How many `torch.autocast` blocks are open, on or off."""
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def _follows_values(function: Any, signature: Signature, arguments: Mapping[str, Any]) -> bool:
    if signature.name == "index" or arguments.get("output_size") is not None:
        return False
    return arguments.get("num_classes", -1) < 0 and not _READS_VALUES.isdisjoint(function.tags)


def _assumption(call: Recorded, reason: Reason, what: str, basis: Basis) -> Caveat | None:
    if basis is Basis.CERTAIN:
        return None
    source, fix = _BASES[basis]
    subject = "the code" if call.name == "item" else call.name
    place = f" in {call.module}" if call.module else ""
    return Caveat(reason, f"{subject}{place} {what}; the trace follows {source}", fix)


def _results(function: Any, signature: Signature, arguments: Mapping[str, Any]) -> Any:
    key = (function, torch.get_default_dtype(), *map(_key, arguments.values()))
    try:
        return _remembered[key]
    except KeyError:
        pass
    except TypeError:  # an argument of a custom operator has no hash
        return results_on_meta(function, signature.name, arguments)
    if len(_remembered) > _MOST_REMEMBERED:
        _remembered.clear()
    found = _remembered[key] = results_on_meta(function, signature.name, arguments)
    return found


def _key(value: Any) -> Any:
    kind = type(value)
    if kind is Slot:
        return value.layout[:3]
    return tuple(map(_key, value)) if kind is list else (kind, value)
