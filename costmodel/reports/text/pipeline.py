"""A PipelineEstimate as the text that `print` and the command line show."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from costmodel.common.units import paragraphs, percent, seconds, size
from costmodel.reports.cells import grid
from costmodel.reports.text.estimate import bounds, warnings
from costmodel.reports.text.tables import aligned

if TYPE_CHECKING:
    from costmodel.planning.pipeline_result import PipelineEstimate

_COLUMNS = ["runs", "time_s", "share", "first_run_s", "last_run_s", "bottleneck"]
_TOP_CAUSES = 8


def pipeline_text(pipeline: PipelineEstimate) -> str:
    table, parts = pipeline.table, pipeline.estimates.items()
    columns = ["device"] * (table["device"].nunique() > 1) + _COLUMNS
    sections = [
        [f"{name}: {warning}" for name, part in parts for warning in warnings(part)],
        _answer(pipeline),
        aligned(grid(table[columns].rename_axis("part"))),
        _doubts(pipeline),
        [f"Note: {note}" for note in pipeline.notes],
    ]
    return paragraphs(*sections)


def _answer(pipeline: PipelineEstimate) -> Iterator[str]:
    band = pipeline.interval_s
    likely = f" (likely {seconds(band[0])} to {seconds(band[1])})" if band else ""
    doubt = ", with inaccurate nodes" if pipeline.inaccurate_nodes else ""
    verdict = {True: "fits", False: "DOES NOT FIT", None: "the spec gives no memory size"}[pipeline.fits]
    yield f"{pipeline.name} on {pipeline.device_name} ({pipeline.runtime})"
    yield f"  Latency      {seconds(pipeline.latency_s)}{likely}{doubt}"
    yield f"  Bottleneck   {bounds(pipeline)}"
    yield f"  Peak memory  {size(pipeline.peak_memory_bytes)}, with every part's weights loaded; {verdict}"


def _doubts(pipeline: PipelineEstimate) -> Iterator[str]:
    if pipeline.inaccurate_nodes:
        yield f"Inaccurate nodes take {percent(pipeline.inaccurate_share)} of the time:"
    for name, part in pipeline.estimates.items():
        for cause in sorted(part.rows("caveats"), key=lambda cause: -cause.share)[:_TOP_CAUSES]:
            yield f"  {name}: {cause.reason}: {cause.detail}. Fix: {cause.fix}"
