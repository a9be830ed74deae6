"""Each limit on a graph that the manual states is refused by name."""

import numpy as np
import onnx
import pytest

from costmodel import CostModelError, estimate
from tests.builders import ROUND, Graph, body, info, model, node, stored


def many_outputs():
    return model(
        [node("Split", "x", ",".join(["y", *map(str, range(65536))]), num_outputs=65537)],
        [info("x", [65537])],
    )


def many_unnamed_outputs():
    g = Graph()
    g.op("y", "Split", g.input("x", 10**9), num_outputs=10**9)
    return g


def inserted_member():
    nodes = [node("SplitToSequence", "x", "s"), node("SequenceInsert", "s,x", "y")]
    return model(nodes, [info("x", [65536])])


def listed_members():
    sizes = stored("sizes", np.ones(65537, "int64"))
    return model([node("SplitToSequence", "x,sizes", "y")], [info("x", [65537])], weights=[sizes])


def constructed_members():
    return model([node("SequenceConstruct", ",".join("x" * 65537), "y")], [info("x", [1])])


def loop(nodes, level=0):
    inner = body(
        [node("Identity", f"c{level}", f"d{level}"), *nodes],
        [f"i{level}", f"c{level}", f"a{level}"],
        [f"d{level}", f"e{level}"],
    )
    return node("Loop", f"n,,a{level + 1}", f"e{level + 1}", body=inner)


def appended_members():
    nodes = [node("SequenceEmpty", "", "a1"), loop([node("SequenceInsert", "a0,x", "e0")])]
    return model(nodes, [info("x", [1])], ["e1"], [stored("n", 65537)])


def nested_trips():
    return model(
        [loop([loop([node("Relu", "a0", "e0")])], 1)], [info("a2", [4])], ["e2"], [stored("n", 2**32)]
    )


def deep_proto(depth=500):
    built = model([], [info("x", [1])])
    graph = built.graph
    for _ in range(depth):
        graph = (
            graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        )
    return built


def doubling_branches():
    inner = Graph()
    inner.op("y", "Relu", inner.constant("x", 1.0))
    for _ in range(40):
        outer = Graph()
        outer.op("y", "If", outer.constant("c", True), then_branch=inner, else_branch=inner)
        inner = outer
    return inner


def one(op, shape, *settings, **attrs):
    g = Graph()
    g.op("y", op, g.input("x", *shape), *(g.constant(f"c{i}", s) for i, s in enumerate(settings)), **attrs)
    return g


@pytest.mark.parametrize(
    ("build", "limit"),
    [
        *((build, "65,536") for build in (many_outputs, many_unnamed_outputs, inserted_member)),
        *((build, "65,536") for build in (listed_members, constructed_members, appended_members)),
        (nested_trips, r"2\^63"),
        (deep_proto, "64"),
        (doubling_branches, "5,000,000"),
        (lambda: one("Relu", [1] * 65), "64"),
        (lambda: one("Unsqueeze", [1] * 64, [0]), "64"),
        (lambda: one("Reshape", [1], [1] * 65), "64"),
        (lambda: one("Relu", [2**63]), "63"),
        (lambda: one("Flatten", [2**40, 2**40], axis=0), "63"),
        (lambda: one("Tile", [2**40], [2**40]), "63"),
        (lambda: one("Pad", [2**62], [2**62, 2**62]), "63"),
        (lambda: one("Relu", [2**62] * 10), "1e100"),
    ],
)
def test_past_a_limit(build, limit):
    with pytest.raises(CostModelError, match=limit):
        estimate(build(), ROUND)


def test_a_file_nested_past_what_protobuf_reads_is_not_called_damaged(tmp_path):
    (tmp_path / "deep.onnx").write_bytes(deep_proto(40).SerializeToString())
    with pytest.raises(CostModelError, match="nests subgraphs"):
        estimate(tmp_path / "deep.onnx", ROUND)
