"""What the file libraries raise, as our errors."""

import contextlib
import importlib
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from ..protocol.errors import ReplayHubError, StorageError
from ..protocol.interrupts import unless_interrupt

# h5py picks among the built-in ones by where in the file the damage lies.
_DAMAGE = (
    *(OSError, EOFError, KeyError, RuntimeError, TypeError, ValueError),
    *(zipfile.BadZipFile, zlib.error),
)


def library(module: str, purpose: str, install: str = "'.[datasets]'") -> Any:
    try:
        return sys.modules.get(module) or importlib.import_module(module)
    except unless_interrupt(ModuleNotFoundError) as error:
        where = " in ReplayHub's folder" if "[" in install else ""
        raise ModuleNotFoundError(
            f"{purpose} need {module.partition('.')[0]}, which is not installed: "
            f"run pip install {install}{where}",
            name=module,
        ) from error


def _cause(error: Exception) -> str:
    """On one line and without control characters, since libraries quote the file."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    # h5py's errors at closing have the number only in a long report.
    if number := re.search(r"errno = ([0-9]{1,4}),", str(error)):
        return os.strerror(int(number[1]))
    text = " ".join(str(error).split())[:300] or type(error).__name__
    return "".join(c if c.isprintable() else "?" for c in text)


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except unless_interrupt(*_DAMAGE) as error:
        if isinstance(error, OSError) and error.errno:
            raise StorageError(f"{what} cannot be read: {_cause(error)}") from error
        raise StorageError(
            f"{what} cannot be read, so the file may be truncated or damaged: {_cause(error)}"
        ) from error


@contextlib.contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except unless_interrupt(OSError, RuntimeError) as error:
        raise StorageError(f"writing failed: {_cause(error)}") from error


@contextlib.contextmanager
def prefixed(start: str | Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except unless_interrupt(ReplayHubError) as error:
        error.args = (f"{start if isinstance(start, str) else start()}: {error}",)
        raise
