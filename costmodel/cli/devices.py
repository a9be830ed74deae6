"""`costmodel devices`: the catalog, or one device's spec."""

import json
from typing import Annotated, Any

import typer

from costmodel.cli.common import AsJson

_HEADINGS = {
    "name": "name",
    "kind": "kind",
    "architecture": "architecture",
    "memory_gib": "GiB",
    "memory_bandwidth_gb_s": "GB/s",
    "float32_tflops": "float32",
    "float16_tflops": "float16",
    "int8_tflops": "int8",
}


def command(
    name: Annotated[str | None, typer.Argument(help="A catalog name, a spec file, or 'host'.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the catalog, or print one device as a spec that can be saved and edited."""
    from costmodel.hardware.catalog import device, devices

    if name is not None:
        spec = device(name)
        print(json.dumps(spec.to_dict(), indent=2) if as_json else spec.to_toml().rstrip())
    elif as_json:
        print(devices().to_json(orient="records", indent=2))
    else:
        print(_checked(devices()))


def _checked(catalog: Any) -> str:
    table = catalog.sort_values("kind", ascending=False, kind="stable")[list(_HEADINGS)]
    width = table["name"].str.len().max()
    text = table.rename(columns=_HEADINGS | {"name": "name".ljust(width)}).to_string(
        index=False,
        na_rep="-",
        float_format="{:.4g}".format,
        formatters={"name".ljust(width): f"{{:{width}}}".format},
    )
    return f"{text}\n\nPeaks are dense TFLOP/s. 'costmodel devices NAME' prints a whole spec."
