"""What a traced graph knows of the PyTorch call behind a node, beyond its operator."""

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import Any, NamedTuple

from costmodel.common.caveats import Caveat, Reason


class Effect(StrEnum):
    """What a call does to memory, where its operators do not say."""

    AS_WRITTEN = auto()
    #: It always copies its operand, or only if that is not laid out in the call's `strides`.
    COPY = auto()
    CONTIGUOUS = auto()
    #: It writes one number to every element, or takes memory and writes nothing.
    FILL = auto()
    ALLOCATE = auto()


class Call(NamedTuple):
    """Neighbouring nodes with one `id` are one kernel. The last of them has the other fields."""

    #: ATen's name, such as "linear".
    name: str
    id: int
    effect: Effect = Effect.AS_WRITTEN
    #: Of its result as traced, where the call chooses them.
    strides: tuple[int, ...] = ()
    #: The tensor that it writes its result into.
    overwrites: str = ""
    #: The tensors whose last Python reference goes before the next call.
    frees: tuple[str, ...] = ()
    #: What was assumed of values that the trace did not have.
    assumption: Caveat | None = None
    #: It has dropout in training, at a rate that its module passed on as 0 in eval mode.
    drops: bool = False
    #: The model's code turned autocast off around it.
    outside_autocast: bool = False
    #: For a conversion, the tensor whose type the code asked for, which autocast may change.
    typed_like: str = ""

    def as_data(self) -> dict[str, Any]:
        """As a networkx node holds it: plain values, and no defaults."""
        data = {**self._asdict(), "effect": "" if self.effect is Effect.AS_WRITTEN else str(self.effect)}
        data["assumption"] = self.assumption and tuple(map(str, self.assumption))
        return {key: value for key, value in data.items() if value or key == "id"}


def read_call(data: Mapping[str, Any]) -> Call:
    """Raises TypeError or ValueError where `data` is not what `Call.as_data` gives."""
    call = Call(**data)
    reason, detail, fix = call.assumption or (None, "", "")
    return Call(
        str(call.name),
        int(call.id),
        Effect(call.effect),
        tuple(map(int, call.strides)),
        str(call.overwrites),
        tuple(map(str, call.frees)),
        Caveat(Reason(reason), str(detail), str(fix)) if reason else None,
        bool(call.drops),
        bool(call.outside_autocast),
        str(call.typed_like),
    )
