"""From a kernel's work to the amounts of each term that it uses."""

from collections.abc import Callable, Container
from math import log, log2

from costmodel.ir.work import Kind, Routine, Trait, Work
from costmodel.timing.cpu import convolutions, products
from costmodel.timing.cpu.machine import Machine, Usage, activation_misses, stream_activations, stream_weights

Counter = Callable[[Usage, Work, Machine], None]

INTEGER_TYPES = frozenset({"int8", "uint8"})
#: The loop that prices a kernel whose runtime names none.
_USUAL_ROUTINES = {
    Kind.NORM: Routine.LAYER_NORM,
    Kind.SOFTMAX: Routine.SOFTMAX,
    Kind.REDUCE: Routine.REDUCE,
    Kind.POOL: Routine.REDUCE,
    Kind.RESIZE: Routine.RESIZE_NEAREST,
    Kind.TRANSPOSE: Routine.TRANSPOSE,
    Kind.GATHER: Routine.COPY,
    Kind.COPY: Routine.COPY,
}
#: The thread pool splits a loop only into tasks that are worth waking a thread for.
_CHEAP_ROUTINES = frozenset(
    {
        Routine.ARITHMETIC,
        Routine.SELECT,
        Routine.BLEND,
        Routine.DIVIDE,
        Routine.COPY,
        Routine.CONCAT,
        Routine.CONVERT,
        Routine.QUANTIZE,
    }
)
_CHEAP_TASK_ELEMENTS = 48 * 1024
_TASK_ELEMENTS = 8 * 1024


def usage_of(work: Work, machine: Machine, terms: Container[str]) -> Usage:
    usage = Usage()
    if work.kind is Kind.VIEW:
        usage.overhead["kernel.view"] += 1
        if work.routine:
            size = 4 * work.elements
            stream_activations(usage, work._replace(reads=(size,), writes=(size,), weight_bytes=0), machine)
    else:
        usage.overhead["kernel.product" if work.gemms else "kernel.loop"] += 1
        if work.bytes or work.flops:
            if counter := _counter(work):
                counter(usage, work, machine)
            else:
                _loop(usage, work, machine, terms)
            stream_activations(usage, work, machine)
    usage.overhead["kernel.l3_state"] += machine.past_l2(machine.resident_bytes * machine.threads)
    usage.overhead["kernel.dram_state"] += machine.past_l3(machine.resident_bytes)
    if usage.share < 1:
        usage.overhead["threads.fork"] += 1
    return usage


def _counter(work: Work) -> Counter | None:
    if Trait.OPAQUE in work.traits:
        return products.stated
    if work.kind is Kind.POOL and work.conv and work.routine is not Routine.GLOBAL_POOL:
        return convolutions.pool
    if not (work.gemms and work.macs):
        return None
    integer = work.dtype in INTEGER_TYPES
    if work.conv:
        return convolutions.integer_convolution if integer else convolutions.float_convolution
    if work.attention:
        return products.attention
    if work.kind is Kind.RECURRENT:
        return products.recurrent
    if work.weight_dtype and not integer:
        return products.block_quantized_product
    return products.integer_product if integer else products.float_product


def _sift(usage: Usage, work: Work, machine: Machine) -> None:
    """Steps through a heap of the k best so far, which a row's i-th element enters k times in i."""
    if work.row and work.elements:
        kept = work.writes[0] / 4
        each = min(max(kept * work.row / work.elements, 1), work.row)
        usage.compute["top_k.sifted_element"] += kept * log2(each) * (1 + log(work.row / each))


def _sum_each_matrix(usage: Usage, work: Work, machine: Machine) -> None:
    """Each matrix of a stack has its columns summed by a call of its own."""
    usage.compute["reduce_columns.matrix"] += sum(work.writes) / 4 / (work.row or 1)


def _look_up(usage: Usage, work: Work, machine: Machine) -> None:
    """The rows of an embedding table lie far apart, so each is a miss that no prefetcher foresees."""
    if work.weight_bytes and work.reads[0] <= work.weight_bytes:
        rows = work.elements / (work.row or work.elements or 1)
        usage.stalls["gather.l3_row"] += rows * machine.past_l2(machine.resident_bytes)
        usage.stalls["gather.dram_row"] += rows * machine.past_l3(machine.resident_bytes)
        usage.stalls["gather.dram_byte"] += work.reads[0] * machine.past_l3(machine.resident_bytes)


def _jump_about(usage: Usage, work: Work, machine: Machine) -> None:
    """A transpose waits for each line, which the prefetchers would otherwise have brought."""
    usage.stalls["transpose.l3_byte"] += work.bytes * activation_misses(machine, work.bytes)


#: What some loops pay for besides their elements and rows.
_FURTHER: dict[Routine | None, Counter] = {
    Routine.TOP_K: _sift,
    Routine.REDUCE_COLUMNS: _sum_each_matrix,
    Routine.GATHER: _look_up,
    Routine.TRANSPOSE: _jump_about,
}


def _loop(usage: Usage, work: Work, machine: Machine, terms: Container[str]) -> None:
    """A pass over the elements, with a cost for each start of its inner loop."""
    routine = work.routine or _USUAL_ROUTINES.get(work.kind)
    elements = work.elements or sum(work.writes) // 4
    if routine is Routine.FOURIER:
        usage.compute["fourier.op"] += work.simple_ops
    elif (element_term := f"{routine}.element") in terms:
        usage.compute[element_term] += elements
    else:
        usage.compute["arithmetic.element"] += work.simple_ops
        usage.compute["sigmoid.element"] += work.special_ops
    if Trait.ALIASING in work.traits and (aliased_term := f"{routine}.aliased_element") in terms:
        usage.compute[aliased_term] += elements
    if routine in _FURTHER:
        _FURTHER[routine](usage, work, machine)
    if work.row and (row_term := f"{routine}.row") in terms:
        usage.compute[row_term] += elements / work.row
    elif work.row and work.kind is Kind.ELEMENTWISE:
        usage.compute["broadcast.row"] += elements / work.row
    if (setup_term := f"{routine}.setup") in terms:
        usage.overhead[setup_term] += 1
    if machine.threads > 1 and Trait.SERIAL not in work.traits:
        task = _CHEAP_TASK_ELEMENTS if routine in _CHEAP_ROUTINES else _TASK_ELEMENTS
        usage.share = max(1 / machine.threads, 1 / max(max(elements, work.flops // 8) // task, 1))
    stream_weights(usage, work.weight_bytes, machine)
