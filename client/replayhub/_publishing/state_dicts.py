"""A `state_dict` has an attribute `_metadata`, which is published as one more member.

It holds each module's version. Without it a module takes its state for an old release's, and may
convert it in silence.
"""

import json
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from ..protocol.data.tree import Path, label
from ..protocol.errors import SchemaError, show
from ..protocol.interrupts import unless_interrupt
from ..protocol.limits import MAX_DEPTH

# No name of a parameter or buffer starts with a dot.
_KEY = "._metadata"


def detach_metadata(node: Any, path: Path = ()) -> Any:
    if len(path) > MAX_DEPTH or not isinstance(node, dict | tuple):
        return node
    if isinstance(node, tuple):
        return tuple(detach_metadata(child, (*path, n)) for n, child in enumerate(node))
    members = {key: detach_metadata(child, (*path, key)) for key, child in node.items()}
    if (metadata := metadata_of(node, path)) is not None:
        members[_KEY] = metadata
    return members


def metadata_of(node: object, path: Path) -> str | None:
    """As JSON text."""
    if not isinstance(node, dict) or not isinstance(
        metadata := getattr(node, "_metadata", None), Mapping
    ):
        return None
    try:
        return json.dumps(metadata, default=_forget_device)
    except unless_interrupt(TypeError, ValueError) as error:
        raise SchemaError(
            f"the _metadata of {label(path)} must fit JSON ({error}): publish dict(state_dict) "
            "to leave it out, or the bytes that torch.save() writes"
        ) from None


def _forget_device(value: object) -> None:
    """A TensorDict notes its device, which the fetched tensors will have left."""
    if not isinstance(value, getattr(sys.modules.get("torch"), "device", ())):
        raise TypeError(f"it holds {show(value)}")


def attach_metadata(node: Any) -> Any:
    if isinstance(node, tuple):
        return tuple(map(attach_metadata, node))
    if not isinstance(node, dict):
        return node
    members = {key: attach_metadata(child) for key, child in node.items() if key != _KEY}
    return with_metadata(members, node[_KEY]) if _KEY in node else members


def with_metadata(members: dict[Any, Any], metadata: str) -> Any:
    state = OrderedDict(members)
    state._metadata = json.loads(metadata)  # type: ignore[attr-defined]
    return state
