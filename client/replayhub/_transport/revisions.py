"""Notices when a server restart has taken back changes that it had acknowledged."""

import logging

from ..protocol.messages import LOST_HEADER, REVISION_HEADER

log = logging.getLogger("replayhub")

_REVISION, _LOST = REVISION_HEADER.encode(), LOST_HEADER.encode()


class RevisionTracker:
    """The newest change acknowledged by each buffer. The server checks it against what it has."""

    def __init__(self) -> None:
        self._newest: dict[str | None, tuple[bytes, int]] = {}
        self._warned: dict[tuple[str | None, bytes], object] = {}

    def header(self, buffer: str | None) -> bytes:
        newest = self._newest.get(buffer)
        return b"" if newest is None else b"%s: %s:%d\r\n" % (_REVISION, *newest)

    def note(self, buffer: str | None, headers: dict[bytes, bytes]) -> None:
        if _LOST in headers:
            token = object()
            # setdefault is atomic, so that of several threads only one warns.
            if self._warned.setdefault((buffer, headers[_LOST].partition(b":")[0]), token) is token:
                log.warning(
                    "the server restarted, and buffer %r may have lost changes that it had "
                    'acknowledged; durability="journal" keeps them through a crash',
                    buffer,
                )
        if _REVISION in headers:
            boot, _, revision = headers[_REVISION].partition(b":")
            known = self._newest.get(buffer)
            if known is None or known[0] != boot or known[1] < int(revision):
                self._newest[buffer] = (boot, int(revision))

    def forget(self, buffer: str) -> None:
        self._newest.pop(buffer, None)
