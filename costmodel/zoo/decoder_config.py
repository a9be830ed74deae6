"""Reading a Hugging Face config.json, and the quantiser's files beside it, as a Decoder."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from costmodel.common.errors import FileError, GraphError, OptionError, suggest
from costmodel.common.extras import require
from costmodel.common.files import PathLike
from costmodel.zoo.architecture import Decoder
from costmodel.zoo.config_fields import Fields, read_json
from costmodel.zoo.families import FAMILIES
from costmodel.zoo.family_parts import hybrid_kinds, width_of
from costmodel.zoo.quantization import UNQUANTISED, Precision, read_checkpoint

ConfigLike = PathLike | Mapping[str, Any] | Decoder
#: The path of one of a checkpoint's files, by its name; None where it has no such file.
_Files = Callable[[str], Path | None]

MAX_LAYERS = 4096
HUB = "hf:"
#: ModelOpt's, AutoGPTQ's and AutoAWQ's.
_QUANTISERS_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_GENERATING = ("forcausallm", "forconditionalgeneration", "lmheadmodel")


def read_config(source: ConfigLike) -> Decoder:
    """From the file, the folder that holds it, `hf:NAME`, or its contents as a mapping."""
    if isinstance(source, Decoder):
        return source
    if isinstance(source, Mapping):
        return _decoder(Fields("The config", source), lambda name: None)
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"A config is a path, 'hf:NAME' or a dict, not {source!r:.60}.")
    path, files = _locate(os.fspath(source))
    return _decoder(Fields(str(path), read_json(path)), files)


def _locate(source: str) -> tuple[Path, _Files]:
    name = source.removeprefix(HUB)
    if source.startswith(HUB) and not os.path.exists(name):
        if config := _download(name, "config.json"):
            return config, lambda file: _download(name, file)
        raise FileError(f"{source} has no config.json.")
    path = Path(name, "config.json") if os.path.isdir(name) else Path(name)
    if not os.path.exists(path):
        raise FileError(f"There is no file {path}. Give the path of the model's config.json, or 'hf:NAME'.")
    # A folder of several models' configs has no checkpoint's files.
    is_checkpoint = path.name == "config.json"
    return (
        path,
        lambda file: path.with_name(file) if is_checkpoint and path.with_name(file).is_file() else None,
    )


def _download(repository: str, file: str) -> Path | None:
    hub, errors = (require(module, "models") for module in ("huggingface_hub", "huggingface_hub.errors"))
    try:
        return Path(hub.hf_hub_download(repository, file))
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        if isinstance(error, errors.EntryNotFoundError) and file != "config.json":
            return None
        cause = str(error).strip().partition("\n")[0]
        raise FileError(f"Cannot read {file} of {HUB}{repository}: {cause}") from error


def _decoder(whole: Fields, files: _Files) -> Decoder:
    text = whole.inner("text_config", "llm_config") or whole
    name = _family_name(whole, text)
    family = FAMILIES[name]
    tied = whole.get("tie_word_embeddings")
    text.defaults = {"max_position_embeddings": 2048, **family.defaults}
    if tied is not None:
        text.defaults |= {"tie_word_embeddings": tied}
    if name == "nemotron_h":
        text.defaults |= {"num_hidden_layers": len(hybrid_kinds(text)) or None}
    count = text.size("num_hidden_layers", "n_layer", most=MAX_LAYERS)
    is_multimodal = text is not whole or whole.get("vision_config") is not None
    positions = text.size("max_position_embeddings", "n_positions")
    model = Decoder(
        name,
        text.size("vocab_size"),
        width_of(text),
        tuple(family.layer(text, index) for index in range(count)),
        positions,
        text.flag("tie_word_embeddings"),
        family.norm,
        0 if family.spare_positions is None else positions + family.spare_positions,
        family.head_bias or text.flag("lm_head_bias"),
        text.share("embd_pdrop", "embedding_dropout"),
        text.share("resid_pdrop", "residual_dropout", "hidden_dropout"),
        "bfloat16" if "bfloat16" in [c.word("dtype", "torch_dtype") for c in (text, whole)] else "float16",
        _stored(whole, text, files),
        ("Only the text model is counted, without its encoders of images or sound.",) * is_multimodal,
    )
    text.check_spelling()
    return model


def _stored(whole: Fields, text: Fields, files: _Files) -> Precision:
    if mlx := whole.inner("quantization"):
        return read_checkpoint(mlx, is_mlx=True)
    if settings := whole.inner("quantization_config", "compression_config") or text.inner(
        "quantization_config"
    ):
        return read_checkpoint(settings)
    for name in _QUANTISERS_FILES:
        if path := files(name):
            beside = Fields(str(path), read_json(path))
            return read_checkpoint(beside.inner("quantization") or beside)
    return UNQUANTISED


def _family_name(whole: Fields, text: Fields) -> str:
    """Families that look alike differ in ways that change the cost, so none is guessed."""
    listed = whole.get("architectures")
    architecture = str(listed[0]).strip() if isinstance(listed, list) and listed else ""
    stem = next(
        (architecture.lower().removesuffix(end) for end in _GENERATING if architecture.lower().endswith(end)),
        "",
    )
    by_class = {name.replace("_", ""): name for name in FAMILIES}
    name = text.word("model_type") or whole.word("model_type") or by_class.get(stem.replace("_", ""), stem)
    name = name.removesuffix("_text")
    if not (name or architecture):
        whole.check_spelling()
        raise GraphError(f"{whole.place} has neither model_type nor architectures. {suggest('', FAMILIES)}")
    # A multimodal model, or Kimi K2, has a class of one name round a text model of another.
    is_own = text is not whole or stem.replace("_", "") in by_class
    if name not in FAMILIES or (architecture and not (stem and is_own)):
        named = f"{architecture!r} (model_type {name!r})" if architecture else repr(name)
        raise GraphError(
            f"{whole.place}: unknown architecture {named}. The known ones are the causal language models of "
            f"type {', '.join(sorted(FAMILIES))}. For one forward pass of any other, estimate('hf:FOLDER')."
        )
    return name
