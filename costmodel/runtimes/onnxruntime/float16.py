"""float16 on a CPU: most ops have no such kernel, so they run in float32 between casts."""

from collections import Counter
from collections.abc import Hashable

from costmodel.ir.program import Value
from costmodel.ir.tensor import tensor, with_contents
from costmodel.runtimes.onnxruntime.duplicates import identity_of
from costmodel.runtimes.onnxruntime.op_graph import MICROSOFT, PINNED, Op, OpGraph, derived, op_types

#: From the CPU provider's kernel registry.
_WITH_KERNEL = op_types(
    "Attention Cast Clip Compress Concat DequantizeLinear Dropout Expand Flatten Gather GatherElements "
    "GatherND Identity IsInf IsNaN LayerNormalization Max Min Mod QuantizeLinear RMSNormalization Reshape "
    "ReverseSequence RotaryEmbedding Round ScatterElements ScatterND Shape Shrink Sign "
    "SimplifiedLayerNormalization Slice Split Squeeze TensorScatter Transpose Unsqueeze"
) | op_types(
    "GatherBlockQuantized GroupQueryAttention MatMulNBits QMoE RotaryEmbedding SkipLayerNormalization "
    "SkipSimplifiedLayerNormalization SparseAttention",
    MICROSOFT,
)
_WITH_ARM_KERNEL = op_types("AveragePool Conv Gemm GlobalAveragePool LeakyRelu MatMul MaxPool Relu")
_LEFT_ALONE = frozenset({PINNED, "Opaque", "Loop", "Scan", "Cast"})


def _is_half(value: Value | None) -> bool:
    return value is not None and value.tensor.dtype == "float16" and value.tensor.items is None


def lacks_kernel(graph: OpGraph, op: Op) -> bool:
    provider = graph.provider
    if provider.cuda or op.type in _WITH_KERNEL or not any(map(_is_half, op.inputs)):
        return False
    return not (provider.float16_products and op.type in _WITH_ARM_KERNEL)


def widen_float16(graph: OpGraph) -> None:
    if not graph.reads("float16"):
        return
    half = [op for op in graph.ordered() if op.type not in _LEFT_ALONE and any(map(_is_half, op.inputs))]
    lacking = {op for op in half if lacks_kernel(graph, op)}
    if lacking:
        _Widener(graph, [op for op in half if op in lacking or _is_isolated(graph, op, lacking)]).run()


def _is_isolated(graph: OpGraph, op: Op, lacking: set[Op]) -> bool:
    """Among float32 ops, one that could run in float16 saves two casts by joining them."""
    before = [producer for value in op.inputs if _is_half(value) and (producer := graph.producer(value))]
    results = [value for value in op.outputs if _is_half(value)]
    after = [reader for value in results for reader in graph.readers(value)]
    return (
        bool(before and results) and graph.kept.isdisjoint(op.outputs) and lacking.issuperset(before + after)
    )


class _Widener:
    def __init__(self, graph: OpGraph, ops: list[Op]) -> None:
        self.graph, self.ops = graph, ops
        self.wide: dict[Hashable, Value] = {}
        halves = (value for op in ops for value in op.inputs if value and _is_half(value))
        self.weight_readers = Counter(identity_of(value) for value in halves if value.tensor.constant)

    def run(self) -> None:
        graph, results = self.graph, []
        for op in self.ops:
            for index, value in enumerate(op.inputs):
                if value and _is_half(value):
                    graph.set_input(op, index, self._widened(op, value))
            for value in filter(_is_half, op.outputs):
                self.wide[value] = derived(value, "float32", dtype="float32")
                results.append((op, value))
            graph.set_outputs(op, [self.wide.get(value, value) for value in op.outputs])
        for op, value in results:
            self._narrow(op, value)

    def _widened(self, reader: Op, value: Value) -> Value:
        """A weight is widened when the model loads, unless several ops share it."""
        key, held = identity_of(value), value.tensor
        if key not in self.wide:
            name, wide = f"InsertedPrecisionFreeCast_{value.name}", tensor("float32", held.shape)
            if self.weight_readers[key] == 1:
                self.wide[key] = Value(name, with_contents(wide, held.contents, True))
            else:
                self.wide[key] = Value(name, wide)
                self.graph.add(reader, "Cast", name, [value], [self.wide[key]])
        return self.wide[key]

    def _narrow(self, producer: Op, value: Value) -> None:
        graph, wide = self.graph, self.wide[value]
        for cast in graph.readers(value):
            if cast.type == "Cast":
                graph.set_input(cast, 0, wide)
                if cast.output.tensor.dtype == "float32":
                    graph.bypass(cast, wide)
        if graph.uses(value):
            graph.add(producer, "Cast", f"InsertedPrecisionFreeCast_{value.name}", [wide], [value])
        elif (last := graph.sole_reader(wide, "Cast")) and last.output.tensor.dtype == "float32":
            graph.hand_back(last, wide)
