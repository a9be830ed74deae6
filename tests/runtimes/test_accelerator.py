"""The ahead-of-time compiler, on a chip whose kernels all wait for memory."""

import random
from itertools import pairwise

import pytest

from costmodel import Estimator, Training, estimate
from tests.builders import ROUND, Graph, round_device
from tests.generated import random_model

KIB = 1024
CHIP = round_device(peak_tflops={"int8": 1000, "float16": 1000, "float32": 1000})


def with_kib(kib, **changes):
    return CHIP.replace(on_chip_mib=kib / KIB, **changes)


def traffic(graph, device, **options):
    return list(estimate(graph, device, **options).kernels["bytes"])


def products(*widths, rows=256):
    """A column of 256 floats is 1 KiB."""
    g = Graph()
    x = g.input("x", rows, widths[0])
    for index, width in enumerate(widths[1:]):
        x = g.op(f"mm{index}", "MatMul", x, g.weight(f"w{index}", widths[index], width))
    return g


def block():
    g = Graph()
    x = g.input("x", 1, 8, 16, 16)
    for name in "ab":
        conv = g.op(f"conv_{name}", "Conv", x, g.weight(f"w_{name}", 8, 8, 1, 1))
        norm = g.op(f"norm_{name}", "BatchNormalization", conv, *(g.weight(f"{p}_{name}", 8) for p in "sbmv"))
        x = g.op(f"relu_{name}", "Relu", norm)
    g.op("pool", "MaxPool", x, kernel_shape=(2, 2), strides=(2, 2))
    return g


def test_norms_are_folded_and_activations_fused_unless_the_runtime_is_plain():
    est = estimate(block(), CHIP)
    assert est.runtime == "aot" and list(est.kernels["op"]) == ["Conv+Relu", "Conv+Relu", "MaxPool"]
    assert list(est.kernels["bytes"]) == [16 * KIB + 256, 16 * KIB + 256, 10 * KIB]
    assert len(estimate(block(), CHIP, runtime="plain").kernels) == 7
    assert not any("lower bound" in note for note in est.notes)


@pytest.mark.parametrize("peaks", [{"int8": 1000}, {"int8": 1000, "float16": 1000}])
def test_an_int8_model_stays_in_int8_between_its_kernels(peaks):
    est = estimate(block(), CHIP.replace(peak_tflops=peaks), dtype="int8")
    assert list(est.kernels["dtype"]) == ["int8"] * 3 and not est.inaccurate_nodes
    # Besides an image in and one out, each has 64 weights and 8 scales.
    assert all(4 * KIB + 64 < size <= 4 * KIB + 96 for size in est.kernels["bytes"][:2])


def test_plain_runs_floats_between_int8_products_and_marks_them_on_a_chip_without_any():
    est = estimate(block(), CHIP.replace(peak_tflops={"int8": 1000}), dtype="int8", runtime="plain")
    assert set(est.inaccurate_nodes) == {"norm_a", "relu_a", "norm_b", "relu_b", "pool"}


def test_what_lies_between_a_models_own_quantisers_runs_in_their_type():
    g = Graph()
    scale, zero = g.weight("scale"), g.weight("zero", dtype="int8")

    def requantised(x):
        return g.op(
            f"{x}_dq", "DequantizeLinear", g.op(f"{x}_q", "QuantizeLinear", x, scale, zero), scale, zero
        )

    x = g.op("x_dq", "DequantizeLinear", g.input("x", 1, 8, 16, 16, dtype="int8"), scale, zero)
    weights = g.op("w_dq", "DequantizeLinear", g.weight("w", 8, 8, 1, 1, dtype="int8"), scale, zero)
    x = requantised(g.op("relu", "Relu", g.op("conv", "Conv", x, weights)))
    x = requantised(g.op("pool", "MaxPool", x, kernel_shape=(2, 2), strides=(2, 2)))
    g.op("tail", "AveragePool", x, kernel_shape=(2, 2))
    est = estimate(g, CHIP.replace(peak_tflops={"int8": 1000}))
    # The pool reads bytes, and with a scale and a zero point writes the floats that the tail wants.
    assert list(est.kernels["bytes"][:2]) == [4 * KIB + 64, 2 * KIB + 5 + 4 * 512]
    assert list(est.kernels["dtype"][:2]) == ["int8", "int8"] and list(est.inaccurate_nodes) == ["tail"]


def one(op, *shapes, **attrs):
    g = Graph()
    g.op("y", op, *(g.input(f"x{place}", *shape) for place, shape in enumerate(shapes)), **attrs)
    return g


def opaque():
    g = Graph()
    g.task("end", 1, g.task("left", 2, g.task("top", 1)), g.task("right", 3, "top"))
    return g


@pytest.mark.parametrize("dtype", [None, "int8"])
@pytest.mark.parametrize(
    "graph",
    [
        one("MatMul", (64, 32), (32, 16)),
        one("Transpose", (64, 32)),
        one("Concat", (4, 8), (4, 8), axis=0),
        one("Einsum", (8, 4), (16, 8), equation="km,nk->nm"),
        one("Softmax", (64, 32)),
        opaque(),
    ],
)
def test_one_operator_and_opaque_work_keep_their_roofline_times(graph, dtype):
    own, plain = (estimate(graph, ROUND, dtype=dtype, runtime=runtime) for runtime in (None, "plain"))
    assert own.latency_s == pytest.approx(plain.latency_s) and own.bottleneck == plain.bottleneck
    assert own.peak_memory_bytes == plain.peak_memory_bytes


def test_plain_ignores_the_accelerators_keys_and_says_so():
    chip = with_kib(1, array=(8, 8), launch_us=100)
    est = estimate(block(), chip, runtime="plain")
    assert est.latency_s == estimate(block(), CHIP, runtime="plain").latency_s
    assert any("plain leaves out the array, on_chip_mib, launch_us" in note for note in est.notes)


def test_each_kernel_pays_one_launch():
    with_launches, without = (estimate(block(), CHIP.replace(launch_us=us)).latency_s for us in (100, 0))
    assert with_launches - without == pytest.approx(3e-4)


def test_a_result_stays_on_the_chip_if_its_kernels_still_have_room():
    g = products(4, 16, 64, 4)
    weights = [256, 4 * KIB, KIB]
    in_memory = [20 * KIB, 80 * KIB, 68 * KIB]
    assert (
        traffic(g, with_kib(16))
        == traffic(g, CHIP)
        == [a + b for a, b in zip(weights, in_memory, strict=True)]
    )
    # The first result takes 16 KiB, beside the weights that its kernel holds.
    assert traffic(g, with_kib(17)) == [4 * KIB + 256, 68 * KIB, 69 * KIB]
    assert traffic(g, with_kib(80)) == [4 * KIB + 256, 4 * KIB, 5 * KIB]


def test_outputs_and_stated_traffic_never_stay():
    g = products(4, 16, 4)
    assert traffic(g, with_kib(1000), outputs=["mm0", "mm1"]) == traffic(g, CHIP)
    g.add_node("after", flops=1, bytes=777)
    g.add_edge("mm1", "after")
    assert traffic(g, with_kib(1000)) == [4 * KIB + 256, 4 * KIB + 256, 777]


@pytest.mark.parametrize(
    ("kib", "left_reads", "right_reads"),
    # It holds the 256 KiB operand; then halves of it; then tiles of 32 x 32 sums.
    [(256, 1, 1), (128, 1, 2), (4, 32, 8)],
)
def test_an_operand_that_does_not_fit_is_read_again(kib, left_reads, right_reads):
    assert traffic(products(256, 1024), with_kib(kib)) == [
        (256 * left_reads + 1024 * right_reads + 1024) * KIB
    ]


def test_a_recurrence_reads_at_each_step_the_weights_that_do_not_fit():
    g = Graph()
    g.op(
        "y", "RNN", g.input("x", 11, 1, 8), g.weight("w", 1, 32, 8), g.weight("r", 1, 32, 32), hidden_size=32
    )
    assert traffic(g, with_kib(3))[0] - traffic(g, with_kib(4))[0] == 10 * KIB


def test_the_parts_of_a_concatenation_stay_or_go_together():
    g = products(4, 16)
    g.op("other", "MatMul", "x", g.weight("v", 4, 16))
    g.op("y", "MatMul", g.op("both", "Concat", "mm0", "other", axis=1), g.weight("u", 32, 4))
    assert sum(traffic(g, with_kib(20))) == sum(traffic(g, CHIP)) == sum(traffic(g, with_kib(33))) + 64 * KIB


def test_it_trains():
    est = estimate(block(), with_kib(64), training=Training("sgd"))
    assert est.latency_s > 2 * estimate(block(), with_kib(64)).latency_s
    assert est.runs_per_s == 1 / est.latency_s


def random_chip(draw):
    return round_device(
        memory_bandwidth_gb_s=2 ** draw.uniform(-2, 6),
        clock_mhz=draw.choice([None, 200, 1000]),
        array=(2 ** draw.randint(1, 6), draw.randint(1, 64)),
        dataflow=draw.choice(["weight-stationary", "output-stationary"]),
        on_chip_mib=2 ** draw.uniform(-12, 1),
        launch_us=draw.choice([0, 1]),
        overlap=draw.choice([0.0, 1.0]),
        peak_tflops={"int8": 2 ** draw.uniform(-4, 4), "float32": 2 ** draw.uniform(-6, 2)},
    )


@pytest.mark.parametrize("seed", range(12))
def test_more_bandwidth_memory_or_arrays_is_never_slower(seed):
    draw = random.Random(seed)
    chip, graph = random_chip(draw), "mobilenet_v2" if seed == 0 else random_model(seed)
    estimator = Estimator(chip, dtype=draw.choice([None, "int8"]))
    ladders = [
        [chip.replace(memory_bandwidth_gb_s=1.7**step) for step in range(8)],
        [chip.replace(on_chip_mib=2 ** (step * 0.8 - 16)) for step in range(22)],
        [chip.replace(arrays=count) for count in (1, 2, 3, 5, 32, 33, 64, 100)],
        [chip.replace(arrays=count, peak_tflops=chip.peak_tflops) for count in (1, 2, 3, 5, 32, 33, 64, 100)],
    ]
    for ladder in ladders:
        times_s = [estimator.on(better).estimate(graph).latency_s for better in ladder]
        assert all(later <= earlier * (1 + 1e-9) for earlier, later in pairwise(times_s))
