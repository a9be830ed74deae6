"""The values of the GPU model's terms that apply to a card."""

from functools import cache

from costmodel.hardware.catalog import SPECS_FOLDER
from costmodel.hardware.gpu_fit import TERMS, GpuDefaults, GpuFit
from costmodel.hardware.gpu_migration import current_values
from costmodel.hardware.spec import Device
from costmodel.hardware.spec_file import read_model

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
_PRIORS = {name: term.prior for name, term in TERMS.items()}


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
    own = device.fitted.values if isinstance(device.fitted, GpuFit) else {}
    return {
        **_PRIORS,
        **defaults.generic,
        **defaults.eras.get(era_of(device), {}),
        **defaults.architectures.get(architecture_of(device), {}),
        **current_values(own, device.power_w),
    }
