"""float16 on a CPU: most ops have no such kernel, so they run in float32 between casts."""

from collections import Counter
from collections.abc import Hashable

from costmodel.ir.node import MICROSOFT, op_names
from costmodel.ir.program import Program
from costmodel.ir.step import PINNED, Step, Value, derived
from costmodel.ir.tensor import tensor, with_contents
from costmodel.runtimes.onnxruntime.duplicates import identity_of
from costmodel.runtimes.onnxruntime.providers import Provider

#: From the CPU provider's kernel registry.
_WITH_KERNEL = op_names(
    "Attention Cast Clip Compress Concat DequantizeLinear Dropout Expand Flatten Gather GatherElements "
    "GatherND Identity IsInf IsNaN LayerNormalization Max Min Mod QuantizeLinear RMSNormalization Reshape "
    "ReverseSequence RotaryEmbedding Round ScatterElements ScatterND Shape Shrink Sign "
    "SimplifiedLayerNormalization Slice Split Squeeze TensorScatter Transpose Unsqueeze"
) | op_names(
    "GatherBlockQuantized GroupQueryAttention MatMulNBits QMoE RotaryEmbedding SkipLayerNormalization "
    "SkipSimplifiedLayerNormalization SparseAttention",
    MICROSOFT,
)
_WITH_ARM_KERNEL = op_names("AveragePool Conv Gemm GlobalAveragePool LeakyRelu MatMul MaxPool Relu")
_LEFT_ALONE = frozenset({PINNED, "Opaque", "Loop", "Scan", "Cast"})


def _is_half(value: Value | None) -> bool:
    return value is not None and value.tensor.dtype == "float16" and value.tensor.items is None


def has_halves(program: Program) -> bool:
    model = program.whole or program
    return any(value.tensor.dtype == "float16" for value in model.values.values()) or model.has("Cast")


def lacks_kernel(step: Step, provider: Provider) -> bool:
    if provider.cuda or step.op in _WITH_KERNEL or not any(map(_is_half, step.inputs)):
        return False
    return not (provider.float16_products and step.op in _WITH_ARM_KERNEL)


def widen_float16(program: Program, provider: Provider) -> None:
    if not has_halves(program):
        return
    half = _reading_halves(program)
    lacking = {step for step in half if lacks_kernel(step, provider)}
    if lacking:
        _Widener(
            program, [step for step in half if step in lacking or _is_isolated(program, step, lacking)]
        ).run()


def widen_all(program: Program) -> None:
    """Only the casts at the program's border are left of float16."""
    _Widener(program, _reading_halves(program)).run()


def _reading_halves(program: Program) -> list[Step]:
    return [step for step in program.steps if step.op not in _LEFT_ALONE and any(map(_is_half, step.inputs))]


def _is_isolated(program: Program, step: Step, lacking: set[Step]) -> bool:
    """Among float32 ops, one that could run in float16 saves two casts by joining them."""
    before = [producer for value in step.inputs if _is_half(value) and (producer := program.producer(value))]
    results = [value for value in step.outputs if _is_half(value)]
    after = [reader for value in results for reader in program.readers(value)]
    return (
        bool(before and results)
        and program.kept.isdisjoint(step.outputs)
        and lacking.issuperset(before + after)
    )


class _Widener:
    def __init__(self, program: Program, steps: list[Step]) -> None:
        self.program, self.steps = program, steps
        self.wide: dict[Hashable, Value] = {}
        halves = (value for step in steps for value in step.inputs if value and _is_half(value))
        self.weight_readers = Counter(
            identity_of(program, value) for value in halves if value.tensor.constant
        )

    def run(self) -> None:
        program, results = self.program, []
        for step in self.steps:
            for index, value in enumerate(step.inputs):
                if value and _is_half(value):
                    program.set_input(step, index, self._widened(step, value))
            for value in filter(_is_half, step.outputs):
                self.wide[value] = derived(value, "float32", dtype="float32")
                results.append((step, value))
            program.set_outputs(step, [self.wide.get(value, value) for value in step.outputs])
        for step, value in results:
            self._narrow(step, value)

    def _widened(self, reader: Step, value: Value) -> Value:
        """A weight is widened when the model loads, unless several ops share it."""
        key, held = identity_of(self.program, value), value.tensor
        if key not in self.wide:
            name, wide = f"InsertedPrecisionFreeCast_{value.name}", tensor("float32", held.shape)
            if self.weight_readers[key] == 1:
                self.wide[key] = Value(name, with_contents(wide, held.contents, True))
            else:
                self.wide[key] = Value(name, wide)
                self.program.add(reader, "Cast", name, [value], [self.wide[key]])
        return self.wide[key]

    def _narrow(self, producer: Step, value: Value) -> None:
        program, wide = self.program, self.wide[value]
        for cast in program.readers(value):
            if cast.op == "Cast":
                program.set_input(cast, 0, wide)
                if cast.output.tensor.dtype == "float32":
                    program.bypass(cast, wide)
        if program.uses(value):
            program.add(producer, "Cast", f"InsertedPrecisionFreeCast_{value.name}", [wide], [value])
        elif (last := program.sole_reader(wide, "Cast")) and last.output.tensor.dtype == "float32":
            program.hand_back(last, wide)
