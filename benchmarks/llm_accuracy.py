"""Language models against published runs, and the fit of the engines' terms to them.

    python -m benchmarks.llm_accuracy DATA            # with each model left out of the fit in turn
    python -m benchmarks.llm_accuracy DATA --cards    # with each card left out, and priced from its datasheet
    python -m benchmarks.llm_accuracy DATA --write    # store the fit in device_specs/defaults/engines.toml

DATA holds measurements/models_llm.csv and llm_configs/. Refit whenever the GPU time model changes.
"""

import argparse
import pickle
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.llm_runs import NAMES, RUNTIMES, run_rows
from costmodel.hardware.engine_fit import ENGINE_TERMS, ENGINES_FILE, shipped_fit
from costmodel.runtimes.engines.settings import ENGINES

SCORED = {
    ("static", "total_time"): "Static batches, total time",
    ("offline", "throughput"): "Offline throughput",
    ("closed_loop", "time_per_token"): "Closed loop, time per token",
    ("closed_loop", "time_to_first_token"): "Closed loop, time to first token",
}
HELD = 0.88
#: An error of this size, as a logarithm, counts half. Two runs of one setup differ more in the first token.
NOISE = defaultdict(lambda: 0.08, time_to_first_token=0.15)


class Problem:
    """The logarithm of a term is its prior's, a change that all engines share, and an engine's own."""

    def __init__(self, rows, cases, shipped):
        self.table = rows.loc[[case.row for case in cases]].reset_index(names="row")
        for column in ("figure", "measured", "predicted"):
            self.table[column] = [getattr(case, column) for case in cases]
        self.runtime = self.table.runtime.map(RUNTIMES.index).to_numpy()
        sizes = [len(case.weights) for case in cases]
        self.starts, self.of_step = np.r_[0, np.cumsum(sizes)[:-1]], np.repeat(self.runtime, sizes)
        self.busy, self.launching = (
            np.concatenate([getattr(case, part) * case.weights[:, None] for case in cases])
            for part in ("busy", "launching")
        )
        self.scale = self.table.predicted.to_numpy() / self.by_term(shipped).sum(axis=1)
        self.prior = np.log([term.prior for term in ENGINE_TERMS.values()])
        shared = [0.7 if name.endswith("_us") else 0.3 for name in NAMES]
        self.spreads = np.r_[shared, np.tile([term.spread for term in ENGINE_TERMS.values()], len(RUNTIMES))]

    def by_term(self, terms):
        """Each case's time, by the term that it is due to."""
        values = np.c_[terms, np.ones(len(terms))][self.of_step]
        busy, launching = self.busy * values, self.launching * values
        return np.add.reduceat(
            np.where((busy.sum(1) >= launching.sum(1))[:, None], busy, launching), self.starts
        )

    def terms(self, changes):
        shared, *own = (changes * self.spreads).reshape(-1, len(NAMES))
        return np.exp(self.prior + shared + np.array(own))

    def ratios(self, changes):
        return self.by_term(self.terms(changes)).sum(axis=1) * self.scale / self.table.measured.to_numpy()

    def fit(self, used, changes=None, rounds=25):
        """Gauss-Newton on a robust loss. The rows of one setup share their errors, so they count as fewer."""
        table, changes = self.table, np.zeros(len(self.spreads)) if changes is None else changes
        noise = table.figure.map(NOISE).to_numpy()
        alike = table[used].groupby(["source", "runtime", "model", "figure"]).row.transform("size")
        counts = (alike**-0.5).reindex(table.index, fill_value=0).to_numpy()
        engines = np.c_[np.ones(len(table)), np.eye(len(RUNTIMES))[self.runtime]]
        for _ in range(rounds):
            times = self.by_term(self.terms(changes))
            errors = np.log(times.sum(axis=1) * self.scale / table.measured.to_numpy())
            shares = (times / times.sum(axis=1, keepdims=True))[:, :-1]
            slopes = (engines[:, :, None] * shares[:, None, :]).reshape(len(table), -1) * self.spreads
            weighted = slopes.T * (counts / (noise**2 + errors**2))
            step = np.linalg.solve(weighted @ slopes + np.eye(len(changes)), weighted @ errors + changes)
            changes = changes - step / max(np.abs(step * self.spreads).max() / 0.3, 1)
        return changes

    def left_out(self, column, changes):
        """Predicted over measured, for each case from a fit without the rows that share its `column`."""
        ratios = np.empty(len(self.table))
        for value in self.table[column].unique():
            out = (self.table[column] == value).to_numpy()
            ratios[out] = self.ratios(self.fit(~out, changes, rounds=12))[out]
        return ratios


def summary(group):
    """A rate's error is that of the rate, not of its inverse."""
    ratio = np.where(group.figure == "throughput", 1 / group.ratio, group.ratio)
    return pd.Series(
        {
            "rows": len(group),
            "median error": f"{np.median(abs(ratio - 1)):.1%}",
            "bias": f"{np.median(ratio) - 1:+.1%}",
            "in the interval": f"{(abs(np.log(ratio)) <= np.log(group.band)).mean():.0%}",
        }
    )


def report(table, by):
    for (mode, figure), title in SCORED.items():
        chosen = table[(table["mode"] == mode) & (table.figure == figure)]
        if len(chosen):
            print(f"\n{title}:", ", ".join(f"{name} {value}" for name, value in summary(chosen).items()))
            print(
                chosen.fillna(dict.fromkeys(by, ""))
                .groupby(by)[["figure", "ratio", "band"]]
                .apply(summary)
                .to_string()
            )


def write(problem, changes, spreads):
    lines = ["# Written by `python -m benchmarks.llm_accuracy DATA --write`."]
    lines += ['data = "published runs of Argonne, NVIDIA, SemiAnalysis, Qwen and PipeWeave"', "", "[spreads]"]
    lines += [f"{figure} = {spread:.3f}" for figure, spread in spreads.items()]
    for runtime, values in zip(RUNTIMES, problem.terms(changes), strict=True):
        # An engine has the shared value of a term that none of its own rows bears on.
        names = set(NAMES) - {"layer_us"} if runtime in ENGINES else {"step_us", "sequence_us", "layer_us"}
        kept = [(name, value) for name, value in zip(NAMES, values, strict=True) if name in names]
        lines += ["", f"[engines.{runtime}]", *(f"{name} = {float(f'{value:.3g}')}" for name, value in kept)]
    ENGINES_FILE.write_text("\n".join(lines) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cards", action="store_true")
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--every", type=int, default=1, help="take every so many rows")
    parser.add_argument("--by", default="source,runtime", help="columns to break the scores down by")
    parser.add_argument("--runs", type=Path, help="keep the rows' runs in this file, or read them from it")
    parser.add_argument("--csv", type=Path, help="write each figure with its ratio of predicted to measured")
    arguments = parser.parse_args()
    if arguments.write and arguments.cards:
        parser.error("--write fits to the cards as they are shipped, so it does not go with --cards")
    rows = pd.read_csv(arguments.data / "measurements/models_llm.csv")[:: arguments.every]
    if arguments.runs and arguments.runs.exists():
        cases, shipped = pickle.loads(arguments.runs.read_bytes())
    else:
        cases, shipped = run_rows(arguments.data, rows, arguments.cards)
        if arguments.runs:
            arguments.runs.write_bytes(pickle.dumps((cases, shipped)))
    memory = np.array([case.predicted / case.measured for case in cases if case.figure == "memory"])
    problem = Problem(rows, [case for case in cases if case.figure != "memory"], shipped)
    table, changes = problem.table, problem.fit(np.ones(len(problem.table), bool))
    # Llama 3 and 3.1 of one size are one architecture.
    table["architecture"] = table.model.str.replace("3.1", "3")
    table["ratio"] = problem.left_out("device" if arguments.cards else "architecture", changes)
    table["range"] = table.figure.where(table.runtime != "pytorch", "generate")
    spreads = shipped_fit().spreads
    if arguments.write:
        scored = table[[key in SCORED for key in zip(table["mode"], table.figure, strict=True)]]
        spreads = np.exp(abs(np.log(scored.ratio)).groupby(scored.range).quantile(HELD)).to_dict()
        write(problem, changes, spreads)
    table["band"] = table.range.map(spreads)
    print(f"With each {'card' if arguments.cards else 'model'} left out of the fit in turn")
    report(table, arguments.by.split(","))
    print("\nWith the terms that were shipped when the rows were run:")
    for (mode, figure), title in SCORED.items():
        chosen = table[(table["mode"] == mode) & (table.figure == figure)]
        print(
            f"  {title}: {summary(chosen.assign(ratio=chosen.predicted / chosen.measured))['median error']}"
        )
    print(f"Peak memory of generate: median error {np.median(abs(memory - 1)):.1%} over {len(memory)} rows\n")
    print(pd.DataFrame(problem.terms(changes), RUNTIMES, NAMES).T.round(2).to_string())
    if arguments.csv:
        table.to_csv(arguments.csv, index=False)


if __name__ == "__main__":
    main()
