"""Configs of language models, and what transformers' own model of one holds.

`python -m tests.zoo.decoders` records transformers' counts in counts.json, for the tests that run without it.
"""

import json
from copy import deepcopy
from pathlib import Path

from costmodel.zoo.families import FAMILIES

PUBLISHED = {path.stem: path for path in sorted(Path(__file__).with_name("configs").glob("*.json"))}
COUNTS = Path(__file__).with_name("counts.json")

_DENSE = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 640,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "pad_token_id": 0,
}
_GROUPED = _DENSE | {"num_key_value_heads": 2}
_MIXTRAL = _GROUPED | {"num_local_experts": 8, "num_experts_per_tok": 2}
_QWEN_MOE = _GROUPED | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_SHARED = {"shared_expert_intermediate_size": 160}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "n_group": 1}
_LATENT = _DENSE | _ROUTED | {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
_LATENT |= {"v_head_dim": 32, "num_key_value_heads": 8, "topk_group": 1}
_DELTA = {"linear_num_value_heads": 8, "linear_num_key_heads": 4, "linear_conv_kernel_dim": 4}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
_GPT = {"vocab_size": 1024, "n_embd": 256, "n_layer": 4, "n_head": 8}
_OWN = {
    **dict.fromkeys(("gpt_neox", "phi"), _DENSE),
    **dict.fromkeys(("gpt2", "gpt_bigcode"), _GPT),
    **dict.fromkeys(("mixtral", "granitemoe", "phimoe", "minimax_m2", "gpt_oss"), _MIXTRAL),
    **dict.fromkeys(("qwen3_moe", "qwen3_vl_moe", "olmoe"), _QWEN_MOE),
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe"), _QWEN_MOE | _SHARED | _DELTA),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), _LATENT),
    **dict.fromkeys(("hunyuan_v1_dense", "ministral"), _GROUPED | {"head_dim": 64}),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), _GROUPED | {"hidden_size": 1024}),
    "kimi_k2": _LATENT | {"q_lora_rank": 96, "n_shared_experts": 1, "first_k_dense_replace": 1},
    "gptj": _GPT | {"rotary_dim": 16},
    "opt": _DENSE | {"ffn_dim": 640},
    "falcon": _DENSE,
    "qwen2_moe": _QWEN_MOE | _SHARED,
    "qwen3_5": _GROUPED | _DELTA,
    "glm4_moe": _GROUPED | _ROUTED | {"topk_group": 1},
    "llama4": _MIXTRAL | {"intermediate_size_mlp": 512, "interleave_moe_layer_step": 2},
    "gemma4": _GROUPED | {"hidden_size_per_layer_input": 0},
    "mamba2": {"vocab_size": 1024, "hidden_size": 256, "num_hidden_layers": 4, "num_heads": 8, "n_groups": 2},
    "nemotron_h": _GROUPED
    | _ROUTED
    | {"hybrid_override_pattern": "M*-E", "mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 2}
    | {"ssm_state_size": 16, "moe_shared_expert_intermediate_size": 160},
}
#: A model of each family that leaves all that it can to the family's defaults.
SMALL = {name: _OWN.get(name, _GROUPED) | {"model_type": name} for name in FAMILIES}
ALL = SMALL | {name: json.loads(path.read_text()) for name, path in PUBLISHED.items()}


def counts_of_transformers(config):
    """The text model's parameters, and the bytes that a token adds to its cache, on the meta device."""
    import torch
    import transformers

    config = {key: value for key, value in deepcopy(config).items() if key != "quantization_config"}
    kind = config.pop("model_type").replace("kimi_k2", "deepseek_v3")
    if "text_config" not in config and f"{kind}_text" in transformers.CONFIG_MAPPING:
        kind += "_text"
    whole = transformers.AutoConfig.for_model(kind, **config)
    text = whole.get_text_config()
    has_head = type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    maker = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    routed = any(getattr(text, key, 0) for key in ("num_experts", "num_local_experts", "n_routed_experts"))
    # The other ways to run experts read the router's values.
    how = {"experts_implementation": "batched_mm"} if routed and "llama4" not in kind else {}
    with torch.device("meta"), torch.no_grad():
        model = maker.from_config(text, dtype=torch.bfloat16, **how).eval()
        tokens = torch.zeros(1, 2, dtype=torch.long)
        layers = [] if "mamba" in kind else model(tokens, use_cache=True).past_key_values.layers
    kept = [getattr(layer, part, None) for layer in layers for part in ("keys", "values")]
    # A multimodal model's text part may come without the output layer.
    head = 0 if has_head else text.vocab_size * text.hidden_size
    return [
        sum(weight.numel() for weight in model.parameters()) + head,
        sum(tensor.numel() * tensor.element_size() for tensor in kept if tensor is not None) // 2,
    ]


if __name__ == "__main__":
    lines = [f' "{name}": {counts_of_transformers(config)}' for name, config in ALL.items()]
    COUNTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
