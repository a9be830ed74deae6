"""Training steps on one GPU against public measurements.

    python -m benchmarks.training_on_one_gpu MEASUREMENTS CACHE [--only transformers|timm] [--csv FILE]

timm's models are traced once, into the folder CACHE.
"""

import argparse
import os
import random
import re
from pathlib import Path

import pandas as pd

import costmodel
from benchmarks import timm_graphs
from costmodel import Training
from costmodel.common.cache import collector_paused

#: A forward pass takes about half as long as its backward pass. One above this share was held up.
STALLED = 0.7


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
        estimator = costmodel.Estimator(rows.device.iloc[0])
        for row in rows.itertuples():
            layout = "channels_last" if row.layout == "nhwc" else None
            options = {"batch": row.batch, "dtype": row.dtype, "layout": layout}
            yield row, estimator.estimate(graph, training=Training(row.optimizer), **options)


def family_of(model):
    return re.split(r"v\d|[\d_]", re.sub(r"^(tf|legacy|gluon)_", "", model))[0]


def timm_table(measurements, cache, sample):
    rows = pd.DataFrame(
        {
            **row._asdict(),
            "predicted_ms": 1e3 * step.latency_s,
            "fits": step.fits,
            "marked": step.inaccurate_share,
        }
        for row, step in timm_steps(measurements, cache, sample)
    )
    return rows.assign(error=rows.predicted_ms / rows.step_time_ms - 1, family=rows.model.map(family_of))


def report_timm(rows):
    for name, part in (("all rows", rows), *rows.groupby("layout")):
        errors = part.error.abs()
        print(f"timm, {name}: {len(part)} rows; mean error {errors.mean():.1%}, median {errors.median():.1%}")
    marked = (rows.marked > 0).mean()
    print(f"Bias {rows.error.median():+.1%}; {rows.fits.mean():.1%} fit; {marked:.1%} are marked")
    families = rows.groupby("family").error.agg(["size", "mean"])
    print(families.loc[families["mean"].abs().nlargest(12).index].to_string(float_format="{:+.2f}".format))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--only", choices=["transformers", "timm"])
    parser.add_argument("--sample", type=int, help="Take so many of timm's models.")
    parser.add_argument("--csv", type=Path, help="Write timm's rows with their predictions.")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    if arguments.only != "timm":
        report_transformers(transformer_table(arguments.measurements))
    if arguments.only != "transformers":
        report_timm(rows := timm_table(arguments.measurements, arguments.cache, arguments.sample))
        if arguments.csv:
            rows.to_csv(arguments.csv, index=False)


if __name__ == "__main__":
    main()
