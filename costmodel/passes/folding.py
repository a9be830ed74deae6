"""Working out, when a model is loaded, all that follows from its weights alone."""

from costmodel.ir.patterns import Constant, Pattern, Through, match
from costmodel.ir.program import Program
from costmodel.passes.composites import QUANTIZE

_QUANTISED_WEIGHT = Pattern(
    QUANTIZE, Through(("Transpose", "Reshape", "Cast", "Identity"), Constant("weight"))
)


def has_weight_arithmetic(program: Program) -> bool:
    return any(step.is_static for step in program.steps if not step.folded or step.name in program.calls)


def fold_weights(program: Program) -> None:
    assert program.editable
    for step in program.steps:
        step.folded = step.is_static


def fold_as_pytorch_does(program: Program) -> None:
    """PyTorch folds nothing. An exporter has hidden which steps were calls, but a trace tells."""
    assert program.editable
    for step in program.steps:
        step.folded = step.is_static and step.name not in program.calls


def fold_and_quantise_weights(program: Program) -> None:
    """A float weight that is only ever quantised is held as its integers."""
    fold_weights(program)
    held = {weight: [weight] for weight in program.weights}
    for quantize in program.steps_of(QUANTIZE):
        found = match(
            program, quantize, _QUANTISED_WEIGHT, lambda m: m.values["weight"] in held, closed=False
        )
        if found:
            weight, readers = found.values["weight"], {*found.steps, *program.readers(quantize.input(0))}
            only_quantised = all(step.op == QUANTIZE for step in program.readers(quantize.input(0)))
            if only_quantised and readers.issuperset(program.readers(weight)):
                held[weight] = [*(value for value in held[weight] if value is not weight), quantize.output]
    program.weights = [value for values in held.values() for value in values]
