"""Kernels without matrix products: pointwise operators, norms, reductions, pools and copies."""

from typing import NamedTuple

from costmodel.ir.work import Kind, Trait, Work
from costmodel.timing.gpu.card import Card, element_bytes
from costmodel.timing.gpu.launch import Demand, Number, Terms, overflow, slower

#: PyTorch keeps a softmax row of up to this many elements in a warp's registers.
_SHORT_SOFTMAX = 1024
_WARP = 32
_REDUCING = (Kind.NORM, Kind.SOFTMAX, Kind.REDUCE)
#: A copy whose contiguous runs are shorter than this wastes most of each memory sector.
_SECTOR_BYTES = 32


class Streaming(NamedTuple):
    """Instructions that SMs issue while the operands stream past."""

    #: Terms in cycles, and for each the time if it were one cycle.
    costs: tuple[str, ...]
    counts_s: tuple[Number, ...]
    #: At the peak.
    arithmetic_s: Number = 0.0

    def demand(self, terms: Terms) -> Demand:
        chip_s = sum([terms[cost] * count_s for cost, count_s in zip(self.costs, self.counts_s, strict=True)])
        return Demand(0.0, slower(chip_s, self.arithmetic_s))


class Rereading(NamedTuple):
    """A kernel that passes over each row several times, from L2 if the rows in flight fit there."""

    streaming: Streaming
    rows_in_flight: str
    #: One row on each SM, over the size of L2.
    fill: Number
    reread_s: Number

    def demand(self, terms: Terms) -> Demand:
        missed = overflow(self.fill * terms[self.rows_in_flight])
        return self.streaming.demand(terms)._replace(extra_dram_s=self.reread_s * missed)


def _pointwise_counts(work: Work, elements: int) -> dict[str, float]:
    if Trait.PER_CHANNEL in work.traits:
        if Trait.CHANNELS_LAST in work.traits:
            return {"batch_norm_cycles": elements}
        return {"planar_batch_norm_cycles": elements, "plane_cycles": elements / max(work.row, _WARP)}
    if Trait.STRIDED in work.traits or Trait.BROADCAST in work.traits:
        cost = "strided_cycles"
    elif work.kind is Kind.COPY:
        cost = "copy_cycles"
    else:
        cost = "cast_cycles" if Trait.CAST in work.traits else "element_cycles"
    return {cost: elements, "special_cycles": work.special_ops}


def _row_counts(work: Work, elements: int, sms: int) -> dict[str, float]:
    """Norms and softmax give each row to one SM, so a few long rows leave the others idle."""
    row = work.row or elements
    rows = max(elements / row, sms)
    if work.kind is Kind.NORM:
        cost = "rms_norm_cycles" if Trait.RMS in work.traits else "norm_cycles"
        return {cost: rows * row, "norm_row_cycles": rows}
    if row <= _SHORT_SOFTMAX:
        return {"short_softmax_cycles": rows * (1 << (row - 1).bit_length())}
    return {"softmax_cycles": rows * row, "softmax_row_cycles": rows}


def _counts(work: Work, elements: int, sms: int) -> dict[str, float]:
    """How many times the kernel pays each cost."""
    kind = Kind.REDUCE if Trait.WHOLE_IMAGE in work.traits else work.kind
    if Trait.ROW_SCALED in work.traits:
        return {"cast_cycles": elements, "quantise_row_cycles": max(elements / max(work.row, 1), sms)}
    if Trait.VECTORISED in work.traits:
        return {"element_cycles": max(work.simple_ops, elements)}
    if Trait.GENERATED in work.traits:
        loads = elements * work.row / 2 if kind is Kind.POOL else elements
        cost = "generated_cycles" if kind not in _REDUCING else "generated_reduce_cycles"
        return {cost: loads, "special_cycles": work.special_ops}
    match kind:
        case Kind.NORM | Kind.SOFTMAX:
            return _row_counts(work, elements, sms)
        case Kind.REDUCE:
            return {"reduce_cycles": elements, "plane_cycles": elements / max(work.row or elements, _WARP)}
        case Kind.POOL:
            cost = "pool_tap_cycles" if Trait.CHANNELS_LAST in work.traits else "planar_pool_tap_cycles"
            return {cost: max(work.simple_ops, elements)}
        case Kind.TRANSPOSE if 0 < work.row * element_bytes(work.dtype) < _SECTOR_BYTES:
            return {"transpose_cycles": elements}
        case Kind.TRANSPOSE | Kind.GATHER | Kind.RESIZE:
            return {"strided_cycles": elements}
    return _pointwise_counts(work, elements)


def streaming_algorithm(card: Card, work: Work) -> Streaming | Rereading:
    elements = max(work.elements, 1)
    counts = _counts(work, elements, card.sms)
    streaming = Streaming(
        tuple(counts),
        tuple([count * card.shared_cycle_s for count in counts.values()]),
        (work.simple_ops + work.special_ops) / card.vector_flops_per_s(work.dtype),
    )
    if work.kind not in (Kind.NORM, Kind.SOFTMAX) or "short_softmax_cycles" in counts:
        return streaming
    size = element_bytes(work.dtype)
    name, rereads = ("norm_rows_in_flight", 1) if work.kind is Kind.NORM else ("softmax_rows_in_flight", 2)
    fill = (work.row or elements) * size * card.sms / card.l2_bytes
    return Rereading(streaming, name, fill, rereads * elements * size * card.byte_s)
