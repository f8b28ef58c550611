"""Runs a command: finds what it names, calls its handler, and acknowledges its change."""

from typing import Any, TypeVar

from msgspec import Struct

from replayhub.protocol import messages
from replayhub.protocol.commands import Command

from ...persistence.value_files import UnreadableValueError
from ..context import Context
from ..hub import Hub
from ..published import PublishedValue

# Importing them registers their handlers.
from . import (  # noqa: F401
    copying,
    limiting,
    published,
    reading,
    sampling,
    shards,
    snapshots,
    storing,
    taking,
    updating,
)
from .handlers import Named, on_buffer, on_lifecycle, on_name, on_published

_Request = TypeVar("_Request", bound=messages.Request)
_Reply = TypeVar("_Reply", bound=Struct)


async def run(
    hub: Hub, command: Command[_Request, _Reply], name: str, request: _Request, context: Context
) -> _Reply:
    """`name` is that of a buffer, or of a published value."""
    reply: _Reply
    hub.requests.enter(context)
    try:
        if command.collection == "published":
            value = PublishedValue(hub.published, name)
            reply = await on_published.of[command](value, request, context)
            return reply
        if command in on_name.of:
            reply = await on_name.of[command](Named(hub, name), request, context)
            return reply
        lifecycle = hub.find(name)
        service = lifecycle.service
        if context.shard is not None:
            lifecycle.check_is_shard(context.shard)
        service.note_lost_changes(context)
        running = service.queues.in_job
        if running and running.key and context.key and running.key.channel == context.key.channel:
            # A retry must find out whether the first try took effect.
            running.superseded = True
            await service.idle()
        try:
            if handler := on_buffer.of.get(command):
                reply = await handler(service, request, context)
            else:
                reply = await on_lifecycle.of[command](lifecycle, request, context)
            if context.reads and service.values:
                await service.values.read(context)
        except UnreadableValueError as error:
            raise await service.explain(error) from None
        await service.acknowledge(context)
        return reply
    finally:
        hub.requests.leave(context)


def describe(command: Command[Any, Any]) -> str:
    """What the command does, in a sentence."""
    return (on_buffer.of | on_lifecycle.of | on_name.of | on_published.of)[command].__doc__ or ""
