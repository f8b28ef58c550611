"""JSON bodies, for curl: the same messages, with arrays as lists of numbers."""

import asyncio
import base64
import json
import math
import os
from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from replayhub.protocol import messages
from replayhub.protocol.bodies import LARGE_BYTES, Pieces
from replayhub.protocol.data.arrays import Array, Leaf, WireShape, pack, unpack
from replayhub.protocol.data.dtypes import (
    DTYPE_NAMES,
    NDArrayAny,
    cast,
    dtype_named,
    is_float,
    unsupported,
)
from replayhub.protocol.data.leaves import pack_leaf, pack_values, unpack_reply
from replayhub.protocol.data.ragged import JSON, LISTED, TEXT_NAMES, TEXT_TYPES, Ragged
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.tree import Path, check_paths, flatten
from replayhub.protocol.data.values import to_array, to_json, to_value
from replayhub.protocol.errors import InvalidRequestError, SchemaError, show
from replayhub.protocol.limits import MAX_AXES, MAX_FIELDS, MAX_JSON_BYTES, MAX_RIDERS, too_large

_TREES = {messages.Store: "items", messages.Update: "fields", messages.Publish: "value"}
_RIDING: dict[str, type[messages.Request]] = {
    "update": messages.Update,
    "update_priorities": messages.UpdatePriorities,
}
_ARRAYS = ("ids", "priorities", "has_priority")
_PIECE_NUMBERS = 1 << 14
# JSON has no such numbers.
_SPECIAL = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

# Large bodies take turns here. More threads would only slow the event loop more.
_thread = ThreadPoolExecutor(1, "json")
_Result = TypeVar("_Result")


async def in_thread(work: Callable[..., _Result], *arguments: object) -> _Result:
    return await asyncio.get_running_loop().run_in_executor(_thread, work, *arguments)


def decoding_cost(text: bytes) -> int:
    """About the most memory that the objects of this JSON take while they become arrays."""
    containers, values = text.count(b"[") + text.count(b"{"), text.count(b",") + text.count(b":")
    return 6 * len(text) + 512 * containers + 72 * values + 96 * text.count(b'"')


def parse_object(body: memoryview | bytes) -> dict[str, Any]:
    try:
        # In a thread, the parser lets the event loop run only when it calls a Python function.
        content = json.loads(bytes(body) or b"{}", parse_int=_integer, parse_float=_float)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is neither a msgpack map nor JSON: {error}") from None
    if not isinstance(content, dict):
        raise InvalidRequestError(f"the body is {show(content)}, but must be a JSON object")
    return content


def _integer(text: str) -> int:
    return int(text)


def _float(text: str) -> float:
    return float(text)


def read(
    body: memoryview | bytes, kind: type[messages.Request], schema: Schema | None
) -> dict[str, Any]:
    """The request with its arrays packed, ready to be converted to `kind`."""
    content = parse_object(body)
    _pack(content, kind, schema)
    # Converting refuses what has another form, and says why.
    riders = content.get("riders")
    for rider in riders[:MAX_RIDERS] if isinstance(riders, list) else ():
        for name, inner_kind in _RIDING.items():
            if isinstance(rider, dict) and isinstance(rider.get(name), dict):
                _pack(rider[name], inner_kind, schema)
    return content


def _pack(content: dict[str, Any], kind: type[messages.Request], schema: Schema | None) -> None:
    for name in _ARRAYS:
        if isinstance(content.get(name), dict):
            content[name] = _array(content[name], name)
        elif isinstance(content.get(name), list):
            content[name] = pack(to_array(_numbers(content[name]), name))
    if (key := _TREES.get(kind)) in content:
        json_paths = schema.json if schema and schema.json else ()
        content[key] = _tree(content[key], json_paths, _batch_axes(content))
    if kind is messages.AddField and "default" in content:
        content["default"] = _default(content["default"], content.get("dtype"))
    if kind is messages.Store and "missing" in content:
        content["missing"] = _tree(content["missing"])


def _default(value: Any, dtype: object) -> Any:
    """One item's value as it is. Unless the field is json, a map is an array with its dtype."""
    if dtype == JSON:
        return pack_values({(): to_json(value, "the default", 0)})[0]
    if isinstance(value, dict):
        return _leaf({"path": [], **value})
    given = value if dtype in ("str", "bytes") else _numbers(value)
    return pack_values({(): to_value(given, "the default")})[0]


def _batch_axes(content: dict[str, Any]) -> int:
    """Of a store, or of an update whose ids are packed."""
    ids = content.get("ids")
    shape = ids.get("shape") if isinstance(ids, dict) else getattr(ids, "shape", None)
    if isinstance(shape, list | tuple):
        return min(len(shape), MAX_AXES)
    return 0 if content.get("single") is True else 1


def _tree(tree: Any, json_paths: Container[Path] = (), batch_axes: int = 1) -> Any:
    if isinstance(tree, dict):
        if len(leaves := flatten(tree, json_paths)) > MAX_FIELDS:
            check_paths(leaves)
        values = {
            path: to_json(leaf, path, batch_axes)
            if path in json_paths
            else to_value(_numbers_or_text(leaf), path)
            for path, leaf in leaves.items()
        }
        return pack_values(values)
    if isinstance(tree, list):
        return [_leaf(leaf) if isinstance(leaf, dict) else leaf for leaf in tree]
    return tree


def _leaf(given: dict[str, Any]) -> dict[str, Any]:
    what = f"field {show(given.get('path'))}"
    if given.get("dtype") in TEXT_NAMES and "lengths" not in given:
        return _text(given, what)
    if isinstance(given.get("lengths"), dict):
        given = {**given, "lengths": _array(given["lengths"], f"the lengths of {what}")}
    return _array(given, what)


def _text(given: dict[str, Any], what: str) -> dict[str, Any]:
    """Text as a reply has it: a flat list of cells, and the shape that they make."""
    text = given["dtype"]
    kind = Any if text == JSON else TEXT_TYPES[text.removesuffix(LISTED)]
    cell_type: Any = list[kind] if text.endswith(LISTED) else kind  # type: ignore[valid-type]
    try:
        cells = msgspec.convert(given.get("data"), list[cell_type])
        shape = msgspec.convert(given.get("shape", [len(cells)]), WireShape)
        leaf = pack_leaf((), Ragged.of_text(cells, shape, text, what))
    except SchemaError:
        raise
    except ValueError as error:
        raise SchemaError(f"{what} is not a list of {text} that fills its shape: {error}") from None
    return {**given, "shape": leaf.shape, "data": leaf.data, "lengths": leaf.lengths}


def _array(given: dict[str, Any], what: str) -> dict[str, Any]:
    data, dtype = given.get("data"), given.get("dtype")
    if data is None or not isinstance(dtype, str):
        return given
    if isinstance(data, str):
        try:
            return {**given, "data": memoryview(base64.b64decode(data, validate=True))}
        except ValueError:
            raise InvalidRequestError(f"{what} has data that is not base64: {show(data)}") from None
    if dtype not in DTYPE_NAMES:
        raise unsupported(what, dtype)
    array, lost = cast(to_array(_numbers(data), what), dtype_named(dtype))
    if lost is not None:
        raise SchemaError(f"{what} has the value {lost}, which its dtype {dtype} cannot hold")
    if array.ndim > 1 and given.get("shape", list(array.shape)) != list(array.shape):
        raise SchemaError(f"{what} has data of shape {array.shape}, not {show(given['shape'])}")
    return {"shape": array.shape, **given, "data": pack(array).data}


def _numbers(data: Any, depth: int = 0) -> Any:
    if isinstance(data, list) and depth <= MAX_AXES:
        return [_numbers(entry, depth + 1) for entry in data]
    return _SPECIAL.get(data, data) if isinstance(data, str) else data


def _numbers_or_text(data: Any) -> Any:
    """A "NaN" is text only beside other strings."""

    def has_text(node: Any, depth: int) -> bool:
        if isinstance(node, list) and depth <= MAX_AXES:
            return any(has_text(entry, depth + 1) for entry in node)
        return isinstance(node, str)

    numbers = _numbers(data)
    return data if has_text(numbers, 0) else numbers


def _plain(value: object, arrays: list[tuple[dict[str, Any], Array]]) -> object:
    """Structs as dicts. Each array is also listed in `arrays`, with its dict."""
    if isinstance(value, list):
        return [_plain(entry, arrays) for entry in value]
    if isinstance(value, dict):
        return {name: _plain(entry, arrays) for name, entry in value.items()}
    if not isinstance(value, Struct):
        return value
    fields = {name: _plain(field, arrays) for name, field in msgspec.structs.asdict(value).items()}
    if isinstance(value, Array):
        arrays.append((fields, value))
        for name, default in (("origin", "array"), ("lengths", None), ("frames", None)):
            if fields.get(name, ...) == default:
                del fields[name]
    return fields


def encode(reply: Struct) -> bytes | Pieces:
    arrays: list[tuple[dict[str, Any], Array]] = []
    content = _plain(reply, arrays)
    size = sum(array.data.nbytes for _, array in arrays)
    # A batch was measured before it was drawn. Refusing it now would lose what it has consumed.
    if size > MAX_JSON_BYTES and not isinstance(reply, messages.Rows):
        raise too_large("the data of this JSON reply", size, MAX_JSON_BYTES, "ask in msgpack")
    stand_in = os.urandom(16).hex()
    lists: list[list[bytes]] = []
    for fields, array in arrays:
        if isinstance(array, Leaf) and array.dtype in TEXT_NAMES:
            text = unpack_reply([array])[array.path]
            assert isinstance(text, Ragged)
            fields.update(shape=text.lengths.shape, data=_cells(text))
            del fields["lengths"]
        else:
            fields["data"] = [msgspec.Raw(f"{stand_in}{len(lists):08}{stand_in}")]
            lists.append(_numbers_as_text(array))
    parts: list[bytes] = []
    for place, part in enumerate((msgspec.json.encode(content) + b"\n").split(stand_in.encode())):
        parts += lists[int(part)] if place % 2 else [part]
    return Pieces(parts) if size >= LARGE_BYTES else b"".join(parts)


def _cells(text: Ragged) -> list[Any]:
    if text.text != JSON:
        return text.cells()
    # They were checked when they were stored, and as objects they would take many times the room.
    cells = Ragged(text.values, text.lengths, "bytes").cells()
    return [msgspec.Raw(cell or b"null") for cell in cells]


def _numbers_as_text(packed: Array) -> list[bytes]:
    """In pieces, since a Python number takes many times the room of its text."""
    array, pieces = unpack(packed, "the reply").reshape(-1), []
    for start in range(0, len(array), _PIECE_NUMBERS):
        text = msgspec.json.encode(_flat_list(array[start : start + _PIECE_NUMBERS]))
        pieces.append(b"," * bool(start) + text[1:-1])
    return pieces


def _flat_list(array: NDArrayAny) -> list[Any]:
    if not is_float(array.dtype):
        return list(array.tolist())
    with np.errstate(invalid="ignore"):
        numbers = array.astype(np.float64).tolist()
    return [number if math.isfinite(number) else json.dumps(number) for number in numbers]
