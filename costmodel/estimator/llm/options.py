"""The options of a language model, checked, and what those that are left out mean."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any, cast

from costmodel.common.errors import OptionError, suggest
from costmodel.estimator.layout import Layout, layout_of
from costmodel.estimator.options import Options
from costmodel.hardware.cluster import Cluster, UniformCluster
from costmodel.hardware.parallel import Parallel
from costmodel.hardware.spec import Device
from costmodel.zoo.architecture import Decoder
from costmodel.zoo.language_model import FLOAT_TYPES
from costmodel.zoo.quantization import Precision

#: Options of `estimate` that a language model's own arguments stand in for.
_REPLACED = {
    **dict.fromkeys(("dims", "shapes", "values"), "prompt and generate"),
    **dict.fromkeys(("placement", "outputs", "edits"), "parallel"),
}
#: The quantisation that a `dtype` and a `weight_dtype` spell out.
_SPELT_OUT = {
    ("float8", None): "fp8",
    ("float8", "float8"): "fp8",
    ("int8", None): "int8",
    ("int8", "int8"): "int8",
    (None, "float8"): "fp8-weights",
    (None, "int8"): "int8-weights",
    (None, "int4"): "int4-weights",
    (None, "float4"): "mxfp4",
}


class LlmOptions(Options, total=False):
    """docs/language-models.md describes those that `estimate` lacks."""

    quantization: str | None
    kv_dtype: str | None
    price: float | None
    memory_share: float | None
    max_batched_tokens: int | None


def engine_options(given: Mapping[str, Any]) -> Options:
    """Those of `given` that `estimate` takes."""
    for name in given.keys() - LlmOptions.__annotations__.keys():
        raise OptionError(f"Unknown option {name!r}. {suggest(name, LlmOptions.__annotations__)}")
    own = LlmOptions.__annotations__.keys() - Options.__annotations__.keys()
    options = cast(Options, {name: value for name, value in given.items() if name not in own})
    for option, replacement in _REPLACED.items():
        if given.get(option):
            raise OptionError(f"A language model takes {replacement} in place of {option}.")
    if given.get("training"):
        raise OptionError(
            "Generating text trains nothing. Give training= to estimate(zoo.causal_lm(config))."
        )
    return options


def serving_layout(target: Device | Cluster, parallel: Parallel | None) -> Layout:
    if isinstance(target, Cluster) and not isinstance(target, UniformCluster):
        raise OptionError("A language model needs identical devices: give one, or Cluster.of(device, count).")
    layout = layout_of(target, parallel or (None if isinstance(target, Cluster) else Parallel()), False)
    assert layout
    if unused := sorted(layout.parallel.chosen().keys() - {"dp", "tp", "pp", "ep"}):
        raise OptionError(f"Serving takes dp, tp, pp and ep, and has no use for {', '.join(unused)}.")
    if layout.parallel.ep > layout.parallel.tp:
        raise OptionError(
            f"ep={layout.parallel.ep} spreads the experts over the tp cards, so give tp as large."
        )
    return layout


def quantization_of(named: str | None, dtype: str | None, weight_dtype: str | None) -> str | None:
    """`quantization` is short for a `dtype` and a `weight_dtype`. Those that are given must agree with it."""
    narrow = (None if dtype in FLOAT_TYPES else dtype, None if weight_dtype in FLOAT_TYPES else weight_dtype)
    given = " and ".join(f"{k}={v!r}" for k, v in {"dtype": dtype, "weight_dtype": weight_dtype}.items() if v)
    if any(narrow) and narrow not in _SPELT_OUT:
        raise OptionError(f"A language model cannot have {given}. Give a float dtype, or a quantization.")
    spelt = _SPELT_OUT.get(narrow) or ("none" if weight_dtype else None)
    if named is None:
        return spelt
    name = str(named).strip().lower()
    rounds = name in ("fp8", "int8", "nvfp4")
    is_part = rounds and not dtype and spelt in (f"{name}-weights", "mxfp4" * (name == "nvfp4"))
    if not (spelt == name or is_part or (spelt is None and not (rounds and dtype))):
        raise OptionError(f"quantization={named!r} contradicts {given}. Drop one.")
    return named


def usual_dtype(model: Decoder, spec: Device, precision: Precision) -> str:
    """The checkpoint's type if the device has it. CPUs multiply quantised weights with float32."""
    if spec.kind == "cpu" and precision.format:
        return "float32"
    native = (name for name in (model.half_dtype, "float16") if spec.peak(name, matrix=True).caveat is None)
    return next(native, "float16")


def amount(name: str, value: object, meaning: str, most: float) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= min(most, 1e100):
        raise OptionError(f"{name} is {meaning}, not {value!r:.60}.")
    return float(value)
