"""Starts servers by forking a template process, which has paid for the imports once.

The template is this file, run as a script. It answers requests, one line of JSON each.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
import time

import psutil

_lock = threading.RLock()


class Forked:
    """Like a `Popen` of `python -c code *arguments`, with its output appended to two files.

    With `reimport`, the code finds our dependencies imported, but none of our own modules.
    """

    def __init__(self, code, arguments, *, stdout, stderr, env, reimport):
        self.returncode = None
        job = [code, arguments, str(stdout), str(stderr), env, os.getcwd(), reimport]
        self.pid = _ask("fork", job)

    def poll(self):
        with _lock:
            # The template reaps only when asked, so until then the pid is nobody else's.
            if self.returncode is None and _has_ended(self.pid):
                self.returncode = _ask("reap", self.pid)
        return self.returncode

    def wait(self, timeout=None):
        started = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.002)
        return self.returncode

    def send_signal(self, how):
        with _lock:
            if self.poll() is None:
                os.kill(self.pid, how)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _has_ended(pid):
    return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@functools.cache
def _template():
    # Imported here, since it would bring pytest into the template and so into every server.
    from programs import source_environment

    # -P keeps the tests' modules off the server's path.
    template = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=source_environment(),
    )
    atexit.register(lambda: (template.kill(), template.communicate()))
    assert template.stdout.readline() == "ready\n", "the server cannot be imported: see stderr"
    return template


def _ask(*request):
    with _lock:
        template = _template()
        print(json.dumps(request), file=template.stdin, flush=True)
        return json.loads(template.stdout.readline())


def _answer_requests():
    """Returns a job in each child, and exits in the template."""
    # After Ctrl-C, the fixtures still need the template to end their servers.
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    for module in ("cli.main", "api.server", "api.pages.app"):
        importlib.import_module(f"replayhub_server.{module}")
    # Otherwise each child's first collection walks, and so copies, all that was imported.
    gc.collect()
    gc.freeze()
    print("ready", flush=True)
    for line in sys.stdin:
        verb, argument = json.loads(line)
        if verb == "reap":
            print(os.waitstatus_to_exitcode(os.waitpid(argument, 0)[1]), flush=True)
        elif pid := os.fork():
            print(pid, flush=True)
        else:
            signal.signal(signal.SIGINT, interrupt)
            return argument
    sys.exit()


def _run(code, arguments, stdout, stderr, env, cwd, reimport):
    for number, (path, mode) in enumerate([(os.devnull, "rb"), (stdout, "ab"), (stderr, "ab")]):
        with open(path, mode) as file:
            os.dup2(file.fileno(), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["-c", *arguments]
    if reimport:
        for name in [name for name in sys.modules if name.startswith("replayhub")]:
            del sys.modules[name]
    exec(code, {"__name__": "__main__"})


if __name__ == "__main__":
    # Unlike multiprocessing's children, these end as any program does, with atexit and the rest.
    _run(*_answer_requests())
