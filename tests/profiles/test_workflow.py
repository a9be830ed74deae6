"""The CI workflow of the guide, run as its runner would run it on a pull request."""

import os
import re
import shutil
import subprocess
import sys

import onnx
import pytest

from tests.manual import ROOT
from tests.profiles.test_budget import export

yaml = pytest.importorskip("yaml")


@pytest.mark.skipif(not (shutil.which("git") and shutil.which("bash")), reason="needs git and bash")
def test_a_slower_model_fails_the_job_and_the_summary_says_where(tmp_path):
    guide = (ROOT / "docs/guides/guard-a-budget.md").read_text()
    (job,) = yaml.safe_load(re.search(r"```yaml\n(.*?)```", guide, re.DOTALL)[1])["jobs"].values()
    who = {f"GIT_{role}_{key}": "ci" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    own = {"GITHUB_STEP_SUMMARY": "summary.md", "PYTHON": sys.executable, "PYTHONPATH": str(ROOT)}
    # Inside a git hook, these would point at the project's own repository.
    outer = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment = outer | who | own | {"GIT_CONFIG_GLOBAL": os.devnull}

    def run(script):
        installed = 'costmodel() { "$PYTHON" -m costmodel "$@"; }\n'
        return subprocess.run(["bash", "-ec", installed + script], cwd=tmp_path, env=environment).returncode

    onnx.save(export([4096, 4096]), tmp_path / "model.onnx")
    assert run("git init -qb main; git add .; git commit -qm base; git switch -qc change") == 0
    onnx.save(export([4096, 65536], first_number=1), tmp_path / "model.onnx")
    assert run("git commit -qam wider; git switch -q main; git merge -q --no-ff --no-edit change") == 0
    steps = [step for step in job["steps"] if "run" in step and step["name"] != "Install"]
    assert [run(step["run"]) for step in steps] == [0, 1, 0] and steps[-1]["if"] == "always()"
    summary = (tmp_path / "summary.md").read_text()
    assert "1 of 2 budgets broken" in summary and "| layers.1.up |" in summary
