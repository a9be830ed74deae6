"""Finding a model's config, version, file and labels in a Triton model repository."""

import os
import re
from dataclasses import replace
from pathlib import Path

from costmodel.common.errors import FileError, OptionError, suggest
from costmodel.common.files import PathLike, read_bytes, read_text
from costmodel.common.limits import MAX_TEXT_BYTES
from costmodel.serving.triton.config import ModelConfig, parse_config

_CONFIG_NAME = "config.pbtxt"
_BACKEND_OF_FILE = {
    "model.plan": "tensorrt",
    "model.onnx": "onnxruntime",
    "model.pt": "pytorch",
    "model.py": "python",
}
_VERSION = re.compile(r"0|[1-9][0-9]*")


def read_config(path: PathLike, *, model: str | None = None, version: int | None = None) -> ModelConfig:
    """Read a config.pbtxt, a model's folder, or a repository (of one model, or with `model` named).

    The version is the one asked for, or else the newest that the config's version_policy serves.
    """
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"A config is a path or the result of parse_config, not {type(path).__name__}.")
    is_folder = os.path.isdir(path)
    try:
        file = config_in(Path(path), model) if is_folder else Path(path)
        config = parse_config(read_text(file), str(file))
        folder = file.absolute().parent
        in_repository = is_folder or (file.name == _CONFIG_NAME and config.message.name in ("", folder.name))
        if in_repository:
            config = _with_backend(_with_version(_with_name(config, folder), folder, version))
        if version is not None and config.version_folder is None:
            raise OptionError(f"{file} has no version folders beside it, so there is no version {version}.")
        if model is not None and model not in (config.name, folder.name):
            raise OptionError(f"{file} configures {config.name!r}, not {model!r}.")
        return _with_labels(config, folder)
    except OSError as error:
        raise FileError(f"Cannot read {error.filename}: {error.strerror}.") from error


def as_config(config: "PathLike | ModelConfig") -> ModelConfig:
    return config if isinstance(config, ModelConfig) else read_config(config)


def model_file(config: ModelConfig, compute_capability: str | None) -> Path:
    """The ONNX file of the chosen version, which may be one made for this compute capability."""
    folder, message = config.version_folder, config.message
    if folder is None:
        raise FileError(
            f"{config.source} has no version folder such as 1/ beside it. Name the model's graph."
        )
    named = message.cc_model_filenames.get(compute_capability or "") or message.default_model_filename
    names = [named, f"{named}/model.onnx"] if named.casefold().endswith(".onnx") else []
    for name in names or ["model.onnx", "model.onnx/model.onnx"]:
        if os.path.isfile(file := _inside(folder, name, config)):
            return file
    raise FileError(
        f"{folder} holds no {names[0] if names else 'model.onnx'!r}, and only ONNX files can be estimated. "
        "Name the ONNX graph that the model was built from."
    )


def config_in(folder: Path, model: str | None) -> Path:
    if (folder / _CONFIG_NAME).exists():
        return folder / _CONFIG_NAME
    configs = {file.parent.name: file for file in sorted(folder.glob(f"*/{_CONFIG_NAME}"))}
    if not configs:
        raise FileError(
            f"{folder} holds no {_CONFIG_NAME}. If Triton completes the config itself, "
            "save /v2/models/NAME/config from the server and pass that file."
        )
    if model is None and len(configs) > 1:
        raise OptionError(f"{folder} holds several models; pass the folder of one. {suggest('', configs)}")
    if model is not None and model not in configs:
        raise OptionError(f"{folder} has no model {model!r}. {suggest(model, configs)}")
    return configs[model or next(iter(configs))]


def _with_name(config: ModelConfig, folder: Path) -> ModelConfig:
    if config.message.name in ("", folder.name):
        return replace(config, name=folder.name)
    note = f"Triton will not load the model {config.name!r} from a folder named {folder.name!r}."
    return replace(config, notes=(*config.notes, note))


def _with_version(config: ModelConfig, folder: Path, asked: int | None) -> ModelConfig:
    found = sorted(int(sub.name) for sub in folder.iterdir() if _VERSION.fullmatch(sub.name) and sub.is_dir())
    if not found:
        return config
    policy = config.message.version_policy
    served = [v for v in found if v in policy.specific.versions] if policy.HasField("specific") else found
    if asked is None and not served:
        raise FileError(f"{config.source}: version_policy serves none of the versions in {folder}: {found}.")
    version = served[-1] if asked is None else asked
    if version not in found:
        raise OptionError(f"{folder} has no version {version!r}. Choose from {found}.")
    if not (policy.HasField("specific") or policy.HasField("all")):
        served = found[-max(1, policy.latest.num_versions) :]
    notes = () if version in served else (f"The version_policy does not serve version {version}.",)
    return replace(config, version=version, version_folder=folder / str(version), notes=config.notes + notes)


def _with_backend(config: ModelConfig) -> ModelConfig:
    """Where a config names none, Triton tells the backend from the model's file."""
    if config.backend or config.version_folder is None:
        return config
    named = config.message.default_model_filename
    files = [name for name in _BACKEND_OF_FILE if name == named or (config.version_folder / name).exists()]
    return (
        replace(config, backend=_BACKEND_OF_FILE[named if named in files else files[0]]) if files else config
    )


def _with_labels(config: ModelConfig, folder: Path) -> ModelConfig:
    """Triton needs a label file to be there, but takes one of any length."""
    names = {output.name: output.label_filename for output in config.outputs if output.label_filename}
    counts, notes = {}, list(config.notes)
    for name in dict.fromkeys(names.values()):
        file = _inside(folder, name, config)
        if config.version_folder or os.path.exists(file):
            counts[name] = len(read_bytes(file, MAX_TEXT_BYTES).splitlines())
        else:
            notes.append(
                f"The label file {name!r} is not beside the config. Triton needs it to load the model."
            )
    label_counts = {output: counts[name] for output, name in names.items() if name in counts}
    return replace(config, label_counts=label_counts, notes=tuple(notes))


def _inside(folder: Path, name: str, config: ModelConfig) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise FileError(f"{config.source}: {name!r} lies outside the model's folder. Move the file into it.")
    return folder / name
