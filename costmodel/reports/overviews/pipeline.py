"""What a report says about a pipeline, and about any result that is made of several estimates."""

import pandas as pd

from costmodel.common.units import count, plural, seconds, size
from costmodel.reports.overviews.estimate import CAUSES
from costmodel.reports.overviews.parts import Breakdown, Fact, Overview, inaccuracy, likely
from costmodel.reports.record import Record

FITS = {True: "fits", False: "DOES NOT FIT", None: "the spec gives no memory size"}


def pipeline_overview(pipeline: Record) -> Overview:
    parts = pipeline.table
    memory = f"with every part's weights loaded; {FITS[pipeline.fits]}"
    return Overview(
        title=f"{pipeline.name} on {pipeline.device_name}",
        conditions=f"{pipeline.runtime}, {plural(sum(parts['runs']), 'run')}",
        warnings=pipeline.digest["warnings"],
        facts=[
            Fact("Latency", seconds(pipeline.latency_s), likely(pipeline.interval_s)),
            Fact("Bottleneck", pipeline.bottleneck),
            Fact("Peak memory", size(pipeline.peak_memory_bytes), memory, alarm=pipeline.fits is False),
            Fact("Work", f"{count(pipeline.macs)} MACs", f"{size(pipeline.weight_bytes)} of weights"),
            *inaccuracy(pipeline.inaccurate_share, "of the time"),
        ],
        breakdowns=[
            Breakdown("Time by part", dict(zip(parts["name"], parts["time_s"], strict=True)), seconds),
            Breakdown("Time by what bounds it", pipeline.time_by_bound_s, seconds),
        ],
        notes=pipeline.notes,
        problems=causes_of(pipeline),
        tables={"Parts": parts},
        details=operator_tables(pipeline, "The last run of {}"),
    )


def causes_of(result: Record) -> dict[str, pd.DataFrame]:
    return {CAUSES: pd.DataFrame(result.digest["causes"])} if result.digest["causes"] else {}


def operator_tables(result: Record, title: str) -> dict[str, pd.DataFrame]:
    rows = result.digest["operators"]
    parts = pd.DataFrame(rows).groupby("part", sort=False) if rows else ()
    return {title.format(part): table.drop(columns="part") for part, table in parts}
