"""The errors that only the server tells apart, and what a client is told about any exception."""

import asyncio
import logging

from replayhub.protocol.errors import (
    InvalidRequestError,
    MemoryLimitError,
    ReplayHubError,
    ServerUnavailableError,
)

log = logging.getLogger("replayhub")


class ClientLeftError(ServerUnavailableError):
    """Nobody is there to answer."""


class OverloadedError(ServerUnavailableError):
    """Too many requests are waiting."""


class SnapshotNotFoundError(InvalidRequestError):
    """The buffer has no snapshot of that name."""


def explain(error: BaseException) -> ReplayHubError:
    if isinstance(error, ReplayHubError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return ServerUnavailableError("the server is shutting down")
    if isinstance(error, MemoryError):
        return MemoryLimitError(f"the machine refused the memory for this request: {error}")
    log.error("a request failed", exc_info=error)
    return ReplayHubError(f"the server failed with {type(error).__name__}; its log has the details")
