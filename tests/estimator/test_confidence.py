"""What a result says of itself: its precision, its marks, its band and its guesses."""

import pytest

import costmodel
from costmodel import Cluster, CostModelError, estimate
from tests.builders import Graph, round_device


def layer(op, *shape, **attrs):
    g = Graph()
    g.op("y", op, g.input("x", *shape), **attrs)
    return g


@pytest.mark.parametrize(
    ("model", "device", "options", "tf32"),
    [
        ("resnet50", "a100-sxm4-80gb", {}, "convolutions"),
        ("bert_base", "a100-sxm4-80gb", {}, "off"),
        ("bert_base", "a100-sxm4-80gb", {"runtime": "onnxruntime"}, "all"),
        ("bert_base", "a100-sxm4-80gb", {"runtime": "tensorrt"}, "all"),
        ("bert_base", "a100-sxm4-80gb", {"runtime": "tensorrt", "dtype": "float32"}, "off"),
        ("bert_base", "a100-sxm4-80gb", {"runtime": "plain"}, "off"),
        ("resnet50", "t4", {"runtime": "tensorrt"}, "off"),
        ("resnet50", "mi210", {}, "off"),
    ],
)
def test_tf32_follows_the_runtimes_default(model, device, options, tf32):
    est = estimate(model, device, batch=8, **options)
    assert est.tf32 == tf32 and not est.inaccurate_nodes
    assert ("tf32" in set(est.kernels.dtype)) == (tf32 != "off")


def test_pytorch_runs_convolutions_in_tf32_and_products_in_float32():
    kernels = estimate("resnet50", "l4").kernels
    assert (
        dict(zip(kernels.op, kernels.dtype, strict=True)).items()
        >= {"Conv": "tf32", "Gemm": "float32"}.items()
    )


@pytest.mark.parametrize(
    ("device", "options", "cause"),
    [
        ("v100-sxm2", {"runtime": "tensorrt"}, "needs compute capability 7.5"),
        ("mi210", {"runtime": "tensorrt"}, "does not run on mi210"),
        ("mi210", {"runtime": "onnxruntime"}, "does not run on mi210"),
        ("rpi5", {"runtime": "tensorrt"}, "does not run on rpi5"),
        ("p4", {"runtime": "pytorch-compile"}, "needs compute capability 7.0"),
        ("l4", {"dtype": "int8"}, "no 8-bit convolution"),
        ("l4", {"dtype": "float8", "runtime": "pytorch-compile"}, "no 8-bit convolution"),
    ],
)
def test_what_cannot_run_is_marked(device, options, cause):
    est = estimate("resnet50", device, batch=32, **options)
    assert cause in " ".join(est.caveats.detail) and est.interval_s is None
    assert est.inaccurate_share > 0.05


def test_an_operator_that_tensorrt_lacks_is_marked_even_where_it_would_fuse():
    g = Graph()
    x = g.input("x", 64, 64, dtype="int32")
    g.op("y", "Neg", g.op("bits", "BitwiseNot", g.op("first", "Abs", x)))
    assert list(estimate(g, "l4", runtime="tensorrt").inaccurate_nodes) == ["bits"]


def test_a_cuda_graph_cannot_capture_what_the_host_waits_for():
    g, pinned = layer("NonZero", 100), {"shapes": {"y": (1, 10)}}
    assert not estimate(g, "l4", **pinned).inaccurate_nodes
    assert "cannot capture" in estimate(g, "l4", cuda_graph=True, **pinned).inaccurate_nodes["y"][0]


def test_a_cpu_has_no_cuda_graphs():
    est = estimate("mobilenet_v2", "rpi5", cuda_graph=True)
    assert est.cuda_graph is None and any("no CUDA graphs" in note for note in est.notes)


def test_a_switch_given_as_text_is_refused():
    with pytest.raises(CostModelError, match="True or False"):
        estimate("mobilenet_v2", "l4", cuda_graph="false")


def test_a_large_eager_batch_has_a_band():
    est = estimate("resnet50", "l4", batch=64, dtype="float16")
    assert est.interval_s[0] < est.latency_s < est.interval_s[1]


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("l4", {"batch": 64, "dtype": "int8"}),
        ("l4", {"batch": 64, "dtype": "float16", "weight_dtype": "int4"}),
        (Cluster({"a": "l4", "b": "l4"}), {"batch": 64, "placement": "auto"}),
    ],
)
def test_there_is_no_band_where_nothing_validates_one(device, options):
    assert estimate("bert_base", device, **options).interval_s is None


def test_a_guessed_size_comes_first_and_leaves_no_band():
    g = Graph()
    big = g.op("big", "MatMul", g.input("x", 4096, 4096), g.weight("w", 4096, 4096))
    g.op("y", "Cast", g.op("found", "NonZero", g.op("row", "ReduceMax", big, keepdims=0, axes=(0,))), to=1)
    est = estimate(g, "l4")
    assert est.interval_s is None and est.guessed_size.fix == "shapes={'found': (...)}"
    assert "guessed size" in est.notes[0] and "'found'" in est.notes[0]
    pinned = estimate(g, "l4", shapes={"found": (1, 100)})
    assert pinned.guessed_size is None and pinned.interval_s


def across(first, second, **links):
    g = Graph()
    g.op("b", "Relu", g.op("a", "Relu", g.input("x", 10**7)))
    est = estimate(
        g, Cluster({"a": first, "b": second}, link_latency_s=0, **links), placement={"a": "a", "b": "b"}
    )
    return 0.04 / est.lanes.busy_s["a->b"], any("link" in note for note in est.notes)


def test_a_link_has_the_rate_that_was_stated_or_says_what_it_took():
    slow = round_device(host_link_gb_s=0.4)
    assert across("rpi5", slow) == (pytest.approx(0.4), False)
    assert across("h100-sxm", slow) == (pytest.approx(0.4), False)
    assert across("rpi5", slow, link_gb_s=25.0) == (pytest.approx(25), False)
    assert across("rpi5", "rpi4") == (pytest.approx(25), True)


@pytest.mark.parametrize("runtime", ["tensorrt", "pytorch"])
def test_automatic_placement_is_no_worse_than_one_device(runtime):
    options = {"runtime": runtime, "dtype": "float16", "batch": 32}
    pair = Cluster({"a": "h100-sxm", "b": "h100-sxm"}, link_gb_s=16)
    alone_s = costmodel.estimate("bert_base", "h100-sxm", **options).latency_s
    assert estimate("bert_base", pair, placement="auto", **options).latency_s <= alone_s * (1 + 1e-9)
