"""`fill_rollouts` in scripts/make_fixture.py wrote these buffers, and says what they must hold."""

import shutil

import httpx
import pytest

import replayhub
from programs import ROOT

FIXTURES = sorted(p.parents[1] for p in ROOT.glob("tests/fixtures/format-*/buffers/rollouts-*"))


def check_and_finish(client, queue, turns):
    def call(verb, lease):
        url = f"{client.url}/v1/buffers/rollouts/{verb}"
        httpx.post(url, json={"lease": lease}, trust_env=False).raise_for_status()

    names = ("in step", "in step", "leased", "leased", "unscored", "unscored", "open")
    prompts = [f"{name} {turn}" for turn in turns for name in names]
    rows = queue.get(queue.ids())
    assert rows["prompt"] == prompts
    assert rows["reward"].tolist() == [0, 1, 0, 1, 0.5, 0, 0] * len(turns)
    assert rows.missing["reward"].tolist() == [0, 0, 0, 0, 0, 1, 0] * len(turns)
    members = [0, 1, 0, 1, 0, 1, 0] * len(turns)
    assert rows["chat"] == [[{"é": p, "n": n}, None] for p, n in zip(prompts, members, strict=True)]
    drops = [(f"{reason} {turn}", reason) for turn in turns for reason in ("equal", "stale")]
    assert [(drop.key, drop.reason) for drop in queue.dropped()] == drops

    with pytest.raises(replayhub.ConflictError, match="committed"):
        queue.take_step(0, 1)
    for missing in (None, "reward"):
        with pytest.raises(replayhub.WaitTimeoutError):
            queue.take(1, missing=missing, timeout=0)
    for turn in turns:
        share = queue.take_step(turn + 1, 1, balance="tokens", timeout=0)
        assert (share["prompt"], share.total_tokens) == ([f"in step {turn}"] * 2, 3)
        call("release", f"plain-{turn}")
        drop = queue.dropped()[-1]
        assert (drop.key, drop.reason) == (f"leased {turn}", "undeliverable")

        queue.update(rows.ids[[7 * turn + 5]], {"reward": [1]})
        call("ack", f"scoring-{turn}")
        queue.add({"prompt": f"open {turn}", "version": 1, "tokens": [], "chat": 0, "reward": 1})
        assert queue.sample(2, timeout=0)["prompt"][::2] == [f"unscored {turn}", f"open {turn}"]
    queue.commit_step(turns[-1] + 1)
    assert len(queue) == 0


def test_there_is_a_fixture_with_rollouts():
    assert FIXTURES


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_groups_leases_steps_and_drops_go_on_from_the_journal_and_the_snapshot(fixture, tmp_path):
    with replayhub.local(data_dir=shutil.copytree(fixture, tmp_path / "data")) as client:
        queue = client.buffer("rollouts")
        assert queue.sample(1, timeout=0)["prompt"] == ["ready"] * 2
        check_and_finish(client, queue, turns=[0, 1])
        queue.restore()
        check_and_finish(client, queue, turns=[0])
