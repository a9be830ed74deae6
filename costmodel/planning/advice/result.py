"""Advice: what `advise` returns."""

from __future__ import annotations

from dataclasses import dataclass, is_dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from costmodel.common.json_tables import json_ready
from costmodel.common.rendering import Reported, render
from costmodel.estimator.peak_tensors import PeakTensor, peak_tensors
from costmodel.estimator.result import Estimate

if TYPE_CHECKING:
    import pandas as pd

_MOST_TENSORS = 25


class AdviceRow(NamedTuple):
    change: str
    #: All the options of the changed run: `estimate(graph, device, **options)` gives its figures.
    options: dict[str, Any]
    latency_s: float
    #: For each inference, where the batch differs.
    speedup: float
    peak_memory_bytes: int
    why: str
    kind: str
    #: What it asks for or risks, if anything.
    caution: str
    fits: bool | None
    inaccurate_share: float
    nodes: tuple[str, ...]


@dataclass(eq=False, repr=False)
class Advice(Reported):
    """The changes that gain something, the largest gain first."""

    #: The model as it is.
    estimate: Estimate
    options: dict[str, Any]
    rows: list[AdviceRow]
    #: How many changes were estimated.
    tried: int
    notes: tuple[str, ...]

    @cached_property
    def table(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.rows, columns=list(AdviceRow._fields))

    @cached_property
    def peak_tensors(self) -> pd.DataFrame:
        """What is in memory at the peak, besides the weights, the largest first."""
        import pandas as pd

        return pd.DataFrame(peak_tensors(self.estimate), columns=list(PeakTensor._fields))

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready. Of `estimate` it holds the headline figures."""
        estimate = self.estimate
        figures = (
            "name",
            "device_name",
            "latency_s",
            "interval_s",
            "peak_memory_bytes",
            "fits",
            "bottleneck",
        )
        data: dict[str, Any] = json_ready(
            {name: getattr(estimate, name) for name in figures}
            | {
                "conditions": render("text.estimate.conditions", estimate),
                "warnings": render("text.advice.warning_lines", estimate).splitlines(),
                "options": _plain(self.options),
                "tried": self.tried,
                "notes": self.notes,
                "table": [row._asdict() | {"options": _plain(row.options)} for row in self.rows],
                "peak_tensors": [row._asdict() for row in peak_tensors(estimate)[:_MOST_TENSORS]],
            }
        )
        return data

    def __str__(self) -> str:
        return render("text.advice.advice_text", self)

    __repr__ = __str__


def _plain(value: Any) -> Any:
    """An option may hold arrays and functions, which JSON cannot."""
    if is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    return value if isinstance(value, str | int | float | None) else str(value)
