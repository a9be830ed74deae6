"""A command that fails, or is stopped, loses nothing and leaves nothing behind."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

import costmodel
from costmodel.cli import main
from tests.runtimes.onnxruntime.cases import CASES
from tests.zoo.test_zoo import CONFIG

COMMAND = [sys.executable, "-m", "costmodel"]
SIMULATE = "serving simulate m -d l4 --rate 10 --duration-s 1"
PLAN = "-d l4 --rate 10 --p99-s 1"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's devices and signals")


@pytest.fixture(autouse=True)
def a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m/1").mkdir(parents=True)
    Path("m/config.pbtxt").write_text('name: "m"\n')
    onnx.save(CASES["conv_residual"](), "m/1/model.onnx")
    Path("p.csv").write_text("name,time_us\nconv,12\n")
    os.link("p.csv", "linked.csv")
    costmodel.device("l4").save("card.toml")
    costmodel.estimate("m/1/model.onnx", "l4").report("saved.json")


def run(arguments):
    return main(arguments.split())


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("estimate resnet50 -d l4 --report b.json --report no/a.json", "no folder"),
        ("estimate resnet50 -d l4 --report a.pdf", ".html"),
        (f"estimate resnet50 -d l4 --report {'a' * 300}.json", "too long"),
        ("estimate resnet50 -d l4 --report m/config.pbtxt", "something else"),
        ("estimate resnet50 -d l4 --report a.json --report m/../a.json", "Two outputs"),
        ("sweep resnet50 -d l4 --report a.dot", "no .dot form"),
        ("measure resnet50 --report no/a.json", "no folder"),
        ("profile p.csv --report p.csv", "an input"),
        ("profile p.csv --report linked.csv", "an input"),
        ("compare resnet50 p.csv -d l4 --report ./p.csv", "an input"),
        ("report saved.json --report saved.json", "an input"),
        ("calibrate -o m", "folder"),
        ("fit p.csv -d card.toml -o card.toml", "an input"),
        (f"{SIMULATE} --write-stats m/config.pbtxt", "config"),
        (f"{SIMULATE} --write-stats m/1/model.onnx", "an input"),
        (f"{SIMULATE} --write-stats out --write-metrics out", "Two outputs"),
        (f"serving plan resnet50 {PLAN} --write-config m", "something else"),
        (f"serving plan resnet50 {PLAN} --write-config no/config.pbtxt", "no folder"),
    ],
    ids=lambda text: text[:60],
)
def test_a_bad_output_is_refused_before_the_work(arguments, cause, capsys):
    before = contents()
    assert run(arguments) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and cause in err
    assert contents() == before


def test_python_writers_keep_inputs_and_configs():
    before, profile = contents(), costmodel.read_profile("p.csv")
    estimate = costmodel.estimate("m/1/model.onnx", "l4")
    for write, path in [
        (profile.report, "p.csv"),
        (estimate.report, "m/config.pbtxt"),
        (costmodel.device("l4").save, "m/config.pbtxt"),
        (costmodel.device("l4").save, "m/1/model.onnx"),
    ]:
        with pytest.raises(costmodel.CostModelError, match="another name"):
            write(path)
    assert contents() == before


def test_a_file_gives_way_to_a_newer_one_of_its_kind():
    for name in ("card.toml", "saved.json"):  # as another process would have left them
        Path(name).write_text(Path(name).read_text() + "\n")
    costmodel.device("card.toml").replace(power_w=50.0).save("card.toml")
    assert costmodel.read_report("saved.json").name == "model"
    for _ in range(2):
        assert run("estimate mobilenet_v2 -d card.toml --report saved.json --report g.pbtxt") == 0
    assert costmodel.read_report("saved.json").specs["l4"]["power_w"] == 50


@on_linux
def test_a_pipe_is_written_into():
    os.mkfifo("pipe.json")
    with ThreadPoolExecutor() as threads:
        received = threads.submit(Path("pipe.json").read_text)
        assert run("estimate m/1/model.onnx -d l4 --report pipe.json") == 0
    assert json.loads(received.result())["report"] == "estimate" and Path("pipe.json").is_fifo()


def test_one_failed_report_does_not_lose_the_others(monkeypatch, capsys):
    def replace(draft, target, original=os.replace):
        if Path(target).name == "a.md":
            raise OSError(28, "No space left on device")
        original(draft, target)

    monkeypatch.setattr(os, "replace", replace)
    assert run("estimate m/1/model.onnx -d l4 --report a.md --report b.json") == 2
    assert "a.md: No space" in capsys.readouterr().err and costmodel.read_report("b.json").latency_s > 0


@on_linux
@pytest.mark.parametrize("cause", ["No space", "pipe is closed"])
def test_output_that_cannot_be_printed_is_one_line_and_loses_no_report(cause):
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full" if cause == "No space" else writer, "w") as output:
        arguments = ["estimate", "m/1/model.onnx", "-d", "l4", "--report", "a.json"]
        done = subprocess.run(COMMAND + arguments, stdout=output, stderr=subprocess.PIPE, text=True)
    wrote, failure = done.stderr.splitlines()
    assert (done.returncode, wrote) == (2, "Wrote a.json") and cause in failure
    assert costmodel.read_report("a.json").latency_s > 0


@on_linux
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_killed_sweep_leaves_no_worker(name):
    psutil = pytest.importorskip("psutil")
    batches = ",".join(map(str, range(1, 5000)))
    arguments = ["sweep", "resnet50", "-d", "l4", "-j", "2", "--batch", batches]
    with psutil.Popen(COMMAND + arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as sweep:
        while len(sweep.children()) < 3:  # two workers, and multiprocessing's resource tracker
            assert sweep.poll() is None
            time.sleep(0.05)
        children = sweep.children()
        sweep.send_signal(getattr(signal, name))
        try:
            sweep.communicate(timeout=60)  # stderr ends with the last process that shares it
        except subprocess.TimeoutExpired:
            for child in children:
                child.kill()
            raise
    assert sweep.returncode == {"SIGTERM": 143, "SIGKILL": -9}[name]


def test_results_survive_pickling():
    estimate, profile = costmodel.estimate("mobilenet_v2", "l4"), costmodel.read_profile("p.csv")
    for result in [
        estimate,
        profile,
        costmodel.compare(estimate, profile),
        costmodel.read_report("saved.json"),
        costmodel.estimate_llm(CONFIG | {"num_hidden_layers": 1}, "l4"),
        costmodel.device("l4"),
    ]:
        assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()
    largest = pickle.loads(pickle.dumps(costmodel.max_batch("mobilenet_v2", "l4", latency_s=1e-9)))
    assert (largest, largest.limited_by) == (0, "latency") and largest.estimate.latency_s > 0
    table = costmodel.sweep("mobilenet_v2", "l4", batch=[1, 2])
    assert pickle.loads(pickle.dumps(table)).equals(table)
