import json
import pickle

from replayhub import AuthError, WaitTimeoutError
from replayhub.protocol.errors import (
    decode_error,
    encode_error,
    gave_up,
    naming_server,
    on_shard,
    reason_of,
    restate_timeout,
    timed_out,
)

URL = "http://127.0.0.1:80"


def test_a_wait_timeout_has_its_parts_on_the_wire():
    status, body = encode_error(timed_out("no sample from 'b'", 0.5, "it is empty"))
    assert status == 408
    assert json.loads(body)["error"] == {
        "code": "wait_timeout",
        "message": "no sample from 'b' within 0.5 s: it is empty",
        "lacking": "no sample from 'b'",
        "reason": "it is empty",
    }


def test_a_timeout_is_restated_whatever_words_its_parts_hold():
    error = decode_error(*encode_error(timed_out("nothing within reach", 0.5, "for 3 s: none")))
    assert str(restate_timeout(error, 60)) == "nothing within reach within 60 s: for 3 s: none"


def test_an_older_servers_message_is_shown_unchanged():
    message = "no sample from 'b' within 0.5 s: it is empty"
    body = json.dumps({"error": {"code": "wait_timeout", "message": message}}).encode()
    error = restate_timeout(decode_error(408, body), 60)
    assert (type(error), str(error), reason_of(error)) == (WaitTimeoutError, message, message)


def test_a_shard_is_named_once_also_after_restating_and_pickling():
    error = pickle.loads(pickle.dumps(on_shard(URL, timed_out("no room", 0.1, "it is full"))))
    assert str(on_shard(URL, restate_timeout(error, 5))) == (
        f"no room within 5 s: it is full (on the shard at {URL})"
    )


def test_only_the_field_says_whether_a_message_names_its_server():
    assert str(on_shard(URL, naming_server(URL, AuthError("not trusted")))) == "not trusted"
    # The other url starts with this one.
    assert str(on_shard(URL, AuthError(f"see {URL}00"))) == f"see {URL}00 (on the shard at {URL})"


def test_the_reason_for_giving_up_leaves_out_the_time():
    error = pickle.loads(pickle.dumps(gave_up("refused (tried for ages)", 2)))
    assert str(error) == "refused (tried for ages) (tried for 2.0 s)"
    assert reason_of(error) == "refused (tried for ages)"
