"""A PyTorch device, set up for timing in one precision and layout."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from costmodel.common.errors import DeviceError, OptionError
from costmodel.common.extras import require
from costmodel.estimator.options import read_options
from costmodel.profiles.readers.events import parse_json

Task = Callable[[], object]
#: The `dtype` what-ifs that PyTorch can run without a quantisation library.
DTYPES = ("float32", "tf32", "float16", "bfloat16", "amp-float16", "amp-bfloat16")
#: What PyTorch raises for operands that do not fit, a missing kernel, or a lack of memory.
FAILURES = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)


class Bench:
    """`device` is "cuda", "cuda:1" or "cpu". `dtype` and `layout` mean what they do in `estimate`."""

    def __init__(self, device: str, dtype: str | None = None, layout: str | None = None) -> None:
        self.torch = require("torch", "torch")
        self.device = _available(self.torch, device)
        self.on_gpu: bool = self.device.type == "cuda"
        settings = read_options({"dtype": dtype, "layout": layout})
        self.dtype, self.layout = settings.dtype, settings.layout
        if self.dtype not in (None, *DTYPES):
            raise OptionError(f"PyTorch cannot run a model in {self.dtype}. Choose from {', '.join(DTYPES)}.")
        self._autocasts = self.dtype is not None and self.dtype.startswith("amp-")
        #: Of every float tensor. None: as stored.
        self.float_type = None if self._autocasts else "float32" if self.dtype == "tf32" else self.dtype

    @property
    def name(self) -> str:
        return str(self.torch.cuda.get_device_name(self.device)) if self.on_gpu else "cpu"

    def place(self, tensor: Any) -> Any:
        """`tensor` on the device, in the float type and layout that were asked for."""
        options: dict[str, Any] = {}
        if self.float_type and tensor.is_floating_point():
            options["dtype"] = getattr(self.torch, self.float_type)
        if self.layout == "channels_last" and tensor.dim() == 4:
            options["memory_format"] = self.torch.channels_last
        return tensor.to(self.device, **options)

    @contextmanager
    def settings(self, threads: int | None = None) -> Iterator[None]:
        """No gradients, TF32 as `dtype` says, and cuDNN's own choice of algorithm. All is undone after."""
        torch = self.torch
        with ExitStack() as undo:
            if self.dtype in ("float32", "tf32"):
                _allow_tf32(undo, torch, self.dtype == "tf32")
            _set(undo, torch.backends.cudnn, "benchmark", True)
            if threads is not None:
                undo.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(threads)
            if self.on_gpu:
                undo.enter_context(torch.cuda.device(self.device))
            with torch.no_grad():
                yield

    def autocasting(self, task: Task) -> Task:
        """Autocast is entered for each run, as users do: it keeps its cast weights until it is left."""
        if not self._autocasts:
            return task
        half = getattr(self.torch, str(self.dtype).removeprefix("amp-"))
        cast_task: Task = self.torch.autocast(self.device.type, half)(task)
        return cast_task

    def synchronise(self) -> None:
        if self.on_gpu:
            self.torch.cuda.synchronize(self.device)

    def wall_s(self, task: Task, calls: int = 1) -> float:
        """The time of one call, from an idle device until it is idle again."""
        self.synchronise()
        start = perf_counter()
        for _ in range(calls):
            task()
        self.synchronise()
        return (perf_counter() - start) / calls

    def without_host(self, task: Task, calls: int) -> Task:
        """So many calls of a warmed-up `task` as one CUDA graph. A CPU has no host to leave out."""

        def repeat() -> None:
            for _ in range(calls):
                task()

        if not self.on_gpu:
            return repeat
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            repeat()
        replay: Task = graph.replay
        return replay

    def trace(self, task: Task) -> Any:
        """The Chrome trace of one call, as parsed JSON."""
        kinds = self.torch.profiler.ProfilerActivity
        activities = [kinds.CPU, kinds.CUDA] if self.on_gpu else [kinds.CPU]
        with self.torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
            task()
        with TemporaryDirectory(prefix="costmodel-") as folder:
            path = Path(folder, "trace.json")
            profiler.export_chrome_trace(str(path))
            return parse_json(path.read_text("utf-8", errors="replace"))


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def _set(undo: ExitStack, owner: Any, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _allow_tf32(undo: ExitStack, torch: Any, allowed: bool) -> None:
    """Through the older flags, which set the newer too. Set the other way, reading the older ones raises."""
    backends = torch.backends
    for newer in (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn):
        undo.callback(setattr, newer, "fp32_precision", newer.fp32_precision)
    # Where the user has set the newer flags, the older ones cannot be read.
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    with suppress(RuntimeError):
        undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    backends.cudnn.allow_tf32 = allowed


def _available(torch: Any, name: str) -> Any:
    kind, _, index = str(name).strip().lower().partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise DeviceError(f"PyTorch measures on 'cuda', 'cuda:N' or 'cpu', not on {name!r}.")
    if kind == "cpu":
        return torch.device(kind)
    count = torch.cuda.device_count()
    if int(index or 0) >= count:
        raise DeviceError(
            f"There is no {name}: PyTorch {torch.__version__} sees {count} CUDA devices. "
            "Run this on a machine with a GPU and a CUDA build of PyTorch."
        )
    return torch.device(kind, int(index) if index else torch.cuda.current_device())
