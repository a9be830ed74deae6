"""The families of decoders. Each names its kind of layer, and what an absent field means."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from costmodel.zoo import family_layers as layers
from costmodel.zoo.architecture import (
    Layer,
    Norm,
)
from costmodel.zoo.config_fields import Fields


class Family(NamedTuple):
    #: From the config and a layer's index.
    layer: Callable[[Fields, int], Layer]
    #: What its configuration class in transformers assumes.
    defaults: Mapping[str, Any] = {}
    norm: Norm = "rms"
    #: Where positions are learnt, the rows that their table has beyond the longest context.
    spare_positions: int | None = None
    head_bias: bool = False


def _positions(count: int, **more: Any) -> dict[str, Any]:
    return {"max_position_embeddings": count, **more}


_TIED = {"tie_word_embeddings": True}
_QWEN = _positions(32768, num_key_value_heads=32, sliding_window=4096, max_window_layers=28)
_QWEN_HYBRID = _positions(32768, head_dim=256, full_attention_interval=4)
_GEMMA = _positions(8192, head_dim=256, hidden_activation="gelu_pytorch_tanh", **_TIED)
_GEMMA2 = _GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}
_GEMMA3 = _GEMMA2 | _positions(131072, vocab_size=262208, sliding_window_pattern=6)
_GPT2 = _positions(1024, hidden_act="gelu_new", **_TIED)
_GPT2 |= dict.fromkeys(("attention_dropout", "resid_pdrop", "embd_pdrop"), 0.1)
_GLM = _positions(131072, attention_bias=True, head_dim=128, num_key_value_heads=2)
_MISTRAL = _positions(131072, num_key_value_heads=8)

#: By `model_type`. That of a multimodal model's text part is without its "_text".
FAMILIES = {
    "llama": Family(layers.llama),
    "granite": Family(layers.llama),
    "smollm3": Family(layers.llama, _positions(32768, num_key_value_heads=4, **_TIED)),
    "llama4": Family(
        layers.llama4,
        _positions(131072, no_rope_layer_interval=4, interleave_moe_layer_step=1, use_qk_norm=True)
        | {"attention_chunk_size": 8192, "head_dim": 128, "num_key_value_heads": 8},
    ),
    "mistral": Family(layers.mistral, _MISTRAL | {"sliding_window": 4096}),
    "ministral": Family(layers.mistral, _MISTRAL | {"sliding_window": 4096}),
    "ministral3": Family(layers.mistral, _MISTRAL | {"head_dim": 128}),
    "mixtral": Family(layers.mixtral, _MISTRAL | {"num_experts": 8, "num_experts_per_tok": 2}),
    "phi": Family(layers.phi, {"hidden_act": "gelu_new"}, "layer", head_bias=True),
    "phi3": Family(layers.mistral, _positions(4096)),
    "qwen2": Family(layers.qwen2, _QWEN),
    "qwen2_vl": Family(layers.qwen2, _QWEN),
    "qwen2_5_vl": Family(layers.qwen2, _QWEN),
    "qwen2_moe": Family(layers.qwen2_moe, _QWEN | {"qkv_bias": True, "num_key_value_heads": 16}),
    "qwen3": Family(layers.qwen3, _QWEN | {"head_dim": 128}),
    "qwen3_vl": Family(layers.qwen3, _QWEN | {"head_dim": 128}),
    "qwen3_moe": Family(layers.qwen3_moe, _QWEN | {"num_key_value_heads": 4, "max_window_layers": 0}),
    "qwen3_vl_moe": Family(layers.qwen3_moe, _QWEN | {"num_key_value_heads": 16}),
    "qwen3_next": Family(layers.qwen3_next, _QWEN_HYBRID),
    "qwen3_5": Family(layers.qwen3_5, _QWEN_HYBRID),
    "qwen3_5_moe": Family(layers.qwen3_next, _QWEN_HYBRID),
    "deepseek_v2": Family(layers.deepseek, {"q_lora_rank": 1536, "n_shared_experts": 2}),
    "deepseek_v3": Family(
        layers.deepseek, {"q_lora_rank": 1536, "n_shared_experts": 1, "first_k_dense_replace": 3}
    ),
    "kimi_k2": Family(layers.deepseek),
    "glm4_moe": Family(layers.glm4_moe, _positions(131072, n_shared_experts=1, first_k_dense_replace=1)),
    "minimax_m2": Family(layers.olmoe, _positions(196608, head_dim=128, num_key_value_heads=8)),
    "gemma": Family(layers.llama, _GEMMA),
    "gemma2": Family(layers.gemma2, _GEMMA2),
    "gemma3": Family(layers.gemma3, _GEMMA3),
    "gemma4": Family(
        layers.gemma4,
        _GEMMA3 | {"sliding_window": 512, "global_head_dim": 512, "hidden_size_per_layer_input": 256},
    ),
    "gpt_oss": Family(
        layers.gpt_oss,
        _positions(131072, head_dim=64, sliding_window=128, attention_bias=True, num_experts_per_tok=4)
        | {"dtype": "bfloat16"},
    ),
    "nemotron": Family(layers.nemotron, _positions(4096, hidden_act="relu2"), "layer"),
    "nemotron_h": Family(
        layers.nemotron_h,
        _positions(4096, hidden_act="relu2", head_dim=128, use_conv_bias=True, conv_kernel=4),
    ),
    "gpt2": Family(layers.gpt2, _GPT2, "layer", spare_positions=0),
    "gpt_neox": Family(
        layers.gpt_neox,
        {"hidden_act": "gelu", "attention_bias": True, "use_parallel_residual": True},
        "layer",
    ),
    "starcoder2": Family(
        layers.starcoder2, _positions(4096, hidden_act="gelu_pytorch_tanh", use_bias=True, **_TIED), "layer"
    ),
    "olmo2": Family(layers.olmo2),
    "olmoe": Family(layers.olmoe, _positions(4096)),
    "olmo3": Family(layers.olmo3, {"sliding_window": 4096}),
    "exaone4": Family(
        layers.exaone4, {"sliding_window": 4096, "sliding_window_pattern": 4, "num_key_value_heads": 32}
    ),
    "gptj": Family(layers.gptj, {"hidden_act": "gelu_new"}, "layer", head_bias=True),
    "gpt_bigcode": Family(layers.gpt_bigcode, _GPT2 | {"multi_query": True}, "layer", spare_positions=0),
    "opt": Family(
        layers.opt,
        {"hidden_act": "relu", "enable_bias": True, "do_layer_norm_before": True, **_TIED},
        "layer",
        spare_positions=2,
    ),
    "falcon": Family(
        layers.falcon, {"hidden_act": "gelu", "multi_query": True, "parallel_attn": True, **_TIED}, "layer"
    ),
    "cohere": Family(layers.cohere, _positions(8192, **_TIED), "layer without bias"),
    "cohere2": Family(
        layers.cohere2,
        _positions(8192, sliding_window=4096, sliding_window_pattern=4, **_TIED),
        "layer without bias",
    ),
    "glm": Family(layers.glm, _GLM),
    "glm4": Family(layers.glm4, _GLM),
    "granitemoe": Family(layers.granite_moe, {"num_experts": 8, "num_experts_per_tok": 2}),
    "phimoe": Family(layers.granite_moe, _MISTRAL | {"num_experts": 16, "num_experts_per_tok": 2}, "layer"),
    "seed_oss": Family(
        layers.seed_oss, _positions(524288, attention_bias=True, head_dim=128, num_key_value_heads=8)
    ),
    "hunyuan_v1_dense": Family(layers.hunyuan),
    "arcee": Family(layers.nemotron, _positions(4096, hidden_act="relu2")),
    "mamba2": Family(
        layers.mamba2,
        _positions(2**20, use_conv_bias=True, conv_kernel=4, n_groups=8, state_size=128, head_dim=64),
    ),
}
