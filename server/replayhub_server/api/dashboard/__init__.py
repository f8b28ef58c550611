"""The dashboard's page and files. Its data comes from `routes.monitoring`."""

from pathlib import Path

import xxhash
from fastapi import FastAPI, HTTPException, Request, Response

from ..access import ASSETS_PREFIX

_FOLDER = Path(__file__).parent
# Not `mimetypes`: the Windows registry may call a script text/plain, which browsers refuse to run.
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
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
    """Read at the start, so that an upgrade under a running server cannot mix two versions."""

    def __init__(self, path: Path) -> None:
        self._body, self._media_type = path.read_bytes(), _MEDIA_TYPES[path.suffix]
        # By content, since a wheel's files have the same dates in every release.
        self._tag = f'"{xxhash.xxh3_128_hexdigest(self._body)}"'

    def reply(self, request: Request) -> Response:
        headers = {**_HEADERS, "etag": self._tag}
        if self._tag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(self._body, headers=headers, media_type=self._media_type)


def attach(app: FastAPI) -> None:
    page, folder = _File(_FOLDER / "index.html"), _FOLDER / "assets"
    assets = {
        path.relative_to(folder).as_posix(): _File(path)
        for path in folder.rglob("[!.]*")
        if path.suffix in _MEDIA_TYPES
    }

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def home(request: Request) -> Response:
        return page.reply(request)

    @app.api_route(ASSETS_PREFIX + "/{name:path}", methods=["GET", "HEAD"], include_in_schema=False)
    async def asset(request: Request, name: str) -> Response:
        if name not in assets:
            raise HTTPException(404)
        return assets[name].reply(request)
