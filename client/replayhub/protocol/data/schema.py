"""A buffer's fields."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import SchemaError, counted, show, show_sizes, suggest
from ..interrupts import unless_interrupt
from ..limits import MAX_BODY_BYTES, MAX_LATE_FIELDS, check_count
from .arrays import FieldSpec
from .dtypes import name_of, unsupported
from .fields import FIELD_DTYPES, Field, Fitting, Shape, first_field, fixed_bytes, is_variable
from .frames import Stacking
from .ragged import JSON, Ragged
from .tree import Path, check_paths, dotted, flatten_item, label, select, unflatten
from .values import Column, Value, to_json, to_value, to_values


class JsonPaths:
    """The paths by which a caller can name a json field: its own, and the dotted ones."""

    def __init__(self, fields: Mapping[Path, Field]) -> None:
        self._fields = fields
        self._names = {dotted(path) for path, field in fields.items() if field.dtype == JSON}

    def __bool__(self) -> bool:
        return bool(self._names)

    def __contains__(self, path: Any) -> bool:
        if (field := self._fields.get(path)) is not None:
            return field.dtype == JSON
        return dotted(path) in self._names


class Schema:
    """Fields by path. Their order is kept, but does not matter to equality."""

    def __init__(self, fields: Mapping[Path, Field]) -> None:
        check_paths(fields)
        if not all(path and isinstance(path[0], str) for path in fields):
            raise SchemaError("an item is a dict, so every field's path must start with a string")
        self.fields = dict(fields)
        self.variable = [path for path, field in fields.items() if is_variable(field)]
        self.json = JsonPaths(self.fields)
        self.late = [path for path, field in fields.items() if field.late]
        if len(self.late) > MAX_LATE_FIELDS:
            raise SchemaError(
                f"{len(self.late):,} fields are late, but the limit is {MAX_LATE_FIELDS}"
            )
        if len(self.late) == len(fields):
            raise SchemaError("every field is late, but a store needs at least one that is not")
        self.field_bytes = {path: fixed_bytes(field) for path, field in fields.items()}
        self.item_bytes = sum(self.field_bytes.values())
        # Of the fields that have a fixed shape.
        self.fixed_bytes = self.item_bytes - sum(self.field_bytes[path] for path in self.variable)
        if self.item_bytes > MAX_BODY_BYTES:
            size, limit = show_sizes(self.item_bytes, MAX_BODY_BYTES)
            raise SchemaError(f"one item is {size}, but a request holds at most {limit}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.fields == other.fields

    def __repr__(self) -> str:
        return repr(self.tree())

    @classmethod
    def from_tree(cls, tree: object) -> "Schema":
        fields = flatten_item(tree)
        for path, field in fields.items():
            if not isinstance(field, Field):
                raise SchemaError(
                    f"{label(path)} of the schema is {show(field)}, "
                    "but must be a replayhub.Field(dtype, shape)"
                )
        return cls(fields)

    @classmethod
    def from_specs(cls, specs: Iterable[FieldSpec]) -> "Schema":
        fields = {}
        for spec in specs:
            if spec.path in fields:
                raise SchemaError(f"{label(spec.path)} is in the schema twice")
            if spec.dtype not in FIELD_DTYPES:
                raise unsupported(label(spec.path), spec.dtype, FIELD_DTYPES)
            fields[spec.path] = Field(spec.dtype, spec.shape, late=spec.late)
        return cls(fields)

    @classmethod
    def infer(
        cls,
        values: Mapping[Path, Value],
        batch_axes: int,
        reward: str | Sequence[str | int] | None = None,
    ) -> "Schema":
        """`reward` is the field that `roles` names as the reward, if any."""
        for path, (column, _) in values.items():
            # Its sender may be going by the schema of an earlier buffer of this name.
            if isinstance(column, Ragged) and column.dtype_name == JSON:
                raise SchemaError(
                    f"{label(path)} holds json, but the buffer has no schema yet: "
                    "create it with a schema that has this json field"
                )
        named = reward if reward is None or isinstance(reward, str) else dotted(tuple(reward))
        return cls(
            {
                path: first_field(
                    value, batch_axes, is_reward=path[:1] == ("reward",) or dotted(path) == named
                )
                for path, value in values.items()
            }
        )

    @classmethod
    def of_first_store(
        cls, values: Mapping[Path, Value], lead: Shape, buffer: str, config: Mapping[str, Any]
    ) -> "Schema":
        """For a client to propose. Values that would be refused must not set the schema."""
        schema = cls.infer(values, len(lead), (config["roles"] or {}).get("reward"))
        schema.conform(values, lead, buffer)
        return schema

    def tree(self) -> dict[str, Any]:
        tree: dict[str, Any] = unflatten(self.fields)
        return tree

    def specs(self) -> list[FieldSpec]:
        return [
            FieldSpec(path, field.dtype, field.shape, field.late)
            for path, field in self.fields.items()
        ]

    def select(self, names: Iterable[str | Path] | None) -> list[Path]:
        return list(self.fields) if names is None else select(self.fields, *names)

    def leaf(self, name: str | Path) -> Path:
        """The one field that has this name, which may be dotted."""
        path, *others = [name] if name in self.fields else select(self.fields, name)
        wanted = (name,) if isinstance(name, str) else name
        if others or dotted(tuple(path)) != dotted(wanted):
            raise SchemaError(f"{label(wanted)} is a group: give its fields, such as {path}")
        return tuple(path)

    def stackings(self, frames: Mapping[str, int | None] | None) -> dict[Path, Stacking]:
        """The fields that the option `frames` names."""
        found: dict[Path, Stacking] = {}
        for name, axis in (frames or {}).items():
            try:
                path = self.leaf(name)
                stacking = _stacking(self.fields[path], axis)
            except unless_interrupt(SchemaError) as error:
                raise SchemaError(f"frames names {show(name)}, but {error}") from None
            found[path] = stacking
        return found

    def conform(
        self, values: Mapping[Path, Value], lead: Shape, buffer: str, added: Container[Path] = ()
    ) -> dict[Path, Column]:
        """Items with the leading axes `lead`, in the fields' order and dtypes.

        Late and `added` fields that `values` leaves out are left out of the result too.
        """
        paths: Iterable[Path] = self.fields
        if values.keys() != self.fields.keys():
            paths = [p for p, f in self.fields.items() if p in values or not (f.late or p in added)]
            if values.keys() != set(paths):
                raise self._other_fields(values, buffer, added)
        return {path: self.fit(path, values[path].column, lead, buffer) for path in paths}

    def conform_some(
        self, values: Mapping[Path, Value], lead: Shape, buffer: str
    ) -> dict[Path, Column]:
        """Like `conform` for some of the fields, which may have dotted names."""
        rows = {}
        for name, value in values.items():
            if (path := self.leaf(name)) in rows:
                raise SchemaError(f"{label(path)} is given twice")
            rows[path] = self.fit(path, value.column, lead, buffer)
        return rows

    def fit(self, path: Path, column: Column, lead: Shape, buffer: str) -> Column:
        field = self.fields[path]
        if (
            type(column) is np.ndarray
            and column.shape == lead + field.shape
            and name_of(column.dtype) == field.dtype
        ):
            return column
        if (
            type(column) is Ragged
            and column.shape == lead + field.shape
            and column.dtype_name == field.dtype
        ):
            return column
        return Fitting(path, field, lead, buffer).fit(column)

    def _other_fields(
        self, values: Mapping[Path, Value], buffer: str, added: Container[Path]
    ) -> SchemaError:
        missing = [path for path in self.fields if path not in values]
        for path in values:
            if path not in self.fields:
                hint = suggest(dotted(path), map(dotted, missing or self.fields))
                if alike := [other for other in missing if dotted(other) == dotted(path)]:
                    hint = f"; its path is {show(path)}, and the buffer's is {show(alike[0])}"
                return SchemaError(f"{label(path)} is not a field of buffer {buffer!r}{hint}")
        needed = next(path for path in missing if path not in self.late and path not in added)
        return SchemaError(
            f"{label(needed)} is missing, but buffer {buffer!r} stores it as {self.fields[needed]}"
        )


def item_values(item: object, schema: Schema | None, batch_axes: int) -> dict[Path, Value]:
    """A caller's dict of fields as columns. Only the schema can tell JSON from nested fields."""
    if schema is None or not schema.json:
        return to_values(flatten_item(item))
    return {
        path: to_json(leaf, path, batch_axes) if path in schema.json else to_value(leaf, path)
        for path, leaf in flatten_item(item, schema.json).items()
    }


def _stacking(field: Field, axis: int | None) -> Stacking:
    axes = len(field.shape)
    if is_variable(field) or 0 in field.shape or axes <= (axis is not None):
        raise SchemaError(f"it is {field}, and a frame is an array of a fixed shape")
    if axis is not None and not -axes <= axis < axes:
        raise SchemaError(f"its shape {field.shape} has no axis {axis}")
    return Stacking(field.dtype, field.shape, None if axis is None else axis % axes)


def count_items(values: Mapping[Path, Value]) -> int:
    """The length of the leading axis, on which all columns must agree."""
    if not values:
        raise SchemaError("items must have at least one field")
    # Not from a generator: closing an unfinished one would swallow an interrupt.
    first = next(iter(values))
    count = values[first].column.shape[:1]
    for path, value in values.items():
        if (rows := value.column.shape[:1]) in ((), (None,)):
            raise SchemaError(
                f"{label(path)} is a scalar, but a batch needs a leading axis; "
                "store a single item with add()"
            )
        if rows != count:
            raise SchemaError(
                f"{label(path)} has {counted(rows[0], 'row')}, but {label(first)} has {count[0]}"
            )
    return check_count(count[0], "the number of items", least=0)
