"""estimate_llm(): what it costs to generate text for a batch of prompts that start together."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Unpack

from costmodel.common.errors import OptionError
from costmodel.common.rendering import Reported, render
from costmodel.common.rounding import ceil_div
from costmodel.estimator.llm.deployment import Deployment
from costmodel.estimator.llm.options import LlmOptions
from costmodel.estimator.llm.step import Step
from costmodel.estimator.options import whole
from costmodel.estimator.result import Estimate
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.cluster import Cluster
from costmodel.hardware.parallel import Parallel
from costmodel.ir.tensor import BITS
from costmodel.zoo.decoder_config import ConfigLike

#: A step's sequences, the new tokens of each, and its cached ones.
Size = tuple[int, int, int]

_MOST_SEQUENCES = 2**31


@dataclass(frozen=True, kw_only=True)
class LlmEstimate(Reported):
    """`batch` sequences, each of `prompt` tokens and then `generate` more. See docs/language-models.md."""

    name: str
    device_name: str
    runtime: str
    parallel: Parallel
    #: Of the activations.
    dtype: str
    quantization: str | None
    kv_dtype: str
    weight_bits: int
    #: Weights that share a scale; None where they are not quantised in blocks.
    block_size: int | None
    batch: int
    prompt: int
    generate: int
    #: Until the whole batch has been read.
    time_to_first_token_s: float
    #: One decode step, halfway through the answer.
    time_per_token_s: float
    #: For the whole batch.
    tokens_per_s: float
    total_time_s: float
    #: The likely range of `total_time_s`. None where no published run is like this one.
    interval_s: tuple[float, float] | None
    #: Of one device, for an hour; and of the generated tokens, with the prompts' time included.
    price: float | None
    cost_per_million_tokens: float | None
    parameters: int
    #: Those that one token meets, which leaves out most of the experts.
    active_parameters: int
    #: This and the other sizes are those of the fullest device.
    weight_bytes: int
    #: For the whole batch, at the end of the answer.
    kv_cache_bytes: int
    #: While no sliding window is full.
    kv_cache_bytes_per_token: int
    peak_memory_bytes: int
    fits: bool | None
    inaccurate_share: float
    notes: tuple[str, ...]
    _batch: StaticBatch = field(repr=False, compare=False)

    @cached_property
    def max_batch(self) -> int | None:
        """Sequences that can be decoded together to their end. None where the spec has no memory size."""
        return self._largest(self._batch.fits_decoding)

    @cached_property
    def max_prefill_batch(self) -> int | None:
        """Prompts that can be read in one step."""
        return self._largest(self._batch.fits_one_prefill)

    @cached_property
    def prefill(self) -> Estimate:
        """A replica's first step. An engine reads many prompts, or a long one, in several."""
        return self._batch.deployment.whole_step(*self._batch.first_prefill)

    @cached_property
    def decode(self) -> Estimate:
        return self._batch.deployment.whole_step(*self._batch.middle)

    def _largest(self, fits: Callable[[int], bool | None]) -> int | None:
        if fits(1) is None:
            return None
        beyond = 1
        while beyond < _MOST_SEQUENCES and fits(beyond):
            beyond *= 4
        least = beyond // 4 + 1
        return (
            bisect_left(range(beyond), True, least, key=lambda count: not fits(count)) - 1
        ) * self.parallel.dp

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready. Each of the two steps has only its main figures; its own `to_dict` has the rest."""
        names = [entry.name for entry in fields(self) if not entry.name.startswith("_")]
        data = {name: getattr(self, name) for name in (*names, "max_batch", "max_prefill_batch")}
        figures = ("latency_s", "bottleneck", "macs", "flops", "peak_memory_bytes", "inaccurate_share")
        for step in ("prefill", "decode"):
            data[step] = {name: getattr(getattr(self, step), name) for name in figures}
        listed = {"notes": list(self.notes), "interval_s": self.interval_s and list(self.interval_s)}
        return data | listed | {"parallel": self.parallel.chosen()}

    def __str__(self) -> str:
        return render("text.llm.generation_text", self)


@dataclass(frozen=True)
class StaticBatch:
    """The steps in which one replica serves its share of a batch."""

    deployment: Deployment
    sequences: int
    prompt: int
    generate: int

    @property
    def first_prefill(self) -> Size:
        most, scheduling = self.deployment.max_batched_tokens, self.deployment.scheduling
        length = min(self.prompt, most) if scheduling.splits_prompts else self.prompt
        return min(max(most // self.prompt, 1), self.sequences), length, 0

    @property
    def prefills(self) -> list[tuple[Size, int]]:
        """Each with how often it runs. The whole chunks of a long prompt are taken at their mean past."""
        together, length, _ = self.first_prefill
        if length == self.prompt:
            full, rest = divmod(self.sequences, together)
            return [((together, length, 0), full), *[((rest, length, 0), 1)] * bool(rest)]
        chunks, rest = divmod(self.prompt, length)
        steps = [((1, length, (chunks - 1) * length // 2), chunks * self.sequences)]
        return steps + [((1, rest, chunks * length), self.sequences)] * bool(rest)

    @property
    def middle(self) -> Size:
        return self.sequences, 1, self.prompt + (self.generate - 1) // 2

    def step(self, size: Size) -> Step:
        return self.deployment.step(*size)

    def room_bytes(self, sequences: int, tokens: int, activation_bytes: int) -> float | None:
        """What is left when so many sequences are cached."""
        stage = self.deployment.fullest_stage(sequences, tokens)
        room = self.deployment.cache_room_bytes(stage, activation_bytes)
        return None if room is None else room - sequences * stage.cache.bytes_of(tokens)

    def fits_decoding(self, sequences: int) -> bool | None:
        """An engine sets aside the memory for its largest step before it sizes the cache."""
        tokens = self.prompt + self.generate
        sizes = [(sequences, 1, tokens - 1)]
        if self.deployment.engine:
            sizes.append(StaticBatch(self.deployment, sequences, self.prompt, self.generate).prefills[0][0])
        room = self.room_bytes(sequences, tokens, max(self.step(size).activation_bytes for size in sizes))
        return None if room is None else room >= 0

    def fits_one_prefill(self, sequences: int) -> bool | None:
        room = self.room_bytes(
            sequences, self.prompt, self.step((sequences, self.prompt, 0)).activation_bytes
        )
        return None if room is None else room >= 0


def estimate_llm(
    config: ConfigLike,
    device: DeviceLike | Cluster,
    *,
    prompt: int = 512,
    generate: int = 128,
    weight_bits: int | None = None,
    block_size: int | None = None,
    **options: Unpack[LlmOptions],
) -> LlmEstimate:
    """Time to first token, tokens a second, memory and cost of a language model. See docs/language-models.md.

    `options` are those of `estimate`, and `quantization`, `kv_dtype`, `price`, `memory_share` and
    `max_batched_tokens`.
    """
    given = options.pop("batch", None)
    prompt, generate = whole("prompt", prompt, 1), whole("generate", generate, 1)
    deployment = Deployment(config, device, options, weight_bits, block_size)
    replicas = deployment.parallel.dp
    batch = replicas if given is None else whole("batch", given, 1)
    if batch < replicas:
        raise OptionError(f"A batch of {batch} leaves some of the dp={replicas} replicas idle. Give more.")
    return estimate_batch(StaticBatch(deployment, ceil_div(batch, replicas), prompt, generate), batch)


def estimate_batch(static: StaticBatch, batch: int) -> LlmEstimate:
    deployment, tokens = static.deployment, static.prompt + static.generate
    prefills, decode = (
        [(static.step(size), count) for size, count in static.prefills],
        static.step(static.middle),
    )
    first_s = sum(step.time_s * count for step, count in prefills)
    total_s = first_s + (static.generate - 1) * decode.time_s
    last = decode if deployment.engine else static.step((static.sequences, 1, tokens - 1))
    steps = [prefills[0][0], last]
    stage, form = deployment.fullest_stage(static.sequences, tokens), deployment.precision.format
    # An engine holds its activations' memory throughout. Elsewhere a prompt's go before the cache grows.
    lengths = [tokens if deployment.engine else static.prompt, tokens]
    held = [(length, step.activation_bytes) for length, step in zip(lengths, steps, strict=True)]
    rooms = [room for moment in held if (room := static.room_bytes(static.sequences, *moment)) is not None]
    notes = list(deployment.notes(tokens))
    if rooms and min(rooms) < 0 <= min(rooms) + (1 - deployment.memory_share) * (
        deployment.device.memory_bytes or 0
    ):
        notes.append(
            f"{deployment.runtime} takes {deployment.memory_share:.0%} of the memory: raise memory_share."
        )
    return LlmEstimate(
        name=deployment.model.family,
        device_name=deployment.layout.title,
        runtime=deployment.runtime,
        parallel=deployment.parallel,
        dtype=deployment.dtype,
        quantization=deployment.quantization,
        kv_dtype=deployment.kv_dtype,
        weight_bits=form.bits if form else BITS[deployment.dtype],
        block_size=form.group if form else None,
        batch=batch,
        prompt=static.prompt,
        generate=static.generate,
        time_to_first_token_s=first_s,
        time_per_token_s=decode.time_s,
        tokens_per_s=batch / decode.time_s if decode.time_s else float("inf"),
        total_time_s=total_s,
        interval_s=deployment.interval("total_time", total_s),
        price=deployment.price,
        cost_per_million_tokens=deployment.cost_per_million(total_s and batch * static.generate / total_s),
        parameters=deployment.parameters,
        active_parameters=deployment.active_parameters,
        weight_bytes=stage.weight_bytes,
        kv_cache_bytes=static.sequences * stage.cache.bytes_of(tokens),
        kv_cache_bytes_per_token=stage.cache.token_bytes,
        peak_memory_bytes=stage.weight_bytes
        + max(static.sequences * stage.cache.bytes_of(length) + working for length, working in held),
        fits=min(rooms) >= 0 if rooms else None,
        inaccurate_share=max(step.inaccurate_share for step in steps),
        notes=tuple(dict.fromkeys(notes)),
        _batch=static,
    )
