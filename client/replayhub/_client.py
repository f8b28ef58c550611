"""The connection to a server."""

import contextlib
import logging
import os
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Self, overload

import msgspec

from ._backends.base import Backend
from ._backends.context import ClientContext
from ._backends.single.backend import SingleBackend
from ._batch.tensors import import_torch, to_tensor
from ._buffer import Buffer
from ._lifecycle import closing_timeout
from ._results import BufferInfo, Published, info_of
from ._state_dicts import attach_metadata, detach_metadata
from ._transport.address import Address, Verify
from ._transport.requests import plain_value
from .protocol import commands, messages
from .protocol.data.arrays import Leaf
from .protocol.data.leaves import pack_values, unpack_reply
from .protocol.data.ragged import Ragged, nest
from .protocol.data.schema import Schema
from .protocol.data.tree import dotted, flatten, label, unflatten
from .protocol.data.values import to_values
from .protocol.errors import InvalidRequestError, ReplayHubError, SchemaError, WaitTimeoutError
from .protocol.limits import check_count, check_name, check_seconds

log = logging.getLogger("replayhub")

DEFAULT_URL = "http://127.0.0.1:8000"
_SAMPLING_OPTIONS = ("alpha", "beta", "epsilon", "stratified")
_PLAIN = (int, float, str, bytes, list)


class Client:
    """A ReplayHub server, or with several urls the shards of one. Does no I/O until it is used.

    `url` and `token` default to REPLAYHUB_URL and REPLAYHUB_TOKEN. `timeout` is how long calls
    wait for data or room, and how long a lost connection is retried. For HTTPS, `verify` may be
    the path of a certificate authority, or False.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        timeout: float = 60,
        verify: Verify = True,
    ) -> None:
        if url is None:
            url = os.environ.get("REPLAYHUB_URL") or DEFAULT_URL
        secret = token or os.environ.get("REPLAYHUB_TOKEN") or None
        addresses = [Address(one, secret, verify) for one in _urls(url)]
        self._context = ClientContext([one.url for one in addresses], check_seconds(timeout))
        self._backend = _backend_for(self._context, addresses)
        # A token from the environment stays out of pickles.
        self._arguments = {"url": self.url, "token": token, "timeout": timeout, "verify": verify}

    @property
    def url(self) -> str:
        """For several servers, their urls joined by commas."""
        return ",".join(self._context.urls)

    def __repr__(self) -> str:
        return f"<Client of {self.url}>"

    def __getstate__(self) -> dict[str, Any]:
        return self._arguments

    def __setstate__(self, state: dict[str, Any]) -> None:
        Client.__init__(self, **state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._close(closing_timeout(error))
        except ReplayHubError as failure:
            if error is None:
                raise
            log.error("%s", failure)

    def close(self) -> None:
        """Flush and close its writers and iterators. A server from `local()` stops too."""
        self._close(None)

    def _close(self, timeout: float | None) -> None:
        owned = self._context.owned_servers
        # The steps run last to first, each whatever the others raise.
        with contextlib.ExitStack() as steps:
            if owned is not None:
                steps.callback(owned.stop)
            steps.callback(self._backend.close)
            for flushable in {*self._context.flushables, *(owned.dependents() if owned else ())}:
                steps.callback(flushable.finish, timeout)

    def create_buffer(
        self,
        name: str,
        *,
        kind: str | None = None,
        capacity: int,
        exist_ok: bool = False,
        **options: Any,
    ) -> Buffer:
        """Create a buffer; `kind` defaults to "uniform". docs/buffers.md lists the options.

        With `exist_ok`, an existing buffer is opened if it was created with the options given.
        """
        options["capacity"] = capacity
        if kind is not None:
            options["kind"] = kind
        if options.get("schema") is not None:
            options["schema"] = msgspec.to_builtins(Schema.from_tree(options["schema"]).specs())
        if isinstance(frames := options.get("frames"), Mapping):
            options["frames"] = {
                dotted(name) if isinstance(name, tuple) else name: plain_value("frames", axis)
                for name, axis in frames.items()
            }
        return self._open(self._create(name, options, exist_ok=exist_ok))

    def _create(self, name: str, options: Mapping[str, Any], *, exist_ok: bool) -> messages.Info:
        if "shard" in options:
            raise InvalidRequestError("there is no option 'shard': give Client a list of urls")
        info = self._backend.create(check_name(name), options, exist_ok=exist_ok)
        unused = [option for option in _SAMPLING_OPTIONS if option in options]
        if unused and not info.traits().by_mass:
            log.warning(
                'buffer %r ignores %s: its sampler is %r; did you mean kind="prioritized"?',
                *(name, " and ".join(unused), info.config["sampler"]),
            )
        return info

    def buffer(self, name: str, timeout: float | None = None) -> Buffer:
        """Open a buffer, waiting up to `timeout` for the server and the buffer to appear."""
        return self._open(
            self._backend.find(check_name(name), self._context.resolve_timeout(timeout))
        )

    def _open(self, info: messages.Info) -> Buffer:
        # Training on last week's data by accident raises no error, so say it.
        if info.loaded_saved_at is not None and info.size:
            age = timedelta(seconds=max(round(time.time() - info.loaded_saved_at), 0))
            log.warning(
                "buffer %r holds %d items and was loaded from disk, as saved %s ago",
                *(info.name, info.size, age),
            )
        for problem in info.problems:
            log.warning("buffer %r: %s", info.name, problem)
        buffer = Buffer(self, info.name)
        buffer._backend.frames = info.config.get("frames")
        return buffer

    def buffers(self) -> list[BufferInfo]:
        """Every buffer's info, by name."""
        return [info_of(info) for info in self._backend.infos()]

    def delete_buffer(self, name: str) -> None:
        """Remove a buffer with its snapshots and journal."""
        self._backend.delete(check_name(name))

    def publish(self, name: str, tree: Any) -> int:
        """Replace a named tree of arrays, such as a `state_dict`, and return its version."""
        leaves = flatten(detach_metadata(tree))
        for path, leaf in leaves.items():
            if isinstance(leaf, list) and not all(isinstance(n, _PLAIN) for n in leaf):
                raise SchemaError(
                    f"{label(path)} is a list, which would come back as one array: "
                    "keep its members apart in a tuple or a dict"
                )
        message = messages.Publish(pack_values(to_values(leaves)))
        return self._backend.call(commands.PUBLISH, check_name(name, "published"), message).version

    @overload
    def fetch(self, name: str, *, newer_than: int = 0, timeout: None = None) -> Published: ...

    @overload
    def fetch(self, name: str, *, newer_than: int = 0, timeout: float) -> Published | None: ...

    def fetch(
        self, name: str, *, newer_than: int = 0, timeout: float | None = None
    ) -> Published | None:
        """The newest published value, once its version is past `newer_than`.

        With `timeout=0` and nothing newer, returns None. Any other timeout raises when it ends.
        """
        message = messages.Fetch(check_count(newer_than, "newer_than", 0, 2**63 - 1))
        wait = self._context.resolve_timeout(timeout)
        try:
            reply = self._backend.call(commands.FETCH, check_name(name, "published"), message, wait)
        except WaitTimeoutError:
            if wait == 0:
                return None
            raise
        value = unflatten({leaf.path: _as_published(leaf) for leaf in reply.value})
        return Published(value=attach_metadata(value), version=reply.version)


def _urls(url: object) -> list[object]:
    if isinstance(url, str) and "," in url:
        return [one.strip() for one in url.split(",") if one.strip()] or [url]
    return list(url) if isinstance(url, list | tuple) and url else [url]


def _backend_for(context: ClientContext, addresses: list[Address]) -> Backend:
    if len(addresses) == 1:
        return SingleBackend(context, addresses[0])
    # On first use, so that a client of one server does not pay for the import.
    from ._backends.sharded.backend import ShardedBackend

    return ShardedBackend(context, addresses)


def _as_published(leaf: Leaf) -> Any:
    array = unpack_reply([leaf])[leaf.path]
    if isinstance(array, Ragged):
        cells = [cell if array.text else cell.tolist() for cell in array.cells()]
        return nest(cells, array.lengths.shape)
    if leaf.origin == "tensor":
        return to_tensor(array, import_torch())
    return array.tolist() if leaf.origin == "python" else array
