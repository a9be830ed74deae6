"""Running a page of the manual as a reader would. `python -m tests.manual` renews the output that pages show.

A page's blocks run in order, in one namespace and one folder:

- `python` runs, and a `text` block straight after it shows what it prints.
- `sh` runs its `costmodel` lines. So does `console`, with what each prints; a last line of "..." cuts that.
- `toml`, `csv`, `json` or `pbtxt` is saved, if the sentence before it names a file of that kind.
"""

import io
import json
import os
import re
import shlex
import sys
import tempfile
from contextlib import ExitStack, chdir, redirect_stdout
from importlib.util import find_spec
from pathlib import Path

import onnx

from costmodel.calibration.cpu.datasheet import host_device
from costmodel.cli import main
from costmodel.hardware.catalog import HOST_VARIABLE, host_spec_path
from tests.runtimes.onnxruntime.cases import CASES
from tests.zoo.test_zoo import CONFIG

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
_OPTIONAL = {
    "torch": r"import torch|from torch",
    "timm": r"timm:|import timm",
    "torchvision": r"torchvision",
    "transformers": r"import transformers|from transformers",
}
#: What no test has, so that the command must refuse.
_ABSENT = ("--device cuda", "DATA")
_SHORTEST_CALIBRATION_S = "5"
_CUT = "...\n"


def furnish():
    """The files that examples take for granted, in the current folder."""
    model = CASES["conv_residual"]()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, "model.onnx")
    Path("config.json").write_text(json.dumps(CONFIG))
    Path("config.pbtxt").write_text("max_batch_size: 16 dynamic_batching {}")
    host_device("host").save(host_spec_path())


def as_run(text):
    """The page, with the output that its examples give now."""
    names, unmade = {"__name__": "__main__"}, set()

    def run(block):
        language, code, shown = block.groups()
        lacks = any(re.search(use, code) and not find_spec(package) for package, use in _OPTIONAL.items())
        made = set(re.findall(r"^(\w+) = ", code, re.MULTILINE))
        builds_on_skipped = language == "python" and (unmade - made) & set(re.findall(r"\w+", code))
        if lacks or builds_on_skipped:
            unmade.update(made)
            return block[0]
        if language == "python":
            printed, _ = _printed(exec, code, names)
            return (
                block[0]
                if shown is None
                else f"```python\n{code}```\n\n```text\n{_like(shown, printed)}```\n"
            )
        if language == "console":
            turns = re.findall(r"^\$ ((?:.*\\\n)*.*\n)((?:(?!\$ ).*\n)*)", code, re.MULTILINE)
            session = "".join(f"$ {line}{_like(old, _command(line))}" for line, old in turns)
            return block[0].replace(code, session)
        if language == "sh":
            for line in re.findall(r"^costmodel (?:.*\\\n)*.*", code, re.MULTILINE):
                _command(line)
        elif files := re.findall(
            rf"`([\w./-]+\.{language})`", text[: block.start()].rstrip().split("\n\n")[-1]
        ):
            Path(files[-1]).parent.mkdir(parents=True, exist_ok=True)
            Path(files[-1]).write_text(code)
        return block[0]

    return _BLOCK.sub(run, text)


def _command(line):
    program, *arguments = shlex.split(line.replace("\\\n", " "), comments=True)
    assert program == "costmodel", line
    if arguments[0] == "calibrate":
        arguments += ["--budget-s", _SHORTEST_CALIBRATION_S]
    with ExitStack() as stack:
        if "--scheduler" in arguments:
            from distributed import LocalCluster

            own = LocalCluster(n_workers=1, processes=False, protocol="tcp", dashboard_address=None)
            arguments[arguments.index("--scheduler") + 1] = stack.enter_context(own).scheduler_address
        printed, status = _printed(main, arguments)
    expected = 2 if any(need in line for need in _ABSENT) else int("exits 1" in line)
    assert status == expected, line
    return printed


def _printed(function, *arguments):
    with redirect_stdout(io.StringIO()) as out:
        result = function(*arguments)
    return "".join(f"{line.rstrip()}\n" for line in out.getvalue().splitlines()), result


def _like(shown, printed):
    if not shown.endswith(_CUT):
        return printed
    return "".join(printed.splitlines(keepends=True)[: shown.count("\n") - 1]) + _CUT


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            os.environ[HOST_VARIABLE] = str(Path(folder, "host.toml"))
            furnish()
            page.write_text(as_run(page.read_text()))
