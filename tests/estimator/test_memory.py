"""Memory peaks worked by hand. A row of 256 floats is 1 KiB."""

from costmodel import Cluster, estimate
from tests.builders import ROUND, Graph, round_device

KIB = 1024


def layers(*widths):
    g = Graph()
    x = g.input("x", 1, widths[0])
    for index, width in enumerate(widths[1:]):
        x = g.op(f"mm{index}", "MatMul", x, g.weight(f"w{index}", widths[index], width))
    return g


def activations(est):
    return est.peak_memory_bytes - est.weight_bytes


def test_operands_and_results_are_live_together():
    est = estimate(layers(256, 512, 1024, 256), ROUND)
    assert est.weight_bytes == 4 * (256 * 512 + 512 * 1024 + 1024 * 256)
    assert activations(est) == 6 * KIB
    assert list(est.buffers.query("live_at_peak")["name"]) == ["mm0", "mm1"]


def test_the_last_reader_of_a_temporary_runs_in_place():
    g = layers(256, 1024)
    g.op("relu", "Relu", "mm0")
    est = estimate(g, ROUND, runtime="plain")
    assert activations(est) == 5 * KIB
    assert list(est.kernels["buffer_id"]) == [0, 0]


def test_a_tensor_that_is_needed_later_is_not_overwritten():
    g = layers(256, 1024)
    g.op("sum", "Add", g.op("relu", "Relu", "mm0"), "mm0")
    assert activations(estimate(g, ROUND, runtime="plain")) == 8 * KIB
    assert activations(estimate(g, ROUND, runtime="plain", outputs=["mm0", "relu"])) == 8 * KIB


def test_an_input_is_not_overwritten():
    g = Graph()
    g.op("relu", "Relu", g.input("x", 256))
    assert activations(estimate(g, ROUND)) == 2 * KIB


def test_a_view_takes_nothing_and_keeps_its_source_alive():
    g = layers(256, 1024)
    g.op("view", "Flatten", "mm0")
    g.op("sum", "Add", g.op("relu", "Relu", "mm0"), "view")
    est = estimate(g, ROUND, runtime="plain")
    assert activations(est) == 8 * KIB
    assert est.nodes.loc["view", "bytes"] == 0


def test_the_pool_takes_the_smallest_block_that_fits_and_skips_tiny_buffers():
    est = estimate(layers(8, 1024, 256, 8, 128, 512), ROUND)
    assert list(est.kernels["buffer_id"]) == [0, 1, None, 1, 0]
    assert tuple(est.pools.loc["round"]) == (4, 2, 5 * KIB)


def test_fits_needs_a_memory_size_and_room_for_the_runtime():
    g = layers(16384, 16000)
    assert estimate(g, ROUND).fits is None
    assert estimate(g, round_device(memory_gib=1)).fits is True
    assert estimate(g, round_device(memory_gib=0.9)).fits is False
    assert estimate(g, round_device(memory_gib=1, kind="gpu"), runtime="pytorch").fits is False


def test_a_shared_weight_is_on_each_device_that_reads_it():
    g = layers(256, 256)
    g.op("again", "MatMul", "mm0", "w0")
    est = estimate(g, Cluster({"a": ROUND, "b": ROUND}), placement={"mm0": "a", "again": "b"})
    assert est.weight_bytes == 256 * KIB
    assert list(est.memory["peak_bytes"]) == [258 * KIB] * 2


def test_a_constant_that_is_expanded_takes_room():
    g = Graph()
    mask = g.op("mask", "Expand", g.weight("row", 256), g.constant("shape", [64, 256]))
    g.op("sum", "Add", g.input("x", 256), mask)
    assert activations(estimate(g, ROUND)) == (1 + 64 + 64) * KIB
