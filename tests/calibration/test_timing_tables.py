import pytest

import costmodel
from costmodel.calibration.gpu.timing_tables import read_timings

COMMON = {"dtype": "fp16", "timing": "graph", "latency_us": 20}
CONV = {"c_in": 8, "h": 32, "w": 32, "c_out": 16, "kh": 3, "kw": 3}
ATTENTION = {"q_len": 64, "kv_len": 64, "heads": 8, "head_dim": 32}


def shape_of(row):
    return read_timings([COMMON | row])[0].shape


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (CONV | {"Batch Size": 4}, CONV | {"batch": 4}),
        (CONV | {"stride": 2, "padding": 1}, CONV | {"stride_h": 2, "stride_w": 2, "pad_h": 1, "pad_w": 1}),
        (CONV | {"dilation": 1}, CONV),
        (ATTENTION | {"is_causal": True, "num_kv_heads": 2}, ATTENTION | {"causal": 1, "kv_heads": 2}),
        ({"seq_len": 64, "num_heads": 8, "head_size": 32}, ATTENTION),
    ],
)
def test_the_usual_names_of_columns(theirs, ours):
    assert shape_of(theirs) == shape_of(ours)


@pytest.mark.parametrize(
    ("row", "column"),
    [
        (CONV | {"dilation": 2}, "dilation"),
        (CONV | {"n": 32}, "n is"),
        (CONV | {"batch": 2, "batch_size": 4}, "batch_size"),
        (CONV | {"minibatch": 4}, "minibatch"),
        (ATTENTION | {"sliding_window": 16}, "sliding_window"),
        ({"op": "relu", "rows": 8, "cols": 8, "batch": 4}, "batch"),
    ],
)
def test_a_column_that_would_change_the_kernel_is_refused(row, column):
    with pytest.raises(costmodel.CostModelError, match=column):
        shape_of(row)


def test_any_other_column_is_named():
    with pytest.warns(UserWarning, match="'images'"):
        shape_of(CONV | {"images": 4})
