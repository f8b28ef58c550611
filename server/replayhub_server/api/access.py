"""Who may make a request."""

import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from pydantic import SecretStr

from replayhub.protocol.errors import AuthError, show, with_status

from ..service.settings import Settings

Headers = Mapping[bytes, bytes]

# These hold nothing about any buffer, and a browser cannot send a token to open a page.
STATIC_PREFIX = "/static"
ASSETS_PREFIX = "/assets"
_OPEN_PREFIXES = (STATIC_PREFIX + "/", ASSETS_PREFIX + "/")
_OPEN_PATHS = ("/healthz", "/docs", "/openapi.json", "/")
# The routes that show stored items to a browser, which sends no Origin with its own page's GET.
INSIDE_PREFIX = "/watch/inside/"


def _secret(token: SecretStr | None) -> bytes | None:
    return None if token is None else token.get_secret_value().encode()


class Access:
    def __init__(self, settings: Settings) -> None:
        self._token = _secret(settings.token)
        self._read_token = _secret(settings.read_token)

    def check(self, headers: Headers, path: str, *, read_only: bool) -> None:
        # Before the check of Origin, which browsers send for scripts, and which a proxy that
        # changes Host makes look foreign.
        if read_only and path.startswith(_OPEN_PREFIXES):
            return
        if self._token is None:
            if b"origin" in headers:
                _check_page(headers, headers[b"origin"])
            elif path.startswith(INSIDE_PREFIX):
                _check_page(headers, b"//" + headers.get(b"host", b""))
            return
        if read_only and path in _OPEN_PATHS:
            return
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            raise AuthError(
                "this server needs a token: pass token= or set REPLAYHUB_TOKEN "
                "(over HTTP: 'Authorization: Bearer <token>')"
            )
        if hmac.compare_digest(given, self._token):
            return
        if self._read_token is None or not hmac.compare_digest(given, self._read_token):
            raise AuthError("the token is not this server's")
        if not read_only:
            raise with_status(403, AuthError("the token is read-only, and this call changes state"))


def _check_page(headers: Headers, page: bytes) -> None:
    """Browsers name the page in Origin on every request that could change something.

    Only our own pages pass, and only under a name that no outside DNS can point here.
    """
    origin = page.decode("latin-1")
    try:
        parts = urlsplit(origin)
        own = parts.netloc.encode("latin-1") == headers.get(b"host")
        if own and parts.hostname != "localhost":
            ipaddress.ip_address(parts.hostname or "")
    except ValueError:
        own = False
    if not own:
        message = (
            f"a web page from {show(origin.lstrip('/'))} may not use a server that has no token: "
            "open the server by its IP address or as localhost, or give it a --token"
        )
        raise with_status(403, AuthError(message))
