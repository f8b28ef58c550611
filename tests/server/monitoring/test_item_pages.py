"""Finding items: pages in each order, and look-up by id."""

import asyncio
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

import replayhub
from harness import numbered
from replayhub.protocol.errors import InvalidRequestError
from replayhub.protocol.members import Member
from replayhub_server.monitoring import item_ids, pace

from .looking import ids_of


def reference(buffer):
    """The ids in each order."""
    held = buffer.get(buffer.ids())
    rising = {
        ("oldest", "newest"): held.ids,
        ("lowest_priority", "priority"): held.priorities,
        ("least_sampled", "most_sampled"): held.times_sampled,
    }
    orders = {}
    for (up, down), keys in rising.items():
        orders[up] = held.ids[np.lexsort((held.ids, keys))].tolist()
        orders[down] = orders[up][::-1]
    return orders


def test_pages_in_both_directions_have_each_item_once(make, inspect):
    buffer, rng = make("prioritized", capacity=5000), np.random.default_rng(0)
    assert inspect(buffer, "items", first=True)["total"] == 0
    assert inspect(buffer, "fields") == {"fields": [], "total": 0, "complete": True}
    # The ring has wrapped, most of its slots are empty, and there are many ties.
    buffer.extend(numbered(0, 7000), rng.choice([0, -0.0, 1e-300, 0.1, 1, 1, 3e30], 7000))
    buffer.delete(rng.permutation(buffer.ids())[100:])
    buffer.sample(60)
    for order, expected in reference(buffer).items():
        for way, onward, start in ("after", "next", {}), ("before", "previous", {"before": "end"}):
            pages = [inspect(buffer, "items", order=order, n=32, **start)]
            while place := pages[-1][onward]:
                pages.append(inspect(buffer, "items", order=order, n=32, **{way: place}))
            pages = pages if way == "after" else pages[::-1]
            assert [one for page in pages for one in ids_of(page)] == expected
            assert [ids_of(page)[0] for page in pages] == [expected[p["offset"]] for p in pages]


def test_a_large_buffer_has_its_exact_order_at_any_depth(make, inspect):
    size = 1_100_000
    buffer = make("prioritized", capacity=size)
    priorities = np.random.default_rng(0).integers(1, 4, size).astype(float)
    priorities[777_777] = 1e9
    ids = buffer.extend({"x": np.zeros(size, np.uint8)}, priorities)
    ranked = np.lexsort((ids, priorities))[::-1]
    assert ids_of(inspect(buffer, "items", order="priority")) == ids[ranked[:10]].tolist()
    place = f"{priorities[ranked[600_000]]}_{ids[ranked[600_000]]}"
    page = inspect(buffer, "items", order="priority", after=place)
    assert (page["offset"], ids_of(page)) == (600_001, ids[ranked[600_001:600_011]].tolist())
    drawn = ids_of(inspect(buffer, "items", n=32, order="random"))
    assert len(set(drawn)) == 32
    assert min(drawn) < ids[size // 2] < max(drawn)


def test_a_page_keeps_its_place_while_items_come_and_go(make, inspect):
    buffer = make(capacity=30)
    ids = buffer.extend(numbered(0, 30)).tolist()
    place = inspect(buffer, "items")["next"]
    buffer.extend(numbered(30, 35))
    buffer.delete([int(place)])
    page = inspect(buffer, "items", after=place)
    assert (ids_of(page), page["offset"], page["total"]) == (ids[19:9:-1], 14, 29)
    # Nothing is left after that place, so it gives the last page.
    ids = buffer.extend(numbered(35, 65)).tolist()
    page = inspect(buffer, "items", after=place)
    assert (ids_of(page), page["offset"], page["next"]) == (ids[9::-1], 20, None)


def test_the_newest_is_the_last_stored_after_a_restore_and_in_a_copy(client, make, inspect):
    buffer = make(capacity=5)
    buffer.extend(numbered(0, 7))
    saved = buffer.snapshot()
    buffer.extend(numbered(7, 9))
    buffer.restore(saved)
    buffer.extend(numbered(9, 11))
    for one in buffer, buffer.copy_to(client, "copy"):
        items = inspect(one, "items")["items"]
        assert [item["preview"] for item in items] == ["10", "9", "6", "5", "4"]
        assert None not in [item["age"] for item in items]


def test_items_that_were_stored_together_have_one_age(make, inspect):
    buffer = make()
    buffer.extend(numbered(0, 10))
    (age,) = {item["age"] for item in inspect(buffer, "items")["items"]}
    assert age > 0


@pytest.mark.parametrize("place", ["x", "", "1.5_2_3x", "nan_1", "-1_5", "1_" + "9" * 30, "end"])
def test_a_malformed_place_is_refused(make, inspect, place):
    assert "is no place" in inspect(make(), "items", 400, order="priority", after=place)


@pytest.mark.parametrize(
    "pasted",
    [
        *(" 1234567\n", "1,234,567", "1 234 567", "1_234_567", "1234567,", "'1234567'"),
        *("np.int64(1234567)", "[np.int64(1234567)]", "[1234567]", "array([1234567])"),
        *("tensor([1234567], device='cuda:0')", "Array(1234567, dtype=int64)"),
    ],
)
def test_an_id_is_read_as_it_is_pasted(pasted):
    assert item_ids.parse(pasted) == 1234567


@pytest.mark.parametrize(
    ("pasted", "reason"),
    [
        *((one, "a whole number") for one in ("", "abc", "0", "-1", str(2**63), "١٢", "0x10")),
        *((one, "a float") for one in ("6.3e+13", "np.float32(63062480000000.0)")),
        *((one, "one id at a time") for one in ("[12345, 12346]", "12345 12346")),
        ("9" * 5000, "too long"),
    ],
)
def test_what_is_no_id_is_refused_with_the_reason(pasted, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        item_ids.parse(pasted)


def test_an_absent_id_says_why(make, inspect):
    buffer = make(capacity=1)
    gone, _ = (buffer.add({"x": x}) for x in range(2))
    assert "removed, or it was never there" in inspect(buffer, "item", 404, id=gone)
    assert "32 bits" in inspect(buffer, "item", 404, id=gone & 0x7FFFFFFF)


def test_each_shard_lists_its_own_items_and_names_the_shard_of_another(shared_shards):
    urls = [server.url for server in shared_shards]

    def ask(url, what, **query):
        return httpx.get(f"{url}/watch/inside/spread/{what}", params=query, trust_env=False).json()

    with replayhub.Client(urls) as client:
        buffer = client.create_buffer("spread", capacity=90)
        try:
            ids = [buffer.add({"x": x}) for x in range(30)]
            pages = [ask(url, "items", n=32) for url in urls]
            other = ids_of(pages[2])[0]
            refusal = ask(urls[1], "item", id=other)["error"]["message"]
        finally:
            client.delete_buffer("spread")
    assert [page["shard"] for page in pages] == [True] * 3
    newest_first = [[one for one in ids[::-1] if one >> 53 == number] for number in range(3)]
    assert sorted(map(ids_of, pages)) == newest_first
    assert f"belongs to shard {other >> 53}, so open {urls[2]} and" in refusal


def test_an_id_of_a_replaced_shard_is_not_sent_to_its_successor():
    buffer = SimpleNamespace(name="b", config=SimpleNamespace(shard=SimpleNamespace(number=0)))
    shards = [Member(0, 0, "", 0, "http://a"), Member(1, 1, "f", 0, "http://c")]
    assert "before shard 1 was replaced" in str(item_ids.not_found(1 << 53 | 5, buffer, shards))
    assert "open http://c and" in str(item_ids.not_found(3 << 53 | 5, buffer, shards))


def test_listing_takes_a_fiftieth_of_the_time_but_never_waits_long(monkeypatch):
    clock = SimpleNamespace(now=100.0)

    async def sleep(seconds):
        clock.now += seconds + 1e-9

    def read():
        return clock.now

    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=read, thread_time=read))
    monkeypatch.setattr(pace, "asyncio", SimpleNamespace(sleep=sleep))
    listing, starts = pace.Pace(), []

    async def turn_pages():
        for seconds in [0.01] * 200 + [1, 0]:
            await listing.turn()
            starts.append(clock.now)
            with listing.charged():
                clock.now += seconds

    asyncio.run(turn_pages())
    assert starts[3] == pytest.approx(100.03)
    assert starts[199] - starts[99] == pytest.approx(100 * 0.01 * 50)
    assert starts[-1] - starts[-2] == pytest.approx(1 + 2)
