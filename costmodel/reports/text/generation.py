"""An LlmEstimate as the text that `print` and `costmodel llm` show."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from costmodel.reports.units import count, percent, printable, seconds, size

if TYPE_CHECKING:
    from costmodel.estimator.result import Estimate
    from costmodel.planning.generation import LlmEstimate


def generation_text(llm: LlmEstimate) -> str:
    return "\n".join(map(printable, _lines(llm)))


def _lines(llm: LlmEstimate) -> Iterator[str]:
    blocks = f" in blocks of {llm.block_size}" if llm.block_size else ""
    precision = f"{llm.dtype}, {llm.weight_bits}-bit weights{blocks}"
    model = f"{llm.name} of {count(llm.parameters)} parameters"
    yield f"{model} on {llm.device_name} ({llm.runtime}, {precision})"
    yield f"batch {llm.batch}, a prompt of {llm.prompt:,} tokens, {llm.generate:,} generated"
    each = f" ({llm.tokens_per_s / llm.batch:,.1f} for each sequence)" * (llm.batch > 1)
    verdict = {True: "fits", False: "does NOT fit", None: "the spec gives no memory size"}[llm.fits]
    figures = {
        "Time to first token": _step(llm.prefill),
        "Each further token": _step(llm.decode),
        "Tokens a second": f"{llm.tokens_per_s:,.1f}{each}",
        "Whole answer": seconds(llm.total_time_s),
        "Weights": size(llm.weight_bytes),
        "KV cache": f"{size(llm.kv_cache_bytes)} ({size(llm.kv_cache_bytes_per_token)} a token)",
        "Peak memory": f"{size(llm.peak_memory_bytes)}; {verdict}",
    }
    if llm.max_batch is not None:
        figures["Largest batch"] = f"{llm.max_batch:,} decoding, {llm.max_prefill_batch:,} in one prefill"
    yield from (f"  {label:<21}{text}" for label, text in figures.items())
    causes = {row.detail: row for step in (llm.prefill, llm.decode) for row in step.rows("caveats")}
    if causes or llm.notes:
        yield ""
    if causes:
        yield f"Inaccurate nodes take up to {percent(llm.inaccurate_share)} of a step's time."
    yield from (f"  {row.reason}: {row.detail}; fix: {row.fix}" for row in causes.values())
    yield from (f"Note: {note}" for note in llm.notes)


def _step(step: Estimate) -> str:
    band = step.interval_s
    likely = f" (likely {seconds(band[0])} to {seconds(band[1])})" if band else ""
    return f"{seconds(step.latency_s)}{likely}, bound by {step.bottleneck}"
