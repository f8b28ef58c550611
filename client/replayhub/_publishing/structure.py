"""Any tree of lists, tuples and dicts, as JSON text and a list of its arrays.

None, bools, numbers, strings and lists are themselves in the JSON. The other nodes are
`{"tuple": [...]}`, `{"dict": [[key, node], ...]}` and `{"leaf": number}`.
"""

import json
import numbers
from collections.abc import Mapping
from typing import Any

from ..protocol.data.tree import Path, label
from ..protocol.errors import InvalidRequestError, SchemaError, show
from ..protocol.interrupts import unless_interrupt
from ..protocol.limits import MAX_JSON_DEPTH
from .state_dicts import metadata_of, with_metadata

# Not their subclasses, such as NumPy's float64.
_INLINE = (type(None), bool, int, float, str)


def take_apart(tree: Any) -> tuple[str, list[tuple[Path, Any]]]:
    leaves: list[tuple[Path, Any]] = []
    described = _describe(tree, (), leaves)
    try:
        return json.dumps(described, separators=(",", ":")), leaves
    except unless_interrupt(ValueError) as error:
        raise SchemaError(f"the value holds a number that is too long: {error}") from None


def _describe(node: Any, path: Path, leaves: list[tuple[Path, Any]]) -> Any:
    if type(node) in _INLINE:
        return node
    if not isinstance(node, Mapping | list | tuple):
        leaves.append((path, node))
        return {"leaf": len(leaves) - 1}
    if len(path) == MAX_JSON_DEPTH:
        raise SchemaError(f"{label(path)} is nested more than {MAX_JSON_DEPTH} deep")
    if not isinstance(node, Mapping):
        members = [_describe(child, (*path, n), leaves) for n, child in enumerate(node)]
        return members if isinstance(node, list) else {"tuple": members}
    keyed = ((_key(key, path), child) for key, child in node.items())
    pairs = [[key, _describe(child, (*path, key), leaves)] for key, child in keyed]
    metadata = metadata_of(node, path)
    return {"dict": pairs} if metadata is None else {"dict": pairs, "metadata": metadata}


def _key(key: object, path: Path) -> str | int:
    if isinstance(key, str | int):
        return key
    if isinstance(key, numbers.Integral):
        return int(key)
    raise SchemaError(
        f"key {show(key)} in {label(path)} is not allowed: keys are strings or integers"
    )


def put_together(parts: Any) -> Any:
    """From the `structure` and the `leaves` of `parts`, which any client may have sent."""
    try:
        return _build(json.loads(parts["structure"]), parts.get("leaves", ()))
    except unless_interrupt(LookupError, TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(
            f"the published value has a structure that this SDK cannot read ({show(error)})"
        ) from None


def _build(node: Any, leaves: tuple[Any, ...]) -> Any:
    if isinstance(node, list):
        return [_build(child, leaves) for child in node]
    if not isinstance(node, dict):
        return node
    if "leaf" in node:
        return leaves[node["leaf"]]
    if "tuple" in node:
        return tuple(_build(child, leaves) for child in node["tuple"])
    members = {key: _build(child, leaves) for key, child in node["dict"]}
    return with_metadata(members, node["metadata"]) if "metadata" in node else members
