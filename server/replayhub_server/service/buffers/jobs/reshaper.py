"""Changes a buffer's capacity and adds fields to it.

buffer.json decides: once it has the new capacity or field, the change has taken effect. Contents
that lack it, after a crash or a restore, catch up before they serve any request.
"""

import contextlib
import dataclasses
from collections.abc import Callable

from replayhub.protocol import messages
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.tree import label
from replayhub.protocol.errors import ConflictError, SchemaError
from replayhub.protocol.limits import MAX_LATE_FIELDS

from ....core.change import Change
from ....core.contents import MemoryNeeds
from ....core.storage.defaults import AddedField
from ....core.storing import reshaping
from ....persistence.disk import storage_errors
from ....persistence.folder import BufferFolder
from ....persistence.meta import BufferMeta
from ....persistence.snapshots import SnapshotManifest
from ..buffer_service import BufferService


class Reshaper:
    """Its methods take long, so they run as jobs. Both of the `JobLocks` must be held."""

    def __init__(self, service: BufferService, folder: BufferFolder) -> None:
        self._service, self._folder = service, folder
        # With the field that is being added, which calls can see before the lifecycle has this.
        self.pending: BufferMeta | None = None
        # Why the capacity is not the one that was last asked for.
        self.problem: str | None = None

    def resize(self, old: BufferMeta, new: BufferMeta) -> None:
        buffer = self._service.buffer
        self._check_memory(new, buffer.contents.needs._replace(capacity=new.config.capacity))
        change = buffer.storer.plan_resize(new.config.capacity)
        self._decide(old, new, lambda: self._service.commit(change))
        self.problem = None
        self._reserve()

    def add_field(self, meta: BufferMeta, request: messages.AddField) -> BufferMeta:
        """Adding the same field again changes nothing, so a retry or a resumed run may."""
        name, contents = self._service.name, self._service.buffer.contents
        if (schema := contents.schema) is None:
            raise SchemaError(
                f"buffer {name!r} has no fields yet to add one to: store an item first, "
                "or create it with a schema"
            )
        added = AddedField.of(reshaping.new_path(schema, request.name), request, name)
        for earlier in meta.added:
            if earlier.path == added.path and earlier.field == added.field:
                if earlier.is_like(added):
                    return meta
                raise ConflictError(
                    f"buffer {name!r} has {label(added.path)} already, with another default"
                )
        change = reshaping.plan_field(contents, added)
        if len(schema.late) + len(meta.added) >= MAX_LATE_FIELDS:
            raise SchemaError(
                f"buffer {name!r} has {MAX_LATE_FIELDS} fields that are late or were added, "
                "which is the limit"
            )
        if contents.eviction is None and (excess := reshaping.excess_bytes(contents, change)):
            raise ConflictError(
                f"with {label(added.path)}, the items of buffer {name!r} would pass max_bytes by "
                f"{excess:,} bytes, and it evicts nothing: take some out first"
            )
        self._check_memory(meta, contents.needs._replace(schema=change.schema))
        if request.check_only:
            return meta
        first = meta.first_schema or schema
        new = dataclasses.replace(meta, first_schema=first, added=(*meta.added, added))
        self.pending = new
        self._decide(meta, new, lambda: self._add(added))
        contents.added = new.added
        return new

    def _add(self, added: AddedField) -> None:
        service, buffer = self._service, self._service.buffer
        if room := buffer.storer.plan_room(reshaping.plan_field(buffer.contents, added)):
            service.commit(room)
        service.commit(reshaping.plan_field(buffer.contents, added))

    def _decide(self, old: BufferMeta, new: BufferMeta, commit: Callable[[], None]) -> None:
        try:
            self._save(new)
            commit()
        except Exception:
            # The journal may have the change by now, and its capacity must not count as damage.
            with contextlib.suppress(OSError):
                self._folder.write_meta(dataclasses.replace(old, capacities=new.capacities))
            raise

    def _save(self, meta: BufferMeta) -> None:
        with storage_errors(f"save the config of buffer {self._service.name!r}"):
            self._folder.write_meta(meta)

    def _check_memory(self, meta: BufferMeta, needs: MemoryNeeds) -> None:
        service = self._service
        service.on_loop(service.resources.budget.check, *service.reservation(meta.config, needs))

    def _reserve(self) -> None:
        """A buffer that shrinks keeps its reservation until it has freed the memory."""
        service, buffer = self._service, self._service.buffer
        reservation = service.reservation(buffer.config, buffer.contents.needs)
        service.on_loop(service.resources.budget.reserve, *reservation)

    def check_restore(self, meta: BufferMeta, manifest: SnapshotManifest) -> None:
        """Refuse a snapshot that could not catch up, while the buffer is still untouched."""
        name, config, needs = self._service.name, meta.config, manifest.needs()
        if manifest.size > config.capacity and config.delivery().traits.blocks:
            raise ConflictError(
                f"the snapshot has {manifest.size:,} items, but buffer {name!r} has since shrunk "
                f"to {config.capacity:,}, and evicts nothing: raise its capacity first"
            )
        schema = needs.schema or meta.schema or meta.first_schema
        for added in _lacking(meta, schema):
            assert schema is not None
            schema = reshaping.widened(name, meta.loading_config(), schema, added).schema
        self._check_memory(meta, needs._replace(schema=schema, capacity=config.capacity))

    def catch_up(self, meta: BufferMeta) -> BufferMeta:
        """Give contents that were just loaded the capacity and the fields of `meta`."""
        service, buffer = self._service, self._service.buffer
        if buffer.config.capacity > meta.config.capacity:
            try:
                service.commit(buffer.storer.plan_resize(meta.config.capacity))
            except ConflictError:
                self.problem = (
                    f"its capacity is {buffer.config.capacity:,} again, because the items that "
                    f"were loaded do not fit {meta.config.capacity:,}, and it evicts nothing"
                )
                config = meta.config.with_capacity(buffer.config.capacity)
                self._save(meta := dataclasses.replace(meta, config=config))
        if buffer.schema is None and meta.first_schema is not None:
            service.commit(Change(buffer.counters, schema=meta.first_schema))
        for added in _lacking(meta, buffer.schema):
            self._add(added)
        buffer.contents.added = meta.added
        if buffer.config.capacity < meta.config.capacity:
            service.commit(buffer.storer.plan_resize(meta.config.capacity))
        if buffer.config != meta.config:
            service.configure(meta.config)
        if meta.capacities:
            self._reserve()
        return meta


def _lacking(meta: BufferMeta, schema: Schema | None) -> list[AddedField]:
    fields = schema.fields if schema else {}
    return [added for added in meta.added if fields.get(added.path) != added.field]
