"""However many stores are ready, other work gets the event loop after a few of them."""

import asyncio
import itertools

import pytest
import uvloop

from replayhub_server.api.turns import StoreTurns


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_stores_run_in_order_and_a_few_at_a_time(new_loop):
    async def crowd():
        turns, stored, seen = StoreTurns(), [], [0]

        async def store(number):
            if (turn := turns.take()) is not None:
                await turn
            stored.append(number)

        tasks = [asyncio.create_task(store(number)) for number in range(100)]
        while len(stored) < 90:
            await asyncio.sleep(0)
            seen.append(len(stored))
            for task in tasks[50:60]:
                task.cancel()
        return stored, seen, turns.take()

    with asyncio.Runner(loop_factory=new_loop) as runner:
        stored, seen, later = runner.run(asyncio.wait_for(crowd(), 20))
    assert stored == [*range(50), *range(60, 100)]
    assert max(after - before for before, after in itertools.pairwise(seen)) == 4
    assert later is None
