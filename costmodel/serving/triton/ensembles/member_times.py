"""The batch times of each of an ensemble's models: given, or estimated from its ONNX file."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from costmodel.binding.dimensions import dimension_names
from costmodel.common.errors import FileError, OptionError, suggest
from costmodel.estimator.options import Options, check_names, read_bindings
from costmodel.estimator.sources import checked_graph_of
from costmodel.hardware import catalog
from costmodel.hardware.catalog import DeviceLike
from costmodel.serving.triton.batch_times import BatchTimes
from costmodel.serving.triton.ensembles.steps import Ensemble
from costmodel.serving.triton.estimated_times import BatchLatency
from costmodel.serving.triton.repository import model_file
from costmodel.serving.triton.simulation import as_times
from costmodel.serving.triton.statistics import Statistics

Times = Callable[[int], float] | Statistics
#: Each name in these holds for the models that have it.
_BY_NAME = ("dims", "shapes", "values")


def member_times(
    ensemble: Ensemble,
    given: Mapping[str, Times],
    device: DeviceLike | None,
    cpu: DeviceLike | None,
    options: Options,
) -> dict[str, BatchTimes]:
    """The options that say how a model runs are those of `device`; of them, `cpu` takes `threads` alone."""
    check_names(options)
    read_bindings(options)
    if not isinstance(given, Mapping):
        raise OptionError(f"latencies maps each model's name to its batch times, not {given!r:.60}.")
    for name in given:
        if name not in ensemble.models:
            raise OptionError(
                f"{ensemble.front.name} has no model {name!r}. {suggest(name, ensemble.models)}"
            )
    asked: dict[str, Any] = dict(options)
    times = {name: as_times(latency) for name, latency in given.items()}
    known: dict[str, set[str]] = {option: set() for option in _BY_NAME}
    for name, config in ensemble.models.items():
        if name in times:
            continue
        on_cpu = all(group.kind == "cpu" for group in config.instance_groups)
        is_beside = on_cpu and cpu is not None
        if (where := cpu if is_beside else device) is None:
            needed = "cpu" if on_cpu else "device"
            raise OptionError(
                f"{name} has no batch times. Give them in latencies=, or {needed}= to estimate on."
            )
        spec = catalog.device(where)
        try:
            graph = checked_graph_of(model_file(config, spec.compute_capability))
        except FileError as error:
            raise FileError(f"Give the batch times of {name} in latencies=. {error}") from error
        if on_cpu and spec.kind == "gpu":
            raise OptionError(f"{name} has instances of KIND_CPU. Name the server's CPU with cpu=.")
        tensors = {source.tensor for source in graph.sources}
        own = {key: value for key, value in asked.items() if not is_beside or key == "threads"}
        if cpu is not None and spec.kind != "cpu":
            own.pop("threads", None)
        for option, names in zip(_BY_NAME, (set(dimension_names(graph)), tensors, tensors), strict=True):
            own[option] = {key: value for key, value in (asked.get(option) or {}).items() if key in names}
            known[option] |= names
        times[name] = BatchLatency(graph, spec, cast(Options, own))
    for option, names in known.items():
        for key in (asked.get(option) or {}).keys() - names:
            raise OptionError(
                f"{option}: no model that is estimated has {key!r}. {suggest(key, sorted(names))}"
            )
    return {name: times[name] for name in ensemble.models}
