"""Language models against published runs, and the fit of the engines' terms to them.

    python benchmarks/llm_accuracy.py DATA            # scores, with each model left out of the fit in turn
    python benchmarks/llm_accuracy.py DATA --cards    # with each card left out, and priced from its datasheet
    python benchmarks/llm_accuracy.py DATA --write    # store the fit in device_specs/defaults/engines.toml

DATA holds measurements/models_llm.csv and llm_configs/. Each row is run once with the shipped terms. Its
steps are kept as amounts of each term, so that a prediction under other terms is a sum over those steps.
"""

import argparse
import pickle
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import costmodel
from costmodel.common.progress import progress_bar
from costmodel.estimator.deployment import Deployment
from costmodel.hardware.engine_fit import ENGINE_TERMS, ENGINES_FILE, engine_terms
from costmodel.planning.generation import StaticBatch, estimate_batch
from costmodel.runtimes.engines.settings import ENGINES
from costmodel.serving import Concurrency
from costmodel.serving.llm.replica import Replica, Texts
from costmodel.serving.llm.simulation import LlmSimulation
from costmodel.serving.llm.step_times import Parts, StepTimes, part_of
from costmodel.timing.serving_step import host_counts, kernel_shares

RUNTIMES = [*ENGINES, "pytorch"]
NAMES = list(ENGINE_TERMS)
#: The last column of a step's amounts is the time that no term changes.
COLUMN = {name: index for index, name in enumerate([*NAMES, "fixed"])}
SETUP = ["model", "device", "runtime", "quantization", "kv_dtype", "tp", "pp", "ep", "max_batched_tokens"]
SCORED = {
    ("static", "total_time"): "Static batches, total time",
    ("offline", "throughput"): "Offline throughput",
    ("closed_loop", "time_per_token"): "Closed loop, time per token",
    ("closed_loop", "time_to_first_token"): "Closed loop, time to first token",
}
HELD = 0.88
#: An error of this size, as a logarithm, counts half. Two runs of one setup differ more in the first token.
NOISE = defaultdict(lambda: 0.08, time_to_first_token=0.25)


class Case(NamedTuple):
    """One measured figure of a row. A rate is kept as its inverse, so that each is a time."""

    row: int
    figure: str
    measured: float
    predicted: float
    #: A row for each kind of step: its amounts on the device, and in launching; and how much it counts.
    busy: np.ndarray
    launching: np.ndarray
    weights: np.ndarray


class Amounts(StepTimes):
    """Step times as vectors, whose product with the terms is the time."""

    def parts_of(self, step):
        runtime, parts = self._deployment.runtime, np.zeros((4, len(COLUMN)))
        terms = engine_terms(runtime)
        parts[0, -1] = step.pipeline_s
        for task, count in step.tasks:
            work, part = task.kernel.work, part_of(task)
            if counts := host_counts(work):
                for name, amount in counts.items():
                    parts[[part, 3] if task.duration_s else [3], COLUMN[name]] += amount * count * 1e-6
            elif runtime not in ENGINES:
                parts[[part, 3], -1] += task.duration_s * count, task.issue_s * count
            elif task.duration_s:
                shares = kernel_shares(work, task.timing)
                unscaled_s = task.duration_s * count / sum(terms[name] * shares[name] for name in shares)
                for name, share in shares.items():
                    parts[part, COLUMN[name]] += share * unscaled_s
                parts[3, COLUMN["launch_us"]] += task.issue_s * count / terms["launch_us"]
        return Parts(*parts)


def static_cases(row, deployment, amounts):
    batch = StaticBatch(deployment, int(row.batch), row.prompt, row.generate)
    llm = estimate_batch(batch, batch.sequences)
    sizes, counts = zip(*batch.prefills, (batch.middle, 0), strict=True)
    parts = [amounts.parts_of(batch.step(size)) for size in sizes]
    steps = np.array([sum(p[:3]) for p in parts]), np.array([p.launching for p in parts])
    reading, decoding = np.array(counts, float), np.eye(len(sizes))[-1]
    figures = {
        "total_time": (row.total_time_s, llm.total_time_s, reading + (row.generate - 1) * decoding),
        "time_to_first_token": (row.time_to_first_token_s, llm.time_to_first_token_s, reading),
        "time_per_token": (row.time_per_token_s, llm.time_per_token_s, decoding),
    }
    for figure, (measured, predicted, weights) in figures.items():
        if measured > 0:
            yield Case(row.Index, figure, measured, predicted, *steps, weights)
    if row.peak_memory_gib > 0:
        yield Case(
            row.Index, "memory", row.peak_memory_gib, llm.peak_memory_bytes / 2**30, *steps, 0 * reading
        )


def lengths(mean, spread):
    return np.linspace(mean * (1 - spread), mean * (1 + spread), 101).round() if spread > 0 else mean


def simulated_cases(row, deployment, amounts):
    requests = int(row.requests if row.requests > 0 else 10 * row.batch)
    clients = requests if row.mode == "offline" else int(row.batch)
    texts = Texts.drawn(lengths(row.prompt, row.spread), lengths(row.generate, row.spread), 0.0)
    replica = Replica(deployment, texts, int(row.max_sequences) if row.max_sequences > 0 else None)
    if replica.shortfall:
        print(f"Row {row.Index} is refused: {replica.shortfall}", file=sys.stderr)
        return
    run = LlmSimulation(replica, Concurrency(clients, requests=requests))
    stretches, columns = run._servers[0].stretches, run._columns
    middle_s = np.array([s.start_s + s.duration_s / 2 for s in stretches])

    def spent(starts_s, ends_s, each):
        """What a second in each stretch adds to the mean over the requests."""
        times_s, changes = np.r_[starts_s, ends_s], np.r_[each, -each] / len(each)
        order = times_s.argsort()
        return np.r_[0, changes[order].cumsum()][np.searchsorted(times_s[order], middle_s)]

    kinds, like = {}, []
    for s in stretches:
        tokens = sum(size for size, _ in s.chunks)
        key = (len(s.chunks), *(round(4 * np.log2(size + 1)) for size in (s.decoding, s.context, tokens)))
        like.append(kinds.setdefault(key, (len(kinds), s))[0])
    pairs = [amounts.busy_and_launching(s.decoding, s.context, s.chunks) for _, s in kinds.values()]
    steps = tuple(np.array(column) for column in zip(*pairs, strict=True))
    send_s, first_s = columns["send_s"], columns["send_s"] + columns["time_to_first_token_s"]
    figures = {
        "throughput": (1 / row.output_tokens_per_s, 1 / run.output_tokens_per_s, 1.0),
        "time_to_first_token": (
            row.time_to_first_token_s,
            run.time_to_first_token_s,
            spent(send_s, first_s, np.ones(len(send_s))),
        ),
        "time_per_token": (
            row.time_per_token_s,
            run.time_per_token_s,
            spent(first_s, send_s + columns["latency_s"], 1 / np.maximum(columns["generate"] - 1, 1)),
        ),
    }
    for figure, (measured, predicted, share) in figures.items():
        if measured > 0:
            weights = np.bincount(like, share * np.array([s.steps for s in stretches], float))
            yield Case(row.Index, figure, measured, predicted, *steps, weights)


def run_rows(data, rows, datasheets):
    cases, setups = [], rows.groupby(SETUP, dropna=False)
    with progress_bar("setups", len(setups), None) as advance:
        for _, group in setups:
            first = group.iloc[0].replace({np.nan: None})
            device = costmodel.device(first.device)
            options = {
                "runtime": first.runtime,
                "quantization": first.quantization or "none",
                "kv_dtype": first.kv_dtype,
                "parallel": costmodel.Parallel(tp=first.tp, pp=first.pp, ep=first.ep),
                "max_batched_tokens": first.max_batched_tokens and int(first.max_batched_tokens),
            }
            config = data / "llm_configs" / f"{first.model}.json"
            deployment = Deployment(config, device.datasheet() if datasheets else device, options)
            amounts = Amounts(deployment)
            for row in group.itertuples():
                cases += (static_cases if row.mode == "static" else simulated_cases)(row, deployment, amounts)
            advance()
    shipped = np.array([[engine_terms(runtime)[name] for name in NAMES] for runtime in RUNTIMES])
    return cases, shipped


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
        shared = [1.5 if name.endswith("_us") else 0.3 for name in NAMES]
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
    lines = ['data = "published runs of Argonne, NVIDIA, SemiAnalysis, Qwen and PipeWeave"', "", "[spreads]"]
    lines += [f"{figure} = {spread:.3f}" for figure, spread in spreads.items()]
    for index, (runtime, values) in enumerate(zip(RUNTIMES, problem.terms(changes), strict=True)):
        own = problem.of_step == index
        used = (problem.busy[own].any(axis=0) | problem.launching[own].any(axis=0))[:-1]
        # An engine has the shared value of a term that none of its own rows bears on.
        kept = [
            (n, v)
            for n, v, u in zip(NAMES, values, used, strict=True)
            if u or (runtime in ENGINES and n != "layer_us")
        ]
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
    spreads = {
        figure: np.exp(
            np.quantile(abs(np.log(table.ratio[(table["mode"] == mode) & (table.figure == figure)])), HELD)
        )
        for mode, figure in SCORED
    }
    if arguments.write:
        write(problem, changes, spreads)
    table["band"] = table.figure.map(
        spreads if arguments.write else costmodel.hardware.engine_fit.shipped_fit().spreads
    )
    print(f"With each {'card' if arguments.cards else 'model'} left out of the fit in turn")
    report(table, arguments.by.split(","))
    print("\nAs shipped, on the rows that were fitted:")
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
