import pytest

import costmodel
from costmodel.common.errors import OptionError
from costmodel.passes.precision import DTYPES, WEIGHT_DTYPES
from costmodel.runtimes.registry import RUNTIME_NAMES
from tests.builders import Graph, round_device

CHIP = round_device(
    peak_tflops={"float32": 0.01, "tf32": 0.02, "float16": 0.04, "float8": 0.08, "int8": 0.08}
)
M, K, N = 256, 512, 1024


def layer(dtype="float32", rows=M):
    g = Graph()
    product = g.op("mm", "MatMul", g.input("x", rows, K, dtype=dtype), g.weight("w", K, N, dtype=dtype))
    g.op("relu", "Relu", product)
    return g


def network():
    """A convolution, a Linear layer, attention and a residual."""
    g = Graph()
    image = g.op("conv", "Conv", g.input("x", 2, 16, 8, 8), g.weight("filters", 32, 16, 3, 3), pads=[1] * 4)
    tokens = g.op("tokens", "Reshape", g.op("relu", "Relu", image), g.constant("shape", [2, 32, 64]))
    linear = g.op("linear", "Add", g.op("mm", "MatMul", tokens, g.weight("w", 64, 64)), g.weight("b", 64))
    scores = g.op("scores", "MatMul", linear, g.op("keys", "Transpose", linear, perm=[0, 2, 1]))
    mixed = g.op("mixed", "MatMul", g.op("softmax", "Softmax", scores), linear)
    g.op("norm", "LayerNormalization", g.op("residual", "Add", mixed, tokens), g.weight("scale", 64))
    return g


def dtypes(est):
    return est.tensors["dtype"].to_dict()


@pytest.mark.parametrize("runtime", RUNTIME_NAMES)
@pytest.mark.parametrize("device", ["h100-sxm", "ryzen-5950x"])
def test_a_what_if_changes_no_count_and_no_name(device, runtime):
    graph, estimator = network(), costmodel.Estimator(device, runtime=runtime)
    stored = estimator.estimate(graph)
    for what_if in [*({"dtype": d} for d in DTYPES), *({"weight_dtype": d} for d in WEIGHT_DTYPES)]:
        est, plain = (estimator.estimate(graph, runtime=name, **what_if) for name in (runtime, "plain"))
        assert (est.macs, est.parameters) == (stored.macs, stored.parameters), what_if
        assert list(est.nodes.index) == list(stored.nodes.index), what_if
        assert est.tensors["shape"].equals(stored.tensors["shape"]), what_if
        assert est.tensors.equals(plain.tensors), what_if
        assert est.nodes["time_s"].sum() == pytest.approx(est.kernels["time_s"].sum()), what_if
        assert est.kernels["name"].is_unique, what_if
    assert estimator.estimate(graph).to_dict() == stored.to_dict()


@pytest.mark.parametrize(
    ("dtype", "tflops"), [(None, 0.01), ("tf32", 0.02), ("float16", 0.04), ("int8", 0.08)]
)
def test_a_product_runs_at_its_type_s_peak(dtype, tflops):
    kernels = costmodel.estimate(layer(), CHIP, dtype=dtype, runtime="plain").kernels
    assert kernels[kernels["op"] == "MatMul"]["time_s"].item() == pytest.approx(2 * M * K * N / tflops / 1e12)


@pytest.mark.parametrize(("stored", "wanted"), [("float32", "float16"), ("float16", "float32")])
def test_a_float_type_equals_a_model_stored_in_it(stored, wanted):
    what_if, real = (
        costmodel.estimate(layer(stored), CHIP, dtype=wanted),
        costmodel.estimate(layer(wanted), CHIP),
    )
    assert (what_if.latency_s, what_if.peak_memory_bytes) == (real.latency_s, real.peak_memory_bytes)
    assert what_if.tensors.equals(real.tensors)


def test_indices_keep_their_type_and_a_cast_follows():
    g = Graph()
    ids = g.input("ids", 8, dtype="int64")
    g.op("rows", "Gather", g.weight("table", 100, 16), ids)
    g.op("cast", "Cast", ids, to=1)
    found = dtypes(costmodel.estimate(g, CHIP, dtype="bfloat16"))
    assert found == {"ids": "int64", "table": "bfloat16", "rows": "bfloat16", "cast": "bfloat16"}


@pytest.mark.parametrize(("dtype", "narrow"), [("int8", "int8"), ("float8", "float8e4m3fn")])
@pytest.mark.parametrize(("device", "usual"), [("h100-sxm", "float16"), ("ryzen-5950x", "float32")])
def test_eight_bits_are_for_products_alone(device, usual, dtype, narrow):
    est = costmodel.estimate(layer(), device, dtype=dtype, runtime="plain")
    assert dtypes(est) == {"x": usual, "w": narrow, "mm": usual, "relu": usual}
    assert list(est.kernels["op"]) == ["QuantizeLinear", "MatMul", "Relu"]
    assert est.kernels["time_s"].min() > 0
    assert est.weight_bytes == K * N + N * (2 if usual == "float16" else 4)


def test_readers_share_a_quantised_copy():
    g = layer()
    g.op("other", "MatMul", "x", g.weight("v", K, N))
    kernels = costmodel.estimate(g, CHIP, dtype="int8", runtime="plain").kernels
    assert list(kernels["op"]).count("QuantizeLinear") == 1


def test_a_quantised_model_is_not_quantised_again():
    g = Graph()
    weight = g.op("w", "DequantizeLinear", g.weight("stored", K, N, dtype="int8"), g.weight("scale"))
    g.op("mm", "MatMul", g.input("x", M, K), weight)
    assert "QuantizeLinear" not in set(costmodel.estimate(g, CHIP, dtype="int8").kernels["op"])


@pytest.mark.parametrize("runtime", RUNTIME_NAMES)
def test_narrower_types_speed_up_a_large_product(runtime):
    times = [
        costmodel.estimate(layer(rows=1 << 16), "h100-sxm", runtime=runtime, dtype=dtype).latency_s
        for dtype in ("float32", "tf32", "float16")
    ]
    assert times[0] > times[1] > times[2]


@pytest.mark.parametrize("runtime", RUNTIME_NAMES)
@pytest.mark.parametrize("dtype", ["tf32", "bfloat16", "float8"])
def test_a_type_that_the_card_lacks_is_marked(dtype, runtime):
    reasons = costmodel.estimate(layer(), "t4", dtype=dtype, runtime=runtime).inaccurate_nodes["mm"]
    assert any("unsupported dtype" in reason for reason in reasons)
    assert not costmodel.estimate(layer(), "l4", dtype=dtype, runtime=runtime).inaccurate_nodes


@pytest.mark.parametrize(
    ("weight_dtype", "expected"),
    [("int4", K * N // 2 + K // 128 * N * 2), ("int8", K * N + N * 2), ("float4", K * N // 2 + K // 32 * N)],
)
def test_narrow_weights_carry_their_scales(weight_dtype, expected):
    est = costmodel.estimate(layer(rows=1), CHIP, dtype="float16", weight_dtype=weight_dtype)
    assert (est.weight_bytes, est.parameters) == (expected, K * N)
    assert est.nodes.loc["mm", "bytes"] == expected + 2 * (K + N)
    assert est.nodes.loc["mm", "compute_time_s"] == pytest.approx(2 * K * N / 0.04e12)


@pytest.mark.parametrize("runtime", RUNTIME_NAMES)
def test_narrow_weights_speed_up_decoding(runtime):
    g = Graph()
    g.op("mm", "MatMul", g.input("x", 1, 8192), g.weight("w", 8192, 16384))
    half, int4 = (
        costmodel.estimate(g, "l4", runtime=runtime, dtype="float16", weight_dtype=weight_dtype).latency_s
        for weight_dtype in (None, "int4")
    )
    assert 2.5 < half / int4 < 4


def test_weight_dtype_leaves_all_but_matrices():
    found = dtypes(costmodel.estimate(network(), CHIP, weight_dtype="int4"))
    assert {name for name, dtype in found.items() if dtype not in ("float32", "int64")} == {"w"}


def test_a_tied_transposed_weight_is_narrowed_where_it_is_stored():
    g = Graph()
    rows = g.op("rows", "Gather", g.weight("table", N, K), g.input("ids", 4, dtype="int64"))
    g.op("logits", "MatMul", rows, g.op("turned", "Transpose", "table"))
    est = costmodel.estimate(g, CHIP, weight_dtype="int8")
    assert (est.weight_bytes, dtypes(est)["rows"]) == (N * K + N * 4, "float32")


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_autocast_keeps_the_weights_and_pays_for_casts(half):
    est = costmodel.estimate(network(), "h100-sxm", dtype=f"amp-{half}")
    found = dtypes(est)
    assert {found[name] for name in ("conv", "relu", "linear", "scores", "mixed", "residual")} == {half}
    assert {found[name] for name in ("x", "w", "softmax", "norm")} == {"float32"}
    assert est.weight_bytes == costmodel.estimate(network(), "h100-sxm").weight_bytes
    assert est.kernels[est.kernels["op"] == "Cast"]["time_s"].min() > 0


@pytest.mark.parametrize("what_if", [{"dtype": "flaot16"}, {"weight_dtype": "int44"}])
def test_a_misspelt_type_gets_a_suggestion(what_if):
    with pytest.raises(OptionError, match="Did you mean"):
        costmodel.estimate(layer(), CHIP, **what_if)
