"""A model that is ready for onnxruntime, and sessions of it that can be timed or profiled."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from costmodel.common.errors import GraphError, check_choice
from costmodel.common.extras import require
from costmodel.ir.tensor import Array
from costmodel.measuring.other_processes import wall_and_running_s
from costmodel.profiles.readers.events import Event, spans

#: Its status codes, our temporary path, and the place and signature of the C++ function that failed.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)? "
)


def provider_name(provider: object) -> str:
    """`cpu`, `cuda` or a full name, among the providers of the installed onnxruntime."""
    available = require("onnxruntime", "measure").get_available_providers()
    short = {name.removesuffix("ExecutionProvider"): name for name in available}
    wanted = provider.lower().removesuffix("executionprovider") if isinstance(provider, str) else provider
    return str(short[check_choice("provider (for the installed onnxruntime)", wanted, short)])


@dataclass(eq=False)
class Runnable:
    """A model file with static input shapes and all its weights, and the inputs to feed it."""

    name: str
    #: Removed with this object.
    folder: TemporaryDirectory[str]
    feeds: dict[str, Array]

    @property
    def path(self) -> Path:
        return Path(self.folder.name, "model.onnx")

    def open(
        self,
        threads: int = 1,
        provider: str = "cpu",
        config: Mapping[str, str] | None = None,
        path: Path | None = None,
        **settings: Any,
    ) -> Session:
        """Start a session. `config` holds session config entries, `settings` SessionOptions attributes."""
        onnxruntime = require("onnxruntime", "measure")
        options = onnxruntime.SessionOptions()
        # Failures reach us as exceptions, so the log would only say everything twice.
        for key, value in {"intra_op_num_threads": threads, "log_severity_level": 4, **settings}.items():
            setattr(options, key, value)
        for key, value in (config or {}).items():
            options.add_session_config_entry(key, value)
        wanted = provider_name(provider)
        start = perf_counter()
        with _reported(f"onnxruntime cannot load {self.name}", "Estimating it needs no runtime."):
            native = onnxruntime.InferenceSession(path or self.path, options, [wanted], enable_fallback=False)
        setup_s = perf_counter() - start
        if wanted not in native.get_providers():
            raise GraphError(f"onnxruntime could not start {wanted}. Check its driver and libraries.")
        return Session(self, native, setup_s)


@dataclass(eq=False)
class Session:
    model: Runnable
    #: The onnxruntime.InferenceSession.
    native: Any
    setup_s: float

    def run(self, outputs: Sequence[str] | None = None) -> list[Any]:
        with self._running():
            return list(self.native.run(outputs, self.model.feeds))

    def wall_and_running_s(self, threads: int) -> tuple[float, float]:
        """Of one more run."""
        with self._running():
            return wall_and_running_s(lambda: self.native.run(None, self.model.feeds), threads)

    def _running(self) -> Any:
        remedy = "Check dims= and shapes=; if the inputs' values matter, give them in values= or inputs=."
        return _reported(f"onnxruntime cannot run {self.model.name}", remedy)


class Recording:
    """A session with the profiler on. Run `session`, then call `events()` once."""

    def __init__(self, runnable: Runnable, threads: int = 1, provider: str = "cpu", **settings: Any) -> None:
        self._folder = TemporaryDirectory(prefix="costmodel-")
        prefix = str(Path(self._folder.name, "profile"))
        self.session: Session = runnable.open(
            threads, provider, enable_profiling=True, profile_file_prefix=prefix, **settings
        )

    def events(self) -> list[Event]:
        with self._folder:
            text = Path(self.session.native.end_profiling()).read_text("utf-8", errors="replace")
        try:
            return spans(json.loads(text))
        except ValueError as error:
            raise GraphError(
                f"onnxruntime wrote an unreadable profile of {self.session.model.name} ({error}). Older "
                "versions do so for a quote or a backslash in a node's name: upgrade it, or rename the node."
            ) from error


@contextmanager
def optional_part(what: str, doubts: list[str]) -> Iterator[None]:
    """For what follows the timed runs: whatever goes wrong there, their times are kept."""
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        doubts.append(f"The run was timed, but {what} could not be recorded: {cause}")


@contextmanager
def _reported(failure: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no narrower base.
        cause = _NOISE.sub("", " ".join(str(error).split()))
        raise GraphError(f"{failure}: {cause.rstrip('.')}. {remedy}") from error
