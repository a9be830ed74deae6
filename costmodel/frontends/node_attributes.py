"""Reading and checking the attributes of a networkx graph, its nodes and its edges."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import lru_cache
from math import isfinite, prod
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
import onnx

from costmodel.common.errors import GraphError
from costmodel.common.limits import MAX_DIMENSION, MAX_RANK
from costmodel.frontends.checked_graph import Dimension, Source
from costmodel.ir.node import qualify
from costmodel.ir.operator import NEWEST_OPSET, Operator, operator, schema_of
from costmodel.ir.stored_tensors import numpy_dtype, stored_tensor
from costmodel.ir.tensor import Shape, dtype_name, tensor
from costmodel.ops.registry import SHAPE_RULES

SOURCE_OPS = frozenset({"Input", "Weight", "Capture"})
OPAQUE = "Opaque"
_AMOUNTS = ("macs", "flops", "bytes", "output_bytes")
KEYS = frozenset(
    {"op", "domain", "overload", "attrs", "inputs", "outputs", "module", "device", "priority"}
    | {"call", "shape", "dtype", "value", "time_s", *_AMOUNTS}
)
_SOURCE_KEYS = frozenset({"op", "shape", "dtype", "value", "outputs"})
_CONTRIB = "com.microsoft"
#: `Estimate.cost_graph` writes these. Beside them, the amounts are results, not stated work.
_ANNOTATIONS = frozenset({"kernel", "bound", "compute_time_s", "memory_time_s"})
#: It writes this too, so that a `time_s` that the user gave, before or since, can be told from its own.
ESTIMATED_TIME = "estimated_time_s"
_UNIT = r"(_?(in_)?([mun]?s|secs?|seconds|[kmg]i?b|bytes|cycles))?"
#: What people call a cost, on a node and on an edge, and what to write in its place.
_NODE_COSTS = {
    re.compile(f"((run|exec|execution|compute)_?)?(time|latency|duration|cost){_UNIT}|weight"): (
        "Give its seconds as `time_s`, or its work as `flops` and `bytes`"
    ),
    re.compile(
        f"((peak|output)_?)?(memory|mem){_UNIT}|(size|output|out)_(bytes|[kmg]i?b)|nbytes|output_size"
    ): ("Memory follows from shapes; opaque work takes `output_bytes`, and `bytes` for its traffic"),
    re.compile("[kmgt](flops?|macs?)"): "Give `flops` or `macs` as a plain count",
}
_EDGE_COSTS = {
    re.compile(f"(data_?|tensor_?)?(n?bytes|size|weight|volume|memory|shape|dtype){_UNIT}"): (
        "An edge carries its first node's output: give that node a `shape`, or `output_bytes` for opaque work"
    ),
    re.compile(f"((comm|transfer)_?)?(time|latency|duration|delay|cost){_UNIT}|bandwidth.*"): (
        "A transfer's time follows from the link: give Cluster `link_gb_s` and `link_latency_s`"
    ),
    re.compile("((src|dst|input|output)_)?(port|slot)|(input|output)_index|operand"): (
        "List the operands in order as `inputs` on the second node"
    ),
}
#: Arguments of `estimate` that a graph does not hold.
_OPTIONS = frozenset("batch dims shapes values dtype weight_dtype device runtime placement policy".split())  # noqa: SIM905


def is_annotated(data: Mapping[str, Any]) -> bool:
    return data.keys() >= _ANNOTATIONS


def stated_time_s(data: Mapping[str, Any]) -> float | None:
    """A node's `time_s`, unless that is only what `Estimate.cost_graph` wrote there."""
    time_s = data.get("time_s")
    if time_s is None or (is_annotated(data) and data.get(ESTIMATED_TIME, time_s) == time_s):
        return None
    return float(number("time_s", time_s, minimum=0))


def check_settings(settings: Mapping[str, Any]) -> None:
    for key in settings:
        option = "batch" if key == "batch_size" else key
        if option in _OPTIONS:
            raise GraphError(
                f"The graph's attribute {key!r} is not read. Pass it as estimate(..., {option}=)."
            )
        if key == "opset":
            raise GraphError(
                f"The graph's attribute 'opset' is not read. Write opsets={{'': {settings[key]!r}}}."
            )


def check_edge(data: Mapping[str, Any]) -> None:
    for key, value in data.items():
        # A weight of 1 is how networkx says that there is none.
        if key in ("shape", "dtype") or (_is_amount(value) and (key, value) != ("weight", 1)):
            _refuse_cost(key, _EDGE_COSTS)


def check_extra_keys(data: Mapping[str, Any]) -> None:
    """Users may keep their own data on a node, but not under what looks like a slip or a cost."""
    if is_annotated(data):
        return
    for key in data.keys() - KEYS:
        _check_spelling(key, data.get("op"))
        if _is_amount(data[key]):
            _refuse_cost(key, _NODE_COSTS)


def _is_amount(value: object) -> bool:
    """A number, also as a table's text or with its unit: "3 ms"."""
    if isinstance(value, str):
        return re.fullmatch(r"\d+(\.\d*)?(e[-+]?\d+)? ?[a-zµ]{0,3}", value.lower()) is not None
    return isinstance(value, Real) and not isinstance(value, bool)


def _refuse_cost(key: object, costs: Mapping[re.Pattern[str], str]) -> None:
    for pattern, remedy in costs.items():
        if pattern.fullmatch(str(key).lower()):
            raise ValueError(f"{key!r} is not read. {remedy}. If it is your own data, rename it")


def _refuse_keys(data: Mapping[str, Any], keys: Iterable[str], remedy: str) -> None:
    for key in keys:
        value = data.get(key)
        if value is not None and not (isinstance(value, dict | list | tuple) and not value):
            raise ValueError(f"{key!r} is not read here. {remedy}")


@lru_cache(maxsize=256)
def _check_spelling(key: object, op: str | None) -> None:
    schema = schema_of(op, "", NEWEST_OPSET) if op else None
    if schema and key in schema.attributes:
        raise ValueError(f"{key!r} is an attribute of {op}, so it goes in attrs={{{key!r}: ...}}")
    if near := get_close_matches(str(key).lower(), sorted(KEYS - {"call", "time_s"}), n=1, cutoff=0.8):
        raise ValueError(f"unknown key {key!r}. Did you mean {near[0]!r}?")


def read_source(name: str, tensor_name: str, data: Mapping[str, Any], nested: bool) -> Source:
    op, value = data["op"], data.get("value")
    if not _SOURCE_KEYS.issuperset(data):
        unread = ("attrs", "inputs", *(() if is_annotated(data) else _AMOUNTS))
        _refuse_keys(data, unread, f"The {op} is no operator: give `shape` and `dtype` directly on the node")
        if stated_time_s(data):
            raise ValueError(f"the {op} takes no time. Give `time_s` to a node that reads it")
    if op == "Capture" or (op == "Input" and nested):
        return Source(
            name, op, tensor_name, dtype_name(data.get("dtype", "float32")), read_shape(data.get("shape"))
        )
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
    if "value" in data:
        _refuse_keys(data, ["value"], "Only a Weight or an Input has a value; an operator's goes in `attrs`")
    if data.keys().isdisjoint(_AMOUNTS):
        if "op" not in data and data.get("time_s") is None:
            raise ValueError("it needs an `op`, or `time_s` or `flops` and `bytes` for opaque work")
        return "op" not in data
    if is_annotated(data):
        return bool(data.get("op") == OPAQUE)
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
    _refuse_keys(data, ["attrs"], "Opaque work has only amounts; price an operator of your own with rules=")
    if (shape := read_shape(data.get("shape"))) is not None:
        if not all(isinstance(size, int) for size in shape):
            raise ValueError(f"opaque work has one size, so its shape needs numbers, not {shape}")
        held = tensor(attrs["dtype"], cast(Shape, shape)).bytes
        if data.get("output_bytes", held) != held:
            raise ValueError(f"its shape takes {held} bytes, but `output_bytes` is {data['output_bytes']}")
        attrs["shape"] = shape
    return operator(OPAQUE, "", 1, attrs, 1)


def stated_type(data: Mapping[str, Any]) -> dict[str, Any]:
    """What an operator's node says of its first output. None stands for what it leaves to inference."""
    return {"shape": read_shape(data.get("shape")), "dtype": data.get("dtype") and dtype_name(data["dtype"])}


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
