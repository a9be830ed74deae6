"""The examples of the README and the docs run, and their links lead somewhere."""

import json
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest

import costmodel
from costmodel.calibration.cpu.datasheet import host_device
from costmodel.cli import main
from costmodel.hardware.catalog import host_spec_path
from tests.runtimes.onnxruntime.cases import CASES
from tests.zoo.test_zoo import CONFIG

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = CASES["conv_residual"]()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, "model.onnx")
    Path("config.json").write_text(json.dumps(CONFIG))
    Path("config.pbtxt").write_text("max_batch_size: 16 dynamic_batching {}")
    host_device("host").save(host_spec_path())


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name)
def test_the_python_examples_run(page):
    names = {}
    for code in blocks(page, "python"):
        if "import torch" not in code or find_spec("torch"):
            exec(code, names)
    assert {"costmodel", "serving"} & names.keys()


def test_the_readme_shows_what_its_commands_print(capsys):
    for session in blocks(ROOT / "README.md", "console"):
        command, _, shown = session.partition("\n")
        assert main(shlex.split(command)[2:]) == 0
        assert capsys.readouterr().out == shown


def test_the_example_spec_and_table_load():
    Path("npu.toml").write_text(blocks(ROOT / "docs/devices.md", "toml")[0])
    assert costmodel.estimate("resnet50", "npu.toml").runtime == "plain"
    Path("timings.csv").write_text(blocks(ROOT / "docs/gpu.md", "csv")[0])
    assert costmodel.fit_card("a10g", "timings.csv").fitted.rows == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
