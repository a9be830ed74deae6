"""From the several runs in a file to one Profile."""

from pathlib import Path
from statistics import median
from typing import Any

from costmodel.common.errors import OptionError
from costmodel.profiles.kernel_times import Run, kernel_table, typical_run
from costmodel.profiles.profile import Profile


def profile_name(file: Path) -> str:
    return Path(file.name.removesuffix(".gz")).stem.removesuffix(".profile").removesuffix(".pt.trace")


def profile_of_runs(
    file: Path, runs: list[Run], warmup: int | None, notes: tuple[str, ...] = (), **facts: Any
) -> Profile:
    """Medians over the runs after the warm-up, which is the first run of several unless told otherwise."""
    dropped = min(1, len(runs) - 1) if warmup is None else warmup
    kept = runs[dropped:]
    if not kept:
        raise OptionError(f"warmup={warmup} leaves none of the {len(runs)} runs in {file}. Lower it.")
    if len(runs) > 1:
        notes += (f"Times are medians over {len(kept)} of {len(runs)} runs; {dropped} left out as warm-up.",)
    if len({len(run.kernels) for run in kept}) > 1:
        notes += ("The runs differ in their kernels; the table lists those of a typical one.",)
    times = tuple(run.time_s for run in kept if run.time_s is not None)
    return Profile(
        name=profile_name(file),
        kernels=kernel_table(typical_run([run.kernels for run in kept], median)),
        latency_s=median(times) if times else None,
        run_times_s=times,
        notes=notes,
        **facts,
    )
