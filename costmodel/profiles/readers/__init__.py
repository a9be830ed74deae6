"""`read_profile`: other tools' timings as a Profile. The contents tell the format, a file a format."""

import gzip
import json
import re
import zlib
from pathlib import Path

from costmodel.common.errors import FileError, LimitError, OptionError
from costmodel.common.files import PathLike, read_text
from costmodel.common.limits import MAX_PROFILE_BYTES
from costmodel.profiles.profile import Profile
from costmodel.profiles.readers import mace, onnxruntime, plain_csv, pytorch, rten, trtexec
from costmodel.profiles.readers.events import spans
from costmodel.profiles.readers.onnxruntime import is_node

_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')
_FORMATS = (
    "an onnxruntime profile, a trtexec layer profile, a PyTorch profiler trace, a MACE benchmark log, "
    "rten's timing text or a CSV of name and time"
)


class SavedReportError(FileError):
    """The file is costmodel's own, which `read_report` opens."""


def read_profile(
    path: PathLike, *, warmup: int | None = None, span: str | None = None, unit: str | None = None
) -> Profile:
    """Read the timings that another tool wrote.

    `warmup` is the number of first runs to leave out of a file that holds several. `span` picks the runs of
    a PyTorch trace by their label. `unit` (s, ms, us or ns) is for a CSV that does not say its own.
    """
    if warmup is not None and (not isinstance(warmup, int) or warmup < 0):
        raise OptionError(f"warmup is a number of runs, 0 or more, not {warmup!r}.")
    file = Path(path)
    text = _text(file)
    try:
        if _JSON.match(text):
            return _read_json(file, text, warmup, span)
        if mace.recognises(text):
            return mace.read(file, text)
        if rten.recognises(text):
            return rten.read(file, text, warmup)
        if trtexec.recognises_log(text):
            return trtexec.read_log(file, text)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise FileError(f"{file} is damaged or cut short: {cause}. Export it again.") from error
    if file.suffix.lower() in (".csv", ".tsv") or plain_csv.recognises(text):
        return plain_csv.read(file, unit)
    raise FileError(f"{file} holds no timings that can be read. Give {_FORMATS}.")


def _text(file: Path) -> str:
    if file.suffix.lower() == ".gz":
        try:
            with gzip.open(file, "rt", encoding="utf-8-sig") as packed:
                text = packed.read(MAX_PROFILE_BYTES + 1)
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise FileError(f"Cannot unpack {file}: {error}.") from error
        if len(text) <= MAX_PROFILE_BYTES:
            return text
    elif not file.is_file() or file.stat().st_size <= MAX_PROFILE_BYTES:
        return read_text(file, MAX_PROFILE_BYTES)
    raise LimitError(f"{file} holds over {MAX_PROFILE_BYTES >> 30} GiB of text. Profile fewer runs.")


def _read_json(file: Path, text: str, warmup: int | None, span: str | None) -> Profile:
    document = json.loads(text)
    if isinstance(document, dict) and not document.keys().isdisjoint(("kind", "kernels")):
        raise SavedReportError(f"{file} looks like a saved report. Open it with costmodel.read_report.")
    if profile := trtexec.read(file, document, warmup):
        return profile
    events = spans(document)
    if any(map(is_node, events)):
        return onnxruntime.read(file, events, warmup)
    if pytorch.recognises(events):
        return pytorch.read(file, document, events, warmup, span)
    if any(event.name == "session_initialization" for event in events):
        raise FileError(f"{file} holds no timings of kernels. Run the session before end_profiling().")
    raise FileError(f"{file} is JSON, but holds no timings that can be read. Give {_FORMATS}.")
