"""Seeded properties: two ways of asking for the same work cost the same, on every runtime and device."""

import random

import networkx as nx
import numpy as np
import pytest

import costmodel
from costmodel import Cluster, OpCost, estimate
from tests.builders import Graph, round_device

GPU_RUNTIMES = ("pytorch", "pytorch-compile", "tensorrt", "onnxruntime")
TARGETS = [
    *(("a100-sxm4-80gb", runtime) for runtime in ("plain", *GPU_RUNTIMES)),
    ("t4", "tensorrt"),
    ("ryzen-5950x", "onnxruntime"),
    ("rpi5", "onnxruntime"),
    (round_device(), None),
]
every_target = pytest.mark.parametrize(
    ("device", "runtime"), TARGETS, ids=lambda v: str(getattr(v, "name", v))
)
seeds = pytest.mark.parametrize("seed", range(4))


def busy_s(graph, device, runtime, **options):
    """The kernels' own time: a further view costs the host a call, which is no fault."""
    kernels = estimate(graph, device, runtime=runtime, **options).kernels
    return kernels.time_s.sum()


def block(seed, swapped=False, einsum=False):
    """A transformer's block, with each commutative operator's operands in either order."""
    draw, g = random.Random(seed), Graph()
    batch, heads, length = draw.choice([2, 8]), draw.choice([4, 12]), draw.choice([128, 384])

    def either(name, op, *operands):
        return g.op(name, op, *(operands[::-1] if swapped else operands))

    def product(name, left, right, equation):
        return (
            g.op(name, "Einsum", left, right, equation=equation)
            if einsum
            else g.op(name, "MatMul", left, right)
        )

    q, k, v = (
        g.input(name, batch, heads, *shape)
        for name, shape in zip("qkv", [(length, 64), (64, length), (length, 64)], strict=True)
    )
    scores = either("scaled", "Mul", product("scores", q, k, "bhqd,bhdk->bhqk"), g.constant("scale", 0.125))
    masked = either("masked", "Add", scores, g.input("mask", batch, draw.choice([1, heads]), length, length))
    x = product("mixed", g.op("weights", "Softmax", masked), v, "bhqk,bhkd->bhqd")
    x = either("biased", "Add", product("up", x, g.weight("w", 64, 256), "bhqd,de->bhqe"), g.weight("b", 256))
    gate = either(
        "gate",
        "Add",
        g.op("erf", "Erf", g.op("over", "Div", x, g.constant("root", 2**0.5))),
        g.constant("one", 1.0),
    )
    x = either("gelu", "Mul", either("gated", "Mul", x, gate), g.constant("half", 0.5))
    either("silu", "Mul", x, g.op("sigmoid", "Sigmoid", x))
    return g


@every_target
@seeds
def test_the_order_of_commutative_operands_is_idle(seed, device, runtime):
    dtype = "float16" if seed % 2 and device == "a100-sxm4-80gb" else None
    written, swapped = (
        busy_s(block(seed, swapped), device, runtime, dtype=dtype) for swapped in (False, True)
    )
    assert swapped == pytest.approx(written, rel=0.01)


@pytest.mark.parametrize("runtime", ["plain", "pytorch", "pytorch-compile", "tensorrt"])
@pytest.mark.parametrize("dtype", [None, "float16", "amp-float16", "int8"])
@seeds
def test_einsum_costs_what_matmul_does(seed, dtype, runtime):
    """onnxruntime does tell them apart: it fuses nothing into an Einsum."""
    matmul, einsum = (busy_s(block(seed, einsum=flag), "l4", runtime, dtype=dtype) for flag in (False, True))
    assert einsum == pytest.approx(matmul, rel=0.01)


@every_target
@seeds
def test_the_order_of_the_nodes_is_idle(seed, device, runtime):
    graph = block(seed) if seed % 2 else costmodel.load("mobilenet_v2")
    shuffled = nx.DiGraph(**graph.graph)
    shuffled.add_nodes_from(random.Random(seed).sample(list(graph.nodes(data=True)), len(graph)))
    shuffled.add_edges_from(graph.edges)
    first, second = (estimate(each, device, runtime=runtime) for each in (graph, shuffled))
    assert second.latency_s == pytest.approx(first.latency_s, rel=0.01)
    assert (second.macs, second.peak_memory_bytes) == (first.macs, first.peak_memory_bytes)


@pytest.mark.parametrize("dtype", [None, "int8"])
@seeds
def test_the_order_of_a_clusters_devices_is_idle(seed, dtype):
    draw, graph = random.Random(seed), block(seed)
    members = [("cpu", "ryzen-5950x"), ("old", "p4"), ("new", "l4")]
    used = [name for name, _ in draw.sample(members, draw.randint(1, 3))]
    for placement in ("auto", {node: draw.choice(used) for node in graph}):
        first, second = (
            estimate(graph, Cluster(dict(order)), dtype=dtype, placement=placement)
            for order in (members, members[::-1])
        )
        assert second.latency_s == pytest.approx(first.latency_s)
        assert second.memory.sort_index().equals(first.memory.sort_index())


def convolutions(seed, flat):
    draw, g = random.Random(seed), Graph()
    channels, taps, one = draw.choice([64, 256]), draw.choice([1, 3, 7]), () if flat else (1,)
    x = g.input("x", draw.choice([1, 8]), channels, *one, draw.choice([500, 4096]))
    pads = ((taps // 2,) if flat else (0, taps // 2)) * 2
    for index in range(3):
        x = g.op(f"conv{index}", "Conv", x, g.weight(f"w{index}", channels, channels, *one, taps), pads=pads)
        x = g.op(f"relu{index}", "Relu", x)
    return g


@pytest.mark.parametrize("runtime", ["plain", "pytorch", "tensorrt", "onnxruntime"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@seeds
def test_a_1d_convolution_costs_what_its_2d_spelling_does(seed, dtype, runtime):
    """Inductor does tell them apart: it turns only 2-D convolutions channels last."""
    flat, wide = (
        busy_s(convolutions(seed, flag), "a100-sxm4-80gb", runtime, dtype=dtype) for flag in (True, False)
    )
    assert flat == pytest.approx(wide, rel=0.02)


def layers(seed, op, quantised):
    draw, g = random.Random(seed), Graph()
    width = draw.choice([128, 512])
    shape, filters = (
        ((16, width, 28, 28), (width, width, 3, 3)) if op == "Conv" else ((8192, 4 * width), (4 * width,) * 2)
    )
    x = g.input("x", *shape, dtype="float16" if quantised else "float32")
    scale, zero = g.constant("scale", np.float16(1)), g.constant("zero", np.int8(0))
    for i in range(4):
        w = g.weight(f"w{i}", *filters, dtype="int8" if quantised else "float32")
        if quantised:
            x = g.op(
                f"xd{i}", "DequantizeLinear", g.op(f"xq{i}", "QuantizeLinear", x, scale, zero), scale, zero
            )
            w = g.op(f"wd{i}", "DequantizeLinear", w, scale, zero)
        x = g.op(
            f"relu{i}", "Relu", g.op(f"layer{i}", op, x, w, **({"pads": (1,) * 4} if op == "Conv" else {}))
        )
    return g


@pytest.mark.parametrize("device", ["t4", "l4", "h100-sxm"])
@pytest.mark.parametrize("op", ["Conv", "MatMul"])
@seeds
def test_a_quantised_file_costs_what_the_what_if_does_under_tensorrt(seed, op, device):
    stored = estimate(layers(seed, op, True), device, runtime="tensorrt")
    asked = estimate(layers(seed, op, False), device, runtime="tensorrt", dtype="int8")
    assert stored.latency_s == pytest.approx(asked.latency_s, rel=0.03)
    assert stored.weight_bytes == pytest.approx(asked.weight_bytes, rel=0.01)


@pytest.mark.parametrize("runtime", ["pytorch", "pytorch-compile", "onnxruntime"])
@pytest.mark.parametrize("op", ["Conv", "MatMul"])
def test_a_quantised_file_that_a_runtime_runs_in_floats_is_no_faster_than_the_float_one(op, runtime):
    stored = busy_s(layers(0, op, True), "l4", runtime)
    assert stored >= 0.99 * busy_s(layers(0, op, False), "l4", runtime, dtype="float16")


@every_target
@pytest.mark.parametrize("op", ["Relu", "MatMul", "Conv"])
@seeds
def test_a_rule_that_states_an_operators_work_costs_about_what_it_does(seed, op, device, runtime):
    """A rule tells of no shapes, so it is spared what a shallow convolution loses on its tiles."""
    size = random.Random(seed).choice([1024, 2048, 4096])
    operands = {
        "Relu": [(size, 4096)],
        "MatMul": [(size, size), (size, 2048)],
        "Conv": [(size // 64, 256, 28, 28), (256, 256, 1, 1)],
    }

    def graph(name):
        g = Graph()
        g.op(
            "y", name, g.input("x", *operands[op][0]), *(g.weight("w", *shape) for shape in operands[op][1:])
        )
        return g

    row = estimate(graph(op), device, runtime="plain").nodes.loc["y"]
    rules = {"Mine": lambda node: OpCost(row.macs, row.flops, output_shapes=row.output_shapes)}
    options = {"dtype": "float32", "layout": "channels_last"}
    assert (
        (0.25 if op == "Conv" else 0.5)
        < busy_s(graph("Mine"), device, runtime, rules=rules, **options)
        / busy_s(graph(op), device, runtime, **options)
        < 2
    )


@every_target
@pytest.mark.parametrize("model", ["resnet50", "bert_base"])
def test_no_run_is_faster_than_the_roofline_of_its_products(model, device, runtime):
    """Winograd, the one way to do less, saves at most three quarters of a 3x3 convolution."""
    est, spec = estimate(model, device, runtime=runtime, batch=8, dtype="float32"), costmodel.device(device)
    least_s = 2 * est.macs / spec.peak("float32", matrix=True).flops_per_s
    assert est.latency_s >= least_s * (0.6 if model == "resnet50" else 1)
