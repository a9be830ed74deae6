"""Reading TOML into validated models, with messages that name the key and the remedy."""

import tomllib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from costmodel.common.errors import DeviceError, suggest
from costmodel.common.files import PathLike, read_text

Model = TypeVar("Model", bound=BaseModel)


def read_toml(path: PathLike) -> dict[str, Any]:
    """The file's tables, with their keys in lower case."""
    try:
        return _lower_keys(tomllib.loads(read_text(path)))
    except (ValueError, RecursionError) as error:
        raise DeviceError(f"{path} is not a valid TOML device spec: {error}.") from error


def _lower_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for key, value in table.items():
        if key.lower() in lowered:
            raise ValueError(f"{key!r} is given twice, in different letter case")
        lowered[key.lower()] = _lower_value(value)
    return lowered


def _lower_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_lower_value(item) for item in value]
    return _lower_keys(value) if isinstance(value, dict) else value


def read_model(model: type[Model], path: PathLike) -> Model:
    """A TOML file as a `model`."""
    try:
        return model.model_validate(read_toml(path))
    except ValidationError as error:
        raise DeviceError(f"{path}: {describe(error, model)}") from None


def describe(error: ValidationError, *models: type[BaseModel]) -> str:
    """One line for all that is wrong. A misspelt key comes first: it explains the missing one."""
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    return " ".join(_describe_one(problem, models) for problem in problems[:4])


def _describe_one(problem: ErrorDetails, models: tuple[type[BaseModel], ...]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        *parents, last = problem["loc"]
        for parent in parents:
            fields = [model.model_fields[str(parent)] for model in models if parent in model.model_fields]
            models = tuple(inner for field in fields for inner in _models_in(field.annotation)) or models
        return f"Unknown key {key!r}. {suggest(last, [name for m in models for name in m.model_fields])}"
    if problem["type"] == "missing":
        return f"The key {key!r} is missing; add it."
    if problem["type"] == "value_error":
        return f"In {key!r}: {problem['ctx']['error']}" if key else str(problem["ctx"]["error"])
    return f"{key!r} {problem['msg'].removeprefix('Input ')}, not {problem['input']!r:.60}."


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _models_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
