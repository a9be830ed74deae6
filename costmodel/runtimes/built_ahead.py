"""What every engine does that is built before the run: TensorRT's, and an accelerator's compiler's."""

from collections import Counter
from typing import Any

from costmodel.ir.program import Program
from costmodel.ir.step import Step, made_constant
from costmodel.ir.tensor import BITS
from costmodel.ir.work import Kind, Work
from costmodel.passes.composites import integers_behind
from costmodel.runtimes.gpu.fusion import Group, can_generate, joins_generated, work_of
from costmodel.runtimes.runtime import Target


def read_stored_weights(program: Program, product: Step) -> bool:
    """A product reads quantised weights as they are stored. False where it has none."""
    weights = product.input(1)
    integers = integers_behind(program, weights) if weights.tensor.constant else None
    if integers is None or BITS[integers.tensor.dtype] >= BITS[weights.tensor.dtype]:
        return False
    program.set_input(product, 1, made_constant(integers.name, integers.tensor.dtype, weights.tensor.shape))
    return True


def concatenate_in_place(program: Program) -> None:
    """Kernels write straight into the one concatenation that their result is part of."""
    joins = list(program.steps_of("Concat"))
    parts = Counter(value for step in joins for value in step.inputs)
    for step in joins:
        writers = [program.producer(value) for value in step.inputs if parts[value] == 1]
        if len(writers) == len(step.inputs) and all(writer and not writer.elided for writer in writers):
            step.work = Work(Kind.OTHER, work_of(step).dtype, (0,) * len(step.inputs), (0,))


def store_viewed_outputs(program: Program, target: Target[Any]) -> None:
    """An engine's outputs are dense buffers of their own, so one that is transposed or cut is copied."""
    for step in program.steps:
        if step.elided and not program.kept.isdisjoint(step.outputs):
            step.work = target.work(step.node)
            step.elided = step.work.kind is Kind.VIEW


def joins_epilogue(group: Group, step: Step) -> bool:
    """A product's epilogue takes pointwise operators on its result: BatchNorm, residuals, activations."""
    if work_of(group.main).kind not in (Kind.CONV, Kind.GEMM):
        return joins_generated(group, step)
    work = work_of(step)
    return (
        work.kind is Kind.ELEMENTWISE
        and work.elements == group.main.output.tensor.size
        and can_generate(step)
    )
