"""Offsets, burn-in, and the shapes of `get` and `epoch`, against a model of random episodes."""

import asyncio
import pickle

import numpy as np
import pytest
import torch

import replayhub
from harness import steps
from replayhub import Field, InvalidRequestError, SchemaError
from replayhub.integrations.torch import ReplayDataset
from replayhub.protocol.limits import SERIAL_BITS

pytestmark = pytest.mark.also_on_shards

SCHEMA = {
    "x": Field("int64"),
    "next_x": Field("int64"),
    "reward": Field("float32"),
    "terminated": Field("bool"),
    "obs": {"pixels": Field("uint8", (2, 16, 16)), "wide": Field("int64", (1024,))},
    "tokens": Field("int64", (None,)),
    "note": Field("json"),
}


def item(x, terminated=False):
    """Every field tells the step's number, which is never 0."""
    pixels = np.stack([np.full((16, 16), n % 251, np.uint8) for n in (x, x + 1)])
    return {
        "x": x,
        "next_x": x + 1000,
        "reward": x,
        "terminated": terminated,
        "obs": {"pixels": pixels, "wide": np.full(1024, x)},
        "tokens": np.full(x % 3 + 1, x),
        "note": {"x": x},
    }


class Scene:
    """Three streams that take turns, in a buffer that has wrapped around and lost some steps."""

    def __init__(self, client, make, seed):
        rng = np.random.default_rng(seed)
        # A writer may cut an episode that a full shard has begun to evict.
        capacity = 900 if "," in client.url else 150
        self.buffer = buffer = make(
            "prioritized", capacity, schema=SCHEMA, frames={"obs.pixels": 0}
        )
        writers = [buffer.writer() for _ in range(3)]
        # For each step: its stream's steps, its place among them, its episode and its number there.
        self.where, streams, episodes = {}, [[], [], []], [[], [], []]
        for x in range(1, 221):
            s, ends = rng.integers(3), rng.random() < 0.08
            self.where[x] = streams[s], len(streams[s]), episodes[s], len(episodes[s])
            streams[s].append(x)
            episodes[s].append(x)
            writers[s].add(item(x, ends))
            if ends:
                episodes[s] = []
            if rng.random() < 0.2:
                writers[s].flush()
        for writer in writers:
            writer.close()
        buffer.delete(rng.choice(buffer.ids(), 6, replace=False))
        stored = buffer.get(buffer.ids(), fields="x")
        self.ids = dict(zip(stored["x"].tolist(), stored.ids.tolist(), strict=True))
        self.by_id = {id_: x for x, id_ in self.ids.items()}

    def at(self, x, offset, cross_episodes=False):
        """The nearest step on the way to this offset, and whether it is that far."""
        run, place = self.where[x][:2] if cross_episodes else self.where[x][2:]
        for _ in range(abs(offset)):
            place += 1 if offset > 0 else -1
            if not (0 <= place < len(run) and run[place] in self.ids):
                return x, False
            if self.ids[run[place]] >> SERIAL_BITS != self.ids[x] >> SERIAL_BITS:
                return x, False
            x = run[place]
        return x, True

    def window(self, x, length, burn_in=0, cross_episodes=False):
        found = [self.at(x, n, cross_episodes and n > 0) for n in range(-burn_in, length)]
        return [step * real for step, real in found]

    def n_step(self, x, n):
        """The reward with a gamma of 0.5, and `next_x`."""
        ahead = [step for step in self.window(x, n) if step] if x else []
        return sum(step / 2**k for k, step in enumerate(ahead)), ahead[-1] + 1000 if x else 0

    def drawn(self, batch):
        return [self.by_id[id_] for id_ in batch.ids.tolist()]

    def every_way(self, **options):
        buffer = self.buffer
        yield buffer.sample(40, **options)
        with buffer.batches(40, prefetch=2, **options) as batches:
            yield from [next(batches) for _ in range(4)]
        yield (epoch := replayhub.concat(buffer.epoch(64, **options)))
        yield buffer.get(epoch.ids[::-3], **options)


def check_fields(batch, name, expected):
    """`expected` has the numbers of the steps, with 0 for padding."""
    x = np.array(expected)
    if name == "obs":
        pixels = (x[..., None] + [0, 1]) % 251 * (x[..., None] > 0)
        assert batch["obs.pixels"].shape == (*x.shape, 2, 16, 16)
        assert (batch["obs.pixels"] == pixels[..., None, None]).all()
        assert np.array_equal(batch["obs.wide"], x[..., None].repeat(1024, -1))
    elif name == "tokens":
        tokens = [[cell.tolist() for cell in row] for row in batch["tokens"]]
        assert tokens == [[[n] * (n % 3 + 1) * (n > 0) for n in row] for row in expected]
    elif name == "note":
        assert batch["note"] == [[{"x": n} if n else None for n in row] for row in expected]
    else:
        assert batch[name].tolist() == expected


@pytest.mark.parametrize("pad_mode", ["edge", "zero"])
@pytest.mark.parametrize("fields", [None, ["x", "next_x", "reward"]], ids=["all", "small"])
def test_offsets_match_the_model(client, make, pad_mode, fields):
    scene = Scene(client, make, seed=len(pad_mode))
    offsets = {"x": [3, -1, 0, 3, -7, 1, 25, -65_535, 2], "reward": range(-2, 6)}
    if fields is None:
        offsets |= {"obs": np.array([-1, 0]), "tokens": (-1, 0), "note": torch.tensor([4])}
    for batch in scene.every_way(offsets=offsets, pad_mode=pad_mode, fields=fields):
        drawn = scene.drawn(batch)
        assert batch["next_x"].tolist() == [x + 1000 for x in drawn]
        assert (set(batch.masks), batch.mask) == (set(offsets), None)
        for name, distances in offsets.items():
            found = np.array([[scene.at(x, min(int(n), 300)) for n in distances] for x in drawn])
            nearest, real = found[..., 0], found[..., 1]
            assert (batch.masks[name].dtype, batch.masks[name].tolist()) == (bool, real.tolist())
            check_fields(batch, name, (nearest if pad_mode == "edge" else nearest * real).tolist())


def test_far_offsets_skip_through_a_long_episode(make):
    buffer = make(capacity=30_000)
    ids = buffer.add_episode(steps(0, 9000))
    offsets = [-4097, 300, -17, 8999, 1000]
    batch = buffer.get(ids[::7], offsets={"x": offsets})
    wanted = np.arange(0, 9000, 7)[:, None] + offsets
    assert np.array_equal(batch["x"], wanted.clip(0, 8999))
    assert np.array_equal(batch.masks["x"], wanted == wanted.clip(0, 8999))


def test_offsets_leave_n_step_its_own_fields(client, make):
    scene = Scene(client, make, seed=1)
    for batch in scene.every_way(offsets={"x": [-1, 2]}, n_step=3, gamma=0.5):
        drawn = scene.drawn(batch)
        assert batch["x"].tolist() == [[scene.at(x, n)[0] for n in (-1, 2)] for x in drawn]
        returns = zip(batch["reward"].tolist(), batch["next_x"].tolist(), strict=True)
        assert list(returns) == [scene.n_step(x, 3) for x in drawn]
        assert batch.discounts.shape == (len(batch),)


@pytest.mark.parametrize(
    "options",
    [{}, {"pad": True, "stride": 3}, {"cross_episodes": True}, {"stride": 2, "burn_in": 0}],
    ids=str,
)
def test_windows_with_burn_in_match_the_model(client, make, options):
    scene = Scene(client, make, seed=len(str(options)))
    options = {"sequence_length": 4, "burn_in": 3, **options}
    burn_in, crosses = options["burn_in"], options.get("cross_episodes", False)
    windows = {x: scene.window(x, 4, burn_in, crosses) for x in scene.ids}
    valid = [
        x
        for x, window in windows.items()
        if (window[-1] or options.get("pad")) and not scene.where[x][3] % options.get("stride", 1)
    ]
    for batch in scene.every_way(**options):
        assert set(scene.drawn(batch)) <= set(valid)
        expected = [windows[x] for x in scene.drawn(batch)]
        for name in ("x", "obs", "tokens", "note"):
            check_fields(batch, name, expected)
        assert np.array_equal(batch.mask, np.array(expected) > 0)
        assert batch.step_ids.tolist() == [[scene.ids.get(x, -1) for x in row] for row in expected]
        firsts = [[x > 0 and scene.where[x][3] == 0 for x in row] for row in expected]
        assert batch.is_first.tolist() == firsts
    epoch = replayhub.concat(scene.buffer.epoch(16, fields="x", **options))
    assert sorted(scene.drawn(epoch)) == sorted(valid) != scene.drawn(epoch)


@pytest.mark.parametrize("first_only", [["obs"], ["obs", "reward", "next_x"]], ids=str)
def test_first_only_fields_come_from_the_earliest_real_step(client, make, first_only):
    scene = Scene(client, make, seed=2)
    options = {"sequence_length": 2, "burn_in": 4, "n_step": 2, "gamma": 0.5}
    for batch in scene.every_way(first_only=first_only, **options):
        windows = [scene.window(x, 2, 4) for x in scene.drawn(batch)]
        earliest = [next(filter(None, window)) for window in windows]
        check_fields(batch, "obs", earliest)
        returns = [[scene.n_step(x, 2) for x in window] for window in windows]
        if "reward" in first_only:
            returns = [scene.n_step(x, 2) for x in earliest]
        assert np.array_equal(np.stack([batch["reward"], batch["next_x"]], -1), returns)
        assert batch.discounts.shape == batch.mask.shape
        assert not batch.discounts[~batch.mask].any()


@pytest.fixture
def buffer(make):
    """An episode of the steps 1 to 5."""
    buffer = make("prioritized")
    buffer.add_episode(steps(1, 6, "terminated"))
    return buffer


def test_the_newest_step_is_an_end_until_another_follows(make):
    buffer = make()
    with buffer.writer() as writer:
        for stop, expected in (2, [1, 1, 1]), (3, [1, 2, 2]), (4, [1, 2, 3]):
            writer.extend(steps(stop - 1, stop))
            writer.flush()
            batch = buffer.get(buffer.ids()[:1], offsets={"x": range(3)})
            assert (batch["x"].tolist(), batch.masks["x"].sum()) == ([expected], stop - 1)


@pytest.mark.parametrize(
    ("options", "x", "counted"),
    [
        ({"offsets": {"x": [-2, 0, 1]}}, [1, 2, 3], 1),
        ({"sequence_length": 2, "burn_in": 2}, [0, 1, 2, 3], 2),
    ],
    ids=["offsets", "burn_in"],
)
def test_priorities_and_counts_are_those_of_the_drawn_step(buffer, options, x, counted):
    ids = buffer.ids()
    buffer.update_priorities(ids, [0, 3, 0, 0, 0])
    batch = buffer.sample(1, **options)
    assert (batch["x"].tolist(), batch.ids.tolist(), batch.priorities[0]) == ([x], [ids[1]], 3)
    list(buffer.epoch(2, **options))
    assert buffer.get(ids).times_sampled.tolist() == [0, 1, 0, 0, 0]
    assert buffer.info().sampled == counted


def test_get_refuses_an_id_at_which_no_valid_window_starts(buffer):
    ids = buffer.ids()
    with pytest.raises(InvalidRequestError, match=f"id {ids[3]} .* only 2 of 3 steps; pass pad="):
        buffer.get(ids, sequence_length=3)
    assert buffer.get(ids[3:], sequence_length=3, pad=True)["x"].tolist() == [[4, 5, 0], [5, 0, 0]]
    with pytest.raises(InvalidRequestError, match=f"id {ids[1]} .* stride=2"):
        buffer.get(ids[:2], sequence_length=2, stride=2)
    buffer.delete(ids[:1])
    batch = buffer.get([ids[0], -1, ids[1]], sequence_length=3)
    assert (batch["x"].tolist(), batch.stale) == ([[2, 3, 4]], 1)
    assert buffer.get([], offsets={"x": [0, 1]}).masks["x"].shape == (0, 2)


def test_an_epoch_skips_the_windows_that_lose_a_step(buffer):
    epoch = buffer.epoch(2, sequence_length=2)
    buffer.delete(buffer.ids()[2:3])
    assert [sorted(batch["x"].tolist()) for batch in epoch] == [[[1, 2], [4, 5]]]


def test_a_queue_gives_an_epoch_of_windows_since_that_draws_nothing(make):
    queue = make("queue")
    queue.add_episode(steps(1, 5))
    (batch,) = queue.epoch(8, sequence_length=2, stride=2)
    assert (sorted(batch["x"].tolist()), len(queue)) == ([[1, 2], [3, 4]], 4)
    with pytest.raises(InvalidRequestError, match="offsets cannot work with max_times_sampled"):
        queue.sample(1, offsets={"x": [0, 1]})


def test_masks_follow_their_rows(make):
    buffer = make()
    ids = buffer.add_episode({"obs": {"a": [1, 2, 3], "b": [4, 5, 6]}, "done": [0, 0, 1]})
    batch = buffer.get(ids, offsets={"obs": [-1, 1]})
    expected = [[False, True], [True, True], [True, False]]
    assert batch.masks["obs.a"] is batch.masks["obs", "b"] is batch.masks["obs"]
    assert ("obs.c" in batch.masks, "done" in batch.masks) == (False, False)
    assert pickle.loads(pickle.dumps(batch)).masks["obs"].tolist() == expected
    assert batch.select([2, 0]).masks["obs"].tolist() == expected[::-2]
    tensors = replayhub.concat([batch.torch(), batch.torch()]).masks["obs"]
    assert (tensors.dtype, tensors.tolist()) == (torch.bool, expected * 2)
    single = buffer.get(ids, offsets={("obs", "a"): [-1, 1], "obs.b": [-1, 1]})
    assert (list(single.masks), buffer.get(ids).masks) == (["obs.a", "obs.b"], {})
    with pytest.raises(SchemaError, match=r"masks\['obs'\] is bool .* but missing in batch 1"):
        replayhub.concat([batch, single])


def test_a_group_with_offsets_may_be_partly_left_out_but_not_named_twice(make):
    buffer = make(schema={"obs": {"a": Field("int8", (None,)), "b": Field("int8")}})
    ids = buffer.add_episode({"obs": {"a": [[1], [2, 3]], "b": [4, 5]}})
    batch = buffer.get(ids[:1], fields="obs.a", offsets={"obs": [0, 1]})
    assert ("obs.b" in batch, batch.padded("obs.a")[0].tolist()) == (False, [[[1, 0], [2, 3]]])
    with pytest.raises(InvalidRequestError, match=r"'obs\.b' twice, as 'obs' and as 'obs\.b'"):
        buffer.sample(1, offsets={"obs": [0, 1], "obs.b": [0]})
    with pytest.raises(InvalidRequestError, match="hindsight cannot work with offsets"):
        buffer.sample(1, offsets={"obs": [0]}, hindsight=replayhub.Hindsight(max))


def test_the_data_set_and_the_async_client_take_the_options(buffer):
    options = {"offsets": {"x": range(-1, 1)}, "pad_mode": "zero"}

    async def read():
        async with replayhub.AsyncClient(buffer._client.url) as client:
            twin = await client.buffer(buffer.name)
            epoch = [batch async for batch in twin.epoch(5, **options)]
            ids = await twin.ids()
            return [*epoch, await twin.get(ids, **options), await twin.sample(5, **options)]

    for batch in [*asyncio.run(read()), next(iter(ReplayDataset(buffer, 5, **options)))]:
        assert batch["x"].tolist() == [[n - 2, n - 1] for n in batch["next_x"].tolist()]
        assert batch.masks["x"].tolist() == (batch["x"] > 0).tolist()


N_STEP = {"n_step": 2, "gamma": 0.9}
REFUSED = [
    ({"offsets": ["x"]}, "must be a dict from the names of fields"),
    ({"offsets": {"x": 3}}, "must be a list, range or 1-D array"),
    ({"offsets": {"x": {0, 1}}}, "must be a list, range or 1-D array"),
    ({"offsets": {"x": []}}, "from 1 to 4,096 offsets"),
    ({"offsets": {"x": range(10**30)}}, "from 1 to 4,096 offsets"),
    ({"offsets": {"x": np.array([0.5])}}, "must be an integer"),
    ({"offsets": {"x": [True]}}, "must be an integer"),
    ({"offsets": {"x": [-65_536]}}, "must be from -65535 to 65,535"),
    ({"offsets": {f"f{n}": [0] for n in range(257)}}, "the limit is 256"),
    ({"offsets": {"rewad": [0]}}, "did you mean 'reward'"),
    ({"offsets": {"x": [0], ("x",): [1]}}, "names field 'x' twice"),
    ({"offsets": {"x": [0]}, "fields": "reward"}, "'x', which fields leaves out"),
    ({"offsets": {"reward": [0]}, **N_STEP}, "field 'reward', because n_step=2 sums it"),
    ({"offsets": {"next_x": [0]}, **N_STEP}, "field 'next_x', because n_step=2 takes it"),
    ({"offsets": {"x": [0]}, "sequence_length": 2}, "offsets cannot work with sequence_length=2"),
    ({"offsets": {"x": np.zeros((2, 2), int)}}, "must be a list, range or 1-D array"),
    ({"offsets": {"x": [0]}, "pad_mode": "wrap"}, "must be 'edge' or 'zero'"),
    ({"sequence_length": 2, "pad_mode": "edge"}, "pad_mode needs offsets"),
    ({"burn_in": 2}, "burn_in needs sequence_length"),
    ({"burn_in": -1, "sequence_length": 2}, "burn_in is -1"),
    ({"ofsets": {}}, "did you mean 'offsets'"),
]


def test_every_call_refuses_bad_options_by_name(buffer):
    for options, message in REFUSED:
        for call in (buffer.sample, buffer.epoch, lambda n, **o: [buffer.get([], **o)]):
            with pytest.raises((InvalidRequestError, SchemaError), match=message):
                list(call(1, **options))
    assert buffer.info().sampled == 0


def test_replies_past_a_limit_are_refused_before_they_are_read(make):
    buffer = make(capacity=9)
    ids = buffer.add_episode({"big": np.zeros((2, 1 << 20), np.uint8), "done": [False, True]})
    for options in {"offsets": {"big": [0] * 4096}}, {"sequence_length": 1, "burn_in": 4095}:
        for call, rows in (buffer.sample, 1), (buffer.get, ids[:1]):
            with pytest.raises(InvalidRequestError, match="but the limit is 1 GiB"):
                call(rows, **options)
    with pytest.raises(InvalidRequestError, match="the number of steps that a batch reads"):
        buffer.get(ids.repeat(4096), fields="done", offsets={"done": range(4096)})


@pytest.mark.parametrize(
    "options", [{"offsets": {"x": [0, 1]}}, {"sequence_length": 1, "burn_in": 1}], ids=str
)
@pytest.mark.one_server("a shard cannot tell that no other shard has linked steps")
def test_items_that_stand_alone_are_refused_or_warned_of(make, options, caplog):
    for call in (
        lambda buffer: buffer.sample(1, **options),
        lambda buffer: buffer.get(buffer.ids(), **options),
        lambda buffer: buffer.epoch(1, **options),
    ):
        buffer = make()
        buffer.extend(steps(1, 4))
        with pytest.raises(InvalidRequestError, match=r"(offsets|burn_in=1) needs linked steps"):
            call(buffer)
        buffer.add_episode(steps(4, 6, "terminated"))
        caplog.clear()
        call(buffer)
        assert "3 stand-alone items" in caplog.text
