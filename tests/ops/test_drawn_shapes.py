"""Shapes of seeded random nodes, over opsets, beside what onnxruntime's kernels really output."""

import random

import pytest

from costmodel.ops.registry import work_of
from tests.ops.drawn_nodes import DRAWERS
from tests.ops.nodes import data, holding, node, really_run

DRAWS = 120


def test_a_window_that_starts_in_the_padding_is_dropped():
    attrs = {"kernel_shape": (2, 2), "strides": (2, 2), "ceil_mode": 1, "pads": (1, 1, 1, 1)}
    assert (
        node("MaxPool", data(1, 1, 5, 5), outputs=2, opset=17, **attrs).output_shapes == ((1, 1, 3, 3),) * 2
    )


@pytest.mark.parametrize("drawer", DRAWERS, ids=lambda drawer: drawer.__name__)
def test_shapes_are_onnxruntimes(drawer):
    pytest.importorskip("onnxruntime")
    compared = 0
    for seed in range(DRAWS):
        draw = random.Random(seed)
        opset = draw.randint(DRAWERS[drawer], 23)
        op, operands, count, attrs = drawer(draw, opset)
        try:
            real = really_run(op, operands, count, attrs, opset)
        except Exception:  # onnxruntime's errors share no other base; the draw is no valid node
            continue
        ours = node(op, *holding(operands), outputs=count, opset=opset, **attrs)
        assert [(t.dtype, t.shape) for t in ours.outputs] == [(a.dtype.name, a.shape) for a in real], seed
        assert not work_of(ours).caveats
        compared += 1
    assert compared > DRAWS / 2
