"""Whether this machine has the room and the processors for a run, and how much memory this process holds."""

import ctypes
import gc
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from costmodel.common.errors import LimitError
from costmodel.common.extras import require
from costmodel.common.limits import MAX_MEASURED_FLOPS, MAX_MEASURED_NODES
from costmodel.estimator.result import Estimate

#: onnxruntime holds a weight as read, as rewritten and as packed at once; its arena grows by doubling.
_MEMORY_OVER_IDEAL = 3
#: The model, and the optimised one that onnxruntime saves.
_COPIES_ON_DISK = 2
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_INSTEAD = "Use smaller sizes, or estimate it instead."


def usable_processors() -> int:
    """Logical processors, as far as this process may run on them and its container's quota pays for them."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, _CGROUP_QUOTA.read_text().split())
        count = min(count, max(quota // period, 1))
    return count


def executed_nodes(ideal: Estimate) -> int:
    return sum(node.repeats for node in ideal.rows("nodes"))


def check_room(ideal: Estimate) -> None:
    """Refuse a graph that is too large or too long, before anything is allocated for it."""
    memory = _MEMORY_OVER_IDEAL * ideal.peak_memory_bytes
    disk = _COPIES_ON_DISK * ideal.weight_bytes
    folder = tempfile.gettempdir()
    for needed, free, what in (
        (memory, _free_memory_bytes(), "memory"),
        (disk, shutil.disk_usage(folder).free, f"disk space in {folder}"),
    ):
        if needed > free:
            raise LimitError(
                f"{ideal.name} is too large for this machine: measuring it needs about {needed >> 20:,} MiB "
                f"of {what}, and {free >> 20:,} MiB are free. {_INSTEAD}"
            )
    for amount, most, what in (
        (ideal.flops, MAX_MEASURED_FLOPS, "FLOPs"),
        (executed_nodes(ideal), MAX_MEASURED_NODES, "nodes, counting each trip of its loops"),
    ):
        if amount > most:
            raise LimitError(
                f"A run of {ideal.name} executes {amount:,} {what}; "
                f"the limit for measuring is {most:,}. {_INSTEAD}"
            )


def _free_memory_bytes() -> int:
    """What the system has free, within a container's limit and `ulimit -v`."""
    psutil = require("psutil", "measure")
    process = psutil.Process()
    held = process.memory_info()
    free = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError):
        free.append(int(_CGROUP_LIMIT.read_text()) - held.rss)
    if hasattr(process, "rlimit") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free.append(cap - held.vms)
    return max(int(min(free)), 0)


def resident_bytes() -> int:
    return int(require("psutil", "measure").Process().memory_info().rss)


def release_free_memory() -> None:
    """Otherwise a session reuses what earlier work has freed, and seems to need nothing."""
    gc.collect()
    with suppress(AttributeError, OSError, TypeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
