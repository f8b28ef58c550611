"""How large a writer's requests may be, which it learns when one is refused."""

import math
from collections.abc import Callable

from ..protocol import messages
from ..protocol.bodies import encode_body
from ..protocol.errors import InvalidRequestError, ReplayHubError, show_bytes


def is_too_large(error: ReplayHubError) -> bool:
    """Whether a proxy or the server refused a request for its size. It has not run."""
    return isinstance(error, InvalidRequestError) and error._status == 413


def _size_of(message: messages.Store) -> int:
    return len(encode_body(message))


class SizeLimit:
    def __init__(self) -> None:
        self._most_bytes = math.inf
        # The items that were too large by themselves, since that was last reported.
        self._dropped, self._why = 0, ""

    def fit(self, rows: int, build: Callable[[int], messages.Store]) -> tuple[int, messages.Store]:
        """The request for as many of the first `rows` as fit, but at least one, and how many."""
        message = build(rows)
        while rows > 1 and self._most_bytes < math.inf:
            if (size := _size_of(message)) <= self._most_bytes:
                break
            rows = max(int(0.95 * rows * self._most_bytes / size), 1)
            message = build(rows)
        return rows, message

    def lower(self, refused: messages.Store) -> None:
        """Half of a size that was refused is never less than half of what would pass."""
        self._most_bytes = min(self._most_bytes, _size_of(refused) // 2)

    def drop(self, refused: messages.Store, error: ReplayHubError) -> None:
        """This request has only one item."""
        self._dropped += 1
        size = show_bytes(_size_of(refused))
        self._why = f"an item cannot be sent, even in a request of its own ({size}): {error}"

    def take_refusal(self) -> InvalidRequestError | None:
        dropped, self._dropped = self._dropped, 0
        if not dropped:
            return None
        which = "that item" if dropped == 1 else f"{dropped} such items"
        return InvalidRequestError(f"{self._why}; the writer dropped {which}")
