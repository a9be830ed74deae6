"""What a report adds for a training step."""

from collections.abc import Iterator

import pandas as pd

from costmodel.common.units import count, percent, seconds
from costmodel.estimator.result import Estimate
from costmodel.reports.overviews.parts import Breakdown, Fact

PHASES = "By phase"
SAMPLED = (
    "In the graph and the tables of kernels, one layer stands for all that are like it, and times are summed "
    "over one device of each stage."
)


def training_facts(step: Estimate) -> Iterator[Fact]:
    rate = [f"{step.samples_per_s:,.1f} samples a second" if step.samples_per_s else ""]
    rate += [f"{step.micro_batches:,} micro-batches"] if (step.micro_batches or 1) > 1 else []
    yield Fact("MFU", percent(step.mfu or 0.0), ", ".join(filter(None, rate)))
    work = f"of {count(step.parameters)}; {count(step.flops)} FLOPs a step"
    yield Fact("Trained parameters", count(step.trained_parameters or 0), work)


def phase_breakdown(step: Estimate) -> Breakdown:
    return Breakdown("Time by phase", step.time_by_phase_s or {}, seconds)


def phase_table(step: Estimate) -> pd.DataFrame:
    times_s = pd.Series(step.time_by_phase_s, name="time_s").rename_axis("phase")
    return times_s[times_s > 0].to_frame().assign(share=times_s / (step.latency_s or 1.0))
