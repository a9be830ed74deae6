import json
import re

import pytest

import costmodel
from costmodel.cli import main
from tests.builders import ROUND, Graph


def product():
    g = Graph(name="product")
    g.op("mm", "MatMul", g.input("x", "batch", 100), g.weight("w", 100, 100))
    return g


def test_each_key_has_a_column_and_each_row_is_the_estimate_on_that_device():
    spec = {"memory_bandwidth_gb_s": [1, 20], "peak_tflops.float32": [0.001, 0.1], "overlap": 0.0}
    table = costmodel.sweep(product(), ROUND, spec=spec, batch=[1, 8])
    assert list(table.columns[2:7]) == [*spec, "batch", "latency_s"] and len(table) == 8
    for row in table.to_dict("records"):
        device = ROUND.replace(
            memory_bandwidth_gb_s=row["memory_bandwidth_gb_s"],
            peak_tflops={"float32": row["peak_tflops.float32"]},
            overlap=0.0,
        )
        assert row["latency_s"] == costmodel.estimate(product(), device, batch=row["batch"]).latency_s
    assert table["latency_s"].nunique() == 8


def test_a_list_of_specs_gives_values_that_go_together():
    both = [{"memory_bandwidth_gb_s": 1, "memory_gib": 1e-6}, {"memory_bandwidth_gb_s": 2, "memory_gib": 1}]
    for table in (
        costmodel.sweep(product(), ROUND, spec=both, batch=1),
        costmodel.sweep(product(), ROUND, points=[{"spec": one} for one in both], batch=1),
    ):
        assert table[["memory_bandwidth_gb_s", "fits"]].values.tolist() == [[1, False], [2, True]]


@pytest.mark.parametrize("key", ["peak_tflops.float32", "npu.peak_tflops.float32"])
def test_in_a_cluster_a_key_is_its_accelerators_unless_it_names_a_member(key):
    board = costmodel.Cluster({"cpu": "rpi5", "npu": ROUND})
    table = costmodel.sweep(product(), board, spec={key: [0.001, 0.002]}, batch=100, placement={"*": "npu"})
    assert list(table["latency_s"]) == pytest.approx([2e-3, 1e-3])
    assert board.devices["npu"] == ROUND


def test_a_wrong_key_fails_the_call_and_a_wrong_value_its_row():
    with pytest.raises(costmodel.CostModelError, match="Did you mean 'memory_bandwidth_gb_s'"):
        costmodel.sweep(product(), ROUND, spec={"memory_bandwidth": [1, 2]})
    with pytest.raises(costmodel.CostModelError, match=r"which of the cluster's devices .* 'a\.memory_gib'"):
        costmodel.sweep(product(), costmodel.Cluster({"a": ROUND, "b": ROUND}), spec={"memory_gib": [1]})
    table = costmodel.sweep(product(), ROUND, spec={"memory_bandwidth_gb_s": [-1, 2]}, batch=1)
    assert "positive" in table["error"][0] and table["latency_s"][1] > 0


def test_the_command_sweeps_a_key(capsys):
    assert (
        main(["sweep", "mobilenet_v2", "-d", "t4", "--spec", "memory_bandwidth_gb_s=20,40.5", "--json"]) == 0
    )
    slow, fast = json.loads(capsys.readouterr().out)
    assert fast["memory_bandwidth_gb_s"] == 40.5 and fast["latency_s"] < slow["latency_s"]


def test_a_bandwidth_is_printed_as_one(capsys):
    assert main(["sweep", "mobilenet_v2", "-d", "t4", "--spec", "memory_bandwidth_gb_s=20,40.5"]) == 0
    assert re.search(r"memory bandwidth GB/s .*\n.* 20  .*\n.* 40\.5  ", capsys.readouterr().out)
