"""The ledger of a finished run, as arrays with an entry a request or an entry an execution."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from costmodel.serving.triton.ledger import EXECUTION_COLUMNS, Fate, Ledger
from costmodel.serving.triton.server import Server
from costmodel.serving.workloads import Traffic

Floats = NDArray[np.float64]
PHASES = ("compute_input", "compute_infer", "compute_output")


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


def records_of(server: Server, traffic: Traffic, ledger: Ledger) -> Records:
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
    is_looked_up = (fate != Fate.TOO_LARGE) & server.caches
    cache_s = (
        is_looked_up * float(server.settings.cache_lookup_s) + is_miss * server.settings.cache_insertion_s
    )
    return Records(
        traffic, executions, fate, batch_id, queue_s, cache_s, is_miss, answer_s - send_s + cache_s
    )


def _executions(ledger: Ledger) -> dict[str, Floats]:
    rows = np.asarray(ledger.executions).reshape(-1, len(EXECUTION_COLUMNS))
    columns = dict(zip(EXECUTION_COLUMNS, rows.T, strict=True))
    marks = [columns[name] for name in ("start_s", "input_end_s", "infer_end_s", "end_s")]
    return columns | dict(zip(PHASES, np.diff(marks, axis=0), strict=True))
