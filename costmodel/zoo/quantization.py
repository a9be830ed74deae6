"""How a language model's weights and KV cache are stored, as named or as its checkpoint's files say."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from functools import lru_cache
from numbers import Integral
from typing import NamedTuple

from costmodel.common.errors import OptionError
from costmodel.ir.tensor import BITS
from costmodel.zoo.config_fields import Fields

FLOAT8, FLOAT4 = "float8e4m3fn", "float4e2m1"
#: Weights that share a scale: onnxruntime's default, and GPTQ's and AWQ's for a checkpoint that names none.
_BLOCK, _WIDE_BLOCK = 32, 128
#: A checkpoint's list of modules is matched against each module of each layer.
_MOST_PATTERNS, _LONGEST_PATTERN = 100_000, 200


class Format(NamedTuple):
    name: str
    weights: str
    #: The type that the activations are rounded to for the product. None: the weights are widened instead.
    activations: str | None = None
    #: Weights to a scale, along the reduction. None: a scale for each output.
    group: int | None = None
    #: None: the model's own float type.
    scales: str | None = None

    @property
    def bits(self) -> int:
        return BITS[self.weights]


FORMATS = {
    form.name: form
    for form in (
        Format("fp8", FLOAT8, FLOAT8),
        Format("int8", "int8", "int8"),
        Format("nvfp4", FLOAT4, FLOAT4, 16, FLOAT8),
        Format("mxfp4", FLOAT4, None, 32, "uint8"),
        Format("fp8-weights", FLOAT8),
        Format("int8-weights", "int8", None, _WIDE_BLOCK),
        Format("int4-weights", "int4", None, _WIDE_BLOCK),
    )
}


class Precision(NamedTuple):
    #: Of the layers' products. None: they are not quantised.
    format: Format | None = None
    #: The output layer is quantised too, and the embeddings where it shares them.
    head: bool = False
    #: Modules that are left as they are, in the checkpoint's words: names, globs, or "re:" and an expression.
    spared: tuple[str, ...] = ()
    #: None: the type of the activations.
    kv_dtype: str | None = None
    #: Why the checkpoint's format cannot be priced. It is an error unless another format is asked for.
    unknown: str = ""

    def format_of(self, module: str) -> Format | None:
        return None if self.spared and _is_spared(self.spared, module) else self.format


UNQUANTISED = Precision()


@lru_cache(maxsize=16)
def _sorted_patterns(spared: tuple[str, ...]) -> tuple[frozenset[str], list[str], list[re.Pattern[str]]]:
    """Plain names, globs and expressions. A multimodal checkpoint has its text model under a prefix."""
    names = [re.sub(r"(model\.)?language_model\.(model\.)?", "model.", name) for name in spared]
    names = [name.replace("backbone.", "model.") for name in names]
    names = [re.sub(r"\b(block_sparse_moe|feed_forward)\b", "mlp", name) for name in names]
    plain = [name for name in names if not name.startswith("re:")]
    return (
        frozenset(plain),
        [name for name in plain if "*" in name],
        [re.compile(name[3:]) for name in names if name.startswith("re:")],
    )


@lru_cache(maxsize=1 << 14)
def _dotted_runs(module: str) -> frozenset[str]:
    parts = module.split(".")
    return frozenset(".".join(parts[a:b]) for a in range(len(parts)) for b in range(a + 1, len(parts) + 1))


def _is_spared(spared: tuple[str, ...], module: str) -> bool:
    names, globs, expressions = _sorted_patterns(spared)
    return (
        not names.isdisjoint(_dotted_runs(module))
        or any(fnmatchcase(module, glob) or fnmatchcase(module, f"{glob}.*") for glob in globs)
        or any(expression.match(module) for expression in expressions)
    )


def integer_weights(stored: Precision, bits: int | None, block_size: int | None) -> Precision:
    """`weight_bits` and `block_size`: the checkpoint's own format, but for what is given."""
    if bits not in (None, 16, 8, 4):
        raise OptionError(f"Weights can have 16, 8 or 4 bits, not {bits!r}.")
    if block_size is not None and not _is_block_size(block_size):
        raise OptionError(f"block_size must be a power of two from 16 on, not {block_size!r}.")
    form = stored.format
    if bits == 16:
        return Precision(kv_dtype=stored.kv_dtype)
    if bits is not None and (form is None or form.bits != bits):
        quantised = form is not None or bool(stored.unknown)
        form = FORMATS[f"int{bits}-weights"]._replace(group=_WIDE_BLOCK if quantised else _BLOCK)
        # transformers' quantisers leave the output layer alone, and onnxruntime's does not.
        stored = stored._replace(head=stored.head or not quantised, unknown="")
    if form and block_size:
        form = form._replace(group=int(block_size))
    return stored._replace(format=form)


def _is_block_size(size: object) -> bool:
    return isinstance(size, Integral) and 16 <= int(size) <= 2**20 and int(size).bit_count() == 1


def read_checkpoint(settings: Fields, is_mlx: bool = False) -> Precision:
    """From a `quantization_config`, or from what one of the quantisers writes beside the config."""
    if not settings:
        return UNQUANTISED
    spared = _spared(settings)
    kv_dtype = _kv_dtype(settings)
    try:
        form = _format(settings)
    except _Unknown as cause:
        return Precision(None, False, spared, kv_dtype, f"{settings.place} {cause}")
    lists_head = settings.word("quant_method") == "compressed-tensors" and "ignore" in settings
    head = is_mlx or settings.flag("lm_head") or (lists_head and not _is_spared(spared, "lm_head"))
    return Precision(form, head, spared, kv_dtype)


class _Unknown(Exception):
    pass


def _spared(settings: Fields) -> tuple[str, ...]:
    keys = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
    spared = tuple(map(str, settings.items(*keys) or ()))
    if len(spared) > _MOST_PATTERNS or any(len(name) > _LONGEST_PATTERN for name in spared):
        raise settings.error(
            keys[0], f"the limits are {_MOST_PATTERNS:,} names of {_LONGEST_PATTERN} letters"
        )
    for name in spared:
        # A repeated group can take a time exponential in the name's length.
        if name.startswith("re:") and (re.search(r"\)[*+{]", name) or len(re.findall(r"[*+{]", name)) > 5):
            raise settings.error(keys[0], f"{name!r} repeats a group, or more than five things. Simplify it")
    try:
        _sorted_patterns(spared)
    except re.error as error:
        raise settings.error(keys[0], f"{error.pattern!r} is no regular expression ({error})") from error
    return spared


def _kv_dtype(settings: Fields) -> str | None:
    key = "kv_cache_scheme"
    scheme = settings.get(key, "kv_cache_quant_algo")
    if isinstance(scheme, dict):
        inner = settings.inner(key, "kv_cache_quant_algo")
        scheme = f"{'fp' if inner.word('type') == 'float' else 'int'}{inner.size('num_bits')}"
    if not scheme or str(scheme).lower() == "none":
        return None
    return settings.choice(key, scheme, {"fp8": FLOAT8, "int8": "int8", "nvfp4": FLOAT4, "fp4": FLOAT4})


#: By `quant_method`, or by ModelOpt's `quant_algo`.
_NAMED = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "fp8_per_channel_per_token", "fp8_pb_wo"), FORMATS["fp8"]),
    **dict.fromkeys(
        ("int8", "w8a8_int8", "w8a8_sq_per_channel", "w8a8_sq_per_tensor_plugin"), FORMATS["int8"]
    ),
    **dict.fromkeys(("nvfp4", "nvfp4_awq"), FORMATS["nvfp4"]),
    **dict.fromkeys(("w4a16", "w4a16_awq", "w4a16_gptq"), FORMATS["int4-weights"]),
    **dict.fromkeys(("w8a16", "eetq"), FORMATS["int8-weights"]._replace(group=None)),
    "mxfp4": FORMATS["mxfp4"],
}


def _format(settings: Fields) -> Format | None:
    groups = settings.inner("config_groups")
    method = settings.word("quant_algo", "quant_method")
    if method in _NAMED:
        form = _NAMED[method]
        return form._replace(group=_group(settings, form.group)) if form.weights == "int4" else form
    if groups:
        forms = {_group_format(groups.inner(name)) for name in groups}
        if len(forms) > 1:
            raise _Unknown("has config_groups of several formats")
        return forms.pop()
    if settings.flag("load_in_4bit") or settings.flag("load_in_8bit"):
        is_4 = settings.flag("load_in_4bit")
        return FORMATS["int4-weights"]._replace(group=64) if is_4 else _NAMED["w8a16"]
    if bits := settings.count("bits", "w_bit"):
        return _integers(bits, _group(settings, _WIDE_BLOCK))
    if _kv_dtype(settings) and method in ("", "compressed-tensors", "modelopt"):
        return None
    raise _Unknown(f"has the unknown method {method!r}" if method else "names no bits")


def _group(settings: Fields, usual: int | None) -> int | None:
    """GPTQ writes -1 for a scale an output."""
    size = settings.get("group_size", "q_group_size")
    return usual if size is None else size if _is_block_size(size) else None


def _integers(bits: int, group: int | None) -> Format:
    if bits not in (4, 8):
        raise _Unknown(f"has weights of {bits} bits")
    return FORMATS[f"int{bits}-weights"]._replace(group=group)


def _group_format(group: Fields) -> Format:
    """One of compressed-tensors' groups."""
    weights, activations = group.inner("weights"), group.inner("input_activations")
    bits, size = weights.size("num_bits"), _group(weights, None)
    if weights.word("type") != "float":
        return FORMATS["int8"] if activations and bits == 8 else _integers(bits, size)
    if bits not in (4, 8):
        raise _Unknown(f"has floats of {bits} bits")
    form = FORMATS["fp8" if bits == 8 else "mxfp4" if size == 32 else "nvfp4"]
    return (
        form
        if activations or form.activations is None
        else form._replace(name=f"{form.name}-weights", activations=None)
    )
