"""What a result's report shows beyond its `to_dict()`, made small enough to be saved with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from costmodel.common.json_tables import to_records
from costmodel.estimator.result import Estimate
from costmodel.reports.overviews.estimate import cause_table, warnings_with_flags

if TYPE_CHECKING:
    from costmodel.planning.generation import LlmEstimate
    from costmodel.planning.layouts.result import TrainingPlan
    from costmodel.planning.pipeline_result import PipelineEstimate
    from costmodel.serving.llm.simulation import LlmSimulation
    from costmodel.serving.triton.ensembles.simulation import EnsembleSimulation
    from costmodel.serving.triton.simulation import Simulation

Digest = dict[str, Any]

_SLICES = 60
_PERCENTS = (*range(0, 99, 2), 99, 99.5, 99.9, 100)
_LARGEST_BATCH = 1024
_PHASES = {"compute_input_s": "copying in", "compute_infer_s": "inference", "compute_output_s": "copying out"}


def of_generation(llm: LlmEstimate) -> Digest:
    """Each batch of the curve is one replica's, halfway through the answer."""
    static, replicas = llm._batch, llm.parallel.dp
    most = min(_LARGEST_BATCH, (llm.max_batch or _LARGEST_BATCH * replicas) // replicas)
    sizes = sorted({static.sequences, most, *(4**power for power in range(6) if 4**power < most)})
    batches = [
        {"batch": size * replicas, "time_per_token_s": static.step((size, *static.middle[1:])).time_s}
        for size in (sizes if llm.max_batch != 0 else ())
    ]
    steps = _of_runs({"prefill": llm.prefill, "decode": llm.decode})
    return steps | {"batches": batches, "capacity_bytes": static.deployment.device.usable_memory_bytes}


def of_pipeline(pipeline: PipelineEstimate) -> Digest:
    return _of_runs(pipeline.estimates)


def _of_runs(runs: Mapping[str, Estimate]) -> Digest:
    operators = ["count", "time_s", "share", "macs_per_s", "bytes_per_s"]
    return {
        "warnings": [f"{part}: {line}" for part, run in runs.items() for line in warnings_with_flags(run)],
        "causes": [
            {"part": part, **row} for part, run in runs.items() for row in to_records(cause_table(run))
        ],
        "operators": [
            {"part": part, **row}
            for part, run in runs.items()
            for row in to_records(run.by_op()[operators].reset_index())
        ],
    }


def of_training_plan(plan: TrainingPlan) -> Digest:
    return {"capacity_bytes": plan.cluster.device.usable_memory_bytes}


def of_ensemble(run: EnsembleSimulation | Simulation) -> Digest:
    return _of_requests(run.requests[run.requests["outcome"] == "ok"], ["latency_s"])


def of_simulation(run: Simulation) -> Digest:
    answered = run.requests[run.requests["outcome"] == "ok"]
    executed = answered[answered["batch_id"] >= 0]
    phases_s = run.batches.loc[executed["batch_id"], list(_PHASES)].sum().rename(_PHASES)
    totals_s = {"queue": executed["queue_s"].sum(), **phases_s}
    rest_s = answered["latency_s"].sum() - sum(totals_s.values())
    totals_s["other"] = rest_s * (rest_s > 1e-6 * answered["latency_s"].sum())
    return of_ensemble(run) | {
        "mean_parts_s": {part: float(total_s) / max(len(answered), 1) for part, total_s in totals_s.items()},
        "batch_sizes": to_records(run.batches["batch_size"].value_counts().sort_index().reset_index()),
    }


def of_llm_simulation(run: LlmSimulation) -> Digest:
    """The steps are the first replica's."""
    steps = run.steps[run.steps["server"] == 0]
    slices = steps.groupby(_slice_s(steps["start_s"]))
    load = slices[["decoding", "waiting", "kv_cache_bytes"]].max().rename_axis("time_s").reset_index()
    digest = _of_requests(run.requests, ["time_to_first_token_s", "time_per_token_s"])
    return digest | {"mean_queue_s": float(run.requests["queue_s"].mean()), "load": to_records(load)}


def _of_requests(requests: pd.DataFrame, times: Sequence[str]) -> Digest:
    """For each of the times, its median and tail in slices of the run, and its percentiles."""
    digest: Digest = {}
    for time in times:
        if (known := requests.dropna(subset=time)).empty:
            continue
        slices = known[time].groupby(_slice_s(known["send_s"]))
        course = pd.DataFrame({"p50_s": slices.median(), "p99_s": slices.quantile(0.99)})
        percentiles_s = np.percentile(known[time], _PERCENTS).tolist()
        digest[time] = {
            "course": to_records(course.rename_axis("time_s").reset_index()),
            "percentiles": [list(point) for point in zip(_PERCENTS, percentiles_s, strict=True)],
        }
    return {"times": digest}


def _slice_s(times_s: pd.Series[float]) -> pd.Series[float]:
    """When each one's slice begins, counted from the first."""
    since_s = times_s - times_s.min()
    length_s = since_s.max() / _SLICES or 1.0
    return (since_s // length_s).clip(upper=_SLICES - 1) * length_s
