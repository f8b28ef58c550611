"""A published tree as leaves, in one of two forms.

In the plain form, the paths of the leaves tell the whole tree. Every SDK and server knows it, so
whatever it can hold goes that way. Any other tree goes with a `structure`.
"""

from typing import Any

from .._batch.tensors import import_torch, to_tensor
from ..protocol.data.arrays import Leaf
from ..protocol.data.leaves import pack_values, unpack_reply
from ..protocol.data.ragged import Ragged, nest
from ..protocol.data.tree import Path, flatten, unflatten
from ..protocol.data.values import Value, to_value
from ..protocol.errors import SchemaError
from ..protocol.interrupts import unless_interrupt
from ..protocol.limits import MAX_AXES, MAX_FIELDS
from . import structure
from .state_dicts import attach_metadata, detach_metadata

_SCALARS = (int, float, str, bytes)
_STRUCTURE: Path = ("structure",)


def pack_published(tree: Any) -> list[Leaf]:
    return pack_values(_plain(tree) or _structured(tree))


def _plain(tree: Any) -> dict[Path, Value] | None:
    try:
        leaves = flatten(detach_metadata(tree))
        # Asked first, since converting may copy from a GPU.
        if len(leaves) <= MAX_FIELDS and all(map(_may_be_plain, leaves.values())):
            return {path: _plain_value(leaf, path) for path, leaf in leaves.items()}
    except unless_interrupt(SchemaError):
        pass
    return None


def _may_be_plain(leaf: object) -> bool:
    return _holds_scalars(leaf, MAX_AXES) if isinstance(leaf, list) else leaf is not None


def _holds_scalars(members: list[Any], depth: int) -> bool:
    """A list that travels as one array would lose any arrays and tuples in it."""
    return all(
        isinstance(member, _SCALARS)
        or (depth and isinstance(member, list) and _holds_scalars(member, depth - 1))
        for member in members
    )


def _plain_value(leaf: object, path: Path) -> Value:
    value = to_value(leaf, path)
    # Also a list without a Python number to show it, such as an empty one.
    return Value(value.column, "python") if isinstance(leaf, list) else value


def _structured(tree: Any) -> dict[Path, Value]:
    text, leaves = structure.take_apart(tree)
    if len(leaves) >= MAX_FIELDS:
        raise SchemaError(
            f"the value has {len(leaves):,} arrays, but the limit is {MAX_FIELDS - 1:,}: "
            "publish it in parts, under several names"
        )
    # An SDK that knows only the plain form cannot decode this origin, and so misreads nothing.
    values = {_STRUCTURE: Value(to_value(text, _STRUCTURE).column, "structure")}
    return values | {("leaves", n): to_value(leaf, path) for n, (path, leaf) in enumerate(leaves)}


def unpack_published(leaves: list[Leaf]) -> Any:
    tree = unflatten({leaf.path: _as_published(leaf) for leaf in leaves})
    if any(leaf.origin == "structure" for leaf in leaves):
        return structure.put_together(tree)
    return attach_metadata(tree)


def _as_published(leaf: Leaf) -> Any:
    array = unpack_reply([leaf])[leaf.path]
    if isinstance(array, Ragged):
        cells = [cell if array.text else cell.tolist() for cell in array.cells()]
        return nest(cells, array.lengths.shape)
    if leaf.origin == "tensor":
        return to_tensor(array, import_torch())
    return array.tolist() if leaf.origin == "python" else array
