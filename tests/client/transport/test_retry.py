"""The retry rules, driven by hand: no socket, and the time is whatever the test says."""

import math

import pytest

from replayhub import ConflictError, ReplayHubError, ServerUnavailableError, WaitTimeoutError
from replayhub._transport.origin import Origin
from replayhub._transport.requests import PreparedRequest
from replayhub._transport.retry import RETRIED, RetryPolicy, RetryState
from replayhub._transport.revisions import RevisionTracker
from replayhub._transport.waiting import BLOCKING
from replayhub.protocol.errors import encode_error, reason_of, timed_out
from replayhub.protocol.messages import Empty

URL = "http://server"
START = Origin(URL, None, True, BLOCKING).start_head
REFUSED = ConnectionError("refused")


def policy(timeout=60, **options):
    return RetryPolicy(URL, timeout, **{"jitter": lambda low, high: high, **options})


def begun(shared=None, wait=None, waited=0):
    """A request that was begun at time 100."""
    state = RetryState(shared or policy(), RevisionTracker(), "c", "host/1")
    state.begin(PreparedRequest("/x", Empty, wait=wait, buffer="b"), 100, waited)
    state.await_reply(100)
    return state


def headers(state):
    return dict(line.split(": ") for line in state.head(START, 100).decode().splitlines()[1:-1])


def answer(state, error):
    status, body = encode_error(error)
    state.on_reply(status, {}, memoryview(body))


def test_a_retry_keeps_its_number_and_the_next_request_gets_a_new_one():
    state = begun()
    assert headers(state) == {
        "host": "server",
        "content-length": "0",
        "content-type": "application/msgpack",
        "replayhub-key": "c:1",
        "replayhub-sender": "host/1",
        "user-agent": "replayhub",
    }
    state.on_failure(REFUSED, 101, None)
    assert headers(state)["replayhub-key"] == "c:1"
    state.begin(state.request, 102)
    assert headers(state)["replayhub-key"] == "c:2"


def test_what_changes_from_call_to_call_comes_last():
    state = begun()
    state.request.headers = "replayhub-shard: g:0\r\n"
    state.on_reply(200, {b"replayhub-mark": b"boot:7"}, memoryview(b""))
    assert list(headers(state)) == [
        *("host", "user-agent", "content-type", "replayhub-sender", "replayhub-shard"),
        *("replayhub-key", "replayhub-mark", "content-length"),
    ]


def test_calls_of_one_kind_begin_with_the_same_bytes_and_other_kinds_with_their_own():
    state, starts = begun(), []
    kinds = [PreparedRequest(f"/{n % 20}", Empty, wait=0.1 * (n // 20)) for n in range(40)]
    for number, request in enumerate(kinds * 2):
        state.begin(request, now := 1e6 / 3 + number / 7)
        starts.append(state.head(START, now).partition(b"replayhub-key")[0])
    assert starts[:40] == starts[40:]
    assert [start.split()[1] for start in starts[:40]] == [
        b"/%d?timeout=0.%d00000" % (n % 20, n // 20) for n in range(40)
    ]


def test_requests_carry_the_newest_acknowledged_revision():
    state = begun()
    for revision in (b"boot:7", b"boot:5"):
        state.on_reply(200, {b"replayhub-mark": revision}, memoryview(b""))
    assert headers(state)["replayhub-mark"] == "boot:7"


@pytest.mark.parametrize(
    ("wait", "waited", "now", "target"),
    [
        (None, 0, 100, "/x"),
        (10, 0, 100, "/x?timeout=10.000000"),
        (10, 3, 102.5, "/x?timeout=4.500000"),
        (10, 0, 200, "/x?timeout=0.000000"),
        (math.inf, 3, 200, "/x?timeout=inf"),
    ],
)
def test_an_attempt_asks_for_what_is_left_of_the_wait(wait, waited, now, target):
    assert begun(wait=wait, waited=waited).head(START, now).split()[1].decode() == target


def test_pauses_start_at_nothing_and_double_up_to_a_second():
    state = begun()
    pauses = [state.on_failure(REFUSED, 100, None) for _ in range(9)]
    assert pauses == [0, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1, 1]


def test_jitter_shortens_a_pause_by_at_most_half():
    state = begun(policy(jitter=lambda low, high: low))
    assert [state.on_failure(REFUSED, 100, None) for _ in range(3)] == [0, 0.01, 0.02]


def test_retries_end_at_the_timeout_counted_from_the_first_failure():
    state = begun(policy(timeout=5))
    state.on_failure(REFUSED, 130, None)
    assert state.on_failure(REFUSED, 134.99, None) == pytest.approx(0.01)
    with pytest.raises(ServerUnavailableError, match=r"refused \(tried for 5.0 s\)") as caught:
        state.on_failure(REFUSED, 135, None)
    assert reason_of(caught.value) == f"no answer from {URL}: refused"


def test_even_a_limit_of_zero_allows_one_retry():
    state = begun()
    assert state.on_failure(REFUSED, 100, 0) == 0
    with pytest.raises(ServerUnavailableError):
        state.on_failure(REFUSED, 100, 0)


def test_silence_counts_from_when_the_server_was_last_heard():
    state = begun(policy(timeout=5))
    state.on_failure(REFUSED, 100, None)
    state.on_progress("it is empty", 104)
    assert state.failure is None
    assert state.on_failure(TimeoutError("no reply came"), 108, None) == 0
    with pytest.raises(ServerUnavailableError, match=r"tried for 6\.0 s"):
        state.on_failure(TimeoutError("no reply came"), 110, None)


def test_nothing_is_retried_once_the_server_is_known_to_be_gone_or_the_caller_aborts():
    with pytest.raises(ServerUnavailableError, match=r"^it was stopped$"):
        begun(policy(why_gone=lambda: "it was stopped")).on_failure(REFUSED, 100, None)
    with pytest.raises(ServerUnavailableError, match="refused"):
        begun().on_failure(REFUSED, 100, None, aborted=True)


@pytest.mark.parametrize(
    ("status", "retried", "unknown"),
    [
        (502, True, True),
        (503, True, True),
        (504, True, True),
        (429, False, True),
        (500, False, False),
    ],
)
def test_a_proxys_status_says_whether_to_retry_and_whether_the_request_may_have_run(
    status, retried, unknown
):
    state = begun()
    state.may_have_arrived = True
    with pytest.raises(ReplayHubError) as caught:
        state.on_reply(status, {}, memoryview(b"<html>"))
    assert (isinstance(caught.value, RETRIED), state.outcome_unknown) == (retried, unknown)


def test_the_outcome_is_unknown_from_the_first_byte_until_the_servers_answer():
    state = begun()
    state.on_failure(REFUSED, 100, None)
    assert not state.outcome_unknown
    state.may_have_arrived = True
    assert state.outcome_unknown
    with pytest.raises(ConflictError):
        answer(state, ConflictError("no"))
    assert not state.outcome_unknown


def test_a_timeout_states_the_whole_wait_and_not_the_last_attempts():
    with pytest.raises(WaitTimeoutError, match=r"^no sample within 10 s: it is empty$"):
        answer(begun(wait=10), timed_out("no sample", 2.5, "it is empty"))


def test_a_wait_is_logged_after_ten_seconds_and_then_once_a_minute(caplog):
    state = begun()
    for now in (109, 110, 169, 170, 171):
        state.on_progress(f"at {now}", now)
    assert caplog.messages == ["waiting: at 110", "waiting: at 170"]


def test_calls_that_wait_alike_are_logged_once(caplog):
    shared = policy()
    for number, state in enumerate([begun(shared), begun(shared)]):
        state.on_progress(f"call {number}", 110 + number)
    assert caplog.messages == ["waiting: call 0"]


def test_an_outage_is_logged_after_two_seconds_once_a_minute_for_all_channels(caplog):
    shared = policy(timeout=600)
    states = begun(shared), begun(shared)
    for now in (100, 101, 103, 150, 164):
        for state in states:
            state.on_failure(ConnectionError(f"at {now}"), now, None)
    assert caplog.messages == [
        f"no answer from {URL}: at {now}; retrying for up to 600 s" for now in (103, 164)
    ]
