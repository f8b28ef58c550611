"""Which fields are a group's key, the one that `drop_if_equal` compares, and the version."""

from typing import NamedTuple

from replayhub.protocol.data.dtypes import dtype_named, is_float
from replayhub.protocol.data.fields import Field, is_variable
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.tree import Path
from replayhub.protocol.errors import SchemaError, show

from ..config import Config


class RolloutFields(NamedTuple):
    key: Path | None = None
    equal: Path | None = None
    version: Path | None = None
    late: tuple[Path, ...] = ()

    def bit(self, path: Path | None) -> int:
        """What stands for a late field in a set of them, and 0 for any other field."""
        return 1 << self.late.index(path) if path in self.late else 0


def find_rollout_fields(config: Config, schema: Schema | None) -> RolloutFields:
    """Refuses a schema that lacks a field which the options need."""
    if schema is None:
        return RolloutFields()
    key = equal = None
    if config.group_by is not None:
        key = _find(schema, "group_by", config.group_by)
        field = schema.fields[key]
        if field != Field("str") and not (_is_one_number(field) and "int" in field.dtype):
            raise SchemaError(
                f"group_by names {show(config.group_by)}, which is {field}, but a group's key "
                "must be one integer or one string"
            )
        if field.late:
            raise SchemaError(f"group_by names {show(config.group_by)}, which cannot be late")
    if config.drop_if_equal is not None:
        equal = _find(schema, "drop_if_equal", config.drop_if_equal)
        if equal == key:
            raise SchemaError(
                "drop_if_equal names the group's key, so every group would be dropped"
            )
        if schema.fields[equal].dtype == "json":
            raise SchemaError(
                f"drop_if_equal names {show(config.drop_if_equal)}, but cannot compare json values"
            )
    return RolloutFields(key, equal, _find_version(config, schema), tuple(schema.late))


def _find_version(config: Config, schema: Schema) -> Path | None:
    named = config.roles.version if config.roles else None
    if named is None and config.min_version is None:
        field = schema.fields.get(("version",))
        return ("version",) if field and _is_one_number(field) else None
    if named is None and ("version",) not in schema.fields:
        raise SchemaError(
            "min_version needs a field 'version', which the items lack; "
            'name another when you create the buffer: roles={"version": ...}'
        )
    path = ("version",) if named is None else _find(schema, "the role 'version'", named)
    if not _is_one_number(field := schema.fields[path]):
        raise SchemaError(
            f"the version {show(named or 'version')} is {field}, but must be one number"
        )
    return path


def _is_one_number(field: Field) -> bool:
    if is_variable(field) or field.shape not in ((), (1,)):
        return False
    return "int" in field.dtype or is_float(dtype_named(field.dtype))


def _find(schema: Schema, option: str, name: str | Path) -> Path:
    try:
        return schema.leaf(name)
    except SchemaError as error:
        raise SchemaError(f"{option} names {show(name)}, but {error}") from None
