import pandas as pd
import pytest

from costmodel import CostModelError, serving
from tests.serving.triton.helpers import config, one_second

OVERRIDE = "default_queue_policy { allow_timeout_override: true default_timeout_microseconds: 9000000 }"


def run(source):
    return serving.simulate(config(OVERRIDE), one_second, serving.Replay(source)).requests


def saved(tmp_path, text):
    path = tmp_path / "记录 1.csv"
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        "send_s,batch_size,timeout_s\n0.5,2,\n0,1,0\n0.75,1,0.125\n",
        "\ufeffMonday\r\n\r\nSend (s);Batch Size;Timeout_S\r\n0,5;2;\r\n0;;\r\n;;\r\n0,75;1;0,125\r\n",
        "Send time (msec),batch_size,Timeout (µs)\n500,2,\n0,1,0\n750,1,125000\n",
        "send_s,send_ms,batch_size,timeout_microseconds\n1,500,2,\n0,0,1,0\n1,750,1,125000\n",
        "id\tsend_ms\tbatch_size\ttimeout_us\n1\t500\t2.0\t0\n2\t0\t1\t0\n3\t750\t1\t125000\n",
    ],
)
def test_files_replay_like_the_frame(tmp_path, text):
    frame = pd.DataFrame({"send_s": [0.5, 0, 0.75], "batch_size": [2, 1, 1], "timeout_s": [None, 0, 0.125]})
    requests = run(saved(tmp_path, text))
    assert requests.equals(run(frame))
    assert list(requests.send_s) == [0.5, 0, 0.75]
    assert list(requests.outcome) == ["ok", "ok", "timeout"]


def test_clock_times_replay_like_offsets():
    result = serving.simulate(
        config(), one_second, serving.Replay(pd.DataFrame({"send_s": [1.8e9, 1.8e9 + 1]}))
    )
    assert result.throughput_per_s == 1
    assert result.stats().model["last_inference"] == 1_800_000_002_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sent_s\n1\n", "no column .*'send_s'.*'sent_s'"),
        ("send_s\n", "no requests"),
        ("send_s\n1\n-2\n", "line 3.*negative"),
        ("send_s\n1.8e18\n", "is the unit right"),
        ("send_s,batch_size\n1,1.5\n", "line 2.*whole number"),
        ("send_s,batch_size\n1,0\n", "line 2.*whole number"),
        ("send_s,batchsize\n1,2\n", "Did you mean 'batch_size'"),
        ("send_s,timeout\n1,2\n", "'timeout'.*timeout_s"),
        ("send_s,send_ms\n1,1000\n2,9000\n", "line 3.*not what send_ms says"),
        ("send_s,length\n1,2\n", "Did you mean 'shape'"),
    ],
)
def test_faults_in_a_file_are_named(tmp_path, text, message):
    with pytest.raises(CostModelError, match=message):
        serving.Replay(saved(tmp_path, text))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"time": [1]}, "no column .*'send_s'"),
        ({"send_s": [1, None]}, "row 1.*not a number"),
        ({"send_s": [1], "priority": ["high"]}, "row 0.*whole number"),
        ({"send_s": pd.to_timedelta([1], unit="s")}, "total_seconds"),
        ({"send_s": [1], "prority": [1]}, "Did you mean 'priority'"),
    ],
)
def test_faults_in_a_frame_are_named(columns, message):
    with pytest.raises(CostModelError, match=message):
        serving.Replay(pd.DataFrame(columns))
