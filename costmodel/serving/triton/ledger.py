"""What happened to each request and each execution, as the simulation writes it down."""

from array import array
from enum import IntEnum

from costmodel.serving.workloads import Arrivals

EXECUTION_COLUMNS = (
    "requests",
    "batch_size",
    "instance",
    "start_s",
    "input_end_s",
    "infer_end_s",
    "end_s",
    "answer_s",
)


class Fate(IntEnum):
    EXECUTED = 0
    CACHE_HIT = 1
    TIMEOUT = 2
    QUEUE_FULL = 3
    TOO_LARGE = 4


class Ledger:
    """Append-only columns; `records.py` turns them into tables."""

    def __init__(self, arrivals: Arrivals, preserves_order: bool) -> None:
        self._arrivals = arrivals
        self._preserves_order = preserves_order
        self._last_answer_s = 0.0
        self.members = array("q")  # the requests of every execution, one execution after another
        self.executions = array("d")  # rows of EXECUTION_COLUMNS
        self.others = array("d")  # rows of request, fate, time
        self.cache_misses = array("q")

    def executed(
        self, requests: list[int], samples: int, instance: int, times: tuple[float, float, float, float]
    ) -> None:
        """`times` are the start, and the ends of the input copy, the inference and the output copy."""
        answer_s = self._in_order(times[3]) if self._preserves_order else times[3]
        self.members.extend(requests)
        self.executions.extend((len(requests), samples, instance, *times, answer_s))
        self._arrivals.answered(answer_s, len(requests))

    def ended(self, request: int, fate: Fate, now: float) -> None:
        """A request that is answered without an execution."""
        answer_s = self._in_order(now) if self._preserves_order and fate == Fate.CACHE_HIT else now
        self.others.extend((request, fate, answer_s))
        self._arrivals.answered(answer_s, 1, refused=fate != Fate.CACHE_HIT)

    def _in_order(self, ready_s: float) -> float:
        self._last_answer_s = max(self._last_answer_s, ready_s)
        return self._last_answer_s
