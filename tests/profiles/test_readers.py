import gzip
import json

import pytest

import costmodel
from costmodel.common.errors import LimitError


def read(tmp_path, name, contents, **options):
    path = tmp_path / name
    text = contents if isinstance(contents, str) else json.dumps(contents)
    path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return costmodel.read_profile(path, **options)


def event(category, name, start, length, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "ts": start,
        "dur": length,
        "pid": 1,
        "tid": 1,
        "args": args,
    }


def times_us(profile):
    return dict(zip(profile.kernels["name"], (1e6 * profile.kernels["time_s"]).round(3), strict=True))


def onnxruntime_run(start, length, provider="CPU"):
    facts = {"provider": f"{provider}ExecutionProvider", "input_type_shape": [{"float": [1, 8]}]}
    return [
        event("Node", "mm_kernel_time", start + 1, length, op_name="MatMul", **facts),
        event("Node", "act_kernel_time", start + 2 + length, 5, op_name="Relu", **facts),
        event("Session", "model_run", start, length + 10),
    ]


ONNXRUNTIME = [*onnxruntime_run(0, 900), *onnxruntime_run(1000, 40), *onnxruntime_run(2000, 40)]
TRTEXEC = [
    {"count": 10},
    {"name": "Reformatting CopyNode for Input Tensor 0 to mm + act", "timeMs": 0.1, "averageMs": 0.01},
    {"name": "mm + act", "timeMs": 0.4, "averageMs": 0.04},
]
PYTORCH = {
    "traceEvents": [
        event("cpu_op", "aten::relu", 0, 20, **{"External id": 1}),
        event("cuda_runtime", "cudaLaunchKernel", 5, 5, correlation=7, **{"External id": 1}),
        event("kernel", "elementwise_kernel", 30, 50, correlation=7, device=0, **{"External id": 1}),
    ]
}
MACE = """\
I statistics.cc:343       Sort by Run Order
I statistics.cc:343 | Op Type | Start | First | Avg(ms) |  % | cdf% | GMACPS | Stride |  Pad | Filter Shape | Output Shape | Dilation | name |
I statistics.cc:343 |  Conv2D | 0.000 | 0.050 |   0.040 | 80 |   80 |  1.000 |  [2,2] | SAME |    [8,3,3,3] |    [1,8,4,4] |    [1,1] | stem |
I statistics.cc:343 | Softmax | 0.040 | 0.020 |   0.010 | 20 |  100 |  0.000 |        |      |              |      [1,128] |          | odds |
"""  # noqa: E501
RTEN = "2 ops evaluated in 0.050ms\n\nMatMul  0.04ms (80.00%)\nRelu    0.01ms (20.00%)\n"
CSV = "name,time_ms\nmm,0.04\nact,0.01\n"
SAMPLES = {
    "trt.json": TRTEXEC,
    "trace.json.gz": PYTORCH,
    "mace.log": MACE,
    "rten.txt": RTEN,
    "times.csv": CSV,
}


@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_gives_its_total(name, tmp_path):
    profile = read(tmp_path, name, SAMPLES[name])
    assert profile.kernel_sum_s == pytest.approx(50e-6) == profile.by_op()["time_s"].sum()


def test_onnxruntime_drops_its_warm_up_run(tmp_path):
    profile = read(tmp_path, "profile.json", ONNXRUNTIME)
    assert times_us(profile) == {"mm": 40, "act": 5} and profile.latency_s == pytest.approx(50e-6)


def test_on_cuda_the_device_events_give_the_times(tmp_path):
    kernels = [
        event("Kernel", "sgemm", 20, 300, op_name="MatMul", parent_name="mm_kernel_time"),
        event("Kernel", "relu", 320, 70, op_name="Relu", parent_name="act_kernel_time"),
    ]
    events = [*onnxruntime_run(0, 40, "CUDA")[:2], *kernels, event("Session", "model_run", 0, 400)]
    assert times_us(read(tmp_path, "profile.json", events)) == {"mm": 300, "act": 70}


def test_trtexec_names_tell_the_fused_nodes(tmp_path):
    profile = read(tmp_path, "trt.json", TRTEXEC)
    assert list(profile.kernels["nodes"]) == [(), ("mm", "act")] and profile.latency_s is None


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffName;Time (ms)\r\nmm;0,04\r\n\r\nact;0,01\r\n",
        "My profile\n\nlayer\tduration_us\nmm\t40\nact\t10\nTotal\t50\n",
        "name,time\nmm,40 us\nact,0.01ms\n",
    ],
)
def test_a_csv_as_people_save_it(text, tmp_path):
    assert times_us(read(tmp_path, "times.csv", text)) == {"mm": 40, "act": 10}


@pytest.mark.parametrize(
    ("text", "cause"),
    [("name,time\nmm,4\n", "unit"), ("name,time_ms\nmm,-4\n", "negative"), ("name,time_ms\n", "no rows")],
)
def test_a_doubtful_csv_is_refused(text, cause, tmp_path):
    with pytest.raises(costmodel.CostModelError, match=cause):
        read(tmp_path, "times.csv", text)


@pytest.mark.parametrize(
    ("text", "options", "total_us"),
    [
        ("name,time_us\nconv,100\nrelu,50\nTotal time,150\n", {}, 150),
        ("name,time_us\nTOTAL (end to end),170\nconv,100\nrelu,50\n", {}, 150),
        ("name,time_us\nconv,100\nrelu,50\n,150\n", {}, 150),
        ("name,time_us\nconv,100\nrelu,50\nSum,150\nAverage,75\n", {}, 150),
        ("name,time_us\na,1\nb,2\nstem total,3\nc,4\nd,5\nhead total,9\nAll layers,12\n", {}, 12),
        ("op,time_us\nConv,100\nRelu,50\nTotal,150\n", {}, 150),
        ("name,op,time_us\nconv,Conv,100\nrelu,Relu,50\nsum,Sum,150\n", {}, 300),
        ("name,time_us\nconv,100\nsum,30\ntotal_loss,5\nrelu,50\n", {}, 185),
        ("name,calls,avg_us,total_us\nconv,20,100,2000\ngemm,1,50,50\n", {}, 2050),
        ("name,# of Calls,Mean (µs)\nconv,20,100\ngemm,1,50\n", {}, 2050),
        ("name,avg_us,total_us\nconv,100,2000\ngemm,50,50\n", {}, 2050),
        ("Time (%),Total Time (ns),Instances,Name\n80,800000,20,a\n20,200000,10,b\n", {"runs": 10}, 100),
        ("name,self_time_us,total_time_us\nlinear,5,105\naddmm,100,100\n", {}, 105),
        ("name,calls,total time\n,-,[ms]\nconv,2,0.1\nrelu,1,0.05\n", {}, 150),
        ("name,time,unit\nconv,0.1,ms\nrelu,50,us\n", {}, 150),
        ('name,time_us\nconv,"1,250.5"\nrelu,50\n', {}, 1300.5),
        ("name;time_us\nconv;1.250,5\nrelu;50\n", {}, 1300.5),
        ("name;time_ms\nconv;1.250\nrelu;0.050\n", {}, 1300),
        ("run,name,time_us\n1,conv,900\n1,relu,50\n2,conv,100\n2,relu,50\n", {}, 150),
        ("name,iteration,time_us\na,0,900\na,1,100\nb,0,50\nb,1,50\nTotal,,1100\n", {}, 150),
        ("step,name,time_us\n1,conv,100\n2,relu,25\n3,relu,25\n", {}, 150),
        ("name,time_us\nconv,900\nrelu,50\nname,time_us\nconv,100\nrelu,50\n", {}, 150),
        ("name,time_us\nconv,900\nrelu,50\nconv,100\nrelu,50\n", {"runs": 2}, 150),
        ("name,time_us\nconv,900\nrelu,50\nconv,100\nrelu,50\n", {"runs": 1}, 1100),
        ('name,time_us,comment\nconv,100,"slow,\nas ever"\nrelu,50,\n', {}, 150),
    ],
)
@pytest.mark.parametrize("name", ["times.csv", "times.csv.gz"])
def test_totals_calls_and_runs_of_a_table(name, text, options, total_us, tmp_path):
    assert read(tmp_path, name, text, **options).kernel_sum_s == pytest.approx(total_us * 1e-6)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name;time_us\nconv;1.250\nrelu;40\n", "decimals or thousands"),
        ("name,time_us\nconv,900\nrelu,50\nconv,100\nrelu,50\n", "runs=2"),
        ("name,calls,total_us\nconv,200,2000\ngemm,10,50\n", "runs=10"),
        ("name,calls,time_us\nconv,20,2000\ngemm,1,50\n", "one call's time or that of all"),
        ("name,time_us,duration_us\nconv,1000,100\nrelu,1100,50\n", "either could be"),
        ("batch,name,time_us\n1,a,1\n1,b,2\n8,a,8\n8,b,9\n8,c,1\n", "several values of 'batch'"),
        ("name,time_us\nforward,170\na,100\nb,50\nc,20\n", "kernel or the total"),
        ("name,time_us\nstem,9\nblock,31\nblock.a,10\nblock.b,20\nhead,4\n", "kernel or the total"),
        ('name,time_us,comment\nconv,100,"slow\nrelu,50,\n', "line 2: a quote"),
        ('name,time_us,comment\nconv,100,"slow\nrelu,50,\ngemm,70,"fast\n', "line 2: a quote"),
        ("name,time_us" + "".join(f",c{n}" for n in range(600)) + "\na,1\n", "500 columns"),
        ('"My run\nname,time_us\nconv,100\n', "line 1: a quote"),
    ],
)
def test_an_ambiguous_table_is_refused_by_name(text, cause, tmp_path):
    with pytest.raises(costmodel.CostModelError, match=cause):
        read(tmp_path, "times.csv", text)


def test_a_lost_byte_does_not_turn_microseconds_into_seconds(tmp_path):
    (tmp_path / "times.csv").write_bytes("name,time (µs)\nconv,100\n".encode("cp1252"))
    with pytest.raises(costmodel.CostModelError, match="UTF-8"):
        costmodel.read_profile(tmp_path / "times.csv")


def looped(runs, before=(), after=(), around=None):
    """A trace without steps, whose model takes 400 us."""
    model = ["conv2d", "relu", "flatten", "linear"]
    ops = [*before, *model * runs, *after]
    events = [event("cpu_op", f"aten::{op}", 200 * place + 1, 100) for place, op in enumerate(ops)]
    starts = [200 * (len(before) + 4 * run) for run in range(runs)]
    return {"traceEvents": events + [event(*around, start, 750) for start in starts if around]}


@pytest.mark.parametrize(
    ("trace", "cause", "remedy"),
    [
        (looped(10), "runs=10", {"runs": 10}),
        (looped(2), "runs=2", {"runs": 2}),
        (looped(5, ["randn", "to", "div"], ["softmax", "item"]), "runs=5", {"runs": 5}),
        (looped(3, ["sub"] * 5, around=("user_annotation", "go")), "span='go'", {"span": "go"}),
    ],
)
def test_repeats_in_a_trace_are_not_added_up(trace, cause, remedy, tmp_path):
    with pytest.raises(costmodel.CostModelError, match=cause):
        read(tmp_path, "trace.json", trace)
    assert read(tmp_path, "trace.json", trace, **remedy).kernel_sum_s == pytest.approx(400e-6)


def test_a_python_stack_tells_runs_from_layers(tmp_path):
    trace = looped(4, around=("python_function", "nn.Module: Net_0"))
    assert read(tmp_path, "trace.json", trace).kernel_sum_s == pytest.approx(400e-6)
    layers = {
        "traceEvents": [*looped(4)["traceEvents"], event("python_function", "nn.Module: Net_0", 0, 4e3)]
    }
    assert read(tmp_path, "trace.json", layers).kernel_sum_s == pytest.approx(1600e-6)


@pytest.mark.parametrize("last", [[], ["item"]])
def test_a_last_step_without_the_model_is_no_run(last, tmp_path):
    steps = [
        event("user_annotation", "ProfilerStep#0", 0, 790),
        event("user_annotation", "ProfilerStep#1", 800, 150),
    ]
    profile = read(tmp_path, "trace.json", {"traceEvents": looped(1, after=last)["traceEvents"] + steps})
    assert (profile.latency_s, profile.kernel_sum_s) == pytest.approx((790e-6, 400e-6))


@pytest.mark.parametrize("raw", [rb"app\layers\new.py(1): f", b"\xf0", b'{"size": 3}(12): run', b"a\tb"])
@pytest.mark.parametrize("gap", [b" ", b"\n    "])
def test_text_that_pytorch_does_not_escape(raw, gap, tmp_path):
    frame = b'{"ph": "X", "cat": "python_function",%s"name": "%s",%s"pid": 1, "ts": 0, "dur": 9}' % (
        gap,
        raw,
        gap,
    )
    op = json.dumps(event("cpu_op", "aten::mm", 1, 5)).encode()
    path = tmp_path / "trace.json"
    path.write_bytes(b'{"traceEvents": [\n%s,\n%s\n],\n"traceName": "C:\\Users\\x.json"\n}' % (frame, op))
    assert costmodel.read_profile(path).kernel_sum_s == pytest.approx(5e-6)


def test_runs_of_another_size_are_left_out(tmp_path):
    large = [*onnxruntime_run(3000, 400), *onnxruntime_run(4000, 400)]
    for each in large:
        each["args"] = each["args"] | {"input_type_shape": [{"float": [32, 8]}]}
    profile = read(tmp_path, "profile.json", ONNXRUNTIME + large)
    assert times_us(profile) == {"mm": 400, "act": 5} and "(32, 8)" in profile.notes[-1]


TRTEXEC_7 = """\
[01/02/2021-10:00:00] [I] Host Latency
[01/02/2021-10:00:00] [I] median: 0.9 ms (end to end 1.1 ms)
[01/02/2021-10:00:00] [I] GPU Compute
[01/02/2021-10:00:00] [I] min: 0.04 ms
[01/02/2021-10:00:00] [I] median: 0.045 ms
[01/02/2021-10:00:00] [I] === Profile (1000 iterations ) ===
[01/02/2021-10:00:00] [I]  Layer   Time (ms)   Avg. Time (ms)   Time %
[01/02/2021-10:00:00] [I]     mm       44.00             0.04     91.7
[01/02/2021-10:00:00] [W] [TRT] A warning in the middle
[01/02/2021-10:00:00] [I]    act        4.00             0.00      8.3
[01/02/2021-10:00:00] [I]  Total       48.00             0.05    100.0
"""


def test_an_engine_s_layers_tell_its_precision(tmp_path):
    operand = {"Dimensions": [1, 8], "Format/Datatype": "Row major linear FP16 format"}
    layer = {"Name": "mm + act", "LayerType": "Convolution", "Inputs": [operand]}
    (tmp_path / "net.graph.json").write_text(json.dumps({"Layers": [layer]}))
    assert read(tmp_path, "net.profile.json", TRTEXEC).precision == "float16"


@pytest.mark.parametrize("log", [MACE, RTEN, TRTEXEC_7])
def test_a_log_as_copied_from_a_terminal_or_a_page(log, tmp_path):
    copied = "".join(f"\x1b[32m{line}\x1b[0m\n" for line in log.replace(" ", "\xa0").splitlines())
    assert times_us(read(tmp_path, "copied.log", copied)) == times_us(read(tmp_path, "clean.log", log))


def test_trtexec_s_totals_mend_its_rounded_averages(tmp_path):
    profile = read(tmp_path, "run.log", TRTEXEC_7)
    assert times_us(profile) == {"mm": 44, "act": 4} and profile.latency_s == pytest.approx(45e-6)
    with pytest.raises(costmodel.CostModelError, match="several runs"):
        read(tmp_path, "run.log", TRTEXEC_7 * 2)


@pytest.mark.parametrize("name", ["times.csv", "times.csv.gz"])
def test_the_size_limit_is_of_the_unpacked_file(name, tmp_path, monkeypatch):
    monkeypatch.setattr("costmodel.profiles.readers.MAX_PROFILE_BYTES", 1000)
    with pytest.raises(LimitError):
        read(tmp_path, name, CSV + "\n" * 1000)
