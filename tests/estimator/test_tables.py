import pytest

import costmodel
from tests.builders import Graph

EST = costmodel.estimate("resnet50", "l4", runtime="plain")


@pytest.mark.parametrize("table", ["by_op", "by_shape", "by_module", "run_order"])
def test_every_table_holds_all_the_time(table):
    rows = getattr(EST, table)()
    assert rows["time_s"].sum() == pytest.approx(EST.latency_s)
    assert rows["cumulative_share"].iloc[-1] == pytest.approx(1)


def test_shares_are_of_the_filtered_total():
    rows = EST.by_op(ops=["relu", "Add"], sort="name")
    assert list(rows.index) == ["Add", "Relu"] and list(rows["count"]) == [16, 49]
    assert rows["share"].sum() == pytest.approx(1)
    with pytest.raises(costmodel.CostModelError, match="'Conv'"):
        EST.by_op(ops="Cnov")


def test_modules_fold_to_a_depth():
    assert {"layer1", "layer4", "fc"} <= set(EST.by_module(depth=1).index)


def test_run_order_shows_a_window():
    first = EST.run_order(ops="Conv").iloc[0]
    assert (first.kernel_shape, first.strides, first.pads) == ((7, 7), (2, 2), (3, 3, 3, 3))


def test_a_modules_time_includes_its_submodules_in_the_tree():
    tree, own = EST.module_tree(), EST.by_module()
    assert tree.loc[tree["depth"] == 1, "time_s"].sum() == pytest.approx(EST.latency_s)
    inside = own.loc[own.index.str.startswith("layer2."), "time_s"].sum()
    assert (tree.time_s["layer2"], tree.own_time_s["layer2"]) == (pytest.approx(inside), 0)
    assert tree.own_time_s[own.index].tolist() == pytest.approx(own.time_s.tolist())
    cut = EST.module_tree(sort="name", depth=2)
    assert list(cut.index[cut.index.get_loc("layer1") :][:3]) == ["layer1", "layer1.0", "layer1.1"]
    assert EST.module_tree(ops="LSTM").empty


def modules(graph):
    return costmodel.estimate(graph, "l4").nodes["module"].to_dict()


def test_a_product_after_a_norm_is_not_in_the_norm():
    graph = Graph()
    table = graph.weight("head.weight", 100, 64)
    graph.op("embed", "Gather", table, graph.input("ids", 8, dtype="int64"))
    graph.op("norm", "LayerNormalization", "embed", graph.weight("body.block.norm.weight", 64))
    graph.op("anonymous", "MatMul", "norm", graph.weight("val_7", 64, 64))
    graph.op("final", "LayerNormalization", "anonymous", graph.weight("body.ln_f.weight", 64))
    graph.op("tied", "MatMul", "final", graph.op("turned", "Transpose", table))
    found = modules(graph)
    assert [found[name] for name in ("anonymous", "final", "tied")] == ["body.block", "body.ln_f", "head"]


def test_the_first_layer_keeps_its_skip_connection_and_a_shared_table_owns_nothing():
    graph = Graph()
    last = graph.op("embed", "Mul", graph.input("x", 8, 64), graph.weight("body.embed.weight", 64))
    angles = graph.op("cos", "Cos", graph.weight("body.rotary.frequencies", 64))
    for layer in "01":
        graph.op(f"mm{layer}", "MatMul", last, graph.weight(f"body.h.{layer}.fc.weight", 64, 64))
        turned = graph.op(f"turn{layer}", "Mul", f"mm{layer}", graph.op(f"own{layer}", "Identity", angles))
        last = graph.op(f"skip{layer}", "Add", turned, last)
    assert [modules(graph)[name] for name in ("turn0", "skip0", "skip1")] == [
        "body.h.0.fc",
        "body.h.0",
        "body.h.1",
    ]


def test_a_node_without_a_scope_lies_in_the_module_around_it():
    graph, names = Graph(), ["/enc/a/Relu", "Tanh_1", "Exp_2", "/enc/b/Relu", "/Abs", "/dec/Relu"]
    last = graph.input("x", 8, 64)
    for name in names:
        last = graph.op(name, name.rpartition("/")[2].partition("_")[0], last)
    assert [modules(graph)[name] for name in names] == ["enc.a", "enc", "enc", "enc.b", "", "dec"]
