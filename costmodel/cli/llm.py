"""The commands for language models: `llm`, `serving simulate-llm` and `serving plan-llm`."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer

from costmodel.cli import common
from costmodel.cli.serving import Clients, Duration, Rate, Requests, Seed, WriteRequests, _workload
from costmodel.cli.sweep import parse_prices
from costmodel.common.errors import OptionError
from costmodel.common.files import write_text

Config = Annotated[str, typer.Argument(help="A Hugging Face config.json, its folder, or hf:NAME.")]
Prompts = Annotated[
    str | None, typer.Option(help="Tokens in each prompt (512), or lengths to draw from: 200,1000.")
]
Answers = Annotated[str | None, typer.Option(help="Tokens in each answer, or lengths to draw from.")]
Engine = Annotated[
    str | None,
    typer.Option(
        "--runtime", help="vllm, vllm-v0, sglang, tensorrt-llm or another. Default: vllm where it runs."
    ),
]
_QUANTIZATIONS = "fp8, int8, nvfp4, mxfp4, int8-weights, int4-weights or none"
Quantization = Annotated[str | None, typer.Option(help=f"{_QUANTIZATIONS}. Default: the checkpoint's.")]
KvDtype = Annotated[
    str | None, typer.Option(help="Of the KV cache, such as float8. Default: the checkpoint's.")
]
Dtype = Annotated[str | None, typer.Option(help="Of the activations: float16, bfloat16 or float32.")]
Tp = Annotated[int, typer.Option(help="Devices that split each layer.")]
Pp = Annotated[int, typer.Option(help="Stages of a pipeline.")]
Ep = Annotated[int, typer.Option(help="Of the --tp devices, those that the experts are spread over.")]
Dp = Annotated[int, typer.Option(help="Replicas.")]
PerNode = Annotated[int | None, typer.Option(help="Devices in one node. Default: 8.")]
Network = Annotated[float | None, typer.Option(help="One node's network, in GB/s and one direction.")]
Price = Annotated[float | None, typer.Option(help="One device's cost an hour.")]
MemoryShare = Annotated[
    float | None, typer.Option(help="The memory that the engine takes. Default: its own.")
]
BatchedTokens = Annotated[int | None, typer.Option(help="The most tokens in a step. Default: the engine's.")]
Sequences = Annotated[int | None, typer.Option(help="The most running requests. Default: the engine's.")]
CachedShare = Annotated[float, typer.Option(help="The share of each prompt that the prefix cache holds.")]

#: Flags that are options of the same name.
_AS_GIVEN = (
    *("runtime", "quantization", "kv_dtype", "dtype", "price", "memory_share", "max_batched_tokens"),
    *("max_sequences", "cached_share", "cuda_graph", "threads", "weight_bits", "block_size"),
)


def estimate_command(
    config: Config,
    device: common.DeviceName,
    batch: Annotated[
        int | None, typer.Option(help="Sequences generated together. Default: one a replica.")
    ] = None,
    prompt: Annotated[int, typer.Option(help="Tokens in each prompt.")] = 512,
    generate: Annotated[int, typer.Option(help="Tokens in each answer.")] = 128,
    runtime: Engine = None,
    quantization: Quantization = None,
    kv_dtype: KvDtype = None,
    weight_bits: Annotated[int | None, typer.Option(help="16, 8 or 4, for the output layer too.")] = None,
    block_size: Annotated[int | None, typer.Option(help="Quantised weights that share a scale.")] = None,
    dtype: Dtype = None,
    tp: Tp = 1,
    pp: Pp = 1,
    ep: Ep = 1,
    dp: Dp = 1,
    per_node: PerNode = None,
    network_gb_s: Network = None,
    price: Price = None,
    memory_share: MemoryShare = None,
    max_batched_tokens: BatchedTokens = None,
    cuda_graph: common.CudaGraph = None,
    host_cpu: common.HostCpu = None,
    threads: common.Threads = None,
    as_json: common.AsJson = False,
    reports: common.Reports = None,
) -> None:
    """Predict a language model's time to first token, tokens a second, memory and cost for one batch."""
    options = _options(locals())
    from costmodel.hardware.cluster import Cluster
    from costmodel.planning.generation import estimate_llm

    target = Cluster.of(device, options["parallel"].devices, per_node, network_gb_s)
    result = estimate_llm(config, target, batch=batch, prompt=prompt, generate=generate, **options)
    with common.then_written(result, reports):
        print(json.dumps(result.to_dict(), indent=2) if as_json else result)


def simulate_command(
    config: Config,
    device: common.DeviceName,
    rate: Rate = None,
    clients: Clients = None,
    replay: Annotated[str | None, typer.Option(help="Or a CSV file of send_s, prompt and generate.")] = None,
    duration_s: Duration = 60.0,
    requests: Requests = None,
    prompt: Prompts = None,
    generate: Answers = None,
    cached_share: CachedShare = 0.0,
    seed: Seed = 0,
    runtime: Engine = None,
    quantization: Quantization = None,
    kv_dtype: KvDtype = None,
    dtype: Dtype = None,
    tp: Tp = 1,
    pp: Pp = 1,
    ep: Ep = 1,
    dp: Dp = 1,
    per_node: PerNode = None,
    network_gb_s: Network = None,
    price: Price = None,
    memory_share: MemoryShare = None,
    max_batched_tokens: BatchedTokens = None,
    max_sequences: Sequences = None,
    cuda_graph: common.CudaGraph = None,
    host_cpu: common.HostCpu = None,
    threads: common.Threads = None,
    write_requests: WriteRequests = None,
    as_json: common.AsJson = False,
    reports: common.Reports = None,
) -> None:
    """Predict a language model's latencies and throughput under an engine's scheduler."""
    options = _options(locals()) | _lengths(prompt, generate)
    from costmodel.hardware.cluster import Cluster
    from costmodel.serving import simulate_llm

    workload = _workload(rate, clients, replay, duration_s, 1, seed, requests)
    target = Cluster.of(device, options["parallel"].devices, per_node, network_gb_s)
    result = simulate_llm(config, target, workload, **options)
    writers = {write_requests: lambda path: write_text(path, result.requests.to_csv(index=False))}
    with common.then_saved(writers), common.then_written(result, reports):
        print(json.dumps(result.to_dict(), indent=2) if as_json else result)


def plan_command(
    config: Config,
    devices: Annotated[list[str], typer.Option("--device", "-d", help="A device to consider. Repeatable.")],
    rate: Annotated[float, typer.Option(help="Requests a second.")],
    ttft_s: Annotated[float, typer.Option(help="The limit on the time to the first token.")],
    time_per_token_s: Annotated[float, typer.Option(help="The limit on the time of each further token.")],
    percentile: Annotated[float, typer.Option(help="The percent of requests that must meet a limit.")] = 95.0,
    prompt: Prompts = None,
    generate: Answers = None,
    cached_share: CachedShare = 0.0,
    prices: Annotated[
        list[str] | None, typer.Option("--price", help="A device's cost an hour: l4=0.80.")
    ] = None,
    runtimes: Annotated[
        list[str] | None, typer.Option("--runtime", help="Engines to try. Default: vllm.")
    ] = None,
    quantizations: Annotated[
        list[str] | None,
        typer.Option("--quantization", help=f"To try: {_QUANTIZATIONS}. Default: the checkpoint's, and fp8."),
    ] = None,
    kv_dtype: KvDtype = None,
    dtype: Dtype = None,
    memory_share: MemoryShare = None,
    max_batched_tokens: BatchedTokens = None,
    max_sequences: Sequences = None,
    cuda_graph: common.CudaGraph = None,
    host_cpu: common.HostCpu = None,
    tp: Annotated[int | None, typer.Option(help="Try only this layout, with --pp and --ep.")] = None,
    pp: Annotated[int | None, typer.Option(help="Stages of that layout.")] = None,
    ep: Annotated[int | None, typer.Option(help="Its devices that the experts are spread over.")] = None,
    frontier: Annotated[bool, typer.Option("--frontier", help="Also print speed against cost.")] = False,
    as_json: common.AsJson = False,
    reports: common.Reports = None,
) -> None:
    """Find the cheapest deployment of a language model within two limits. Exits 1 if there is none."""
    options = _options(locals()) | _lengths(prompt, generate)
    from costmodel.reports.text.llm import frontier_text
    from costmodel.serving import plan_llm

    result = plan_llm(
        config,
        common.items("--device", devices),
        rate=rate,
        ttft_s=ttft_s,
        time_per_token_s=time_per_token_s,
        percentile=percentile,
        prices=parse_prices(prices),
        runtimes=common.items("--runtime", runtimes) or None,
        quantizations=common.items("--quantization", quantizations) or None,
        **options,
    )
    with common.then_written(result, reports):
        print(json.dumps(result.to_dict(), indent=2) if as_json else result)
        if frontier and not as_json:
            print(f"\n{frontier_text(result)}")
    if result.table.empty:
        raise typer.Exit(1)


def _options(flags: dict[str, Any]) -> dict[str, Any]:
    from costmodel.hardware.parallel import Parallel

    options = {name: flags[name] for name in _AS_GIVEN if name in flags}
    if ranks := {name: flags[name] for name in ("tp", "pp", "ep", "dp") if flags.get(name) is not None}:
        options["parallel"] = Parallel(**ranks)
    return options | {"host_cpu": common.name_or_number(flags["host_cpu"])}


def _lengths(prompt: str | None, generate: str | None) -> dict[str, Any]:
    return {
        name: [_length(f"--{name}", part) for part in common.items(f"--{name}", [text])]
        for name, text in (("prompt", prompt), ("generate", generate))
        if text is not None
    }


def _length(flag: str, text: str) -> int:
    if text.startswith("0") and len(text) == 3:
        raise OptionError(f"A comma parts the lengths of {flag}, so write a thousand as 1000.")
    return common.whole_number(flag, text)
