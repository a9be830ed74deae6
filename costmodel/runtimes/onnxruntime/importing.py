"""A region's steps as onnxruntime sees them once it has folded constants."""

from collections.abc import Iterator

from costmodel.common.caveats import Reason
from costmodel.ir.program import Step, Value
from costmodel.ir.tensor import tensor
from costmodel.runtimes.kernel import Region, Target
from costmodel.runtimes.onnxruntime.op_graph import PINNED, Op, OpGraph, made_constant, rewrite
from costmodel.runtimes.onnxruntime.providers import provider_of

_SHAPE_ONLY = ("Shape", "Size")
#: Of a dequantised weight, these are applied to its integers when the model loads.
_REARRANGING = ("Transpose", "Squeeze", "Unsqueeze")


def op_graph_of(region: Region, target: Target) -> OpGraph:
    return OpGraph(_Importer(target).ops(region), region.kept, provider_of(target.device))


class _Importer:
    """DequantizeLinear is never folded, so it and all that is computed from it run every time."""

    def __init__(self, target: Target) -> None:
        self.work = target.work
        self.seen: set[Step] = set()
        self.computed: dict[Value | None, Value] = {}

    def ops(self, region: Region) -> Iterator[Op]:
        for position, step in enumerate(region.steps):
            for value in step.inputs:
                if value and value.tensor.constant and value.producer and value.producer not in self.seen:
                    yield from self._unfold(value.producer, position)
            yield self._op(step, position)

    def _op(self, step: Step, position: int) -> Op:
        kind = PINNED if step.node.name or (step.caveats and self._is_senseless(step)) else step.op
        op = Op(kind, step.name, step.node.attrs, list(step.inputs), step.outputs, step, position)
        op.inserted = step.inserted
        if self.computed and any(value in self.computed for value in step.inputs):
            op.inputs, op.edited = [self.computed.get(value, value) for value in step.inputs], True
        return op

    def _is_senseless(self, step: Step) -> bool:
        """Whether its operands' guessed shapes do not fit it, or its own are unknown."""
        inherited = {guess for value in step.inputs if value for guess in value.guesses}
        own = (*step.caveats[:1], *self.work(step.node).caveats)
        return any(caveat.reason is Reason.UNKNOWN_SHAPE and caveat not in inherited for caveat in own)

    def _unfold(self, last: Step, position: int) -> Iterator[Op]:
        pending = [last]
        while pending:
            step = pending[-1]
            operands = () if step.op in _SHAPE_ONLY or not step.folded else step.inputs
            waiting = [v.producer for v in operands if v and v.producer and v.producer not in self.seen]
            if waiting:
                pending += waiting
            elif pending.pop() not in self.seen:
                self.seen.add(step)
                if operands and (step.op == "DequantizeLinear" or any(v in self.computed for v in operands)):
                    yield self._revived(step, position)

    def _revived(self, step: Step, position: int) -> Op:
        op = self._op(step, position)
        op.outputs = tuple(Value(v.name, tensor(v.tensor.dtype, v.tensor.shape)) for v in step.outputs)
        op.edited = True
        self.computed.update(zip(step.outputs, op.outputs, strict=True))
        return op


@rewrite("DequantizeLinear")
def fold_rearranged_weights(graph: OpGraph, dequantize: Op) -> None:
    stored = dequantize.input(0)
    if stored.tensor.constant and (reader := graph.sole_reader(dequantize.output, *_REARRANGING)):
        rearranged = made_constant(stored.name, stored.tensor.dtype, reader.output.tensor.shape)
        graph.fuse(
            [dequantize, reader], dequantize.type, [rearranged, *dequantize.inputs[1:]], dequantize.attrs
        )


@rewrite("Cast")
def fold_weight_cast(graph: OpGraph, cast: Op) -> None:
    """Autocast's conversions of weights, which PyTorch runs every time."""
    if cast.input(0).tensor.constant:
        result = cast.output
        graph.bypass(cast, made_constant(result.name, result.tensor.dtype, result.tensor.shape))
