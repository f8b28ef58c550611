"""Serves the dashboard's page and files. Its data comes from `monitoring`."""

from collections.abc import Mapping
from pathlib import PurePosixPath

import xxhash
from fastapi import FastAPI, HTTPException, Request, Response

from ..access import ASSETS_PREFIX
from ..dashboard import MEDIA_TYPES

_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{use} 'none'" for use in ("base-uri", "form-action", "frame-ancestors")),
    # The browser then refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    # Browsers keep the files, but ask each time whether they have changed.
    "cache-control": "no-cache",
}


class _File:
    def __init__(self, path: str, body: bytes) -> None:
        self._body, self._media_type = body, MEDIA_TYPES[PurePosixPath(path).suffix]
        # By content, since a wheel's files have the same dates in every release.
        self._tag = f'"{xxhash.xxh3_128_hexdigest(self._body)}"'

    def reply(self, request: Request) -> Response:
        headers = {**_HEADERS, "etag": self._tag}
        if self._tag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(self._body, headers=headers, media_type=self._media_type)


def attach(app: FastAPI, files: Mapping[str, bytes]) -> None:
    served = {path: _File(path, body) for path, body in files.items()}

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def home(request: Request) -> Response:
        return served["index.html"].reply(request)

    @app.api_route(ASSETS_PREFIX + "/{name:path}", methods=["GET", "HEAD"], include_in_schema=False)
    async def asset(request: Request, name: str) -> Response:
        if (file := served.get(f"assets/{name}")) is None:
            raise HTTPException(404)
        return file.reply(request)
