"""Readers of untrusted bytes. Each returns, or raises one of the errors that it names.

Hypothesis runs them in CI, and run_fuzzer.py runs them under atheris.
"""

import contextlib
import io
import math
from pathlib import Path

import msgpack
import msgspec
import numpy as np
from msgspec.structs import astuple

from replayhub import InvalidRequestError, MemoryLimitError
from replayhub.protocol import messages
from replayhub.protocol.commands import STORE
from replayhub.protocol.data.arrays import unpack
from replayhub.protocol.data.frames import Coder, Stacking, Stacks
from replayhub.protocol.data.leaves import pack_values, unpack_values
from replayhub.protocol.data.schema import count_items
from replayhub.protocol.data.values import Value, to_values
from replayhub_server.api import json_form
from replayhub_server.api.gateway import decode_request
from replayhub_server.core.buffer import Buffer
from replayhub_server.core.config import parse_options, resolve
from replayhub_server.core.contents import MemoryNeeds, footprint
from replayhub_server.core.episodes.streams import CheckedStreams
from replayhub_server.core.idempotency import IdempotencyLog
from replayhub_server.persistence import journal, snapshots
from replayhub_server.persistence.records import DamagedError, NewerFormatError, record_head
from replayhub_server.service.commands.arguments import read_priorities

CONFIG = resolve(parse_options({"kind": "prioritized", "capacity": 5, "eviction": "random"})[0])
FRAMES = CONFIG.model_copy(update={"frames": {"pixels": 0}, "max_bytes": 500})
FIXTURE = next((Path(__file__).parent / "fixtures/format-1/buffers").glob("ring-*"))
SHAPES = [{}, {"n_step": 2, "gamma": 0.5}, {"sequence_length": 2}, {"whole_episodes": True}]
FILE_ERRORS = (DamagedError, NewerFormatError, MemoryLimitError)
# Between the records of an input. The framing is added here, so that checksums stop no mutation.
SEPARATOR = b"<record>"


def reserve(needs, config=CONFIG):
    if footprint("ring", config, needs) > 1 << 20:
        raise MemoryLimitError("too large")


def new_buffer(needs, config=CONFIG):
    reserve(needs, config)
    return Buffer("ring", config, 0, needs.schema)


def exercise(buffer):
    """Whatever was accepted must leave a buffer that works."""
    ids = buffer.ids()
    assert len(ids) == buffer.size <= CONFIG.capacity
    rows = buffer.reader.get(ids)
    assert rows.stale == 0
    msgspec.msgpack.encode(rows)
    json_form.encode(rows)
    episodes = buffer.reader.get_episodes(buffer.reader.episode_starts(), None)
    assert np.isin(unpack(episodes.ids, "ids"), ids).all()
    for shape in SHAPES:
        try:
            query = buffer.reader.query(messages.Sample(3, normalize="buffer", **shape))
        except InvalidRequestError:
            continue
        if buffer.reader.lacks_items(query) is None:
            change, drawn, _ = astuple(buffer.reader.plan_sample(query))
            buffer.apply(change)
            assert np.isin(unpack(drawn.step_ids or drawn.ids, "ids"), ids).all()
            assert np.isfinite(unpack(drawn.weights, "weights")).all()


def read_request(data):
    buffer = new_buffer(MemoryNeeds(None), FRAMES if b"pixels" in data else CONFIG)
    with contextlib.suppress(InvalidRequestError, MemoryLimitError):
        body = memoryview(bytearray(data))
        request = decode_request(STORE, body, data[:1] != b"{")
        values = unpack_values(request.items)
        lead = () if request.single else (count_items(values),)
        priorities = None
        if request.priorities is not None:
            priorities = read_priorities(request.priorities, lead)
        if math.prod(lead) <= 10_000:
            streams = request.streams and CheckedStreams.read(request.streams, math.prod(lead))
            new_items = buffer.storer.prepare(values, lead, priorities, streams=streams)
            reserve(MemoryNeeds(new_items.layout.schema))
            buffer.apply(buffer.storer.plan(new_items, 1, new_items.count)[0])
    exercise(buffer)
    return buffer.size


def framed(file_format, data):
    records = (record_head(payload) + payload for payload in data.split(SEPARATOR))
    return file_format.head() + b"".join(records)


def load_snapshot(content):
    buffer, manifest = snapshots.load(io.BytesIO(content), CONFIG.capacity, new_buffer)
    return buffer, IdempotencyLog(manifest.idempotency_log)


def read_snapshot(data):
    size = None
    for content in (data, framed(snapshots.FORMAT, data)):
        try:
            buffer, _ = load_snapshot(content)
        except FILE_ERRORS:
            continue
        buffer.configure(CONFIG)
        exercise(buffer)
        size = buffer.size
    return size


def read_journal(data):
    for content in (data, framed(journal.FORMAT, data)):
        replay = journal.Replay(*load_snapshot(SNAPSHOT), reserve)
        with contextlib.suppress(*FILE_ERRORS):
            list(replay.segment(io.BytesIO(content), follows_base=True))
        exercise(replay.buffer)
    return replay.applied


def unframed(file_format, content):
    return SEPARATOR.join(file_format.read(io.BytesIO(content)))


SNAPSHOT = next(FIXTURE.glob("*.snapshot")).read_bytes()
JOURNAL = next(FIXTURE.glob("*.journal")).read_bytes()
_LEAVES = [
    {"path": ["obs", 0], "dtype": "float16", "shape": [2, 2], "data": bytes(8)},
    {"path": ["reward"], "dtype": "int64", "shape": [2], "data": bytes(16), "origin": "python"},
]
_ZERO = {"dtype": "int64", "shape": [1], "data": bytes(8)}
_STREAMS = {
    "cursors": {"previous": _ZERO, "steps": _ZERO, "returns": {**_ZERO, "dtype": "float64"}},
    "stream_of": {"dtype": "int64", "shape": [2], "data": bytes(16)},
    "last": {"dtype": "bool", "shape": [2], "data": b"\0\1"},
}
_STACKING = Stacking("uint8", (2, 32), 0)
_PIXELS = Coder().code(np.arange(128, dtype=np.uint8).reshape(2, 2, 32) // 48, _STACKING)
_INDIRECT = {
    ("pixels",): Value(Stacks.of(_STACKING, (2,), _PIXELS, {}), "array"),
    **to_values({("tokens",): [[1, 2], []], ("text",): ["é", ""], ("turns",): [["a"], []]}),
}
# Each target, with valid inputs for mutations to start from.
TARGETS = {
    "request": (
        read_request,
        [
            msgpack.packb({"items": _LEAVES, "priorities": [1.0, 2.0]}),
            msgpack.packb({"items": _LEAVES, "streams": _STREAMS}),
            msgspec.msgpack.encode(messages.Store(pack_values(_INDIRECT))),
            b'{"items": {"pixels": [[[1, 2], [1, 2]], [[3, 4], [1, 2]]], "t": [[1], [2, 3]]}}',
            b'{"items": [{"path": ["x"], "dtype": "bytes", "data": ["AQI=", ""]}]}',
            b'{"items": {"obs": {"a": [[1, 2.5], [3, "NaN"]]}, "b": [true, false]}}',
            b'{"items": [{"path": ["x"], "dtype": "uint8", "shape": [2], "data": [1, 2]}], '
            b'"priorities": {"dtype": "uint8", "shape": [2], "data": "AQI="}}',
        ],
    ),
    "snapshot": (read_snapshot, [unframed(snapshots.FORMAT, SNAPSHOT)]),
    "journal": (read_journal, [unframed(journal.FORMAT, JOURNAL)]),
}
