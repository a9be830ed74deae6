from pathlib import Path

import pandas as pd
import pytest

from costmodel import serving
from tests.builders import Graph

pytest.importorskip("tritonclient", reason="needs the serving extra")

RECORDINGS = Path(__file__).parent / "recordings"


def config(batching=None, max_batch_size=8, more=""):
    scheduler = "" if batching is None else f"dynamic_batching {{ {batching} }}"
    return serving.parse_config(f'name: "m" max_batch_size: {max_batch_size} {scheduler} {more}')


def replay(send_s, **columns):
    return serving.Replay(pd.DataFrame({"send_s": send_s, **columns}))


def one_second(batch_size):
    return 1.0


def memberships(requests):
    ran = requests[requests.batch_id >= 0]
    return [list(rows) for _, rows in sorted(ran.groupby("batch_id").groups.items())]


def dense(batch="batch", features=1000):
    """On the round device, a sample takes 0.2 ms of arithmetic, and reading the weights 0.4 ms."""
    graph = Graph(name="dense")
    graph.op("y", "MatMul", graph.input("x", batch, features), graph.weight("w", 1000, 1000))
    return graph


def sequences(length="seq", first="batch"):
    """On the round device, a token takes 0.2 ms."""
    graph = Graph()
    graph.op("y", "MatMul", graph.input("x", first, length, 1000), graph.weight("w", 1000, 1000))
    return graph


def with_unknown_op():
    graph = dense()
    graph.op("mystery", "custom.Mystery", "y")
    return graph
