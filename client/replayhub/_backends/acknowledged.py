"""Notices when a restore or a new buffer has taken back items that a writer had stored."""

from ..protocol import messages
from ..protocol.problems import Problem

RESTORED, REPLACED = "restored", "replaced"
_SENTENCES = {
    RESTORED: "buffer {!r} was restored from a snapshot, and has lost items that it had "
    "acknowledged to a writer; to keep them, flush the writers before you take the snapshot",
    REPLACED: "buffer {!r} was deleted and created again, and has lost the items that it had "
    "acknowledged to a writer; close a buffer's writers before you delete it",
}


class AcknowledgedStores:
    """One writer's newest store on each shard. If that one is still there, so are the others."""

    def __init__(self, buffer: str) -> None:
        self._buffer = buffer
        self._newest: dict[int, messages.History] = {}
        self._undone: dict[int, list[tuple[int, int]]] = {}
        # The shards that have not answered since another one told of a restore.
        self.unchecked: set[int] = set()
        self._loss: str | None = None

    def note(self, shard: int, reply: messages.Stored) -> None:
        """A lone server counts as shard 0."""
        if (history := reply.history) is None:
            return
        known = self._newest.get(shard)
        if known and known.created_at != history.created_at:
            self.lose(REPLACED)
        elif known and _is_undone(known.revision, history):
            self.lose(RESTORED)
        if history.undone != self._undone.get(shard, []):
            self._undone[shard] = history.undone
            self.unchecked.update(self._newest)
        self.unchecked.discard(shard)
        if reply.ids.shape[0]:
            self._newest[shard] = history
            # A retry is answered with the outcome of the first attempt, even after a restore.
            if _is_undone(history.revision, history):
                self.lose(RESTORED)

    def lose(self, cause: str) -> None:
        """One warning covers the stores on every shard."""
        if self._newest:
            self._loss = cause
        self._newest.clear()
        self.unchecked.clear()

    def take_loss(self) -> Problem | None:
        cause, self._loss = self._loss, None
        return None if cause is None else Problem(cause, _SENTENCES[cause].format(self._buffer))


def _is_undone(revision: int, history: messages.History) -> bool:
    return any(start < revision < end for start, end in history.undone)
