"""A server's host and port, and how to be let in."""

import os
import socket
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

from ..protocol.errors import AuthError, InvalidRequestError, naming_server, show
from ..protocol.interrupts import unless_interrupt
from .waiting import Waiting

if TYPE_CHECKING:
    import ssl

Verify = bool | str | os.PathLike[str]


class Origin:
    def __init__(self, url: object, token: str | None, verify: Verify, waiting: Waiting) -> None:
        self.waiting = waiting
        try:
            if not isinstance(url, str) or not url.isprintable() or " " in url:
                raise ValueError
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self.secure = parts.scheme == "https"
            self._host = parts.hostname or ""
            self._port = parts.port or (443 if self.secure else 80)
            host, self._encoded_host = parts.netloc.encode("idna"), self._host.encode("idna")
            if parts.scheme not in ("http", "https") or not self._host or parts.query:
                raise ValueError
        except unless_interrupt(ValueError):
            raise InvalidRequestError(
                f"url {show(url)} is not allowed: it must look like 'http://127.0.0.1:8000', "
                "or be 'file:' and the path of a server's --url-file"
            ) from None
        if b"@" in host:
            raise InvalidRequestError("the url must hold no user or password: pass token=")
        self._prefix = quote(parts.path.rstrip("/"), safe="/%")
        self.url = f"{parts.scheme}://{parts.netloc}{self._prefix}"
        self._headers = b"host: %s\r\n" % host
        if token is not None:
            self._headers += b"authorization: Bearer %s\r\n" % token.encode()
        self._verify = verify

    def start_head(self, method: str, target: str) -> bytes:
        """A request's first line, and the headers that every request to this server has."""
        return f"{method} {self._prefix}{target} HTTP/1.1\r\n".encode() + self._headers

    def connect(self, timeout: float) -> socket.socket:
        """Proxy variables are ignored, so that no token or batch goes where it was not sent."""
        connected = self._reach(timeout)
        try:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return self._start_tls(connected) if self.secure else connected
        except BaseException:
            connected.close()
            raise

    def _reach(self, timeout: float) -> socket.socket:
        *others, last = self.waiting.resolve(self._encoded_host, self._port)
        for family, *_, target in others:
            try:
                return self.waiting.connect(family, target, timeout)
            except unless_interrupt(OSError):
                continue
        return self.waiting.connect(last[0], last[-1], timeout)

    def _start_tls(self, connected: socket.socket) -> socket.socket:
        import ssl

        try:
            return self.waiting.start_tls(connected, self._tls, self._host)
        except unless_interrupt(ssl.SSLCertVerificationError) as error:
            message = (
                f"the certificate of {self.url} is not trusted ({error.verify_message}); "
                "pass verify= with the path of its authority's certificate"
            )
            raise naming_server(self.url, AuthError(message)) from None

    @cached_property
    def _tls(self) -> "ssl.SSLContext":
        import ssl

        authority = None if isinstance(self._verify, bool) else self._verify
        try:
            context = ssl.create_default_context(cafile=authority)
        except unless_interrupt(OSError, TypeError) as error:
            raise InvalidRequestError(f"cannot use verify={show(authority)}: {error}") from None
        if self._verify is False:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context
