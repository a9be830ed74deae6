import json
from pathlib import Path

import pytest

import costmodel
from costmodel.cli import main

CASES = Path(__file__).parent.parent / "cases"


def test_the_first_command_answers(capsys):
    assert main(["estimate", "resnet50", "--device", "H100 SXM"]) == 0
    out, err = capsys.readouterr()
    assert all(
        word in out for word in ("Latency", "Bottleneck", "Peak memory", "0 of 175 nodes are inaccurate")
    )
    assert not err


def test_json_is_the_estimates_dict(capsys):
    flags = ["--device", "l4", "--batch", "2", "--dim", "seq=16", "--dtype", "fp16", "--json"]
    assert main(["estimate", "bert_base", *flags]) == 0
    expected = costmodel.estimate("bert_base", "l4", batch=2, dims={"seq": 16}, dtype="float16")
    assert json.loads(capsys.readouterr().out) == expected.to_dict()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("estimate resnet50", "--device"),
        ("estimate resnet50 -d h10", "h100-sxm"),
        ("estimate resnet50 -d l4 --batch two", "--batch"),
        ("estimate resnet50 -d l4 --dim batch", "NAME=VALUE"),
        ("estimate resnet50 -d l4 --dim batch=1 --dim batch=2", "twice"),
        ("estimate resnet50 -d l4 --shape x=1xa", "whole number"),
        ("estimate resnet50 -d l4 --value x=maybe", "--value"),
        ("estimate resnet50 -d l4 --btach 2", "--batch"),
        ("estimate resnet50 -d l4 --batch 2 --dim batch=3", "--batch 2 contradicts --dim batch=3"),
        ("estimate resnet50 -d l4 --dim seq=3", "--dim: the graph has no"),
        ("estimate batch=8/a.onnx -d l4", "no file batch=8/a.onnx"),
        ("estimate resnet50 -d l4 --shape x=1xx3", "whole number"),
        ("estimate absent.onnx -d l4 --table ops", "'op'"),
        ("measure absent.onnx --json --top 3", "table flags"),
        ("sweep resnet50 -d l4 --batch 1,024", "thousands"),
        ("sweep resnet50 -d l4 --dtype ,", "empty"),
        ("estimat", "estimate"),
        ("estimate CASES/git_lfs_pointer.onnx -d l4", "git lfs pull"),
        ("estimate CASES/custom_op.onnx -d l4 --strict", "'custom'"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(capsys, arguments, cause):
    assert main([word.replace("CASES", str(CASES)) for word in arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


def test_without_a_command_it_shows_the_help(capsys):
    assert main([]) == 0
    assert "estimate" in capsys.readouterr().out
