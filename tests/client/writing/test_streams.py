import math

import numpy as np
import pytest

import replayhub
from harness import chains, numbered, steps
from replayhub import Field, InvalidRequestError, SchemaError, WaitTimeoutError

pytestmark = pytest.mark.also_on_shards


def episodes(buffer):
    return [episode["x"].tolist() for episode in buffer.episodes()]


def test_interleaved_writers_keep_their_own_streams(make):
    buffer = make()
    with buffer.writer() as a, buffer.writer() as b:
        for x in range(3):
            for writer, offset in ((a, 0), (b, 100)):
                writer.add({"x": offset + x, "terminated": False})
                writer.flush()
    assert chains(buffer, sequence_length=3) == [[0, 1, 2], [100, 101, 102]]


def test_the_episode_of_a_writer_that_is_gone_never_joins_another(make):
    buffer = make()
    with buffer.writer() as first:
        first.extend(steps(0, 2))
    with buffer.writer() as second:
        second.extend(steps(2, 4, "terminated"))
    assert chains(buffer, sequence_length=2, cross_episodes=True) == [[0, 1], [2, 3]]
    assert episodes(buffer) == [[2, 3]]


@pytest.mark.parametrize("batch_size", [1, 2, 5, 100])
def test_a_vector_writer_is_one_stream_per_env_and_skips_masked_rows(make, batch_size):
    buffer = make("prioritized", schema={"x": Field("int64"), "done": Field("bool")})
    with buffer.writer(num_envs=2, batch_size=batch_size) as writer:
        writer.add({"x": [0, 10], "done": [False, False]}, [1, 2])
        writer.add({"x": [1, math.nan], "done": [True, True]}, [3, -1], mask=[True, False])
        writer.add({"x": [7, 7], "done": [True, True]}, mask=np.zeros(2, bool))
        writer.extend({"x": [[2, 11], [3, 12]], "done": [[0, 0], [0, 1]]}, np.full((2, 2), 4))
        writer.end_episode(0)
        writer.extend(
            {"x": [[4, 13], [5, 14]], "done": [[0, 0]] * 2}, mask=[[True, False], [True, True]]
        )
        writer.end_episode()
    assert episodes(buffer) == [[0, 1], [10, 11, 12], [2, 3], [4, 5], [14]]
    assert buffer.get(buffer.ids()[:4]).priorities.tolist() == [1, 2, 3, 4]


def test_a_vector_writer_refuses_what_does_not_fit_its_streams(make):
    buffer = make()
    with buffer.writer(num_envs=2) as vector, buffer.writer() as plain:
        for call, message in [
            (lambda: vector.add({"x": [1, 2, 3]}), r"num_envs=2 its leading axes must be \(2,\)"),
            (lambda: vector.extend({"x": [1, 2]}), r"leading axes must be \(2, 2\)"),
            (lambda: vector.add({"x": [1, 2]}, mask=[0, 1]), "mask is int64"),
            (lambda: vector.add({"x": [1, 2]}, 1.0), "one value per item"),
            (lambda: vector.end_episode(2), "env is 2, but must be from 0 to 1"),
            (lambda: vector.end_episode([True, False]), "env is True"),
            (lambda: plain.add({"x": 1}, mask=True), "mask needs a writer of several streams"),
        ]:
            with pytest.raises(InvalidRequestError, match=message):
                call()
    assert len(buffer) == 0


@pytest.mark.parametrize("sent_already", [False, True])
def test_end_episode_truncates_a_step_that_had_not_ended(make, sent_already):
    buffer = make()
    with buffer.writer(flush_interval=math.inf) as writer:
        writer.end_episode()
        for part in (steps(0, 2), steps(2, 4, "terminated"), steps(4, 5)):
            writer.extend(part)
            if sent_already:
                writer.flush()
            writer.end_episode()
            writer.end_episode()
    assert episodes(buffer) == [[0, 1], [2, 3], [4]]
    assert buffer.get(buffer.ids())["truncated"].tolist() == [0, 1, 0, 0, 1]
    info = buffer.info()
    assert (info.episodes, info.episodes_ended) == (3, 3)
    assert (info.recent_returns, info.recent_lengths) == ([1, 5, 4], [2, 2, 1])


def test_links_hold_through_lost_replies_and_split_batches(client, start_proxy, shared_server):
    proxy = start_proxy(shared_server)
    with replayhub.Client(proxy.url) as flaky:
        buffer = flaky.create_buffer("b", capacity=7, eviction="block")
        for _ in range(3):
            proxy.drop(b"/store")
        ids = buffer.extend(steps(-5, 0))
        with buffer.writer() as writer:
            writer.extend(steps(0, 6))
            writer.end_episode()
            with pytest.raises(WaitTimeoutError):
                writer.flush(timeout=0.1)
            buffer.delete(ids)
        assert (episodes(buffer), proxy.faults) == ([list(range(6))], 3)


def test_steps_are_not_linked_across_a_batch_that_was_refused(make):
    buffer = make("prioritized", alpha=0.1)
    with buffer.writer() as writer:
        writer.extend(steps(0, 2), [1, 1])
        writer.flush()
        buffer.configure(alpha=20)
        writer.extend(steps(2, 4), [1, 1e20])
        with pytest.raises(InvalidRequestError, match="dropped those 2 items"):
            writer.flush()
        writer.extend(steps(4, 6, "terminated"))
        writer.extend(steps(6, 8, "terminated"))
    assert chains(buffer, sequence_length=2) == [[0, 1], [4, 5], [6, 7]]
    assert (episodes(buffer), buffer.info().recent_lengths) == ([[6, 7]], [2])


def test_links_survive_snapshots_and_the_journal_and_never_span_what_a_crash_lost(server):
    client = server.client()
    modes = ("journal", "snapshot")
    buffers = [client.create_buffer(mode, capacity=20, durability=mode) for mode in modes]
    writers = [buffer.writer() for buffer in buffers]
    for buffer, writer in zip(buffers, writers, strict=True):
        writer.extend(steps(0, 2, "terminated"))
        writer.extend(steps(2, 4))
        writer.flush()
        buffer.snapshot()
        writer.end_episode()
        writer.extend(steps(4, 6))
        writer.flush()
    server.crash()
    for writer in writers:
        writer.extend(steps(6, 8, "truncated"))
        writer.close()
    server.restart()
    journaled, saved = buffers
    assert episodes(journaled) == [[0, 1], [2, 3], [4, 5, 6, 7]]
    assert journaled.get(journaled.ids())["truncated"].tolist() == [0, 0, 0, 1, 0, 0, 0, 1]
    assert journaled.info().recent_returns == [1, 5, 22]
    assert episodes(saved) == [[0, 1]]
    assert chains(saved, sequence_length=2, cross_episodes=True) == [[0, 1], [1, 2], [2, 3], [6, 7]]


def test_a_restore_that_takes_back_an_end_does_not_join_two_episodes(make):
    buffer = make()
    with buffer.writer() as writer:
        writer.extend(steps(0, 2))
        writer.flush()
        buffer.snapshot()
        writer.end_episode()
        writer.flush()
        buffer.restore()
        writer.extend(steps(2, 4))
    assert chains(buffer, sequence_length=2) == [[0, 1], [2, 3]]


@pytest.mark.one_server("its messages count one server's items")
def test_whole_episodes_are_stored_listed_sampled_and_cut(make):
    buffer = make("prioritized", 8)
    assert buffer.add_episode(steps(0, 0)).tolist() == []
    with pytest.raises(SchemaError, match="step 1 of these 3 has a true end flag"):
        buffer.add_episode({**steps(0, 3), "terminated": [False, True, False]})
    with pytest.raises(WaitTimeoutError, match="it is empty"):
        buffer.sample_episodes(1, timeout=0)
    buffer.add_episode(steps(0, 2))
    buffer.add_episode({**steps(2, 5, "terminated"), "reward": [1, 2, 4]}, [1, 9, 9])
    last = buffer.add_episode(steps(5, 7), [3, 9])
    buffer.extend(steps(7, 9, "terminated"))
    assert episodes(buffer) == [[2, 3, 4], [5, 6]]
    assert not buffer.get(last)["truncated"].any()

    drawn = buffer.sample_episodes(4, beta=1)
    assert sorted(e["x"].tolist() for e in drawn) == [[2, 3, 4], [5, 6], [5, 6], [5, 6]]
    assert buffer.info().sampled == 9
    rare = next(episode for episode in drawn if len(episode) == 3)
    assert (rare.probabilities.tolist(), rare.weights.tolist()) == ([0.25] * 3, [1] * 3)
    assert rare.returns(0.5).tolist() == rare.torch().returns(0.5).tolist() == [3, 4, 4]
    for batch in (buffer.sample(2), replayhub.concat(drawn), next(buffer.episodes(fields="x"))):
        with pytest.raises(InvalidRequestError, match=r"returns\(\) needs"):
            batch.returns(0.5)

    listing = buffer.episodes()
    buffer.delete(rare.ids[1:2])
    assert [episode["x"].tolist() for episode in listing] == [[5, 6]]
    buffer.delete(last[-1:])
    with pytest.raises(WaitTimeoutError, match="holds 6 items, but no whole episodes"):
        buffer.sample_episodes(1, timeout=0)


def test_episodes_are_listed_across_many_replies(make):
    buffer = make(capacity=900)
    with buffer.writer() as writer:
        x = np.arange(900)
        writer.extend({"x": x, "done": x % 3 == 2, "big": np.zeros((900, 50_000), np.uint8)})
    assert episodes(buffer) == x.reshape(-1, 3).tolist()
    info = buffer.info()
    assert (info.episodes, info.recent_lengths) == (300, [3] * 100)
    assert np.isnan(info.recent_returns).all()


def test_end_flags_cannot_be_updated(make):
    buffer = make()
    ids = buffer.add_episode(steps(0, 2))
    with pytest.raises(SchemaError, match="'terminated' ends episodes, so it cannot be updated"):
        buffer.update(ids, {"x": [5, 5], "terminated": [True, False]})
    assert episodes(buffer) == [[0, 1]]


@pytest.mark.one_server("what must fit the buffer must fit one shard")
def test_an_episode_or_a_reply_that_cannot_fit_is_refused(make):
    buffer = make(capacity=100_000)
    with pytest.raises(InvalidRequestError, match="100001 steps can never be whole"):
        buffer.add_episode(steps(0, 100_001))
    buffer.add_episode(steps(0, 100_000))
    with pytest.raises(InvalidRequestError, match="a reply of 100,000,000,000 items"):
        buffer.sample_episodes(1_000_000)


def test_ends_keep_their_places_when_waiting_batches_share_a_request(
    shared_server, start_proxy, make
):
    proxy, name = start_proxy(shared_server), make(capacity=10_000).name
    buffer = replayhub.Client(proxy.url).buffer(name)
    proxy.delay(b"/store")
    with buffer.writer() as writer:
        for start in range(0, 7000, 700):
            writer.extend(numbered(start, start + 700))
            writer.end_episode()
        proxy.release.set()
    assert episodes(buffer) == np.arange(7000).reshape(10, 700).tolist()
