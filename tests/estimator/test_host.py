"""The host that launches a GPU's kernels: its speed, its waits, and how they are reported."""

import json

import pytest

import costmodel
from costmodel import CostModelError, estimate
from costmodel.cli import main
from costmodel.hardware.cpu_fit import CpuFit
from tests.builders import Graph

BOUND_BY_THE_HOST = {"graph": "mobilenet_v2", "device": "h100-sxm", "dtype": "float16"}


def negations(g, x, count=100):
    for index in range(count):
        x = g.op(f"negated {index}", "Neg", x)
    return g


def test_a_host_twice_as_slow_doubles_a_run_that_it_bounds_and_no_kernel():
    usual, slow = (estimate(**BOUND_BY_THE_HOST, host_cpu=factor) for factor in (1, 2))
    assert slow.latency_s == pytest.approx(2 * usual.latency_s, rel=0.01)
    assert slow.kernels.time_s.tolist() == usual.kernels.time_s.tolist()
    assert (slow.host_cpu, slow.to_dict()["host_cpu"]) == (2, 2) and "2 times as slow" in str(slow)


def test_waiting_for_the_host_is_no_nodes_time():
    est = estimate(**BOUND_BY_THE_HOST)
    assert est.host_wait_s > est.latency_s / 2 and est.bottleneck == "launch"
    assert est.nodes.time_s.sum() + est.host_wait_s == pytest.approx(est.latency_s)
    assert est.kernels.time_s.sum() == pytest.approx(est.nodes.time_s.sum())
    assert "the GPU waits" in str(est)


def test_a_cuda_graph_needs_the_host_only_once():
    usual, slow = (estimate(**BOUND_BY_THE_HOST, cuda_graph=True, host_cpu=factor) for factor in (1, 2))
    assert 0 < slow.host_wait_s == pytest.approx(2 * usual.host_wait_s) and slow.host_wait_s < 1e-4


def test_a_cpu_stands_for_its_measured_dispatch_or_else_its_clock():
    cpu = costmodel.device("epyc-7742").replace(clock_mhz=4800)
    measured = cpu.replace(fitted=CpuFit(cpu="any", runtime="any", threads=1, dispatch_us=0.5))
    for host, factor, is_noted in ((cpu, 0.5, True), (measured, 0.25, False)):
        est = estimate(**BOUND_BY_THE_HOST, host_cpu=host)
        assert est.latency_s == estimate(**BOUND_BY_THE_HOST, host_cpu=factor).latency_s
        assert est.host_cpu == "epyc-7742" and any("its clock" in note for note in est.notes) == is_noted


@pytest.mark.parametrize("host", [0, -1, float("nan"), True, "l4", "no-such-cpu", [1]])
def test_what_is_no_host_is_refused(host):
    with pytest.raises(CostModelError, match=r"host_cpu|Unknown device"):
        estimate("mobilenet_v2", "l4", host_cpu=host)


def test_the_host_issues_nothing_until_it_has_read_a_size():
    g = Graph()
    big = g.op("big", "MatMul", g.input("x", 2048, 2048), g.weight("w", 2048, 2048))
    found = g.op("found", "NonZero", g.op("row", "ReduceMax", big, keepdims=0, axes=(0,)))
    whole = estimate(negations(g, g.op("cast", "Cast", found, to=1)), "l4", shapes={"found": (1, 100)})
    rest = Graph()
    rest_s = estimate(negations(rest, rest.input("x", 1, 100)), "l4").latency_s
    assert whole.latency_s == pytest.approx(whole.nodes.end_s["found"] + rest_s, rel=0.03)


def test_a_copy_from_pageable_memory_is_slower_than_the_link_and_holds_the_host_up():
    g = Graph()
    negations(g, g.op("top", "ReduceMax", g.input("x", 10**7)))
    on_card, copied = (estimate(g, "l4", include_transfers=include) for include in (False, True))
    copy_s = copied.kernels.set_index("op").time_s["HostToDevice"]
    assert copy_s > 1.5 * 4e7 / 31.5e9
    assert copied.latency_s == pytest.approx(on_card.latency_s + copy_s, rel=0.02)


def test_hosts_can_be_swept():
    table = costmodel.sweep("mobilenet_v2", "l4", host_cpu=[0.5, "rpi4", costmodel.device("rpi5")])
    assert table.host_cpu.tolist() == [0.5, "rpi4", "rpi5"]
    assert table.latency_s.rank().tolist() == [1, 3, 2]


@pytest.mark.parametrize(("text", "host"), [("0.5", 0.5), ("epyc-7742", "epyc-7742")])
def test_the_flag_takes_a_number_or_a_name(capsys, text, host):
    main(["estimate", "mobilenet_v2", "-d", "l4", "--host-cpu", text, "--json"])
    assert json.loads(capsys.readouterr().out)["host_cpu"] == host
