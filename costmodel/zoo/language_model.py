"""Decoder-only language models of the Llama kind, in the operators that onnxruntime runs them with."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import networkx as nx

from costmodel.common.errors import OptionError, check_choice
from costmodel.ir.tensor import CODES
from costmodel.zoo.builder import Builder
from costmodel.zoo.decoder_config import ConfigLike, DecoderConfig, read_config

_DTYPES = ("float16", "bfloat16", "float32")


def decoder(
    config: ConfigLike | DecoderConfig,
    *,
    seq: int = 1,
    past: int = 0,
    weight_bits: int | None = None,
    block_size: int | None = None,
    dtype: str | None = None,
) -> nx.DiGraph[str]:
    """One step of a model described by a Hugging Face config.json: the logits that follow `seq` new tokens.

    `batch`, `seq` and `past` (tokens already cached) are free dimensions, and the arguments are their
    defaults: prefill is `seq=prompt`, a decode step `past=context`. The KV cache is a set of inputs with
    `past + seq` places, updated in place. 8- and 4-bit weights have a scale for every `block_size`. The
    config decides whatever is None.
    """
    config = read_config(config)
    weights = config.weight_format(weight_bits, block_size)
    for name, size, least in (("seq", seq, 1), ("past", past, 0)):
        if not isinstance(size, Integral) or size < least:
            raise OptionError(f"{name} must be a whole number of at least {least}, not {size!r}.")
    dtype = check_choice("dtype", dtype or config.half_dtype, _DTYPES)
    net = Builder(f"{config.model_type}_decoder", dtype, batch=1, seq=int(seq), past=int(past))
    return _Decoder(net, config, *weights).build()


@dataclass
class _Decoder:
    net: Builder
    config: DecoderConfig
    bits: int
    head_bits: int
    block: int

    def build(self) -> nx.DiGraph[str]:
        net, config = self.net, self.config
        ids = net.input("input_ids", ("batch", "seq"), "int64")
        caches = [self._cache(layer) for layer in range(config.num_hidden_layers)]
        positions = self._positions(caches[0][0])
        with net.module("model.embed_tokens"):
            x, table = self._embed(ids)
        for layer, cache in enumerate(caches):
            with net.module(f"model.layers.{layer}"):
                y = self._norm("input_layernorm", x, config.hidden_size)
                x = net.op("Add", x, self._attend(y, [*cache, *positions], config.window(layer)))
                y = self._norm("post_attention_layernorm", x, config.hidden_size)
                x = net.op("Add", x, self._mlp(y))
        # Only the last token's logits are needed to go on.
        x = self._norm("model.norm", net.op("Gather", x, net.constant(-1), axis=1), config.hidden_size)
        with net.module("lm_head"):
            self._logits(x, table)
        return net.finish("logits")

    def _cache(self, layer: int) -> list[str]:
        shape = ("batch", self.config.kv_heads, "past+seq", self.config.head_size)
        return [self.net.input(f"past_key_values.{layer}.{part}", shape) for part in ("key", "value")]

    def _positions(self, cache: str) -> list[str]:
        """What every layer shares: each sequence's length less one, the longest length, the rotary tables."""
        net, rows = self.net, self.config.max_position_embeddings
        total = net.op("Cast", net.op("Gather", net.op("Shape", cache), net.constant(2)), to=CODES["int32"])
        tables = [net.weight(name, rows, self.config.head_size // 2) for name in ("cos_cache", "sin_cache")]
        return [net.input("seqlens_k", ("batch",), "int32"), total, *tables]

    def _packed(self, inner: int, outer: int, bits: int) -> list[str]:
        """A matrix's blocks, and their scales."""
        blocks = -(-inner // self.block)
        packed = self.net.weight("qweight", outer, blocks, self.block * bits // 8, dtype="uint8")
        return [packed, self.net.weight("scales", outer, blocks)]

    def _times_packed(self, x: str, stored: list[str], inner: int, outer: int, **more: Any) -> str:
        sizes: dict[str, Any] = {"K": inner, "N": outer, "block_size": self.block}
        return self.net.op("com.microsoft.MatMulNBits", x, *stored, **sizes, **more)

    def _linear(self, name: str, x: str, inner: int, outer: int, bias: bool) -> str:
        net = self.net
        with net.module(name):
            if self.bits == 16:
                y = net.op("MatMul", x, net.weight("weight", inner, outer))
            else:
                y = self._times_packed(x, self._packed(inner, outer, self.bits), inner, outer, bits=self.bits)
            return net.op("Add", y, net.weight("bias", outer)) if bias else y

    def _embed(self, ids: str) -> tuple[str, list[str]]:
        """The embeddings and their table, which is quantised only where the output layer shares it."""
        net, rows, width = self.net, self.config.vocab_size, self.config.hidden_size
        if self.head_bits == 16 or not self.config.tie_word_embeddings:
            table = net.weight("weight", rows, width)
            return net.op("Gather", table, ids), [table]
        packed, scales = self._packed(width, rows, self.head_bits)
        flat = net.op("Reshape", packed, net.constant([rows, -1]))
        x = net.op(
            "com.microsoft.GatherBlockQuantized",
            flat,
            ids,
            scales,
            bits=self.head_bits,
            block_size=self.block,
        )
        if width % self.block:  # the last block is padded
            x = net.op("Slice", x, net.constant([0]), net.constant([width]), net.constant([-1]))
        return x, [packed, scales]

    def _logits(self, x: str, table: list[str]) -> None:
        net, rows, width = self.net, self.config.vocab_size, self.config.hidden_size
        tied = self.config.tie_word_embeddings
        if self.head_bits == 16:
            matrix = table[0] if tied else net.weight("weight", rows, width)
            net.op("Gemm", x, matrix, transB=1, outputs=["logits"])
        else:
            stored = table if tied else self._packed(width, rows, self.head_bits)
            self._times_packed(x, stored, width, rows, bits=self.head_bits, outputs=["logits"])

    def _norm(self, name: str, x: str, width: int) -> str:
        with self.net.module(name):
            return self.net.op("RMSNormalization", x, self.net.weight("weight", width), axis=-1)

    def _project_heads(self, part: str, x: str, heads: int) -> str:
        net, config = self.net, self.config
        y = self._linear(
            f"{part}_proj", x, config.hidden_size, heads * config.head_size, config.has_bias(part)
        )
        if config.model_type != "qwen3" or part == "v":
            return y
        split = net.op("Reshape", y, net.constant([0, 0, heads, config.head_size]))
        return net.op(
            "Reshape", self._norm(f"{part}_norm", split, config.head_size), net.constant([0, 0, -1])
        )

    def _attend(self, x: str, state: list[str], window: int | None) -> str:
        config, heads = self.config, self.config.num_attention_heads
        with self.net.module("self_attn"):
            mixed = self.net.op(
                "com.microsoft.GroupQueryAttention",
                self._project_heads("q", x, heads),
                self._project_heads("k", x, config.kv_heads),
                self._project_heads("v", x, config.kv_heads),
                *state,
                num_heads=heads,
                kv_num_heads=config.kv_heads,
                do_rotary=1,
                local_window_size=window or -1,
            )
            return self._linear(
                "o_proj", mixed, heads * config.head_size, config.hidden_size, config.has_bias("o")
            )

    def _mlp(self, x: str) -> str:
        net, config = self.net, self.config
        width, inner, bias = config.hidden_size, config.intermediate_size, config.has_bias("mlp")
        with net.module("mlp"):
            gate = self._linear("gate_proj", x, width, inner, bias)
            with net.module("act_fn"):
                if config.hidden_act in ("silu", "swish"):
                    gate = net.op("Mul", gate, net.op("Sigmoid", gate))
                elif config.hidden_act == "relu":
                    gate = net.op("Relu", gate)
                else:
                    gate = net.op("Gelu", gate, approximate="none" if config.hidden_act == "gelu" else "tanh")
            gated = net.op("Mul", gate, self._linear("up_proj", x, width, inner, bias))
            return self._linear("down_proj", gated, inner, width, bias)
