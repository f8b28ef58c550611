"""The routes that show one item and field statistics."""

import base64
import json
from typing import get_args

import ml_dtypes
import numpy as np
import psutil
import pytest

from harness import numbered, steps
from replayhub import Field
from replayhub.protocol.data.frames import Stacking
from replayhub_server.monitoring import pictures
from replayhub_server.monitoring.item_reports import Order
from rollout_scene import grouped_queue, set_scene

from .looking import shown, text

pytestmark = pytest.mark.also_on_disk


@pytest.mark.parametrize(
    "options",
    [{"kind": "prioritized", "samples_per_insert": 4, "tolerance": 200}, {"kind": "queue"}],
)
def test_inspecting_changes_nothing(make, inspect, web, options):
    watched, twin = make(**options), make(**options)
    for buffer in (watched, twin):
        buffer.add_episode(steps(0, 20, "terminated"), np.arange(1, 21))
        buffer.sample(4)
    before = watched.info()
    for order in get_args(Order):
        page = inspect(watched, "items", order=order, first=True)
        inspect(watched, "items", order=order, before="end")
    inspect(watched, "item", id=page["first"]["id"], move=-3)
    inspect(watched, "value", id=page["first"]["id"], field=0)
    inspect(watched, "fields")
    for path in ("/metrics", "/watch/overview", f"/watch/buffers/{watched.name}"):
        assert web.get(path).status_code == 200
    assert watched.info() == before
    ours, theirs = watched.sample(16), twin.sample(16)
    assert ours["x"].tolist() == theirs["x"].tolist()
    assert ours.times_sampled.tolist() == theirs.times_sampled.tolist()


def test_stepping_stays_in_the_episode(make, inspect):
    buffer = make()
    with buffer.writer() as writer:
        writer.extend(steps(0, 5, "terminated"))
        writer.extend(steps(5, 8))
        writer.flush()
        ids = [*map(str, buffer.ids()), buffer.extend(steps(9, 10))[0]]

        def step(start, move):
            item = inspect(buffer, "item", id=ids[start], move=move)
            return int(text(shown(item)["x"])), item["place"] and list(item["place"].values())

        assert step(2, 1) == (3, [3, 5, ids[0], True, 4])
        assert step(2, 10**30) == (4, [4, 5, ids[0], True, 5])
        assert step(6, -(10**30)) == (5, [0, 3, ids[5], False, 1])
        assert step(8, 1) == (9, None)
        buffer.delete([int(ids[0]), int(ids[4])])
        assert step(2, -9) == (1, [0, 3, ids[1], False, 2])


def test_a_long_episode_is_followed_to_its_ends(make, inspect):
    buffer = make(capacity=90_000)
    ids = buffer.add_episode(steps(0, 90_000, "terminated"))
    item = inspect(buffer, "item", id=ids[10], move=45_000)
    assert text(shown(item)["x"]) == "45010"
    assert list(item["place"].values()) == [45_010, 90_000, str(ids[0]), True, 45_011]


def test_a_rollout_has_its_group_version_and_state(client, inspect):
    buffer = grouped_queue(client)
    leases = [set_scene(buffer), buffer.take(1, missing="<b>reward")]
    items = inspect(buffer, "items", order="oldest", n=32)["items"]
    assert [tuple(item["rollout"].values()) for item in items] == [
        *[(group, "10", "held in a step") for group in "1122"],
        *[("3", "10", "leased")] * 2,
        *[(str(10 + n // 2), "11", "ready") for n in range(6)],
        ("20", "12", "leased, to fill a late field"),
        *[(str(20 + n // 2), "12", "waits for a late field") for n in range(1, 8)],
        *[(str(group), "12", "its group lacks members") for group in range(30, 35)],
    ]
    leases[0].ack()


def test_inspecting_thousands_of_fields_is_brief(make, inspect, shared_server):
    buffer = make()
    buffer.add({f"f{n}": "text" if n % 4 == 0 else n for n in range(4096)})
    server = psutil.Process(shared_server.process.pid)
    before = server.cpu_times().user
    assert text(inspect(buffer, "items", first=True)["first"]["fields"][-1]) == "4095"
    assert inspect(buffer, "fields")["fields"][-1]["mean"] == 4095
    # Work that grows with the square of the fields takes over 6 s.
    assert server.cpu_times().user - before < 2


def test_frames_and_text_are_shown(make, inspect):
    stack = np.random.default_rng(0).integers(0, 256, (6, 7, 3), np.uint8)
    schema = {"obs": Field("uint8", (6, 7, 3)), "tokens": Field("int32", (None,))}
    schema |= {"say": Field("str"), "blob": Field("bytes"), "v": Field("bfloat16", (2,))}
    buffer = make(schema=schema, frames={"obs": -1})
    buffer.add({"obs": stack, "tokens": [1, 2], "say": "<i>é" * 600, "blob": b"\0", "v": [1, 0.5]})
    fields = shown(inspect(buffer, "items", first=True)["first"])
    picture = fields["obs"]["picture"]
    assert base64.b64decode(picture.pop("data")) == stack.transpose(2, 0, 1).tobytes()
    assert picture == {"count": 3, "height": 6, "width": 7, "channels": 1}
    texts = [text(fields[name]) for name in ("say", "tokens", "blob", "v")]
    assert texts == ["<i>é" * 600, "[1, 2]", "b'\\x00'", "[1.0, 0.5]"]
    (listed,) = inspect(buffer, "items")["items"]
    assert base64.b64decode(listed["thumbnail"]["data"]) == stack[..., -1].tobytes()


def test_a_frame_that_is_kept_as_a_patch_is_shown(make, inspect):
    frames = np.tile(np.random.default_rng(0).integers(0, 256, (30, 31), np.uint8), (60, 1, 1))
    frames[:, 0, 0] = np.arange(60)
    buffer = make(capacity=60, frames={"obs": None})
    buffer.extend({"obs": frames})
    assert buffer.info().compression_ratio > 10
    picture = shown(inspect(buffer, "items", first=True)["first"])["obs"]["picture"]
    assert base64.b64decode(picture["data"]) == frames[-1].tobytes()


def test_a_clip_of_any_length_is_drawn(make, inspect):
    clip = np.random.default_rng(0).integers(0, 256, (2, 6, 7, 3), np.uint8)
    buffer = make(schema={"clip": Field("uint8", (None, 6, 7, 3))})
    ids = buffer.extend({"clip": [clip[:0], clip]})
    empty, full = (shown(inspect(buffer, "item", id=one))["clip"] for one in ids)
    assert base64.b64decode(full["picture"]["data"]) == clip.tobytes()
    assert text(empty) == "[]"


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((84, 84), "uint8", (1, 84, 84, 1)),
        ((4, 84, 84), "uint8", (4, 84, 84, 1)),
        ((84, 84, 4), "uint8", (4, 84, 84, 1)),
        ((210, 160, 3), "uint8", (1, 210, 160, 3)),
        ((3, 48, 64), "float32", (1, 48, 64, 3)),
        ((2, 3, 32, 32), "uint8", (2, 32, 32, 3)),
        ((4, 84, 84, 1), "uint8", (4, 84, 84, 1)),
        ((8, 8, 119), "bool", (16, 8, 8, 1)),
        ((7, 7, 3), "uint8", (1, 7, 7, 3)),
        ((600, 500), "float16", (1, 200, 167, 1)),
        *(((17,), "float32", None), ((3, 3), "uint8", None), ((4, 17), "float32", None)),
        *(((), "uint8", None), ((0, 84, 84), "uint8", None), ((2,) * 6, "uint8", None)),
    ],
)
def test_images_are_known_by_their_shape(shape, dtype, expected):
    drawing = pictures.draw(np.zeros(shape, dtype), None)
    seen = drawing and drawing.picture
    assert (seen and (seen.count, seen.height, seen.width, seen.channels)) == expected


def test_other_dtypes_are_scaled_and_say_so():
    image = np.array([[-1, 0], [1, np.nan]], ml_dtypes.bfloat16)
    picture, notes = pictures.draw(image, Stacking("bfloat16", (2, 2), None))
    assert list(picture.data) == [0, 128, 255, 0]
    assert notes == ["black is -1 and white is 1", "NaN and infinity are black (1 shown)"]


def test_field_statistics(make, inspect):
    buffer = make()
    values = np.array([[1, np.nan], [np.inf, 2], [np.nan, 6]])
    buffer.extend(
        {
            "v": values.astype(ml_dtypes.bfloat16),
            "bad": np.full(3, np.nan),
            "rows": [[1], [], [2, 9]],
            "say": ["", "é", "abcd"],
            "words": [["é", ""], [], ["abcd"]],
            "vast": np.full(3, 2.0**1023),
        }
    )
    keys = ("looked_at", "values", "minimum", "mean", "maximum", "nan", "infinite")
    assert {f["name"]: [f[key] for key in keys] for f in inspect(buffer, "fields")["fields"]} == {
        "v": [3, 6, 1, 3, 6, 2, 1],
        "bad": [3, 3, None, None, None, 3, 0],
        "rows": [3, 3, 1, 4, 9, 0, 0],
        "say": [3, 3, 0, 2, 4, 0, 0],
        "words": [3, 3, 0, 2, 4, 0, 0],
        "vast": [3, 3, 2.0**1023, pytest.approx(2.0**1023), 2.0**1023, 0, 0],
    }


def test_a_request_reads_a_bounded_number_of_bytes(make, inspect):
    buffer = make(capacity=5000)
    buffer.extend(numbered(0, 5000))
    assert inspect(buffer, "fields")["fields"][0]["looked_at"] == 1024
    buffer = make(capacity=4)
    buffer.extend({"big": np.zeros((4, 6 << 20), np.uint8), **numbered(0, 4)})
    assert [f["looked_at"] for f in inspect(buffer, "fields")["fields"]] == [2, 4]
    assert [item["preview"] for item in inspect(buffer, "items")["items"]] == ["(6 MiB)"] * 4
    buffer = make(capacity=1)
    item_id = buffer.add({"huge": bytes(17 << 20), "x": 1})
    huge, x = inspect(buffer, "item", id=item_id)["fields"]
    assert (huge["value"], text(x)) == (None, "1")
    assert huge["note"] == "17 MiB, which is too much to read with the item"
    assert "reads at most 16 MiB" in inspect(buffer, "value", 400, id=item_id, field=0)


def test_a_page_under_an_outside_name_cannot_look_inside_a_tokenless_server(make, web):
    path = f"/watch/inside/{make().name}/items"
    refusal = web.get(path, headers={"host": "page.example"})
    assert (refusal.status_code, "by its IP address" in refusal.text) == (403, True)
    assert web.get(path, headers={"host": "localhost:8000"}).status_code == 200


def test_json_is_shown_as_text_and_a_missing_value_is_not_counted_as_zero(make, inspect):
    late = {"reward": Field("float32", late=True), "notes": Field("json", late=True)}
    buffer = make(schema={"chat": Field("json"), **late})
    ids = buffer.extend({"chat": [[{"n": 2**70 + 1}], "é" * 40_000], "reward": [2, 4]}).tolist()
    ids.append(buffer.add({"chat": None}))
    short, long, unscored = (shown(inspect(buffer, "item", id=one)) for one in ids)
    assert (json.loads(text(short["chat"])), text(unscored["chat"])) == ([{"n": 2**70 + 1}], "null")
    assert (text(long["chat"]), long["chat"]["value"]["whole"]) == ('"' + "é" * 31_999, False)
    assert (unscored["reward"]["missing"], unscored["reward"]["value"]) == (True, None)
    assert not short["reward"]["missing"]
    assert "is not filled" in inspect(buffer, "value", 400, id=ids[2], field=1)
    assert "the last one is 2" in inspect(buffer, "value", 400, id=ids[2], field=3)
    stats = shown(inspect(buffer, "fields"))
    assert (stats["reward"]["mean"], stats["notes"]["looked_at"]) == (3, 0)
