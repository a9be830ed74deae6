"""Adding a decoder's layers to a graph. Modules are named as Llama's are in transformers, in every family."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from math import prod
from typing import Any

from costmodel.common.rounding import ceil_div
from costmodel.ir.tensor import CODES
from costmodel.ops.decoder_layers import LATENT_ATTENTION, SCALED_MATMUL, STATE_SPACE
from costmodel.ops.experts import EXPERTS
from costmodel.zoo.architecture import (
    Attention,
    Decoder,
    Experts,
    LatentAttention,
    Mlp,
    Part,
    StateSpace,
)
from costmodel.zoo.builder import Builder
from costmodel.zoo.quantization import Format, Precision

#: Each kind of part's module, and those in it whose weights a checkpoint may quantise.
MODULES: dict[type, tuple[str, tuple[str, ...]]] = {
    Attention: ("self_attn", ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj")),
    LatentAttention: (
        "self_attn",
        ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"),
    ),
    StateSpace: ("linear_attn", ("in_proj_qkv", "in_proj_z", "out_proj")),
    Mlp: ("mlp", ("gate_proj", "up_proj", "down_proj")),
    Experts: ("mlp", ("experts", *(f"shared_experts.{name}_proj" for name in ("gate", "up", "down")))),
}


class LayerBuilder(ABC):
    """What a serving step and a whole sequence share. They differ in attention and in their state."""

    def __init__(self, net: Builder, model: Decoder, precision: Precision) -> None:
        self.net, self.model, self.precision = net, model, precision
        #: By layer, with None for the rest: all the parameters, and those that a token does not meet.
        self.parameters: Counter[int | None] = Counter()
        self.idle_parameters: Counter[int | None] = Counter()
        self._layer: int | None = None
        self._rounded: dict[tuple[str, str], str] = {}

    @abstractmethod
    def attend(self, part: Attention, queries: str, keys: str, values: str) -> str:
        """From and to [batch, seq, heads x size]."""

    @abstractmethod
    def carried(self, name: str, shape: tuple[int | str, ...], is_cache: bool, dtype: str = "") -> str | None:
        """What the present layer keeps from step to step, for each sequence."""

    def layer(self, index: int, x: str) -> str:
        net, self._layer = self.net, index
        with net.module(f"model.layers.{index}"):
            stream = read = x
            for block in self.model.layers[index]:
                if not block.beside:
                    stream = read = x
                if block.norm_before:
                    read = self.norm(block.norm_before, stream)
                with net.module(MODULES[type(block.part)][0]):
                    y = self._part(block.part, read, stream)
                y = self.norm(block.norm_after, y) if block.norm_after else y
                x = net.op("Add", x, self.dropout(y, self.model.residual_dropout))
        self._layer = None
        return x

    def parameter(self, name: str, *shape: int, dtype: str = "") -> str:
        self.parameters[self._layer] += prod(shape)
        return self.net.weight(name, *shape, dtype=dtype)

    def dropout(self, x: str, rate: float) -> str:
        return x

    def norm(self, name: str, x: str) -> str:
        if self.model.norm == "rms":
            return self.rms_norm(name, x, self.model.width)
        with self.net.module(name):
            names = ("weight", "bias") if self.model.norm == "layer" else ("weight",)
            weights = [self.parameter(name, self.model.width) for name in names]
            return self.net.op("LayerNormalization", x, *weights, axis=-1)

    def rms_norm(self, name: str, x: str, width: int, learnt: bool = True) -> str:
        with self.net.module(name):
            scale = self.parameter("weight", width) if learnt else self.net.constant(1.0)
            return self.net.op("RMSNormalization", x, scale, axis=-1)

    def head_norm(self, name: str, x: str, size: int, learnt: bool = True) -> str:
        net = self.net
        heads = net.op("Reshape", x, net.constant([0, 0, -1, size]))
        return net.op("Reshape", self.rms_norm(name, heads, size, learnt), net.constant([0, 0, -1]))

    # Products

    def linear(
        self, name: str, x: str, inner: int, outer: int, bias: bool = False, exact: bool = False
    ) -> str:
        """An `exact` one is too small, or too delicate, for any checkpoint to quantise."""
        net = self.net
        with net.module(name):
            form = None if exact else self.precision.format_of(net.path)
            if form is None:
                y = net.op("MatMul", x, self.parameter("weight", inner, outer))
            else:
                y = self.quantised_product(x, self.quantised(form, inner, outer), form, inner, outer)
            return net.op("Add", y, self.parameter("bias", outer)) if bias else y

    def quantised(self, form: Format, inner: int, outer: int) -> list[str]:
        """A matrix and its scales. Integers in blocks are packed as onnxruntime has them."""
        if not is_packed(form):
            return self._scaled("weight", form, (), inner, outer)
        assert form.group
        self.parameters[self._layer] += inner * outer
        blocks = ceil_div(inner, form.group)
        packed = self.net.weight("qweight", outer, blocks, form.group * form.bits // 8, dtype="uint8")
        return [packed, self.net.weight("scales", outer, blocks)]

    def quantised_product(
        self, x: str, stored: list[str], form: Format, inner: int, outer: int, **more: Any
    ) -> str:
        net = self.net
        if is_packed(form):
            sizes: dict[str, Any] = {"K": inner, "N": outer, "block_size": form.group, "bits": form.bits}
            return net.op("com.microsoft.MatMulNBits", x, *stored, **sizes, **more)
        if form.activations:
            if (x, form.activations) not in self._rounded:
                code = CODES[form.activations]
                self._rounded[x, form.activations] = net.op(
                    "QuantizeLinear", x, net.constant(1.0), output_dtype=code
                )
            x = self._rounded[x, form.activations]
        return net.op(SCALED_MATMUL, x, *stored, to=net.dtype, **more)

    def _scaled(self, name: str, form: Format, leading: tuple[int, ...], inner: int, outer: int) -> list[str]:
        groups = ceil_div(inner, form.group or inner)
        return [
            self.parameter(name, *leading, inner, outer, dtype=form.weights),
            self.net.weight(f"{name}_scale", *leading, groups, outer, dtype=form.scales or ""),
        ]

    def _matrix(self, name: str, form: Format | None, *shape: int) -> list[str | None]:
        """For an operator that holds its products: weights, and their scales if they have any."""
        if form is None:
            return [self.parameter(name, *shape), None]
        return [*self._scaled(name, form, shape[:-2], *shape[-2:])]

    # Parts

    def _part(self, part: Part, x: str, stream: str) -> str:
        match part:
            case Attention():
                return self._attention(part, x)
            case LatentAttention():
                return self._latent_attention(part, x)
            case StateSpace():
                return self._state_space(part, x)
            case Mlp():
                return self._mlp(part, x)
            case Experts():
                return self._experts(part, x, stream)

    def _attention(self, part: Attention, x: str) -> str:
        width, size = self.model.width, part.head_size

        def project(name: str, heads: int) -> str:
            return self.linear(f"{name}_proj", x, width, heads * size, part.qkv_bias)

        def normed(name: str, y: str, heads: int) -> str:
            if part.qk_norm == "row":
                # The work is the same head by head, and ranks can then share it as engines do.
                scale = self.parameter(f"{name}.weight", heads * size)
                return self.net.op("Mul", self.head_norm(name, y, size, learnt=False), scale)
            return self.head_norm(name, y, size, part.qk_norm == "head") if part.qk_norm else y

        queries, keys = project("q", part.heads), project("k", part.kv_heads)
        values = (
            self.head_norm("v_norm", keys, size, False)
            if part.values_from_keys
            else project("v", part.kv_heads)
        )
        gates = project("gate", part.heads) if part.gated else None
        y = self.attend(
            part, normed("q_norm", queries, part.heads), normed("k_norm", keys, part.kv_heads), values
        )
        y = self.net.op("Mul", y, self.net.op("Sigmoid", gates)) if gates else y
        return self.linear("o_proj", y, part.heads * size, width, part.output_bias)

    def _latent_attention(self, part: LatentAttention, x: str) -> str:
        net, width, key_size = self.net, self.model.width, part.plain_size + part.rotary_size
        if part.query_rank:
            short = self.linear("q_a_proj", x, width, part.query_rank, part.bias)
            short = self.rms_norm("q_a_layernorm", short, part.query_rank)
            queries = self.linear("q_b_proj", short, part.query_rank, part.heads * key_size)
        else:
            queries = self.linear("q_proj", x, width, part.heads * key_size)
        both = self.linear("kv_a_proj_with_mqa", x, width, part.cached_elements, part.bias)
        split = net.op("Split", both, net.constant([part.rank, part.rotary_size]), axis=-1)
        latents = self.rms_norm("kv_a_layernorm", split, part.rank)
        with net.module("kv_b_proj"):
            expanded = part.heads * (part.plain_size + part.value_size)
            expansion, scales = self._matrix(
                "weight", self.precision.format_of(net.path), part.rank, expanded
            )
        cache = self.carried("latent", ("past+seq", part.cached_elements), True)
        sizes: dict[str, Any] = {"plain_size": part.plain_size, "value_size": part.value_size}
        y = net.op(LATENT_ATTENTION, queries, latents, (split, 1), expansion, cache, scales, **sizes)
        return self.linear("o_proj", y, part.heads * part.value_size, width, part.bias)

    def _state_space(self, part: StateSpace, x: str) -> str:
        net, width, inner = self.net, self.model.width, part.heads * part.value_size
        is_delta = part.rule == "delta"
        mixed = self.linear("in_proj_qkv", x, width, part.channels, part.bias)
        gate = self.linear("in_proj_z", x, width, inner, part.bias)
        rates = self.linear("in_proj_rates", x, width, part.heads * (1 + is_delta), part.bias, exact=True)
        y = net.op(
            STATE_SPACE,
            mixed,
            rates,
            self.parameter("conv1d.weight", part.taps, part.channels),
            self.parameter("conv1d.bias", part.channels) if part.conv_bias else None,
            self.carried("state", (part.heads, part.key_size, part.value_size), False, "float32" * is_delta),
            self.carried("conv_state", (part.taps - 1, part.channels), False),
            *[self.parameter(name, part.heads) for name in ("A_log", "dt_bias", "D")[: 3 - is_delta]],
            rule=part.rule,
            key_size=part.key_size,
            value_size=part.value_size,
        )
        y = net.op("Mul", y, net.op("Mul", gate, net.op("Sigmoid", gate)))
        y = self.head_norm("norm", y, part.value_size, learnt=is_delta)
        y = y if is_delta else net.op("Mul", y, self.parameter("norm.weight", inner))
        return self.linear("out_proj", y, inner, width, part.bias)

    def _mlp(self, part: Mlp, x: str) -> str:
        net, width = self.net, self.model.width
        y = self.linear("gate_proj" if part.gated else "up_proj", x, width, part.width, part.bias)
        up = self.linear("up_proj", x, width, part.width, part.bias) if part.gated else None
        with net.module("act_fn"):
            if part.activation == "silu":
                y = net.op("Mul", y, net.op("Sigmoid", y))
            elif part.activation.startswith("gelu"):
                y = net.op("Gelu", y, approximate="none" if part.activation == "gelu" else "tanh")
            else:
                y = net.op("Relu", y)
                y = net.op("Mul", y, y) if part.activation == "relu2" else y
        return self.linear("down_proj", net.op("Mul", y, up) if up else y, part.width, width, part.bias)

    def _experts(self, part: Experts, x: str, stream: str) -> str:
        net, width, normed = self.net, self.model.width, part.normed_branches
        routed = self.rms_norm("router_norm", stream, width) if normed else x
        scores = self.linear("gate", routed, width, part.count, part.router_bias, exact=True)
        scores = net.op("Mul", scores, self.parameter("per_expert_scale", part.count)) if normed else scores
        y = self._routed(part, self.norm("pre_experts_layernorm", stream) if normed else x, scores)
        if part.shared is None:
            return y
        with net.module("shared_experts"):
            shared = self._mlp(part.shared, x)
        if part.shared_gate:
            gate = self.linear("shared_expert_gate", x, width, 1, exact=True)
            shared = net.op("Mul", shared, net.op("Sigmoid", gate))
        if normed:
            y, shared = self.norm("post_experts_layernorm", y), self.norm("post_shared_layernorm", shared)
        return net.op("Add", y, shared)

    def _routed(self, part: Experts, x: str, scores: str) -> str:
        net, width, each, before = self.net, self.model.width, part.each, self.parameters[self._layer]
        widened = each.width * (1 + each.gated)
        with net.module("experts"):
            form = self.precision.format_of(net.path)
            up, up_scales = self._matrix("up_proj", form, part.count, width, widened)
            down, down_scales = self._matrix("down_proj", form, part.count, each.width, width)
            biases = [
                self.parameter(name, part.count, size) if each.bias else None
                for name, size in (("up_proj_bias", widened), ("down_proj_bias", width))
            ]
            held = self.parameters[self._layer] - before
            self.idle_parameters[self._layer] += held - held * part.chosen // part.count
            attrs: dict[str, Any] = {"k": part.chosen, "activation": each.activation}
            attrs |= {"compute": form.activations} if form and form.activations else {}
            return net.op(EXPERTS, x, scores, up, down, *biases, up_scales, down_scales, **attrs)


def is_packed(form: Format) -> bool:
    return form.weights.startswith("int") and form.activations is None and form.group is not None
