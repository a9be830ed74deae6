"""Plan: what `plan` returns."""

import math
import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from costmodel.common.errors import OptionError, suggest
from costmodel.common.files import PathLike, write_text
from costmodel.common.rendering import render
from costmodel.serving.triton.config import ModelConfig
from costmodel.serving.triton.fleet_search import Trial
from costmodel.serving.triton.simulation_result import Simulation, json_ready

if TYPE_CHECKING:
    import pandas as pd

_COUNTS = ("devices", "servers", "max_batch_size", "instances", "devices_if_slow")


class PlanRow(NamedTuple):
    """One kind of device. Where it misses the goal, the figures are those of its nearest try."""

    device: str
    meets: bool = False
    devices: int | None = None
    servers: int | None = None
    max_batch_size: int | None = None
    queue_delay_s: float = math.nan
    instances: int | None = None
    p50_s: float = math.nan
    p99_s: float = math.nan
    load: float = math.nan
    mean_batch_size: float = math.nan
    cost_per_hour: float = math.nan
    #: With these settings, if batches take as long as the top of the estimate's interval.
    devices_if_slow: int | None = None
    inaccurate_share: float = math.nan
    #: The runtime and precision.
    conditions: str = ""
    problem: str = ""


class Candidate(NamedTuple):
    row: PlanRow
    #: None where the device cannot load the model.
    simulation: Simulation | None = None
    trials: tuple[Trial, ...] = ()
    notes: tuple[str, ...] = ()


class Plan:
    """The candidates, best first: those that meet the goal by cost or by count, then the rest by p99."""

    def __init__(self, rate: float, p99_s: float, candidates: Iterable[Candidate], by_cost: bool) -> None:
        self.rate = rate
        self.p99_s = p99_s
        self.by_cost = by_cost
        self._candidates = sorted(candidates, key=lambda candidate: _rank(candidate.row))
        self.rows = [candidate.row for candidate in self._candidates]
        #: None where nothing meets the goal.
        self.best = self.rows[0] if self.rows[0].meets else None
        self.inaccurate_nodes = {
            name: reasons
            for candidate in reversed(self._candidates)
            if candidate.simulation
            for name, reasons in candidate.simulation.inaccurate_nodes.items()
        }
        notes = [note for candidate in self._candidates for note in candidate.notes]
        if unpriced := [row.device for row in self.rows if row.meets and math.isnan(row.cost_per_hour)]:
            notes += [f"No price is given for {', '.join(unpriced)}: ranked last."] * by_cost
        self.notes = list(dict.fromkeys(notes))

    @cached_property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        table = pd.DataFrame(self.rows)
        return table.astype({name: "Int64" for name in _COUNTS if table[name].isna().any()})

    @cached_property
    def trials(self) -> "pd.DataFrame":
        """Every setting that was simulated. One that is not `confirmed` had a single short run."""
        import pandas as pd

        return pd.DataFrame(
            {"device": candidate.row.device, "devices": fleet.devices, **choice._asdict()}
            | dict(zip(Trial._fields[2:], figures, strict=True))
            for candidate in self._candidates
            for choice, fleet, *figures in candidate.trials
        )

    def simulation(self, device: str | None = None) -> Simulation:
        """One server of a row under its share of the traffic. Without `device`, the winner's."""
        if device is None and self.best is None:
            raise OptionError(
                f"No device meets a p99 of {self.p99_s:g} s at {self.rate:g} requests/s. "
                f"To take the nearest all the same, name its device: {self.rows[0].device!r}."
            )
        by_name = {candidate.row.device: candidate for candidate in self._candidates}
        candidate = by_name.get(self.rows[0].device if device is None else device)
        if candidate is None:
            raise OptionError(f"The plan has no device {device!r}. {suggest(device, by_name)}")
        if candidate.simulation is None:
            raise OptionError(candidate.row.problem)
        return candidate.simulation

    def config(self, device: str | None = None) -> ModelConfig:
        """The config of each of a row's servers. Without `device`, the winner's."""
        return self.simulation(device).config

    def write_config(self, path: PathLike, device: str | None = None) -> Path:
        """Write `config(device)` to a file, or as config.pbtxt into a folder."""
        config = self.config(device)
        row = next(row for row in self.rows if device in (None, row.device))
        text = render("text.serving.config_header", self, row) + config.to_pbtxt()
        return write_text(Path(path, "config.pbtxt") if os.path.isdir(path) else path, text)

    def to_dict(self) -> dict[str, Any]:
        return {
            "rate": self.rate,
            "p99_s": self.p99_s,
            "best": self.best and json_ready(self.best._asdict()),
            "table": [json_ready(row._asdict()) for row in self.rows],
            "inaccurate_nodes": self.inaccurate_nodes,
            "notes": self.notes,
        }

    def __str__(self) -> str:
        return render("text.serving.plan_text", self)

    __repr__ = __str__


def _rank(row: PlanRow) -> tuple[float, ...]:
    if row.devices is None:
        return (2,)
    if not row.meets:
        return 1, row.p99_s, row.devices
    return 0, math.inf if math.isnan(row.cost_per_hour) else row.cost_per_hour, row.devices, row.p99_s
