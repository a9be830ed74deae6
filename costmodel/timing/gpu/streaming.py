"""Kernels without matrix products: pointwise operators, norms, reductions, pools and copies."""

from typing import NamedTuple

from costmodel.ir.work import Kind, Trait, Work
from costmodel.timing.gpu.card import Card, Number, element_bytes
from costmodel.timing.gpu.launch import Algorithm, Demand, overflow, slower

#: Terms in cycles, and how many times each is paid.
Costs = tuple[tuple[str, Number], ...]

#: PyTorch keeps a softmax row of up to this many elements in a warp's registers.
_SHORT_SOFTMAX = 1024
_WARP = 32
_REDUCING = (Kind.NORM, Kind.SOFTMAX, Kind.REDUCE)
#: A copy whose contiguous runs are shorter than this wastes most of each memory sector.
_SECTOR_BYTES = 32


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
    rows_in_flight: str
    row_bytes: Number
    reread_bytes: Number

    def demand(self, card: Card) -> Demand:
        _, chip_s, _, _ = self.streaming.demand(card)
        missed = overflow(self.row_bytes * card.sms / card.l2_bytes * card.terms[self.rows_in_flight])
        return 0.0, chip_s, 0.0, self.reread_bytes * card.byte_s * missed


def streaming_algorithms(work: Work) -> tuple[Algorithm, ...]:
    elements = max(work.elements, 1)
    streaming = _streaming(work, elements)
    is_short = streaming.row_costs and streaming.row_costs[0][0] == "short_softmax_cycles"
    if work.kind not in (Kind.NORM, Kind.SOFTMAX) or is_short:
        return (streaming,)
    size = element_bytes(work.dtype)
    name, rereads = ("norm_rows_in_flight", 1) if work.kind is Kind.NORM else ("softmax_rows_in_flight", 2)
    return (Rereading(streaming, name, (work.row or elements) * size, rereads * elements * size),)


def _streaming(work: Work, elements: int) -> Streaming:
    operations, traits = work.simple_ops + work.special_ops, work.traits
    kind = Kind.REDUCE if Trait.WHOLE_IMAGE in traits else work.kind
    if Trait.ROW_SCALED in traits:
        rows = elements / max(work.row, 1)
        return Streaming((("cast_cycles", elements),), operations, (("quantise_row_cycles", 1),), rows)
    if Trait.VECTORISED in traits:
        return Streaming((("element_cycles", max(work.simple_ops, elements)),), operations)
    if Trait.GENERATED in traits:
        loads = elements * work.row / 2 if kind is Kind.POOL else elements
        cost = "generated_cycles" if kind not in _REDUCING else "generated_reduce_cycles"
        return Streaming(((cost, loads), ("special_cycles", work.special_ops)), operations)
    if kind in (Kind.NORM, Kind.SOFTMAX):
        row = work.row or elements
        return Streaming((), operations, _row_costs(work, row), elements / row)
    return Streaming(_element_costs(work, kind, elements), operations)


def _row_costs(work: Work, row: int) -> Costs:
    if work.kind is Kind.NORM:
        return ("rms_norm_cycles" if Trait.RMS in work.traits else "norm_cycles", row), ("norm_row_cycles", 1)
    if row <= _SHORT_SOFTMAX:
        return (("short_softmax_cycles", 1 << (row - 1).bit_length()),)
    return ("softmax_cycles", row), ("softmax_row_cycles", 1)


def _element_costs(work: Work, kind: Kind, elements: int) -> Costs:
    traits = work.traits
    match kind:
        case Kind.REDUCE:
            return ("reduce_cycles", elements), ("plane_cycles", elements / max(work.row or elements, _WARP))
        case Kind.POOL:
            cost = "pool_tap_cycles" if Trait.CHANNELS_LAST in traits else "planar_pool_tap_cycles"
            return ((cost, max(work.simple_ops, elements)),)
        case Kind.TRANSPOSE if 0 < work.row * element_bytes(work.dtype) < _SECTOR_BYTES:
            return (("transpose_cycles", elements),)
        case Kind.TRANSPOSE | Kind.GATHER | Kind.RESIZE:
            return (("strided_cycles", elements),)
    if Trait.PER_CHANNEL in traits:
        if Trait.CHANNELS_LAST in traits:
            return (("batch_norm_cycles", elements),)
        return ("planar_batch_norm_cycles", elements), ("plane_cycles", elements / max(work.row, _WARP))
    if Trait.STRIDED in traits or Trait.BROADCAST in traits:
        cost = "strided_cycles"
    elif kind is Kind.COPY:
        cost = "copy_cycles"
    else:
        cost = "cast_cycles" if Trait.CAST in traits else "element_cycles"
    return (cost, elements), ("special_cycles", work.special_ops)
