"""Reading users' text files, and writing files so that a failure loses nothing."""

import io
import os
import shutil
import tempfile
from pathlib import Path

from costmodel.common.errors import FileError, LimitError
from costmodel.common.limits import MAX_TEXT_BYTES

PathLike = str | os.PathLike[str]

_BLOCK_BYTES = 1 << 20


def read_bytes(path: PathLike, most_bytes: int) -> bytes:
    """A file's contents. One past the limit is refused unread; a pipe or device, once it passes it."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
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
    target = Path(path).resolve()
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".costmodel-") as folder:
            draft = Path(folder, "draft")
            draft.write_text(text, encoding="utf-8", newline="")
            if target.is_file():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}.") from error
    return Path(path)
