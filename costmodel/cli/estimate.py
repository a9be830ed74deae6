"""`costmodel estimate`."""

from typing import Annotated

import typer

from costmodel.cli import common

_BINDINGS = ("dims=", "shapes=", "values=")
_BINDINGS_AS_FLAGS = (
    "As flags, dims=, shapes= and values= are --dim NAME=8, --shape NAME=1x8 and --value NAME=8."
)


def command(
    model: common.Model,
    device: common.DeviceName,
    batch: common.Batch = None,
    dims: common.Dims = None,
    shapes: common.Shapes = None,
    values: common.Values = None,
    outputs: Annotated[
        list[str] | None, typer.Option("--output", help="Run only what this tensor needs. Repeatable.")
    ] = None,
    dtype: common.Dtype = None,
    weight_dtype: common.WeightDtype = None,
    runtime: common.RuntimeName = None,
    threads: common.Threads = None,
    layout: common.Layout = None,
    policy: Annotated[
        str | None, typer.Option(help="first-ready, fifo, lifo, priority or composite.")
    ] = None,
    include_transfers: Annotated[
        bool, typer.Option("--include-transfers", help="Count copying inputs and outputs.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail where a node would be inaccurate.")] = False,
    tables: common.Tables = None,
    ops: common.Ops = None,
    sort: common.Sort = None,
    depth: common.Depth = None,
    top: common.Top = None,
    as_json: common.AsJson = False,
    reports: common.Reports = None,
) -> None:
    """Predict a model's latency, bottleneck and memory on a device."""
    from costmodel.estimator.engine import estimate

    result = estimate(
        model,
        device,
        **common.binding_options(batch, dims, shapes, values),
        outputs=outputs or None,
        dtype=dtype,
        weight_dtype=weight_dtype,
        runtime=runtime,
        threads=threads,
        layout=layout,
        policy=policy,
        include_transfers=include_transfers,
        strict=strict,
    )
    with common.then_written(result, reports):
        print(common.with_tables(result, as_json, tables, ops, sort, depth, top))
        if not as_json and any(cause.fix.startswith(_BINDINGS) for cause in result.rows("caveats")):
            print(_BINDINGS_AS_FLAGS)
