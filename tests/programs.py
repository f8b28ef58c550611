"""Finding and running other programs: the system's, `replayhub serve`, and the docs' examples."""

import contextlib
import os
import re
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
_READY = "ReplayHub is ready at "


def require(name):
    """The path of a system program. Without it the test skips, or fails under `.ci/run`."""
    path = shutil.which(name)
    if path is None:
        stop = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip
        stop(f"{name} is not installed")
    return path


def environment(**extra):
    """Our variables, less those that would point a child at the developer's own things."""
    personal = ("REPLAYHUB_", "COMPOSE_", "GIT_", "PYTHONPATH")
    # With bytecode cached, each of the many server starts is quicker.
    unwanted = (*personal, "PYTHONDONTWRITEBYTECODE")
    return {key: value for key, value in os.environ.items() if not key.startswith(unwanted)} | extra


def source_environment(**extra):
    """For a child that must run this checkout's code, even where another one is installed."""
    paths = os.pathsep.join(str(ROOT / part) for part in ("client", "server"))
    return environment(PYTHONPATH=paths, **extra)


def run(*command, cwd, env=None):
    """Run a command that must succeed, and return its output."""
    env = environment() if env is None else env
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


@contextlib.contextmanager
def serving(*command, cwd, env=None):
    """Yield the URL that a `replayhub serve` command announces. SIGTERM must end it cleanly."""
    env = environment() if env is None else env
    with subprocess.Popen(command, cwd=cwd, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            line = server.stdout.readline()
            assert line.startswith(_READY), "the server did not start"
            yield line.removeprefix(_READY).strip()
            server.terminate()
            assert server.wait() == 0
        finally:
            server.kill()


def warnings_in(output):
    """The SDK's warnings about a buffer, but for the notice that one was loaded from disk."""
    return re.findall(r"(?m)^buffer '(?!.* was loaded from disk).*", output)


def python_blocks(page):
    """A Markdown file's `python` blocks. Those fenced as `py` are fragments, and are left out."""
    fenced = re.findall(r"(?ms)^ *```python\b[^\n]*\n(.*?)^ *```", page.read_text("utf-8"))
    return [textwrap.dedent(block) for block in fenced]
