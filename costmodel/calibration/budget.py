"""What calibrating a CPU and a card share: the time allowed, progress, warnings and the place to save."""

from collections.abc import Callable
from time import perf_counter

from costmodel.common.errors import FileError, OptionError
from costmodel.hardware.catalog import host_spec_path

#: Told the share that is done, and what is being done.
Progress = Callable[[float, str], None]

DEFAULT_BUDGET_S = 80.0
_SHORTEST_S, _LONGEST_S = 1.0, 3600.0


class CalibrationWarning(UserWarning):
    """The calibration is less exact than it could be."""


class Budget:
    """A clock that starts when it is made."""

    def __init__(self, budget_s: float, progress: Progress | None = None) -> None:
        if not isinstance(budget_s, int | float) or not _SHORTEST_S <= budget_s <= _LONGEST_S:
            raise OptionError(
                f"budget_s must be from {_SHORTEST_S:g} to {_LONGEST_S:g} seconds, not {budget_s!r}."
            )
        self.total_s, self._progress, self._start = budget_s, progress, perf_counter()

    def spent(self, doing: str) -> float:
        """The share that has passed, which is also reported as progress."""
        share = (perf_counter() - self._start) / self.total_s
        if self._progress:
            self._progress(min(share, 1.0), doing)
        return share

    def finish(self) -> None:
        if self._progress:
            self._progress(1.0, "Done")


def make_folder(kind: str) -> None:
    """Before the measuring, so that a minute's work is not lost to a path."""
    path = host_spec_path(kind)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"Cannot save the calibration as {path}: {error.strerror}.") from error
    if path.is_dir():
        raise FileError(f"Cannot save the calibration as {path}: it is a folder. Move it away.")
