"""Whatever the passes do, the kernels must still make up the graph."""

import pytest

import costmodel
from costmodel.estimator.sources import checked_graph_of
from costmodel.passes.precision import DTYPES, WEIGHT_DTYPES
from tests.builders import round_device
from tests.runtimes.onnxruntime.cases import CASES
from tests.runtimes.onnxruntime.kernel_lists import cpu

#: Each device with its `layout`.
TARGETS = {
    "avx2": (cpu(256), None),
    "avx512": (cpu(512), None),
    "arm": (cpu(128), None),
    "cuda": (round_device(), None),
    "cuda-nhwc": (round_device(), "channels_last"),
}
PRECISIONS = [(None, None), *((dtype, None) for dtype in DTYPES), *((None, name) for name in WEIGHT_DTYPES)]


def check_lowering(graph, device, layout, dtype, weight_dtype):
    options = {"layout": layout, "dtype": dtype, "weight_dtype": weight_dtype}
    run = costmodel.estimate(graph, device, runtime="onnxruntime", **options)._run
    program, kernels, work = run.program, run.lowered.kernels, run.work
    steps = [step for step in program.steps if not step.folded]

    ready = set(program.inputs)
    for kernel in kernels:
        assert all(value is None or value.tensor.constant or value in ready for value in kernel.inputs)
        assert ready.isdisjoint(kernel.outputs)
        ready.update(kernel.outputs)
    assert all(value in ready or value.tensor.constant for value in program.outputs)
    assert {step for kernel in kernels for step in kernel.steps} >= set(steps)
    assert sum(kernel.work.macs for kernel in kernels) >= sum(work(step.node).macs for step in steps)
    known = {caveat for step in steps for caveat in work(step.node).caveats}
    assert not [
        c
        for k in kernels
        for c in k.work.caveats
        if c.reason in ("no rule", "unknown shape") and c not in known
    ]


@pytest.mark.parametrize("name", CASES)
def test_kernels_are_in_order_and_lose_no_node_or_work(name):
    graph = checked_graph_of(CASES[name]())
    for device, layout in TARGETS.values():
        for dtype, weight_dtype in PRECISIONS:
            check_lowering(graph, device, layout, dtype, weight_dtype)
