"""The `costmodel` command."""

import io
import sys
from collections.abc import Sequence

import typer

from costmodel.common.errors import CostModelError
from costmodel.reports.units import printable


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. What the user can mend is one line on stderr, and exit status 2."""
    from costmodel.cli.app import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected output on Windows cannot hold every script that a name may be in.
        sys.stdout.reconfigure(errors="backslashreplace")
    given = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        status = app(given, prog_name="costmodel", standalone_mode=False)
    except CostModelError as error:
        return _fail(str(error))
    except typer.TyperException as error:
        return _fail(error.format_message())
    return status if isinstance(status, int) else 0


def _fail(cause: str) -> int:
    print(f"costmodel: {printable(' '.join(cause.splitlines()))}", file=sys.stderr)
    return 2
