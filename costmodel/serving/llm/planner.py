"""plan_llm(): the cheapest deployment of a language model that meets two limits on latency."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from math import inf
from typing import Any, NamedTuple, Unpack

from costmodel.common.cache import collector_paused
from costmodel.common.errors import OptionError, check_choice
from costmodel.common.progress import progress_bar
from costmodel.estimator.llm.deployment import Deployment
from costmodel.estimator.llm.options import LlmOptions
from costmodel.estimator.options import whole
from costmodel.hardware import catalog
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.parallel import Parallel
from costmodel.hardware.prices import hourly_prices
from costmodel.hardware.spec import Device
from costmodel.runtimes.engines.lowering import arithmetic_of
from costmodel.runtimes.engines.settings import DEFAULT_ENGINE, ENGINES
from costmodel.serving.checks import MAX_DEVICES, number, seconds
from costmodel.serving.llm.fleet import Goal, smallest_fleet, too_slow_alone
from costmodel.serving.llm.plan import LlmPlan
from costmodel.serving.llm.replica import Lengths, Replica, Texts
from costmodel.zoo.architecture import Decoder, Experts
from costmodel.zoo.decoder_config import HUB, ConfigLike, read_config

_NODE = 8
#: A layout with more devices than the best so far is listed while it needs at most so many times as many.
_WORTH_LISTING = 1.5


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
    with progress_bar("plan", len(choices), progress) as advance, collector_paused():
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
    chosen: LlmOptions = {**options, "runtime": runtime, "quantization": quantization}
    if why := _obstacle(plan, choice, chosen):
        plan._rejected.append(settings | {"why": why})
        return
    fewest, fitting, roomy = inf, inf, set()
    for parallel in [given] if (given := options.get("parallel")) else _layouts(plan._model):
        # A pipeline makes no token sooner. It is for weights that crowd the cache out, and for slow links.
        has_better = fitting < parallel.devices and (device.link_gb_s or parallel.devices > fewest)
        if parallel.pp > 1 and (has_better or parallel.tp in roomy):
            continue
        row = settings | {"tp": parallel.tp, "pp": parallel.pp, "ep": parallel.ep}
        try:
            deployment = Deployment(plan._model, device, {**chosen, "parallel": parallel})
            replica = Replica(deployment, plan._texts, max_sequences)
        except OptionError as error:
            # One device comes first, so a mistake in the options has been raised by now.
            if given or parallel.devices == 1:
                raise
            plan._rejected.append(row | {"why": str(error).rstrip(".")})
            continue
        row["quantization"] = deployment.quantization
        if replica.limits.cache_bytes > deployment.stages[0].weight_bytes:
            roomy.add(parallel.tp)
        if not (why := replica.shortfall):
            fitting = min(fitting, parallel.devices)
            plan._replicas.append(replica)
            why = too_slow_alone(replica, plan._goal) if parallel.devices <= fewest * _WORTH_LISTING else None
        if not why and (fleet := smallest_fleet(replica, plan._goal, fewest * _WORTH_LISTING)):
            plan._fleets.append(fleet)
            fewest = min(fewest, fleet.devices)
        else:
            why = why or (
                "another layout needs far fewer devices"
                if fewest < inf
                else f"no fleet of up to {MAX_DEVICES:,} devices suffices"
            )
            plan._rejected.append(row | {"why": why})


def _obstacle(plan: LlmPlan, choice: Choice, options: LlmOptions) -> str | None:
    """Why no layout can work. An engine that splits no prompt gets steps for the longest, in `options`."""
    engine, least = ENGINES[choice.runtime], plan._texts.longest + 1
    if not engine.runs_on(choice.device):
        return f"{engine.name} does not run on it"
    if engine.scheduling.splits_prompts:
        return None
    if (given := options.get("max_batched_tokens")) is None:
        usual = engine.scheduling.batched_tokens(choice.device, plan._model.max_positions)
        options["max_batched_tokens"] = max(usual, least)
    elif whole("max_batched_tokens", given, 1) < least:
        return f"{engine.name} needs max_batched_tokens of {least:,} or more"
    return None
