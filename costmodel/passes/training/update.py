"""What follows the gradients: summing them over micro-batches, and the optimiser.

An optimiser's kernel runs over a list of tensors, so each is one step here, over all parameters of a type.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from costmodel.ir.node import Node
from costmodel.ir.program import Program
from costmodel.ir.step import Phase, Role, Step, Value
from costmodel.ir.tensor import BITS, Tensor, tensor
from costmodel.ir.work import Kind, Work
from costmodel.ops.counting import Ops, work
from costmodel.ops.gradients.products import PRODUCT_BACKWARD
from costmodel.ops.movement import view
from costmodel.ops.rules import rule

#: Names a list of tensors as one. It moves nothing.
_LIST = "costmodel.TensorList"
#: What a step that only writes in place gives its followers to wait for.
_DONE = tensor("float32", (0,))


class _Kernel(NamedTuple):
    """Letters name the lists: (w)eights, (p)arameters as updated, (g)radients, states (m, v), (t)emporary."""

    op: str
    reads: str
    writes: str
    each: Ops = Ops(2)


class _Optimizer(NamedTuple):
    states: str
    #: torch.optim's kernels; Lion's are timm's.
    unfused: tuple[_Kernel, ...]


_DECAY = _Kernel("Mul", "p", "p", Ops(1))
_ADAM = (
    _Kernel("Lerp", "mg", "m", Ops(3)),
    _Kernel("Mul", "v", "v", Ops(1)),
    _Kernel("Addcmul", "vg", "v", Ops(3)),
    _Kernel("Sqrt", "v", "t", Ops(0, 1)),
    _Kernel("Div", "t", "t", Ops(1)),
    _Kernel("Add", "t", "t", Ops(1)),
    _Kernel("Addcdiv", "pmt", "p", Ops(3)),
)
_OPTIMIZERS = {
    "sgd": _Optimizer("m", (_Kernel("Mul", "m", "m"), _Kernel("Add", "mg", "m"), _Kernel("Add", "pm", "p"))),
    "adam": _Optimizer("mv", _ADAM),
    "adamw": _Optimizer("mv", (_DECAY, *_ADAM)),
    "lion": _Optimizer(
        "m",
        (
            _DECAY,
            _Kernel("Mul", "m", "t"),
            _Kernel("Add", "tg", "t"),
            _Kernel("Sign", "t", "t"),
            _Kernel("Add", "pt", "p"),
            _Kernel("Lerp", "mg", "m"),
        ),
    ),
}
_CLIPPING = (_Kernel("Norm", "g", ""), _Kernel("Mul", "g", "g", Ops(1)))
_OPS = {kernel.op for optimizer in _OPTIMIZERS.values() for kernel in optimizer.unfused}
_OPS |= {"Norm", "Copy", "Zero", "Update"}

rule(_LIST)(view)


@rule(*(f"costmodel.Foreach{op}" for op in _OPS), "costmodel.AccumulateGrad")
def over_lists(node: Node) -> Work:
    """Its attributes give the bytes, as its results stay where they are."""
    elements, each, written = node.attrs["elements"], node.attrs["each"], node.attrs["writes"]
    amounts = {"reads": node.attrs["reads"], "writes": written, "elements": elements, "weight_bytes": 0}
    return work(node, Kind.ELEMENTWISE if written else Kind.REDUCE, each.times(elements), **amounts)


class Update(NamedTuple):
    """The choices that the user and the runtime have made between them."""

    optimizer: str
    master_weights: bool
    #: None: where there are master weights, which torch.optim does not keep.
    fused: bool | None
    clips: bool
    #: Gradients go into buffers that stay; products add straight into them; these types are widened there.
    buffered: bool
    adds_in_products: bool
    widened: frozenset[str]
    #: Unfused kernels run a tensor at a time, as on a CPU, so that their temporaries are small.
    tensor_by_tensor: bool


def accumulate(
    program: Program, gradients: Mapping[Value, Value], update: Update
) -> tuple[dict[Value, Value], list[Step]]:
    """Where each parameter's gradient ends up, and the steps that the first micro-batch does without."""
    held, spared = {}, []
    for weight, found in gradients.items():
        widened = weight.tensor.dtype in update.widened
        if not (update.buffered or widened):
            found.role, held[weight] = Role.GRADIENT, found
            continue
        like = tensor("float32" if widened else weight.tensor.dtype, weight.tensor.shape)
        buffer = held[weight] = Value(f"{weight.name}:gradient", like, role=Role.GRADIENT)
        done, maker = Value(f"{buffer.name} added", _DONE), program.producer(found)
        assert maker
        if update.adds_in_products and (chain := _from_a_product(program, maker)):
            product = chain[0]
            program.fuse(chain, product.op, [*product.inputs, buffer], product.attrs, outputs=[done])
            continue
        amounts = {"reads": (like.bytes, found.tensor.bytes), "writes": (like.bytes,), "elements": like.size}
        attrs = {**amounts, "each": Ops(1)}
        step = program.add(
            maker, "costmodel.AccumulateGrad", done.name, [buffer, found], [done], attrs, False
        )
        if not (widened or update.adds_in_products):
            spared.append(step)
    return held, spared


def _from_a_product(program: Program, last: Step) -> list[Step]:
    """The product that makes a weight's whole gradient, and the views of it up to `last`."""
    chain = [last]
    while chain[0].op == "Transpose" and (before := program.private_producer(chain[0].inputs[0])):
        chain.insert(0, before)
    return chain if chain[0].op == PRODUCT_BACKWARD and not program.uses(last.output) else []


def add_optimizer(program: Program, gradients: Mapping[Value, Value], update: Update) -> None:
    by_type: dict[tuple[str, str], list[Value]] = {}
    for weight, found in gradients.items():
        by_type.setdefault((weight.tensor.dtype, found.tensor.dtype), []).append(found)
    last = program.steps[-1]
    for (dtype, _), group in by_type.items():
        name = "optimizer" if len(by_type) == 1 else f"optimizer of {dtype}"
        _Group(program, last, name, dtype, group, update).add()
    # They are dropped only after the step.
    program.outputs += gradients.values()
    program.kept.update(gradients.values())


class _Group:
    """The parameters of one type."""

    def __init__(
        self, program: Program, last: Step, name: str, dtype: str, gradients: Sequence[Value], update: Update
    ) -> None:
        self._program, self._last, self._name, self._update = program, last, name, update
        self._gradients, self._dtype = gradients, dtype
        self._size = sum(value.tensor.size for value in gradients)
        self._has_masters = update.master_weights and BITS[dtype] < 32
        self._lists: dict[str, Value] = {}
        self._done: Value | None = None
        self._count = 0

    def add(self) -> None:
        update, lists = self._update, self._lists
        state_type = "float32" if self._has_masters else self._dtype
        lists["g"] = Value(f"{self._name}:gradients", self._flat(self._gradients[0].tensor.dtype))
        self._step(_LIST, self._gradients, [lists["g"]], {})
        lists["w"] = lists["p"] = Value(f"{self._name}:weights", tensor(self._dtype, (self._size,), True))
        optimizer = _OPTIMIZERS.get(update.optimizer)
        names = {"m": "momentum", "v": "variance", "p": "master weights"}
        for letter in optimizer.states + "p" * self._has_masters if optimizer else "":
            lists[letter] = Value(f"{self._name}:{names[letter]}", self._flat(state_type), role=Role.STATE)
        for kernel in self._kernels(optimizer):
            self._run(kernel, state_type)

    def _kernels(self, optimizer: _Optimizer | None) -> list[_Kernel]:
        update = self._update
        kernels = [*_CLIPPING] if update.clips else []
        if optimizer and (self._has_masters if update.fused is None else update.fused):
            each = Ops(*map(sum, zip(*(kernel.each for kernel in optimizer.unfused), strict=True)))
            kernels.append(_Kernel("Update", f"pg{optimizer.states}", f"p{optimizer.states}", each))
        elif optimizer:
            kernels += optimizer.unfused
        if optimizer and self._has_masters:
            kernels.append(_Kernel("Copy", "p", "w", Ops(1)))
        if update.adds_in_products or self._gradients[0].tensor.dtype != self._dtype:
            kernels.append(_Kernel("Zero", "", "g", Ops()))
        return kernels

    def _run(self, kernel: _Kernel, state_type: str) -> None:
        lists, results = self._lists, []
        if "t" in kernel.writes and "t" not in lists:
            # A tensor at a time, the temporary and the one that is made from it are both there.
            largest = max(value.tensor.size for value in self._gradients)
            size = 2 * largest if self._update.tensor_by_tensor else self._size
            lists["t"] = Value(f"{self._name}:temporary", tensor(state_type, (size,)), role=Role.STATE)
            results.append(lists["t"])
        reads, writes = (
            tuple([self._flat(lists[letter].tensor.dtype).bytes for letter in letters])
            for letters in (kernel.reads, kernel.writes)
        )
        touched = [lists[letter] for letter in dict.fromkeys(kernel.reads + kernel.writes)]
        operands = [*(value for value in touched if value not in results), self._done]
        self._done = Value(f"{self._name}:done_{self._count}", _DONE)
        attrs = {"reads": reads, "writes": writes, "elements": self._size, "each": kernel.each}
        self._step(f"costmodel.Foreach{kernel.op}", operands, [self._done, *results], attrs)

    def _step(
        self, op: str, operands: Sequence[Value | None], results: list[Value], attrs: Mapping[str, object]
    ) -> None:
        self._count += 1
        name = f"{self._name}:{op.rpartition('.')[2]}_{self._count}"
        step = self._program.add(self._last, op, name, operands, results, attrs, inserted=False)
        step.position, step.phase, step.module = self._last.position + 1, Phase.OPTIMIZER, "optimizer"
        step.repeats = 1

    def _flat(self, dtype: str) -> Tensor:
        return tensor(dtype, (self._size,))
