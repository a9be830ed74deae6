"""Work that the user states, by a rule or on an opaque node, costs about what the operator does."""

import pytest

import costmodel
from costmodel import CostModelError, OpCost
from tests.builders import Graph

PRODUCTS = [(4096, 4096, 4096), (1, 8192, 8192), (16384, 256, 1024)]
TARGETS = [("h100-sxm", "float16"), ("t4", "float32"), ("ryzen-5950x", "float32")]


def product(op, m, k, n, dtype):
    graph = Graph()
    graph.op("y", op, graph.input("x", m, k, dtype=dtype), graph.weight("w", k, n, dtype=dtype))
    return graph


def opaque(**amounts):
    graph = Graph()
    graph.add_node("work", **amounts)
    return graph


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
@pytest.mark.parametrize(("m", "k", "n"), PRODUCTS)
def test_a_rule_and_an_opaque_node_cost_about_what_the_product_does(m, k, n, device, dtype):
    real = costmodel.estimate(product("MatMul", m, k, n, dtype), device)
    rules = {"Mine": lambda node: OpCost(macs=m * k * n, output_shapes=[(m, n)])}
    ruled = costmodel.estimate(product("Mine", m, k, n, dtype), device, rules=rules)
    stated = costmodel.estimate(opaque(macs=m * k * n, bytes=real.nodes.bytes["y"], dtype=dtype), device)
    for other in (ruled, stated):
        assert other.macs == real.macs
        assert 0.5 < other.latency_s / real.latency_s < 2


def test_opaque_work_that_writes_nothing_takes_time_on_a_cpu():
    graph = opaque(flops=2e12, bytes=8e6)
    roofline_s = costmodel.estimate(graph, "ryzen-5950x", runtime="plain").latency_s
    assert roofline_s <= costmodel.estimate(graph, "ryzen-5950x").latency_s < 2 * roofline_s


def test_stated_flops_in_a_type_that_the_card_lacks_are_marked():
    assert costmodel.estimate(opaque(flops=1e9, dtype="bfloat16"), "t4").inaccurate_nodes


def test_flops_must_include_the_macs():
    with pytest.raises(CostModelError, match="two for each of the 10 macs"):
        costmodel.estimate(opaque(macs=10, flops=10), "t4")
