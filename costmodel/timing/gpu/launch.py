"""One launch: on-chip time, memory time and the power limit, joined into its duration.

A launch and its algorithms are records of counts that hold for every card with the same cores. Their
methods are the formulas, which take the card.
"""

from typing import NamedTuple, Protocol

from costmodel.hardware.gpu_facts import gpu_facts
from costmodel.timing.gpu.card import Card, Number

_FACTS = gpu_facts().cards

#: What an algorithm asks of the card, in seconds at the datasheet's clock and bandwidth: latency that
#: neither shortens; time on the chip; the part of that in which the cores draw full power; and DRAM
#: traffic besides reading and writing each operand once.
Demand = tuple[Number, Number, Number, Number]
#: In seconds: the whole, and what it would be for compute, memory and latency alone.
Duration = tuple[Number, Number, Number, Number]


def slower(first: Number, second: Number) -> Number:
    """A rounded maximum: two resources that are nearly equally busy stall each other."""
    first, second = first * first, second * second
    return (first * first + second * second) ** 0.25


def overflow(fill: Number) -> Number:
    """The share of accesses that miss a cache which is asked to hold `fill` times its capacity."""
    steep = fill**_FACTS.cache_sharpness
    return steep / (1.0 + steep)


class Algorithm(Protocol):
    def demand(self, card: Card) -> Demand: ...


class Launch(NamedTuple):
    """A kernel. A library that has several algorithms for it runs the fastest."""

    algorithms: tuple[Algorithm, ...]
    #: Reading and writing each operand once.
    activation_bytes: Number = 0.0
    weight_bytes: Number = 0.0
    #: It has matrix products, so the power limit may slow it.
    multiplies: bool = False
    #: 1 or 0: the card's other weights pass through L2 between two uses of these.
    shares_l2: Number = 1.0

    def durations(self, card: Card) -> list[Duration]:
        """One for each algorithm."""
        algorithms, activations, weights, multiplies, shares_l2 = self
        missed = overflow((activations + weights) / card.activation_room)
        dram_bytes = activations * missed
        if not card.is_scalar or weights:
            rivals = card.most(
                card.most(card.resident_bytes * shares_l2, weights), activations * _FACTS.activations_displace
            )
            dram_bytes = dram_bytes + weights * overflow(rivals / card.weight_room)
        once_s, l2_s = dram_bytes * card.byte_s, (activations + weights) * card.l2_byte_s
        terms, durations = card.terms, []
        reached = terms["dram_efficiency"] * (terms["matrix_dram_efficiency"] if multiplies else 1.0)
        for algorithm in algorithms:
            latency_s, chip_s, arithmetic_s, extra_dram_s = algorithm.demand(card)
            latency_s = latency_s + card.launch_s
            dram_s = once_s + extra_dram_s
            memory_s = slower(dram_s / reached, l2_s)
            drawn_s = card.core_load * arithmetic_s if multiplies else card.loop_load * chip_s
            moved_s = card.dram_load * dram_s
            # A loop's power does not depend on the bandwidth, so that faster memory never slows it.
            moving_s = memory_s if multiplies else moved_s / _FACTS.usual_dram_power_share
            load = (drawn_s + moved_s) / (latency_s + slower(chip_s, moving_s))
            compute_s = chip_s * slower(1.0, load * load) ** (terms["throttle"] / 2)
            both_s = (
                _overlapped(compute_s, memory_s, terms["overlap"])
                if multiplies
                else slower(compute_s, memory_s)
            )
            durations.append((latency_s + both_s, compute_s, memory_s, latency_s))
        return durations


def _overlapped(compute_s: Number, memory_s: Number, overlap: Number) -> Number:
    # Shares keep the powers within a float's range, whatever the exponent.
    both_s, order = compute_s + memory_s + 1e-15, 1.0 + overlap
    return both_s * ((compute_s / both_s) ** order + (memory_s / both_s) ** order) ** (1.0 / order)
