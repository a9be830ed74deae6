"""Borrowing a user's PyTorch module: whatever is changed in it is put back."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from costmodel.common.extras import require

#: Positional and keyword arguments.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def as_arguments(example_args: Any, example_kwargs: Any) -> Arguments:
    """A lone tensor stands for a tuple of one."""
    positional = tuple(example_args) if isinstance(example_args, tuple | list) else (example_args,)
    return positional, dict(example_kwargs or {})


def map_tensors(change: Callable[[Any], Any], nested: Any) -> Any:
    torch = require("torch", "torch")
    return torch.utils._pytree.tree_map_only(torch.Tensor, change, nested)


def unwrapped(module: Any) -> Any:
    """The module that `torch.compile` was given."""
    return getattr(module, "_orig_mod", module)


@contextmanager
def borrowed(module: Any, change: Callable[[Any], Any]) -> Iterator[None]:
    """Eval mode, with `change(tensor)` in place of each of the module's tensors. Tied ones stay tied."""
    torch = require("torch", "torch")
    stand_ins: dict[int, Any] = {}

    def stand_in(stored: Any) -> Any:
        if id(stored) not in stand_ins:
            changed = stored if torch.nn.parameter.is_lazy(stored) else change(stored)
            if changed is not stored and isinstance(stored, torch.nn.Parameter):
                changed = torch.nn.Parameter(changed.detach(), stored.requires_grad)
            stand_ins[id(stored)] = changed
        return stand_ins[id(stored)]

    with ExitStack() as undo:
        for part in module.modules():
            undo.callback(setattr, part, "training", part.training)
            for table in (part._parameters, part._buffers, vars(part)):
                for name, stored in list(table.items()):
                    if isinstance(stored, torch.Tensor):
                        undo.callback(table.__setitem__, name, stored)
                        table[name] = stand_in(stored)
        module.eval()
        yield
