import numpy as np
import pandas as pd
import pytest

import costmodel
from costmodel.calibration.gpu.kernel_rows import as_measured, observe_kernels
from costmodel.calibration.gpu.predictor import Predictor
from costmodel.calibration.gpu.probes import kernel_list
from costmodel.calibration.gpu.timing_tables import read_timings
from costmodel.cli import main
from costmodel.hardware.gpu_fit import GpuFit
from costmodel.ir.work import Trait
from costmodel.timing.gpu.terms import shipped_defaults, term_values

#: A kernel that is timed alone has no model's Python around it.
CARD = costmodel.device("a10g").replace(fitted=GpuFit(values={"python_us": 1e-6}))


def timings_of(card, timing="graph", runtime="tensorrt"):
    """What the model itself predicts, as if it had been measured."""
    rows = [row | {"runtime": runtime, "timing": timing} for row in kernel_list(card)[::3]]
    estimator = costmodel.Estimator(card)
    measured = map(as_measured, read_timings([row | {"latency_us": 1} for row in rows]))
    estimates = [estimator.estimate(each.graph, **each.options) for each in measured]
    times_s = [each.latency_s - each.host_wait_s * (timing == "graph") for each in estimates]
    return [row | {"latency_us": 1e6 * time_s} for row, time_s in zip(rows, times_s, strict=True)]


@pytest.mark.parametrize(("timing", "runtime"), [("graph", "tensorrt"), ("wall", "pytorch")])
def test_the_fit_prices_a_kernel_as_estimate_does(timing, runtime):
    devices, rows = {"": CARD}, read_timings(timings_of(CARD, timing, runtime))
    predictor = Predictor(observe_kernels(rows, devices), devices)
    values = pd.DataFrame([term_values(CARD, shipped_defaults())]).to_numpy()
    assert pd.Series(predictor.latencies_s(values) / predictor.measured_s - 1).abs().quantile(0.95) < 1e-3


def test_a_users_table_moves_the_card_to_its_timings(tmp_path, capsys):
    real = CARD.replace(fitted=GpuFit(values={"dram_efficiency": 0.65, "launch_us": 4.0}))
    table, output = tmp_path / "my card.csv", tmp_path / "card.toml"
    pd.DataFrame(timings_of(real)).to_csv(table, sep=";", index=False, encoding="utf-8-sig")
    assert main(["fit", str(table), "--device", "a10g", "--output", str(output)]) == 0
    assert "Median error" in capsys.readouterr().out
    truth, before, after = (
        costmodel.estimate("resnet50", card, batch=64, dtype="float16").latency_s
        for card in (real, CARD, output)
    )
    assert abs(after / truth - 1) < abs(before / truth - 1) / 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"latency_us": 0.2}, "unit"), ({"dtype": "flaot16"}, "float16"), ({"m": -4}, "whole number")],
)
def test_a_wrong_table_is_refused(change, cause):
    row = {"m": 4096, "n": 4096, "k": 4096, "dtype": "fp16", "timing": "graph", "latency_us": 2000}
    with pytest.raises(costmodel.CostModelError, match=cause):
        costmodel.fit_card(CARD, [row | change])


def test_the_slopes_are_those_of_the_latencies():
    devices, rows = {"": CARD}, read_timings(timings_of(CARD, "wall", "pytorch"))
    predictor = Predictor(observe_kernels(rows, devices), devices)
    values = np.array([list(term_values(CARD, shipped_defaults()).values())])
    direction = 1e-7 * np.random.default_rng(0).normal(size=values.size)
    change_s = predictor.latencies_s(values * np.exp(direction)) - predictor.latencies_s(values)
    assert predictor.slopes_s(values) @ direction == pytest.approx(change_s, rel=1e-3, abs=1e-16)


def test_a_row_says_whether_its_attention_wrote_a_cache():
    row = {"q_len": 64, "kv_len": 256, "heads": 8, "head_dim": 64, "causal": 1, "dtype": "bf16"}
    rows = [row | {"op": op, "timing": "graph", "latency_us": 20} for op in ("attention", "cached_attention")]
    bare, cached = (each.lowered.kernels[0][0] for each in observe_kernels(read_timings(rows), {"": CARD}))
    assert Trait.KV_CACHE in cached.traits - bare.traits
    assert (cached.attention, cached.bytes) == (bare.attention, bare.bytes)


def test_a_float32_row_is_priced_without_tf32():
    row = {"m": 512, "n": 512, "k": 512, "dtype": "fp32", "timing": "graph", "latency_us": 20}
    (observation,) = observe_kernels(read_timings([row]), {"": CARD})
    assert [work.dtype for work, _ in observation.lowered.kernels] == ["float32"]
