"""What a report says about a simulation or a plan for Triton."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from costmodel.common.units import amount, money, percent, plural, seconds
from costmodel.reports.overviews.estimate import CAUSES
from costmodel.reports.overviews.parts import Breakdown, Fact, Overview, inaccuracy
from costmodel.reports.record import Record

_HOURS_A_MONTH = 730
_PLAN_COLUMNS = [
    *("device", "conditions", "meets", "devices", "devices_if_slow", "cost_per_hour", "cost_per_million"),
    *("p50_s", "p99_s", "load", "servers", "instances", "max_batch_size", "queue_delay_s"),
]


def simulation_overview(run: Record) -> Overview:
    facts = list(_clients_facts(run, "in full batches"))
    if run.mean_batch_size is not None:
        busy = f"{plural(run.instances, 'instance')}, executing {percent(run.utilisation or 0)} of the time"
        facts.append(Fact("Mean batch", amount(run.mean_batch_size), busy))
    if run.padding_share:
        detail = f"of the elements, and {percent(run.padding_time_share)} of the inference time"
        facts.append(Fact("Padding", percent(run.padding_share), detail))
    return Overview(
        title=f"{run.model} under load" + f" on {run.device_name}" * bool(run.device_name),
        conditions=", ".join(filter(None, ["Triton", run.conditions, _traffic(run)])),
        warnings=past_capacity(run),
        facts=[*facts, *inaccuracy(run.inaccurate_share, "of a batch's time, at most")],
        breakdowns=[Breakdown("The mean request", run.digest["mean_parts_s"], seconds)],
        notes=further_notes(run),
        problems=_causes(run.inaccurate_nodes),
    )


def ensemble_overview(run: Record) -> Overview:
    facts = _clients_facts(run, f"set by {run.bottleneck}")
    return Overview(
        title=f"{run.name} under load",
        conditions=f"Triton, an ensemble of {plural(len(run.table), 'model')}, {_traffic(run)}",
        warnings=past_capacity(run),
        facts=[*facts, *inaccuracy(run.inaccurate_share, "of a batch's time, at most")],
        notes=further_notes(run),
        problems=_causes(run.inaccurate_nodes),
        tables={"Models": run.table},
    )


def past_capacity(run: Record) -> list[str]:
    """The note that says so comes first, and belongs before any figure."""
    return list(run.notes[: run.past_capacity])


def further_notes(run: Record) -> list[str]:
    return list(run.notes[run.past_capacity :])


def _traffic(run: Record) -> str:
    return f"{plural(sum(run.outcomes.values()), 'request')} in {seconds(run.duration_s)}"


def _clients_facts(run: Record, limit: str) -> Iterator[Fact]:
    if run.p99_s is not None:
        others = f"p50 {seconds(run.p50_s)}, p95 {seconds(run.p95_s)}, mean {seconds(run.mean_s)}"
        yield Fact("p99 latency", seconds(run.p99_s), others)
    if run.throughput_per_s is not None:
        yield Fact("Throughput", amount(run.throughput_per_s), "requests a second")
    if run.capacity_per_s is not None:
        load = "" if run.load is None else f"; the load is {percent(run.load)} of that"
        yield Fact("Capacity", amount(run.capacity_per_s), f"a second, {limit}{load}", run.past_capacity)
    if failed := {outcome: count for outcome, count in run.outcomes.items() if count and outcome != "ok"}:
        ends = ", ".join(f"{count:,} {outcome.replace('_', ' ')}" for outcome, count in failed.items())
        yield Fact("Failed", percent(sum(failed.values()) / sum(run.outcomes.values())), ends, alarm=True)


def _causes(nodes: Mapping[str, list[str]]) -> dict[str, pd.DataFrame]:
    counts = Counter(reason for reasons in nodes.values() for reason in reasons)
    firsts = {reason: name for name, reasons in reversed(list(nodes.items())) for reason in reasons}
    rows = [(reason, count, firsts[reason]) for reason, count in counts.most_common()]
    return {CAUSES: pd.DataFrame(rows, columns=["reason", "nodes", "first_node"])} if rows else {}


def plan_overview(plan: Record) -> Overview:
    first, short = plan.to_dict()["table"][0], plan.table[plan.table["problem"] != ""]
    shortfalls = {} if short.empty else {"Devices that fall short": short[["device", "problem"]]}
    others = (
        {"Every way that was simulated": plan.alternatives}
        if len(plan.alternatives) > len(plan.table)
        else {}
    )
    return Overview(
        title=f"Serving {plan.name or 'a model'}",
        conditions=f"Triton, {amount(plan.rate)} requests a second with p99 within {seconds(plan.p99_s)}",
        warnings=["Nothing meets the limit."] * (plan.best is None),
        facts=list(_plan_facts(plan, first)) if first["devices"] else [],
        notes=plan.notes,
        problems=shortfalls | _causes(plan.inaccurate_nodes),
        tables={
            title: table[_PLAN_COLUMNS].convert_dtypes()
            for title, table in ({"The best of each device": plan.table} | others).items()
        },
    )


def _plan_facts(plan: Record, row: Mapping[str, Any]) -> Iterator[Fact]:
    label = "Nearest" if not row["meets"] else "Cheapest" if plan.by_cost else "Fewest devices"
    yield Fact(label, f"{row['devices']} x {row['device']}", row["conditions"], alarm=not row["meets"])
    if row["cost_per_hour"] is not None:
        yield cost_fact(row["cost_per_hour"], f"{amount(row['cost_per_million'])} a million requests")
    if row["p99_s"] is not None:
        detail = f"p50 {seconds(row['p50_s'])}, at {percent(row['load'])} of capacity"
        yield Fact("p99 latency", seconds(row["p99_s"]), detail, alarm=not row["meets"])
    delay = f"a queue delay of {seconds(row['queue_delay_s'])}" if row["queue_delay_s"] else "no queue delay"
    yield Fact(
        "Largest batch", str(row["max_batch_size"]), f"{delay}, {plural(row['instances'], 'instance')}"
    )
    if row["devices_if_slow"]:
        detail = "if batch times are at the top of their likely range"
        yield Fact("To be safe", plural(row["devices_if_slow"], "device"), detail)
    yield from inaccuracy(row["inaccurate_share"], "of a batch's time, at most")


def cost_fact(cost_per_hour: float, detail: str) -> Fact:
    return Fact(
        "Cost an hour", money(cost_per_hour), f"{money(_HOURS_A_MONTH * cost_per_hour)} a month, {detail}"
    )
