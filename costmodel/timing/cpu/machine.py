"""A CPU's caches and threads, and a kernel's account of what it uses of them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import pow
from typing import NamedTuple, Self

from costmodel.common.rounding import ceil_div
from costmodel.hardware.cpu_fit import CpuFit
from costmodel.hardware.spec import Device
from costmodel.ir.work import Work

MIB = 2**20
#: Other processes and imperfect replacement leave a model about this much of a shared cache.
_USABLE_L3 = 0.6
#: A larger L3 is made of parts that each serve a few cores, or is little faster than DRAM.
_NEAR_L3_MIB = 32.0
Amounts = defaultdict[str, float]
Costs = Mapping[str, float]
_new_amounts: Callable[[], Amounts] = partial(defaultdict, float)
#: Arithmetic and streaming overlap almost wholly: their times combine as a norm of this order.
_OVERLAP_ORDER = 4
#: Where weights stream through L2 between kernels, this much of even a small activation has left it.
_EVICTED_BY_WEIGHTS = 0.3


class Machine(NamedTuple):
    #: Floats in a vector register.
    lanes: int
    l2_bytes: float
    l3_bytes: float
    threads: int
    #: All that a run passes through the caches (see `cycled_bytes`), which decides where any weight is found.
    resident_bytes: float

    @classmethod
    def of(cls, device: Device, threads: int, resident_bytes: float) -> Self:
        l2_mib = device.l2_mib or 1.0
        measured = device.fitted.usable_l3_mib if isinstance(device.fitted, CpuFit) else None
        whole_mib = device.l3_mib or 0
        near_mib = min(whole_mib, max(_NEAR_L3_MIB, whole_mib * threads / (device.cores or 1)))
        l3_mib = measured or max(_USABLE_L3 * near_mib, l2_mib * threads)
        lanes = min(max((device.vector_bits or 256) // 32, 4), 16)
        return cls(lanes, l2_mib * MIB, l3_mib * MIB, threads, resident_bytes)

    def past_l2(self, size: float) -> float:
        """The share of a working set of `size` bytes, spread over the threads, that misses their L2."""
        return _miss_share(size / self.threads, self.l2_bytes)

    def past_l3(self, size: float) -> float:
        return _miss_share(size, self.l3_bytes)

    def share(self, pieces: int) -> float:
        """The part of a job of equal `pieces` that falls to the busiest thread."""
        pieces = max(pieces, 1)
        return ceil_div(pieces, self.threads) / pieces


def _miss_share(size: float, capacity: float) -> float:
    """Physical pages map to cache sets at random, so misses start before the cache is full."""
    share = size / capacity - 0.5
    return 0.0 if share < 0.0 else share if share < 1.0 else 1.0


def tiles(size: int, widths: tuple[int, ...]) -> list[tuple[int, int]]:
    """(width, count) of the register tiles that cover `size`, each time taking the widest that fits."""
    found = []
    for width in widths:
        count, size = divmod(size, width)
        if count:
            found.append((width, count))
    return found


@dataclass(slots=True)
class Usage:
    #: These three are totals over the threads.
    compute: Amounts = field(default_factory=_new_amounts)
    #: Traffic that the prefetchers hide behind the arithmetic.
    streaming: Amounts = field(default_factory=_new_amounts)
    #: Traffic that the arithmetic waits for.
    stalls: Amounts = field(default_factory=_new_amounts)
    #: The busiest thread's part of them.
    share: float = 1.0
    #: Work that the calling thread does alone.
    serial: Amounts = field(default_factory=_new_amounts)
    overhead: Amounts = field(default_factory=_new_amounts)

    def times_ns(self, costs: Costs) -> tuple[float, float, float, float]:
        """The busiest thread's time, and what it would be for compute, memory and overhead alone."""
        compute, streaming = (
            self.share * price(self.compute, costs),
            self.share * price(self.streaming, costs),
        )
        stalls, serial = self.share * price(self.stalls, costs), price(self.serial, costs)
        both, overhead = _overlapped(compute, streaming), price(self.overhead, costs)
        if self.share < 1:
            both += both * 1e-3 * costs["threads.slowdown_us"]
        return both + stalls + serial + overhead, compute + serial, streaming + stalls, overhead

    def exposed_amounts(self, costs: Costs) -> list[tuple[str, float]]:
        """The same time as a sum of amounts times costs, for a fit: each less what overlap hides."""
        compute, streaming = price(self.compute, costs), price(self.streaming, costs)
        both = _overlapped(compute, streaming)
        groups = (
            (self.compute, self.share * (compute / (both or 1)) ** (_OVERLAP_ORDER - 1)),
            (self.streaming, self.share * (streaming / (both or 1)) ** (_OVERLAP_ORDER - 1)),
            (self.stalls, self.share),
            (self.serial, 1.0),
            (self.overhead, 1.0),
        )
        exposed = [(term, amount * part) for amounts, part in groups for term, amount in amounts.items()]
        if self.share < 1:
            exposed.append(("threads.slowdown_us", self.share * both * 1e-3))
        return exposed


def _overlapped(compute_ns: float, streaming_ns: float) -> float:
    return pow(compute_ns**_OVERLAP_ORDER + streaming_ns**_OVERLAP_ORDER, 1 / _OVERLAP_ORDER)


def price(amounts: Amounts, costs: Costs) -> float:
    total = 0.0
    for term, amount in amounts.items():
        total += amount * costs[term]
    return total


def activation_bytes(work: Work) -> int:
    return work.bytes - work.weight_bytes


def cycled_bytes(works: Sequence[Work], stored_bytes: int) -> int:
    """What a run of these kernels passes through the caches before it comes back to the same weight.

    That is the weights that it reads, which leaves out most of an embedding table, and its largest tensors.
    """
    read = min(sum([work.weight_bytes for work in works]), stored_bytes)
    return read + max(map(activation_bytes, {id(work): work for work in works}.values()), default=0)


def activation_misses(machine: Machine, size: float) -> float:
    """The share of a kernel's `size` bytes of activations that is not in L2."""
    return max(machine.past_l2(size), _EVICTED_BY_WEIGHTS * machine.past_l2(machine.resident_bytes))


def stream_activations(usage: Usage, work: Work, machine: Machine) -> None:
    """Activations were written just before, so their own size decides where they are."""
    written = sum(work.writes)
    size = sum(work.reads) + written - work.weight_bytes
    threaded = usage.share < 1
    missed = activation_misses(machine, size if threaded else size * machine.threads)
    usage.streaming["memory.l2_byte"] += size
    usage.streaming["memory.l3_read_byte"] += (size - written) * missed
    usage.streaming["memory.l3_write_byte"] += written * missed
    usage.streaming["memory.dram_byte"] += size * machine.past_l3(size)
    if machine.threads > 1:
        usage.stalls["threads.shared_byte"] += size * (1 - missed)


def stream_weights(usage: Usage, size: float, machine: Machine) -> None:
    """For kernels that use each weight once, and so read them at an even pace."""
    usage.streaming["memory.l2_byte"] += size
    usage.streaming["memory.l3_read_byte"] += size * machine.past_l2(machine.resident_bytes)
    usage.streaming["memory.dram_byte"] += size * machine.past_l3(machine.resident_bytes)


def await_weights(usage: Usage, family: str, size: float, machine: Machine) -> None:
    """For kernels that reuse a panel of weights: its first use waits for it, and the rest find it cached."""
    usage.stalls[f"{family}.l3_weight_byte"] += size * machine.past_l2(machine.resident_bytes)
    usage.stalls[f"{family}.dram_weight_byte"] += size * machine.past_l3(machine.resident_bytes)
