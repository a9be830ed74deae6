"""Record: a plan, a simulation or advice as a saved report holds it."""

from __future__ import annotations

from typing import Any

import pandas as pd

from costmodel.common.rendering import Reported
from costmodel.common.units import printable


class Record(Reported):
    """A result's figures and tables as attributes, without what made them: it cannot simulate again."""

    def __init__(self, kind: str, data: dict[str, Any], text: str, digest: dict[str, Any]) -> None:
        self.kind, self._data, self._text = kind, data, text
        #: What its page shows besides, such as latency over the run.
        self.digest = digest

    def __getattr__(self, name: str) -> Any:
        """A list of rows becomes a DataFrame."""
        if name.startswith("_") or name not in self._data:
            raise AttributeError(f"a saved {vars(self).get('kind')} has no {name!r}")
        value = self._data[name]
        is_table = isinstance(value, list) and (isinstance(value[0], dict) if value else name == "table")
        return pd.DataFrame(value) if is_table else value

    def __dir__(self) -> list[str]:
        return [*self._data, "kind", "report", "to_dict"]

    def to_dict(self) -> dict[str, Any]:
        return self._data

    def __str__(self) -> str:
        return "\n".join(map(printable, self._text.split("\n")))

    __repr__ = __str__
