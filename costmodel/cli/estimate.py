"""The commands that print one result: `costmodel estimate`, `llm` and `report`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from costmodel.cli import budget, common
from costmodel.cli.flag_groups import Given, with_option_flags
from costmodel.cli.parallel_flags import Layouts, with_parallel_flags
from costmodel.cli.training_flags import with_training_flags
from costmodel.common.errors import OptionError

if TYPE_CHECKING:
    from costmodel.estimator.result import Estimate


@with_training_flags()
@with_parallel_flags
@with_option_flags()
def estimate_command(
    model: common.Model,
    device: common.DeviceName,
    fallback: common.Fallback = None,
    place: common.Place = None,
    outputs: Annotated[
        list[str] | None, typer.Option("--output", help="Run only what this tensor needs. Repeatable.")
    ] = None,
    policy: Annotated[
        str | None, typer.Option(help="first-ready, fifo, lifo, priority or composite.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail where a node would be inaccurate.")] = False,
    max_latency_s: budget.MaxLatency = None,
    max_memory_gib: budget.MaxMemory = None,
    require_fit: budget.RequireFit = False,
    baseline: budget.Baseline = None,
    max_slowdown: budget.MaxSlowdown = None,
    tables: common.Tables = None,
    ops: common.Ops = None,
    sort: common.Sort = None,
    depth: common.Depth = None,
    top: common.Top = None,
    as_json: common.AsJson = False,
    reports: common.Reports = None,
    training: Any = None,
    layouts: Layouts | None = None,
    *,
    options: Given,
) -> None:
    """Predict a model's latency, bottleneck and memory on a device."""
    from costmodel.estimator.engine import estimate

    where = common.with_fallback(device, fallback, place) | (layouts.options(device) if layouts else {})
    options |= where | {"outputs": outputs or None, "policy": policy, "strict": strict, "training": training}

    def estimated(graph: Any) -> "Estimate":
        return estimate(graph, **options)

    text_of = partial(
        common.with_tables, as_json=as_json, tables=tables, ops=ops, sort=sort, depth=depth, top=top
    )
    limits = budget.Limits(max_latency_s, max_memory_gib, require_fit, baseline, max_slowdown)
    if limits.are_given:
        return budget.enforce(limits, estimated, model, text_of, as_json, reports)
    result = estimated(model)
    with common.then_written(result, reports):
        print(text_of(result))


def report_command(
    file: Annotated[str, typer.Argument(help="A report that was saved as .json.")],
    tables: common.Tables = None,
    ops: common.Ops = None,
    sort: common.Sort = None,
    depth: common.Depth = None,
    top: common.Top = None,
    reports: common.Reports = None,
) -> None:
    """Print a saved report, or write it in another format."""
    import pandas as pd

    from costmodel.estimator.result import Estimate
    from costmodel.profiles.profile import Profile
    from costmodel.reports.saved import read_report
    from costmodel.reports.text.sweep import failures, sweep_text

    result = read_report(file)
    if isinstance(result, Estimate | Profile):
        text = common.with_tables(result, False, tables, ops, sort, depth, top)
    elif any(flag is not None for flag in (tables, ops, sort, depth, top)):
        raise OptionError(f"{file} holds no estimate or profile, so the table flags do not apply. Drop them.")
    elif isinstance(result, pd.DataFrame):
        text = "\n".join([sweep_text(result), *failures(result)])
    else:
        text = str(result)
    with common.then_written(result, reports):
        print(text)
