"""Every test here runs once for each release in scripts/releases.py."""

import contextlib
import os
import runpy
import sys

import pytest

from programs import ROOT, environment, run, serving

_releases = runpy.run_path(str(ROOT / "scripts" / "releases.py"))

# Runs a module, once it is sure which ReplayHub it has. With today's on both sides, all would pass.
_LAUNCHER = """
import importlib.util, pathlib, runpy, sys
_, folder, module, *arguments = sys.argv
for package in ("replayhub", "replayhub_server"):
    origin = pathlib.Path(importlib.util.find_spec(package).origin).resolve()
    assert origin.parents[2] == pathlib.Path(folder).resolve(), f"{origin} is not of {folder}"
sys.argv[1:] = arguments
runpy.run_module(module, run_name="__main__", alter_sys=True)
"""


class Version:
    """Runs processes on the `client` and `server` of one folder: a release's, or today's."""

    def __init__(self, folder):
        self.folder = folder
        self.is_first = folder.name == _releases["RELEASES"][0]
        paths = [_releases["python_path"](folder), str(ROOT / "tests")]
        self._env = environment(PYTHONPATH=os.pathsep.join(paths))

    def _command(self, module, *arguments):
        return [sys.executable, "-P", "-c", _LAUNCHER, self.folder, module, *arguments]

    def run(self, program, *arguments, cwd):
        """Run a program of portable/, which must succeed, and return its output."""
        command = self._command(f"compatibility.portable.{program}", *arguments)
        return run(*command, cwd=cwd, env=self._env)

    def serving(self, data_dir):
        command = self._command("replayhub_server", "serve", "--port", "0", "--data-dir", data_dir)
        return serving(*command, cwd=data_dir.parent, env=self._env)


@pytest.fixture(scope="session", params=_releases["RELEASES"])
def release(request):
    try:
        folder = _releases["prepare"](request.param)
    except LookupError as error:
        stop = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip
        stop(str(error))
    return Version(folder)


@pytest.fixture(scope="session")
def today():
    return Version(ROOT)


@pytest.fixture(scope="session")
def release_urls(release, tmp_path_factory):
    """Two of the release's servers."""
    folder = tmp_path_factory.mktemp("release")
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(release.serving(folder / name)) for name in ("0", "1")]
