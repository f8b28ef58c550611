"""A hub in the test's own process, whose commands run without a socket."""

import contextlib

from replayhub_server.service.commands.dispatch import run
from replayhub_server.service.context import Context
from replayhub_server.service.hub import Hub
from replayhub_server.service.settings import Settings


class InProcess:
    def __init__(self, hub):
        self.hub = hub

    async def create(self, name, **options):
        await self.hub.create(name, options, Context(), exist_ok=False)

    async def give(self, command, request=None, context=None, name="b"):
        """Like the gateway, it frees the call's memory once the call is answered."""
        context = context or Context()
        try:
            return await run(self.hub, command, name, request or command.request(), context)
        finally:
            self.hub.allowance.resize(context, 0)


@contextlib.asynccontextmanager
async def in_process(folder, **settings):
    hub = Hub(Settings(data_dir=folder, **settings), automatic_snapshots=False)
    hub.load()
    try:
        yield InProcess(hub)
    finally:
        await hub.close()
