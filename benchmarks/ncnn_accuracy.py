"""Predicted against published latency of ncnn's benchmark, on the CPUs of the catalog.

    python -m benchmarks.ncnn_accuracy DATA CACHE

It needs torch, timm and torchvision, to trace the models once into the folder CACHE. No CPU is calibrated.
Each is scored as the catalog has it, and then refined on the latencies of four models and scored on the rest.
"""

import argparse
import pickle
import warnings
from functools import cache
from pathlib import Path

import pandas as pd

import costmodel
from benchmarks.models import LIGHT_MODELS
from costmodel.profiles.kernel_times import kernel_table

#: By ncnn's name. Its graphs are its own, so these are only the nearest ones. Its detectors have none.
SOURCES = {
    "alexnet": LIGHT_MODELS / "light_bvlc_alexnet.onnx",
    "efficientnet_b0": "timm:efficientnet_b0",
    "efficientnetv2_b0": "timm:tf_efficientnetv2_b0",
    "googlenet": LIGHT_MODELS / "light_inception_v1.onnx",
    "mnasnet": "timm:mnasnet_100",
    "mobilenet": "timm:mobilenetv1_100",
    "mobilenet_v2": "timm:mobilenetv2_100",
    "mobilenet_v3": "timm:mobilenetv3_large_100",
    "regnety_400m": "timm:regnety_004",
    "resnet18": "timm:resnet18",
    "resnet50": "timm:resnet50",
    "shufflenet": LIGHT_MODELS / "light_shufflenet.onnx",
    "shufflenet_v2": "torchvision:shufflenet_v2_x1_0",
    "squeezenet": "torchvision:squeezenet1_1",
    "vgg16": "timm:vgg16",
    "vision_transformer": "timm:vit_base_patch32_384",
}
TEACHERS = ("resnet18", "mobilenet_v2", "shufflenet_v2", "googlenet")
RELATIVES = "resnet|mobilenet|shufflenet|googlenet"
DTYPES = {"fp32": None, "fp16": "float16", "int8": "int8"}


@cache
def graph_of(folder, model, side):
    source, path = SOURCES[model], folder / f"ncnn-{model}.pickle"
    if isinstance(source, Path):
        return costmodel.load(source)
    if not path.exists():
        import torch

        from costmodel.frontends.pytorch.named_models import build

        module = build(*source.split(":"), {})[0]
        path.write_bytes(
            pickle.dumps(costmodel.from_torch(module, torch.empty(1, 3, side, side, device="meta")))
        )
    return pickle.loads(path.read_bytes())


def rows_of(data):
    """The fastest of a CPU's runs at each thread count, unless those share cores."""
    rows = pd.read_csv(data / "measurements/models_ncnn_cpu.csv").query("flag != 'noisy'")
    rows["model"] = rows["model"].str.removesuffix("_int8")
    cores = {name: costmodel.device(name).cores for name in costmodel.devices().query("kind == 'cpu'").index}
    rows = rows[rows["model"].isin(SOURCES) & (rows["threads"] <= rows["device"].map(cores))]
    keys = ["device", "threads", "dtype", "model", "img_size"]
    return rows.groupby(keys, as_index=False).agg(measured_s=("latency_ms", lambda ms: ms.min() / 1e3))


def estimate(row, spec, folder, runtime="ncnn"):
    graph = graph_of(folder, row.model, row.img_size)
    return costmodel.estimate(graph, spec, runtime=runtime, threads=row.threads, dtype=DTYPES[row.dtype])


def errors(rows, spec, *arguments):
    return [estimate(row, spec, *arguments).latency_s / row.measured_s - 1 for row in rows.itertuples()]


def refined(rows, device, folder):
    comparisons = []
    for row in rows[rows["model"].isin(TEACHERS) & (rows["dtype"] != "int8")].itertuples():
        facts = {"latency_s": row.measured_s, "threads": row.threads, "runtime": "ncnn"}
        profile = costmodel.Profile(name=row.model, source="csv", kernels=kernel_table([]), **facts)
        comparisons.append(costmodel.compare(estimate(row, device, folder), profile))
    return costmodel.refine(device, comparisons)


def scored(rows, folder):
    for (device, _), some in rows.groupby(["device", "threads"]):
        better = refined(some, device, folder)
        some = some.assign(catalog=errors(some, device, folder), refined=errors(some, better, folder))
        some.loc[some["model"].str.contains(RELATIVES), "refined"] = None
        yield some.assign(as_onnxruntime=errors(some, device, folder, "onnxruntime"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    table = pd.concat(scored(rows_of(arguments.data), arguments.cache))
    table["setting"] = table["dtype"].map({"int8": "int8"}).fillna("float") + (table["threads"] > 1).map(
        {False: ", one thread", True: ", several threads"}
    )
    share = {"float_format": "{:+.0%}".format, "na_rep": ""}
    single = table[table["threads"] == 1]
    for column in ("catalog", "refined"):
        print(
            column, single.pivot(index=["dtype", "model"], columns="device", values=column).to_string(**share)
        )
    columns = ["as_onnxruntime", "catalog", "refined"]
    summary = table[columns].abs().groupby(table["setting"]).agg(["count", "median", "mean"])
    print(summary.to_string(float_format="{:.1%}".format))


if __name__ == "__main__":
    main()
