"""Checks the option `offsets` against a buffer's fields."""

from collections.abc import Collection
from typing import NamedTuple

from replayhub.protocol import messages
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.tree import Path, dotted, find_nodes, label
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
    given = list(shape.offsets.items()) if isinstance(shape.offsets, dict) else shape.offsets or []
    nodes = find_nodes(schema.fields, [name for name, _ in given])
    members: dict[Path, list[Path]] = {node: [] for node in nodes}
    for path in schema.fields:
        for end in range(len(path) + 1):
            if path[:end] in members:
                members[path[:end]].append(path)
    moved = {*roles.from_last, roles.reward} if (shape.n_step or 1) > 1 else set()
    lists: dict[tuple[int, ...], OffsetList] = {}
    named_by: dict[Path, Path] = {}
    for node, (_, offsets) in zip(nodes, given, strict=True):
        for path in members[node]:
            if path in named_by:
                raise InvalidRequestError(
                    f"offsets names {label(path)} twice, as {dotted(named_by[path])!r} and as "
                    f"{dotted(node)!r}: give each field one list"
                )
            named_by[path] = node
        if not (paths := [path for path in members[node] if path in wanted]):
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
