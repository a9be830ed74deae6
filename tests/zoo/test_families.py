import json
from pathlib import Path

import pytest

import costmodel
from costmodel import zoo
from tests.zoo.decoders import ALL, COUNTS, PUBLISHED, SMALL, counts_of_transformers

RECORDED = json.loads(COUNTS.read_text())
LLAMA = SMALL["llama"]


@pytest.mark.parametrize("name", ALL)
def test_parameters_and_cache_are_those_of_transformers(name):
    llm = costmodel.estimate_llm(ALL[name], "h100-sxm", kv_dtype="bfloat16", prompt=64, generate=4)
    assert [llm.parameters, llm.kv_cache_bytes_per_token] == RECORDED[name]
    assert 0 < llm.time_per_token_s < llm.total_time_s


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "gpt_oss", "qwen3_next"])
def test_the_recorded_counts_are_what_transformers_gives(name):
    pytest.importorskip("transformers", minversion="5")
    assert counts_of_transformers(ALL[name]) == RECORDED[name]


@pytest.mark.parametrize(
    ("name", "active"),
    [("mixtral-8x7b", 12.9e9), ("deepseek-v3", 37.5e9), ("qwen3-30b-a3b", 3.35e9), ("llama-4-scout", 17.2e9)],
)
def test_a_token_meets_only_some_experts(name, active):
    assert costmodel.estimate_llm(PUBLISHED[name], "h100-sxm").active_parameters == pytest.approx(
        active, rel=0.01
    )


def test_a_batch_reads_the_experts_that_it_touches():
    def read_bytes(batch):
        nodes = costmodel.estimate(zoo.decoder(config), "h100-sxm", batch=batch, runtime="plain").nodes
        return nodes[nodes.op.str.endswith("Experts")].bytes.sum()

    config = ALL["mixtral-8x7b"] | {"num_hidden_layers": 1}
    one_expert = 3 * 4096 * 14336 * 2
    for batch, touched in ((1, 2), (2, 3.5), (64, 8)):
        assert read_bytes(batch) == pytest.approx(touched * one_expert, rel=0.01)


def test_a_window_and_a_state_stop_growing():
    def cache_bytes(config, tokens):
        return costmodel.estimate_llm(config, "l4", prompt=tokens - 1, generate=1).kv_cache_bytes

    a_layer = 2 * 2 * 32 * 2
    assert cache_bytes(SMALL["mistral"], 30_000) == 4 * 4096 * a_layer
    assert cache_bytes(SMALL["gpt_oss"], 1000) == (2 * 128 + 2 * 1000) * 2 * a_layer
    assert cache_bytes(SMALL["mamba2"], 10) == cache_bytes(SMALL["mamba2"], 10_000) > 4 * 8 * 64 * 128 * 2


@pytest.mark.parametrize(
    "name", ["llama", "gpt2", "mixtral", "deepseek_v3", "gemma3", "nemotron_h", "gpt_oss"]
)
def test_whole_sequences_have_the_same_parameters(name):
    est = costmodel.estimate(zoo.causal_lm(SMALL[name], seq=32), "l4")
    assert est.parameters == RECORDED[name][0] and "Sample" not in set(est.kernels.op)


def test_the_manual_lists_every_family():
    page = (Path(__file__).parents[2] / "docs/language-models.md").read_text()
    assert [name for name in SMALL if f"`{name}`" not in page] == []


def test_only_the_text_of_a_multimodal_model_is_counted():
    whole = {"model_type": "llava", "text_config": LLAMA, "vision_config": {"hidden_size": 64}}
    llm = costmodel.estimate_llm(whole, "l4")
    assert llm.parameters == RECORDED["llama"][0] and "Only the text model" in llm.notes[0]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLAMA | {"model_type": "jamba"}, "unknown architecture 'jamba'.*estimate\\('hf:"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        (LLAMA | {"architectures": ["DeciLMForCausalLM"]}, "DeciLMForCausalLM"),
        ({"hidden_size": 8}, "neither model_type nor architectures"),
        (LLAMA | {"hidden_act": "xielu"}, "xielu"),
        (LLAMA | {"tie_word_embeddings": "maybe"}, "true or false"),
        (SMALL["gpt_neox"] | {"num_key_value_head": 2}, "Did you mean 'num_key_value_heads'"),
        (SMALL["mixtral"] | {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        (SMALL["gemma2"] | {"layer_types": ["full_attention"]}, "num_hidden_layers entries"),
        (SMALL["gemma4"] | {"num_kv_shared_layers": 2}, "not modelled"),
        (SMALL["opt"] | {"word_embed_proj_dim": 128}, "not modelled"),
        ("no/such/config.json", "There is no file"),
        (7, "A config is a path"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(config, cause):
    with pytest.raises(costmodel.CostModelError, match=cause):
        costmodel.estimate_llm(config, "l4")
