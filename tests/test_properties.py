"""What must hold of every estimate, on seeded graphs and on damaged copies of them."""

import json
import os
import random
import subprocess
import sys
from itertools import pairwise
from math import isfinite
from pathlib import Path

import networkx as nx
import onnx
import pytest

from costmodel import Cluster, CostModelError, estimate
from costmodel.passes.precision import DTYPES
from costmodel.runtimes.registry import RUNTIME_NAMES
from costmodel.schedule.policies import POLICIES
from tests.builders import ROUND, round_device
from tests.generated import random_model, random_tasks

TRIO = Cluster(dict.fromkeys("abc", ROUND), link_gb_s=1, link_latency_s=0.25)
MIXED = Cluster({"card": "l4", "cpu": "ryzen-5950x", "other card": "l4"})
CASES = sorted((Path(__file__).parent / "cases").glob("*.onnx"))
SEEDS = int(os.environ.get("COSTMODEL_TEST_SEEDS", 40))
SLACK = 1 + 1e-9


def check_schedule(est):
    kernels = est.rows("kernels")
    serial_s = sum(kernel.time_s for kernel in kernels)
    assert all(isfinite(kernel.time_s) and kernel.time_s >= 0 for kernel in kernels)
    assert est.critical_path_s / SLACK <= est.latency_s <= (serial_s + est.host_wait_s) * SLACK
    assert sum(row.time_s for row in est.rows("nodes")) == pytest.approx(serial_s)
    for lane in {kernel.lane for kernel in kernels}:
        spans = sorted((kernel.start_s, kernel.end_s) for kernel in kernels if kernel.lane == lane)
        assert all(first[1] <= second[0] for first, second in pairwise(spans))
    assert est.peak_memory_bytes >= 0
    assert str(est)
    json.dumps(est.to_dict(), allow_nan=False)


@pytest.mark.parametrize("policy", POLICIES)
def test_schedules_are_valid(policy):
    for seed in range(SEEDS):
        graph = random_tasks(seed)
        est = estimate(graph, TRIO, policy=policy)
        check_schedule(est)
        rows = {row.name: row for row in est.rows("nodes")}
        assert all(rows[a].end_s <= rows[b].start_s for a, b in graph.edges)


@pytest.mark.parametrize("placement", [None, "auto"])
def test_insertion_order_does_not_change_a_first_ready_schedule(placement):
    for seed in range(SEEDS):
        graph, shuffled, rng = random_tasks(seed), nx.DiGraph(), random.Random(seed)
        for data in graph.nodes.values() if placement else ():
            del data["device"]
        shuffled.add_nodes_from(rng.sample(list(graph.nodes(data=True)), len(graph)))
        shuffled.add_edges_from(rng.sample(list(graph.edges), graph.number_of_edges()))
        first, second = (estimate(g, TRIO, placement=placement) for g in (graph, shuffled))
        spans = [{k.name: (k.lane, k.start_s, k.end_s) for k in e.rows("kernels")} for e in (first, second)]
        assert spans[0] == spans[1]
        assert first.critical_path == second.critical_path


@pytest.mark.parametrize("runtime", RUNTIME_NAMES)
def test_every_runtime_and_precision_gives_a_valid_schedule(runtime):
    for seed in range(SEEDS):
        rng, proto = random.Random(seed), random_model(seed)
        del proto.graph.output[:-1]
        options = {"runtime": runtime, "dtype": rng.choice([None, *DTYPES]), "batch": rng.choice([1, 64])}
        device = rng.choice(["h100-sxm", "ryzen-5950x", "rpi5", MIXED])
        est = estimate(proto, device, placement="auto", include_transfers=seed % 2, **options)
        check_schedule(est)
        assert est.macs == estimate(proto, ROUND, batch=options["batch"]).macs


def test_a_faster_device_is_never_slower():
    faster = [round_device(memory_bandwidth_gb_s=20), round_device(peak_tflops={"float32": 0.02})]
    for seed in range(SEEDS):
        proto = random_model(seed)
        latency_s = estimate(proto, ROUND, batch=2).latency_s
        assert all(estimate(proto, device, batch=2).latency_s <= latency_s for device in faster)


def damaged_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 127, 255, rng.randrange(256)])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def damaged_graph(proto, rng):
    """Still a protobuf message, but with one part that makes no sense."""
    graph, odd = proto.graph, rng.choice([-7, -1, 0, 1, 3, 2**31, 2**62])
    victim = rng.choice(graph.node)
    match rng.randrange(6):
        case 0:
            victim.op_type = rng.choice(sorted(schema.name for schema in onnx.defs.get_all_schemas()))
            del victim.attribute[:]
        case 1:
            del victim.input[-1:]
        case 2:
            victim.input.insert(0, rng.choice(["", *(name for other in graph.node for name in other.output)]))
        case 3 if victim.attribute:
            attribute = rng.choice(victim.attribute)
            attribute.i, attribute.ints[:] = odd, [odd] * rng.randrange(5)
        case 4 if graph.initializer:
            rng.choice(graph.initializer).dims[:] = [odd] * rng.randrange(5)
        case _:
            for dimension in graph.input[0].type.tensor_type.shape.dim[rng.randrange(4) :]:
                dimension.dim_value = odd
    return proto.SerializeToString()


@pytest.mark.parametrize("damage", ["bytes", "graph"])
def test_a_damaged_model_gives_a_result_or_a_clear_error(tmp_path, damage):
    path, outcomes = tmp_path / "damaged.onnx", set()
    for seed in range(10 * SEEDS):
        rng = random.Random(seed)
        if damage == "bytes":
            path.write_bytes(damaged_bytes(rng.choice(CASES).read_bytes(), rng))
        else:
            path.write_bytes(damaged_graph(random_model(seed), rng))
        try:
            est = estimate(path, rng.choice(["l4", "ryzen-5950x"]), runtime=rng.choice(RUNTIME_NAMES))
        except CostModelError:
            outcomes.add("error")
        else:
            check_schedule(est)
            outcomes.add("result")
    assert outcomes == {"error", "result"}


def test_the_same_input_gives_the_same_bytes_in_another_process():
    command = [
        sys.executable,
        "-m",
        "costmodel",
        "estimate",
        "bert_base",
        "--device",
        "ryzen-5950x",
        "--json",
    ]
    first, second = (subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": s}) for s in "12")
    assert first == second
