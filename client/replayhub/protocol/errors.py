"""The error tree, and its form on the wire.

A message is for people. Code reads an error's class and its fields, which also survive pickling.
"""

import reprlib
from collections.abc import Iterable
from typing import TypeVar

import msgspec

from .interrupts import unless_interrupt

_PROXY_REFUSAL = (
    "a proxy in front of the server refused the request as too large (HTTP 413): raise the "
    "proxy's limit on request bodies, which in nginx is client_max_body_size, 1 MB by default"
)


class ReplayHubError(Exception):
    """The base class of ReplayHub's errors. Import them all from `replayhub`.

    Attributes:
        code: A name for the kind of error, such as `"wait_timeout"`, as the HTTP API reports it.
    """

    code = "internal"
    _status = 500
    # The sequence number of the refused update, if the request carried updates.
    _rider: int | None = None
    # The url of the server that the message names.
    _url: str | None = None
    # For a call that ran out of time: why, without how long it took.
    _reason: str | None = None


class InvalidRequestError(ReplayHubError):
    """The call can never succeed as written. The message names the argument and the rule."""

    code = "invalid_request"
    _status = 400


class SchemaError(InvalidRequestError):
    """The fields, shapes or dtypes do not fit the buffer. The message names the field."""

    code = "schema"


class CannotListenError(InvalidRequestError):
    """A server that is starting cannot have its host and port."""

    code = "cannot_listen"


class BufferNotFoundError(ReplayHubError):
    """The server has no buffer of that name, because it was never created or has been deleted."""

    code = "buffer_not_found"
    _status = 404


class ConflictError(ReplayHubError):
    """The call contradicts what the server holds.

    For example, the buffer to create exists already, or an insert and a sample wait for each other
    in a full queue.
    """

    code = "conflict"
    _status = 409


class UntypedShardError(ConflictError):
    """A shard has no schema. The SDK gives it the buffer's, and tries again."""

    code = "untyped_shard"


class LimitedShardError(ConflictError):
    """A shard has a limiter that the caller did not know of. The SDK asks it, and tries again."""

    code = "limited_shard"


class WaitTimeoutError(ReplayHubError):
    """The items, room or published value that the call waited for did not come in time.

    The message says what was missing. A call to a buffer that times out has not stored or consumed
    any items, so you can repeat it.
    """

    code = "wait_timeout"
    _status = 408
    # What did not come, such as "no sample from 'arm'". Older servers send only a message.
    _lacking: str | None = None


class AuthError(ReplayHubError):
    """The token is missing, wrong or read-only, or the server's certificate is not trusted."""

    code = "auth"
    _status = 401


class MemoryLimitError(ReplayHubError):
    """The buffer or value does not fit under the server's memory limit, `--max-memory`."""

    code = "memory_limit"
    _status = 413


class StorageError(ReplayHubError):
    """The server could not write or read its data folder, for example because the disk is full."""

    code = "storage"
    _status = 507


class FolderInUseError(StorageError):
    """A server that is starting finds another one in its data folder."""

    code = "folder_in_use"


class ServerUnavailableError(ReplayHubError):
    """The server did not answer within the client's timeout.

    The call may or may not have taken effect.
    """

    code = "unavailable"
    _status = 503


_CLASSES: list[type[ReplayHubError]] = [
    SchemaError,
    CannotListenError,
    FolderInUseError,
    UntypedShardError,
    LimitedShardError,
    *ReplayHubError.__subclasses__(),
]
_BY_CODE = {cls.code: cls for cls in _CLASSES}


_Error = TypeVar("_Error", bound=ReplayHubError)


class ErrorDetail(msgspec.Struct, omit_defaults=True):
    code: str
    message: str
    rider: int | None = None
    # The parts of a wait_timeout's message: "<lacking> within <timeout> s: <reason>".
    lacking: str | None = None
    reason: str | None = None


class ErrorReply(msgspec.Struct):
    error: ErrorDetail


def with_status(status: int, error: ReplayHubError) -> ReplayHubError:
    """Give an error a more exact HTTP status than its class has."""
    error._status = status
    return error


def encode_error(error: ReplayHubError) -> tuple[int, bytes]:
    detail = ErrorDetail(error.code, _valid_utf8(str(error)), error._rider)
    if isinstance(error, WaitTimeoutError) and error._lacking is not None:
        detail.lacking, detail.reason = _valid_utf8(error._lacking), _valid_utf8(reason_of(error))
    return error._status, msgspec.json.encode(ErrorReply(detail))


def _valid_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def decode_error(status: int, body: bytes) -> ReplayHubError:
    try:
        detail = msgspec.json.decode(body, type=ErrorReply).error
    except unless_interrupt(msgspec.DecodeError, UnicodeError):
        if status == 413:
            return with_status(413, InvalidRequestError(_PROXY_REFUSAL))
        cls = ServerUnavailableError if status in (502, 503, 504) else ReplayHubError
        return cls(f"the reply is not ReplayHub's: HTTP {status}, {show(body)}")
    error = _BY_CODE.get(detail.code, ReplayHubError)(detail.message)
    error._rider, error._status = detail.rider, status
    if isinstance(error, WaitTimeoutError) and detail.reason is not None:
        error._lacking, error._reason = detail.lacking, detail.reason
    return error


def timed_out(lacking: str, seconds: float, reason: str) -> WaitTimeoutError:
    error = WaitTimeoutError(f"{lacking} within {seconds:g} s: {reason}")
    error._lacking, error._reason = lacking, reason
    return error


def with_subject(reason: str, subject: str = "the buffer") -> str:
    """The reason for a wait, for a place where the "it" that may start it would mean another."""
    return f"{subject}{reason[2:]}" if reason.startswith("it ") else reason


def restate_timeout(error: WaitTimeoutError, seconds: float) -> WaitTimeoutError:
    """The error for a whole wait of `seconds`. The server knows only its last request's part."""
    if error._lacking is None:
        return error
    restated = timed_out(error._lacking, seconds, reason_of(error))
    restated._url = error._url
    return restated


def gave_up(reason: str, seconds: float) -> ServerUnavailableError:
    """The error for a server that was retried for `seconds`."""
    error = ServerUnavailableError(f"{reason} (tried for {seconds:.1f} s)")
    error._reason = reason
    return error


def reason_of(error: ReplayHubError) -> str:
    """Why a call ran out of time. An error that has only a message gives all of that."""
    return str(error) if error._reason is None else error._reason


def naming_server(url: str, error: _Error) -> _Error:
    """Record that the error's message names this server."""
    error._url = url
    return error


def on_shard(url: str, error: _Error) -> _Error:
    """Make the error say which shard's server it came from, unless it does already."""
    if error._url != url:
        suffix = f" (on the shard at {url})"
        error.args, error._url = (f"{error}{suffix}",), url
        if error._reason is not None:
            error._reason += suffix
    return error


class _ShortRepr(reprlib.Repr):
    def repr_instance(self, x: object, level: int) -> str:
        """reprlib's own swallows an interrupt, and an array's `repr` takes long."""
        try:
            text = repr(x)
        except unless_interrupt(Exception):
            return f"<{type(x).__name__}>"
        kept = (self.maxother - 3) // 2
        return text if len(text) <= self.maxother else f"{text[:kept]}...{text[-kept:]}"


_short = _ShortRepr()
_short.maxstring = _short.maxother = 140


def show(value: object) -> str:
    """Quote a user's value for a message: short, with control characters escaped."""
    return _short.repr(value)


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or a few of them."""
    # Here, so that only a program with a mistake pays for the import.
    import difflib

    names = list(known)
    if nearest := difflib.get_close_matches(name[:200], names, n=1):
        return f"; did you mean {show(nearest[0])}?"
    if not names:
        return ""
    return "; there are " + ", ".join(map(show, names[:20])) + (", ..." if names[20:] else "")


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """As in "1 item" and "1,200 items"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def show_bytes(count: float) -> str:
    if count == 1:
        return "1 byte"
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def show_sizes(size: int, limit: int) -> tuple[str, str]:
    """Exact if they are so close that rounding could hide the difference."""
    if abs(size - limit) * 100 < limit:
        return f"{size:,} bytes", f"{limit:,} bytes"
    return show_bytes(size), show_bytes(limit)
