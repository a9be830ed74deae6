"""Reading an ensemble: the models that its steps call, and which steps wait for which."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from costmodel.common.errors import FileError, LimitError, OptionError, suggest
from costmodel.common.files import PathLike, read_text
from costmodel.serving.triton.config import Message, ModelConfig, config_of, parse_message
from costmodel.serving.triton.ensembles.wiring import faults
from costmodel.serving.triton.repository import config_in, read_config

MOST_STEPS = 256
_DEEPEST = 16


class EnsembleStep(NamedTuple):
    #: A key of `Ensemble.models`.
    model: str
    #: The places of the steps that make its inputs.
    needs: frozenset[int]
    #: Of its requests that the model has not answered. 0: no limit.
    most_in_flight: int


@dataclass(frozen=True)
class Ensemble:
    """An ensemble inside it is replaced by its own steps."""

    #: Its name, limits and tensors, as a client sees them.
    front: ModelConfig
    #: By name, with the version after a colon where steps ask for several.
    models: dict[str, ModelConfig]
    #: Each comes after those that it needs.
    steps: list[EnsembleStep]
    notes: list[str]


def read_ensemble(path: PathLike, model: str | None = None) -> Ensemble:
    """From its config.pbtxt, its folder, or a repository. The models of its steps lie beside its folder."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"An ensemble is a path in a model repository, not {type(path).__name__}.")
    file = config_in(Path(path), model or _sole_ensemble(Path(path))) if os.path.isdir(path) else Path(path)
    message, folder = _message(file), Path(os.path.abspath(file)).parent
    if not message.ensemble_scheduling.step:
        raise FileError(f"{file} has no ensemble_scheduling with steps. For a single model, use simulate.")
    if model not in (None, message.name, folder.name):
        raise OptionError(f"{file} configures {message.name or folder.name!r}, not {model!r}.")
    reader = _Reader(folder.parent)
    reader.add(file, message, frozenset(), (folder.name,))
    message.ClearField("ensemble_scheduling")
    message.platform, message.name = "", message.name or folder.name
    return Ensemble(config_of(message, str(file)), reader.models, reader.steps, list(reader.notes))


def _message(file: Path) -> Message:
    return parse_message(read_text(file), str(file))


def _sole_ensemble(folder: Path) -> str | None:
    """The one that is no step of another."""
    steps = {f.parent.name: _message(f).ensemble_scheduling.step for f in folder.glob("*/config.pbtxt")}
    called = {step.model_name for own in steps.values() for step in own}
    found = [name for name, own in steps.items() if own and name not in called]
    return found[0] if len(found) == 1 else None


class _Reader:
    def __init__(self, repository: Path) -> None:
        self._repository, self._message, self._config = repository, cache(_message), cache(read_config)
        self.models: dict[str, ModelConfig] = {}
        self.steps: list[EnsembleStep] = []
        self.notes: dict[str, None] = {}

    def add(self, file: Path, message: Message, after: frozenset[int], outer: tuple[str, ...]) -> None:
        """Takes the steps as their inputs become ready, which need not be the order in the file."""
        waiting = list(message.ensemble_scheduling.step)
        if len(self.steps) + len(waiting) > MOST_STEPS or len(outer) > _DEEPEST:
            raise LimitError(f"{file}: an ensemble has at most {MOST_STEPS} steps, nested {_DEEPEST} deep.")
        models = [self._message(self._file_of(step, file)) for step in waiting]
        # For each tensor, the steps that it waits for.
        makers = {tensor.name: after for tensor in message.input}
        while waiting:
            ready = next((s for s in waiting if makers.keys() >= set(s.input_map.values())), None)
            if ready is None:
                lacking = min(set(waiting[0].input_map.values()) - makers.keys())
                raise FileError(
                    f"{file}: the step of {waiting[0].model_name!r} waits for {lacking!r}, which is no input "
                    f"of the ensemble and no result of a step that can run. {suggest(lacking, makers)}"
                )
            waiting.remove(ready)
            first, needs = len(self.steps), after.union(*map(makers.__getitem__, ready.input_map.values()))
            self._add_step(file, ready, needs, _most_in_flight(message), outer)
            for name in ready.output_map.values():
                if name in makers:
                    raise FileError(f"{file}: the tensor {name!r} has two sources. Rename one.")
                makers[name] = frozenset(range(first, len(self.steps)))
        for tensor in message.output:
            if tensor.name not in makers:
                raise FileError(f"{file}: no step makes the output {tensor.name!r}.")
        try:
            fault = next(faults(message, models), None)
        except ValueError as error:
            fault = str(error)
        if fault:
            raise FileError(f"Triton would not load {file}: {fault}{'' if fault[-1] in '.?' else '.'}")

    def _file_of(self, step: Message, ensemble: Path) -> Path:
        folders = {path.name: path for path in self._repository.glob("*/")}
        if step.model_name not in folders:
            hint = suggest(step.model_name, folders)
            raise FileError(f"{ensemble} calls {step.model_name!r}, which {self._repository} lacks. {hint}")
        return config_in(folders[step.model_name], None)

    def _add_step(
        self, file: Path, step: Message, needs: frozenset[int], most_in_flight: int, outer: tuple[str, ...]
    ) -> None:
        own_file, name = self._file_of(step, file), str(step.model_name)
        own = self._message(own_file)
        if not own.ensemble_scheduling.step:
            self.steps.append(EnsembleStep(self._loaded(own_file, step), needs, most_in_flight))
            return
        if name in outer:
            raise FileError(f"{file}: the ensemble {name!r} is a step of itself.")
        if own.response_cache.enable:
            self.notes[f"The response_cache of the inner ensemble {name} is not modelled."] = None
        if most_in_flight:
            self.notes[f"The outer max_inflight_requests is not applied to the inner ensemble {name}."] = None
        self.add(own_file, own, needs, (*outer, name))

    def _loaded(self, file: Path, step: Message) -> str:
        """Steps that call one version of a model share its queue and its instances."""
        config = self._config(file.parent)
        if step.model_version > 0 and config.version_folder:
            config = self._config(file.parent, version=step.model_version)
        name = str(step.model_name)
        if self.models.setdefault(name, config).version != config.version:
            name = f"{name}:{config.version}"
            self.models.setdefault(name, config)
        return name


def _most_in_flight(ensemble: Message) -> int:
    """Older schemas lack the field."""
    return int(getattr(ensemble.ensemble_scheduling, "max_inflight_requests", 0))
