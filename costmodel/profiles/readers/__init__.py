"""`read_profile`: other tools' timings as a Profile. The contents tell the format, a file a format."""

import gzip
import io
import re
import zlib
from pathlib import Path

from costmodel.common.errors import FileError, LimitError, OptionError
from costmodel.common.files import PathLike, read_bytes
from costmodel.common.limits import MAX_PROFILE_BYTES
from costmodel.profiles.profile import Profile
from costmodel.profiles.readers import mace, onnxruntime, plain_csv, pytorch, rten, trtexec
from costmodel.profiles.readers.events import parse_json, spans
from costmodel.profiles.readers.onnxruntime import is_node

_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_FORMATS = (
    "an onnxruntime profile, a trtexec layer profile, a PyTorch profiler trace, a MACE benchmark log, "
    "rten's timing text or a CSV of name and time"
)


class SavedReportError(FileError):
    """The file is costmodel's own, which `read_report` opens."""


def read_profile(
    path: PathLike,
    *,
    warmup: int | None = None,
    span: str | None = None,
    unit: str | None = None,
    runs: int | None = None,
) -> Profile:
    """Read the timings that another tool wrote.

    `warmup` is the number of first runs to leave out of a file that holds several. `span` picks the runs of
    a PyTorch trace by their label. `unit` (s, ms, us or ns) is for a CSV that does not say its own. `runs`
    is how many runs a trace or a CSV holds, where it does not mark them.
    """
    for name, count, least in (("warmup", warmup, 0), ("runs", runs, 1)):
        if count is not None and (not isinstance(count, int) or count < least):
            raise OptionError(f"{name} is a number of runs, {least} or more, not {count!r}.")
    file = Path(path)
    if file.suffix.lower() == ".onnx":
        raise FileError(f"{file} is a model, which holds no timings. Measure it, or give {_FORMATS}.")
    data = _unpacked(file)
    try:
        # Tools write stray bytes into names and log lines, where they change no time.
        profile = _read_tool_output(file, _decoded(data, "replace"), warmup, span, runs)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise FileError(f"{file} is damaged or cut short: {cause}. Export it again.") from error
    profile = profile or _read_table(file, data, unit, warmup, runs)
    for name, value, sources in (("span", span, ("pytorch",)), ("runs", runs, ("pytorch", "csv"))):
        if value is not None and profile.source not in sources:
            raise OptionError(f"{name} does not apply to {file}, read as {profile.source}. Leave it out.")
    return profile


def _unpacked(file: Path) -> bytes:
    data = read_bytes(file, MAX_PROFILE_BYTES)
    if file.suffix.lower() != ".gz":
        return data
    try:
        with gzip.open(io.BytesIO(data)) as packed:
            # Seeking unpacks without keeping, so a file past the limit takes no memory.
            if packed.seek(MAX_PROFILE_BYTES + 1) > MAX_PROFILE_BYTES:
                raise LimitError(
                    f"{file} holds over {MAX_PROFILE_BYTES >> 30} GiB of text. Profile fewer runs."
                )
            packed.rewind()
            return packed.read()
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise FileError(f"Cannot unpack {file}: {error}.") from error


def _decoded(data: bytes, errors: str) -> str:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", errors).read()


def _read_tool_output(
    file: Path, text: str, warmup: int | None, span: str | None, runs: int | None
) -> Profile | None:
    if _JSON.match(text):
        return _read_json(file, text, warmup, span, runs)
    text = _COLOURS.sub("", text).replace("\N{NO-BREAK SPACE}", " ")  # As copied from a terminal or a page.
    if mace.recognises(text):
        return mace.read(file, text)
    if rten.recognises(text):
        return rten.read(file, text, warmup)
    return trtexec.read_log(file, text) if trtexec.recognises_log(text) else None


def _read_table(file: Path, data: bytes, unit: str | None, warmup: int | None, runs: int | None) -> Profile:
    try:
        # Strictly, as a lost byte would turn microseconds into seconds.
        text = _decoded(data, "strict")
    except ValueError as error:
        raise FileError(f"{file} is not UTF-8 text ({error}). Give {_FORMATS}, saved as UTF-8.") from error
    if not {".csv", ".tsv"}.isdisjoint(map(str.lower, file.suffixes)) or plain_csv.recognises(text):
        return plain_csv.read(file, text, unit, warmup, runs)
    if "Self CPU" in text:
        raise FileError(f"{file} is PyTorch's printed table. Give the file of its export_chrome_trace().")
    raise FileError(f"{file} holds no timings that can be read. Give {_FORMATS}.")


def _read_json(file: Path, text: str, warmup: int | None, span: str | None, runs: int | None) -> Profile:
    document = parse_json(text)
    if isinstance(document, dict) and not document.keys().isdisjoint(("kind", "kernels")):
        raise SavedReportError(f"{file} looks like a saved report. Open it with costmodel.read_report.")
    if profile := trtexec.read(file, document, warmup):
        return profile
    events = spans(document)
    if any(map(is_node, events)):
        return onnxruntime.read(file, events, warmup)
    if pytorch.recognises(events):
        return pytorch.read(file, document, events, warmup, span, runs)
    if any(event.name == "session_initialization" for event in events):
        raise FileError(f"{file} holds no timings of kernels. Run the session before end_profiling().")
    raise FileError(f"{file} is JSON, but holds no timings that can be read. Give {_FORMATS}.")
