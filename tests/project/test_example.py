"""The examples, run as a user would run them."""

import contextlib
import os
import re
import runpy
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from programs import ROOT, source_environment, warnings_in

EXAMPLES = ROOT / "examples"


@pytest.fixture
def start():
    """Starts an example, and ends whatever is left of it after the test."""

    def end(process):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)

    def start(*arguments, example="apex_dqn.py", **variables):
        process = subprocess.Popen(
            [sys.executable, EXAMPLES / example, *arguments],
            env=source_environment(**variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        cleanup.enter_context(process)
        cleanup.callback(end, process)
        return process

    with contextlib.ExitStack() as cleanup:
        yield start


def read_until(process, text):
    lines = []
    for line in process.stdout:
        if text in line:
            return
        lines.append(line)
    pytest.fail(f"the example ended without printing {text!r}:\n{''.join(lines)}")


def finish(process, status):
    output = process.stdout.read()
    assert process.wait() == status, output
    assert "Traceback" not in output
    assert warnings_in(output) == []
    return output


def reported_return(output):
    match = re.search(r"mean return over 20 episodes: ([\d.]+)", output)
    assert match, output
    return float(match[1])


@pytest.mark.timeout(400)
def test_learns_cartpole_with_a_private_server(start):
    assert reported_return(finish(start("--seed", "1"), status=0)) >= 195


def test_fails_when_it_has_not_learned(start):
    assert reported_return(finish(start("--steps", "1", "--actors", "1"), status=1)) < 195


@pytest.mark.timeout(400)
def test_separate_roles_learn_on_a_server_that_an_earlier_run_used(start, start_server):
    token = "a-token-for-the-example"
    with start_server("--token", token).client(token=token) as client:
        server = {"REPLAYHUB_URL": client.url, "REPLAYHUB_TOKEN": token}
        # With no actors, this learner gives up and leaves its buffer and its "done" behind.
        output = finish(start("--role", "learner", "--timeout", "2", **server), status=1)
        assert "is an actor running?" in output
        # The new run could store nothing beside this item.
        client.buffer("apex-cartpole").add({"left_over": 1})

        actors = [start("--role", "actor", **server) for _ in range(2)]
        for actor in actors:
            read_until(actor, "acting for the learner")
        learner = start("--role", "learner", **server)

        assert reported_return(finish(learner, status=0)) >= 195
        for actor in actors:
            assert "the learner is done" in finish(actor, status=0)
        assert client.buffer("apex-cartpole").info().priority_updates > 0


def test_actor_gives_up_without_a_learner(start, server):
    actor = start("--role", "actor", "--url", server.url, "--timeout", "1")
    assert "apex-cartpole-policy" in finish(actor, status=1)


def test_ctrl_c_ends_every_process(start):
    example = start("--actors", "1")
    read_until(example, "greedy return")
    children = psutil.Process(example.pid).children(recursive=True)
    os.killpg(example.pid, signal.SIGINT)

    finish(example, status=130)
    # The output ends only once every process that shares it has exited, or is about to.
    _, alive = psutil.wait_procs(children, timeout=5)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


def test_bit_flipping_is_solved_only_with_hindsight(start):
    output = finish(start(example="her_bit_flip.py"), status=0)
    rates = dict(re.findall(r"success rate (\w+) hindsight: ([\d.]+)%", output))
    assert float(rates["without"]) <= 10
    assert float(rates["with"]) >= 90


def test_a_chunked_policy_learns_to_match_its_demonstrator(start):
    output = finish(start(example="chunked_policy.py"), status=0)
    assert "in 200 episodes" in output
    returns = dict(re.findall(r"mean return of the (\w+).*: (\S+)", output))
    assert float(returns["untrained"]) < -0.5
    assert float(returns["trained"]) >= float(returns["demonstrator"]) - 0.1 > 0.6


@pytest.mark.timeout(400)
def test_grpo_learns_and_accounts_for_each_prompt_although_a_rank_is_killed(start, tmp_path):
    log = tmp_path / "prompts.log"
    arguments = ("--prompts", "1500", "--kill-at", "6", "--log", log)
    example = start(*arguments, example="async_grpo.py")
    # So few prompts end at a reward of about 0.4, under the pass mark of a whole run.
    output = finish(example, status=1)
    assert "under the pass mark" in output
    assert re.findall(r"starts at step (\d+)", output) == ["0", "4"]
    first, last = re.search(r"([\d.]+) at first, ([\d.]+) at the end", output).groups()
    assert float(last) > 1.5 * float(first)

    line = r"(?m)^prompt (\d+) (?:trained in step (\d+)|dropped as (?:equal|stale))$"
    prompts, steps = zip(*re.findall(line, log.read_text()), strict=True)
    assert list(map(int, prompts)) == list(range(1500))
    trained = sorted(int(step) for step in steps if step)
    assert trained == [step for step in range(trained[-1] + 1) for _ in range(16)]


@pytest.mark.parametrize(
    ("history", "dropped", "complaint"),
    [
        ([[0] * 8], [], "prompt 1 was lost"),
        ([[0] * 8, [0] * 8], [1], "prompt 0 was trained in step 0 and trained in step 1"),
        ([[0] * 8], [0, 1], "prompt 0 was trained in step 0 and dropped as stale"),
        ([[0] * 8 + [1] * 7], [], "step 0 had 7 answers to prompt 1"),
    ],
)
def test_grpo_notices_a_prompt_that_is_skipped_repeated_or_split(history, dropped, complaint):
    outcomes = runpy.run_path(str(EXAMPLES / "async_grpo.py"))["outcomes"]
    drops = [SimpleNamespace(key=key, reason="stale") for key in dropped]
    with pytest.raises(SystemExit, match=complaint):
        outcomes(history, drops, prompts=2)
