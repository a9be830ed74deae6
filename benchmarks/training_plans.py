"""The planner's pick against published series of layouts, its search against trying all, and its speed.

    python -m benchmarks.training_plans DATA [--only picks|search|speed]

DATA holds models_training.csv, with training_configs beside it. Each part takes under a minute.
"""

import argparse
import time
from pathlib import Path

import pandas as pd

from benchmarks.parallel_training import JOB, graph_of
from costmodel import Cluster, Training, plan_training

SETTINGS = ["dp", "tp", "pp", "cp", "zero", "virtual_stages", "sequence_parallel", "micro_batch", "recompute"]
FEWEST_LAYOUTS = 3
#: A model, its sequence, its cluster and its batch.
SEARCHED = [
    ("llama3-8b", 2048, Cluster.of("a100-sxm4-40gb", 8), 16),
    ("gpt-22b", 2048, Cluster.of("h100-sxm", 16, network_gb_s=50), 32),
    ("mpt-1b", 2048, Cluster.of("l4", 4), 16),
]


def pick(configs, series):
    """The planner keeps to the settings that the series has, but searches the micro-batch.

    Its pick is its first layout that was timed. Those before it that crashed are counted.
    """
    job = series.iloc[0]
    network_gb_s = None if pd.isna(job.network_gb_s) else job.network_gb_s
    plan = plan_training(
        graph_of(configs, job.model, int(job.seq), job.attention),
        Cluster.of(job.device, job.devices, job.per_node, network_gb_s),
        batch=job.batch,
        dtype=job["dtype"],
        runtime=job.runtime,
        training=Training(job.optimizer),
        **{name: series[name].unique() for name in SETTINGS if name != "micro_batch"},
    )
    ranked = plan.table[SETTINGS].merge(series, on=SETTINGS)
    place = ranked.step_time_s.first_valid_index()
    best_s = series.step_time_s.min()
    over = {"pick": ranked.step_time_s[place], "median layout": series.step_time_s.median()}
    return {"source": job.source, "crashed": place > 0} | {k: s / best_s - 1 for k, s in over.items()}


def report_picks(data, configs):
    jobs = pd.read_csv(data / "models_training.csv").groupby(JOB)
    picks = pd.DataFrame(
        pick(configs, rows) for _, rows in jobs if rows.step_time_s.count() >= FEWEST_LAYOUTS
    )
    print(
        "| Source | Series | Pick over the best | Worst | Median layout over the best | First pick crashed |"
    )
    print("|---" * 6 + "|")
    for name, part in [*picks.groupby("source"), ("all", picks)]:
        shares = [f"{s:.1%}" for s in (part.pick.mean(), part.pick.max(), part["median layout"].mean())]
        print(f"| {name} | {len(part)} | {' | '.join(shares)} | {part.crashed.sum()} |")


def report_search(data, configs):
    everything = {"zero": range(4), "virtual_stages": [1, 2, 4], "sequence_parallel": [False, True]}
    everything |= {"micro_batch": [1, 2, 4, 8], "recompute": ["none", "full"]}
    for model, seq, cluster, batch in SEARCHED:
        graph, job = graph_of(configs, model, seq, "flash"), {"dtype": "bfloat16", "runtime": "megatron"}
        plans = [plan_training(graph, cluster, batch=batch, **job, **listed) for listed in ({}, everything)]
        found = [f"{p.table.latency_s[0]:.3f} s of {len(p.table) + len(p.rejected)} layouts" for p in plans]
        print(f"{model} on {cluster}: the search finds {found[0]}, and a full grid {found[1]}")


def report_speed(data, configs):
    start_s = time.process_time()
    graph, pod = graph_of(configs, "gpt-175b", 2048, "flash"), Cluster.of("h100-sxm", 512)
    plan = plan_training(graph, pod, batch=1536, dtype="bfloat16", runtime="megatron")
    tried = len(plan.table) + len(plan.rejected)
    print(f"175B on 512 GPUs: {tried} layouts in {time.process_time() - start_s:.1f} s of one core")


def main():
    parts = {"picks": report_picks, "search": report_search, "speed": report_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=list(parts))
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else parts:
        parts[name](arguments.data, arguments.data.parent / "training_configs")


if __name__ == "__main__":
    main()
