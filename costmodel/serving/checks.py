"""Limits, and checks of the numbers that callers pass."""

import math
from numbers import Integral, Real
from typing import cast

from costmodel.common.errors import LimitError, OptionError

MAX_REQUESTS = 10_000_000
MAX_INSTANCES = 4096
MAX_DEVICES = 100_000
MAX_TOKENS = 2**24
MAX_WHOLE_NUMBER = 2**31 - 1
# Beyond about 300 years a double no longer tells microseconds apart.
MAX_SECONDS = 1e10


def number(name: str, value: object, *, may_be_zero: bool = False) -> float:
    """A finite number above zero, or from zero up."""
    amount = math.nan
    if isinstance(value, Real) and not isinstance(value, bool) and -1e300 < cast(float, value) < 1e300:
        amount = float(value)
    if not (amount > 0 or (may_be_zero and amount == 0)):
        least = "0 or more" if may_be_zero else "above 0"
        raise OptionError(f"{name} must be a finite number, {least}, not {value!r}.")
    return amount


def seconds(name: str, value: object, *, may_be_zero: bool = True) -> float:
    amount = number(name, value, may_be_zero=may_be_zero)
    if amount > MAX_SECONDS:
        raise LimitError(f"{name} is {amount:g}; the limit is {MAX_SECONDS:g}. Is it in seconds?")
    return amount


def whole_number(name: str, value: object, least: int = 1, most: float = MAX_WHOLE_NUMBER) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise OptionError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")
    return int(value)


def check_request_count(count: float) -> None:
    if count > MAX_REQUESTS:
        raise LimitError(
            f"This would simulate about {count:.3g} requests; the limit is {MAX_REQUESTS:,}. "
            "Shorten the run: percentiles settle long before that."
        )
