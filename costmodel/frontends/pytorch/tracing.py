"""One forward pass of a module, recorded at given sizes, with the module left as it was."""

import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from costmodel.common.cache import collector_paused
from costmodel.frontends.pytorch import arithmetic, layers, movement  # noqa: F401
from costmodel.frontends.pytorch.drafting import TRANSLATIONS, Drafter, Drafts
from costmodel.frontends.pytorch.examples import Examples, Path, mapped, name_of, resized
from costmodel.frontends.pytorch.recording import Recorder
from costmodel.frontends.pytorch.results import dense
from costmodel.frontends.pytorch.trace import Origin, Slot, Trace

#: A trace changes the module, and some of PyTorch's settings, for as long as it runs.
_ONE_AT_A_TIME = threading.RLock()
#: A dozen tables of every module, which a forward pass leaves alone.
_HOOKS = frozenset(name for name in vars(torch.nn.Module()) if "hook" in name)


def drafted(module: Any, examples: Examples, sizes: Mapping[str, int]) -> Drafts:
    with _ONE_AT_A_TIME, _plain_eager_mode():
        return Drafter(_traced(module, examples, sizes)).drafts()


def _traced(module: Any, examples: Examples, sizes: Mapping[str, int]) -> Trace:
    recorder = Recorder(TRANSLATIONS)
    inputs: list[Slot] = []
    outputs: list[Slot] = []

    def as_input(path: Path, example: Any) -> Any:
        shape = examples.shape_at(path, sizes)
        order = sorted(range(example.dim()), key=lambda axis: -example.stride(axis))
        layout = dense(
            example.dtype, shape, None if example.is_contiguous() or 0 in example.stride() else tuple(order)
        ).layout
        data = None if example.is_meta or not example.numel() else partial(resized, example, shape)
        inputs.append(Slot(layout, Origin.INPUT, name=name_of(path), data=data))
        return recorder.stand_in(inputs[-1])

    def as_output(_: Path, tensor: Any) -> Any:
        outputs.append(recorder.slot_of(tensor))
        return tensor

    args, kwargs = examples.with_tensors(as_input)
    parts = dict(module.named_modules())
    with _with_stand_ins(module, parts, recorder):
        with recorder.recording({id(part): path for path, part in parts.items()}):
            returned = module(*args, **kwargs)
        mapped(returned, (), as_output, {})
        return Trace(inputs, recorder.finish(), outputs)


@contextmanager
def _with_stand_ins(module: Any, parts: Mapping[str, Any], recorder: Recorder) -> Iterator[None]:
    """Eval mode, with a stand-in for each tensor. Afterwards every attribute is put back, caches included."""
    stand_ins: dict[int, Any] = {}
    saved: list[tuple[Any, Any]] = []
    try:
        for path, part in parts.items():
            state = vars(part)
            tables = [
                state,
                *(held for name in state.keys() - _HOOKS if isinstance(held := state[name], dict | list)),
            ]
            saved += [(table, table.copy()) for table in tables]
            for table in (part._parameters, part._buffers, state):
                for name, stored in list(table.items()):
                    if isinstance(stored, torch.Tensor):
                        if id(stored) not in stand_ins:
                            stand_ins[id(stored)] = recorder.stored(stored, f"{path}.{name}".lstrip("."))
                        table[name] = stand_ins[id(stored)]
        module.eval()
        yield
    finally:
        for table, before in reversed(saved):
            if table or before:
                table.clear()
                (table.extend if isinstance(table, list) else table.update)(before)


@contextmanager
def _plain_eager_mode() -> Iterator[None]:
    """Nothing is compiled, and Transformer layers run part by part."""
    with ExitStack() as undo:
        # The collector would free tensors at times of its own, and takes longer than the trace.
        undo.enter_context(collector_paused())
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.enter_context(torch.inference_mode(False))
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield
