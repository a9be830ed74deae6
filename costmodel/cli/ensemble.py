"""`costmodel serving ensemble`."""

import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

from costmodel.cli import common, serving
from costmodel.cli.flag_groups import Given, with_option_flags
from costmodel.common.errors import OptionError
from costmodel.common.files import write_text


@with_option_flags(without=("batch", "edits", "include_transfers"))
def command(
    ensemble: Annotated[str, typer.Argument(help="An ensemble's folder or config.pbtxt, or its repository.")],
    device: Annotated[
        str | None, typer.Option("--device", "-d", help="Estimate the models' ONNX files on this.")
    ] = None,
    cpu: Annotated[str | None, typer.Option(help="And those with KIND_CPU instances on this.")] = None,
    latencies: Annotated[
        list[str] | None,
        typer.Option(
            "--latency-s",
            help="A model's seconds a batch, plus those a sample: decode=0.001+0.002. Repeatable.",
        ),
    ] = None,
    batch_stats: Annotated[
        list[str] | None,
        typer.Option(help="A model's times from a server's statistics: decode=stats.json. Repeatable."),
    ] = None,
    rate: serving.Rate = None,
    clients: serving.Clients = None,
    replay: serving.ReplayFile = None,
    duration_s: serving.Duration = 60.0,
    requests: serving.Requests = None,
    request_size: serving.RequestSize = 1,
    seed: serving.Seed = 0,
    pad_to: serving.PadTo = None,
    model: serving.ModelName = None,
    gpus: serving.Gpus = None,
    execution_overhead_s: serving.ExecutionOverhead = 0.0,
    request_overhead_s: serving.RequestOverhead = 0.0,
    cache_entries: serving.CacheEntries = None,
    min_compute_capability: serving.MinCapability = 6.0,
    auto_complete: serving.AutoComplete = True,
    write_requests: serving.WriteRequests = None,
    as_json: common.AsJson = False,
    reports: common.Reports = None,
    *,
    options: Given,
) -> None:
    """Predict latency and throughput for an ensemble, and find the model that limits it."""
    from costmodel.serving import read_stats, simulate_ensemble

    times: dict[str, Any] = {
        name: _line(text) for name, text in common.assignments("--latency-s", latencies).items()
    }
    for name, path in common.assignments("--batch-stats", batch_stats).items():
        if name in times:
            raise OptionError(f"{name} has both --latency-s and --batch-stats. Drop one.")
        own, _, version = name.partition(":")
        number = common.whole_number("--batch-stats", version) if version else None
        times[name] = read_stats(path, model=own, version=number)
    result = simulate_ensemble(
        ensemble,
        times,
        serving._workload(rate, clients, replay, duration_s, request_size, seed, requests),
        device=device,
        cpu=cpu,
        model=model,
        pad_to=serving.lengths(pad_to),
        execution_overhead_s=execution_overhead_s,
        request_overhead_s=request_overhead_s,
        cache_entries=cache_entries,
        gpus=gpus,
        min_compute_capability=min_compute_capability,
        auto_complete=auto_complete,
        **options,
    )
    writers = {write_requests: lambda path: write_text(path, result.requests.to_csv(index=False))}
    with common.then_written(result, reports), common.then_saved(writers):
        print(json.dumps(result.to_dict()) if as_json else result)


def _line(text: str) -> Callable[[int], float]:
    """A plus parts the two numbers, since a comma may be a decimal one."""
    batch, plus, sample = text.partition("+")
    try:
        batch_s, sample_s = float(batch), float(sample) if plus else 0.0
    except ValueError:
        raise OptionError(f"--latency-s takes seconds, as in 0.002 or 0.001+0.002, not {text!r}.") from None
    return lambda samples: batch_s + samples * sample_s
