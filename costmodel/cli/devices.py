"""The commands on device specs: `costmodel devices`, `calibrate`, `fit` and `fit-catalog`."""

import json
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from costmodel.cli.common import AsJson, DeviceName, then_saved

if TYPE_CHECKING:
    from costmodel.hardware.spec import Device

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


def devices_command(
    name: Annotated[str | None, typer.Argument(help="A catalog name, a spec file, or 'host'.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the catalog, or print one device as a spec that can be saved and edited."""
    from costmodel.hardware.catalog import device, devices

    if name is not None:
        spec = device(name)
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(encoding="utf-8")  # as TOML must be, once it is redirected to a file
        print(json.dumps(spec.to_dict(), indent=2) if as_json else spec.to_toml().rstrip())
    elif as_json:
        print(devices().to_json(orient="records", indent=2))
    else:
        print(_catalog_text(devices()))


def _catalog_text(catalog: Any) -> str:
    table = catalog.sort_values("kind", ascending=False, kind="stable")[list(_HEADINGS)]
    width = table["name"].str.len().max()
    text = table.rename(columns=_HEADINGS | {"name": "name".ljust(width)}).to_string(
        index=False,
        na_rep="-",
        float_format="{:.4g}".format,
        formatters={"name".ljust(width): f"{{:{width}}}".format},
    )
    return f"{text}\n\nPeaks are dense TFLOP/s. 'costmodel devices NAME' prints a whole spec."


def calibrate_command(
    threads: Annotated[int, typer.Option(help="CPU threads; the default of estimates with this spec.")] = 1,
    device: Annotated[str, typer.Option("--device", "-d", help="cpu, or cuda through PyTorch.")] = "cpu",
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write the spec here.")] = None,
    budget_s: Annotated[float, typer.Option("--budget-s", "--budget", help="Seconds to spend.")] = 80.0,
    name: Annotated[str, typer.Option(help="The device's name in estimates.")] = "host",
    save: Annotated[bool, typer.Option(help="Keep the spec as the device 'host'.")] = True,
    as_json: AsJson = False,
) -> None:
    """Time synthetic kernels on this machine, and write a spec fitted to them."""
    from rich.console import Console
    from rich.progress import Progress

    from costmodel.calibration.api import calibrate
    from costmodel.hardware.catalog import host_name, host_spec_path

    # Redrawing takes a core from the probes, so it is rare.
    bar = Progress(console=Console(stderr=True), refresh_per_second=1, transient=True)
    with warnings.catch_warnings(record=True) as doubts, bar:
        warnings.simplefilter("always")
        task = bar.add_task("Starting", total=1.0)

        def show(share: float, doing: str) -> None:
            bar.update(task, completed=share, description=doing)

        spec = calibrate(threads, device=device, budget_s=budget_s, name=name, save=save, progress=show)
    for doubt in doubts:
        typer.echo(f"Warning: {doubt.message}", err=True)
    with then_saved({str(output) if output else None: spec.save}):
        if save:
            typer.echo(
                f"Saved as {host_spec_path(spec.kind)}; use --device {host_name(spec.kind)}.", err=True
            )
        typer.echo(json.dumps(spec.to_dict(), indent=2) if as_json else _calibration_text(spec))


def _calibration_text(spec: "Device") -> str:
    from costmodel.hardware.cpu_fit import CpuFit

    fit = spec.fitted
    if not isinstance(fit, CpuFit):
        return spec.to_toml()
    worst = sorted(fit.residuals, key=fit.residuals.__getitem__, reverse=True)
    low, high = fit.interval or (1, 1)
    return "\n".join(
        [
            f"{fit.cpu}: {spec.cores} cores, {spec.vector_bits}-bit vectors",
            f"Runtime    {fit.runtime}, {fit.threads} thread(s)",
            f"Rates      {1e3 * spec.peak_tflops['float32']:.0f} GFLOP/s, "
            f"{spec.memory_bandwidth_gb_s:.1f} GB/s",
            f"Noise      {fit.noise:.1%}; {fit.disturbed_share:.0%} of rounds were disturbed",
            f"Residuals  {', '.join(f'{family} {fit.residuals[family]:.0%}' for family in worst)}",
            f"Interval   {low:.2f} to {high:.2f} times the estimate",
        ]
    )


def fit_command(
    tables: Annotated[list[Path], typer.Argument(help="CSV files of kernel timings; see docs/gpu.md.")],
    device: DeviceName,
    output: Annotated[Path, typer.Option("--output", "-o", help="Write the fitted spec here.")],
) -> None:
    """Fit a GPU's spec to your own kernel timings."""
    from costmodel.calibration.gpu import fit_card
    from costmodel.hardware.gpu_fit import GpuFit

    spec = fit_card(device, tables, data=", ".join(table.name for table in tables))
    assert isinstance(spec.fitted, GpuFit)
    typer.echo(f"Wrote {spec.save(output)}. Median error on these timings: {spec.fitted.median_error:.1%}.")


def fit_catalog_command(
    data: Annotated[Path, typer.Argument(help="The folder that holds measurements/ and graphs/.")],
    specs: Annotated[Path, typer.Option(help="The folder of specs to rewrite.")] = Path("device_specs"),
) -> None:
    """Fit the GPU defaults and the catalog's cards to the public measurements. Takes ten minutes."""
    from costmodel.calibration.gpu.catalog_fit import fit_catalog

    for path in fit_catalog(data, specs):
        typer.echo(f"Wrote {path}")
