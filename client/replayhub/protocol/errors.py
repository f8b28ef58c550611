"""The error tree, and its form on the wire."""

import difflib
import reprlib
from collections.abc import Iterable

import msgspec


class ReplayHubError(Exception):
    """The root of every error that ReplayHub raises."""

    code = "internal"
    _status = 500
    # Which of the updates that rode on a sample request was refused.
    _rider: int | None = None


class InvalidRequestError(ReplayHubError):
    """The call can never succeed as written."""

    code = "invalid_request"
    _status = 400


class SchemaError(InvalidRequestError):
    """An item does not fit the buffer's fields, shapes or dtypes."""

    code = "schema"


class BufferNotFoundError(ReplayHubError):
    """No buffer has that name."""

    code = "buffer_not_found"
    _status = 404


class ConflictError(ReplayHubError):
    """The call contradicts what the server holds."""

    code = "conflict"
    _status = 409


class UntypedShardError(ConflictError):
    """A shard has no schema. The SDK gives it the buffer's, and tries again."""

    code = "untyped_shard"


class WaitTimeoutError(ReplayHubError):
    """The data or room that the call waited for did not come in time."""

    code = "wait_timeout"
    _status = 408


class AuthError(ReplayHubError):
    """The token is missing, wrong or read-only, or the server's certificate is not trusted."""

    code = "auth"
    _status = 401


class MemoryLimitError(ReplayHubError):
    """The buffer or value does not fit under the server's memory limit."""

    code = "memory_limit"
    _status = 413


class StorageError(ReplayHubError):
    """The server could not write or read its data folder."""

    code = "storage"
    _status = 507


class ServerUnavailableError(ReplayHubError):
    """The server could not be reached within the client's timeout."""

    code = "unavailable"
    _status = 503


_CLASSES: list[type[ReplayHubError]] = [
    SchemaError,
    UntypedShardError,
    *ReplayHubError.__subclasses__(),
]
_BY_CODE = {cls.code: cls for cls in _CLASSES}


class ErrorDetail(msgspec.Struct, omit_defaults=True):
    code: str
    message: str
    rider: int | None = None


class ErrorReply(msgspec.Struct):
    error: ErrorDetail


def with_status(status: int, error: ReplayHubError) -> ReplayHubError:
    """Give an error a more exact HTTP status than its class has."""
    error._status = status
    return error


def encode_error(error: ReplayHubError) -> tuple[int, bytes]:
    message = str(error).encode(errors="backslashreplace").decode()
    detail = ErrorDetail(error.code, message, error._rider)
    return error._status, msgspec.json.encode(ErrorReply(detail))


def decode_error(status: int, body: bytes) -> ReplayHubError:
    try:
        detail = msgspec.json.decode(body, type=ErrorReply).error
    except (msgspec.DecodeError, UnicodeError):
        cls = ServerUnavailableError if status in (502, 503, 504) else ReplayHubError
        return cls(f"the reply is not ReplayHub's: HTTP {status}, {show(body)}")
    error = _BY_CODE.get(detail.code, ReplayHubError)(detail.message)
    error._rider = detail.rider
    return error


def timed_out(lacking: str, seconds: float, reason: str) -> WaitTimeoutError:
    return WaitTimeoutError(f"{lacking} within {seconds:g} s: {reason}")


def restate_timeout(error: WaitTimeoutError, seconds: float) -> WaitTimeoutError:
    """The server knows only the last part of a wait that took several requests."""
    lacking, _, rest = str(error).partition(" within ")
    return timed_out(lacking, seconds, rest.partition(" s: ")[2]) if rest else error


_short = reprlib.Repr()
_short.maxstring = _short.maxother = 140


def show(value: object) -> str:
    """Quote a user's value for a message: short, with control characters escaped."""
    return _short.repr(value)


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or a few of them."""
    names = list(known)
    if nearest := difflib.get_close_matches(name[:200], names, n=1):
        return f"; did you mean {show(nearest[0])}?"
    if not names:
        return ""
    return "; there are " + ", ".join(map(show, names[:20])) + (", ..." if names[20:] else "")


def show_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"
