"""A GPU's datasheet facts in the units that the formulas use, and the term values that apply to it."""

from functools import cache
from typing import NamedTuple

from costmodel.common.caveats import Caveat
from costmodel.common.errors import DeviceError
from costmodel.hardware.catalog import SPECS_FOLDER
from costmodel.hardware.gpu_fit import TERMS, GpuDefaults, GpuFit
from costmodel.hardware.spec import Device
from costmodel.hardware.spec_file import read_model
from costmodel.ir.tensor import BITS

DEFAULTS_FILE = "defaults/gpu.toml"

#: Vendors give one name to data-centre and graphics dies whose SMs differ.
_ARCHITECTURES = {
    (6, 0): "pascal",
    (6, 1): "pascal-gtx",
    (7, 0): "volta",
    (7, 5): "turing",
    (8, 0): "ampere",
    (8, 6): "ampere-rtx",
    (8, 7): "ampere-rtx",
    (8, 9): "ada",
    (9, 0): "hopper",
    (10, 0): "blackwell",
    (10, 3): "blackwell",
    (12, 0): "blackwell-rtx",
    (12, 1): "blackwell-rtx",
}
_USUAL_CLOCK_MHZ = 1600.0
_USUAL_L2_BYTES_AN_SM = 128 * 1024
_USUAL_DRAM_BYTES_A_CYCLE = 8
_ARITHMETIC_BITS = {"tf32": 32, "float8": 8, "float4": 4}


class Unit(NamedTuple):
    """The arithmetic unit that runs matrix products of one type."""

    flops_per_s: float
    tensor: bool
    element_bytes: float
    #: FLOPs a cycle of one SM's float16 tensor cores, over 1024; 1 for plain cores.
    width: float
    dtype: str
    caveat: Caveat | None


class Card:
    def __init__(self, device: Device) -> None:
        if device.sms is None:
            raise DeviceError(f"{device.name} has no 'sms', which the GPU model needs. Add it to the spec.")
        self.device = device
        self.sms = device.sms
        self.cycle_s = 1e-6 / (device.clock_mhz or _USUAL_CLOCK_MHZ)
        #: One cycle of one SM, when the work is spread over all of them.
        self.shared_cycle_s = self.cycle_s / self.sms
        self.l2_bytes = device.l2_mib * 2**20 if device.l2_mib else self.sms * _USUAL_L2_BYTES_AN_SM
        self.byte_s = 1 / device.bandwidth_bytes_s
        self.per_watt = 1 / device.power_w if device.power_w else 0.0
        #: L2 slices sit at the memory controllers, so what an SM can be fed follows this ratio.
        self.fabric = self.shared_cycle_s / self.byte_s / _USUAL_DRAM_BYTES_A_CYCLE
        self.unit = cache(self._unit)
        self.vector_flops_per_s = cache(lambda dtype: device.peak(dtype, matrix=False).flops_per_s)

    def _unit(self, dtype: str) -> Unit:
        rate, used, caveat = self.device.peak(dtype, matrix=True)
        tensor = self.device.has_tensor_cores and used not in ("float32", "float64")
        width = self.device.peak("float16", True).flops_per_s * self.shared_cycle_s / 1024 if tensor else 1.0
        return Unit(rate, tensor, element_bytes(used), width, used, caveat)


def element_bytes(dtype: str) -> float:
    return (_ARITHMETIC_BITS.get(dtype) or BITS.get(dtype, 32)) / 8


def architecture_of(device: Device) -> str:
    """The name under which the defaults for this card are kept."""
    return _ARCHITECTURES.get(device.cuda_capability or (0, 0)) or device.architecture or ""


def era_of(device: Device) -> str:
    """A wider group, for an architecture without data: Ampere brought asynchronous loads and a large L1."""
    if device.cuda_capability is None:
        return "other-vendors"
    return "ampere-and-later" if device.cuda_capability >= (8, 0) else "before-ampere"


@cache
def shipped_defaults() -> GpuDefaults:
    return read_model(GpuDefaults, SPECS_FOLDER / DEFAULTS_FILE)


def term_values(device: Device, defaults: GpuDefaults) -> dict[str, float]:
    """Every term: the card's own value, else its architecture's, its era's, or that of GPUs at large."""
    return {
        **{name: term.prior for name, term in TERMS.items()},
        **defaults.generic,
        **defaults.eras.get(era_of(device), {}),
        **defaults.architectures.get(architecture_of(device), {}),
        **(device.fitted.values if isinstance(device.fitted, GpuFit) else {}),
    }
