"""A region as onnxruntime sees it once it has folded constants."""

from collections.abc import Iterator

from costmodel.common.caveats import Reason
from costmodel.ir.program import Program, in_turn, rewrite
from costmodel.ir.step import Step, Value, made_constant
from costmodel.ir.tensor import tensor
from costmodel.passes.composites import DEQUANTIZE
from costmodel.runtimes.onnxruntime.providers import Provider
from costmodel.runtimes.runtime import Target

_SHAPE_ONLY = ("Shape", "Size")
#: Of a dequantised weight, these are applied to its integers when the model loads.
_REARRANGING = ("Transpose", "Squeeze", "Unsqueeze")


def pin_senseless(program: Program, target: Target[Provider]) -> None:
    """Hide each step whose operands' guessed shapes do not fit it, or whose own are unknown."""
    for step in [step for step in program.steps if step.caveats]:
        inherited = {guess for value in step.inputs if value for guess in value.guesses}
        own = (*step.caveats[:1], *target.work(step.node).caveats)
        if any(caveat.reason is Reason.UNKNOWN_SHAPE and caveat not in inherited for caveat in own):
            program.pin(step)


def unfold_dequantized(program: Program) -> None:
    """DequantizeLinear is never folded, so it and all that is computed from it run every time."""
    model = program.whole or program
    seen: set[Step] = set()
    computed: dict[Value | None, Value] = {}
    for reader in program.steps if model.has(DEQUANTIZE) else ():
        for slot, value in enumerate(reader.inputs):
            for folded in _folded_behind(model, value, seen):
                if folded.op == DEQUANTIZE or not computed.keys().isdisjoint(folded.inputs):
                    step = folded.copy(reader.position, folded)
                    step.inputs = [computed.get(operand, operand) for operand in folded.inputs]
                    step.outputs = tuple(
                        Value(v.name, tensor(v.tensor.dtype, v.tensor.shape)) for v in folded.outputs
                    )
                    step.folded, step.edited = False, True
                    computed.update(zip(folded.outputs, program.adopt(step).outputs, strict=True))
            if value in computed:
                program.set_input(reader, slot, computed[value])


def _folded_behind(model: Program, value: Value | None, seen: set[Step]) -> Iterator[Step]:
    """The folded steps behind a constant's elements, producers first. `seen` grows, and is skipped."""
    pending = [last] if value and value.tensor.constant and (last := model.producer(value)) else []
    while pending:
        step = pending[-1]
        operands = () if step.op in _SHAPE_ONLY or not step.folded else step.inputs
        if waiting := [p for operand in operands if (p := model.producer(operand)) and p not in seen]:
            pending += waiting
        elif pending.pop() not in seen:
            seen.add(step)
            if operands:
                yield step


@rewrite(DEQUANTIZE)
def fold_rearranged_weights(program: Program, dequantize: Step) -> None:
    stored = dequantize.input(0)
    if stored.tensor.constant and (reader := program.sole_reader(dequantize.output, *_REARRANGING)):
        rearranged = made_constant(stored.name, stored.tensor.dtype, reader.output.tensor.shape)
        program.fuse([dequantize, reader], DEQUANTIZE, [rearranged, *dequantize.inputs[1:]], dequantize.attrs)


@rewrite("Cast")
def fold_weight_cast(program: Program, cast: Step) -> None:
    """Autocast's conversions of weights, which PyTorch runs every time."""
    if cast.input(0).tensor.constant:
        result = cast.output
        program.bypass(cast, made_constant(result.name, result.tensor.dtype, result.tensor.shape))


ON_LOADING = in_turn(unfold_dequantized, fold_weight_cast, fold_rearranged_weights)
