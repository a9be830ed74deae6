"""plan_llm(): the cheapest deployment of a language model that meets two limits on latency."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from costmodel.common.errors import GraphError, OptionError, check_choice
from costmodel.common.json_tables import to_records
from costmodel.common.progress import progress_bar
from costmodel.common.rendering import Reported, render
from costmodel.estimator.deployment import Deployment, LlmOptions
from costmodel.hardware import catalog
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.parallel import Parallel
from costmodel.hardware.prices import hourly_prices
from costmodel.hardware.spec import Device
from costmodel.runtimes.engines.lowering import arithmetic_of
from costmodel.runtimes.engines.settings import DEFAULT_ENGINE, ENGINES
from costmodel.serving.checks import number, seconds
from costmodel.serving.llm import launch
from costmodel.serving.llm.fleet import Fleet, Goal, smallest_fleet, too_slow_alone
from costmodel.serving.llm.replica import Lengths, Replica, Texts
from costmodel.zoo.architecture import Decoder, Experts
from costmodel.zoo.decoder_config import HUB, ConfigLike, read_config

if TYPE_CHECKING:
    import pandas as pd

_NODE = 8
#: A layout with more devices than the best so far is listed while it needs at most so many times as many.
_WORTH_LISTING = 2
_SETTINGS = ["device", "runtime", "quantization", "tp", "pp", "ep"]
_COLUMNS = [
    *_SETTINGS,
    *(
        "replicas",
        "devices",
        "max_batched_tokens",
        "max_sequences",
        "cost_per_hour",
        "cost_per_million_tokens",
    ),
    *("time_to_first_token_s", "time_per_token_s", "load"),
]
_FRONTIER = [*_SETTINGS, "running", "tokens_per_s_a_user", "tokens_per_s_a_device", "cost_per_million_tokens"]


class Choice(NamedTuple):
    """What is settled before the layout."""

    device: Device
    runtime: str
    quantization: str | None


def plan_llm(
    config: ConfigLike,
    devices: DeviceLike | Iterable[DeviceLike],
    *,
    rate: float,
    ttft_s: float,
    time_per_token_s: float,
    prompt: Lengths = 512,
    generate: Lengths = 128,
    prices: Mapping[str, float] | None = None,
    percentile: float = 95.0,
    quantizations: Iterable[str | None] | None = None,
    runtimes: Iterable[str] | None = None,
    max_sequences: int | None = None,
    cached_share: float = 0.0,
    progress: bool | None = None,
    **options: Unpack[LlmOptions],
) -> LlmPlan:
    """For `rate` random requests a second, of which `percentile` percent must meet each limit.

    `prices` are for one device an hour; without them, the fewest devices win. `quantizations` defaults to the
    checkpoint's own and float8. `options` are those of `simulate_llm`, and what they give is not searched.
    """
    if number("percentile", percentile) > 100:
        raise OptionError(f"percentile must lie between 0 and 100, not {percentile!r}.")
    limits = (
        seconds(*named, may_be_zero=False)
        for named in (("ttft_s", ttft_s), ("time_per_token_s", time_per_token_s))
    )
    goal = Goal(number("rate", rate), next(limits), next(limits), float(percentile))
    if options.get("batch") is not None or options.get("price") is not None:
        raise OptionError("A plan takes prices in place of price, and its engine makes the batches.")
    if (parallel := options.get("parallel")) and getattr(parallel, "dp", 1) > 1:
        raise OptionError("A plan chooses the number of replicas, so give parallel without dp.")
    specs = {spec.name: spec for spec in map(catalog.device, _several("devices", devices))}
    model, texts = read_config(config), Texts.drawn(prompt, generate, cached_share)
    engines = _several("runtimes", _one_or_several(options, "runtime", runtimes) or DEFAULT_ENGINE)
    named = _one_or_several(options, "quantization", quantizations)
    is_free = named is None and not any(options.get(name) for name in ("dtype", "weight_dtype"))
    choices = [
        Choice(spec, check_choice("engine", runtime, ENGINES), quantization)
        for spec in specs.values()
        for runtime in engines
        for quantization in (
            _usual_quantizations(model, spec) if is_free else _several("quantizations", named)
        )
    ]
    plan = LlmPlan(
        model, _checkpoint(config), goal, texts, hourly_prices(prices, specs) if prices is not None else {}
    )
    with progress_bar("plan", len(choices), progress) as advance:
        for choice in dict.fromkeys(choices):
            _search(plan, choice, max_sequences, options)
            advance()
    return plan


def _several(name: str, given: Any) -> list[Any]:
    is_one = given is None or isinstance(given, str | os.PathLike | Device) or not isinstance(given, Iterable)
    if not (found := [given] if is_one else list(given)):
        raise OptionError(f"{name} is empty. Name at least one.")
    return found


def _one_or_several(options: Mapping[str, Any], name: str, several: Any) -> Any:
    if several is not None and options.get(name) is not None:
        raise OptionError(f"Give {name} or {name}s, not both.")
    return options.get(name) if several is None else several


def _usual_quantizations(model: Decoder, device: Device) -> list[str | None]:
    """Float8 needs no calibration and costs little quality. Fewer bits are the user's decision."""
    return [None, "fp8"] if model.stored.format is None and arithmetic_of(device).float8 else [None]


def _checkpoint(config: ConfigLike) -> str | None:
    """What an engine would load, where the config came with its checkpoint."""
    if not isinstance(config, str | os.PathLike):
        return None
    path = os.fspath(config)
    if path.startswith(HUB) or os.path.isdir(path):
        return path.removeprefix(HUB)
    return os.path.dirname(path) or None if os.path.basename(path) == "config.json" else None


def _layouts(model: Decoder) -> Iterator[Parallel]:
    """By their number of devices. Tensors are split inside a node, and a pipeline joins nodes."""
    experts = [part.count for part in model.parts() if isinstance(part, Experts)]
    for tp in (1, 2, 4, _NODE):
        yield Parallel(tp=tp)
        if tp > 1 and experts and not any(count % tp for count in experts):
            yield Parallel(tp=tp, ep=tp)
        if tp < _NODE and len(model.layers) > 1:
            yield Parallel(tp=tp, pp=2)
    yield from (Parallel(tp=_NODE, pp=stages) for stages in (2, 4) if stages <= len(model.layers))


def _search(plan: LlmPlan, choice: Choice, max_sequences: int | None, options: LlmOptions) -> None:
    device, runtime, quantization = choice
    settings = {"device": device.name, "runtime": runtime, "quantization": quantization}
    if not ENGINES[runtime].runs_on(device):
        plan._rejected.append(settings | {"why": f"{runtime} does not run on it"})
        return
    fewest, fitting = inf, inf
    for parallel in [given] if (given := options.get("parallel")) else _layouts(plan._model):
        # A pipeline makes no token sooner, so it is for the weights that need it, and for slow links.
        if parallel.pp > 1 and fitting < parallel.devices and (device.link_gb_s or parallel.devices > fewest):
            continue
        row = settings | {"tp": parallel.tp, "pp": parallel.pp, "ep": parallel.ep}
        chosen = {**options, "parallel": parallel, "runtime": runtime, "quantization": quantization}
        try:
            replica = Replica(Deployment(plan._model, device, chosen), plan._texts, max_sequences)
        except GraphError as error:
            plan._rejected.append(row | {"why": str(error).rstrip(".")})
            continue
        row["quantization"] = replica.deployment.quantization
        if not (why := replica.shortfall):
            fitting = min(fitting, parallel.devices)
            plan._replicas.append(replica)
            why = too_slow_alone(replica, plan._goal)
        if not why and (fleet := smallest_fleet(replica, plan._goal, fewest * _WORTH_LISTING)):
            plan._fleets.append(fleet)
            fewest = min(fewest, fleet.devices)
        else:
            why = why or ("it needs far more devices" if fewest < inf else "any load takes it past a limit")
            plan._rejected.append(row | {"why": why})


@dataclass(eq=False, repr=False)
class LlmPlan(Reported):
    """The deployments that meet the limits, the cheapest first. docs/llm.md describes the columns."""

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
            sizes = (fleet.replicas, fleet.devices, *replica.limits[:2])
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
        if unpriced:
            yield (
                f"{', '.join(unpriced)} has no price, so it comes last."
                if self._prices
                else ("No prices were given, so the fewest devices come first.")
            )
        if not self._ranked:
            return
        fleet = self._ranked[0]
        deployment = fleet.replica.deployment
        if deployment.precision.format != self._model.stored.format:
            yield (
                f"The plan changes the weights to {deployment.quantization or '16 bits'}: check "
                "the answers' quality."
            )
        if launch.needs_another_checkpoint(fleet.replica):
            yield (
                f"{deployment.runtime} needs a checkpoint that is stored that way. Put its name "
                "in the command."
            )
        if deployment.parallel.devices > _NODE:
            yield "A replica spans several nodes, which the engine must first be told to join."
        if (band := deployment.interval("time_per_token", 1.0)) and band[
            1
        ] * fleet.time_per_token_s > self._goal[2]:
            yield (
                f"The time a token may be {band[1] - 1:.0%} longer, which would pass its limit. "
                "Measure it first."
            )
        yield from deployment.notes(self._texts.longest)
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
