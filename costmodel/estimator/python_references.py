"""How eager PyTorch holds a traced graph's tensors: written in place, and kept while Python names them."""

from costmodel.estimator.lowering import Kernel
from costmodel.ir.program import Program
from costmodel.ir.step import Value


def overwritten_by(program: Program) -> dict[Value, Value]:
    """For each result that is written in place, the tensor whose memory it takes."""
    values, found = program.values, {}
    for name, call in program.calls.items():
        if call.overwrites in values and name in values:
            found[values[name]] = values[call.overwrites]
    return found


def freed_after(program: Program, kernel: Kernel) -> list[Value]:
    calls = [program.calls[step.name] for step in kernel.steps if step.name in program.calls]
    return [program.values[name] for call in calls for name in call.frees if name in program.values]
