"""Reading users' text files, and writing files so that a failure loses nothing."""

import errno
import io
import os
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from pathlib import Path

from costmodel.common.errors import FileError, LimitError
from costmodel.common.limits import MAX_TEXT_BYTES

PathLike = str | os.PathLike[str]

_BLOCK_BYTES = 1 << 20
_HEAD_BYTES = 1 << 16
#: The files that this process lately read and wrote, each as it was then.
_read: deque[tuple[int, ...]] = deque(maxlen=4096)
_written: deque[tuple[int, ...]] = deque(maxlen=4096)
_outputs: ContextVar[Sequence[PathLike]] = ContextVar("outputs", default=())


class OwnFormat(Enum):
    """The files that users mean to replace with a newer one of their kind, by a pattern for their start."""

    REPORT = r'\A\s*\{\s*"format": \d+,\s*"report"'
    SPEC = r"(?im)^[ \t]*format[ \t]*="
    COST_GRAPH = r"\A# proto-file: tensorflow"
    PLANNED_CONFIG = r"\A# Planned "

    @classmethod
    def of(cls, text: str) -> "OwnFormat | None":
        return next((own for own in cls if re.search(own.value, text[:_HEAD_BYTES])), None)


def read_bytes(path: PathLike, most_bytes: int) -> bytes:
    """A file's contents. One past the limit is refused unread; a pipe or device, once it passes it."""
    check_not_an_output(path)
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            _read.append(_identity(status))
            size = status.st_size
            blocks = [file.read(size)] if size <= most_bytes else []
            while size <= most_bytes and (block := file.read(_BLOCK_BYTES)):
                blocks.append(block)
                size += len(block)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from error
    if size > most_bytes:
        raise LimitError(
            f"{path} is larger than the limit of {most_bytes >> 20:,} MiB. Is it the right file?"
        )
    return b"".join(blocks)


def read_text(path: PathLike, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """A UTF-8 file's text, without a byte-order mark and with plain newlines."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path, most_bytes)), encoding="utf-8-sig").read()
    except ValueError as error:
        raise FileError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def write_text(path: PathLike, text: str) -> Path:
    """Replace `path` in one step, so that a failed write leaves the old file whole."""
    # A name may hold half of a surrogate pair, which UTF-8 cannot.
    return write_bytes(path, text.encode(errors="backslashreplace"), OwnFormat.of(text))


def write_bytes(path: PathLike, data: bytes, kind: OwnFormat | None = None) -> Path:
    check_output(path, kind)
    with _writing(path):
        if _is_stream(path):
            with open(path, "ab") as stream:
                stream.write(data)
            return Path(path)
        target = Path(os.path.realpath(path))
        with _draft_beside(target) as draft:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # Some file systems tell of a full disk only now.
            if target.is_file():
                shutil.copymode(target, draft)
            draft.replace(target)
        _written.append(_identity(target.stat()))
    return Path(path)


def check_output(path: PathLike, kind: OwnFormat | None = None) -> None:
    """Raise if `path` cannot be written, or holds what must not be lost. Changes nothing.

    A file that was read as input, and any .pbtxt, gives way only to a newer file of its own `kind`.
    """
    with _writing(path):
        if os.path.isdir(path) or os.fspath(path).endswith(("/", os.sep)) or not os.fspath(path):
            raise FileError(f"Cannot write {path}: it names a folder. Give a file's path.")
        if os.path.exists(path) and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        if _is_stream(path):
            return
        target = Path(os.path.realpath(path))
        if not target.parent.is_dir():
            raise FileError(f"Cannot write {path}: there is no folder {target.parent}. Make it first.")
        with _draft_beside(target) as draft:
            draft.touch()
        if not os.path.lexists(target) or not (status := target.stat()).st_size:
            return
        is_input = _identity(status) in _read.copy() and _identity(status) not in _written.copy()
        if is_input or ".pbtxt" in (target.suffix.lower(), Path(path).suffix.lower()):
            with target.open(encoding="utf-8-sig", errors="replace") as file:
                if kind is None or OwnFormat.of(file.read(_HEAD_BYTES)) is not kind:
                    what = "was read as input" if is_input else "holds something else, such as a config"
                    raise FileError(f"Cannot write {path}: it {what}. Choose another name, or move it away.")


@contextmanager
def reserved_for_output(paths: Sequence[PathLike]) -> Iterator[None]:
    """For the span of a command, reading one of the files that it is going to write is an error."""
    _read.clear()
    token = _outputs.set(paths)
    try:
        yield
    finally:
        _outputs.reset(token)


def check_not_an_output(source: PathLike) -> None:
    for path in _outputs.get():
        if os.path.isfile(source) and same_file(source, path):
            raise FileError(f"Cannot write {path}: it is an input of this command. Choose another name.")


def same_file(first: PathLike, second: PathLike) -> bool:
    """Whatever links lead to it, and whether it exists yet or not."""
    if os.path.exists(first) and os.path.exists(second):
        return os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)


def _is_stream(path: PathLike) -> bool:
    """A pipe or a device, which is written into. /dev/stdout is one even where it leads to a file."""
    in_dev = os.path.dirname(os.path.abspath(path)) in ("/dev", "/dev/fd")
    return os.path.exists(path) and (in_dev or not os.path.isfile(path))


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size


@contextmanager
def _draft_beside(target: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".costmodel-") as folder:
        yield Path(folder, target.name)


@contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"A file to write is given by its path, not as {path!r:.60}.")
    try:
        yield
    except (OSError, ValueError) as error:
        raise FileError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from error
