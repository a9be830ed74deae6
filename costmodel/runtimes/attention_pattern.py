"""Finding attention that is written out as two products around a softmax."""

from costmodel.ir.program import Step, Value

#: What may lie between attention's products and its softmax: scaling, masking, casts and views.
_ON_SCORES = frozenset({"Mul", "Div", "Add", "Sub", "Where", "Cast", "Reshape", "Identity", "Dropout"})
_MOST_STEPS_ON_SCORES = 8


def _chain_back(value: Value | None, op: str) -> list[Step] | None:
    """The steps from an `op` to `value`, if all those after it only touch up the scores."""
    chain: list[Step] = []
    while value and (step := value.producer) and not step.folded and len(chain) < _MOST_STEPS_ON_SCORES:
        chain.insert(0, step)
        if step.op == op:
            return chain
        if step.op not in _ON_SCORES:
            break
        # Exporters guard rows that are wholly masked with Where(IsNaN(p), 0, p).
        guard = step.inputs[0] and step.inputs[0].producer
        if step.op == "Where" and guard and guard.op == "IsNaN":
            chain.insert(0, guard)
        size = value.tensor.size
        operands = step.inputs[::-1] if step.op == "Where" else step.inputs
        value = next((v for v in operands if v and v.tensor.size == size and not v.tensor.constant), None)
    return None


def attention_ending_at(last: Step) -> tuple[Step, ...]:
    """The steps from the product of queries and keys to `last`; none if that is no attention's product."""
    weights = _chain_back(last.inputs[0], "Softmax") if last.op == "MatMul" else None
    scores = _chain_back(weights[0].inputs[0], "MatMul") if weights else None
    if not weights or not scores or any(step.node.input(1).constant for step in (scores[0], last)):
        return ()
    shape, softmax = scores[0].node.outputs[0].shape, weights[0].node
    along_keys = softmax.attrs.get("axis", -1) in (-1, len(softmax.input(0).shape) - 1)
    return (*scores, *weights, last) if len(shape) >= 3 and along_keys and 0 not in shape else ()
