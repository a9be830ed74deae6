"""The examples of the README and the docs run, and their links lead somewhere."""

import re
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

import costmodel
from costmodel.ops.registry import RULES, SHAPE_RULES
from tests.manual import PAGES, ROOT, as_run, furnish


@pytest.fixture(autouse=True)
def a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    furnish()
    # The architecture page registers an operator of its own.
    with patch.dict(RULES), patch.dict(SHAPE_RULES):
        yield


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_print_what_is_shown(page):
    shown = page.read_text()
    printed = as_run(shown)
    is_of_this_machine = "costmodel.measure(" in shown
    assert printed == shown or is_of_this_machine, "`python -m tests.manual` renews the output"


def test_the_commands_in_the_readmes_table_run():
    for name in ("new.onnx", "old.onnx"):
        shutil.copy("model.onnx", name)
    shutil.copy(ROOT / "tests/stored/format-1/accelerator.toml", "npu.toml")
    commands = re.findall(r"\| `(costmodel .*)` \|", (ROOT / "README.md").read_text())
    assert commands
    for command in commands:
        as_run(f"```sh\n{command}\n```\n")


def test_stale_output_and_a_failing_command_are_noticed():
    page = "```python\nprint(1 + 1)\n```\n\n```text\n3\n```\n"
    assert as_run(page) == page.replace("3", "2")
    with pytest.raises(AssertionError, match="no-such-card"):
        as_run("```sh\ncostmodel estimate resnet50 -d no-such-card\n```\n")


def test_the_example_table_fits_a_card():
    table = re.search(r"```csv\n(.*?)```", (ROOT / "docs/gpu.md").read_text(), re.DOTALL)[1]
    Path("timings.csv").write_text(table)
    assert costmodel.fit_card("a10g", "timings.csv").fitted.rows == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
