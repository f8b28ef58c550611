"""What the status line and the list of problems say about groups, late fields and drops."""

import httpx
import pytest

from harness import until, waiting
from rollout_scene import grouped_queue, store


def sentence(client):
    (summary,) = httpx.get(f"{client.url}/watch/overview", trust_env=False).json()["buffers"]
    return summary["sentence"]


def test_the_status_names_those_who_wait_for_a_step_or_for_items_to_score(client, background):
    buffer = grouped_queue(client)
    trainer = background(buffer.take_step, 0, 1)
    scorer = background(buffer.take, 2, missing="<b>reward")
    until(lambda: len(buffer.info().waiting) == 2)
    until(lambda: "for a step, as step 0 is not fixed yet: the buffer is empty" in sentence(client))
    until(lambda: "for items to fill in, as the buffer has 0 items without" in sentence(client))
    store(buffer, [1], rewards=None)
    with scorer.result() as batch:
        buffer.update(batch.ids, {"<b>reward": [0, 1]})
    trainer.result()
    assert sentence(client) == "Nobody is waiting: items are arriving, and batches are being drawn."


def drop_as_stale(buffer):
    buffer.configure(min_version=5)
    store(buffer, range(200), version=4)


def drop_as_equal(buffer):
    store(buffer, range(200), rewards=(1, 1))


def drop_by_timeout(buffer):
    buffer.configure(group_timeout=0.01)
    store(buffer, range(400), members=1)


def drop_as_undeliverable(buffer):
    store(buffer, range(200))
    buffer.take(200).release()


@pytest.mark.parametrize(
    ("drop", "advice"),
    [
        (drop_as_stale, "older than min_version=5"),
        (drop_as_equal, "one value of '<b>reward'"),
        (drop_by_timeout, "each key gets group_size=2 items"),
        (drop_as_undeliverable, "came back max_deliveries=1 times"),
    ],
)
def test_a_run_that_drops_everything_is_named_until_it_is_cured(client, background, drop, advice):
    buffer = grouped_queue(client, max_deliveries=1)
    drop(buffer)
    (problem,) = until(lambda: buffer.info().problems)
    assert "drops nearly all that it gets: 400 items, while 0 were used" in problem
    assert advice in problem
    trainer = background(buffer.take, 30)
    waiting(buffer)
    assert problem in sentence(client)
    buffer.configure(group_timeout=3600)
    store(buffer, range(1000, 1030), version=5)
    trainer.result().ack()
    assert buffer.info().problems == []


def test_a_healthy_run_may_drop_most_groups_and_then_its_whole_backlog(client):
    buffer = grouped_queue(client)
    for _ in range(3):
        store(buffer, range(200), rewards=(1, 1))
        store(buffer, range(50))
        buffer.take(50).ack()
        assert buffer.info().problems == []
    store(buffer, range(400))
    buffer.take(50).ack()
    assert buffer.info().problems == []
    buffer.configure(min_version=1)
    assert (len(buffer), buffer.info().problems) == (0, [])


def test_rewards_for_dropped_items_are_no_suspect_call_but_endless_repeats_are(client, caplog):
    buffer = grouped_queue(client)
    ids = store(buffer, range(50), rewards=None)
    store(buffer, range(100, 300), version=1)
    buffer.configure(min_version=1)

    def score():
        for one in ids:
            assert buffer.update([one], {"<b>reward": [1]}).stale == 1

    score()
    assert (buffer.info().problems, caplog.messages) == ([], [])
    score()
    assert "ids stale" in caplog.text
