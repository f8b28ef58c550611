"""Which waits the status line tells of, on a clock that the test moves."""

import types

import pytest

from replayhub_server.service import waiting
from replayhub_server.service.attempts import IN_JOB, IN_LINE, NEEDS_JOB, Blocked
from replayhub_server.service.buffers import waits
from replayhub_server.service.context import Context

EMPTY = Blocked("it is empty")
_QUEUES = ("samples", "shard_waits", "steps", "late", "stores", "shard_stores")


class Scene:
    def __init__(self):
        self.now = 1000.0
        self.queue = waiting.WaitQueue("no sample")
        queues = {name: waiting.WaitQueue("") for name in _QUEUES} | {"samples": self.queue}
        self._service = types.SimpleNamespace(loaded=None, **queues)

    def ask(self, blocked=EMPTY, sender="a", **more):
        context = Context(sender=sender, **more)
        waiter = waiting.Waiter(context, None, None, "", blocked, 60, None, sender, self.now)
        self.queue.add(waiter)
        return waiter

    def wait(self, seconds, *, served=True, **more):
        waiter = self.ask(**more)
        self.now += seconds
        self.queue.remove(waiter, served=served)

    def said(self):
        return "; ".join(waits.who_waits(self._service))


@pytest.fixture
def scene(monkeypatch):
    scene = Scene()
    for module in (waiting, waits):
        monkeypatch.setattr(module, "clock", lambda: scene.now)
    return scene


def test_a_wait_of_a_millisecond_is_not_told_of(scene):
    scene.ask()
    scene.now += 0.001
    assert scene.said() == ""
    scene.now += 5
    assert scene.said() == "the learner at a has waited 5 s for a batch, as the buffer is empty"


@pytest.mark.parametrize(("waiting_ms", "told"), [(9, True), (1, False)])
def test_short_waits_are_told_of_while_they_take_most_of_the_time(scene, waiting_ms, told):
    for _ in range(500):
        scene.wait(waiting_ms / 1000)
        scene.now += (10 - waiting_ms) / 1000
    assert scene.said() == told * (
        "most of the time a learner is waiting briefly for a batch, last the one at a, as the "
        "buffer is empty"
    )
    scene.now += 1
    assert scene.said() == ""


@pytest.mark.parametrize("blocked", [IN_JOB, IN_LINE, NEEDS_JOB])
def test_a_call_that_the_server_works_on_is_no_wait(scene, blocked):
    scene.ask(blocked)
    scene.now += 5
    assert scene.said() == ""


def test_those_in_line_behind_a_large_call_are_told_so(scene):
    scene.queue.ordered = lambda: True
    scene.ask(IN_JOB)
    scene.ask(IN_LINE, sender="b")
    scene.now += 5
    assert scene.said() == (
        "the learner at b has waited 5 s for a batch, as the buffer is busy with a large call"
    )


@pytest.mark.parametrize(
    ("earlier", "pause", "later", "seconds"),
    [
        ({"served": False}, 1, {}, 34),
        ({"served": False}, 10, {}, 3),
        ({"served": True}, 1, {}, 3),
        ({"served": False}, 1, {"sender": "b"}, 3),
        ({"served": False, "ahead": 2}, 1, {}, 3),
        ({"served": False, "shard": b"s"}, 1, {"shard": b"s"}, 3),
        ({"served": False, "stored_after": 7}, 1, {"shard": b"s", "stored_after": 7}, 34),
        ({"served": False, "stored_after": 7}, 1, {"shard": b"s", "stored_after": 8}, 3),
        ({"served": True}, 1, {"waited": 50}, 53),
    ],
)
def test_a_wait_goes_on_only_if_its_caller_got_nothing(scene, earlier, pause, later, seconds):
    scene.wait(30, **earlier)
    scene.now += pause
    scene.ask(**later)
    scene.now += 3
    assert f" has waited {seconds} s " in scene.said()


def test_the_wait_of_a_learner_that_prefetches_starts_when_it_asks(scene):
    scene.ask(ahead=2)
    scene.ask(ahead=2)
    scene.now += 30
    assert "has been trying for 30 s to prefetch a batch, but the buffer is empty" in scene.said()
    scene.ask(ahead=2)
    scene.now += 3
    assert scene.said() == "the learner at a has waited 3 s for a batch, as the buffer is empty"


def test_senders_that_gave_up_are_forgotten(scene):
    for number in range(100):
        scene.wait(1.5, served=False, sender=str(number))
    assert list(scene.queue.ended.unserved) == ["98", "99"]
