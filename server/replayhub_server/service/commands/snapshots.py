"""The commands that save, replace or reshape a buffer's contents as a whole."""

from replayhub.protocol import commands, messages
from replayhub.protocol.snapshot_names import check_snapshot_name

from ...persistence.folder import MANUAL, replaced
from ..buffers.lifecycle import BufferLifecycle
from ..context import Context
from .handlers import on_lifecycle


@on_lifecycle(commands.SNAPSHOT)
async def snapshot(
    lifecycle: BufferLifecycle, request: messages.TakeSnapshot, context: Context
) -> messages.SnapshotEntry:
    """Save the buffer. Answers once the snapshot is safely on disk."""
    reason = f"{MANUAL}-{request.tag}" if request.tag else MANUAL
    name = None if request.name is None else check_snapshot_name(request.name)
    return await lifecycle.locks.run_once(
        context,
        "snapshot",
        messages.SnapshotEntry,
        lambda: lifecycle.snapshotter.snapshot(reason, name),
        only=lifecycle.locks.contents,
    )


@on_lifecycle(commands.SNAPSHOTS)
async def snapshots(
    lifecycle: BufferLifecycle, request: messages.Request, context: Context
) -> messages.SnapshotList:
    """List the saved snapshots, oldest first."""
    saved = await lifecycle.saved.listed()
    # A crash can leave these behind, until the next snapshot.
    hidden = replaced(saved)
    return messages.SnapshotList([one.entry for one in saved if one not in hidden])


@on_lifecycle(commands.DELETE_SNAPSHOT)
async def delete_snapshot(
    lifecycle: BufferLifecycle, request: messages.DeleteSnapshot, context: Context
) -> messages.Empty:
    """Remove a snapshot. If a restart needs it, it stays as an automatic one."""
    return await lifecycle.locks.run_once(
        context,
        "delete-snapshot",
        messages.Empty,
        lambda: lifecycle.delete_snapshot(request.name, missing_ok=request.missing_ok),
        only=lifecycle.locks.contents,
    )


@on_lifecycle(commands.RESTORE)
async def restore(
    lifecycle: BufferLifecycle, request: messages.Restore, context: Context
) -> messages.SnapshotEntry:
    """Replace the contents with a snapshot, by default the newest."""
    return await lifecycle.locks.run_once(
        context, "restore", messages.SnapshotEntry, lambda: lifecycle.restore(request, context.key)
    )


@on_lifecycle(commands.ADD_FIELD)
async def add_field(
    lifecycle: BufferLifecycle, request: messages.AddField, context: Context
) -> messages.Empty:
    """Add a field. The stored items get its default, and so do new ones that leave it out."""
    return await lifecycle.locks.run_once(
        context, "add-field", messages.Empty, lambda: lifecycle.add_field(request)
    )


@on_lifecycle(commands.ADDED_FIELDS)
async def added_fields(
    lifecycle: BufferLifecycle, request: messages.Request, context: Context
) -> messages.AddedFields:
    """List the fields that were added, with their defaults."""
    added = lifecycle.meta.added if lifecycle.meta else ()
    return messages.AddedFields([one.request() for one in added])


@on_lifecycle(commands.CLEAR)
async def clear(
    lifecycle: BufferLifecycle, request: messages.Request, context: Context
) -> messages.Empty:
    """Remove every item, keeping the schema."""
    return await lifecycle.locks.run_once(
        context, "clear", messages.Empty, lambda: lifecycle.clear(context)
    )
