"""Kernels without matrix products: pointwise operators, norms, reductions, pools and copies."""

from typing import NamedTuple

from costmodel.hardware.gpu_facts import gpu_facts
from costmodel.ir.work import Kind, Trait, Work
from costmodel.timing.gpu.card import Card, Number, element_bytes
from costmodel.timing.gpu.launch import Algorithm, Demand, overflow, slower

#: Terms in cycles, and how many times each is paid.
Costs = tuple[tuple[str, Number], ...]

_FACTS = gpu_facts().loops
_WARP = 32
_REDUCING = (Kind.NORM, Kind.SOFTMAX, Kind.REDUCE)
#: An operand this small is a single number.
_NUMBER_BYTES = 8


class Streaming(NamedTuple):
    """Instructions that SMs issue while the operands stream past."""

    costs: Costs
    operations: Number = 0.0
    #: Paid for each row. A row goes to one SM, so a few long rows leave the others idle.
    row_costs: Costs = ()
    rows: Number = 0.0

    def demand(self, card: Card) -> Demand:
        costs, operations, row_costs, rows = self
        terms, cycles = card.terms, 0.0
        for cost, count in costs:
            cycles = cycles + terms[cost] * count
        for cost, count in row_costs:
            cycles = cycles + terms[cost] * count * card.most(rows, card.sms)
        return 0.0, slower(cycles * card.shared_cycle_s, operations / card.vector_flops_per_s), 0.0, 0.0


class Rereading(NamedTuple):
    """A kernel that passes over each row several times, from L2 if the rows in flight fit there."""

    streaming: Streaming
    rows: Number
    row_bytes: Number
    reread_bytes: Number

    def demand(self, card: Card) -> Demand:
        _, chip_s, _, _ = self.streaming.demand(card)
        in_flight = card.least(card.sms * card.terms["rows_in_flight"], self.rows)
        missed = overflow(in_flight * self.row_bytes / card.l2_bytes)
        return 0.0, chip_s, 0.0, self.reread_bytes * card.byte_s * missed


def streaming_algorithms(work: Work) -> tuple[Algorithm, ...]:
    """A compiler's general loop is slow where it computes indices. Elsewhere it matches a library."""
    if Trait.GENERATED in work.traits and (library := _as_a_library_kernel(work)):
        return _algorithm(work), _algorithm(library)
    return (_algorithm(work),)


def _as_a_library_kernel(work: Work) -> Work | None:
    """The library's kernel with the same loop as a generated one; None where there is none."""
    library = work._replace(traits=work.traits - {Trait.GENERATED})
    if work.kind is Kind.REDUCE and min(work.writes, default=0) >= work.elements > work.row > 0:
        # Each row's sum is used on that row and never stored, as in a norm that is written out.
        return library._replace(kind=Kind.NORM)
    stretches = any(_NUMBER_BYTES < read < work.elements for read in work.reads)
    return library if work.kind in (Kind.NORM, Kind.SOFTMAX) or not stretches else None


def _algorithm(work: Work) -> Algorithm:
    elements = max(work.elements, 1)
    streaming, row, size = _streaming(work, elements), work.row or elements, element_bytes(work.dtype)
    if work.kind is Kind.NORM:
        return Rereading(streaming, elements / row, row * size, elements * size)
    if work.kind is Kind.SOFTMAX and row > _FACTS.short_softmax:
        return Rereading(streaming, elements / row, row * size, 2 * elements * size)
    return streaming


def _streaming(work: Work, elements: int) -> Streaming:
    operations, traits = work.simple_ops + work.special_ops, work.traits
    kind = Kind.REDUCE if Trait.WHOLE_IMAGE in traits else work.kind
    if Trait.ROW_SCALED in traits:
        rows = elements / max(work.row, 1)
        return Streaming((("cast_cycles", elements),), operations, (("quantise_row_cycles", 1),), rows)
    if Trait.VECTORISED in traits:
        return Streaming((("element_cycles", max(work.simple_ops, elements) * _words(work)),), operations)
    if Trait.GENERATED in traits:
        loads = elements * work.row / 2 if kind is Kind.POOL else elements
        cost = "generated_cycles" if kind not in _REDUCING else "generated_reduce_cycles"
        return Streaming(((cost, loads),), operations)
    if kind in (Kind.NORM, Kind.SOFTMAX):
        row = work.row or elements
        return Streaming((), operations, _row_costs(work, row), elements / row)
    return Streaming(_element_costs(work, kind, elements), operations)


def _words(work: Work) -> float:
    """A vectorised loop handles narrow elements side by side, four bytes as one."""
    return element_bytes(work.dtype) / 4


def _row_costs(work: Work, row: int) -> Costs:
    if work.kind is Kind.NORM:
        return ("norm_cycles", row), ("norm_row_cycles", 1)
    if row <= _FACTS.short_softmax:
        return (("softmax_cycles", 1 << (row - 1).bit_length()),)
    return ("softmax_cycles", row), ("softmax_row_cycles", 1)


def _element_costs(work: Work, kind: Kind, elements: int) -> Costs:
    traits = work.traits
    match kind:
        case Kind.REDUCE:
            return ("reduce_cycles", elements), ("plane_cycles", elements / max(work.row or elements, _WARP))
        case Kind.POOL:
            cost = "pool_tap_cycles" if Trait.CHANNELS_LAST in traits else "planar_pool_tap_cycles"
            return ((cost, max(work.simple_ops, elements)),)
        case Kind.TRANSPOSE if 0 < work.row * element_bytes(work.dtype) < _FACTS.sector_bytes:
            return (("transpose_cycles", elements),)
        case Kind.TRANSPOSE | Kind.GATHER | Kind.RESIZE:
            return (("strided_cycles", elements),)
    if Trait.PER_CHANNEL in traits:
        if Trait.CHANNELS_LAST in traits:
            return (("batch_norm_cycles", elements),)
        return ("batch_norm_cycles", elements), ("plane_cycles", elements / max(work.row, _WARP))
    if Trait.STRIDED in traits or Trait.BROADCAST in traits:
        cost = "strided_cycles"
    elif kind is Kind.COPY and Trait.FILL not in traits:
        cost = "copy_cycles"
    elif Trait.CAST in traits:
        cost = "cast_cycles"
    else:
        return ("element_cycles", elements * _words(work)), ("special_cycles", work.special_ops)
    return (cost, elements), ("special_cycles", work.special_ops)
