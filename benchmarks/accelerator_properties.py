"""Properties that an accelerator's estimates must have, on random chips and real graphs.

    python -m benchmarks.accelerator_properties [MODEL.onnx ...] [--seeds 3]

The tests check the same on small graphs. It names each case that breaks a property, and counts them all.
"""

import argparse
import random
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import networkx as nx

import costmodel

LADDERS = {
    "memory_bandwidth_gb_s": [2**step for step in range(9)],
    "on_chip_mib": [2 ** (step * 0.75 - 5) for step in range(16)],
    "arrays": [1, 2, 3, 4, 7, 16, 33, 64],
}
OPERATORS = ["Conv", "MatMul", "Gemm", "Relu", "Add", "Mul", "MaxPool", "Concat", "Transpose"]
ROUNDING = 1 + 1e-9


def random_chip(draw: random.Random) -> costmodel.Device:
    array, clock_mhz = (2 ** draw.randint(3, 7), 2 ** draw.randint(3, 7)), draw.choice([500, 1000])
    peak = 2e-6 * array[0] * array[1] * clock_mhz
    return costmodel.Device(
        name="npu",
        kind="accelerator",
        memory_gib=draw.choice([0.03, 8]),
        memory_bandwidth_gb_s=2 ** draw.uniform(1, 7),
        clock_mhz=clock_mhz,
        array=array,
        dataflow=draw.choice(["weight-stationary", "output-stationary"]),
        on_chip_mib=2 ** draw.uniform(-3, 4),
        launch_us=draw.choice([0, 5]),
        overlap=draw.choice([0.0, 1.0]),
        peak_tflops={"int8": peak, "float16": peak / 2, "float32": peak / 4},
    )


def verdicts(graph: nx.DiGraph, draw: random.Random) -> Iterator[tuple[str, bool]]:
    chip, dtype = random_chip(draw), draw.choice([None, "float16", "int8"])
    roomy = chip.replace(memory_gib=None)
    estimator = costmodel.Estimator(roomy, dtype=dtype)

    def time_s(**changes: float) -> float:
        return estimator.on(roomy.replace(**changes)).estimate(graph).latency_s

    for key, values in LADDERS.items():
        times_s = [time_s(**{key: value}) for value in values]
        for earlier_s, later_s in pairwise(times_s):
            yield f"more {key} is never slower", later_s <= earlier_s * ROUNDING
        if times_s[0] > times_s[-1] * ROUNDING:
            limit_s = draw.uniform(times_s[-1], times_s[0])
            value = getattr(costmodel.size_device(graph, roomy, key, latency_s=limit_s, dtype=dtype), key)
            less = value - 1 if key == "arrays" else 0.97 * value
            yield f"the sized {key} is the least", time_s(**{key: value}) <= limit_s < time_s(**{key: less})
    devices = {
        "npu": chip.replace(operators=draw.choice([None, OPERATORS])),
        "cpu": "rpi5",
        "gpu": draw.choice(["jetson-orin-nano", "t4"]),
    }
    alone = [costmodel.estimate(graph, device, dtype=dtype) for device in devices.values()]
    able = [one for one in alone if one.fits is not False and "npu lacks" not in str(one.inaccurate_nodes)]
    auto = costmodel.estimate(graph, costmodel.Cluster(devices), dtype=dtype, placement="auto")
    best_s = min(one.latency_s for one in able)
    yield "auto is no worse than one device", auto.fits is not False and auto.latency_s <= best_s * ROUNDING


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(costmodel.zoo.MODELS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    checked, broken = Counter(), Counter()
    for model in arguments.models:
        graph = costmodel.load(model)
        for seed in range(arguments.seeds):
            for claim, holds in verdicts(graph, random.Random(f"{graph.name} {seed}")):
                checked[claim] += 1
                broken[claim] += not holds
                if not holds:
                    print(f"{model}, seed {seed}: not so that {claim}", flush=True)
    for claim in sorted(checked):
        print(f"{claim}: holds in {checked[claim] - broken[claim]} of {checked[claim]} cases")


if __name__ == "__main__":
    main()
