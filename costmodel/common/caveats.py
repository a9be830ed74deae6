"""The typed reasons why a node's cost is marked inaccurate."""

from enum import StrEnum
from typing import NamedTuple


class Reason(StrEnum):
    NO_RULE = "no rule"
    UNBOUND_DIMENSION = "unbound dimension"
    DATA_DEPENDENT_SIZE = "size depends on data"
    UNKNOWN_SHAPE = "unknown shape"
    UNKNOWN_BRANCH = "unknown branch"
    UNKNOWN_TRIP_COUNT = "unknown trip count"
    UNSUPPORTED_DTYPE = "unsupported dtype"
    APPROXIMATE_WORK = "approximate work"


class Caveat(NamedTuple):
    """One cause of doubt: what was assumed, and the argument that settles it."""

    reason: Reason
    detail: str
    fix: str

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}; fix: {self.fix}"
