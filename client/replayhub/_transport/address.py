"""A server's url as the user gave it, which may be a file that says where the server is now."""

import functools
import re
import socket

from ..protocol.errors import InvalidRequestError
from ..protocol.interrupts import unless_interrupt
from ..protocol.limits import check_token
from .origin import Origin, Verify
from .url_file import UrlFile, is_file_url
from .waiting import BLOCKING, Waiting

_STARTS_A_URL = re.compile(r"\s*(file:|https?://|\S+:\d+\s*$)", re.IGNORECASE)


class Address:
    """A file's `url` stays the same wherever the server moves."""

    def __init__(
        self, url: object, token: str | None, verify: Verify, waiting: Waiting = BLOCKING
    ) -> None:
        self.waiting, self._token, self._verify = waiting, token, verify
        if token is not None:
            check_token(token)
        # Remembered, since an origin loads the certificates for TLS once.
        self._origin_of = functools.lru_cache(1)(
            functools.partial(Origin, token=token, verify=verify, waiting=waiting)
        )
        self._source: Origin | UrlFile = (
            UrlFile(url) if is_file_url(url) else Origin(url, token, verify, waiting)
        )
        self.url = self._source.url

    def at(self, url: object) -> "Address":
        """Another server's, with the same token and trust."""
        return Address(url, self._token, self._verify, self.waiting)

    def move_to(self, url: str) -> None:
        """New connections go there."""
        moved = self.at(url)
        self._source, self.url = moved._source, moved.url

    def connect(self, timeout: float) -> tuple[socket.socket, Origin]:
        """A new connection, and where it leads. A file is read again for each."""
        if isinstance(source := self._source, Origin):
            return source.connect(timeout), source
        origin = self._read(source)
        try:
            return origin.connect(timeout), origin
        except unless_interrupt(OSError) as error:
            kind = TimeoutError if isinstance(error, TimeoutError) else ConnectionError
            raise kind(f"it names {origin.url}: {error}") from None

    def _read(self, file: UrlFile) -> Origin:
        """A bad file is an outage and no refusal, for which a writer would drop its items."""
        try:
            return self._origin_of(self.waiting.run(file.read))
        except unless_interrupt(InvalidRequestError):
            raise file.malformed() from None


def split_urls(urls: object) -> list[object]:
    """The urls in a list, or in a string with commas between them."""
    if not (isinstance(urls, str) and "," in urls):
        return list(urls) if isinstance(urls, list | tuple) and urls else [urls]
    found: list[str] = []
    for piece in filter(str.strip, urls.split(",")):
        # Sweeps give their folders names such as "lr=1,seed=2".
        if found and is_file_url(found[-1]) and not _STARTS_A_URL.match(piece):
            found[-1] += f",{piece}"
        else:
            found.append(piece.lstrip())
    return [one.rstrip() for one in found] or [urls]
