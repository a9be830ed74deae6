"""Reading the parts of a Hugging Face config.json that decide a decoder's size."""

import json
import os
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from costmodel.common.errors import FileError, GraphError, OptionError
from costmodel.common.files import PathLike, read_text

ConfigLike = PathLike | Mapping[str, Any]

MAX_LAYERS = 4096
WEIGHT_BITS = (16, 8, 4)
#: Weights that share a scale: onnxruntime's default, and GPTQ's and AWQ's for a checkpoint that names none.
_BLOCK, _WIDE_BLOCK = 32, 128
#: What each family's configuration class assumes where the file is silent.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
#: Configs carry many keys that change no cost, so only one this like a missing field is a slip.
_MISSPELT_FROM = 0.9


def _no_truth_value(given: Any) -> Any:
    if isinstance(given, bool):
        raise ValueError("Input should be a whole number")
    return given


Size = Annotated[int, BeforeValidator(_no_truth_value), Field(gt=0, le=2**40)]
Word = BeforeValidator(lambda given: given.strip().lower() if isinstance(given, str) else given)


class WeightFormat(NamedTuple):
    bits: int
    #: Of the output layer, and of the embeddings where it shares them.
    head_bits: int
    block_size: int


class DecoderConfig(BaseModel, frozen=True, protected_namespaces=()):
    """The fields keep their names from the file."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, BeforeValidator(_no_truth_value), Field(gt=0, le=MAX_LAYERS)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    hidden_act: Annotated[Literal["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu"], Word] = (
        "silu"
    )
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Size | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Annotated[Literal["full_attention", "sliding_attention"], Word]] | None = None
    torch_dtype: Annotated[str | None, Word] = None
    dtype: Annotated[str | None, Word] = None
    quantization_config: dict[str, Any] | None = None
    #: MLX's name for it.
    quantization: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim is None and self.hidden_size % self.num_attention_heads:
            raise ValueError(
                "hidden_size must be a multiple of num_attention_heads, unless head_dim is given"
            )
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def half_dtype(self) -> str:
        return "bfloat16" if "bfloat16" in (self.dtype, self.torch_dtype) else "float16"

    def window(self, layer: int) -> int | None:
        """How far back a layer attends; None for all the way."""
        if self.layer_types:
            sliding = self.layer_types[layer] == "sliding_attention"
        elif self.model_type.startswith("qwen"):
            sliding = self.use_sliding_window and layer >= self.max_window_layers
        else:
            sliding = self.model_type == "mistral"
        return self.sliding_window if sliding else None

    def has_bias(self, projection: str) -> bool:
        """For "q", "k", "v", "o" or "mlp". A family ignores the fields that it does not define."""
        if projection == "mlp":
            return self.mlp_bias and self.model_type == "llama"
        if self.model_type == "qwen2":
            return projection != "o"
        return self.attention_bias and self.model_type != "mistral"

    def weight_format(self, bits: int | None, block_size: int | None) -> WeightFormat:
        """The checkpoint's own format, but for what is given."""
        stored = {key.lower(): v for key, v in (self.quantization or self.quantization_config or {}).items()}
        bits = _stored_bits(stored) if bits is None else bits
        if bits not in WEIGHT_BITS:
            raise OptionError(f"Weights can have 16, 8 or 4 bits, not {bits!r}.")
        if block_size is None:
            group = stored.get("group_size")
            block_size = group if _is_block_size(group) else _WIDE_BLOCK if stored else _BLOCK
        if not _is_block_size(block_size):
            raise OptionError(f"block_size must be a power of two from 16 on, not {block_size!r}.")
        # transformers' quantisers leave the output layer alone.
        keeps_head = bool(self.quantization_config) and not (self.quantization or stored.get("lm_head"))
        return WeightFormat(int(bits), 16 if keeps_head else int(bits), int(block_size or _BLOCK))


def _is_block_size(size: object) -> bool:
    return isinstance(size, Integral) and int(size) >= 16 and int(size).bit_count() == 1


def _stored_bits(quantization: Mapping[str, Any]) -> Any:
    if not quantization:
        return 16
    if quantization.get("load_in_4bit"):
        return 4
    if quantization.get("load_in_8bit") or quantization.get("quant_method") == "fp8":
        return 8
    if "bits" not in quantization:
        raise OptionError("The config's quantization_config names no bits. Give the weight bits: 4 or 8.")
    return quantization["bits"]


def read_config(source: ConfigLike | DecoderConfig) -> DecoderConfig:
    """From the file, the folder that holds it, or its contents as a mapping."""
    if isinstance(source, DecoderConfig):
        return source
    place, pairs = ("The config", source.items()) if isinstance(source, Mapping) else _read_json(source)
    fields = _fields(place, pairs)
    family = _family(place, fields)
    _check_spelling(place, fields)
    try:
        return DecoderConfig.model_validate(_FAMILIES[family] | fields | {"model_type": family})
    except ValidationError as error:
        first = error.errors()[0]
        field = "".join(f"{part}: " for part in first["loc"][:1])
        raise GraphError(f"{place}: {field}{first['msg'].removeprefix('Value error, ')}.") from error


class _Object(dict[str, Any]):
    """A JSON object that remembers a key given twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _read_json(source: PathLike) -> tuple[str, Iterable[tuple[str, Any]]]:
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"A config is a path or a dict, not {source!r:.60}.")
    path = Path(source, "config.json") if os.path.isdir(source) else Path(source)
    if not os.path.exists(path):
        raise FileError(f"There is no file {path}. Download the model's config.json, and give its path.")
    try:
        top = json.loads(read_text(path), object_pairs_hook=_Object)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not JSON ({error}). Give a Hugging Face config.json.") from error
    if not isinstance(top, _Object):
        raise FileError(f"{path} holds no JSON object. Give a Hugging Face config.json.")
    return str(path), top.pairs


def _fields(place: str, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for given, value in pairs:
        key = "_".join(str(given).lower().replace("-", " ").split())
        if fields.setdefault(key, value) != value and key in DecoderConfig.model_fields:
            raise GraphError(f"{place} gives {key} twice: {fields[key]!r:.40} and {value!r:.40}. Keep one.")
    return fields


def _check_spelling(place: str, fields: Mapping[str, Any]) -> None:
    absent = [name for name in DecoderConfig.model_fields if name not in fields]
    for key in fields:
        near = get_close_matches(key, absent, n=1, cutoff=_MISSPELT_FROM)
        if near and key not in DecoderConfig.model_fields:
            raise GraphError(f"{place}: unknown key {key!r}. Did you mean {near[0]!r}?")


def _family(place: str, fields: Mapping[str, Any]) -> str:
    """Families that look alike differ in ways that change the cost, so none is guessed."""
    listed = fields.get("architectures")
    architecture = str(listed[0]).strip() if isinstance(listed, list) and listed else ""
    family = str(fields.get("model_type") or architecture.lower().removesuffix("forcausallm")).strip().lower()
    known = f"The known ones are the causal language models of type {', '.join(_FAMILIES)}"
    if not family:
        raise GraphError(f"{place} has neither model_type nor architectures. {known}.")
    if family not in _FAMILIES or (architecture and architecture.lower() != f"{family}forcausallm"):
        named = f"{architecture!r} (model_type {family!r})" if architecture else repr(family)
        raise GraphError(
            f"{place}: unknown architecture {named}. {known}; export any other to ONNX and estimate that."
        )
    return family
