"""simulate_llm(): a language model's server under a workload, request by request."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from costmodel.common.errors import OptionError
from costmodel.common.json_tables import json_ready, to_records
from costmodel.common.rendering import Reported, render
from costmodel.estimator.llm.deployment import Deployment
from costmodel.estimator.llm.options import LlmOptions
from costmodel.estimator.llm.step import Step
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.cluster import Cluster
from costmodel.serving.checks import number
from costmodel.serving.llm.replica import Lengths, Replica, Texts, Workload
from costmodel.serving.replay import Replay
from costmodel.serving.workloads import Concurrency, Floats, Poisson
from costmodel.zoo.decoder_config import ConfigLike

if TYPE_CHECKING:
    import pandas as pd

Band = tuple[float, float] | None

TIMES = ("time_to_first_token_s", "time_per_token_s", "latency_s", "queue_s")
_PERCENTILES = (50, 90, 95, 99)
_NEAR_CAPACITY = 0.9
#: The usual lengths, in tokens.
_PROMPT, _ANSWER = 512, 128
#: What to_dict() has besides the attributes that are set with the run.
_WORKED_OUT = """capacity_per_s load past_capacity mean_batch_size kv_cache_capacity_bytes peak_kv_cache_bytes
    inaccurate_share notes"""


def simulate_llm(
    config: ConfigLike,
    device: DeviceLike | Cluster,
    workload: Workload,
    *,
    prompt: Lengths | None = None,
    generate: Lengths | None = None,
    max_sequences: int | None = None,
    cached_share: float = 0.0,
    weight_bits: int | None = None,
    block_size: int | None = None,
    **options: Unpack[LlmOptions],
) -> LlmSimulation:
    """Run `workload` through an engine's scheduler, from an empty server until the last answer.

    `prompt` and `generate` are lengths in tokens, or lists to draw from; a Replay's columns of those names
    come first. Other workloads default to 512 and 128. `cached_share` of each prompt is in the prefix cache.
    `options` are those of `estimate_llm`.
    """
    if not isinstance(workload, Workload):
        raise OptionError(
            f"workload must be a Poisson, Concurrency or Replay, not {type(workload).__name__}."
        )
    if options.get("batch") is not None or getattr(workload, "batch_size", 1) != 1:
        raise OptionError("A request has one prompt, and the engine makes the batches: give max_sequences.")
    for name, lengths in (("prompt", prompt), ("generate", generate)):
        if lengths is None and isinstance(workload, Replay) and workload._lengths(name) is None:
            raise OptionError(
                f"The replayed requests have no column {name!r}. Give their column of tokens that name, "
                f"or give {name}= (--{name}) for them all."
            )
    seed = workload.seed if isinstance(workload, Poisson) else 0
    texts = Texts.drawn(
        _PROMPT if prompt is None else prompt, _ANSWER if generate is None else generate, cached_share, seed
    )
    if isinstance(workload, Replay):
        count = len(workload.schedule().traffic)
        prompts, answers = (
            np.resize(drawn, count) if (given := workload._lengths(name)) is None else given
            for name, drawn in (("prompt", texts.prompts), ("generate", texts.answers))
        )
        texts = replace(texts, prompts=prompts, answers=answers)
    replica = Replica(Deployment(config, device, options, weight_bits, block_size), texts, max_sequences)
    if replica.shortfall:
        raise OptionError(
            f"It does not fit: {replica.shortfall}. "
            "Use more devices in parallel, a quantization, or a larger memory_share."
        )
    return LlmSimulation(replica, workload)


class LlmSimulation(Reported):
    """Every request's record and the figures drawn from them. docs/language-models.md describes each."""

    name: str
    device_name: str
    runtime: str
    quantization: str | None
    kv_dtype: str
    max_batched_tokens: int
    max_sequences: int
    #: Means over the requests, as the three times are.
    prompt: float
    generate: float
    cached_share: float
    answered: int
    duration_s: float
    requests_per_s: float
    output_tokens_per_s: float
    time_to_first_token_s: float
    time_per_token_s: float
    latency_s: float
    #: The likely ranges of the time a token, of the first token's, and of the rate.
    interval_s: Band
    time_to_first_token_interval_s: Band
    output_tokens_per_s_interval: Band
    preemptions: int
    price: float | None
    cost_per_million_tokens: float | None

    def __init__(self, replica: Replica, workload: Workload) -> None:
        deployment, texts = replica.deployment, replica.texts
        self._replica, self.workload = replica, workload
        self._servers = replica.serve(workload, deployment.parallel.dp)
        dealt = chain.from_iterable(zip_longest(*[server.requests for server in self._servers]))
        records = [
            (r.send_s, r.start_s, r.first_s, r.end_s, r.prompt, r.generate, r.preemptions) for r in dealt if r
        ]
        table = np.array(records)
        send_s, start_s, first_s, end_s, prompts, answers, preempted = table[
            table[:, 0].argsort(kind="stable")
        ].T
        self._columns: dict[str, Floats] = {
            "send_s": send_s,
            "prompt": prompts.astype(int),
            "generate": answers.astype(int),
            "queue_s": start_s - send_s,
            "time_to_first_token_s": first_s - send_s,
            "time_per_token_s": (end_s - first_s) / np.where(answers > 1, answers - 1, np.nan),
            "latency_s": end_s - send_s,
            "preemptions": preempted.astype(int),
        }
        self.name, self.device_name = deployment.model.family, deployment.layout.title
        self.runtime, self.parallel = deployment.runtime, deployment.parallel
        self.quantization, self.kv_dtype = deployment.quantization, deployment.kv_dtype
        self.max_batched_tokens, self.max_sequences = replica.limits.batched_tokens, replica.max_sequences
        self.prompt, self.generate = float(prompts.mean()), float(answers.mean())
        self.cached_share = texts.cached_share
        self.answered, self.preemptions = len(send_s), int(preempted.sum())
        self.duration_s = float(end_s.max() - send_s[0])
        self.time_to_first_token_s, self.time_per_token_s, self.latency_s = (
            _mean(self._times(name)) for name in TIMES[:3]
        )
        self.requests_per_s = self.answered / self.duration_s if self.duration_s else float("inf")
        self.output_tokens_per_s = self.requests_per_s * self.generate
        self.price = deployment.price
        self.cost_per_million_tokens = deployment.cost_per_million(self.output_tokens_per_s)
        self.interval_s = deployment.interval("time_per_token", self.time_per_token_s)
        self.time_to_first_token_interval_s = deployment.interval(
            "time_to_first_token", self.time_to_first_token_s
        )
        self.output_tokens_per_s_interval = deployment.interval("throughput", self.output_tokens_per_s)

    def _times(self, name: str) -> Floats:
        """An answer of one token has no time a token."""
        return self._columns[name][~np.isnan(self._columns[name])]

    def percentile_s(self, time: str, percent: float) -> float:
        """Of one of the columns of `requests`, such as "time_to_first_token_s"."""
        if time not in TIMES:
            raise OptionError(f"The times are {', '.join(TIMES)}, not {time!r:.60}.")
        if number("percent", percent, may_be_zero=True) > 100:
            raise OptionError(f"percent must lie between 0 and 100, not {percent!r}.")
        return float(np.percentile(times, percent)) if len(times := self._times(time)) else float("nan")

    @cached_property
    def percentiles(self) -> pd.DataFrame:
        """A row for each of the times."""
        import pandas as pd

        rows = [
            [_mean(self._times(time)), *(self.percentile_s(time, p) for p in _PERCENTILES)] for time in TIMES
        ]
        columns = ["mean_s", *(f"p{percent}_s" for percent in _PERCENTILES)]
        return pd.DataFrame(rows, pd.Index([time.removesuffix("_s") for time in TIMES], name="time"), columns)

    @cached_property
    def requests(self) -> pd.DataFrame:
        """A row a request, in the order of the replayed table or else of sending."""
        import pandas as pd

        table = pd.DataFrame(self._columns)
        if isinstance(self.workload, Replay) and (schedule := self.workload.schedule()).rows is not None:
            table["send_s"] += schedule.traffic.origin_s
            return table.iloc[np.argsort(schedule.rows)].reset_index(drop=True)
        return table

    @cached_property
    def steps(self) -> pd.DataFrame:
        """A row for each step, or for a stretch of like ones."""
        import pandas as pd

        rows = [
            (
                index,
                *s[:5],
                len(s.chunks),
                sum(tokens for tokens, _ in s.chunks),
                s.waiting,
                round(s.cache_bytes),
            )
            for index, server in enumerate(self._servers)
            for s in server.stretches
        ]
        columns = (
            "server start_s duration_s steps decoding context prompts prompt_tokens waiting kv_cache_bytes"
        )
        return pd.DataFrame(rows, columns=columns.split())

    @cached_property
    def capacity_per_s(self) -> float:
        """The request rate that full batches sustain, with this run's lengths."""
        return self._replica.capacity_per_s * self.parallel.dp

    @cached_property
    def load(self) -> float | None:
        """The offered rate over `capacity_per_s`; None for clients that wait, or for one instant's burst."""
        span_s = 0.0 if isinstance(self.workload, Concurrency) else self.workload.schedule().span_s
        return self.answered / span_s / self.capacity_per_s if span_s else None

    @property
    def past_capacity(self) -> bool:
        return self.load is not None and self.load > 1

    @cached_property
    def mean_batch_size(self) -> float:
        """The requests that get a token in a decode step."""
        decodes = [(s.steps, s.decoding) for server in self._servers for s in server.stretches if s.decoding]
        return sum(steps * size for steps, size in decodes) / max(sum(steps for steps, _ in decodes), 1)

    @property
    def kv_cache_capacity_bytes(self) -> int | None:
        """On the fullest device. None where the spec has no memory size."""
        room = self._replica.limits.cache_bytes * self._replica.servers
        return int(room) if room < float("inf") else None

    @cached_property
    def peak_kv_cache_bytes(self) -> int:
        peak = max(stretch.cache_bytes for server in self._servers for stretch in server.stretches)
        return round(peak * min(self._replica.servers, len(self._servers)))

    @cached_property
    def inaccurate_share(self) -> float:
        return max(step.inaccurate_share for step in self._typical_steps)

    @property
    def _typical_steps(self) -> list[Step]:
        deployment, prompt = self._replica.deployment, round(self.prompt)
        decode = deployment.step(max(round(self.mean_batch_size), 1), 1, prompt + round(self.generate / 2))
        return [deployment.step(1, min(prompt, self.max_batched_tokens), 0), decode]

    @cached_property
    def notes(self) -> list[str]:
        """What to know before trusting the figures."""
        marks = self._replica.deployment.marks(self._typical_steps)
        notes = (*self._run_notes(), *self._replica.notes(), *marks)
        return list(dict.fromkeys(notes))

    def _run_notes(self) -> Iterator[str]:
        replica, load = self._replica, self.load or 0.0
        if load > 1:
            yield (
                f"The load is past capacity: about {self.capacity_per_s:.3g} requests a second are served, "
                f"and {load * self.capacity_per_s:.3g} arrive. The queue grows for as long as the run lasts."
            )
        elif load > _NEAR_CAPACITY:
            yield (
                f"The load is {load:.0%} of capacity, where a small error in the steps moves the times a lot."
            )
        if self.preemptions:
            yield f"The KV cache was full: {self.preemptions:,} times, a request was dropped and read again."
        clients = self.workload.clients if isinstance(self.workload, Concurrency) else 0
        if clients > (running := replica.most_running * len(self._servers)):
            limit = "max_sequences" if replica.most_running == replica.limits.sequences else "the KV cache"
            yield (
                f"About {running:,} of the {clients:,} clients can run at once, because of {limit}. "
                "The rest queue."
            )
        if not replica.deployment.engine:
            yield (
                f"{self.runtime} has no scheduler, so each batch runs to its end before the next one starts."
            )
        elif (
            not replica.deployment.scheduling.splits_prompts
            and replica.texts.prompts.max() > self.max_batched_tokens
        ):
            yield f"{self.runtime} refuses a prompt above max_batched_tokens. Here it has a step of its own."

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready, with `percentiles` as its table. It leaves out `requests` and `steps`."""
        data = {
            name: json_ready(getattr(self, name))
            for name in [*LlmSimulation.__annotations__, *_WORKED_OUT.split()]
        }
        return data | {
            "parallel": self.parallel.chosen(),
            "table": to_records(self.percentiles.reset_index()),
        }

    def __str__(self) -> str:
        return render("text.llm.simulation_text", self)

    def __repr__(self) -> str:
        return f"<LlmSimulation of {self.name} on {self.device_name}: {self.answered:,} requests>"


def _mean(values: Floats) -> float:
    return float(values.mean()) if len(values) else float("nan")
