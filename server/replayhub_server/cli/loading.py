"""Importing the server, which is most of the time that a start takes."""

import contextlib
import gc
import logging
from collections.abc import Iterator
from typing import Any

_NOTICE = (
    "still starting: compiling the server's kernels, which can take half a minute; "
    "they are not in Numba's cache yet"
)


@contextlib.contextmanager
def importing_the_server() -> Iterator[None]:
    # Each collection would walk all that was imported so far, and free next to nothing.
    gc.disable()
    try:
        with _explaining_compilation():
            yield
    finally:
        if not gc.isenabled():
            gc.freeze()
        gc.enable()


def _explaining_compilation() -> contextlib.AbstractContextManager[object]:
    # Here, so that the other commands do not wait for Numba.
    from numba.core import event

    class Notice(event.Listener):  # type: ignore[misc]
        given = False

        def on_start(self, _: Any) -> None:
            if not self.given:
                self.given = True
                # Unlike importing, compiling makes much garbage.
                gc.enable()
                logging.getLogger("replayhub").warning(_NOTICE)

        def on_end(self, _: Any) -> None:
            pass

    # Numba sends this event only for a function that it does not find in its cache.
    return event.install_listener("numba:compile", Notice())  # type: ignore[no-any-return]
