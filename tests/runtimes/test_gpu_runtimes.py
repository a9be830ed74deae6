from collections import Counter

import pytest

import costmodel
from costmodel.zoo.builder import Builder
from tests.builders import Graph


def block():
    net = Builder("block")
    x = net.input("x", (8, 64, 56, 56))
    y = net.op("Conv", x, net.weight("filters", 64, 64, 3, 3), pads=(1, 1, 1, 1))
    y = net.op("BatchNormalization", y, *(net.weight(name, 64) for name in "sbmv"))
    return net.finish(net.op("Relu", net.op("Add", y, x)))


def running(graph, **options):
    kernels = costmodel.estimate(graph, "a100-sxm4-80gb", **options).kernels
    return kernels[kernels["time_s"] > 0]


@pytest.mark.parametrize(("runtime", "count"), [("pytorch", 4), ("pytorch-compile", 2), ("tensorrt", 1)])
def test_each_runtime_fuses_as_far_as_it_can(runtime, count):
    kernels = running(block(), runtime=runtime, layout="channels_last")
    assert len(kernels) == count
    assert len({node for nodes in kernels["nodes"] for node in nodes}) == 4


def test_eager_runs_a_linear_layer_and_silu_as_one_kernel_each():
    net = Builder("mlp")
    y = net.op("MatMul", net.input("x", (4, 16, 64)), net.weight("w", 64, 64))
    y = net.op("Add", y, net.weight("b", 64))
    assert len(running(net.finish(net.op("Mul", y, net.op("Sigmoid", y))))) == 2


def test_a_transpose_is_a_view_until_something_needs_it_dense():
    def ops(reshaped):
        net = Builder("views")
        y = net.op("Transpose", net.input("x", (32, 64, 128)), perm=(0, 2, 1))
        y = net.op("Flatten", y, axis=1) if reshaped else y
        return Counter(running(net.finish(net.op("Relu", y)))["op"])

    assert ops(reshaped=False) == {"Relu": 1}
    assert ops(reshaped=True).total() == 2


def test_half_precision_convolutions_gain_from_channels_last():
    first, last = (running(block(), dtype="float16", layout=layout) for layout in (None, "channels_last"))
    assert last.query("op == 'Conv'")["time_s"].sum() < first.query("op == 'Conv'")["time_s"].sum()


@pytest.mark.parametrize("runtime", ["pytorch", "pytorch-compile", "onnxruntime", "tensorrt"])
def test_a_small_batch_waits_for_the_host_unless_it_is_a_cuda_graph(runtime):
    options = {"runtime": runtime, "dtype": "float16"}
    launched = costmodel.estimate("mobilenet_v2", "h100-sxm", **options)
    replayed = costmodel.estimate("mobilenet_v2", "h100-sxm", cuda_graph=True, **options)
    assert launched.bottleneck == "launch" and "h100-sxm:host" in launched.lanes.index
    assert replayed.latency_s < launched.latency_s and list(replayed.lanes.index) == ["h100-sxm"]
    assert (launched.cuda_graph, replayed.cuda_graph) == (False, True)


def test_waiting_for_the_host_is_noted():
    assert any("depends on your CPU" in note for note in costmodel.estimate("resnet50", "h100-sxm").notes)


@pytest.mark.parametrize("runtime", ["pytorch", "pytorch-compile", "onnxruntime", "tensorrt"])
def test_a_small_batch_has_a_band_that_a_known_host_narrows(runtime):
    unknown, known = (
        costmodel.estimate("resnet50", "h100-sxm", runtime=runtime, host_cpu=h) for h in (None, 1)
    )
    assert unknown.interval_s[0] <= known.interval_s[0] < known.latency_s < known.interval_s[1]
    assert known.interval_s[1] < unknown.interval_s[1]


def test_transfers_have_lanes_of_their_own():
    bare, copied = (costmodel.estimate(block(), "l4", include_transfers=flag) for flag in (False, True))
    assert {"host->l4", "l4->host"} <= set(copied.lanes.index) and copied.latency_s > bare.latency_s


@pytest.mark.parametrize("dtype", ["int8", "float8"])
def test_eight_bits_keep_attention_fused_and_speed_up_a_transformer(dtype):
    half, narrow = (
        costmodel.estimate("bert_base", "h100-sxm", batch=64, dtype=name, runtime="tensorrt")
        for name in ("float16", dtype)
    )
    assert list(narrow.kernels["op"]).count("Attention") == 12
    assert narrow.latency_s < half.latency_s


def test_a_layer_norm_without_a_scale_is_one_call():
    net = Builder("norm")
    x = net.input("x", (8, 128, 256))
    last = net.constant([2])
    centred = net.op("Sub", x, net.op("ReduceMean", x, last))
    variance = net.op("ReduceMean", net.op("Mul", centred, centred), last)
    y = net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, net.weight("epsilon"))))
    kernels = running(net.finish(net.op("Relu", y)))
    assert list(kernels["op"]) == ["LayerNormalization", "Relu"]
    assert list(kernels["bytes"]) == [2 * 8 * 128 * 256 * 4 + 4, 2 * 8 * 128 * 256 * 4]


def attention(scores, masked):
    net = Builder("attention")
    q, k, v = (net.input(name, (8, 16, 1024, 64)) for name in "qkv")
    weights = net.op("Softmax", masked(net, scores(net, q, k), net.input("mask", (8, 16, 1024, 1024))))
    return net.finish(net.op("MatMul", weights, v))


@pytest.mark.parametrize("runtime", ["pytorch", "pytorch-compile", "tensorrt"])
def test_attention_costs_the_same_however_it_is_spelled(runtime):
    products = (
        lambda net, q, k: net.op("MatMul", q, net.op("Transpose", k, perm=(0, 1, 3, 2))),
        lambda net, q, k: net.op("Einsum", q, k, equation="bhqd,bhkd->bhqk"),
        lambda net, q, k: net.op("Einsum", q, k, equation="...qd,...kd->...qk"),
    )
    maskings = (lambda net, s, mask: net.op("Add", s, mask), lambda net, s, mask: net.op("Add", mask, s))
    times_s = [
        running(attention(product, masking), runtime=runtime, dtype="float16").time_s.sum()
        for product in products
        for masking in maskings
    ]
    assert times_s == pytest.approx([times_s[0]] * 6)


def convolutions(*filters, pad=False):
    """Each reads one image, and ends in a Relu."""
    g = Graph()
    x = g.input("x", 1, 64, 14, 14)
    if pad:
        x = g.op("padded", "Pad", x, g.constant("pads", [0, 0, 1, 1, 0, 0, 1, 1]))
    for place, (count, side) in enumerate(filters):
        g.op(
            f"y{place}", "Relu", g.op(f"conv{place}", "Conv", x, g.weight(f"w{place}", count, 64, side, side))
        )
    return costmodel.estimate(g, "t4", runtime="tensorrt", dtype="float32")


def test_tensorrt_runs_like_convolutions_of_one_image_as_one():
    merged, wide = convolutions((32, 1), (96, 1), (8, 3)), convolutions((128, 1), (8, 3))
    assert len(merged.kernels) == 2 and merged.macs == wide.macs
    assert merged.latency_s == pytest.approx(wide.latency_s)


def test_tensorrt_takes_a_pad_into_its_convolution():
    assert convolutions((8, 3), pad=True).kernels.op.tolist() == ["Conv+Relu"]


def test_float32_attention_is_noted_where_it_weighs():
    g = Graph()
    g.op("y", "Attention", *(g.input(name, 8, 12, 512, 64) for name in "qkv"))
    est = costmodel.estimate(g, "t4")
    assert not est.inaccurate_nodes and est.interval_s is None
    assert any("attention in float32" in note for note in est.notes)
