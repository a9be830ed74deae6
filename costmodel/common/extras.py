"""Importing the optional dependencies."""

from importlib import import_module
from typing import Any

from costmodel.common.errors import MissingExtraError


def require(module: str, extra: str) -> Any:
    """Import `module`, or say how to install the extra that brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs the '{extra}' extra ({error}). In a clone run: pip install \".[{extra}]\"; "
            f'or from git: pip install "graph-costmodel[{extra}] @ git+<repository URL>"'
        ) from error
