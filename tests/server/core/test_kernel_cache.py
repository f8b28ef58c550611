"""Small kernels in a temporary folder, imported again after each edit as a new server would."""

import errno
import importlib
import sys
from unittest.mock import Mock

import numba
import pytest

from replayhub_server.core import kernel_cache

FILES = {
    "cache_constants": "STEP = 10\nOFFSET = 100\nUNUSED = 1\n",
    "cache_inner": """
from cache_constants import STEP
from replayhub_server.core.kernels import kernel

@kernel("i8(i8)")
def inner(x):
    return x * 2 + STEP
""",
    "cache_middle": """
import cache_constants
from cache_inner import inner
from replayhub_server.core.kernels import kernel

@kernel("i8(i8)")
def middle(x):
    return inner(x) + cache_constants.OFFSET
""",
    "cache_outer": """
from cache_middle import middle
from replayhub_server.core.kernels import kernel

@kernel("i8(i8)")
def outer(x):
    return middle(x)
""",
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Makes one edit, imports the files anew, and returns the outermost kernel."""
    monkeypatch.syspath_prepend(tmp_path)
    # Python's own cache goes by size and time, and could miss these edits too.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def start(old="", new=""):
        for name, text in FILES.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("cache_outer").outer

    yield start
    for name in FILES:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [("x * 2", "x * 3", 113), ("STEP = 10", "STEP = 20", 122), ("= 100", "= 200", 212)],
    ids=["a callee's callee", "an imported constant", "a module's attribute"],
)
def test_a_kernel_is_compiled_again_when_another_file_changes_it(start, old, new, expected):
    assert start()(1) == 112
    assert start(old, new)(1) == expected


def test_a_kernel_comes_from_the_cache_folder_after_an_edit_that_cannot_change_it(start, tmp_path):
    assert not start().stats.cache_hits
    outer = start("UNUSED = 1", "UNUSED = 2")
    assert (len(outer.stats.cache_hits), len(outer.stats.cache_misses)) == (1, 0)
    assert outer.stats.cache_path.startswith(str(tmp_path / "cache"))
    assert outer(1) == 112


def block_every_folder(tmp_path, monkeypatch):
    """Permissions do not hold root back, but a file where a folder should be does."""
    for name in ("cache", "__pycache__", "home"):
        (tmp_path / name).touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))


@pytest.mark.parametrize("fault", ["no folder", "full disk", "damaged files"])
def test_without_a_usable_cache_kernels_compile_and_one_warning_names_the_cure(
    start, fault, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(kernel_cache, "_warned", False)
    if fault == "no folder":
        block_every_folder(tmp_path, monkeypatch)
    elif fault == "full disk":
        full = Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
        monkeypatch.setattr("numba.core.caching.IndexDataCacheFile.save", full)
    else:
        start()
        for path in tmp_path.rglob("*.nbc"):
            path.write_bytes(b"")
    assert start()(1) == 112
    (message,) = caplog.messages
    assert "set NUMBA_CACHE_DIR" in message
    assert ("no folder for it is writable" in message) == (fault == "no folder")


def test_a_mistake_in_a_kernel_is_not_blamed_on_the_cache(start, monkeypatch, caplog):
    monkeypatch.setattr(kernel_cache, "_warned", False)
    with pytest.raises(numba.TypingError):
        start("x * 2", "x.missing")
    assert not caplog.messages
