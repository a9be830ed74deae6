"""Damaged copies of each text format give a result or a CostModelError. Serving's are in tests/serving."""

import contextlib
import json
import math
import random
import re
from pathlib import Path

import pytest

import costmodel
from costmodel.calibration.gpu.timing_tables import read_timings
from tests.profiles.test_readers import ONNXRUNTIME, SAMPLES
from tests.reports.results import awkward_graph
from tests.zoo.test_zoo import CONFIG

STORED = Path(__file__).parent / "stored/format-1"
WORDS = [
    "",
    "0",
    "-1",
    "nan",
    "inf",
    "1e999",
    "1e-320",
    "9" * 40,
    "true",
    "null",
    "[]",
    "{}",
    '"x"',
    "\0",
    "é",
]
GRAPH = awkward_graph()


def on_spec(path):
    est = costmodel.estimate(GRAPH, path)
    assert 0 <= est.latency_s < math.inf and str(est)


def on_profile(path):
    profile = costmodel.read_profile(path)
    assert 0 <= profile.kernel_sum_s < math.inf and str(profile)


def on_config(path):
    assert 0 < costmodel.estimate(costmodel.zoo.decoder(path), "l4").latency_s < math.inf


def as_text(contents):
    return contents if isinstance(contents, str) else json.dumps(contents)


FORMATS = {
    **{path.name: (path.read_text(), on_spec) for path in sorted(STORED.glob("*.toml"))},
    **{path.name: (path.read_text(), costmodel.read_report) for path in sorted(STORED.glob("*.json"))},
    **{name.removesuffix(".gz"): (as_text(sample), on_profile) for name, sample in SAMPLES.items()},
    "onnxruntime.json": (as_text(ONNXRUNTIME), on_profile),
    "config.json": (as_text(CONFIG | {"num_hidden_layers": 1}), on_config),
    "kernels.csv": ("op,dtype,timing,m,n,k,latency_us\nlinear,fp16,graph,64,64,64,6.1\n", read_timings),
}


def damaged(text, rng):
    if rng.random() < 0.2:
        return text[: rng.randrange(len(text))]
    token = rng.choice(
        list(re.finditer(r'"[^"\n]*"|[\w.+-]+|\S' if rng.random() < 0.5 else r"\d[\d.]*", text))
    )
    return text[: token.start()] + rng.choice(WORDS) + text[token.end() :]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FORMATS)
def test_a_result_or_a_clear_error(name, tmp_path, rounds=60):
    (text, use), rng, path = FORMATS[name], random.Random(name), tmp_path / name
    path.write_text(text)
    use(path)
    for _ in range(rounds):
        path.write_text(damaged(text, rng))
        with contextlib.suppress(costmodel.CostModelError):
            use(path)
