"""A language model's estimate, simulation or plan as the text that `print` and the command line show."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from costmodel.common.caveats import Reason
from costmodel.common.units import count, percent, plural, printable, seconds, size

if TYPE_CHECKING:
    import pandas as pd

    from costmodel.planning.generation import LlmEstimate
    from costmodel.serving.llm.plan import LlmPlan
    from costmodel.serving.llm.simulation import LlmSimulation

_MOST_ROWS = 10
_HEADINGS = {
    "max_batched_tokens": "tokens a step",
    "max_sequences": "sequences",
    "cost_per_hour": "cost an hour",
    "cost_per_million_tokens": "a million tokens",
    "time_to_first_token_s": "first_token_s",
    "time_per_token_s": "each_token_s",
    "tokens_per_s_a_user": "tokens/s a user",
    "tokens_per_s_a_device": "tokens/s a device",
}


def generation_text(llm: LlmEstimate) -> str:
    return _joined(_generation_lines(llm))


def simulation_text(run: LlmSimulation) -> str:
    return _joined(_simulation_lines(run))


def plan_text(plan: LlmPlan) -> str:
    return _joined(_plan_lines(plan))


def frontier_text(plan: LlmPlan) -> str:
    return _joined(["Tokens a second for a user, against cost:", *_table(plan.frontier, len(plan.frontier))])


def _generation_lines(llm: LlmEstimate) -> Iterator[str]:
    batch = llm._batch
    prefill, decode = batch.step(batch.prefills[0][0]), batch.step(batch.middle)
    causes = {row.detail: row for step in (prefill, decode) for row in step.sample.rows("caveats")}
    yield from (
        f"This cannot run as it is: {c.detail}." for c in causes.values() if c.reason == Reason.CANNOT_RUN
    )
    active = f", {count(llm.active_parameters)} active," * (llm.active_parameters < llm.parameters)
    launching = {True: "CUDA graph", False: "no CUDA graph", None: None}[decode.sample.cuda_graph]
    blocks = f" in blocks of {llm.block_size}" if llm.block_size else ""
    precision = [llm.dtype, llm.quantization and llm.quantization + blocks]
    cache = f"{llm.kv_dtype} cache" * (llm.kv_dtype != llm.dtype)
    how = _conditions(llm, launching, *precision, cache)
    yield f"{llm.name} of {count(llm.parameters)} parameters{active} on {llm.device_name} ({how})"
    yield f"batch {llm.batch}, a prompt of {llm.prompt:,} tokens, {llm.generate:,} generated"
    each = f" ({llm.tokens_per_s / llm.batch:,.1f} for each sequence)" * (llm.batch > 1)
    verdict = {True: "fits", False: "does NOT fit", None: "the spec gives no memory size"}[llm.fits]
    on_each = " on each device" * (llm.parallel.devices > 1)
    yield from _figures(
        {
            "Time to first token": f"{seconds(llm.time_to_first_token_s)}, bound by {prefill.bottleneck}",
            "Each further token": f"{seconds(llm.time_per_token_s)}, bound by {decode.bottleneck}",
            "Tokens a second": f"{llm.tokens_per_s:,.1f}{each}",
            "Whole answer": seconds(llm.total_time_s) + _likely(llm.interval_s),
            "A million tokens": _cost(llm.cost_per_million_tokens),
            "Weights": size(llm.weight_bytes) + on_each,
            "KV cache": f"{size(llm.kv_cache_bytes)} ({size(llm.kv_cache_bytes_per_token)} a token)",
            "Peak memory": f"{size(llm.peak_memory_bytes)}; {verdict}",
            "Largest batch": "" if llm.max_batch is None else f"{llm.max_batch:,}",
        }
    )
    if causes or llm.notes:
        yield ""
    if causes:
        yield f"Inaccurate nodes take up to {percent(llm.inaccurate_share)} of a step's time."
    yield from (f"  {row.reason}: {row.detail}; fix: {row.fix}" for row in causes.values())
    yield from (f"Note: {note}" for note in llm.notes)


def _simulation_lines(run: LlmSimulation) -> Iterator[str]:
    if run.past_capacity:
        yield "The load is past capacity, so these times grow with the length of the run."
    limits = f"{run.max_batched_tokens:,} tokens a step" * (run.max_batched_tokens < 2**30)
    how = _conditions(run, run.quantization, f"{run.kv_dtype} cache", limits)
    yield f"{run.name} on {run.device_name} ({how})"
    lengths = f"prompts of {run.prompt:,.0f} tokens, answers of {run.generate:,.0f}"
    yield f"{plural(run.answered, 'request')} in {seconds(run.duration_s)}, {lengths}"
    room = run.kv_cache_capacity_bytes
    yield from _figures(
        {
            "Time to first token": seconds(run.time_to_first_token_s)
            + _likely(run.time_to_first_token_interval_s),
            "Each further token": (seconds(run.time_per_token_s) + _likely(run.interval_s))
            * (run.generate > 1),
            "Tokens a second": f"{run.output_tokens_per_s:,.1f}",
            "Requests a second": f"{run.requests_per_s:,.2f}, of a capacity of {run.capacity_per_s:,.2f}",
            "A million tokens": _cost(run.cost_per_million_tokens),
            "Mean batch": f"{run.mean_batch_size:,.1f}",
            "KV cache": f"{size(run.peak_kv_cache_bytes)} at its peak"
            + (f", of {size(room)}" if room else ""),
        }
    )
    yield ""
    yield from _table(run.percentiles.reset_index())
    yield from _notes(run.notes)


def _plan_lines(plan: LlmPlan) -> Iterator[str]:
    goal, table = plan._goal, plan.table
    limits = f"{seconds(goal.ttft_s)} to the first token and {seconds(goal.time_per_token_s)} a token"
    yield f"{goal.rate:g} requests a second, {goal.percentile:g}% of them within {limits}"
    if table.empty:
        yield "No deployment meets the limits. The largest of each kind:"
        largest = plan.rejected.drop_duplicates(["device", "runtime", "quantization"], keep="last")
        yield from _table(largest, len(largest))
        return
    best = table.iloc[0]
    cost = f", for {best.cost_per_hour:,.2f} an hour" * bool(table.cost_per_hour.notna().iloc[0])
    replicas = plural(int(best.replicas), "replica")
    yield f"Best: {replicas} of {best.devices // best.replicas} x {best.device}{cost}"
    yield f"  {plan.command()}"
    yield ""
    yield from _table(table)
    yield from _notes(plan.notes)


def _conditions(result: LlmEstimate | LlmSimulation, *more: str | None) -> str:
    layout = [f"{name}={value}" for name, value in result.parallel.chosen().items()]
    return ", ".join(filter(None, [result.runtime, *layout, *more]))


def _figures(figures: Mapping[str, str]) -> Iterator[str]:
    return (f"  {label:<21}{text}" for label, text in figures.items() if text)


def _likely(band: tuple[float, float] | None) -> str:
    return f" (likely {seconds(band[0])} to {seconds(band[1])})" if band else ""


def _cost(cost: float | None) -> str:
    return "" if cost is None else f"cost {cost:,.3g}" if cost < 100 else f"cost {cost:,.0f}"


def _table(table: pd.DataFrame, most: int = _MOST_ROWS) -> Iterator[str]:
    """Without the settings that no row changes."""
    from costmodel.reports.cells import grid
    from costmodel.reports.text.tables import aligned

    shown = table.head(most)
    idle = [name for name in ("pp", "ep") if name in shown and shown[name].fillna(1).eq(1).all()]
    idle += ["runtime"] * ("runtime" in shown and shown["runtime"].nunique() == 1)
    yield from aligned(grid(shown.drop(columns=idle).rename(columns=_HEADINGS)))
    if len(table) > most:
        yield f"... and {len(table) - most} more"


def _notes(notes: list[str]) -> list[str]:
    return ["", *(f"Note: {note}" for note in notes)] if notes else []


def _joined(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))
