"""The inputs that a model is traced on when only its name is given. For transformers, its config tells."""

import inspect
from typing import Any, NamedTuple

from costmodel.common.errors import GraphError
from costmodel.ir.tensor import Shape

#: Default sizes, where a model's config has none.
IMAGE_SIDE, DETECTOR_SIDE = 224, 800
_TOKENS, _SAMPLES, _AUDIO_FRAMES = 128, 16_000, 1000
_MEDIA = ("pixel_values", "input_features")


class Example(NamedTuple):
    dtype: Any
    #: The first axis is the batch.
    shape: Shape
    #: The name of the second axis, where that is a length.
    length: str = ""


def transformers_examples(torch: Any, module: Any, name: str) -> dict[str, Example]:
    examples = {}
    for each in _wanted(module):
        if (found := _sized(each, module.config)) is None:
            raise GraphError(
                f"hf:{name} takes {each!r}, whose shape its config does not tell. "
                "Build the module yourself, and give it to from_torch with an example."
            )
        examples[each] = Example(torch.int64 if each.endswith("_ids") else module.dtype, *found)
    return examples


def transformers_notes(module: Any, examples: dict[str, Example]) -> tuple[str, ...]:
    parameters = inspect.signature(module.forward).parameters
    left_out = " or ".join(each for each in _MEDIA if each in parameters and each not in examples)
    note = f"The model was traced without {left_out}. For a pass with those, give an example to from_torch."
    return (note,) if left_out else ()


def _wanted(module: Any) -> list[str]:
    """Its main input and all that it requires; a text beside an image; and a decoder's tokens."""
    config, parameters = module.config, inspect.signature(module.forward).parameters
    main = [module.main_input_name] if isinstance(module.main_input_name, str) else [*module.main_input_name]
    wanted = [each for each in main if each in parameters or not parameters.keys() & _MEDIA]
    wanted += [n for n, p in parameters.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if hasattr(module, "get_text_features") or not wanted:
        wanted += [each for each in ("input_ids", *_MEDIA) if each in parameters]
    if hasattr(config, "text_config") and "input_ids" in parameters:
        wanted.append("input_ids")
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in parameters:
        wanted.append("decoder_input_ids")
    return list(dict.fromkeys(wanted))


def _sized(name: str, config: Any) -> tuple[Shape, str] | None:
    """An input's shape, and the name of its length."""
    parts = [getattr(config, f"{part}_config", None) for part in ("vision", "audio", "text")]
    parts += [config, getattr(config, "encoder", None)]

    def setting(*keys: str, usual: Any = 0) -> Any:
        found = (getattr(part, key, None) for key in keys for part in parts)
        sizes = (value for value in found if isinstance(value, int | list | tuple))
        return next((value for value in sizes if value and value != -1), usual)

    if name.endswith("input_ids"):
        tokens = min(_TOKENS, setting("max_position_embeddings", usual=_TOKENS))
        return (1, tokens), name.replace("input_ids", "seq")
    if name.startswith("pixel_values"):
        side = setting("image_size", usual=DETECTOR_SIDE if hasattr(config, "num_queries") else IMAGE_SIDE)
        image = setting("num_channels", usual=3), *((side, side) if isinstance(side, int) else side)
        frames = setting("num_frames", "frames_per_clip")
        return ((1, frames, *image) if frames else (1, *image)), ""
    if name == "input_features":
        if features := setting("input_feat_per_channel", "feature_projection_input_dim"):
            return (1, _AUDIO_FRAMES, features), "frames"
        if positions := setting("max_source_positions"):
            return (1, setting("num_mel_bins", usual=80), 2 * positions), ""
    if name == "input_values":
        if bins := setting("num_mel_bins"):
            return (1, setting("max_length", usual=1024), bins), ""
        if channels := setting("audio_channels"):
            return (1, channels, setting("sampling_rate", usual=_SAMPLES)), ""
        return (1, _SAMPLES), "samples"
    if name == "past_values" and (channels := setting("num_input_channels")):
        return (1, setting("context_length"), channels), ""
    return None
