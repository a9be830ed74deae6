import json

import pytest

import costmodel
from costmodel import zoo

#: SmolLM2-135M.
CONFIG = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
PROJECTIONS = 30 * (2 * 576 * 576 + 2 * 576 * 192 + 3 * 576 * 1536)
EMBEDDINGS = 49152 * 576


@pytest.mark.parametrize(
    ("name", "parameters", "macs"),
    [("resnet50", 25.56e6, 4.089e9), ("mobilenet_v2", 3.505e6, 0.3008e9), ("bert_base", 109.48e6, 11.17e9)],
)
def test_the_models_have_their_published_sizes(name, parameters, macs):
    one, eight = (costmodel.estimate(name, "l4", batch=batch) for batch in (None, 8))
    assert one.parameters == pytest.approx(parameters, rel=0.012) and one.macs == pytest.approx(
        macs, rel=1e-3
    )
    assert eight.macs == 8 * one.macs and not one.inaccurate_nodes


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_a_decode_step_counts_the_same_at_any_weight_width(bits):
    est = costmodel.estimate(zoo.decoder(CONFIG, past=99, weight_bits=bits), "l4")
    assert est.parameters == PROJECTIONS + EMBEDDINGS + 61 * 576 == 134_515_008
    assert est.macs == PROJECTIONS + EMBEDDINGS + 30 * 2 * 576 * 100
    assert est.weight_bytes == pytest.approx(est.parameters * bits / 8, rel=0.2) and not est.inaccurate_nodes


def test_a_generation_reports_its_cache_and_its_largest_batch():
    llm = costmodel.estimate_llm(CONFIG, "l4", prompt=1000, generate=24, batch=2)
    assert llm.kv_cache_bytes == 2 * 1024 * 30 * 2 * 192 * 2
    assert llm.tokens_per_s == pytest.approx(2 / llm.time_per_token_s)
    assert llm.time_to_first_token_s == pytest.approx(llm.prefill.latency_s, rel=1e-3)
    assert 0.8 < llm.max_batch * llm.kv_cache_bytes / 2 / costmodel.device("l4").usable_memory_bytes < 0.9


def test_a_config_as_windows_saves_it_gives_the_same_graph(tmp_path):
    path = tmp_path / "конфиг 1.json"
    path.write_text(json.dumps(CONFIG | {"model_type": "Llama"}, indent=2), "utf-8-sig", newline="\r\n")
    assert list(zoo.decoder(path)) == list(zoo.decoder(CONFIG))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_size": 0}, "hidden_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
    ],
)
def test_a_wrong_config_is_refused_by_name(change, cause):
    with pytest.raises(costmodel.CostModelError, match=cause):
        zoo.decoder(CONFIG | change)
