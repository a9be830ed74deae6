"""What a report says about a result, whatever its format.

The answer comes first, then what qualifies it, then tables. All text is plain: each format escapes it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd


class Fact(NamedTuple):
    label: str
    value: str
    detail: str = ""
    #: Something that the reader must not miss.
    alarm: bool = False


@dataclass(kw_only=True)
class Overview:
    title: str
    conditions: str = ""
    #: What the reader must know before any figure.
    warnings: Sequence[str] = ()
    facts: Sequence[Fact]
    notes: Sequence[str] = ()
    #: Shown with the facts, by title.
    problems: dict[str, pd.DataFrame] = field(default_factory=dict)
    #: By title, the most telling first.
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    #: Further tables, which only the page has room for.
    details: dict[str, pd.DataFrame] = field(default_factory=dict)
