import json

import pytest

import costmodel
from costmodel.cli import main
from costmodel.estimator.sources import save_graph
from tests.builders import Graph

HALF = {"batch": 64, "dtype": "float16", "cuda_graph": True}


def layer(width=1024, heads=8, on_scores=None, round_trip=False, length=512):
    """One transformer layer, with its attention written out."""
    graph = Graph()
    x = graph.input("x", "batch", length, width)
    split = graph.constant("split", [0, 0, heads, width // heads])

    def heads_of(role, *perm):
        product = graph.op(role, "MatMul", x, graph.weight(f"{role}.weight", width, width))
        return graph.op(f"{role}_t", "Transpose", graph.op(f"{role}_r", "Reshape", product, split), perm=perm)

    scores = graph.op("scores", "MatMul", heads_of("q", 0, 2, 1, 3), heads_of("k", 0, 2, 3, 1))
    scores = graph.op("cap", on_scores, scores) if on_scores else scores
    context = graph.op("context", "MatMul", graph.op("softmax", "Softmax", scores), heads_of("v", 0, 2, 1, 3))
    context = graph.op("joined_t", "Transpose", context, perm=(0, 2, 1, 3))
    x = graph.op("joined", "Reshape", context, graph.constant("join", [0, 0, width]))
    if round_trip:
        x = graph.op("back", "Transpose", graph.op("relu", "Relu", graph.op("there", "Transpose", x)))
    x = graph.op("up", "MatMul", x, graph.weight("up.weight", width, 4 * width))
    graph.op("down", "MatMul", x, graph.weight("down.weight", 4 * width, width))
    return graph


def row_of(advice, kind):
    return next(row for row in advice.rows if row.kind == kind)


@pytest.mark.parametrize(("device", "options"), [("l4", {"dims": {"batch": 2}}), ("rpi5", {"batch": 1})])
def test_each_rows_options_give_its_figures(device, options):
    graph = layer(1001, 7, "Tanh", round_trip=True)
    advice = costmodel.advise(graph, device, **options)
    assert advice.table["speedup"].is_monotonic_decreasing and len(advice.rows) > 2
    for row in advice.to_dict()["table"]:
        again = costmodel.estimate(graph, device, **json.loads(json.dumps(row["options"])))
        assert (again.latency_s, again.peak_memory_bytes) == (row["latency_s"], row["peak_memory_bytes"])


def test_padding_is_priced_as_the_model_of_that_size():
    row = row_of(costmodel.advise(layer(1001, 7), "a100-sxm4-80gb", **HALF), "size")
    assert "1,001 to 1,008" in row.change and "143 becomes 144" in row.why and row.speedup > 1
    assert row.latency_s == costmodel.estimate(layer(1008, 7), "a100-sxm4-80gb", **HALF).latency_s


def test_padding_keeps_the_heads_whole():
    def odd_is_slow(cost, device):
        return 1.0 if cost.macs and cost.macs % 1001 == 0 else 1e-3, 0.0

    advice = costmodel.advise(layer(1001, 11), "l4", batch=1, op_estimator=odd_is_slow)
    assert "to 1,056" in row_of(advice, "size").change


def test_a_gain_that_needs_other_settings_says_so():
    assert (
        "once you compute in float16" in row_of(costmodel.advise(layer(1001, 7), "t4", batch=8), "size").why
    )


@pytest.mark.parametrize(
    ("on_scores", "options", "cause"),
    [
        ("Tanh", {"runtime": "tensorrt"}, "Tanh node cap"),
        (None, {"runtime": "tensorrt", "outputs": ["down", "softmax"]}, "scores are an output"),
        (None, {}, "scaled_dot_product_attention"),
    ],
)
def test_attention_that_does_not_fuse_has_its_cause(on_scores, options, cause):
    advice = costmodel.advise(layer(on_scores=on_scores), "l4", **HALF, **options)
    row = row_of(advice, "attention")
    assert cause in row.why and row.speedup > 1.05 and row.nodes == ("softmax",)


def test_a_sound_model_gets_no_advice_on_its_structure():
    kinds = set(costmodel.advise(layer(), "l4", runtime="tensorrt", **HALF).table["kind"])
    assert kinds.isdisjoint({"size", "attention", "transpose", "copy"})


def test_a_needless_transpose_is_priced_as_the_model_without_it():
    graph, without = layer(round_trip=True), layer(round_trip=True)
    without.remove_nodes_from(["there", "back"])
    without.op("relu", "Relu", "joined")
    without.op("up", "MatMul", "relu", "up.weight")
    row = row_of(costmodel.advise(graph, "rpi5", batch=1, runtime="plain"), "transpose")
    assert row.nodes == ("there", "back")
    assert row.latency_s == pytest.approx(
        costmodel.estimate(without, "rpi5", batch=1, runtime="plain").latency_s
    )


def test_a_copy_is_priced_as_free():
    graph = Graph()
    cache, new = graph.input("cache", 64, 4096, 256), graph.input("new", 64, 1, 256)
    graph.op("sum", "ReduceSum", graph.op("grown", "Concat", cache, new, axis=1))
    advice = costmodel.advise(graph, "l4")
    saved_s = advice.estimate.latency_s - row_of(advice, "copy").latency_s
    assert saved_s == pytest.approx(advice.estimate.nodes.loc["grown", "time_s"], rel=0.02)


def test_tf32_that_a_runtime_brings_is_a_risk_to_accuracy():
    advice = costmodel.advise(layer(), "l4", batch=8)
    engine = next(row for row in advice.rows if row.options == {"batch": 8, "runtime": "tensorrt"})
    assert "TF32" in engine.caution and "may cost accuracy" in str(advice.notes)


def test_what_does_not_fit_gets_a_batch_that_does_and_the_tensors_to_blame():
    advice = costmodel.advise(layer(length=4096), "t4", batch=64)
    row = row_of(advice, "memory")
    assert advice.estimate.fits is False and row.fits and "scores" in row.why
    assert advice.peak_tensors["bytes"].sum() == advice.estimate.memory["activation_bytes"].iloc[0]


def test_nothing_is_advised_that_the_device_cannot_run():
    options = [row.options for row in costmodel.advise(layer(), "mi100", batch=8).rows]
    assert options and not any(o.get("runtime") == "tensorrt" or o.get("dtype") == "tf32" for o in options)


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        ({"resize": {999: 1000}}, "axis of 999"),
        ({"resize": {1024: 1025}}, "does not allow"),
        ({"fuse_attention": ["up"]}, "no Softmax"),
        ({"cancel_transposes": True}, "undone"),
        ({"avoid_copies": ["q_tt"]}, "q_t"),
        ({"fuse": True}, "fuse_attention"),
    ],
)
def test_an_edit_that_does_not_apply_is_refused(edits, cause):
    with pytest.raises(costmodel.CostModelError, match=cause):
        costmodel.estimate(layer(), "l4", batch=1, edits=edits)


def test_the_printed_flags_give_the_printed_latency(capsys, tmp_path):
    path = save_graph(layer(1001, 7), tmp_path / "layer.onnx")
    common = [str(path), "-d", "l4", "--batch", "64", "--dtype", "float16"]
    assert main(["advise", *common]) == 0
    line = next(line for line in capsys.readouterr().out.splitlines() if "with --edit resize" in line)
    assert main(["estimate", *common, *line.partition("with ")[2].split()]) == 0
    printed = capsys.readouterr().out
    assert f"Latency      {line.strip().partition(',')[0]}" in printed and "size 1001 as 1008" in printed


def test_a_fault_whose_repair_loses_time_is_a_note_and_no_row():
    def slow_attention(cost, device):
        return 1.0 if cost.op == "Attention" else 1e-3, 0.0

    advice = costmodel.advise(layer(on_scores="Tanh"), "rpi5", batch=1, op_estimator=slow_attention)
    assert "Tanh node cap" in advice.notes[0] and "lose time" in advice.notes[0]
    assert all(row.speedup > 0.98 for row in advice.rows)


def test_a_step_that_does_not_fit_keeps_its_batch(capsys, tmp_path):
    graph, options = layer(length=2048), {"batch": 64, "training": costmodel.Training("sgd")}
    row = row_of(costmodel.advise(graph, "t4", **options), "memory")
    assert row.fits and (row.options["batch"], row.options["training"].optimizer) == (64, "sgd")
    assert costmodel.estimate(graph, "t4", **row.options).latency_s == row.latency_s
    path = str(save_graph(graph, tmp_path / "layer.onnx"))
    assert main(["advise", path, "-d", "t4", "--batch", "64", "--optimizer", "sgd"]) == 0
    assert f"fits, with --micro-batch {row.options['training'].micro_batch}\n" in capsys.readouterr().out


def test_recomputation_is_dropped_where_there_is_room():
    graph, full = layer(length=2048), costmodel.Training(recompute="full")
    roomy = costmodel.estimate(graph, "t4", batch=4, training=True)
    row = row_of(costmodel.advise(graph, "t4", batch=4, training=full), "recompute")
    assert (row.options["training"].recompute, row.latency_s) == ("none", roomy.latency_s)
