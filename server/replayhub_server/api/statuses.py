"""Errors as HTTP replies."""

from replayhub.protocol.errors import ReplayHubError, encode_error

from ..service.errors import OverloadedError, SnapshotNotFoundError

# Clients see these as their base classes, whose own statuses would say less.
_STATUSES: dict[type[ReplayHubError], int] = {OverloadedError: 429, SnapshotNotFoundError: 404}


def error_reply(error: ReplayHubError) -> tuple[int, bytes]:
    status, body = encode_error(error)
    return _STATUSES.get(type(error), status), body
