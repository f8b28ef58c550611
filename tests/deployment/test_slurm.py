"""The SLURM recipe, run by bash and signalled as SLURM's manual says, with a mock `scontrol`."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import threading

import pytest

import replayhub
from harness import until
from programs import ROOT, require, source_environment

SCRIPT = ROOT / "examples" / "slurm_server.sh"
TOKEN = "s3cret"


class Job:
    def __init__(self, folder):
        self.folder, self.run, self.starts = folder, folder / "my run", 0
        self.url_file = self.run / "url"
        self._program("replayhub", f'exec {shlex.quote(sys.executable)} -m replayhub_server "$@"')
        # SLURM ends a job that it requeues, so the server must have saved by then.
        self._program("scontrol", 'echo "$@" >> asked; kill -KILL 0')

    def _program(self, name, line):
        (self.folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (self.folder / name).chmod(0o755)

    def launch(self, *flags):
        # Each start is on a "node" of its own.
        self.starts += 1
        self.host = f"127.0.0.{self.starts if sys.platform == 'linux' else 1}"
        env = source_environment(
            PATH=f"{self.folder}{os.pathsep}{os.environ['PATH']}",
            SLURM_JOB_ID="42",
            REPLAYHUB_TOKEN=TOKEN,
            REPLAYHUB_HOST=self.host,
        )
        arguments = [require("bash"), SCRIPT, self.run, *flags]
        self.shell = subprocess.Popen(arguments, cwd=self.folder, env=env, start_new_session=True)

    def start(self):
        def serves():
            assert self.shell.poll() is None
            with contextlib.suppress(FileNotFoundError):
                return self.url_file.read_text() != stale

        stale = self.url_file.read_text() if self.url_file.exists() else None
        self.launch()
        until(serves, 150)
        assert f"//{self.host}:" in self.url_file.read_text()

    def end(self, how):
        """Returns the shell's status. What is left of a job when its shell exits is killed."""
        try:
            how(self.shell.pid)
            return self.shell.wait(60)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.shell.pid, signal.SIGKILL)

    @property
    def asked(self):
        path = self.folder / "asked"
        return path.read_text().splitlines() if path.exists() else []


def time_limit(shell):
    (name,) = re.findall(r"(?m)^#SBATCH --signal=B:(\w+)@\d+$", SCRIPT.read_text())
    os.kill(shell, signal.Signals[f"SIG{name}"])


def preemption(shell):
    os.killpg(shell, signal.SIGCONT)
    os.killpg(shell, signal.SIGTERM)


def term_to_the_shell(shell):
    os.kill(shell, signal.SIGTERM)


def node_failure(shell):
    os.killpg(shell, signal.SIGKILL)


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    if job.starts and job.shell.poll() is None:
        job.end(node_failure)


@pytest.mark.parametrize(
    ("durability", "endings"),
    [("snapshot", [time_limit, preemption, term_to_the_shell]), ("journal", [node_failure])],
    ids=["signals", "node failure"],
)
def test_a_writer_and_a_learner_outlive_requeues(job, background, durability, endings):
    assert "\n#SBATCH --requeue\n" in SCRIPT.read_text()
    client = replayhub.Client(f"file:{job.url_file}", token=TOKEN, timeout=200)
    options = {"kind": "queue", "capacity": 256, "durability": durability}
    creating = background(client.create_buffer, "q", **options)
    job.start()
    queue, seen, done = creating.result(60), [], threading.Event()

    def act():
        count = 0
        with queue.writer(batch_size=16) as writer:
            while not done.is_set() or count % 8:
                writer.add({"x": count})
                count += 1
            for _ in range(8):
                writer.add({"x": -1})
        return count

    def learn():
        with queue.batches(8) as batches:
            while (x := next(batches)["x"].tolist()) != [-1] * 8:
                seen.extend(x)

    def goes_on():
        goal = len(seen) + 2000
        until(lambda: len(seen) > goal or actor.done() or learner.done(), 60)

    actor, learner = background(act), background(learn)
    try:
        for how in endings:
            goes_on()
            status = job.end(how)
            assert status == (-signal.SIGKILL if how in (time_limit, node_failure) else 0)
            assert job.url_file.exists() == (how is node_failure)
            job.start()
        goes_on()
    finally:
        done.set()
    learner.result(60)
    assert seen == list(range(actor.result(60)))
    assert job.asked == ["requeue 42"] * endings.count(time_limit)
    client.close()


def test_a_server_that_cannot_start_fails_the_job_and_is_not_requeued(job):
    job.launch("--max-memory", "lots")
    assert (job.shell.wait(150), job.asked) == (1, [])
