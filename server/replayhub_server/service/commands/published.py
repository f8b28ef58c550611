"""The commands for published values."""

from replayhub.protocol import commands, messages

from ..context import Context
from ..published import PublishedValue
from .handlers import on_published


@on_published(commands.PUBLISH)
async def publish(
    value: PublishedValue, request: messages.Publish, context: Context
) -> messages.Version:
    """Replace a named tree of arrays."""
    return value.values.publish(value.name, request, context)


@on_published(commands.FETCH)
async def fetch(
    value: PublishedValue, request: messages.Fetch, context: Context
) -> messages.Fetched:
    """Get a named tree of arrays. Waits for a version past `newer_than`."""
    return await value.values.fetch(value.name, request, context)
