"""A graph run in PyTorch gives the numbers that ONNX's reference gives."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import costmodel
from costmodel.frontends.onnx_writer import to_onnx
from costmodel.measuring.pytorch.bench import Bench
from costmodel.measuring.pytorch.graph_runner import EagerGraph
from tests.builders import ROUND, Graph

pytest.importorskip("torch", reason="needs the torch extra")

IMAGE = (2, 4, 6, 6)
UNARY = "Abs Ceil Cos Erf Exp Floor HardSwish Mish Neg Relu Selu Sigmoid Softplus Tanh Gelu Elu"
#: An op, its operands (a tuple is a random input's shape; anything else is a constant) and its attributes.
CASES = [
    *(
        (op, [IMAGE], {})
        for op in f"{UNARY} LeakyRelu Softmax GlobalAveragePool Flatten Transpose Trilu".split()
    ),
    *((op, [IMAGE, (6,)], {}) for op in ("Add", "Sub", "Mul", "Div", "Max", "Sum", "Less", "MatMul")),
    *((op, [IMAGE, [1, 3]], {"keepdims": 0}) for op in ("ReduceMean", "ReduceMax", "ReduceSum", "ReduceL2")),
    ("Clip", [IMAGE, None, np.float32(0.5)], {}),
    ("Cast", [IMAGE], {"to": 7}),
    ("PRelu", [IMAGE, (4, 1, 1)], {}),
    ("ArgMax", [IMAGE], {"axis": 2}),
    ("TopK", [IMAGE, [2]], {}),
    ("CumSum", [IMAGE, 2], {}),
    ("Gemm", [(3, 4), (5, 4), (5,)], {"transB": 1, "alpha": 2.0}),
    ("Einsum", [(3, 4), (4, 5)], {"equation": "ij,jk->ki"}),
    ("Attention", [IMAGE, (2, 2, 6, 6), (2, 2, 6, 6)], {"is_causal": 1}),
    ("Conv", [IMAGE, (6, 2, 3, 3), (6,)], {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1]}),
    ("Conv", [IMAGE, (6, 4, 3, 3)], {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    ("ConvTranspose", [IMAGE, (4, 3, 3, 3)], {"strides": [2, 2], "pads": [1] * 4}),
    ("MaxPool", [IMAGE], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
    ("AveragePool", [IMAGE], {"kernel_shape": [3, 3], "pads": [1] * 4}),
    ("BatchNormalization", [IMAGE, (4,), (4,), (4,), np.ones(4, "float32")], {}),
    ("LayerNormalization", [IMAGE, (6,), (6,)], {}),
    ("InstanceNormalization", [IMAGE, (4,), (4,)], {}),
    ("Concat", [IMAGE, IMAGE], {"axis": 1}),
    ("Slice", [IMAGE, [1, -5], [99, -1], [1, 3], [1, 2]], {}),
    ("Gather", [IMAGE, [[0, 2]]], {"axis": 2}),
    ("Gather", [IMAGE, -1], {"axis": 1}),
    ("Gather", [(5, 3), [4, 0]], {}),
    ("GatherElements", [(2, 3), [[2], [0]]], {"axis": 1}),
    ("GatherND", [IMAGE, [[1, 2], [0, 3]]], {}),
    ("Pad", [IMAGE, [0, 0, 1, 2, 0, 0, 0, 1]], {"mode": "reflect"}),
    ("Resize", [IMAGE, None, None, [2, 4, 12, 12]], {}),
    ("Expand", [(4, 1), [2, 4, 3]], {}),
    ("Tile", [(2, 3), [2, 2]], {}),
    ("DepthToSpace", [IMAGE], {"blocksize": 2, "mode": "CRD"}),
]


def run_both(graph):
    """Our instructions, our first result, and the reference's."""
    program, rng = costmodel.Estimator(ROUND).program(graph), np.random.default_rng(0)
    values = {name: rng.normal(size=v.tensor.shape).astype("float32") for name, v in program.values.items()}
    eager = EagerGraph(program, Bench("cpu"), lambda value: values[value.name])
    model = to_onnx(graph)
    for stored in model.graph.initializer:
        if stored.external_data:
            stored.CopyFrom(numpy_helper.from_array(values[stored.name], stored.name))
    expected = ReferenceEvaluator(model).run(
        None, {value.name: values[value.name] for value in program.inputs}
    )
    np.testing.assert_allclose(eager.run()[0].numpy(), expected[0], rtol=1e-3, atol=1e-4)
    return eager.instructions


@pytest.mark.parametrize(("op", "operands", "attrs"), CASES, ids=[case[0] for case in CASES])
def test_one_operator(op, operands, attrs):
    g = Graph()

    def source(name, operand):
        return g.input(name, *operand) if isinstance(operand, tuple) else g.constant(name, operand)

    g.op(
        "y",
        op,
        *(None if each is None else source(f"in{at}", each) for at, each in enumerate(operands)),
        **attrs,
    )
    assert len(run_both(g)) == 1


def number(g, value):
    return g.constant(f"number{len(g)}", np.float32(value))


def linear(g, x):
    g.op("y", "Add", g.op("mm", "MatMul", x, g.weight("w", 6, 5)), g.weight("b", 5))


def gelu(g, x):
    gate = g.op("gate", "Add", g.op("erf", "Erf", g.op("z", "Div", x, number(g, 2**0.5))), number(g, 1))
    g.op("y", "Mul", g.op("gated", "Mul", x, gate), number(g, 0.5))


def layer_norm(g, x):
    axes = g.constant("axes", [-1])
    centred = g.op("centred", "Sub", x, g.op("mean", "ReduceMean", x, axes))
    variance = g.op("variance", "ReduceMean", g.op("square", "Pow", centred, number(g, 2)), axes)
    spread = g.op("spread", "Sqrt", g.op("safe", "Add", variance, number(g, 1e-5)))
    scaled = g.op("scaled", "Mul", g.op("unit", "Div", centred, spread), g.weight("scale", 6))
    g.op("y", "Add", scaled, g.weight("shift", 6))


def group_norm(g, x):
    grouped = g.op("grouped", "Reshape", x, g.constant("groups", [2, 2, -1]))
    affine = (g.constant(name, np.full(2, value, "float32")) for name, value in (("ones", 1), ("zeros", 0)))
    unit = g.op(
        "unit",
        "Reshape",
        g.op("norm", "InstanceNormalization", grouped, *affine),
        g.constant("shape", list(IMAGE)),
    )
    g.op("y", "Add", g.op("scaled", "Mul", unit, g.weight("scale", 4, 1, 1)), g.weight("shift", 4, 1, 1))


def addcmul(g, x):
    g.op("y", "Add", g.weight("shift", 6), g.op("scaled", "Mul", g.weight("scale", 6), x))


def attention(g, x):
    queries, keys = (g.op(f"scaled {n}", "Mul", n, number(g, 6**-0.25)) for n in (x, g.input("k", *IMAGE)))
    scores = g.op("masked", "Add", g.op("scores", "MatMul", queries, keys), g.input("mask", 6, 6))
    g.op("y", "MatMul", g.op("softmax", "Softmax", scores), g.input("v", *IMAGE))


@pytest.mark.parametrize("build", [linear, gelu, layer_norm, group_norm, addcmul, attention])
def test_what_an_exporter_split_is_one_call(build):
    g = Graph()
    build(g, g.input("x", *IMAGE))
    assert len(run_both(g)) == 1
