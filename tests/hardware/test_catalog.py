import pytest

import costmodel
from costmodel.common.errors import DeviceError
from costmodel.hardware import catalog


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("H100_SXM", "h100-sxm"),
        (" h100 sxm ", "h100-sxm"),
        ("h100", "h100-sxm"),
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("NVIDIA A100-SXM4-40GB", "a100-sxm4-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie-80gb"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("rtx4090", "rtx-4090"),
        ("Tesla T4", "t4"),
        ("Jetson Orin", "jetson-agx-orin"),
    ],
)
def test_names_and_aliases(text, name):
    assert costmodel.device(text).name == name


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ("h100-sxn", "Did you mean 'h100-sxm'"),
        ("rtx 4080", "'rtx-4090'"),
        ("zzz", "costmodel devices"),
        ("", "Unknown device"),
        ("nul\0", "Unknown device"),
        ("missing.toml", "no device spec at missing.toml"),
        (None, "not None"),
    ],
)
def test_an_unknown_device_is_an_error(wrong, message):
    with pytest.raises(DeviceError, match=message):
        costmodel.device(wrong)


def test_an_exact_name_reads_one_file():
    catalog._catalog_device.cache_clear()
    costmodel.device("l4")
    assert catalog._catalog_device.cache_info().misses == 1


def test_host_is_the_saved_calibration(tmp_path, monkeypatch):
    monkeypatch.setenv(catalog.HOST_VARIABLE, str(tmp_path / "host.toml"))
    with pytest.raises(DeviceError, match="costmodel calibrate"):
        costmodel.device("host")
    for name in ("rpi4", "rpi5"):
        costmodel.device(name).save(catalog.host_spec_path())
        assert costmodel.device("HOST").name == name


def test_every_name_and_alias_leads_to_its_own_device():
    for spec in catalog.catalog():
        assert catalog.spec_path(spec.name).is_file()
        assert {costmodel.device(name).name for name in (spec.name, spec.title, *spec.aliases)} == {spec.name}


def test_every_spec_says_which_figures_were_checked():
    for spec in catalog.catalog():
        checked = {figure for source in spec.sources for figure in source.figures}
        unchecked = set(spec.notes.partition("Not checked: ")[2].rstrip(".").split(", "))
        assert checked <= {*spec.to_dict(), *spec.peak_tflops}
        assert {"memory_bandwidth_gb_s", "clock_mhz", *spec.peak_tflops} <= checked ^ unchecked


def test_nvidia_peaks_agree_with_the_sms_and_clock():
    for spec in catalog.catalog():
        if spec.cuda_capability:
            lanes = spec.peak_tflops["float32"] * 1e6 / (2 * spec.sms * spec.clock_mhz)
            assert lanes in (pytest.approx(64, rel=0.01), pytest.approx(128, rel=0.01)), spec.name


def test_the_table_has_a_row_a_device():
    table = costmodel.devices()
    assert list(table["name"]) == list(table.index) == [spec.name for spec in catalog.catalog()]
    assert table.loc["t4", "float16_tflops"] == 65.1
