"""The typed reasons why a node's cost is marked inaccurate."""

from enum import StrEnum
from typing import NamedTuple


class Reason(StrEnum):
    NO_RULE = "no rule"
    NO_GRADIENT_RULE = "no gradient rule"
    UNBOUND_DIMENSION = "unbound dimension"
    DATA_DEPENDENT_SIZE = "size depends on data"
    UNKNOWN_SHAPE = "unknown shape"
    UNKNOWN_BRANCH = "unknown branch"
    UNKNOWN_TRIP_COUNT = "unknown trip count"
    UNSUPPORTED_DTYPE = "unsupported dtype"
    CANNOT_RUN = "cannot run"
    APPROXIMATE_WORK = "approximate work"


#: These leave a size open, so that the true time may be any multiple of the estimate.
GUESSED_SIZES = frozenset(
    {Reason.UNBOUND_DIMENSION, Reason.DATA_DEPENDENT_SIZE, Reason.UNKNOWN_SHAPE, Reason.UNKNOWN_TRIP_COUNT}
)


class Caveat(NamedTuple):
    """One cause of doubt: what was assumed, and the argument that settles it."""

    reason: Reason
    detail: str
    fix: str

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}; fix: {self.fix}"
