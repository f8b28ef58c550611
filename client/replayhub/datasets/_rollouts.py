"""What an import must mind where there are late fields or groups."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..protocol import messages
from ..protocol.data.dtypes import NDArrayAny
from ..protocol.data.schema import Schema
from ..protocol.data.tree import Path, label
from ..protocol.errors import ConflictError, SchemaError, counted, show
from ._columns import LEAVE_OUT, missing_key
from ._steps import Chunk

log = logging.getLogger("replayhub")


def missing_rows(chunk: Chunk) -> dict[Path, NDArrayAny]:
    """For each field that some of the rows lack, which of them do."""
    masks = {path: chunk.columns.get(missing_key(path)) for path in chunk.columns}
    return {path: mask for path, mask in masks.items() if mask is not None and mask.any()}


def without_values(
    column: NDArrayAny, missing: NDArrayAny, path: Path, schema: Schema, buffer: str
) -> NDArrayAny:
    """The column with zeros in the missing rows, where a NaN might not fit the field's dtype."""
    if path in schema.fields and not schema.fields[path].late:
        raise SchemaError(
            f"some of its rows lack {label(path)}, but buffer {buffer!r} needs it in every item: "
            f"create the buffer with late=True for this field; or, {LEAVE_OUT}"
        )
    if column.dtype.kind == "f":
        column = column.copy()
        column[missing] = 0
    return column


def warn_of_other_groups(exported: Mapping[str, Any], config: Mapping[str, Any], name: str) -> None:
    before, now = ((o.get("group_by"), o.get("group_size")) for o in (exported, config))
    if before[0] and before != now:
        log.warning(
            "the file is from a buffer with group_by=%s and group_size=%s, but buffer %r has %s, "
            "so the items will not form the same groups",
            *(*map(show, before), name, f"{show(now[0])} and {now[1]}" if now[0] else "no groups"),
        )


def warn_of_drops(before: messages.Info, after: messages.Info) -> None:
    if (items := after.dropped_items - before.dropped_items) > 0:
        reasons = [why for why, n in after.dropped.items() if n > before.dropped.get(why, 0)]
        log.warning(
            "buffer %r dropped %s during the import, as %s; dropped() lists them",
            *(after.name, counted(items, "item"), " or ".join(map(repr, reasons))),
        )


def check_no_open_groups(info: messages.Info) -> None:
    """Rows that joined one would leave their own group, and could not be taken back alone."""
    if info.rollouts and info.rollouts.open_groups:
        raise ConflictError(
            f"buffer {info.name!r} has {info.rollouts.open_groups:,} open groups, which the file's "
            "rows might join: wait until they are full, or import into an empty buffer"
        )


class OpenGroups:
    """Counts the members of the groups that a file's rows leave open."""

    def __init__(self, schema: Schema, options: Mapping[str, Any]) -> None:
        key = options.get("group_by")
        self._path, self._size = schema.leaf(key) if key else None, options.get("group_size") or 1
        self._members: dict[object, int] = {}

    def note(self, chunk: Chunk) -> None:
        if self._path is None:
            return
        for key, count in Counter(chunk.columns[self._path].reshape(-1).tolist()).items():
            if members := (self._members.pop(key, 0) + count) % self._size:
                self._members[key] = members

    @property
    def reserved(self) -> int:
        """The slots that a blocking buffer would hold for their other members."""
        return sum(self._size - members for members in self._members.values())
