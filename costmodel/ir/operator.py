"""An operator with its attributes, shared by every node that has the same ones."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, helper, numpy_helper

from costmodel.common.errors import suggest
from costmodel.ir.node import qualify
from costmodel.ir.stored_tensors import light_copy
from costmodel.ir.tensor import CODES, dtype_name

NEWEST_OPSET = onnx.defs.onnx_opset_version()
OLDEST_OPSET = 7


class CallerAttribute(NamedTuple):
    """In a function's body, an attribute that takes its value from the call."""

    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Operator:
    op: str
    domain: str
    qualified: str
    opset: int
    attrs: Mapping[str, Any]
    output_count: int


class _FrozenMessage(NamedTuple):
    """A protobuf attribute in hashable form."""

    kind: type[Message]
    data: bytes


def operator(
    op: str, domain: str, opset: int | None, attrs: Mapping[str, Any], output_count: int
) -> Operator:
    """The shared Operator. With no opset, the newest that knows the attributes. Raises ValueError."""
    try:
        return _operator(op, domain, opset, tuple(attrs.items()), output_count)
    except TypeError:
        frozen = tuple((name, _hashable(value)) for name, value in attrs.items())
        return _operator(op, domain, opset, frozen, output_count)


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = light_copy(numpy_helper.from_array(value), None)
    if isinstance(value, Message):
        return _FrozenMessage(type(value), value.SerializeToString())
    if isinstance(value, list | tuple) and not isinstance(value, CallerAttribute):
        return tuple(map(_hashable, value))
    if not isinstance(value, Hashable):
        raise ValueError(f"an attribute cannot be a {type(value).__name__}")
    return value


@lru_cache(maxsize=1 << 12)
def _operator(
    op: str, domain: str, opset: int | None, items: tuple[tuple[str, Any], ...], output_count: int
) -> Operator:
    attrs = {name: _plain(value) for name, value in items if value is not None}
    if opset is None:
        opset = 1 if domain else _newest_opset_with(op, attrs)
    if schema := schema_of(op, domain, opset):
        attrs = {name: _typed(schema, name, value) for name, value in attrs.items()}
    return Operator(op, domain, qualify(domain, op), opset, MappingProxyType(attrs), output_count)


def _plain(value: Any) -> Any:
    if isinstance(value, _FrozenMessage):
        return value.kind.FromString(value.data)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return tuple(map(_plain, value)) if type(value) is tuple else value


def _typed(schema: onnx.defs.OpSchema, name: str, value: Any) -> Any:
    """`value` as the type that the schema wants: 1 for a float, a list for a tensor, "float16" for `to`."""
    declared: Any = schema.attributes.get(name)
    if declared is None:
        raise ValueError(
            f"{schema.name} has no attribute {name!r} in this opset. {suggest(name, schema.attributes)}"
        )
    if isinstance(value, CallerAttribute):
        return value
    try:
        match int(declared.type):
            case AttributeProto.INT if name in ("to", "dtype") and not isinstance(value, int):
                return CODES[dtype_name(value)]
            case AttributeProto.INT:
                return _whole(value)
            case AttributeProto.FLOAT:
                return float(value)
            case AttributeProto.INTS | AttributeProto.FLOATS if isinstance(value, onnx.TensorProto):
                return _typed(schema, name, tuple(numpy_helper.to_array(value).flat))
            case AttributeProto.INTS:
                return tuple(map(_whole, value))
            case AttributeProto.FLOATS:
                return tuple(map(float, value))
            case AttributeProto.TENSOR if not isinstance(value, onnx.TensorProto):
                array = np.asarray(value)
                return numpy_helper.from_array(array.astype("float32") if array.dtype == "float64" else array)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"attribute {name!r} must be {declared.type.name}, not {value!r}") from None
    return value


def _whole(number: Any) -> int:
    if int(number) != number:
        raise ValueError(number)
    return int(number)


def _newest_opset_with(op: str, attrs: Mapping[str, Any]) -> int:
    for opset in range(NEWEST_OPSET, OLDEST_OPSET - 1, -1):
        schema = schema_of(op, "", opset)
        if schema is None or attrs.keys() <= schema.attributes.keys():
            return opset
    return NEWEST_OPSET


@lru_cache(maxsize=1 << 10)
def schema_of(op: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    if not onnx.defs.has(op, domain):
        return None
    if 0 < opset < NEWEST_OPSET and onnx.defs.has(op, opset, domain):
        return onnx.defs.get_schema(op, opset, domain)
    # onnxruntime writes LayerNormalization into models of opsets that predate it.
    return onnx.defs.get_schema(op, domain)


@lru_cache(maxsize=1 << 10)
def required_attributes(schema: onnx.defs.OpSchema) -> tuple[str, ...]:
    return tuple(name for name, attribute in schema.attributes.items() if attribute.required)


def attribute_protos(op: str, domain: str, opset: int, attrs: Mapping[str, Any]) -> list[AttributeProto]:
    schema = schema_of(op, domain, opset)
    declared: Mapping[str, Any] = schema.attributes if schema else {}
    types: dict[str, Any] = {name: int(attribute.type) for name, attribute in declared.items()}
    return [helper.make_attribute(name, value, attr_type=types.get(name)) for name, value in attrs.items()]
