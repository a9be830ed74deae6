"""The flags that stand for `training=`, which several commands share."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

from costmodel.cli import common
from costmodel.cli.flag_groups import Decorator, Given, flag_in, with_flags
from costmodel.common.errors import OptionError

if TYPE_CHECKING:
    from costmodel.passes.training.options import Training

_flag = partial(flag_in, "Training")
#: By the field of Training that each sets.
_FLAGS = {
    "optimizer": _flag(str, "--optimizer", "sgd, adam, adamw (the default), lion or none."),
    "recompute": _flag(str, "--recompute", "none (the default), selective (attention) or full (each layer)."),
    "micro_batch": _flag(str, "--micro-batch", "Samples in one pass; gradients are summed over the batch."),
    "master_weights": _flag(
        bool, "--master-weights/--no-master-weights", "Float32 copies of 16-bit weights."
    ),
    "trainable": _flag(list[str], "--trainable", "Train only the parameters that match: head,layers.1?"),
    "lora_rank": _flag(str, "--lora-rank", "Freeze the model and train adapters of this rank."),
    "lora_targets": _flag(list[str], "--lora-targets", "The linear layers to adapt: q_proj,v_proj."),
    "loss": _flag(str, "--loss", "cross-entropy, fused-cross-entropy, mean-square or sum."),
    "fused_optimizer": _flag(bool, "--fused-optimizer/--no-fused-optimizer", "Update in one kernel."),
    "clip_gradients": _flag(bool, "--clip-gradients/--no-clip-gradients", "Clip by the gradients' norm."),
    "gradient_dtype": _flag(str, "--gradient-dtype", "Hold gradients in float32, or like the weights."),
}
_SWITCH = _flag(bool, "--training", "Estimate a training step. Any other training flag implies it.")
_NUMBERS, _PATTERNS = ("micro_batch", "lora_rank"), ("trainable", "lora_targets")


def with_training_flags(many: bool = False, always: bool = False) -> Decorator:
    """The flags take the place of a command's `training` parameter, which gets a Training or None.

    With `many`, commas make lists, and it gets a list of every combination. A command that
    `always` trains has no --training.
    """

    def read(fields: Given, others: Given) -> Any:
        found = _trainings(fields) if always or fields.pop("training", False) or fields else []
        if len(found) > 1 and not many:
            raise OptionError("Only 'costmodel sweep' takes a list of training settings.")
        if found and not always:
            others |= {name: _to_train(others[name]) for name in ("model", "models") if name in others}
        return found if len(found) > 1 else next(iter(found), None)

    return with_flags("training", _FLAGS if always else {"training": _SWITCH, **_FLAGS}, read)


def graph_to_train(model: str, seq: int | None = None, attention: str | None = None) -> Any:
    """A language model's config stands for its `zoo.causal_lm`. So does hf:NAME, where `seq` is given."""
    is_named = model.startswith("hf:") and (seq or attention)
    if is_named or model.lower().endswith(".json") or os.path.isfile(os.path.join(model, "config.json")):
        from costmodel.zoo import causal_lm

        chosen: dict[str, Any] = {"seq": seq, "attention": attention}
        return causal_lm(model, **{name: given for name, given in chosen.items() if given is not None})
    if attention:
        raise OptionError(f"--attention is for a language model's config, and {model} has its own attention.")
    return model


def _to_train(models: str | Sequence[str]) -> Any:
    return graph_to_train(models) if isinstance(models, str) else list(map(graph_to_train, models))


def _trainings(fields: dict[str, Any]) -> "list[Training]":
    from costmodel.passes.training.options import Training

    choices: dict[str, list[Any]] = {}
    for name, given in fields.items():
        flag = f"--{name.replace('_', '-')}"
        if name in _PATTERNS:
            choices[name] = [common.items(flag, given)]
        elif isinstance(given, str):
            texts = common.items(flag, [given])
            choices[name] = (
                [common.whole_number(flag, text) for text in texts] if name in _NUMBERS else [*texts]
            )
        else:
            choices[name] = [given]
    return [Training(**dict(zip(choices, chosen, strict=True))) for chosen in product(*choices.values())]
