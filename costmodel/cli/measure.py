"""`costmodel measure` and `costmodel profile`."""

from __future__ import annotations

import io
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from zipfile import BadZipFile, ZipFile

import typer

from costmodel.cli import common
from costmodel.common.errors import CostModelError, FileError, LimitError
from costmodel.common.files import read_bytes
from costmodel.common.limits import MAX_MODEL_BYTES

if TYPE_CHECKING:
    from costmodel.profiles.profile import Profile

Inputs = Annotated[
    Path | None, typer.Option("--inputs", help="An .npz file of real inputs by name. Default: random ones.")
]
Runs = Annotated[
    int | None, typer.Option(help="Timed runs. Default: at least 5, and about a second's worth.")
]
Warmup = Annotated[int | None, typer.Option(help="First runs to leave out.")]
Provider = Annotated[str | None, typer.Option(help="onnxruntime's execution provider: cpu, cuda and so on.")]
Span = Annotated[str | None, typer.Option(help="The label that marks each run in a PyTorch trace.")]
Unit = Annotated[str | None, typer.Option(help="s, ms, us or ns, for a CSV that does not say its own.")]


def command(
    model: common.Model,
    batch: common.Batch = None,
    dims: common.Dims = None,
    shapes: common.Shapes = None,
    values: common.Values = None,
    inputs: Inputs = None,
    outputs: Annotated[
        list[str] | None, typer.Option("--output", help="Run only what this tensor needs. Repeatable.")
    ] = None,
    threads: Annotated[int | None, typer.Option(help="CPU threads. Default in onnxruntime: 1.")] = None,
    warmup: Warmup = None,
    runs: Runs = None,
    seed: Annotated[int, typer.Option(help="For the random inputs and weights.")] = 0,
    ranges: Annotated[
        bool, typer.Option("--ranges", help="Also list each float tensor's minimum and maximum.")
    ] = False,
    provider: Provider = None,
    runtime: Annotated[str | None, typer.Option(help="onnxruntime (the default) or pytorch.")] = None,
    device: Annotated[str | None, typer.Option(help="For PyTorch: cpu, cuda or cuda:1.")] = None,
    dtype: Annotated[str | None, typer.Option(help="For PyTorch: the precision to run in.")] = None,
    layout: Annotated[str | None, typer.Option(help="For PyTorch: channels_last.")] = None,
    tables: common.Tables = None,
    ops: common.Ops = None,
    sort: common.Sort = None,
    depth: common.Depth = None,
    top: common.Top = None,
    as_json: common.AsJson = False,
    reports: common.Reports = None,
) -> None:
    """Run a model on this machine and time it, end to end and kernel by kernel."""
    from costmodel.measuring.api import measure

    with warnings_on_stderr():
        profile = measure(
            model,
            **common.binding_options(batch, dims, shapes, values),
            inputs=read_inputs(inputs),
            outputs=outputs or None,
            threads=threads,
            warmup=warmup,
            runs=runs,
            seed=seed,
            ranges=ranges,
            provider=provider,
            runtime=runtime,
            device=device,
            dtype=dtype,
            layout=layout,
        )
    _show(profile, reports, as_json, tables, ops, sort, depth, top)


def read_command(
    file: Annotated[Path, typer.Argument(help="From onnxruntime, trtexec, PyTorch, MACE or rten, or a CSV.")],
    warmup: Warmup = None,
    span: Span = None,
    unit: Unit = None,
    runs: Annotated[
        int | None, typer.Option(help="How many runs a file holds that does not mark them.")
    ] = None,
    tables: common.Tables = None,
    ops: common.Ops = None,
    sort: common.Sort = None,
    depth: common.Depth = None,
    top: common.Top = None,
    as_json: common.AsJson = False,
    reports: common.Reports = None,
) -> None:
    """Show the timings that another tool wrote."""
    from costmodel.profiles.readers import read_profile

    profile = read_profile(file, warmup=warmup, span=span, unit=unit, runs=runs)
    _show(profile, reports, as_json, tables, ops, sort, depth, top)


def _show(profile: Profile, reports: list[str] | None, as_json: bool, *table_options: Any) -> None:
    from costmodel.reports.text.profile import ranges_text

    with common.then_written(profile, reports):
        try:
            text = common.with_tables(profile, as_json, *table_options)
        except CostModelError:
            # A table that fails must not cost the timings.
            print(common.with_tables(profile, as_json, None, None, None, None, None))
            raise
        print(text)
        if profile.ranges is not None and not as_json:
            print(f"\n{ranges_text(profile.ranges)}")


def read_inputs(path: Path | None) -> dict[str, Any] | None:
    import numpy as np

    if path is None:
        return None
    data = read_bytes(path, MAX_MODEL_BYTES)
    try:
        if sum(member.file_size for member in ZipFile(io.BytesIO(data)).infolist()) > MAX_MODEL_BYTES:
            raise LimitError(f"{path} unpacks to more than the limit of {MAX_MODEL_BYTES >> 30} GiB.")
        with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, MemoryError, BadZipFile, zlib.error) as error:
        raise FileError(
            f"Cannot read {path} ({error}). Save the inputs with numpy.savez(path, name=array)."
        ) from error


@contextmanager
def warnings_on_stderr() -> Iterator[None]:
    from costmodel.common.units import printable

    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        finally:
            for message in dict.fromkeys(str(doubt.message) for doubt in doubts):
                typer.echo(f"Warning: {printable(message)}", err=True)
