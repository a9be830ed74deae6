import pytest

from costmodel import serving
from costmodel.common.errors import DeviceError, OptionError
from tests.builders import ROUND, Graph, round_device
from tests.serving.triton.helpers import config, memberships, one_second, replay, sequences

TOKEN_S = 2e-4
VARIABLE = 'input { name: "x" dims: [-1, 1000] }'


def run(shapes, text=VARIABLE, graph=None, device=ROUND, columns=None, **options):
    """The first request runs alone, while the rest queue."""
    latency = serving.batch_latency(graph or sequences(), device, runtime="plain", **options)
    send_s = [place * 1e-6 for place in range(len(shapes))]
    return serving.simulate(config("", more=text), latency, replay(send_s, shape=shapes, **columns or {}))


def tokens(result):
    return [round(seconds / TOKEN_S) for seconds in result.batches.compute_infer_s]


@pytest.mark.parametrize("text", [VARIABLE, ""])
@pytest.mark.parametrize("label", ["1x50x1000", "[1, 50, 1000]", (50, 1000), 50, 50.0, "x:1x50x1000", "x=50"])
def test_a_request_takes_the_time_of_its_shape(text, label):
    result = run([label], text, dims={"seq": 7})
    assert tokens(result) == [50] and not result.inaccurate_nodes


@pytest.mark.parametrize("text", [VARIABLE, ""])
def test_unlike_lengths_run_in_separate_batches(text):
    result = run(["10", "20", "1x20x1000", "30", "20"], text)
    assert memberships(result.requests) == [[0], [1, 2], [3], [4]]
    assert tokens(result) == [10, 40, 30, 20]


def test_capacity_follows_the_shapes():
    assert run([100] * 8).capacity_per_s == pytest.approx(1 / (100 * TOKEN_S))


def test_the_leading_size_is_the_requests_batch():
    result = run(["1x10x1000", "2x20x1000", "3x20x1000"])
    assert list(result.requests.batch_size) == [1, 2, 3] and tokens(result) == [10, 100]
    assert tokens(run(["1x10x1000"], columns={"batch_size": [4]})) == [40]
    with pytest.raises(OptionError, match="batch_size 4 but shape '2x10x1000'"):
        run(["2x10x1000"], columns={"batch_size": [4]})


def test_a_blank_shape_is_the_one_that_the_model_was_given():
    assert tokens(run([10, None], dims={"seq": 70})) == [10, 70]


def test_the_shape_is_the_one_sent_before_reshape():
    text = 'input { name: "x" dims: [-1, 10, 100] reshape { shape: [-1, 1000] } }'
    assert tokens(run(["1x30x10x100"], text)) == [30]


@pytest.mark.parametrize(
    ("label", "text"),
    [("1x50x999", VARIABLE), ("y:50", VARIABLE), ("1x50x1000", 'input { name: "x" dims: [20, 1000] }')],
)
def test_a_shape_that_the_config_does_not_take_is_refused(label, text):
    with pytest.raises(OptionError, match="Triton would refuse"):
        run([label], text)


def test_ragged_requests_are_joined_end_to_end():
    graph = Graph()
    rows = graph.op(
        "rows", "Gather", graph.weight("table", 10, 1000), graph.input("x", "total", dtype="int64")
    )
    graph.op("y", "MatMul", rows, graph.weight("w", 1000, 1000))
    graph.op("ends", "Identity", graph.input("offsets", "requests"))
    text = """input { name: "x" dims: -1 allow_ragged_batch: true }
        batch_input { kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "offsets" source_input: "x" }"""
    result = run([100, 100, 300], text, graph)
    assert memberships(result.requests) == [[0], [1, 2]] and not result.inaccurate_nodes
    assert tokens(result) == pytest.approx([100, 400], rel=0.01)
    with pytest.raises(OptionError, match="every request a shape"):
        run([None], text, graph)


def test_ragged_requests_are_padded_for_a_graph_that_takes_a_batch():
    result = run([10, 10, 30], 'input { name: "x" dims: [-1, 1000] allow_ragged_batch: true }')
    assert tokens(result) == [10, 60] and "padded" in str(result)


def test_many_shapes_share_estimates_within_five_percent():
    lengths = list(range(100, 500))
    result = run(lengths)
    assert tokens(result) == pytest.approx(lengths, rel=0.05) and len(set(tokens(result))) < 100
    assert "share an estimate" in str(result)


def test_a_long_request_must_fit_in_memory():
    with pytest.raises(DeviceError, match=r"\[9000, 1000\]"):
        run([10, 9000], device=round_device(memory_gib=0.01))


def test_shapes_that_cannot_be_priced_are_noted():
    assert "only keep requests apart" in str(run(["short", "long"], dims={"seq": 5}))
    given = serving.simulate(config("", more=VARIABLE), one_second, replay([0, 1], shape=[10, 20]))
    assert "whatever the requests' shapes" in str(given)
