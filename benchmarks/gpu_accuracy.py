"""The GPU model against public measurements that each fit has not seen. Deterministic; ten minutes.

    python -m benchmarks.gpu_accuracy DATA [--check | --record] [--plot FILE.png]

--check fails if a figure is worse than in gpu_accuracy.json, and --record rewrites that file.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from costmodel import Estimator
from costmodel.calibration.gpu.catalog_fit import Folds, spread
from costmodel.calibration.gpu.kernel_rows import as_measured
from costmodel.calibration.gpu.predictor import Predictor
from costmodel.calibration.gpu.public_data import read_public_data

RECORD = Path(__file__).with_suffix(".json")
#: Another build of numpy's linear algebra moves a figure by up to this much.
TOLERANCE = 0.003
COVERAGE = (0.80, 0.95)
KERNEL_TARGETS = {"gemm": (0.08, 0.12), "gemm_llm": (0.08, 0.12), "vector": (0.08, 0.12)}
KERNEL_TARGETS |= {"conv": (0.12, None), "attention": (0.12, None)}


class Figure(NamedTuple):
    name: str
    rows: int
    value: float
    target: float | None = None
    roofline: float | None = None


def mean_error(ratios):
    return float(np.mean(np.abs(np.asarray(ratios) - 1)))


def median_error(ratios):
    return float(np.median(np.abs(np.asarray(ratios) - 1)))


def model_table(folds, rows, kind):
    """A row a measurement, with each protocol's predicted over measured time."""
    data, table = folds.data, pd.DataFrame([row.cells for row in rows])
    plain = [row._replace(options=row.options | {"runtime": "plain"}) for row in rows]
    return table.assign(
        kind=kind,
        family=[row.family for row in rows],
        measured_ms=[1e3 * row.latency_s for row in rows],
        unseen=folds.family_left_out(rows),
        no_card=folds.card_left_out(rows),
        roofline=[
            data.graphs.estimate(Estimator(data.devices[row.device]), row).latency_s / row.latency_s
            for row in plain
        ],
    )


def model_figures(name, rows, target, no_card_target):
    roofline = mean_error(rows["roofline"])
    yield Figure(name, len(rows), mean_error(rows["unseen"]), target, roofline)
    yield Figure(f"{name}, card left out", len(rows), mean_error(rows["no_card"]), no_card_target, roofline)


def whole_model_figures(models, devices):
    nvidia = models["device"].map(lambda name: devices[name].cuda_capability is not None)
    transformers, images = models[models["kind"] == "transformer"], models[models["kind"] == "timm"]
    eager = transformers["exec"] == "eager"
    headline = transformers[eager & nvidia[transformers.index]]
    yield from model_figures("transformers, eager, NVIDIA", headline, 0.08, 0.13)
    neusight = headline["pred_neusight_ms"].astype(float) / headline["measured_ms"]
    yield Figure("NeuSight's own predictions of those", len(headline), mean_error(neusight))
    yield from model_figures(
        "transformers, eager, AMD", transformers[~nvidia[transformers.index]], None, None
    )
    yield from model_figures("transformers, compiled", transformers[~eager], None, None)
    for (mode, layout), rows in images.groupby(["exec", "layout"]):
        yield from model_figures(f"timm, {mode}, {layout}", rows, 0.10 if mode == "eager" else 0.12, 0.15)


def coverage_figures(models):
    """Each interval is sized without the rows that it is tried on: by family, or by card."""
    images = models[models["kind"] == "timm"]
    trials = (
        ("interval covers, measured card", images, "unseen", "family"),
        ("interval covers, card left out", models, "no_card", "device"),
    )
    for name, rows, column, group in trials:
        spreads = {key: spread(rows[rows[group] != key][column]) for key in rows[group].unique()}
        covered = np.abs(np.log(rows[column])) <= np.log(rows[group].map(spreads))
        yield Figure(name, len(rows), float(covered.mean()))


def roofline_ratios(rows, devices):
    estimators = {name: Estimator(device) for name, device in devices.items()}
    for row in rows:
        graph, options, *_ = as_measured(row)
        yield (
            estimators[row.device].estimate(graph, **options | {"runtime": "plain"}).latency_s / row.latency_s
        )


def kernel_figures(folds):
    """Each table's fifth of the shapes that no fit sees."""
    data = folds.data
    for table, rows in data.test_kernels.items():
        predictor = Predictor(data.observe_kernels(rows), data.devices)
        delayed = predictor.latencies_s(folds.without().values()) / predictor.measured_s
        # `estimate` knows nothing of the measuring program, so the targets are judged without its delay.
        had_delay, predictor.delay_s = predictor.delay_s.any(), np.zeros(len(rows))
        unseen = predictor.latencies_s(folds.without().values()) / predictor.measured_s
        no_card = np.zeros(len(rows))
        for index, card in enumerate(data.devices):
            if (own := predictor.cards == index).any():
                times_s = predictor.latencies_s(folds.without(card=card).values())
                no_card[own] = (times_s / predictor.measured_s)[own]
        roofline = median_error(list(roofline_ratios(rows, data.devices)))
        target, no_card_target = KERNEL_TARGETS[table]
        yield Figure(f"{table} (median)", len(rows), median_error(unseen), target, roofline)
        yield Figure(
            f"{table} (median), card left out", len(rows), median_error(no_card), no_card_target, roofline
        )
        if had_delay:
            yield Figure(f"{table} (median), with the harness's delay", len(rows), median_error(delayed))


def tensorrt_figures(folds, folder):
    table = pd.read_csv(folder / "measurements/models_tensorrt.csv").query("model == 'resnet18'")
    measured_s = table.groupby("dtype")["latency_ms"].min() / 1e3
    (card,), (batch,) = table["device"].unique(), table["batch"].unique()
    estimator = Estimator(folds.without().standalone(card), batch=int(batch))
    names = {"fp32_tf32_allowed": "tf32", "fp16": "float16", "int8": "int8"}

    def ratios(runtime):
        graph = folds.data.graphs["resnet18"]
        times = {
            new: estimator.estimate(graph, runtime=runtime, dtype=new).latency_s for new in names.values()
        }
        found = {new: times[new] / measured_s[old] for old, new in names.items()}
        speedup = found["float16"] / found.pop("int8")
        return found | {"int8 speed-up": speedup}

    roofline = ratios("plain")
    for name, ratio in ratios("tensorrt").items():
        yield Figure(f"TensorRT ResNet-18, {name}", 1, abs(ratio - 1), 0.2, abs(roofline[name] - 1))


def show(figures, models):
    print("| Data | Rows | Figure | Target | Plain roofline |\n|---|--:|--:|--:|--:|")
    for name, rows, value, target, roofline in figures:
        verdict = f"{target:.0%}{', missed' if value > target else ''}" if target else ""
        print(f"| {name} | {rows} | {value:.1%} | {verdict} | {f'{roofline:.0%}' if roofline else ''} |")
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
        for (kind, mode), rows in models.groupby(["kind", "exec"]):
            measured = rows["measured_ms"]
            panel.scatter(measured, measured * rows[column], s=9, alpha=0.7, label=f"{kind}, {mode}")
        panel.set(xscale="log", yscale="log", xlim=limits, ylim=limits, title=title, xlabel="measured (ms)")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_formatter(ticker.ScalarFormatter())
    panels[0].set_ylabel("predicted (ms)")
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=100)


def regressions(figures):
    recorded = json.loads(RECORD.read_text())
    for name, _, value, *_ in figures:
        if name.startswith("interval"):
            if not COVERAGE[0] <= value <= COVERAGE[1]:
                yield f"{name}: {value:.1%} is outside {COVERAGE[0]:.0%} to {COVERAGE[1]:.0%}"
        elif value > recorded[name] + TOLERANCE:
            yield f"{name}: {value:.1%}, up from {recorded[name]:.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    folds = Folds(data := read_public_data(arguments.data))
    tables = [model_table(folds, data.transformers, "transformer"), model_table(folds, data.images, "timm")]
    models = pd.concat(tables, ignore_index=True)
    figures = [
        *whole_model_figures(models, data.devices),
        *kernel_figures(folds),
        *tensorrt_figures(folds, arguments.data),
        *coverage_figures(models),
    ]
    show(figures, models)
    if arguments.plot:
        plot(models, arguments.plot)
    if arguments.record:
        RECORD.write_text(json.dumps({f.name: round(f.value, 4) for f in figures}, indent=2) + "\n")
    if arguments.check and (worse := list(regressions(figures))):
        sys.exit("Worse than recorded:\n" + "\n".join(worse))


if __name__ == "__main__":
    main()
