"""One spelling for what can be written in several ways, for the runtimes that do not tell them apart."""

from collections.abc import Iterator, Sequence

from costmodel.ir.program import Program, rewrite
from costmodel.ir.step import Step, Value, derived
from costmodel.passes.composites import Composite


def composites_in(program: Program, composite: Composite) -> Iterator[list[Step]]:
    """The steps of each place where `program` has the composite in any spelling. It stays as it is."""
    view = program
    if program.has("Einsum"):
        view = program.region(program.steps, program.kept)
        einsum_as_matmul(view)
    for last in view.steps_of(*composite.ends) if view.has(composite.needs) else ():
        if found := composite.at(view, last, closed=False):
            yield [source for step in found.steps for source in step.sources()]


@rewrite("Einsum")
def einsum_as_matmul(program: Program, einsum: Step) -> None:
    """A batched product of two operands becomes a MatMul, between the Transposes that it needs."""
    terms = _terms(einsum)
    if terms is None:
        return
    left, right, result = terms
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in left if label in result and label not in right]
    columns = [label for label in right if label in result and label not in left]
    summed = [label for label in left if label in right and label not in result]
    # A matrix that the whole batch shares takes any leading axes of the other operand as its rows.
    if len(columns) != 1 or len(summed) != 1 or not rows or (batch and len(rows) > 1):
        return
    orders = [*batch, *rows, *summed], [*batch, *summed, *columns], [*batch, *rows, *columns]
    if list(map(sorted, orders)) != list(map(sorted, terms)):
        return
    operands = [_transposed(program, einsum, einsum.input(i), terms[i], orders[i], i) for i in (0, 1)]
    final = product = einsum.output
    if orders[2] != result:
        product = derived(final, "product", tuple(final.tensor.shape[result.index(a)] for a in orders[2]))
    matmul = program.fuse([einsum], "MatMul", operands, outputs=[product])
    if product is not final:
        perm = tuple(orders[2].index(label) for label in result)
        program.add(matmul, "Transpose", f"{einsum.name}/Transpose", [product], [final], {"perm": perm})


def _terms(einsum: Step) -> list[list[str]] | None:
    """The labels of both operands and of the result. Those under an ellipsis count from its end."""
    given, arrow, wanted = "".join(einsum.attrs["equation"].split()).partition("->")
    if len(einsum.inputs) != 2:
        return None
    if not arrow:
        wanted = "..." * ("..." in given) + "".join(
            sorted(a for a in given if a.isalpha() and given.count(a) == 1)
        )
    terms = []
    for term, value in zip([*given.split(","), wanted], [*einsum.inputs, einsum.output], strict=True):
        before, _, after = term.partition("...")
        hidden = len(value.tensor.shape if value else ()) - len(before) - len(after)
        terms.append([*before, *(str(back) for back in range(hidden, 0, -1)), *after])
    return terms if all(len(set(term)) == len(term) for term in terms) else None


def _transposed(
    program: Program, reader: Step, value: Value, labels: Sequence[str], order: Sequence[str], slot: int
) -> Value:
    if list(labels) == list(order):
        return value
    perm = tuple(map(labels.index, order))
    result = derived(value, "transposed", tuple(value.tensor.shape[axis] for axis in perm))
    if not value.tensor.constant:
        program.add(reader, "Transpose", f"{reader.name}/Transpose_{slot}", [value], [result], {"perm": perm})
    return result
