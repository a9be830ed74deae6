"""A language model on its devices under a runtime, and the time and memory of any one step of it.

Equal layers cost the same, so the engine estimates a graph with one of each kind, and they are counted up.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from math import inf
from numbers import Real
from typing import Any, NamedTuple, cast

from costmodel.common.errors import OptionError
from costmodel.estimator.engine import Estimator
from costmodel.estimator.layout import Layout, layout_of
from costmodel.estimator.options import Options, read_options, whole
from costmodel.estimator.result import Estimate
from costmodel.estimator.sources import checked_graph_of
from costmodel.estimator.tasks import KernelTask
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.hardware import catalog
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.cluster import Cluster, UniformCluster
from costmodel.hardware.engine_fit import Figure, shipped_fit
from costmodel.hardware.parallel import Parallel
from costmodel.hardware.spec import Device
from costmodel.ir.tensor import BITS
from costmodel.runtimes.engines.lowering import arithmetic_of
from costmodel.runtimes.engines.settings import DEFAULT_ENGINE, ENGINES, WHOLE_BATCHES
from costmodel.runtimes.registry import default_runtime
from costmodel.timing.collectives import link_between
from costmodel.timing.link import transfer_time
from costmodel.zoo.architecture import Attention, Decoder, StateSpace
from costmodel.zoo.decoder_config import ConfigLike, read_config
from costmodel.zoo.language_model import FLOAT_TYPES, StepBuilder, precision_of
from costmodel.zoo.layer_builder import MODULES
from costmodel.zoo.quantization import Precision

#: Options of `estimate` that a language model's own arguments stand in for.
_REPLACED = {
    **dict.fromkeys(("dims", "shapes", "values"), "prompt and generate"),
    **dict.fromkeys(("placement", "outputs", "edits"), "parallel"),
}
#: The quantisation that a `dtype` and a `weight_dtype` spell out.
_SPELT_OUT = {
    ("float8", None): "fp8",
    ("float8", "float8"): "fp8",
    ("int8", None): "int8",
    ("int8", "int8"): "int8",
    (None, "float8"): "fp8-weights",
    (None, "int8"): "int8-weights",
    (None, "int4"): "int4-weights",
    (None, "float4"): "mxfp4",
}
_LAYER = re.compile(r"(?:model\.layers|past_key_values)\.(\d+)")
#: Before the layers, and after them.
_FRONT, _BACK = -1, -2


class LlmOptions(Options, total=False):
    """docs/llm.md describes those that `estimate` lacks."""

    quantization: str | None
    kv_dtype: str | None
    price: float | None
    memory_share: float | None
    max_batched_tokens: int | None


class CacheLayout(NamedTuple):
    """What one sequence keeps on one device."""

    #: Of recurrent layers, whatever its length.
    state_bytes: int
    #: Bytes a token, by the most tokens that those layers keep.
    by_window: Mapping[float, int]

    @property
    def token_bytes(self) -> int:
        return sum(self.by_window.values())

    def bytes_of(self, tokens: int) -> int:
        return self.state_bytes + int(sum(min(tokens, most) * each for most, each in self.by_window.items()))


class Stage(NamedTuple):
    """What one device of a pipeline's stage holds."""

    weight_bytes: int
    cache: CacheLayout


class Step:
    """`batch` sequences of a replica, each with `seq` new tokens after `past` cached ones."""

    def __init__(self, deployment: Deployment, sample: Estimate, tokens: int) -> None:
        #: Of the graph with one layer of each kind.
        self.sample = sample
        groups: dict[int, list[KernelTask]] = {}
        for task in sample._run.order:
            groups.setdefault(_layer_of(task.kernel.steps[0].module), []).append(task)
        repeats = Counter(deployment.stands_for)
        #: With how often each runs in the whole model.
        self.tasks = [(task, repeats.get(layer, 1)) for layer, tasks in groups.items() for task in tasks]
        self.pipeline_s = deployment.pipeline_s(tokens)
        spans = {layer: _span(tasks) for layer, tasks in groups.items()}
        device_s, host_s = 0.0, sample._run.models[0].run_overhead_s
        for layer in (_FRONT, *deployment.stands_for, _BACK):
            busy_s, issuing_s, after_host_s = spans.get(layer, (0.0, 0.0, -inf))
            device_s, host_s = max(device_s + busy_s, host_s + after_host_s), host_s + issuing_s
        self.time_s = device_s + self.pipeline_s

    @cached_property
    def activation_bytes(self) -> int:
        run = self.sample._run
        kept = [value for value in run.program.inputs if _LAYER.match(value.name)]
        return int(self.sample.rows("memory")[0].activation_bytes) - sum(value.tensor.bytes for value in kept)

    @property
    def bottleneck(self) -> str:
        times_s: Counter[str] = Counter()
        for task, count in self.tasks:
            times_s[task.timing.bound] += task.duration_s * count  # type: ignore[assignment]
        times_s["launch"] += self.time_s - self.pipeline_s - times_s.total()  # type: ignore[assignment]
        return times_s.most_common(1)[0][0]

    @property
    def inaccurate_share(self) -> float:
        marked = self.sample._run.caveats
        times_s = [t.duration_s * n for t, n in self.tasks if any(s.name in marked for s in t.kernel.steps)]
        return min(sum(times_s) / self.time_s, 1.0) if self.time_s else 0.0


def _layer_of(name: str) -> int:
    found = _LAYER.match(name)
    return int(found[1]) if found else _BACK if name.startswith(("lm_head", "model.norm")) else _FRONT


def _span(tasks: list[KernelTask]) -> tuple[float, float, float]:
    """The device's time, the host's, and how long after the host begins them they can end at the earliest."""
    busy_s = issuing_s = 0.0
    end_s = -inf
    for task in tasks:
        busy_s, issuing_s = busy_s + task.duration_s, issuing_s + task.issue_s
        end_s = max(end_s, issuing_s) + task.duration_s if task.duration_s else end_s
    return busy_s, issuing_s, end_s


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
        own = LlmOptions.__annotations__.keys() - Options.__annotations__.keys()
        options = cast(Options, {name: value for name, value in given.items() if name not in own})
        for option, replacement in _REPLACED.items():
            if given.get(option):
                raise OptionError(f"A language model takes {replacement} in place of {option}.")
        if given.get("training"):
            raise OptionError(
                "Generating text trains nothing. Give training= to estimate(zoo.causal_lm(config))."
            )
        settings = read_options(options)
        target = device if isinstance(device, Cluster) else catalog.device(device)
        self.layout = _layout(target, settings.parallel)
        self.device, self.parallel = self.layout.cluster.device, self.layout.parallel
        self.model = model = read_config(config)
        if self.parallel.pp > len(model.layers):
            raise OptionError(f"pp={self.parallel.pp} is more than the model's {len(model.layers)} layers.")
        self._arguments = model, target, dict(given), weight_bits, block_size

        name = _quantization(given.get("quantization"), settings.dtype, settings.weight_dtype)
        self.precision = precision_of(model, name, given.get("kv_dtype"), weight_bits, block_size)
        floats = settings.dtype if settings.dtype in FLOAT_TYPES else None
        self.dtype = floats or _usual_dtype(model, self.device, self.precision)
        runs_engine = ENGINES[DEFAULT_ENGINE].runs_on(self.device)
        self.runtime = settings.runtime or (DEFAULT_ENGINE if runs_engine else default_runtime(self.device))
        self.cuda_graph = settings.cuda_graph
        self.engine = ENGINES.get(self.runtime)
        self.scheduling = self.engine.scheduling if self.engine else WHOLE_BATCHES

        self.price = _amount("price", given.get("price"), "a device's cost an hour, 0 or more", inf)
        share = _amount("memory_share", given.get("memory_share"), "a share from 0 to 1", 1.0)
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
            sample = self._rank.estimate(self._sample, batch=batch, dims={"seq": seq, "past": past})
            self._steps[key] = Step(self, sample, batch * seq)
        return self._steps[key]

    def whole_step(self, batch: int, seq: int, past: int) -> Estimate:
        """The estimate of a replica's graph with all its layers."""
        return self._estimator(self.parallel.pp).estimate(
            self._whole, batch=batch, dims={"seq": seq, "past": past}
        )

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
        program = self._any_step.sample._run.program
        weights: Counter[int] = Counter()
        for value in set(program.weights):
            weights[_layer_of(value.name)] += value.tensor.bytes
        kept: dict[int, Counter[float]] = {layer: Counter() for layer in self.stands_for}
        for value in program.inputs:
            if (layer := _layer_of(value.name)) >= 0:
                part, shape = self.model.layers[layer][0].part, value.tensor.shape
                if isinstance(part, StateSpace):
                    kept[layer][0] += value.tensor.bytes // shape[0]
                else:
                    window = part.window if isinstance(part, Attention) else None
                    kept[layer][window or inf] += value.tensor.bytes // (shape[0] * shape[-2])
        count, layers, stages = self.parallel.pp, self.stands_for, []
        for index in range(count):
            own = layers[len(layers) * index // count : len(layers) * (index + 1) // count]
            is_last = index == count - 1
            ends = [_FRONT] * (index == 0 or (is_last and self.model.tied)) + [_BACK] * is_last
            cache = sum((kept[layer] for layer in own), Counter[float]())
            stages.append(
                Stage(sum(weights[part] for part in (*own, *ends)), CacheLayout(cache.pop(0, 0), cache))
            )
        return stages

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
        cannot_run = self.engine and not self.engine.runs_on(self.device)
        if cannot_run or any(isinstance(part, StateSpace) for part in self.model.parts()):
            return None
        spread = shipped_fit().spreads[figure]
        return value / spread, value * spread

    def marks(self, steps: Iterable[Step]) -> list[str]:
        """Why some kernels of these steps may be wrong."""
        return [f"{row.reason}: {row.detail}." for step in steps for row in step.sample.rows("caveats")]

    def notes(self, tokens: int) -> Iterator[str]:
        """For sequences that reach so many tokens."""
        model, form = self.model, self.precision.format
        yield from model.notes
        yield from self._any_step.sample._run.models[0].notes
        yield from self.layout.notes(replace(read_options({}).bindings, batch=self.parallel.dp))
        if tokens > model.max_positions:
            yield (
                f"{tokens:,} tokens is more than the model's max_position_embeddings of "
                f"{model.max_positions:,}."
            )
        if self.engine and form and form.activations and not arithmetic_of(self.device).has(form.activations):
            yield (
                f"{self.device.name} has no {form.name} arithmetic, so the weights are widened as "
                "they are read."
            )


def _layout(target: Device | Cluster, parallel: Parallel | None) -> Layout:
    if isinstance(target, Cluster) and not isinstance(target, UniformCluster):
        raise OptionError("A language model needs identical devices: give one, or Cluster.of(device, count).")
    layout = layout_of(target, parallel or (None if isinstance(target, Cluster) else Parallel()), False)
    assert layout
    if unused := sorted(layout.parallel.chosen().keys() - {"dp", "tp", "pp", "ep"}):
        raise OptionError(f"Serving takes dp, tp, pp and ep, and has no use for {', '.join(unused)}.")
    if layout.parallel.ep > layout.parallel.tp:
        raise OptionError(
            f"ep={layout.parallel.ep} spreads the experts over the tp cards, so give tp as large."
        )
    return layout


def _quantization(named: str | None, dtype: str | None, weight_dtype: str | None) -> str | None:
    """`quantization` is short for a `dtype` and a `weight_dtype`. Those that are given must agree with it."""
    narrow = (None if dtype in FLOAT_TYPES else dtype, None if weight_dtype in FLOAT_TYPES else weight_dtype)
    given = " and ".join(f"{k}={v!r}" for k, v in {"dtype": dtype, "weight_dtype": weight_dtype}.items() if v)
    if any(narrow) and narrow not in _SPELT_OUT:
        raise OptionError(f"A language model cannot have {given}. Give a float dtype, or a quantization.")
    spelt = _SPELT_OUT.get(narrow) or ("none" if weight_dtype else None)
    if named is None:
        return spelt
    name = str(named).strip().lower()
    rounds = name in ("fp8", "int8", "nvfp4")
    is_part = rounds and not dtype and spelt in (f"{name}-weights", "mxfp4" * (name == "nvfp4"))
    if not (spelt == name or is_part or (spelt is None and not (rounds and dtype))):
        raise OptionError(f"quantization={named!r} contradicts {given}. Drop one.")
    return named


def _usual_dtype(model: Decoder, spec: Device, precision: Precision) -> str:
    """The checkpoint's type if the device has it. CPUs multiply quantised weights with float32."""
    if spec.kind == "cpu" and precision.format:
        return "float32"
    native = (name for name in (model.half_dtype, "float16") if spec.peak(name, matrix=True).caveat is None)
    return next(native, "float16")


def _amount(name: str, value: object, meaning: str, most: float) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= min(most, 1e100):
        raise OptionError(f"{name} is {meaning}, not {value!r:.60}.")
    return float(value)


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
