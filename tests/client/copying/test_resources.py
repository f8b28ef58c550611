"""What a copy or an export costs its source and its client."""

import asyncio
import errno
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from copies import before_call, before_calls, use_small_pages
from harness import contents, numbered, until
from in_process import in_process
from replayhub import AuthError, ConflictError, MemoryLimitError, StorageError
from replayhub.datasets import load, save
from replayhub.protocol import commands, copying, messages
from replayhub.protocol.data.leaves import pack_tree

WIDTH = 1 << 15
FULL_DISK = f"""
    import tempfile
    def refuse(self):
        raise OSError({errno.ENOSPC}, "No space left on device")
    tempfile.SpooledTemporaryFile.rollover = refuse
"""


def wide(start, stop):
    x = np.arange(start, stop)
    return {"x": x, "wide": x.astype(np.uint16).repeat(WIDTH // 2).reshape(len(x), -1)}


def fill(buffer, start, stop):
    for first in range(start, stop, 50):
        buffer.extend(wide(first, first + 50), timeout=0)


def test_a_stalled_reader_stops_no_writer_and_neither_side_holds_a_second_copy(
    start_server, on, monkeypatch
):
    count, server = 6000, start_server("--max-memory", "200MiB", "--max-in-flight", "64MiB")
    source = server.client().create_buffer("a", capacity=count, eviction="random", seed=0)
    fill(source, 0, count)
    use_small_pages(monkeypatch, 4 << 20)
    before, during = server.memory, []

    def overwrite():
        fill(source, count, 3 * count)
        assert (
            np.count_nonzero(np.array(source.get(source.ids(), fields=["x"])["x"]) < count) < 1000
        )

    before_call(monkeypatch, "read-instant", overwrite, skipping=1)
    before_calls(monkeypatch, lambda verb: during.append(server.memory))
    tracemalloc.start()
    try:
        copy = source.copy_to(on(1))
        in_client = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(max(during) - before, in_client) < count * WIDTH / 6
    for start, ids in zip(range(0, count, 500), np.split(copy.ids(), 12), strict=True):
        assert np.array_equal(copy.get(ids)["wide"], wide(start, start + 500)["wide"])


def test_a_full_disk_at_the_source_ends_the_copy_and_fails_no_store(
    start_server, on, monkeypatch, tmp_path, caplog
):
    source = (
        start_server(prelude=FULL_DISK, reimport=False).client().create_buffer("a", capacity=100)
    )
    fill(source, 0, 100)
    with pytest.MonkeyPatch.context() as patch:
        before_call(patch, "read-instant", lambda: fill(source, 100, 200), skipping=1)
        with pytest.raises(StorageError, match=r"keep an instant of buffer 'a' in .*No space left"):
            source.copy_to(on(1))
    assert (contents(source), on(1).buffers()) == (list(range(100, 200)), [])

    # So many that even their entries would need the disk.
    many = source._client.create_buffer("many", capacity=5000)
    many.extend(numbered(0, 5000))
    assert save(many, tmp_path / "a.npz").steps == 5000
    assert "one instant only if nothing updates its items meanwhile" in caplog.text
    load(tmp_path / "a.npz", loaded := on(1).create_buffer("b", capacity=5000))
    assert contents(loaded) == list(range(5000))


def test_a_read_only_token_can_be_copied_from_and_not_to(start_server, on):
    server = start_server("--token", "w" * 20, "--read-token", "r" * 20)
    server.client(token="w" * 20).create_buffer("a", capacity=9).extend(numbered(0, 3))
    reader = server.client(token="r" * 20)
    assert contents(reader.buffer("a").copy_to(on(1))) == [0, 1, 2]
    with pytest.raises(AuthError):
        reader.buffer("a").copy_to(reader, "b")


def test_pages_that_are_too_large_for_the_target_are_split(start_server, on, monkeypatch):
    fill(source := on(1).create_buffer("a", capacity=200), 0, 200)
    use_small_pages(monkeypatch, 4 << 20)
    target = start_server("--max-in-flight", "3MiB").client()
    copy = source.copy_to(target)
    assert copy.get(copy.ids(), fields=["x"])["x"].tolist() == list(range(200))


def test_an_instant_gives_way_to_a_call_that_could_never_fit_beside_it(
    start_server, on, monkeypatch
):
    client = start_server("--max-in-flight", "32MiB").client()
    source, other = (
        client.create_buffer("a", capacity=150_000),
        client.create_buffer("b", capacity=880),
    )
    source.extend(numbered(0, 150_000))
    use_small_pages(monkeypatch, 4 << 20)
    before_call(monkeypatch, "read-instant", lambda: other.extend(wide(0, 880)), skipping=1)
    with pytest.raises(MemoryLimitError, match="a large call needed the memory"):
        source.copy_to(on(1))
    assert len(other) == 880


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="it looks at open files")
def test_abandoned_instants_are_limited_and_freed(tmp_path, monkeypatch):
    async def scenario():
        async with in_process(tmp_path, max_in_flight=32 << 20) as server:
            allowance, store = server.hub.allowance, messages.Store(pack_tree(wide(0, 20)))
            await server.create("b", capacity=20)
            await server.give(commands.STORE, store)
            with pytest.raises(MemoryLimitError, match="12 other copies or exports hold"):  # noqa: PT012
                for number in range(99):
                    await server.give(commands.OPEN_INSTANT, copying.OpenInstant(str(number)))
            await server.give(commands.STORE, store)
            assert 12 << 20 < allowance.used <= 16 << 20
            assert len(nameless()) == 12

            monkeypatch.setattr(copying, "IDLE_SECONDS", 0)
            for number in range(12):
                await server.give(commands.RENEW_INSTANT, copying.Keyed(str(number)))
            timers = asyncio.create_task(server.hub.run_timers())
            await asyncio.to_thread(until, lambda: not allowance.used and not nameless())
            timers.cancel()
            with pytest.raises(ConflictError, match="is gone"):
                await server.give(commands.READ_INSTANT, copying.ReadInstant("0", 0))
            await server.give(commands.STORE, store)
            assert server.hub.find("b").service.buffer.contents.before_change == ()

    def nameless():
        links = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
        return {link for link in links if link.startswith(str(tmp_path)) and "deleted" in link}

    asyncio.run(scenario())
