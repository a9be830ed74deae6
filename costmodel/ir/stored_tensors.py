"""Tensors that a model stores. Only the small ones, which may steer shapes, are ever read."""

from functools import lru_cache
from math import prod
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from costmodel.common.errors import GraphError
from costmodel.common.limits import MAX_VALUE_ELEMENTS
from costmodel.ir.tensor import (
    CODES,
    INDEX_TYPES,
    Array,
    Contents,
    Shape,
    Tensor,
    dtype_name,
    tensor,
    with_contents,
)

# Resize's scales and region are the longest floats that steer a shape; more would make layers unequal.
_MAX_FLOAT_ELEMENTS = 16


def may_steer(dtype: str, size: int) -> bool:
    limit = MAX_VALUE_ELEMENTS if dtype in INDEX_TYPES else _MAX_FLOAT_ELEMENTS
    return size <= limit and dtype != "string"


def describe(proto: TensorProto) -> tuple[str, Shape]:
    shape = tuple(proto.dims)
    if shape and min(shape) < 0:
        raise GraphError(f"Tensor {proto.name!r} has the negative shape {shape}. The model is damaged.")
    return dtype_name(proto.data_type), shape


def small_value(proto: TensorProto, folder: Path | None = None) -> Array | None:
    """The elements of a tensor that may steer a shape; None if it is large or its data is absent."""
    dtype, shape = describe(proto)
    if not may_steer(dtype, prod(shape)):
        return None
    try:
        if proto.data_location == TensorProto.EXTERNAL:
            data = _external_bytes(proto, folder, tensor(dtype, shape).bytes)
            if data is None:
                return None
            proto = TensorProto(data_type=proto.data_type, dims=shape, raw_data=data)
        elif prod(shape) and not (proto.raw_data or _has_listed_data(proto)):
            return None
        return numpy_helper.to_array(proto)
    except (ValueError, TypeError, OverflowError) as error:
        raise GraphError(f"Tensor {proto.name!r} is damaged: {error}.") from error


def _has_listed_data(proto: TensorProto) -> bool:
    return any(field.name.endswith("_data") for field, _ in proto.ListFields())


def _external_bytes(proto: TensorProto, folder: Path | None, length: int) -> bytes | None:
    if folder is None:
        return None
    entries = {entry.key: entry.value for entry in proto.external_data}
    path = (folder / entries.get("location", "")).resolve()
    try:
        # A model never makes us read outside its own folder: such data counts as absent.
        if not path.is_relative_to(folder.resolve()) or not path.is_file():
            return None
        with path.open("rb") as file:
            file.seek(int(entries.get("offset", 0)))
            data = file.read(length)
    except OSError:
        return None
    return data if len(data) == length else None


def light_copy(proto: TensorProto, folder: Path | None) -> TensorProto:
    """A nameless copy that holds data only if it is small, and keeps none of the model alive."""
    if not proto.external_data and prod(proto.dims) <= _MAX_FLOAT_ELEMENTS:
        return TensorProto.FromString(_tiny_copy(proto.SerializeToString()))
    return _copy(proto, folder)


@lru_cache(maxsize=1 << 8)
def _tiny_copy(serialised: bytes) -> bytes:
    """Models repeat a few scalars thousands of times."""
    return _copy(TensorProto.FromString(serialised), None).SerializeToString()


def _copy(proto: TensorProto, folder: Path | None) -> TensorProto:
    value = small_value(proto, folder)
    if value is None:
        return TensorProto(data_type=proto.data_type, dims=proto.dims)
    return numpy_helper.from_array(value)


def numpy_dtype(dtype: str) -> np.dtype[np.generic]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(CODES[dtype]))


def known_tensor(dtype: str, value: Array, constant: bool = True) -> Tensor:
    """The shared Tensor that holds `value`."""
    return _known_tensor(dtype, value.shape, np.asarray(value, numpy_dtype(dtype)).tobytes(), constant)


@lru_cache(maxsize=1 << 10)
def _known_tensor(dtype: str, shape: Shape, data: bytes, constant: bool) -> Tensor:
    array = np.frombuffer(data, numpy_dtype(dtype)).reshape(shape)
    return with_contents(tensor(dtype, shape), Contents(array), constant)


def stored_tensor(dtype: str, shape: Shape, value: Array | None) -> Tensor:
    if value is not None and may_steer(dtype, value.size):
        return known_tensor(dtype, value)
    return tensor(dtype, shape, True)
