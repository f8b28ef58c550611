import contextlib
import resource
from types import SimpleNamespace

import psutil

from replayhub_server.api.stop import Stop
from replayhub_server.cli import private


def test_the_watch_on_the_parent_outlasts_a_lack_of_open_files(monkeypatch):
    limits, stop = resource.getrlimit(resource.RLIMIT_NOFILE), Stop()
    stop.defer()

    with psutil.Popen(["sleep", "60"]) as parent:

        def end_the_parent():
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            assert not stop.requested
            parent.kill()
            parent.wait()

        pauses = [
            lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1])),
            end_the_parent,
        ]
        monkeypatch.setattr(private, "time", SimpleNamespace(sleep=lambda _: pauses.pop(0)()))
        try:
            private._watch_parent(parent.pid, stop)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            with contextlib.suppress(psutil.NoSuchProcess):
                parent.kill()
    assert (pauses, stop.requested) == ([], True)
