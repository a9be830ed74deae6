"""What a report says about a result, whatever its format.

The answer comes first, then what qualifies it, then tables. All text is plain: each format escapes it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from costmodel.common.units import percent, seconds


class Fact(NamedTuple):
    label: str
    value: str
    detail: str = ""
    #: Something that the reader must not miss.
    alarm: bool = False


class Breakdown(NamedTuple):
    """A time or a size, and the parts that add up to it."""

    title: str
    amounts: Mapping[str, float]
    spell: Callable[[float], str]
    #: What the total must stay within.
    limit: float | None = None

    @property
    def total(self) -> float:
        return sum(self.amounts.values())

    @property
    def shares(self) -> dict[str, float]:
        """Of the parts that have any."""
        return {name: amount / self.total for name, amount in self.amounts.items() if amount > 0}

    @property
    def sum_text(self) -> str:
        return self.spell(self.total) + (f" of {self.spell(self.limit)}" if self.limit else "")


class Finding(NamedTuple):
    """An entry of a ranked list."""

    figure: str
    #: The length of its bar.
    amount: float
    title: str
    caution: str
    outcome: str
    code: str
    why: str


@dataclass(kw_only=True)
class Overview:
    title: str
    conditions: str = ""
    #: What the reader must know before any figure.
    warnings: Sequence[str] = ()
    facts: Sequence[Fact]
    #: A line to copy into a shell.
    command: str = ""
    breakdowns: Sequence[Breakdown] = ()
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    #: Shown with the facts, by title.
    problems: dict[str, pd.DataFrame] = field(default_factory=dict)
    #: By title, the most telling first.
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    #: Further tables, which only the page has room for.
    details: dict[str, pd.DataFrame] = field(default_factory=dict)


def inaccuracy(share: float, detail: str) -> list[Fact]:
    return [Fact("Inaccurate", percent(share), detail, alarm=True)] * bool(share)


def likely(band: Sequence[float] | None) -> str:
    return f"likely {seconds(band[0])} to {seconds(band[1])}" if band else "no validated interval"
