"""What one client knows of one sharded buffer."""

import numpy as np
from numpy.typing import NDArray

from ..._lifecycle import on_fork
from ..._transport.transport import management
from ...protocol import messages
from ...protocol.data.arrays import Array, Leaf
from ...protocol.data.leaves import unpack_values
from ...protocol.data.schema import Schema
from ...protocol.data.tree import Path
from ...protocol.data.values import check_priorities
from ...protocol.errors import BufferNotFoundError, ReplayHubError, ServerUnavailableError
from ...protocol.mass import USUAL_PRIORITY, MassRule
from . import layout as layouts
from .infos import whole_info
from .layout import Layout, Shard
from .members import Member, ask
from .placement import Placement
from .rows import view
from .standings import Standings


class Opened:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.standings = layout, Standings(layout)
        self.schema: Schema | None = None
        self.end_flags: list[Path] = []
        # The newest that any shard gave this client. Its next items get later ones.
        self.serial = 0
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        self.placement = Placement(self.layout)

    def infos(self) -> dict[Member, messages.Info]:
        layout = self.layout
        infos: dict[Member, messages.Info] = {}
        while not infos:
            live = layout.live()
            calls = ((shard.member, management("GET", layout.name)) for shard in live)
            for shard, outcome in zip(live, ask(calls, messages.Info), strict=True):
                if isinstance(outcome, ServerUnavailableError):
                    continue
                if not isinstance(outcome, ReplayHubError) and not shard.is_described_by(outcome):
                    outcome = BufferNotFoundError(f"buffer {layout.name!r} was deleted")
                if isinstance(outcome, ReplayHubError):
                    raise layout.blame(shard, outcome)
                infos[shard.member] = outcome
        return infos

    def info(self) -> messages.Info:
        infos = self.infos()
        info = whole_info(infos, [m for m in self.layout.members if m not in infos])
        self.layout.config = info.config or self.layout.config
        if info.schema is not None:
            self.end_flags, self.schema = info.end_flags, Schema.from_specs(info.schema)
        return info

    def propose(self, proposal: messages.ProposeSchema) -> Schema:
        """Shard 0 decides between writers who come at once, and the others follow it."""
        if self.schema is None:
            self.info()
        if self.schema is None:
            first = {self.layout.shards[0]: proposal}
            (reply,) = self.layout.ask("schema", first, messages.SchemaReply, every=True).values()
            self.layout.ask_live(
                "schema", messages.ProposeSchema(reply.schema), messages.SchemaReply
            )
            self.info()
        if self.schema is None:
            raise ServerUnavailableError(f"buffer {self.layout.name!r} lost its shard 0 at once")
        return self.schema

    def adopt_schema(self, store: messages.Store, count: int, *, afresh: bool = False) -> None:
        """Before the first store. One that would be refused must not set the schema."""
        if self.schema is None or afresh:
            self.info()
        if self.schema is None and count:
            values, lead = unpack_values(store.items), () if store.single else (count,)
            schema = Schema.of_first_store(values, lead, self.layout.name, self.layout.config)
            self.check_priorities(store.priorities)
            self.propose(messages.ProposeSchema(schema.specs()))

    def give_schema(self, shard: Shard, store: messages.Store, count: int) -> None:
        """To a shard that was lost when it was set, or has lost it in a crash."""
        # Afresh: all shards may have lost it, and another client may have set a new one.
        self.adopt_schema(store, count, afresh=True)
        if (schema := self.schema) is not None:
            proposal = {shard: messages.ProposeSchema(schema.specs())}
            self.layout.ask("schema", proposal, messages.SchemaReply, every=False)

    def flagged(self, leaves: list[Leaf], count: int) -> NDArray[np.bool_]:
        """Which rows have a true end flag. One of another shape is the server's to refuse."""
        ended = np.zeros(count, np.bool_)
        for leaf in leaves:
            if leaf.path in self.end_flags and not leaf.lengths and view(leaf).size == count:
                ended |= view(leaf).reshape(count) != 0
        return ended

    def check(self, store: messages.Store, count: int) -> None:
        if self.schema is not None:
            self.schema.conform(unpack_values(store.items), (count,), self.layout.name)
        self.check_priorities(store.priorities)

    def check_priorities(self, priorities: messages.Priorities | None) -> None:
        if not isinstance(priorities, Array):
            return
        largest = check_priorities(view(priorities).reshape(-1))
        if largest > USUAL_PRIORITY:
            self.info()
        MassRule.of(self.layout.config).check(largest)


class Shared:
    """A name, and the buffer that has it now. A client's handles of one name share it."""

    def __init__(self, members: list[Member], name: str) -> None:
        self.members, self.name = members, name
        self._opened: Opened | None = None

    def opened(self) -> Opened:
        if (opened := self._opened) is None or opened.layout.outdated:
            layout = layouts.find(self.members, self.name, 0)[0]
            # If it is the same buffer, stores that are under way must go on, not start again.
            if (opened := self._opened) is None or not opened.layout.is_like(layout):
                self._opened = opened = Opened(layout)
            opened.layout.outdated = False
        return opened
