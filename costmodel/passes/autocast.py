"""PyTorch's autocast on CUDA, after the operator lists in its ATen/autocast_mode.h."""

from costmodel.ir.node import op_names
from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value
from costmodel.passes.composites import LINEAR
from costmodel.passes.retyping import Operands, Plan
from costmodel.passes.spellings import composites_in

#: Autocast leaves float64 alone.
_ELIGIBLE = frozenset({"float32", "float16", "bfloat16"})

# Operators are named without their domain, so that onnxruntime's fused forms follow their parts.
_LOWER = op_names(
    """Conv ConvTranspose FusedConv MatMul FusedMatMul Gemm FusedGemm Einsum PRelu LSTM GRU RNN
    Attention MultiHeadAttention GroupQueryAttention grouped_mm recurrence"""
)
_FLOAT32 = op_names(
    """Acos Asin Cosh Sinh Tan Exp Log Reciprocal Pow Softplus ReduceLogSumExp CumSum CumProd
    LayerNormalization RMSNormalization SimplifiedLayerNormalization GroupNormalization GroupNorm
    Softmax LogSoftmax NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss"""
)
#: Interpolation runs in float32; the other operands only give sizes.
_FLOAT32_DATA = frozenset({"Resize", "Upsample"})
#: These kernels read a half type and write float32, so nothing is cast.
_WIDENING = op_names(
    """ReduceSum ReduceProd ReduceL1 ReduceL2 ReduceSumSquare LpNormalization
    SkipLayerNormalization SkipSimplifiedLayerNormalization"""
)
#: So do these, but from float16 only.
_WIDENING_FLOAT16 = frozenset({"Softmax", "LogSoftmax"})
#: All operands are cast to the widest. Other operators promote inside their kernel.
_WIDEST = frozenset({"GridSample", "ScatterND", "ScatterElements"})
#: The output has the type of this operand, whatever the others are.
_FOLLOWS = dict.fromkeys(
    op_names(
        """BatchNormalization InstanceNormalization Clip Pad Dropout RotaryEmbedding BiasGelu FastGelu
        MatMulNBits as_strided index scatter written"""
    ),
    0,
) | {"CastLike": 1}
#: Traced calls that end with the Add of a bias.
_WITH_BIAS = frozenset({"linear", "baddbmm", "addmv", "bilinear"})
#: The graph itself decides their output types.
_AS_WRITTEN = frozenset({"Cast", "Opaque", "Loop", "Scan", "DequantizeLinear"})


class Autocast:
    """Weights and inputs stay as stored; each operator's list decides what is cast for it."""

    stored = None

    def __init__(self, program: Program, half: str) -> None:
        self.half = half
        # The export splits `linear` into a product and an Add, but autocast saw one call.
        self._bias_additions = {steps[-1] for steps in composites_in(program, LINEAR)}
        self._calls = program.calls
        #: By name, the traced tensors whose type is no longer as stored.
        self._types: dict[str, str] = {}
        self._exempt = {call.id for call in self._calls.values() if call.outside_autocast}
        if self._calls:
            self._bias_additions = {s for s in program.steps_of("Add") if self._call_name(s) in _WITH_BIAS}

    def _call_name(self, step: Step) -> str:
        return call.name if (call := self._calls.get(step.name)) else ""

    def plan(self, step: Step, operands: Operands) -> Plan:
        call = self._calls.get(step.name)
        found = (
            Plan(self._types.get(call.typed_like)) if call and call.typed_like else self._plan(step, operands)
        )
        if call and found.result:
            self._types.update({value.name: found.result for value in step.outputs})
        return found

    def _plan(self, step: Step, operands: Operands) -> Plan:
        op = step.node.op
        types = {slot: value.tensor.dtype for slot, value in enumerate(operands) if value}
        floats = {slot: dtype for slot, dtype in types.items() if dtype in _ELIGIBLE}
        if not floats or op in _AS_WRITTEN or "float64" in types.values():
            return Plan(None)
        call = self._calls.get(step.name)
        if not (call and call.id in self._exempt) and (listed := self._as_listed(step, floats)):
            return listed
        if op in _FOLLOWS or op.endswith("Normalization"):
            return Plan(floats.get(_FOLLOWS.get(op, 0)))
        if call and call.overwrites:
            target = [slot for slot in floats if (value := operands[slot]) and value.name == call.overwrites]
            if target:
                return Plan(floats[target[0]])
        widest = _promoted(floats, operands, is_traced=call is not None)
        return _cast_all(floats, widest) if op in _WIDEST else Plan(widest)

    def _as_listed(self, step: Step, floats: dict[int, str]) -> Plan | None:
        op = step.node.op
        if op in _LOWER or step in self._bias_additions:
            return _cast_all(floats, self.half)
        if op in _WIDENING or (op in _WIDENING_FLOAT16 and floats.get(0) == "float16"):
            return Plan("float32")
        if op in _FLOAT32:
            return _cast_all(floats, "float32")
        return _cast_all({0: floats[0]}, "float32") if op in _FLOAT32_DATA and 0 in floats else None


def _cast_all(floats: dict[int, str], dtype: str) -> Plan:
    return Plan(dtype, tuple((slot, dtype) for slot, found in floats.items() if found != dtype))


def _promoted(floats: dict[int, str], operands: Operands, is_traced: bool) -> str:
    """Scalars do not widen a tensor; float16 with bfloat16 gives float32."""
    types = {dtype for slot, dtype in floats.items() if not _is_scalar(operands[slot], is_traced)}
    types = types or set(floats.values())
    return types.pop() if len(types) == 1 else "float32"


def _is_scalar(value: Value | None, is_traced: bool) -> bool:
    """Exporters write a Python number as a constant of any rank."""
    if value is None or value.tensor.size != 1:
        return False
    return not value.tensor.shape or (value.tensor.constant and not is_traced)
