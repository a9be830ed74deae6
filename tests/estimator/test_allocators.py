"""Each runtime allocates as it really does, on the memory that the driver really offers."""

import random

import pytest

import costmodel
from costmodel import estimate
from costmodel.schedule.caching_allocator import cached_bytes
from costmodel.schedule.liveness import Buffer, peak_of
from tests.builders import Graph

MIB = 2**20


def activations():
    g = Graph()
    g.op("y", "Tanh", g.op("b", "Sigmoid", g.op("a", "Relu", g.input("x", 64, 256, 1024))))
    return g


@pytest.mark.parametrize(
    ("runtime", "tensors"), [("pytorch", 3), ("onnxruntime", 2), ("pytorch-compile", 2), ("tensorrt", 2)]
)
def test_the_input_is_kept_and_only_eager_pytorch_allocates_every_result(runtime, tensors):
    assert estimate(activations(), "l4", runtime=runtime).peak_memory_bytes == tensors * 64 * MIB


def weights(gib):
    g = Graph()
    g.op(
        "y",
        "MatMul",
        g.input("x", 1, 2**16, dtype="float16"),
        g.weight("w", 2**16, int(gib * 2**13), dtype="float16"),
    )
    return g


@pytest.mark.parametrize(
    ("gib", "fits", "near"), [(12, True, False), (13.6, True, True), (14.2, False, True), (15, False, False)]
)
def test_a_t4_offers_less_than_it_advertises(gib, fits, near):
    est = estimate(weights(gib), "t4")
    assert (est.fits, est.near_memory_limit) == (fits, near)
    assert any("of the limit" in note for note in est.notes) == near
    assert est.memory.capacity_bytes["t4"] / 2**30 == pytest.approx(14.56, abs=0.01)


def test_a_spec_that_does_not_say_has_the_usual_share_unless_its_size_was_measured():
    card = costmodel.device("l4").replace(usable_memory_share=None)
    assert card.usable_memory_bytes / 2**30 == pytest.approx(22.03, rel=0.01)
    assert card.replace(memory_gib=22.03).usable_memory_bytes == round(22.03 * 2**30)


def test_reserved_memory_is_the_peak_with_the_allocators_slack():
    est = estimate("resnet50", "l4", batch=8)
    assert est.peak_memory_bytes < est.reserved_memory_bytes < 2 * est.peak_memory_bytes
    assert est.reserved_memory_bytes + 600 * MIB == est.peak_memory_bytes + est.memory.reserve_bytes["l4"]
    plain = estimate("resnet50", "l4", batch=8, runtime="plain")
    assert plain.reserved_memory_bytes == plain.peak_memory_bytes


def lives(*spans):
    return [Buffer("", int(mib * MIB), born, dies) for mib, born, dies in spans]


@pytest.mark.parametrize(
    ("buffers", "room_mib", "mib"),
    [
        (lives((0.001, 0, 9), (0.5, 1, 9)), 1000, 2),
        (lives((3, 0, 9), (3, 1, 9)), 1000, 20),
        (lives((31, 0, 9)), 1000, 32),
        # Two freed halves merge, and serve a request that neither could.
        (lives((40, 0, 1), (20, 2, 4), (20, 3, 5), (40, 6, 7)), 1000, 40),
        # A growing tensor leaves segments that are too small, until the memory runs out.
        (lives((40, 0, 1), (50, 2, 3), (60, 4, 5)), 1000, 150),
        (lives((40, 0, 1), (50, 2, 3), (60, 4, 5)), 100, 90),
    ],
)
def test_the_caching_allocator(buffers, room_mib, mib):
    assert cached_bytes(buffers, room_mib * MIB) == mib * MIB


@pytest.mark.parametrize("seed", range(20))
def test_the_caching_allocator_holds_all_that_is_live(seed):
    draw = random.Random(seed)
    buffers = lives(*((2 ** draw.uniform(-8, 7), born, born + draw.randint(1, 12)) for born in range(80)))
    assert peak_of(buffers).bytes <= min(cached_bytes(buffers, 0), cached_bytes(buffers, 2**60))


@pytest.mark.parametrize("runtime", ["tensorrt", "onnxruntime"])
def test_a_float_weight_behind_a_quantiser_is_held_as_integers(runtime):
    g = Graph()
    scale, zero = g.constant("scale", 1.0), g.weight("zero", dtype="int8")
    x, w = (
        g.op(
            f"{name}d", "DequantizeLinear", g.op(f"{name}q", "QuantizeLinear", name, scale, zero), scale, zero
        )
        for name in (g.input("x", 1, 512), g.weight("w", 512, 512))
    )
    g.op("y", "MatMul", x, w)
    est = estimate(g, "l4", runtime=runtime)
    assert (est.weight_bytes, est.parameters) == (512 * 512 + 5, 512 * 512)
