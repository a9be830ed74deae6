"""The options that every estimating function takes, and their checks."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, TypedDict

import numpy as np

from costmodel.binding.dimensions import Bindings
from costmodel.common.errors import OptionError, UnknownOptionError, check_choice, suggest
from costmodel.common.limits import MAX_DIMENSION, MAX_RANK
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.host_cpu import HostCpu, read_host_cpu
from costmodel.hardware.parallel import Parallel
from costmodel.ir.tensor import Array, Shape
from costmodel.ir.work import UserRule
from costmodel.passes.edits import Edits, read_edits
from costmodel.passes.precision import DTYPES, WEIGHT_DTYPES
from costmodel.passes.training.options import Training
from costmodel.runtimes.registry import RUNTIME_NAMES
from costmodel.schedule.policies import POLICIES
from costmodel.schedule.scheduler import ReadyQueue
from costmodel.timing.roofline import OpEstimator

LAYOUTS = ("channels_first", "channels_last")
_SHORT_DTYPES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp8": "float8"}


class Options(TypedDict, total=False):
    """docs/api.md describes each. None always means the default."""

    dims: Mapping[str, int] | None
    batch: int | None
    shapes: Mapping[str, Sequence[int]] | None
    values: Mapping[str, Any] | None
    outputs: Sequence[Hashable] | None
    edits: Mapping[str, Any] | None
    dtype: str | None
    weight_dtype: str | None
    threads: int | None
    layout: str | None
    include_transfers: bool
    runtime: str | None
    cuda_graph: bool | None
    host_cpu: DeviceLike | float | None
    policy: str | Callable[[], ReadyQueue] | None
    placement: Mapping[Any, str] | Literal["auto"] | None
    parallel: Parallel | None
    training: Training | bool | None
    rules: Mapping[str, UserRule] | None
    op_estimator: OpEstimator | None
    strict: bool


@dataclass(frozen=True)
class Settings:
    """Checked options."""

    bindings: Bindings
    edits: Edits | None
    dtype: str | None
    weight_dtype: str | None
    threads: int | None
    layout: str | None
    include_transfers: bool
    runtime: str | None
    cuda_graph: bool | None
    host_cpu: HostCpu | None
    new_queue: Callable[[], ReadyQueue]
    placement: Mapping[str, str] | Literal["auto"] | None
    parallel: Parallel | None
    training: Training | None
    rules: Mapping[str, UserRule]
    op_estimator: OpEstimator | None
    strict: bool


def check_names(options: Iterable[str]) -> None:
    for name in options:
        if name not in Options.__annotations__:
            raise UnknownOptionError(f"Unknown option {name!r}. {suggest(name, Options.__annotations__)}")


def read_options(options: Mapping[str, Any]) -> Settings:
    check_names(options)
    given = options.get
    op_estimator = given("op_estimator")
    return Settings(
        bindings=read_bindings(options),
        edits=read_edits(given("edits")),
        dtype=_choice("dtype", _dtype_text(given("dtype")), DTYPES),
        weight_dtype=_choice("weight_dtype", _dtype_text(given("weight_dtype")), WEIGHT_DTYPES),
        threads=None if given("threads") is None else whole("threads", given("threads"), 1),
        layout=_choice("layout", given("layout"), LAYOUTS),
        include_transfers=bool(_switch("include_transfers", given("include_transfers"))),
        runtime=_choice("runtime", given("runtime"), RUNTIME_NAMES),
        cuda_graph=_switch("cuda_graph", given("cuda_graph")),
        host_cpu=read_host_cpu(given("host_cpu")),
        new_queue=_policy(given("policy")),
        placement=_placement(given("placement")),
        parallel=_parallel(given("parallel")),
        training=_training(given("training")),
        rules=_mapping("rules", given("rules"), _function),
        op_estimator=None if op_estimator is None else _function("op_estimator", op_estimator),
        strict=bool(_switch("strict", given("strict"))),
    )


def read_bindings(options: Mapping[str, Any]) -> Bindings:
    batch = options.get("batch")
    return Bindings(
        dims=_mapping("dims", options.get("dims"), lambda place, size: whole(place, size, 0)),
        batch=None if batch is None else whole("batch", batch, 1),
        shapes=_mapping("shapes", options.get("shapes"), _shape),
        values=_mapping("values", options.get("values"), _value),
        outputs=_outputs(options.get("outputs")),
    )


def whole(place: str, size: object, least: int) -> int:
    if isinstance(size, bool) or not isinstance(size, Integral) or not least <= int(size) <= MAX_DIMENSION:
        raise OptionError(f"{place} must be a whole number from {least} to 2**63 - 1, not {size!r:.60}.")
    return int(size)


def _choice(option: str, value: object, choices: Iterable[str]) -> str | None:
    return None if value is None else check_choice(option, value, choices)


def _switch(option: str, value: object) -> bool | None:
    """Any text would count as true, "false" included."""
    if not isinstance(value, Integral | np.bool_ | None):
        raise OptionError(f"{option} must be True or False, not {value!r:.60}.")
    return None if value is None else bool(value)


def _parallel(given: object) -> Parallel | None:
    if not isinstance(given, Parallel | None):
        raise OptionError(f"parallel must be a Parallel, such as Parallel(tp=2), not {given!r:.60}.")
    return given


def _training(given: object) -> Training | None:
    if isinstance(given, bool | np.bool_):
        return Training() if given else None
    if not isinstance(given, Training | None):
        raise OptionError(f"training must be True or a Training, such as Training('sgd'), not {given!r:.60}.")
    return given


def _dtype_text(dtype: object) -> str | None:
    """numpy's and torch's types, and the usual short names, stand for ours."""
    text = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    return None if dtype is None else _SHORT_DTYPES.get(text.lower(), text)


def _mapping(option: str, given: object, read: Callable[[str, Any], Any]) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise OptionError(f"{option} must be a mapping by name, not {given!r:.60}.")
    return {str(name): read(f"{option}[{name!r}]", value) for name, value in (given or {}).items()}


def _shape(place: str, shape: object) -> Shape:
    if not isinstance(shape, tuple | list | np.ndarray) or len(shape) > MAX_RANK:
        raise OptionError(f"{place} must be a tuple of at most {MAX_RANK} sizes, not {shape!r:.60}.")
    return tuple(whole(f"Each size of {place}", size, 0) for size in shape)


def _value(place: str, value: Any) -> Array:
    try:
        array = np.array(value)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise OptionError(f"{place} must be a number, a bool or an array of them, not {value!r:.60}.")
    return array


def _outputs(outputs: object) -> tuple[str, ...] | None:
    if outputs is None:
        return None
    names = tuple(map(str, outputs)) if isinstance(outputs, Iterable) else (str(outputs),)
    if not names:
        raise OptionError("outputs is empty, so nothing would run. Name a tensor or node, or leave it out.")
    return (outputs,) if isinstance(outputs, str) else names


def _function(place: str, function: Any) -> Any:
    if not callable(function):
        raise OptionError(f"{place} must be a function, not {function!r:.60}.")
    return function


def _policy(policy: Any) -> Callable[[], ReadyQueue]:
    if not callable(policy):
        name = policy.replace("_", "-") if isinstance(policy, str) else policy
        return POLICIES[check_choice("policy", "first-ready" if policy is None else name, POLICIES)]

    def new_queue() -> ReadyQueue:
        queue: ReadyQueue = policy()
        if not all(hasattr(queue, method) for method in ("push", "pop", "__len__")):
            raise OptionError(f"policy must make an object with push, pop and __len__, not {queue!r:.60}.")
        return queue

    return new_queue


def _placement(placement: object) -> Mapping[str, str] | Literal["auto"] | None:
    if isinstance(placement, str):
        check_choice("placement", placement, ["auto"])
        return "auto"
    return _mapping("placement", placement, lambda place, device: str(device)) or None
