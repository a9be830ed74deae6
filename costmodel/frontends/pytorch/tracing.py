"""One forward pass of a module, recorded at given sizes, with the module left as it was."""

import re
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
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
_NO_GPU = re.compile("CUDA|NVIDIA driver")
_TABLES = (dict, list, set)


def drafted(module: Any, examples: Examples, sizes: Mapping[str, int]) -> Drafts:
    with _ONE_AT_A_TIME, _plain_eager_mode():
        try:
            trace = _traced(module, examples, sizes)
        except (AssertionError, RuntimeError) as error:
            if not _NO_GPU.search(str(error)):
                raise
            with _OnTheCpu():
                trace = _traced(module, examples, sizes)
        return Drafter(trace).drafts()


class _OnTheCpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """For code that names a GPU which this machine lacks. It slows every call, so it is a second try."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(given: Any) -> Any:
            return "cpu" if isinstance(given, str | torch.device) and str(given).startswith("cuda") else given

        return function(*map(moved, args), **{name: moved(given) for name, given in (kwargs or {}).items()})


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
    with _with_stand_ins(module, parts, recorder) as stored:
        with recorder.recording({id(part): path for path, part in parts.items()}):
            returned = module(*args, **kwargs)
        mapped(returned, (), as_output, {})
        return Trace(inputs, recorder.finish(), outputs, [s for s in stored if s.origin is Origin.PARAMETER])


@contextmanager
def _with_stand_ins(module: Any, parts: Mapping[str, Any], recorder: Recorder) -> Iterator[list[Slot]]:
    """Eval mode, with a stand-in for each tensor. Afterwards all is put back, caches and hooks included."""
    stand_ins: dict[int, Any] = {}
    states = [vars(part) for part in parts.values()]
    tables = [*states, *(held for state in states for held in state.values() if isinstance(held, _TABLES))]
    saved = [table.copy() if table else () for table in tables]
    try:
        for path, part in parts.items():
            for table in (part._parameters, part._buffers, vars(part)):
                for name, stored in table.items():
                    if isinstance(stored, torch.Tensor):
                        if id(stored) not in stand_ins:
                            stand_ins[id(stored)] = recorder.stored(stored, f"{path}.{name}".lstrip("."))
                        table[name] = stand_ins[id(stored)]
        with suppress(NotImplementedError):  # torch.export has fixed the mode of its modules
            module.eval()
        yield list(map(recorder.slot_of, stand_ins.values()))
    finally:
        for table, before in zip(tables, saved, strict=True):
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
