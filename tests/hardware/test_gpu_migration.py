"""Specs that were fitted when the GPU model had other terms."""

import tomllib
from pathlib import Path

import pytest

import costmodel
from costmodel.hardware.gpu_fit import TERMS, GpuFit
from costmodel.hardware.gpu_migration import RETIRED, current_values

#: `fit_card` wrote it in format 1, from timings of a card that is slower than its datasheet says.
CALIBRATED = Path(__file__).with_name("calibrated_format_1.toml")
OLD_TERMS = Path(__file__).with_name("terms_of_format_1.txt").read_text().split()


def test_a_calibrated_spec_is_saved_again_as_it_was(tmp_path):
    again = costmodel.device(CALIBRATED).save(tmp_path / "again.toml")
    assert tomllib.loads(again.read_text())["fitted"] == tomllib.loads(CALIBRATED.read_text())["fitted"]


@pytest.mark.parametrize(("dtype", "then_ms"), [("float16", 60.5), ("float32", 135.3)])
def test_it_predicts_about_what_it_did(dtype, then_ms):
    est = costmodel.estimate("resnet50", CALIBRATED, batch=64, dtype=dtype)
    assert 1e3 * est.latency_s == pytest.approx(then_ms, rel=0.1)
    assert any("conv_issue_us" in note and "no longer" in note for note in est.notes)


def test_every_old_term_opens_and_becomes_one_of_today_or_none():
    fit = GpuFit(values=dict.fromkeys(OLD_TERMS, 0.5))
    assert set(current_values(fit.values, 72.0)) <= set(TERMS) and RETIRED.isdisjoint(TERMS)
    assert costmodel.estimate("mobilenet_v2", costmodel.device("l4").replace(fitted=fit)).latency_s > 0


def test_the_cores_take_over_the_boards_power_unless_they_were_fitted_again():
    old = {"tensor_watts": 1.5, "board_watts": 25.0}
    assert current_values(old, 100.0) == {"tensor_core_watts": 2.0}
    assert current_values(old | {"tensor_core_watts": 3.0}, 100.0) == {"tensor_core_watts": 3.0}


def test_a_calls_time_is_shared_among_the_layers_of_software():
    layers = {"driver_issue_us": 4.0, "dispatch_us": 2.0, "layer_dispatch_us": 14.0}
    assert current_values({"issue_us": 6.0, "norm_issue_us": 20.0}, None) == layers


def test_fitting_again_leaves_only_todays_terms():
    row = {"m": 4096, "n": 4096, "k": 4096, "dtype": "fp16", "timing": "graph", "latency_us": 3500}
    values = costmodel.fit_card(CALIBRATED, [row]).fitted.values
    assert set(values) <= set(TERMS) and "plain_core_watts" in values
