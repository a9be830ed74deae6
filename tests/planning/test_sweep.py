from concurrent.futures import ThreadPoolExecutor

import pytest
from pandas.testing import assert_frame_equal

import costmodel
from costmodel.planning.executors import local_processes

GRID = {"dims": {"batch": [1, 8, 64]}, "dtype": ["float16", "int8"]}


@pytest.fixture(scope="module")
def serial():
    return costmodel.sweep(["resnet50", "mobilenet_v2"], ["t4", "l4"], **GRID)


def test_each_row_is_the_estimate_of_its_point(serial):
    assert len(serial) == 24 and serial["error"].isna().all()
    for row in serial[::5].itertuples():
        est = costmodel.estimate(row.graph, row.device, batch=row.batch, dtype=row.dtype)
        assert (row.latency_s, row.peak_memory_bytes) == (est.latency_s, est.peak_memory_bytes)
        assert row.throughput_per_s == row.batch / est.latency_s


def test_prices_give_a_cost_and_a_front_that_nothing_beats():
    table = costmodel.sweep("resnet50", ["t4", "l4"], prices={"T4": 0.5, "l4": 0.8}, **GRID)
    first = table.iloc[0]
    assert first.cost_per_million == pytest.approx(0.5 / 3600 * 1e6 * first.latency_s)
    for row in table.itertuples():
        better = (table.latency_s < row.latency_s) & (table.cost_per_million <= row.cost_per_million)
        assert row.pareto != better.any()


def test_a_failing_point_is_a_row():
    table = costmodel.sweep(["resnet50", "absent.onnx"], "l4", batch=[1, 2])
    assert table["error"].isna().tolist() == [True, True, False, False] and "absent.onnx" in table["error"][2]


def test_ctrl_c_keeps_the_finished_rows():
    def interrupted(cost, device):
        if device.name == "l4":
            raise KeyboardInterrupt
        return 1e-6, 0.0

    with pytest.warns(UserWarning, match="Interrupted"):
        table = costmodel.sweep("resnet50", ["t4", "l4"], op_estimator=interrupted)
    assert list(table["device"]) == ["t4"]


def test_a_misspelt_option_and_too_many_points_are_refused():
    with pytest.raises(costmodel.CostModelError, match="dtype"):
        costmodel.sweep("resnet50", "l4", dtpye=["float16"])
    with pytest.raises(costmodel.CostModelError, match="1,000,000"):
        costmodel.sweep("bert_base", "l4", dims={"batch": range(1, 5000), "seq": range(1, 500)})


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, local_processes])
def test_an_executor_gives_the_serial_table(serial, pool):
    with pool(2) as executor:
        table = costmodel.sweep(["resnet50", "mobilenet_v2"], ["t4", "l4"], executor=executor, **GRID)
    assert_frame_equal(table, serial)
