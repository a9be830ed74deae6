"""Working out, when a model is loaded, all that follows from its weights alone."""

from costmodel.ir.program import Program


def has_weight_arithmetic(program: Program) -> bool:
    return any(step.is_static for step in program.steps if not step.folded)


def fold_weights(program: Program) -> None:
    assert program.editable
    for step in program.steps:
        step.folded = step.is_static
