"""The commands that read one instant of a buffer, and those that build a copy from one."""

import asyncio

from replayhub.protocol import commands, copying
from replayhub.protocol.messages import Empty

from ..context import Context
from .handlers import Named, on_name


@on_name(commands.OPEN_INSTANT)
async def open_instant(
    at: Named, request: copying.OpenInstant, context: Context
) -> copying.Instant:
    """Fix the items as they are now, to be read in pages while the buffer goes on changing."""
    return await at.hub.instants.open(at.find(context), request, context)


@on_name(commands.READ_INSTANT)
async def read_instant(at: Named, request: copying.ReadInstant, context: Context) -> copying.Page:
    """Read a page of an instant."""
    return await at.hub.instants.read(at.find(context), request, context)


@on_name(commands.RENEW_INSTANT)
async def renew_instant(at: Named, request: copying.Keyed, context: Context) -> Empty:
    """Keep an instant from ending while none of its pages is read."""
    at.hub.instants.renew(at.name, request.key)
    return Empty()


@on_name(commands.CLOSE_INSTANT)
async def close_instant(at: Named, request: copying.Keyed, context: Context) -> Empty:
    """Free an instant."""
    at.hub.instants.close(at.name, request.key)
    return Empty()


# Shutdown cancels slow handlers, and those that change a draft's files must not stop halfway.


@on_name(commands.OPEN_DRAFT)
async def open_draft(at: Named, request: copying.OpenDraft, context: Context) -> copying.Draft:
    """Start a buffer that no other call can see yet, in place of any other draft of this name."""
    return await asyncio.shield(at.hub.drafts.open(at.name, request))


@on_name(commands.FILL_DRAFT)
async def fill_draft(at: Named, request: copying.FillDraft, context: Context) -> Empty:
    """Store rows in a draft, with their priorities and links."""
    await at.hub.drafts.fill(at.name, request, context)
    return Empty()


@on_name(commands.RENEW_DRAFT)
async def renew_draft(at: Named, request: copying.Keyed, context: Context) -> Empty:
    """Keep a draft from being removed while it gets no rows."""
    at.hub.drafts.renew(at.name, request.key)
    return Empty()


@on_name(commands.SEAL_DRAFT)
async def seal_draft(at: Named, request: copying.SealDraft, context: Context) -> Empty:
    """Save a draft that has all of its rows."""
    await asyncio.shield(at.hub.drafts.seal(at.name, request))
    return Empty()


@on_name(commands.PUBLISH_DRAFT)
async def publish_draft(at: Named, request: copying.Keyed, context: Context) -> Empty:
    """Make a sealed draft the buffer of its name."""
    await asyncio.shield(at.hub.drafts.publish(at.name, request.key))
    return Empty()


@on_name(commands.DISCARD_DRAFT)
async def discard_draft(at: Named, request: copying.Keyed, context: Context) -> Empty:
    """Remove a draft, unless it was published."""
    await asyncio.shield(at.hub.drafts.discard(at.name, request.key))
    return Empty()
