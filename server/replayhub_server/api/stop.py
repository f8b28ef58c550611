"""A request to stop the server, which may come at any moment of the process's life."""

import os
from collections.abc import Callable


class Stop:
    """A server that is starting has nothing to save, so it ends at once."""

    def __init__(self, clean_up: Callable[[], None] = lambda: None) -> None:
        """`clean_up` runs before the process ends at once."""
        self._clean_up = clean_up
        self._deferred = False
        self.requested = False

    def defer(self) -> None:
        """From now on, the server watches `requested`, and stops by itself."""
        self._deferred = True

    def request(self) -> None:
        """For a signal handler or any thread."""
        self.requested = True
        if not self._deferred:
            self._clean_up()
            # An exception could be lost in one of the compiler's callbacks. Files that were being
            # written are as safe as after a crash.
            os._exit(0)
