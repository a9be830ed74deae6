"""Decoder-only language models from their configs: one step of serving, or whole sequences."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import networkx as nx

from costmodel.common.errors import OptionError, check_choice
from costmodel.ir.tensor import CODES
from costmodel.zoo.architecture import Attention, Decoder, Experts, LatentAttention
from costmodel.zoo.builder import Builder
from costmodel.zoo.decoder_config import ConfigLike, read_config
from costmodel.zoo.layer_builder import LayerBuilder, is_packed
from costmodel.zoo.quantization import FLOAT8, FORMATS, UNQUANTISED, Precision, integer_weights

FLOAT_TYPES = ("float16", "bfloat16", "float32")
NO_QUANTIZATION = "none"
QUANTIZATIONS = (*FORMATS, NO_QUANTIZATION)
_KV_TYPES = {"float8": FLOAT8, "fp8": FLOAT8, "int8": "int8", "float16": None, "bfloat16": None}


def decoder(
    config: ConfigLike,
    *,
    seq: int = 1,
    past: int = 0,
    weight_bits: int | None = None,
    block_size: int | None = None,
    dtype: str | None = None,
    quantization: str | None = None,
    kv_dtype: str | None = None,
) -> nx.DiGraph[str]:
    """One step of a model described by a Hugging Face config.json: the logits that follow `seq` new tokens.

    `batch`, `seq` and `past` (tokens already cached) are free dimensions, and the arguments are their
    defaults: prefill is `seq=prompt`, a decode step `past=context`. The KV cache is a set of inputs with
    `past + seq` places, or a sliding window's, updated in place. The checkpoint decides whatever is None.
    """
    model = read_config(config)
    precision = precision_of(model, quantization, kv_dtype, weight_bits, block_size)
    dtype = check_choice("dtype", dtype or model.half_dtype, FLOAT_TYPES)
    step = StepBuilder(model, precision, dtype, _size("seq", seq, 1), _size("past", past, 0))
    return step.build(range(len(model.layers)))


def causal_lm(
    config: ConfigLike, *, seq: int = 2048, attention: str = "flash", dtype: str = "float32"
) -> nx.DiGraph[str]:
    """Whole sequences without a cache, and the logits at each position, as in training.

    `batch` and `seq` are free dimensions. `attention` is "flash", one fused operator, or "eager": two
    products and a softmax, with all the scores in memory. A checkpoint's quantisation is left out.
    """
    model, fused = read_config(config), check_choice("attention", attention, ("flash", "eager")) == "flash"
    dtype = check_choice("dtype", dtype, FLOAT_TYPES)
    net = Builder(f"{model.family}_causal_lm", dtype, batch=1, seq=_size("seq", seq, 1))
    return _SequenceBuilder(net, model, fused).build()


def precision_of(
    model: Decoder,
    quantization: str | None = None,
    kv_dtype: str | None = None,
    weight_bits: int | None = None,
    block_size: int | None = None,
) -> Precision:
    """The checkpoint's own, but for what is given."""
    precision = model.stored
    if quantization is not None:
        precision = _named(model, check_choice("quantization", quantization, QUANTIZATIONS))
        if weight_bits not in (None, precision.format.bits if precision.format else 16):
            raise OptionError(
                f"weight_bits={weight_bits} contradicts quantization={quantization!r}. Drop one."
            )
    precision = integer_weights(precision, weight_bits, block_size)
    if precision.unknown:
        raise OptionError(f"{precision.unknown}. Give quantization: one of {', '.join(QUANTIZATIONS)}.")
    if kv_dtype is not None:
        precision = precision._replace(kv_dtype=_KV_TYPES[check_choice("kv_dtype", kv_dtype, _KV_TYPES)])
    return precision


def _named(model: Decoder, name: str) -> Precision:
    """As the published checkpoints of that format are: routers and the output layer are never quantised."""
    stored, parts = model.stored, set(map(type, model.parts()))
    if stored.format and stored.format.name == name:
        return stored
    spared: tuple[str, ...] = ()
    if (name == "mxfp4" and Experts in parts) or (name == "nvfp4" and LatentAttention in parts):
        spared = ("self_attn", "linear_attn")
    return Precision(FORMATS.get(name), False, spared, stored.kv_dtype)


def _size(name: str, size: object, least: int) -> int:
    if isinstance(size, bool) or not isinstance(size, Integral) or int(size) < least:
        raise OptionError(f"{name} must be a whole number of at least {least}, not {size!r}.")
    return int(size)


def _with_positions(builder: LayerBuilder, x: str) -> str:
    net, model = builder.net, builder.model
    if not model.learnt_positions:
        return x
    positions = net.input("position_ids", ("batch", "seq"), "int64")
    with net.module("model.embed_positions"):
        table = builder.parameter("weight", model.learnt_positions, model.width)
        return net.op("Add", x, net.op("Gather", table, positions))


class StepBuilder(LayerBuilder):
    """Attention and integer weights are in the operators that onnxruntime runs them with."""

    def __init__(self, model: Decoder, precision: Precision, dtype: str, seq: int = 1, past: int = 0) -> None:
        net = Builder(f"{model.family}_decoder", dtype, batch=1, seq=seq, past=past)
        super().__init__(net, model, precision)
        self._lengths: list[str] = []
        self._rotary_tables: dict[int, list[str]] = {}
        form = precision.format if precision.head else None
        # Only onnxruntime's packed integers can be looked up.
        self._head_format = form if form and (is_packed(form) or not model.tied) else None

    def build(self, layers: Iterable[int]) -> nx.DiGraph[str]:
        net = self.net
        ids = net.input("input_ids", ("batch", "seq"), "int64")
        if any(isinstance(part, Attention) for part in self.model.parts()):
            # Each sequence's length less one, and the longest length.
            shape = net.op("Shape", net.input("attention_mask", ("batch", "past+seq"), "bool"))
            total = net.op("Cast", net.op("Gather", shape, net.constant(1)), to=CODES["int32"])
            self._lengths = [net.input("seqlens_k", ("batch",), "int32"), total]
        with net.module("model.embed_tokens"):
            x, table = self._embed(ids)
        x = _with_positions(self, x)
        for index in layers:
            x = self.layer(index, x)
        x = self.norm("model.norm", x)
        with net.module("lm_head"):
            # Only the last token's logits are needed to go on.
            self._logits(net.op("Gather", x, net.constant(-1), axis=1), table)
        return net.finish("logits")

    def carried(self, name: str, shape: tuple[int | str, ...], is_cache: bool, dtype: str = "") -> str:
        dtype = (self.precision.kv_dtype or "") if is_cache else dtype
        return self.net.input(f"past_key_values.{self._layer}.{name}", ("batch", *shape), dtype)

    def attend(self, part: Attention, queries: str, keys: str, values: str) -> str:
        places = f"min(past+seq, {part.window})" if part.window else "past+seq"
        cache = [
            self.carried(name, (part.kv_heads, places, part.head_size), True) for name in ("key", "value")
        ]
        rest: list[str | None] = [*self._tables(part.head_size)] if part.rotary else [None, None]
        rest += [None, None, self.parameter("sinks", part.heads)] if part.sinks else []
        windowed: dict[str, Any] = {"sliding_window_cache": 1} if part.window else {}
        return self.net.op(
            "com.microsoft.GroupQueryAttention",
            queries,
            keys,
            values,
            *cache,
            *self._lengths,
            *rest,
            num_heads=part.heads,
            kv_num_heads=part.kv_heads,
            do_rotary=int(part.rotary),
            local_window_size=part.window or -1,
            **windowed,
        )

    def _tables(self, head_size: int) -> list[str]:
        """Of sines and cosines, for the positions in use."""
        if head_size not in self._rotary_tables:
            suffix = f"_{head_size}" * bool(self._rotary_tables)
            names = (f"cos_cache{suffix}", f"sin_cache{suffix}")
            self._rotary_tables[head_size] = [
                self.net.input(name, ("past+seq", head_size // 2)) for name in names
            ]
        return self._rotary_tables[head_size]

    def _embed(self, ids: str) -> tuple[str, list[str]]:
        """The embeddings and their table, which is quantised only where the output layer shares it."""
        net, rows, width, form = self.net, self.model.vocabulary, self.model.width, self._head_format
        if form is None or not self.model.tied:
            table = self.parameter("weight", rows, width)
            return net.op("Gather", table, ids), [table]
        assert form.group
        packed, scales = self.quantised(form, width, rows)
        flat = net.op("Reshape", packed, net.constant([rows, -1]))
        x = net.op(
            "com.microsoft.GatherBlockQuantized", flat, ids, scales, bits=form.bits, block_size=form.group
        )
        if width % form.group:  # the last block is padded
            x = net.op("Slice", x, net.constant([0]), net.constant([width]), net.constant([-1]))
        return x, [packed, scales]

    def _logits(self, x: str, table: list[str]) -> None:
        model, form = self.model, self._head_format
        rows, width = model.vocabulary, model.width
        if form is None:
            matrix = table[0] if model.tied else self.parameter("weight", rows, width)
            bias = [self.parameter("bias", rows)] if model.head_bias else []
            self.net.op("Gemm", x, matrix, *bias, transB=1, outputs=["logits"])
        else:
            stored = table if model.tied else self.quantised(form, width, rows)
            self.quantised_product(x, stored, form, width, rows, outputs=["logits"])


class _SequenceBuilder(LayerBuilder):
    """In standard operators, as far as there are any. No reshape names the number of heads."""

    def __init__(self, net: Builder, model: Decoder, fused: bool) -> None:
        super().__init__(net, model, UNQUANTISED)
        self._fused = fused

    def build(self) -> nx.DiGraph[str]:
        net, model = self.net, self.model
        ids = net.input("input_ids", ("batch", "seq"), "int64")
        with net.module("model.embed_tokens"):
            table = self.parameter("weight", model.vocabulary, model.width)
            x = net.op("Gather", table, ids)
        x = self.dropout(_with_positions(self, x), model.embedding_dropout)
        for index in range(len(model.layers)):
            x = self.layer(index, x)
        x = self.norm("model.norm", x)
        with net.module("lm_head"):
            if model.tied:
                matrix = net.op("Transpose", table, perm=(1, 0))
            else:
                matrix = self.parameter("weight", model.width, model.vocabulary)
            x = net.op("MatMul", x, matrix)
            x = net.op("Add", x, self.parameter("bias", model.vocabulary)) if model.head_bias else x
        net.graph.nodes[x]["outputs"] = ["logits"]
        return net.finish("logits")

    def carried(self, name: str, shape: tuple[int | str, ...], is_cache: bool, dtype: str = "") -> None:
        return None

    def dropout(self, x: str, rate: float) -> str:
        return self.net.op("Dropout", x, self.net.constant(rate, "float32")) if rate else x

    def attend(self, part: Attention, queries: str, keys: str, values: str) -> str:
        net, size = self.net, part.head_size
        if part.sinks:
            # A sink is one more score for each query. Here it costs an addition for each head.
            heads = net.op("Reshape", queries, net.constant([0, 0, -1, size]))
            queries = net.op("Add", heads, self.parameter("sinks", part.heads, 1))
        q, k, v = (
            net.op("Transpose", net.op("Reshape", x, net.constant([0, 0, -1, size])), perm=(0, 2, 1, 3))
            for x in (queries, keys, values)
        )
        if part.rotary:
            tables = [net.input(f"{name}_{size}", ("batch", "seq", size // 2)) for name in ("cos", "sin")]
            q, k = (net.op("RotaryEmbedding", x, *tables) for x in (q, k))
        if not self._fused:
            y = self._spelt_out(part, q, k, v)
        elif part.window:
            y = net.op("Attention", q, k, v, is_causal=1, left_window_size=part.window - 1)
            net.graph.graph["opsets"][""] = 25
        else:
            y = net.op("Attention", q, k, v, is_causal=1)
        return net.op("Reshape", net.op("Transpose", y, perm=(0, 2, 1, 3)), net.constant([0, 0, -1]))

    def _spelt_out(self, part: Attention, q: str, k: str, v: str) -> str:
        net = self.net
        if (sharing := part.heads // part.kv_heads) > 1:
            k, v = (net.op("Tile", x, net.constant([1, sharing, 1, 1])) for x in (k, v))
        scores = net.op("MatMul", q, net.op("Transpose", k, perm=(0, 1, 3, 2)))
        scores = net.op("Mul", scores, net.constant(part.head_size**-0.5))
        mask = net.input("causal_mask", (1, 1, "seq", "seq"), "bool")
        weights = net.op("Softmax", net.op("Where", mask, scores, net.constant(-1e4)), axis=-1)
        return net.op("MatMul", self.dropout(weights, part.dropout), v)
