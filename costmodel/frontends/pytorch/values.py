"""The elements of a traced tensor, worked out only when the model's code asks for them.

Masks, lengths and indices are computed from the examples. What a layer with weights would have given is not:
random numbers stand in for it, so that the code behind sees values that agree with one another.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import torch

from costmodel.common.errors import LimitError
from costmodel.frontends.pytorch.results import called_with, signature_of
from costmodel.frontends.pytorch.trace import WRITTEN, Layout, Origin, Recorded, Slot

MAX_READ_ELEMENTS = 1 << 27
#: Past the first, all values are forgotten but those with few elements, which code reads again and again.
_MOST_KEPT_ELEMENTS, _FEW_ELEMENTS = 1 << 26, 1 << 14
#: A product with more results than this is not run. Nor is a call on a parameter larger than a few settings.
_MOST_PRODUCT_ELEMENTS, _MOST_PARAMETER_ELEMENTS = 1 << 12, 4
_PRODUCTS = frozenset(
    """addmm baddbmm bmm convolution linear matmul mm scaled_dot_product_attention _grouped_mm
    lstm gru rnn_tanh rnn_relu torchvision.roi_align""".split()  # noqa: SIM905
)
_CPU = torch.device("cpu")


class Basis(IntEnum):
    """What a value rests on. That of a result is the largest among its operands'."""

    CERTAIN = 0
    EXAMPLES = 1
    STAND_INS = 2


class Known(NamedTuple):
    tensor: Any
    basis: Basis


class Values:
    def __init__(self) -> None:
        self._known: dict[Slot, Known] = {}
        self._kept_elements = 0
        #: Results of a real run, which would cost as much to have again.
        self._pinned: dict[Slot, Known] = {}

    def pin(self, slot: Slot, known: Known) -> None:
        self._known[slot] = self._pinned[slot] = known

    def of(self, wanted: Slot) -> Known:
        if wanted.layout.extent > MAX_READ_ELEMENTS:
            raise LimitError(
                f"The model's code reads the values of a tensor of shape {list(wanted.layout.shape)}; "
                f"the limit is {MAX_READ_ELEMENTS:,} elements. Trace it with smaller examples."
            )
        if self._kept_elements > _MOST_KEPT_ELEMENTS:
            small = {slot: each for slot, each in self._known.items() if slot.layout.size <= _FEW_ELEMENTS}
            self._known, self._kept_elements = small | self._pinned, 0
        known, pending = self._known, [wanted]
        while pending:
            slot = pending[-1]
            if slot in known:
                pending.pop()
            elif slot.call is None:
                known[slot] = _stored(slot)
            elif _is_costly(slot.call):
                self._keep(slot, _stand_in(slot))
            elif missing := [operand for operand in slot.call.operands() if operand not in known]:
                pending += missing
            else:
                self._compute(slot.call)
        return known[wanted]

    def _keep(self, slot: Slot, known: Known) -> None:
        self._known[slot] = known
        self._kept_elements += slot.layout.size

    def _compute(self, call: Recorded) -> None:
        operands = {slot: self._known[slot] for slot in call.operands()}
        basis = max((known.basis for known in operands.values()), default=Basis.CERTAIN)
        tensors = {slot: known.tensor for slot, known in operands.items()}
        try:
            results = _results(call, tensors, basis)
        except (RuntimeError, IndexError, ValueError):  # stand-ins may be no valid indices, for one
            results = None
        for slot in call.results:
            self._keep(slot, _stand_in(slot) if results is None else Known(results[slot.index], basis))
        if call.function is not None and torch.Tag.nondeterministic_seeded in call.function.tags:
            self._known.update({s: self._known[s]._replace(basis=Basis.STAND_INS) for s in call.results})


def _is_costly(call: Recorded) -> bool:
    operands = list(call.operands())
    largest = max(slot.layout.size for slot in (*call.results, *operands))
    return largest > (_MOST_PRODUCT_ELEMENTS if call.name in _PRODUCTS else _MOST_KEPT_ELEMENTS) or any(
        s.origin is Origin.PARAMETER and s.layout.size > _MOST_PARAMETER_ELEMENTS for s in operands
    )


def _results(call: Recorded, tensors: dict[Slot, Any], basis: Basis) -> list[Any]:
    if call.name == WRITTEN:
        return [_after_writes(tensors)]
    if call.function is not None and signature_of(call.function).written:
        tensors = {slot: tensor.clone() for slot, tensor in tensors.items()}
    if (
        call.name == "view" and "size" in call.arguments
    ):  # a value may lack the strides that it was traced with
        return [tensors[call.arguments["self"]].reshape(call.results[0].layout.shape)]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(call.id)
        returned = called_with(call.function, call.arguments, tensors.__getitem__, _CPU)
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if call.name == "topk" and basis is Basis.STAND_INS and _routes(call):
        results[1] = torch.arange(results[1].numel()).view_as(results[1]) % _choices(call)
    return results


def _choices(call: Recorded) -> int:
    return int(call.arguments["self"].layout.shape[-1])


def _routes(call: Recorded) -> bool:
    """Rows that each choose a few of some columns, as tokens do experts. They are dealt out evenly."""
    rank = len(call.arguments["self"].layout.shape)
    return rank > 1 and call.arguments["dim"] % rank == rank - 1


def _after_writes(tensors: dict[Slot, Any]) -> Any:
    """The first is the tensor as it was, and the others are views of its memory as they were written."""
    first = next(iter(tensors)).layout
    memory = torch.zeros(max(slot.layout.extent for slot in tensors), dtype=first.dtype)
    for slot, tensor in tensors.items():
        memory.as_strided(*slot.layout[1:]).copy_(tensor)
    return memory.as_strided(*first[1:])


def _stored(slot: Slot) -> Known:
    if slot.data is None:
        return _stand_in(slot)
    return Known(slot.data().detach().cpu(), Basis.EXAMPLES if slot.origin is Origin.INPUT else Basis.CERTAIN)


def _stand_in(slot: Slot) -> Known:
    """Around its layer's bias, which is where a detector keeps the rarity of objects."""
    made_up = _made_up(slot.layout, slot.call.id if slot.call else 0)
    if slot.call and slot.call.name in ("convolution", "linear"):
        bias = slot.call.arguments["bias"]
        if bias and bias.data and len(bias.layout.shape) == 1:
            later_axes = len(slot.layout.shape) - 2 if slot.call.name == "convolution" else 0
            made_up += bias.data().detach().cpu().view(-1, *[1] * later_axes)
    return Known(made_up, Basis.STAND_INS)


def _made_up(layout: Layout, seed: int) -> Any:
    """Ones are a full mask, and a valid length or index."""
    if not layout.dtype.is_floating_point:
        return torch.ones(layout.shape, dtype=layout.dtype)
    return torch.randn(layout.shape, generator=torch.Generator().manual_seed(seed)).to(layout.dtype)
