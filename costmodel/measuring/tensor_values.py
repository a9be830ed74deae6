"""A value for every weight and input: its own where the files hold one, else a harmless random one.

Timing depends on values in three ways: denormals are slow, a bad index stops the run, and a runtime
shares equal weights. So signals keep their size from layer to layer, and every tensor gets its own draw.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod, sqrt
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from costmodel.common.errors import FileError
from costmodel.ir.stored_tensors import describe, numpy_dtype
from costmodel.ir.tensor import BITS, CODES, Array, Shape, tensor
from costmodel.measuring.onnx_editing import Wiring, int_attribute, stored_tensors

_TYPED_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data", "string_data")
#: onnxruntime maps a data file into memory, so each tensor starts on a page.
_PAGE = 4096


def stored_bytes(stored: TensorProto) -> int:
    return tensor(*describe(stored)).bytes


def supply_weights(
    model: ModelProto,
    model_path: Path | None,
    random_values: RandomValues,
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
            data = numpy_helper.from_array(random_values.draw(name, dtype, shape)).raw_data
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


# Random values, chosen by what reads them.


#: Stands for the length of a dot product where the operand at hand does not tell it.
_USUAL_DEPTH = 512
#: Ops that hand their first operand's values on, so that the reader behind them decides.
_MOVERS = frozenset(
    {"Cast", "CastLike", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape"}
    | {"Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
_RECTIFIERS = frozenset({"Relu", "Clip", "LeakyRelu", "Gelu", "HardSwish", "Swish"})
#: Operand slots that multiply, divide or sit under a root.
_NEAR_ONE = {
    "BatchNormalization": (1, 4),
    "Div": (1,),
    "EmbedLayerNormalization": (5,),
    "GroupNorm": (1,),
    "GroupNormalization": (1,),
    "InstanceNormalization": (1,),
    "LayerNormalization": (1,),
    "Log": (0,),
    "Mod": (1,),
    "Mul": (0, 1),
    "Pow": (0, 1),
    "RMSNormalization": (1,),
    "Reciprocal": (0,),
    "SimplifiedLayerNormalization": (1,),
    "SkipLayerNormalization": (2,),
    "SkipSimplifiedLayerNormalization": (2,),
    "Sqrt": (0,),
}
_WEIGHT_SCALES = {
    "DynamicQuantizeMatMul": (2,),
    "MatMulIntegerToFloat": (3,),
    "QAttention": (4,),
    "QGemm": (4,),
    "QLinearConv": (4,),
    "QLinearMatMul": (4,),
}
_ZERO_POINTS = {
    "ConvInteger": (2, 3),
    "DequantizeLinear": (2,),
    "DynamicQuantizeMatMul": (3,),
    "MatMulInteger": (2, 3),
    "MatMulIntegerToFloat": (4, 5),
    "QAttention": (6, 7),
    "QGemm": (2, 5, 8),
    "QLinearConv": (2, 5, 7),
    "QLinearMatMul": (2, 5, 7),
    "QuantizeLinear": (2,),
}
#: The slot of the table that each index operand points into.
_INDEXED = {
    ("EmbedLayerNormalization", 0): 2,
    ("EmbedLayerNormalization", 1): 4,
    ("EmbedLayerNormalization", 8): 3,
    ("Gather", 1): 0,
    ("GatherBlockQuantized", 1): 0,
    ("GatherElements", 1): 0,
    ("GatherND", 1): 0,
    ("ScatterElements", 1): 0,
    ("ScatterND", 1): 0,
}


class Span(NamedTuple):
    """Values are drawn uniformly from `low` to `high`, both included."""

    low: float
    high: float


def _around(centre: float) -> Span:
    return Span(0.9 * centre, 1.1 * centre)


def _of_variance(variance: float) -> Span:
    return Span(-sqrt(3 * variance), sqrt(3 * variance))


_OFFSET = Span(-0.1, 0.1)
_SIGNAL = Span(-1.0, 1.0)


class RandomValues:
    """Draws values for the tensors of one graph. `shapes` holds whichever shapes are known."""

    def __init__(self, graph: GraphProto, shapes: Mapping[str, Shape], seed: int) -> None:
        self._wiring = Wiring.of(graph)
        self._shapes = shapes
        self._random = np.random.default_rng(seed)

    def draw(self, name: str, dtype: str, shape: Shape, is_input: bool = False) -> Array:
        element = helper.tensor_dtype_to_np_dtype(CODES[dtype])
        if dtype in ("bool", "string"):
            return np.full(shape, True if dtype == "bool" else "text", element)
        if "int" in dtype:
            low, high = map(int, self._integer_span(name, dtype, is_input))
            wide = element if BITS[dtype] >= 8 else np.dtype(np.int8)
            return np.asarray(self._random.integers(low, high, shape, wide, endpoint=True), element)
        span = self._float_span(name, shape, is_input)
        values = self._random.random(shape, np.float32)
        values *= span.high - span.low
        values += span.low
        return np.asarray(values, element)

    def _uses(self, name: str, movers: frozenset[str] = frozenset()) -> Iterator[tuple[NodeProto, int]]:
        """The nodes that compute with a tensor's values. `movers` hand on any of their operands."""
        pending, seen = [name], {name}
        while pending:
            for node, slot in self._wiring.readers.get(pending.pop(), ()):
                if (node.op_type in _MOVERS and slot == 0) or node.op_type in ("Concat", *movers):
                    pending += [output for output in node.output if output not in seen]
                    seen.update(node.output)
                else:
                    yield node, slot

    def _float_span(self, name: str, shape: Shape, is_input: bool) -> Span:
        uses = list(self._uses(name))
        if is_input:
            positive = "mask" in name or any(node.op_type in ("Log", "Sqrt", "Pow") for node, _ in uses)
            return _around(1) if positive else _SIGNAL
        # A weight may have several readers; the most demanding one comes first.
        for node, slot in uses:
            if depth := self._dot_length(node, slot, shape):
                rectified = any(reader.op_type in _RECTIFIERS for reader, _ in self._uses(node.output[0]))
                return _of_variance((2 if rectified else 1) / depth)
        for node, slot in uses:
            if step := self._quantisation_step(node, slot):
                return _around(step)
        if any(slot in _NEAR_ONE.get(node.op_type, ()) for node, slot in uses):
            return _around(1)
        return _OFFSET

    def _dot_length(self, node: NodeProto, slot: int, stored: Shape) -> int:
        """How many products a matrix operand sums for each output; 0 for any other operand."""
        if len(stored) < 2:
            return 0
        shape = self._shapes.get(node.input[slot], stored)
        match node.op_type, slot:
            case ("Conv" | "FusedConv" | "DeformConv", 1):
                return prod(shape[1:])
            case ("ConvTranspose", 1):
                return shape[0] // int_attribute(node, "group", 1) * prod(shape[2:])
            case ("Gemm" | "FusedGemm", 1):
                return shape[-1 if int_attribute(node, "transB", 0) else 0]
            case ("MatMul" | "FusedMatMul" | "Attention", 1):
                return shape[-2:][0]
            case ("MatMul" | "Gemm", 0) | ("LSTM" | "GRU" | "RNN", 1 | 2):
                return shape[-1]
            case ("Einsum", _):
                return max(shape)
        return 0

    def _quantisation_step(self, node: NodeProto, slot: int) -> float:
        """For a scale operand, the step that gives random integers a weight's usual size; else 0."""
        op, bits, depth = node.op_type, 8, _USUAL_DEPTH
        if op in ("MatMulNBits", "GatherBlockQuantized") and slot == 2:
            bits, depth = int_attribute(node, "bits", 4), int_attribute(node, "K", depth)
        elif op == "DequantizeLinear" and slot == 1 and node.input[0] not in self._wiring.producers:
            stored = self._shapes.get(node.input[0], ())
            depth = prod(stored[1:]) if len(stored) > 2 else max(stored, default=depth)
        elif op == "Mul":
            if self._wiring.producer_op(node.input[1 - slot]) != "DynamicQuantizeLinear":
                return 0
        elif slot not in _WEIGHT_SCALES.get(op, ()):
            # An activation's scale: 256 steps cover a few standard deviations.
            return 0.03 if op.startswith(("Q", "Dequantize")) and op != "QuickGelu" else 0
        return float(sqrt(12 / max(depth, 1)) / 2**bits)

    def _integer_span(self, name: str, dtype: str, is_input: bool) -> Span:
        uses = list(self._uses(name, frozenset({"Where", "Mod"})))
        if rows := [self._rows(node, slot) for node, slot in uses if (node.op_type, slot) in _INDEXED]:
            return Span(0, min(*rows, 2 ** (BITS[dtype] - 1)) - 1)
        if BITS[dtype] <= 8:
            return _quantised_span(dtype, uses)
        if any((node.op_type, slot) in (("QLinearConv", 8), ("DequantizeLinear", 0)) for node, slot in uses):
            return Span(-100, 100)
        # What is left of the inputs are masks and lengths; of the weights, offsets and divisors.
        divides = any(node.op_type in ("Div", "Mod") for node, _ in self._uses(name))
        return Span(1, 1) if is_input or divides else Span(0, 0)

    def _rows(self, node: NodeProto, slot: int) -> int:
        """How many entries an index may choose from; 1 where the table's shape is unknown."""
        table = self._shapes.get(node.input[_INDEXED[node.op_type, slot]]) or (1,)
        if node.op_type.endswith("ND"):
            return max(1, min(table))
        axis = int_attribute(node, "axis", int_attribute(node, "gather_axis", 0))
        return max(1, table[axis % len(table)])


def _quantised_span(dtype: str, uses: list[tuple[NodeProto, int]]) -> Span:
    half = 2 ** (BITS[dtype] - 1)
    middle = half if dtype.startswith("u") else 0
    for node, slot in uses:
        if slot in _ZERO_POINTS.get(node.op_type, ()):
            return Span(middle, middle)
        if node.op_type in ("MatMulNBits", "GatherBlockQuantized") and slot == 3 and dtype == "uint8":
            packed_middle = {2: 0xAA, 4: 0x88}.get(int_attribute(node, "bits", 4), middle)
            return Span(packed_middle, packed_middle)
    return Span(middle - half + 1, middle + half - 1)
