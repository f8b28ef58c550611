"""What a client is told about any exception."""

import asyncio
import logging

from replayhub.protocol.errors import MemoryLimitError, ReplayHubError, ServerUnavailableError

log = logging.getLogger("replayhub")


def explain(error: BaseException) -> ReplayHubError:
    if isinstance(error, ReplayHubError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return ServerUnavailableError("the server is shutting down")
    if isinstance(error, MemoryError):
        return MemoryLimitError(f"the machine refused the memory for this request: {error}")
    log.error("a request failed", exc_info=error)
    return ReplayHubError(f"the server failed with {type(error).__name__}; its log has the details")
