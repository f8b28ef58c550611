"""A writer says so when a restore or a new buffer takes back what it had stored."""

import logging

import pytest

from harness import contents, numbered

pytestmark = pytest.mark.also_on_shards


@pytest.fixture
def warnings(caplog):
    return lambda: [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]


def write(writer, start, stop):
    """Each item is an episode, so that they go to different shards."""
    for x in range(start, stop):
        writer.add({"x": x})
        writer.end_episode()
        writer.flush()


@pytest.mark.parametrize("lost", [1, 2, 9])
def test_the_next_store_after_each_restore_warns_once(make, warnings, lost):
    buffer = make()
    with buffer.writer() as writer:
        write(writer, 0, 4)
        snapshot = buffer.snapshot()
        for count in (1, 2):
            write(writer, 10, 10 + lost)
            buffer.restore(snapshot)
            write(writer, 20, 21)
            assert len(warnings()) == count
            write(writer, 21, 30)
            assert len(warnings()) == count
    assert all(f"{buffer.name!r} was restored from a snapshot" in line for line in warnings())
    assert buffer.info().problems == warnings()[:1]
    assert contents(buffer) == [*range(4), *range(20, 30)]


def test_a_restore_that_takes_none_of_its_items_is_no_cause(make, warnings):
    queue = make("queue")
    with queue.writer() as writer, queue.writer() as later:
        write(writer, 0, 6)
        queue.sample(6)
        queue.snapshot()
        queue.extend(numbered(6, 9))
        queue.restore()
        write(writer, 10, 16)
        write(later, 16, 20)
        queue.snapshot()
        queue.restore()
        write(writer, 20, 26)
        queue.clear()
        write(writer, 30, 36)
    assert warnings() == []


def test_items_that_a_second_restore_brings_back_are_not_lost(make, warnings):
    buffer = make()
    with buffer.writer() as writer:
        write(writer, 0, 3)
        early = buffer.snapshot()
        write(writer, 3, 6)
        late = buffer.snapshot()
        buffer.restore(early)
        buffer.restore(late)
        write(writer, 6, 9)
    assert (warnings(), contents(buffer)) == ([], list(range(9)))


def test_an_idle_writer_hears_of_a_restore_before_the_last(make, warnings):
    buffer = make()
    with buffer.writer() as writer:
        write(writer, 0, 3)
        buffer.snapshot()
        write(writer, 3, 6)
        buffer.restore()
        buffer.snapshot()
        buffer.restore()
        write(writer, 6, 9)
    assert len(warnings()) == 1


def test_a_new_buffer_of_the_same_name_warns_once(client, warnings):
    buffer = client.create_buffer("b", capacity=30)
    with buffer.writer() as writer:
        write(writer, 0, 1)
        client.delete_buffer("b")
        client.create_buffer("b", capacity=30)
        write(writer, 1, 9)
    [warning] = warnings()
    assert "'b' was deleted and created again" in warning
    assert contents(buffer) == list(range(1, 9))


def test_a_clean_restart_is_no_cause(server, warnings):
    with server.client() as client, client.create_buffer("b", capacity=30).writer() as writer:
        write(writer, 0, 3)
        server.restart()
        write(writer, 3, 6)
    assert [line for line in warnings() if "lost" in line] == []
