"""Checks the option `offsets` against a buffer's fields."""

from collections.abc import Collection
from typing import NamedTuple

from replayhub.protocol import messages
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.tree import Path, dotted, label
from replayhub.protocol.errors import InvalidRequestError

from ..episodes.neighbours import Neighbours
from ..episodes.roles import Roles


class OffsetList(NamedTuple):
    """One distinct list of offsets."""

    neighbours: Neighbours
    # The fields or groups that were given it, each of which gets a mask, and all of their fields.
    names: list[Path]
    paths: list[Path]


def offset_lists(
    shape: messages.RowShape, schema: Schema, roles: Roles, wanted: Collection[Path]
) -> list[OffsetList]:
    """`wanted` are the fields that the reply has."""
    given = shape.offsets or []
    moved = {*roles.from_last, roles.reward} if (shape.n_step or 1) > 1 else set()
    lists: dict[tuple[int, ...], OffsetList] = {}
    named_by: dict[Path, Path] = {}
    for name, offsets in given.items() if isinstance(given, dict) else given:
        paths = schema.select([name])
        node = _node(name, paths[0])
        for path in paths:
            if path in named_by:
                raise InvalidRequestError(
                    f"offsets names {label(path)} twice, as {dotted(named_by[path])!r} and as "
                    f"{dotted(node)!r}: give each field one list"
                )
            named_by[path] = node
        if not (paths := [path for path in paths if path in wanted]):
            raise InvalidRequestError(f"offsets names {dotted(node)!r}, which fields leaves out")
        for path in paths:
            if path in moved:
                how = "sums it" if path == roles.reward else "takes it from its last step"
                raise InvalidRequestError(
                    f"offsets cannot work for {label(path)}, because n_step={shape.n_step} {how}: "
                    "leave out that field's offsets, or n_step"
                )
        if (key := tuple(offsets)) not in lists:
            lists[key] = OffsetList(Neighbours(key, repeats_edge=shape.pad_mode != "zero"), [], [])
        lists[key].names.append(node)
        lists[key].paths.extend(paths)
    return list(lists.values())


def _node(name: str | Path, leaf: Path) -> Path:
    """The field or group that `name` means, which has this leaf in it."""
    text = name if isinstance(name, str) else dotted(name)
    return next(leaf[:end] for end in range(len(leaf) + 1) if dotted(leaf[:end]) == text)
