"""A language model on its devices under a runtime, and the time and memory of any one step of it.

Equal layers cost the same, so the engine estimates a graph with one of each kind, and they are counted up.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from math import inf
from typing import Any

from costmodel.common.errors import OptionError
from costmodel.estimator.engine import Estimator
from costmodel.estimator.llm.memory import Stage, stages_of
from costmodel.estimator.llm.options import (
    amount,
    engine_options,
    quantization_of,
    serving_layout,
    usual_dtype,
)
from costmodel.estimator.llm.step import Step
from costmodel.estimator.options import Options, read_options, whole
from costmodel.estimator.result import Estimate
from costmodel.estimator.sources import checked_graph_of
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.hardware import catalog
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.cluster import Cluster
from costmodel.hardware.engine_fit import Figure, shipped_fit
from costmodel.ir.tensor import BITS
from costmodel.runtimes.engines.lowering import arithmetic_of
from costmodel.runtimes.engines.settings import DEFAULT_ENGINE, ENGINES, WHOLE_BATCHES
from costmodel.runtimes.registry import default_runtime
from costmodel.timing.collectives import link_between
from costmodel.timing.link import transfer_time
from costmodel.zoo.architecture import Attention, Decoder, Experts, LatentAttention, StateSpace
from costmodel.zoo.decoder_config import ConfigLike, read_config
from costmodel.zoo.language_model import FLOAT_TYPES, StepBuilder, precision_of
from costmodel.zoo.layer_builder import MODULES
from costmodel.zoo.quantization import Precision


class Deployment:
    def __init__(
        self,
        config: ConfigLike,
        device: DeviceLike | Cluster,
        given: Mapping[str, Any],
        weight_bits: int | None = None,
        block_size: int | None = None,
    ) -> None:
        """`given` are LlmOptions, without `batch`."""
        options = engine_options(given)
        settings = read_options(options)
        target = device if isinstance(device, Cluster) else catalog.device(device)
        self.layout = serving_layout(target, settings.parallel)
        self.device, self.parallel = self.layout.cluster.device, self.layout.parallel
        self.model = model = read_config(config)
        if self.parallel.pp > len(model.layers):
            raise OptionError(f"pp={self.parallel.pp} is more than the model's {len(model.layers)} layers.")
        self._arguments = model, target, dict(given), weight_bits, block_size

        name = quantization_of(given.get("quantization"), settings.dtype, settings.weight_dtype)
        self.precision = precision_of(model, name, given.get("kv_dtype"), weight_bits, block_size)
        floats = settings.dtype if settings.dtype in FLOAT_TYPES else None
        self.dtype = floats or usual_dtype(model, self.device, self.precision)
        runs_engine = ENGINES[DEFAULT_ENGINE].runs_on(self.device)
        self.runtime = settings.runtime or (DEFAULT_ENGINE if runs_engine else default_runtime(self.device))
        self.cuda_graph = settings.cuda_graph
        self.engine = ENGINES.get(self.runtime)
        self.scheduling = self.engine.scheduling if self.engine else WHOLE_BATCHES

        self.price = amount("price", given.get("price"), "a device's cost an hour, 0 or more", inf)
        share = amount("memory_share", given.get("memory_share"), "a share from 0 to 1", 1.0)
        self.memory_share = self.scheduling.memory_share if share is None else share
        limit = given.get("max_batched_tokens")
        usual = self.scheduling.batched_tokens(self.device, model.max_positions)
        self.max_batched_tokens = usual if limit is None else whole("max_batched_tokens", limit, 1)

        # The graph has its types, and each step its batch.
        self._options: Options = {**options, "dtype": None, "weight_dtype": None, "runtime": self.runtime}
        self._steps: dict[tuple[int, int, int], Step] = {}
        #: For each layer, the one that is estimated in its place. The first stands alone, as it fuses apart.
        self.stands_for = _representatives(model, self.precision)
        self._builder = StepBuilder(model, self.precision, self.dtype)
        self._sample = checked_graph_of(self._builder.build(dict.fromkeys(self.stands_for)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Deployment, self._arguments

    # Time

    def step(self, batch: int, seq: int, past: int) -> Step:
        if (key := (batch, seq, past)) not in self._steps:
            sample = self._rank.estimate(self._sample, batch=batch, dims=self._dims(seq, past))
            self._steps[key] = Step(sample, self.stands_for, self.pipeline_s(batch * seq))
        return self._steps[key]

    def whole_step(self, batch: int, seq: int, past: int) -> Estimate:
        """The estimate of a replica's graph with all its layers."""
        return self._estimator(self.parallel.pp).estimate(
            self._whole, batch=batch, dims=self._dims(seq, past)
        )

    def _dims(self, seq: int, past: int) -> dict[str, int]:
        """To a model without attention, the past is only a state."""
        attends = any(isinstance(part, Attention | LatentAttention) for part in self.model.parts())
        return {"seq": seq, "past": past} if attends else {"seq": seq}

    def pipeline_s(self, tokens: int) -> float:
        """Sending the residual stream through the stages."""
        if self.parallel.pp == 1:
            return 0.0
        link = link_between(self.layout.cluster, self.layout.stage_devices)
        sent = tokens * self.model.width * BITS[self.dtype] // 8
        return (self.parallel.pp - 1) * transfer_time(link, sent).time_s

    @cached_property
    def _rank(self) -> Estimator:
        return self._estimator(1)

    def _estimator(self, stages: int) -> Estimator:
        cluster, parallel = self.layout.cluster, replace(self.parallel, dp=1, pp=stages)
        if parallel.devices == 1:
            return Estimator(self.device, **{**self._options, "parallel": None})  # type: ignore[arg-type]
        network_gb_s = None if cluster.network_is_assumed else cluster.network_gb_s
        replica = Cluster.of(self.device, parallel.devices, cluster.per_node, network_gb_s)
        return Estimator(replica, **{**self._options, "parallel": parallel})  # type: ignore[arg-type]

    @cached_property
    def _whole(self) -> CheckedGraph:
        builder = StepBuilder(self.model, self.precision, self.dtype)
        return checked_graph_of(builder.build(range(len(self.model.layers))))

    # Memory

    @property
    def parameters(self) -> int:
        return sum(self._builder.parameters[layer] for layer in (None, *self.stands_for))

    @property
    def active_parameters(self) -> int:
        return self.parameters - sum(self._builder.idle_parameters[layer] for layer in self.stands_for)

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self._any_step.sample._run.program, self.model, self.stands_for, self.parallel.pp)

    def fullest_stage(self, sequences: int, tokens: int) -> Stage:
        return max(
            self.stages, key=lambda stage: stage.weight_bytes + sequences * stage.cache.bytes_of(tokens)
        )

    def cache_room_bytes(self, stage: Stage, activation_bytes: int) -> float | None:
        """What the runtime leaves for the KV cache on a device. None where the spec has no memory size."""
        if (usable := self.device.usable_memory_bytes) is None:
            return None
        runtime, scheduling = self._any_step.sample._run.setups[0].runtime, self.scheduling
        slack = (runtime.allocator.slack or 0.1) if runtime.allocator else 0.0
        working = activation_bytes * (1 + slack) + runtime.context_bytes(self.device)
        free = usable - stage.weight_bytes - working
        if scheduling.share_is_of_free:
            return free * self.memory_share if free > 0 else free
        return min(
            self.memory_share * usable - stage.weight_bytes - working * scheduling.share_holds_activations,
            free,
        )

    @property
    def _any_step(self) -> Step:
        return next(iter(self._steps.values()), None) or self.step(1, 1, 0)

    # What results say of it

    @property
    def quantization(self) -> str | None:
        return self.precision.format.name if self.precision.format else None

    @property
    def kv_dtype(self) -> str:
        return (self.precision.kv_dtype or self.dtype).removesuffix("e4m3fn").removesuffix("e2m1")

    def cost_per_million(self, tokens_per_s: float) -> float | None:
        if self.price is None or not tokens_per_s:
            return None
        return self.price * self.parallel.devices / 3600 / tokens_per_s * 1e6

    def interval(self, figure: Figure, value: float) -> tuple[float, float] | None:
        """None where no published run is like it."""
        is_measured = (self.engine or self.runtime == "pytorch") and self.device.cuda_capability
        if not is_measured or self.dtype == "float32" or self._options.get("op_estimator"):
            return None
        cannot_run = self._lacks_arithmetic or (self.engine and not self.engine.runs_on(self.device))
        unmeasured = StateSpace if self.engine else StateSpace | LatentAttention | Experts
        spans_nodes = self.parallel.tp * self.parallel.pp > self.layout.cluster.per_node
        if cannot_run or spans_nodes or any(isinstance(part, unmeasured) for part in self.model.parts()):
            return None
        # Hosts differ so much that `generate` has a range of its own, whatever the figure.
        spread = shipped_fit().spreads[figure if self.engine else "generate"]
        return value / spread, value * spread

    @property
    def _lacks_arithmetic(self) -> bool:
        form = self.precision.format
        return bool(form and form.activations and not arithmetic_of(self.device).has(form.activations))

    def marks(self, steps: Iterable[Step]) -> list[str]:
        """Why some kernels of these steps may be wrong."""
        return [f"{row.reason}: {row.detail}." for step in steps for row in step.sample.rows("caveats")]

    def notes(self, tokens: int) -> Iterator[str]:
        """For sequences that reach so many tokens."""
        model = self.model
        yield from model.notes
        yield from self._any_step.sample._run.models[0].notes
        yield from self.layout.notes(replace(read_options({}).bindings, batch=self.parallel.dp))
        if tokens > model.max_positions:
            yield (
                f"{tokens:,} tokens is more than the model's max_position_embeddings of "
                f"{model.max_positions:,}."
            )
        if self.runtime == "pytorch" and any(isinstance(part, Experts) for part in model.parts()):
            yield "The experts are priced as grouped products. A loop over them in Python is far slower."
        if self.engine and self._lacks_arithmetic:
            yield (
                f"{self.device.name} has no {self.quantization} arithmetic, so the weights are widened as "
                f"they are read. Check that your version of {self.runtime} can do that on this card."
            )


def _representatives(model: Decoder, precision: Precision) -> list[int]:
    first: dict[object, int] = {}
    found = [0]
    for index, layer in enumerate(model.layers[1:], start=1):
        parts = [MODULES[type(block.part)] for block in layer if precision.spared]
        formats = [
            precision.format_of(f"model.layers.{index}.{at}.{name}") for at, names in parts for name in names
        ]
        found.append(first.setdefault((layer, *formats), index))
    return found
