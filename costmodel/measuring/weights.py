"""Putting a value into every weight of a model: its own where the files hold one, else a made-up one."""

from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from costmodel.common.errors import FileError
from costmodel.ir.stored_tensors import describe, numpy_dtype
from costmodel.ir.tensor import Array, tensor
from costmodel.measuring.onnx_subgraphs import stored_tensors
from costmodel.measuring.random_values import Filler

_TYPED_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data", "string_data")
#: onnxruntime maps a data file into memory, so each tensor starts on a page.
_PAGE = 4096


def stored_bytes(stored: TensorProto) -> int:
    return tensor(*describe(stored)).bytes


def supply_weights(
    model: ModelProto,
    model_path: Path | None,
    filler: Filler,
    values: Mapping[str, Array],
    spill: IO[bytes] | None,
) -> int:
    """Give every tensor of `model` its data, in place. Returns how many had to be made up.

    With `spill`, large tensors go to that file one by one, so that they are never all in memory.
    """
    made_up = 0
    for name, stored in stored_tensors(model):
        dtype, shape = describe(stored)
        if not stored_bytes(stored) or (_holds_data(stored) and name not in values):
            continue
        data = _external_data(name, stored, model_path) if model_path else None
        if name in values:
            data = numpy_helper.from_array(np.resize(values[name], shape).astype(numpy_dtype(dtype))).raw_data
        elif data is None:
            data = numpy_helper.from_array(filler.draw(name, dtype, shape)).raw_data
            made_up += 1
        _clear_data(stored)
        if spill and len(data) >= _PAGE:
            _point_to(stored, spill, data)
        else:
            stored.raw_data = data
    return made_up


def without_weights(model: ModelProto) -> ModelProto:
    """A light copy. `model` loses its data too."""
    for _, stored in stored_tensors(model):
        _clear_data(stored)
    # Protobuf frees nothing until the whole message goes.
    return ModelProto.FromString(model.SerializeToString())


def _holds_data(stored: TensorProto) -> bool:
    return stored.HasField("raw_data") or any(len(getattr(stored, name)) for name in _TYPED_FIELDS)


def _clear_data(stored: Any) -> None:
    for name in (*_TYPED_FIELDS, "raw_data", "external_data", "data_location"):
        stored.ClearField(name)


def _point_to(stored: TensorProto, spill: IO[bytes], data: bytes) -> None:
    spill.write(bytes(-spill.tell() % _PAGE))
    stored.data_location = TensorProto.EXTERNAL
    for key, value in {
        "location": Path(spill.name).name,
        "offset": spill.tell(),
        "length": len(data),
    }.items():
        stored.external_data.add(key=key, value=str(value))
    spill.write(data)


def _external_data(name: str, stored: TensorProto, model_path: Path) -> bytes | None:
    """The tensor's bytes from the data file beside the model; None if that file is not there."""
    entries = {entry.key: entry.value for entry in stored.external_data}
    where, size = f"Weight {name!r} of {model_path}", stored_bytes(stored)
    try:
        path = (model_path.parent / entries.get("location", "")).resolve()
        # A download cache links the model and its data into one other folder.
        own_folders = (model_path.parent.resolve(), model_path.resolve().parent)
        if not any(map(path.is_relative_to, own_folders)):
            raise FileError(
                f"{where} points to {entries['location']!r}, outside the model's folder. "
                "Save the model with its data file beside it."
            )
        if not path.is_file():
            return None
        with path.open("rb") as file:
            file.seek(int(entries.get("offset", 0)))
            data = file.read(size)
    except (OSError, ValueError, OverflowError) as error:
        raise FileError(
            f"{where} cannot be read from its data file ({error}). Export the model again."
        ) from error
    if len(data) < size:
        raise FileError(
            f"{where} lies past the end of {path.name}, which is cut short. "
            "Copy that file again, or remove it to measure with made-up weights."
        )
    return data
