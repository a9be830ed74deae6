"""Reading users' text files, and writing files so that a failure loses nothing."""

import os
import shutil
import tempfile
from pathlib import Path

from costmodel.common.errors import FileError

PathLike = str | os.PathLike[str]


def read_text(path: PathLike) -> str:
    """A UTF-8 file's text, without a byte-order mark and with plain newlines."""
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from error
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
