"""Training: what a user says about a step. Trainer: how a runtime carries one out."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from costmodel.common.errors import OptionError, check_choice
from costmodel.common.limits import MAX_DIMENSION
from costmodel.ir.program import Pass, Program

OPTIMIZERS = ("sgd", "adam", "adamw", "lion", "none")
RECOMPUTATIONS = ("none", "selective", "full")
LOSSES = ("cross-entropy", "fused-cross-entropy", "mean-square", "sum")
GRADIENT_DTYPES = ("float32", "weights")


@dataclass(frozen=True)
class Training:
    """How one optimiser step is run. docs/training.md describes each field."""

    optimizer: str = "adamw"
    recompute: str = "none"
    #: The samples of one forward and backward pass on one device. None: all of its share of the batch.
    micro_batch: int | None = None
    #: Keep float32 copies of 16-bit weights, and the optimiser's state in float32.
    master_weights: bool = True
    #: Patterns of parameter or module names. None: every parameter, or with LoRA none of the model's own.
    trainable: Iterable[str] | None = None
    lora_rank: int | None = None
    #: Patterns of the linear layers that get an adapter. None: all but those that give the outputs.
    lora_targets: Iterable[str] | None = None
    #: None, here and below: what the model's outputs or the runtime suggest.
    loss: str | None = None
    fused_optimizer: bool | None = None
    clip_gradients: bool | None = None
    #: What gradients are summed and held in: "float32", or the type of the "weights".
    gradient_dtype: str | None = None

    def __post_init__(self) -> None:
        checked = {
            "optimizer": check_choice("optimizer", _or_none(self.optimizer), OPTIMIZERS),
            "recompute": check_choice("recompute", _or_none(self.recompute), RECOMPUTATIONS),
            "master_weights": _switch("master_weights", self.master_weights),
        }
        for name, read in _OPTIONAL.items():
            if (given := getattr(self, name)) is not None:
                checked[name] = read(name, given)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.lora_targets is not None and self.lora_rank is None:
            raise OptionError("lora_targets needs a lora_rank, such as lora_rank=8.")

    def __str__(self) -> str:
        """The optimiser, and whatever is not left to its default."""
        parts = [
            "no optimiser" if self.optimizer == "none" else self.optimizer,
            self.recompute != "none" and f"{self.recompute} recomputation",
            self.micro_batch and f"micro-batches of {self.micro_batch}",
            not self.master_weights and "no master weights",
            self.trainable and f"only {' '.join(self.trainable)}",
            self.lora_rank and f"LoRA of rank {self.lora_rank}",
            self.lora_targets and f"on {' '.join(self.lora_targets)}",
            self.loss and f"{self.loss} loss",
            {True: "fused", False: "not fused", None: ""}[self.fused_optimizer],
            {True: "clipped", False: "not clipped", None: ""}[self.clip_gradients],
            {"float32": "float32 gradients", "weights": "gradients like the weights"}.get(
                str(self.gradient_dtype)
            ),
        ]
        return ", ".join(part for part in parts if part and isinstance(part, str))

    def to_dict(self) -> dict[str, Any]:
        return {name: list(v) if isinstance(v, tuple) else v for name, v in asdict(self).items()}


def _or_none(choice: object) -> object:
    return "none" if choice is None else choice


def _switch(name: str, given: object) -> Any:
    if not isinstance(given, Integral | np.bool_):
        raise OptionError(f"{name} must be True or False, not {given!r:.60}.")
    return bool(given)


def _count(name: str, given: object) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or not 1 <= int(given) <= MAX_DIMENSION:
        raise OptionError(f"{name} must be a whole number of at least 1, not {given!r:.60}.")
    return int(given)


def _patterns(name: str, given: object) -> tuple[str, ...]:
    patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise OptionError(f"{name} must be a pattern of names, or a list of them, not {given!r:.60}.")
    return tuple(map(str, patterns))


_OPTIONAL: dict[str, Callable[[str, object], Any]] = {
    "micro_batch": _count,
    "trainable": _patterns,
    "lora_rank": _count,
    "lora_targets": _patterns,
    "loss": lambda name, given: check_choice(name, given, LOSSES),
    "fused_optimizer": _switch,
    "clip_gradients": _switch,
    "gradient_dtype": lambda name, given: check_choice(name, given, GRADIENT_DTYPES),
}


class Trainer(NamedTuple):
    """What a runtime does in a training step, where the user has not said."""

    #: Makes each call that the model made one step, so that it gets that call's gradient.
    recognise: Pass | None = None
    #: Puts in its own fused kernels, whose gradients are fused too. It is told the trained weights' names.
    fuse: Callable[[Program, Collection[str]], None] | None = None
    fused_optimizer: bool = False
    clips_gradients: bool = False
    #: It holds a buffer for each gradient all the time, and a weight's product adds straight into that.
    holds_gradients: bool = False
    #: Those buffers are float32 for weights of these types.
    widened_gradients: frozenset[str] = frozenset()
    #: Its cross-entropy turns the logits into their own gradient, in place.
    fused_loss: bool = False
    #: From this ZeRO stage on, replicas exchange gradients and weights while the passes go on.
    overlaps_from_zero: int = 0
    #: Its host reads from the device before and after a forward pass, so it never gets a pass ahead.
    waits_between_passes: bool = False
