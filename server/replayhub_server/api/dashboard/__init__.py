"""The dashboard's files. `pages.dashboard` serves them."""

from pathlib import Path

# Not `mimetypes`: the Windows registry may call a script text/plain, which browsers refuse to run.
MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}


def read_files() -> dict[str, bytes]:
    """By their paths within this folder."""
    folder = Path(__file__).parent
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in folder.rglob("[!.]*")
        if path.suffix in MEDIA_TYPES
    }
