import networkx as nx
import numpy as np
import onnx
import pytest
from onnx import TensorProto

import costmodel
from costmodel import CostModelError, estimate
from costmodel.frontends import onnx_reader
from tests.builders import ROUND, Graph, info, model, node, stored

X, W = info("x", ("batch", 8)), stored("w", (8, 16))


def shape_of(est, name):
    return est.tensors.loc[name, "shape"]


def test_a_loaded_graph_keeps_its_symbols_and_can_be_edited():
    graph = costmodel.load(model([node("MatMul", "x,w", "y:0", "mm")], [X], ["y:0"], [W]))
    assert graph.nodes["x"]["shape"] == ("batch", 8)
    graph.add_node("soft", op="Softmax")
    graph.add_edge("mm", "soft")
    graph.nodes["w"]["shape"] = (8, 4)
    est = estimate(graph, ROUND, batch=2)
    assert shape_of(est, "y:0") == shape_of(est, "soft") == (2, 4)


def test_old_files_list_their_initializers_as_inputs():
    proto = model([node("MatMul", "x,w", "y")], [X, info("w", (8, 16))], weights=[W], opset=7)
    assert estimate(proto, ROUND, batch=2, strict=True).parameters == 128


def test_nodes_may_be_out_of_order_and_names_may_collide():
    nodes = [node("Relu", "h", "y", "x"), node("MatMul", "x,w", "h", "x"), node("Neg", "y", "z", "x_2")]
    est = estimate(model(nodes, [X], ["z"], [W]), ROUND, batch=2, runtime="plain")
    assert list(est.kernels["op"]) == ["MatMul", "Relu", "Neg"]
    assert est.nodes.index.is_unique


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 18, 23])
def test_shape_arithmetic_is_folded_in_every_opset(opset):
    def with_ints(op, source, result, since, **ints):
        if opset < since:
            return node(op, source, result, **ints)
        weights.extend(stored(f"{result}_{name}", value) for name, value in ints.items())
        return node(op, ",".join([source, *(f"{result}_{name}" for name in ints)]), result)

    weights = [stored("zero", 0), stored("two", 2), stored("rest", [-1])]
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape,zero", "rows"),
        node("Cast", "rows", "as_float", to=TensorProto.FLOAT),
        node("Cast", "as_float", "back", to=TensorProto.INT64),
        node("Mul", "back,two", "doubled"),
        with_ints("Unsqueeze", "doubled", "first", 13, axes=[0]),
        with_ints("Slice", "shape", "last", 10, starts=[2], ends=[3]),
        node("Concat", "first,rest,last", "target", axis=0),
        node("Reshape", "x,target", "y"),
    ]
    proto = model(nodes, [info("x", ("batch", 8, 5))], weights=weights, opset=opset)
    est = estimate(proto, ROUND, batch=3, strict=True)
    assert (shape_of(est, "y"), list(est.kernels["op"])) == ((6, 4, 5), ["Reshape"])


def test_a_size_that_is_data_takes_its_bound_until_pinned():
    nodes = [node("NonZero", "x", "found", "nz"), node("Transpose", "found", "y", "t")]
    proto = model(nodes, [info("x", (4, 8))])
    guessed = estimate(proto, ROUND)
    assert shape_of(guessed, "y") == (32, 2)
    assert "shapes={'found'" in guessed.inaccurate_nodes["t"][0]
    assert shape_of(estimate(proto, ROUND, shapes={"found": (2, 5)}, strict=True), "y") == (5, 2)


def test_a_real_signal_without_its_last_axis():
    weights = [stored("step", 5), stored("window", (20,))]
    proto = model([node("STFT", "x,step,window", "y")], [info("x", (1, 120))], weights=weights)
    assert shape_of(estimate(proto, ROUND, strict=True), "y") == (1, 21, 11, 2)


@pytest.fixture
def external(tmp_path):
    """A model in a folder of awkward name, whose Reshape target lies in a data file."""
    path = tmp_path / "мои модели" / "net 1.onnx"
    path.parent.mkdir()
    nodes = [node("MatMul", "x,w", "h"), node("Reshape", "h,target", "y", "reshape")]
    proto = model(nodes, [info("x", (2, 8))], weights=[W, stored("target", [4, -1])])
    onnx.save(proto, path, save_as_external_data=True, location="data", size_threshold=0)
    return path


def test_shape_constants_are_read_from_external_data(external):
    assert shape_of(estimate(external, ROUND, strict=True), "y") == (4, 8)


def test_absent_shape_constants_are_marked_and_can_be_given(external):
    (external.parent / "data").unlink()
    est = estimate(external, ROUND)
    assert (est.macs, list(est.inaccurate_nodes)) == (256, ["reshape"])
    assert shape_of(estimate(external, ROUND, values={"target": [4, -1]}, strict=True), "y") == (4, 8)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_nothing_is_read_outside_the_models_folder(external, way):
    outside = (external.parent / "data").rename(external.parent.parent / "data")
    if way == "link":
        (external.parent / "data").symlink_to(outside)
    proto = onnx.load(external, load_external_data=False)
    for weight in proto.graph.initializer:
        weight.external_data[0].value = {"parent": "../data", "absolute": str(outside), "link": "data"}[way]
    external.write_bytes(proto.SerializeToString())
    assert "data is absent" in estimate(external, ROUND).inaccurate_nodes["reshape"][0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\x80\x04\x95", "pickle"),
        (b"PK\x03\x04", "checkpoint"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b'{"model_type": "llama"}', "JSON"),
        (b"\x89PNG\r\n", "no ONNX"),
    ],
)
def test_files_that_are_not_onnx(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(CostModelError, match=rf"m\.onnx.*{cause}"):
        estimate(tmp_path / "m.onnx", ROUND)


def test_ports_left_out_operands_and_predecessor_order():
    g = Graph()
    g.op("split:0", "Split", g.input("x", 4, 12), g.constant("sizes", [4, 8]), axis=1)
    g.op("clip", "Clip", ("split:0", 1), None, g.constant("top", np.float32(6)))
    g.add_node("mm", op="MatMul")
    g.add_edges_from([("clip", "mm"), (g.weight("w", 8, 2), "mm")])
    assert shape_of(estimate(g, ROUND, strict=True), "mm") == (4, 2)


def test_nodes_may_be_any_hashable():
    g = nx.DiGraph([(1, (2, "b"))])
    nx.set_node_attributes(g, 1e10, "flops")
    assert estimate(g, ROUND).latency_s == pytest.approx(2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "needs an `op`"),
        ({"op": "Relu", "input": ["x"]}, "Did you mean 'inputs'"),
        ({"op": "Relu", "inputs": ["xx"]}, "Did you mean 'x'"),
        ({"op": "Softmax", "axis": 0}, "attrs="),
        ({"op": "Softmax", "attrs": {"axes": 0}}, "Did you mean 'axis'"),
        ({"op": "MatMul"}, "MatMul"),
        ({"op": "Relu", "inputs": ["n"]}, "cycle"),
        ({"flops": -1}, "flops"),
        ({"bytes": float("nan")}, "bytes"),
    ],
)
def test_a_bad_node_is_named(data, message):
    g = Graph()
    g.add_edge(g.input("x", 4), "n")
    g.nodes["n"].update(data)
    with pytest.raises(CostModelError, match=message) as raised:
        estimate(g, ROUND)
    assert "'n'" in str(raised.value)


def test_too_many_nodes_are_refused(monkeypatch):
    monkeypatch.setattr(onnx_reader, "MAX_NODES", 100)
    with pytest.raises(CostModelError, match="limit is 100"):
        estimate("resnet50", ROUND)


def test_range_takes_a_vector_of_one_for_a_scalar():
    limits = [stored("start", 2), stored("limit", [9]), stored("step", 3)]
    est = estimate(model([node("Range", "start,limit,step", "y")], [], weights=limits), ROUND, strict=True)
    assert shape_of(est, "y") == (3,)


def test_pad_takes_int32_axes():
    constants = [stored("pads", [1, 2]), stored("axes", np.array([-1], "int32"))]
    padding = model([node("Pad", "x,pads,,axes", "y")], [X], weights=constants)
    assert shape_of(estimate(padding, ROUND, batch=2, strict=True), "y") == (2, 11)
