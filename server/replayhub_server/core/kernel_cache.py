"""Makes Numba's cache notice changes in other files, and does without a cache that is unusable.

Numba compiles a kernel's callees and global constants into it, but checks only the kernel's own
file before it loads it from the cache. It does name each cache file after the function's
`__qualname__`, so a digest of everything else goes into that name.
"""

import hashlib
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba.extending
import numpy as np

# Numba compiles its own versions of these libraries' functions, and checks its own version.
_LIBRARIES = frozenset({"llvmlite", "numba", "numpy", *sys.stdlib_module_names})

_warned = False


def compile_cached(
    function: Callable[..., Any], signatures: Sequence[str], options: Mapping[str, bool]
) -> Any:
    """Compile `function` with Numba's `options`, which ask for the cache."""
    global _warned
    name_by_dependencies(function, options)
    try:
        return numba.njit(list(signatures), **options)(function)
    except Exception as error:
        # A read-only folder, a full disk and a damaged file each raise something else.
        reason = "no folder for it is writable" if "no locator" in str(error) else repr(error)
    # If the fault was the kernel's, this raises it.
    compiled = numba.njit(list(signatures), **{**options, "cache": False})(function)
    if not _warned:
        _warned = True
        logging.getLogger("replayhub").warning(
            "cannot use Numba's cache (%s), so every start compiles kernels; to start faster, "
            "set NUMBA_CACHE_DIR to an empty folder that this user can write to and that is kept",
            reason,
        )
    return compiled


def name_by_dependencies(function: Callable[..., Any], options: object) -> None:
    """Call this before `function` is compiled with `options`, and after its callees are."""
    text = "\0".join([repr(options), *_describe(function, (), set())])
    function.__qualname__ += "_" + hashlib.sha256(text.encode()).hexdigest()[:12]


def _describe(value: Any, names: tuple[str, ...], seen: set[object]) -> Iterator[str]:
    """What compiled code depends on in `value`, when `names` are all the names that it uses."""
    if isinstance(value, np.ndarray):
        yield repr((value.dtype, value.shape, value.tobytes()))
    elif value is None or isinstance(value, int | float | complex | str | bytes | np.generic):
        yield repr(value)
    elif isinstance(value, tuple):
        yield repr((getattr(value, "_fields", ()), len(value)))
        for item in value:
            yield from _describe(item, names, seen)
    elif isinstance(value, frozenset):
        yield from sorted(map(repr, value))
    elif isinstance(value, CodeType):
        yield repr((value.co_code, value.co_names))
        yield from _describe(value.co_consts, names, seen)
    elif isinstance(value, ModuleType):
        yield value.__name__
        if _is_ours(value.__name__) and (value, names) not in seen:
            seen.add((value, names))
            yield from _describe(tuple(map(vars(value).get, names)), names, seen)
    elif numba.extending.is_jitted(value):
        yield repr(value.nopython_signatures)
        yield from _describe(value.py_func, names, seen)
    elif isinstance(function := inspect.unwrap(value), FunctionType):
        yield function.__qualname__
        if _is_ours(function.__module__) and function not in seen:
            seen.add(function)
            yield from _describe_function(function, seen)
    else:
        # Not its repr, which may hold an address.
        yield repr((getattr(value, "__name__", type(value)), getattr(value, "_fields", ())))


def _describe_function(function: FunctionType, seen: set[object]) -> Iterator[str]:
    names = tuple(_names(function.__code__))
    used = tuple(map(function.__globals__.get, names))
    cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
    return _describe((function.__code__, function.__defaults__, cells, used), names, seen)


def _names(code: CodeType) -> Iterator[str]:
    """The names of globals and attributes, also those in comprehensions and inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] not in _LIBRARIES
