"""An import that does not fit, and faults in the middle of an import or an export."""

import os
import resource
import signal
import sys

import numpy as np
import pytest

from copies import FRAMES, SCHEMA, Actors, before_call, before_calls, use_small_pages, values
from harness import contents, numbered, steps, waiting
from programs import run
from replayhub import (
    ConflictError,
    Field,
    InvalidRequestError,
    SchemaError,
    StorageError,
    WaitTimeoutError,
)
from replayhub.datasets import _storing, load, save
from replayhub.protocol.errors import decode_error

FORMATS = ["episodes", "flat", "minari", "npz"]


def after_calls(monkeypatch, owner, method, count, action):
    """Run `action` once, just before the call that follows the first `count`."""
    real, calls = getattr(owner, method), []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == count + 1:
            action()
        return real(*arguments)

    monkeypatch.setattr(owner, method, counted)


def transitions(count, width=1):
    x = np.arange(count + 1.0).repeat(width).reshape(-1, width)
    return {"obs": x[:-1], "action": x[:-1], "reward": x[:-1, 0], "next_obs": x[1:]}


def test_requests_that_a_proxy_finds_too_large_are_split(make, write, monkeypatch):
    real = _storing.ChunkStorer._send

    def limited(storer, request):
        if request.items[0].data.nbytes > most:
            raise decode_error(413, b"<html>Request Entity Too Large</html>")
        return real(storer, request)

    monkeypatch.setattr(_storing.ChunkStorer, "_send", limited)
    path = write({"x": np.arange(20), "terminals": np.arange(20) % 10 == 9})
    most = 24
    load(path, buffer := make())
    assert [episode["x"].tolist() for episode in buffer.episodes()] == [
        list(range(10)),
        list(range(10, 20)),
    ]
    most = 0
    with pytest.raises(InvalidRequestError, match=r"client_max_body_size.*no step of the file"):
        load(path, make())


def test_a_buffer_with_items_needs_append_and_a_small_one_evict(make, write):
    path, buffer = write(numbered(0, 4)), make(capacity=5)
    buffer.extend(numbered(10, 12))
    with pytest.raises(ConflictError, match=r"already holds 2 items.*append=True"):
        load(path, buffer)
    with pytest.raises(ConflictError, match=r"holds 4 steps.*room for 3.*evict=True"):
        load(path, buffer, append=True)
    assert contents(buffer) == [10, 11]
    load(path, buffer, append=True, evict=True)
    assert contents(buffer) == [11, 0, 1, 2, 3]
    with pytest.raises(ConflictError, match=r"room for 3: use a larger buffer$"):
        load(path, make("queue", 3), evict=True)


def test_max_bytes_counts_as_room_with_frames_as_they_are_stored(make, write, chunk_rows):
    chunk_rows(2)
    with pytest.raises(ConflictError, match=r"take 80 bytes.*room for 79"):
        load(write(numbered(0, 10)), make(max_bytes=79))
    load(write(numbered(0, 10)), make(max_bytes=80))

    buffer = make(max_bytes=10_000, frames={"x": None})
    load(write({"x": np.zeros((20, 40, 40), np.uint8)}), buffer)
    noise = np.random.default_rng(0).integers(256, size=(20, 40, 40), dtype=np.uint8)
    with pytest.raises(ConflictError, match=r"max_bytes.*no step of the file is in the buffer$"):
        load(write({"x": noise}), buffer, append=True)
    assert (len(buffer), buffer.info().evicted) == (20, 0)


def test_a_last_value_that_does_not_fit_stores_nothing(make, write, chunk_rows):
    chunk_rows(2)
    buffer = make(schema={"x": Field("int8")})
    with pytest.raises(SchemaError, match="field 'x' has the value 128"):
        load(write(numbered(120, 129)), buffer)
    assert buffer.info().inserted == 0


def test_damage_after_the_check_takes_back_only_the_files_steps(
    make, write, chunk_rows, monkeypatch
):
    chunk_rows(1000)
    path, buffer = write(numbered(0, 10_000), "a.npz"), make(capacity=20_000)

    def meanwhile():
        buffer.add({"x": -1})
        os.truncate(path, 100)

    after_calls(monkeypatch, _storing.ChunkStorer, "_store", 2, meanwhile)
    with pytest.raises(StorageError, match="no step of the file is in the buffer"):
        load(path, buffer)
    assert contents(buffer) == [-1]
    assert buffer.info().inserted > 2000


def test_ctrl_c_during_a_store_takes_that_store_back_too(make, write, chunk_rows, monkeypatch):
    chunk_rows(2)
    buffer = make()
    buffer.extend(numbered(-2, 0))
    interrupt = lambda: os.kill(os.getpid(), signal.SIGINT)  # noqa: E731
    after_calls(monkeypatch, _storing, "_runs", 2, interrupt)
    with pytest.raises(KeyboardInterrupt, match="no step of the file is in the buffer"):
        load(write(numbered(0, 20)), buffer, append=True)
    assert contents(buffer) == [-2, -1]
    assert buffer.info().inserted >= 8


def test_a_limiter_holds_an_import_until_it_is_lifted_or_the_time_is_up(
    make, write, chunk_rows, shared_server, background
):
    chunk_rows(2)
    path, buffer = write(numbered(0, 20)), make(samples_per_insert=1)
    with shared_server.client(timeout=0.05) as hasty, pytest.raises(WaitTimeoutError) as caught:
        load(path, hasty.buffer(buffer.name))
    assert "samples_per_insert" in str(caught.value)
    assert len(buffer) == 0 < buffer.info().inserted

    loading = background(load, path, buffer)
    waiting(buffer)
    buffer.configure(samples_per_insert=None)
    assert loading.result().steps == len(buffer) == 20


def test_steps_lost_to_a_restore_fail_the_import(make, write, chunk_rows, monkeypatch):
    chunk_rows(2)
    buffer = make()
    buffer.snapshot()
    after_calls(monkeypatch, _storing.ChunkStorer, "_store", 2, buffer.restore)
    with pytest.raises(ConflictError, match="lost steps meanwhile"):
        load(write(numbered(0, 10)), buffer)
    assert len(buffer) == 0


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fault", [ConflictError, KeyboardInterrupt])
def test_a_failed_export_leaves_the_old_file_and_nothing_else(
    make, tmp_path, monkeypatch, format, fault
):
    buffer, path = make(capacity=10), tmp_path / "out"
    buffer.add_episode(transitions(3))
    save(buffer, path, format=format)
    buffer.add_episode(transitions(7))

    def meanwhile():
        if fault is KeyboardInterrupt:
            raise KeyboardInterrupt
        buffer.clear()
        buffer.add_episode(transitions(10))

    before_call(monkeypatch, "read-instant", meanwhile)
    with pytest.raises(fault):
        save(buffer, path, format=format)
    assert list(tmp_path.iterdir()) == [path]
    assert load(path, make()).steps == 3
    save(buffer, path, format=format)
    assert (load(path, make()).steps, list(tmp_path.iterdir())) == (10, [path])


def test_an_export_holds_the_items_that_were_there_at_its_start(make, tmp_path, monkeypatch):
    buffer, copy, count = make(capacity=80_000), make(capacity=80_000), 70_000
    with buffer.writer(batch_size=count) as writer:

        def add(start, stop):
            writer.extend(steps(start, stop))
            writer.flush()

        add(0, count)
        before_call(monkeypatch, "read-instant", lambda: add(count, count + 5))
        save(buffer, tmp_path / "a.npz")
    load(tmp_path / "a.npz", copy)
    assert (len(buffer), contents(copy)) == (count + 5, list(range(count)))


@pytest.mark.parametrize("client", ["one", "shards"], indirect=True)
def test_an_export_of_a_buffer_in_use_is_one_instant(make, tmp_path, monkeypatch):
    buffer = make(capacity=150, eviction="random", schema=SCHEMA, frames=FRAMES)
    actors = Actors(buffer)
    actors.run(240)
    held = values(buffer)
    save(buffer, tmp_path / "quiet.npz")
    use_small_pages(monkeypatch)
    before_calls(monkeypatch, lambda verb: verb == "read-instant" and actors.run(24))
    save(buffer, tmp_path / "busy.npz")
    assert len({*values(buffer)["x"]} & {*held["x"]}) < 75

    quiet, busy = make(capacity=400), make(capacity=400)
    assert load(tmp_path / "quiet.npz", quiet) == load(tmp_path / "busy.npz", busy)
    with np.load(tmp_path / "quiet.npz") as first, np.load(tmp_path / "busy.npz") as second:
        assert all(np.array_equal(first[name], second[name]) for name in first)
    loaded = values(busy)
    for name in SCHEMA:
        assert dict(zip(loaded["x"], loaded[name], strict=True)) == dict(
            zip(held["x"], held[name], strict=True)
        )


def test_a_full_disk_is_an_error_and_leaves_nothing(make, client, tmp_path):
    buffer = make(capacity=1000)
    for _ in range(10):
        buffer.add_episode(transitions(100, width=100))
    # In a process of its own, since the limit would hold for pytest's files too.
    code = f"""if True:
        import resource, replayhub
        buffer = replayhub.Client({client.url!r}).buffer({buffer.name!r})
        for limit in (0, 1000, 500_000):
            resource.setrlimit({resource.RLIMIT_FSIZE}, (limit, resource.RLIM_INFINITY))
            for format in {FORMATS}:
                try:
                    replayhub.datasets.save(buffer, "out", format=format)
                except replayhub.StorageError as error:
                    print(error)
    """
    lines = run(sys.executable, "-B", "-c", code, cwd=tmp_path).splitlines()
    assert lines == [f"cannot export {buffer.name!r} to 'out': writing failed: File too large"] * 12
    assert not list(tmp_path.iterdir())
