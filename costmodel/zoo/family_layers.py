"""How each family of decoders makes a layer, from its config and the layer's index."""

from dataclasses import replace

from costmodel.zoo.architecture import (
    Block,
    LatentAttention,
    Layer,
    Part,
)
from costmodel.zoo.config_fields import Fields
from costmodel.zoo.family_parts import (
    attention_of,
    biased_attention,
    deepseek_mlp,
    experts_of,
    gpt2_mlp,
    hybrid_kinds,
    kind_of,
    mamba_of,
    mlp_of,
    post_norm,
    pre_norm,
    qwen_hybrid_mixer,
    qwen_mlp,
    qwen_window,
    sandwich,
    side_by_side,
    width_of,
    window_of,
)

_HYBRID_KINDS = {
    **dict.fromkeys(("m", "mamba", "linear_attention"), "linear"),
    **dict.fromkeys(("*", "attention", "full_attention"), "full"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
    **dict.fromkeys(("e", "moe"), "experts"),
}


def llama(c: Fields, index: int) -> Layer:
    return pre_norm(biased_attention(c), mlp_of(c, bias=c.flag("mlp_bias")))


def mistral(c: Fields, index: int) -> Layer:
    return pre_norm(attention_of(c, window=window_of(c, index, True)), mlp_of(c))


def mixtral(c: Fields, index: int) -> Layer:
    return pre_norm(attention_of(c, window=window_of(c, index, True)), experts_of(c, mlp_of(c)))


def qwen2(c: Fields, index: int) -> Layer:
    return pre_norm(attention_of(c, qkv_bias=True, window=qwen_window(c, index)), mlp_of(c))


def qwen2_moe(c: Fields, index: int) -> Layer:
    attention = attention_of(c, qkv_bias=c.flag("qkv_bias"), window=qwen_window(c, index))
    return pre_norm(attention, qwen_mlp(c, index, shares=True))


def qwen3(c: Fields, index: int) -> Layer:
    return pre_norm(biased_attention(c, qk_norm="head", window=qwen_window(c, index)), mlp_of(c))


def qwen3_moe(c: Fields, index: int) -> Layer:
    attention = biased_attention(c, qk_norm="head", window=qwen_window(c, index))
    return pre_norm(attention, qwen_mlp(c, index, shares=False))


def qwen3_5(c: Fields, index: int) -> Layer:
    return pre_norm(qwen_hybrid_mixer(c, index), mlp_of(c))


def qwen3_next(c: Fields, index: int) -> Layer:
    return pre_norm(qwen_hybrid_mixer(c, index), qwen_mlp(c, index, shares=True))


def deepseek(c: Fields, index: int) -> Layer:
    sizes = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    rank, plain, rotary, value = map(c.size, sizes)
    heads, query_rank = c.size("num_attention_heads"), c.size_or_none("q_lora_rank")
    attention = LatentAttention(heads, query_rank, rank, plain, rotary, value, c.flag("attention_bias"))
    return pre_norm(attention, deepseek_mlp(c, index))


def glm4_moe(c: Fields, index: int) -> Layer:
    attention = attention_of(c, qkv_bias=c.flag("attention_bias"), qk_norm="head" * c.flag("use_qk_norm"))
    return pre_norm(attention, deepseek_mlp(c, index))


def gemma2(c: Fields, index: int) -> Layer:
    return sandwich(biased_attention(c, window=window_of(c, index, index % 2 == 0)), mlp_of(c))


def gemma3(c: Fields, index: int) -> Layer:
    slides = bool((index + 1) % c.size("sliding_window_pattern", "_sliding_window_pattern"))
    return sandwich(biased_attention(c, qk_norm="head", window=window_of(c, index, slides)), mlp_of(c))


def gemma4(c: Fields, index: int) -> Layer:
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if c.count(key):
            raise c.error(key, "Gemma 4's embeddings for each layer and shared caches are not modelled")
    is_last = index + 1 == c.size("num_hidden_layers")
    window = None if is_last else window_of(c, index, bool((index + 1) % 6))
    attention = biased_attention(c, qk_norm="head", window=window)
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
        return sandwich(attention, mlp_of(c))
    experts = experts_of(c, mlp_of(c, "moe_intermediate_size"), shared=mlp_of(c), normed_branches=True)
    return sandwich(attention, experts)


def gpt_oss(c: Fields, index: int) -> Layer:
    attention = biased_attention(c, sinks=True, window=window_of(c, index, index % 2 == 0))
    return pre_norm(attention, experts_of(c, mlp_of(c, bias=True), router_bias=True))


def llama4(c: Fields, index: int) -> Layer:
    """A chunk of attention is taken as a window of its size, which is the most that it holds."""
    listed = c.items("no_rope_layers") or ()
    rotary = bool(listed[index] if index < len(listed) else (index + 1) % c.size("no_rope_layer_interval"))
    chunked = kind_of(c, index, "chunked" if rotary else "full") == "chunked"
    attention = biased_attention(
        c,
        rotary=rotary,
        qk_norm="head without weights" * (rotary and c.flag("use_qk_norm")),
        window=c.size_or_none("attention_chunk_size") if chunked else None,
    )
    sparse = c.items("moe_layers")
    if (index + 1) % c.size("interleave_moe_layer_step") if sparse is None else index not in sparse:
        return pre_norm(attention, mlp_of(c, "intermediate_size_mlp"))
    return pre_norm(attention, experts_of(c, mlp_of(c), shared=mlp_of(c)))


def nemotron(c: Fields, index: int) -> Layer:
    return pre_norm(biased_attention(c), mlp_of(c, gated=False, bias=c.flag("mlp_bias")))


def nemotron_h(c: Fields, index: int) -> Layer:
    """A layer is one block."""
    kinds = hybrid_kinds(c)
    if index >= len(kinds):
        raise c.error("hybrid_override_pattern", "it must have a letter for each layer")
    part: Part
    match c.choice("hybrid_override_pattern", kinds[index], _HYBRID_KINDS):
        case "linear":
            part = mamba_of(c, "mamba_num_heads", "ssm_state_size", "mamba_head_dim")
        case "full":
            part = attention_of(c, rotary=False)
        case "mlp":
            part = mlp_of(c, gated=False, bias=c.flag("mlp_bias"))
        case _:
            if c.count("moe_latent_size"):
                raise c.error("moe_latent_size", "experts in a latent space are not modelled")
            shared = mlp_of(c, "moe_shared_expert_intermediate_size", False, c.flag("mlp_bias"))
            part = experts_of(c, mlp_of(c, "moe_intermediate_size", gated=False), shared=shared)
    return (Block(part, "norm"),)


def gpt2(c: Fields, index: int) -> Layer:
    return pre_norm(attention_of(c, rotary=False, qkv_bias=True, output_bias=True), gpt2_mlp(c))


def gpt_neox(c: Fields, index: int) -> Layer:
    parts = biased_attention(c), mlp_of(c, gated=False, bias=True)
    if c.flag("use_parallel_residual"):
        return side_by_side(*parts, "post_attention_layernorm")
    return pre_norm(*parts)


def phi(c: Fields, index: int) -> Layer:
    return side_by_side(attention_of(c, qkv_bias=True, output_bias=True), mlp_of(c, gated=False, bias=True))


def starcoder2(c: Fields, index: int) -> Layer:
    attention = biased_attention(c, "use_bias", window=window_of(c, index, True))
    return pre_norm(attention, mlp_of(c, gated=False, bias=c.flag("use_bias")))


def olmo2(c: Fields, index: int) -> Layer:
    return post_norm(biased_attention(c, qk_norm="row"), mlp_of(c))


def olmoe(c: Fields, index: int) -> Layer:
    return pre_norm(biased_attention(c, qk_norm="row"), experts_of(c, mlp_of(c)))


def olmo3(c: Fields, index: int) -> Layer:
    return post_norm(
        biased_attention(c, qk_norm="row", window=window_of(c, index, bool((index + 1) % 4))), mlp_of(c)
    )


def exaone4(c: Fields, index: int) -> Layer:
    """Where some layers have a window, the others do not rotate."""
    has_windows = c.size_or_none("sliding_window") is not None
    pattern = c.get("sliding_window_pattern")
    period = len(pattern) if isinstance(pattern, str) else c.count("sliding_window_pattern")
    window = window_of(c, index, has_windows and bool((index + 1) % (period or 1)))
    rotary = bool(window) or not has_windows
    return post_norm(attention_of(c, qk_norm="head", window=window, rotary=rotary), mlp_of(c))


def gptj(c: Fields, index: int) -> Layer:
    return side_by_side(attention_of(c), gpt2_mlp(c))


def gpt_bigcode(c: Fields, index: int) -> Layer:
    attention = attention_of(c, rotary=False, qkv_bias=True, output_bias=True)
    return pre_norm(replace(attention, kv_heads=1 if c.flag("multi_query") else attention.heads), gpt2_mlp(c))


def opt(c: Fields, index: int) -> Layer:
    if not c.flag("do_layer_norm_before") or c.size_or_none("word_embed_proj_dim") not in (None, width_of(c)):
        raise c.error("do_layer_norm_before", "OPT-350M's late norms and narrow embeddings are not modelled")
    return pre_norm(
        biased_attention(c, "enable_bias", rotary=False), mlp_of(c, "ffn_dim", False, c.flag("enable_bias"))
    )


def falcon(c: Fields, index: int) -> Layer:
    attention, is_new = (
        biased_attention(c, "bias", rotary=not c.flag("alibi")),
        c.flag("new_decoder_architecture"),
    )
    kv_heads = c.size_or_none("num_kv_heads") if is_new else int(c.flag("multi_query"))
    attention = replace(attention, kv_heads=kv_heads or attention.heads)
    mlp = mlp_of(c, c.size_or_none("ffn_hidden_size") or 4 * width_of(c), False, c.flag("bias"))
    if not c.flag("parallel_attn"):
        return pre_norm(attention, mlp)
    has_two_norms = (c.count("num_ln_in_parallel_attn") or 1 + is_new) == 2
    return side_by_side(attention, mlp, "post_attention_layernorm" * has_two_norms)


def cohere(c: Fields, index: int) -> Layer:
    return side_by_side(biased_attention(c, qk_norm="row" * c.flag("use_qk_norm")), mlp_of(c))


def cohere2(c: Fields, index: int) -> Layer:
    window = window_of(
        c, index, bool((index + 1) % c.size("sliding_window_pattern", "_sliding_window_pattern"))
    )
    return side_by_side(biased_attention(c, window=window, rotary=bool(window)), mlp_of(c))


def glm(c: Fields, index: int) -> Layer:
    return pre_norm(attention_of(c, qkv_bias=c.flag("attention_bias")), mlp_of(c))


def glm4(c: Fields, index: int) -> Layer:
    return sandwich(attention_of(c, qkv_bias=c.flag("attention_bias")), mlp_of(c))


def granite_moe(c: Fields, index: int) -> Layer:
    return pre_norm(biased_attention(c, window=window_of(c, index, True)), experts_of(c, mlp_of(c)))


def seed_oss(c: Fields, index: int) -> Layer:
    attention = attention_of(c, qkv_bias=c.flag("attention_bias"), output_bias=c.flag("attention_out_bias"))
    return pre_norm(attention, mlp_of(c, bias=c.flag("mlp_bias")))


def hunyuan(c: Fields, index: int) -> Layer:
    return pre_norm(biased_attention(c, qk_norm="head"), mlp_of(c))


def mamba2(c: Fields, index: int) -> Layer:
    return (Block(mamba_of(c, "num_heads", "state_size", "head_dim"), "norm"),)
