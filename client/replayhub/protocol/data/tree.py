"""Nested dicts and tuples, and their flat form: one value per path."""

from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any

import numpy as np

from ..errors import SchemaError, show, suggest
from ..limits import MAX_DEPTH, MAX_FIELDS, MAX_KEY_LENGTH

Path = tuple[str | int, ...]
_USUAL_LEAVES = (np.ndarray, list)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def label(path: Path) -> str:
    return f"field {show(dotted(path))}" if path else "the value"


def describe(what: Path | str) -> str:
    """A field or an argument, as messages name it."""
    return what if isinstance(what, str) else label(what)


def flatten(tree: object, whole: Container[Path] = ()) -> dict[Path, Any]:
    """The values at the paths in `whole` are leaves even if they are dicts or tuples."""
    leaves: dict[Path, Any] = {}
    _walk(tree, (), leaves, whole)
    return leaves


def flatten_item(item: object, whole: Container[Path] = ()) -> dict[Path, Any]:
    if not isinstance(item, Mapping):
        raise SchemaError(f"items must be a dict of fields, but came as {type(item).__name__}")
    return flatten(item, whole)


def _walk(node: object, path: Path, leaves: dict[Path, Any], whole: Container[Path]) -> None:
    children: Iterable[tuple[str | int, object]]
    if isinstance(node, Mapping):
        for key in node.keys():  # noqa: SIM118 - iterating a TensorDict gives rows, not keys
            _check_key(key, path)
        children = list(node.items())
    elif isinstance(node, tuple):
        children = list(enumerate(node))
    else:
        leaves[path] = node
        return
    if not children:
        raise SchemaError(f"{label(path)} is an empty {type(node).__name__}: nothing to store")
    if len(path) == MAX_DEPTH:
        raise SchemaError(f"{label(path)} is nested more than {MAX_DEPTH} deep")
    for key, child in children:
        # Asking whether something is a Mapping is slow.
        if type(child) in _USUAL_LEAVES or (whole and (*path, key) in whole):
            leaves[*path, key] = child
        else:
            _walk(child, (*path, key), leaves, whole)


def _check_key(key: object, parent: Path) -> None:
    if not (isinstance(key, str) and 0 < len(key) <= MAX_KEY_LENGTH and key.isprintable()):
        inside = f" in {label(parent)}" if parent else ""
        raise SchemaError(
            f"key {show(key)}{inside} is not allowed: "
            f"keys are strings of 1 to {MAX_KEY_LENGTH} printable characters"
        )


def unflatten(leaves: Mapping[Path, Any]) -> Any:
    """Rebuild a tree. Tuple positions that were not asked for hold None."""
    if () in leaves:
        return leaves[()]
    tree: dict[Any, Any] = {}
    nested: dict[str | int, dict[Path, Any]] = {}
    for path, value in leaves.items():
        tree[path[0]] = value
        if len(path) > 1:
            nested.setdefault(path[0], {})[path[1:]] = value
    for key, below in nested.items():
        tree[key] = unflatten(below)
    if isinstance(next(iter(tree), None), int):
        return tuple(tree.get(position) for position in range(max(tree) + 1))
    return tree


def check_paths(paths: Collection[Path]) -> None:
    """Refuse paths that no tree has. They come from the wire, so assume nothing."""
    if not 0 < len(paths) <= MAX_FIELDS:
        raise SchemaError(f"there are {len(paths):,} fields, but there must be 1 to {MAX_FIELDS:,}")
    children: dict[Path, set[str | int]] = {}
    for path in paths:
        for depth, key in enumerate(path):
            if isinstance(key, str):
                _check_key(key, path[:depth])
            children.setdefault(path[:depth], set()).add(key)
    for parent, keys in children.items():
        if parent in paths:
            raise SchemaError(f"{label(parent)} is both an array and the parent of other fields")
        if not all(isinstance(key, str) for key in keys) and keys != set(range(len(keys))):
            raise SchemaError(
                f"{label(parent)} has members {show(keys)}, but they must be "
                "all strings (a dict) or the positions 0, 1, ... (a tuple)"
            )


def select(paths: Collection[Path], *names: str | Path) -> list[Path]:
    """The paths at or under any of the names."""
    chosen = set(find_nodes(paths, names))
    return [path for path in paths if any(path[:end] in chosen for end in range(len(path) + 1))]


def find_nodes(paths: Collection[Path], names: Iterable[str | Path]) -> list[Path]:
    """The field or group that each name means, dotted or a tuple. A literal key goes first."""
    nodes = {path[:end]: None for path in paths for end in range(len(path) + 1)}
    by_text: dict[str, list[Path]] = {}
    chosen = []
    for name in names:
        node: Path = (name,) if isinstance(name, str) else name
        if node not in nodes:
            if not by_text:
                for other in filter(None, nodes):
                    by_text.setdefault(dotted(other), []).append(other)
            node = _only_match(dotted(node), by_text)
        chosen.append(node)
    return chosen


def _only_match(wanted: str, by_text: dict[str, list[Path]]) -> Path:
    matches = by_text.get(wanted)
    if not matches:
        raise SchemaError(f"there is no field {show(wanted)}{suggest(wanted, by_text)}")
    if len(matches) > 1:
        raise SchemaError(f"field {show(wanted)} may mean any of {show(matches)}: give the tuple")
    return matches[0]
