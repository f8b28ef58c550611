"""Helpers for tests of the asynchronous client."""

import asyncio
import inspect
import time
import types


async def eventually(condition, timeout=30):
    """Wait until the function, which may be a coroutine function, gives something true."""
    deadline = time.monotonic() + timeout
    while not (await result if inspect.isawaitable(result := condition()) else result):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.005)


async def waits_at_server(buffer):
    async def is_waiting():
        return (await buffer.info()).waiting

    await eventually(is_waiting)


@types.coroutine
def _counting(call, on_suspension):
    steps, error = call.__await__(), None
    while True:
        try:
            future = steps.send(None) if error is None else steps.throw(error)
        except StopIteration as end:
            return end.value
        try:
            error = None
            yield on_suspension(future)
        except BaseException as raised:
            error = raised


async def cancelled_at(call, point, late):
    """Await the call in a task that is cancelled at its `point`th suspension, counted from 0.

    With `late`, the cancellation comes once the awaited event has happened, but before the task has
    resumed. Returns whether the call was cancelled, and its result if not.
    """
    count = 0

    def on_suspension(future):
        nonlocal count
        if count == point and late and future is not None:
            future.add_done_callback(lambda _: task.cancel())
        elif count == point:
            task.get_loop().call_soon(task.cancel)
        count += 1
        return future

    async def main():
        return await _counting(call, on_suspension)

    task = asyncio.create_task(main())
    await asyncio.wait([task])
    return (True, None) if task.cancelled() else (False, task.result())
