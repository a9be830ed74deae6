import subprocess
import sys

import pytest

from costmodel import serving
from costmodel.common.errors import FileError, OptionError
from tests.serving.triton.helpers import RECORDINGS, one_second, replay

CLASSIFIER = """
platform: "onnxruntime_onnx"  # the older way to name a backend
max_batch_size: 16
input [ { name: "x" data_type: TYPE_FP32 dims: [ 12 ] reshape { shape: [ 3, 4 ] } },
        { name: "mask" data_type: TYPE_BOOL dims: [ -1 ] optional: true } ]
output { name: "y" data_type: TYPE_FP32 dims: 3 label_filename: "labels.txt" }
dynamic_batching {
  preferred_batch_size: [ 8, 4 ]  max_queue_delay_microseconds: 500
  priority_levels: 2  default_priority_level: 2
  priority_queue_policy { key: 1 value { timeout_action: DELAY default_timeout_microseconds: 2000 } }
}
"""


def model_folder(root, name="классификатор 1", text=CLASSIFIER, versions=("1", "2", "10", "011", "old")):
    folder = root / name
    for version in versions:
        (folder / version).mkdir(parents=True)
    (folder / "config.pbtxt").write_bytes(text.encode())
    (folder / "labels.txt").write_text("cat\ndog\nfox\n")
    return folder


def test_a_model_folder_is_read_whole(tmp_path):
    read = serving.read_config(model_folder(tmp_path, text="\ufeff" + CLASSIFIER.replace("\n", "\r\n")))
    assert (read.name, read.version, read.backend) == ("классификатор 1", 10, "onnxruntime")
    assert [(x.dims, x.optional) for x in read.inputs] == [((3, 4), False), ((-1,), True)]
    batching = read.batching
    assert (batching.preferred_sizes, batching.delay_s, batching.stages) == ((4, 8), 0.0005, False)
    assert (batching.policies[1].timeout_s, batching.policies[1].rejects) == (0.002, False)
    assert serving.parse_config(read.to_pbtxt()).message == read.message


def test_versions(tmp_path):
    folder = model_folder(tmp_path)
    older = serving.read_config(folder, version=2)
    assert serving.simulate(older, one_second, replay([0])).stats().model["version"] == "2"
    assert "does not serve version 2" in older.notes[0]
    with pytest.raises(OptionError, match=r"no version 3.*\[1, 2, 10\]"):
        serving.read_config(folder, version=3)
    pinned = model_folder(tmp_path, "pinned", CLASSIFIER + "version_policy { specific { versions: [1, 2] } }")
    assert serving.read_config(pinned / "config.pbtxt").version == 2


def test_a_repository_of_several_models_needs_a_name(tmp_path):
    model_folder(tmp_path, "first")
    assert serving.read_config(tmp_path).name == "first"
    model_folder(tmp_path, "second")
    assert serving.read_config(tmp_path, model="second").name == "second"
    with pytest.raises(OptionError, match="several models"):
        serving.read_config(tmp_path)
    with pytest.raises(OptionError, match="Did you mean 'second'"):
        serving.read_config(tmp_path, model="secnd")


def test_a_label_file_must_be_there_but_may_hold_anything(tmp_path):
    folder = model_folder(tmp_path)
    (folder / "labels.txt").write_bytes("cat\r\nbär\r\n".encode("latin-1"))
    assert serving.read_config(folder).label_counts == {"y": 2}
    (folder / "labels.txt").unlink()
    with pytest.raises(FileError, match=r"labels\.txt"):
        serving.read_config(folder)
    with pytest.raises(FileError, match="outside"):
        serving.read_config(model_folder(tmp_path, "out", CLASSIFIER.replace("labels.txt", "../labels.txt")))


def test_the_json_of_a_running_server_is_a_config_too():
    served = serving.read_config(RECORDINGS / "formats" / "config_as_served.json")
    assert (served.name, served.batching.preferred_sizes, served.batching.stages) == ("sleep", (8,), True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sequence_batching {}", "sequence_batching is not modelled"),
        ('platform: "ensemble" ensemble_scheduling {}', "ensemble_scheduling .* is not modelled"),
        ("model_transaction_policy { decoupled: true }", "decoupled is not modelled"),
        ('name: "m"\nMax_Batch_Size: 4', "line 2.*Did you mean 'max_batch_size'"),
        ("dynamic_batching { max_queue_delay: 4 }", "Did you mean 'max_queue_delay_microseconds'"),
        ("instance_group { kind: kind_gpu }", "Did you mean 'KIND_GPU'"),
        ("instance_group { kind: 9 }", "kind is 9"),
        ("instance_group { count: -1 }", "negative count"),
        ("max_batch_size: -1", "max_batch_size is -1"),
        ("max_batch_size: 4 dynamic_batching { preferred_batch_size: 8 }", "preferred_batch_size 8"),
        ("dynamic_batching { priority_levels: 2 }", "default_priority_level"),
        ("dynamic_batching { priority_queue_policy { key: 1 value {} } }", "priority_queue_policy"),
        ('input { name: "x" dims: 0 }', "input 'x' has dims"),
        ('input [{ name: "x" }, { name: "x" }]', "name of its own"),
        ("max_batch_size: 4 {", "line 1"),
        ("# nothing", "sets nothing"),
    ],
)
def test_faults_are_named(text, message):
    with pytest.raises(FileError, match=message):
        serving.parse_config(text)


def test_importing_serving_is_light():
    heavy = ["pandas", "tritonclient", "prometheus_client"]
    code = f"import sys, costmodel.serving; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
