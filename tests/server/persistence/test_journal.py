import pytest

from harness import contents, flip_byte, numbered


def state(buffer):
    rows, info = buffer.get(buffer.ids()), buffer.info()
    columns = (rows.ids, rows["x"], rows.priorities)
    return [column.tolist() for column in columns], info.inserted, info.evicted, info.schema


def journal_bytes(server, name):
    return sum(path.stat().st_size for path in server.files(name, "*.journal"))


@pytest.mark.parametrize("sync", ["second", "always"])
def test_every_acknowledged_change_survives_a_kill(server, sync):
    options = {"capacity": 8, "durability": "journal", "journal_sync": sync, "seed": 0}
    client = server.client()
    buffers = [
        client.create_buffer("random", kind="prioritized", eviction="random", **options),
        client.create_buffer("spent", max_times_sampled=2, eviction="lowest_priority", **options),
    ]
    for turn in range(2):
        for buffer in buffers:
            buffer.extend(numbered(0, 5))
            buffer.clear()
            ids = buffer.extend(numbered(0, 20), range(20))
            if turn:
                buffer.snapshot()
            buffer.update_priorities(ids, range(100, 120))
            buffer.update(ids[-2:], {"x": [-1, -2]})
            buffer.delete(ids[-3:-2])
            with buffer.batches(3, prefetch=0) as batches:
                for _ in range(3):
                    batches.update_priorities(next(batches).ids, [5, 6, 7])
            buffer.add({"x": 50})
        before = [state(buffer) for buffer in buffers]
        server.crash()
        assert [state(buffer) for buffer in buffers] == before


def test_a_snapshot_trims_the_journal(make, shared_server):
    buffer = make(durability="journal")
    buffer.extend(numbered(0, 100))
    assert journal_bytes(shared_server, buffer.name) > 800
    buffer.snapshot()
    assert journal_bytes(shared_server, buffer.name) == 0


def test_switching_the_journal_on_covers_the_items_already_there(server):
    client = server.client()
    on, off = (client.create_buffer(name, capacity=10, durability="none") for name in ("on", "off"))
    for buffer in (on, off):
        buffer.add({"x": 0})
        buffer.configure(durability="journal")
        buffer.add({"x": 1})
    off.configure(durability="none")
    for buffer in (on, off):
        buffer.add({"x": 2})
    server.crash()
    assert (contents(on), contents(off)) == ([0, 1, 2], [0, 1])
    assert on.info().problems == off.info().problems == []


def test_a_torn_end_is_dropped_and_damage_elsewhere_is_reported(server, caplog):
    client = server.client()
    names = ("cut", "zeroed", "damaged", "orphaned")
    buffers = {
        name: client.create_buffer(name, capacity=10, durability="journal") for name in names
    }
    buffers["orphaned"].snapshot()
    ends = {name: [] for name in names}
    for x in range(4):
        for name, buffer in buffers.items():
            buffer.add({"x": x})
            ends[name].append(journal_bytes(server, name))
        if x == 1:
            buffers["orphaned"].snapshot()
    server.kill()
    journals = {name: server.files(name, "*.journal")[0] for name in names}
    journals["cut"].write_bytes(journals["cut"].read_bytes()[:-5])
    journals["zeroed"].write_bytes(
        journals["zeroed"].read_bytes()[: ends["zeroed"][2]] + bytes(900)
    )
    flip_byte(journals["damaged"], ends["damaged"][0] + 2)
    flip_byte(server.files("orphaned", "*.snapshot")[-1], 50)
    damaged = journals["damaged"].read_bytes()
    server.start()

    assert [contents(buffer) for buffer in buffers.values()] == [[0, 1, 2], [0, 1, 2], [0], []]
    assert buffers["cut"].info().problems == buffers["zeroed"].info().problems == []
    (problem,) = buffers["damaged"].info().problems
    assert (
        f"{journals['damaged'].name} cannot be replayed past byte {ends['damaged'][0]}" in problem
    )
    assert problem in server.log
    assert server.files("damaged", "*.damaged")[0].read_bytes() == damaged
    assert "goes on at change 3, not 1" in buffers["orphaned"].info().problems[1]
    assert caplog.text.count("may have lost") == 4

    for buffer in buffers.values():
        buffer.add({"x": 9})
    server.crash()
    assert [contents(b) for b in buffers.values()] == [[0, 1, 2, 9], [0, 1, 2, 9], [0, 9], [9]]
