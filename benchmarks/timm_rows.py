"""The inference rows of models_timm_gpu.csv, each with the kernels of its traced graph."""

import pickle
from itertools import groupby
from typing import NamedTuple

from benchmarks.timm_graphs import path_of, read
from costmodel import Estimator
from costmodel.calibration.gpu.observation import Lowered, lowered
from costmodel.common.cache import collector_paused
from costmodel.common.files import write_bytes
from costmodel.estimator.sources import checked_graph_of
from costmodel.ir.tensor import CODES

_RUNTIMES = {"eager": "pytorch", "compiled": "pytorch-compile"}
_DTYPES = {"amp_fp16": "amp-float16", "amp_bf16": "amp-bfloat16", "bf16": "bfloat16"}
#: The table rounds to 0.01 million. Past these, timm's model of that name has changed since it was timed.
_ROUNDING_M, _TOLERANCE = 0.006, 0.03


class Row(NamedTuple):
    cells: dict
    kernels: Lowered
    is_marked: bool


def options_of(cells):
    layout = {"layout": "channels_last"} if cells["layout"] == "nhwc" else {}
    runtime, dtype = _RUNTIMES[cells["exec"]], _DTYPES[cells["dtype"]]
    return {"runtime": runtime, "dtype": dtype, "batch": int(cells["batch"]), **layout}


def with_fast_norms(graph):
    """As after timm's `set_fast_norm`: under autocast its own norm layers cast their operands to 16 bits."""
    graph, norms = graph.copy(), set(graph.graph["own_norms"])
    half = next(name for name, op in graph.nodes(data="op") if op in ("Conv", "MatMul", "Gemm"))
    inside = {name for name, module in graph.nodes(data="module") if module in norms}
    casts = {}
    for name in [name for name in graph if name in inside and "call" in graph.nodes[name]]:
        node = graph.nodes[name]
        node.update(call={**node["call"], "outside_autocast": True}, inputs=list(node["inputs"]))
        for slot, operand in enumerate(node["inputs"]):
            source = operand[0] if isinstance(operand, tuple) else operand
            if source is None or source in inside or source.startswith(("literal", "size_")):
                continue
            cast = f"{node['module']}/{operand} in 16 bits"
            call = {"name": "to", "id": casts.setdefault(cast, -2 - len(casts)), "typed_like": half}
            graph.add_node(cast, op="Cast", attrs={"to": CODES["float32"]}, inputs=[operand], call=call)
            graph.add_edges_from([(source, cast), (cast, name)])
            graph.remove_edges_from([(source, name)])
            node["inputs"][slot] = cast
    return graph


def lowered_rows(cache, rows, kept=None, fast_norm=True):
    """The rows whose network is in the cache. `kept` is a folder that keeps all of a network's rows.

    The table was run with timm's fast norms: in float32 the norms of some models would alone take longer.
    """
    estimator = Estimator("rtx-4090")

    def network(row):
        return row["model"], int(row["img_size"])

    for (model, side), own in groupby(sorted(rows, key=network), network):
        store = kept and path_of(kept, model, side)
        if store and store.exists():
            yield from read(store)
        elif path_of(cache, model, side).exists():
            with collector_paused():
                found = list(_lowered(estimator, cache, model, side, own, fast_norm))
            if store:
                write_bytes(store, pickle.dumps(found))
            yield from found


def _lowered(estimator, cache, model, side, rows, fast_norm):
    paths = [path_of(cache, model, side, folded) for folded in (False, True)]
    graphs = [read(path) for path in paths if path.exists()]
    if isinstance(graphs[0], str):
        return
    checked, known, works = {}, {}, {}
    for cells in rows:
        # Some runs folded the branches of the models that can. The count of parameters tells which.
        gaps = [abs(g.graph["module_parameters"] / 1e6 - float(cells["params_m"])) for g in graphs]
        which, options = gaps.index(min(gaps)), options_of(cells)
        if min(gaps) > _ROUNDING_M + _TOLERANCE * float(cells["params_m"]):
            continue
        if which not in checked:
            has_norms = fast_norm and graphs[which].graph["own_norms"]
            checked[which] = checked_graph_of(with_fast_norms(graphs[which]) if has_norms else graphs[which])
        if (key := (which, *options.values())) not in known:
            estimate = estimator.estimate(checked[which], **options)
            kernels = lowered(estimate)
            shared = tuple((works.setdefault(work, work), count) for work, count in kernels.kernels)
            known[key] = kernels._replace(kernels=shared), any(work.caveats for work, _ in shared)
        yield Row(cells, *known[key])
