"""A buffer's fields, and the rules by which values fit them."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import FieldSpec
from .dtypes import DTYPE_NAMES, NDArrayAny, cast, dtype_named, is_float, name_of, unsupported
from .errors import SchemaError, show, show_bytes, suggest
from .limits import MAX_AXES, MAX_BODY_BYTES, check_count
from .tree import Path, check_paths, dotted, flatten_item, label, select, unflatten
from .values import Value, first_dtype

Shape = tuple[int, ...]


@dataclass(frozen=True, init=False, repr=False)
class Field:
    """The dtype and shape of one field of one item: `Field("float32", (17,))`."""

    dtype: str
    shape: tuple[int, ...]

    def __init__(self, dtype: Any, shape: Iterable[int] | int = ()) -> None:
        object.__setattr__(self, "dtype", _dtype_name(dtype))
        object.__setattr__(self, "shape", _shape(shape))

    def __repr__(self) -> str:
        return f"Field({self.dtype!r}, {self.shape})"


def _dtype_name(dtype: Any) -> str:
    if isinstance(dtype, np.dtype | type) and name_of(np.dtype(dtype)):
        return name_of(np.dtype(dtype))
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPE_NAMES:
        raise unsupported("a Field", dtype)
    return name


def _shape(shape: Any) -> Shape:
    axes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    whole = all(isinstance(n, numbers.Integral) and int(n) >= 0 for n in axes)
    # Empty axes count as 1: NumPy refuses a huge shape even where it holds nothing.
    if not whole or len(axes) >= MAX_AXES or math.prod(int(n) or 1 for n in axes) > MAX_BODY_BYTES:
        raise SchemaError(
            f"a Field has shape {show(shape)}, but must have under {MAX_AXES} axes, each of "
            f"length 0 or more, and at most {MAX_BODY_BYTES:,} values"
        )
    return tuple(map(int, axes))


class Schema:
    """Fields by path. Their order is kept, but does not matter to equality."""

    def __init__(self, fields: Mapping[Path, Field]) -> None:
        check_paths(fields)
        if not all(path and isinstance(path[0], str) for path in fields):
            raise SchemaError("an item is a dict, so every field's path must start with a string")
        self.fields = dict(fields)
        self.field_bytes = {
            path: dtype_named(field.dtype).itemsize * math.prod(field.shape)
            for path, field in fields.items()
        }
        self.item_bytes = sum(self.field_bytes.values())
        if self.item_bytes > MAX_BODY_BYTES:
            raise SchemaError(
                f"one item is {show_bytes(self.item_bytes)}, "
                f"but a request holds at most {show_bytes(MAX_BODY_BYTES)}"
            )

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
            if spec.dtype not in DTYPE_NAMES:
                raise unsupported(label(spec.path), spec.dtype)
            fields[spec.path] = Field(spec.dtype, spec.shape)
        return cls(fields)

    @classmethod
    def infer(
        cls,
        values: Mapping[Path, Value],
        batch_axes: int,
        reward: str | Sequence[str | int] | None = None,
    ) -> "Schema":
        """`reward` is the field that `roles` names as the reward, if any."""
        named = reward if reward is None or isinstance(reward, str) else dotted(tuple(reward))
        return cls(
            {
                path: Field(
                    first_dtype(value, is_reward=path[:1] == ("reward",) or dotted(path) == named),
                    value.array.shape[batch_axes:],
                )
                for path, value in values.items()
            }
        )

    def tree(self) -> dict[str, Any]:
        tree: dict[str, Any] = unflatten(self.fields)
        return tree

    def specs(self) -> list[FieldSpec]:
        return [FieldSpec(path, field.dtype, field.shape) for path, field in self.fields.items()]

    def select(self, names: Iterable[str | Path] | None) -> list[Path]:
        if names is None:
            return list(self.fields)
        chosen = {path for name in names for path in select(self.fields, name)}
        return [path for path in self.fields if path in chosen]

    def conform(
        self, values: Mapping[Path, Value], lead: Shape, buffer: str
    ) -> dict[Path, NDArrayAny]:
        """Whole items with the leading axes `lead`, in the fields' order and dtypes."""
        if values.keys() != self.fields.keys():
            raise self._other_fields(values, buffer)
        return {path: self.fit(path, values[path].array, lead, buffer) for path in self.fields}

    def conform_some(
        self, values: Mapping[Path, Value], lead: Shape, buffer: str
    ) -> dict[Path, NDArrayAny]:
        """Like `conform` for some of the fields, which may have dotted names."""
        rows = {}
        for name, value in values.items():
            path, *others = [name] if name in self.fields else select(self.fields, name)
            if others or dotted(path) != dotted(name):
                raise SchemaError(f"{label(name)} is a group: give its fields, such as {path}")
            if path in rows:
                raise SchemaError(f"{label(path)} is given twice")
            rows[path] = self.fit(path, value.array, lead, buffer)
        return rows

    def fit(self, path: Path, array: NDArrayAny, lead: Shape, buffer: str) -> NDArrayAny:
        field = self.fields[path]
        dtype = dtype_named(field.dtype)
        if array.shape != lead + field.shape:
            # An empty list cannot say what shape its rows would have had.
            if array.shape == lead and not array.size:
                return np.empty(lead + field.shape, dtype)
            batch = f", so this batch needs {lead + field.shape}" if lead else ""
            raise SchemaError(
                f"{label(path)} has shape {array.shape}, "
                f"but buffer {buffer!r} stores {field.shape}{batch}"
            )
        result, lost = cast(array, dtype)
        if lost is not None:
            wider = "float32" if is_float(array.dtype) and not is_float(dtype) else array.dtype
            raise SchemaError(
                f"{label(path)} has the value {lost}, but buffer {buffer!r} stores {field.dtype}, "
                f"which cannot hold it; create the buffer with {Field(wider, field.shape)} for "
                f"this field in its schema, or store a NumPy {wider} first"
            )
        return result

    def _other_fields(self, values: Mapping[Path, Value], buffer: str) -> SchemaError:
        missing = [path for path in self.fields if path not in values]
        for path in values:
            if path not in self.fields:
                hint = suggest(dotted(path), map(dotted, missing or self.fields))
                if alike := [other for other in missing if dotted(other) == dotted(path)]:
                    hint = f"; its path is {show(path)}, and the buffer's is {show(alike[0])}"
                return SchemaError(f"{label(path)} is not a field of buffer {buffer!r}{hint}")
        return SchemaError(
            f"{label(missing[0])} is missing, "
            f"but buffer {buffer!r} stores it as {self.fields[missing[0]]}"
        )


def count_items(values: Mapping[Path, Value]) -> int:
    """The length of the leading axis, on which all columns must agree."""
    if not values:
        raise SchemaError("items must have at least one field")
    first, count = next((path, value.array.shape[:1]) for path, value in values.items())
    for path, value in values.items():
        if not value.array.ndim:
            raise SchemaError(
                f"{label(path)} is a scalar, but a batch needs a leading axis; "
                "store a single item with add()"
            )
        if value.array.shape[:1] != count:
            raise SchemaError(
                f"{label(path)} has {len(value.array)} rows, but {label(first)} has {count[0]}"
            )
    return check_count(count[0], "the number of items", least=0)
