"""The accelerator model against SCALE-Sim, a cycle-level simulator of systolic arrays.

    python -m venv .venv-scalesim && .venv-scalesim/bin/pip install scalesim==3.0.0 'numpy<2' 'pandas<2.3'
    python -m benchmarks.accelerator_accuracy .venv-scalesim/bin/python --cache scalesim.jsonl

Nothing is fitted. Each case is one int8 layer, as the simulator has one byte an element and keeps nothing
on the chip between layers. The simulator takes minutes, so its answers are kept in the cache file.
"""

import argparse
import json
import random
import subprocess
import time
from math import ceil
from pathlib import Path
from typing import NamedTuple

import networkx as nx
import pandas as pd

import costmodel

DATAFLOWS = {"weight-stationary": "ws", "output-stationary": "os"}
OPERANDS = ("input_bytes", "weight_bytes", "output_bytes")


class Layer(NamedTuple):
    """A square filter over an image that is already padded. A product is an image one pixel wide."""

    height: int
    width: int
    taps: int
    channels: int
    filters: int
    stride: int = 1


class Case(NamedTuple):
    group: str
    name: str
    #: How often the network has this layer.
    count: int
    layer: Layer
    array: tuple[int, int]
    #: Each of the simulator's three buffers: inputs, weights and outputs.
    buffer_kib: int
    dataflow: str


def resnet18() -> list[tuple[str, int, Layer]]:
    """Each image is as large as the windows reach, as the simulator rounds a partial window up."""

    def conv(result: int, taps: int, channels: int, filters: int, stride: int = 1) -> Layer:
        reach = (result - 1) * stride + taps
        return Layer(reach, reach, taps, channels, filters, stride)

    layers = [("conv1", 1, conv(112, 7, 3, 64, 2)), ("layer1", 4, conv(56, 3, 64, 64))]
    for stage, (size, width) in enumerate([(28, 128), (14, 256), (7, 512)], start=2):
        layers += [
            (f"layer{stage} first", 1, conv(size, 3, width // 2, width, 2)),
            (f"layer{stage} shortcut", 1, conv(size, 1, width // 2, width, 2)),
            (f"layer{stage}", 3, conv(size, 3, width, width)),
        ]
    return [*layers, ("fc", 1, conv(1, 1, 512, 1000))]


def cases() -> list[Case]:
    draw, found = random.Random(0), []
    for _ in range(30):
        m, n, k = (round(2 ** draw.uniform(0, 9)) for _ in range(3))
        array = draw.choice([(8, 8), (16, 32), (32, 32), (64, 16), (32, 64), (128, 128)])
        layer = Layer(m, 1, 1, k, n)
        found += [Case("products", f"{m}x{k}x{n}", 1, layer, array, 1024, flow) for flow in DATAFLOWS]
    for buffer_kib in (256, 32):
        group = f"ResNet-18, 3 x {buffer_kib} KiB"
        found += [
            Case(group, *layer, (32, 64), buffer_kib, flow) for flow in DATAFLOWS for layer in resnet18()
        ]
    return found


def simulated(case: Case, python: str, cache: Path) -> dict[str, float]:
    (rows, columns), flow = case.array, DATAFLOWS[case.dataflow]
    chip = {"rows": rows, "columns": columns, "buffer_kib": case.buffer_kib, "dataflow": flow}
    asked = json.dumps(case.layer._asdict() | chip)
    known = dict(map(json.loads, cache.read_text().splitlines())) if cache.exists() else {}
    if asked not in known:
        script = Path(__file__).with_name("scalesim_layer.py")
        printed = subprocess.run(
            [python, script, asked], check=True, stdout=subprocess.PIPE, text=True
        ).stdout
        known[asked] = json.loads(printed.splitlines()[-1])
        with cache.open("a") as file:
            print(json.dumps([asked, known[asked]]), file=file)
    return dict(known[asked])


def chip_of(case: Case) -> costmodel.Device:
    """At 1 GHz, with the simulator's three buffers as one memory, and bandwidth to spare as it has."""
    return costmodel.Device(
        name="array",
        kind="accelerator",
        clock_mhz=1000,
        array=case.array,
        dataflow=case.dataflow,
        on_chip_mib=3 * case.buffer_kib / 1024,
        memory_bandwidth_gb_s=1e9,
        peak_tflops={"int8": 2e-3 * case.array[0] * case.array[1]},
    )


def graph_of(layers: list[Layer]) -> nx.DiGraph:
    """Side by side, so that each reads and writes memory as the simulator's layers do."""
    graph = nx.DiGraph()
    graph.add_node("scale", op="Weight", shape=())
    graph.add_node("zero", op="Weight", shape=(), dtype="int8")
    for place, (height, width, taps, channels, filters, stride) in enumerate(layers):
        image, weights, name = f"x{place}", f"w{place}", f"layer{place}"
        graph.add_node(image, op="Input", shape=(1, channels, height, width), dtype="int8")
        graph.add_node(weights, op="Weight", shape=(filters, channels, taps, taps), dtype="int8")
        inputs = [image, "scale", "zero", weights, "scale", "zero", "scale", "zero"]
        graph.add_node(name, op="QLinearConv", inputs=inputs, attrs={"strides": (stride, stride)})
        graph.add_edges_from((operand, name) for operand in inputs)
    return graph


def compared(case: Case, theirs: dict[str, float]) -> dict[str, object]:
    graph, chip = graph_of([case.layer]), chip_of(case)
    ours, roofline = (costmodel.estimate(graph, chip, runtime=runtime) for runtime in ("aot", "plain"))
    once = dict(zip(OPERANDS, ours.tensors["bytes"][["x0", "w0", "layer0"]], strict=True))
    # With its weights held, the array adds up a sum in one pass for each of its rows' worth of terms.
    passes = ceil(case.layer.taps**2 * case.layer.channels / case.array[0])
    return {
        **case._asdict(),
        "cycles": ours.latency_s * 1e9,
        "error": ours.latency_s * 1e9 / theirs["cycles"] - 1,
        "roofline_error": roofline.latency_s * 1e9 / theirs["cycles"] - 1,
        "bytes": ours.kernels["bytes"].sum(),
        "partial_sum_bytes": (passes - 1) * once["output_bytes"] * (DATAFLOWS[case.dataflow] == "ws"),
        "once_bytes": sum(once.values()),
        **{f"once_{name}": size for name, size in once.items()},
        **{f"their_{name}": value for name, value in theirs.items()},
    }


def own_cpu_s(rows: pd.DataFrame) -> float:
    """A whole estimate of the distinct layers, from the graph on, with a fresh Estimator."""
    graph, chip = graph_of(list(rows["layer"])), chip_of(Case(*rows.iloc[0][list(Case._fields)]))
    started_s = time.process_time()
    costmodel.estimate(graph, chip)
    return time.process_time() - started_s


def summary(rows: pd.DataFrame) -> pd.Series:
    megabytes = rows.filter(like="bytes").mul(rows["count"], axis=0).sum() / 1e6
    is_network = rows["array"].nunique() == 1
    return pd.Series(
        {
            "cases": len(rows),
            "mean error %": 100 * rows["error"].abs().mean(),
            "worst error %": 100 * rows["error"].abs().max(),
            "most cycles off": (rows["cycles"] - rows["their_cycles"]).abs().max(),
            "roofline's mean error %": 100 * rows["roofline_error"].abs().mean(),
            "its CPU s": rows["their_cpu_s"].sum(),
            "our CPU s": own_cpu_s(rows) if is_network else float("nan"),
            "each once MB": megabytes["once_bytes"],
            "ours MB": megabytes["bytes"],
            "its MB": sum(megabytes[f"their_{name}"] for name in OPERANDS),
            **{
                f"its extra {name.removesuffix('_bytes')} MB": megabytes[f"their_{name}"]
                - megabytes[f"once_{name}"]
                for name in OPERANDS
            },
            "partial sums MB": megabytes["partial_sum_bytes"],
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", help="The Python of an environment with scalesim.")
    parser.add_argument("--cache", type=Path, default=Path("scalesim.jsonl"))
    parser.add_argument("--rows", action="store_true", help="Print every case.")
    arguments = parser.parse_args()
    table = pd.DataFrame(
        [compared(case, simulated(case, arguments.python, arguments.cache)) for case in cases()]
    )
    if arguments.rows:
        print(table.drop(columns=["layer", "buffer_kib"]).round(4).to_string(), end="\n\n")
    groups = {key: summary(rows) for key, rows in table.groupby(["group", "dataflow"], sort=False)}
    print(pd.DataFrame(groups).round(3).to_string())


if __name__ == "__main__":
    main()
