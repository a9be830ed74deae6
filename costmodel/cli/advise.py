"""`costmodel advise`."""

import json
from typing import Any

from costmodel.cli import common
from costmodel.cli.parallel_flags import Layouts, with_parallel_flags
from costmodel.cli.training_flags import with_training_flags


@with_training_flags()
@with_parallel_flags
def command(
    model: common.Model,
    device: common.DeviceName,
    fallback: common.Fallback = None,
    place: common.Place = None,
    batch: common.Batch = None,
    dims: common.Dims = None,
    shapes: common.Shapes = None,
    values: common.Values = None,
    dtype: common.Dtype = None,
    weight_dtype: common.WeightDtype = None,
    runtime: common.RuntimeName = None,
    cuda_graph: common.CudaGraph = None,
    host_cpu: common.HostCpu = None,
    threads: common.Threads = None,
    layout: common.Layout = None,
    edits: common.Edits = None,
    include_transfers: common.IncludeTransfers = False,
    as_json: common.AsJson = False,
    reports: common.Reports = None,
    training: Any = None,
    layouts: Layouts | None = None,
) -> None:
    """Rank the changes that would make a model faster, each with its estimated gain and the reason."""
    from costmodel.planning.advice.search import advise

    options = common.binding_options(batch, dims, shapes, values)
    where = common.with_fallback(device, fallback, place) | (layouts.options(device) if layouts else {})
    advice = advise(
        model,
        **where,
        **{name: given for name, given in options.items() if given != {}},
        dtype=dtype,
        weight_dtype=weight_dtype,
        runtime=runtime,
        cuda_graph=cuda_graph,
        host_cpu=common.name_or_number(host_cpu),
        threads=threads,
        layout=layout,
        edits=common.parse_edits(edits),
        include_transfers=include_transfers,
        training=training,
    )
    with common.then_written(advice, reports):
        print(json.dumps(advice.to_dict()) if as_json else advice)
