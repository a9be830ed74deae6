"""How fast this CPU runs PyTorch's dispatcher, which tells how fast it would launch a GPU's kernels."""

import subprocess
import sys
from importlib.util import find_spec

_LEAST_TO_IMPORT_S = 3.0
#: In a process of its own, so that PyTorch's threads and memory stay out of the other timings.
_PROBE = """
import timeit, torch
x = torch.ones(1)
print(min(timeit.repeat("x * x", globals=globals(), number=200, repeat=500)) / 200 * 1e6)
"""


def dispatch_us(timeout_s: float) -> float | None:
    """The time of an operator on one element. None without a PyTorch that starts in `timeout_s`."""
    if find_spec("torch") is None or timeout_s < _LEAST_TO_IMPORT_S:
        return None
    try:
        printed = subprocess.check_output(
            [sys.executable, "-P", "-c", _PROBE], timeout=timeout_s, stderr=subprocess.DEVNULL
        )
    except subprocess.SubprocessError:
        return None
    return round(float(printed.split()[-1]), 3)
