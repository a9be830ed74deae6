"""Lowering a region to a kernel for each call, while following every tensor's strides."""

from collections.abc import Callable

from costmodel.ir.program import Step, Value
from costmodel.ir.tensor import tensor
from costmodel.ir.work import Attention, Kind, Trait, Work
from costmodel.ops.fusion import fuse_steps
from costmodel.runtimes.kernel import Kernel, Region, Target
from costmodel.runtimes.pytorch import strides as layouts
from costmodel.runtimes.pytorch.dispatch import Dispatch, Operand, Style, dispatch
from costmodel.runtimes.pytorch.idioms import Call, find_calls

Inputs = tuple[Value | None, ...]


def lower_calls(
    region: Region, target: Target, style: Style, fuses_attention: Callable[[Call], bool]
) -> list[Kernel]:
    lowering = _Lowering(target, style)
    for call in find_calls(region, fuses_attention):
        lowering.add(call)
    return lowering.kernels


class _Lowering:
    def __init__(self, target: Target, style: Style) -> None:
        self.kernels: list[Kernel] = []
        self._target = target
        self._style = style
        self._dispatched: dict[object, Dispatch] = target.memo.setdefault((Dispatch, style), {})
        #: Absent: as it came into the region.
        self._strides: dict[Value | None, layouts.Strides] = {}

    def add(self, call: Call) -> None:
        main, outputs = call.steps[0], call.steps[-1].outputs
        inputs = main.inputs if len(call.steps) == 1 else _inputs_of(call)
        key = (*[step.node for step in call.steps], *map(self._strides.get, inputs))
        if (found := self._dispatched.get(key)) is None:
            found = self._dispatched[key] = self._dispatch(call, inputs)
        self._strides.update(zip(outputs, found.strides, strict=False))
        for slot, copy in found.copies:
            inputs = (*inputs[:slot], self._copied(inputs[slot], slot, copy, main), *inputs[slot + 1 :])
        if found.bias is None:
            elided = found.work.kind is Kind.VIEW
            kernel = Kernel(
                main.name, call.op, found.work, call.steps, inputs, outputs, elided, main.inserted
            )
            if main.inserted:
                kernel.name = outputs[0].name
            self.kernels.append(kernel)
            return
        unbiased = Value(f"{outputs[0].name} before its bias", outputs[0].tensor)
        self.kernels += [
            Kernel(main.name, call.op, found.work, call.steps, inputs[:-1], (unbiased,)),
            Kernel(
                f"{main.name} bias",
                "Add",
                found.bias,
                (main,),
                (unbiased, inputs[-1]),
                outputs,
                inserted=True,
            ),
        ]

    def _copied(self, source: Value | None, slot: int, work: Work, served: Step) -> Value:
        assert source
        name = f"{served.name} copy of operand {slot}"
        copy = Value(name, tensor(source.tensor.dtype, source.tensor.shape))
        self.kernels.append(Kernel(name, "Copy", work, (served,), (source,), (copy,), inserted=True))
        return copy

    def _dispatch(self, call: Call, inputs: Inputs) -> Dispatch:
        node, outputs = call.steps[0].node, call.steps[-1].outputs
        work = self._target.work(node) if len(call.steps) == 1 else _idiom_work(call, self._target)
        if not outputs:
            return Dispatch(work)
        operands = [Operand(value.tensor, self._strides_of(value)) if value else None for value in inputs]
        found = dispatch(node, work, operands, outputs[0].tensor, self._style)
        return found._replace(
            strides=found.strides or tuple(layouts.contiguous(v.tensor.shape) for v in outputs)
        )

    def _strides_of(self, value: Value) -> layouts.Strides:
        shape = value.tensor.shape
        if value in self._strides:
            return self._strides[value]
        is_image = len(shape) in (4, 5) and not value.tensor.constant
        return (
            layouts.channels_last if is_image and self._style.inputs_channels_last else layouts.contiguous
        )(shape)


def _inputs_of(call: Call) -> Inputs:
    """In the order of `fuse_steps`."""
    inner = {value for step in call.steps for value in step.outputs}
    return tuple(dict.fromkeys(v for step in call.steps for v in step.inputs if v and v not in inner))


def _idiom_work(call: Call, target: Target) -> Work:
    work, _ = fuse_steps(call.steps, call.steps[-1].outputs, target.work)
    match call.op:
        case "Linear":
            return work.with_traits(Trait.BIAS)
        case "LayerNormalization":
            mean = next(step for step in call.steps if step.op == "ReduceMean")
            return work._replace(kind=Kind.NORM, row=target.work(mean.node).row, traits=frozenset())
        case "Attention":
            scores, values = work.gemms
            shape = Attention(scores.batch, 1, 1, scores.m, scores.n, scores.k, values.n)
            return work._replace(kind=Kind.ATTENTION, attention=shape, row=scores.n)
    return work
