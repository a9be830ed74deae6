"""What a Triton model configuration means for scheduling, read with Triton's own schema and checks."""

import importlib.util
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from costmodel.common.errors import FileError, MissingExtraError, suggest
from costmodel.common.extras import require

Message = Any  # the classes are generated when the schema loads
_NO_FIELD = re.compile(r'Message type "([\w.]+)" has no field named "([^"]*)"')
_NO_ENUM_VALUE = re.compile(r'Enum type "([\w.]+)" has no value named (\w+)')
_PLACE = re.compile(r"(\d+):\d+ : (?:'.*': )?(.*)", re.DOTALL)
_BACKEND_OF_PLATFORM = {
    "onnxruntime_onnx": "onnxruntime",
    "pytorch_libtorch": "pytorch",
    "torch_aoti": "pytorch",
    "tensorrt_plan": "tensorrt",
    "tensorflow_graphdef": "tensorflow",
    "tensorflow_savedmodel": "tensorflow",
}


@cache
def schema() -> Any:
    """tritonclient's generated module, loaded by path because its package insists on grpcio."""
    path = Path(require("tritonclient", "serving").__file__).parent / "grpc" / "model_config_pb2.py"
    spec = importlib.util.spec_from_file_location("model_config_pb2", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # protobuf's VersionError does not exist in every version
        raise MissingExtraError(
            f"Triton's schema does not load with this protobuf ({error}). "
            "Run: pip install --upgrade protobuf tritonclient"
        ) from error
    return module


def parse_message(text: str, source: str) -> Message:
    """A ModelConfig from config.pbtxt text, or from the JSON that a running server gives for it."""
    from google.protobuf import json_format, text_format

    message = schema().ModelConfig()
    try:
        if text.lstrip().startswith("{"):
            json_format.Parse(text, message)
        else:
            text_format.Parse(text, message)
    except (text_format.ParseError, json_format.ParseError, ValueError, RecursionError) as error:
        raise FileError(_explain(str(error), source)) from error
    if not message.ListFields():
        raise FileError(f"{source} sets nothing. A Triton config needs at least a name or max_batch_size.")
    return message


def format_message(message: Message) -> str:
    from google.protobuf import text_format

    return text_format.MessageToString(message, as_utf8=True, use_short_repeated_primitives=True)


def _explain(problem: str, source: str) -> str:
    place = _PLACE.match(problem)
    where, cause = (f"{source}, line {place[1]}", place[2]) if place else (source, problem)
    pool = schema().DESCRIPTOR.pool
    if field := _NO_FIELD.search(cause):
        known = pool.FindMessageTypeByName(field[1]).fields_by_name
        return f"{where}: unknown field {field[2]!r}. {suggest(field[2], known)}"
    if value := _NO_ENUM_VALUE.search(cause):
        known = pool.FindEnumTypeByName(value[1]).values_by_name
        return f"{where}: unknown value {value[2]!r}. {suggest(value[2], known)}"
    return f"{where} is not a Triton model configuration: {cause.splitlines()[0][:200]!r}."


@dataclass(frozen=True)
class TensorConfig:
    name: str
    data_type: str
    dims: tuple[int, ...]  # as the model sees them: after `reshape`, without the batch; -1 is free
    sent_dims: tuple[int, ...]  # as a client sends them, without the batch
    optional: bool = False
    ragged: bool = False
    label_filename: str = ""


@dataclass(frozen=True)
class InstanceGroup:
    kind: str  # "auto", "gpu", "cpu" or "model"
    count: int = 0  # 0: Triton's default
    gpus: tuple[int, ...] = ()
    passive: bool = False


@dataclass(frozen=True)
class QueuePolicy:
    timeout_s: float = 0.0
    rejects: bool = True  # False: an expired request is demoted
    allows_override: bool = False
    max_size: int = 0


@dataclass(frozen=True)
class Batching:
    preferred_sizes: tuple[int, ...]
    delay_s: float
    priority_levels: int
    default_level: int
    default_policy: QueuePolicy
    policies: Mapping[int, QueuePolicy]
    preserves_order: bool

    @property
    def most_queued(self) -> float:
        """How many requests all the levels hold together."""
        sizes = [policy.max_size or math.inf for policy in self.policies.values()]
        other_levels = max(1, self.priority_levels) - len(sizes)
        return sum(sizes) + (other_levels and other_levels * (self.default_policy.max_size or math.inf))

    @property
    def stages(self) -> bool:
        """Whether batches are formed ahead of a free instance. Any queue setting turns that off."""
        policy = self.default_policy
        return not (self.priority_levels or policy.timeout_s or policy.allows_override or policy.max_size)


@dataclass(frozen=True)
class ModelConfig:
    """One version of a served model. Make it with `read_config` or `parse_config`."""

    source: str
    name: str
    backend: str
    max_batch_size: int
    inputs: tuple[TensorConfig, ...]
    outputs: tuple[TensorConfig, ...]
    instance_groups: tuple[InstanceGroup, ...]
    batching: Batching | None
    caches: bool
    has_variable_inputs: bool
    message: Message = field(repr=False)
    notes: tuple[str, ...] = ()
    version: int = 1
    version_folder: Path | None = None
    label_counts: Mapping[str, int] = field(default_factory=dict)

    @property
    def largest_batch(self) -> int:
        """A model with max_batch_size 0 has no batch dimension, and runs one request at a time."""
        return max(1, self.max_batch_size)

    @property
    def compares_shapes(self) -> bool:
        """Whether requests can differ in a way that keeps them out of one batch."""
        return self.has_variable_inputs or any(tensor.optional for tensor in self.inputs)

    def to_pbtxt(self) -> str:
        return format_message(self.message)

    def with_message(self, message: Message) -> "ModelConfig":
        """This model, in its folder, under other settings."""
        changed = config_of(message, self.source)
        return replace(
            changed,
            name=self.name,
            backend=changed.backend or self.backend,
            notes=tuple(dict.fromkeys((*self.notes, *changed.notes))),
            version=self.version,
            version_folder=self.version_folder,
            label_counts=self.label_counts,
        )

    def __getstate__(self) -> dict[str, Any]:
        """The message's class is generated, so pickle cannot find it by name."""
        return {**vars(self), "message": self.message.SerializeToString()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, message=schema().ModelConfig.FromString(state["message"]))


def parse_config(text: str, source: str = "config.pbtxt") -> ModelConfig:
    """A configuration from the text of a config.pbtxt; `source` names it in messages."""
    return config_of(parse_message(text.removeprefix("\ufeff"), source), source)


def config_of(message: Message, source: str) -> ModelConfig:
    try:
        _refuse_unmodelled(message)
        if message.max_batch_size < 0:
            raise ValueError(f"max_batch_size is {message.max_batch_size}. Use 0 (no batching) or more")
        backend = message.backend or _BACKEND_OF_PLATFORM.get(message.platform, message.platform)
        for entry in message.batch_input:
            enum_name(entry, "kind")
        return ModelConfig(
            source=source,
            name=message.name or "model",
            backend=backend.casefold(),
            max_batch_size=message.max_batch_size,
            inputs=_tensors(message.input, "input"),
            outputs=_tensors(message.output, "output"),
            instance_groups=tuple(map(_instance_group, message.instance_group)) or (InstanceGroup("auto"),),
            batching=_batching(message) if message.HasField("dynamic_batching") else None,
            caches=message.response_cache.enable,
            has_variable_inputs=any(
                tensor.is_shape_tensor or (-1 in tensor.dims and not tensor.allow_ragged_batch)
                for tensor in message.input
            ),
            message=message,
            notes=tuple(_notes(message)),
        )
    except ValueError as error:
        raise FileError(f"{source}: {error}.") from error


def _refuse_unmodelled(message: Message) -> None:
    if message.HasField("ensemble_scheduling") or message.platform == "ensemble":
        raise ValueError(
            "ensemble_scheduling (an ensemble) is not modelled as a single model. "
            "Pass its folder to simulate_ensemble, or to 'costmodel serving ensemble'"
        )
    unmodelled = {
        "sequence_batching": message.HasField("sequence_batching"),
        "model_transaction_policy.decoupled": message.model_transaction_policy.decoupled,
        "TRITON_BATCH_STRATEGY_PATH (a custom batcher)": "TRITON_BATCH_STRATEGY_PATH" in message.parameters,
    }
    for feature, is_used in unmodelled.items():
        if is_used:
            raise ValueError(
                f"{feature} is not modelled. Only stateless models are, "
                "with dynamic_batching or with no scheduler"
            )


def enum_name(message: Message, name: str) -> str:
    number = getattr(message, name)
    values = message.DESCRIPTOR.fields_by_name[name].enum_type.values_by_number
    if number not in values:
        raise ValueError(f"{name} is {number}. Use one of {', '.join(v.name for v in values.values())}")
    return str(values[number].name)


def _tensors(messages: list[Message], role: str) -> tuple[TensorConfig, ...]:
    tensors: dict[str, TensorConfig] = {}
    for tensor in messages:
        dims = tuple(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)
        if not tensor.name or tensor.name in tensors:
            raise ValueError(f"an {role} is named {tensor.name!r}. Give each a name of its own")
        if any(size < 1 and size != -1 for size in (*dims, *tensor.dims)):
            raise ValueError(f"{role} {tensor.name!r} has dims {list(dims)}. Each must be -1 or at least 1")
        tensors[tensor.name] = TensorConfig(
            tensor.name,
            enum_name(tensor, "data_type"),
            dims,
            tuple(tensor.dims),
            optional=role == "input" and tensor.optional,
            ragged=role == "input" and tensor.allow_ragged_batch,
            label_filename=tensor.label_filename if role == "output" else "",
        )
    return tuple(tensors.values())


def _instance_group(group: Message) -> InstanceGroup:
    kind = enum_name(group, "kind").removeprefix("KIND_").lower()
    if group.count < 0 or any(gpu < 0 for gpu in group.gpus):
        raise ValueError("an instance_group has a negative count or GPU number")
    if group.gpus and kind in ("cpu", "model"):
        raise ValueError(f"an instance_group of KIND_{kind.upper()} lists gpus. Use KIND_GPU, or drop them")
    return InstanceGroup(kind, group.count, tuple(group.gpus), group.passive)


def _policy(policy: Message) -> QueuePolicy:
    return QueuePolicy(
        timeout_s=policy.default_timeout_microseconds / 1e6,
        rejects=enum_name(policy, "timeout_action") == "REJECT",
        allows_override=policy.allow_timeout_override,
        max_size=policy.max_queue_size,
    )


def _batching(message: Message) -> Batching:
    settings, largest = message.dynamic_batching, message.max_batch_size
    for size in settings.preferred_batch_size:
        if not 1 <= size <= largest:
            raise ValueError(f"preferred_batch_size {size} must lie between 1 and max_batch_size ({largest})")
    levels = settings.priority_levels
    policies = {level: _policy(policy) for level, policy in settings.priority_queue_policy.items()}
    if levels and not 1 <= settings.default_priority_level <= levels:
        raise ValueError(f"default_priority_level must lie between 1 and priority_levels ({levels})")
    if any(not 1 <= level <= levels for level in policies):
        raise ValueError(f"priority_queue_policy keys must lie between 1 and priority_levels ({levels})")
    return Batching(
        preferred_sizes=tuple(sorted(set(settings.preferred_batch_size))) or (max(1, largest),),
        delay_s=settings.max_queue_delay_microseconds / 1e6,
        priority_levels=levels,
        default_level=settings.default_priority_level if levels else 0,
        default_policy=_policy(settings.default_queue_policy),
        policies=policies,
        preserves_order=settings.preserve_ordering,
    )


def _notes(message: Message) -> list[str]:
    notes = []
    if any(group.HasField("rate_limiter") for group in message.instance_group):
        notes.append("rate_limiter is taken as off, which is the server's default.")
    if message.dynamic_batching.preserve_ordering:
        notes.append(
            "preserve_ordering holds answers back here; that rule is not validated on a real server."
        )
        settings = message.dynamic_batching
        policies = map(_policy, [settings.default_queue_policy, *settings.priority_queue_policy.values()])
        if settings.priority_levels > 1 or any(p.timeout_s and not p.rejects for p in policies):
            notes.append("Triton will not load preserve_ordering with several priority levels or with DELAY.")
    return notes
