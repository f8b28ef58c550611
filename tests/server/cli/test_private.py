import contextlib
import resource
import signal
from types import SimpleNamespace

import psutil

from replayhub_server.cli import private


def test_the_watch_on_the_parent_outlasts_a_lack_of_open_files(monkeypatch):
    limits, raised = resource.getrlimit(resource.RLIMIT_NOFILE), []

    with psutil.Popen(["sleep", "60"]) as parent:

        def end_the_parent():
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            assert not raised
            parent.kill()
            parent.wait()

        pauses = [
            lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1])),
            end_the_parent,
        ]
        monkeypatch.setattr(private, "time", SimpleNamespace(sleep=lambda _: pauses.pop(0)()))
        monkeypatch.setattr(private.signal, "raise_signal", raised.append)
        try:
            private._watch_parent(parent.pid)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            with contextlib.suppress(psutil.NoSuchProcess):
                parent.kill()
    assert (pauses, raised) == ([], [signal.SIGTERM])
