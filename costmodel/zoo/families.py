"""The families of decoders. Each says how a config's fields make a layer, and what an absent field means."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from costmodel.zoo.architecture import (
    Activation,
    Attention,
    Block,
    Experts,
    LatentAttention,
    Layer,
    Mlp,
    Norm,
    Part,
    StateSpace,
)
from costmodel.zoo.config_fields import Fields

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}
_KINDS = {f"{kind}_attention": kind for kind in ("full", "sliding", "chunked", "linear")}
_HYBRID_KINDS = {
    **dict.fromkeys(("m", "mamba", "linear_attention"), "linear"),
    **dict.fromkeys(("*", "attention", "full_attention"), "full"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
    **dict.fromkeys(("e", "moe"), "experts"),
}


class Family(NamedTuple):
    #: From the config and a layer's index.
    layer: Callable[[Fields, int], Layer]
    #: What its configuration class in transformers assumes.
    defaults: Mapping[str, Any] = {}
    norm: Norm = "rms"
    learnt_positions: bool = False
    head_bias: bool = False


# Parts


def width_of(c: Fields) -> int:
    return c.size("hidden_size", "n_embd")


def hybrid_kinds(c: Fields) -> list[Any]:
    return c.items("layers_block_type") or list(c.word("hybrid_override_pattern"))


def _attention(c: Fields, **traits: Any) -> Attention:
    heads = c.size("num_attention_heads", "n_head")
    kv_heads = c.size_or_none("num_key_value_heads") or heads
    head_size = c.size_or_none("head_dim", "attention_head_dim")
    if heads % kv_heads:
        raise c.error("num_attention_heads", "it must be a multiple of num_key_value_heads")
    if head_size is None and width_of(c) % heads:
        raise c.error("hidden_size", "it must be a multiple of num_attention_heads, unless head_dim is given")
    dropout = c.share("attention_dropout", "attn_pdrop")
    return Attention(heads, kv_heads, head_size or width_of(c) // heads, dropout=dropout, **traits)


def _biased(c: Fields, key: str = "attention_bias", **traits: Any) -> Attention:
    return _attention(c, qkv_bias=c.flag(key), output_bias=c.flag(key), **traits)


def _kind(c: Fields, index: int, usual: str) -> str:
    """Of attention. `usual` is the family's rule, for a config that lists none."""
    listed = c.items("layer_types")
    if listed and len(listed) != c.size("num_hidden_layers"):
        raise c.error("layer_types", "it must have num_hidden_layers entries")
    return c.choice("layer_types", listed[index], _KINDS) if listed else usual


def _window(c: Fields, index: int, usually: bool) -> int | None:
    slides = _kind(c, index, "sliding" if usually else "full") == "sliding"
    return c.size_or_none("sliding_window") if slides else None


def _qwen_window(c: Fields, index: int) -> int | None:
    return _window(c, index, c.flag("use_sliding_window") and index >= c.count("max_window_layers"))


def _mlp(c: Fields, width: str | int = "intermediate_size", gated: bool = True, bias: bool = False) -> Mlp:
    name = c.word("hidden_activation", "mlp_hidden_act", "activation_function") or c.word("hidden_act")
    activation = c.choice("hidden_act", name or "silu", _ACTIVATIONS)
    return Mlp(c.size(width) if isinstance(width, str) else width, activation, gated, bias)


def _experts(c: Fields, each: Mlp, **traits: Any) -> Experts:
    count = c.size("num_experts", "num_local_experts", "n_routed_experts")
    return Experts(count, c.size("num_experts_per_tok", "top_k_experts", most=count), each, **traits)


def _deepseek_mlp(c: Fields, index: int) -> Part:
    if index < c.count("first_k_dense_replace") or index % (c.count("moe_layer_freq") or 1):
        return _mlp(c)
    each, shared = _mlp(c, "moe_intermediate_size"), c.count("n_shared_experts")
    return _experts(c, each, shared=replace(each, width=shared * each.width) if shared else None)


def _qwen_mlp(c: Fields, index: int, shares: bool) -> Part:
    if index in (c.items("mlp_only_layers") or ()) or (index + 1) % (c.count("decoder_sparse_step") or 1):
        return _mlp(c)
    shared = _mlp(c, "shared_expert_intermediate_size") if shares else None
    return _experts(c, _mlp(c, "moe_intermediate_size"), shared=shared, shared_gate=shares)


def _pre_norm(mixer: Part, mlp: Part) -> Layer:
    return Block(mixer, "input_layernorm"), Block(mlp, "post_attention_layernorm")


def _sandwich(mixer: Part, mlp: Part) -> Layer:
    return (
        Block(mixer, "input_layernorm", "post_attention_layernorm"),
        Block(mlp, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    )


def _side_by_side(mixer: Part, mlp: Part, own_norm: str = "") -> Layer:
    return Block(mixer, "input_layernorm"), Block(mlp, own_norm, beside=True)


# Layers


def _llama(c: Fields, index: int) -> Layer:
    return _pre_norm(_biased(c), _mlp(c, bias=c.flag("mlp_bias")))


def _mistral(c: Fields, index: int) -> Layer:
    return _pre_norm(_attention(c, window=_window(c, index, True)), _mlp(c))


def _mixtral(c: Fields, index: int) -> Layer:
    return _pre_norm(_attention(c, window=_window(c, index, True)), _experts(c, _mlp(c)))


def _qwen2(c: Fields, index: int) -> Layer:
    return _pre_norm(_attention(c, qkv_bias=True, window=_qwen_window(c, index)), _mlp(c))


def _qwen2_moe(c: Fields, index: int) -> Layer:
    attention = _attention(c, qkv_bias=c.flag("qkv_bias"), window=_qwen_window(c, index))
    return _pre_norm(attention, _qwen_mlp(c, index, shares=True))


def _qwen3(c: Fields, index: int) -> Layer:
    return _pre_norm(_biased(c, qk_norm="head", window=_qwen_window(c, index)), _mlp(c))


def _qwen3_moe(c: Fields, index: int) -> Layer:
    attention = _biased(c, qk_norm="head", window=_qwen_window(c, index))
    return _pre_norm(attention, _qwen_mlp(c, index, shares=False))


def _qwen_hybrid_mixer(c: Fields, index: int) -> Part:
    if _kind(c, index, "linear" if (index + 1) % c.size("full_attention_interval") else "full") != "linear":
        return _biased(c, qk_norm="head", gated=True)
    sizes = ("num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    heads, groups, key_size, value_size, taps = (c.size(f"linear_{name}") for name in sizes)
    return StateSpace("delta", heads, groups, key_size, value_size, taps)


def _qwen3_5(c: Fields, index: int) -> Layer:
    return _pre_norm(_qwen_hybrid_mixer(c, index), _mlp(c))


def _qwen3_next(c: Fields, index: int) -> Layer:
    return _pre_norm(_qwen_hybrid_mixer(c, index), _qwen_mlp(c, index, shares=True))


def _deepseek(c: Fields, index: int) -> Layer:
    sizes = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    rank, plain, rotary, value = map(c.size, sizes)
    heads, query_rank = c.size("num_attention_heads"), c.size_or_none("q_lora_rank")
    attention = LatentAttention(heads, query_rank, rank, plain, rotary, value, c.flag("attention_bias"))
    return _pre_norm(attention, _deepseek_mlp(c, index))


def _glm4_moe(c: Fields, index: int) -> Layer:
    attention = _attention(c, qkv_bias=c.flag("attention_bias"), qk_norm="head" * c.flag("use_qk_norm"))
    return _pre_norm(attention, _deepseek_mlp(c, index))


def _gemma2(c: Fields, index: int) -> Layer:
    return _sandwich(_biased(c, window=_window(c, index, index % 2 == 0)), _mlp(c))


def _gemma3(c: Fields, index: int) -> Layer:
    slides = bool((index + 1) % c.size("sliding_window_pattern", "_sliding_window_pattern"))
    return _sandwich(_biased(c, qk_norm="head", window=_window(c, index, slides)), _mlp(c))


def _gemma4(c: Fields, index: int) -> Layer:
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if c.count(key):
            raise c.error(key, "Gemma 4's embeddings for each layer and shared caches are not modelled")
    is_last = index + 1 == c.size("num_hidden_layers")
    window = None if is_last else _window(c, index, bool((index + 1) % 6))
    attention = _biased(c, qk_norm="head", window=window)
    if window is None:
        shares, layers = c.flag("attention_k_eq_v"), c.inner("per_layer_config")
        own = layers.inner(*(str(index).zfill(digits) for digits in (1, 2, 3)))
        kv_heads = own.size_or_none("num_key_value_heads") or shares * c.count("num_global_key_value_heads")
        head_size = own.size_or_none("head_dim") or (
            attention.head_size if layers else c.size("global_head_dim")
        )
        attention = replace(
            attention, head_size=head_size, kv_heads=kv_heads or attention.kv_heads, values_from_keys=shares
        )
    if not c.flag("enable_moe_block"):
        return _sandwich(attention, _mlp(c))
    experts = _experts(c, _mlp(c, "moe_intermediate_size"), shared=_mlp(c), normed_branches=True)
    return _sandwich(attention, experts)


def _gpt_oss(c: Fields, index: int) -> Layer:
    attention = _biased(c, sinks=True, window=_window(c, index, index % 2 == 0))
    return _pre_norm(attention, _experts(c, _mlp(c, bias=True), router_bias=True))


def _llama4(c: Fields, index: int) -> Layer:
    """A chunk of attention is taken as a window of its size, which is the most that it holds."""
    listed = c.items("no_rope_layers") or ()
    rotary = bool(listed[index] if index < len(listed) else (index + 1) % c.size("no_rope_layer_interval"))
    chunked = _kind(c, index, "chunked" if rotary else "full") == "chunked"
    attention = _biased(
        c,
        rotary=rotary,
        qk_norm="head without weights" * (rotary and c.flag("use_qk_norm")),
        window=c.size_or_none("attention_chunk_size") if chunked else None,
    )
    sparse = c.items("moe_layers")
    if (index + 1) % c.size("interleave_moe_layer_step") if sparse is None else index not in sparse:
        return _pre_norm(attention, _mlp(c, "intermediate_size_mlp"))
    return _pre_norm(attention, _experts(c, _mlp(c), shared=_mlp(c)))


def _nemotron(c: Fields, index: int) -> Layer:
    return _pre_norm(_biased(c), _mlp(c, gated=False, bias=c.flag("mlp_bias")))


def _nemotron_h(c: Fields, index: int) -> Layer:
    """A layer is one block."""
    kinds = hybrid_kinds(c)
    if index >= len(kinds):
        raise c.error("hybrid_override_pattern", "it must have a letter for each layer")
    part: Part
    match c.choice("hybrid_override_pattern", kinds[index], _HYBRID_KINDS):
        case "linear":
            sizes = ("mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim", "conv_kernel")
            heads, groups, key_size, value_size, taps = map(c.size, sizes)
            biases = c.flag("use_bias"), c.flag("use_conv_bias")
            part = StateSpace("mamba", heads, groups, key_size, value_size, taps, *biases)
        case "full":
            part = _attention(c, rotary=False)
        case "mlp":
            part = _mlp(c, gated=False, bias=c.flag("mlp_bias"))
        case _:
            if c.count("moe_latent_size"):
                raise c.error("moe_latent_size", "experts in a latent space are not modelled")
            shared = _mlp(c, "moe_shared_expert_intermediate_size", False, c.flag("mlp_bias"))
            part = _experts(c, _mlp(c, "moe_intermediate_size", gated=False), shared=shared)
    return (Block(part, "norm"),)


def _gpt2(c: Fields, index: int) -> Layer:
    mlp = _mlp(c, c.size_or_none("n_inner") or 4 * width_of(c), gated=False, bias=True)
    return _pre_norm(_attention(c, rotary=False, qkv_bias=True, output_bias=True), mlp)


def _gpt_neox(c: Fields, index: int) -> Layer:
    parts = _biased(c), _mlp(c, gated=False, bias=True)
    if c.flag("use_parallel_residual"):
        return _side_by_side(*parts, "post_attention_layernorm")
    return _pre_norm(*parts)


def _phi(c: Fields, index: int) -> Layer:
    return _side_by_side(_attention(c, qkv_bias=True, output_bias=True), _mlp(c, gated=False, bias=True))


def _starcoder2(c: Fields, index: int) -> Layer:
    attention = _biased(c, "use_bias", window=_window(c, index, True))
    return _pre_norm(attention, _mlp(c, gated=False, bias=c.flag("use_bias")))


def _olmo2(c: Fields, index: int) -> Layer:
    return (
        Block(_biased(c, qk_norm="row"), norm_after="post_attention_layernorm"),
        Block(_mlp(c), norm_after="post_feedforward_layernorm"),
    )


def _olmoe(c: Fields, index: int) -> Layer:
    return _pre_norm(_biased(c, qk_norm="row"), _experts(c, _mlp(c)))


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
_MISTRAL = _positions(131072, num_key_value_heads=8)

#: By `model_type`. That of a multimodal model's text part is without its "_text".
FAMILIES = {
    "llama": Family(_llama),
    "granite": Family(_llama),
    "smollm3": Family(_llama, _positions(32768, num_key_value_heads=4, **_TIED)),
    "llama4": Family(
        _llama4,
        _positions(131072, no_rope_layer_interval=4, interleave_moe_layer_step=1, use_qk_norm=True)
        | {"attention_chunk_size": 8192, "head_dim": 128, "num_key_value_heads": 8},
    ),
    "mistral": Family(_mistral, _MISTRAL | {"sliding_window": 4096}),
    "ministral": Family(_mistral, _MISTRAL | {"sliding_window": 4096}),
    "ministral3": Family(_mistral, _MISTRAL | {"head_dim": 128}),
    "mixtral": Family(_mixtral, _MISTRAL | {"num_experts": 8, "num_experts_per_tok": 2}),
    "phi": Family(_phi, {"hidden_act": "gelu_new"}, "layer", head_bias=True),
    "phi3": Family(_mistral, _positions(4096)),
    "qwen2": Family(_qwen2, _QWEN),
    "qwen2_vl": Family(_qwen2, _QWEN),
    "qwen2_5_vl": Family(_qwen2, _QWEN),
    "qwen2_moe": Family(_qwen2_moe, _QWEN | {"qkv_bias": True, "num_key_value_heads": 16}),
    "qwen3": Family(_qwen3, _QWEN | {"head_dim": 128}),
    "qwen3_vl": Family(_qwen3, _QWEN | {"head_dim": 128}),
    "qwen3_moe": Family(_qwen3_moe, _QWEN | {"num_key_value_heads": 4, "max_window_layers": 0}),
    "qwen3_vl_moe": Family(_qwen3_moe, _QWEN | {"num_key_value_heads": 16}),
    "qwen3_next": Family(_qwen3_next, _QWEN_HYBRID),
    "qwen3_5": Family(_qwen3_5, _QWEN_HYBRID),
    "qwen3_5_moe": Family(_qwen3_next, _QWEN_HYBRID),
    "deepseek_v2": Family(_deepseek, {"q_lora_rank": 1536, "n_shared_experts": 2}),
    "deepseek_v3": Family(
        _deepseek, {"q_lora_rank": 1536, "n_shared_experts": 1, "first_k_dense_replace": 3}
    ),
    "kimi_k2": Family(_deepseek),
    "glm4_moe": Family(_glm4_moe, _positions(131072, n_shared_experts=1, first_k_dense_replace=1)),
    "minimax_m2": Family(_olmoe, _positions(196608, head_dim=128, num_key_value_heads=8)),
    "gemma": Family(_llama, _GEMMA),
    "gemma2": Family(_gemma2, _GEMMA2),
    "gemma3": Family(_gemma3, _GEMMA3),
    "gemma4": Family(
        _gemma4,
        _GEMMA3 | {"sliding_window": 512, "global_head_dim": 512, "hidden_size_per_layer_input": 256},
    ),
    "gpt_oss": Family(
        _gpt_oss,
        _positions(131072, head_dim=64, sliding_window=128, attention_bias=True, num_experts_per_tok=4),
    ),
    "nemotron": Family(_nemotron, _positions(4096, hidden_act="relu2"), "layer"),
    "nemotron_h": Family(
        _nemotron_h, _positions(4096, hidden_act="relu2", head_dim=128, use_conv_bias=True, conv_kernel=4)
    ),
    "gpt2": Family(_gpt2, _GPT2, "layer", learnt_positions=True),
    "gpt_neox": Family(
        _gpt_neox, {"hidden_act": "gelu", "attention_bias": True, "use_parallel_residual": True}, "layer"
    ),
    "starcoder2": Family(
        _starcoder2, _positions(4096, hidden_act="gelu_pytorch_tanh", use_bias=True, **_TIED), "layer"
    ),
    "olmo2": Family(_olmo2),
    "olmoe": Family(_olmoe, _positions(4096)),
}
