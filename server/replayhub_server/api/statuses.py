"""Errors as HTTP replies."""

from collections.abc import Iterable

from replayhub.protocol.errors import InvalidRequestError, ReplayHubError, encode_error, show

from ..service.errors import OverloadedError, SnapshotNotFoundError


class WrongMethodError(InvalidRequestError):
    """The path exists, but takes other methods."""

    def __init__(self, path: str, allowed: Iterable[str]) -> None:
        self.allowed = ", ".join("GET, HEAD" if method == "GET" else method for method in allowed)
        super().__init__(f"{show(path)} takes {self.allowed}")


# Clients see these as their base classes, whose own statuses would say less.
_STATUSES: dict[type[ReplayHubError], int] = {
    OverloadedError: 429,
    SnapshotNotFoundError: 404,
    WrongMethodError: 405,
}


def error_reply(error: ReplayHubError) -> tuple[int, bytes]:
    status, body = encode_error(error)
    return _STATUSES.get(type(error), status), body


def error_headers(status: int, error: ReplayHubError) -> bytes:
    if isinstance(error, WrongMethodError):
        return b"allow: %b\r\n" % error.allowed.encode()
    return b"www-authenticate: Bearer\r\n" if status == 401 else b""
