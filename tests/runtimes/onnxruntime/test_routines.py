"""Which loop runs an operator on a CPU, and how it walks its tensors."""

import numpy as np
import pytest

import costmodel
from costmodel.ir.work import Kind, Routine, Trait
from tests.builders import Graph
from tests.runtimes.onnxruntime.kernel_lists import cpu


def works_of(op, shape, *constants, **attrs):
    graph = Graph()
    operands = [
        graph.weight(f"w{place}", *given) if isinstance(given, tuple) else graph.constant(f"c{place}", given)
        for place, given in enumerate(constants)
    ]
    graph.op("y", op, graph.input("x", *shape), *operands, **attrs)
    return [kernel.work for kernel in costmodel.estimate(graph, cpu(256))._run.lowered.kernels]


@pytest.mark.parametrize(
    ("routine", "op", "shape", "constants", "attrs"),
    [
        (Routine.BRANCH, "PRelu", (1, 3, 8, 8), [(3, 1, 1)], {}),
        (Routine.ERRATIC_BRANCH, "PRelu", (8, 8), [(8,)], {}),
        (Routine.BLEND, "LeakyRelu", (8, 8), [], {}),
        (Routine.TRANSPOSE, "Transpose", (9, 4, 6, 2), [], {"perm": (0, 2, 1, 3)}),
        (Routine.TRANSPOSE_ROWS, "Transpose", (9, 4, 6, 8), [], {"perm": (0, 2, 1, 3)}),
        (Routine.TRANSPOSE, "Transpose", (2, 3, 4, 5), [], {"perm": (2, 3, 0, 1)}),
        (Routine.TRANSPOSE_ELEMENTS, "Transpose", (2, 3, 4, 5), [], {"perm": (3, 2, 1, 0)}),
        (Routine.REDUCE_COLUMNS, "ReduceSum", (20, 10, 3), [np.array([1])], {}),
        (Routine.REDUCE_SCALAR, "ReduceSum", (1, 10, 3), [np.array([1])], {}),
        (Routine.EINSUM, "Einsum", (2, 5, 4, 8), [(2, 5, 4, 8)], {"equation": "bihd,bjhd->bhij"}),
        (Routine.COPY, "Resize", (1, 3, 8, 8), [np.zeros(0, "f"), np.ones(4, "f")], {"mode": "linear"}),
        (Routine.GRU, "GRU", (5, 1, 4), [(1, 6, 4), (1, 6, 2)], {"hidden_size": 2}),
    ],
)
def test_the_loop_follows_the_operator_and_its_shapes(routine, op, shape, constants, attrs):
    assert works_of(op, shape, *constants, **attrs)[0].routine is routine


@pytest.mark.parametrize(
    ("shape", "aliased"), [((64, 1024), True), ((1024, 200), False), ((800, 512), True), ((20, 512), False)]
)
def test_a_transpose_of_many_rows_a_power_of_two_long_is_aliased(shape, aliased):
    assert (Trait.ALIASING in works_of("Transpose", shape)[0].traits) == aliased


def test_a_reduction_across_planes_of_4_kib_is_aliased():
    square, odd = (works_of("ArgMax", (1, 21, side, 32), axis=1)[0] for side in (32, 33))
    assert Trait.ALIASING in square.traits and Trait.ALIASING not in odd.traits


def test_a_filter_as_wide_as_the_image_makes_a_row_of_its_column_of_outputs():
    def outputs(*args, **attrs):
        return next(work.conv.output for work in works_of("Conv", *args, **attrs) if work.kind is Kind.CONV)

    assert outputs((1, 1, 64, 300), (96, 1, 3, 300)) == (1, 62)
    assert outputs((1, 16, 64, 1), (16, 16, 3, 1), pads=(1, 0, 1, 0)) == (64, 1)


def test_a_view_that_is_the_model_s_result_copies():
    assert works_of("Flatten", (8, 8, 8))[0].routine is Routine.COPY
