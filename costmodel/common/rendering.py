"""The one way from a result to its renderers, which import the results and so cannot be imported by them."""

from importlib import import_module
from pathlib import Path
from typing import Any

from costmodel.common.files import PathLike


def render(renderer: str, *arguments: Any) -> str:
    """Call a function of `costmodel.reports`, named as "module.function". It is loaded on first use."""
    module, _, function = renderer.rpartition(".")
    return str(getattr(import_module(f"costmodel.reports.{module}"), function)(*arguments))


class Displayed:
    def _repr_html_(self) -> str:
        return render("notebook.to_html", self)


class Reported(Displayed):
    def report(self, path: PathLike) -> Path:
        """Write a file in the format that its suffix names."""
        return Path(render("export.write_report", self, path))
