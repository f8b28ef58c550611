"""A buffer's options as people type them, in a file or on the command line."""

from collections.abc import Mapping
from typing import Any

import msgspec

from replayhub.protocol.data.fields import Field
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.tree import Path, dotted
from replayhub.protocol.errors import SchemaError, show
from replayhub.protocol.limits import MAX_DEPTH


def wire_options(typed: Mapping[str, Any]) -> dict[str, Any]:
    """The options as the HTTP API takes them."""
    options = {key: value if key == "durability" else _none(value) for key, value in typed.items()}
    if isinstance(frames := options.get("frames"), dict):
        options["frames"] = _by_dotted_name(frames, ())
    if (schema := options.get("schema")) is not None:
        if not isinstance(schema, dict):
            raise SchemaError(f"schema is {show(schema)}, but must be a table of fields")
        tree = {name: _fields(node, (name,)) for name, node in schema.items()}
        options["schema"] = msgspec.to_builtins(Schema.from_tree(tree).specs())
    return options


def _none(value: object) -> Any:
    """TOML has no null."""
    return None if isinstance(value, str) and value.lower() == "none" else value


def _by_dotted_name(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """TOML reads `obs.camera = 0` as a table in a table."""
    axes: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict) and len(path) < MAX_DEPTH:
            axes |= _by_dotted_name(value, (*path, key))
        else:
            axes[dotted((*path, key))] = _none(value)
    return axes


def _fields(node: Any, path: Path) -> Any:
    if isinstance(node, list):
        return tuple(_fields(child, (*path, n)) for n, child in enumerate(node))
    if isinstance(node, dict) and not _is_field(node):
        return {key: _fields(child, (*path, key)) for key, child in node.items()}
    field = dict(node) if isinstance(node, dict) else {"dtype": node}
    try:
        dtype, shape = field.pop("dtype", None), field.pop("shape", [])
        late = field.pop("late", False)
        for key in field:
            raise SchemaError(f"a field has a dtype, a shape and late, but no {show(key)}")
        axes = [_none(n) for n in shape] if isinstance(shape, list) else shape
        return Field(dtype, axes, late=late)
    except SchemaError as error:
        raise SchemaError(f"{show('schema.' + dotted(path))}: {error}") from None


def _is_field(node: dict[str, Any]) -> bool:
    """Other tables hold fields, which may have any of these names."""
    shape = node.get("shape")
    has_axes = isinstance(shape, list) and any(isinstance(n, int) for n in shape)
    return has_axes or isinstance(node.get("dtype"), str) or isinstance(node.get("late"), bool)
