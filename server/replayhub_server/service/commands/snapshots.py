"""The commands that save or replace a buffer's contents as a whole."""

from replayhub.protocol import commands, messages

from ...persistence.folder import MANUAL
from ..buffers.lifecycle import BufferLifecycle
from ..context import Context
from .handlers import on_lifecycle


@on_lifecycle(commands.SNAPSHOT)
async def snapshot(
    lifecycle: BufferLifecycle, request: messages.TakeSnapshot, context: Context
) -> messages.SnapshotEntry:
    """Save the buffer. Answers once the snapshot is safely on disk."""
    reason = f"{MANUAL}-{request.tag}" if request.tag else MANUAL
    return await lifecycle.run_once(
        context,
        "snapshot",
        messages.SnapshotEntry,
        lambda: lifecycle.snapshotter.snapshot(reason),
        only=lifecycle.lock,
    )


@on_lifecycle(commands.SNAPSHOTS)
async def snapshots(
    lifecycle: BufferLifecycle, request: messages.Request, context: Context
) -> messages.SnapshotList:
    """List the saved snapshots, oldest first."""
    return messages.SnapshotList([saved.entry for saved in await lifecycle.list_snapshots()])


@on_lifecycle(commands.RESTORE)
async def restore(
    lifecycle: BufferLifecycle, request: messages.Restore, context: Context
) -> messages.SnapshotEntry:
    """Replace the contents with a snapshot, by default the newest."""
    name, key = request.name, context.key
    return await lifecycle.run_once(
        context, "restore", messages.SnapshotEntry, lambda: lifecycle.restore(name, key)
    )


@on_lifecycle(commands.CLEAR)
async def clear(
    lifecycle: BufferLifecycle, request: messages.Request, context: Context
) -> messages.Empty:
    """Remove every item, keeping the schema."""
    return await lifecycle.run_once(
        context, "clear", messages.Empty, lambda: lifecycle.clear(context)
    )
