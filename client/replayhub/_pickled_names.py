"""Keeps pickles loadable when private modules move. Pickles name this module, so it must stay.

A pickle normally names the module that defines an object's class. Setting `__module__` would
change that, but `inspect.getsource` could then no longer find the class.
"""

import copyreg
import importlib
import sys
from collections.abc import Callable
from typing import Any

from .protocol.data import ragged

_CLASSES: dict[str, Any] = {}


def pickle_by_name(cls: type) -> None:
    """Make pickles of the class's objects name only the class, and not its module."""
    _CLASSES[cls.__name__] = cls
    copyreg.pickle(cls, _reduce)


def construct_by(name: str, make: Callable[..., object]) -> None:
    """For a class whose own `__reduce__` gives `construct` this name."""
    _CLASSES[name] = make


def _reduce(value: Any) -> tuple[Any, ...]:
    cls = type(value)
    make, arguments, *state = value.__reduce_ex__(2)
    if make is cls:
        return construct, (cls.__name__, *arguments), *state
    return blank, (cls.__name__,), *state


def _find(name: str) -> Any:
    if name not in _CLASSES:
        # Those of the asynchronous client are imported on first use.
        importlib.import_module("replayhub._async.client")
    return _CLASSES[name]


def construct(name: str, *arguments: Any) -> Any:
    return _find(name)(*arguments)


def blank(name: str) -> Any:
    """An object without attributes, which unpickling then fills in."""
    return object.__new__(_find(name))


# A Batch with fields of variable length holds a `Ragged`.
pickle_by_name(ragged.Ragged)

# The old names of modules that pickles have named.
sys.modules["replayhub.protocol.ragged"] = ragged
