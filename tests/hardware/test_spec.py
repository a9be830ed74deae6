import pickle
import random

import pytest

import costmodel
from costmodel.common.errors import CostModelError, DeviceError
from costmodel.hardware.catalog import catalog
from costmodel.hardware.cpu_fit import CpuFit

MINIMAL = """\
format = 1
name = "my-npu"
kind = "accelerator"
memory_gib = 16
memory_bandwidth_gb_s = 100

[peak_tflops]
float32 = 2.0
float16 = 8.0
"""


@pytest.fixture
def read(tmp_path):
    def from_text(text):
        path = tmp_path / "my späc 日本.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return costmodel.device(path)

    return from_text


def test_minimal_spec(read):
    npu = read(MINIMAL)
    assert (npu.memory_bytes, npu.bandwidth_bytes_s, npu.overlap) == (16 * 2**30, 100e9, 1.0)
    assert read(MINIMAL.replace("memory_gib = 16\n", "")).memory_bytes is None


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + MINIMAL,
        MINIMAL.replace("\n", "\r\n"),
        MINIMAL.upper().replace("MY-NPU", "my-npu"),
        "# My NPU\n\n" + MINIMAL.replace(" = ", "\t=\t"),
        MINIMAL.replace("float", "fp"),
    ],
)
def test_files_as_people_save_them(read, text):
    assert read(text) == read(MINIMAL)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("memory_bandwidth_gb_s", "memory_bandwith_gb_s", "Did you mean 'memory_bandwidth_gb_s'"),
        ("float16", "flaot16", "Did you mean 'float16'"),
        ("format = 1", "format = 2\nnew_key = 1", "format 2.*Upgrade"),
        ("format = 1", "", "'format' is missing"),
        ('name = "my-npu"', "", "'name' is missing"),
        ('"accelerator"', '"tpu"', "'kind' should be 'cpu', 'gpu' or 'accelerator'"),
        ("= 16", "= 16\nMEMORY_GIB = 8", "twice"),
        ("= 8.0", "= 8.0\nfp16 = 9.0", "twice"),
        ("= 16", "= 16\noverlap = 1.5", "overlap"),
        ("= 16", "= 16\noverlap = nan", "overlap"),
        ("= 16", "= 16\nsms = 0", "sms"),
        ("= 16", '= 16\ncompute_capability = "sm_86"', "compute_capability"),
        ("float32 = 2.0\nfloat16 = 8.0", "", "at least one rate"),
        ("= 8.0", "= 8.0\n[fitted]\nrows = 1", "fitted values"),
        ("= 8.0", '= 8.0\n[[sources]]\ntitel = "x"', "Did you mean 'title'"),
        ("= 100", "= ", "not a valid TOML.*line 5"),
    ],
)
def test_mistakes_are_named(read, old, new, message):
    with pytest.raises(DeviceError, match=message) as caught:
        read(MINIMAL.replace(old, new))
    assert "späc" in str(caught.value)


@pytest.mark.parametrize("rate", ["0", "-1", "nan", "inf", "true", '"fast"', "1e999", "9" * 400])
@pytest.mark.parametrize("line", ["memory_bandwidth_gb_s = 100", "float32 = 2.0", "memory_gib = 16"])
def test_rates_are_positive_and_finite(read, line, rate):
    key = line.split()[0]
    with pytest.raises(DeviceError, match=key):
        read(MINIMAL.replace(line, f"{key} = {rate}"))


def test_damaged_files_give_a_device_or_our_error(read):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        data = bytearray(rng.choice(catalog()).to_toml().encode())
        start = rng.randrange(len(data))
        data[start : start + rng.randrange(30)] = rng.choices(b'\xff\x00"[]=.-\n09ae', k=rng.randrange(3))
        try:
            assert read(bytes(data)).peak("float16", matrix=True).flops_per_s > 0
        except CostModelError:
            refused += 1
    assert 0 < refused < 300


def test_saving_loses_nothing(tmp_path):
    fit = CpuFit(cpu='A "quoted"\nname', runtime="onnxruntime 1.0", threads=2, noise=0.1 + 0.2)
    for spec in [*catalog(), costmodel.device("rpi5").replace(fitted=fit)]:
        path = spec.save(tmp_path / "spec.toml")
        again = costmodel.device(path)
        assert again == spec and hash(again) == hash(spec)
        assert again.to_toml() == path.read_text()
        assert pickle.loads(pickle.dumps(spec)) == spec


def test_datasheet_drops_only_the_fit():
    plain = costmodel.device("rpi5").datasheet()
    fitted = plain.replace(fitted={"cpu": "x", "runtime": "y", "threads": 1})
    assert fitted != plain and fitted.datasheet() == plain


def test_a_fit_belongs_to_its_kind_of_device():
    with pytest.raises(DeviceError, match="fitted"):
        costmodel.device("t4").replace(fitted=CpuFit(cpu="x", runtime="y", threads=1))
    with pytest.raises(DeviceError, match="Did you mean 'threads'"):
        costmodel.device("rpi5").replace(fitted={"cpu": "x", "runtime": "y", "thread": 1})
