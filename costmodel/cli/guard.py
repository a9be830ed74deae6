"""What every command runs inside: outputs are checked first, inputs are safe, and fixes read as flags."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import combinations
from typing import Any, TextIO

from typer.core import TyperCommand

from costmodel.cli.common import chosen_tables
from costmodel.common.errors import CostModelError, FileError
from costmodel.common.files import (
    OwnFormat,
    check_not_an_output,
    check_output,
    reserved_for_output,
    same_file,
)
from costmodel.reports.text.flags import ESTIMATE_FLAGS, as_flags

#: The result that a command's --report holds. `costmodel report` takes any.
_REPORTED = {
    "estimate": "estimate",
    "measure": "profile",
    "profile": "profile",
    "compare": "comparison",
    "sweep": "sweep",
    "advise": "advice",
    "train": "training_plan",
    "simulate": "simulation",
    "plan": "plan",
    "ensemble": "ensemble_simulation",
    "pipeline": "pipeline_estimate",
    "llm": "llm_estimate",
    "simulate-llm": "llm_simulation",
    "plan-llm": "llm_plan",
}


class GuardedCommand(TyperCommand):
    """An option names a file to write if it is --report, -o, or starts with --write-."""

    def invoke(self, ctx: Any) -> Any:
        given, as_json = list(self._texts(ctx)), bool(ctx.params.get("as_json"))
        outputs = [(flag, _file_of(flag, text)) for flag, text in dict.fromkeys(given) if _writes(flag)]
        with reserved_for_output([path for _, path in outputs]):
            for flag, text in given:
                if not _writes(flag):
                    check_not_an_output(text)
            for flag, path in outputs:
                self._check(flag, path)
            for (_, first), (_, second) in combinations(outputs, 2):
                if same_file(first, second) and (os.path.isfile(first) or not os.path.exists(first)):
                    raise FileError(f"Two outputs would be written to {second}. Give each its own file.")
            if "top" in ctx.params:
                shaping = [ctx.params.get(name) for name in ("tables", "ops", "sort", "depth", "top")]
                chosen_tables(as_json, *shaping)
            with self._speaking_in_flags(as_json):
                return super().invoke(ctx)

    @contextmanager
    def _speaking_in_flags(self, as_json: bool) -> Iterator[None]:
        own = {str(p.name): p.opts[0] for p in self.params if p.opts[0].startswith("--")}
        flags = ESTIMATE_FLAGS if self.name == "report" else own
        out, err = sys.stdout, sys.stderr
        try:
            sys.stdout = out if as_json or out is None else _Respelling(out, flags)
            sys.stderr = err and _Respelling(err, flags)
            try:
                yield
            finally:
                if out:
                    out.flush()
        except BrokenPipeError as error:  # Typer would exit without a word
            raise FileError("The output was cut short: its pipe is closed.") from error
        except CostModelError as error:
            raise CostModelError(as_flags(str(error), flags, is_error=True)) from error
        finally:
            sys.stdout, sys.stderr = out, err

    def _texts(self, ctx: Any) -> Iterator[tuple[str, str]]:
        """Each argument that could be a path, with its flag."""
        for parameter in self.params:
            value = ctx.params.get(parameter.name)
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, str | os.PathLike):
                    yield parameter.opts[-1], os.fspath(item)

    def _check(self, flag: str, path: str) -> None:
        if flag == "--report":
            from costmodel.reports.export import check_report

            check_report(path, _REPORTED.get(self.name or ""))
        else:
            check_output(path, OwnFormat.PLANNED_CONFIG if flag == "--write-config" else None)


class _Respelling:
    """A text stream that turns Python's keyword arguments into flags."""

    def __init__(self, stream: TextIO, flags: Mapping[str, str]) -> None:
        self._stream, self._flags = stream, flags

    def write(self, text: str) -> int:
        self._stream.write(as_flags(text, self._flags))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _writes(flag: str) -> bool:
    return flag in ("--report", "-o") or flag.startswith("--write-")


def _file_of(flag: str, path: str) -> str:
    return os.path.join(path, "config.pbtxt") if flag == "--write-config" and os.path.isdir(path) else path
