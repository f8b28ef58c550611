"""Users keep pickles for years, so every name that a pickle holds must go on resolving.

When one of these modules moves, keep its old name in `replayhub/_pickled_names.py`, and add the new
name here beside the old one.
"""

import asyncio
import copy
import importlib
import io
import operator
import pickle
import traceback

import pytest

import replayhub

PUBLIC = {name: getattr(replayhub, name) for name in replayhub.__all__ if name != "__version__"}
ERRORS = [name for name in PUBLIC if name.endswith("Error")]

# What pickles of objects name.
OBJECTS = {
    "replayhub": ["linear"],
    "replayhub._pickled_names": ["blank", "construct"],
    "replayhub.protocol.errors": ERRORS,
}
# What pickles of the classes and functions themselves name.
DEFINITIONS = {
    "replayhub": ["concat", "linear", "local", "mix"],
    "replayhub._async.batches": ["AsyncBatches"],
    "replayhub._async.buffer": ["AsyncBuffer"],
    "replayhub._async.client": ["AsyncClient"],
    "replayhub._async.leases": ["AsyncBatch"],
    "replayhub._async.writer": ["AsyncWriter"],
    "replayhub._batch.batch": ["Batch"],
    "replayhub._buffer": ["Buffer"],
    "replayhub._client": ["Client"],
    "replayhub._mixing.batches": ["MixedBatches"],
    "replayhub._mixing.mixture": ["Mixture"],
    "replayhub._results": [
        "BufferInfo",
        "Drop",
        "Published",
        "Replacement",
        "Snapshot",
        "UpdateResult",
    ],
    "replayhub._sampling.batches": ["Batches"],
    "replayhub._sampling.hindsight": ["Hindsight"],
    "replayhub._writing.writer": ["Writer"],
    "replayhub.protocol.data.fields": ["Field"],
    "replayhub.protocol.errors": ERRORS,
}


def pairs(table):
    return {(module, name) for module, names in table.items() for name in names}


def load(data):
    """The value, and the names in ReplayHub that its pickle holds."""
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("replayhub"):
                named.add((module, name))
            return super().find_class(module, name)

    return Recorder(io.BytesIO(data)).load(), named


async def asynchronous_objects(url, queue):
    queue.add({"x": 0})
    async with replayhub.AsyncClient(url) as client:
        buffer = await client.buffer(queue.name)
        async with buffer.take(1) as batch:
            return client, buffer, batch


@pytest.fixture
def objects(client, make):
    buffer = make()
    ids = buffer.extend({"tokens": [[1], [2, 3]], "text": ["a", "b"]})
    client.publish("pickled-names", 1)
    return [
        *asyncio.run(asynchronous_objects(client.url, make("queue"))),
        *(client, buffer, buffer.get(ids), buffer.snapshot(), buffer.info()),
        *(buffer.delete(ids), client.fetch("pickled-names"), replayhub.Field("int32", (None,))),
        *(replayhub.Hindsight(operator.eq, ratio=0.5), replayhub.linear(0, 1, 2)),
        replayhub.mix([buffer], [1]),
        replayhub.Drop(number=1, key="prompt", reason="stale"),
        replayhub.Replacement(
            old_url="http://a:1", new_url="http://b:1", lost_items=1, last_seen=None
        ),
        *(PUBLIC[name]("the message") for name in ERRORS),
    ]


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_objects_are_pickled_by_names_that_do_not_move(objects, protocol):
    classes = {value for value in PUBLIC.values() if isinstance(value, type)}
    unpicklable = {cls.__name__ for cls in classes - set(map(type, objects))}
    assert unpicklable == {"AsyncBatches", "AsyncWriter", "Batches", "MixedBatches", "Writer"}
    loaded, named = load(pickle.dumps(objects, protocol))
    assert named == pairs(OBJECTS)
    for twins in (loaded, copy.deepcopy(objects), map(copy.copy, objects)):
        assert [(type(t), repr(t)) for t in twins] == [(type(o), repr(o)) for o in objects]


def test_classes_and_functions_are_pickled_by_names_that_are_kept():
    assert load(pickle.dumps(PUBLIC))[1] <= pairs(DEFINITIONS)
    for module, name in pairs(DEFINITIONS):
        assert getattr(importlib.import_module(module), name) is PUBLIC[name]


def test_a_summary_is_pickled_by_a_name_that_imports_its_package():
    summary = replayhub.datasets.Summary(format="npz", steps=3, episodes=1, skipped=["seed"])
    assert load(pickle.dumps(summary)) == (summary, {("replayhub.datasets", "_blank_summary")})


def test_a_traceback_shows_a_name_that_catches_the_error(client):
    with pytest.raises(replayhub.BufferNotFoundError) as caught:
        client.buffer("missing", timeout=0)
    shown = traceback.format_exception_only(caught.value)[0].partition(":")[0]
    module, _, name = shown.rpartition(".")
    assert "._" not in shown
    assert getattr(importlib.import_module(module), name) is replayhub.BufferNotFoundError
