import asyncio
import itertools
import pickle

import numpy as np
import pytest
import torch

import replayhub
from replayhub import Field, InvalidRequestError, SchemaError, WaitTimeoutError, linear, mix

pytestmark = pytest.mark.also_on_shards


def fill(buffer, place, count=12):
    """`x // 100` tells the source."""
    return buffer.extend({"x": 100 * place + np.arange(count)})


@pytest.fixture
def sources(make):
    def sources(count=2, kind="uniform", **options):
        buffers = [make(kind, **options) for _ in range(count)]
        for place, buffer in enumerate(buffers):
            fill(buffer, place)
        return buffers

    return sources


@pytest.fixture(params=["sample", "batches"])
def drawing(request):
    """Makes a function that draws the next batch, in either way."""

    def drawing(mixture, n, **options):
        if request.param == "sample":
            return lambda: mixture.sample(n, **options)
        return mixture.batches(n, **options).__next__

    return drawing


def counts(batch, sources=2):
    assert batch.source.tolist() == (batch["x"] // 100).tolist()
    return np.bincount(batch.source, minlength=sources).tolist()


def test_counts_are_the_rounded_shares_and_remainders_are_carried_on(sources, drawing):
    shares = np.array([0.62, 0.35, 0.03])
    draw = drawing(mix(sources(3), shares), 10)
    drawn = np.array([counts(draw(), 3) for _ in range(50)])
    assert (abs(drawn - 10 * shares) < 1).all()
    assert (abs(drawn.cumsum(0) - np.outer(range(1, 51), 10 * shares)) < 1).all()
    assert drawn.sum(0).tolist() == [310, 175, 15]


@pytest.mark.parametrize(("shares", "off"), [([1, 1], 1), ([1, 9], 1), ([5, 2, 3], 2)])
def test_every_slice_keeps_the_shares(sources, shares, off):
    batch = mix(sources(len(shares)), shares).sample(60)
    for start, stop in itertools.combinations(range(61), 2):
        found = np.bincount(batch["x"][start:stop] // 100, minlength=len(shares))
        assert (abs(found - (stop - start) * np.array(shares) / sum(shares)) < off).all()


def test_shares_follow_the_step_through_zero(sources, drawing):
    first = [4, 4, 3, 0, 0, 0, 0, 0, 1, 4, 0, 2, 0, 0, 0, 0]
    draw = drawing(mix(sources(), lambda step: [first[step], 4 - first[step]]), 4)
    assert [counts(draw()) for _ in range(13)] == [[n, 4 - n] for n in first[:13]]
    draw = drawing(mix(sources(), [linear(1, 0, 4), linear(0, 1, 4)]), 8)
    assert [counts(draw())[0] for _ in range(6)] == [8, 6, 4, 2, 0, 0]


@pytest.mark.one_server("it counts requests")
def test_batches_are_fetched_ahead_and_no_further(sources):
    a, b = sources()
    with mix([a, b], lambda step: [1, step == 9]).batches(4, prefetch=3) as batches:
        next(batches)
        while a.info().sampled < 16:
            pass
        assert (a.info().sampled, b.info().sampled) == (16, 0)


def test_weights_are_each_sources_own_and_beta_follows_the_mixtures_step(make):
    a, b = make("prioritized"), make()
    a.extend({"x": [0, 1]}, [1, 4])
    fill(b, 1)
    mixture = mix([a, b], lambda step: [step % 2, 1])
    with mixture.batches(40, beta=lambda step: step / 4, normalize="buffer") as batches:
        batch = list(itertools.islice(batches, 4))[3]
    np.testing.assert_allclose(batch.weights, np.where(batch["x"] == 1, 4**-0.75, 1), rtol=1e-6)
    expected = np.select([batch["x"] == 0, batch["x"] == 1], [0.2, 0.8], 1 / 12)
    np.testing.assert_allclose(batch.probabilities, expected)


def assert_updated(buffers, batch):
    for buffer in buffers:
        items = buffer.get(buffer.ids())
        expected = np.where(np.isin(items["x"], batch["x"]), items["x"] + 2, 1)
        assert items.priorities.tolist() == expected.tolist()


def test_priorities_reach_their_own_buffers_on_different_servers(sources, start_server):
    with start_server().client() as other:
        buffers = [*sources(1, "prioritized"), other.create_buffer("b", capacity=20)]
        fill(buffers[1], 1)
        mixture = mix(buffers, [1, 1])
        batch = mixture.sample(8).torch()
        result = mixture.update_priorities(batch.ids, batch["x"] + 2, batch.source)
        assert (result.applied, result.stale) == (8, 0)
        assert_updated(buffers, batch)


def test_updates_ride_along_also_to_a_source_whose_share_has_ended(sources):
    buffers = sources(2, "prioritized")
    with mix(buffers, lambda step: [1, step == 0]).batches(8, prefetch=0) as batches:
        batch = next(batches)
        batches.update_priorities(batch.ids, batch["x"] + 2, batch.source)
        assert [buffer.info().priority_updates for buffer in buffers] == [0, 0]
        next(batches)
        assert buffers[1].info().priority_updates == 4
    assert_updated(buffers, batch)
    with pytest.raises(InvalidRequestError, match="closed"):
        batches.update_priorities(batch.ids, batch["x"], batch.source)
    assert list(batches) == []


def test_a_bad_update_changes_no_source(sources):
    buffers = sources()
    mixture = mix(buffers, [1, 1])
    ids = mixture.sample(2).ids
    for priorities, source, message in [
        ([1, np.nan], [0, 1], "priority 1 is nan"),
        ([1, 1], [0, 2], "no source 2"),
        ([1, 1], [0, -1], "no source -1"),
        ([1, 1], [0], r"source has shape \(1,\)"),
        ([1, 1], None, "pass batch.source"),
        ([1, 1], [0.0, 1.0], "must be integers"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            mixture.update_priorities(ids, priorities, source)
    assert [buffer.info().priority_updates for buffer in buffers] == [0, 0]


def test_source_stays_with_its_rows(sources):
    buffers = sources()
    batch = mix(buffers, [1, 3]).sample(8)
    assert counts(batch.select([7, 1, 2])) == np.bincount(batch.source[[7, 1, 2]], None, 2).tolist()
    assert counts(replayhub.concat([batch, batch])) == [4, 12]
    assert counts(pickle.loads(pickle.dumps(batch))) == [2, 6]
    assert torch.equal(batch.torch().source, batch.torch()["x"] // 100)
    assert buffers[0].sample(1).source is None


def test_an_empty_source_is_waited_for_and_named(make, drawing, background):
    full, empty = make(), make()
    fill(full, 0)
    draw = drawing(mix([full, empty], lambda step: [1 + step, 3 - step % 3]), 4, timeout=0.02)
    for _ in range(2):
        with pytest.raises(WaitTimeoutError, match=rf"'{empty.name}' \(source 1\) within 0.02 s"):
            draw()
    pending = background(drawing(mix([full, empty], [1, 1]), 4))
    fill(empty, 1)
    assert counts(pending.result()) == [2, 2]
    assert [counts(draw()) for _ in range(3)] == [[1, 3], [2, 2], [3, 1]]


def test_others_stand_in_for_an_empty_source_until_it_has_items(make, drawing):
    buffers = [make(), make(min_size=12), make()]
    draw = drawing(mix(buffers, [1, 4, 3], on_empty="others"), 8, timeout=0, fields=["x"])
    with pytest.raises(WaitTimeoutError, match=r"\(source 0\): .*\(source 1\): .*\(source 2\): "):
        draw()
    fill(buffers[0], 0)
    assert counts(draw(), 3) == [8, 0, 0]
    fill(buffers[1], 1, 6), fill(buffers[2], 2)
    assert [counts(draw(), 3) for _ in range(4)] == [[2, 0, 6]] * 4
    fill(buffers[1], 1, 6)
    assert [counts(draw(), 3) for _ in range(4)] == [[1, 4, 3]] * 4
    buffers[1].clear()
    assert [counts(draw(), 3) for _ in range(4)][-1] == [2, 0, 6]


def test_others_do_not_stand_in_for_a_source_that_its_limiter_holds_back(make, drawing):
    demos, online = make(), make(samples_per_insert=1, min_size=4, tolerance=4)
    fill(demos, 0)
    draw = drawing(mix([demos, online], [1, 1], on_empty="others"), 4, timeout=0.02)
    assert counts(draw()) == [4, 0]
    fill(online, 1, 4)
    drawn = []
    for _ in range(2):
        with pytest.raises(WaitTimeoutError, match=r"\(source 1\)"):
            drawn.extend(counts(draw()) for _ in range(20))
    assert drawn
    assert drawn == [[2, 2]] * len(drawn)


def test_closing_ends_a_wait(make, background):
    for on_empty in ("wait", "others"):
        batches = mix([make(), make()], [1, 1], on_empty=on_empty).batches(2)
        pending = background(list, batches)
        batches.close()
        assert pending.result() == []


@pytest.mark.parametrize(
    ("other", "found"),
    [
        ({}, "missing"),
        ({"y": np.zeros(9, np.int8)}, r"int8 of shape \(\)"),
        ({"y": np.zeros((9, 2), np.float32)}, r"float32 of shape \(2,\)"),
    ],
)
def test_unequal_fields_are_refused_by_name_unless_left_out(make, drawing, other, found):
    a, b = make(), make()
    a.extend({"x": np.arange(9), "y": np.zeros(9, np.float32)})
    # It has no schema yet, and never shares a batch with the other.
    early = drawing(mix([a, b], [0, 1]), 4)
    b.extend({"x": np.arange(100, 109), **other})
    message = rf"field 'y' is float32 .* in buffer '{a.name}' .* {found} in buffer '{b.name}'"
    with pytest.raises(SchemaError, match=message):
        early()
    with pytest.raises(SchemaError, match=message):
        mix([a, b], [1, 1])
    alike = mix([a, b], [1, 1], fields=iter(["x"]))
    for mixture in alike, pickle.loads(pickle.dumps(alike)):
        batch = drawing(mixture, 4)()
        assert (counts(batch), list(batch.keys())) == ([2, 2], ["x"])
    assert counts(drawing(alike, 4, fields=iter(["x"]))()) == [2, 2]
    with pytest.raises(SchemaError, match=message):
        drawing(alike, 4, fields=["x", "y"])()


def test_a_flag_that_has_its_role_in_only_one_source_is_warned_of(make, caplog):
    a, b, forgotten = (make(roles=roles) for roles in ({"terminated": "fell"},) * 2 + (None,))
    for buffer in a, b, forgotten:
        buffer.add_episode({"fell": [False, True]})
    mix([a, b], [1, 1]).sample(4, gamma=0.5)
    assert not caplog.messages
    mix([a, forgotten], [1, 1]).sample(4, gamma=0.5)
    (message,) = caplog.messages
    assert (
        f"end flag in buffer '{a.name}' (source 0), but not in buffer '{forgotten.name}'" in message
    )


def test_bad_arguments_are_refused(client, sources, make):
    buffers, queue = sources(), make("queue")
    with pytest.raises(InvalidRequestError, match=rf"'{queue.name}' \(source 1\) cannot be mixed"):
        mix([buffers[0], queue], [1, 1])
    for shares in ([1], [1, -1], [0, 0], [1, np.nan], [1, np.inf], ["1", 1], 0.5, {0: 1, 1: 1}):
        with pytest.raises(InvalidRequestError, match="shares are"):
            mix(buffers, shares)
    with pytest.raises(InvalidRequestError, match=r"shares of step 0 are \[0, 0\]"):
        mix(buffers, lambda step: [0, step]).sample(1)
    with pytest.raises(InvalidRequestError, match="on_empty is 'skip'"):
        mix(buffers, [1, 1], on_empty="skip")

    async def mix_asynchronous():
        async with replayhub.AsyncClient(client.url) as other:
            mix([await other.buffer(queue.name)], [1])

    with pytest.raises(InvalidRequestError, match="AsyncClient"):
        asyncio.run(mix_asynchronous())


@pytest.mark.one_server("groups")
def test_groups_stay_whole(make):
    a, b = (make(group_by="x", group_size=3) for _ in range(2))
    a.extend({"x": np.arange(4).repeat(3)}), b.extend({"x": np.arange(100, 104).repeat(3)})
    batch = mix([a, b], [1, 1]).sample(4)
    assert counts(batch) == [6, 6]
    assert batch.source[::3].tolist() == [0, 1, 0, 1]
    assert (np.ptp(batch["x"].reshape(4, 3), axis=1) == 0).all()
    with pytest.raises(InvalidRequestError, match=r"has groups of 3, but .* has no groups"):
        mix([a, make()], [1, 1])


@pytest.fixture
def episodes(make):
    schema = {"x": Field("int64"), "reward": Field("float32"), "done": Field("bool")}
    buffers = [make(schema=schema | {"text": Field("str")}) for _ in range(2)]
    for place, buffer in enumerate(buffers):
        x = 100 * place + np.arange(6)
        buffer.add_episode({"x": x, "reward": x, "done": x % 100 == 5, "text": list(map(str, x))})
    return mix(buffers, [1, 1])


def test_n_step_and_windows_pass_through(episodes, drawing):
    batch = drawing(episodes, 20, n_step=2, gamma=0.5)()
    x = batch["x"]
    assert batch["reward"].tolist() == np.where(x % 100 == 5, x, x + 0.5 * (x + 1)).tolist()
    assert batch["text"] == list(map(str, x))
    batch = drawing(episodes, 20, sequence_length=3, pad=True)()
    assert (batch.mask == (batch["x"][:, :1] % 100 + np.arange(3) < 6)).all()
    result = episodes.update_priorities(batch.step_ids, batch["x"], batch.source)
    assert (result.applied, result.stale) == (batch.mask.sum(), 0)


def test_offsets_and_burn_in_pass_through_with_their_masks(episodes, drawing):
    batch = drawing(episodes, 20, offsets={"reward": [-1, 0, 2]})()
    steps = batch["x"][:, None] % 100 + [-1, 0, 2]
    assert (batch["reward"] == 100 * batch.source[:, None] + steps.clip(0, 5)).all()
    assert (batch.masks["reward"] == (steps == steps.clip(0, 5))).all()
    batch = drawing(episodes, 20, sequence_length=2, burn_in=2)()
    assert (batch.mask == (batch["x"][:, 2:3] % 100 + np.arange(-2, 2) >= 0)).all()
    assert (batch["x"][:, 2] // 100 == batch.source).all()


def test_an_interrupt_after_the_parts_have_come_skews_no_count(sources, drawing, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    draw = drawing(mix(sources(), lambda step: [step + 1, 9 - step]), 10)
    assert counts(draw()) == [1, 9]
    with monkeypatch.context() as patch:
        patch.setattr("replayhub._mixing.drawing.interleave", interrupt)
        with pytest.raises(KeyboardInterrupt):
            draw()
    assert [counts(draw())[0] for _ in range(4)] == [2, 3, 4, 5]


def test_a_dropped_iterator_sends_its_last_updates(sources):
    buffers = sources(2, "prioritized")
    batches = mix(buffers, [1, 1]).batches(8)
    batch = next(batches)
    batches.update_priorities(batch.ids, batch["x"] + 2, batch.source)
    del batches
    assert_updated(buffers, batch)


def test_a_pickle_goes_on_at_the_same_step(sources):
    mixture = mix(sources(), [linear(1, 0, 4), linear(0, 1, 4)])
    mixture.sample(4)
    assert counts(pickle.loads(pickle.dumps(mixture)).sample(4)) == [3, 1]


def test_threads_share_one_count_of_steps(sources, background):
    mixture = mix(sources(), [1, 2])
    draws = [background(lambda: [counts(mixture.sample(1)) for _ in range(20)]) for _ in range(3)]
    assert np.sum([draw.result() for draw in draws], axis=(0, 1)).tolist() == [20, 40]
