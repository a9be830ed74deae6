"""From a trace to nodes with ONNX operators, at the sizes of that trace.

Every translation is checked: unless our own shape rules give what PyTorch gave, the call stays one node of
its own name, with PyTorch's shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from costmodel.common.errors import GraphError
from costmodel.common.names import UniqueNames
from costmodel.frontends.pytorch.results import is_channels_last
from costmodel.frontends.pytorch.trace import Layout, Origin, Recorded, Slot, Trace
from costmodel.ir.calls import Call, Effect
from costmodel.ir.operator import operator
from costmodel.ir.stored_tensors import known_tensor, numpy_dtype
from costmodel.ir.tensor import CODES, Shape, Tensor, dtype_name, tensor
from costmodel.ops.aten import RESULT_TYPES
from costmodel.ops.inference import RULE_ERRORS, infer

#: The first opset with Attention and RMSNormalization.
OPSET = 23
_inferred = lru_cache(maxsize=1 << 13)(infer)


class Ref(NamedTuple):
    """A tensor of the graph. A literal has `numbers` in place of a name."""

    name: str
    tensor: Tensor
    numbers: tuple[Any, ...] | None = None

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return len(self.tensor.shape)

    @property
    def dtype(self) -> str:
        return self.tensor.dtype


@dataclass(slots=True)
class Draft:
    name: str
    #: Qualified by its domain.
    op: str
    attrs: dict[str, Any]
    inputs: list[Ref | None]
    outputs: list[Ref]
    module: str
    #: None: it is no part of the call, and only puts an operand into the form that ONNX wants.
    call: Call | None


class Drafts(NamedTuple):
    #: The inputs first.
    sources: dict[Slot, Ref]
    nodes: list[Draft]
    outputs: list[Ref]


#: From the call's arguments, with Refs for tensors, to its results.
Translation = Callable[["Drafter", Any], Ref | Sequence[Ref] | None]
TRANSLATIONS: dict[str, Translation] = {}


def translates(names: str) -> Callable[[Translation], Translation]:
    """`names` are ATen's, with spaces between them. Each covers its overloads and its form in place."""

    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names.split(), translation))
        return translation

    return register


@lru_cache(maxsize=64)
def onnx_type(dtype: Any) -> str:
    try:
        return dtype_name(dtype)
    except GraphError:  # a packed or quantised type is as large as these
        return {1: "uint8", 2: "uint16", 4: "complex64"}[dtype.itemsize]


def type_of(layout: Layout) -> Tensor:
    return tensor(onnx_type(layout.dtype), layout.shape)


@lru_cache(maxsize=1 << 12)
def _literal(dtype: str, numbers: tuple[Any, ...], shape: Shape) -> Ref:
    with np.errstate(all="ignore"):
        array = np.array(numbers).astype(numpy_dtype(dtype)).reshape(shape)
    return Ref("", known_tensor(dtype, array), numbers)


def ints(numbers: Iterable[int]) -> Ref:
    listed = tuple(map(int, numbers))
    return _literal("int64", listed, (len(listed),))


def number(value: Any, dtype: str = "int64") -> Ref:
    return _literal(dtype, (value,), ())


class Drafter:
    """Translations call it to add a node: `draft("Relu", x)`."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._names = trace, UniqueNames()
        self._refs: dict[Slot, Ref] = {}
        self._sources: dict[Slot, Ref] = {}
        self._nodes: list[Draft] = []
        self._module = self._scope = ""
        self._own = Call("", -1)
        #: Of the call in hand: its name, what PyTorch returned, and what it does to memory.
        self.name, self.effect = "", Effect.AS_WRITTEN
        self.results: list[Tensor] = []
        self.layouts: list[Layout] = []
        #: Set where the call chooses its result's strides.
        self.keeps_strides = False

    def drafts(self) -> Drafts:
        for slot in self._trace.inputs:
            self._ref(slot)
        for index, slot in enumerate(self._trace.inputs):
            if is_channels_last(slot.layout):
                self._refs[slot] = self("Identity", self._refs[slot])
                self._nodes[-1].call = Call("as_strided", -1 - index, strides=slot.layout.strides)
        for call in self._trace.calls:
            self._translate(call)
        outputs = [self._ref(slot) for slot in self._trace.outputs]
        self._ref(self._trace.parameters)
        return Drafts(self._sources, self._nodes, outputs)

    @property
    def result(self) -> Tensor:
        return self.results[0]

    def __call__(self, op: str, *operands: Ref | None, **attrs: Any) -> Ref:
        return self.several(1, op, *operands, **attrs)[0]

    def several(self, count: int, op: str, *operands: Ref | None, **attrs: Any) -> list[Ref]:
        inputs = list(operands)
        while inputs and inputs[-1] is None:
            inputs.pop()
        domain, _, own = op.rpartition(".")
        shared = operator(own, domain, 1 if domain else OPSET, attrs, count)
        found = _inferred(shared, tuple([operand and operand.tensor for operand in inputs]))
        if found.doubt:
            raise ValueError(found.error)
        name = self._names.claim(self._scope + own)
        names = [name, *(self._names.claim(f"{name}:{index}") for index in range(1, count))]
        outputs = list(map(Ref, names, found.node.outputs))
        self._nodes.append(Draft(name, op, attrs, inputs, outputs, self._module, self._own))
        return outputs

    def helper(self, op: str, *operands: Ref | None, **attrs: Any) -> Ref:
        made = self(op, *operands, **attrs)
        self._nodes[-1].call = None
        return made

    def stated(self, op: str, *operands: Ref | None, **attrs: Any) -> list[Ref]:
        """A node that ONNX has no operator for. Its last operands are its results' shapes."""
        results = self.results or [tensor("bool", ())]
        attrs[RESULT_TYPES] = tuple(CODES[result.dtype] for result in results)
        shapes = [ints(result.shape) for result in results]
        return self.several(len(results), op if "." in op else f"aten.{op}", *operands, *shapes, **attrs)

    def typed(self, operand: Any, dtype: str) -> Ref:
        """A tensor or a Python number, promoted as PyTorch's kernel does it while it reads."""
        if not isinstance(operand, Ref):
            return number(operand, dtype)
        return operand if operand.dtype == dtype else self("Cast", operand, to=CODES[dtype])

    def reshaped(self, operand: Ref, shape: Sequence[int], *, helper: bool = False) -> Ref:
        add = self.helper if helper else self
        return add("Reshape", operand, ints(shape), **({"allowzero": 1} if 0 in shape else {}))

    def filled(self, value: float, dtype: str, shape: Sequence[int]) -> Ref:
        """For an operand that ONNX requires and the call leaves out."""
        return self.helper("Expand", number(value, dtype), ints(shape))

    def _ref(self, given: Any) -> Any:
        if type(given) is list:
            return [self._ref(item) for item in given]
        if type(given) is not Slot:
            return given
        if given not in self._refs:
            stored = type_of(given.layout)
            stored = tensor(stored.dtype, stored.shape, given.origin is not Origin.INPUT)
            self._refs[given] = self._sources[given] = Ref(self._names.claim(given.name), stored)
        return self._refs[given]

    def _translate(self, call: Recorded) -> None:
        arguments = {name: self._ref(given) for name, given in call.arguments.items()}
        self.name, self._module, self._own = call.name, call.module, Call(call.name, call.id)
        self._scope = f"{call.module}/" if call.module else ""
        self.layouts = [slot.layout for slot in call.results]
        self.results = list(map(type_of, self.layouts))
        first = len(self._nodes)
        made = self._checked(call, arguments)
        if made is None:
            del self._nodes[first:]
            made = self._untranslated(call)
        # Without their values, equal layers share their inferred types.
        self._refs.update(zip(call.results, map(Ref, [ref.name for ref in made], self.results), strict=False))
        self._nodes[-1].call = Call(
            call.name,
            call.id,
            self.effect,
            self.layouts[0].strides if self.keeps_strides else (),
            self._ref(call.overwrites).name if call.overwrites else "",
            tuple(self._refs[slot].name for slot in call.frees),
            call.assumption,
            outside_autocast=call.outside_autocast,
            typed_like=self._ref(call.typed_like).name if call.typed_like else "",
        )

    def _checked(self, call: Recorded, arguments: Mapping[str, Any]) -> Sequence[Ref] | None:
        self.effect, self.keeps_strides = Effect.AS_WRITTEN, False
        if call.name not in TRANSLATIONS:
            return None
        first = len(self._nodes)
        given = SimpleNamespace(**arguments, slots=call.arguments, in_place=call.overwrites is not None)
        try:
            made = TRANSLATIONS[call.name](self, given)
        except RULE_ERRORS:
            return None
        listed = [made] if isinstance(made, Ref) else made
        if listed is None or len(listed) < len(self.results) or len(self._nodes) == first:
            return None
        pairs = zip(listed, self.results, strict=False)
        return listed if all((a.dtype, a.shape) == (b.dtype, b.shape) for a, b in pairs) else None

    def _untranslated(self, call: Recorded) -> Sequence[Ref]:
        operands = [self._ref(slot) for slot in call.operands()]
        function, self.effect = call.function, Effect.AS_WRITTEN
        self.keeps_strides = bool(call.results) and (
            function.is_view or torch.Tag.inplace_view in function.tags
        )
        if self.keeps_strides:
            return self.stated("as_strided", *operands[:1])
        if len(call.results) == 1 and torch.Tag.pointwise in function.tags:
            return self.stated("pointwise", *operands)
        return self.stated(call.name, *operands)
