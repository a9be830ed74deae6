"""The slow kernels of training, on a card of 100 SMs at 1 GHz."""

import pytest

import costmodel
from costmodel import Training
from costmodel.hardware.backward_fit import BackwardFit
from costmodel.ir.work import Kind, Trait, Work
from costmodel.timing.model import Timing
from costmodel.timing.training_kernels import retimed, slow_loop
from tests.builders import Graph

CARD = costmodel.Device(**costmodel.device("l4").to_dict() | {"sms": 100, "clock_mhz": 1000})
FIT = BackwardFit(channel_sum_cycles=2, column_sum_cycles=1, depthwise_tap_cycles=1)


@pytest.mark.parametrize(
    ("sums", "traits", "time_s"),
    [
        (10, {Trait.CHANNEL_SUMS}, 2e-3),
        (100, {Trait.CHANNEL_SUMS}, 2e-3),
        (400, {Trait.CHANNEL_SUMS}, 8e-3),
        (64, {Trait.COLUMN_SUMS}, 32e-3),
        (6400, {Trait.COLUMN_SUMS}, 64e-3),
        (10, {Trait.CHANNEL_SUMS, Trait.CHANNELS_LAST}, 1e-6),
        (64, {Trait.COLUMN_SUMS, Trait.GENERATED}, 1e-6),
    ],
)
def test_sums_of_a_million_take_as_long_as_the_busiest_sm(sums, traits, time_s):
    work = Work(Kind.REDUCE, "float16", elements=sums * 10**6, row=10**6, traits=frozenset(traits))
    assert retimed(work, Timing(1e-6, 0.0, 1e-6, "memory"), CARD, FIT).time_s == pytest.approx(time_s)


@pytest.mark.parametrize(("layout", "sums"), [(None, 2), ("channels_last", 0)])
def test_a_step_has_them_where_pytorch_runs_them(layout, sums):
    g = Graph()
    vectors = [g.weight(name, 16) for name in ("scale", "shift", "mean", "variance")]
    norm = g.op("norm", "BatchNormalization", g.input("x", 8, 16, 32, 32), *vectors)
    g.op("y", "Conv", norm, g.weight("filters", 16, 1, 3, 3), group=16, strides=[2, 2], pads=[1] * 4)
    run = costmodel.estimate(g, CARD, layout=layout, training=Training("sgd"))._run
    loops = [loop for task in run.order if (loop := slow_loop(task.kernel.work, CARD))]
    assert sorted(term for term, _ in loops) == ["channel_sum_cycles"] * sums + ["depthwise_tap_cycles"]
    assert dict(loops)["depthwise_tap_cycles"] == pytest.approx(8 * 16 * 32 * 32 * 9 / 100 * 1e-9)
