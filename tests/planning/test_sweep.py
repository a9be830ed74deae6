from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from onnx import parser
from pandas import Series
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
    table = costmodel.sweep(
        "resnet50", ["t4", "l4"], runtime="tensorrt", prices={"T4": 0.5, "l4": 0.8}, **GRID
    )
    first = table.iloc[0]
    assert first.cost_per_million == pytest.approx(0.5 / 3600 * 1e6 * first.latency_s)
    for row in table.itertuples():
        better = (table.latency_s < row.latency_s) & (table.cost_per_million <= row.cost_per_million)
        better |= (table.latency_s == row.latency_s) & (table.cost_per_million < row.cost_per_million)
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


def graph_of(shape, body="y = Sigmoid(x)"):
    header = '<ir_version: 10, opset_import: ["" : 17]>'
    return parser.parse_model(f"{header} g (float[{shape}] x) => (float[] y) {{ {body} }}")


CONV = "w = ConstantOfShape(s) y = Conv<kernel_shape = [3, 3]>(image, w)"
CONV = "s = Constant<value_ints = [4, 3, 3, 3]>() " + CONV
UNSQUEEZE = "a = Constant<value_ints = [0]>() image = Unsqueeze(x, a) "


@pytest.mark.parametrize(
    ("graph", "options", "inferences", "noted"),
    [
        (graph_of("3,32,32", UNSQUEEZE + CONV), {}, 1, True),
        (graph_of("samples"), {"dims": {"samples": 16000}}, 1, True),
        (graph_of("N,3"), {"dims": {"N": 5000}}, 1, True),
        (graph_of("seq,N,64"), {"dims": {"seq": 128, "N": 8}}, 1, True),
        (graph_of("1,64"), {}, 1, False),
        (graph_of("seq,batch_size,64"), {"dims": {"seq": 128, "batch_size": 8}}, 8, False),
        (graph_of("seq,batch,64"), {"shapes": {"x": (128, 8, 64)}}, 8, False),
        (graph_of("batch,64"), {}, 1, False),
        (graph_of("N,64"), {"batch": 8}, 8, False),
        (graph_of("?,64"), {"batch": 8}, 8, False),
        (graph_of("8,64"), {"batch": 8}, 8, False),
        (graph_of("8,3,32,32", "image = Relu(x) " + CONV), {}, 8, False),
        (
            graph_of("N,32,32,3", "image = Transpose<perm = [0, 3, 1, 2]>(x) " + CONV),
            {"dims": {"N": 8}},
            8,
            False,
        ),
    ],
)
def test_only_a_known_batch_axis_counts_inferences(graph, options, inferences, noted):
    (row,) = costmodel.sweep(graph, "l4", prices={"l4": 3.6}, **options).itertuples()
    assert (row.inferences, row.throughput_per_s) == (inferences, inferences / row.latency_s)
    assert row.cost_per_million == pytest.approx(1000 * row.latency_s / inferences)
    assert any("which axis is a batch" in note for note in row.notes) == noted


def test_only_points_that_differ_in_batch_alone_are_rivals():
    lengths = costmodel.sweep(graph_of("samples"), "l4", dims={"samples": [10, 20, 10**8]})
    assert lengths["pareto"].all()
    sizes = costmodel.sweep(
        graph_of("?,seq"), ["t4", "h100-sxm"], batch=[64, 65], dims={"seq": [10**5, 10**6]}
    )
    assert set(sizes[sizes["pareto"]]["device"]) == {"h100-sxm"}
    assert set(sizes[sizes["pareto"]]["seq"]) == {10**5, 10**6}


def test_a_point_that_cannot_run_keeps_its_note_and_is_not_the_best(tmp_path):
    table = costmodel.sweep("resnet50", ["t4", "mi210"], runtime="tensorrt")
    notes = costmodel.estimate("resnet50", "mi210", runtime="tensorrt").notes
    assert table["latency_s"][1] < table["latency_s"][0] and set(notes) <= set(table["notes"][1])
    assert table["pareto"].tolist() == table["can_run"].tolist() == [True, False]
    for name in ("a.md", "a.csv", "a.json"):
        assert "does not run" in costmodel.write_report(table, tmp_path / name).read_text()
    assert "(t4)" in (tmp_path / "a.md").read_text() and "(mi210)" not in (tmp_path / "a.md").read_text()


def test_a_mostly_marked_point_is_not_the_best_and_names_its_fix():
    (row,) = costmodel.sweep(graph_of("batch,seq"), "l4", batch=2).itertuples()
    assert not row.pareto and row.guessed_size == "dims={'seq': N}" and row.guessed_size in row.notes[0]


def test_a_price_list_may_be_a_series_and_an_unpriced_device_says_so():
    table = costmodel.sweep(graph_of("batch,4"), ["l4", "t4"], batch=1, prices=Series({"L4": Decimal("3.6")}))
    assert table["cost_per_million"][0] == pytest.approx(1000 * table["latency_s"][0])
    assert ["no price" in " ".join(notes) for notes in table["notes"]] == [False, True]
