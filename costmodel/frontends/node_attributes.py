"""Reading and checking the attributes of one networkx node."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from math import isfinite, prod
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
import onnx

from costmodel.common.limits import MAX_DIMENSION, MAX_RANK
from costmodel.frontends.checked_graph import Dimension, Source
from costmodel.ir.node import qualify
from costmodel.ir.operator import NEWEST_OPSET, Operator, operator, schema_of
from costmodel.ir.stored_tensors import numpy_dtype, stored_tensor
from costmodel.ir.tensor import Shape, dtype_name
from costmodel.ops.registry import SHAPE_RULES

SOURCE_OPS = frozenset({"Input", "Weight", "Capture"})
OPAQUE = "Opaque"
_AMOUNTS = ("macs", "flops", "bytes", "output_bytes")
KEYS = frozenset(
    {"op", "domain", "overload", "attrs", "inputs", "outputs", "module", "device", "priority"}
    | {"shape", "dtype", "value", *_AMOUNTS}
)
_CONTRIB = "com.microsoft"


@lru_cache(maxsize=256)
def check_extra_key(key: object, op: str | None) -> None:
    """Users may keep their own data on a node, but not under what looks like a slip."""
    schema = schema_of(op, "", NEWEST_OPSET) if op else None
    if schema and key in schema.attributes:
        raise ValueError(f"{key!r} is an attribute of {op}, so it goes in attrs={{{key!r}: ...}}")
    if near := get_close_matches(str(key).lower(), sorted(KEYS), n=1, cutoff=0.8):
        raise ValueError(f"unknown key {key!r}. Did you mean {near[0]!r}?")


def read_source(name: str, tensor_name: str, data: Mapping[str, Any], nested: bool) -> Source:
    op, value = data["op"], data.get("value")
    if op == "Capture" or (op == "Input" and nested):
        return Source(name, op, tensor_name, dtype_name(data.get("dtype", "float32")))
    if value is None and "shape" not in data:
        raise ValueError(f"an {op} needs a shape" if op == "Input" else "a Weight needs a shape or a value")
    dtype = dtype_name(data.get("dtype") or _dtype_of(value))
    if value is not None:
        value = np.asarray(value, numpy_dtype(dtype))
    shape = read_shape(data["shape"]) if "shape" in data else np.asarray(value).shape
    if value is not None and shape != value.shape:
        sizes = [size for size in shape or () if isinstance(size, int)]
        if shape is None or len(sizes) < len(shape) or prod(sizes) != value.size:
            raise ValueError(
                f"its shape is {shape} but its value's is {value.shape}; change or drop the value"
            )
        value = value.reshape(sizes)
    if op == "Weight" and (shape is None or None in shape):
        raise ValueError(f"a Weight's shape needs sizes or dimension names, not {data['shape']!r}")
    device = data.get("device")
    source = Source(name, op, tensor_name, dtype, shape, value, None if device is None else str(device))
    if op == "Weight" and str not in map(type, shape or ()):
        source.stored = stored_tensor(dtype, cast(Shape, shape), value)
    return source


def _dtype_of(value: Any) -> Any:
    if hasattr(value, "dtype"):
        return value.dtype
    inferred = np.asarray(0.0 if value is None else value).dtype
    return "float32" if inferred == "float64" else inferred


def read_shape(shape: Any) -> tuple[Dimension, ...] | None:
    if shape is None:
        return None
    if not isinstance(shape, tuple | list | np.ndarray) or len(shape) > MAX_RANK:
        raise ValueError(f"a shape is a tuple of at most {MAX_RANK} sizes or names, not {shape!r}")
    return tuple(
        [size if type(size) is int and 0 <= size <= MAX_DIMENSION else _dimension(size) for size in shape]
    )


def _dimension(size: Any) -> Dimension:
    if size is None or isinstance(size, str):
        return size
    if not isinstance(size, Integral) or not -1 <= int(size) <= MAX_DIMENSION:
        raise ValueError(f"a dimension is a whole number from 0 to 2**63 - 1 or a name, not {size!r}")
    return None if size == -1 else int(size)


def is_opaque(data: Mapping[str, Any]) -> bool:
    """Stated work. An `op` beside it is only a label, unless ONNX knows it."""
    if data.keys().isdisjoint(_AMOUNTS):
        if "op" not in data:
            raise ValueError("it needs an `op`, or `flops` and `bytes` for opaque work")
        return False
    if schema_of(str(data.get("op")), "", NEWEST_OPSET):
        raise ValueError(
            f"it has both op={data['op']!r} and flops or bytes. Keep one, or override with rules="
        )
    return True


def opaque_operator(data: Mapping[str, Any]) -> Operator:
    attrs: dict[str, Any] = {key: round(number(key, data.get(key, 0), minimum=0)) for key in _AMOUNTS}
    if "flops" not in data:
        attrs["flops"] = 2 * attrs["macs"]
    if attrs["flops"] < 2 * attrs["macs"]:
        raise ValueError(f"`flops` ({attrs['flops']}) includes two for each of the {attrs['macs']} macs")
    attrs["dtype"] = dtype_name(data.get("dtype", "float32"))
    return operator(OPAQUE, "", 1, attrs, 1)


def number(key: str, value: Any, minimum: float = -1e30) -> Any:
    if not isinstance(value, Real) or not minimum <= value <= 1e30 or not isfinite(value):  # type: ignore[operator]
        raise ValueError(f"`{key}` must be a number from {minimum:g} to 1e30, not {value!r}")
    return value


@lru_cache(maxsize=1 << 10)
def split_domain(op: str) -> tuple[str, str]:
    """(domain, op) for a hand-written op that gives no domain of its own."""
    if op not in SHAPE_RULES and not onnx.defs.has(op) and qualify(_CONTRIB, op) in SHAPE_RULES:
        return _CONTRIB, op
    domain, _, name = op.rpartition(".")
    return domain, name
