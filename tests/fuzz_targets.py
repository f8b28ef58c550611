"""Readers of untrusted bytes. Each returns, or raises one of the errors that it names.

Hypothesis runs them in CI, and run_fuzzer.py runs them under atheris.
"""

import contextlib
import functools
import io
import math
import re
from pathlib import Path

import msgpack
import msgspec
import numpy as np
from msgspec.structs import astuple

from replayhub import Field, InvalidRequestError, MemoryLimitError
from replayhub._options import add_field_request
from replayhub.protocol import messages
from replayhub.protocol.commands import STORE
from replayhub.protocol.data.arrays import unpack
from replayhub.protocol.data.frames import Coder, Stacking, Stacks
from replayhub.protocol.data.leaves import pack_values, unpack_values
from replayhub.protocol.data.ragged import TEXT_TYPES
from replayhub.protocol.data.schema import count_items
from replayhub.protocol.data.values import Value, to_values
from replayhub.protocol.limits import MAX_JSON_BYTES
from replayhub.protocol.rollouts import TakeStep
from replayhub_server.api import json_form
from replayhub_server.api.decoding import decode_request, msgpack_cost
from replayhub_server.core.buffer import Buffer
from replayhub_server.core.config import parse_options, resolve
from replayhub_server.core.contents import MemoryNeeds, footprint
from replayhub_server.core.episodes.streams import CheckedStreams
from replayhub_server.core.idempotency import IdempotencyLog, Revision
from replayhub_server.core.storage.defaults import AddedField
from replayhub_server.core.storing.reshaping import plan_field
from replayhub_server.core.taking.drops import plan_judged
from replayhub_server.persistence import journal, meta, snapshots
from replayhub_server.persistence.changes import to_stored
from replayhub_server.persistence.records import DamagedError, NewerFormatError, record_head
from replayhub_server.persistence.value_files import UnreadableValueError, ValueFiles
from replayhub_server.service.commands.arguments import read_priorities

CONFIG = resolve(parse_options({"kind": "prioritized", "capacity": 5, "eviction": "random"})[0])
FRAMES = CONFIG.model_copy(update={"frames": {"pixels": 0}, "max_bytes": 500})
SHAPES = [{}, {"n_step": 2, "gamma": 0.5}, {"sequence_length": 2}, {"whole_episodes": True}]
FILE_ERRORS = (DamagedError, NewerFormatError, MemoryLimitError)
# Between the records of an input. The framing is added here, so that checksums stop no mutation.
SEPARATOR = b"<record>"


def reserve(needs, config=CONFIG):
    if footprint("ring", config, needs) > 16 << 20:
        raise MemoryLimitError("too large")


def new_buffer(needs, config=CONFIG):
    reserve(needs, config)
    return Buffer("ring", config, 0, needs.schema)


def exercise(buffer):
    """Whatever was accepted must leave a buffer that works."""
    ids = buffer.ids()
    assert len(ids) == buffer.size <= buffer.config.capacity
    rows = buffer.reader.get(ids)
    assert rows.stale == 0
    encoded = msgspec.msgpack.encode(rows)
    if len(encoded) <= MAX_JSON_BYTES:
        json_form.encode(rows)
    for coding in (True, "patches"):
        msgspec.msgpack.encode(buffer.reader.get(ids, coded_frames=coding))
    if buffer.config.group_by is None and not (buffer.schema and buffer.schema.late):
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
    end_holds(buffer)


def end_holds(buffer):
    """The steps and leases that a file brought must be usable, and what is due must be dropped."""
    contents, size = buffer.contents, buffer.config.group_size or 1
    for number, step in sorted(contents.holds.steps.items()):
        request = TakeStep(number, len(step.rows.ids) // size)
        assert buffer.steps.lacks_items(request) is None
        _, rows = buffer.steps.plan_take(request, MAX_JSON_BYTES)
        assert np.array_equal(unpack(rows.ids, "ids"), step.rows.ids)
        buffer.apply(buffer.steps.plan_commit(number))
    for name in list(contents.holds.leases):
        buffer.apply(buffer.leases.plan_ack(name))
    while change := plan_judged(contents):
        buffer.apply(change)
    assert buffer.reader.get(buffer.ids()).stale == 0


def exercise_loaded(buffer):
    """A start trusts the checksums for frames and text, since to decode all would take too long."""
    # A few packed bytes can stand for frames of any size, which the limits on replies then refuse.
    if buffer.config.frames and buffer.schema and buffer.schema.item_bytes > 64 << 10:
        return
    # So can a few bytes that say where a value is on disk.
    if buffer.contents.stored_bytes > 16 << 20:
        return
    try:
        exercise(buffer)
    except UnreadableValueError:
        assert buffer.config.storage == "disk"
    except (UnicodeDecodeError, msgspec.DecodeError):
        assert any(field.dtype in TEXT_TYPES for field in buffer.schema.fields.values())
    except InvalidRequestError as error:
        if not (buffer.config.frames and re.search("cannot be decoded|is bool", str(error))):
            raise


def read_store(data):
    buffer = new_buffer(MemoryNeeds(None), FRAMES if b"pixels" in data else CONFIG)
    with contextlib.suppress(InvalidRequestError, MemoryLimitError):
        body = memoryview(bytearray(data))
        assert msgpack_cost(STORE, body) >= 0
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


class Fixture:
    """A buffer of a released data folder: its config, its snapshot and the journal after that."""

    def __init__(self, version, name):
        folder = next(
            (Path(__file__).parent / f"fixtures/format-{version}/buffers").glob(name + "-*")
        )
        self._values = ValueFiles(folder, name)
        self.config = meta.decode((folder / "buffer.json").read_bytes()).config
        self.snapshot = next(folder.glob("*.snapshot")).read_bytes()
        self.journal = next(folder.glob("*.journal")).read_bytes()

    def reserve(self, needs):
        reserve(needs, self.config)

    def attach(self, buffer):
        if self.config.storage == "disk":
            buffer.contents.columns.disk_arena.attach(self._values)

    def load(self, content):
        make = functools.partial(new_buffer, config=self.config)
        buffer, manifest = snapshots.load(io.BytesIO(content), [self.config.capacity], make)
        self.attach(buffer)
        return buffer, IdempotencyLog(manifest.idempotency_log)


# An input's first byte picks one. They have episodes, text, frames, patches, rollouts and files.
FIXTURES = [Fixture(1, "ring"), Fixture(2, "ring"), Fixture(2, "arena"), Fixture(2, "film")]
FIXTURES += [Fixture(3, "rollouts"), Fixture(4, "disk")]


def opened(file_format, data):
    """An input's fixture and file. Unless it has a head of its own, the framing is added."""
    fixture, content = FIXTURES[sum(data[:1]) % len(FIXTURES)], data[1:]
    return fixture, content if content[:8] == file_format.magic else framed(file_format, content)


def read_snapshot(data):
    fixture, content = opened(snapshots.FORMAT, data)
    try:
        buffer, _ = fixture.load(content)
    except FILE_ERRORS:
        return None
    buffer.configure(fixture.config)
    size = buffer.size
    exercise_loaded(buffer)
    return size


def read_journal(data):
    fixture, content = opened(journal.FORMAT, data)
    replay = journal.Replay(*fixture.load(fixture.snapshot), fixture.reserve)
    with contextlib.suppress(*FILE_ERRORS):
        list(replay.segment(io.BytesIO(content), follows_base=True))
    fixture.attach(replay.buffer)
    exercise_loaded(replay.buffer)
    return replay.applied


def inputs(file_format, contents):
    """Each fixture's file without its framing, and the first one as it is."""
    unframed = [SEPARATOR.join(file_format.read(io.BytesIO(content))) for content in contents]
    return [b"\0" + contents[0], *(bytes([n]) + records for n, records in enumerate(unframed))]


def reshaping_input(number):
    """A journal in which this fixture's buffer gains two fields, shrinks and grows."""
    buffer, log = FIXTURES[number].load(FIXTURES[number].snapshot)

    def add(name, field, default):
        added = AddedField.of((name,), add_field_request(name, field, default), "ring")
        return plan_field(buffer.contents, added)

    plans = [
        lambda: add("added text", Field("str"), "default"),
        lambda: buffer.storer.plan_resize(buffer.size - 1),
        lambda: add("added pair", Field("int8", (2,)), 1),
        lambda: buffer.storer.plan_resize(50),
    ]
    records = []
    for revision, plan in enumerate(plans, log.latest.number + 1):
        entry = journal._JournalEntry(Revision(1, revision), to_stored(change := plan()), None)
        records.append(msgspec.msgpack.encode(entry))
        buffer.apply(change)
    return bytes([number]) + SEPARATOR.join(records)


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
    "store": (
        read_store,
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
    "snapshot": (read_snapshot, inputs(snapshots.FORMAT, [f.snapshot for f in FIXTURES])),
    "journal": (
        read_journal,
        [*inputs(journal.FORMAT, [f.journal for f in FIXTURES]), *map(reshaping_input, (1, 3))],
    ),
}
