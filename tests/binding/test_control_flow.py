from itertools import pairwise

import numpy as np
import pytest
from onnx import TensorProto, helper

from costmodel import CostModelError, estimate
from tests.builders import ROUND, body, info, model, node, stored

X, W = info("x", (4, 8)), stored("w", (8, 8))
ONE = 4 * 8 * 8
FLAG = info("flag", (), TensorProto.BOOL)


def products(count, source, result):
    names = [source, *(f"{result}_{index}" for index in range(count - 1)), result]
    return [node("MatMul", f"{a},w", b, f"mm_{b}") for a, b in pairwise(names)]


def branching(condition="flag", source="x", result="y"):
    cheap, costly = (body(products(n, source, f"b{n}"), [], [f"b{n}"]) for n in (1, 3))
    return node("If", condition, result, "if", then_branch=cheap, else_branch=costly)


def looping(inner, trips="n", source="x", result="y", name="loop", scanned=()):
    state = [f"{name}_i", f"{name}_go", f"{name}_in"]
    nodes = [node("Identity", f"{name}_go", f"{name}_again"), *inner]
    graph = body(nodes, state, [f"{name}_again", f"{name}_out", *scanned])
    return node("Loop", f"{trips},,{source}", result, name, body=graph)


def test_an_undecided_if_is_charged_its_costlier_branch_until_a_value_decides():
    proto = model([branching()], [X, FLAG], weights=[W])
    unknown = estimate(proto, ROUND)
    assert unknown.macs == 3 * ONE
    assert "values={'flag'" in unknown.inaccurate_nodes["if"][0]
    taken = estimate(proto, ROUND, values={"flag": True}, strict=True)
    assert (taken.macs, list(taken.kernels["name"])) == (ONE, ["if/mm_b1"])


def test_an_if_on_a_shape_is_decided():
    nodes = [node("Size", "x", "size"), node("Less", "size,limit", "small"), branching("small")]
    proto = model(nodes, [info("x", ("batch", 8))], weights=[W, stored("limit", 40)])
    assert [estimate(proto, ROUND, batch=n, strict=True).macs for n in (4, 8)] == [ONE, 6 * ONE]


def test_a_loop_is_priced_once_however_many_trips():
    loop = looping(products(1, "loop_in", "loop_out"))
    one, many = (estimate(model([loop], [X], weights=[W, stored("n", n)]), ROUND) for n in (1, 10**15))
    assert many.macs == 10**15 * ONE
    assert many.latency_s == pytest.approx(10**15 * one.latency_s)
    assert many.kernels.set_index("name").loc["loop/mm_loop_out", "repeats"] == 10**15
    assert many.peak_memory_bytes == one.peak_memory_bytes


def test_an_unknown_trip_count_is_marked_until_given():
    loop = looping(products(1, "loop_in", "loop_out"))
    proto = model([loop], [X, info("n", (), TensorProto.INT64)], weights=[W])
    assert "values={'n': N}" in estimate(proto, ROUND).inaccurate_nodes["loop"][0]
    assert [estimate(proto, ROUND, values={"n": n}, strict=True).macs for n in (0, 7)] == [0, 7 * ONE]


@pytest.mark.parametrize("device", [ROUND, "l4", "ryzen-5950x"])
def test_nested_loops_and_branches_multiply(device):
    inner = looping([branching("flag", "inner_in", "inner_out")], "m", "outer_in", "outer_out", "inner")
    weights = [W, stored("n", 5), stored("m", 3), stored("flag", False)]
    est = estimate(model([looping([inner], name="outer")], [X], weights=weights), device, strict=True)
    assert est.macs == 5 * 3 * 3 * ONE
    assert est.nodes.loc["outer/inner/if/mm_b3", "macs"] == 15 * ONE
    assert est.parameters == 64


def test_a_loops_scan_output_is_stacked():
    inner = [*products(1, "loop_in", "loop_out"), node("Relu", "loop_out", "piece")]
    loop = looping(inner, result="y,all", scanned=["piece"])
    est = estimate(model([loop], [X], ["y", "all"], [W, stored("n", 6)]), ROUND)
    assert est.tensors.loc["all", "shape"] == (6, 4, 8)


def test_scan_runs_once_for_each_slice():
    step = body(
        [node("MatMul", "row,w", "h"), node("Add", "h,state", "next")], ["state", "row"], ["next", "h"]
    )
    scan = node("Scan", "x,rows", "y,all", body=step, num_scan_inputs=1, scan_input_axes=[1])
    est = estimate(model([scan], [X, info("rows", (4, 9, 8))], ["y", "all"], [W]), ROUND, strict=True)
    assert (est.macs, est.tensors.loc["all", "shape"]) == (9 * ONE, (9, 4, 8))


def function(name, nodes, attributes=()):
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, ["a", "w"], ["b"], nodes, opsets, list(attributes))


def call(name, source, result, **attrs):
    return node(name, f"{source},w", result, result, domain="local", **attrs)


def test_functions_call_functions_and_pass_attributes():
    gemm = node("Gemm", "a,w", "b", "gemm")
    gemm.attribute.append(helper.make_attribute_ref("transB", 2))
    functions = [
        function("Layer", [gemm], ["transB"]),
        function("Block", [call("Layer", "a", "b", transB=1)]),
    ]
    nodes = [call("Block", "x", "y"), call("Block", "x", "z")]
    est = estimate(model(nodes, [X], ["y", "z"], [stored("w", (2, 8))], functions=functions), ROUND)
    assert list(est.kernels["name"]) == ["y/b/gemm", "z/b/gemm"]
    assert (est.macs, est.parameters, est.tensors.loc["z", "shape"]) == (2 * 64, 16, (4, 2))


def test_a_recursive_function_is_refused():
    functions = [function("Ping", [call("Pong", "a", "b")]), function("Pong", [call("Ping", "a", "b")])]
    with pytest.raises(CostModelError, match="recursive"):
        estimate(model([call("Ping", "x", "y")], [X], weights=[W], functions=functions), ROUND)


@pytest.mark.parametrize(("depth", "calls", "limit"), [(100, 1, "nested"), (40, 2, "5,000,000 nodes")])
def test_runaway_functions_are_refused_before_they_are_inlined(depth, calls, limit):
    functions = [function("F0", products(1, "a", "b"))]
    for level in range(1, depth):
        below = f"F{level - 1}"
        nodes = [call(below, "a", "b")] if calls == 1 else [call(below, "a", "c"), call(below, "c", "b")]
        functions.append(function(f"F{level}", nodes))
    with pytest.raises(CostModelError, match=limit):
        estimate(model([call(f"F{depth - 1}", "x", "y")], [X], weights=[W], functions=functions), ROUND)


def test_a_huge_constant_is_folded_by_shape_alone():
    nodes = [node("ConstantOfShape", "shape", "big"), node("MatMul", "x,big", "y")]
    est = estimate(model(nodes, [X], weights=[stored("shape", np.array([8, 10**14]))]), ROUND)
    assert (est.macs, est.weight_bytes) == (32 * 10**14, 32 * 10**14 + 16)
