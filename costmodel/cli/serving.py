"""`costmodel serving`: simulate, plan and stats."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from costmodel.cli import common
from costmodel.cli.flag_groups import Given, with_option_flags
from costmodel.common.errors import OptionError
from costmodel.common.files import write_text

if TYPE_CHECKING:
    from costmodel.serving import ModelConfig, Statistics
    from costmodel.serving.triton.simulation import Workload

app = typer.Typer(help="Latency and throughput under load, and the devices and settings to serve with.")

ModelName = Annotated[str | None, typer.Option("--name", help="Which model, of several in a repository.")]
Version = Annotated[int | None, typer.Option(help="The model's version. Default: the newest.")]
Seed = Annotated[int, typer.Option(help="Seed of the random arrivals.")]
RequestSize = Annotated[int, typer.Option(help="Samples in each request.")]
ExecutionOverhead = Annotated[float, typer.Option(help="The server's own time for each execution.")]
RequestOverhead = Annotated[float, typer.Option(help="Network and protocol time for each request.")]
MinCapability = Annotated[float, typer.Option(help="The server's minimum compute capability.")]
Rate = Annotated[float | None, typer.Option(help="Poisson arrivals, in requests a second.")]
Clients = Annotated[int | None, typer.Option(help="Or so many clients that each wait for an answer.")]
ReplayFile = Annotated[str | None, typer.Option(help="Or the requests in a CSV file with send_s.")]
Duration = Annotated[float, typer.Option(help="How long --rate or --clients lasts.")]
Requests = Annotated[int | None, typer.Option(help="Or how many requests they send.")]
PadTo = Annotated[list[str] | None, typer.Option(help="The lengths to which clients pad: 64,128,256.")]
Gpus = Annotated[int | None, typer.Option(help="How many GPUs the server has.")]
CacheEntries = Annotated[int | None, typer.Option(help="The response cache's size. Default: unbounded.")]
AutoComplete = Annotated[bool, typer.Option(help="Whether the server completes configs.")]
WriteRequests = Annotated[str | None, typer.Option(help="Write each request's record as CSV.")]

_SET_BY_THE_SERVER = ("batch", "cuda_graph", "edits", "include_transfers")


@app.command()
@with_option_flags(without=_SET_BY_THE_SERVER)
def simulate(
    config: Annotated[str, typer.Argument(help="A config.pbtxt, a model's folder, or a model repository.")],
    model: Annotated[
        str | None, typer.Option(help="An ONNX file or zoo name. Default: the version folder's model.onnx.")
    ] = None,
    device: Annotated[
        str | None, typer.Option("--device", "-d", help="Estimate batch times on this.")
    ] = None,
    batch_stats: Annotated[str | None, typer.Option(help="Or take them from a server's statistics.")] = None,
    rate: Rate = None,
    clients: Clients = None,
    replay: ReplayFile = None,
    duration_s: Duration = 60.0,
    requests: Requests = None,
    pad_to: PadTo = None,
    request_size: RequestSize = 1,
    seed: Seed = 0,
    name: ModelName = None,
    version: Version = None,
    gpus: Gpus = None,
    execution_overhead_s: ExecutionOverhead = 0.0,
    request_overhead_s: RequestOverhead = 0.0,
    cache_lookup_s: Annotated[float, typer.Option(help="Time of a look-up in the response cache.")] = 0.0,
    cache_insertion_s: Annotated[float, typer.Option(help="Time of an insertion into it.")] = 0.0,
    cache_entries: CacheEntries = None,
    min_compute_capability: MinCapability = 6.0,
    auto_complete: AutoComplete = True,
    compare: Annotated[str | None, typer.Option(help="Set a server's statistics beside the result.")] = None,
    write_requests: WriteRequests = None,
    write_stats: Annotated[str | None, typer.Option(help="Write Triton's statistics JSON.")] = None,
    write_metrics: Annotated[str | None, typer.Option(help="Write Triton's Prometheus metrics.")] = None,
    as_json: common.AsJson = False,
    reports: common.Reports = None,
    *,
    options: Given,
) -> None:
    """Predict latency and throughput for a config and a workload."""
    from costmodel import serving
    from costmodel.reports.text.serving import statistics_text

    _one_of({"--device": device, "--batch-stats": batch_stats})
    workload = _workload(rate, clients, replay, duration_s, request_size, seed, requests)
    loaded = serving.read_config(config, model=name, version=version)
    measured = _stats_of(loaded, compare, version) if compare else None
    if batch_stats is not None and (model or options):
        raise OptionError("--batch-stats gives measured times, so --model and its options do not apply.")
    result = serving.simulate(
        loaded,
        _stats_of(loaded, batch_stats or "", version)
        if device is None
        else serving.batch_latency(model or loaded, device, **options),
        workload,
        execution_overhead_s=execution_overhead_s,
        request_overhead_s=request_overhead_s,
        cache_lookup_s=cache_lookup_s,
        cache_insertion_s=cache_insertion_s,
        cache_entries=cache_entries,
        gpus=gpus,
        auto_complete=auto_complete,
        pad_to=lengths(pad_to),
        min_compute_capability=min_compute_capability,
    )
    writers = {
        write_requests: lambda path: write_text(path, result.requests.to_csv(index=False)),
        write_stats: lambda path: write_text(path, json.dumps(result.stats())),
        write_metrics: lambda path: write_text(path, result.prometheus()),
    }
    with common.then_saved(writers), common.then_written(result, reports):
        if as_json:
            beside = {"measured_stats": measured} if measured else {}
            print(json.dumps({**result.to_dict(), "stats": result.stats(), **beside}))
        else:
            print(result)
            if measured:
                print(f"\n{statistics_text({'predicted': result.stats(), 'measured': measured})}")


@app.command()
@with_option_flags(without=_SET_BY_THE_SERVER)
def plan(
    model: Annotated[str, typer.Argument(help="An ONNX file, a zoo name, or a Triton model's folder.")],
    devices: Annotated[list[str], typer.Option("--device", "-d", help="A candidate. Repeatable.")],
    rate: Annotated[float, typer.Option(help="Requests a second.")],
    p99_s: Annotated[float, typer.Option(help="The limit on p99 latency, in seconds.")],
    prices: Annotated[list[str] | None, typer.Option("--price", help="An hour's cost: l4=0.80.")] = None,
    config: Annotated[str | None, typer.Option(help="A config.pbtxt to start from.")] = None,
    request_size: RequestSize = 1,
    max_load: Annotated[float, typer.Option(help="The most of a server's capacity to use.")] = 0.9,
    max_devices: Annotated[int, typer.Option(help="The most devices to consider.")] = 1024,
    gpus_per_server: Annotated[int, typer.Option(help="The most GPUs in one server.")] = 8,
    seed: Seed = 0,
    execution_overhead_s: ExecutionOverhead = 0.0,
    request_overhead_s: RequestOverhead = 0.0,
    min_compute_capability: MinCapability = 6.0,
    dtype: Annotated[
        list[str] | None, typer.Option(help="Precisions to try: stored,int8. Default: stored and float16.")
    ] = None,
    runtime: Annotated[
        list[str] | None, typer.Option(help="Runtimes to try. Default: the model's usual one and tensorrt.")
    ] = None,
    threads: Annotated[
        list[str] | None, typer.Option(help="CPU threads to try: 1,4. Default: the powers of two.")
    ] = None,
    write_config: Annotated[str | None, typer.Option(help="Write the winning config.pbtxt.")] = None,
    as_json: common.AsJson = False,
    reports: common.Reports = None,
    *,
    options: Given,
) -> None:
    """Find the fewest or cheapest devices, and the settings, that meet a p99 limit at a rate."""
    from costmodel import serving
    from costmodel.cli.sweep import parse_precisions, parse_prices

    result = serving.plan(
        model,
        devices,
        rate,
        p99_s,
        parse_prices(prices),
        config=config,
        request_size=request_size,
        max_load=max_load,
        max_devices=max_devices,
        gpus_per_server=gpus_per_server,
        seed=seed,
        execution_overhead_s=execution_overhead_s,
        request_overhead_s=request_overhead_s,
        min_compute_capability=min_compute_capability,
        **options,
        dtype=parse_precisions("--dtype", dtype) or None,
        runtime=common.items("--runtime", runtime) or None,
        threads=[common.whole_number("--threads", n) for n in common.items("--threads", threads)] or None,
    )
    writers = {write_config if result.best else None: result.write_config}
    with common.then_saved(writers), common.then_written(result, reports):
        print(json.dumps(result.to_dict()) if as_json else result)
    if write_config and not result.best:
        raise OptionError(f"Nothing meets the limit, so {write_config} is not written.")


@app.command()
def stats(
    path: Annotated[str, typer.Argument(help="The saved answer to /v2/models/NAME/stats.")],
    name: ModelName = None,
    version: Version = None,
    as_json: common.AsJson = False,
) -> None:
    """Summarise a real server's statistics."""
    from costmodel.reports.text.serving import statistics_text
    from costmodel.serving import read_stats

    read = read_stats(path, model=name, version=version)
    title = f"{read.model['name']} version {read.model['version']}"
    print(json.dumps(read) if as_json else statistics_text({title: read}))


def lengths(texts: list[str] | None) -> list[int] | None:
    return [common.whole_number("--pad-to", text) for text in common.items("--pad-to", texts)] or None


def _one_of(flags: dict[str, Any]) -> None:
    if sum(value is not None for value in flags.values()) != 1:
        raise OptionError(f"Give exactly one of {', '.join(flags)}.")


def _workload(
    rate: float | None,
    clients: int | None,
    replay: str | None,
    duration_s: float,
    size: int,
    seed: int,
    requests: int | None,
) -> Workload:
    from costmodel.serving import Concurrency, Poisson, Replay

    _one_of({"--rate": rate, "--clients": clients, "--replay": replay})
    if rate is not None:
        return Poisson(rate, duration_s, seed, batch_size=size, requests=requests)
    if clients is not None:
        return Concurrency(clients, duration_s, batch_size=size, requests=requests)
    if requests is not None:
        raise OptionError("--replay sends the requests of its file. Drop --requests.")
    if size != 1:
        raise OptionError("--replay takes request sizes from its batch_size column. Drop --request-size.")
    return Replay(replay or "")


def _stats_of(config: ModelConfig, path: str, version: int | None) -> Statistics:
    """A file of several models holds the config's under its name."""
    from costmodel.serving import read_stats

    try:
        return read_stats(path, version=version)
    except OptionError:
        return read_stats(path, model=config.name, version=version)
