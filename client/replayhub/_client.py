"""The connection to a server."""

import functools
import logging
import os
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Self, Unpack, overload

from ._backends.base import Backend
from ._backends.context import ClientContext
from ._backends.single.backend import SingleBackend
from ._buffer import Buffer
from ._leasing.renewer import Renewer
from ._lifecycle import closing_timeout, run_each
from ._options import BufferOptions, wire_options
from ._publishing.values import pack_published, unpack_published
from ._results import BufferInfo, Published, info_of
from ._suspect import report_ignored
from ._transport.address import Address, split_urls
from ._transport.origin import Verify
from ._transport.waiting import BLOCKING
from .protocol import commands, messages
from .protocol.errors import InvalidRequestError, ReplayHubError, WaitTimeoutError, counted
from .protocol.interrupts import unless_interrupt
from .protocol.limits import check_count, check_name, check_seconds
from .protocol.options import Kind

log = logging.getLogger("replayhub")

DEFAULT_URL = "http://127.0.0.1:8000"


class Client:
    """A connection to a ReplayHub server, or to several servers that share each buffer.

    A client does no I/O until its first call. It is thread-safe, keeps working after a fork, and
    can be pickled. A token that you pass goes into the pickle, but one from the environment does
    not. At the end of a `with` block, the client calls `close`.

    Any call to the server can raise these errors, which are all kinds of `ReplayHubError`:

    - `InvalidRequestError`: an argument is not allowed.
    - `AuthError`: the token is missing, wrong or read-only, or the certificate is not trusted.
    - `StorageError`: the server could not write or read its data folder.
    - `ServerUnavailableError`: the server did not answer within `timeout`. The call may or may not
      have taken effect.

    Args:
        url: The server's address. For *shards*, which are servers that each hold a part of every
            buffer, give a list of urls or one string with commas between them. By default, the
            variable `REPLAYHUB_URL`, or `http://127.0.0.1:8000` if that is not set. In place of
            any address, `"file:PATH"` names the file of a server's `--url-file`. Calls wait for
            that file, and each new connection reads it again, so the server may move.
        token: The server's token. By default, the variable `REPLAYHUB_TOKEN`.
        timeout: How many seconds calls wait for items or room, unless they give a timeout of their
            own, and for how long a lost connection is retried. A retried request takes effect only
            once. 0 means do not wait, and `math.inf` means wait for ever. Defaults to `60`.
        verify: For HTTPS, whether to check the server's certificate, or the path of a certificate
            authority's PEM file to check it against. Defaults to `True`.

    Raises:
        InvalidRequestError: The url, the token or the timeout is malformed.
    """

    _waiting = BLOCKING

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
        addresses = [Address(one, secret, verify, self._waiting) for one in split_urls(url)]
        urls = [one.url for one in addresses]
        self._context = ClientContext(urls, check_seconds(timeout), self._waiting)
        self._backend = _backend_for(self._context, addresses)
        self._renewer = Renewer(self._context)
        # A token from the environment stays out of pickles.
        self._arguments = {"url": self.url, "token": token, "timeout": timeout, "verify": verify}

    @property
    def url(self) -> str:
        """The server's address. For several servers, their addresses joined by commas."""
        return ",".join(self._context.urls)

    def __repr__(self) -> str:
        return f"<Client of {self.url}>"

    def __getstate__(self) -> dict[str, Any]:
        # Shards may have been replaced since.
        return self._arguments | {"url": self.url}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Client.__init__(self, **state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._close(closing_timeout(error))
        except unless_interrupt(ReplayHubError) as failure:
            if error is None:
                raise
            log.error("%s", failure)

    def close(self) -> None:
        """Flush and close the client's writers and iterators, and close its connections.

        Batches from `Buffer.take` that are not acked yet are released, unless they were pickled for
        another process. If the client came from `local`, its private server stops too.

        Raises:
            ReplayHubError: A writer or an iterator could not send what it held. A writer gives up
                once it has made no progress for the client's timeout.
            StorageError: The private server could not save its buffers as it stopped.
        """
        self._close(None)

    def _close(self, timeout: float | None) -> None:
        owned = self._context.owned_servers
        flushables = {*self._context.flushables, *(owned.dependents() if owned else ())}
        finishes = [functools.partial(flushable.finish, timeout) for flushable in flushables]
        run_each([*finishes, self._backend.close, *([owned.stop] if owned else [])])

    def create_buffer(
        self,
        name: str,
        *,
        kind: Kind | None = None,
        capacity: int,
        exist_ok: bool = False,
        **options: Unpack[BufferOptions],
    ) -> Buffer:
        """Create a buffer on the server.

        ```python
        buffer = client.create_buffer("replay", kind="prioritized", capacity=100_000)
        ```

        `Buffer.configure` can later change `min_size` and the options that follow it below. The
        others are fixed.

        Args:
            name: The buffer's name: 1 to 128 ASCII letters, digits, `.`, `_` or `-`, starting with
                a letter or digit.
            kind: A preset of other options, each of which you can override.
                Defaults to `"uniform"`.

                - `"uniform"`: an ordinary ring buffer, with `sampler="uniform"`,
                  `eviction="oldest"` and `replace=True`.
                - `"fifo"`: a ring buffer whose batches hold no item twice, with
                  `sampler="uniform"`, `eviction="oldest"` and `replace=False`.
                - `"random_replace"`: old items fade out gradually, with `sampler="uniform"`,
                  `eviction="random"` and `replace=True`.
                - `"prioritized"`: prioritized replay, with `sampler="prioritized"`,
                  `eviction="oldest"` and `replace=True`.
                - `"queue"`: each item is used once, in order, with `sampler="oldest"`,
                  `eviction="block"`, `replace=False` and `max_times_sampled=1`.
            capacity: How many items the buffer can hold, at most `2**30`.
            exist_ok: Whether to open the buffer if it already exists. Each option that you pass
                must then have the value that the buffer was created with. Options that you leave
                out are not compared. Defaults to `False`.
            sampler: How the items of a batch are picked. By default, `kind` decides.

                - `"uniform"`: at random, each with the same chance.
                - `"prioritized"`: at random, more often the higher an item's priority is.
                - `"oldest"`: the oldest items first.
                - `"newest"`: the newest items first.
                - `"highest_priority"`: the highest priorities first, and the oldest among equals.
                - `"least_sampled"`: the items that have been sampled least often first, and the
                  oldest among equals.
            eviction: What happens when an item arrives at a full buffer. By default, `kind`
                decides.

                - `"oldest"`: the oldest item is removed.
                - `"random"`: a random item is removed.
                - `"lowest_priority"`: the item with the lowest priority is removed, and the oldest
                  among equals.
                - `"reservoir"`: the new item replaces a random one or is dropped, so that the
                  buffer holds a uniform sample of all the items stored since it was last cleared.
                  It cannot be used with shards, `max_bytes` or `max_times_sampled`, or to sample
                  several steps for one row.
                - `"block"`: nothing is removed, and the insert waits for room.
            replace: Whether a batch may hold the same item twice. By default, `kind` decides. With
                `max_times_sampled`, or a sampler that does not draw at random, it is false and
                cannot be set to true.
            max_times_sampled: Removes an item once it has been drawn this many times. `None` means
                no limit. Defaults to `None`, but to 1 in a queue.
            max_bytes: A limit on the stored size of all items, in addition to `capacity`. Give a
                number of bytes, or a size such as `"2GB"`. `None` means no limit.
                Defaults to `None`.
            storage: Where the server keeps the values. Defaults to `"memory"`.

                - `"memory"`: all of them in memory.
                - `"disk"`: fields of 256 bytes or more, frames and values of variable length in
                  files under the data folder, so that the buffer can be larger than memory.
            seed: With a seed, the same calls, made one after another, give the same draws. A writer
                sends in the background, so call its `flush` before each sample, and give `batches`
                `prefetch=0`. `None` means a random seed. Defaults to `None`.
            schema: The items' fields, as a dict that is nested like an item and has a `Field` in
                place of each value. By default, the first insert decides the schema.
            roles: Which fields are the reward, the end flags, the next state and the version, if
                they do not have the usual names:
                `{"reward": "r", "truncated": "info.timeout", "next": ["end_state"]}`. The keys are
                `reward`, `terminated`, `truncated`, `next` and `version`. A role that you leave out
                goes to the field of its own name. `done` also ends an episode, and fields named
                `next_*` also belong to the next state. Defaults to `None`.
            frames: The image fields whose frames are compressed and stored only once. It maps each
                field's dotted name to the axis along which its frames are stacked, or to `None` for
                a single image: `{"obs": 0, "next_obs": 0}`. Defaults to `None`.
            group_by: The dotted name of an integer or text field. Items with the same value there
                form a *group*, which is drawn, evicted and dropped whole, and only drawn once it is
                full and its late fields are filled. The `n` of a sample then counts groups, and its
                rows come group by group. It cannot be used with shards or a reservoir.
                Defaults to `None`.
            group_size: How many members make a group full. The next item with the same value starts
                a new group. Give it together with `group_by`. Defaults to `None`.
            drop_if_equal: The dotted name of a field, such as the reward. A group that becomes
                ready is dropped if all of its members have the same value there.
                Defaults to `None`.
            max_deliveries: Drops an item, with its group, once it has come back from this many
                leases of `Buffer.take`. `None` means no limit. Defaults to `None`.
            min_size: Sampling waits until the buffer holds this many items. Defaults to `1`.
            samples_per_insert: Sets a limiter, which makes the learners or the actors wait,
                whichever side is ahead, so that this many items are sampled for each item that is
                stored. `None` means no limiter. It cannot be above `max_times_sampled`, and cannot
                be used with `eviction="block"`. Defaults to `None`.
            tolerance: How many sampled items the learners may be ahead of that ratio, or behind it,
                before one side waits. `None` means `samples_per_insert * max(0.1 * min_size, 1)`.
                Defaults to `None`.
            alpha: How strongly priorities count. The prioritized sampler draws an item in
                proportion to its *mass*, which is
                `(min(priority, max_priority) + epsilon) ** alpha`. Defaults to `0.6`.
            beta: The exponent of the prioritized sampler's importance weights, for samples that
                give none of their own. 0 makes every weight 1, and 1 corrects fully for the
                priorities. Defaults to `0.4`.
            epsilon: A number that is added to each priority, so that an item whose priority is 0
                can still be drawn. Defaults to `1e-6`.
            max_priority: Sampling treats any higher priority as this value. `None` means no limit.
                Defaults to `None`.
            initial_priority: The priority of an item that is stored without one. Give a number, or
                `"max"` for the largest priority in the buffer at that time, which is 1 in an empty
                buffer. Defaults to `"max"`.
            stratified: Whether the prioritized sampler, when it draws n items with replacement,
                divides the total mass into n equal slices and draws one item from each.
                Defaults to `True`.
            durability: How the server saves the buffer. Defaults to `"snapshot"`.

                - `"snapshot"`: it takes snapshots on a timer and when it stops. A crash loses the
                  changes since the last one.
                - `"journal"`: it also logs each change, so a crash loses none that it acknowledged.
                - `"none"`: it takes a snapshot only when you ask for one.
            journal_sync: When the journal is forced onto the disk, which decides what a power cut
                loses. Defaults to `"second"`.

                - `"second"`: about once a second.
                - `"always"`: before each change is acknowledged.
            group_timeout: With `group_by`, how many seconds after its first member a group that is
                not ready is dropped. Defaults to `3600`.
            min_version: Drops the items whose `version` field is below this integer, now and as
                they arrive. A group is judged once it is full, by its lowest version. Leased items
                are judged when they come back, and those fixed in a step never. `None` means no
                limit. Defaults to `None`.

        Returns:
            The new buffer, or with `exist_ok` the existing one.

        Raises:
            InvalidRequestError: An option is unknown, has a value that is not allowed, or cannot
                work with another.
            SchemaError: The schema is malformed, or `roles` or `frames` do not fit it.
            ConflictError: The buffer already exists, and either `exist_ok` is false or an option
                differs.
            MemoryLimitError: The buffer does not fit under the server's memory limit.
            ReplayHubError: One of the errors of any call to the server, which `Client` lists.
        """
        given = wire_options(options) | {"capacity": capacity}
        if kind is not None:
            given["kind"] = kind
        return self._open(self._create(name, given, exist_ok=exist_ok))

    def _create(self, name: str, options: Mapping[str, Any], *, exist_ok: bool) -> messages.Info:
        if "shard" in options:
            raise InvalidRequestError("there is no option 'shard': give Client a list of urls")
        info = self._backend.create(check_name(name), options, exist_ok=exist_ok)
        report_ignored(self._backend.buffer(info.name), options, lambda: info)
        return info

    def buffer(self, name: str, timeout: float | None = None) -> Buffer:
        """Open an existing buffer, waiting for the server to start and the buffer to be created.

        If the server loaded the buffer's items from disk, this logs their number and age, so that
        you do not train on an old run's data by accident.

        Args:
            name: The buffer's name.
            timeout: How many seconds to wait for the buffer. By default, the client's timeout.

        Returns:
            The buffer.

        Raises:
            BufferNotFoundError: No buffer had that name in time.
            ReplayHubError: One of the errors of any call to the server, which `Client` lists.
        """
        return self._open(
            self._backend.find(check_name(name), self._context.resolve_timeout(timeout))
        )

    def _open(self, info: messages.Info) -> Buffer:
        # Training on last week's data by accident raises no error, so say it.
        if info.loaded_saved_at is not None and info.size:
            age = timedelta(seconds=max(round(time.time() - info.loaded_saved_at), 0))
            log.warning(
                "buffer %r holds %s and was loaded from disk, as saved %s ago",
                *(info.name, counted(info.size, "item"), age),
            )
        for problem in info.faults():
            log.warning("buffer %r: %s", info.name, problem)
        buffer = Buffer(self, info.name)
        buffer._backend.note(info)
        return buffer

    def buffers(self) -> list[BufferInfo]:
        """List the server's buffers.

        Returns:
            A `BufferInfo` for each buffer, sorted by name.

        Raises:
            ReplayHubError: One of the errors of any call to the server, which `Client` lists.
        """
        return [info_of(info) for info in self._backend.infos()]

    def delete_buffer(self, name: str) -> None:
        """Remove a buffer, along with its snapshots and its journal. This cannot be undone.

        Args:
            name: The buffer's name.

        Raises:
            BufferNotFoundError: No buffer has that name.
            ReplayHubError: One of the errors of any call to the server, which `Client` lists.
        """
        self._backend.delete(check_name(name))
        self._backend.unfinished(name).forget()

    def publish(self, name: str, tree: Any) -> int:
        """Share a value, such as a policy's weights, with the clients that `fetch` it.

        The server keeps only the newest value of each name, and only in memory.

        Args:
            name: The name to publish under. It follows the rules for buffer names, but has nothing
                to do with a buffer of the same name.
            tree: An array, tensor, number, string, bytes or `None`, or any tree of lists, tuples
                and dicts of them, such as the `state_dict` of a module or an optimizer. Keys are
                strings or integers. Named tuples come back as plain tuples, and JAX arrays as NumPy
                arrays.

        Returns:
            The value's version. Versions always increase, even across a restart of the server, but
            they do not count up from 1.

        Raises:
            SchemaError: `tree` holds something else, such as a set or a dataclass.
            MemoryLimitError: The value does not fit under the server's memory limit.
            ReplayHubError: One of the errors of any call to the server, which `Client` lists.
        """
        message = messages.Publish(pack_published(tree))
        return self._backend.call(commands.PUBLISH, check_name(name, "published"), message).version

    @overload
    def fetch(self, name: str, *, newer_than: int = 0, timeout: None = None) -> Published: ...

    @overload
    def fetch(self, name: str, *, newer_than: int = 0, timeout: float) -> Published | None: ...

    def fetch(
        self, name: str, *, newer_than: int = 0, timeout: float | None = None
    ) -> Published | None:
        """Get the newest value that was published under a name, waiting until there is one.

        Args:
            name: The name that was given to `publish`.
            newer_than: Waits for a version above this one. Pass the version that you already have.
                Defaults to `0`, which accepts any version.
            timeout: How many seconds to wait for such a version. By default, the client's timeout.

        Returns:
            A `Published` with the value and its version. If the timeout is 0 and there is nothing
            newer, `None`.

        Raises:
            WaitTimeoutError: Nothing newer was published within a timeout above 0.
            ReplayHubError: One of the errors of any call to the server, which `Client` lists.
        """
        wait = self._context.resolve_timeout(timeout)
        try:
            return self._fetch(name, newer_than, wait)
        except unless_interrupt(WaitTimeoutError):
            if wait == 0:
                return None
            raise

    def _fetch(self, name: str, newer_than: int, wait: float) -> Published:
        message = messages.Fetch(check_count(newer_than, "newer_than", 0, 2**63 - 1))
        reply = self._backend.call(commands.FETCH, check_name(name, "published"), message, wait)
        return Published(value=unpack_published(reply.value), version=reply.version)


def _backend_for(context: ClientContext, addresses: list[Address]) -> Backend:
    if len(addresses) == 1:
        return SingleBackend(context, addresses[0])
    # On first use, so that a client of one server does not pay for the import.
    from ._backends.sharded.backend import ShardedBackend

    return ShardedBackend(context, addresses)
