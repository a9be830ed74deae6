"""onnxruntime's generation operators: the prompt or encoder once, then the decoder for each token."""

import json
from collections import Counter

import numpy as np
import pytest
from onnx import TensorProto, helper

from costmodel import CostModelError, OpCost, estimate
from tests.builders import ROUND, body, info, model, node, stored

INT = TensorProto.INT32
WIDTH, WORDS = 8, 20
MS = {"domain": "com.microsoft"}


def weights():
    return [stored("table", (WORDS, WIDTH)), stored("head", (WIDTH, WORDS)), stored("split", [0, -1, 2, 4])]


def gpt():
    nodes = [
        node("Gather", "table,input_ids", "x"),
        node("Attention", "x,qkv,bias,attention_mask,past_0", "mixed,present_0", "attend", num_heads=2, **MS),
        node("MatMul", "mixed,head", "logits", "head"),
    ]
    ids = [
        info(name, ["b", f"{name}_length"], INT) for name in ("input_ids", "position_ids", "attention_mask")
    ]
    outputs = [info("logits", ["b", "s", WORDS]), info("present_0", [2, "b", 2, "total", 4])]
    held = [*weights()[:2], stored("qkv", (WIDTH, 3 * WIDTH)), stored("bias", (3 * WIDTH,))]
    return body(nodes, [*ids, info("past_0", [2, "b", 2, "past", 4])], outputs, held)


def as_heads(ids, output):
    return [
        node("Gather", f"table,{ids}", f"{output}_x"),
        node("Reshape", f"{output}_x,split", f"{output}_split"),
        node("Transpose", f"{output}_split", output, perm=[0, 2, 1, 3]),
    ]


def caches(tense, *kinds):
    return [
        info(f"{tense}_{part}_{kind}_0", ["b", 2, f"{tense}_{kind}", 4])
        for kind in kinds
        for part in ("key", "value")
    ]


def t5_encoder():
    nodes = [
        *as_heads("encoder_input_ids", "present_key_cross_0"),
        node("Relu", "present_key_cross_0", "present_value_cross_0", "encode"),
    ]
    inputs = [info(name, ["b", "source"], INT) for name in ("encoder_input_ids", "encoder_attention_mask")]
    return body(nodes, inputs, caches("present", "cross"), weights()[::2])


def t5_decoder():
    nodes = [
        *as_heads("input_ids", "new"),
        node("Concat", "past_key_self_0,new", "present_key_self_0", axis=2),
        node("Concat", "past_value_self_0,new", "present_value_self_0", axis=2),
        node("Gather", "table,input_ids", "x"),
        node(
            "MultiHeadAttention",
            "x,past_key_cross_0,past_value_cross_0",
            "mixed",
            "attend",
            num_heads=2,
            **MS,
        ),
        node("MatMul", "mixed,head", "logits", "head"),
    ]
    inputs = [info("input_ids", ["b", 1], INT), info("encoder_attention_mask", ["b", "source"], INT)]
    outputs = [info("logits", ["b", 1, WORDS]), *caches("present", "self")]
    return body(nodes, [*inputs, *caches("past", "self", "cross")], outputs, weights())


def whisper_encoder():
    """Also runs the decoder on the first token."""
    nodes = [
        node("Relu", "encoder_input_ids", "encoder_hidden_states"),
        node("Reshape", "encoder_hidden_states,split", "frames"),
        *(
            node("Transpose", "frames", f"present_{part}_cross_0", perm=[0, 2, 1, 3])
            for part in ("key", "value")
        ),
        *as_heads("decoder_input_ids", "present_key_self_0"),
        node("Relu", "present_key_self_0", "present_value_self_0"),
        node("MatMul", "present_key_self_0_x,head", "logits", "head"),
    ]
    inputs = [info("encoder_input_ids", ["b", 5, WIDTH]), info("decoder_input_ids", ["b", "start"], INT)]
    outputs = [info("logits", ["b", "start", WORDS]), info("encoder_hidden_states", ["b", 5, WIDTH])]
    return body(nodes, inputs, outputs + caches("present", "self", "cross"), weights())


def whisper_decoder():
    decoder = t5_decoder()
    del decoder.input[1]
    return decoder


def search(op, **subgraphs):
    beams, whisper = "Beam" in op, "Whisper" in op
    operands = "ids,max_length,least,beams,returned,one,one" if beams else "ids,max_length"
    outputs = "y,scores,each_score" if beams else "y"
    attrs = {"eos_token_id": WORDS - 1, "pad_token_id": WORDS - 2, "decoder_start_token_id": 0, **MS}
    kind = ("encoder" in subgraphs) + whisper
    searching = node(op, operands, outputs, "search", model_type=kind, **attrs, **subgraphs)
    values = {"max_length": 12} | ({"least": 1, "beams": 3, "returned": 2} if beams else {})
    inputs = [
        info("ids", [2, 5, WIDTH]) if whisper else info("ids", [2, 5], INT),
        *(info(name, [1], INT) for name in values),
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs.split(",")]
    return model([searching], inputs, results, [stored("one", np.ones(1, "float32"))] * beams), values


SEARCHES = {
    "greedy": lambda: search("GreedySearch", decoder=gpt()),
    "sampling": lambda: search("Sampling", decoder=gpt()),
    "beams": lambda: search("BeamSearch", decoder=gpt()),
    "own first run": lambda: search("BeamSearch", decoder=gpt(), init_decoder=gpt()),
    "encoder": lambda: search("BeamSearch", decoder=t5_decoder(), encoder=t5_encoder()),
    "whisper": lambda: search("WhisperBeamSearch", decoder=whisper_decoder(), encoder=whisper_encoder()),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_runs_and_shapes_are_onnxruntimes(name, tmp_path):
    ort = pytest.importorskip("onnxruntime")
    built, values = SEARCHES[name]()
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "run")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(built.SerializeToString(), options, providers=["CPUExecutionProvider"])
    prompt = np.ones((2, 5, WIDTH), "float32") if name == "whisper" else np.ones((2, 5), "int32")
    real = session.run(None, {"ids": prompt} | {k: np.int32([v]) for k, v in values.items()})
    with open(session.end_profiling()) as file:
        heads = [event["args"] for event in json.load(file) if event["name"] == "head_kernel_time"]

    est = estimate(built, ROUND, values=values)
    assert [est.tensors.loc[out.name, "shape"] for out in built.graph.output] == [a.shape for a in real]
    ours = Counter()
    for row in est.nodes[est.nodes.op == "MatMul"].itertuples():
        ours[row.input_shapes[0]] += row.repeats
    assert ours == Counter(tuple(args["input_type_shape"][0]["float"]) for args in heads)


def test_the_cache_is_at_its_mean_length_and_the_result_says_so():
    built, values = SEARCHES["greedy"]()
    est = estimate(built, ROUND, values=values | {"max_length": 13})
    attending = sum(2 * 2 * WIDTH * (past + 1) for past in range(5, 12))
    assert est.nodes.loc["search/decoder/attend", "macs"] == attending + 7 * 2 * WIDTH * 3 * WIDTH
    assert "mean length of 8" in str(est.inaccurate_nodes["search/decoder/attend"])
    assert est.nodes.loc["search/decoder/attend", "start_s"] >= est.nodes.loc["search/prompt/head", "end_s"]


def test_a_decoder_that_also_reads_the_prompt_holds_its_weights_once():
    built, values = SEARCHES["greedy"]()
    for max_length in (6, 12):
        est = estimate(built, ROUND, values=values | {"max_length": max_length})
        assert est.weight_bytes == 4 * est.parameters == 4 * (2 * WORDS * WIDTH + 3 * WIDTH * (WIDTH + 1))


def test_unknown_settings_are_named():
    marks = str(estimate(SEARCHES["beams"]()[0], ROUND).inaccurate_nodes["search"])
    assert all(name in marks for name in ("max_length", "beams", "values="))


def test_a_prompt_past_max_length_is_refused():
    with pytest.raises(CostModelError, match="max_length is 5"):
        estimate(SEARCHES["greedy"]()[0], ROUND, values={"max_length": 5})


def test_a_users_rule_prices_the_search_whole():
    rules = {"GreedySearch": lambda node: OpCost(macs=7, output_shapes=[(2, 12)])}
    assert estimate(SEARCHES["greedy"]()[0], ROUND, rules=rules).macs == 7


@pytest.mark.parametrize("name", ["beams", "encoder"])
@pytest.mark.parametrize("dtype", [None, "float16", "amp-float16", "int8"])
@pytest.mark.parametrize(
    ("device", "runtime"), [("ryzen-5950x", "onnxruntime"), ("l4", "onnxruntime"), ("l4", "pytorch")]
)
def test_every_runtime_and_precision_keeps_the_trips(name, dtype, device, runtime):
    built, values = SEARCHES[name]()
    est = estimate(built, device, runtime=runtime, dtype=dtype, values=values)
    assert est.macs == estimate(built, ROUND, values=values).macs
    assert est.nodes.loc["search/decoder/head", "time_s"] > 0


def test_a_preallocated_cache_costs_the_places_in_use():
    decoder = gpt()
    decoder.input.append(info("past_sequence_length", [1], INT))
    decoder.node[1].input.extend(["", "past_sequence_length"])
    decoder.node[1].attribute.append(helper.make_attribute("past_present_share_buffer", 1))
    (shared, values), (growing, _) = search("GreedySearch", decoder=decoder), SEARCHES["greedy"]()
    est = estimate(shared, ROUND, values=values)
    assert est.tensors.loc["search/decoder/present_0", "shape"] == (2, 2, 2, 12, 4)
    assert est.macs == estimate(growing, ROUND, values=values).macs
