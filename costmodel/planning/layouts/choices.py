"""The settings that a plan chooses, and the splits of a cluster that it starts from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from itertools import product
from math import isqrt, prod
from typing import Any, NamedTuple

from costmodel.binding.dimensions import batch_axis
from costmodel.common.errors import LimitError, OptionError
from costmodel.common.limits import MAX_SWEEP_POINTS
from costmodel.estimator.engine import Estimator
from costmodel.estimator.module_paths import with_modules
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.hardware.cluster import UniformCluster
from costmodel.hardware.parallel import Parallel
from costmodel.ops.experts import EXPERTS
from costmodel.passes.layers import layers_of
from costmodel.passes.training.options import Training
from costmodel.planning.option_grid import is_many, listed

#: Fields of Parallel and of Training, by name.
Choice = Mapping[str, Any]
SPLIT = ("dp", "tp", "pp", "cp", "ep")
OF_TRAINING = ("micro_batch", "recompute")
SETTINGS = (*(field.name for field in fields(Parallel)), *OF_TRAINING)
#: With fewer, attention's exchanges cost more than any other way to save that memory.
_FEWEST_TOKENS_A_RANK = 2048
_LARGEST_SMALL_FACTOR = 1 << 16


class Model(NamedTuple):
    """What the search has to know of the graph."""

    layers: int
    #: None: no input is a batch of token ids.
    tokens_a_sample: int | None
    has_experts: bool
    #: The only micro-batch that it takes, if its batch is not free.
    fixed_batch: int | None


def model_of(checked: CheckedGraph, estimator: Estimator, options: Mapping[str, Any]) -> Model:
    shapes = {s.tensor: s.shape for s in checked.sources if s.op == "Input" and s.shape}
    is_free = any(batch_axis(shape) is not None for shape in shapes.values())
    sizes = {"batch": 1 if is_free and not options.get("shapes") else None}
    program = estimator.program(checked, **{**options, **sizes})
    inputs = [value for value in program.inputs if value.name in shapes]
    if not inputs:
        raise OptionError(f"No input of {checked.name} has a batch, so there is nothing to share out.")
    first = inputs[0].tensor
    ids = [v for v in inputs if len(v.tensor.shape) == 2 and v.tensor.dtype in ("int32", "int64")]
    has_tokens = ids and (ids[0] is inputs[0] or "ids" in ids[0].name)
    tokens = ids[0].tensor.shape[1 - (batch_axis(shapes[ids[0].name]) or 0)] if has_tokens else None
    layers = len(layers_of(with_modules(program)))
    return Model(layers, tokens, program.has(EXPERTS), None if is_free else first.shape[0])


def read_given(settings: Mapping[str, Any], training: Training) -> dict[str, list[Any]]:
    """Each setting that the user has fixed, with its checked values."""
    given = {}
    for name, one_or_many in ({"micro_batch": training.micro_batch} | dict(settings)).items():
        values = listed(name, one_or_many) if is_many(one_or_many) else [one_or_many]
        if not values:
            raise OptionError(f"{name} is an empty list, so the plan has no layouts.")
        if one_or_many is not None:
            given[name] = list(dict.fromkeys(_checked(name, value) for value in values))
    return given


def _checked(name: str, value: Any) -> Any:
    if name in OF_TRAINING:
        return getattr(Training(**{name: value}), name)
    # With whatever else that field needs.
    beside = {"ep": {"dp": value}, "virtual_stages": {"pp": 2}}.get(name, {})
    return getattr(Parallel(**{name: value}, **beside), name)


def options_of(choice: Choice, training: Training) -> dict[str, Any]:
    """As `estimate` takes them."""
    own = {name: choice[name] for name in OF_TRAINING if name in choice}
    parallel = Parallel(**{name: value for name, value in choice.items() if name not in own})
    return {"parallel": parallel, "training": replace(training, **own)}


def starting_points(
    cluster: UniformCluster, model: Model, given: Mapping[str, Sequence[Any]]
) -> tuple[list[Choice], list[Choice]]:
    """Each split with each combination of the given settings: the usual ones, and those of last resort."""
    others = {name: values for name, values in given.items() if name not in SPLIT}
    splits = list(_splits(cluster.count, model, given))
    if not splits:
        fixed = ", ".join(f"{name}={given[name]}" for name in SPLIT if name in given)
        raise OptionError(f"No dp x tp x pp x cp with {fixed} takes the cluster's {cluster.count} device(s).")
    if (count := len(splits) * prod(map(len, others.values()))) > MAX_SWEEP_POINTS:
        raise LimitError(f"The plan has {count:,} layouts; the limit is {MAX_SWEEP_POINTS:,}. List fewer.")
    usual, wider = list[Choice](), list[Choice]()
    for split in splits:
        crosses_nodes = split["tp"] > cluster.per_node and "tp" not in given
        is_short = (model.tokens_a_sample or 0) < split["cp"] * _FEWEST_TOKENS_A_RANK
        is_unusual = crosses_nodes or (split["cp"] > 1 and is_short and "cp" not in given)
        for values in product(*others.values()):
            choice = split | dict(zip(others, values, strict=True))
            if _has_a_meaning(choice, others):
                (wider if is_unusual else usual).append(choice)
    return usual, wider


def _splits(count: int, model: Model, given: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    def parts(name: str, of: int, applies: bool = True) -> list[int]:
        if name in given:
            return [part for part in given[name] if of % part == 0]
        return divisors(of) if applies else [1]

    for tp in parts("tp", count):
        for cp in parts("cp", count // tp, model.tokens_a_sample is not None):
            for pp in parts("pp", count // tp // cp):
                dp = count // (tp * cp * pp)
                for ep in parts("ep", count // pp, model.has_experts):
                    if dp in given.get("dp", [dp]) and not (ep % tp and tp % ep):
                        yield {"dp": dp, "tp": tp, "pp": pp, "cp": cp, "ep": ep}


def _has_a_meaning(choice: Choice, listed: Mapping[str, Sequence[Any]]) -> bool:
    """Of a list of values that make no difference to a split, one is enough."""
    idle = {"zero": choice["dp"] * choice["cp"] == 1, "sequence_parallel": choice["tp"] == 1}
    return all(choice[name] == min(listed[name]) for name in idle if idle[name] and name in listed)


def divisors(number: int) -> list[int]:
    small = [part for part in range(1, min(isqrt(number), _LARGEST_SMALL_FACTOR) + 1) if number % part == 0]
    return sorted({*small, *(number // part for part in small)})
