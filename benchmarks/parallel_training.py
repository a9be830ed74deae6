"""Training steps over several GPUs against published runs, and the fit of what they add. Deterministic.

    python -m benchmarks.parallel_training DATA [--rows FILE.csv] [--as-run] [--fit [--specs FOLDER]]

DATA holds models_training.csv, with training_configs beside it. It scores the shipped fit, in half a minute.
--as-run adds the settings that a source is known to have used, and that the table has no column for.
--fit takes one Gauss-Newton step from the shipped values, in a minute, and scores each row with the values
that the step gives without that row's model. --specs writes those from all rows; repeat until they settle.
"""

import argparse
import json
from functools import cache, reduce
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import tomli_w
from scipy.optimize import least_squares

from costmodel import Cluster, Estimator, Parallel, Training, device, zoo
from costmodel.estimator.sources import checked_graph_of
from costmodel.hardware import training_fit
from costmodel.timing.gpu.terms import architecture_of

LAYOUT = ["dp", "tp", "pp", "cp", "virtual_stages", "sequence_parallel", "zero"]
JOB = ["source", "model", "device", "devices", "seq", "batch"]
#: By source: further fields of Training, and of Parallel.
AS_RUN = {
    "dgxc": ({"gradient_dtype": "weights"}, {"overlap_tp": True}),
    "foundry": ({"loss": "fused-cross-entropy"}, {}),
    "simumax": ({}, {"balance_stages": False}),
    "vtrain": ({}, {"balance_stages": False}),
}
#: Runs that are alike in these differ only in how many replicas there are, so together they weigh as one.
LOAD = ["source", "model", "device", "seq", "micro_batch", "tp", "pp", "cp", "recompute"]
MEGATRON = "runtime == 'megatron'"
#: Each fitted value by its path in training.toml: the value that it is drawn to, and the rows it bears on.
TERMS = {
    "tensor_power.ampere": (1.0, "architecture == 'ampere'"),
    "tensor_power.blackwell": (1.0, "architecture == 'blackwell'"),
    "trainers.megatron.issue_factor": (1.0, MEGATRON),
    "trainers.megatron.exposed_issue": (0.1, MEGATRON),
    "trainers.megatron.resharding_issue_us": (100.0, "sequence_parallel or cp > 1"),
    "trainers.megatron.straggling": (0.05, "tp * cp > 1"),
    "trainers.megatron.handover_us": (300.0, "pp > 1"),
    "trainers.megatron.cached_share": (0.5, "note == 'reserved memory'"),
    "attention_efficiency.hopper": (1.0, f"{MEGATRON} and architecture == 'hopper'"),
    "trainers.pytorch.attention_efficiency.ampere": (1.0, f"not {MEGATRON} and architecture == 'ampere'"),
    "trainers.pytorch.attention_efficiency.hopper": (1.0, f"not {MEGATRON} and architecture == 'hopper'"),
}
#: In the logarithm: the step of a derivative, where an error stops counting as its square, and the pull.
NUDGE, ROBUST_SCALE, PULL = 0.1, 0.03, 2.0
#: It is fitted to the verdicts alone. To say that a run fits, which then fails, is the worse mistake.
STRANDED, COST_OF_A_FAILURE = "trainers.megatron.stranded_share", 2


@cache
def graph_of(configs, model, seq, attention):
    config = json.loads((configs / f"{model}.json").read_text())
    config["n_positions" if "n_positions" in config else "max_position_embeddings"] = seq
    return checked_graph_of(zoo.causal_lm(config, seq=seq, attention=attention))


def estimate_row(estimator, configs, row, as_run=False):
    network_gb_s = None if pd.isna(row.network_gb_s) else row.network_gb_s
    of_training, of_layout = AS_RUN.get(row.source, ({}, {})) if as_run else ({}, {})
    return estimator.on(Cluster.of(row.device, row.devices, row.per_node, network_gb_s)).estimate(
        graph_of(configs, row.model, row.seq, row.attention),
        batch=row.batch,
        dtype=row.dtype,
        runtime=row.runtime,
        training=Training(row.optimizer, row.recompute, row.micro_batch, **of_training),
        parallel=Parallel(**{name: getattr(row, name) for name in LAYOUT}, **of_layout),
    )


def value_of(fit, term):
    return reduce(dict.__getitem__, term.split("."), fit.model_dump())


def changed(fit, values):
    fields = fit.model_dump()
    for term, value in values.items():
        *path, last = term.split(".")
        reduce(dict.__getitem__, path, fields)[last] = float(f"{value:.3g}")
    return type(fit)(**fields)


def predicted(rows, configs, terms, as_run=False):
    """With the slopes of each row's log time and log memory in the logarithm of each of `terms`."""
    estimator, found, shipped = Estimator("h100"), {}, training_fit.shipped_fit()
    nudged = {term: changed(shipped, {term: value_of(shipped, term) * np.exp(NUDGE)}) for term in terms}
    rows = rows.assign(architecture=[architecture_of(device(name)) for name in rows.device])
    moves = {term: rows.eval(terms[term][1]) & ~rows.out_of_memory for term in terms}
    slopes = np.zeros((2, len(rows), len(terms)))

    def figures(row):
        est = estimate_row(estimator, configs, row, as_run)
        if pd.isna(row.peak_memory_gib):
            return est, np.array([est.latency_s, 1.0])
        held = est.reserved_memory_bytes if row.note == "reserved memory" else est.peak_memory_bytes
        return est, np.array([est.latency_s, held / 2**30])

    for row in rows.sort_values(["model", "seq", "micro_batch"]).itertuples():
        est, own = figures(row)
        spare_bytes = min(m.capacity_bytes - m.peak_bytes - m.reserve_bytes for m in est.rows("memory"))
        low_s, high_s = est.interval_s or (np.nan, np.nan)
        found[row.Index] = {
            **{"time_s": own[0], "low": low_s / own[0], "high": high_s / own[0], "memory_gib": own[1]},
            **{"fits": est.fits, "spare_share": spare_bytes / est.memory_by_kind_bytes["activations"]},
            **{f"{phase}_s": time_s for phase, time_s in est.time_by_phase_s.items()},
            "host_wait_s": est.host_wait_s,
        }
        for index, (term, fit) in enumerate(nudged.items()):
            if moves[term][row.Index]:
                with patch.object(training_fit, "shipped_fit", lambda fit=fit: fit):
                    moved = np.log(value_of(fit, term) / value_of(shipped, term))
                    slopes[:, row.Index, index] = np.log(figures(row)[1] / own) / moved
    return rows.join(pd.DataFrame.from_dict(found, orient="index")), slopes


def step_from(rows, slopes):
    """The change in each term's logarithm that fits `rows` best."""
    errors = np.log([rows.time_s / rows.step_time_s, rows.memory_gib / rows.peak_memory_gib])
    shipped, weights = (
        training_fit.shipped_fit(),
        rows.groupby(LOAD).source.transform("size").to_numpy() ** -0.5,
    )
    offsets = np.log([value_of(shipped, term) / prior for term, (prior, _) in TERMS.items()])

    def residuals(step):
        left = (errors + slopes[:, rows.index] @ step) / ROBUST_SCALE
        softened = np.sign(left) * np.sqrt(2 * np.sqrt(1 + left**2) - 2) * weights
        return np.concatenate([softened[np.isfinite(errors)], (offsets + step) * PULL])

    return least_squares(residuals, np.zeros(len(TERMS)), bounds=(-0.7, 0.7)).x


def verdicts(rows, stranded_share):
    more = stranded_share - value_of(training_fit.shipped_fit(), STRANDED)
    return rows.fits.where(rows.runtime != "megatron", rows.spare_share >= more)


def stranded_share(rows):
    costs = np.where(rows.out_of_memory, COST_OF_A_FAILURE, 1)
    return min(np.arange(0, 1, 0.05), key=lambda share: costs @ (verdicts(rows, share) == rows.out_of_memory))


def left_out(rows, slopes):
    """Each row as the fit without its model predicts it."""
    moved, fits = np.zeros((2, len(rows))), rows.fits.copy()
    for model, own in rows.groupby("model"):
        others = rows[rows.model != model]
        moved[:, own.index] = slopes[:, own.index] @ step_from(others, slopes)
        fits[own.index] = verdicts(own, stranded_share(others))
    time_s, memory_gib = np.array([rows.time_s, rows.memory_gib]) * np.exp(moved)
    return rows.assign(time_s=time_s, memory_gib=memory_gib, fits=fits)


def table_line(name, rows):
    def mean(errors):
        errors = errors.dropna().abs()
        return f"{errors.mean():.1%} ({len(errors)})" if len(errors) else ""

    step, memory = rows.time_s / rows.step_time_s - 1, rows.memory_gib / rows.peak_memory_gib - 1
    held = (rows.step_time_s / rows.time_s).between(rows.low, rows.high)[step.notna()].mean()
    right = (rows.fits != rows.out_of_memory).mean()
    return f"| {name} | {mean(step)} | {step.median():+.1%} | {held:.0%} | {mean(memory)} | {right:.0%} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=Path, help="write each row with its prediction")
    parser.add_argument("--as-run", action="store_true")
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--specs", type=Path)
    arguments = parser.parse_args()
    table, configs = (
        pd.read_csv(arguments.data / "models_training.csv"),
        arguments.data / "../training_configs",
    )
    shipped, slopes = predicted(table, configs, TERMS if arguments.fit else {}, arguments.as_run)
    rows = left_out(shipped, slopes) if arguments.fit else shipped
    print("| Source | Step (rows) | Bias | In the interval | Memory (rows) | Right on fitting |")
    print("|---" * 6 + "|")
    for name, part in [*rows.groupby("source"), ("all", rows)]:
        print(table_line(name, part))
    failed = rows[rows.out_of_memory]
    print(f"Of the {len(failed)} runs that failed, {(~failed.fits).sum()} are said not to fit.")
    if arguments.rows:
        rows.to_csv(arguments.rows, index=False)
    if arguments.fit:
        factors = dict(zip(TERMS, np.exp(step_from(shipped, slopes)), strict=True))
        print("The step changes the terms by at most", f"{max(abs(f - 1) for f in factors.values()):.0%}.")
    if arguments.fit and arguments.specs:
        fit = training_fit.shipped_fit()
        values = {term: value_of(fit, term) * factor for term, factor in factors.items()}
        values[STRANDED] = stranded_share(shipped)
        values["spread"] = np.exp(np.abs(np.log(rows.time_s / rows.step_time_s)).quantile(0.88))
        text = tomli_w.dumps(changed(fit, values).model_dump(exclude_defaults=True))
        (arguments.specs / training_fit.DEFAULTS_FILE).write_text(text)


if __name__ == "__main__":
    main()
