"""What a signal handler raises during an import or an export arrives as it is."""

import signal
import sys
import weakref
import zipfile

import h5py
import pytest

from harness import numbered
from replayhub import ConflictError, StorageError
from replayhub.datasets import load, save

CLASSES = [KeyboardInterrupt, SystemExit, TimeoutError, KeyError, RuntimeError, StorageError]


@pytest.fixture(params=CLASSES)
def interrupt(request):
    """What the handler of SIGUSR1 raises."""
    error = request.param("from the handler")

    def handler(number, frame):
        raise error

    before, hook = signal.signal(signal.SIGUSR1, handler), sys.unraisablehook
    yield error
    signal.signal(signal.SIGUSR1, before)
    assert sys.unraisablehook is hook


def directly():
    signal.raise_signal(signal.SIGUSR1)


def in_a_callback():
    """As when h5py frees an object."""
    weakref.finalize(set(), directly)


def relabelled():
    """As zipfile does with an OSError."""
    try:
        directly()
    except Exception:
        raise zipfile.BadZipFile from None


def before_each(monkeypatch, owner, method, action):
    real = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args, **named: action() or real(*args, **named))


every_way = pytest.mark.parametrize("send", [directly, in_a_callback, relabelled])


@every_way
def test_an_import_stops_with_nothing_stored(make, write, monkeypatch, interrupt, send):
    path, buffer = write(numbered(0, 4)), make()
    with monkeypatch.context() as patch:
        before_each(patch, h5py.Dataset, "__getitem__", send)
        with pytest.raises(type(interrupt)) as caught:
            load(path, buffer)
    assert (caught.value, interrupt.args, len(buffer)) == (interrupt, ("from the handler",), 0)
    assert load(path, buffer).steps == 4


@every_way
def test_an_export_stops_with_nothing_written(make, tmp_path, monkeypatch, interrupt, send):
    buffer = make()
    buffer.extend(numbered(0, 4))
    with monkeypatch.context() as patch:
        before_each(patch, h5py.Group, "create_dataset", send)
        with pytest.raises(type(interrupt)) as caught:
            save(buffer, tmp_path / "out.h5")
    assert (caught.value, interrupt.args) == (interrupt, ("from the handler",))
    assert not list(tmp_path.iterdir())
    assert save(buffer, tmp_path / "out.h5").steps == 4


def test_an_export_after_an_interrupt_raises_its_own_errors(make, tmp_path, interrupt):
    try:
        directly()
    except type(interrupt):
        with pytest.raises(ConflictError, match="holds no items"):
            save(make(), tmp_path / "out.h5")
