"""Who waits for whom in a buffer with groups, and what they are told."""

import asyncio
import errno
import os

import numpy as np
import pytest

from in_process import in_process
from replayhub import (
    ConflictError,
    InvalidRequestError,
    MemoryLimitError,
    SchemaError,
    WaitTimeoutError,
)
from replayhub.protocol import commands
from replayhub.protocol.data.arrays import unpack
from replayhub.protocol.data.leaves import pack_tree
from replayhub.protocol.messages import Sample, Store, Update
from replayhub.protocol.rollouts import Ack, CommitStep, ListDrops, Take, TakeStep
from replayhub_server.core.rollouts import clock
from replayhub_server.persistence import journal
from replayhub_server.service.context import Context

KEY, VERSION = {"path": ["k"], "dtype": "int64"}, {"path": ["version"], "dtype": "uint8"}
REWARD = {"path": ["reward"], "dtype": "float32", "late": True}


class Queue:
    def __init__(self, server):
        self.give, self.lifecycle = server.give, server.hub.find("b")
        self.service = self.lifecycle.service

    def store(self, *keys, timeout=30, **columns):
        columns = {(name,): np.array(value) for name, value in (columns | {"k": keys}).items()}
        return self.give(commands.STORE, Store(pack_tree(columns)), Context(timeout=timeout))

    async def keys(self, command, request, timeout=30):
        rows = await self.give(command, request, Context(timeout=timeout))
        return unpack(rows.items[0], "k").tolist()

    async def waiting(self, call):
        """Start a call, and return its task once it waits."""
        task = asyncio.ensure_future(call)
        await asyncio.sleep(0)
        assert not task.done()
        return task


@pytest.fixture
def run(tmp_path):
    def run(scenario, settings=None, **options):
        async def main():
            async with in_process(tmp_path, **settings or {}) as server:
                usual = {"kind": "queue", "capacity": 4, "group_by": "k", "group_size": 2}
                await server.create("b", **usual | options)
                await asyncio.wait_for(scenario(Queue(server)), 60)

        asyncio.run(main())

    return run


def test_a_store_into_a_reserved_slot_passes_those_that_wait_and_they_keep_their_order(run):
    async def scenario(queue):
        await queue.store(1, 2)
        waiting = [await queue.waiting(queue.store(key, key)) for key in (3, 4)]
        await queue.store(2, timeout=0)
        assert await queue.keys(commands.SAMPLE, Sample(1)) == [2, 2]
        await waiting[0]
        assert not waiting[1].done()
        assert await queue.keys(commands.SAMPLE, Sample(1)) == [3, 3]
        await waiting[1]

    run(scenario)


def test_a_new_group_does_not_take_the_room_that_a_larger_store_waits_for(run):
    async def scenario(queue):
        await queue.store(1, 1)
        large = await queue.waiting(queue.store(2, 3))
        with pytest.raises(WaitTimeoutError, match="an earlier store waits"):
            await queue.store(4, timeout=0)
        await queue.keys(commands.SAMPLE, Sample(1))
        await large

    run(scenario)


def test_a_store_that_only_its_own_members_could_unblock_is_refused_whole(run):
    async def scenario(queue):
        await queue.store(1, 2)
        with pytest.raises(ConflictError, match="only its own members for 2 open groups"):
            await queue.store(1, 2, 3)
        with pytest.raises(InvalidRequestError, match="starts 3 groups of 2 can never fit"):
            await queue.store(5, 6, 7)
        assert queue.service.buffer.size == 2

    run(scenario)


@pytest.mark.parametrize("draw", [(commands.TAKE, Take(2)), (commands.TAKE_STEP, TakeStep(0, 2))])
def test_a_store_that_waits_for_a_trainer_who_waits_for_it_is_refused(run, draw):
    async def scenario(queue):
        await queue.store(1, 1, 2)
        trainer = await queue.waiting(queue.keys(*draw))
        with pytest.raises(ConflictError, match="a draw of 2 groups waits"):
            await queue.store(2, 3)
        await queue.store(2)
        assert await trainer == [1, 1, 2, 2]

    run(scenario)


@pytest.mark.parametrize("grouped", [True, False])
def test_a_full_queue_is_not_jammed_while_rewards_or_acks_can_still_come(run, grouped):
    async def scenario(queue):
        ids = unpack((await queue.store(1, 1, 2, 2)).ids, "ids").tolist()
        n = 2 if grouped else 4
        trainer = await queue.waiting(queue.give(commands.TAKE, Take(n)))
        worker = await queue.waiting(queue.store(3, 3, reward=[0.0, 1.0]))
        await queue.give(commands.UPDATE, Update(ids, pack_tree({("reward",): np.zeros(4)})))
        lease = (await trainer).lease
        second = await queue.waiting(queue.keys(commands.TAKE, Take(n // 2)))
        assert not worker.done()
        await queue.give(commands.ACK, Ack(lease))
        assert await second == [3, 3]

    run(scenario, schema=[KEY, REWARD], **{} if grouped else {"group_by": None, "group_size": None})


def test_a_step_is_refused_while_uncommitted_steps_hold_the_bytes_that_it_needs(run):
    async def scenario(queue):
        await queue.store(1, 1, 2, 2)
        for step in (0, 1):
            await queue.keys(commands.TAKE_STEP, TakeStep(step, 1))
        trainer = await queue.waiting(queue.keys(commands.TAKE_STEP, TakeStep(2, 1), timeout=5))
        worker = await queue.waiting(queue.store(3, 3))
        with pytest.raises(ConflictError, match=r"never fill.* max_bytes=40.* 2 uncommitted steps"):
            await trainer
        await queue.give(commands.COMMIT_STEP, CommitStep(0))
        await worker
        assert await queue.keys(commands.TAKE_STEP, TakeStep(2, 1)) == [3, 3]

    run(scenario, capacity=100, max_bytes=40)


def test_a_rank_gets_a_fixed_step_while_another_waits_for_the_next(run):
    async def scenario(queue):
        await queue.store(1, 1, 2, 2)
        assert await queue.keys(commands.TAKE_STEP, TakeStep(0, 2, 0, 2)) == [1, 1]
        ahead = await queue.waiting(queue.keys(commands.TAKE_STEP, TakeStep(1, 2, 0, 2)))
        assert await queue.keys(commands.TAKE_STEP, TakeStep(0, 2, 1, 2), timeout=0) == [2, 2]
        await queue.give(commands.COMMIT_STEP, CommitStep(1))
        with pytest.raises(ConflictError, match=r"step 1 .* is committed"):
            await ahead

    run(scenario, capacity=8)


def test_a_timeout_says_what_each_group_waits_for(run):
    async def scenario(queue):
        await queue.store(1, 1, 2, 2, 3, 3, 4, 4, reward=[0.0, 1, 0, 1, 0, 1, 5, 5])
        await queue.store(5, 5, 6)
        await queue.give(commands.TAKE_STEP, TakeStep(0, 1))
        await queue.give(commands.TAKE, Take(1))
        await queue.give(commands.TAKE, Take(1, missing="reward"))
        with pytest.raises(WaitTimeoutError) as caught:
            await queue.keys(commands.TAKE_STEP, TakeStep(1, 2), timeout=0)
        assert str(caught.value).split(": ", 2)[2].split("; ") == [
            "the buffer has 1 ready group and needs 2",
            "1 group open, waiting for 1 more member",
            "1 group unscored, waiting for 'reward' (1 of 3 items leased for it)",
            "1 group leased, waiting for ack()",
            "1 group in 1 step, waiting for commit_step()",
            "dropped so far: 1 equal",
        ]

    run(scenario, capacity=16, schema=[KEY, REWARD], drop_if_equal="reward")


def test_a_group_that_times_out_gives_its_slots_to_a_store_that_waits(run):
    async def scenario(queue):
        await queue.store(1, 2)
        await queue.store(3, 3)
        drops = (await queue.give(commands.DROPPED, ListDrops())).drops
        assert [(drop.key, drop.reason) for drop in drops] == [(1, "timeout"), (2, "timeout")]

    run(scenario, group_timeout=0.05)


def test_a_restore_starts_the_clocks_again(run, monkeypatch):
    async def scenario(queue):
        await queue.store(1, 1, 2)
        lease = (await queue.give(commands.TAKE, Take(1))).lease
        await queue.give(commands.SNAPSHOT)
        now[0] = 59
        await queue.give(commands.RESTORE)
        now[0] = 118
        await queue.service.upkeep.run()
        await queue.give(commands.ACK, Ack(lease))
        assert queue.service.buffer.size == 1
        now[0] = 119
        await queue.service.upkeep.run()
        assert queue.service.buffer.size == 0

    now = [0]
    monkeypatch.setattr(clock, "now", lambda: now[0])
    run(scenario, group_timeout=60)


def test_a_stale_group_is_never_drawn_while_a_full_disk_keeps_it_from_being_dropped(
    run, monkeypatch
):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    async def scenario(queue):
        await queue.store(1, 1, 2, 2, version=[0, 5, 5, 5])
        with monkeypatch.context() as full:
            full.setattr(journal.os, "write", no_space)
            await queue.lifecycle.configure({"min_version": 1})
        assert queue.service.buffer.size == 4
        assert await queue.keys(commands.SAMPLE, Sample(1)) == [2, 2]
        drops = (await queue.give(commands.DROPPED, ListDrops())).drops
        assert [(drop.key, drop.reason) for drop in drops] == [(1, "stale")]

    run(scenario, schema=[KEY, VERSION], durability="journal")


@pytest.mark.parametrize(("least", "left"), [(-300, 2), (0, 2), (255, 1), (256, 0), (2**63 - 1, 0)])
def test_min_version_may_be_beyond_what_the_field_can_hold(run, least, left):
    async def scenario(queue):
        await queue.store(1, 2, version=[0, 255])
        await queue.lifecycle.configure({"min_version": least})
        assert queue.service.buffer.size == left

    run(scenario, schema=[KEY, VERSION], group_size=1)


def test_min_version_is_refused_without_a_version_field(run):
    async def scenario(queue):
        await queue.store(1, 1)
        with pytest.raises(SchemaError, match="needs a field 'version'"):
            await queue.lifecycle.configure({"min_version": 1})
        assert queue.lifecycle.meta.config.min_version is None

    run(scenario)


def test_only_the_first_lease_makes_a_queue_larger_and_it_is_refused_past_the_limit(run):
    async def scenario(queue):
        await queue.store(1)
        budget = queue.service.resources.budget
        budget.reserve("others", budget.limit - budget.reserved, "the rest")
        with pytest.raises(MemoryLimitError):
            await queue.give(commands.TAKE, Take(1))
        assert await queue.keys(commands.SAMPLE, Sample(1)) == [1]

    run(scenario, group_by=None, group_size=None, capacity=1000)


def test_whoever_follows_the_drops_misses_none_after_a_restore(run):
    async def scenario(queue):
        await queue.give(commands.SNAPSHOT)
        await queue.store(1, 2, version=[0, 0])
        await queue.give(commands.RESTORE)
        await queue.store(3, version=[0])
        drops = (await queue.give(commands.DROPPED, ListDrops(after=2))).drops
        assert [(drop.number, drop.key) for drop in drops] == [(3, 3)]

    run(scenario, schema=[KEY, VERSION], group_size=1, min_version=1)


def test_a_trainer_sets_min_version_without_waiting_for_a_snapshot(run):
    async def scenario(queue):
        await queue.store(1, 2, version=[0, 1])
        snapshotter, started, go_on = queue.lifecycle.snapshotter, asyncio.Event(), asyncio.Event()
        take = snapshotter._take

        async def take_later(cursor):
            started.set()
            await go_on.wait()
            return await take(cursor)

        snapshotter._take = take_later
        snapshot = asyncio.ensure_future(queue.give(commands.SNAPSHOT))
        await started.wait()
        await queue.lifecycle.configure_once(Context(), {"min_version": 1})
        assert queue.service.buffer.size == 1
        go_on.set()
        await snapshot
        await queue.lifecycle.configure_once(Context(), {"min_version": None})
        await queue.give(commands.RESTORE)
        assert await queue.keys(commands.SAMPLE, Sample(2)) == [1, 2]

    run(scenario, schema=[KEY, VERSION], group_size=1)
