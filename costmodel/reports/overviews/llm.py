"""What a report says about a language model's estimate, simulation or plan."""

from collections.abc import Iterator, Mapping
from typing import Any

from costmodel.common.units import amount, count, money, percent, plural, seconds, size
from costmodel.reports.overviews.parts import Breakdown, Fact, Overview, inaccuracy, likely
from costmodel.reports.overviews.pipeline import FITS, causes_of, operator_tables
from costmodel.reports.overviews.serving import cost_fact, further_notes, past_capacity
from costmodel.reports.record import Record

_HEADINGS = {
    "max_batched_tokens": "tokens a step",
    "max_sequences": "sequences",
    "cost_per_million_tokens": "a million tokens",
    "time_to_first_token_s": "first_token_s",
    "time_per_token_s": "each_token_s",
    "tokens_per_s_a_user": "tokens/s a user",
    "tokens_per_s_a_device": "tokens/s a device",
}


def generation_overview(llm: Record) -> Overview:
    active = f", {count(llm.active_parameters)} active," * (llm.active_parameters < llm.parameters)
    work = f"batch {llm.batch}, a prompt of {llm.prompt:,} tokens, {llm.generate:,} generated"
    times_s = {"prefill": llm.time_to_first_token_s, "decode": llm.total_time_s - llm.time_to_first_token_s}
    held = {"weights": llm.weight_bytes, "KV cache": llm.kv_cache_bytes}
    held["activations"] = max(llm.peak_memory_bytes - sum(held.values()), 0)
    memory = "Memory" + " of each device" * bool(llm.parallel)
    return Overview(
        title=f"{llm.name} of {count(llm.parameters)} parameters{active} on {llm.device_name}",
        conditions=_conditions(llm, work),
        warnings=llm.digest["warnings"],
        facts=list(_generation_facts(llm)),
        breakdowns=[
            Breakdown("The whole answer", times_s, seconds),
            Breakdown(memory, held, size, llm.digest["capacity_bytes"]),
        ],
        notes=llm.notes,
        problems=causes_of(llm),
        tables=dict(reversed(operator_tables(llm, "A {} step").items())),
    )


def _generation_facts(llm: Record) -> Iterator[Fact]:
    yield Fact(
        "Time to first token", seconds(llm.time_to_first_token_s), f"bound by {llm.prefill['bottleneck']}"
    )
    yield Fact("Each further token", seconds(llm.time_per_token_s), f"bound by {llm.decode['bottleneck']}")
    each = f"{amount(llm.tokens_per_s / llm.batch)} for each sequence" * (llm.batch > 1)
    yield Fact("Tokens a second", amount(llm.tokens_per_s), each)
    yield Fact("Whole answer", seconds(llm.total_time_s), likely(llm.interval_s))
    yield from _token_cost(llm)
    room = "" if llm.max_batch is None else f"; the largest batch is {llm.max_batch:,}"
    yield Fact("Peak memory", size(llm.peak_memory_bytes), FITS[llm.fits] + room, alarm=llm.fits is False)
    yield from inaccuracy(llm.inaccurate_share, "of a step's time, at most")


def simulation_overview(run: Record) -> Overview:
    lengths = f"prompts of {run.prompt:,.0f} tokens, answers of {run.generate:,.0f}"
    queue_s, first_s = run.digest["mean_queue_s"], run.time_to_first_token_s
    times_s = {"queue": queue_s, "prefill": first_s - queue_s, "decode": run.latency_s - first_s}
    cache = {"KV cache": run.peak_kv_cache_bytes}
    return Overview(
        title=f"{run.name} under load on {run.device_name}",
        conditions=_conditions(
            run, f"{plural(run.answered, 'request')} in {seconds(run.duration_s)}", lengths
        ),
        warnings=past_capacity(run),
        facts=list(_simulation_facts(run)),
        breakdowns=[
            Breakdown("The mean request", times_s, seconds),
            Breakdown("The cache at its peak", cache, size, run.kv_cache_capacity_bytes),
        ],
        notes=further_notes(run),
        tables={"Percentiles": run.table.assign(time=run.table["time"].str.replace("_", " "))},
    )


def _simulation_facts(run: Record) -> Iterator[Fact]:
    band = likely(run.time_to_first_token_interval_s)
    yield Fact("Mean time to first token", seconds(run.time_to_first_token_s), band)
    if run.time_per_token_s is not None:
        yield Fact("Each further token", seconds(run.time_per_token_s), likely(run.interval_s))
    if run.requests_per_s is not None:
        yield Fact(
            "Tokens a second", amount(run.output_tokens_per_s), f"in batches of {amount(run.mean_batch_size)}"
        )
        capacity = f"of a capacity of {amount(run.capacity_per_s)}" if run.capacity_per_s else ""
        yield Fact("Requests a second", amount(run.requests_per_s), capacity, alarm=run.past_capacity)
    yield from _token_cost(run)
    yield from inaccuracy(run.inaccurate_share, "of a step's time, at most")


def plan_overview(plan: Record) -> Overview:
    data = plan.to_dict()
    limits = f"{seconds(plan.ttft_s)} to the first token and {seconds(plan.time_per_token_s)} a token"
    lengths = f"prompts of {plan.prompt:,.0f} tokens, answers of {plan.generate:,.0f}"
    titles = {"table": "Deployments", "frontier": "Speed against cost", "rejected": "Rejected"}
    return Overview(
        title=f"Serving {plan.name}",
        conditions=f"{plan.rate:g} requests a second, {plan.percentile:g}% within {limits}; {lengths}",
        warnings=["No deployment meets the limits."] * (not data["table"]),
        facts=list(_plan_facts(plan, data["table"][0])) if data["table"] else [],
        command=plan.command or "",
        notes=plan.notes,
        tables={
            titles[name]: getattr(plan, name).rename(columns=_HEADINGS)
            for name in (titles if data["table"] else reversed(titles))
            if data[name]
        },
    )


def _plan_facts(plan: Record, row: Mapping[str, Any]) -> Iterator[Fact]:
    label = "Fewest devices" if row["cost_per_hour"] is None else "Cheapest"
    yield Fact(
        label, f"{row['devices']} x {row['device']}", f"{plural(row['replicas'], 'replica')}, {setup(row)}"
    )
    if row["cost_per_hour"] is not None:
        yield cost_fact(row["cost_per_hour"], f"{amount(row['cost_per_million_tokens'])} a million tokens")
    for label, time, limit_s in (
        ("Time to first token", "time_to_first_token_s", plan.ttft_s),
        ("Each further token", "time_per_token_s", plan.time_per_token_s),
    ):
        if row[time] is not None:
            yield Fact(label, seconds(row[time]), f"at p{plan.percentile:g}; the limit is {seconds(limit_s)}")
    yield Fact("Load", percent(row["load"]), "of what full batches sustain")


def setup(row: Mapping[str, Any]) -> str:
    layout = [f"{name}={row[name]}" for name in ("tp", "pp", "ep") if row[name] > 1]
    return ", ".join(filter(None, [row["runtime"], row["quantization"], *layout]))


def _conditions(result: Record, *more: str) -> str:
    layout = [f"{name}={value}" for name, value in result.parallel.items()]
    layout += [result.to_dict().get("dtype", "")]
    return ", ".join(
        filter(None, [result.runtime, *layout, result.quantization, f"{result.kv_dtype} cache", *more])
    )


def _token_cost(result: Record) -> Iterator[Fact]:
    if result.cost_per_million_tokens is not None:
        price = f"at {money(result.price)} a device an hour"
        yield Fact("A million tokens cost", amount(result.cost_per_million_tokens), price)
