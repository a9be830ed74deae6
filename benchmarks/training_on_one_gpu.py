"""Training steps on one GPU against public measurements.

    python -m benchmarks.training_on_one_gpu MEASUREMENTS CACHE [--only transformers|timm] [--csv FILE]

timm's models are traced once, into the folder CACHE. Each is scored with its family left out of the fit of
backward.toml, which `--specs device_specs` writes.
"""

import argparse
import os
import random
import re
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w
from scipy.optimize import least_squares

import costmodel
from benchmarks import timm_graphs
from costmodel import Training
from costmodel.common.cache import collector_paused
from costmodel.estimator.sources import checked_graph_of
from costmodel.hardware.backward_fit import DEFAULTS_FILE, BackwardFit, shipped_fit
from costmodel.timing.gpu.launch import slower
from costmodel.timing.training_kernels import slow_loop

#: A forward pass takes about half as long as its backward pass. One above this share was held up.
STALLED = 0.7
#: The table's PyTorch 1.12 took this much longer than 2.4 at the median, in inference on the same card.
#: The fit allows for it, so that no term learns the slowness of old libraries.
LIBRARY_AGE = 1.09
TERMS = [name for name in BackwardFit.model_fields if name != "data"]


def transformer_graph(measurements, row):
    """The exported model as it was trained: with its dropouts again, and BERT with its pretraining head."""
    graph = costmodel.load(measurements.parent / "graphs" / f"{row.model}.onnx")

    def add(name, op, *inputs, **data):
        graph.add_node(name, op=op, **({"inputs": list(inputs), "outputs": [name]} if inputs else {}), **data)
        graph.add_edges_from((source, name) for source in inputs)
        return name

    def drop(source, reader):
        inputs = graph.nodes[reader]["inputs"]
        inputs[inputs.index(source)] = dropout = add(f"{source} dropped", "Dropout", source)
        graph.remove_edge(source, reader)
        graph.add_edge(dropout, reader)

    norms = [name for name, op in graph.nodes(data="op") if op == "LayerNormalization"]
    for softmax in [name for name, op in graph.nodes(data="op") if op == "Softmax"]:
        drop(softmax, next(graph.successors(softmax)))
    for total in [graph.nodes[norm]["inputs"][0] for norm in norms]:
        drop(graph.nodes[total]["inputs"][row.arch == "gpt2"], total)
    if row.head == "pretraining":
        square, vector, bias = (
            add(f"head.{shape}", "Weight", shape=shape)
            for shape in ((row.hidden,) * 2, (row.hidden,), (row.vocab,))
        )
        mixed = add("head.gelu", "Gelu", add("head.dense", "MatMul", norms[-1], square))
        table = add("head.table", "Transpose", "m.bert.embeddings.word_embeddings.weight")
        scores = add("head.decoder", "MatMul", add("head.norm", "LayerNormalization", mixed, vector), table)
        graph.graph["outputs"].append(add("head.logits", "Add", scores, bias))
    return graph


def transformer_table(measurements):
    rows = pd.read_csv(measurements / "models_transformer.csv")
    rows = rows[(rows["mode"] == "train") & rows["parallel"].isna()].copy()
    graphs = {
        row.model: transformer_graph(measurements, row) for row in rows.drop_duplicates("model").itertuples()
    }
    for row in rows.itertuples():
        options = {"batch": row.batch, "dtype": "float32", "training": Training("none")}
        step = costmodel.estimate(graphs[row.model], row.device, **options)
        kernels = step.kernels
        # The loss's forward pass was not timed.
        untimed_s = kernels.time_s[(kernels.module == "loss") & (kernels.phase == "forward")].sum()
        rows.loc[row.Index, "predicted_ms"] = 1e3 * (step.latency_s - untimed_s)
        rows.loc[row.Index, "predicted_backward_ms"] = 1e3 * step.time_by_phase_s["backward"]
    return rows.assign(
        error=rows.predicted_ms / rows.latency_ms - 1,
        backward_error=rows.predicted_backward_ms / rows.backward_ms - 1,
        neusight_error=rows.pred_neusight_ms / rows.latency_ms - 1,
        stalled=rows.forward_ms > STALLED * rows.backward_ms,
    )


def report_transformers(rows):
    shown = ["device", "model", "batch", "latency_ms", "error", "backward_error", "neusight_error", "stalled"]
    print(rows[shown].to_string(index=False, float_format="{:.3f}".format))
    for name, part in (("all rows", rows), ("not stalled", rows[~rows.stalled])):
        errors = part[["error", "backward_error", "neusight_error"]].abs().mean()
        print(
            f"{name}: {len(part)} rows; step {errors.iloc[0]:.1%}, backward pass {errors.iloc[1]:.1%}, ",
            end="",
        )
        print(f"NeuSight's step {errors.iloc[2]:.1%}")


def timm_graph(cache, model, side):
    """Attention was not fused then."""
    os.environ["TIMM_FUSED_ATTN"] = "0"
    if not (path := timm_graphs.path_of(cache, model, side)).exists():
        with collector_paused():
            timm_graphs.trace(cache, model, side)
    return timm_graphs.read(path)


def timm_steps(measurements, cache, sample=None):
    """Each row with its estimate. In a random order, a run that is cut short is still a fair sample."""
    groups = list(pd.read_csv(measurements / "models_training_timm.csv").groupby(["model", "img_size"]))
    for (model, side), rows in random.Random(0).sample(groups, len(groups))[:sample]:
        graph = timm_graph(cache, model, int(side))
        if isinstance(graph, str):
            print(f"{model}: {graph}")
            continue
        estimator, graph = costmodel.Estimator(rows.device.iloc[0]), checked_graph_of(graph)
        for row in rows.itertuples():
            layout = "channels_last" if row.layout == "nhwc" else None
            options = {"batch": row.batch, "dtype": row.dtype, "layout": layout}
            yield row, estimator.estimate(graph, training=Training(row.optimizer), **options)


def family_of(model):
    return re.split(r"v\d|[\d_]", re.sub(r"^(tf|legacy|gluon)_", "", model))[0]


def slow_loops(step):
    """Each kernel that a term of backward.toml bears on: the term, its seconds a cycle, and its time now."""
    device = step._run.setups[0].device
    loops = ((slow_loop(task.kernel.work, device), task) for task in step._run.order if task.duration_s)
    return [(TERMS.index(loop[0]), loop[1], task.duration_s) for loop, task in loops if loop]


def timm_table(measurements, cache, sample):
    """With the `loops` of each row."""
    rows = pd.DataFrame(
        row._asdict()
        | {"predicted_ms": 1e3 * step.latency_s, "fits": step.fits, "marked": step.inaccurate_share}
        | {"loops": slow_loops(step)}
        for row, step in timm_steps(measurements, cache, sample)
    )
    return rows.assign(family=rows.model.map(family_of))


class Refit:
    """The rows' times for other values of the terms, without estimating them again."""

    def __init__(self, rows):
        self.rows, self.shipped = rows, np.array([getattr(shipped_fit(), term) for term in TERMS])
        places, terms, self.cycle_s, self.now_s = np.array(
            [(place, *loop) for place, loops in enumerate(rows.loops) for loop in loops]
        ).T
        self.places, self.terms = places.astype(int), terms.astype(int)
        self.busy_s = np.maximum(self.now_s**4 - (self.shipped[self.terms] * self.cycle_s) ** 4, 0) ** 0.25

    def ratios(self, values):
        """Predicted over measured."""
        changes_s = slower(self.busy_s, values[self.terms] * self.cycle_s) - self.now_s
        predicted_ms = self.rows.predicted_ms + 1e3 * np.bincount(self.places, changes_s, len(self.rows))
        return (predicted_ms / self.rows.step_time_ms).to_numpy()

    def fitted(self, chosen):
        def residuals(logs):
            return np.log(LIBRARY_AGE * self.ratios(np.exp(logs)))[chosen]

        return np.exp(least_squares(residuals, np.log(self.shipped), loss="soft_l1", f_scale=0.07).x)

    def left_out(self):
        """Each row with the values that the other families give."""
        ratios = np.zeros(len(self.rows))
        for family in self.rows.family.unique():
            own = (self.rows.family == family).to_numpy()
            ratios[own] = self.ratios(self.fitted(~own))[own]
        return ratios


def report_timm(rows, specs):
    refit = Refit(rows)
    rows["error"] = refit.left_out() - 1
    for name, part in (("all rows", rows), *rows.groupby("layout")):
        errors, aged = part.error.abs(), ((part.error + 1) * LIBRARY_AGE - 1).abs()
        print(
            f"timm, {name}: {len(part)} rows; mean error {errors.mean():.1%}, median {errors.median():.1%}, "
            f"bias {part.error.median():+.1%}; allowing for the libraries' age {aged.mean():.1%}"
        )
    for name, values in (("as shipped", refit.shipped), ("without the three terms", 0 * refit.shipped)):
        print(f"Mean error {name}: {np.abs(refit.ratios(values) - 1).mean():.1%}")
    print(f"{rows.fits.mean():.1%} are said to fit; {(rows.marked > 0).mean():.1%} are marked")
    families = rows.groupby("family").error.agg(["size", "mean"])
    print(families.loc[families["mean"].abs().nlargest(12).index].to_string(float_format="{:+.2f}".format))
    values = {term: float(f"{v:.3g}") for term, v in zip(TERMS, refit.fitted(slice(None)), strict=True)}
    print(f"All rows give {values}")
    if specs:
        (specs / DEFAULTS_FILE).write_text(tomli_w.dumps({"data": shipped_fit().data, **values}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--only", choices=["transformers", "timm"])
    parser.add_argument("--sample", type=int, help="Take so many of timm's models.")
    parser.add_argument("--csv", type=Path, help="Write timm's rows with their predictions.")
    parser.add_argument("--specs", type=Path, help="Write the fit of all timm's rows into this folder.")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    if arguments.only != "timm":
        report_transformers(transformer_table(arguments.measurements))
    if arguments.only != "transformers":
        report_timm(
            rows := timm_table(arguments.measurements, arguments.cache, arguments.sample), arguments.specs
        )
        if arguments.csv:
            rows.drop(columns="loops").to_csv(arguments.csv, index=False)


if __name__ == "__main__":
    main()
