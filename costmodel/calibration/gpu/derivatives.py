"""The derivatives of an elementwise formula by all its inputs, in one pass back over its operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

Floats = NDArray[np.float64]
#: Keeps the rules for a power finite where its base is zero.
_TINY = 1e-300
#: For each of an operation's two operands `a` and `b`, its slope from the slope `s` of the result `r`.
_RULES: dict[np.ufunc, tuple[Callable[..., Any], ...]] = {
    np.add: (lambda s, a, b, r: s, lambda s, a, b, r: s),
    np.subtract: (lambda s, a, b, r: s, lambda s, a, b, r: -s),
    np.multiply: (lambda s, a, b, r: s * b, lambda s, a, b, r: s * a),
    np.divide: (lambda s, a, b, r: s / b, lambda s, a, b, r: -s * r / b),
    np.power: (lambda s, a, b, r: s * b * (r / (a + _TINY)), lambda s, a, b, r: s * r * np.log(a + _TINY)),
    np.minimum: (lambda s, a, b, r: s * (a <= b), lambda s, a, b, r: s * (a > b)),
    np.maximum: (lambda s, a, b, r: s * (a >= b), lambda s, a, b, r: s * (a < b)),
}


class Traced(NDArrayOperatorsMixin):
    """An array that notes each operation on it."""

    __slots__ = ("_tape", "slope", "value")

    def __init__(self, value: Floats, tape: Tape) -> None:
        self.value, self._tape = value, tape
        #: The derivative of the formula's result by this; None where it does not depend on it.
        self.slope: Floats | None = None

    def __array_ufunc__(self, operation: np.ufunc, method: str, *operands: Any, **options: Any) -> Traced:
        values = [each.value if type(each) is Traced else each for each in operands]
        result = Traced(operation(*values), self._tape)
        self._tape.operations.append((_RULES[operation], operands, values, result))
        return result


class Tape:
    def __init__(self) -> None:
        self.operations: list[tuple[tuple[Callable[..., Any], ...], tuple[Any, ...], list[Any], Traced]] = []

    def input(self, value: Floats) -> Traced:
        return Traced(value, self)

    def differentiate(self, outcome: Traced) -> None:
        """Sets the `slope` of everything that `outcome` depends on, and empties the tape."""
        outcome.slope = np.ones_like(outcome.value)
        while self.operations:
            rules, operands, values, result = self.operations.pop()
            for rule, operand in zip(rules, operands, strict=True):
                if result.slope is not None and type(operand) is Traced:
                    slope = rule(result.slope, *values, result.value)
                    operand.slope = slope if operand.slope is None else operand.slope + slope
