"""A device: its datasheet facts, where they come from, and the values fitted to it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from costmodel.common.errors import DeviceError, suggest
from costmodel.common.files import PathLike, write_text
from costmodel.common.rendering import Displayed
from costmodel.hardware import peaks
from costmodel.hardware.cpu_fit import CpuFit
from costmodel.hardware.gpu_fit import GpuFit
from costmodel.hardware.link_fit import LinkFit
from costmodel.hardware.refinement import Refinement
from costmodel.hardware.spec_file import describe, read_toml

FORMAT = 1
#: About what the catalog's NVIDIA cards offer. Inline error correction keeps a sixteenth.
_USUALLY_USABLE, _USABLE_WITH_INLINE_ECC = 0.99, 0.92

_ACCELERATOR_KEYS = ("array", "arrays", "dataflow", "vector_tflops", "on_chip_mib", "launch_us", "operators")
_FITS: dict[str, type[CpuFit | GpuFit]] = {"cpu": CpuFit, "gpu": GpuFit}


def _folded(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _positive(value: Any) -> float:
    # The bounds keep every product and quotient of a rate finite and above zero.
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-30 <= value <= 1e30:
        raise ValueError(f"expected a positive, finite number, not {value!r:.60}.")
    return float(value)


def _hyphenated(value: Any) -> Any:
    return re.sub("[_ ]", "-", _folded(value)) if isinstance(value, str) else value


def _rows_and_columns(value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"expected rows and columns, such as [32, 64], not {value!r:.60}.")
    return value


Positive = Annotated[float, BeforeValidator(_positive)]
Count = Annotated[int, Field(gt=0, le=10**9, strict=True)]
Word = Annotated[str, BeforeValidator(_folded)]
Dataflow = Annotated[Literal["weight-stationary", "output-stationary"], BeforeValidator(_hyphenated)]


class Source(BaseModel):
    """A document that some of the datasheet figures were checked against."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    title: str
    url: str | None = None
    #: Keys of the spec, or of its `[peak_tflops]`.
    figures: tuple[str, ...] = ()


class Device(BaseModel, Displayed):
    """Immutable and hashable. docs/devices.md describes every field."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    name: Annotated[str, Field(min_length=1)]
    title: str | None = None
    aliases: tuple[str, ...] = ()
    kind: Annotated[Literal["cpu", "gpu", "accelerator"], BeforeValidator(_folded)]
    architecture: Word | None = None
    compute_capability: Word | None = None
    sms: Count | None = None
    cores: Count | None = None
    clock_mhz: Positive | None = None
    vector_bits: Count | None = None
    isa: tuple[Word, ...] = ()
    l1_kib: Positive | None = None
    #: A GPU's is shared; a CPU's is that of one core.
    l2_mib: Positive | None = None
    l3_mib: Positive | None = None
    memory_gib: Positive | None = None
    #: The part of `memory_gib` that the driver offers to programs. None: what is usual for such a device.
    usable_memory_share: Annotated[float, Field(gt=0, le=1)] | None = None
    memory_bandwidth_gb_s: Positive
    #: Each way. None: the device shares the host's memory.
    host_link_gb_s: Positive | None = None
    #: Each way, over all the links that lead straight to other cards, such as NVLink. None: the host link.
    link_gb_s: Positive | None = None
    #: How many cards those links join. None: all of a node.
    link_devices: Annotated[int, Field(ge=2, le=10**9, strict=True)] | None = None
    #: They lead to one peer each, and not to a switch, so a smaller group has a smaller share of them.
    link_mesh: bool | None = None
    power_w: Positive | None = None
    #: A GPU whose error correction shares the memory's bandwidth, as with GDDR and unlike HBM.
    inline_ecc: bool | None = None
    #: A GPU that runs above `clock_mhz` while its power allows, as GeForce cards do.
    boosts_past_clock: bool | None = None
    #: The rows and columns of an accelerator's multiply-add array, and how many it has. None: one.
    array: Annotated[tuple[Count, Count], BeforeValidator(_rows_and_columns)] | None = None
    arrays: Count | None = None
    #: None: weight-stationary.
    dataflow: Dataflow | None = None
    #: An accelerator's rate for all that is no product. None: the peak of the type.
    vector_tflops: Positive | None = None
    on_chip_mib: Positive | None = None
    launch_us: Annotated[float, Field(ge=0, le=1e30, strict=True)] | None = None
    #: None: all.
    operators: tuple[Annotated[str, AfterValidator(str.strip)], ...] | None = None
    overlap: Annotated[float, Field(ge=0, le=1, strict=True)] = 1.0
    notes: str | None = None
    peak_tflops: Mapping[str, Positive]
    sources: tuple[Source, ...] = ()
    fitted_links: LinkFit | None = None
    fitted: CpuFit | GpuFit | None = None
    refined: Refinement | None = None

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise DeviceError(describe(error, Device)) from None

    @model_validator(mode="before")
    @classmethod
    def _check_format(cls, fields: Any) -> Any:
        """First of all, because a newer format's keys would otherwise be reported as misspelt."""
        found = fields.get("format") if isinstance(fields, dict) else None
        if isinstance(found, int) and found > FORMAT:
            raise ValueError(f"It has format {found}, and this version reads {FORMAT}. Upgrade costmodel.")
        return fields

    @field_validator("compute_capability", mode="before")
    @classmethod
    def _check_capability(cls, value: Any) -> Any:
        text = str(float(value)) if type(value) in (int, float) and abs(value) < 100 else _folded(value)
        if text is not None and not re.fullmatch(r"\d{1,2}\.\d|gfx\w+", str(text)):
            raise ValueError(f'expected a version such as "8.6" or a target such as "gfx90a", not {value!r}.')
        return text

    @field_validator("peak_tflops")
    @classmethod
    def _check_peaks(cls, rates: Mapping[str, float]) -> Mapping[str, float]:
        named: dict[str, float] = {}
        for key, rate in rates.items():
            name = peaks.SPELLINGS.get(_folded(key), _folded(key))
            if name not in peaks.PEAK_NAMES:
                raise ValueError(f"unknown dtype {key!r}. {suggest(key, peaks.PEAK_NAMES)}")
            if named.setdefault(name, rate) != rate:
                raise ValueError(f"{name} is given twice; keep one.")
        if not named:
            raise ValueError("give at least one rate, such as float32 = 2.0.")
        return named

    @field_validator("fitted", mode="wrap")
    @classmethod
    def _fit_of_its_kind(cls, value: Any, _: Any, info: ValidationInfo) -> CpuFit | GpuFit | None:
        if value is None or "kind" not in info.data:
            return None
        if (fit := _FITS.get(info.data["kind"])) is None:
            raise ValueError('only a "cpu" or a "gpu" has fitted values; remove the table.')
        try:
            return fit.model_validate(value)
        except ValidationError as error:
            raise ValueError(describe(error, fit)) from None

    @model_validator(mode="after")
    def _check_cuda_card(self) -> Self:
        if self.cuda_capability and "float32" not in self.peak_tflops:
            raise ValueError("A card with a compute capability needs float32 in [peak_tflops]; add it.")
        return self

    @model_validator(mode="after")
    def _check_accelerator(self) -> Self:
        for key in _ACCELERATOR_KEYS if self.kind != "accelerator" else ():
            if getattr(self, key) is not None:
                raise ValueError(
                    f'Only kind = "accelerator" has {key!r}; remove the key, or change the kind.'
                )
        if self.operators == ():
            raise ValueError("'operators' is empty, so nothing could run. Leave it out to allow them all.")
        return self

    def __hash__(self) -> int:
        swept = (self.memory_bandwidth_gb_s, self.on_chip_mib, self.launch_us, self.array)
        return hash((self.name, *swept, frozenset(self.peak_tflops.items())))

    @property
    def array_tflops(self) -> float | None:
        """What the arrays reach with a multiply-add a cell and cycle. None without an array or a clock."""
        return self._array_rate() * 2e-6 if self.array and self.clock_mhz else None

    def _array_rate(self, clocked: bool = True) -> float:
        return prod(self.array or ()) * (self.arrays or 1) * (self.clock_mhz or 1 if clocked else 1)

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory_gib is None else round(self.memory_gib * 2**30)

    @property
    def usable_memory_bytes(self) -> int | None:
        if self.memory_gib is None:
            return None
        share = self.usable_memory_share
        # A size that is not whole was read from the driver, as `calibrate` does.
        if share is None and self.cuda_capability and self.memory_gib.is_integer():
            share = _USABLE_WITH_INLINE_ECC if self.inline_ecc else _USUALLY_USABLE
        return round(self.memory_gib * 2**30 * (share or 1.0))

    @property
    def bandwidth_bytes_s(self) -> float:
        return self.memory_bandwidth_gb_s * 1e9

    @property
    def cuda_capability(self) -> tuple[int, int] | None:
        """(major, minor) of an NVIDIA card; None for any other device."""
        major, dot, minor = (self.compute_capability or "").partition(".")
        return (int(major), int(minor)) if dot else None

    @property
    def has_tensor_cores(self) -> bool:
        return peaks.has_tensor_cores(self)

    def peak(self, dtype: str, matrix: bool) -> peaks.Peak:
        """The rate that matrix or vector arithmetic in `dtype` really has here, after any fall-back."""
        return peaks.peak(self, dtype, matrix)

    def replace(self, **changes: Any) -> Device:
        """A validated copy with some fields changed. Peaks that are not given follow the arrays."""
        other = Device(**{**dict(self), **changes})
        if not (self.array and other.array) or "peak_tflops" in changes:
            return other
        clocked = bool(self.clock_mhz and other.clock_mhz)
        scale = other._array_rate(clocked) / self._array_rate(clocked)
        return other.replace(peak_tflops={dtype: rate * scale for dtype, rate in self.peak_tflops.items()})

    def datasheet(self) -> Device:
        """The same device without its own fitted values."""
        return self.replace(fitted=None, fitted_links=None, refined=None)

    def to_dict(self) -> dict[str, Any]:
        """The spec as its file holds it."""
        fields = self.model_dump(mode="json", exclude_none=True, exclude={"fitted"})
        if self.fitted is not None:
            fields["fitted"] = self.fitted.model_dump(mode="json", exclude_none=True)
        return {key: value for key, value in fields.items() if value != []}

    def to_toml(self) -> str:
        return tomli_w.dumps(self.to_dict())

    def save(self, path: PathLike) -> Path:
        """Write the spec. `costmodel.device(path)` reads back an equal Device."""
        return write_text(path, self.to_toml())


def read_spec(path: PathLike) -> Device:
    fields = read_toml(path)
    if "format" not in fields:
        raise DeviceError(f"{path}: The key 'format' is missing; start the spec with format = {FORMAT}.")
    try:
        return Device(**fields)
    except DeviceError as error:
        raise DeviceError(f"{path}: {error}") from None
