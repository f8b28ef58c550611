"""Random calls for rollouts, against the model in rollout_model.py.

`ROLLOUT_MODEL_RUNS=1000` makes the test longer, and gives it new seeds each time.
"""

import asyncio
import contextlib
import copy
import itertools
import os
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, event, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from in_process import in_process
from replayhub import ConflictError, Field, InvalidRequestError, WaitTimeoutError
from replayhub._options import add_field_request
from replayhub.protocol import commands, messages, rollouts
from replayhub.protocol.data.arrays import unpack
from replayhub.protocol.data.leaves import pack_tree, pack_values, unpack_reply
from replayhub.protocol.data.ragged import Ragged
from replayhub.protocol.data.values import to_values
from replayhub_server.core import scratch, snapshot_cursor
from replayhub_server.core.rollouts import clock
from replayhub_server.service.buffers.info import describe_buffer
from replayhub_server.service.context import Context
from rollout_model import Item, Model, members

RUNS = int(os.environ.get("ROLLOUT_MODEL_RUNS", "0"))
SAMPLERS = ["oldest", "uniform", "prioritized", "newest", "highest_priority", "least_sampled"]
KEYS = {"int64": [0, -1, 2**63 - 1, 7], "str": ["", "a", "é" * 40, "7"]}
PRIORITIES = [1.0, 1.0, 2.0, 0.5, 0.0]
# Time passes in multiples of 7 seconds, so that nothing falls due at the very moment.
GROUP_TIMEOUT, LEASE_SECONDS = 30, [10, 20]
WAYS_TO_STORE = ("partial", "any_order", "reserved_only")
ADDED = [(Field("str"), "a default" * 9), (Field("int16", (2,)), [1, 2])]
COUNTERS = ("inserted", "evicted", "deleted", "consumed")

one_of = st.sampled_from
# Each rule takes its many small choices from this, which is far quicker than a strategy for each.
RANDOM = st.integers(0, 2**32).map(np.random.default_rng)


def pick(random, choices):
    return choices[random.integers(len(choices))]


def new_setup(random):
    """The options, the names of the late fields, and the dtype of the field `key`."""
    is_queue = random.random() < 0.6
    evictions = ["block"] if is_queue else ["oldest", "lowest_priority", "random", "block"]
    config = {
        "capacity": pick(random, [4, 7, 12, 20]),
        "sampler": pick(random, ["oldest", *SAMPLERS]),
        "eviction": pick(random, evictions),
        "max_times_sampled": pick(random, [1, 1, 2] if is_queue else [None, None, 1, 2]),
        "max_deliveries": pick(random, [None, 1, 2]),
        "min_version": pick(random, [None, None, 1]),
    }
    if size := pick(random, [None, 1, 2, 2, 3]):
        config |= {"group_by": "key", "group_size": size, "group_timeout": GROUP_TIMEOUT}
        if size > 1 and random.random() < 0.5:
            config["drop_if_equal"] = "reward"
    late = pick(random, [[], ["reward"], ["reward", "tokens"], ["reward", "version"]])
    return config, late, pick(random, list(KEYS))


def numbers(array):
    return unpack(array, "an array").tolist()


def ids_of(items):
    return [item.id for item in items]


def tree(columns):
    return pack_values(to_values({(name,): column for name, column in columns.items()}))


def columns_of(leaves):
    return {
        name: [cell if column.text else cell.tolist() for cell in column.cells()]
        if isinstance(column, Ragged)
        else column.tolist()
        for (name,), column in unpack_reply(leaves).items()
    }


def stored_as(name, value):
    return value if value is not None else [] if name == "tokens" else 0


class RolloutMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.exits, self.serving = contextlib.ExitStack(), contextlib.AsyncExitStack()
        self.folder = Path(self.exits.enter_context(tempfile.TemporaryDirectory()))
        self.run = self.exits.enter_context(asyncio.Runner()).run
        self.added = {}
        self.model = self.writing = self.saved = None
        self.patch = patch = self.exits.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(clock, "now", lambda: self.model.now)
        # A snapshot then takes many slices, with changes between them.
        patch.setattr(snapshot_cursor, "SLICE_BYTES", 150)
        self.serials, self.seen_ids, self.names = itertools.count(), [1], ["never"]

    def teardown(self):
        with self.exits:
            while self.writing:
                self.write_a_slice()
            self.run(self.serving.aclose())

    def start(self):
        self.server = self.run(self.serving.enter_async_context(in_process(self.folder)))

    @property
    def lifecycle(self):
        return self.server.hub.find("b")

    def give(self, command, request=None):
        return self.run(self.server.give(command, request, Context(timeout=0)))

    def both(self, expect, command, request):
        """What the model returns, and the server's reply. Both are None if the model refuses."""
        try:
            expected = expect()
        except (ConflictError, InvalidRequestError, WaitTimeoutError) as refusal:
            with pytest.raises(type(refusal)):
                self.give(command, request)
            event(f"{command.verb}: {refusal}")
            return None, None
        event(f"{command.verb} succeeds")
        return expected, self.give(command, request)

    @initialize(setup=RANDOM.map(new_setup), balance=one_of(["tokens", None]), random=RANDOM)
    def create(self, setup, balance, random):
        config, late, self.key_dtype = setup
        self.model, self.balance, self.log, self.shares = Model(config, late), balance, [], {}
        dtypes = {"x": "int64", "key": self.key_dtype, "version": "int32", "reward": "float32"}
        schema = [{"path": [name], "dtype": dtype} for name, dtype in dtypes.items()]
        schema.append({"path": ["tokens"], "dtype": "int32", "shape": [None]})
        schema = [spec | {"late": spec["path"][0] in late} for spec in schema]
        options = {"durability": "journal", "alpha": 1, "epsilon": 0, "seed": 0, "schema": schema}
        if random.random() < 0.25:
            # Calls then run in a thread, as large ones do.
            self.patch.setattr(scratch, "JOB_ROWS", 2)
        self.start()
        self.run(self.server.create("b", **config, **options))
        self.store(random)

    def new_value(self, name, random):
        return {
            "x": lambda: next(self.serials),
            "key": lambda: pick(random, KEYS[self.key_dtype][: random.integers(2, 5)]),
            "version": lambda: pick(random, [-1, 0, 1, 2, 2, 2, 3, 3, 3, 3]),
            "reward": lambda: pick(random, [0.0, 1.0, 2.0]),
            "tokens": lambda: [next(self.serials)] * random.integers(7),
        }[name]()

    def some_ids(self, random, most):
        live = list(self.model.items()) or self.seen_ids
        count = random.integers(1, most + 1)
        return [
            pick(random, live if random.random() < 0.9 else self.seen_ids) for _ in range(count)
        ]

    def some_name(self, random):
        live = list(self.model.leases)
        return pick(random, live if live and random.random() < 0.85 else self.names)

    def assert_rows(self, rows, items):
        assert numbers(rows.ids) == ids_of(items)
        if not items:
            return
        assert columns_of(rows.items) == {
            name: [stored_as(name, item.values[name]) for item in items] for name in items[0].values
        } | {name: [default] * len(items) for name, default in self.added.items()}
        assert columns_of(rows.missing or []) == {
            name: [item.values[name] is None for item in items] for name in self.model.late
        }

    @rule(random=RANDOM)
    def store(self, random):
        model = self.model
        # A random eviction can only be told from its result for one item at a time.
        if model.config["eviction"] == "random":
            for _ in range(random.integers(1, 6)):
                self.store_rows(1, random)
        else:
            self.store_rows(pick(random, [1, 2, 3, 4, 6, 9, model.config["capacity"] + 3]), random)

    def store_rows(self, count, random):
        model = self.model
        names = ("x", "key", "version", "reward", "tokens")
        columns = {name: [self.new_value(name, random) for _ in range(count)] for name in names}
        lacks = {name: random.random(count) < pick(random, [0, 0.3, 1]) for name in model.late}
        masks = {(name,): mask for name, mask in lacks.items() if 0 < mask.sum() < count}
        given = {n: c for n, c in columns.items() if not (n in lacks and lacks[n].all())}
        priorities = [pick(random, PRIORITIES) for _ in range(count)]
        # Each of these options needs the ones before it.
        chosen = pick(random, [0, 0, 1, 2, 2, 3 if model.reserved() else 0])
        options = {name: number < chosen for number, name in enumerate(WAYS_TO_STORE)}
        request = messages.Store(tree(given), priorities, **options)
        request.missing = pack_tree(masks) if masks else None

        keys = columns["key"] if "group_by" in model.config else [None] * count
        rows, stored = self.both(lambda: model.with_room(keys, **options), commands.STORE, request)
        if stored is None:
            return
        ids = numbers(stored.ids)
        accepted = numbers(stored.accepted) if stored.accepted else [True] * len(ids)
        assert np.flatnonzero(accepted).tolist() == rows
        assert all(a < b for a, b in itertools.pairwise([self.seen_ids[-1], *ids]))
        self.seen_ids += ids
        items = []
        for item_id, row in zip(ids, rows, strict=True):
            values = {n: None if n in lacks and lacks[n][row] else columns[n][row] for n in names}
            items.append(Item(item_id, values, priorities[row]))
        model.store(items, numbers(self.give(commands.IDS).ids))

    def supply(self, random):
        """Usually stores and scores if few groups are ready, so that most draws succeed."""
        if len(self.model.ready_groups()) > 2 or random.random() < 0.2:
            return
        self.store(random)
        for name in self.model.late:
            items = self.model.items().values()
            if ids := [item.id for item in items if item.values[name] is None]:
                self.update_fields(ids, [name], random)

    @rule(random=RANDOM)
    def update(self, random):
        choices = [["reward"], ["reward"], ["version"], ["tokens"], ["reward", "tokens"], ["key"]]
        self.update_fields(self.some_ids(random, 6), pick(random, choices), random)

    def update_fields(self, ids, names, random):
        columns = {name: [self.new_value(name, random) for _ in ids] for name in names}
        applied, reply = self.both(
            lambda: self.model.update(ids, columns),
            commands.UPDATE,
            messages.Update(ids, tree(columns)),
        )
        assert reply is None or (reply.applied, reply.stale) == (applied, len(ids) - applied)

    @rule(random=RANDOM)
    def update_priorities(self, random):
        ids, items = self.some_ids(random, 6), self.model.items()
        priorities = [pick(random, PRIORITIES) for _ in ids]
        self.give(commands.UPDATE_PRIORITIES, messages.UpdatePriorities(ids, priorities))
        for item_id, priority in zip(ids, priorities, strict=True):
            if item_id in items:
                items[item_id].priority = priority

    @rule(random=RANDOM)
    def delete(self, random):
        ids = self.some_ids(random, 2)
        self.both(lambda: self.model.delete(ids), commands.DELETE, messages.Delete(ids))

    @rule(random=RANDOM)
    def sample(self, random):
        self.supply(random)
        model, n, replace = self.model, pick(random, [1, 2, 3]), pick(random, [False, True])
        replace &= model.config["sampler"] in ("uniform", "prioritized") and not model.most_draws
        count, rows = self.both(
            lambda: model.count_for_draw(n, replace=replace),
            commands.SAMPLE,
            messages.Sample(n, replace=replace),
        )
        if rows is None:
            return
        groups = model.drawn(numbers(rows.ids), count, replace=replace)
        self.assert_rows(rows, members(groups))
        if model.config["sampler"] in ("uniform", "prioritized"):
            total = sum(map(model.mass, model.ready_groups()))
            chances = [model.mass(group) / total for group in groups for _ in group.members]
            assert numbers(rows.probabilities) == pytest.approx(chances)
        model.count_draw(groups)

    def new_take(self, random, **options):
        self.names.append(name := f"lease{len(self.names)}")
        seconds, partial = pick(random, LEASE_SECONDS), bool(random.integers(2))
        n = int(random.integers(1, 4))
        return rollouts.Take(n, lease=seconds, partial=partial, name=name, **options)

    @rule(random=RANDOM)
    def take(self, random):
        self.supply(random)
        model = self.model
        request = self.new_take(random, as_sample=bool(random.integers(2)))

        def expect():
            model.check_holds(as_sample=request.as_sample)
            return model.count_for_draw(request.n, partial=request.partial)

        count, rows = self.both(expect, commands.TAKE, request)
        if rows is not None:
            self.lease(request, rows, members(model.drawn(numbers(rows.ids), count)), random)

    @precondition(lambda self: self.model.late)
    @rule(random=RANDOM)
    def take_missing(self, random):
        if random.random() < 0.5:
            self.store(random)
        request = self.new_take(random, missing=pick(random, self.model.late))
        items, rows = self.both(
            lambda: self.model.lacking(request.missing, request.n, partial=request.partial),
            commands.TAKE,
            request,
        )
        if rows is not None:
            self.lease(request, rows, items, random)

    def lease(self, request, rows, items, random):
        self.model.lease(request.name, request.missing, items, request.lease)
        for reply in (rows, self.give(commands.TAKE, request)):
            assert reply.lease == request.name
            self.assert_rows(reply, items)
        # Hypothesis leaves many rules out of each run, often all that end a lease.
        if then := pick(random, [None, None, None, self.ack, self.release, self.pass_time]):
            self.check_everything()
            then(random)

    @precondition(lambda self: self.model.leases)
    @rule(random=RANDOM)
    def ack(self, random):
        name = self.some_name(random)
        self.both(lambda: self.model.ack(name), commands.ACK, rollouts.Ack(name))

    @precondition(lambda self: self.model.leases)
    @rule(random=RANDOM)
    def release(self, random):
        name, unseen = self.some_name(random), bool(random.random() < 0.3)
        self.give(commands.RELEASE, rollouts.Release(name, unseen))
        self.model.release(name, unseen=unseen)

    @rule(random=RANDOM)
    def pass_time(self, random):
        names = sorted({self.some_name(random) for _ in range(random.integers(3))})
        assert self.give(commands.RENEW, rollouts.Renew(names)).ended == self.model.renew(names)
        self.model.pass_time(pick(random, [7, 7, 14, 28]))
        self.run(self.lifecycle.service.upkeep.run())

    def some_step(self, random):
        committed = -1 if self.model.committed is None else self.model.committed
        return max(committed + pick(random, [0, 1, 1, 1, 2, 2, 3]), 0)

    @rule(random=RANDOM)
    def take_step(self, random):
        self.supply(random)
        model, step, n = self.model, self.some_step(random), pick(random, [1, 2, 2, 3, 4])
        if step in model.steps and random.random() < 0.9:
            n = len(model.steps[step])
        world_size = pick(random, [size for size in range(1, n + 1) if n % size == 0])
        request = rollouts.TakeStep(step, n, 0, world_size, self.balance)
        request.max_tokens = pick(random, [None, 4, 9]) if self.balance else None
        shares = {}
        for request.rank in random.permutation(world_size).tolist():
            _, rows = self.both(lambda: model.check_step(step, n), commands.TAKE_STEP, request)
            if rows is None:
                return
            shares[request.rank] = rows
        ids = [numbers(shares[rank].ids) for rank in range(world_size)]
        joined = list(itertools.chain(*ids))
        if step not in model.steps:
            model.steps[step] = model.drawn(joined, n, in_order=False)
        else:
            event("a step is replayed")
        assert self.shares.setdefault((step, world_size, frozenset(joined)), ids) == ids
        assert sorted(joined) == sorted(ids_of(members(model.steps[step])))
        assert len({rows.share.part_sizes.shape for rows in shares.values()}) == 1
        for rows in shares.values():
            self.assert_share(rows, model.steps[step], request)
        if then := pick(random, [None, None, self.take_step, self.take_step, self.commit_step]):
            self.check_everything()
            then(random)

    def assert_share(self, rows, groups, request):
        by_first = {group.first.id: group for group in groups}
        firsts = numbers(rows.ids)[:: self.model.group_size]
        assert len(firsts) == request.n // request.world_size
        items = members(by_first[first] for first in firsts)
        self.assert_rows(rows, items)
        total = sum(len(item.values["tokens"]) for item in members(groups))
        assert rows.share.total_tokens == (total if self.balance else None)
        order, sizes = numbers(rows.share.part_rows), numbers(rows.share.part_sizes)
        assert (sorted(order), sum(sizes)) == (list(range(len(items))), len(items))
        assert request.max_tokens or len(sizes) == 1
        for part in np.split(order, np.cumsum(sizes)[:-1]):
            tokens = sum(len(items[row].values["tokens"]) for row in part)
            assert len(part) == 1 or (len(part) and tokens <= (request.max_tokens or total))

    @precondition(lambda self: self.model.steps)
    @rule(random=RANDOM)
    def commit_step(self, random):
        step = self.some_step(random)
        self.both(lambda: self.model.commit(step), commands.COMMIT_STEP, rollouts.CommitStep(step))

    # These wait for a snapshot that is being written.
    @precondition(lambda self: not self.writing)
    @rule(lowest=one_of([None, 0, 1, 2, 3]))
    def configure(self, lowest):
        self.run(self.lifecycle.configure({"min_version": lowest}))
        self.model.config["min_version"] = lowest
        self.model.judge()

    @precondition(lambda self: not self.writing)
    @rule(capacity=one_of([4, 7, 12, 20]))
    def resize(self, capacity):
        try:
            self.run(self.lifecycle.configure({"capacity": capacity}))
        except ConflictError:
            with pytest.raises(ConflictError):
                self.model.resize(capacity, [])
        else:
            self.model.resize(capacity, numbers(self.give(commands.IDS).ids))
            event("a resize succeeds")

    @precondition(lambda self: not self.writing and len(self.added) < 2)
    @rule()
    def add_field(self):
        name, (field, default) = f"added{len(self.added)}", ADDED[len(self.added)]
        self.give(commands.ADD_FIELD, add_field_request(name, field, default))
        self.added[name] = default

    @precondition(lambda self: not self.writing)
    @rule(random=RANDOM)
    def clear(self, random):
        # Otherwise few runs would build up much.
        if random.random() < 0.3:
            self.give(commands.CLEAR)
            self.model.clear()

    @precondition(lambda self: not self.writing)
    @rule()
    def reload(self):
        """The hub takes no snapshot as it closes, so the next one reads the journal."""
        self.run(self.serving.aclose())
        self.start()
        model = self.model
        model.restart_clocks(model.now)
        if not model.most_draws:
            # Draws that consume nothing are not journaled.
            items = model.items()
            counts = self.give(commands.GET, messages.Get(list(items))).times_sampled
            for item, count in zip(items.values(), numbers(counts), strict=True):
                assert count <= item.times_sampled
                item.times_sampled = count

    @precondition(lambda self: self.saved and not self.writing)
    @rule()
    def restore(self):
        name, state = self.saved
        saved, capacity = state[0], self.model.config["capacity"]
        blocks = saved.config["eviction"] == "block"
        # A random eviction cannot be told from the drops that follow it.
        if len(saved.items()) + saved.reserved() * blocks > capacity and (
            blocks or saved.config["eviction"] == "random"
        ):
            self.resize(capacity := 20)
        self.give(commands.RESTORE, messages.Restore(name))
        config, now = self.model.config, self.model.now
        self.model, self.log = copy.deepcopy(state)
        self.model.config = config
        self.model.restart_clocks(now)
        self.model.resize(capacity, [])
        self.model.judge()
        event("restore succeeds")

    @precondition(lambda self: not self.writing)
    @rule(at_once=st.booleans())
    def start_snapshot(self, at_once):
        snapshotter = self.lifecycle.snapshotter
        turns, paused = asyncio.Queue(), asyncio.Queue()

        async def take_in_turn(cursor):
            paused.put_nowait(True)
            await turns.get()
            return await type(snapshotter)._take(snapshotter, cursor)

        async def start():
            task = asyncio.create_task(self.server.give(commands.SNAPSHOT))
            task.add_done_callback(lambda _: paused.put_nowait(False))
            await paused.get()
            return task

        snapshotter._take = take_in_turn
        self.writing = self.run(start()), turns, paused, copy.deepcopy((self.model, self.log))
        while at_once and self.writing:
            self.write_a_slice()

    def write_a_slice(self):
        task, turns, paused, state = self.writing
        turns.put_nowait(None)
        if task.done() or not self.run(paused.get()):
            self.writing = None
            del self.lifecycle.snapshotter._take
            self.saved = task.result().name, state

    @invariant()
    def check_and_go_on_writing(self):
        self.check_everything()
        for _ in range(2):
            if self.writing:
                self.write_a_slice()

    def check_everything(self):
        self.check_drops()
        model = self.model
        items = list(model.items().values())
        rows = self.give(commands.GET, messages.Get(self.give(commands.IDS).ids))
        self.assert_rows(rows, items)
        assert numbers(rows.priorities) == [item.priority for item in items]
        assert numbers(rows.times_sampled) == [item.times_sampled for item in items]

        epoch = self.give(commands.EPOCH)
        groups = np.reshape(numbers(epoch.ids), (-1, epoch.group_size)).tolist()
        assert sorted(groups) == [ids_of(group.members) for group in model.ready_groups()]

        info = describe_buffer(self.lifecycle)
        assert (info.size, info.faults()) == (len(items), [])
        for name in (*COUNTERS, "dropped_items"):
            assert getattr(info, name) == model.counters[name], name
        assert +Counter(info.dropped) == Counter(drop.reason for drop in self.log)
        if info.rollouts is None:
            assert not any([model.late, model.leases, model.steps, "group_by" in model.config])
            return
        expected = model.rollout_info()
        assert {name: getattr(info.rollouts, name) for name in expected} == expected
        versions = Counter(item.values["version"] for item in items)
        del versions[None]
        assert (info.rollouts.versions.counts if versions else []) == sorted(versions.items())

    def check_drops(self):
        """The drops of one call may come in any order, and for any of the reasons that apply."""
        log = self.give(commands.DROPPED).drops
        assert log[: len(self.log)] == self.log
        assert all(a.number < b.number for a, b in itertools.pairwise(log))
        new, expected = log[len(self.log) :], self.model.drops[len(self.log) :]
        assert Counter(drop.key for drop in new) == Counter(key for key, _ in expected)
        for drop in new:
            assert any(key == drop.key and drop.reason in reasons for key, reasons in expected)
            event(f"a drop as {drop.reason}")
        after = self.log[-1].number if self.log else 0
        assert self.give(commands.DROPPED, rollouts.ListDrops(after)).drops == new
        self.log = log


@pytest.mark.timeout(0 if RUNS else 180)
def test_random_calls_agree_with_the_model():
    options = settings(
        max_examples=RUNS or 40,
        stateful_step_count=60,
        derandomize=not RUNS,
        # Shrinking seeds takes minutes and gains little. The printed steps repeat a failure.
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(RolloutMachine, settings=options)
