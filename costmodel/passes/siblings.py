"""Merging the projections that read one tensor, as engines and trainers store them: QKV, and gate with up."""

from collections.abc import Callable, Hashable

from costmodel.ir.program import Program
from costmodel.ir.step import PINNED, Step, is_constant
from costmodel.ir.work import Kind, Trait, Work
from costmodel.ops.fusion import fuse, operands_of

WorkOf = Callable[[Step], Work]


def merge_siblings(program: Program, work_of: WorkOf) -> None:
    """One product for each module's projections of one tensor, with their results and their biases."""
    families: dict[Hashable, list[Step]] = {}
    for step in program.steps:
        if step.op != PINNED and _is_projection(step, work := work_of(step)):
            parent = step.module.rpartition(".")[0]
            key = (step.inputs[0], parent, step.op, work.dtype, work.weight_dtype, step.phase, step.repeats)
            families.setdefault(key, []).append(step)
    for products in families.values():
        biases = [_bias_of(program, product) for product in products]
        if len(products) > 1 or any(biases):
            _merge(program, products, biases, work_of)


def _is_projection(step: Step, work: Work) -> bool:
    is_one_matrix = work.kind is Kind.GEMM and len(work.gemms) == 1 and work.gemms[0].batch == 1
    return is_one_matrix and len(step.inputs) > 1 and all(map(is_constant, step.inputs[1:]))


def _bias_of(program: Program, product: Step) -> Step | None:
    addition = program.sole_reader(product.output, "Add")
    bias = addition.other(product.output).tensor if addition else None
    return addition if bias and bias.constant and len(bias.shape) == 1 else None


def _merge(program: Program, products: list[Step], biases: list[Step | None], work_of: WorkOf) -> None:
    steps = [*products, *filter(None, biases)]
    operands = operands_of(steps)
    results = [(bias or product).output for product, bias in zip(products, biases, strict=True)]
    work = fuse(list(map(work_of, steps)), [v.tensor for v in operands], [v.tensor for v in results])
    wide = work.gemms[0]._replace(n=sum(gemm.n for gemm in work.gemms))
    work = work._replace(gemms=(wide,), elements=wide.m * wide.n)
    merged = program.fuse(steps, products[0].op, operands, products[0].attrs, outputs=results)
    merged.work = work.with_traits(Trait.BIAS) if any(biases) else work
