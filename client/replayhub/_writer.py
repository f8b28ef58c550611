"""The background writer."""

import enum
import threading
import weakref
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from ._lifecycle import on_fork
from ._outbox import Outbox
from ._remote import Remote, patience_after
from ._rows import NO_PRIORITY, Cells, RowCodec, pack_priority
from .protocol import messages
from .protocol.errors import InvalidRequestError
from .protocol.limits import check_count, check_seconds
from .protocol.mass import MassRule
from .protocol.schema import Schema, Shape, count_items
from .protocol.tree import Path, flatten_item
from .protocol.values import Value, check_priorities, to_priorities, to_values


class _Default(enum.Enum):
    WRITERS = "the writer's timeout"


class _Pipeline:
    """What a writer builds on first use, and builds again in a forked child."""

    def __init__(self) -> None:
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        # The items that were held belong to the parent, which will send them.
        self.lock = threading.Lock()
        self.ready: tuple[RowCodec, Outbox] | None = None

    def retire(self) -> None:
        if self.ready is not None:
            self.ready[1].retire()


class Writer:
    """Checks and copies items at once, and sends them in the background. See `Buffer.writer`."""

    def __init__(
        self, remote: Remote, batch_size: int, flush_interval: float, timeout: float | None
    ) -> None:
        self._remote = remote
        self._batch_size = check_count(batch_size, "batch_size")
        self._interval = check_seconds(flush_interval, "flush_interval")
        self._timeout = remote.transport.wait(timeout)
        self._pipeline = _Pipeline()
        self._closed = False
        self._mass_rule: MassRule | None = None
        # No priority from 0 to this one needs checking.
        self._safe_priority = -1.0
        weakref.finalize(self, self._pipeline.retire).atexit = False

    def add(self, item: Mapping[str, Any], priority: Any = None) -> None:
        """Take one item. If this raises, the item was not taken."""
        if priority is None:
            last = NO_PRIORITY
        elif type(priority) is float and 0 <= priority <= self._safe_priority:
            last = pack_priority(priority)
        else:
            last = self._checked(priority, ()).tobytes()
        codec, outbox = self._pipeline.ready or self._start(to_values(flatten_item(item)), ())
        cells = codec.encode(item)
        cells.append(last)
        outbox.put(cells, self._timeout)

    def extend(self, items: Mapping[str, Any], priorities: Any = None) -> None:
        """Take columns with a leading batch axis: all of their rows, or none."""
        values = to_values(flatten_item(items))
        lead = (count_items(values),)
        last = np.full(lead, np.nan) if priorities is None else self._checked(priorities, lead)
        if not len(last) and self._pipeline.ready is None:
            return
        codec, outbox = self._pipeline.ready or self._start(values, lead)
        columns = [*codec.schema.conform(values, lead, self._remote.name).values(), last]

        def cut(start: int, stop: int) -> Cells:
            return [column[start:stop].tobytes() for column in columns]

        if len(last):
            outbox.put_many(len(last), cut, self._timeout)

    def flush(self, timeout: float | _Default | None = _Default.WRITERS) -> None:
        """Wait until the server has every item taken so far."""
        wait = self._wait(timeout)
        if self._pipeline.ready is not None:
            self._pipeline.ready[1].flush(wait)

    def close(self, timeout: float | _Default | None = _Default.WRITERS) -> None:
        """Flush and stop. If that fails, the error says how many items were given up."""
        wait = self._wait(timeout)
        self._closed = True
        if self._pipeline.ready is not None:
            self._pipeline.ready[1].close(wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
            return
        # The error that is on its way out matters more than one of ours.
        self._closed = True
        if self._pipeline.ready is not None:
            self._pipeline.ready[1].finish_quietly(patience_after(error))

    def __reduce__(self) -> Any:
        raise TypeError("a Writer cannot be pickled: pass its Buffer, and call writer() there")

    def _wait(self, timeout: float | _Default | None) -> float:
        if isinstance(timeout, _Default):
            return self._timeout
        return self._remote.transport.wait(timeout)

    def _checked(self, priorities: object, shape: Shape) -> Any:
        array = to_priorities(priorities, shape)
        largest = check_priorities(array)
        if largest > self._safe_priority:
            if self._mass_rule is None:
                config = self._remote.usable_info().config
                self._mass_rule = MassRule(
                    config["alpha"], config["epsilon"], config["max_priority"]
                )
            self._mass_rule.check(largest)
            self._safe_priority = largest
        return array

    def _start(self, values: dict[Path, Value], lead: Shape) -> tuple[RowCodec, Outbox]:
        """Learn the buffer's schema, or give it one from these first values."""
        remote, pipeline = self._remote, self._pipeline
        with pipeline.lock:
            if self._closed:
                raise InvalidRequestError(f"the writer of buffer {remote.name!r} is closed")
            if pipeline.ready is None:
                specs = remote.usable_info().schema
                if specs is None:
                    inferred = Schema.infer(values, len(lead))
                    inferred.conform(values, lead, remote.name)
                    proposal = messages.ProposeSchema(inferred.specs())
                    specs = remote.call("schema", proposal, messages.SchemaReply).schema
                codec = RowCodec(Schema.from_specs(specs), remote.name)
                pipeline.ready = codec, Outbox(remote, codec, self._batch_size, self._interval)
            return pipeline.ready
