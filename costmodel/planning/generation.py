"""estimate_llm(): what generating text costs, from a config.json and two estimates of its graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any, Unpack

from costmodel.common.errors import OptionError
from costmodel.common.rendering import render
from costmodel.estimator.engine import Estimator
from costmodel.estimator.options import Options, read_options, whole
from costmodel.estimator.result import Estimate
from costmodel.estimator.sources import checked_graph_of
from costmodel.hardware import catalog
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.spec import Device
from costmodel.ir.tensor import BITS
from costmodel.planning.largest_batch import max_batch
from costmodel.zoo.architecture import Attention, Decoder, LatentAttention
from costmodel.zoo.decoder_config import ConfigLike, read_config
from costmodel.zoo.language_model import decoder, precision_of

#: Options of `estimate` that the decoder's own arguments stand in for.
_REPLACED = {"dims": "prompt and generate", "shapes": "prompt and generate", "weight_dtype": "weight_bits"}


@dataclass(frozen=True, kw_only=True)
class LlmEstimate:
    """`batch` sequences, each of `prompt` tokens and then `generate` more. See docs/what-if.md."""

    name: str
    device_name: str
    runtime: str
    #: Of the activations and the KV cache.
    dtype: str
    weight_bits: int
    #: Weights that share a scale; None where they are not quantised.
    block_size: int | None
    batch: int
    prompt: int
    generate: int
    time_to_first_token_s: float
    #: One decode step, halfway through the answer.
    time_per_token_s: float
    #: For the whole batch.
    tokens_per_s: float
    total_time_s: float
    parameters: int
    weight_bytes: int
    #: For the whole batch, at the end of the answer.
    kv_cache_bytes: int
    kv_cache_bytes_per_token: int
    peak_memory_bytes: int
    fits: bool | None
    #: Sequences that can be decoded together to their end. None where the spec has no memory size.
    max_batch: int | None
    #: Prompts that can be read in one step.
    max_prefill_batch: int | None
    inaccurate_share: float
    notes: tuple[str, ...]
    prefill: Estimate = field(repr=False)
    decode: Estimate = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready. Each of the two steps has only its main figures; its own `to_dict` has the rest."""
        data = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        figures = ("latency_s", "bottleneck", "macs", "flops", "peak_memory_bytes", "inaccurate_share")
        for step in ("prefill", "decode"):
            data[step] = {name: getattr(data[step], name) for name in figures}
        return data | {"notes": list(self.notes)}

    def __str__(self) -> str:
        return render("text.estimate.generation_text", self)


def estimate_llm(
    config: ConfigLike,
    device: DeviceLike,
    *,
    prompt: int = 512,
    generate: int = 128,
    weight_bits: int | None = None,
    block_size: int | None = None,
    **options: Unpack[Options],
) -> LlmEstimate:
    """Time to first token, tokens a second, KV-cache size and the largest batch of a language model.

    `options` are those of `estimate`; `dtype` is float16, bfloat16 or float32.
    """
    for option, replacement in _REPLACED.items():
        if options.get(option):
            raise OptionError(f"A language model takes {replacement} in place of {option}.")
    if options.get("training"):
        raise OptionError(
            "Generating text trains nothing. Give training= to estimate(zoo.causal_lm(config))."
        )
    settings, spec, model = read_options(options), catalog.device(device), read_config(config)
    prompt, generate = whole("prompt", prompt, 1), whole("generate", generate, 1)
    batch, weights = (
        settings.bindings.batch or 1,
        precision_of(model, None, None, weight_bits, block_size).format,
    )
    dtype = settings.dtype or _usual_dtype(model, spec, weights.bits if weights else 16)
    graph = checked_graph_of(decoder(model, weight_bits=weight_bits, block_size=block_size, dtype=dtype))

    options.update({"dtype": None, "batch": None})  # the graph has its dtype, and each step its batch
    estimator = Estimator(spec, **options)

    def step(seq: int, past: int) -> Estimate:
        return estimator.estimate(graph, batch=batch, dims={"seq": seq, "past": past})

    def largest(seq: int, past: int) -> int | None:
        sized: Options = {**options, "dims": {"seq": seq, "past": past}}
        return None if spec.memory_bytes is None else int(max_batch(graph, spec, **sized))

    prefill, decode = step(prompt, 0), step(1, prompt + (generate - 1) // 2)
    last = step(1, prompt + generate - 1)
    token_bytes = (
        sum(p.cached_elements for p in model.parts() if isinstance(p, Attention | LatentAttention))
        * BITS[dtype]
        // 8
    )
    return LlmEstimate(
        name=model.family,
        device_name=spec.name,
        runtime=decode.runtime,
        dtype=dtype,
        weight_bits=weights.bits if weights else BITS[dtype],
        block_size=weights.group if weights else None,
        batch=batch,
        prompt=prompt,
        generate=generate,
        time_to_first_token_s=prefill.latency_s,
        time_per_token_s=decode.latency_s,
        tokens_per_s=batch / decode.latency_s if decode.latency_s else float("inf"),
        total_time_s=prefill.latency_s + (generate - 1) * decode.latency_s,
        parameters=decode.parameters,
        weight_bytes=decode.weight_bytes,
        kv_cache_bytes=batch * (prompt + generate) * token_bytes,
        kv_cache_bytes_per_token=token_bytes,
        peak_memory_bytes=max(prefill.peak_memory_bytes, last.peak_memory_bytes),
        fits=prefill.fits and last.fits,
        max_batch=largest(1, prompt + generate - 1),
        max_prefill_batch=largest(prompt, 0),
        inaccurate_share=max(prefill.inaccurate_share, decode.inaccurate_share),
        notes=(*dict.fromkeys(prefill.notes + decode.notes + last.notes), *_notes(model, prompt + generate)),
        prefill=prefill,
        decode=decode,
    )


def _usual_dtype(model: Decoder, spec: Device, weight_bits: int) -> str:
    """The checkpoint's type if the device has it. CPUs multiply quantised weights with float32."""
    if spec.kind == "cpu" and weight_bits < 16:
        return "float32"
    native = (name for name in (model.half_dtype, "float16") if spec.peak(name, matrix=True).caveat is None)
    return next(native, "float16")


def _notes(model: Decoder, tokens: int) -> Iterator[str]:
    if tokens > model.max_positions:
        limit = model.max_positions
        yield f"{tokens:,} tokens is more than the model's max_position_embeddings of {limit:,}."
    windows = [part.window for part in model.parts() if isinstance(part, Attention) and part.window]
    if windows and tokens > min(windows):
        yield (
            f"{len(windows)} layers attend to the last {min(windows):,} tokens only. The KV cache is counted "
            "whole; a runtime that drops older tokens needs less."
        )
