"""Sends any bytes to a real server, which must answer or hang up, and go on working.

An input is up to four requests for one connection, with `<request>` between them. Each is sent
twice, so that the second finds its head known and its sample prepared. Marks stand for what a
mutation could never get right: `<length>` is the body's length, `<key>` is the next request key,
`<id 000>` is an int64 id, and `<serial>` is the first serial of the last draft that was opened.
What follows `<pause>` is sent in a later write.
"""

import contextlib
import http.client
import itertools
import json
import re
import socket
import time
from urllib.parse import unquote

import msgspec
import numpy as np

from crash_workloads import FRAMES, SCHEMA, as_sent, columns_of
from replayhub import Field, MemoryLimitError
from replayhub._options import add_field_request
from replayhub.protocol import copying as c
from replayhub.protocol import messages as m
from replayhub.protocol import rollouts as r
from replayhub.protocol.data.arrays import Array, pack
from replayhub.protocol.data.frames import Coder, Stacking, Stacks
from replayhub.protocol.data.leaves import pack_values
from replayhub.protocol.data.schema import Schema, item_values
from replayhub.protocol.data.tree import flatten_item
from replayhub.protocol.data.values import Value, to_values

MAX_MEMORY = "128MiB"
_INPUTS_PER_STOCK = 50
_ID = re.compile(rb"<id (\d{3})>")
_BUFFER = re.compile(rb"/v1/buffers/(\w+)")


def goal_steps(count):
    x = np.arange(count, dtype=np.float32)[:, None]
    return {
        "obs": {"achieved_goal": x, "desired_goal": x * 0},
        "next_obs": {"achieved_goal": x + 1, "desired_goal": x * 0},
        "reward": x[:, 0],
        "terminated": np.arange(count) == count - 1,
    }


ROLLOUT = {
    "key": Field("int64"),
    "chat": Field("json"),
    "tokens": Field("int32", (None,)),
    "reward": Field("float32", late=True),
}


def rollout_rows(count):
    return {
        "key": [n // 2 for n in range(count)],
        "chat": [[{"text": 'a"[', "score": 1e100}, None]] * count,
        "tokens": [[7] * (n % 3) for n in range(count)],
    }


class Requests:
    """`server` has a `port`, a `log` and a `client()`. A reply gets `patience` seconds to come."""

    def __init__(self, server, patience):
        self._server, self._client, self.patience = server, server.client(), patience
        self._inputs, self._keys = itertools.count(), itertools.count(1)
        self._ids, self._serial, self._drafts = {}, 0, set()

    def __call__(self, data):
        """Returns the replies' statuses."""
        if next(self._inputs) % _INPUTS_PER_STOCK == 0:
            self.restock()
        statuses = []
        with (
            socket.create_connection(("127.0.0.1", self._server.port)) as connection,
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(self.patience)
            for request in data.split(b"<request>")[:4]:
                for _ in range(2):
                    status, body = _exchange(connection, self._fill_in(request))
                    statuses.append(status)
                    with contextlib.suppress(msgspec.DecodeError):
                        self._serial = msgspec.msgpack.decode(body, type=c.Draft).first_serial
                        target = unquote(request.split(maxsplit=2)[1].partition(b"?")[0])
                        self._drafts.add(target.split("/")[-2])
        log = self._server.log
        assert "Traceback" not in log, log[log.index("Traceback") :]
        assert 500 not in statuses, log[-2000:]
        return statuses

    def _fill_in(self, request):
        named = _BUFFER.search(request)
        ids = self._ids.get(named and named[1], self._ids[b"goals"])
        request = _ID.sub(lambda match: ids[int(match[1]) % len(ids)].tobytes(), request)
        request = request.replace(b"<key>", b"fuzz:%d" % next(self._keys))
        request = request.replace(b"<serial>", self._serial.to_bytes(8, "little"))
        body = request.partition(b"\r\n\r\n")[2].replace(b"<pause>", b"")
        return request.replace(b"<length>", b"%d" % len(body))

    def restock(self):
        """Check that whatever was accepted can be read, and start again from known buffers."""
        client = self._client
        # No list shows a draft, which holds its memory until a buffer takes its name.
        for name in self._drafts - {info.name for info in client.buffers()}:
            with contextlib.suppress(MemoryLimitError):
                client.create_buffer(name, capacity=1)
        self._drafts.clear()
        for info in client.buffers():
            if info.name.encode() in self._ids and info.size < 1000:
                buffer = client.buffer(info.name)
                assert buffer.get(buffer.ids()).stale == 0
            client.delete_buffer(info.name)
        goals = client.create_buffer("goals", kind="prioritized", capacity=200, seed=0)
        goals.add_episode(goal_steps(20))
        film = client.create_buffer(
            "film", capacity=200, schema=SCHEMA, frames=FRAMES, durability="journal", seed=0
        )
        # Enough frames for the server to learn a base, and to keep the later ones as patches.
        for first in (0, 40):
            film.add_episode(as_sent(columns_of(np.arange(first, first + 40))))
        queue = client.create_buffer("queue", kind="queue", capacity=200)
        queue.extend({"x": np.arange(100)})
        rollouts = client.create_buffer(
            "rollouts", kind="queue", capacity=200, group_by="key", group_size=2, schema=ROLLOUT
        )
        rollouts.extend({**rollout_rows(40), "reward": np.arange(40)})
        rollouts.extend(rollout_rows(6))
        client.create_buffer("empty", capacity=20, max_bytes=5000)
        client.publish("weights", {"w": np.ones(3)})
        self._ids = {
            buffer.name.encode(): buffer.ids()[::-1] for buffer in (goals, film, queue, rollouts)
        }


def _exchange(connection, request):
    first, *rest = request.split(b"<pause>", 3)
    connection.sendall(first)
    for part in rest:
        time.sleep(0.001)
        connection.sendall(part)
    with http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, reply.read()


def _request(target, body=b"", method="POST"):
    """With its headers in the SDK's order."""
    kind = m.JSON if isinstance(body, bytes) else m.MSGPACK
    head = (
        f"{method} {target} HTTP/1.1\r\nhost: localhost\r\ncontent-type: {kind}\r\n"
        f"{m.SENDER_HEADER}: fuzzer\r\n{m.KEY_HEADER}: <key>\r\n{m.REVISION_HEADER}: 1:2\r\n"
        "content-length: <length>\r\n\r\n"
    )
    return head.encode() + (body if isinstance(body, bytes) else msgspec.msgpack.encode(body))


def _call(name, verb, body=b""):
    return _request(f"/v1/buffers/{name}/{verb}?timeout=0", body)


def _ids(*places):
    return Array("int64", (len(places),), memoryview(b"".join(b"<id %03d>" % p for p in places)))


def _tree(columns):
    return pack_values(to_values(flatten_item(columns)))


def _film(*names):
    """Two steps of these fields, with their frames coded as the SDK does it."""
    columns = as_sent(columns_of(np.arange(80, 82)))
    values = to_values({(name,): columns[name] for name in names})
    if "obs" in names:
        stacking = Stacking("uint8", (2, 16, 16), 0)
        coded = Coder().code(columns["obs"], stacking)
        values["obs",] = Value(Stacks.of(stacking, (2,), coded, {}), "array")
    return pack_values(values)


def _rollout_seeds():
    def calls(*pairs):
        return b"<request>".join(_call("rollouts", verb, body) for verb, body in pairs)

    rows = {**rollout_rows(2), "reward": [0, 1]}
    leaves = pack_values(item_values(rows, Schema.from_tree(ROLLOUT), 1))
    store = m.Store(leaves, partial=True, missing=_tree({"reward": [True, False]}), any_order=True)
    scores = m.Update(_ids(0, 1), _tree({"reward": [1.0, 2.0]}))
    step = r.TakeStep(1, 4, 1, 2, "tokens", 3)
    # With a fixed key, its second sending is a retry, and not an ack of a lease that has ended.
    ack = calls(("ack", r.Ack("c"))).replace(b"<key>", b"acker:1")
    options = {"capacity": 9, "group_by": "key", "group_size": 3, "group_timeout": 0.01}
    options |= {"drop_if_equal": "version", "min_version": 1, "max_deliveries": 1}
    return [
        calls(("store", store), ("store", json.dumps({"items": rows}).encode())),
        calls(
            ("take", r.Take(2, name="a")), ("renew", r.Renew(["a"])), ("release", r.Release("a"))
        ),
        calls(("take", r.Take(2, missing="reward", partial=True, name="b")), ("update", scores)),
        calls(("take-step", step), ("commit-step", r.CommitStep(1)), ("dropped", r.ListDrops(0))),
        calls(("take", r.Take(1, lease=5.0, name="c", as_sample=True))) + b"<request>" + ack,
        calls(
            ("take-step", r.TakeStep(2, 1)),
            ("take", r.Take(1, lease=0.01)),
            ("snapshot", b""),
            ("restore", b""),
        ),
        calls(("sample", m.Sample(1)), ("delete", m.Delete(_ids(2))), ("epoch", b"")),
        _call("queue", "take-standing", r.Take(2, partial=True)),
        b"<request>".join(
            [
                _request("/v1/buffers/groups?exist_ok=true", json.dumps(options).encode(), "PUT"),
                _call("groups", "store", b'{"items": {"key": [1, 2, 1], "version": [0, 1, 2]}}'),
                _request("/v1/buffers/groups", b'{"min_version": 2, "group_timeout": 5}', "PATCH"),
            ]
        ),
    ]


def _copying_seeds():
    def calls(name, *pairs):
        return b"<request>".join(_call(name, verb, body) for verb, body in pairs)

    serial = Array("int64", (1,), memoryview(b"<serial>"))
    steps = pack(np.zeros(1, np.int64)), pack(np.ones(1, np.int32)), pack(np.array([3], np.uint8))
    system = {"times_sampled": pack(np.ones(1, np.int64))}
    entries = c.Entries(serial, pack(np.ones(1)), *steps, system, _tree({"reward": [True]}))
    schema = Schema.from_tree(ROLLOUT)
    leaves = pack_values(item_values({**rollout_rows(1), "reward": [0]}, schema, 1))
    options = json.dumps({"capacity": 9, "group_by": "key", "group_size": 2})
    return [
        calls(
            "film",
            ("open-instant", c.OpenInstant("a", True, 4096)),
            ("update", m.Update(_ids(0, 1), _film("obs", "note"))),
            ("read-instant", c.ReadInstant("a", 1)),
            ("close-instant", c.Keyed("a")),
        ),
        calls(
            "rollouts",
            ("open-instant", b'{"key": "b"}'),
            ("renew-instant", c.Keyed("b")),
            ("read-instant", b'{"key": "b", "page": 0}'),
            ("close-instant", c.Keyed("b")),
        ),
        calls(
            "copy",
            ("open-draft", c.OpenDraft("c", options, 1, schema.specs())),
            ("fill-draft", c.FillDraft("c", 0, leaves, entries)),
            ("seal-draft", c.SealDraft("c", 1, 5)),
            ("publish-draft", c.Keyed("c")),
        ),
        calls(
            "draft",
            ("open-draft", c.OpenDraft("d", '{"capacity": 2}', 2)),
            ("renew-draft", c.Keyed("d")),
            ("discard-draft", c.Keyed("d")),
        ),
    ]


def _reshaping_seeds():
    def resize(name, capacity):
        return _request(f"/v1/buffers/{name}", b'{"capacity": %d}' % capacity, "PATCH")

    def add(name, field, default):
        return _call(name, "add-field", add_field_request("obs2.new", field, default))

    named = [_call("film", v, b'{"name": "../a"}') for v in ("snapshot", "restore")]
    sequences = [
        [named[0], add("film", Field("str"), "text"), resize("film", 30), named[1]],
        [add("goals", Field("int8", (2, 3)), [1, 2, 3]), _call("goals", "added-fields")],
        [add("rollouts", Field("json"), {"a": [1]}), resize("rollouts", 100)],
        [
            _call(
                "queue",
                "add-field",
                b'{"name": "y", "dtype": "int8", "shape": [null], "default": [1]}',
            ),
            _call("queue", "store", b'{"items": {"x": [1], "y": [[]]}, "missing": {"y": [true]}}'),
            _call("queue", "snapshot", m.TakeSnapshot(name="a")),
            _call("queue", "delete-snapshot", m.DeleteSnapshot("a", missing_ok=True)),
        ],
    ]
    return [b"<request>".join(sequence) for sequence in sequences]


def _seeds():
    priorities = m.UpdatePriorities(_ids(0, 1), pack(np.array([1.5, 2])))
    update = m.Update(_ids(0, 1), _tree({"reward": np.ones(2, np.float32)}))
    riders = (m.Rider("rider", 1, priorities), m.Rider("rider", 2, None, update))
    cursors = m.Cursors(_ids(0), pack(np.array([3])), pack(np.zeros(1)))
    streams = m.Streams(cursors, pack(np.zeros(2, np.int64)), pack(np.array([False, True])))
    store = _call("goals", "store", m.Store(_tree(goal_steps(2)), [1.0, 2.0], streams=streams))
    windows = {"sequence_length": 3, "pad": True, "n_step": 2, "gamma": 0.5}
    schema = Schema.from_specs([m.FieldSpec(("x",), "int32", (None, 2))]).specs()
    size = b"POST /v1/buffers/goals/size HTTP/1.1\r\nhost: localhost\r\n"
    return [
        store,
        store[:-20] + b"<pause>" + store[-20:],
        store[:30] + b"<pause>" + store[30:],
        _call("goals", "store", m.Store(_tree(goal_steps(3)), episode=True)),
        _call("film", "store", m.Store(_film(*SCHEMA))),
        _call("queue", "store", m.Store(_tree({"x": np.arange(3)}), partial=True)),
        _call("empty", "store", b'{"items": {"a": {"b": [[1, 2.5], [3]]}, "t": ["", "x"]}}'),
        _call("empty", "schema", m.ProposeSchema(schema)),
        _call("goals", "sample", m.Sample(4, 0.5, False, "buffer", ["reward"], riders)),
        _call("goals", "sample", m.Sample(4, hindsight=m.HindsightOptions("final", 0.5, True))),
        _call("goals", "sample", m.Sample(2, whole_episodes=True)),
        _call("goals", "sample", b'{"n": 2, "sequence_length": 2, "first_only": ["obs"]}'),
        _call("goals", "sample", b'{"n": 2, "sequence_length": 2, "burn_in": 3}'),
        _call("goals", "sample", b'{"n": 2, "offsets": {"obs": [-1, 9]}, "pad_mode": "zero"}'),
        _call("goals", "epoch", b'{"sequence_length": 2, "stride": 2}'),
        _call("film", "sample", m.Sample(2, coded_frames="patches", stride=2, **windows)),
        _call("film", "sample", m.Sample(2, coded_frames=True)),
        _call("queue", "sample", m.Sample(2)),
        _call("goals", "standing", m.Sample(2, replace=False, race=5)),
        _call("goals", "update-priorities", priorities),
        _call("goals", "ride", m.Ride(riders)),
        _call("film", "update", m.Update(_ids(0, 1), _film("obs", "note")))
        + b"<request>"
        + _call("film", "get", m.Get(_ids(0, 1, 70), ["obs"], "patches")),
        _call("film", "delete", m.Delete(_ids(5, 6))),
        _call("goals", "get-episodes", m.Get(_ids(19))),
        _call("goals", "walk", m.Walk(5, 1, 2**50)),
        b"<request>".join(_call("film", verb) for verb in ("ids", "epoch", "episode-starts")),
        b"<request>".join(_call("queue", v) for v in ("snapshot", "clear", "snapshots", "restore")),
        _request("/v1/published/weights/publish", m.Publish(_tree({"w": np.ones(2)}))),
        _request("/v1/published/weights/fetch?timeout=0", m.Fetch(1)),
        _request("/v1/buffers/new?exist_ok=true", b'{"kind": "fifo", "capacity": 5}', "PUT"),
        _request("/v1/buffers/goals", b'{"alpha": 0.5, "min_size": 2}', "PATCH"),
        _request("/v1/buffers/film", method="GET"),
        _request("/v1/channels/fuzz", method="GET"),
        _request("/metrics", method="GET"),
        size + b"transfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n",
        size + b"expect: 100-continue\r\ncontent-length: <length>\r\n\r\n<pause>{}",
        size + b"connection: Upgrade\r\nupgrade: h2c\r\ncontent-length: <length>\r\n\r\n{}",
    ]


# Valid inputs, for mutations to start from.
SEEDS = _seeds() + _rollout_seeds() + _copying_seeds() + _reshaping_seeds()
