"""A simulation or a plan for Triton as the text that `print` and the command line show."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from costmodel.common.units import paragraphs, percent, plural, printable, seconds

if TYPE_CHECKING:
    from costmodel.serving.triton.ensembles.simulation import EnsembleSimulation
    from costmodel.serving.triton.planner import Plan, PlanRow
    from costmodel.serving.triton.simulation import Simulation
    from costmodel.serving.triton.statistics import Statistics

_TOP_CAUSES = 4


def simulation_text(result: Simulation) -> str:
    doubts = _doubts(result.inaccurate_nodes, result.inaccurate_share)
    return paragraphs(_figures(result), doubts, _notes(result.notes))


def ensemble_text(result: EnsembleSimulation) -> str:
    rows = [["model", "device", "instances", "batch", "queue", "compute", "busy", "capacity/s"]]
    rows += [
        [
            *(row.name, row.device or "-", str(row.instances), _amount(row.mean_batch_size)),
            *(_time(row.queue_s), _time(row.compute_s), _share(row.utilisation), _amount(row.capacity_per_s)),
        ]
        for row in result.rows
    ]
    figures = [
        f"{result.name}: an ensemble of {plural(len(result.rows), 'model')}",
        *_clients_view(result, ""),
        f"  Bottleneck   {result.bottleneck}",
    ]
    doubts = _doubts(result.inaccurate_nodes, result.inaccurate_share)
    return paragraphs(figures, _aligned(rows), doubts, _notes(result.notes))


def plan_text(plan: Plan) -> str:
    share = max((row.inaccurate_share for row in plan.rows if row.devices), default=0.0)
    problems = [f"{row.device}: {row.problem}" for row in plan.rows if row.problem]
    doubts = _doubts(plan.inaccurate_nodes, share)
    return paragraphs(_verdict(plan), _plan_table(plan), problems, doubts, _notes(plan.notes))


def config_header(plan: Plan, row: PlanRow, requirements: Sequence[str]) -> str:
    """Comments that carry what a config.pbtxt has no field for."""
    lines = [
        f"Planned for {_goal(plan)}{'' if row.meets else ', which it DOES NOT MEET'}.",
        f"Predicted on {row.servers} server(s) with this config: {_fleet(plan, row)}.",
        *requirements,
    ]
    return "".join(f"# {printable(line)}\n" for line in lines)


def statistics_text(columns: Mapping[str, Statistics]) -> str:
    """One or more servers' statistics, side by side."""
    summaries = [stats.summary() for stats in columns.values()]
    rows = [["", *columns]]
    for name in summaries[0]:
        values = [summary[name] for summary in summaries]
        if any(value > 0 for value in values):
            show = _time if name.endswith("_s") else _amount
            rows.append([name.removesuffix("_s").replace("_", " "), *map(show, values)])
    return paragraphs(_aligned(rows))


def _time(time_s: float) -> str:
    return seconds(time_s) if math.isfinite(time_s) else "-"


def _share(share: float) -> str:
    return percent(share) if math.isfinite(share) else "-"


def _amount(amount: float | None) -> str:
    if amount is None or not math.isfinite(amount):
        return "-"
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


def _figures(result: Simulation) -> Iterator[str]:
    config = result.config
    where = f" on {result.device_name} ({result.conditions})" if result.device_name else ""
    yield (
        f"{config.name} version {config.version}{where}: {result.instances} instance(s), "
        f"max_batch_size {config.max_batch_size}"
    )
    yield from _clients_view(result, f", mean batch size {_amount(result.mean_batch_size)}")
    if math.isfinite(result.utilisation):
        yield f"  Utilisation  instances are executing {percent(result.utilisation)} of the time"
    if result.padding_share:
        shares = percent(result.padding_share), percent(result.padding_time_share)
        yield "  Padding      {} of the elements, and {} of the inference time".format(*shares)


def _clients_view(result: Simulation | EnsembleSimulation, batches: str) -> Iterator[str]:
    outcomes = result.outcomes
    ends = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items() if count)
    yield f"  Traffic      {sum(outcomes.values()):,} requests in {_time(result.duration_s)}: {ends}"
    doubt = ", with inaccurate nodes" if result.inaccurate_nodes else ""
    yield (
        f"  Latency      p50 {_time(result.p50_s)}, p95 {_time(result.p95_s)}, p99 {_time(result.p99_s)}, "
        f"mean {_time(result.mean_s)}{doubt}"
    )
    yield f"  Throughput   {_amount(result.throughput_per_s)} requests/s{batches}"
    load = "" if result.load is None else f"; the load is {percent(result.load)} of that"
    alarm = ", PAST CAPACITY" if result.past_capacity else ""
    yield f"  Capacity     {_amount(result.capacity_per_s)} requests/s in full batches{load}{alarm}"


def _goal(plan: Plan) -> str:
    return f"{_amount(plan.rate)} requests/s with p99 within {_time(plan.p99_s)}"


def _fleet(plan: Plan, row: PlanRow) -> str:
    doubt = ", with inaccurate nodes" if plan.inaccurate_nodes else ""
    return f"{row.devices} x {row.device} ({row.conditions}), p99 {_time(row.p99_s)}{doubt}"


def _verdict(plan: Plan) -> Iterator[str]:
    goal, first = _goal(plan), plan.rows[0]
    found = _fleet(plan, first)
    if plan.best:
        yield f"{'Cheapest' if plan.by_cost else 'Fewest devices'} for {goal}: {found}."
    else:
        yield f"Nothing meets the limit: {goal}." + (f" Nearest: {found}." if first.devices else "")


def _plan_table(plan: Plan) -> Iterator[str]:
    columns: dict[str, Callable[[PlanRow], str]] = {
        "device": lambda row: row.device,
        "meets": lambda row: "yes" if row.meets else "no",
        "devices": lambda row: _amount(row.devices),
        "if slow": lambda row: _amount(row.devices_if_slow),
        "servers": lambda row: _amount(row.servers),
        "batch": lambda row: _amount(row.max_batch_size),
        "delay": lambda row: _time(row.queue_delay_s),
        "instances": lambda row: _amount(row.instances),
        "p50": lambda row: _time(row.p50_s),
        "p99": lambda row: _time(row.p99_s),
        "load": lambda row: percent(row.load) if row.devices else "-",
    }
    if plan.by_cost:
        columns["cost/h"] = lambda row: _amount(row.cost_per_hour)
    if not any(row.devices_if_slow for row in plan.rows):
        del columns["if slow"]
    yield from _aligned([list(columns), *([show(row) for show in columns.values()] for row in plan.rows)])
    if "if slow" in columns:
        yield "if slow: the devices needed if batch times are at the top of the estimate's likely range."


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])


def _doubts(nodes: Mapping[str, Sequence[str]], share: float) -> Iterator[str]:
    if not nodes:
        return
    yield f"These figures rest on {len(nodes)} inaccurate node(s), up to {percent(share)} of a batch's time:"
    causes = Counter(reason for reasons in nodes.values() for reason in reasons)
    for reason, count in causes.most_common(_TOP_CAUSES):
        first = next(name for name, reasons in nodes.items() if reason in reasons)
        yield f"  {first}{f' and {count - 1} more' if count > 1 else ''}: {reason}"
    if len(causes) > _TOP_CAUSES:
        yield f"  {len(causes) - _TOP_CAUSES} more causes are in `inaccurate_nodes` (--json)."


def _notes(notes: Iterable[str]) -> Iterator[str]:
    return (f"Note: {note}" for note in notes)
