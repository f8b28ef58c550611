"""The routes that show items and field statistics."""

import base64

import httpx
import ml_dtypes
import numpy as np
import psutil
import pytest

from harness import numbered, steps
from replayhub import Field
from replayhub.protocol.data.frames import Stacking
from replayhub_server.monitoring import inspector, pictures

pytestmark = pytest.mark.also_on_disk


@pytest.fixture
def web(shared_server):
    with httpx.Client(base_url=shared_server.url, trust_env=False) as web:
        yield web


@pytest.fixture
def inspect(web):
    def inspect(buffer, what, **query):
        response = web.get(f"/watch/inside/{buffer.name}/{what}", params=query)
        assert response.status_code == 200, response.text
        return response.json()

    return inspect


def shown(item):
    return {field["name"]: field for field in item["fields"]}


def xs(reply):
    return [int(shown(item)["x"]["text"]) for item in reply["items"]]


def test_newest_highest_and_random_items(make, inspect):
    buffer = make("prioritized", capacity=150_000)
    assert inspect(buffer, "items") == {"items": []}
    assert inspect(buffer, "fields") == {"fields": []}
    x = np.arange(220_000)
    ids = buffer.extend({"x": x}, 1 / (1 + np.abs(x - 100_000.2)))
    assert xs(inspect(buffer, "items", n=3)) == [219_999, 219_998, 219_997]
    assert inspect(buffer, "items")["items"][0]["id"] == str(ids[-1])
    assert xs(inspect(buffer, "items", n=3, order="priority")) == [100_000, 100_001, 99_999]
    drawn = xs(inspect(buffer, "items", n=32, order="random"))
    assert len(set(drawn)) == 32
    assert 70_000 <= min(drawn) < 145_000 < max(drawn)
    buffer.delete(ids[:-2])
    assert xs(inspect(buffer, "items", order="priority")) == [219_998, 219_999]
    assert sorted(xs(inspect(buffer, "items", order="random"))) == [219_998, 219_999]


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
    for order in ("newest", "random", "priority"):
        first = inspect(watched, "items", order=order)["items"][0]
    inspect(watched, "step", id=first["id"], move=-3)
    inspect(watched, "fields")
    for path in ("/metrics", "/watch/overview", f"/watch/buffers/{watched.name}"):
        assert web.get(path).status_code == 200
    assert watched.info() == before
    ours, theirs = watched.sample(16), twin.sample(16)
    assert ours["x"].tolist() == theirs["x"].tolist()
    assert ours.times_sampled.tolist() == theirs.times_sampled.tolist()


def test_stepping_stays_in_the_episode(make, inspect, web):
    buffer = make()
    with buffer.writer() as writer:
        writer.extend(steps(0, 5, "terminated"))
        writer.extend(steps(5, 8))
    ids = [*buffer.ids(), buffer.extend(steps(9, 10))[0]]

    def step(start, move):
        item = inspect(buffer, "step", id=ids[start], move=move)
        return int(shown(item)["x"]["text"]), item["place"] and list(item["place"].values())[:3]

    assert step(2, 1) == (3, [3, 5, True])
    assert step(2, 10**30) == (4, [4, 5, True])
    assert step(6, -9) == (5, [0, 3, False])
    assert step(8, 1) == (9, None)
    buffer.delete(ids[:1])
    assert step(2, -9) == (1, [0, 4, False])
    gone = web.get(f"/watch/inside/{buffer.name}/step", params={"id": ids[0]})
    assert (gone.status_code, "any more" in gone.text) == (404, True)


def test_a_long_episode_is_followed_only_so_far(make, inspect):
    limit = inspector.MAX_WALK
    buffer = make(capacity=3 * limit)
    ids = buffer.add_episode(steps(0, 3 * limit, "terminated"))
    item = inspect(buffer, "step", id=ids[10], move=limit)
    assert shown(item)["x"]["text"] == str(limit + 10)
    assert list(item["place"].values()) == [limit, 2 * limit + 1, False, True, limit + 11]


def test_inspecting_thousands_of_fields_is_brief(make, inspect, shared_server):
    buffer = make()
    buffer.add({f"f{n}": "text" if n % 4 == 0 else n for n in range(4096)})
    server = psutil.Process(shared_server.process.pid)
    before = server.cpu_times().user
    assert inspect(buffer, "items")["items"][0]["fields"][-1]["text"] == "4095"
    assert inspect(buffer, "fields")["fields"][-1]["mean"] == 4095
    # Work that grows with the square of the fields takes over 6 s.
    assert server.cpu_times().user - before < 2


def test_frames_and_text_are_shown(make, inspect):
    stack = np.random.default_rng(0).integers(0, 256, (6, 7, 3), np.uint8)
    schema = {"obs": Field("uint8", (6, 7, 3)), "tokens": Field("int32", (None,))}
    schema |= {"say": Field("str"), "blob": Field("bytes"), "v": Field("bfloat16", (2,))}
    buffer = make(schema=schema, frames={"obs": -1})
    buffer.add({"obs": stack, "tokens": [1, 2], "say": "<i>é" * 600, "blob": b"\0", "v": [1, 0.5]})
    fields = shown(inspect(buffer, "items")["items"][0])
    picture = fields["obs"]["picture"]
    assert base64.b64decode(picture.pop("data")) == stack.transpose(2, 0, 1).tobytes()
    assert picture == {"count": 3, "height": 6, "width": 7, "channels": 1}
    assert (fields["say"]["text"], fields["say"]["note"]) == (
        "<i>é" * 500,
        "the first 2,000 characters",
    )
    texts = [fields[name]["text"] for name in ("tokens", "blob", "v")]
    assert texts == ["[1, 2] (length 2)", "b'\\x00'", "[1. , 0.5]"]


def test_a_frame_that_is_kept_as_a_patch_is_shown(make, inspect):
    frames = np.tile(np.random.default_rng(0).integers(0, 256, (30, 31), np.uint8), (60, 1, 1))
    frames[:, 0, 0] = np.arange(60)
    buffer = make(capacity=60, frames={"obs": None})
    buffer.extend({"obs": frames})
    assert buffer.info().compression_ratio > 10
    picture = shown(inspect(buffer, "items")["items"][0])["obs"]["picture"]
    assert base64.b64decode(picture["data"]) == frames[-1].tobytes()


def test_a_clip_of_any_length_is_drawn(make, inspect):
    clip = np.random.default_rng(0).integers(0, 256, (2, 6, 7, 3), np.uint8)
    buffer = make(schema={"clip": Field("uint8", (None, 6, 7, 3))})
    buffer.extend({"clip": [clip[:0], clip]})
    full, empty = (shown(item)["clip"] for item in inspect(buffer, "items")["items"])
    assert base64.b64decode(full["picture"]["data"]) == clip.tobytes()
    assert empty["text"] == "[] (length 0)"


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
    assert notes == ["black is -1 and white is 1", "1 values are NaN or infinite, and black"]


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
    assert xs(inspect(buffer, "items")) == [3, 2]
    buffer = make(capacity=1)
    buffer.add({"huge": bytes(17 << 20), "x": 1})
    (item,) = inspect(buffer, "items")["items"]
    assert [(f["text"], f["note"]) for f in item["fields"]] == [
        (None, "17 MiB is too large to show"),
        ("1", None),
    ]


def test_a_page_under_an_outside_name_cannot_look_inside_a_tokenless_server(make, web):
    path = f"/watch/inside/{make().name}/items"
    refusal = web.get(path, headers={"host": "page.example"})
    assert (refusal.status_code, "by its IP address" in refusal.text) == (403, True)
    assert web.get(path, headers={"host": "localhost:8000"}).status_code == 200


def test_json_is_shown_as_text_and_a_missing_value_is_not_counted_as_zero(make, inspect):
    late = {"reward": Field("float32", late=True), "notes": Field("json", late=True)}
    buffer = make(schema={"chat": Field("json"), **late})
    buffer.extend({"chat": [[{"role": "é"}], "é" * 9000], "reward": [2, 4]})
    buffer.add({"chat": None})
    unscored, long, short = map(shown, inspect(buffer, "items")["items"])
    assert (short["chat"]["text"], unscored["chat"]["text"]) == ('[{"role":"é"}]', "null")
    assert (long["chat"]["text"], bool(long["chat"]["note"])) == ('"' + "é" * 1999, True)
    assert (unscored["reward"]["missing"], unscored["reward"]["text"]) == (True, None)
    assert not short["reward"]["missing"]
    stats = shown(inspect(buffer, "fields"))
    assert (stats["reward"]["mean"], stats["notes"]["looked_at"]) == (3, 0)
