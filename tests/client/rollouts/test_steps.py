"""`take_step` and `commit_step`, as a trainer's ranks use them."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from programs import source_environment
from replayhub import ConflictError, Field, InvalidRequestError

pytestmark = pytest.mark.also_on_disk

LENGTHS = np.random.default_rng(0).integers(1, 50, 128)


@pytest.fixture
def queue(make):
    """64 prompts with two answers each."""
    queue = make("queue", 128, group_by="prompt", group_size=2)
    tokens = [np.zeros(length, np.int32) for length in LENGTHS]
    queue.extend({"prompt": np.arange(128) // 2, "tokens": tokens})
    return queue


def test_the_ranks_get_whole_groups_in_equally_many_parts(queue):
    options = {"world_size": 4, "balance": "tokens", "max_tokens": 100}
    shares = [queue.take_step(0, 16, rank=rank, **options) for rank in range(4)]
    groups = np.concatenate([share["prompt"].reshape(4, 2) for share in shares])
    assert sorted(groups.tolist()) == [[prompt, prompt] for prompt in range(16)]
    assert {share.total_tokens for share in shares} == {LENGTHS[:32].sum()}
    assert len({len(share.parts) for share in shares}) == 1
    for share in (*shares, shares[0].torch(), pickle.loads(pickle.dumps(shares[1]))):
        assert sorted(np.concatenate(share.parts)) == list(range(8))
        for rows in share.parts:
            part = share.select(rows)
            assert 0 < sum(map(len, part["tokens"])) <= 100
            assert (part.parts, part.total_tokens) == (None, share.total_tokens)
    info = queue.info()
    assert (info.fixed_steps, info.fixed_items, info.committed_step) == (1, 32, None)


def test_without_balance_a_share_is_one_part(queue):
    share = queue.take_step(np.int64(0), 2, fields="prompt")
    assert ([rows.tolist() for rows in share.parts], share.total_tokens) == ([[0, 1, 2, 3]], None)
    assert list(share.keys()) == ["prompt"]


def test_a_trainer_that_is_killed_after_its_checkpoint_skips_and_repeats_nothing(client, queue):
    code = f"""
import os, replayhub
queue = replayhub.Client({client.url!r}).buffer({queue.name!r})
for step in range(6):
    print(*queue.take_step(step, 4)["prompt"][::2], flush=True)
    if step == 2:
        queue.commit_step(step)
os.kill(os.getpid(), 9)
"""
    command = [sys.executable, "-c", code]
    lines = subprocess.run(command, env=source_environment(), stdout=subprocess.PIPE).stdout
    before = [list(map(int, line.split())) for line in lines.splitlines()]

    def resumed(step):
        shares = [queue.take_step(step, 4, rank=rank, world_size=2) for rank in range(2)]
        queue.commit_step(step)
        return sorted(prompt for share in shares for prompt in share["prompt"][::2].tolist())

    after = list(map(resumed, range(3, 16)))
    assert after[:3] == before[3:]
    assert [prompt for step in before[:3] + after for prompt in step] == list(range(64))
    assert (len(queue), queue.info().committed_step) == (0, 15)


@pytest.mark.parametrize("fields", [{"reward": [1, 1]}, {"tokens": [[7] * 9, [7]]}])
def test_the_items_of_a_fixed_step_keep_their_values(make, fields):
    schema = {"tokens": Field("int32", (None,)), "reward": Field("float32", late=True)}
    queue = make("queue", 8, schema=schema)
    ids = queue.extend({"tokens": [[1], [2, 2], [3]], "reward": [0, 1, 0]})
    queue.take_step(5, 2)

    with pytest.raises(ConflictError, match=f"item {ids[0]} cannot be updated.* step 5"):
        queue.update(ids[[2, 0]], fields)
    replayed = queue.take_step(5, 2)
    assert [row.tolist() for row in replayed["tokens"]] == [[1], [2, 2]]
    assert queue.get(ids)["reward"].tolist() == [0, 1, 0]

    queue.commit_step(5)
    result = queue.update(ids[[2, 0]], fields)
    assert (result.applied, result.stale) == (1, 1)


def test_a_bad_step_is_refused_and_fixes_nothing(queue):
    cases = [
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        *(({"rank": -1}, "rank is -1"), ({"world_size": 0}, "world_size is 0")),
        *(({"world_size": 3}, "world_size=3"), ({"n": 0}, "n is 0")),
        *(({"step": -1}, "step is -1"), ({"step": 1.0}, "integer"), ({"step": 2**63}, "step is")),
        *(({"max_tokens": 10}, "balance"), ({"balance": "tokens", "max_tokens": 0}, "max_tokens")),
        *(({"balance": ["tokens"]}, "must name one field"), ({"balance": "token"}, "'tokens'")),
    ]
    for arguments, message in cases:
        with pytest.raises(InvalidRequestError, match=message):
            queue.take_step(**{"step": 0, "n": 4, **arguments})
    with pytest.raises(InvalidRequestError, match="step is None"):
        queue.commit_step(None)
    assert queue.info().fixed_steps == 0

    queue.take_step(0, 4)
    with pytest.raises(ConflictError, match="n=4"):
        queue.take_step(0, 2)
    queue.commit_step(0)
    queue.commit_step(0)
    with pytest.raises(ConflictError, match="committed"):
        queue.take_step(0, 4)
    assert len(queue) == 120
