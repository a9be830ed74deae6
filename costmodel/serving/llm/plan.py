"""What plan_llm() found: its table, its frontier and its command."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any

from costmodel.common.errors import OptionError
from costmodel.common.json_tables import to_records
from costmodel.common.rendering import Reported, render
from costmodel.common.units import seconds
from costmodel.serving.llm import launch
from costmodel.serving.llm.fleet import Fleet, Goal
from costmodel.serving.llm.replica import Replica, Texts
from costmodel.zoo.architecture import Decoder

if TYPE_CHECKING:
    import pandas as pd

_SETTINGS = ["device", "runtime", "quantization", "tp", "pp", "ep"]
_SIZES = ["replicas", "devices", "max_batched_tokens", "max_sequences"]
_COSTS = ["cost_per_hour", "cost_per_million_tokens"]
_COLUMNS = [*_SETTINGS, *_SIZES, *_COSTS, "time_to_first_token_s", "time_per_token_s", "load"]
_FRONTIER = [*_SETTINGS, "running", "tokens_per_s_a_user", "tokens_per_s_a_device", "cost_per_million_tokens"]


@dataclass(eq=False, repr=False)
class LlmPlan(Reported):
    """The deployments that meet the limits, the cheapest first. See docs/language-models.md."""

    _model: Decoder
    _checkpoint: str | None
    _goal: Goal
    _texts: Texts
    _prices: Mapping[str, float]
    _fleets: list[Fleet] = field(default_factory=list)
    #: All that fit in memory.
    _replicas: list[Replica] = field(default_factory=list)
    _rejected: list[dict[str, Any]] = field(default_factory=list)

    @cached_property
    def _ranked(self) -> list[Fleet]:
        """Of equal cost, first the one that leaves the weights as they are, and then the quicker."""

        def merit(fleet: Fleet) -> tuple[float, ...]:
            deployment = fleet.replica.deployment
            price, is_changed = (
                self._price(fleet.replica),
                deployment.precision.format != self._model.stored.format,
            )
            return (
                inf if price is None else price * fleet.devices,
                fleet.devices,
                is_changed,
                fleet.time_per_token_s,
            )

        return sorted(self._fleets, key=merit)

    def _price(self, replica: Replica) -> float | None:
        return self._prices.get(replica.deployment.device.name)

    @cached_property
    def table(self) -> pd.DataFrame:
        """Its two times are at the percentile."""
        import pandas as pd

        rows, tokens_per_s = [], self._goal.rate * self._texts.generate
        for fleet in self._ranked:
            replica, price = fleet.replica, self._price(fleet.replica)
            hourly = float("nan") if price is None else price * fleet.devices
            sizes = (fleet.replicas, fleet.devices, replica.limits.batched_tokens, replica.max_sequences)
            load = self._goal.rate / fleet.replicas / replica.capacity_per_s
            rows.append(
                [*_settings(replica), *sizes, hourly, _per_million(hourly, tokens_per_s), *fleet[2:], load]
            )
        return pd.DataFrame(rows, columns=_COLUMNS)

    @cached_property
    def rejected(self) -> pd.DataFrame:
        """What was tried and does not meet the limits, with the reason."""
        import pandas as pd

        return pd.DataFrame(self._rejected, columns=[*_SETTINGS, "why"])

    @cached_property
    def frontier(self) -> pd.DataFrame:
        """The loads at which nothing else gives a user more tokens a second for less, whatever the limits.

        These are means, of a replica that always has `running` requests.
        """
        import pandas as pd

        points = [point for replica in self._replicas for point in self._operating_points(replica)]
        kept, least = [], inf
        for cost, row in sorted(points, key=lambda point: (-point[1][-3], point[0])):
            if cost < least:
                kept.append(row)
                least = cost
        return pd.DataFrame(kept, columns=_FRONTIER)

    def _operating_points(self, replica: Replica) -> Iterator[tuple[float, list[Any]]]:
        price, most = self._price(replica), replica.most_running
        if price is None and self._prices:
            return
        for running in sorted({min(4**power, most) for power in range(most.bit_length())} | {most}):
            each = (
                replica.requests_per_s(running) * self._texts.generate / replica.deployment.parallel.devices
            )
            cost = float("nan") if price is None else _per_million(price, each)
            row = [
                *_settings(replica),
                running * replica.servers,
                1 / replica.steady_step_s(running),
                each,
                cost,
            ]
            yield 1 / each if price is None else cost, row

    def command(self, row: int = 0, model: str | None = None) -> str:
        """The line that starts a replica of a row of `table`. `model` is a checkpoint's name or folder."""
        if not self._ranked:
            raise OptionError("No deployment meets the limits, so there is no command. `rejected` says why.")
        if row not in range(len(self._ranked)):
            raise OptionError(f"The table has the rows 0 to {len(self._ranked) - 1}, not {row!r:.60}.")
        replica = self._ranked[row].replica
        if launch.needs_another_checkpoint(replica):
            usual = f"MODEL-{(replica.deployment.quantization or '16-bit').upper()}"
        else:
            usual = self._checkpoint or "MODEL"
        return launch.command(replica, usual if model is None else os.fspath(model))

    @cached_property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(self._notes()))

    def _notes(self) -> Iterator[str]:
        unpriced = sorted({f.replica.deployment.device.name for f in self._fleets} - self._prices.keys())
        if unpriced and self._prices:
            yield f"There is no price for {', '.join(unpriced)}, so those rows come last."
        elif unpriced:
            yield "No prices were given, so the fewest devices come first."
        if not self._ranked:
            return
        fleet = self._ranked[0]
        deployment = fleet.replica.deployment
        if deployment.precision.format != self._model.stored.format:
            yield f"The plan has weights in {deployment.quantization or '16 bits'}: check its answers."
        yield from launch.left_to_do(fleet.replica)
        band = deployment.interval("time_per_token", fleet.time_per_token_s)
        if band and band[1] > self._goal.time_per_token_s:
            yield f"A token may take up to {seconds(band[1])}, which is past the limit. Measure it first."
        yield from fleet.replica.notes()
        yield from deployment.marks([deployment.step(1, 1, round(self._texts.context))])

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready. A table is a list of rows."""
        texts = self._texts
        asked = {
            "name": self._model.family,
            **self._goal._asdict(),
            "prompt": texts.prompt,
            "generate": texts.generate,
        }
        tables = {name: to_records(getattr(self, name)) for name in ("table", "frontier", "rejected")}
        rest = {"command": self.command() if self._ranked else None, "notes": self.notes}
        return asked | {"cached_share": texts.cached_share} | tables | rest

    def __str__(self) -> str:
        return render("text.llm.plan_text", self)

    def __repr__(self) -> str:
        return f"<LlmPlan of {self._model.family}: {len(self._fleets)} deployment(s) meet the limits>"


def _settings(replica: Replica) -> list[Any]:
    deployment, parallel = replica.deployment, replica.deployment.parallel
    return [
        deployment.device.name,
        deployment.runtime,
        deployment.quantization,
        parallel.tp,
        parallel.pp,
        parallel.ep,
    ]


def _per_million(cost_per_hour: float, tokens_per_s: float) -> float:
    return cost_per_hour / 3600 / tokens_per_s * 1e6
