"""The ways of running a model that a plan tries on one device: runtimes, precisions and thread counts."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, cast

from costmodel.common.errors import OptionError
from costmodel.estimator.options import Options, read_options
from costmodel.hardware.spec import Device
from costmodel.serving.triton.backends import execution_of
from costmodel.serving.triton.config import ModelConfig

SEARCHED = ("runtime", "dtype", "threads")
_MOST_VARIANTS = 256


def variants(device: Device, config: ModelConfig | None, options: Mapping[str, Any]) -> Iterator[Options]:
    """What needs the least of its user comes first: the stored precision, in the model's usual runtime."""
    usual = _usual(device, config)
    lists = {
        name: _listed(name, options[name]) if options.get(name) is not None else usual[name]
        for name in SEARCHED
    }
    if device.kind != "cpu":
        lists["threads"] = lists["threads"][:1]
    combinations = list(product(lists["dtype"], lists["runtime"], lists["threads"]))
    if len(combinations) > _MOST_VARIANTS:
        raise OptionError(f"A plan tries at most {_MOST_VARIANTS} runtimes x precisions x thread counts.")
    for dtype, runtime, threads in combinations:
        variant = {**options, "dtype": dtype, "runtime": runtime, "threads": threads}
        read_options(variant)
        yield cast(Options, variant)


def _usual(device: Device, config: ModelConfig | None) -> dict[str, list[Any]]:
    """A given config has chosen its backend and its precision, and perhaps its threads."""
    found: dict[str, list[Any]] = {name: [None] for name in SEARCHED}
    if config is None and device.cuda_capability:
        found["runtime"].append("tensorrt")
    if config is None and device.kind == "gpu" and device.peak("float16", matrix=True).caveat is None:
        found["dtype"].append("float16")
    has_threads = config is not None and execution_of(config, device.kind, True)[0].threads
    if device.kind == "cpu" and device.cores and not has_threads:
        powers = [2**power for power in range(device.cores.bit_length())]
        found["threads"] += sorted({*powers, device.cores})
    return found


def _listed(name: str, given: Any) -> list[Any]:
    values = list(dict.fromkeys(given)) if isinstance(given, list | tuple | range) else [given]
    if not values:
        raise OptionError(f"{name} is empty. Give at least one value, or leave it out.")
    return values
