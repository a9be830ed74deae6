"""How a job is laid out over identical devices."""

from dataclasses import dataclass, fields
from numbers import Integral

from costmodel.common.errors import OptionError
from costmodel.common.limits import MAX_DEVICES

_SWITCHES = ("sequence_parallel", "overlap_tp", "overlap_dp", "balance_stages")


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """docs/clusters.md describes each field.

    Neighbouring devices differ in their tensor rank, then in their context, data and pipeline ranks, so
    that the heaviest traffic stays on the fastest links.
    """

    dp: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1
    cp: int = 1
    zero: int = 0
    virtual_stages: int = 1
    sequence_parallel: bool = False
    #: Whether sequence parallelism's traffic runs beside the products that it serves.
    overlap_tp: bool = False
    #: Whether gradients are reduced while the backward pass goes on. None: as the runtime does.
    overlap_dp: bool | None = None
    #: Whether the last stage, which has the output layer, gets fewer layers where that evens the stages out.
    balance_stages: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).copy().items():
            least, most = (0, 3) if name == "zero" else (1, MAX_DEVICES)
            if name in _SWITCHES:
                if value not in (True, False) and (value is not None or name != "overlap_dp"):
                    raise OptionError(f"Parallel: {name} must be True or False, not {value!r:.60}.")
            elif (
                isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most
            ):
                raise OptionError(
                    f"Parallel: {name} must be a whole number from {least} to {most}, not {value!r:.60}."
                )
            if value is not None:  # numpy's numbers, as a table's row gives them
                object.__setattr__(self, name, bool(value) if name in _SWITCHES else int(value))
        if self.devices > MAX_DEVICES:
            raise OptionError(f"{self} needs {self.devices} devices; the limit is {MAX_DEVICES}.")
        if (stage := self.devices // self.pp) % self.ep:
            raise OptionError(f"Parallel: ep={self.ep} does not divide the {stage} device(s) of a stage.")
        if self.ep % self.tp and self.tp % self.ep:
            raise OptionError(f"Parallel: one of ep={self.ep} and tp={self.tp} must divide the other.")
        if self.virtual_stages > 1 and self.pp == 1:
            raise OptionError(f"Parallel: virtual_stages={self.virtual_stages} needs a pipeline, pp above 1.")

    @property
    def devices(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    def chosen(self) -> dict[str, int | bool]:
        """The fields that are not at their defaults."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    def __repr__(self) -> str:
        return f"Parallel({', '.join(f'{name}={value}' for name, value in self.chosen().items())})"
