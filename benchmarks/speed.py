"""The estimator's own speed and memory, as ratios within one run.

    python -m benchmarks.speed [chain light scaling weights reuse sweep start]

The first two parts compare with TensorFlow's Grappler and with onnx-tool, where `tensorflow-cpu` and
`onnx-tool` are installed. Neither is a dependency. Memory is read from the process's peak, on Linux.
"""

import contextlib
import io
import itertools
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter

import networkx as nx
import numpy as np
import onnx

import costmodel

GPU, CPU = "h100-sxm", "ryzen-5950x"
TARGETS = {"plain": (GPU, "plain"), "GPU default": (GPU, None), "CPU default": (CPU, None)}
SWEPT_DEVICES = [
    "t4", "l4", "a10g", "a40", "l40s", "a100-sxm4-40gb", "a100-sxm4-80gb", "h100-sxm", "rtx-3090", "rtx-4090",
]  # fmt: skip
SWEPT_BATCHES = [1, 32]
WIDTH = 64
MIB = 2**20


def fastest(calls, rounds=7):
    """Each call's fastest time, going round them all so that a noisy moment hits each alike."""
    best = dict.fromkeys(calls, float("inf"))
    for _, (name, call) in itertools.product(range(rounds), calls.items()):
        start = perf_counter()
        call()
        best[name] = min(best[name], perf_counter() - start)
    return best


def show(what, figures, ratio):
    print(f"{what:<46}{figures:<34}{ratio:6.2f}")


def alone(function, *arguments):
    """In a new process, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes():
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def products(count, fan_out=False):
    """MatMul and Relu in turn: one after another, or every pair reading the input."""
    graph = nx.DiGraph()
    graph.add_node("x", op="Input", shape=(WIDTH, WIDTH))
    graph.add_node("w", op="Weight", shape=(WIDTH, WIDTH))
    last = "x"
    for index in range(count // 2):
        product, relu = f"mm{index}", f"relu{index}"
        graph.add_node(product, op="MatMul", inputs=[last, "w"])
        graph.add_node(relu, op="Relu", inputs=[product])
        graph.add_edges_from([(last, product), ("w", product), (product, relu)])
        last = "x" if fan_out else relu
    return graph


def grappler(count):
    import tensorflow.compat.v1 as tf
    from tensorflow.core.protobuf import device_properties_pb2
    from tensorflow.python.grappler import cluster, item

    with tf.Graph().as_default() as graph:
        x, w = (tf.placeholder(tf.float32, (WIDTH, WIDTH)) for _ in "xw")
        for _ in range(count // 2):
            x = tf.nn.relu(tf.matmul(x, w))
        graph.add_to_collection("train_op", x.op)
        meta_graph = tf.train.export_meta_graph(graph=graph)
    properties = device_properties_pb2.DeviceProperties(
        type="CPU", frequency=1000, num_cores=10, bandwidth=10**7
    )
    virtual = cluster.Cluster(
        devices=[device_properties_pb2.NamedDevice(name="/CPU:0", properties=properties)]
    )
    return lambda: virtual.MeasureCosts(item.Item(meta_graph))


def estimating(graph, device, runtime=None, **options):
    return lambda: costmodel.estimate(graph, device, runtime=runtime, **options).latency_s


def chain(count=10_000):
    if not find_spec("tensorflow"):
        return print("chain: skipped, as tensorflow-cpu is not installed")
    graph = products(count)
    ours = {name: estimating(graph, *target) for name, target in TARGETS.items()}
    times = fastest({"Grappler": grappler(count), **ours}, rounds=4)
    for name in ours:
        figures = f"{times[name] / count * 1e6:.0f} us, Grappler {times['Grappler'] / count * 1e6:.0f} us"
        show(f"a node of the chain, {name}", figures, times[name] / times["Grappler"])


def light():
    if not find_spec("onnx_tool"):
        return print("light: skipped, as onnx-tool is not installed")
    import onnx_tool

    def profiling(path):
        with contextlib.redirect_stdout(io.StringIO()):
            graph = onnx_tool.Model(str(path)).graph
            graph.shape_infer()
            graph.profile()

    totals = dict.fromkeys(("onnx-tool", GPU, CPU), 0.0)
    for path in sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx")):
        calls = {device: estimating(path, device) for device in (GPU, CPU)}
        for name, time_s in fastest({"onnx-tool": lambda p=path: profiling(p), **calls}, rounds=3).items():
            totals[name] += time_s
    for device, name in ((GPU, "GPU default"), (CPU, "CPU default")):
        figures = f"{totals[device]:.2f} s, onnx-tool {totals['onnx-tool']:.2f} s"
        show(f"nine light models, {name}", figures, totals[device] / totals["onnx-tool"])


def cost_of_size(count, fan_out, target):
    """Seconds to the latency and peak memory; the bytes that the graph and its estimate add; all bytes."""
    estimating(products(10), *target)()
    before = peak_bytes()
    graph = products(count, fan_out)
    start = perf_counter()
    assert costmodel.estimate(graph, target[0], runtime=target[1]).peak_memory_bytes
    return perf_counter() - start, peak_bytes() - before, peak_bytes()


def scaling():
    for (name, target), fan_out in itertools.product(TARGETS.items(), (False, True)):
        small, large = (alone(cost_of_size, count, fan_out, target) for count in (10**5, 10**6))
        what = f"{'fan-out' if fan_out else 'chain'}, {name}"
        show(f"{what}: time a node", f"{small[0] * 10:.0f} to {large[0]:.0f} us", large[0] / small[0] / 10)
        figures = f"{small[1] / 1e5:.0f} to {large[1] / 1e6:.0f} B"
        show(f"{what}: memory a node", figures, large[1] / small[1] / 10)
        show(f"{what}: a million nodes", "GB in all", large[2] / 1e9)


def growth_on_loading(path):
    estimating(products(10), GPU)()
    before = peak_bytes()
    estimating(path, GPU)()
    return peak_bytes() - before


def weights(layers=16, width=2048):
    helper = onnx.helper
    nodes = [helper.make_node("MatMul", [f"h{i}", f"w{i}"], [f"h{i + 1}"]) for i in range(layers)]
    stored = [
        onnx.numpy_helper.from_array(np.ones((width, width), "float32"), f"w{i}") for i in range(layers)
    ]
    ends = [[helper.make_tensor_value_info(f"h{i}", onnx.TensorProto.FLOAT, (1, width))] for i in (0, layers)]
    model = helper.make_model(helper.make_graph(nodes, "layers", *ends, stored))
    size = 4 * layers * width * width
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("embedded", "external"):
            path = Path(folder, f"{kind}.onnx")
            onnx.save(model, path, save_as_external_data=kind == "external")
            grown = alone(growth_on_loading, path)
            show(f"memory over {kind} weights", f"{grown / MIB:.0f} MiB for {size / MIB:.0f}", grown / size)


def reuse():
    graph = costmodel.load("resnet50")
    activation = [name for name, op in graph.nodes(data="op") if op == "Relu"][20]
    for name, device in (("GPU default", GPU), ("CPU default", CPU)):
        estimator, ops = costmodel.Estimator(device), itertools.cycle(["Sigmoid", "Tanh", "Relu"])

        def edited(estimator=estimator, ops=ops):
            graph.nodes[activation]["op"] = next(ops)
            return estimator.estimate(graph).latency_s

        times = fastest({"fresh": estimating(graph, device), "edited": edited}, rounds=30)
        figures = f"{times['edited'] * 1e3:.1f} ms, fresh {times['fresh'] * 1e3:.1f} ms"
        show(f"resnet50 after an edit, {name}", figures, times["edited"] / times["fresh"])


def sweep():
    graph, points = costmodel.load("resnet50"), list(itertools.product(SWEPT_DEVICES, SWEPT_BATCHES))

    def one_by_one():
        for device, batch in points:
            result = costmodel.estimate(graph, device, batch=batch)
            _ = result.fits, result.inaccurate_share

    times = fastest(
        {"fresh": one_by_one, "swept": lambda: costmodel.sweep(graph, SWEPT_DEVICES, batch=SWEPT_BATCHES)}
    )
    swept_ms, fresh_ms = (times[name] / len(points) * 1e3 for name in ("swept", "fresh"))
    show(
        "a point of ten GPUs by two batches",
        f"{swept_ms:.1f} ms, fresh {fresh_ms:.1f} ms",
        swept_ms / fresh_ms,
    )


def start():
    def running(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    times = fastest(
        {
            "command": running("-m", "costmodel", "estimate", "resnet50", "--device", GPU),
            "imports": running("-c", "import onnx, networkx, pandas"),
        }
    )
    figures = f"{times['command']:.2f} s, imports {times['imports']:.2f} s"
    show("costmodel estimate resnet50", figures, times["command"] / times["imports"])


PARTS = {part.__name__: part for part in (chain, light, scaling, weights, reuse, sweep, start)}

if __name__ == "__main__":
    for chosen in sys.argv[1:] or PARTS:
        PARTS[chosen]()
