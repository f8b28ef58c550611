"""`file:PATH`, the url of a file that holds a server's url."""

import json
import os
import re
from pathlib import Path
from typing import TypeGuard

from ..protocol.errors import InvalidRequestError, show
from ..protocol.interrupts import unless_interrupt

_SCHEME = "file:"
_MOST_BYTES = 1 << 16
# A lone word could be a token, which must not go to DNS as the name of a host.
_URL = re.compile(r"https?://\S+|[^\s/]+:\d+(/\S*)?", re.IGNORECASE)
_COMMENT = re.compile(r"(^|\s)#.*")


def is_file_url(url: object) -> TypeGuard[str]:
    return isinstance(url, str) and url[: len(_SCHEME)].lower() == _SCHEME


class UrlFile:
    def __init__(self, url: str) -> None:
        # Absolute, so that neither a chdir nor a pickle's new process changes what it means.
        self._path = path = _path_of(url).absolute()
        text = str(path)
        is_plain = "," not in text and text == text.rstrip() and not text.startswith("//")
        self.url = _SCHEME + text if is_plain and text.isprintable() else path.as_uri()

    def read(self) -> str:
        """The url in the file. Every failure is an OSError, whose message quotes none of it."""
        try:
            # Without the flag, opening a named pipe would wait for ever.
            descriptor = os.open(self._path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
            try:
                with open(descriptor, "rb", closefd=False) as file:
                    data = file.read(_MOST_BYTES) or b""
            finally:
                os.close(descriptor)
        except unless_interrupt(FileNotFoundError):
            raise ConnectionError(
                "there is no such file; `replayhub serve --url-file` keeps one while it serves"
            ) from None
        except unless_interrupt(OSError) as error:
            raise ConnectionError(f"cannot read the file: {error.strerror}") from None
        lines = data.decode(json.detect_encoding(data), "replace").splitlines()
        words = re.findall(r"""[^\s,;"']+""", " ".join(_COMMENT.sub("", line) for line in lines))
        if not words:
            raise ConnectionError("the file holds no url yet")
        if not all(_URL.fullmatch(word) for word in words):
            raise self.malformed()
        if len(words) > 1:
            raise ConnectionError(
                f"the file holds {len(words)} urls; give each shard a file of its own, and the "
                "client all of their `file:` urls"
            )
        return str(words[0])

    def malformed(self) -> ConnectionError:
        return ConnectionError(
            "the file must hold only a server's url, such as 'http://node7:8000', with no user or "
            "password"
        )


def _path_of(url: str) -> Path:
    """After `file:` comes a path as it is. Only `file://` starts a URI, with its escapes."""
    text = url[len(_SCHEME) :].strip()
    if text.startswith("//"):
        # Here, since it takes long to import.
        from urllib.request import url2pathname

        host, slash, rest = text[2:].partition("/")
        if host.lower() not in ("", "localhost"):
            raise InvalidRequestError(
                f"url {show(url)} names a host before its path: write 'file:relative/path' or "
                "'file:/absolute/path'"
            )
        text = url2pathname(slash + rest)
    if not text or "\0" in text:
        raise InvalidRequestError(f"url {show(url)} has no path: it must look like 'file:run/url'")
    return Path(os.path.expanduser(text))
