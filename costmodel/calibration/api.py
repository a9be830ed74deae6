"""`calibrate`: fit a spec to the machine that this runs on."""

from costmodel.calibration.budget import DEFAULT_BUDGET_S, Budget, Progress, make_folder
from costmodel.common.errors import OptionError, check_choice
from costmodel.hardware.catalog import host_spec_path
from costmodel.hardware.spec import Device


def calibrate(
    threads: int = 1,
    *,
    device: str = "cpu",
    budget_s: float = DEFAULT_BUDGET_S,
    name: str = "host",
    save: bool = True,
    progress: Progress | None = None,
) -> Device:
    """Time synthetic kernels on this machine's `"cpu"` or `"cuda"` card for at most `budget_s`.

    Returns the fitted spec, in which `threads` is the default. Unless `save` is false, it is also what the
    device name `"host"` (for a card, `"host-gpu"`) stands for from now on.
    """
    budget = Budget(budget_s, progress)
    kind = device.strip().lower().partition(":")[0] if isinstance(device, str) else device
    on_card = check_choice("device to calibrate", kind, ("cpu", "cuda")) == "cuda"
    if not isinstance(name, str) or not name.strip():
        raise OptionError(f"name must be a word to call the device by, not {name!r:.60}.")
    if save:
        make_folder("gpu" if on_card else "cpu")
    if on_card:
        from costmodel.calibration.gpu.cuda_card import calibrate_card

        return calibrate_card(device, budget_s=budget_s, name=name, save=save, progress=progress)

    from costmodel.calibration.cpu.host_cpu import calibrate_cpu

    spec = calibrate_cpu(threads, name, budget, host_spec_path() if save else None)
    budget.finish()
    return spec
