"""Scripted arrivals on a real Triton server, each showing one rule."""

import json

import pandas as pd
import pytest

from costmodel import serving
from tests.serving.triton.helpers import RECORDINGS, memberships

PROBES = sorted(RECORDINGS.glob("probe_*"))


def simulate(folder, overhead_s):
    scenario = json.loads((folder / "scenario.json").read_text())
    return serving.simulate(
        folder / "config.pbtxt",
        lambda samples: (scenario["a_ms"] + scenario["b_ms"] * samples) / 1e3,
        serving.Replay(folder / "requests.csv"),
        execution_overhead_s=overhead_s,
        request_overhead_s=overhead_s,
    )


def counts(stats):
    model = stats.model
    by_size = {row["batch_size"]: row["compute_infer"]["count"] for row in model["batch_stats"]}
    by_name = {name: duration["count"] for name, duration in model["inference_stats"].items()}
    return by_size, by_name, model["inference_count"], model["execution_count"], model["last_inference"] > 0


def test_every_probe_is_here():
    assert len(PROBES) == 17


@pytest.mark.parametrize("overhead_s", [0.0, 0.002])
@pytest.mark.parametrize("folder", PROBES, ids=lambda folder: folder.name)
def test_probe(folder, overhead_s):
    real, result = pd.read_csv(folder / "requests.csv"), simulate(folder, overhead_s)
    assert list(result.requests.outcome) == list(real.outcome)
    assert memberships(result.requests) == memberships(real)
    assert list(result.requests.latency_s) == pytest.approx(list(real.latency_ms / 1e3), abs=0.025)
    assert counts(result.stats()) == counts(serving.read_stats(folder / "stats.json"))
