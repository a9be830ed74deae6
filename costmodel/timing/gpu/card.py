"""A GPU as the formulas see it: its datasheet for one type of arithmetic, and the rates that follow."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from costmodel.common.errors import DeviceError
from costmodel.hardware.gpu_facts import gpu_facts
from costmodel.hardware.spec import Device
from costmodel.ir.tensor import BITS
from costmodel.ir.work import Trait, Work
from costmodel.timing.gpu.terms import architecture_of

#: A float, or in a fit an array of them.
Number = Any
Terms = Mapping[str, Number]
#: A type, and whether its products accumulate in float16.
Arithmetic = tuple[str, bool]

MICROSECOND = 1e-6
_FACTS = gpu_facts().cards
_ARITHMETIC_BITS = {"tf32": 32, "float8": 8, "float4": 4}


class Cores(NamedTuple):
    """What runs a type's matrix products. Cards that agree in this have the same kernels."""

    #: After any fall-back to a wider type.
    dtype: str
    tensor: bool
    #: Of plain cores, whose library kernels depend on it; else zeros.
    capability: tuple[int, int] = (0, 0)


class Datasheet(NamedTuple):
    cores: Cores
    #: The peaks of matrix products, of those in fused attention, and of all other arithmetic.
    flops_per_s: Number
    attention_flops_per_s: Number
    vector_flops_per_s: Number
    #: One SM's FLOPs a cycle: its float16 tensor cores' over 1024, or its plain cores' over 256.
    width: Number
    sms: Number
    cycle_s: Number
    l2_bytes: Number
    #: One byte from or to DRAM.
    byte_s: Number
    #: One over the power limit; 0 without one.
    per_watt: Number
    #: 1 or 0: the card has inline ECC.
    ecc: Number


def element_bytes(dtype: str) -> float:
    return (_ARITHMETIC_BITS.get(dtype) or BITS.get(dtype, 32)) / 8


def arithmetic_of(work: Work) -> Arithmetic:
    return work.dtype, Trait.HALF_ACCUMULATE in work.traits


def datasheet_for(device: Device, arithmetic: Arithmetic) -> Datasheet:
    if device.sms is None:
        raise DeviceError(f"{device.name} has no 'sms', which the GPU model needs. Add it to the spec.")
    dtype, half_accumulate = arithmetic
    flops_per_s, used, _ = device.peak(dtype, matrix=True)
    tensor = used not in ("float32", "float64") and device.has_tensor_cores
    if half_accumulate and tensor:
        # The int8 rate is never halved, so it tells what the float16 units can do.
        flops_per_s = max(flops_per_s, device.peak("int8", matrix=True).flops_per_s / 2)
    elif used == "float16" and not (tensor or half_accumulate) and device.cuda_capability:
        # Plain cores sum float16 products in float32, at that type's rate.
        flops_per_s = device.peak("float32", matrix=True).flops_per_s
    attention_flops_per_s = flops_per_s
    if dtype in ("float32", "tf32") and (device.cuda_capability or (0, 0)) >= (8, 0):
        # Whether or not TF32 is allowed, the kernel makes each float32 product of three in TF32.
        attention_flops_per_s = device.peak("tf32", matrix=True).flops_per_s / 3
    cycle_s = MICROSECOND / (device.clock_mhz or _FACTS.usual_clock_mhz)
    flops_a_cycle = device.peak("float16" if tensor else "float32", tensor).flops_per_s * cycle_s / device.sms
    boosts = _FACTS.boosted_clock
    boost = boosts.get(architecture_of(device), boosts["usual"]) if device.boosts_past_clock else 1.0
    return Datasheet(
        Cores(used, tensor, (0, 0) if tensor else device.cuda_capability or (0, 0)),
        flops_per_s * boost,
        attention_flops_per_s * boost,
        device.peak(dtype, matrix=False).flops_per_s * boost,
        flops_a_cycle / (_FACTS.tensor_flops_a_cycle if tensor else _FACTS.plain_flops_a_cycle),
        float(device.sms),
        cycle_s / boost,
        device.l2_mib * 2**20 if device.l2_mib else device.sms * _FACTS.usual_l2_kib_an_sm * 1024,
        1 / device.bandwidth_bytes_s,
        1 / device.power_w if device.power_w else 0.0,
        float(bool(device.inline_ecc)),
    )


class Card:
    """All that depends on the datasheet and the terms alone, worked out once for every kernel.

    The formulas use nothing but arithmetic, `least` and `most`, so a fit runs the same code on arrays.
    """

    #: Numbers can be compared, so a formula may skip what cannot change its result.
    is_scalar = True

    @staticmethod
    def least(first: Number, second: Number) -> Number:
        return first if first < second else second

    @staticmethod
    def most(first: Number, second: Number) -> Number:
        return first if first > second else second

    def __init__(
        self, sheet: Datasheet, terms: Terms, resident_bytes: Number = 0.0, streamed: Number = 0.0
    ) -> None:
        """`resident_bytes` is all the weights on the card, which compete with each kernel's for L2.

        `streamed` is 1 where a host launches the kernels one by one, and 0 in a CUDA graph.
        """
        self.terms, self.resident_bytes = terms, resident_bytes
        self.cores, self.sms, self.l2_bytes = sheet.cores, sheet.sms, sheet.l2_bytes
        self.cycle_s, self.byte_s = sheet.cycle_s, sheet.byte_s * (1 + terms["ecc_cost"] * sheet.ecc)
        self.flops_per_s, self.vector_flops_per_s = sheet.flops_per_s, sheet.vector_flops_per_s
        self.attention_flops_per_s = sheet.attention_flops_per_s
        #: One cycle of one SM, when the work is spread over all of them.
        self.shared_cycle_s = sheet.cycle_s / sheet.sms
        self.launch_s = (terms["launch_us"] + terms["stream_gap_us"] * streamed) * MICROSECOND
        self.l2_byte_s = self.shared_cycle_s / terms["l2_bytes_per_cycle"]
        #: The bytes of L2 in which activations last until they are read, and weights from run to run.
        self.activation_room = sheet.l2_bytes * terms["l2_activation_share"]
        self.weight_room = sheet.l2_bytes * terms["l2_weight_share"]
        self._set_main_loop(sheet, terms)
        self._set_power(sheet, terms)

    def _set_main_loop(self, sheet: Datasheet, terms: Terms) -> None:
        cores = "tensor" if sheet.cores.tensor else "float32"
        self.efficiency = terms[f"{cores}_efficiency"]
        # L2 slices sit at the memory controllers, so what an SM can be fed follows its share of DRAM.
        dram_share = self.shared_cycle_s / sheet.byte_s / _FACTS.dram_bytes_a_cycle
        links = self.fabric = dram_share ** terms["fabric_exponent"]
        if sheet.cores.tensor:
            links = links * self.most(sheet.width, 1.0) ** terms["feed_width_exponent"]
        #: One SM's time to load a byte of operands, and to store a byte of a finished tile.
        self.feed_byte_s = sheet.cycle_s / (terms[f"{cores}_feed_bytes_per_cycle"] * links)
        self.store_byte_s = sheet.cycle_s / (terms[f"{cores}_store_bytes_per_cycle"] * links)

    def _set_power(self, sheet: Datasheet, terms: Terms) -> None:
        """What products, other loops and the DRAM draw at their peaks, over the limit."""
        per_sm_watt = sheet.per_watt * (1e-9 / self.shared_cycle_s)
        self.core_load = terms["plain_core_watts"] * sheet.width * per_sm_watt
        self.loop_load = terms["plain_core_watts"] * _FACTS.loop_power_share * per_sm_watt
        if sheet.cores.tensor:
            watts = terms["tensor_core_watts"] * sheet.width ** terms["tensor_width_power"]
            watts = watts * terms["bfloat16_power"] if sheet.cores.dtype == "bfloat16" else watts
            self.core_load = watts * per_sm_watt
        self.dram_load = terms["dram_picojoules"] * sheet.per_watt * (1e-12 / sheet.byte_s)
