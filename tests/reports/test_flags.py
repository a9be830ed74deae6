import shlex

import pytest

from costmodel.reports.text.flags import as_flags


@pytest.mark.parametrize(
    ("text", "spelt"),
    [
        ("Fix: dims={'seq': N}", "Fix: --dim seq=N"),
        ("shapes={'a': (...), '/b/c:0': (1, 3)}", "--shape a=AxBx... --shape /b/c:0=1x3"),
        ("values={'on': True or False}, or more", "--value on=true or false, or more"),
        ("another dtype= or runtime=", "another --dtype or --runtime"),
        ("or runtime='tensorrt'.", "or --runtime tensorrt."),
        ("Estimate with threads=4.", "Estimate with --threads 4."),
        ("cuda_graph=True, or cuda_graph=False", "--cuda-graph, or --no-cuda-graph"),
        ("rules={'Op': lambda node: 1}", "Python's rules={'Op': lambda node: 1}"),
        ("m on l4 (pytorch, batch=8, seq=16)", None),
        ("'dtype=' and runs/threads=4/a", None),
    ],
)
def test_python_becomes_flags(text, spelt):
    assert as_flags(text) == (spelt or text)


@pytest.mark.parametrize("name", ["$(touch x); `y`", 'it\'s "so"', "a dtype= b", "x: (1), 'y'", "{a}\\"])
def test_a_name_stays_one_word_in_a_shell(name):
    assert shlex.split(as_flags(f"dims={{{name!r}: N}}")) == ["--dim", f"{name}=N"]
