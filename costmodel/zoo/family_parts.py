"""The parts of a layer as a config's fields describe them, and the usual places of their norms."""

from dataclasses import replace
from typing import Any

from costmodel.zoo.architecture import (
    Activation,
    Attention,
    Block,
    Experts,
    Layer,
    Mlp,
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


def width_of(c: Fields) -> int:
    return c.size("hidden_size", "n_embd")


def hybrid_kinds(c: Fields) -> list[Any]:
    return c.items("layers_block_type") or list(c.word("hybrid_override_pattern"))


def attention_of(c: Fields, **traits: Any) -> Attention:
    heads = c.size("num_attention_heads", "n_head")
    kv_heads = c.size_or_none("num_key_value_heads") or heads
    head_size = c.size_or_none("head_dim", "attention_head_dim")
    if heads % kv_heads:
        raise c.error("num_attention_heads", "it must be a multiple of num_key_value_heads")
    if head_size is None and width_of(c) % heads:
        raise c.error("hidden_size", "it must be a multiple of num_attention_heads, unless head_dim is given")
    dropout = c.share("attention_dropout", "attn_pdrop")
    return Attention(heads, kv_heads, head_size or width_of(c) // heads, dropout=dropout, **traits)


def biased_attention(c: Fields, key: str = "attention_bias", **traits: Any) -> Attention:
    return attention_of(c, qkv_bias=c.flag(key), output_bias=c.flag(key), **traits)


def kind_of(c: Fields, index: int, usual: str) -> str:
    """Of attention. `usual` is the family's rule, for a config that lists none."""
    listed = c.items("layer_types")
    if listed and len(listed) != c.size("num_hidden_layers"):
        raise c.error("layer_types", "it must have num_hidden_layers entries")
    return c.choice("layer_types", listed[index], _KINDS) if listed else usual


def window_of(c: Fields, index: int, usually: bool) -> int | None:
    slides = kind_of(c, index, "sliding" if usually else "full") == "sliding"
    return c.size_or_none("sliding_window") if slides else None


def qwen_window(c: Fields, index: int) -> int | None:
    return window_of(c, index, c.flag("use_sliding_window") and index >= c.count("max_window_layers"))


def qwen_hybrid_mixer(c: Fields, index: int) -> Part:
    if kind_of(c, index, "linear" if (index + 1) % c.size("full_attention_interval") else "full") != "linear":
        return biased_attention(c, qk_norm="head", gated=True)
    sizes = ("num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    heads, groups, key_size, value_size, taps = (c.size(f"linear_{name}") for name in sizes)
    return StateSpace("delta", heads, groups, key_size, value_size, taps)


def mamba_of(c: Fields, heads: str, state: str, head_size: str) -> StateSpace:
    """From the names that the family has for those sizes."""
    sizes = c.size(heads), c.size("n_groups"), c.size(state), c.size(head_size), c.size("conv_kernel")
    return StateSpace("mamba", *sizes, c.flag("use_bias"), c.flag("use_conv_bias"))


def mlp_of(c: Fields, width: str | int = "intermediate_size", gated: bool = True, bias: bool = False) -> Mlp:
    name = c.word("hidden_activation", "mlp_hidden_act", "activation_function") or c.word("hidden_act")
    activation = c.choice("hidden_act", name or "silu", _ACTIVATIONS)
    return Mlp(c.size(width) if isinstance(width, str) else width, activation, gated, bias)


def gpt2_mlp(c: Fields) -> Mlp:
    return mlp_of(c, c.size_or_none("n_inner") or 4 * width_of(c), gated=False, bias=True)


def experts_of(c: Fields, each: Mlp, **traits: Any) -> Experts:
    count = c.size("num_experts", "num_local_experts", "n_routed_experts")
    return Experts(count, c.size("num_experts_per_tok", "top_k_experts", most=count), each, **traits)


def deepseek_mlp(c: Fields, index: int) -> Part:
    if index < c.count("first_k_dense_replace") or index % (c.count("moe_layer_freq") or 1):
        return mlp_of(c)
    each, shared = mlp_of(c, "moe_intermediate_size"), c.count("n_shared_experts")
    return experts_of(c, each, shared=replace(each, width=shared * each.width) if shared else None)


def qwen_mlp(c: Fields, index: int, shares: bool) -> Part:
    if index in (c.items("mlp_only_layers") or ()) or (index + 1) % (c.count("decoder_sparse_step") or 1):
        return mlp_of(c)
    shared = mlp_of(c, "shared_expert_intermediate_size") if shares else None
    return experts_of(c, mlp_of(c, "moe_intermediate_size"), shared=shared, shared_gate=shares)


def pre_norm(mixer: Part, mlp: Part) -> Layer:
    return Block(mixer, "input_layernorm"), Block(mlp, "post_attention_layernorm")


def post_norm(mixer: Part, mlp: Part) -> Layer:
    return Block(mixer, norm_after="post_attention_layernorm"), Block(
        mlp, norm_after="post_feedforward_layernorm"
    )


def sandwich(mixer: Part, mlp: Part) -> Layer:
    return (
        Block(mixer, "input_layernorm", "post_attention_layernorm"),
        Block(mlp, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    )


def side_by_side(mixer: Part, mlp: Part, own_norm: str = "") -> Layer:
    return Block(mixer, "input_layernorm"), Block(mlp, own_norm, beside=True)
