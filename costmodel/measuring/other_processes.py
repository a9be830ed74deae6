"""Leaving out of a time the spells in which other processes had the core."""

import sys
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter, thread_time

from costmodel.profiles.kernel_times import TimedKernel

#: The system lets a thread run about this long undisturbed, so some run of a shorter kernel is whole.
_TIME_SLICE_S = 1.5e-3


def wall_and_running_s(run: Callable[[], object], threads: int) -> tuple[float, float]:
    """The time of one call, and the part of it in which its one thread ran. For more, that is all of it."""
    own_start, start = thread_time(), perf_counter()
    run()
    wall_s, own_s = perf_counter() - start, thread_time() - own_start
    # Other systems count a thread's time in coarse ticks.
    return wall_s, min(wall_s, own_s) if threads == 1 and sys.platform == "linux" and own_s else wall_s


def running_s(run: Callable[[], object], threads: int) -> float:
    return wall_and_running_s(run, threads)[1]


def without_interruptions(kernels: list[TimedKernel], total_s: float) -> list[TimedKernel]:
    """What the kernels took beyond `total_s` is taken from those that were too long to escape."""
    exposed_s = [max(kernel.time_s - _TIME_SLICE_S, 0.0) for kernel in kernels]
    excess_s = sum(kernel.time_s for kernel in kernels) - total_s
    share = min(max(excess_s, 0.0) / (sum(exposed_s) or 1.0), 1.0)
    return [
        replace(k, time_s=k.time_s - share * part_s) for k, part_s in zip(kernels, exposed_s, strict=True)
    ]
