"""The simulation against recordings of a real Triton server.

    python -m benchmarks.serving_accuracy DATA_FOLDER

Nothing is fitted: the batch time is the recorded model's sleep, and both overheads are 2 ms.
"""

import argparse
import json
from pathlib import Path

import pandas as pd

from costmodel import serving

OVERHEADS = {"execution_overhead_s": 0.002, "request_overhead_s": 0.002}
COUNTS = ["success", "fail", "inference", "execution", "cache_hit", "cache_miss"]


def figures(send_s: pd.Series, latency_s: pd.Series, outcome: pd.Series) -> pd.Series:
    ok = latency_s[outcome == "ok"]
    span_s = (send_s + latency_s).max() - send_s.min()
    return pd.Series(
        {
            "mean": ok.mean(),
            "p95": ok.quantile(0.95),
            "p99": ok.quantile(0.99),
            "throughput": len(ok) / span_s,
        }
    )


def errors(folder: Path, times_from_stats: bool) -> pd.Series:
    """Signed errors in percent. Open-loop runs replay the recorded arrivals; closed ones make their own."""
    scenario = json.loads((folder / "scenario.json").read_text())
    load, stats = scenario["workload"], serving.read_stats(folder / "stats.json")
    if load["kind"] == "closed":
        workload = serving.Concurrency(load["concurrency"], load["duration_s"])
    else:
        workload = serving.Replay(folder / "requests.csv")

    def sleep_s(samples: int) -> float:
        return (scenario["a_ms"] + scenario["b_ms"] * samples) / 1e3

    if times_from_stats:  # these times already hold the execution overhead
        result = serving.simulate(folder, stats, workload, request_overhead_s=OVERHEADS["request_overhead_s"])
    else:
        result = serving.simulate(folder, sleep_s, workload, **OVERHEADS)
    real, ours = pd.read_csv(folder / "requests.csv"), result.requests
    measured = figures(real.send_ms / 1e3, real.latency_ms / 1e3, real.outcome)
    predicted = figures(ours.send_s, ours.latency_s, ours.outcome)
    counts = result.compare(stats).error.reindex([f"{name}_count" for name in COUNTS]).set_axis(COUNTS)
    return 100 * pd.concat([predicted / measured - 1, counts])


def summary(table: pd.DataFrame) -> str:
    size = table.abs()
    rows = {"median": size.median(), "90th percentile": size.quantile(0.9), "worst": size.max()}
    return pd.DataFrame(rows).T[table.columns].to_string(**STYLE)


STYLE = {"float_format": "{:.1f}".format, "na_rep": "-"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the data folder, or its triton folder")
    data = parser.parse_args().data
    root = data / "triton" if (data / "triton").is_dir() else data
    folders = [file.parent for file in sorted(root.glob("*/scenario.json"))]
    folders = [folder for folder in folders if not folder.name.startswith("probe_")]
    if not folders:
        parser.error(f"{root} holds no load recordings")
    table = pd.DataFrame({folder.name: errors(folder, False) for folder in folders}).T
    print(f"Error in percent\n{table.to_string(**STYLE)}\n")
    print(f"Absolute error over {len(table)} recordings\n{summary(table)}\n")
    table = pd.DataFrame({folder.name: errors(folder, True) for folder in folders}).T
    print(f"The same with batch times from each recording's own batch_stats\n{summary(table)}")


if __name__ == "__main__":
    main()
