import pytest

import costmodel
from tests.builders import round_device
from tests.planning.test_sweep import graph_of


def test_memory_stops_it_at_the_last_size_that_fits():
    found = costmodel.max_batch("resnet50", "t4")
    fits = [costmodel.estimate("resnet50", "t4", batch=size).fits for size in (found, found + 1)]
    assert fits == [True, False] and found.limited_by == "memory"


def test_latency_stops_any_dimension():
    found = costmodel.max_batch("bert_base", "l4", dim="seq", latency_s=0.006, runtime="plain", batch=4)
    at, past = (
        costmodel.estimate("bert_base", "l4", runtime="plain", batch=4, dims={"seq": size}).latency_s
        for size in (found, found + 1)
    )
    assert at <= 0.006 < past and found.limited_by == "latency"


def test_it_is_zero_where_nothing_passes():
    found = costmodel.max_batch("resnet50", "t4", latency_s=1e-6)
    assert found == 0 and found.estimate.latency_s > 1e-6


def test_it_needs_a_limit_and_a_dimension():
    with pytest.raises(costmodel.CostModelError, match="memory"):
        costmodel.max_batch("resnet50", round_device())
    with pytest.raises(costmodel.CostModelError, match="'seq'"):
        costmodel.max_batch("bert_base", "l4", dim="sqe")


def test_the_batch_is_not_taken_to_be_the_first_axis():
    time_major = costmodel.max_batch(graph_of("seq,N,512"), "l4", dims={"seq": 128})
    assert time_major.estimate.dims == {"seq": 128, "N": time_major}
    assert costmodel.max_batch(graph_of("?,65536"), "l4") == time_major
    for shape in ("samples", "seq,512"):
        with pytest.raises(costmodel.CostModelError, match="dim="):
            costmodel.max_batch(graph_of(shape), "l4")
