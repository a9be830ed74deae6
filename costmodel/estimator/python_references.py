"""How eager PyTorch holds a traced graph's tensors: written in place, and kept while Python names them."""

from collections.abc import Sequence

from costmodel.estimator.lowering import Kernel
from costmodel.ir.program import Program
from costmodel.ir.step import Value


def overwritten_by(program: Program, order: Sequence[Kernel]) -> dict[Value, Value]:
    """For each result that is written in place, the tensor whose memory it takes.

    One that a later kernel still reads was saved for a backward pass, and PyTorch keeps a copy of it.
    """
    values, calls = program.values, program.calls.items()
    targets = {values[n]: values[c.overwrites] for n, c in calls if c.overwrites in values and n in values}
    last_reads = {value: place for place, kernel in enumerate(order) for value in kernel.inputs}
    return {
        result: targets[result]
        for place, kernel in enumerate(order)
        for result in kernel.outputs
        if result in targets and last_reads.get(targets[result], 0) <= place
    }


def freed_after(program: Program, kernel: Kernel) -> list[Value]:
    calls = [program.calls[step.name] for step in kernel.steps if step.name in program.calls]
    return [program.values[name] for call in calls for name in call.frees if name in program.values]
