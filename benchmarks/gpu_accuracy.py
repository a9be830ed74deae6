"""The GPU model against public measurements. Deterministic.

    python -m benchmarks.gpu_accuracy DATA [--check | --record]
    python -m benchmarks.gpu_accuracy DATA --left-out [--timm CACHE] [--plot PNG] [--specs FOLDER] [--record]

It scores the shipped specs, in about a minute. --left-out instead refits without each group of families, each
card and each source, which gives the figures of docs/accuracy.md: run it whenever the model changes.
--timm adds the graphs that benchmarks.timm_graphs traced, and --specs writes the fit of all the rows.
--check fails if a figure is worse than in gpu_accuracy.json, and --record rewrites those figures.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import costmodel
from costmodel import Estimator
from costmodel.calibration.gpu.catalog_fit import Folds, write_specs
from costmodel.calibration.gpu.intervals import (
    SMALL_BATCH,
    spread,
    spreads_of,
    trials_of,
    with_small_batches,
)
from costmodel.calibration.gpu.kernel_rows import as_measured
from costmodel.calibration.gpu.predictor import Predictor
from costmodel.calibration.gpu.public_data import read_public_data
from costmodel.hardware.gpu_fit import TERMS
from costmodel.timing.gpu.terms import shipped_defaults, term_values

RECORD = Path(__file__).with_suffix(".json")
#: Another build of numpy's linear algebra moves a refitted figure by up to this much.
TOLERANCE = 0.003
COVERAGE = (0.80, 0.95)
#: The terms that describe a host.
HOST = [list(TERMS).index(name) for name in ("call_overhead_us", "entry_us", "host_slowness")]
#: How the TensorRT rows were timed.
ENGINE = {"runtime": "tensorrt", "cuda_graph": True}


class Figure(NamedTuple):
    name: str
    rows: int
    value: float
    roofline: float | None = None


def mean_error(ratios):
    return float(np.mean(np.abs(np.asarray(ratios) - 1)))


def median_error(ratios):
    return float(np.median(np.abs(np.asarray(ratios) - 1)))


def shipped_figures(data, folder):
    """Most of these rows were fitted, so the figures only guard against a change for the worse."""
    devices = {name: costmodel.device(name) for name in data.devices}
    models = model_table(data, shipped=lambda rows: data.ratios(rows, lambda row: devices[row.device]))
    for name, rows in model_groups(models, devices):
        yield Figure(name, len(rows), mean_error(rows["shipped"]))
    values = np.array(
        [list(term_values(devices[card], shipped_defaults()).values()) for card, _ in data.machines]
    )
    for table, rows in data.test_kernels.items():
        predictor = Predictor(data.observe_kernels(rows), data.devices, data.machines)
        yield Figure(f"{table} (median)", len(rows), median_error(undelayed_ratios(predictor, values)))
    yield from tensorrt_figures(data, folder, costmodel.device)
    trials = trials_of(data, lambda row: devices[row.device])
    yield from small_batch_figures(trials, lambda source: shipped_defaults().spreads)


def left_out_figures(folds, models, trials, spreads, folder):
    for name, rows in model_groups(models, folds.data.devices):
        roofline = mean_error(rows["roofline"]) if rows["roofline"].notna().all() else None
        yield Figure(name, len(rows), mean_error(rows["unseen"]), roofline)
        yield Figure(f"{name}, card left out", len(rows), mean_error(rows["no_card"]), roofline)
        if name == "transformers, eager, NVIDIA":
            neusight = rows["pred_neusight_ms"].astype(float) / rows["measured_ms"]
            yield Figure("NeuSight's own predictions of those", len(rows), mean_error(neusight))
    yield from kernel_figures(folds)
    yield from tensorrt_figures(folds.data, folder, folds.whole.standalone)
    yield from coverage_figures(models)
    yield from small_batch_figures(
        trials, lambda source: with_small_batches(spreads, [t for t in trials if t.row.source != source])
    )


def small_batch_figures(trials, spreads_without):
    small = [trial for trial in trials if trial.row.batch <= SMALL_BATCH]
    launched = [trial for trial in small if trial.is_launched_by_a_framework]
    engines = [trial for trial in small if not trial.is_launched_by_a_framework]
    large = [trial for trial in trials if trial.row.batch > SMALL_BATCH]
    spreads = {source: spreads_without(source) for source in {trial.row.source for trial in trials}}
    groups = (
        ("TensorRT and CUDA graphs", engines, False),
        ("unknown host", launched, False),
        ("host_cpu from another row", [trial for trial in launched if trial.with_host], True),
        ("the same sources above batch 8", large, False),
    )
    covered = np.mean([trial.is_held(spreads[trial.row.source]) for trial in small])
    yield Figure("interval covers, small batches", len(small), float(covered))
    for name, rows, knows_host in groups:
        ratios = [(t.with_host if knows_host else t.times).latency_s / t.row.latency_s for t in rows]
        held = np.mean([t.is_held(spreads[t.row.source], knows_host) for t in rows])
        bounds = np.array([t.interval_s(spreads[t.row.source], knows_host) for t in rows])
        yield Figure(f"small batches, {name} (median)", len(rows), median_error(ratios))
        yield Figure(f"held by its interval, {name}", len(rows), float(held))
        yield Figure(
            f"width of that interval, {name}", len(rows), np.median(bounds[:, 1] / bounds[:, 0]) ** 0.5 - 1
        )


def show_sources(trials):
    rows = [
        (t.row.source, t.row.device, t.row.cells["runtime"], t.times.latency_s / t.row.latency_s - 1)
        for t in trials
        if t.row.batch <= SMALL_BATCH
    ]
    table = pd.DataFrame(rows, columns=["source", "device", "runtime", "error"])
    by_source = table.groupby(["source", "device", "runtime"])["error"].agg(["size", "median"])
    print(f"\nSmall batches:\n{by_source.round(2).to_string()}")


def model_table(data, **protocols):
    """A row a measurement, and a column for each protocol's predicted over measured time."""
    rows = [*data.transformers, *data.images]
    return pd.DataFrame([row.cells for row in rows]).assign(
        kind=["transformer"] * len(data.transformers) + ["timm"] * len(data.images),
        family=[row.family for row in rows],
        measured_ms=[1e3 * row.latency_s for row in rows],
        **{name: ratios(rows) for name, ratios in protocols.items()},
    )


def left_out_table(folds, traced):
    data = folds.data

    def roofline(rows):
        plain = [row._replace(options=row.options | {"runtime": "plain"}) for row in rows]
        return data.ratios(plain, lambda row: data.devices[row.device])

    # No row of the transformers is fitted, so only their card is left out.
    seen = [each._replace(family="") for each in data.observe_models(data.transformers)]
    seen += [*data.observe_models(data.images), *(each.observation for each in traced)]
    more = [
        cells | {"kind": "traced", "family": o.family, "measured_ms": 1e3 * o.latency_s}
        for cells, o, _ in traced
    ]
    models = pd.concat([model_table(data, roofline=roofline), pd.DataFrame(more)], ignore_index=True)
    return models.assign(unseen=folds.left_out(seen), no_card=folds.left_out(seen, cards=True))


def model_groups(models, devices):
    transformers, images = models[models["kind"] == "transformer"], models[models["kind"] == "timm"]
    nvidia = transformers["device"].map(lambda name: devices[name].cuda_capability is not None)
    eager = transformers["exec"] == "eager"
    yield "transformers, eager, NVIDIA", transformers[eager & nvidia]
    yield "transformers, eager, AMD", transformers[~nvidia]
    yield "transformers, compiled", transformers[~eager]
    for (mode, layout), rows in images.groupby(["exec", "layout"]):
        yield f"timm, {mode}, {layout}", rows
    for mode, rows in models[models["kind"] == "traced"].groupby("exec"):
        yield f"all of timm, {mode}", rows


def coverage_figures(models):
    """Each interval is sized without the rows that it is tried on: by family, or by card."""
    images = models[models["kind"] != "transformer"]
    trials = (
        ("interval covers, measured card", images, "unseen", "family"),
        ("interval covers, card left out", models, "no_card", "device"),
    )
    for name, rows, column, group in trials:
        spreads = {key: spread(rows[rows[group] != key][column]) for key in rows[group].unique()}
        covered = np.abs(np.log(rows[column])) <= np.log(rows[group].map(spreads))
        yield Figure(name, len(rows), float(covered.mean()))


def undelayed_ratios(predictor, values):
    """`estimate` knows nothing of the measuring program, so it is judged without that program's delay."""
    return (predictor.latencies_s(values) - predictor.delay_s) / predictor.measured_s


def roofline_ratios(rows, devices):
    estimator = Estimator(next(iter(devices.values())))
    for row in rows:
        graph, options, *_ = as_measured(row)
        plain = estimator.on(devices[row.device]).estimate(graph, **options | {"runtime": "plain"})
        yield plain.latency_s / row.latency_s


def with_their_hosts(fit, whole):
    """The values of the specs, with the host of each measuring program as the whole fit found it."""
    values = fit.typical_values
    values[:, HOST] = whole.values[:, HOST]
    return values


def kernel_figures(folds):
    """Each table's fifth of the shapes that no fit sees."""
    data, values = folds.data, with_their_hosts(folds.whole, folds.whole)
    for table, rows in data.test_kernels.items():
        predictor, name = folds.predictor(data.observe_kernels(rows)), f"{table} (median)"
        no_card, cards = np.zeros(len(rows)), np.array([row.device for row in rows])
        for card in set(cards.tolist()):
            unseen = with_their_hosts(folds.without(card=card), folds.whole)
            no_card[cards == card] = undelayed_ratios(predictor, unseen)[cards == card]
        roofline = median_error(list(roofline_ratios(rows, data.devices)))
        yield Figure(name, len(rows), median_error(undelayed_ratios(predictor, values)), roofline)
        yield Figure(f"{name}, card left out", len(rows), median_error(no_card), roofline)
        if predictor.delay_s.any():
            delayed = predictor.latencies_s(values) / predictor.measured_s
            yield Figure(f"{name}, with the harness's delay", len(rows), median_error(delayed))


def tensorrt_figures(data, folder, device_named):
    table = pd.read_csv(folder / "measurements/models_tensorrt.csv").query("model == 'resnet18'")
    measured_s = table.groupby("dtype")["latency_ms"].min() / 1e3
    (card,), (batch,) = table["device"].unique(), table["batch"].unique()
    estimator = Estimator(device_named(card), batch=int(batch))
    names = {"fp32_tf32_allowed": "tf32", "fp16": "float16", "int8": "int8"}

    def ratios(**options):
        found = {
            new: estimator.estimate(data.graphs["resnet18"], dtype=new, **options).latency_s / measured_s[old]
            for old, new in names.items()
        }
        speedup = found["float16"] / found.pop("int8")
        return found | {"int8 speed-up": speedup}

    roofline = ratios(runtime="plain")
    for name, ratio in ratios(**ENGINE).items():
        yield Figure(f"TensorRT ResNet-18, {name}", 1, abs(ratio - 1), abs(roofline[name] - 1))


def show(figures):
    print("| Data | Rows | Figure | Plain roofline |\n|---|--:|--:|--:|")
    for name, rows, value, roofline in figures:
        print(f"| {name} | {rows} | {value:.1%} | {f'{roofline:.0%}' if roofline else ''} |")


def show_worst(models):
    worst = models.assign(error=models["unseen"] - 1).sort_values("error", key=abs, ascending=False)
    columns = ["model", "device", "exec", "layout", "dtype", "batch", "error"]
    print(f"\nThe worst whole models:\n{worst[columns].head(12).to_string(index=False, na_rep='')}")


def plot(models, path):
    from matplotlib import pyplot, ticker

    figure, panels = pyplot.subplots(1, 2, figsize=(9, 4.4), sharey=True, layout="constrained")
    limits = np.array([0.7 * models["measured_ms"].min(), 1.4 * models["measured_ms"].max()])
    for panel, column, title in zip(
        panels, ("unseen", "no_card"), ("Model left out", "Model and card left out"), strict=True
    ):
        panel.fill_between(limits, limits / 1.2, limits * 1.2, color="0.9", label="within 20%")
        for (kind, mode), rows in models.replace({"kind": {"traced": "timm"}}).groupby(["kind", "exec"]):
            measured = rows["measured_ms"]
            panel.scatter(measured, measured * rows[column], s=6, alpha=0.6, label=f"{kind}, {mode}")
        panel.set(xscale="log", yscale="log", xlim=limits, ylim=limits, title=title, xlabel="measured (ms)")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_formatter(ticker.ScalarFormatter())
    panels[0].set_ylabel("predicted (ms)")
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=100)


def regressions(figures, recorded):
    for name, _, value, *_ in figures:
        if name.startswith("interval"):
            if not COVERAGE[0] <= value <= COVERAGE[1]:
                yield f"{name}: {value:.1%} is outside {COVERAGE[0]:.0%} to {COVERAGE[1]:.0%}"
        elif not name.startswith("held") and value > recorded.get(name, value) + TOLERANCE:
            yield f"{name}: {value:.1%}, up from {recorded[name]:.1%}"


def read_traced(data, arguments):
    from benchmarks.timm_observations import traced_models

    families = {row.model: row.family for row in data.images}
    tables = arguments.data / "measurements"
    return list(traced_models(arguments.timm, arguments.kept, tables, families, arguments.a_family))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--left-out", action="store_true")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--timm", type=Path)
    parser.add_argument("--kept", type=Path, help="a folder that keeps the kernels of the traced graphs")
    parser.add_argument("--a-family", type=int, help="score only so many traced networks of each family")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--specs", type=Path)
    arguments = parser.parse_args()
    if (arguments.plot or arguments.specs) and not arguments.left_out:
        parser.error("--plot and --specs need --left-out")
    data = read_public_data(arguments.data)
    if arguments.left_out:
        traced = read_traced(data, arguments) if arguments.timm else []
        folds = Folds(data, [each.observation for each in traced if each.is_fitted])
        models, trials = left_out_table(folds, traced), folds.small_batch_trials()
        images = models[models["kind"] != "transformer"]
        spreads = spreads_of(images["unseen"], images["no_card"], trials)
        if arguments.specs:
            write_specs(folds.whole, spreads, arguments.specs)
        show(figures := list(left_out_figures(folds, models, trials, spreads, arguments.data)))
        show_worst(models)
        show_sources(trials)
        if arguments.plot:
            plot(models, arguments.plot)
    else:
        show(figures := list(shipped_figures(data, arguments.data)))
    recorded, part = json.loads(RECORD.read_text()), "left out" if arguments.left_out else "shipped"
    if arguments.check and (worse := list(regressions(figures, recorded[part]))):
        sys.exit("Worse than recorded:\n" + "\n".join(worse))
    if arguments.record:
        recorded[part] = {figure.name: round(figure.value, 4) for figure in figures}
        RECORD.write_text(json.dumps(recorded, indent=2) + "\n")


if __name__ == "__main__":
    main()
