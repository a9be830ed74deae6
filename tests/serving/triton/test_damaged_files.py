"""A damaged file gives a result or a CostModelError, and nothing else."""

import random
import re

import pytest

from costmodel import CostModelError, serving
from tests.serving.triton.helpers import RECORDINGS

PROBE = RECORDINGS / "probe_maxq_per_level"
NUMBERS = [
    b"-1",
    b"0",
    b"1e999",
    b"NaN",
    b"null",
    b"[]",
    b'"x"',
    b"2147483647",
    b"9" * 19,
    b"9" * 400,
    b"0.5",
]


def damage(data, rng):
    start = rng.randrange(len(data))
    number = rng.choice(list(re.finditer(rb"\d+", data)))
    return rng.choice(
        [
            data[:start],
            data[:start] + data[start + rng.randint(1, 30) :],
            data[:start] + bytes([rng.choice(b'\x00\xff"{}[],;:\n\\-')]) + data[start + 1 :],
            data[:start] + data[start : start + 40] * 2 + data[start + 40 :],
            *[data[: number.start()] + rng.choice(NUMBERS) + data[number.end() :]] * 3,
        ]
    )


@pytest.mark.parametrize("name", ["config.pbtxt", "requests.csv", "stats.json"])
def test_damaged_copies(tmp_path, name):
    rng, refused, copies = random.Random(name), 0, 200
    files = {file.name: file for file in PROBE.iterdir()} | {name: tmp_path / name}
    for _ in range(copies):
        files[name].write_bytes(damage((PROBE / name).read_bytes(), rng))
        try:
            stats = serving.read_stats(files["stats.json"])
            result = serving.simulate(files["config.pbtxt"], stats, serving.Replay(files["requests.csv"]))
            assert (result.requests.latency_s >= 0).all() and "requests" in str(result)
            assert len(result.compare(stats))
        except CostModelError:
            refused += 1
    assert 0 < refused < copies
