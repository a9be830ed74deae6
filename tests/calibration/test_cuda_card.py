from types import SimpleNamespace

import pandas as pd
import pytest

import costmodel
from costmodel.calibration.budget import CalibrationWarning
from costmodel.calibration.gpu import cuda_card, fit_card
from costmodel.calibration.gpu.cuda_card import card_spec, kernel_task
from costmodel.calibration.gpu.kernel_graphs import SHAPES, graph_of
from costmodel.calibration.gpu.probes import kernel_list
from costmodel.common.errors import DeviceError
from costmodel.hardware.catalog import HOST_VARIABLE
from costmodel.measuring.pytorch.bench import Bench

torch = pytest.importorskip("torch", reason="needs the torch extra")


def properties(name, major, minor, sms, clock_mhz=1000, memory_mhz=1000, bus_bits=256, **more):
    return SimpleNamespace(
        name=name,
        major=major,
        minor=minor,
        multi_processor_count=sms,
        clock_rate=1000 * clock_mhz,
        memory_clock_rate=1000 * memory_mhz,
        memory_bus_width=bus_bits,
        total_memory=15 * 2**30,
        L2_cache_size=4 * 2**20,
        is_integrated=0,
        **more,
    )


def graph_for(row):
    shape = SHAPES[row["op"]]
    stored = "float32" if row["dtype"] == "tf32" else row["dtype"]
    return graph_of(shape(*(row[name] for name in shape._fields)), stored)


def test_a_listed_card_has_the_catalog_s_facts_and_its_own_memory():
    spec = card_spec(properties("Tesla T4", 7, 5, 40))
    assert (spec.name, spec.power_w, spec.memory_gib) == ("t4", 70, 15)


def test_another_card_is_worked_out_from_the_driver():
    """NVIDIA gives 29.8 and 59.5 TFLOP/s, and 760 GB/s."""
    spec = card_spec(properties("NVIDIA GeForce RTX 3080", 8, 6, 68, 1710, 9501, 320))
    found = (spec.peak_tflops["float32"], spec.peak_tflops["float16"], spec.memory_bandwidth_gb_s)
    assert found == pytest.approx((29.8, 59.5, 760), rel=0.01)


@pytest.mark.parametrize(
    ("card", "sibling"),
    [
        (properties("NVIDIA A100-SXM4-40GB", 8, 0, 14), "a100"),
        (properties("NVIDIA Future", 14, 0, 200), "rtx-pro-6000"),
        (properties("AMD Instinct MI300A", 9, 4, 228, gcnArchName="gfx942:sramecc+:xnack-"), "mi3"),
    ],
)
def test_a_slice_or_a_new_card_borrows_its_sm(card, sibling):
    spec = card_spec(card)
    assert spec.sms == card.multi_processor_count and sibling in spec.notes
    assert costmodel.estimate("mobilenet_v2", spec).latency_s > 0


def test_every_listed_kernel_is_the_one_that_the_fit_prices(monkeypatch):
    from torch.utils.flop_counter import FlopCounterMode

    monkeypatch.setattr(torch, "randn", lambda sizes, **_: torch.empty(sizes, device="meta"))
    estimator = costmodel.Estimator("h100-sxm", runtime="plain")
    for row in kernel_list(costmodel.device("h100-sxm")):
        if row["dtype"] == "float16" and row["timing"] == "graph":
            bench = Bench("cpu", row["dtype"])
            bench.place = lambda tensor: tensor
            with FlopCounterMode(display=False) as counter:
                result = kernel_task(row, bench)()
            est = estimator.estimate(graph_for(row))
            assert counter.get_total_flops() == 2 * est.macs, row
            assert result.shape == est.nodes["output_shapes"].iloc[-1][0], row


@pytest.fixture
def pretend_card(monkeypatch, tmp_path):
    """A T4 that takes half as long again as its spec says, and runs out of memory in attention."""
    estimator = costmodel.Estimator("t4")

    def latency_s(row, device):
        if row["op"] == "attention":
            raise torch.OutOfMemoryError("CUDA out of memory.\nMore text")
        layout = "channels_last" if row.get("layout") == "nhwc" else None
        return 1.5 * estimator.estimate(graph_for(row), layout=layout, runtime="tensorrt").latency_s

    monkeypatch.setenv(HOST_VARIABLE, str(tmp_path / "host.toml"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties("Tesla T4", 7, 5, 40))
    monkeypatch.setattr(cuda_card, "latency_s", latency_s)
    monkeypatch.setattr(cuda_card, "_MOST_ROUNDS", 1)


def test_calibrating_a_card_follows_its_timings(pretend_card, tmp_path):
    shares = []
    with pytest.warns(CalibrationWarning, match=r"did not run.*out of memory\.$"):
        spec = costmodel.calibrate(device="cuda:0", progress=lambda share, doing: shares.append(share))
    assert costmodel.device("host-gpu") == spec and spec.name == "host-gpu"
    assert not (tmp_path / "host.toml").exists() and shares[-1] == 1
    after, before = (costmodel.estimate("resnet50", d, batch=64, runtime="tensorrt") for d in (spec, "t4"))
    assert after.latency_s / before.latency_s == pytest.approx(1.5, rel=0.15)


def test_calibrating_without_a_card_says_so():
    with pytest.raises(DeviceError, match="There is no cuda:99"):
        costmodel.calibrate(device="cuda:99", save=False)


@pytest.mark.filterwarnings("ignore::costmodel.calibration.budget.CalibrationWarning")
def test_the_whole_check_runs_on_the_cpu(tmp_path, monkeypatch, capsys):
    from benchmarks import cuda_check

    # However busy this machine is, its times must not be refused as those of another device.
    monkeypatch.setattr("costmodel.calibration.gpu.card_fit._check_scale", lambda *_: None)
    assert cuda_check.main(["--device", "cpu", "--output", str(tmp_path)]) == 0
    table, spec = pd.read_csv(tmp_path / "models.csv"), costmodel.device(tmp_path / "spec.toml")
    assert sorted(table["batch"]) == [1, 1, 4, 4] and (table[["measured_s", "calibrated_s"]] > 0).all(
        axis=None
    )
    assert fit_card(cuda_check.REHEARSAL_SPEC, tmp_path / "kernels.csv").fitted.rows == spec.fitted.rows
    assert "rehearsal" in capsys.readouterr().out
