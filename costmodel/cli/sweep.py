"""`costmodel sweep`."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Annotated, Any

import typer

from costmodel.cli import common
from costmodel.cli.parallel_flags import Layouts, with_parallel_flags
from costmodel.cli.training_flags import with_training_flags
from costmodel.common.errors import CostModelError, OptionError
from costmodel.common.json_tables import to_records
from costmodel.common.names import UniqueNames

if TYPE_CHECKING:
    import pandas as pd

    from costmodel.hardware.cluster import UniformCluster

_INTERRUPTED = 130

Many = list[str] | None
Jobs = Annotated[int, typer.Option("--jobs", "-j", min=1, help="Processes to estimate in.")]
Scheduler = Annotated[str | None, typer.Option(help="A Dask scheduler's address: tcp://host:8786.")]


@with_training_flags(many=True)
@with_parallel_flags
def command(
    models: Annotated[list[str], typer.Argument(help="ONNX files or zoo names.")],
    devices: Annotated[list[str], typer.Option("--device", "-d", help="Catalog names or spec files: l4,t4.")],
    fallback: common.Fallback = None,
    place: common.Place = None,
    batch: Annotated[Many, typer.Option(help="Batch sizes: 1,8,64.")] = None,
    dims: Annotated[Many, typer.Option("--dim", help="A dimension's sizes: seq=128,512.")] = None,
    shapes: Annotated[
        Many, typer.Option("--shape", help="A tensor's shapes: x=1x3x224x224,1x3x320x320.")
    ] = None,
    values: common.Values = None,
    dtype: Annotated[
        Many, typer.Option(help="Precisions: float16,int8. 'stored' is the model's own.")
    ] = None,
    weight_dtype: Annotated[Many, typer.Option(help="Weight-only quantisations: stored,int4.")] = None,
    runtime: Annotated[Many, typer.Option(help="Runtimes: pytorch,tensorrt.")] = None,
    cuda_graph: common.CudaGraph = None,
    host_cpu: Annotated[Many, typer.Option(help="The CPUs that launch kernels: epyc-7742,0.5.")] = None,
    threads: Annotated[Many, typer.Option(help="CPU threads: 1,4.")] = None,
    layout: Annotated[Many, typer.Option(help="channels_first,channels_last.")] = None,
    include_transfers: Annotated[
        bool, typer.Option("--include-transfers", help="Count copying inputs and outputs.")
    ] = False,
    spec: Annotated[
        Many, typer.Option(help="A spec key's values: memory_bandwidth_gb_s=10,20 or array=16x16,32x32.")
    ] = None,
    prices: Annotated[Many, typer.Option("--price", help="A device's cost an hour: l4=0.80.")] = None,
    pareto: Annotated[bool, typer.Option("--pareto", help="Print only the Pareto front.")] = False,
    jobs: Jobs = 1,
    scheduler: Scheduler = None,
    as_json: common.AsJson = False,
    reports: common.Reports = None,
    training: Any = None,
    layouts: Layouts | None = None,
) -> None:
    """Estimate every combination of models, devices and settings. Commas or repeats make a list."""
    from costmodel.planning.sweeping import sweep
    from costmodel.reports.text.sweep import failures, sweep_text

    settings = {
        "batch": [common.whole_number("--batch", text) for text in common.items("--batch", batch)],
        "dtype": parse_precisions("--dtype", dtype),
        "weight_dtype": parse_precisions("--weight-dtype", weight_dtype),
        "runtime": common.items("--runtime", runtime),
        "host_cpu": [common.name_or_number(text) for text in common.items("--host-cpu", host_cpu)],
        "threads": [common.whole_number("--threads", text) for text in common.items("--threads", threads)],
        "layout": common.items("--layout", layout),
        "dims": _named("--dim", dims, _sizes),
        "shapes": _named("--shape", shapes, _shapes),
        "spec": _named("--spec", spec, _spec_values),
        "values": common.binding_options(None, None, None, values)["values"],
        "include_transfers": include_transfers,
        "training": training,
    }
    options: dict[str, Any] = {name: given for name, given in settings.items() if given}
    options["cuda_graph"] = cuda_graph
    specs = [
        part
        for text in devices
        for part in ([text] if os.path.isfile(text) else common.items("--device", [text]))
    ]
    if fallback or place:
        boards = [common.with_fallback(name, fallback, place) for name in specs]
        specs, options["placement"] = [board["device"] for board in boards], boards[0]["placement"]
    clusters = _clusters(specs, layouts) if layouts else {}
    if layouts:
        options["parallel"] = layouts.choices
    hourly = parse_prices(prices)
    with executor_of(jobs, scheduler) as executor, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Interrupted")
        table = sweep(models, clusters or specs, prices=hourly, executor=executor, **options)
    if layouts:
        # Each layout is meant for the clusters of its own size.
        counts = {str(choice): choice.devices for choice in layouts.choices}
        pairs = zip(table["device"], table["parallel"], strict=True)
        table = table[[clusters[label].count == counts[text] for label, text in pairs]].reset_index(drop=True)
    with common.then_written(table, reports):
        shown = table[table["pareto"]] if pareto else table
        if shown.empty and not as_json and table["latency_s"].notna().any():
            print("No point is on the Pareto front: none fits, runs and is mostly accurate. All of them:\n")
            shown = table
        print(_json(shown) if as_json else sweep_text(shown))
        for line in failures(table):
            typer.echo(line, err=True)
    if table.attrs["interrupted"]:
        typer.echo(f"Interrupted: these are the {len(table)} points that had finished.", err=True)
        raise typer.Exit(_INTERRUPTED)
    if table["error"].notna().all():
        raise CostModelError(f"Every point failed. The first: {table['error'].iloc[0]}")


def _clusters(specs: list[str], layouts: Layouts) -> dict[str, UniformCluster]:
    counts, labels = sorted({choice.devices for choice in layouts.choices}), UniqueNames()
    clusters = [layouts.cluster(spec, count) for spec in specs for count in counts]
    return {labels.claim(cluster.title): cluster for cluster in clusters}


def parse_prices(texts: Many) -> dict[str, float] | None:
    # A comma parts two prices only where a name follows it, so that 0,80 is refused and not cut short.
    pairs = [pair.strip() for text in texts or () for pair in re.split(r"[,;\n](?=[^,;=\n]+=)", text)]
    prices = {}
    for name, price in common.assignments("--price", pairs).items():
        try:
            prices[name] = float(price)
        except ValueError:
            raise OptionError(f"--price needs a number such as 0.80, not {price!r}.") from None
    return prices or None


def parse_precisions(flag: str, texts: Many) -> list[str | None]:
    return [None if name.lower() in ("stored", "none") else name for name in common.items(flag, texts)]


def _sizes(text: str) -> list[int]:
    return [common.whole_number("--dim", size) for size in common.items("--dim", [text])]


def _spec_values(text: str) -> list[Any]:
    return [_spec_value(item) for item in common.items("--spec", [text])]


def _spec_value(text: str) -> Any:
    if re.fullmatch(r"\d+x\d+", text, re.IGNORECASE):
        return common.parse_shape(text)
    return common.whole_number("--spec", text) if text.isdecimal() else common.name_or_number(text)


def _shapes(text: str) -> list[tuple[int, ...]]:
    """Without an x, the commas part one shape's sizes, as in `estimate`."""
    return [
        common.parse_shape(shape)
        for shape in (common.items("--shape", [text]) if "x" in text.lower() else [text])
    ]


def _named(flag: str, texts: Many, parse: Callable[[str], list[Any]]) -> dict[str, list[Any]]:
    choices: dict[str, list[Any]] = {}
    for text in texts or ():
        ((name, listed),) = common.assignments(flag, [text]).items()
        choices.setdefault(name, []).extend(parse(listed))
    return choices


def executor_of(jobs: int, scheduler: str | None) -> AbstractContextManager[Executor | None]:
    from costmodel.planning.executors import dask_cluster, local_processes

    if scheduler is not None and jobs > 1:
        raise OptionError("Give --jobs or --scheduler, not both: a Dask cluster has its own workers.")
    if scheduler is not None:
        return dask_cluster(scheduler)
    return local_processes(jobs) if jobs > 1 else nullcontext()


def _json(table: pd.DataFrame) -> str:
    # pandas' own JSON rounds, and would lose a short latency's digits.
    return json.dumps(to_records(table))
