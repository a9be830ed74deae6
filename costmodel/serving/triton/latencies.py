"""What clients see of a run, whether of one model or of an ensemble."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from costmodel.common.errors import OptionError
from costmodel.common.rendering import Reported
from costmodel.serving.checks import number
from costmodel.serving.triton.records import Fate
from costmodel.serving.workloads import Floats, Schedule, Traffic

if TYPE_CHECKING:
    import pandas as pd

OUTCOME_OF_FATE = np.array(["ok", "ok", "timeout", "queue_full", "too_large"], object)
_NEAR_CAPACITY = 0.9
_FEW_ANSWERS = 500


class Latencies(Reported):
    """Latencies are of the requests that succeed."""

    #: None for clients that wait for their answers.
    _schedule: Schedule | None
    capacity_per_s: float

    def _summarise(self, traffic: Traffic, latency_s: Floats, fate: NDArray[np.int8]) -> None:
        self._send_s, self._latency_s, self._fate = np.asarray(traffic.send_s), latency_s, fate
        self._ok_latency_s = latency_s[fate <= Fate.CACHE_HIT]
        self.duration_s = float((self._send_s + latency_s).max() - self._send_s[0])
        self.mean_s = mean_of(self._ok_latency_s)
        self.p50_s, self.p95_s, self.p99_s = (self.percentile_s(percent) for percent in (50, 95, 99))
        self.throughput_per_s = self._per_second(len(self._ok_latency_s))

    def percentile_s(self, percent: float) -> float:
        if number("percent", percent, may_be_zero=True) > 100:
            raise OptionError(f"percent must lie between 0 and 100, not {percent!r}.")
        return float(np.percentile(self._ok_latency_s, percent)) if len(self._ok_latency_s) else math.nan

    @cached_property
    def outcomes(self) -> dict[str, int]:
        counts = dict.fromkeys(OUTCOME_OF_FATE, 0)
        for outcome, count in zip(OUTCOME_OF_FATE, np.bincount(self._fate), strict=False):
            counts[outcome] += int(count)
        return counts

    @cached_property
    def load(self) -> float | None:
        """The offered rate over `capacity_per_s`; None for clients that wait, or for one instant's burst."""
        if self._schedule is None or not self._schedule.span_s:
            return None
        return len(self._send_s) / self._schedule.span_s / self.capacity_per_s

    @property
    def past_capacity(self) -> bool:
        return self.load is not None and self.load > 1

    def _request_frame(self, traffic: Traffic, more: Mapping[str, Any]) -> pd.DataFrame:
        import pandas as pd

        columns = {
            "send_s": self._send_s + traffic.origin_s,
            "batch_size": np.asarray(traffic.size),
            "priority": np.asarray(traffic.priority),
            "latency_s": self._latency_s,
            **more,
        }
        if self._schedule is not None and self._schedule.rows is not None:
            order = np.argsort(self._schedule.rows)
            columns = {name: column[order] for name, column in columns.items()}
        return pd.DataFrame(columns)

    def _per_second(self, amount: float) -> float:
        return float(amount) / self.duration_s if self.duration_s else math.nan

    def _load_notes(self) -> list[str]:
        notes, outcomes, load = [], self.outcomes, self.load or 0.0
        if self.past_capacity:
            effect = (
                "The excess is turned away, and the latencies are those of the rest."
                if outcomes["timeout"] or outcomes["queue_full"]
                else "The queue grows for as long as this lasts, so the latencies depend on the run's length."
            )
            notes.append(
                f"The load is past capacity: {load * self.capacity_per_s:.4g} requests/s arrive and at most "
                f"{self.capacity_per_s:.4g}/s can be served. {effect}"
            )
        elif load > _NEAR_CAPACITY:
            notes.append(f"At {load:.0%} load, latency varies widely between runs: try more seeds or time.")
        if outcomes["too_large"]:
            notes.append(f"{outcomes['too_large']:,} requests exceed max_batch_size and are refused.")
        if 0 < outcomes["ok"] < _FEW_ANSWERS:
            notes.append(f"The percentiles rest on only {outcomes['ok']} answers.")
        return notes


def mean_of(values: Floats) -> float:
    return float(values.mean()) if len(values) else math.nan
