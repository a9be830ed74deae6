"""Finding a device by name, alias or path."""

from __future__ import annotations

import os
import re
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from costmodel.common.errors import DeviceError, suggest
from costmodel.common.files import PathLike
from costmodel.hardware.spec import Device, read_spec

if TYPE_CHECKING:
    import pandas as pd

DeviceLike = Device | PathLike

HOST_VARIABLE = "COSTMODEL_HOST_SPEC"

_PACKAGE = Path(__file__).resolve().parent.parent
#: Inside the package in a wheel, beside it in a checkout.
SPECS_FOLDER = (_PACKAGE if (_PACKAGE / "device_specs").is_dir() else _PACKAGE.parent) / "device_specs"

_BRANDS = frozenset({"nvidia", "geforce", "tesla", "amd", "instinct", "intel"})
_LISTED_FACTS = (
    "title",
    "kind",
    "architecture",
    "compute_capability",
    "sms",
    "cores",
    "clock_mhz",
    "memory_gib",
    "memory_bandwidth_gb_s",
    "power_w",
)
_LISTED_PEAKS = ("float32", "tf32", "float16", "bfloat16", "float8", "int8")


def device(name_or_path: DeviceLike) -> Device:
    """A catalog device, the spec in a file, or "host" and "host-gpu" for this machine's calibrations."""
    if isinstance(name_or_path, Device):
        return name_or_path
    if isinstance(name_or_path, os.PathLike):
        return _from_file(name_or_path)
    if not isinstance(name_or_path, str):
        raise DeviceError(f"A device is a catalog name, a spec's path or a Device, not {name_or_path!r:.60}.")
    key = _key(name_or_path)
    if name_or_path.lower().endswith(".toml") or os.path.dirname(name_or_path):
        return _from_file(name_or_path)
    for kind in ("cpu", "gpu"):
        if key == _key(host_name(kind)):
            return _host(kind)
    if name := _names().get(key) or _aliases().get(key):
        return _catalog_device(name)
    if os.path.isfile(name_or_path):
        return read_spec(name_or_path)
    raise DeviceError(
        f"Unknown device {name_or_path!r}. {_nearest(name_or_path)} 'costmodel devices' lists them all."
    )


def devices() -> pd.DataFrame:
    """The catalog, a row a device. A peak is missing where the spec lists none."""
    import pandas as pd

    rows = [
        {"name": spec.name}
        | {fact: getattr(spec, fact) for fact in _LISTED_FACTS}
        | {f"{dtype}_tflops": spec.peak_tflops.get(dtype) for dtype in _LISTED_PEAKS}
        | {"fitted": spec.fitted is not None}
        for spec in catalog()
    ]
    return (
        pd.DataFrame(rows)
        .astype({"sms": "Int64", "cores": "Int64"})
        .set_index("name", drop=False)
        .rename_axis(None)
    )


def catalog() -> list[Device]:
    """Every shipped device, by name."""
    return [_catalog_device(name) for name in _names().values()]


def spec_path(name: str) -> Path:
    """Where the catalog keeps the device of exactly this name."""
    return SPECS_FOLDER / f"{name}.toml"


def host_name(kind: str = "cpu") -> str:
    """The name of this machine's saved calibration of its "cpu" or its "gpu"."""
    return "host" if kind == "cpu" else f"host-{kind}"


def host_spec_path(kind: str = "cpu") -> Path:
    """Where `costmodel calibrate` saves it. A GPU's lies beside the CPU's."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "costmodel")
    path = Path(os.environ.get(HOST_VARIABLE) or folder / "host.toml")
    return path if kind == "cpu" else path.parent / f"{path.stem}-{kind}{path.suffix}"


def _host(kind: str) -> Device:
    path = host_spec_path(kind)
    if not os.path.isfile(path):
        command = "costmodel calibrate" if kind == "cpu" else "costmodel calibrate --device cuda"
        raise DeviceError(
            f"The device {host_name(kind)!r} is this machine's saved calibration, and there is none at "
            f"{path}. Run {command!r}, or give the path of a spec."
        )
    return read_spec(path)


def _from_file(path: PathLike) -> Device:
    if not os.path.exists(path):
        raise DeviceError(f"There is no device spec at {path}. Give an existing file or a catalog name.")
    return read_spec(path)


def _key(name: str) -> str:
    """Without letter case, separators and brands: "NVIDIA GeForce RTX 4090" meets "rtx-4090"."""
    return "".join(word for word in re.split(r"[\s_()-]+", name.casefold()) if word not in _BRANDS)


@cache
def _catalog_device(name: str) -> Device:
    return read_spec(spec_path(name))


@cache
def _names() -> dict[str, str]:
    return {_key(name): name for name in sorted(path.stem for path in SPECS_FOLDER.glob("*.toml"))}


@cache
def _aliases() -> dict[str, str]:
    return {
        _key(alias): spec.name for spec in catalog() for alias in (spec.title or spec.name, *spec.aliases)
    }


def _nearest(text: str) -> str:
    """Near aliases count too, so that "h10" leads to "h100-sxm"."""
    known = _aliases() | _names()
    near = dict.fromkeys(known[key] for key in get_close_matches(_key(text), known, n=6))
    if not near:
        return suggest(text, _names().values())
    return f"Did you mean {' or '.join(map(repr, list(near)[:3]))}?"
