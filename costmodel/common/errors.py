"""Errors that the user can mend. Each message names the place, the cause and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class CostModelError(Exception):
    """Base of every error that costmodel raises on purpose."""


class GraphError(CostModelError):
    """A graph cannot be read, or contradicts itself."""


class DeviceError(CostModelError):
    """A device name, spec or cluster is wrong."""


class OptionError(CostModelError):
    """An argument has a value that cannot be used."""


class UnknownOptionError(OptionError, TypeError):
    """A keyword argument does not exist. Python itself raises TypeError for that."""


class FileError(CostModelError):
    """A file cannot be read, understood or written."""


class LimitError(CostModelError):
    """The input is past one of the documented limits."""


class InaccurateError(CostModelError):
    """`strict=True` met a node that would have been marked inaccurate."""


class MissingExtraError(CostModelError):
    """A feature needs an optional dependency."""


def suggest(name: object, known: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the nearest known names, or else a few of them."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    if not by_folded:
        return "There are none to choose from."
    near = get_close_matches(str(name).casefold(), by_folded, n=3)
    if near:
        return f"Did you mean {' or '.join(repr(by_folded[match]) for match in near)}?"
    names = list(by_folded.values())
    return f"Choose from {', '.join(map(repr, names[:12]))}{', ...' if len(names) > 12 else '.'}"


def check_choice(what: str, value: object, choices: Iterable[str]) -> str:
    """`value` as it is spelt among `choices`, which it may differ from in letter case."""
    names = list(choices)
    for name in names:
        if isinstance(value, str) and name.casefold() == value.strip().casefold():
            return name
    raise OptionError(f"Unknown {what} {value!r}. {suggest(value, names)}")
