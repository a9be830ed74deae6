"""What happened to each request and each execution: written down during a run, and as arrays after it."""

from array import array
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from costmodel.serving.workloads import Arrivals, Floats, Traffic

PHASES = ("compute_input", "compute_infer", "compute_output")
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
    """Append-only columns; `records_of` turns them into arrays."""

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


@dataclass(frozen=True)
class Records:
    traffic: Traffic
    executions: dict[str, Floats]  # EXECUTION_COLUMNS, and the seconds of each of PHASES
    fate: NDArray[np.int8]
    batch_id: NDArray[np.int64]  # -1 where the request never ran
    queue_s: Floats
    cache_s: Floats
    is_cache_miss: NDArray[np.bool_]
    server_s: Floats  # from entry to answer, without the request overhead

    @property
    def is_ok(self) -> NDArray[np.bool_]:
        return self.fate <= Fate.CACHE_HIT

    def durations(self) -> dict[str, Floats]:
        """For each of Triton's statistics, the seconds that every request counted in it adds."""
        batch_of_executed = self.batch_id[self.batch_id >= 0]
        return {
            "success": self.server_s[self.is_ok],
            "fail": self.server_s[self.fate == Fate.TIMEOUT],
            "queue": self.queue_s[self.is_ok],
            **{phase: self.executions[phase][batch_of_executed] for phase in PHASES},
            "cache_hit": self.cache_s[self.fate == Fate.CACHE_HIT],
            "cache_miss": self.cache_s[self.is_cache_miss],
        }


def records_of(traffic: Traffic, ledger: Ledger, cache_lookup_s: float, cache_insertion_s: float) -> Records:
    count, send_s = len(traffic), np.asarray(traffic.send_s)
    executions = _executions(ledger)
    members = np.asarray(ledger.members)
    batch_of_member = np.repeat(np.arange(len(executions["requests"])), executions["requests"].astype(int))
    others, fates, ended_s = np.asarray(ledger.others).reshape(-1, 3).T

    batch_id, fate = np.full(count, -1), np.zeros(count, np.int8)
    batch_id[members] = batch_of_member
    fate[others.astype(int)] = fates
    answer_s, queue_s = np.full(count, np.nan), np.where(fate <= Fate.CACHE_HIT, 0.0, np.nan)
    answer_s[members] = executions["answer_s"][batch_of_member]
    answer_s[others.astype(int)] = ended_s
    queue_s[members] = executions["start_s"][batch_of_member] - send_s[members]

    is_miss = np.zeros(count, bool)
    is_miss[np.asarray(ledger.cache_misses)] = True
    cache_s = (fate != Fate.TOO_LARGE) * float(cache_lookup_s) + is_miss * cache_insertion_s
    return Records(
        traffic, executions, fate, batch_id, queue_s, cache_s, is_miss, answer_s - send_s + cache_s
    )


def _executions(ledger: Ledger) -> dict[str, Floats]:
    rows = np.asarray(ledger.executions).reshape(-1, len(EXECUTION_COLUMNS))
    columns = dict(zip(EXECUTION_COLUMNS, rows.T, strict=True))
    marks = [columns[name] for name in ("start_s", "input_end_s", "infer_end_s", "end_s")]
    return columns | dict(zip(PHASES, np.diff(marks, axis=0), strict=True))
