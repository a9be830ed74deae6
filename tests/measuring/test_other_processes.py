import sys
import time

import pytest

import costmodel
from costmodel.measuring import session
from costmodel.measuring.other_processes import running_s, without_interruptions
from costmodel.profiles.kernel_times import TimedKernel
from tests.measuring.test_measure_and_compare import product

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux times a thread finely")


@on_linux
def test_one_thread_is_not_charged_for_the_time_in_which_it_did_not_run():
    alone_s, of_two_s = (running_s(lambda: time.sleep(0.05), threads) for threads in (1, 2))
    assert alone_s < 0.025 < of_two_s


def test_the_excess_is_taken_from_what_the_kernels_have_beyond_a_time_slice():
    kernels = [TimedKernel(str(ms), ms * 1e-3) for ms in (1.0, 5.5, 9.5)]
    for total_ms, times_ms in ((10, [1.0, 3.5, 5.5]), (20, [1.0, 5.5, 9.5])):
        found = without_interruptions(kernels, total_ms * 1e-3)
        assert [1e3 * kernel.time_s for kernel in found] == pytest.approx(times_ms)


@on_linux
def test_measure_leaves_out_the_spells_of_others_and_says_so(monkeypatch):
    pytest.importorskip("onnxruntime")
    timed = session.wall_and_running_s
    monkeypatch.setattr(
        session, "wall_and_running_s", lambda run, threads: timed(lambda: (time.sleep(0.05), run()), threads)
    )
    run = costmodel.measure(product(), runs=2, warmup=0)
    assert run.latency_s < 0.025 < min(run.run_times_s) and any("had the core" in note for note in run.notes)
