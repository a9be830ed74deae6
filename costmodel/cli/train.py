"""`costmodel train`."""

import json
import warnings
from typing import Annotated, Any

import typer

from costmodel.cli import common, sweep
from costmodel.cli.flag_groups import Given, with_option_flags
from costmodel.cli.training_flags import graph_to_train, with_training_flags
from costmodel.common.errors import OptionError

_INTERRUPTED = 130
_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}


def _fixing(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Not searched, if given. Commas make a list")


@with_training_flags(always=True)
@with_option_flags(without=("edits", "include_transfers"))
def command(
    model: Annotated[
        str, typer.Argument(help="A language model's config.json or its folder, or what `estimate` takes.")
    ],
    device: common.DeviceName,
    batch: Annotated[int, typer.Option(help="Samples in one optimiser step, over all devices.")],
    devices: Annotated[int, typer.Option(help="How many of the device there are.")] = 1,
    per_node: Annotated[int | None, typer.Option(help="Devices in one node. Default: 8.")] = None,
    network_gb_s: Annotated[
        float | None, typer.Option(help="One node's network, in gigabytes a second and one direction.")
    ] = None,
    seq: Annotated[
        int | None, typer.Option(help="Tokens in a sample. With it, hf:NAME is built from its config.")
    ] = None,
    attention: Annotated[str | None, typer.Option(help="For a config: flash (the default) or eager.")] = None,
    tokens: Annotated[str | None, typer.Option(help="The length of the run: 300e9 or 300B.")] = None,
    samples: Annotated[str | None, typer.Option(help="The length of the run, in samples.")] = None,
    price: Annotated[float | None, typer.Option(help="One device's cost an hour.")] = None,
    runtime: Annotated[
        str | None, typer.Option(help="pytorch (the default), pytorch-compile or megatron.")
    ] = None,
    dp: Annotated[sweep.Many, _fixing("Replicas.")] = None,
    tp: Annotated[sweep.Many, _fixing("Devices that split each layer.")] = None,
    pp: Annotated[sweep.Many, _fixing("Stages of the pipeline.")] = None,
    cp: Annotated[sweep.Many, _fixing("Devices that split each sequence.")] = None,
    ep: Annotated[sweep.Many, _fixing("Devices that the experts are spread over.")] = None,
    zero: Annotated[sweep.Many, _fixing("ZeRO's stage, 0 to 3.")] = None,
    virtual_stages: Annotated[sweep.Many, _fixing("Chunks of layers on each stage.")] = None,
    micro_batch: Annotated[sweep.Many, _fixing("Samples in one pass.")] = None,
    recompute: Annotated[sweep.Many, _fixing("none, selective (attention) or full (each layer).")] = None,
    sequence_parallel: Annotated[bool | None, _fixing("Split the sequence between blocks.")] = None,
    overlap_tp: Annotated[bool | None, _fixing("Run its traffic beside the products. Default: no.")] = None,
    overlap_dp: Annotated[
        bool | None, _fixing("Reduce beside the backward pass. Default: the runtime's way.")
    ] = None,
    balance_stages: Annotated[bool | None, _fixing("Give the last stage fewer layers. Default: yes.")] = None,
    jobs: sweep.Jobs = 1,
    scheduler: sweep.Scheduler = None,
    as_json: common.AsJson = False,
    reports: common.Reports = None,
    training: Any = None,
    *,
    options: Given,
) -> None:
    """Find the layouts of a training step that fit, fastest first, with the days and the cost of the run."""
    from costmodel.hardware.cluster import Cluster
    from costmodel.planning.layouts.plan import plan_training

    counts = {"dp": dp, "tp": tp, "pp": pp, "cp": cp, "ep": ep, "zero": zero}
    counts |= {"virtual_stages": virtual_stages, "micro_batch": micro_batch}
    options["batch"] = batch
    if seq is not None and options.setdefault("dims", {}).setdefault("seq", seq) != seq:
        raise OptionError(f"--seq {seq} contradicts --dim seq={options['dims']['seq']}.")
    options |= {name: _numbers(f"--{name.replace('_', '-')}", texts) for name, texts in counts.items()}
    options |= {"tokens": _length("--tokens", tokens), "samples": _length("--samples", samples)}
    cluster = Cluster.of(device, devices, per_node, network_gb_s)
    with sweep.executor_of(jobs, scheduler) as executor, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Interrupted")
        plan = plan_training(
            graph_to_train(model, seq, attention),
            cluster,
            training=training,
            price=price,
            executor=executor,
            runtime=runtime,
            recompute=common.items("--recompute", recompute) or None,
            sequence_parallel=sequence_parallel,
            overlap_tp=overlap_tp,
            overlap_dp=overlap_dp,
            balance_stages=balance_stages,
            **options,
        )
    with common.then_written(plan, reports):
        print(json.dumps(plan.to_dict()) if as_json else plan)
    if plan.interrupted or plan.table.empty:
        raise typer.Exit(_INTERRUPTED if plan.interrupted else 1)


def _numbers(flag: str, texts: sweep.Many) -> list[int] | None:
    return [common.whole_number(flag, text) for text in common.items(flag, texts)] or None


def _length(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    scale = _SUFFIXES.get(text[-1:].lower())
    try:
        return float(text[:-1]) * scale if scale else float(text)
    except ValueError:
        raise OptionError(f"{flag} needs a number such as 300e9 or 300B, not {text!r}.") from None
