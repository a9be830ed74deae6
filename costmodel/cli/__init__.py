"""The `costmodel` command."""

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import typer

from costmodel.common.errors import CostModelError
from costmodel.common.units import printable

#: A shell's status for a process that a signal ended is this plus the signal's number.
_SIGNALLED = 128


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. What the user can mend is one line on stderr, and exit status 2."""
    from costmodel.cli.app import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected output on Windows cannot hold every script that a name may be in.
        sys.stdout.reconfigure(errors="backslashreplace")
    given = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with _stopped_like_ctrl_c() as received:
            status = app(given, prog_name="costmodel", standalone_mode=False)
    except CostModelError as error:
        return _fail(str(error))
    except typer.TyperException as error:
        return _fail(error.format_message())
    except OSError as error:
        place = f"Cannot use {error.filename}" if error.filename else "Cannot write the output"
        return _fail(f"{place}: {error.strerror or error}.")
    return _SIGNALLED + received[0] if received else status if isinstance(status, int) else 0


@contextmanager
def _stopped_like_ctrl_c() -> Iterator[list[int]]:
    """SIGTERM unwinds the command, so that its workers and temporary files go. A second one kills."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)
        raise KeyboardInterrupt

    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield received
        return
    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _fail(cause: str) -> int:
    with suppress(OSError):
        print(f"costmodel: {printable(' '.join(cause.splitlines()))}", file=sys.stderr)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and print that failure too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return 2
