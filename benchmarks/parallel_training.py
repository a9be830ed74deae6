"""Training steps over several GPUs against published runs. Deterministic; about a minute.

    python -m benchmarks.parallel_training DATA [--rows FILE.csv] [--every N]

DATA holds models_training.csv, with training_configs beside it. --rows writes each row with its prediction.
"""

import argparse
import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from costmodel import Cluster, Estimator, Parallel, Training, zoo
from costmodel.estimator.sources import checked_graph_of

LAYOUT = ["dp", "tp", "pp", "cp", "virtual_stages", "sequence_parallel", "zero"]
JOB = ["source", "model", "device", "devices", "seq", "batch"]


@cache
def graph_of(configs, model, seq, attention):
    config = json.loads((configs / f"{model}.json").read_text())
    config["n_positions" if "n_positions" in config else "max_position_embeddings"] = seq
    return checked_graph_of(zoo.causal_lm(config, seq=seq, attention=attention))


def estimate_row(estimator, configs, row):
    network_gb_s = None if pd.isna(row.network_gb_s) else row.network_gb_s
    return estimator.on(Cluster.of(row.device, row.devices, row.per_node, network_gb_s)).estimate(
        graph_of(configs, row.model, row.seq, row.attention),
        batch=row.batch,
        dtype=row.dtype,
        runtime=row.runtime,
        training=Training(row.optimizer, row.recompute, row.micro_batch),
        parallel=Parallel(**{name: getattr(row, name) for name in LAYOUT}),
    )


def predicted(rows, configs):
    estimator, found = Estimator("h100"), {}
    for row in rows.sort_values(["model", "seq", "micro_batch"]).itertuples():
        est = estimate_row(estimator, configs, row)
        held = est.reserved_memory_bytes if row.note == "reserved memory" else est.peak_memory_bytes
        found[row.Index] = {"time_s": est.latency_s, "memory_gib": held / 2**30, "fits": est.fits}
        found[row.Index] |= {f"{phase}_s": s for phase, s in est.time_by_phase_s.items()}
        found[row.Index]["host_wait_s"] = est.host_wait_s
    return rows.join(pd.DataFrame.from_dict(found, orient="index"))


def regrets(rows):
    """For each series of layouts, how much slower the one that is predicted fastest was than the best."""
    for _, series in rows.dropna(subset="step_time_s").groupby(JOB):
        if len(series) > 2:
            picked = series.sort_values(["fits", "time_s"], ascending=[False, True]).iloc[0]
            yield picked.step_time_s / series.step_time_s.min() - 1


def figures(name, rows):
    def mean(errors):
        errors = np.abs(pd.Series(errors, dtype=float).dropna())
        return f"{errors.mean():.1%} ({len(errors)})" if len(errors) else ""

    errors = (rows.time_s / rows.step_time_s - 1).dropna()
    cells = [mean(errors), f"{errors.mean():+.1%}", mean(rows.memory_gib / rows.peak_memory_gib - 1)]
    cells += [f"{(rows.fits != rows.out_of_memory).mean():.0%}", mean(list(regrets(rows)))]
    return f"| {name} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=Path)
    parser.add_argument("--every", type=int, default=1)
    arguments = parser.parse_args()
    rows = pd.read_csv(arguments.data / "models_training.csv")[:: arguments.every]
    rows = predicted(rows, arguments.data.parent / "training_configs")
    print("| Source | Step (rows) | Bias | Memory (rows) | Right on fitting | Pick over the best (series) |")
    print("|---" * 6 + "|")
    for name, part in [*rows.groupby("source"), ("all", rows)]:
        print(figures(name, part))
    if arguments.rows:
        rows.to_csv(arguments.rows, index=False)


if __name__ == "__main__":
    main()
